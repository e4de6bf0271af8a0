"""How kernels of unusual shapes are cut between consumers."""

import pytest
import torch
import triton.language as tl
from support.common import arch_of, assert_close, box, nans, on_both_chips, randn, remarks
from triton.tools.tensor_descriptor import TensorDescriptor

import attncc

HEADS, LENGTH = 2, 256


@attncc.jit(strict=True)
def linear_attention(Q, K, V, O, length, CHUNK: tl.constexpr, DIM: tl.constexpr):
    """Causal, without a softmax. The state is one matmul's accumulator and another's operand."""
    head, state = tl.program_id(0), tl.zeros([DIM, DIM], tl.float32)
    causal = tl.arange(0, CHUNK)[:, None] >= tl.arange(0, CHUNK)[None, :]
    for start in range(0, length, CHUNK):
        q = Q.load([head, start, 0]).reshape(CHUNK, DIM)
        k = K.load([head, start, 0]).reshape(CHUNK, DIM)
        v = V.load([head, start, 0]).reshape(CHUNK, DIM)
        scores = tl.where(causal, tl.dot(q, k.T), 0.0)
        out = tl.dot(scores.to(v.dtype), v, tl.dot(q, state.to(q.dtype)))
        O.store([head, start, 0], out.to(q.dtype).reshape(1, CHUNK, DIM))
        state = tl.dot(k.T, v, state)


@attncc.jit(strict=True)
def token_major(Q, K, V, O, length, ROWS: tl.constexpr):
    """Softmax attention on tensors of [batch, token, head, dim]."""
    start, head = tl.program_id(0) * ROWS, tl.program_id(1)
    q = Q.load([0, start, head, 0]).reshape(ROWS, 64)
    m, l = tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32)
    acc = tl.zeros([ROWS, 64], tl.float32)
    for key in range(0, length, 64):
        s = tl.dot(q, K.load([0, key, head, 0]).reshape(64, 64).T) * 0.125
        m_new = tl.maximum(m, tl.max(s, 1))
        p, alpha = tl.exp(s - m_new[:, None]), tl.exp(m - m_new)
        m, l = m_new, l * alpha + tl.sum(p, 1)
        acc = tl.dot(p.to(q.dtype), V.load([0, key, head, 0]).reshape(64, 64), acc * alpha[:, None])
    O.store([0, start, head, 0], (acc / l[:, None]).to(q.dtype).reshape(1, ROWS, 1, 64))


@attncc.jit(strict=True)
def key_usage(Q, K, V, O, usage, length, ROWS: tl.constexpr):
    """Sigmoid attention that also adds up the weight which each key gets."""
    start, head = tl.program_id(0) * ROWS, tl.program_id(1)
    q, acc = Q.load([head, start, 0]).reshape(ROWS, 64), tl.zeros([ROWS, 64], tl.float32)
    for key in range(0, length, 64):
        p = tl.sigmoid(tl.dot(q, K.load([head, key, 0]).reshape(64, 64).T) * 0.125)
        tl.atomic_add(usage + head * length + key + tl.arange(0, 64), tl.sum(p, 0), sem="relaxed")
        acc = tl.dot(p.to(q.dtype), V.load([head, key, 0]).reshape(64, 64), acc)
    O.store([head, start, 0], acc.to(q.dtype).reshape(1, ROWS, 64))


def inputs(device, *shape):
    return *(randn(*shape, seed=seed, device=device) for seed in range(3)), nans(*shape, device=device)


def run_linear_attention(device, chunk=64, dim=128, **options):
    q, k, v, out = inputs(device, HEADS, LENGTH, dim)
    compiled = linear_attention[(HEADS,)](*(box(x, chunk) for x in (q, k, v, out)), LENGTH, chunk, dim, **options)
    assert_close(out, (q.double() @ k.double().mT).tril() @ v.double(), ulps=2)  # the state is rounded too
    return compiled


