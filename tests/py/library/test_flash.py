"""The rest of FlashAttention's interfaces, `torch.nn.attention.varlen`, and attncc as PyTorch's flash attention."""

import copy
import inspect
import math

import numpy as np
import pytest
import torch
from support.attention import integers, qkv, relative_error
from support.common import E4M3, assert_close, assert_statistic, nans, randn, slow_unless
from torch.nn.attention import restore_flash_attention_impl, varlen

import attncc
from attncc import compat
from attncc.compat import aten
from attncc.compat import flash_attn_interface as fa3
from attncc.library.reference import reference
from library.test_compat import flash_layout


def exact(q, k, v, **options):
    """For one sequence of [length, heads, dim]."""
    return reference(*(x.transpose(0, 1)[None] for x in (q, k, v)), **options)[0][0].transpose(0, 1)


def test_the_stacked_functions(device):
    q, k, v = inputs = flash_layout(*qkv(70, device=device, batch=2))
    expected, offsets = compat.flash_attn_func(*inputs, causal=True), integers(0, 70, 140, device=device)
    three, two = torch.stack(inputs, 2), torch.stack([k, v], 2)
    for out in (
        compat.flash_attn_qkvpacked_func(three, causal=True),
        compat.flash_attn_kvpacked_func(q, two, causal=True),
        compat.flash_attn_varlen_qkvpacked_func(three.flatten(0, 1), offsets, 70, causal=True),
        compat.flash_attn_varlen_kvpacked_func(q.flatten(0, 1), two.flatten(0, 1), offsets, offsets, 70, 70, causal=1),
        fa3.flash_attn_qkvpacked_func(three, causal=True),
        fa3.flash_attn_qkvpacked_func(torch.cat(inputs, 2), causal=True, num_heads_q=2),
    ):
        assert_close(out.view_as(expected), expected.double())


def test_numbers_may_be_numpys_or_tensors(device):
    inputs = flash_layout(*qkv(200, 150, device, batch=2))
    expected = compat.flash_attn_func(*inputs, softmax_scale=0.25, window_size=(30, 7))
    options = dict(softmax_scale=np.float32(0.25), window_size=torch.tensor([30, 7]), softcap=-1, dropout_p=0)
    assert torch.equal(compat.flash_attn_func(*inputs, causal=np.False_, **options), expected)


