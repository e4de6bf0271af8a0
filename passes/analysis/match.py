"""Small questions about how a value is defined."""

from collections.abc import Iterator, Sequence

from xdsl.ir import SSAValue, Use

from attncc.dialects.internals import operands_of
from attncc.dialects.tile import BroadcastOp, ConstantOp, DotOp, ExpandOp, LoadOp, MapOp


def unbroadcast(value: SSAValue) -> SSAValue:
    while isinstance(value.owner, BroadcastOp):
        value = value.owner.source
    return value


def number(value: SSAValue) -> float | None:
    """The constant that a scalar is, or that a tile is filled with."""
    owner = unbroadcast(value).owner
    return owner.number if isinstance(owner, ConstantOp) else None


def kind_of(value: SSAValue) -> str | None:
    """The elementwise function that gives `value`."""
    return value.owner.kind.data if isinstance(value.owner, MapOp) else None


def operands(value: SSAValue, *kinds: str) -> Sequence[SSAValue]:
    """The operands of `value` if one of these functions gives it, and otherwise nothing."""
    return operands_of(op) if isinstance(op := value.owner, MapOp) and op.kind.data in kinds else ()


def either_order(value: SSAValue, *kinds: str) -> Iterator[tuple[SSAValue, SSAValue]]:
    """The two operands of a commutative function, both ways round."""
    if pair := operands(value, *kinds):
        yield pair[0], pair[1]
        yield pair[1], pair[0]


def is_magnitude(value: SSAValue) -> bool:
    """Whether a float is never below 0, being a product of absolute values and such constants, or a choice of them."""
    if (constant := number(value)) is not None:
        return constant >= 0
    parts = operands(value, "mul") or operands(value, "select")[1:]
    return all(map(is_magnitude, parts)) if parts else kind_of(value) == "abs"


def per_row(value: SSAValue) -> SSAValue:
    """The vector `v` if `value` is `v[:, None]`, and otherwise `value`."""
    owner = unbroadcast(value).owner
    return owner.source if isinstance(owner, ExpandOp) and owner.axis.value.data == 1 else value


def is_matmul_operand(use: Use) -> bool:
    """Whether a matmul multiplies the value, rather than adds to it."""
    return isinstance(use.operation, DotOp) and use.index < 2


def needs_filling(load: LoadOp) -> bool:
    """Whether masked elements are to be something other than the zeros that an asynchronous copy leaves."""
    return number(load.other) != 0 and number(load.mask) != 1
