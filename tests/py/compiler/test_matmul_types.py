"""Matmuls of tf32 and int8, and those with an fp16 result, are scheduled beside the others."""

import pytest
import torch
import triton
import triton.language as tl
from support.common import arch_of, assert_close, matrix, nans, randn, remarks, slow_unless
from support.gradients import assert_gradients
from triton.tools.tensor_descriptor import TensorDescriptor

import attncc

TF32 = torch.float16
"""Is as precise as tf32. The tensor cores cut operands to that, which costs each up to a whole last place."""


@pytest.fixture
def sm90(device):
    if arch_of(device) != "sm90":
        pytest.skip("on other chips these matmuls step down")
    return device


def integers(*shape, device, seed=0):
    return torch.randint(-128, 128, shape, generator=torch.Generator().manual_seed(seed)).to(device, torch.int8)


@attncc.jit(strict=True)
def two_kinds(A, B, O, SECOND: tl.constexpr):
    a, b = tl.load(matrix(A, 64, 64)), tl.load(matrix(B, 64, 64))
    s = tl.dot(a, b)
    if SECOND == "tf32":
        s = tl.dot(s, b.to(tl.float32))
    if SECOND == "int8":
        s += tl.dot(a.to(tl.int8), b.to(tl.int8))
    if SECOND == "fp16":
        s += tl.dot(a, b, out_dtype=tl.float16)
    if SECOND == "widened":
        s += tl.dot(a.to(tl.float32), b.to(tl.float32))
    tl.store(matrix(O, 64, 64), s)


@pytest.mark.parametrize("second", ["tf32", "int8", "fp16", "widened"])
def test_one_matmul_of_another_kind(second, sm90):
    a, b = (4 * randn(64, 64, device=sm90, dtype=torch.float16, seed=seed) for seed in range(2))
    two_kinds[(1,)](a, b, o := nans(64, 64, device=sm90, dtype=torch.float32), second)
    a, b = a.double(), b.double()
    if second == "tf32":
        assert_close(o, a @ b @ b, TF32, ulps=2)
    else:
        assert_close(o, a @ b + (a.trunc() @ b.trunc() if second == "int8" else a @ b), ulps=32)


@attncc.jit(strict=True)
def product(A, B, O, A_FORM: tl.constexpr, B_FORM: tl.constexpr, M: tl.constexpr, N: tl.constexpr, steps):
    total = tl.zeros([M, N], O.dtype.element_ty)
    for step in range(steps):
        a, b = operand(A, step, M, A_FORM), operand(B, step, N, B_FORM)
        total = tl.dot(a, b.T, total, out_dtype=total.dtype)
    tl.store(matrix(O, M, N), total)


@triton.jit
def operand(X, step, SIZE: tl.constexpr, FORM: tl.constexpr):
    """`SIZE` rows of depth 32. In memory, the depth is last if the form says so."""
    rows, depth = tl.arange(0, SIZE), step * 32 + tl.arange(0, 32)
    if FORM == "box, depth last":
        x = X.load([0, step * 32])
    elif FORM == "box":
        x = X.load([step * 32, 0]).T
    elif FORM == "pointers, depth last":
        x = tl.load(X + rows[None, :] * 96 + depth[:, None]).T
    elif FORM == "pointers":
        x = tl.load(X + rows[:, None] + depth[None, :] * SIZE)
    else:
        x = (-tl.load(X + rows[:, None] * 96 + depth[None, :])).to(X.dtype.element_ty)
    return x


def stored(x, form):
    x = -x if form == "computed" else x if "depth last" in form else x.T.contiguous()
    if "box" not in form:
        return x
    return TensorDescriptor.from_tensor(x, [len(x), 32] if "depth last" in form else [32, x.shape[1]])


FORMS = ["box, depth last", "box", "pointers, depth last", "pointers", "computed"]
PRODUCTS = [(dtype, a, b) for dtype in ("float32", "int8") for a in FORMS for b in FORMS]
QUICK = [(dtype, FORMS[i], FORMS[(i + 2) % 5]) for dtype in ("float32", "int8") for i in range(5)]


@pytest.mark.parametrize(("dtype", "a_form", "b_form"), slow_unless(QUICK, PRODUCTS))
def test_operands_that_lie_either_way(dtype, a_form, b_form, sm90):
    """Small integers are exact in tf32 too."""
    a, b = (integers(size, 96, device=sm90, seed=size).to(getattr(torch, dtype)) for size in (128, 64))
    o = torch.ones(128, 64, device=sm90, dtype=torch.int32 if dtype == "int8" else torch.float32)
    compiled = product[(1,)](stored(a, a_form), stored(b, b_form), o, a_form, b_form, 128, 64, 3)
    assert torch.equal(o.double(), a.double() @ b.double().T)
    assert ("the consumer transposes" in remarks(compiled)) == bool({a_form, b_form} & {"box", "pointers"})


