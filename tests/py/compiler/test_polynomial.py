"""The polynomial that stands in for `exp2`, as a kernel computes it."""

import math

import pytest
import torch
import triton.language as tl
from support.common import remarks

import attncc


@attncc.jit(strict=True, schedule=attncc.Schedule(polynomial=8))
def kernel(zeros, x, y):
    """Each row has one exponent and 63 times -inf. Its sum shows the weight before any rounding to 16 bits."""
    rows, columns = tl.program_id(0) * 128 + tl.arange(0, 128), tl.arange(0, 64)
    a = tl.load(zeros + tl.arange(0, 128)[:, None] * 64 + columns[None, :])
    b = tl.load(zeros + columns[:, None] * 64 + columns[None, :])
    exponents = tl.where(columns[None, :] == rows[:, None] % 64, tl.load(x + rows)[:, None], float("-inf"))
    tl.store(y + rows, tl.sum(tl.exp2(tl.dot(a, b) + exponents), 1))


def exp2(x, device):
    padded = torch.cat([x, x.new_zeros(-len(x) % 128)]).to(device)
    y, zeros = torch.full_like(padded, math.nan), torch.zeros(128, 64, dtype=torch.bfloat16, device=device)
    assert "8 in 8 of these exponentials" in remarks(kernel[(len(padded) // 128,)](zeros, padded, y))
    return y[: len(x)].cpu()


def test_the_relative_error_over_the_whole_range(any_device):
    halves = torch.arange(-125, 127) + 0.5
    x = torch.cat([torch.linspace(-125, 127.4, 20_011), torch.linspace(-1, 1, 4001), halves, halves.nextafter(-halves)])
    error = (exp2(x, any_device).double() / x.double().exp2() - 1).abs().max()
    assert 5e-5 < error < 1.1e-4


def test_the_packed_form_is_as_accurate():
    with attncc.simulation(arch="sm100"):
        test_the_relative_error_over_the_whole_range("cpu")


def test_whole_numbers_are_exact(any_device):
    x = torch.arange(-126.0, 128.0)
    assert torch.equal(exp2(x, any_device), x.exp2())


def test_the_smallest_results_are_off_by_no_more_than_the_smallest_normal_number(any_device):
    x = torch.linspace(-127, -125, 512)
    assert (exp2(x, any_device).double() - x.double().exp2()).abs().max() <= 2.0**-126


@pytest.mark.parametrize(
    ("x", "expected"), [([-math.inf, -3e38, -1e9, -200, -127], 0), ([128, 129, 1e9, math.inf], math.inf)]
)
def test_the_ends(x, expected, any_device):
    assert exp2(torch.tensor(x), any_device).tolist() == [expected] * len(x)
