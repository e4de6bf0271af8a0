"""The softmax passes: every spelling is found, a stale maximum is used only where it may be, and hard inputs hold."""

import math

import pytest
import torch
from support.common import assert_close, assert_statistic, box, define, example, nans, randn, remarks, run_unscheduled
from xdsl.dialects import scf

import attncc
from attncc.cli.problem import from_inputs
from attncc.simulator import role

KERNEL = """
import triton.language as tl

NEG_INF = tl.constexpr(float("-inf"))

def kernel(Q, K, V, O, stat, scale):
    start = tl.program_id(0) * 128
    rows = start + tl.arange(0, 128)
    q = Q.load([0, start, 0]).reshape(128, 64)
    m, l, acc = tl.full([128], NEG_INF, tl.float32), tl.zeros([128], tl.float32), tl.zeros([128, 64], tl.float32)
    {before}
    for n in range(0, start + 128, 64):
        v = V.load([0, n, 0]).reshape(64, 64)
        raw = tl.dot(q, K.load([0, n, 0]).reshape(64, 64).T)
        keep = rows[:, None] >= n + tl.arange(0, 64)[None, :]
        s = {scores}
        new = {maximum}
        p, alpha = {weights}, {rescale}
        {update}
        m = new
    {after}
    O.store([0, start, 0], ({out}).to(q.dtype).reshape(1, 128, 64))
    tl.store(stat + rows, {stat})
"""

TEXTBOOK = dict(
    before="pass",
    scores="tl.where(keep, raw * scale, NEG_INF)",
    maximum="tl.maximum(m, tl.max(s, 1))",
    weights="tl.exp(s - new[:, None])",
    rescale="tl.exp(m - new)",
    update="l, acc = l * alpha + tl.sum(p, 1), tl.dot(p.to(v.dtype), v, acc * alpha[:, None])",
    after="pass",
    out="acc / l[:, None]",
    stat="m + tl.log(l)",
)

SPELLINGS = {
    "scale inside the exponentials": dict(
        scores="tl.where(keep, raw, NEG_INF)",
        weights="tl.exp2(s * (scale * 1.44269504) - (new * (scale * 1.44269504))[:, None])",
        rescale="tl.exp2((m - new) * scale * 1.44269504)",
        stat="m * scale + tl.log(l)",
    ),
    "scale after the mask": dict(scores="tl.where(keep, raw, NEG_INF) * scale"),
    "additive mask": dict(scores="raw * scale + tl.where(keep, 0.0, NEG_INF)"),
    "finite mask": dict(scores="tl.where(keep, raw * scale, -1e30)"),
    "maximum by comparison": dict(maximum="tl.where(m > tl.max(s, 1), m, tl.max(s, 1))"),
    "negated difference": dict(weights="tl.exp(-(new[:, None] - s))"),
    "weights masked again": dict(weights="tl.where(keep, tl.exp(s - new[:, None]), 0.0)"),
    "guarded rescale": dict(rescale="tl.where(m == NEG_INF, 0.0, tl.exp(m - new))"),
    "guarded maximum carried": dict(
        maximum="tl.maximum(m, tl.max(s, 1)); new = tl.where(new > NEG_INF, new, 0.0)",
    ),
    "denominator starts at 1": dict(before="l += 1.0"),
    "sum of rounded weights": dict(
        update="p = p.to(v.dtype); l = l * alpha + tl.sum(p.to(tl.float32), 1); "
        "acc *= alpha[:, None]; acc += tl.dot(p, v)",
        stat="l * 0",
    ),
    "columns kept": dict(
        before="m, l = m[:, None], l[:, None]",
        maximum="tl.maximum(m, tl.max(s, 1, keep_dims=True))",
        weights="tl.exp(s - new)",
        update="l, acc = l * alpha + tl.sum(p, 1, keep_dims=True), tl.dot(p.to(v.dtype), v, acc * alpha)",
        out="acc * (1 / l)",
        stat="(m + tl.log(l)).reshape(128)",
    ),
    "sink after the loop": dict(after="l += tl.exp(2.0 - m)"),
    "sink under a new maximum": dict(
        after="top = tl.maximum(m, 2.0); a = tl.exp(m - top); "
        "l, acc, m = l * a + tl.exp(2.0 - top), acc * a[:, None], top",
    ),
}

NEEDS_THE_TRUE_MAXIMUM = {
    "stored maximum": dict(stat="m"),
    "stored denominator": dict(stat="l"),
    "epsilon": dict(out="acc / (l + 0.5)[:, None]"),
    "clamped denominator": dict(out="acc / tl.maximum(l, 2.0)[:, None]"),
    "unnormalised": dict(out="acc"),
    "logarithm in the wrong base": dict(stat="m + tl.log2(l)"),
}


def run_both(changes, device):
    kernel = attncc.jit(define(KERNEL.format(**TEXTBOOK | changes))["kernel"], strict=True)
    q, k, v = (randn(1, 384, 64, device=device, seed=seed) for seed in range(3))
    results = [(nans(1, 384, 64, device=device), nans(384, device=device, dtype=torch.float32)) for _ in range(2)]
    ours, theirs = ((box(q, 128), box(k, 64), box(v, 64), box(o, 128), stat, 0.3) for o, stat in results)
    compiled = kernel[(3,)](*ours)
    run_unscheduled(kernel, (3,), theirs, {}, device)
    assert_close(results[0][0], results[1][0], ulps=2)
    assert_statistic(results[0][1], results[1][1])
    return remarks(compiled)


