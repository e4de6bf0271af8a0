"""Matmuls of under 64 rows are scheduled, and the rows that pad them leave no trace."""

import math

import pytest
import torch
import triton.language as tl
from support.common import assert_close, assert_statistic, matrix, nans, randn, remarks, slow_unless
from support.gradients import assert_gradients
from triton.tools.tensor_descriptor import TensorDescriptor
from xdsl.dialects import scf

import attncc
from attncc.dialects import tile
from attncc.dialects.control import ancestors


@attncc.jit(strict=True)
def sigmoid_weights(Q, K, O, keys, ROWS: tl.constexpr):
    m, n, d = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, 32), tl.arange(0, 128)
    q, o = tl.load(Q + m[:, None] * 128 + d), tl.zeros([ROWS, 128], tl.float32)
    for j in range(0, keys, 32):
        k = tl.load(K + (j + n[:, None]) * 128 + d)
        o = tl.dot(tl.sigmoid(tl.dot(q, k.T)).to(k.dtype), k, o)
    tl.store(O + m[:, None] * 128 + d, o)


@pytest.mark.parametrize("rows", [16, 32])
def test_the_copies_stay_out_of_memory(rows, any_device):
    q, k = randn(3 * rows, 128, device=any_device) / 8, randn(96, 128, device=any_device, seed=1)
    o, unmerged = nans(3 * rows + 64, 128, device=any_device), attncc.Schedule(persistent=False)
    compiled = sigmoid_weights[(3,)](q, k, o, 96, rows, schedule=unmerged)
    assert_close(o[: 3 * rows], (q.double() @ k.double().T).sigmoid() @ k.double())
    assert o[3 * rows :].isnan().all()
    assert f"{rows} row(s) are repeated to make 64" in remarks(compiled)


@attncc.jit(strict=True)
def decode(Q, K, V, O, LSE, sinks, pages, lengths, heads, ROWS: tl.constexpr, BOXES: tl.constexpr):
    """A program has one token's heads, and walks the pages of its sequence."""
    token, rows, columns, dims = tl.program_id(0), tl.arange(0, ROWS), tl.arange(0, 32), tl.arange(0, 64)
    places, is_head = (token * heads + rows[:, None]) * 64 + dims, rows < heads
    q = Q.load([token, 0, 0]).reshape(ROWS, 64) if BOXES else tl.load(Q + places, is_head[:, None], 0.0)
    m, l, acc = tl.load(sinks + rows, is_head, 0.0), tl.full([ROWS], 1, tl.float32), tl.zeros([ROWS, 64], tl.float32)
    length = tl.load(lengths + token)
    for step in range(tl.cdiv(length, 32)):
        slots, is_key = tl.load(pages + token * 4 + step) * 32 + columns, step * 32 + columns < length
        k = tl.load(K + slots[None, :] * 64 + dims[:, None], is_key[None, :], 0.0)
        s = tl.where(is_key[None, :], tl.dot(q, k) * 0.125, float("-inf"))
        m_new = tl.maximum(m, tl.max(s, 1))
        p, alpha = tl.exp(s - m_new[:, None]), tl.exp(m - m_new)
        m, l = m_new, l * alpha + tl.sum(p, 1)
        v = tl.load(V + slots[:, None] * 64 + dims, is_key[:, None], 0.0)
        acc = tl.dot(p.to(v.dtype), v, acc * alpha[:, None])
    if BOXES:
        O.store([token, 0, 0], (acc / l[:, None]).to(q.dtype).reshape(1, ROWS, 64))
    else:
        tl.store(O + places, acc / l[:, None], is_head[:, None])
    tl.store(LSE + token * heads + rows, m + tl.log(l), is_head)


DECODINGS = [(rows, boxes) for rows in (1, 8, 16, 32) for boxes in (False, True)]


