"""ATen's elementwise ops in Triton. A rule's operands already have the dtype of its result.

A rule gives the exact result, which its caller wraps or rounds to that dtype. For integers it also gives bounds.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable

from attncc.library.mods.expression import Bounds, Node, alike, apply, arithmetic, constant, kind_for, test, where

_UNROLLED_POWER = 8

_LARGE = 2.0**127

_WIDEST = 64
"""A shift by this many bits or more, or by fewer than 0, moves every bit out."""

_LINEAR_TANH = 2.0**-7
"""Under this, x is closer to tanh(x) than a difference from 1 can be."""


def _corners(function: Callable[[int, int], int]) -> Callable[[Bounds, Bounds], Bounds]:
    """The bounds of a function that is monotonic in each argument."""
    return lambda x, y: Bounds.around(*itertools.starmap(function, itertools.product(x, y)))


def _magnitude(x: Bounds) -> int:
    return max(-x.low, x.high)


def _bitwise_bounds(*operands: Bounds) -> Bounds:
    bits = max(max(x.high, ~x.low).bit_length() for x in operands)
    return Bounds.signed(bits) if any(x.low < 0 for x in operands) else Bounds(0, 2**bits - 1)


def _and_bounds(x: Bounds, y: Bounds) -> Bounds:
    ceilings = [z.high for z in (x, y) if z.low >= 0]
    return Bounds(0, min(ceilings)) if ceilings else _bitwise_bounds(x, y)


def _quotient_bounds(x: Bounds, y: Bounds) -> Bounds:
    """Whichever way it rounds."""
    if y.low < 0:
        return Bounds(-_magnitude(x), _magnitude(x))
    return Bounds(min(x.low // max(y.low, 1), 0), max(x.high // max(y.low, 1), 0))


def _add(x: Node, y: Node) -> Node:
    return arithmetic("{0} | {1}" if x.kind == "int1" else "{0} + {1}", x, y, bounds=_corners(operator.add))


def _subtract(x: Node, y: Node) -> Node:
    return arithmetic("{0} - {1}", x, y, bounds=_corners(operator.sub))


def _multiply(x: Node, y: Node) -> Node:
    """A product that is not of the score is rounded by itself, since the last bit may decide a comparison."""
    if x.is_float and ("score" not in x.inputs | y.inputs or 0 in (x.number, y.number)):
        return apply("libdevice.mul_rn({0}, {1})", x, y)
    return arithmetic("{0} & {1}" if x.kind == "int1" else "{0} * {1}", x, y, bounds=_corners(operator.mul))


def _negate(x: Node) -> Node:
    template = "{0} * -1.0" if x.is_float else "-{0}"  # Triton's `-x` is `0 - x`, which never gives -0.0
    return arithmetic(template, x, bounds=lambda x: Bounds(-x.high, -x.low))


def _invert(x: Node) -> Node:
    return arithmetic("~{0}", x, bounds=lambda x: Bounds(~x.high, ~x.low))


def _absolute(x: Node) -> Node:
    return x if x.natural else arithmetic("tl.abs({0})", x, bounds=lambda x: Bounds(0, _magnitude(x)))


def _sign(x: Node) -> Node:
    template = "tl.where({0} > 0, 1, tl.where({0} < 0, -1, 0))"
    return apply(f"{template}.to(tl.{x.kind})", x, bounds=None if x.is_float else Bounds(-(not x.natural), 1))


def _extreme(name: str, passes_nan: bool = True) -> Callable[[Node, Node], Node]:
    pick, logical = (max, "{0} | {1}") if name == "maximum" else (min, "{0} & {1}")

    def rule(x: Node, y: Node) -> Node:
        nan = ", tl.PropagateNan.ALL" if passes_nan and x.is_float else ""
        return arithmetic(logical if x.kind == "int1" else f"tl.{name}({{0}}, {{1}}{nan})", x, y, bounds=_corners(pick))

    return rule


_maximum, _minimum = _extreme("maximum"), _extreme("minimum")


def _rounds_up(x: Node, y: Node) -> Node:
    """Whether truncating `x / y` rounds it up."""
    return test("({0} != 0) & (({1} < 0) != ({2} < 0))", _truncated_remainder(x, y), x, y)


def _truncated_remainder(x: Node, y: Node) -> Node:
    def bounds(x: Bounds, y: Bounds) -> Bounds:
        return Bounds(-_magnitude(y) + 1 if x.low < 0 else 0, max(_magnitude(y) - 1, 0))

    if x.is_float:
        return apply("libdevice.fmod({0}, {1})", x, y)
    # The least integer divided by -1 does not fit its type, so neither is its remainder defined there.
    return arithmetic("{0} % {1}", x, y if y.natural else _absolute(y), bounds=bounds)


def _floor_divide(x: Node, y: Node) -> Node:
    if x.is_float:
        return apply("tl.where({2} == 0, {0} / {2}, tl.floor(({0} - {1}) / {2} + 0.5))", x, _remainder(x, y), y)
    if x.natural and y.natural:
        return arithmetic("{0} // {1}", x, y, bounds=_quotient_bounds)
    if y.natural and x.bounds.low - y.bounds.high >= -(2**63):  # a form whose bounds the compiler can follow
        lowered = _subtract(x, _subtract(y, constant(1, "int32")))
        return arithmetic("{0} // {1}", where(test("{0} < 0", x), lowered, x), y, bounds=_quotient_bounds)
    quotient = arithmetic("{0} // {1}", x, y, bounds=_quotient_bounds)
    return where(_rounds_up(x, y), _subtract(quotient, constant(1, "int32")), quotient)


def _remainder(x: Node, y: Node) -> Node:
    rest = _truncated_remainder(x, y)
    if x.natural and y.natural:
        return rest
    short = test("{0} < 0", rest) if y.natural else _rounds_up(x, y)
    bounds = None if x.is_float else Bounds(min(y.bounds.low, 0), max(y.bounds.high - 1, 0))
    return apply("tl.where({0}, {1} + {2}, {1})", short, *alike(rest, y), bounds=bounds)


def _refined(estimate: Node, product: Node, factor: Node, slope: Node) -> Node:
    """One Newton step towards `estimate * factor == product`, which makes a whole result exact.

    What is computed from indices is often rounded to a bucket next. The IEEE instructions would do too, but each
    is a subroutine call, around which the kernel spills.
    """
    if "score" in estimate.inputs or estimate.kind == "float64":
        return estimate
    residual = apply("tl.fma(-{0}, {1}, {2})", estimate, factor, product)
    # Clamping turns NaN into a number too, so an estimate of 0 or infinity stays as it is.
    finite = (apply("tl.minimum(tl.maximum({0}, {1}), {2})", x, -_LARGE, _LARGE) for x in (residual, slope))
    return apply("tl.fma({0}, {1}, {2})", *finite, estimate)


def _square_root(x: Node) -> Node:
    root = apply("tl.sqrt({0})", x)
    return _refined(root, x, root, apply("0.5 / {0}", root))


def _divide(x: Node, y: Node, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "floor":
        return _floor_divide(x, y)
    if not x.is_float:
        return arithmetic("{0} // {1}", x, y, bounds=_quotient_bounds)
    quotient = apply("{0} / {1}", x, y)
    quotient = _refined(quotient, x, y, apply("1 / {0}", y))
    return quotient if rounding_mode is None else apply("libdevice.trunc({0})", quotient)


def _power(x: Node, y: Node) -> Node:
    if y.number is not None and y.number in range(_UNROLLED_POWER + 1):
        return functools.reduce(_multiply, [x] * int(y.number) or [constant(1, x.kind)])
    if not x.is_float:
        if x.number != 2:
            raise NotImplementedError(f"on integers, unless the base is 2 or the exponent at most {_UNROLLED_POWER}")
        return _shift_left(constant(1, "int32"), y)
    if x.number is not None and 0 < x.number < math.inf and x.kind == "float32":
        return apply("tl.exp2({0} * {1})", y, math.log2(x.number))
    return apply("libdevice.pow({0}, {1})", x, y)


def _tanh(x: Node) -> Node:
    """In float32 it is within 3e-7, in a quarter of libdevice's instructions."""
    if x.kind == "float64":
        return apply("libdevice.tanh({0})", x)
    return apply("tl.where(tl.abs({0}) < {1}, {0}, 2 / (1 + tl.exp(-2 * {0})) - 1)", x, _LINEAR_TANH)


