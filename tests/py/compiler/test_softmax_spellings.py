"""Softmaxes that are not spelt as in the textbook get its schedule, or else a remark that says what is in the way."""

import math

import pytest
import torch
from support.common import (
    assert_close,
    assert_statistic,
    box,
    define,
    nans,
    randn,
    remarks,
    run_unscheduled,
    slow_unless,
)

import attncc

KERNEL = """
import triton.language as tl

NEG_INF = tl.constexpr(float("-inf"))

def kernel(Q, K, V, O, stat, scale, c, split, end):
    start = tl.program_id(0) * 128
    rows = start + tl.arange(0, 128)
    q = Q.load([0, start, 0]).reshape(128, 64)
    m, l, acc = tl.full([128], NEG_INF, tl.float32), tl.zeros([128], tl.float32), tl.zeros([128, 64], tl.float32)
    lse, at = m, stat + rows
    {before}
{loops}
    {after}
    O.store([0, start, 0], ({out}).to(q.dtype).reshape(1, 128, 64))
    tl.store(at, {stat})
"""

LOOP = """
    for n in range({span}, 64):
        v = V.load([0, n, 0]).reshape(64, 64)
        s = tl.dot(q, K.load([0, n, 0]).reshape(64, 64).T) * scale
        behind = rows[:, None] - n - tl.arange(0, 64)[None, :]
        s = tl.where({keep}, s, {fill})
        peak = tl.max(s, 1)
        new = {maximum}
        p, alpha = {weights}, {rescale}
        {update}
        m = new
"""

TEXTBOOK = dict(
    before="pass",
    spans=["0, end"],
    keep="behind >= 0",
    fill="NEG_INF",
    maximum="tl.maximum(m, peak)",
    weights="tl.exp(s - new[:, None])",
    rescale="tl.exp(m - new)",
    update="l, acc = l * alpha + tl.sum(p, 1), tl.dot(p.to(v.dtype), v, acc * alpha[:, None])",
    after="pass",
    out="acc / l[:, None]",
    stat="m + tl.log(l)",
)

TWO_LOOPS = dict(spans=["0, split", "split, end"])
WINDOW = dict(keep="(behind >= 40) & (behind < 100)", out="acc / tl.where(l == 0, 1.0, l)[:, None]")
"""Most rows start with empty tiles, and the first rows have no key at all."""

STAND_IN = WINDOW | dict(maximum="tl.maximum(m, tl.where(peak == NEG_INF, -1e20, peak))")
FLOOR = WINDOW | dict(maximum="tl.maximum(m, tl.maximum(peak, -1e20))")
SCALED = dict(update="l, acc = l * alpha + tl.sum(p, 1), acc * alpha[:, None] + tl.dot(p.to(v.dtype), v) * c")
OWN_MAXIMUM = dict(
    weights="tl.exp(s - peak[:, None])",
    fill="-1e4",
    update="beta = tl.exp(peak - new); l = l * alpha + beta * tl.sum(p, 1); "
    "acc = acc * alpha[:, None] + beta[:, None] * tl.dot(p.to(v.dtype), v)",
)
DIVIDED = dict(
    update="kept = l * alpha; l = kept + tl.sum(p, 1); share = 1 / l; "
    "acc = tl.dot((p * share[:, None]).to(v.dtype), v, acc * (kept * share)[:, None])",
    out="acc",
)
BOTH = OWN_MAXIMUM | dict(
    update="beta = tl.exp(peak - new); total = alpha * l + beta * tl.sum(p, 1); "
    "acc *= (l / total * alpha)[:, None]; acc += tl.dot((p * (beta / total)[:, None]).to(v.dtype), v); l = total",
    out="acc",
)
RUNNING_LSE = dict(
    maximum="tl.maximum(peak, lse)",
    update="acc = tl.dot(p.to(v.dtype), v, acc * alpha[:, None]); lse = new + tl.log(tl.exp(lse - new) + tl.sum(p, 1))",
    out="acc * tl.exp(m - lse)[:, None]",
    stat="lse",
)

