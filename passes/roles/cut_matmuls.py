"""Rewrite a kernel to compute only one part of its matmuls, and of all that goes with them.

Where a matmul needs an operand that the parts have computed between them, as dQ needs the dS of all keys, that is
assembled in shared memory.
"""

from collections.abc import Collection

from xdsl.dialects.builtin import i32
from xdsl.ir import Attribute, Operation, OpResult, SSAValue

from attncc.dialects import pipe, tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import Variable, variable_of
from attncc.dialects.internals import retype
from attncc.dialects.syntax import to_attribute
from attncc.dialects.types import shape_of
from attncc.passes.analysis.axes import Axis, operand_axes
from attncc.passes.analysis.match import is_matmul_operand
from attncc.passes.analysis.memory import Load, Write
from attncc.passes.rewriting.cutting import move_box, move_window, resized
from attncc.passes.rewriting.on_demand import OnDemand
from attncc.passes.roles.choose_cuts import SHARE, Cuts, can_slice
from attncc.passes.roles.meetings import add_meetings, check_independence


def stand_in_for_part(kernel: tile.KernelOp) -> SSAValue:
    """The number of the part, until each has its own copy of the code."""
    return kernel.parameter(i32, ("part",), "part")


def cut_matmuls(kernel: tile.KernelOp, cuts: Cuts, overlapping: Collection[int], as_consumers: bool) -> None:
    """Carry the cuts out, or else change nothing and raise `DeclinedError`.

    Parts that become consumers of one program can wait for each other, and a matmul can read its part of a whole box.
    Those that become programs can do neither.
    """
    if as_consumers:
        add_meetings(kernel, cuts, overlapping)
    else:
        check_independence(kernel, overlapping)
    cutter = _Cutter(cuts, stand_in_for_part(kernel))
    for op, axes in cuts.roots.items():
        if isinstance(op, Write):
            cutter.cut_write(op)
        cutter.demand(op, axes)
    cutter.finish()
    if as_consumers:
        cutter.load_once()


def _take_part(dot: Operation) -> None:
    """Have a matmul read its part of a whole operand. Part 0 stands in, until each has its own copy of the code."""
    dot.properties["part"] = to_attribute(0)


class _Cutter(OnDemand[Axis]):
    def __init__(self, cuts: Cuts, part: SSAValue):
        super().__init__()
        self.cuts, self.part = cuts, part
        self.whole = {operand: operand.type for dot in cuts.chosen for operand in dot.operands}
        """The types of the matmuls' operands, before those that loops carry are cut in place."""
        self.carried: set[Variable] = set()

    def _type(self, value: SSAValue, axis: Axis) -> Attribute:
        return value.type if axis in (None, SHARE) else resized(value, axis, shape_of(value)[axis] // self.cuts.parts)

    def make(self, value: SSAValue, form: Axis) -> SSAValue:
        if variable := variable_of(value):
            if variable not in self.carried:
                self.carried.add(variable)
                self.demand_variable(variable, self._type(value, form), form)
            return value
        assert isinstance(value, OpResult)
        types, axes = [self._type(result, form) for result in value.op.results], self.cuts.needs[value, form]
        if isinstance(value.op, tile.DotOp):
            return self._multiply(value.op, types[0], form, axes)
        copy = self.copy(value, types, form, axes).results[value.index]
        if form is None or form == SHARE:
            return copy
        return move_window(copy, form, lambda b: b.mul(self.part, shape_of(copy)[form]))

    def _multiply(self, dot: tile.DotOp, type_: Attribute, axis: Axis, axes: list[Axis]) -> SSAValue:
        copy = Builder.after(dot).like(dot, dot.operands, [type_])
        for index, operand in enumerate(dot.operands):
            if (dot, axis, index) not in self.cuts.handed:
                self.demand_operand(copy, index, axes[index])
                continue
            b = Builder.after_definition(part := self.get(operand, axes[index]))
            column_major = self.cuts.is_column_major(dot, axis, index)
            whole = b.value(pipe.AssembleOp, self.whole[operand], part, column_major=column_major)
            copy.operands[index] = named(whole, operand.name_hint)
            if axis is not None and (operand_axes(dot, axis) or ())[index] is not None:
                _take_part(copy)
        return copy.result

    def cut_write(self, op: Write) -> None:
        """A write that is too small to share out is left to the first part."""
        axis = self.cuts.write_axis(op)
        if axis is None:
            b = Builder.after(op)
            b.when(b.map("eq", self.part, 0), lambda inner: inner.insert(op))
        elif axis != SHARE and isinstance(op, tile.StoreBoxOp):
            size = tile.box_as_matrix(op.descriptor)[axis] // self.cuts.parts
            move_box(op, axis, size, Builder.before(op).mul(self.part, size))
        for result in op.results:
            self.made[result, axis] = result
            retype(result, self._type(result, axis))

    def load_once(self) -> None:
        """Where matmuls cut a loaded tile in several ways, let each read its part of one whole copy."""
        copies: dict[SSAValue, list[SSAValue]] = {}
        for (value, axis), copy in self.made.items():
            is_operand = isinstance(value.owner, Load) and all(map(is_matmul_operand, copy.uses))
            # A left operand that is loaded through pointers may stay in registers, of which no part can be taken.
            is_shared = isinstance(value.owner, tile.LoadBoxOp) or axis is None or all(use.index for use in copy.uses)
            if is_operand and is_shared and can_slice(value, axis, self.cuts.parts):
                copies.setdefault(value, []).append(copy)
        for value in (value for value in copies if len(copies[value]) > 1):
            for use in [use for copy in copies[value] if copy.type != value.type for use in copy.uses]:
                use.operation.operands[use.index] = self.made.get((value, None), value)
                _take_part(use.operation)