def run_token_major(device, rows=128, **options):
    q, k, v, out = inputs(device, 1, LENGTH, HEADS, 64)
    boxes = [TensorDescriptor.from_tensor(x, [1, n, 1, 64]) for x, n in ((q, rows), (k, 64), (v, 64), (out, rows))]
    compiled = token_major[LENGTH // rows, HEADS](*boxes, LENGTH, rows, **options)
    exact = torch.nn.functional.scaled_dot_product_attention(*(x.double().transpose(1, 2) for x in (q, k, v)))
    assert_close(out, exact.transpose(1, 2))
    return compiled


def run_key_usage(device, rows=128, **options):
    (q, k, v, out), usage = inputs(device, HEADS, LENGTH, 64), torch.zeros(HEADS, LENGTH, device=device)
    boxes = box(q, rows), box(k, 64), box(v, 64), box(out, rows)
    compiled = key_usage[LENGTH // rows, HEADS](*boxes, usage, LENGTH, rows, **options)
    weights = torch.sigmoid(q.double() @ k.double().mT * 0.125)
    assert_close(out, weights @ v.double())
    torch.testing.assert_close(usage.double(), weights.sum(1), rtol=1e-5, atol=0)
    return compiled


@on_both_chips
@pytest.mark.parametrize("run", [run_linear_attention, run_token_major, run_key_usage])
def test_two_consumers_overlap_their_steps(run, any_device):
    said = remarks(run(any_device))
    if arch_of(any_device) == "sm90":
        assert "2 consumer(s)" in said
        assert "of the step before" in said
    elif run is run_linear_attention:
        assert "the sum of this matmul is also used on the way" in said
    else:
        assert "consumer0, consumer1" in said
        assert "of the step before" in said


@pytest.mark.parametrize(("rows", "asked", "given"), [(256, 4, 4), (128, 4, 2), (128, 3, 2), (256, 2, 2)])
def test_as_many_consumers_as_the_rows_allow(rows, asked, given, device):
    compiled = run_key_usage(device, rows, schedule=attncc.Schedule(consumers=asked))
    assert f"{given} consumer(s)" in remarks(compiled)
    assert "the consumers take turns" in remarks(compiled)


@attncc.jit(strict=True)
def on_both_sides(P, X, W, O):
    x, w = X.load([0, 0, 0]).reshape(256, 16), W.load([0, 0, 0]).reshape(16, 16)
    out = tl.dot(P.load([0, 0, 0]).reshape(256, 256), x, tl.dot(x, w))
    O.store([0, 0, 0], out.to(x.dtype).reshape(1, 256, 16))


@on_both_chips
def test_a_box_that_is_needed_both_in_parts_and_whole(any_device):
    p, x, w = (randn(1, *shape, device=any_device, seed=sum(shape)) for shape in ((256, 256), (256, 16), (16, 16)))
    out = nans(*x.shape, device=any_device)
    on_both_sides[(1,)](box(p, 256), box(x, 256), box(w, 16), box(out, 256))
    assert_close(out, p.double() @ x.double() + x.double() @ w.double())


@attncc.jit(strict=True)
def short_product(X, W, O, COLUMNS: tl.constexpr):
    x, w = X.load([0, 0, 0]).reshape(64, 64), W.load([0, 0, 0]).reshape(64, COLUMNS)
    O.store([0, 0, 0], tl.dot(x, w).to(x.dtype).reshape(1, 64, COLUMNS))


@pytest.mark.parametrize(("columns", "consumers"), [(64, 1), (128, 2)])
def test_64_rows_are_shared_only_by_parts_of_64_columns(columns, consumers, device):
    x, w = randn(1, 64, 64, device=device), randn(1, 64, columns, device=device, seed=1)
    out = nans(1, 64, columns, device=device)
    compiled = short_product[(1,)](box(x, 64), box(w, 64), box(out, 64), columns)
    assert_close(out, x.double() @ w.double())
    assert f"{consumers} consumer(s)" in remarks(compiled)


@attncc.jit(strict=True)
def gram(X, O):
    x = X.load([0, 0, 0]).reshape(256, 64)
    O.store([0, 0, 0], tl.dot(x, x.T).to(x.dtype).reshape(1, 256, 256))


def test_a_pair_that_does_not_fit_blames_what_it_lacks():
    """The next smaller schedule has no pair, and so cannot take 256 rows at all."""
    with attncc.simulation(arch="sm100"), pytest.raises(attncc.ResourceError, match=r"registers|shared memory"):
        gram[(1,)](box(randn(1, 256, 64), 256), box(nans(1, 256, 256), 256))
