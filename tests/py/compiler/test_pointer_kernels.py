"""Small kernels as people write them for Triton, against PyTorch. Each has one habit that once cost it its schedule."""

import pytest
import torch
import triton.language as tl
from support.common import assert_close, nans, randn, remarks, slow_unless

import attncc

LENGTH = 256


@attncc.jit(strict=True)
def softmax(Q, K, O, T, v_scale, CLAMPS: tl.constexpr, SCALES: tl.constexpr):
    m, n, d = tl.program_id(0) * 128 + tl.arange(0, 128), tl.arange(0, 64), tl.arange(0, 128)
    q, o = tl.load(Q + m[:, None] * 128 + d), tl.zeros([128, 128], tl.float32)
    top, total = tl.full([128], -float("inf"), tl.float32), tl.zeros([128], tl.float32)
    for j in range(0, T, 64):
        k = tl.load(K + (j + n[:, None]) * 128 + d)
        s = tl.dot(q, k.T) * 0.1
        row = tl.max(s, 1)
        new = tl.maximum(top, tl.where(row == -float("inf"), -1e20, row) if CLAMPS else row)
        p, a = tl.exp(s - new[:, None]), tl.exp(top - new)
        pv = tl.dot(p.to(k.dtype), k)
        o, total, top = o * a[:, None] + (pv * v_scale if SCALES else pv), total * a + tl.sum(p, 1), new
    tl.store(O + m[:, None] * 128 + d, o / total[:, None])


@attncc.jit(strict=True)
def branch_around_load(Q, K, O, T):
    m, n, d = tl.program_id(0) * 128 + tl.arange(0, 128), tl.arange(0, 64), tl.arange(0, 128)
    q, o = tl.load(Q + m[:, None] * 128 + d), tl.zeros([128, 128], tl.float32)
    for j in range(0, T, 64):
        at = K + (j + n[:, None]) * 128 + d
        if j + 64 <= T:  # noqa: SIM108
            k = tl.load(at)
        else:
            k = tl.load(at, j + n[:, None] < T, 0)
        o = tl.dot(tl.exp2(tl.dot(q, k.T) * 0.01).to(k.dtype), k, o)
    tl.store(O + m[:, None] * 128 + d, o)


@attncc.jit(strict=True)
def modulo_addresses(Q, K, O, T):
    m, n, d = tl.program_id(0) * 128 + tl.arange(0, 128), tl.arange(0, 32), tl.arange(0, 128)
    q, o = tl.load(Q + m[:, None] * 128 + d), tl.zeros([128, 32], tl.float32)
    for j in range(0, T, 32):
        o = tl.dot(q, tl.load(K + (d[:, None] // 8) * T * 8 + (j + n) * 8 + d[:, None] % 8), o)
    tl.store(O + m[:, None] * 32 + n, o)


def inputs(device, width=128):
    return *(randn(LENGTH, 128, device=device, seed=seed) for seed in range(2)), nans(LENGTH, width, device=device)


def assert_prefetched_and_overlapped(compiled):
    assert "not prefetched" not in remarks(compiled)
    assert "attn-plan-pipeline: a step issues" in remarks(compiled)
    assert "declined" not in "".join(line for line in remarks(compiled).splitlines() if "pipeline" in line)


@pytest.mark.parametrize(
    ("clamps", "scales"), slow_unless([(True, True)], [(True, False), (False, True), (True, True)])
)
def test_softmax_with_a_clamp_or_a_scale(clamps, scales, device):
    q, k, out = inputs(device)
    compiled = softmax[(2,)](q, k, out, LENGTH, 0.3, clamps, scales)
    expected = (q.double() @ k.double().T * 0.1).softmax(-1) @ k.double()
    assert_close(out, expected * (0.3 if scales else 1), ulps=2)
    assert_prefetched_and_overlapped(compiled)
    assert "rescaling is optimistic" in remarks(compiled)
    assert ("scaled once, after the loop" in remarks(compiled)) == scales


def test_branch_around_a_load(device):
    q, k, out = inputs(device)
    k[200:] = torch.nan
    compiled = branch_around_load[(2,)](q, k, out, 200)
    assert_close(out, (q.double() @ k[:200].double().T * 0.01).exp2() @ k[:200].double(), ulps=2)
    assert_prefetched_and_overlapped(compiled)
    assert "scf.if" not in compiled.ir["attn-merge-branches"]
    assert "tile.map or" not in compiled.ir["attn-merge-branches"]


def test_quotients_and_remainders_in_addresses(device):
    q, k, out = inputs(device, width=32)
    cache = k.view(LENGTH, 16, 8).transpose(0, 1).contiguous()
    compiled = modulo_addresses[(2,)](q, cache, out, LENGTH)
    assert_close(out, q.double() @ k.double().view(-1, 32, 128).sum(0).T)
    assert_prefetched_and_overlapped(compiled)
