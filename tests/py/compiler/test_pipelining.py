"""The pipeliner goes by the dependences between matmuls, whatever their number and whichever tiles they share."""

import itertools

import pytest
import torch
import triton.language as tl
from support.common import arch_of, assert_close, box, nans, on_both_chips, randn, remarks

import attncc
from attncc.emitter import spelling

HEADS, LENGTH = 2, 384


@attncc.jit(strict=True)
def keys_are_values(Q, K, O, length):
    start, head = tl.program_id(0) * 128, tl.program_id(1)
    q, acc = Q.load([head, start, 0]).reshape(128, 128), tl.zeros([128, 128], tl.float32)
    m, l = tl.full([128], float("-inf"), tl.float32), tl.zeros([128], tl.float32)
    for key in range(0, length, 128):
        k = K.load([head, key, 0]).reshape(128, 128)
        s = tl.dot(q, k.T) * 0.0625
        m_new = tl.maximum(m, tl.max(s, 1))
        p, alpha = tl.exp(s - m_new[:, None]), tl.exp(m - m_new)
        m, l = m_new, l * alpha + tl.sum(p, 1)
        acc = tl.dot(p.to(q.dtype), k, acc * alpha[:, None])
    O.store([head, start, 0], (acc / l[:, None]).to(q.dtype).reshape(1, 128, 128))


