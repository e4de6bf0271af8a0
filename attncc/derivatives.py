"""The one table of derivatives. Mods and kernels each spell its formulas in their own terms."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Formula:
    """An operator or a libdevice function, applied to formulas and numbers. One with no operands is a variable."""

    name: str
    operands: tuple["Term", ...] = ()

    def __add__(self, other: "Term") -> "Formula":
        return Formula("add", (self, other))

    def __sub__(self, other: "Term") -> "Formula":
        return Formula("sub", (self, other))

    def __rsub__(self, other: float) -> "Formula":
        return Formula("sub", (other, self))

    def __mul__(self, other: "Term") -> "Formula":
        return Formula("mul", (self, other))

    def __truediv__(self, other: "Term") -> "Formula":
        return Formula("div", (self, other))

    def __rtruediv__(self, other: float) -> "Formula":
        return Formula("div", (other, self))

    def __neg__(self) -> "Formula":
        return self * -1.0


Term = Formula | float

RESULT = r = Formula("r")
ARGUMENTS = x, y, z = Formula("x"), Formula("y"), Formula("z")


def _function(name: str) -> Callable[..., Formula]:
    return lambda *operands: Formula(name, operands)


_eq, _ne, _lt, _le, _gt, _ge, _not, _select = map(_function, ("eq", "ne", "lt", "le", "gt", "ge", "not", "select"))
_exp, _log, _pow, _rsqrt, _floor, _trunc = map(_function, ("exp", "log", "pow", "rsqrt", "floor", "trunc"))
_sin, _cos, _sinh, _cosh = map(_function, ("sin", "cos", "sinh", "cosh"))


@dataclass(frozen=True)
class Partial:
    """A function's derivative by one argument. It is `slope` where the `gate` holds, and 0 elsewhere, come what may."""

    slope: Term = 1.0
    gate: Formula | None = None


def _slopes(*slopes: Term) -> list[Partial]:
    return [Partial(slope) for slope in slopes]


def _picks(*gates: Formula | None) -> list[Partial | None]:
    return [gate and Partial(gate=gate) for gate in gates]


_ERF = _exp(-x * x) * (2 / math.sqrt(math.pi))
_SIGN = _select(_gt(x, 0.0), 1.0, _select(_lt(x, 0.0), -1.0, 0.0))
_SHARED_IN_A_TIE = _select(_eq(x, y), 0.5, 1.0)

PARTIALS: dict[str, Sequence[Partial | None]] = {
    **dict.fromkeys(("sign", "floor", "ceil", "trunc", "round", "rint", "nearbyint", "detach"), (None,)),
    "floor_divide": [None, None],
    "convert": _slopes(1.0),
    "add": _slopes(1.0, 1.0),
    "sub": _slopes(1.0, -1.0),
    "neg": _slopes(-1.0),
    "mul": _slopes(y, x),
    "fma": _slopes(y, x, 1.0),
    "div": _slopes(1 / y, -r / y),
    "reciprocal": _slopes(-r * r),
    "remainder": _slopes(1.0, -_floor(x / y)),
    "fmod": _slopes(1.0, -_trunc(x / y)),
    "abs": _slopes(_SIGN),
    "copysign": [Partial(_select(_eq(r, x), 1.0, -1.0), _ne(x, 0.0)), None],
    "maximum": [Partial(_SHARED_IN_A_TIE, _ge(x, y)), Partial(_SHARED_IN_A_TIE, _le(x, y))],
    "minimum": [Partial(_SHARED_IN_A_TIE, _le(x, y)), Partial(_SHARED_IN_A_TIE, _ge(x, y))],
    **dict.fromkeys(("clamp_min", "fmax"), _picks(_ge(x, y), _lt(x, y))),
    **dict.fromkeys(("clamp_max", "fmin"), _picks(_le(x, y), _gt(x, y))),
    "relu": _picks(_gt(x, 0.0)),
    "saturate": _picks(_eq(r, x)),
    "where": _picks(None, x, _not(x)),
    "masked_fill": _picks(_not(y), None, y),
    "exp": _slopes(r),
    "exp2": _slopes(r * math.log(2)),
    "exp10": _slopes(r * math.log(10)),
    "expm1": _slopes(r + 1.0),
    "log": _slopes(1 / x),
    "log2": _slopes(1 / math.log(2) / x),
    "log10": _slopes(1 / math.log(10) / x),
    "log1p": _slopes(1 / (x + 1.0)),
    "pow": [Partial(y * _pow(x, y - 1.0), _ne(y, 0.0)), Partial(r * _log(x), _ne(x, 0.0))],
    "sqrt": _slopes(0.5 / r),
    "rsqrt": _slopes(r * r * r * -0.5),
    "cbrt": _slopes(1 / 3 / (r * r)),
    "hypot": _slopes(x / r, y / r),
    "sigmoid": _slopes(r * (1 - r)),
    "sin": _slopes(_cos(x)),
    "cos": _slopes(-_sin(x)),
    "tan": _slopes(r * r + 1.0),
    "asin": _slopes(_rsqrt(1 - x * x)),
    "acos": _slopes(-_rsqrt(1 - x * x)),
    "atan": _slopes(1 / (x * x + 1.0)),
    "atan2": _slopes(y / (x * x + y * y), -x / (x * x + y * y)),
    "sinh": _slopes(_cosh(x)),
    "cosh": _slopes(_sinh(x)),
    "tanh": _slopes(1 - r * r),
    "asinh": _slopes(_rsqrt(x * x + 1.0)),
    "acosh": _slopes(_rsqrt(x * x - 1.0)),
    "atanh": _slopes(1 / (1 - x * x)),
    "erf": _slopes(_ERF),
    "erfc": _slopes(-_ERF),
    "erfinv": _slopes(_exp(r * r) * (math.sqrt(math.pi) / 2)),
    "normcdf": _slopes(_exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))),
}
"""For each function, by its name in PyTorch or else in libdevice: the derivative of its result `r` by each of its
arguments `x`, `y` and `z`. None stands for 0."""
