"""Programs of under 64 rows become one where only their rows differ, and then touch what they did before."""

import math

import pytest
import torch
import triton.language as tl
from support.common import assert_close, assert_statistic, nans, randn, remarks

import attncc


@attncc.jit(strict=True)
def causal(Q, K, V, O, LSE, extra, length, ROWS: tl.constexpr, TWIST: tl.constexpr):
    """Programs go along the grid's second axis, and no access to their rows has a mask."""
    head, start = tl.program_id(0), tl.program_id(1) * ROWS
    m, n, d = start + tl.arange(0, ROWS), tl.arange(0, 32), tl.arange(0, 64)
    rows = head * tl.num_programs(1) * ROWS + m
    q = tl.load(Q + rows[:, None] * 64 + d)
    peak, l = tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, 64], tl.float32)
    for j in range(0, start + ROWS if TWIST == "bound" else length, 32):
        at, is_key = (head * length + j + n[:, None]) * 64 + d, j + n[:, None] < length
        s = tl.dot(q, tl.load(K + at, is_key, 0.0).T) * 0.125
        s = tl.where(m[:, None] >= j + n, s, float("-inf"))
        new = tl.maximum(peak, tl.max(s, 1))
        p, alpha = tl.exp(s - new[:, None]), tl.exp(peak - new)
        peak, l = new, l * alpha + tl.sum(p, 1)
        acc = tl.dot(p.to(q.dtype), tl.load(V + at, is_key, 0.0), acc * alpha[:, None])
    tl.store(O + rows[:, None] * 64 + d, acc / l[:, None])
    tl.store(LSE + rows, peak + tl.log(l))
    if TWIST == "places":
        tl.store(extra + rows, tl.arange(0, ROWS))
    if TWIST == "count":
        tl.atomic_add(extra, 1)
    if TWIST == "last":
        tl.store(extra + rows, tl.max(m) - m)


def run(device, rows, programs, twist=None):
    """Checks the outputs, and that the rows after the last program's are untouched."""
    length = rows * programs
    q, k, v = (randn(2, length, 64, device=device, seed=seed) for seed in range(3))
    o, lse = nans(2 * length + 64, 64, device=device), nans(2 * length + 64, device=device, dtype=torch.float32)
    extra = torch.zeros(2 * length + 64, dtype=torch.int32, device=device)
    compiled = causal[(2, programs)](q, k, v, o, lse, extra, length, rows, twist)
    hidden = torch.ones(length, length, dtype=torch.bool, device=device).triu(1)
    scores = (q.double() @ k.double().mT / 8).masked_fill(hidden, -math.inf)
    assert_close(o[:-64], (scores.softmax(2) @ v.double()).flatten(0, 1), ulps=2)
    assert_statistic(lse[:-64], scores.logsumexp(2).flatten())
    assert o[-64:].isnan().all() and lse[-64:].isnan().all() and not extra[-64:].any()
    return remarks(compiled), extra[:-64].tolist()


@pytest.mark.parametrize(("rows", "programs"), [(16, 1), (16, 7), (16, 8), (32, 5)])
def test_any_number_of_programs_is_merged(device, rows, programs):
    said, _ = run(device, rows, programs)
    assert f"each {64 // rows} programs along grid axis 1 become one" in said
    assert "repeated" not in said and "tiles that the mask empties are skipped" in said


def test_a_row_keeps_its_place_within_its_program(device):
    said, places = run(device, 16, 5, "places")
    assert "become one" in said and places == [*range(16)] * 10


@pytest.mark.parametrize(
    ("twist", "reason", "expected"),
    [
        ("bound", "they differ in this too", [0] * 160),
        ("count", "each of them must do this", [10] + [0] * 159),
        ("last", "this needs the rows of one program together", [*range(15, -1, -1)] * 10),
    ],
    ids=["bound", "count", "last"],
)
def test_programs_that_could_tell_are_not(device, twist, reason, expected):
    said, extra = run(device, 16, 5, twist)
    assert reason in said and "become one" not in said and extra == expected