SPELLINGS = {
    "stand-in for an empty tile": STAND_IN,
    "stand-in, in two loops": STAND_IN | TWO_LOOPS,
    "stand-in that is written": STAND_IN | dict(stat="m + tl.log(tl.where(l == 0, 1.0, l))"),
    "floor of the tile": FLOOR,
    "floor of the running maximum": FLOOR | dict(maximum="tl.maximum(tl.maximum(m, peak), -1e20)", before="l += 1"),
    "floor above a finite mask": FLOOR | TWO_LOOPS | dict(fill="-1e30"),
    "guarded maximum carried": WINDOW
    | dict(maximum="tl.maximum(m, peak); new = tl.where(new > NEG_INF, new, 0.0)", before="l += 1"),
    "empty rows keep their sums": WINDOW
    | TWO_LOOPS
    | dict(
        weights="tl.exp(s - tl.where(new == NEG_INF, 0.0, new)[:, None])",
        rescale="tl.where(new == NEG_INF, 1.0, tl.exp(m - new))",
    ),
    "exponent that is never positive": WINDOW
    | dict(
        weights="tl.exp(tl.where(s - new[:, None] <= 0, s - new[:, None], NEG_INF))",
        rescale="tl.exp(tl.where(m - new <= 0, m - new, NEG_INF))",
    ),
    "scaled product": SCALED,
    "scaled product, in two loops": SCALED | TWO_LOOPS,
    "scaled product and a stand-in": SCALED | STAND_IN,
    "product scaled by columns": dict(update=SCALED["update"].replace("* c", "* (c + tl.arange(0, 64))[None, :]")),
    "each tile's own maximum": OWN_MAXIMUM,
    "each tile's own maximum, guarded": OWN_MAXIMUM
    | STAND_IN
    | dict(maximum="tl.where(peak == NEG_INF, -1e20, peak); peak = new; new = tl.maximum(m, peak)", fill="NEG_INF"),
    "division of the weights": DIVIDED,
    "division of the sum": dict(
        update="kept = l * alpha; l = kept + tl.sum(p, 1); "
        "acc = tl.dot(p.to(v.dtype), v, acc * kept[:, None]) / l[:, None]",
        out="acc",
    ),
    "guarded division": STAND_IN
    | dict(update=DIVIDED["update"].replace("1 / l", "1 / tl.where(l == 0, 1.0, l)"), out="acc"),
    "own maximum and division": BOTH,
    "own maximum and division, in two loops": BOTH | TWO_LOOPS,
    "running LSE": RUNNING_LSE,
    "running LSE, in two loops": RUNNING_LSE | TWO_LOOPS,
    "running LSE alone": RUNNING_LSE
    | dict(
        update="later = new + tl.log(tl.exp(lse - new) + tl.sum(p, 1)); acc *= tl.exp(lse - later)[:, None]; "
        "acc += tl.dot(tl.exp(s - later[:, None]).to(v.dtype), v); lse = later",
        out="acc",
    ),
}
QUICK = ["stand-in, in two loops", "floor above a finite mask", "own maximum and division, in two loops", "running LSE"]

GUARDED = dict(out=WINDOW["out"], stat="m + tl.log(tl.where(l == 0, 1.0, l))")
WITHOUT_STEPS = {
    "scaled product, in two loops": SCALED | STAND_IN | TWO_LOOPS | GUARDED,
    "floor": FLOOR | TWO_LOOPS | GUARDED,
    "guarded maximum carried": SPELLINGS["guarded maximum carried"] | GUARDED,
    "own maximum and division": BOTH | TWO_LOOPS,
    "running LSE": SPELLINGS["running LSE alone"] | TWO_LOOPS,
}

OBSTACLES = {
    "stand-in and a stored maximum": (STAND_IN | dict(stat="m"), "would end at another maximum"),
    "stand-in above the start": (STAND_IN | dict(before="m = tl.full([128], c, tl.float32)"), "may start below"),
    "guard and a stored maximum": (SPELLINGS["guarded maximum carried"] | dict(stat="m"), "the guard of this maximum"),
    "running LSE and a stored maximum": (RUNNING_LSE | dict(stat="m"), "would end at another maximum"),
    "own maximum that does not cancel": (
        OWN_MAXIMUM | dict(update=OWN_MAXIMUM["update"].replace("beta[:, None] * ", "")),
        "each tile's own maximum, which does not cancel",
    ),
    "division that does not cancel": (
        DIVIDED | dict(update=DIVIDED["update"].replace("kept * share", "alpha")),
        "by a denominator that does not cancel",
    ),
    "average that starts elsewhere": (DIVIDED | dict(before="acc += c"), "does not start at 0"),
    "ceiling": (dict(maximum="tl.maximum(m, tl.minimum(peak, 2.0))"), "not just the larger of itself"),
    "empty rows keep a sum of 1": (SPELLINGS["empty rows keep their sums"] | dict(before="l += 1"), "may not be 0"),
    "branch": (
        dict(
            maximum="m",
            weights="s",
            rescale="m",
            update="if n != split:\n            new = tl.maximum(m, peak); p = tl.exp(s - new[:, None]); "
            f"alpha = tl.exp(m - new); {TEXTBOOK['update']}",
        ),
        "this softmax is in a branch",
    ),
}


