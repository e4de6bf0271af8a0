"""Tiles of indices or pointers that rise evenly along each axis: their first element, and how fast they rise."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import i32, i64
from xdsl.ir import BlockArgument, Operation, SSAValue

from attncc.abi import Source, integers_in
from attncc.dialects import tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import defining_op
from attncc.dialects.functions import WRAPPING, unwrapped
from attncc.dialects.types import PointerType, element_of, is_tile, shape_of
from attncc.passes.analysis.contiguity import is_multiple
from attncc.passes.analysis.match import kind_of, number, operands

LARGEST = 2**31 - 1

_GRANULE = 16
"""The largest divisor that is of interest."""


class UnevenError(Exception):
    """A tile does not rise evenly, or the host cannot tell by how much."""


class HostInteger(NamedTuple):
    """An integer that is the same in all programs. It is right at launches where none of its `limits` is negative."""

    source: Source
    divisor: int = 1
    limits: tuple[Source, ...] = ()

    @classmethod
    def of(cls, constant: int) -> "HostInteger":
        return cls(("constant", constant), abs(constant))

    @property
    def constant(self) -> int | None:
        return self.source[1] if self.source[0] == "constant" else None

    def plus(self, other: "HostInteger") -> "HostInteger":
        if self.constant is not None and other.constant is not None:
            return self.of(self.constant + other.constant)
        if 0 in (self.constant, other.constant):
            return other if self.constant == 0 else self
        divisor = max(x for x in range(1, _GRANULE + 1) if self.divisor % x == other.divisor % x == 0)
        return HostInteger(("add", self.source, other.source), divisor, self.limits + other.limits)

    def times(self, other: "HostInteger") -> "HostInteger":
        if (self.constant is not None and other.constant is not None) or 0 in (self.constant, other.constant):
            return self.of((self.constant or 0) * (other.constant or 0))
        if 1 in (self.constant, other.constant):
            return other if self.constant == 1 else self
        return HostInteger(("mul", self.source, other.source), self.divisor * other.divisor, self.limits + other.limits)

    def within(self, most: int) -> "HostInteger":
        """The same, for launches at which its magnitude is at most `most`."""
        if self.constant is None:
            return self._replace(limits=(*self.limits, ("sub", ("constant", most), ("abs", self.source))))
        if abs(self.constant) > most:
            raise UnevenError
        return self


FLAT, RISING, FALLING = map(HostInteger.of, (0, 1, -1))


def inner_axis(op: Operation, operand: SSAValue, axis: int | None) -> int | None:
    """The axis of an operand that runs along an axis of the op's result, unless the operand is stretched along that."""
    if axis is not None and isinstance(op, tile.ExpandOp):
        axis = None if axis == op.axis.value.data else axis - (axis > op.axis.value.data)
    return axis if axis is not None and is_tile(operand) and shape_of(operand)[axis] > 1 else None


def first_element(b: Builder, value: SSAValue) -> SSAValue:
    """Compute it as the tile's is computed, so that it wraps around where that does."""
    made: dict[SSAValue, SSAValue] = {}

    def visit(value: SSAValue) -> SSAValue:
        if is_tile(value) and value not in made:
            match op := value.owner:
                case tile.RangeOp():
                    made[value] = b.constant(0, element_of(value))
                case tile.BroadcastOp() | tile.ExpandOp():
                    made[value] = visit(op.source)
                case tile.MapOp():
                    made[value] = b.like(op, [visit(arg) for arg in op.args], [element_of(value)]).result
                case _:
                    raise UnevenError
        return made.get(value, value)

    return visit(value)


class Slopes:
    """The integers of a launch that are `unbounded` may be anything, so no slope is worked out from them."""

    def __init__(self, kernel: tile.KernelOp, unbounded: Collection[Source]):
        self.kernel, self.unbounded = kernel, unbounded
        self._known: dict[tuple[SSAValue, int], HostInteger] = {}

    def on_host(self, value: SSAValue) -> HostInteger:
        """A scalar, or a tile that is filled with one."""
        op, kind = defining_op(value), kind_of(value) or ""
        if element_of(value) not in (i32, i64):
            raise UnevenError
        if (constant := number(value)) is not None:
            return HostInteger.of(int(constant))
        if op is self.kernel and isinstance(value, BlockArgument):
            source = self.kernel.source(value)
            if any(integer in self.unbounded for integer in integers_in(source)):
                raise UnevenError
            return HostInteger(source, self.kernel.divisor(value))
        if isinstance(op, tile.AssumeOp):
            return self.on_host(op.source)._replace(divisor=op.divisor.value.data)
        if isinstance(op, tile.BroadcastOp | tile.ExpandOp):
            return self.on_host(op.source)
        parts = [self.on_host(arg) for arg in op.operands] if unwrapped(kind) in WRAPPING else []
        found = parts[0].times(parts[1]) if unwrapped(kind) == "mul" else _sum(unwrapped(kind), parts)
        return found.within(LARGEST) if kind in WRAPPING.values() else found

    def along(self, value: SSAValue, axis: int | None) -> HostInteger:
        """By how much each element exceeds the one before it, unless it has wrapped around. Pointers count elements."""
        if axis is None or shape_of(value)[axis] == 1:
            return FLAT
        if (value, axis) not in self._known:
            self._known[value, axis] = self._find(value, axis)
        return self._known[value, axis]

    def _find(self, value: SSAValue, axis: int) -> HostInteger:
        op, kind = defining_op(value), unwrapped(kind_of(value) or "")
        if isinstance(op, tile.RangeOp):
            return RISING
        if not isinstance(op, tile.BroadcastOp | tile.ExpandOp | tile.MapOp):
            raise UnevenError
        slopes = [self.along(arg, inner_axis(op, arg, axis)) for arg in op.operands]
        if not isinstance(op, tile.MapOp) or all(slope == FLAT for slope in slopes):
            return slopes[0]
        if element_of(value) not in (i32, i64) and not isinstance(element_of(value), PointerType):
            raise UnevenError
        if kind == "mul" and FLAT in slopes:
            factor = slopes.index(FLAT)
            return slopes[1 - factor].times(self.on_host(op.args[factor]))
        return _sum("add" if kind == "offset" else kind, slopes)

    def never_wraps(self, b: Builder, value: SSAValue, axis: int | None) -> bool:
        """Whether the elements are as far apart as `along` says. An aligned run cannot straddle a wrap."""
        if axis is None or self.along(value, axis) == FLAT:
            return True
        if operands(value, *WRAPPING.values()):
            size = shape_of(value)[axis]
            if self.along(value, axis) != RISING or size.bit_count() > 1:
                return False
            if not is_multiple(first_element(b, value), size):
                return False
        op = defining_op(value)
        return all(self.never_wraps(b, arg, inner_axis(op, arg, axis)) for arg in op.operands)


def _sum(kind: str, terms: Sequence[HostInteger]) -> HostInteger:
    match kind:
        case "cast":
            return terms[0]
        case "add" | "sub":
            return terms[0].plus(terms[1].times(RISING if kind == "add" else FALLING))
    raise UnevenError
