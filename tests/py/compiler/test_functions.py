"""The integer functions that the simulator and constant folding share, against Python's own integers."""

import itertools
import operator

import numpy as np
import pytest
from xdsl.dialects.builtin import i1, i8, i16, i32, i64

from attncc.dialects.functions import COMPARISONS, FUNCTIONS, evaluate
from attncc.dialects.types import numpy_type


def quotient(a, b):
    return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)


def definitions(bits):
    """Before the result wraps. Each serves the unsigned function too, which has a `u` after its name."""
    return {
        **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul", "xor")},
        **{"and": operator.and_, "or": operator.or_, "shl": operator.lshift, "shr": operator.rshift},
        **{"div": quotient, "rem": lambda a, b: a - b * quotient(a, b), "min": min, "max": max},
        "mulhi": lambda a, b: a * b >> bits,
    }


KINDS = [kind for kind in FUNCTIONS if kind.removesuffix("u") in definitions(0)]


def samples(bits):
    """As bit patterns."""
    ends = 0, 1, 3, 7, -1, -2, 2 ** (bits - 1) - 1, 2 ** (bits - 1), 0x9E3779B97F4A7C15
    return sorted({x % 2**bits for x in ends})


def is_defined(kind, bits, a, b):
    if kind.startswith("sh"):
        return b < bits
    overflows = bits > 1 and kind in ("div", "rem") and (a, b) == (2 ** (bits - 1), 2**bits - 1)
    return not kind.startswith(("div", "rem")) or (b != 0 and not overflows)


def expected(kind, bits, *patterns):
    """An i1 is 0 or 1, as in Triton."""
    is_signed = bits > 1 and not FUNCTIONS[kind].unsigned
    numbers = [x - 2**bits * (is_signed and x >> (bits - 1)) for x in patterns]
    return definitions(bits)[kind.removesuffix("u")](*numbers) % 2**bits


@pytest.mark.parametrize("element", [i1, i8, i16, i32, i64], ids=str)
def test_integer_functions_of_scalars_and_tiles(element):
    bits = element.bitwidth
    for kind, a, b in itertools.product(KINDS, samples(bits), samples(bits)):
        if not is_defined(kind, bits, a, b):
            continue
        result = i1 if kind in COMPARISONS else element
        for shapes in itertools.product([(), (2,)], repeat=2):
            arrays = (np.full(shape, x, np.uint64) for shape, x in zip(shapes, (a, b), strict=True))
            with np.errstate(all="ignore"):
                actual = evaluate(kind, [x.astype(numpy_type(element))[()] for x in arrays], result)
            assert (actual.dtype, actual.shape) == (numpy_type(result), max(shapes))
            assert {int(x) % 2**bits for x in actual.flat} == {expected(kind, bits, a, b)}, (kind, a, b, shapes)
