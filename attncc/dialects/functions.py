"""The elementwise functions of `tile.map`. Their NumPy forms define them, for the simulator and for constants."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from xdsl.dialects.builtin import i1
from xdsl.ir import Attribute, SSAValue

from attncc.dialects.types import element_bytes, element_of, is_float, numpy_type, pointee_of

Array = Any
"""A NumPy array or scalar."""

LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class Function:
    arity: int
    compute: Callable[..., Array]
    unsigned: bool = False
    """Reads its integer operands as unsigned."""


def _divide(a: Array, b: Array) -> Array:
    """Integer division rounds toward zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _multiply_high(a: Array, b: Array) -> Array:
    """The widest products are taken in Python's integers."""
    wide = np.uint64 if a.itemsize < 8 else object
    product = np.asarray(a).astype(wide) * np.asarray(b).astype(wide)
    return np.asarray(product >> 8 * a.itemsize, wide).astype(a.dtype)


COMPARISONS = {
    "eq": Function(2, np.equal),
    "ne": Function(2, np.not_equal),
    "lt": Function(2, np.less),
    "le": Function(2, np.less_equal),
    "gt": Function(2, np.greater),
    "ge": Function(2, np.greater_equal),
    "ltu": Function(2, np.less, unsigned=True),
    "leu": Function(2, np.less_equal, unsigned=True),
    "gtu": Function(2, np.greater, unsigned=True),
    "geu": Function(2, np.greater_equal, unsigned=True),
}

# `evaluate` converts every result to its type, which is all that there is to most of these.
CONVERSIONS = {
    "cast": Function(1, np.asarray),
    "castu": Function(1, np.asarray, unsigned=True),
    "bitcast": Function(1, np.asarray),
}

FUNCTIONS = {
    **COMPARISONS,
    **CONVERSIONS,
    "add": Function(2, np.add),
    "sub": Function(2, np.subtract),
    "mul": Function(2, np.multiply),
    "mul_rn": Function(2, np.multiply),  # never fused into a multiply-add
    "mulhi": Function(2, _multiply_high, unsigned=True),
    "div": Function(2, _divide),
    "divu": Function(2, np.floor_divide, unsigned=True),
    "div_rn": Function(2, np.divide),
    "rem": Function(2, np.fmod),
    "remu": Function(2, np.fmod, unsigned=True),
    "min": Function(2, np.fmin),
    "max": Function(2, np.fmax),
    "minu": Function(2, np.minimum, unsigned=True),
    "maxu": Function(2, np.maximum, unsigned=True),
    "min_nan": Function(2, np.minimum),
    "max_nan": Function(2, np.maximum),
    "and": Function(2, np.bitwise_and),
    "or": Function(2, np.bitwise_or),
    "xor": Function(2, np.bitwise_xor),
    "shl": Function(2, np.left_shift),
    "shr": Function(2, np.right_shift),
    "shru": Function(2, np.right_shift, unsigned=True),
    "popcount": Function(1, np.bitwise_count, unsigned=True),  # of 32 bits
    "offset": Function(2, np.add),  # a pointer plus a number of elements
    "select": Function(3, np.where),
    "fma": Function(3, lambda a, b, c: a.astype(np.float64) * b + c),
    "abs": Function(1, np.abs),
    "floor": Function(1, np.floor),
    "ceil": Function(1, np.ceil),
    "rcp": Function(1, np.reciprocal),  # one instruction, which flushes subnormals
    "sqrt": Function(1, np.sqrt),
    "sqrt_rn": Function(1, np.sqrt),
    "rsqrt": Function(1, lambda x: 1 / np.sqrt(x)),
    "exp": Function(1, np.exp),
    "exp2": Function(1, np.exp2),
    "log": Function(1, np.log),
    "log2": Function(1, np.log2),
    "sin": Function(1, np.sin),
    "cos": Function(1, np.cos),
    "erf": Function(1, np.vectorize(math.erf, otypes=[float])),
}

PACKED = {kind: f"{kind}_x2" for kind in ("add", "sub", "mul", "fma")}
"""The same functions of float32, computed two elements to an instruction. ptxas would fuse a packed `mul_rn`."""

FUNCTIONS |= {packed: FUNCTIONS[kind] for kind, packed in PACKED.items()}

WRAPPING = {kind: f"{kind}_wrap" for kind in ("add", "sub", "mul", "cast")}
"""The same functions of integers, where the result may wrap around. Passes rely on the plain ones not to."""

FUNCTIONS |= {wrapping: FUNCTIONS[kind] for kind, wrapping in WRAPPING.items()}

_ARITHMETIC = {"add", "sub", "div", "divu", "rem", "remu", "shl", "shr", "shru"}
"""An i1 is a number of one bit to these, and wraps. NumPy would take it for a truth value."""

REDUCTIONS = ("add", "mul", "min", "max", "min_nan", "max_nan", "minu", "maxu", "and", "or", "xor")
"""The functions that are associative and commutative."""


def unwrapped(kind: str) -> str:
    """What a function computes, whether or not it may wrap."""
    return kind.removesuffix("_wrap")


def neutral(kind: str, result: SSAValue) -> float | None:
    """The right operand with which the function gives back its left one."""
    kind = unwrapped(kind)
    if kind in ("add", "sub", "or", "xor", "shl", "shr", "shru", "offset"):
        return 0
    if kind in ("mul", "mul_rn", "div", "divu") or (kind == "and" and element_of(result) == i1):
        return 1
    return {"max": -math.inf, "max_nan": -math.inf, "min": math.inf, "min_nan": math.inf}.get(kind)


def widened(x: Array) -> Array:
    """Floats of under 32 bits as float32, in which they are computed."""
    return x.astype(np.float32) if x.itemsize < 4 and x.dtype.kind not in "biu" else x


def evaluate(name: str, operands: Sequence[Array], result: Attribute) -> Array:
    """Apply a function as the GPU would: integers wrap, and nothing traps. The caller silences NumPy's warnings."""
    function, dtype, name = FUNCTIONS[name], numpy_type(result), unwrapped(name)
    if name == "bitcast":
        return operands[0].view(dtype)
    operands = list(map(widened, operands))
    if function.unsigned:
        operands = [x.view(f"u{x.itemsize}") if x.dtype.kind == "i" else x for x in operands]
    if name == "offset":
        operands[1] = operands[1].astype(np.int64) * element_bytes(pointee_of(result))
    if name in _ARITHMETIC and operands[0].dtype.kind == "b":
        operands = [x.astype(np.uint8) for x in operands]
    value = np.asarray(function.compute(*operands))
    if dtype.kind == "b" and value.dtype.kind != "b":
        value = value.astype(np.int64) & 1
    elif name in CONVERSIONS and dtype.kind != "b":
        if name == "cast" and value.dtype.kind == "b":
            value = -value.astype(np.int8)
        elif name == "castu" and value.dtype.kind == "f":
            value = value.astype(f"u{dtype.itemsize}")
        elif is_float(result) and dtype.itemsize == 1:
            largest = float(ml_dtypes.finfo(dtype).max)
            value = np.clip(value, -largest, largest)
    return np.asarray(value).astype(dtype, copy=False)[()]


def evaluate_numbers(kind: str, numbers: Sequence[float], args: Sequence[SSAValue], result: SSAValue) -> float:
    """Apply a function to Python's numbers, which stand for values with the element types of `args`."""
    with np.errstate(all="ignore"):
        arrays = [np.asarray(x).astype(numpy_type(arg)) for x, arg in zip(numbers, args, strict=True)]
        value = evaluate(kind, arrays, element_of(result))
    return float(value) if is_float(result) else int(value)
