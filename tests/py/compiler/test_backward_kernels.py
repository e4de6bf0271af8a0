"""Backward kernels as users might write them, in which consumers hand each other tiles and a role adds to memory."""

import math

import pytest
import torch
import triton.language as tl
from support.common import assert_close, box, example, imported, nans, problem, randn, remarks
from triton.tools.tensor_descriptor import TensorDescriptor

import attncc
from attncc import Schedule
from attncc.dialects import hw
from attncc.dialects.control import erase, find
from attncc.driver.lowering import Options, lower
from attncc.passes.addresses import box_pointers
from attncc.passes.roles import route_tiles
from attncc.simulator.machine import simulate
from attncc.simulator.settings import Settings
from attncc.target import SM90
from compiler.test_mutations import check

LENGTH, HEADS = 384, 2
HANDED, ADDED = "hand each other their parts", "the epilogue role adds this"


@attncc.jit(strict=True)
def transposed(Q, K, V, DO, DQ, DK, DV, dq, lse, delta, length, scale, D: tl.constexpr, M: tl.constexpr):
    start, head = tl.program_id(0) * 128, tl.program_id(1)
    k, v = K.load([head, start, 0]).reshape(128, D), V.load([head, start, 0]).reshape(128, D)
    dk, dv = tl.zeros([128, D], tl.float32), tl.zeros([128, D], tl.float32)
    for m in range(0, length, M):
        rows = m + tl.arange(0, M)
        q, do = Q.load([head, m, 0]).reshape(M, D), DO.load([head, m, 0]).reshape(M, D)
        s = tl.where(rows[None, :] >= start + tl.arange(0, 128)[:, None], tl.dot(k, q.T) * scale, float("-inf"))
        p = tl.exp(s - tl.load(lse + head * length + rows)[None, :])
        dv += tl.dot(p.to(q.dtype), do)
        ds = p * (tl.dot(v, do.T) - tl.load(delta + head * length + rows)[None, :]) * scale
        dk += tl.dot(ds.to(q.dtype), q)
        DQ.atomic_add([head, m, 0], tl.dot(ds.T.to(q.dtype), k).reshape(1, M, D))
    DK.store([head, start, 0], dk.to(k.dtype).reshape(1, 128, D))
    DV.store([head, start, 0], dv.to(k.dtype).reshape(1, 128, D))


@attncc.jit(strict=True)
def upright(Q, K, V, DO, DQ, DK, DV, dq, lse, delta, length, scale, D: tl.constexpr, M: tl.constexpr):
    """As in the FlashAttention-2 paper: a row of the scores is a query. dQ goes through pointers."""
    start, head = tl.program_id(0) * 128, tl.program_id(1)
    k, v = K.load([head, start, 0]).reshape(128, D), V.load([head, start, 0]).reshape(128, D)
    dk, dv = tl.zeros([128, D], tl.float32), tl.zeros([128, D], tl.float32)
    for m in range(0, length, M):
        rows = (m + tl.arange(0, M))[:, None]
        q, do = Q.load([head, m, 0]).reshape(M, D), DO.load([head, m, 0]).reshape(M, D)
        p = tl.exp(tl.dot(q, k.T) * scale - tl.load(lse + head * length + rows))
        p = tl.where(rows >= start + tl.arange(0, 128)[None, :], p, 0.0)
        ds = (p * (tl.dot(do, v.T) - tl.load(delta + head * length + rows)) * scale).to(q.dtype)
        dv, dk = tl.dot(p.to(q.dtype).T, do, dv), tl.dot(ds.T, q, dk)
        tl.atomic_add(dq + (head * length + rows) * D + tl.arange(0, D)[None, :], tl.dot(ds, k), sem="relaxed")
    DK.store([head, start, 0], dk.to(k.dtype).reshape(1, 128, D))
    DV.store([head, start, 0], dv.to(k.dtype).reshape(1, 128, D))