@pytest.mark.parametrize(("rows", "boxes"), slow_unless([(16, False), (16, True), (32, True), (1, False)], DECODINGS))
def test_decoding(rows, boxes, any_device):
    heads, lengths = max(rows - 3, 1), [100, 0, 32, 7]
    q, k, v = (randn(4, size, 64, device=any_device, seed=i) for i, size in enumerate((heads, 128, 128)))
    sinks = randn(heads, device=any_device, dtype=torch.float32, seed=3)
    o, lse = nans(4, heads, 64, device=any_device), nans(4, heads, device=any_device, dtype=torch.float32)
    pages = torch.arange(16, dtype=torch.int32, device=any_device).flip(0)
    caches = [x.view(16, 32, 64).flip(0) for x in (k, v)]
    ends = [TensorDescriptor.from_tensor(x, [1, rows, 64]) if boxes else x for x in (q, o)]
    counts = torch.tensor(lengths, dtype=torch.int32, device=any_device)
    args = ends[0], *caches, ends[1], lse, sinks, pages, counts, heads, rows, boxes
    compiled = decode[(4,)](*args)

    scores = q.double() @ k.double().mT / 8
    scores = scores.masked_fill(torch.arange(128, device=any_device) >= counts[:, None, None], -math.inf)
    scores = torch.cat([scores, sinks.double()[:, None].expand(4, heads, 1)], 2)
    assert_close(o, scores.softmax(2)[..., :-1] @ v.double(), ulps=2)
    assert_statistic(lse, scores.logsumexp(2))
    assert rows == 1 or "under the next step's vector work" in remarks(compiled) or compiled.report.arch != "sm90"


@pytest.mark.parametrize("boxes", [False, True])
def test_a_decoding_step_moves_nothing_between_warps(boxes):
    q = torch.empty(4, 16, 64, dtype=torch.bfloat16)
    end = TensorDescriptor.from_tensor(q, [1, 16, 64]) if boxes else q
    compiled = decode.compile(end, q, q, end, *[torch.float32] * 2, *[torch.int32] * 2, 16, 16, boxes)
    assert not compiled.report.serialised
    assert not compiled.report.spilled_bytes
    moves = [op for op in compiled.lowered.kernel.walk() if isinstance(op, tile.RepeatOp | tile.FirstRowsOp)]
    assert moves or not boxes
    assert not any(isinstance(outer, scf.ForOp) for op in moves for outer in ancestors(op))


@attncc.jit(strict=True)
def across_rows(A, B, squares, grams, sums, scans, totals, ROWS: tl.constexpr):
    a = tl.load(matrix(A, ROWS, 32))
    s = tl.dot(a, tl.load(matrix(B, 32, ROWS)))
    h = s.to(a.dtype)
    tl.store(matrix(squares, ROWS, ROWS), tl.dot(h, h))
    tl.store(matrix(grams, ROWS, 32), tl.dot(h.T, a))
    tl.store(sums + tl.arange(0, ROWS), tl.sum(s, 0) + tl.max(s, 1) + tl.sum(tl.sum(s, 1)))
    tl.store(matrix(scans, ROWS, ROWS), tl.cumsum(s, 0))
    tl.atomic_add(matrix(totals, ROWS, ROWS), s)


@pytest.mark.parametrize("rows", [16, 32])
def test_ops_that_mix_rows_see_each_once(rows, any_device):
    """Small integers, with which all is exact."""
    a, b = (randn(*shape, device=any_device, seed=i).round() for i, shape in enumerate([(rows, 32), (32, rows)]))
    s = a.double() @ b.double()
    expected = [s @ s, s.T @ a.double(), s.sum(0) + s.amax(1) + s.sum(), s.cumsum(0), 2 * s]
    outputs = [torch.zeros(x.shape, device=any_device) for x in expected]
    across_rows[(2,)](a, b, *outputs, rows)
    for actual, wanted in zip(outputs, expected, strict=True):
        assert torch.equal(actual.double(), wanted)


@pytest.mark.parametrize("arch", ["sm90", pytest.param("sm100", marks=pytest.mark.slow)])
def test_the_back_end_takes_the_first_rows(arch):
    assert across_rows.compile(*[torch.bfloat16] * 2, *[torch.float32] * 5, 16, arch=arch).report.specialised


def test_gradients(device):
    def run(launch, q, k):
        launch(sigmoid_weights, (3,), q, k, o := torch.zeros_like(q), 96, ROWS=16)
        return [o]

    assert_gradients(run, randn(48, 128, device=device) / 8, randn(96, 128, device=device, seed=1))