@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling_is_found(name, device):
    assert "rescaling is optimistic" in run_both(SPELLINGS[name], device)


@pytest.mark.parametrize("name", NEEDS_THE_TRUE_MAXIMUM)
def test_maximum_stays_exact(name, device):
    assert "rescaling is eager" in run_both(NEEDS_THE_TRUE_MAXIMUM[name], device)


def test_a_threshold_on_the_weights_is_left_as_written(device):
    weights = "tl.where(tl.exp(s - new[:, None]) > 0.01, tl.exp(s - new[:, None]), 0.0)"
    text = run_both(dict(weights=weights), device)
    assert "not a rescaled sum that is linear in the weights" in text
    assert "rescaling is" not in text


def ramp(inputs, slope, offset=0.0):
    """Make the scores change along the keys, by way of the first feature."""
    position = torch.linspace(0, 1, inputs["k"].shape[2], device=inputs["k"].device)
    inputs["q"][..., 0], inputs["k"][..., 0] = 64, offset + slope * position


HARD_INPUTS = {
    "peaked": lambda inputs: inputs["q"].mul_(4),
    "wide": lambda inputs: inputs["q"].mul_(32),
    "one-hot": lambda inputs: inputs["q"].mul_(2000),
    "huge": lambda inputs: (inputs["q"].mul_(8000), inputs["k"].mul_(8000)),
    "rising in the order of the visit": lambda inputs: ramp(inputs, -100),
    "falling in the order of the visit": lambda inputs: ramp(inputs, 100),
    "just under the fp16 limit": lambda inputs: ramp(inputs, -1.6),
    "very negative": lambda inputs: ramp(inputs, 0, -100),
    "a sink at the first key": lambda inputs: (ramp(inputs, 0), inputs["k"][:, :, 0, 0].fill_(20)),
}


@pytest.mark.parametrize("mode", ["optimistic", "lazy", "eager"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_hard_inputs(mode, dtype, device):
    causal = example("causal")
    for name, spoil in HARD_INPUTS.items():
        print(name)
        inputs = causal.make_inputs(1, 1, 768, dtype, device)
        spoil(inputs)
        made = from_inputs(causal, inputs)
        made.launch(schedule=attncc.Schedule(softmax=mode))
        out, lse = causal.reference(inputs)
        assert_close(made.outputs[0], out)
        assert_statistic(made.outputs[1], lse)


@pytest.mark.parametrize("scale", [0.0, -0.2, 1e-30])
def test_a_scale_that_is_not_positive(scale, device):
    causal = example("causal")
    inputs = causal.make_inputs(1, 1, 384, torch.bfloat16, device)
    grid, args, constants, (out, lse) = causal.launch(inputs)
    causal.kernel[grid](*args[:5], scale, *args[6:], **constants)
    expected = causal.reference(inputs | {"q": inputs["q"].double() * scale * math.sqrt(128)})
    assert_close(out, expected[0])
    assert_statistic(lse, expected[1])


@pytest.mark.parametrize("magnitude", [1e-20, 1e20])
def test_values_far_from_1(magnitude, device):
    causal = example("causal")
    inputs = causal.make_inputs(1, 1, 384, torch.bfloat16, device)
    inputs |= {"q": inputs["q"] * 16, "v": inputs["v"] * magnitude}
    made = from_inputs(causal, inputs)
    made.launch()
    assert_close(made.outputs[0], causal.reference(inputs)[0])


def test_peaked_rows_are_as_accurate_as_with_the_true_maximum(device):
    causal = example("causal")
    inputs = causal.make_inputs(1, 2, 1024, torch.bfloat16, device)
    inputs["q"] *= 16
    errors = {}
    for mode in ("optimistic", "lazy", "eager"):
        made = from_inputs(causal, inputs)
        made.launch(schedule=attncc.Schedule(softmax=mode))
        errors[mode] = (made.outputs[0] - causal.reference(inputs)[0]).square().mean().sqrt().item()
    assert max(errors["optimistic"], errors["lazy"]) < 1.1 * errors["eager"]


@pytest.mark.parametrize(("late_logit", "is_redone"), [(0, False), (16, True)])
def test_after_a_low_sink_only_a_dominant_key_is_redone(late_logit, is_redone, monkeypatch):
    changes = dict(before="m, l = tl.full([128], -4.0, tl.float32), l + 1", scores="raw * scale")
    kernel = attncc.jit(define(KERNEL.format(**TEXTBOOK | changes))["kernel"], strict=True)
    q, k, v = (randn(1, 128, 64, seed=seed) for seed in range(3))
    q[..., 0], k[..., 0], k[:, 10, 0] = 8, 0, late_logit  # the keys are visited from the last
    out, entered, run_block = nans(1, 128, 64), set(), role._block
    monkeypatch.setattr(role, "_block", lambda *args: entered.add(args[1]) or run_block(*args))
    kernel[(1,)](box(q, 128), box(k, 64), box(v, 64), box(out, 128), nans(128, dtype=torch.float32), 0.125)

    weights = (q.double() @ k.double().mT / 8).exp()
    assert_close(out, weights @ v.double() / (weights.sum(-1, keepdim=True) + math.exp(-4)))
    branches = [op for block in entered if isinstance(op := block.parent_op(), scf.IfOp)]
    assert any(op.cond.name_hint == "redoes" and op.true_region.block in entered for op in branches) == is_redone