def rotated(x, angles, interleaved):
    """As complex numbers."""
    half = angles.shape[1]
    real, imaginary = (
        (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else (slice(half), slice(half, 2 * half))
    )
    x = x.to(torch.float64, copy=True)
    turned = torch.complex(x[..., real], x[..., imaginary]) * (angles.double() * 1j).exp()[:, None]
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x.bfloat16()


CACHE_CALLS = [("rows", True, False), ("cache_batch_idx", False, True), ("pages", True, True), ("packed", True, False)]


@pytest.mark.parametrize(("placing", "causal", "interleaved"), slow_unless(CACHE_CALLS[:1], CACHE_CALLS))
def test_rotary_embedding_and_left_padding(placing, causal, interleaved, device):
    """The padding and the unused slots hold NaN."""
    q, k, v = flash_layout(*qkv(3, 128, device, batch=2, heads=4, kv_heads=2))
    starts, ends, counts = [5, 0], [70, 125], [2 if placing == "packed" else 3, 3]
    angles, caches = randn(128, 16, device=device).float(), nans(2, 2, 128, 2, 64, device=device)
    for b in range(2):
        caches[:, b, starts[b] : ends[b]] = torch.stack([k, v])[:, b, starts[b] : ends[b]]
    new = [[x[b, ends[b] :][: counts[b]] for b in range(2)] for x in (k, v)]
    options = dict(cache_seqlens=integers(*ends, device=device), cache_leftpad=integers(*starts, device=device))
    options |= dict(rotary_cos=angles.cos(), rotary_sin=angles.sin(), rotary_interleaved=interleaved, causal=causal)
    if placing == "cache_batch_idx":
        caches, options[placing] = caches.flip(1), integers(1, 0, device=device)
    elif placing == "pages":
        caches, options["block_table"] = caches.view(2, 4, 64, 2, 64).flip(1), integers([3, 2], [1, 0], device=device)
    if placing == "packed":
        options |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k_new"), integers(0, 2, 5, device=device))
        out = fa3.flash_attn_with_kvcache(torch.cat([q[0, :2], q[1]]), *caches, *map(torch.cat, new), **options)
        out = out.split(counts)
    else:
        out = compat.flash_attn_with_kvcache(q, *caches, *map(torch.stack, new), **options)
    for b, (start, end, count) in enumerate(zip(starts, ends, counts, strict=True)):
        query = rotated(q[b, :count], angles[end : end + (count if causal else 1)], interleaved)
        keys = torch.cat([k[b, start:end], rotated(new[0][b], angles[end : end + count], interleaved)])
        assert_close(out[b], exact(query, keys, v[b, start : end + count], causal=causal))


@pytest.mark.slow
def test_tokens_that_are_not_used_and_chunks(device):
    leaves = [x[0].requires_grad_() for x in flash_layout(*qkv(200, 300, device))]
    offsets = integers(0, 150, 200, device=device), integers(0, 160, 300, device=device)
    used = integers(100, 50, device=device), integers(130, 20, device=device)
    out = fa3.flash_attn_varlen_func(*leaves, *offsets, 150, 160, *used, causal=True, attention_chunk=48)
    expected = torch.zeros_like(out, dtype=torch.float64)
    for rows, keys in ((slice(100), slice(130)), (slice(150, 200), slice(160, 180))):
        q, k, v = leaves[0][rows], leaves[1][keys], leaves[2][keys]
        shift = len(k) - len(q)
        expected[rows] = exact(q, k, v, causal=True, mask_mod=lambda b, h, i, j, x=shift: (i + x) // 48 == j // 48)
    assert_close(out, expected)
    for ours, theirs in zip(*(torch.autograd.grad(x.square().sum(), leaves) for x in (out, expected)), strict=True):
        assert relative_error(ours, theirs) < 0.01
        assert not ours[130:150].any()


@pytest.mark.slow
@pytest.mark.parametrize("is_one_cache", [False, True])
def test_qv_adds_products_with_the_values(is_one_cache, device):
    q, cache, _ = flash_layout(*qkv(2, 100, device, batch=2, heads=4, kv_heads=1, dim=192))
    v, k = (x if is_one_cache else x.contiguous() for x in cache.split([128, 64], 3))
    out = fa3.flash_attn_with_kvcache(q[..., 128:], k, v, qv=q[..., :128], cache_seqlens=90, causal=True)
    for b in range(2):
        assert_close(out[b], exact(q[b], cache[b, :90], v[b, :90], causal=True))


@pytest.mark.slow
def test_descales_are_for_the_heads_of_keys(device):
    inputs = flash_layout(*qkv(130, device=device, batch=2, heads=4, kv_heads=2, dtype=E4M3))
    scales = randn(3, 2, 2, device=device).float().abs() + 0.25
    out = fa3.flash_attn_func(*inputs, **{f"{name}_descale": x for name, x in zip("qkv", scales, strict=True)})
    for b in range(2):
        meant = (
            x[b].double() * s[b].repeat_interleave(x.shape[2] // 2)[:, None]
            for x, s in zip(inputs, scales, strict=True)
        )
        assert relative_error(out[b], exact(*meant)) < 0.05


def test_combining_splits():
    q, k, v = qkv(5, 40)
    parts = [reference(q, k[:, :, keys], v[:, :, keys]) for keys in (slice(10), slice(0), slice(10, 40))]
    outputs, logs = (torch.stack(x).transpose(2, 3).float() for x in zip(*parts, strict=True))
    outputs[1] = math.nan
    (out, lse), expected = fa3.flash_attn_combine(outputs, logs, out_dtype=torch.bfloat16), reference(q, k, v)
    assert_close(out.transpose(1, 2), expected[0])
    assert_statistic(lse.mT, expected[1])


def test_varlen_attn_takes_pytorchs_arguments():
    def described(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    theirs = described(varlen.varlen_attn)
    assert described(compat.varlen_attn)[: len(theirs)] == theirs


@pytest.fixture
def activated(monkeypatch):
    """Gives a list, which grows with each pass that attncc runs."""
    passes = []
    for name in ("run", "gradients"):
        inner = getattr(aten, name)
        monkeypatch.setattr(aten, name, lambda *x, f=inner, **y: (passes.append(f.__name__), f(*x, **y))[1])
    attncc.activate()
    yield passes
    restore_flash_attention_impl()
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("owner", [compat, varlen], ids=["compat", "activated"])
def test_varlen_attn(owner, activated, device):
    leaves = [x[0].requires_grad_() for x in flash_layout(*qkv(200, 300, device))]
    offsets = integers(0, 150, 200, device=device), integers(0, 100, 300, device=device)
    out = owner.varlen_attn(*leaves, *offsets, 150, 200, window_size=(-1, 0), scale=0.1)
    parts = zip(leaves[0].split([150, 50]), *(x.split([100, 200]) for x in leaves[1:]), strict=True)
    expected = torch.cat([exact(*part, causal=True, scale=0.1) for part in parts])
    assert_close(out, expected)
    assert max(map(relative_error, *(torch.autograd.grad(x.square().sum(), leaves) for x in (out, expected)))) < 0.01
    assert activated == (["run", "gradients"] if owner is varlen else [])


@pytest.mark.slow
def test_sdpas_op_keeps_its_seed_and_its_strides(activated, device):
    """The length is outermost, as in `nn.MultiheadAttention`."""
    leaves = [randn(70, 2, 2, 64, device=device, seed=seed).permute(1, 2, 0, 3).requires_grad_() for seed in range(3)]
    results = []
    for attend in (
        lambda: torch.ops.aten._scaled_dot_product_flash_attention(*leaves, 0.3, True)[0],
        lambda: attncc.attention(*leaves, dropout=0.3, causal=True),
    ):
        torch.manual_seed(0)
        results.append((out := attend(), *torch.autograd.grad(out.square().sum(), leaves)))
    assert {x.stride() for x in results[0]} == {leaves[0].stride()}
    assert max(map(relative_error, *results)) < 0.002


def assert_matches_float64(module, run, passes):
    """`run` takes a module and its dtype. PyTorch's own attention serves in float64."""
    results = []
    for dtype in (torch.bfloat16, torch.float64):
        own = copy.deepcopy(module.bfloat16()).to("cuda", dtype)
        out = run(own, dtype)
        out.double().square().mean().backward()
        results.append((out, torch.cat([x.grad.flatten() for x in own.parameters() if x.grad is not None])))
    assert set(passes) == {"run", "gradients"}
    assert max(map(relative_error, *results)) < 0.03


@pytest.mark.gpu
@pytest.mark.parametrize("is_compiled", [False, True])
def test_multihead_attention_unchanged(is_compiled, activated):
    def run(module, dtype):
        x = randn(150, 2, 120, device="cuda").to(dtype)
        module = torch.compile(module) if is_compiled and dtype == torch.bfloat16 else module
        return module(x, x, x, need_weights=False)[0]

    torch.manual_seed(0)
    assert_matches_float64(torch.nn.MultiheadAttention(120, 2), run, activated)


@pytest.mark.gpu
def test_a_diffusers_model_unchanged(activated):
    from diffusers import DiTTransformer2DModel

    def run(module, dtype):
        steps, classes = integers(3, 500, device="cuda"), integers(1, 2, device="cuda")
        return module(randn(2, 4, 32, 32, device="cuda").to(dtype), steps, classes).sample

    torch.manual_seed(0)
    model = DiTTransformer2DModel(num_attention_heads=2, attention_head_dim=64, num_layers=2, num_embeds_ada_norm=10)
    assert_matches_float64(model.eval(), run, activated)


X, OFFSETS = randn(1, 8, 2, 64), integers(0, 8, device="cpu")
NEW = dict(k=X[:, :1], v=X[:, :1], cache_seqlens=3)
MISTAKES = {
    r"`qkv` must be a tensor of shape \[batch, length, 3, heads": lambda: compat.flash_attn_qkvpacked_func(X),
    "`kv` must have 2 before its heads": lambda: compat.flash_attn_kvpacked_func(X, X[:, :, None]),
    "`softmax_scale` must be a number": lambda: compat.flash_attn_func(X, X, X, softmax_scale="1"),
    "`alibi_slopes` must be .* not a list": lambda: compat.flash_attn_func(X, X, X, alibi_slopes=[1, 2]),
    "`cu_seqlens_k` must have 2 int32": lambda: compat.flash_attn_varlen_func(*[X[0]] * 3, OFFSETS, OFFSETS[:1], 8, 8),
    "`cache_leftpad` must have 1 int32": lambda: compat.flash_attn_with_kvcache(X, X, X, cache_leftpad=OFFSETS),
    "for a call that appends": lambda: compat.flash_attn_with_kvcache(X, X, X, rotary_cos=X, rotary_sin=X),
    "1 to 32 columns": lambda: compat.flash_attn_with_kvcache(X, X, X, **NEW, rotary_cos=X[0, 0], rotary_sin=X[0, 0]),
    "or the cache of": lambda: compat.flash_attn_with_kvcache(X, X, X, **NEW | dict(v=X[:, :1].half())),
    "descales are for float8": lambda: fa3.flash_attn_func(X, X, X, q_descale=torch.ones(1, 2)),
    r"`qv` must be a tensor of shape \[1, 8, 2, 64\]": lambda: fa3.flash_attn_func(X, X, X, qv=X[0]),
    "as many for k as for v": lambda: fa3.flash_attn_qkvpacked_func(X, num_heads_q=1),
    "enable_gqa": lambda: compat.varlen_attn(X[0], X[0, :, :1], X[0, :, :1], OFFSETS, OFFSETS, 8, 8),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_and_leaves_the_cache_alone(message):
    before = X.clone()
    with pytest.raises(attncc.LaunchError, match=message):
        MISTAKES[message]()
    assert torch.equal(X, before)