def _shift_count(y: Node) -> tuple[Node, Node | None]:
    """A count that a shift is defined for, and whether it is the given one, if that is in doubt."""
    defined = Bounds(0, _WIDEST - 1)
    if y.bounds.within(defined):
        return y, None
    inside = test(f"({{0}} >= 0) & ({{0}} < {_WIDEST})", y)
    return apply(f"tl.where({{0}}, {{1}}, {_WIDEST - 1})", inside, y, bounds=defined), inside


def _shift(template: str, x: Node, count: Node, function: Callable[[int, int], int]) -> Node:
    if count.bounds.high > 31 and kind_for(x.bounds) == "int32":  # the count must be under the width of the type
        x = apply("{0}.to(tl.int64)", x, kind="int64")
    return arithmetic(template, x, count, bounds=_corners(function))


def _shift_left(x: Node, y: Node) -> Node:
    count, inside = _shift_count(y)
    shifted = _shift("{0} << {1}", x, count, operator.lshift)
    return shifted if inside is None else where(inside, shifted, constant(0, "int32"))


def _shift_right(x: Node, y: Node) -> Node:
    return _shift("{0} >> {1}", x, _shift_count(y)[0], operator.rshift)


def _template(text: str) -> Callable[..., Node]:
    return lambda *args: apply(text, *args)