def kernel_with(changes):
    parts = TEXTBOOK | changes
    loops = "".join(LOOP.format(span=span, **parts) for span in parts["spans"])
    return attncc.jit(define(KERNEL.format(loops=loops, **parts))["kernel"], strict=True)


def run_both(kernel, device, c=0.75, split=128, end=256, dtype=torch.bfloat16, scale=0.3):
    """Compare with the kernel as it was written, in the simulator, and return the remarks."""

    def arguments(device):
        q, k, v = (randn(1, 256, 64, device=device, dtype=dtype, seed=seed) for seed in range(3))
        out, stat = nans(1, 256, 64, device=device, dtype=dtype), nans(256, device=device, dtype=torch.float32)
        return box(q, 128), box(k, 64), box(v, 64), box(out, 128), stat, scale, c, split, end

    ours, theirs = arguments(device), arguments("cpu")
    compiled = kernel[(2,)](*ours)
    run_unscheduled(kernel, (2,), theirs, {}, "cpu")
    assert_close(ours[3].base.cpu(), theirs[3].base, ulps=2)
    assert_statistic(ours[4].cpu(), theirs[4])
    return remarks(compiled)


@pytest.mark.parametrize("name", slow_unless(QUICK, SPELLINGS))
def test_spelling_gets_the_fastest_form(name, device):
    text = run_both(kernel_with(SPELLINGS[name]), device)
    assert "rescaling is optimistic" in text
    assert "softmax: declined" not in text
    assert "is not scaled after the loop" not in text


@pytest.mark.parametrize("name", slow_unless(["stand-in and a stored maximum", "branch"], OBSTACLES))
def test_obstacle_is_named(name, device):
    changes, reason = OBSTACLES[name]
    text = run_both(kernel_with(changes), device)
    assert reason in text
    assert "rescaling is" not in text


@pytest.mark.parametrize("name", slow_unless(["scaled product, in two loops"], WITHOUT_STEPS))
def test_loops_without_steps(name, device):
    """Neither a stand-in nor a factor may show in the results of a loop that does not run."""
    kernel = kernel_with(WITHOUT_STEPS[name])
    run_both(kernel, device, split=0, end=0, c=math.nan)
    run_both(kernel, device, split=0, end=256)
    run_both(kernel, device, split=256, end=256)


@pytest.mark.parametrize("c", [0.0, -3.0])
def test_a_factor_of_any_sign(c, device):
    assert "scaled once, after the loop" in run_both(kernel_with(SCALED | TWO_LOOPS), device, c=c)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        (dict(update=SCALED["update"].replace("* c", "* (c + n)")), "its factor changes between steps"),
        (SCALED | dict(before="acc += 1.0; m = l"), "its sum does not start at 0"),
    ],
)
def test_a_factor_that_stays_in_the_loop(changes, reason, device):
    text = run_both(kernel_with(changes), device, c=0.0)
    assert reason in text
    assert "rescaling is optimistic" in text


@pytest.mark.parametrize("name", slow_unless(["own maximum and division"], ["own maximum and division", "running LSE"]))
def test_wide_scores_in_float16(name, device):
    assert "rescaling is optimistic" in run_both(kernel_with(SPELLINGS[name]), device, dtype=torch.float16, scale=4.0)


@pytest.mark.slow
def test_a_division_moves_out_even_if_the_maximum_is_stored(device):
    text = run_both(kernel_with(BOTH | dict(stat="m")), device)
    assert "the division of this sum moves out of the loop" in text
    assert "rescaling is eager" in text


def test_factors_that_pass_through_memory(device):
    """The last of them stays in memory, and shows the maximum. So the softmax is as written, but its steps overlap."""
    changes = dict(
        update=f"tl.store(at, alpha); alpha = tl.load(at); {RUNNING_LSE['update']}",
        stat="tl.exp(m - lse)",
    )
    text = run_both(kernel_with(RUNNING_LSE | changes), device)
    assert "this store is dropped" in text
    assert "would end at another maximum" in text
    assert "2 consumer(s)" in text
    assert "runs under the next step's vector work" in text
