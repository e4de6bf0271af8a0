"""All that attncc does with xDSL's IR beyond its public interface. This is why the version of xDSL is pinned.

Nothing here changes xDSL's own classes, which other programs in the process may be using.
"""

# pyright: reportAttributeAccessIssue=false

import functools
from abc import ABCMeta
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Self, TypeVar

from xdsl.dialects.builtin import UNKNOWN_LOC, LocationAttr
from xdsl.ir import Attribute, Block, Operation, OpResult, Region, SSAValue, SSAValues, Use
from xdsl.irdl import IRDLOperation
from xdsl.irdl.operations import BeforeVariadicSingleAccessor, VarIRConstruct

Answer = TypeVar("Answer")


class PlainChecks(ABCMeta):
    """For our classes, which have no virtual subclasses. Looking for any would take a tenth of the passes' time."""

    __instancecheck__ = type.__instancecheck__


class _QuickAccess(PlainChecks):
    """Gives an op's named operands and results, such as `op.source`, in one call where xDSL makes several."""

    def __setattr__(cls, name: str, value: Any) -> None:
        """`irdl_op_definition` puts its accessors on the class this way."""
        match value:
            case BeforeVariadicSingleAccessor(construct=VarIRConstruct.OPERAND, idx=index):
                value = property(lambda op: tuple.__getitem__(op._operands, index))
            case BeforeVariadicSingleAccessor(construct=VarIRConstruct.RESULT, idx=index):
                value = property(lambda op: tuple.__getitem__(op.results, index))
        super().__setattr__(name, value)


class _Result(OpResult):
    """Hashing a value, and asking for its type or its op, call no Python function. Passes do little else."""

    if not TYPE_CHECKING:
        __hash__, __eq__ = object.__hash__, object.__eq__
        type, owner = property(attrgetter("_type")), property(attrgetter("op"))


class QuickOp(IRDLOperation, metaclass=_QuickAccess):
    """Behaves as xDSL's ops do, but is quicker to make, to read and to walk. No property has a default."""

    if not TYPE_CHECKING:
        __hash__, __eq__ = object.__hash__, object.__eq__

    @classmethod
    def create(
        cls,
        *,
        operands: Sequence[SSAValue] = (),
        result_types: Sequence[Attribute] = (),
        properties: Mapping[str, Attribute] = {},
        attributes: Mapping[str, Attribute] = {},
        location: LocationAttr | None = None,
        successors: Sequence[Block] = (),
        regions: Sequence[Region] = (),
    ) -> Self:
        op = cls.__new__(cls)
        op.parent = op._next_op = op._prev_op = None
        op._operands = SSAValues(operands)
        op._operand_uses = tuple([Use(op, index) for index in range(len(op._operands))])
        for operand, use in zip(op._operands, op._operand_uses, strict=True):
            operand.add_use(use)
        op.results = SSAValues([_Result(type_, op, index) for index, type_ in enumerate(result_types)])
        op.properties, op.attributes = dict(properties), dict(attributes)
        op.location, op.regions = UNKNOWN_LOC if location is None else location, ()
        if successors:
            op.successors = successors
        for region in regions:
            op.add_region(region)
        return op

    def walk(self, *, reverse: bool = False, region_first: bool = False) -> Iterator[Operation]:
        if reverse or region_first:
            return super().walk(reverse=reverse, region_first=region_first)
        return _walk_lazily(self) if self.regions else iter((self,))


def _walk_lazily(root: Operation) -> Iterator[Operation]:
    """As in xDSL, the caller may erase the op that it has been given."""
    yield root
    for region in root.regions:
        for block in region.blocks:
            following = block.first_op
            while (op := following) is not None:
                following = op._next_op
                if op.regions:
                    yield from _walk_lazily(op)
                else:
                    yield op


def kept_in_type(question: Callable[[Attribute], Answer]) -> Callable[[SSAValue | Attribute], Answer]:
    """Ask a question of a type, or of a value's type, only once.

    Types never change, so each holds its own answers. A table would have to hash it, which is slower than asking.
    """
    key = f"attncc.{question.__name__}"

    @functools.wraps(question)
    def ask(thing: SSAValue | Attribute) -> Answer:
        type_: Any = getattr(thing, "_type", thing)
        if key not in (answers := type_.__dict__):
            answers[key] = question(type_)
        return answers[key]

    return ask


def retype(value: SSAValue, type_: Attribute) -> None:
    """Change a type in place. The caller brings the value's definition and uses into line.

    xDSL's own way replaces the value, which would invalidate the caller's tables.
    """
    value._type = type_


def set_results(op: Operation, results: Iterable[OpResult]) -> None:
    """Add or remove results in place, where xDSL would make a new op."""
    op.results = SSAValues(results)
    for index, result in enumerate(op.results):
        result.index = index


def operands_of(op: Operation) -> tuple[SSAValue, ...]:
    """The same as `tuple(op.operands)`, in a fifth of the time."""
    return op._operands


def ops_in(block: Block) -> list[Operation]:
    """The same as `list(block.ops)`, which goes through them twice, with two calls for each."""
    ops, op = [], block.first_op
    while op is not None:
        ops.append(op)
        op = op._next_op
    return ops


def parent_of(op: Operation) -> Operation | None:
    """The same as `op.parent_op()`, in one call where that makes three."""
    return block.parent.parent if (block := op.parent) is not None and block.parent is not None else None


def walk(root: Operation) -> list[Operation]:
    """The same as `list(root.walk())`, which passes each op up through three generators for each level of nesting."""
    found = [root]
    for region in root.regions:
        for block in region.blocks:
            op = block.first_op
            while op is not None:
                if op.regions:
                    found += walk(op)
                else:
                    found.append(op)
                op = op._next_op
    return found
