"""Tile-level kernels with FP8 operands."""

import re

import pytest
import torch
import triton.language as tl
from codegen.test_codegen import main_loops
from support.common import E4M3, assert_close, imported, nans, randn, remarks, where_changed
from support.fp8 import assert_within_rounding, equal_scores, hard_scores, spread_scores, with_scores
from triton.tools.tensor_descriptor import TensorDescriptor

import attncc
from attncc.driver.lowering import Options, run_pipeline
from attncc.passes.fp8 import promote_sums
from attncc.simulator.machine import simulate
from attncc.simulator.settings import Settings
from attncc.target import SM90

FORMS = ["rows", "transposed", "laid out", "weights reordered"]


@attncc.jit(strict=True)
def kernel(Q, K, V, O, scale, length, D: tl.constexpr, FORM: tl.constexpr, FACTOR: tl.constexpr):
    q = Q.load([0, 0])
    m, l = tl.full([128], float("-inf"), tl.float32), tl.zeros([128], tl.float32)
    acc = tl.zeros([128, D], tl.float32)
    for start in range(0, length, 128):
        s = tl.dot(q, K.load([start, 0]).T) * scale
        m_new = tl.maximum(m, tl.max(s, 1))
        p, alpha = tl.exp(s - m_new[:, None]), tl.exp(m - m_new)
        l, m = l * alpha + tl.sum(p, 1), m_new
        v = V.load([start, 0]) if FORM == "rows" else V.load([0, start]).T
        if FORM == "laid out":
            v = v.reshape(8, 4, 2, 2, v.shape[1]).permute(0, 2, 1, 3, 4).reshape(v.shape)
        if FORM == "weights reordered":
            p = p.reshape(128, 8, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(128, 128)
        acc = tl.dot((p * FACTOR).to(v.dtype), v, acc * alpha[:, None])
    O.store([0, 0], (acc / (l * FACTOR)[:, None]).to(O.dtype))


def arguments(q, k, v, scale, form="laid out", factor=1.0):
    (length, dim), out = v.shape, nans(128, v.shape[1], device=q.device)
    stored = v.reshape(-1, 2, 4, 2, dim).transpose(1, 2).reshape(-1, dim) if form in FORMS[2:] else v
    stored, box = (v, [128, dim]) if form == "rows" else (stored.T.contiguous(), [dim, 128])
    boxes = (q, [128, q.shape[1]]), (k, [128, q.shape[1]]), (stored, box), (out, [128, dim])
    return (*(TensorDescriptor.from_tensor(*each) for each in boxes), scale, length, dim, form, factor), out


def check(q, k, v, device, scale=1.0, mode="optimistic", **options):
    args, out = arguments(*(x.to(device) for x in (q, k, v)), scale, **options)
    compiled = kernel[(1,)](*args, schedule=attncc.Schedule(softmax=mode))
    assert_within_rounding(out.cpu(), (q.double() @ k.double().T * scale).softmax(1), v)
    return compiled, out.cpu()


def random_inputs(dim=128, length=384):
    return [randn(rows, dim, dtype=E4M3, seed=seed) for seed, rows in enumerate((128, length, length))]


@pytest.mark.parametrize("form", FORMS)
def test_v_may_be_stored_in_any_form(form, any_device):
    compiled, _ = check(*random_inputs(), any_device, 0.1, form=form)
    assert "whose maximum may go stale" in remarks(compiled)
    assert ("is repacked" in remarks(compiled)) == (form in FORMS[:2] and compiled.report.arch == "sm90")


@pytest.mark.parametrize("dim", [pytest.param(32, marks=pytest.mark.slow), 256])
@pytest.mark.parametrize("form", ["rows", pytest.param("laid out", marks=pytest.mark.slow)])
def test_other_head_dims(dim, form, any_device):
    check(*random_inputs(dim), any_device, 0.1, form=form)


def test_values_are_right_after_every_pass():
    q, k, v = random_inputs(length=256)
    args, out = arguments(q, k, v, 0.1, "rows")
    module, call = imported(kernel, args, {})

    @where_changed
    def check_stage(lowered):
        out.fill_(torch.nan)
        simulate(lowered, call.args, (1, 1, 1), Settings())
        assert_within_rounding(out, (q.double() @ k.double().T * 0.1).softmax(1), v)

    run_pipeline(module, Options(SM90, attncc.Schedule()), check_stage)


@pytest.mark.parametrize(
    ("mode", "factor"),
    [
        *(("optimistic", 1.0), ("lazy", 448.0)),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in (("lazy", 1.0), ("eager", 1.0), ("lazy", 16.0))),
    ],
)
def test_no_weight_saturates(mode, factor, any_device):
    v = (randn(640, 128) + 2).to(E4M3)
    for scores in hard_scores(640).values():
        check(*with_scores(scores), v, any_device, mode=mode, factor=factor)
    for scale in (0.0, -0.3, 1e4):
        check(*with_scores(hard_scores(640)["wide"].round()), v, any_device, scale, mode, factor=factor)


