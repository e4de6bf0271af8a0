"""Random mods over all dtypes compute what eager PyTorch computes from int64 indices."""

import math
import operator
import os
import random

import pytest
import torch
import triton.language as tl
from support.attention import check, qkv
from support.common import slow_unless

from attncc.driver.unscheduled import unscheduled
from attncc.library.kernels.arguments import Numbers
from attncc.library.mods.expression import apply
from attncc.library.mods.helpers import define_helper
from attncc.library.mods.record import record
from attncc.library.mods.replay import Replay, nodes_of
from attncc.library.mods.tape import INDICES
from attncc.library.planning.ranges import Extents, bits_of

SEEDS = int(os.environ.get("ATTNCC_RANDOM_MODS", "24"))
SIZE, STEPS = 16, 24

FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
INTEGERS = torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64
DTYPES = (*FLOATS, *INTEGERS, torch.bool)
NUMBERS = 0, 1, 2, 3, -1, -7, 31, 33, 100, 300, 65537, 2**31 - 1, -(2**31), 2**40 + 1, 0.1, -2.5, 1.7e9 + 1, 1e-3, True

DIVISIONS = operator.floordiv, operator.mod, torch.fmod, lambda x, y: torch.div(x, y, rounding_mode="trunc")
BINARY = (
    *(operator.add, operator.sub, operator.mul) * 3,
    *(operator.truediv, operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift, *DIVISIONS),
    *(operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge),
    *(torch.maximum, torch.minimum, torch.fmax, torch.fmin, torch.clamp_min, torch.clamp_max, torch.logical_and),
    lambda x, y: y - x,
    lambda x, y: torch.where(x > y, x, y),
    lambda x, y: torch.where(x != 0, y, x),
)
UNARY = operator.neg, operator.invert, abs, torch.relu, torch.sign, torch.floor, torch.round, torch.isnan, torch.square


