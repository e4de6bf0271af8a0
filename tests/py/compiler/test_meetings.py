"""Consumers share a program that has a barrier, or that reads what it writes, and wait for each other there."""

import pytest
import torch
import triton.language as tl
from support.common import assert_close, consumers_of, matrix, nans, randn, remarks

import attncc
from attncc.passes.roles import cut_matmuls


def programs_on(device):
    return 300 if device == "cuda" else 2


@attncc.jit(strict=True)
def sliding_sum(A, B, O, steps):
    """A step's upper rows are the lower rows of the step before, so each consumer reads what the other wrote."""
    a = tl.load(matrix(A + tl.program_id(0) * 128 * 64, 128))
    for step in range(steps):
        window = matrix(O + (tl.program_id(0) * (steps + 1) + step) * 64 * 64, 128)
        tl.store(window, tl.load(window) + tl.dot(a, tl.load(matrix(B + step * 64 * 64, 64))))


def run_sliding_sum(device, steps=6):
    programs = programs_on(device)
    a, b = randn(programs, 128, 64, device=device).round(), randn(steps, 64, 64, device=device, seed=1).round()
    out = torch.zeros(programs, (steps + 1) * 64, 64, device=device)
    compiled = sliding_sum[(programs,)](a, b, out, steps)
    expected = torch.zeros_like(out, dtype=torch.float64)
    for step in range(steps):
        expected[:, step * 64 : step * 64 + 128] += a.double() @ b[step].double()
    return compiled, torch.equal(out.double(), expected)


@pytest.mark.parametrize("seed", range(3))
def test_a_consumer_sees_what_the_other_has_added(device, seed):
    with attncc.simulation(seed=seed):
        compiled, is_right = run_sliding_sum(device)
    assert is_right
    assert consumers_of(compiled) == 2


def test_the_sum_is_wrong_without_the_meetings(monkeypatch):
    monkeypatch.setattr(cut_matmuls, "add_meetings", lambda *_: None)
    monkeypatch.setitem(globals(), "sliding_sum", attncc.jit(sliding_sum, strict=True))
    results = []
    for seed in range(3):
        with attncc.simulation(seed=seed):
            results.append(run_sliding_sum("cpu")[1])
    assert not all(results)


@attncc.jit(strict=True)
def flip(A, scratch, O):
    a = tl.load(matrix(A + tl.program_id(0) * 128 * 64, 128))
    own = scratch + tl.program_id(0) * 128 * 64
    tl.store(matrix(own, 128), tl.dot(a, tl.load(matrix(A, 64))))
    tl.debug_barrier()
    upside_down = tl.load(own + (127 - tl.arange(0, 128))[:, None] * 64 + tl.arange(0, 64))
    tl.debug_barrier()
    tl.store(matrix(own, 128), upside_down + 1)
    tl.store(matrix(O + tl.program_id(0) * 128 * 64, 128), upside_down)


def test_rows_that_change_places_stay_with_one_consumer(any_device):
    a = randn(programs_on(any_device), 128, 64, device=any_device).round()
    scratch, out = (nans(*a.shape, device=any_device, dtype=torch.float32) for _ in range(2))
    compiled = flip[(len(a),)](a, scratch, out)
    assert torch.equal(out.double(), (a.double() @ a[0, :64].double()).flip(1))
    assert torch.equal(scratch, out + 1)
    assert consumers_of(compiled) == 1


@attncc.jit(strict=True)
def causal_heads(Q, K, O, heads, length, BARRIER: tl.constexpr, ROWS: tl.constexpr):
    start = tl.program_id(0) * ROWS
    for head in range(heads):
        q, acc = tl.load(matrix(Q + (head * length + start) * 64, ROWS)), tl.zeros([ROWS, 64], tl.float32)
        for key in range(0, length, 64):
            k = tl.load(matrix(K + (head * length + key) * 64, 64))
            is_seen = start + tl.arange(0, ROWS)[:, None] >= key + tl.arange(0, 64)
            p = tl.where(is_seen, tl.sigmoid(tl.dot(q, k.T) * 0.125), 0.0)
            if BARRIER == "step":
                tl.debug_barrier()
            acc = tl.dot(p.to(k.dtype), k, acc)
        if BARRIER == "head":
            tl.debug_barrier()
        tl.store(matrix(O + (head * length + start) * 64, ROWS), acc)


def run_causal_heads(device, barrier, consumers):
    heads, length, rows = 2, 512, 64 * consumers
    q, k = (randn(heads, length, 64, device=device, seed=seed) for seed in range(2))
    out, schedule = nans(heads, length, 64, device=device), attncc.Schedule(consumers=consumers)
    compiled = causal_heads[(length // rows,)](q, k, out, heads, length, barrier, rows, schedule=schedule)
    assert_close(out, torch.sigmoid(q.double() @ k.double().mT * 0.125).tril() @ k.double())
    return compiled


@pytest.mark.parametrize("barrier", ["step", "head"])
def test_a_barrier_among_turns_and_skipped_tiles(any_device, barrier):
    compiled = run_causal_heads(any_device, barrier, consumers=2)
    if compiled.report.arch == "sm90":
        assert consumers_of(compiled) == 2
        assert ("runs under the next step's vector work" in remarks(compiled)) == (barrier == "head")


def test_four_consumers_meet(device):
    assert consumers_of(run_causal_heads(device, "head", consumers=4)) == 4


@attncc.jit(strict=True)
def publish(A, O, done):
    a = tl.load(matrix(A + tl.program_id(0) * 128 * 64, 128))
    tl.store(matrix(O + tl.program_id(0) * 128 * 64, 128), tl.dot(a, tl.load(matrix(A, 64))))
    tl.debug_barrier()
    tl.atomic_add(done, 1, sem="release")


def test_a_flag_is_raised_once_after_both_consumers_have_stored(device):
    a = randn(programs_on(device), 128, 64, device=device).round()
    out, done = nans(*a.shape, device=device, dtype=torch.float32), torch.zeros(1, dtype=torch.int32, device=device)
    compiled = publish[(len(a),)](a, out, done)
    assert torch.equal(out.double(), a.double() @ a[0, :64].double())
    assert done.item() == len(a)
    assert consumers_of(compiled) == 2
    first_consumer = compiled.ir["attn-assign-roles"].split("pipe.role consumer")[1]
    assert first_consumer.index("tile.store") < first_consumer.index("pipe.meet") < first_consumer.index("tile.atomic")
