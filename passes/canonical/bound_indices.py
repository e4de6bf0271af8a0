from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.dialects.builtin import StringAttr, UnitAttr, i1
from xdsl.ir import BlockArgument, Operation, SSAValue

from attncc.abi import Source
from attncc.dialects import tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import Loop, Variable, defining_op, replace, variable_of
from attncc.dialects.functions import WRAPPING, unwrapped
from attncc.dialects.syntax import to_attribute
from attncc.dialects.types import element_bytes, element_of, is_float, is_integer, shape_of
from attncc.passes.analysis.match import kind_of, number
from attncc.passes.analysis.recurrence import increment_of
from attncc.passes.base import KernelPass
from attncc.passes.canonical.magnitudes import Magnitude, smaller

_ORDERINGS = ("lt", "le", "gt", "ge", "eq", "ne")
_FOLLOWED = ("add", "sub", "mul", "cast", "min", "max", "abs", "select", "div", "rem", "shr")
"""The functions that other passes reason about."""

_SPARE_BITS = 11
"""A factor that leaves fewer bits than this for a launch's integer is meant to wrap, as in a hash."""

_NOTHING = Magnitude.of(0)


@dataclass(frozen=True)
class BoundIndicesPass(KernelPass):
    """Find the integer arithmetic that cannot wrap around, which is all that later passes reason about.

    Before:  %start = mul_wrap(%program, 128)       After:  %start = mul(%program, 128)
             %hash = mul_wrap(%start, 16777619)             %hash = mul_wrap(%start, 16777619)
                                                            (and a limit of the kernel's: 128 * grid[0] < 2^31)

    Each index gets a bound in terms of the grid and the integer arguments. The bounds that are relied on become the
    kernel's limits, which every launch is checked against. If one fails, the driver compiles again with its integers
    `unbounded`. What is loaded from memory can be anything, until the kernel clamps it. The numbers do not change.
    """

    name = "attn-bound-indices"
    unbounded: tuple[Source, ...] = ()

    def run(self, kernel: tile.KernelOp) -> None:
        bounds, indices = _Bounds(kernel, self.unbounded), _indices(kernel)
        for op in list(kernel.walk()):
            if isinstance(op, Loop) and not bounds.has_short_span(op):
                op.attributes[tile.LONG_SPAN] = UnitAttr()
            elif isinstance(op, tile.MapOp) and op.result in indices:
                bounds.of(op.result)
                if op.result in bounds.exact:
                    op.kind = StringAttr(unwrapped(op.kind.data))
                elif op.kind.data == "abs":  # that of the least integer is itself
                    b = Builder.before(op)
                    replace(op, [b.map("max", op.args[0], b.map(WRAPPING["sub"], 0, op.args[0]))])
                elif op.kind.data in WRAPPING.values():
                    self.remark(op, "this arithmetic may wrap around, so its bounds are found only at run time", False)
        if limits := bounds.limits():
            kernel.properties["limits"] = to_attribute(limits)


def _divides_tile(op: tile.MapOp) -> bool:
    return op.kind.data in ("div", "rem") and bool(shape_of(op.result))


def _makes_bias(op: tile.MapOp) -> bool:
    """Whether it converts a sum of rows and columns to floats."""
    is_sum = unwrapped(kind_of(op.args[0]) or "") in ("add", "sub", "abs")
    return op.kind.data == "cast" and is_float(op.result) and is_sum and len(shape_of(op.result)) == 2


def _indices(kernel: tile.KernelOp) -> set[SSAValue]:
    """The integers behind comparisons, loops, descriptors, divided tiles and biases. No pass asks about the others."""
    work: list[SSAValue] = []
    for op in kernel.walk():
        if isinstance(op, scf.ForOp):
            work += op.operands[:3]
        elif isinstance(op, tile.DescribeOp | tile.LoadBoxOp | tile.StoreBoxOp):
            work += (operand for operand in op.operands if not shape_of(operand))
        elif isinstance(op, tile.MapOp) and op.kind.data in _ORDERINGS:
            work += op.args
        elif isinstance(op, tile.MapOp) and (_divides_tile(op) or _makes_bias(op)):
            work.append(op.args[0])
    found: set[SSAValue] = set()
    while work:
        if (value := work.pop()) not in found and is_integer(value) and element_of(value) != i1:
            found.add(value)
            if variable := variable_of(value):
                work += variable.sources
            elif unwrapped(kind_of(value) or "") in _FOLLOWED or isinstance(
                value.owner, tile.RearrangeOp | tile.AssumeOp
            ):
                work += defining_op(value).operands
    return found


class _Range(NamedTuple):
    """The elements of a value lie from `-below` to `above`."""

    below: Magnitude
    above: Magnitude

    @property
    def either(self) -> Magnitude:
        return self.below | self.above

    def negated(self) -> "_Range":
        return _Range(self.above, self.below)

    def plus(self, other: "_Range") -> "_Range":
        return _Range(self.below + other.below, self.above + other.above)

    def times(self, other: "_Range") -> "_Range":
        below = self.below * other.above | self.above * other.below
        return _Range(below, self.above * other.above | self.below * other.below)

    def hull(self, other: "_Range") -> "_Range":
        return _Range(self.below | other.below, self.above | other.above)


def _bits(value: SSAValue) -> int:
    return 1 if element_of(value) == i1 else 8 * element_bytes(value)


def _anything(value: SSAValue) -> _Range:
    half = 2 ** (_bits(value) - 1)
    return _Range(Magnitude.of(half), Magnitude.of(half - 1))


