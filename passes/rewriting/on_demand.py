"""Rewriting tiles backward from their uses, with one copy of an op for each form in which its result is wanted."""

from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

from xdsl.ir import Attribute, Operation, OpResult, SSAValue

from attncc.dialects.builder import Builder
from attncc.dialects.control import Variable
from attncc.dialects.types import is_tile

Form = TypeVar("Form", bound=Hashable)


class OnDemand(Generic[Form]):
    """A subclass says how to `make` a tile in a form. Ops that nothing demands become dead code.

    Index arithmetic is shared between rows and columns, as in `arange(128)`, so one form per value is not enough.
    """

    def __init__(self) -> None:
        self.made: dict[tuple[SSAValue, Form], SSAValue] = {}
        self._pending: list[tuple[Operation, int, Form]] = []

    def make(self, value: SSAValue, form: Form) -> SSAValue:
        raise NotImplementedError

    def get(self, value: SSAValue, form: Form) -> SSAValue:
        if (value, form) not in self.made:
            self.made[value, form] = self.make(value, form)
        return self.made[value, form]

    def demand(self, op: Operation, forms: Sequence[Form]) -> None:
        """Ask for the operands of `op` in these forms. `finish` puts them in."""
        for index, (operand, form) in enumerate(zip(op.operands, forms, strict=True)):
            if is_tile(operand):
                self.demand_operand(op, index, form)

    def demand_operand(self, op: Operation, index: int, form: Form) -> None:
        self._pending.append((op, index, form))

    def demand_variable(self, variable: Variable, type_: Attribute, form: Form) -> None:
        variable.retype(type_)
        self._pending += [(op, index, form) for op, index in variable.ports]

    def copy(self, value: OpResult, types: Sequence[Attribute], form: Form, forms: Sequence[Form]) -> Operation:
        """Copy the op that defines `value`, to give its results in `form` from operands in `forms`."""
        copy = Builder.after(value.op).like(value.op, value.op.operands, types)
        self.made.update({(old, form): new for old, new in zip(value.op.results, copy.results, strict=True)})
        self.demand(copy, forms)
        return copy

    def finish(self) -> None:
        while self._pending:
            op, index, form = self._pending.pop()
            op.operands[index] = self.get(op.operands[index], form)