def _bitwise(text: str, bounds: Callable[..., Bounds] = _bitwise_bounds) -> Callable[..., Node]:
    return lambda *args: arithmetic(text, *args, bounds=bounds)


def _rounding(text: str) -> Callable[[Node], Node]:
    return lambda x: apply(text, x) if x.is_float else x


_IN_LIBDEVICE = "tan asin acos atan atan2 sinh cosh asinh acosh atanh log10 log1p expm1 erfc erfinv lgamma hypot"

RULES: dict[str, Callable[..., Node]] = {
    "add": _add,
    "sub": _subtract,
    "mul": _multiply,
    "div": _divide,
    "reciprocal": lambda x: _divide(constant(1, x.kind), x),
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "fmod": _truncated_remainder,
    "pow": _power,
    "neg": _negate,
    "abs": _absolute,
    "sign": _sign,
    "maximum": _maximum,
    "minimum": _minimum,
    "fmax": _extreme("maximum", passes_nan=False),
    "fmin": _extreme("minimum", passes_nan=False),
    "clamp_min": _maximum,
    "clamp_max": _minimum,
    "relu": lambda x: _maximum(x, constant(0, x.kind)),
    **dict.fromkeys(("bitwise_and", "logical_and"), _bitwise("{0} & {1}", _and_bounds)),
    **dict.fromkeys(("bitwise_or", "logical_or"), _bitwise("{0} | {1}")),
    **dict.fromkeys(("bitwise_xor", "logical_xor"), _bitwise("{0} ^ {1}")),
    **dict.fromkeys(("bitwise_not", "logical_not"), _invert),
    **dict.fromkeys(("__lshift__", "bitwise_left_shift"), _shift_left),
    **dict.fromkeys(("__rshift__", "bitwise_right_shift"), _shift_right),
    **{name: _template(f"tl.{name}({{0}})") for name in ("exp", "exp2", "log", "log2", "rsqrt", "sin", "cos", "erf")},
    "sqrt": _square_root,
    "sigmoid": _template("1 / (1 + tl.exp(-{0}))"),
    "tanh": _tanh,
    "floor": _rounding("tl.floor({0})"),
    "ceil": _rounding("tl.ceil({0})"),
    "trunc": _rounding("libdevice.trunc({0})"),
    "round": _rounding("libdevice.rint({0})"),
    **{
        name: lambda *args, name=name: apply(f"libdevice.{name}({'{0}' if len(args) == 1 else '{0}, {1}'})", *args)
        for name in _IN_LIBDEVICE.split()
    },
}

_OPERATORS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}

COMPARISONS: dict[str, Callable[..., Node]] = {
    name: lambda x, y, sign=sign: test(f"{{0}} {sign} {{1}}", *alike(x, y)) for name, sign in _OPERATORS.items()
}
"""Their operands have been promoted to a common type instead."""

CHOICES: dict[str, tuple[int, Callable[..., Node]]] = {
    "where": (0, where),
    "masked_fill": (1, lambda x, condition, fill: where(condition, fill, x)),
}
"""With the position of the condition, which is not promoted."""

REDUCTIONS = {
    **dict.fromkeys(("sum", "any"), "add"),
    **dict.fromkeys(("prod", "all"), "mul"),
    **dict.fromkeys(("amax", "max"), "maximum"),
    **dict.fromkeys(("amin", "min"), "minimum"),
}
"""With the rule that combines two elements."""

TAKE_WIDE_NUMBERS = ("mul", "div", "floor_divide")
"""The ops that do not round a Python number to the 16 bits of the other operand."""
