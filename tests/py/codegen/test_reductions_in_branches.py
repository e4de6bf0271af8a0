"""ptxas can give a warp's reduction of integers the wrong predicate, so it must not get the chance to give it any."""

import re

import pytest
import torch
import triton.language as tl
from support.common import assert_close, nans, randn

import attncc


@attncc.jit(strict=True)
def scaled(a, o, start, limit):
    n = tl.arange(0, 64)
    at, factor = n[:, None] * 64 + n, 1
    if tl.program_id(0) < limit:
        factor = tl.max(tl.arange(0, 32) ^ start)
    x = tl.load(a + at)
    tl.store(o + tl.program_id(0) * 4096 + at, tl.dot(x, x) * factor)


def test_the_reduction_has_no_predicate():
    sass = scaled.compile(torch.bfloat16, torch.bfloat16, 67, 3).sass
    assert "REDUX" in sass and not re.search(r"@!?U?P\d REDUX", sass)


@pytest.mark.parametrize("limit", [0, 2])
def test_only_the_programs_that_take_the_branch_get_its_value(limit, device):
    a, o = randn(64, 64, device=device), nans(3, 64, 64).to(device)
    scaled[(3,)](a, o, 67, limit)
    factors = torch.tensor([95 if program < limit else 1 for program in range(3)], device=device)
    assert_close(o, a.double() @ a.double() * factors[:, None, None])