def softmax_problem(d, m, device, length=LENGTH):
    """The grid, the arguments, the constants, the outputs and what they should be."""
    q, k, v, do = (randn(HEADS, length, d, seed=seed, device=device) for seed in range(4))
    leaves = [x.double().requires_grad_() for x in (q, k, v)]
    hidden = torch.ones(length, length, dtype=torch.bool, device=device).triu(1)
    scores = (leaves[0] @ leaves[1].mT * d**-0.5).masked_fill(hidden, -math.inf)
    out = scores.softmax(-1) @ leaves[2]
    statistics = scores.logsumexp(-1).detach().float(), (out * do).sum(-1).detach().float()
    dq, dk, dv = torch.zeros_like(q, dtype=torch.float32), *(nans(*k.shape, device=device) for _ in "kv")
    boxes = map(box, (q, k, v, do, dq, dk, dv), (m, 128, 128, m, m, 128, 128))
    args = (*boxes, dq, *statistics, length, d**-0.5)
    return (length // 128, HEADS), args, dict(D=d, M=m), (dq, dk, dv), torch.autograd.grad(out, leaves, do.double())


@pytest.mark.parametrize(
    ("kernel", "d", "m", "schedule"),
    [
        (transposed, 128, 64, {}),
        (transposed, 64, 128, {"ping_pong": False}),
        (transposed, 32, 64, {"interleave": False}),
        (transposed, 128, 64, {"consumers": 1, "stages": 1}),
        (upright, 128, 64, {}),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_softmax_gradients_are_right(kernel, d, m, schedule, device):
    grid, args, constants, outputs, expected = softmax_problem(d, m, device)
    with attncc.simulation(sms=2, seed=d):
        said = remarks(kernel[grid](*args, **constants, schedule=Schedule(**schedule)))
    dq, *others = outputs
    assert dq[:, 0].abs().max() < 1e-5  # with one key, it is a difference of equal float32 sums
    for actual, exact in zip([dq[:, 1:], *others], [expected[0][:, 1:], *expected[1:]], strict=True):
        assert_close(actual, exact, torch.bfloat16)
    assert "tiles that the mask empties are skipped" in said
    assert (HANDED in said) == ("consumers" not in schedule)
    assert (ADDED in said) == (kernel is transposed)


@attncc.jit(strict=True)
def with_boxes(Q, K, V, DO, DQ, DK, DV, LSE, DELTA, length, scale, D: tl.constexpr, M: tl.constexpr):
    """The statistics come by boxes too, and the loop starts at the diagonal."""
    start, head = tl.program_id(0) * 128, tl.program_id(1)
    k, v = K.load([head, start, 0]).reshape(128, D), V.load([head, start, 0]).reshape(128, D)
    dk, dv = tl.zeros([128, D], tl.float32), tl.zeros([128, D], tl.float32)
    for m in range(start, length, M):
        q, do = Q.load([head, m, 0]).reshape(M, D), DO.load([head, m, 0]).reshape(M, D)
        lse, delta = LSE.load([head, m]), DELTA.load([head, m])
        p = tl.exp(tl.dot(k, q.T) * scale - lse)
        p = tl.where(m + tl.arange(0, M)[None, :] >= start + tl.arange(0, 128)[:, None], p, 0.0)
        ds = (p * (tl.dot(v, do.T) - delta) * scale).to(q.dtype)
        dv, dk = tl.dot(p.to(q.dtype), do, dv), tl.dot(ds, q, dk)
        DQ.atomic_add([head, m, 0], tl.dot(ds.T, k).reshape(1, M, D))
    DK.store([head, start, 0], dk.to(k.dtype).reshape(1, 128, D))
    DV.store([head, start, 0], dv.to(k.dtype).reshape(1, 128, D))


def test_a_plain_backward_kernel_gets_the_librarys_schedule(device):
    """Five programs to a head make the queue's last run of neighbours a short one."""
    grid, (*boxes, _, lse, delta, length, scale), constants, outputs, expected = softmax_problem(64, 64, device, 640)
    statistics = (TensorDescriptor.from_tensor(x, [1, 64]) for x in (lse, delta))
    with attncc.simulation(sms=2):
        said = remarks(with_boxes[grid](*boxes, *statistics, length, scale, **constants))
    for actual, exact in zip(outputs, expected, strict=True):
        assert_close(actual[:, 1:], exact[:, 1:], torch.bfloat16)
    assert "this matmul starts from the term that is added to it" in said
    assert "4 tiles come and go together" in said
    assert "the turns order the hand-over" in said
    assert "have a loop of their own" in said


@pytest.mark.slow
def test_the_turns_that_stand_for_barriers_are_needed():
    """The simulator must see the race, not only the deadlock, when the consumers take no turns at all."""
    grid, args, constants, _, _ = softmax_problem(64, 64, "cpu")
    module, call = imported(transposed, args, constants)
    kernel = lower(module, Options(SM90, Schedule())).kernel
    for turn in find(kernel, hw.TurnOp):
        erase(turn)
    with pytest.raises(attncc.RaceError, match=r"before it is full|while in use"):
        simulate(kernel, call.args, call.grid(grid), Settings(sms=1))


@attncc.jit(strict=True)
def linear(Q, K, V, O, length, E: tl.constexpr):
    """Chunked linear attention, whose state each consumer updates half of."""
    head, state = tl.program_id(0), tl.zeros([128, E], tl.float32)
    for n in range(0, length, 128):
        q, k = Q.load([head, n, 0]).reshape(128, 128), K.load([head, n, 0]).reshape(128, 128)
        state = tl.dot(k.T, V.load([head, n, 0]).reshape(128, E), state)
        O.store([head, n, 0], tl.dot(q, state.to(q.dtype)).to(q.dtype).reshape(1, 128, E))


@pytest.mark.parametrize(("columns", "remark"), [(16, HANDED), (64, "share this matmul by columns")])
def test_a_carried_state_is_handed_between_consumers_unless_its_columns_can_be_cut(columns, remark, device):
    q, k, v = (randn(3, LENGTH, d, seed=seed, device=device) for seed, d in enumerate((128, 128, columns)))
    out = nans(*v.shape, device=device)
    with attncc.simulation(sms=2):
        assert remark in remarks(linear[(3,)](*(box(x, 128) for x in (q, k, v, out)), LENGTH, columns))
    chunk = torch.arange(LENGTH, device=device) // 128
    assert_close(out, (q.double() @ k.double().mT * (chunk[:, None] >= chunk)) @ v.double())


def test_sigmoid_attention_trains_through_autograd(device):
    inputs = problem("sigmoid_backward", length=200, device=device).inputs
    v, k, q = (inputs[name].clone().requires_grad_() for name in "vkq")
    out = example("sigmoid_backward").SigmoidAttention.apply(q, k, v, inputs["bias"])
    gradients = torch.autograd.grad(out, (v, k, q), inputs["do"].mT.contiguous().mT)
    for actual, exact in zip(gradients, example("sigmoid_backward").reference(inputs), strict=True):
        assert_close(actual, exact)


@pytest.mark.slow
def test_removing_any_synchronisation_is_reported(monkeypatch):
    """With one slot to a ring and one matmul at a time, no wait is implied by another.

    The consumers load the statistics themselves. The producer's wait for q would imply the fence of their slots.
    """
    monkeypatch.setattr(box_pointers, "is_awaited_vector", lambda *_: False)
    monkeypatch.setattr(route_tiles, "is_awaited_vector", lambda *_: False)
    grid, args, constants, _, _ = softmax_problem(32, 64, "cpu")
    check(transposed, grid, args, constants, Options(SM90, Schedule(stages=1, interleave=False)))
