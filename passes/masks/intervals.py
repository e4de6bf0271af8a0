"""Interval arithmetic on masks, written out as scalar IR: is a whole tile kept, and may any of it be?"""

from collections.abc import Callable, Mapping, Sequence

from xdsl.dialects.builtin import i1, i32, i64
from xdsl.ir import Operation, SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder
from attncc.dialects.functions import WRAPPING
from attncc.dialects.types import element_bytes, element_of, is_tile, shape_of
from attncc.passes.analysis.match import number

Interval = tuple[SSAValue, SSAValue]
"""The least and the greatest element. For a mask: whether all hold, and whether any may."""


class Intervals:
    """Bounds tiles of integers and booleans. Scalars that are `available` at the builder stand for themselves."""

    def __init__(self, b: Builder, available: Callable[[SSAValue], bool], given: Mapping[SSAValue, Interval]):
        self.b, self.available = b, available
        self.memo: dict[SSAValue, Interval | None] = dict(given)

    def of_mask(self, mask: SSAValue) -> Interval:
        return self.of(mask) or (self.b.constant(False, i1), self.b.constant(True, i1))

    def of(self, value: SSAValue) -> Interval | None:
        if value not in self.memo:
            self.memo[value] = self._find(value) if element_of(value) in (i1, i32, i64) else None
        return self.memo[value]

    def _find(self, value: SSAValue) -> Interval | None:
        b, op = self.b, value.owner
        if not is_tile(value) and self.available(value):
            return value, value
        if isinstance(op, tile.ConstantOp):
            return b.constant(op.number, value.type), b.constant(op.number, value.type)
        if isinstance(op, tile.RangeOp):
            return b.constant(0), b.constant(shape_of(value)[0] - 1)
        if isinstance(op, tile.RearrangeOp | tile.AssumeOp):
            return self.of(op.source)
        if not isinstance(op, tile.MapOp):
            return None
        if element_of(op.args[-1]) == i1:
            return self._logical(op) if element_of(value) == i1 else None
        if op.kind.data == "select":
            return self._select(op)
        bounds = [found for arg in op.args if (found := self.of(arg))]
        return self._arithmetic(op, bounds[0], bounds[-1]) if len(bounds) == len(op.args) else None

    def _logical(self, op: tile.MapOp) -> Interval | None:
        b, kind = self.b, op.kind.data
        if kind in ("and", "or"):
            x, y = (self.of_mask(arg) for arg in op.args)
            return b.map(kind, x[0], y[0]), b.map(kind, x[1], y[1])
        if kind == "xor" and number(op.args[1]) == 1:
            every, some = self.of_mask(op.args[0])
            return b.negate(some), b.negate(every)
        return self._select(op) if kind == "select" else None

    def _select(self, op: tile.MapOp) -> Interval | None:
        b, (every, some), x, y = self.b, self.of_mask(op.args[0]), self.of(op.args[1]), self.of(op.args[2])
        if x is None or y is None:
            return None
        hulls = ("and", "or") if element_of(op.result) == i1 else ("min", "max")
        low, high = (b.select(every, p, b.select(some, b.map(h, p, q), q)) for h, p, q in zip(hulls, x, y, strict=True))
        return low, high

    def _monotonic(self, kind: str, x: Interval, scalar: SSAValue) -> Interval:
        """A function that rises or falls with `x`, by the sign of the scalar."""
        b = self.b
        ends = [b.map(kind, end, scalar) for end in x]
        if (constant := number(scalar)) is not None:
            return (ends[0], ends[1]) if constant >= 0 else (ends[1], ends[0])
        return b.map("min", *ends), b.map("max", *ends)

    def _wrapping(self, op: tile.MapOp, x: Interval, y: Interval) -> Interval:
        """The bounds modulo the type's size, if all that lies between them has wrapped alike. Or else the type's."""
        b, kind, element = self.b, op.kind.data, element_of(op.result)
        half = 2 ** (8 * element_bytes(element) - 1)

        def width(bounds: Sequence[SSAValue]) -> SSAValue:
            return b.map(WRAPPING["sub"], bounds[1], bounds[0])

        if kind == WRAPPING["cast"]:
            low, high = (b.map(kind, end, to=element) for end in x)
            under_a_turn = b.map("ltu", width(x), 2 * half)
        elif kind == WRAPPING["mul"]:
            rises, ends = b.map("ge", y[0], 0), [b.map(kind, end, y[0]) for end in x]
            low, high = b.select(rises, *ends), b.select(rises, *reversed(ends))
            factor = b.map("maxu", b.select(rises, y[0], b.map(WRAPPING["sub"], 0, y[0])), 1)
            under_a_turn = b.map("leu", width(x), b.map("divu", -1, factor))
        else:
            low, high = (b.map(kind, *pair) for pair in zip(x, y if kind == WRAPPING["add"] else y[::-1], strict=True))
            one_is_a_point = x[0] is x[1] or y[0] is y[1]
            under_a_turn = b.constant(True, i1) if one_is_a_point else b.map("geu", width((low, high)), width(x))
        alike = b.map("and", under_a_turn, b.map("le", low, high))
        return b.select(alike, low, -half), b.select(alike, high, half - 1)

    def _arithmetic(self, op: tile.MapOp, x: Interval, y: Interval) -> Interval | None:
        b, kind = self.b, op.kind.data
        by_scalar = y[0] is y[1] or number(op.args[-1]) is not None
        if kind in WRAPPING.values():
            return self._wrapping(op, x, y) if by_scalar or kind != WRAPPING["mul"] else None
        match kind:
            case "add" | "min" | "max":
                return b.map(kind, x[0], y[0]), b.map(kind, x[1], y[1])
            case "sub":
                return b.sub(x[0], y[1]), b.sub(x[1], y[0])
            case "cast" if element_of(op.result) in (i32, i64):
                return b.cast(x[0], element_of(op.result)), b.cast(x[1], element_of(op.result))
            case "abs":
                flipped = b.sub(0, x[1]), b.sub(0, x[0])
                return b.map("max", b.map("max", x[0], flipped[0]), 0), b.map("max", x[1], flipped[1])
            case "div" | "shr" | "mul" if by_scalar:
                return self._monotonic(kind, x, y[0])
            case "rem" if by_scalar:
                # Within one period the remainder rises with x. Across periods it takes any value of x's signs.
                within = b.map("eq", *(b.map("div", end, y[0]) for end in x))
                largest = b.sub(b.map("abs", y[0]), 1)
                lowest = b.select(b.map("lt", x[0], 0), b.sub(0, largest), 0)
                return b.select(within, b.map(kind, x[0], y[0]), lowest), b.select(
                    within, b.map(kind, x[1], y[0]), largest
                )
            case "lt" | "le":
                return b.map(kind, x[1], y[0]), b.map(kind, x[0], y[1])
            case "gt" | "ge":
                return b.map(kind, x[0], y[1]), b.map(kind, x[1], y[0])
            case "eq" | "ne":
                every = b.map("and", b.map("ge", x[0], y[1]), b.map("le", x[1], y[0]))
                some = b.map("and", b.map("ge", x[1], y[0]), b.map("le", x[0], y[1]))
                return (every, some) if kind == "eq" else (b.negate(some), b.negate(every))
        return None


def masks_in(loop: Operation) -> list[tile.MapOp]:
    """The selects in a loop that choose by a tile of conditions, or that fill a whole tile."""
    return [
        op
        for op in loop.walk()
        if isinstance(op, tile.MapOp) and op.kind.data == "select" and len(shape_of(op.result)) == 2
    ]