def table(dtype, rng):
    """Small values, and the edges of the type."""
    if dtype == torch.bool:
        values = [False, True]
    elif dtype.is_floating_point:
        values = [0.0, 0.1, -0.3, 1.0, 2.5, -77.7, 1000.1, 1.7e9 + 5, math.inf, -math.inf, math.nan]
    else:
        info = torch.iinfo(dtype)
        values = [1, 2, 3, 5, 100, info.max, info.max // 3, info.min + 1, *([-1, -9] if info.min else [])]
    return torch.tensor(rng.choices(values, k=SIZE), dtype=dtype)


def is_defined(function, args, result):
    """Leaves out what C leaves undefined, and the quotients of floats, which PyTorch rounds in several ways."""
    if function in DIVISIONS:
        x, y = (torch.as_tensor(arg).to(result.dtype).double() for arg in args)
        return not result.is_floating_point() and not (y.eq(-1) & x.eq(torch.iinfo(result.dtype).min)).any()
    if isinstance(function, torch.dtype) and args[0].is_floating_point() and function in INTEGERS:
        return bool(args[0].double().ge(torch.iinfo(function).min).all() and args[0].double().lt(100).all())
    # The sign of a zero is left open, and a division by it would show that.
    return function is not operator.truediv or not torch.as_tensor(args[1]).to(result.dtype).eq(0).any()


def generate(seed, first_query=0):
    """A function of the positions that gives many values, and the tensors that it takes first."""
    rng = random.Random(seed)
    tables = [table(dtype, rng) for dtype in rng.choices(DTYPES, k=4)]
    steps = []

    def apply_step(function, operands, values):
        args = [values[x] if is_value else x for is_value, x in operands]
        return args, args[0].to(function) if isinstance(function, torch.dtype) else function(*args)

    def run(tables, i, j):
        values = [i, j, *(x[(i, j)[index % 2] % SIZE] for index, x in enumerate(tables))]
        for step in steps:
            values.append(apply_step(*step, values)[1])
        return values

    values = [x.contiguous() for x in torch.broadcast_tensors(*run(tables, *positions(first_query)))]
    while len(steps) < STEPS:
        function = rng.choice(rng.choice([BINARY] * 4 + [UNARY, DTYPES]))
        operands = [(True, rng.randrange(len(values)))]
        if function in BINARY:
            operands.append(rng.choice([(True, rng.randrange(len(values))), (False, rng.choice(NUMBERS))]))
        try:
            args, result = apply_step(function, operands, values)
            if is_defined(function, args, result):
                steps.append((function, operands))
                values.append(result)
        except (RuntimeError, TypeError, OverflowError):  # PyTorch has no such op for these types
            pass
    return run, tables, values


def positions(first_query):
    return first_query + torch.arange(SIZE)[:, None], torch.arange(SIZE)[None, :]


@unscheduled(warps=4, do_not_specialize=["numbers"])
def _evaluate(outputs, tensors, layouts, numbers, first_query, mod: tl.constexpr, SIZE: tl.constexpr):
    i, j = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    values = mod(0, 0, first_query + i, j, (tensors, layouts, numbers))
    for index in tl.static_range(len(outputs)):
        tl.store(outputs[index] + i * SIZE + j, values[index])


def translated(run, tables, first_query, device):
    """Each value's dtype, and its elements in 64 bits."""
    symbols = []
    tape = record(None, lambda b, h, i, j: symbols.extend(x.symbol for x in run(tables, i, j)) or True, device)
    widths = Extents(1, 1, first_query + SIZE, SIZE).widths(bits_of(tape.integers))
    replay = Replay([(x.dtype, x.shape) for x in tape.tensors], widths).run(tape.text)
    dtypes = [replay.values[symbol].dtype for symbol in symbols]
    nodes = [nodes_of(replay.values[symbol], dtype).item() for symbol, dtype in zip(symbols, dtypes, strict=True)]
    helper = define_helper(
        "values", INDICES, apply("(" + "".join(f"{{{i}}}, " for i in range(len(nodes))) + ")", *nodes)
    )
    outputs = tuple(torch.zeros(SIZE, SIZE, dtype=widest(dtype), device=device) for dtype in dtypes)
    tensors, numbers = tuple(x.to(device) for x in tape.tensors), Numbers.of(tape.integers, tape.floats)
    _evaluate[(1,)](outputs, tensors, (SIZE, 1) * len(tensors), numbers, first_query, helper, SIZE)
    print(tape.text.replace("; ", "\n"), tape.integers, tape.floats, tape.tensors, sep="\n")
    return zip(symbols, dtypes, outputs, strict=True)


def widest(dtype):
    return torch.float64 if dtype.is_floating_point else torch.int64


@pytest.mark.parametrize("seed", range(SEEDS))
def test_every_value_has_pytorchs_dtype_and_bits(seed, device):
    first_query = (0, 70_000, 2**28)[seed % 3]
    run, tables, expected = generate(seed, first_query)
    for (symbol, dtype, actual), value in zip(
        translated(run, tables, first_query, torch.device(device)), expected, strict=True
    ):
        assert dtype == value.dtype, symbol
        torch.testing.assert_close(
            actual.cpu(), value.to(widest(dtype)), rtol=0, atol=0, equal_nan=True, msg=lambda x, s=symbol: f"{s}: {x}"
        )


@pytest.mark.parametrize("seed", slow_unless([0], range(8)))
def test_a_random_mask_of_index_arithmetic_keeps_its_meaning_through_the_passes(seed, device):
    """Those bound it, to skip tiles. Its arithmetic passes 32 bits, and some of it wraps there."""
    rng = random.Random(seed)
    a, b, c = (rng.choice([1, 3, 4093, 2**23 + 1, 2**31 - 1, 2**33 + 5]) for _ in range(3))
    narrow = rng.choice([torch.int16, torch.int32, torch.int32, torch.int64])

    def mask_mod(_, h, i, j):
        return ((i * a).to(narrow) - (j * b).to(narrow) + h.to(narrow) >= 0) & ((j * c).int() // 2**29 != 1)

    check(*qkv(200, 700, device), mask_mod=mask_mod)
