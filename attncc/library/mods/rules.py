"""ATen's elementwise ops in Triton. A rule's operands have already been promoted to the type of its result."""

import functools
import math
from collections.abc import Callable

from attncc.library.mods.expression import Node, apply, constant, test, where

_SMALL_FACTOR = 1 << 12
"""A larger factor may be meant to wrap, as in a hash."""

_UNROLLED_POWER = 8

_LARGE = 2.0**127


def _add(x: Node, y: Node) -> Node:
    return apply("{0} | {1}" if x.kind == "int1" else "{0} + {1}", x, y, natural=x.natural and y.natural)


def _multiply(x: Node, y: Node) -> Node:
    small = any(factor.number is not None and factor.number <= _SMALL_FACTOR for factor in (x, y))
    return apply("{0} & {1}" if x.kind == "int1" else "{0} * {1}", x, y, natural=small and x.natural and y.natural)


def _maximum(x: Node, y: Node) -> Node:
    return apply("{0} | {1}" if x.kind == "int1" else "tl.maximum({0}, {1})", x, y, natural=x.natural or y.natural)


def _minimum(x: Node, y: Node) -> Node:
    return apply("{0} & {1}" if x.kind == "int1" else "tl.minimum({0}, {1})", x, y, natural=x.natural and y.natural)


def _rounds_up(x: Node, y: Node) -> Node:
    """Whether truncating `x / y` rounds it up."""
    return test("({0} != 0) & (({1} < 0) != ({2} < 0))", _truncated_remainder(x, y), x, y)


def _truncated_remainder(x: Node, y: Node) -> Node:
    return apply("libdevice.fmod({0}, {1})" if x.kind == "float32" else "{0} % {1}", x, y, natural=x.natural)


def _floor_divide(x: Node, y: Node) -> Node:
    if x.kind == "float32":
        return apply("tl.floor(({0} - {1}) / {2} + 0.5)", x, _remainder(x, y), y)
    if x.natural and y.natural:
        return apply("{0} // {1}", x, y, natural=True)
    if y.natural:  # a form whose bounds the compiler can follow
        return apply("tl.where({0} < 0, {0} - ({1} - 1), {0}) // {1}", x, y)
    return apply("tl.where({0}, {1} // {2} - 1, {1} // {2})", _rounds_up(x, y), x, y)


def _remainder(x: Node, y: Node) -> Node:
    rest = _truncated_remainder(x, y)
    if x.natural and y.natural:
        return rest
    short = test("{0} < 0", rest) if y.natural else _rounds_up(x, y)
    return apply("tl.where({0}, {1} + {2}, {1})", short, rest, y, natural=y.natural)


def _refined(estimate: Node, product: Node, factor: Node, slope: Node) -> Node:
    """One Newton step towards `estimate * factor == product`, which makes a whole result exact.

    What is computed from indices is often rounded to a bucket next. The IEEE instructions would do too, but each
    is a subroutine call, around which the kernel spills.
    """
    if "score" in estimate.inputs:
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
    if x.kind != "float32":
        return apply("{0} // {1}", x, y, natural=x.natural and y.natural)
    quotient = apply("{0} / {1}", x, y)
    quotient = _refined(quotient, x, y, apply("1 / {0}", y))
    return quotient if rounding_mode is None else apply("libdevice.trunc({0})", quotient)


def _power(x: Node, y: Node) -> Node:
    if y.number is not None and y.number in range(_UNROLLED_POWER + 1):
        return functools.reduce(_multiply, [x] * int(y.number), constant(1, x.kind))
    if x.kind != "float32":
        if x.number != 2:
            raise NotImplementedError(f"on integers, unless the base is 2 or the exponent at most {_UNROLLED_POWER}")
        return apply("tl.where({1} < 0, 0, {0} << {1})", 1, y)
    if x.number is not None and 0 < x.number < math.inf:
        return apply("tl.exp2({0} * {1})", y, math.log2(x.number))
    return apply("libdevice.pow({0}, {1})", x, y)


def _template(text: str, natural: bool = False) -> Callable[..., Node]:
    return lambda *args: apply(text, *args, natural=natural)


def _rounding(text: str) -> Callable[[Node], Node]:
    return lambda x: apply(text, x) if x.kind == "float32" else x


def _and(x: Node, y: Node) -> Node:
    return apply("{0} & {1}", x, y, natural=x.natural or y.natural)


def _shift_right(x: Node, y: Node) -> Node:
    return apply("{0} >> {1}", x, y, natural=x.natural)


_IN_LIBDEVICE = "tan asin acos atan atan2 sinh cosh asinh acosh atanh log10 log1p expm1 erfc erfinv lgamma hypot"

RULES: dict[str, Callable[..., Node]] = {
    "add": _add,
    "sub": _template("{0} - {1}"),
    "rsub": _template("{1} - {0}"),
    "mul": _multiply,
    "div": _divide,
    "reciprocal": lambda x: _divide(constant(1, x.kind), x),
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "fmod": _truncated_remainder,
    "pow": _power,
    "neg": _template("-{0}"),
    "abs": _template("tl.abs({0})", natural=True),
    "sign": lambda x: apply("tl.where({0} > 0, {1}, tl.where({0} < 0, {2}, {0}))", x, 1, -1),
    **dict.fromkeys(("maximum", "fmax"), _maximum),
    **dict.fromkeys(("minimum", "fmin"), _minimum),
    "clamp_min": _maximum,
    "clamp_max": _minimum,
    "relu": lambda x: _maximum(x, constant(0, x.kind)),
    **dict.fromkeys(("bitwise_and", "logical_and"), _and),
    **dict.fromkeys(("bitwise_or", "logical_or"), _template("{0} | {1}")),
    **dict.fromkeys(("bitwise_xor", "logical_xor"), _template("{0} ^ {1}")),
    **dict.fromkeys(("bitwise_not", "logical_not"), _template("~{0}")),
    **dict.fromkeys(("__lshift__", "bitwise_left_shift"), _template("{0} << {1}")),
    **dict.fromkeys(("__rshift__", "bitwise_right_shift"), _shift_right),
    **{name: _template(f"tl.{name}({{0}})") for name in ("exp", "exp2", "log", "log2", "rsqrt", "sin", "cos", "erf")},
    "sqrt": _square_root,
    "sigmoid": _template("1 / (1 + tl.exp(-{0}))"),
    "tanh": _template("2 / (1 + tl.exp(-2 * {0})) - 1"),  # within 3e-7, in a quarter of libdevice's instructions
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
    name: functools.partial(test, f"{{0}} {operator} {{1}}") for name, operator in _OPERATORS.items()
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