@attncc.jit(strict=True)
def quantised_attention(Q, K, V, O, scales, keys):
    rows, columns, dims = tl.program_id(0) * 128 + tl.arange(0, 128), tl.arange(0, 64), tl.arange(0, 128)
    q = tl.load(Q + rows[:, None] * 128 + dims)
    m, l, acc = tl.full([128], float("-inf"), tl.float32), tl.zeros([128], tl.float32), tl.zeros([128, 128], tl.float32)
    for start in range(0, keys, 64):
        k = tl.load(K + (start + columns)[None, :] * 128 + dims[:, None])
        s = tl.dot(q, k).to(tl.float32) * tl.load(scales + start // 64)
        m_new = tl.maximum(m, tl.max(s, 1))
        p, alpha = tl.exp2(s - m_new[:, None]), tl.exp2(m - m_new)
        m, l, acc = m_new, l * alpha + tl.sum(p, 1), acc * alpha[:, None]
        acc += tl.dot(p.to(tl.float16), tl.load(V + (start + columns)[:, None] * 128 + dims), out_dtype=tl.float16)
    tl.store(O + rows[:, None] * 128 + dims, acc / l[:, None])


def test_int8_scores_and_an_fp16_sum_are_pipelined_as_any_softmax(sm90):
    q, k = integers(256, 128, device=sm90), integers(192, 128, device=sm90, seed=1)
    v, scales = randn(192, 128, device=sm90, dtype=torch.float16), torch.tensor([2e-5, 3e-5, 1e-5], device=sm90)
    args = q, k, v, (o := nans(256, 128, device=sm90, dtype=torch.float16)), scales, 192
    compiled = quantised_attention[(2,)](*args)
    scores = q.double() @ k.double().T * scales.repeat_interleave(64)
    assert_close(o, (scores.exp2() / scores.exp2().sum(1, keepdim=True)) @ v.double(), ulps=2)
    assert "rescaling is optimistic" in remarks(compiled)
    assert "under the next step's vector work" in remarks(compiled)
    assert "transposes" not in remarks(compiled)
    assembled = quantised_attention.compile(*args)
    assert ".s32.s8.s8" in assembled.ptx
    assert not assembled.report.serialised
    assert not assembled.report.spilled_bytes


@attncc.jit(strict=True)
def chunked(Q, K, V, O, chunks):
    """Linear attention whose state stays in float32. A tf32 matmul adds to one of 16 bits, and the other way round."""
    state = tl.zeros([64, 64], tl.float32)
    for chunk in range(chunks):
        start = (tl.program_id(0) * chunks + chunk) * 4096
        q, k, v = (
            tl.load(matrix(Q + start, 64, 64)),
            tl.load(matrix(K + start, 64, 64)),
            tl.load(matrix(V + start, 64, 64)),
        )
        s = tl.where(tl.arange(0, 64)[:, None] >= tl.arange(0, 64), tl.dot(q, k.T), 0.0)
        o = tl.dot(q, k, tl.dot(s, v.to(tl.float32), tl.dot(q, v))) + tl.dot(q.to(tl.float32), state)
        tl.store(matrix(O + start, 64, 64), o)
        state = tl.dot(k.T, v, state)


def test_matmuls_of_two_depths_that_add_to_one_another(sm90):
    q, k, v = (randn(2, 3, 64, 64, device=sm90, seed=seed) for seed in range(3))
    args = q, k, v, (o := nans(2, 3, 64, 64, device=sm90, dtype=torch.float32)), 3
    chunked[(2,)](*args)
    assert not chunked.compile(*args).report.serialised
    q, k, v = q.double(), k.double(), v.double()
    states = (k.mT @ v).cumsum(1) - k.mT @ v
    assert_close(o, (q @ k.mT).tril() @ v + q @ (k + v + states), TF32, ulps=2)


def in_float32(A, B, O, PRECISION: tl.constexpr):
    tl.store(
        matrix(O, 64, 64), tl.dot(tl.load(matrix(A, 64, 64)), tl.load(matrix(B, 64, 64)), input_precision=PRECISION)
    )


@pytest.mark.parametrize("precision", ["ieee", "tf32x3"])
def test_more_precision_than_tf32_is_kept(precision, device):
    a, b = (randn(64, 64, device=device, dtype=torch.float32, seed=seed) for seed in range(2))
    with pytest.warns(attncc.StepDownWarning, match="more precise than tf32"):
        attncc.jit(in_float32)[(1,)](a, b, o := torch.empty_like(a), precision)
    assert_close(o, a.double() @ b.double(), ulps=64)


@pytest.mark.parametrize("second", ["tf32", "int8"])
def test_sm100_steps_down(second):
    with pytest.raises(attncc.UnsupportedError, match="is not supported on sm100"):
        two_kinds.compile(torch.float16, torch.float16, torch.float32, second, arch="sm100")


@attncc.jit(strict=True)
def half_sums(A, B, O, steps):
    total = tl.zeros([64, 64], tl.float16)
    for step in range(steps):
        a, b = tl.load(matrix(A + step * 4096, 64, 64)), tl.load(matrix(B + step * 4096, 64, 64))
        total = tl.dot(a, b, total, out_dtype=tl.float16)
    tl.store(matrix(O, 64, 64), total)


def test_a_sum_that_is_carried_in_fp16(any_device):
    a, b = (randn(2, 64, 64, device=any_device, dtype=torch.float16, seed=seed) for seed in range(2))
    half_sums[(1,)](a, b, o := nans(64, 64, device=any_device, dtype=torch.float16), 2)
    assert_close(o, (a.double() @ b.double()).sum(0))


@pytest.mark.parametrize("second", ["tf32", "fp16"])
def test_gradients(second, sm90):
    def run(launch, a, b):
        launch(two_kinds, (1,), a, b, o := torch.zeros_like(a), SECOND=second)
        return [o]

    inputs = (randn(64, 64, device=sm90, dtype=torch.float16, seed=seed) for seed in range(2))
    assert_gradients(run, *inputs, noise=2 * torch.finfo(TF32).eps if second == "tf32" else 0)
