"""What is said of random index arithmetic holds for the numbers that it gives."""

import random

import numpy as np
from xdsl.dialects.builtin import f16, i1, i32
from xdsl.ir import Block, Region

from attncc.dialects import tile
from attncc.dialects.builder import Builder
from attncc.dialects.functions import evaluate
from attncc.dialects.types import PointerType, tensor
from attncc.passes.analysis.contiguity import contiguous_run, is_multiple
from attncc.passes.analysis.signs import Signs

KINDS = ("add_wrap", "add_wrap", "sub_wrap", "mul_wrap", "div", "rem", "divu", "remu", "and", "or", "xor", "min", "max")
SHIFTS = ("shl", "shr", "shru")
CONSTANTS = (1, 2, 4, 7, 8, 8, 15, 16, 24, 31, 32, 2**30, -1, -8, -16, -32)


def random_indices(b, rng):
    """Values, each with its numbers."""
    numbers = {b.range(64): np.arange(64, dtype=np.int32)}
    for _ in range(6):
        kind, x = rng.choice(KINDS + SHIFTS), rng.choice(list(numbers))
        if kind in SHIFTS or "div" in kind or "rem" in kind or rng.random() < 0.6:
            constant = rng.choice((1, 2, 3, 4, 28) if kind in SHIFTS else CONSTANTS)
            y, given = b.constant(constant), np.int32(constant)
        else:
            y, given = rng.choice(list(numbers.items()))
        with np.errstate(all="ignore"):
            numbers[b.map(kind, x, y)] = evaluate(kind, [numbers[x], given], i32)
    return numbers


def test_runs_divisors_and_signs():
    longer_runs = 0
    for seed in range(600):
        b = Builder(block := Block(arg_types=[PointerType(f16)]), None, tile.ConstantOp.of(0, i32).location)
        kernel = tile.KernelOp.create(regions=[Region(block)])
        base = b.value(tile.AssumeOp, block.args[0].type, block.args[0], divisor=16)
        for index, numbers in list(random_indices(b, random.Random(seed)).items())[1:]:
            assert not Signs().is_natural(index) or numbers.min() >= 0, kernel
            assert all(not is_multiple(index, size) or not (numbers % size).any() for size in (2, 8, 32)), kernel
            fill = b.constant(0, tensor(f16, (64,)))
            load = b.create(
                tile.LoadOp, b.map("offset", base, index), b.constant(1, tensor(i1, (64,))), fill, types=[fill.type]
            )
            if run := contiguous_run(load):
                runs = numbers.astype(np.int64).reshape(-1, run.length)
                assert (runs == runs[:, :1] + np.arange(run.length)).all(), kernel
                assert not (runs[:, 0] % run.length).any(), kernel
                longer_runs += run.length == 8
    assert longer_runs > 200
