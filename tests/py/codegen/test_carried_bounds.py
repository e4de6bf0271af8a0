"""Triton does not count an inner loop's bound as a use, and would drop a variable that an outer loop carries for it."""

import pytest
import torch
import triton
import triton.language as tl
from support.common import assert_close, imported, nans, randn

import attncc
from attncc.driver.lowering import kernel_of
from attncc.emitter.backend import plain_job
from attncc.target import SM90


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


stepped_down = attncc.jit(doubled.fn, schedule=attncc.Schedule(stock="the test asks"))
both_ways = pytest.mark.parametrize("kernel", [doubled, stepped_down], ids=["scheduled", "stock"])


@both_ways
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_the_next_count_is_loaded_as_well_as_the_first(dtype, kernel):
    ptx = kernel.compile(torch.bfloat16, torch.bfloat16, dtype, 3).ptx
    assert ptx.count(f"ld.global.b{dtype.itemsize * 8} ") > 1


def test_so_it_is_in_a_generated_kernel_that_is_not_scheduled():
    module, _ = imported(doubled, (randn(64, 64), nans(64, 64), torch.zeros(5, dtype=torch.int32), 3), {})
    assert plain_job(kernel_of(module), SM90, {})().ptx.count("ld.global.b32 ") > 1


@triton.jit
def _double(factor, count):
    for _ in range(count):
        factor *= 2.0
    return factor


@attncc.jit(schedule=attncc.Schedule(stock="the test asks"))
def through_a_branch_and_a_call(O, counts, rounds):
    factor, count = 1.0, tl.load(counts)
    for outer in range(rounds):
        bound = 1
        if outer != 1:
            bound = count + tl.load(counts + rounds)
        factor = _double(factor, bound)
        count = tl.load(counts + outer + 1)
    tl.store(O, factor)


def test_a_count_may_reach_its_loop_through_a_branch_and_a_call(device):
    counts, o = torch.tensor([1, 3, 4, 2, 0], dtype=torch.int32, device=device), torch.zeros(1, device=device)
    through_a_branch_and_a_call[(1,)](o, counts, 4)
    assert o.item() == 2**8
    assert through_a_branch_and_a_call.compile(o, counts, 4).ptx.count("ld.global.b32 ") > 2


@both_ways
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_each_round_has_its_own_count(dtype, kernel, any_device):
    a, o = randn(64, 64, device=any_device), nans(64, 64).to(any_device)
    kernel[(1,)](a, o, torch.tensor([1, 3, 0, 2, 9], dtype=dtype, device=any_device), 4)
    assert_close(o, a.double() @ a.double() * 2**6)
