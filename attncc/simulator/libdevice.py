"""The libdevice functions and the one-instruction assembly that the simulator knows."""

import math
import re
from collections.abc import Callable

import numpy as np
import torch

from attncc.dialects.functions import Array
from attncc.errors import SimulationError


def _from_torch(function: Callable[..., torch.Tensor]) -> Callable[..., Array]:
    return lambda *args: function(*(torch.from_numpy(np.array(arg)) for arg in args)).numpy()


_RENAMED: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(("ex2", "exp2"), np.exp2),
    **dict.fromkeys(("lg2", "log2"), np.log2),
    **dict.fromkeys(("pow", "powi"), np.power),
    **dict.fromkeys(("rint", "nearbyint"), np.rint),
    **dict.fromkeys(("fdivide", "div", "fdiv"), np.divide),
    **dict.fromkeys(("rcp", "frcp"), np.reciprocal),
    **dict.fromkeys(("rsqrt", "frsqrt"), lambda x: 1 / np.sqrt(x)),
    **dict.fromkeys(("finite", "isfinite"), np.isfinite),
    **{"fadd": np.add, "fsub": np.subtract, "fmul": np.multiply, "dmul": np.multiply, "fsqrt": np.sqrt},
    **{name: _from_torch(getattr(torch, name)) for name in ("erf", "erfc", "erfinv", "lgamma")},
    "normcdf": _from_torch(torch.special.ndtr),
    "exp10": lambda x: np.exp(x * math.log(10)),
    "fma": lambda a, b, c: a.astype(np.float64) * b + c,
    "round": lambda x: np.trunc(x + np.copysign(0.5, x.astype(np.float64))),
    "saturate": lambda x: np.clip(x, 0, 1),
}

_AS_IN_NUMPY = {
    *("exp", "expm1", "log", "log10", "log1p", "sqrt", "cbrt", "hypot", "floor", "ceil", "trunc", "abs", "fabs"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("fmax", "fmin", "fmod", "copysign", "isnan", "isinf", "signbit", "ldexp"),
}


def _named(*spellings: str) -> Callable[..., Array] | None:
    for name in spellings:
        if name in _RENAMED or name in _AS_IN_NUMPY:
            return _RENAMED.get(name) or getattr(np, name)
    return None


def libdevice_function(symbol: str) -> Callable[..., Array]:
    name = symbol.removeprefix("__nv_").removeprefix("fast_").removesuffix("_rn")
    if (function := _named(name, name[:-1])) is None:
        raise SimulationError(f"the simulator does not know the libdevice function {symbol}", way_out="run on a GPU")
    return function


def assembly_function(text: str) -> Callable[..., Array]:
    instruction = re.fullmatch(r"\s*(\w+)(?:\.approx|\.rn)?(?:\.ftz)?\.f32\s+\$0,\s*\$1(?:,\s*\$2)?;\s*", text)
    if instruction is None or (function := _named(instruction[1], f"f{instruction[1]}")) is None:
        way_out = "run on a GPU; the simulator knows only single instructions of the form `tanh.approx.f32 $0, $1;`"
        raise SimulationError(f"the simulator cannot run the inline assembly {text!r}", way_out=way_out)
    return function