@on_both_chips
def test_one_tile_serves_an_early_matmul_and_a_late_one(any_device):
    q, k = (randn(HEADS, LENGTH, 128, seed=seed, device=any_device) for seed in range(2))
    out = nans(*q.shape, device=any_device)
    compiled = keys_are_values[LENGTH // 128, HEADS](*(box(x, 128) for x in (q, k, out)), LENGTH)
    assert_close(out, (q.double() @ k.double().mT * 0.0625).softmax(-1) @ k.double())
    assert compiled.report.schedule == "default"
    assert "of the step before" in remarks(compiled)


@attncc.jit(strict=True)
def summed_scores(Q, Q2, K, K2, V, DO, DQ, DK, DV, length):
    """The backward pass of sigmoid attention whose scores have a second term, as those with rotary keys do."""
    start, head = tl.program_id(0) * 128, tl.program_id(1)
    k, v = K.load([head, start, 0]).reshape(128, 128), V.load([head, start, 0]).reshape(128, 128)
    k2 = K2.load([head, start, 0]).reshape(128, 16)
    dk, dv = tl.zeros([128, 128], tl.float32), tl.zeros([128, 128], tl.float32)
    for m in range(0, length, DO.block_shape[1]):
        rows: tl.constexpr = DO.block_shape[1]
        q, do = Q.load([head, m, 0]).reshape(rows, 128), DO.load([head, m, 0]).reshape(rows, 128)
        q2 = Q2.load([head, m, 0]).reshape(rows, 16)
        p = tl.sigmoid(tl.dot(k2, q2.T, tl.dot(k, q.T)) * 0.0625)
        dv = tl.dot(p.to(q.dtype), do, dv)
        ds = (p * (1 - p) * tl.dot(v, do.T) * 0.0625).to(q.dtype)
        dk = tl.dot(ds, q, dk)
        DQ.atomic_add([head, m, 0], tl.dot(ds.T, k).reshape(1, rows, 128))
    DK.store([head, start, 0], dk.to(k.dtype).reshape(1, 128, 128))
    DV.store([head, start, 0], dv.to(k.dtype).reshape(1, 128, 128))


@on_both_chips
def test_matmuls_that_add_to_one_another_are_one_product(any_device):
    device, on_sm100 = any_device, arch_of(any_device) == "sm100"
    q, k, v, do = (randn(HEADS, LENGTH, 128, seed=seed, device=device) for seed in range(4))
    q2, k2 = (randn(HEADS, LENGTH, 16, seed=seed, device=device) for seed in (4, 5))
    dq, dk, dv = torch.zeros_like(q, dtype=torch.float32), *(nans(*k.shape, device=device) for _ in "kv")
    rows = 128 if on_sm100 else 64
    boxes = map(box, (q, q2, k, k2, v, do, dq, dk, dv), (rows, rows, 128, 128, 128, rows, rows, 128, 128))
    said = remarks(summed_scores[LENGTH // 128, HEADS](*boxes, LENGTH))

    leaves = [x.double().requires_grad_() for x in (q, k, v)]
    out = torch.sigmoid((leaves[0] @ leaves[1].mT + q2.double() @ k2.double().mT) * 0.0625) @ leaves[2]
    for actual, exact in zip((dq, dk, dv), torch.autograd.grad(out, leaves, do.double()), strict=True):
        assert_close(actual, exact, torch.bfloat16)
    assert ("the matmuls of a step make 2 chain(s)" if on_sm100 else "2 consumer(s)") in said
    assert "of the step before" in said


@attncc.jit(strict=True)
def from_own_step(Q, K, O, steps):
    program = tl.program_id(0)
    q, total = Q.load([program, 0, 0]).reshape(128, 64), O.load([program, 0, 0]).reshape(128, 64)
    for step in range(program, steps):
        total = tl.dot(q, K.load([step, 0, 0]).reshape(64, 64), total)
    O.store([program, 0, 0], total.reshape(1, 128, 64))


@on_both_chips
def test_a_loop_that_only_the_first_program_of_a_pair_can_enter(any_device):
    """A launch with 1 step compiles it in, so the passes see that an odd program has none."""
    q, k = randn(2, 128, 64, device=any_device), randn(1, 64, 64, device=any_device, seed=1)
    out = torch.ones_like(q, dtype=torch.float32)
    from_own_step[(2,)](box(q, 128), box(k, 64), box(out, 128), 1)
    assert_close(out[0], 1 + q[0].double() @ k[0].double(), torch.bfloat16)
    assert out[1].eq(1).all()


@attncc.jit(strict=True)
def two_additions(X, W, Late, Early, steps):
    w = W.load([0, 0, 0]).reshape(64, 64)
    for step in range(steps):
        y = tl.dot(X.load([step, 0, 0]).reshape(128, 64), w)
        Late.atomic_add([step, 0, 0], tl.dot(y.to(w.dtype), w).reshape(1, 128, 64))
        Early.atomic_add([step, 0, 0], y.reshape(1, 128, 64))


@on_both_chips
def test_one_addition_is_late_and_another_is_not(any_device):
    """With one slot for each, the role that adds them must not wait for the late one first."""
    x, w = randn(4, 128, 64, device=any_device), randn(1, 64, 64, device=any_device, seed=1)
    late, early = (torch.zeros_like(x, dtype=torch.float32) for _ in range(2))
    two_additions[(1,)](box(x, 128), box(w, 64), box(late, 128), box(early, 128), 4, schedule=attncc.Schedule(stages=1))
    assert_close(early, x.double() @ w.double(), torch.bfloat16)
    assert_close(late, x.double() @ w.double() @ w.double(), torch.bfloat16)


@attncc.jit(strict=True)
def overtaking(X, W, Sum, Out, steps):
    w, total = W.load([0, 0, 0]).reshape(64, 64), tl.zeros([128, 64], tl.float32)
    for step in range(tl.program_id(0), steps):
        y = tl.dot(X.load([step, 0, 0]).reshape(128, 64), w)
        total = tl.dot(y.to(w.dtype), w, total)
        z = tl.dot(tl.abs(y).to(w.dtype), w)
        Out.store([step, 0, 0], tl.dot(z.to(w.dtype), w).reshape(1, 128, 64))
    Sum.store([0, 0, 0], total.reshape(1, 128, 64))


@on_both_chips
@pytest.mark.parametrize("steps", [1, 3])
def test_a_late_matmul_keeps_its_operand_while_others_overtake_it(steps, any_device):
    """With 1 step compiled in, the expanded loop is gone, and only its reordered first step is left."""
    x, w = randn(steps, 128, 64, device=any_device), randn(1, 64, 64, device=any_device, seed=1)
    total, out = (nans(n, 128, 64, device=any_device, dtype=torch.float32) for n in (1, steps))
    overtaking[(1,)](
        box(x, 128), box(w, 64), box(total, 128), box(out, 128), steps, schedule=attncc.Schedule(consumers=1)
    )
    y, w = x.double() @ w.double(), w.double()
    assert_close(total, (y @ w).sum(0, keepdim=True), torch.bfloat16)
    assert_close(out, y.abs() @ w @ w, torch.bfloat16)


@attncc.jit(strict=True)
def added_in_another_order(X, W, First, Last, steps):
    w = W.load([0, 0, 0]).reshape(64, 64)
    for step in range(steps):
        x = X.load([step, 0, 0]).reshape(128, 64)
        first, y = tl.dot(x, w.T), tl.dot(x, w)
        Last.atomic_add([step, 0, 0], tl.dot(y.to(w.dtype), w).reshape(1, 128, 64))
        First.atomic_add([step, 0, 0], first.reshape(1, 128, 64))


@on_both_chips
def test_the_first_product_of_a_step_is_added_after_the_late_one(any_device):
    """So its slot comes free only after the late one has been issued."""
    x, w = randn(4, 128, 64, device=any_device), randn(1, 64, 64, device=any_device, seed=1)
    first, last = (torch.zeros_like(x, dtype=torch.float32) for _ in range(2))
    added_in_another_order[(1,)](box(x, 128), box(w, 64), box(first, 128), box(last, 128), 4)
    assert_close(first, x.double() @ w.double().mT, torch.bfloat16)
    assert_close(last, x.double() @ w.double() @ w.double(), torch.bfloat16)


@attncc.jit(strict=True)
def three_sweeps(Q, streams, OUT, length):
    rows, n, d = tl.program_id(0) * 128 + tl.arange(0, 128)[:, None], tl.arange(0, 64)[:, None], tl.arange(0, 128)
    q, total = tl.load(Q + rows * 128 + d), tl.zeros([128, 128], tl.float32)
    for sweep in tl.static_range(3):
        for first in range(0, length, 64):
            scores = tl.dot(q, tl.load(streams[sweep] + (first + n) * 128 + d).T)
            values = tl.load(streams[sweep + 1] + (first + n) * 128 + d)
            total = tl.dot(tl.sigmoid(scores * 0.1).to(q.dtype), values, total)
        total = tl.abs(total)
    tl.store(OUT + rows * 128 + d, total)


def test_consecutive_loops_take_turns_at_their_channels(device):
    q, *streams = (randn(640 if seed == 0 else 192, 128, device=device, seed=seed) for seed in range(5))
    compiled, expected = three_sweeps[(5,)](q, tuple(streams), out := torch.empty_like(q), 192), 0
    for keys, values in itertools.pairwise(streams):
        expected = (expected + torch.sigmoid(q.double() @ keys.double().T * 0.1) @ values.double()).abs()
    assert_close(out, expected, ulps=2)
    report = compiled.report
    assert sum(channel.tile == "64x128xbf16" and channel.stages > 2 for channel in report.channels) == 2
    assert report.spilled_bytes == 0
    assert compiled.sass.count("HGMMA") == compiled.ptx.count("wgmma.mma_async")


def test_matmuls_that_ptxas_drops_are_noticed(monkeypatch):
    """It does so if the `abs` between the loops is done on integers. Some versions of it keep them."""
    spell, fresh = spelling.call, attncc.jit(three_sweeps.fn, strict=True)
    monkeypatch.setattr(
        spelling, "call", lambda kind, args, *rest: f"gl.abs({args[0]})" if kind == "abs" else spell(kind, args, *rest)
    )
    q = randn(128, 128)
    try:
        compiled = fresh.compile(q, (q,) * 4, q, 64, schedule=attncc.Schedule(stages=3))
    except attncc.UnsupportedError as error:
        assert "it has dropped a matmul" in str(error)
    else:
        assert compiled.sass.count("HGMMA") == compiled.ptx.count("wgmma.mma_async")
