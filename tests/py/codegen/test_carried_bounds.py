"""Triton does not count an inner loop's bound as a use, and would drop a variable that an outer loop carries for it."""

import pytest
import torch
import triton.language as tl
from support.common import assert_close, nans, randn

import attncc


@attncc.jit(strict=True)
def doubled(A, O, counts, rounds):
    n = tl.arange(0, 64)
    at = n[:, None] * 64 + n
    a, factor, count = tl.load(A + at), 1.0, tl.load(counts)
    for outer in range(rounds):
        for _ in range(count):
            factor *= 2.0
        count = tl.load(counts + outer + 1)
    tl.store(O + tl.program_id(0) * 4096 + at, tl.dot(a, a) * factor)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_the_next_count_is_loaded_as_well_as_the_first(dtype):
    ptx = doubled.compile(torch.bfloat16, torch.bfloat16, dtype, 3).ptx
    assert ptx.count(f"ld.global.b{dtype.itemsize * 8} ") > 1


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_each_round_has_its_own_count(dtype, any_device):
    a, o = randn(64, 64, device=any_device), nans(64, 64).to(any_device)
    doubled[(1,)](a, o, torch.tensor([1, 3, 0, 2, 9], dtype=dtype, device=any_device), 4)
    assert_close(o, a.double() @ a.double() * 2**6)