def _shrunk(x: _Range, divisor: float) -> _Range:
    """That of a quotient, whichever way it rounds."""
    share = Magnitude.of(1 / divisor)
    return _Range(x.below * share + Magnitude.of(bool(x.below.terms)), x.above * share)


class _Bounds:
    def __init__(self, kernel: tile.KernelOp, unbounded: Collection[Source]):
        self.kernel, self.unbounded = kernel, unbounded
        self.ranges: dict[SSAValue, _Range] = {}
        self.exact: set[SSAValue] = set()
        """The results that were found not to wrap."""
        self.assumed: list[tuple[Magnitude, int]] = []
        """What that rests on: bounds, and the bits of the types that they must fit."""

    def limits(self) -> list[Source]:
        """For the host: what must not be negative."""
        needed: list[tuple[Magnitude, int]] = []
        for bound, bits in sorted(self.assumed, key=lambda item: (item[1], -item[0].typical)):
            if not any(other.covers(bound) for other, _ in needed):
                needed.append((bound, bits))
        return [("sub", ("constant", 2 ** (bits - 1) - 1), bound.source()) for bound, bits in needed]

    def _fits(self, found: _Range, like: SSAValue) -> bool:
        """Whether a range can be relied on to fit a value's type. If that depends on the launch, it is noted."""
        bound, bits = found.either, _bits(like)
        if bound.constant >= 2 ** (bits - 1) or any(x > 2 ** (bits - 1 - _SPARE_BITS) for x in bound.coefficients):
            return False
        if bound.coefficients:
            self.assumed.append((bound, bits))
        return True

    def has_short_span(self, loop: Loop) -> bool:
        """Whether the distance from a loop's start to its end fits the type of its index."""
        if not isinstance(loop, scf.ForOp):
            return False
        return self._fits(self.of(loop.ub).plus(self.of(loop.lb).negated()).plus(self.of(loop.step)), loop.ub)

    def of(self, value: SSAValue) -> _Range:
        if value not in self.ranges:
            self.ranges[value] = (is_integer(value) and self._find(value)) or _anything(value)
        return self.ranges[value]

    def _given(self, source: Source) -> Magnitude | None:
        return None if source in self.unbounded else Magnitude.given(source)

    def _find(self, value: SSAValue) -> _Range | None:
        op = defining_op(value)
        if (constant := number(value)) is not None:
            return _Range(Magnitude.of(-constant), Magnitude.of(constant))
        if variable := variable_of(value):
            return self._carried(op, variable)
        match op:
            case tile.KernelOp() if isinstance(value, BlockArgument):
                given = self._given(op.source(value))
                return given and _Range(given, given)
            case tile.GridOp():
                given = self._given(("grid", op.axis.value.data))
                return _Range(_NOTHING, given or _anything(value).above)
            case scf.ForOp():
                return self._index_of(op)
            case tile.RangeOp():
                return _Range(_NOTHING, Magnitude.of(shape_of(value)[0] - 1))
            case tile.RearrangeOp() | tile.AssumeOp():
                return self.of(op.source)
            case tile.MapOp() if is_integer(op.args[-1]) and unwrapped(op.kind.data) in (*_FOLLOWED, "and"):
                return self._arithmetic(op)
        return None

    def _index_of(self, loop: scf.ForOp) -> _Range:
        """The index stays under the end. A step more must not wrap either, or the loop as written would not stop."""
        last = Magnitude.of(2 ** (_bits(loop.ub) - 1) - (number(loop.step) or 1))
        return _Range(self.of(loop.lb).below, smaller(self.of(loop.ub).above, last))

    def _carried(self, owner: Operation, variable: Variable) -> _Range | None:
        """That of a branch's result, or of a variable to which each step of a loop adds the same."""
        if isinstance(owner, scf.IfOp):
            if_true, if_false = variable.sources
            return self.of(if_true).hull(self.of(if_false))
        (initial, *yielded), argument = variable.sources, variable.argument
        if not isinstance(owner, scf.ForOp) or (increment := increment_of(argument, yielded[0], owner)) is None:
            return None
        span = self.of(owner.ub).above + self.of(owner.lb).below
        steps = _Range(_NOTHING, span * Magnitude.of(1 / (number(owner.step) or 1)) + Magnitude.of(1))
        found = self.of(initial).plus(steps.times(self.of(increment)))
        return found if self._fits(found, argument) else None

    def _arithmetic(self, op: tile.MapOp) -> _Range | None:
        kind, constant = unwrapped(op.kind.data), number(op.args[-1])
        x, y = self.of(op.args[kind == "select"]), self.of(op.args[-1])
        match kind:
            case "select":
                return x.hull(y)
            case "min":
                return _Range(x.below | y.below, smaller(x.above, y.above))
            case "max":
                return _Range(smaller(x.below, y.below), x.above | y.above)
            case "div":
                return _shrunk(x, constant) if constant and constant > 0 else _Range(x.either, x.either)
            case "shr":
                return _shrunk(x, 2**constant) if constant is not None and 0 <= constant < _bits(op.result) else x
            case "rem":
                return _Range(y.either if x.below.terms else _NOTHING, y.either)
            case "and":
                return y if constant is not None and constant >= 0 else None
            case "cast" if _bits(op.result) >= _bits(op.args[0]):
                return x
            case "add" | "sub":
                found = x.plus(y if kind == "add" else y.negated())
            case "mul":
                found = x.times(y)
            case _:
                found = _Range(_NOTHING, x.either) if kind == "abs" else x
        if not self._fits(found, op.result):
            return None
        self.exact.add(op.result)
        return found