def test_mass_that_is_spread_over_16k_keys_is_kept(any_device):
    """Small weights must not round to 0, and small products must not be cut off a large sum."""
    v = torch.full((2**14, 128), 1.375).to(E4M3)
    for scores in spread_scores(2**14).values():
        assert_close(check(*with_scores(scores), v, any_device)[1], v[:128], torch.bfloat16, ulps=2)


@pytest.mark.parametrize("factor", [1.0, pytest.param(16.0, marks=pytest.mark.slow)])
def test_equal_weights_add_up_to_1_however_they_round(factor, any_device):
    v = torch.full((384, 128), 1.375).to(E4M3)
    for scores in equal_scores(384):
        assert_close(check(*with_scores(scores), v, any_device, factor=factor)[1], v[:128], torch.bfloat16)


@attncc.jit(strict=True)
def times_constant(A, out, VALUE: tl.constexpr):
    i = tl.arange(0, 64)
    a = A.load([0, 0])
    tl.store(out + i[:, None] * 64 + i[None, :], tl.dot(a, tl.full([64, 64], VALUE, tl.float32).to(a.dtype)))


@pytest.mark.parametrize(("dtype", "value"), [(E4M3, 0.125), (torch.bfloat16, 3 * 2.0**-22)])
def test_a_narrow_constant_keeps_its_bits(dtype, value, any_device):
    out = nans(64, 64, device=any_device, dtype=torch.float32)
    ones = TensorDescriptor.from_tensor(torch.ones(64, 64, device=any_device).to(dtype), [64, 64])
    assert times_constant[(1,)](ones, out, value).cubin
    assert (out == 64 * value).all()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_tensor_cores_alone_would_lose_a_tenth_of_4k_keys(device, monkeypatch, tmp_path):
    """The figure is the H100's, so this also checks the simulator's model of it."""
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only sm90 is known to cut its sums")
    monkeypatch.setattr(promote_sums.PromoteSumsPass, "run", lambda *_: None)
    monkeypatch.setenv("ATTNCC_CACHE_DIR", str(tmp_path))
    inputs = *with_scores(torch.zeros(4096), dim=32), torch.full((4096, 16), 1.375).to(E4M3)
    args, out = arguments(*(x.to(device) for x in inputs), 1.0)
    attncc.jit(kernel.fn, strict=True)[(1,)](*args)
    assert (out == 1.234375).all()


@pytest.mark.parametrize("form", ["rows", pytest.param("transposed", marks=pytest.mark.slow), "laid out"])
def test_weights_reach_the_tensor_cores_without_shuffles(form):
    """Only the row maxima talk between lanes: twice for each row."""
    compiled = kernel.compile(*arguments(*random_inputs(), 0.1, form)[0])
    assert (compiled.report.schedule, compiled.report.serialised) == ("default", False)
    loops = main_loops(compiled.sass)
    assert len(loops) == 2
    for loop in loops:
        assert "QGMMA.64x128x32.F32.E4M3.E4M3" in loop
        assert set(re.findall(r"SHFL\.(\w+)", loop)) == {"BFLY"}
        assert loop.count("SHFL") == 2 * 2
        assert not re.search("STL|LDL" if form != "laid out" else "STL|LDL|PRMT|STS|LDS", loop)


@attncc.jit(strict=True)
def product(A, B, out, a_strides, b_strides, depth, SIZE: tl.constexpr):
    i, k = tl.arange(0, SIZE), tl.arange(0, 64)
    acc = tl.zeros([SIZE, SIZE], tl.float32)
    for start in range(0, depth, 64):
        a = tl.load(A + i[:, None] * a_strides[0] + (start + k)[None, :] * a_strides[1])
        b = tl.load(B + (start + k)[:, None] * b_strides[0] + i[None, :] * b_strides[1])
        acc = tl.dot(a, b, acc)
    tl.store(out + i[:, None] * SIZE + i[None, :], acc)


@pytest.mark.parametrize(("size", "dtype", "flipped"), [(128, E4M3, False), (64, torch.float8_e5m2, True)])
def test_a_product_through_pointers_in_either_order(size, dtype, flipped, any_device):
    a, b = (randn(*shape, device=any_device, dtype=dtype) for shape in ((size, 256), (256, size)))
    a, b = (x.T.contiguous().T if flipped else x for x in (a, b))
    out = nans(size, size, device=any_device, dtype=torch.float32)
    product[(1,)](a, b, out, a.stride(), b.stride(), 256, size)
    assert_close(out, a.double() @ b.double(), torch.float16)
