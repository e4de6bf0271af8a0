"""`attncc.compat`: each function against its owner, or against its owner's documented conventions."""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from support.attention import assert_attention, integers, qkv, references
from support.common import assert_close, nans, randn
from torch.nn.attention import bias
from torch.nn.attention import flex_attention as flex

import attncc
from attncc import compat
from attncc.library.reference import reference

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def test_flex_attention_has_pytorchs_signature():
    def described(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    assert described(compat.flex_attention) == described(flex.flex_attention)


def relative(score, b, h, i, j):
    return score + (i - j) * (h + 1) / 256


@pytest.mark.parametrize("block", [128, *(pytest.param(size, marks=pytest.mark.slow) for size in [(256, 128), 64])])
def test_flex_attention(block, device):
    q, k, v = qkv(300, 400, device, batch=2, heads=4, kv_heads=2)
    mask = flex.create_block_mask(lambda b, h, i, j: i + 90 * b > j, 2, None, 300, 400, device, BLOCK_SIZE=block)
    options = dict(score_mod=relative, block_mask=mask, enable_gqa=True, return_aux=flex.AuxRequest(lse=True))
    (out, aux), expected = compat.flex_attention(q, k, v, **options), reference_of(q, k, v, mask.mask_mod)
    assert_attention((out, aux.lse), expected)
    assert_close(out, flex.flex_attention(q.float(), k.float(), v.float(), **options)[0])


def reference_of(q, k, v, mask_mod):
    return references(q, k, v, score_mod=relative, mask_mod=mask_mod)


def test_a_block_that_is_not_listed_is_hidden(device):
    q, k, v = qkv(128, 384, device)
    counts, indices = integers(1, device=device).view(1, 1, 1), integers(2, 0, 1, device=device).view(1, 1, 1, 3)
    mask = flex.BlockMask.from_kv_blocks(counts, indices, mask_mod=lambda b, h, i, j: i + 300 * (b + 1) > j)
    actual = compat.flex_attention(q, k, v, block_mask=mask, return_lse=True)
    assert_attention(actual, references(q, k, v, mask_mod=lambda b, h, i, j: (i + 300 > j) & (j >= 256)))


def test_a_block_mask_with_no_batch_and_tuning_hints(device):
    q, k, v = qkv(128, 384, device)
    lists = integers(1, device=device), integers([2, 0, 1], device=device)
    mask = flex.BlockMask.from_kv_blocks(*lists, mask_mod=lambda b, h, i, j: i + 300 * (b + 1) > j)
    actual = compat.flex_attention(q, k, v, block_mask=mask, return_lse=True, kernel_options={"BLOCK_M": 64})
    assert_attention(actual, references(q, k, v, mask_mod=lambda b, h, i, j: (i + 300 > j) & (j >= 256)))


def _finite_padding(device):
    """The first rows have nothing but the stand-in, so PyTorch gives them the mean of the values."""
    hidden = torch.ones(100, 144, dtype=torch.bool, device=device).triu(-3)
    return randn(100, 144, device=device).masked_fill(hidden, torch.finfo(torch.bfloat16).min)


SDPA = {
    "plain": lambda d: dict(scale=0.2),
    "causal from the top left": lambda d: dict(is_causal=True),
    "lower right": lambda d: dict(attn_mask=bias.causal_lower_right(100, 144)),
    "padding": lambda d: dict(attn_mask=(torch.arange(144, device=d) < integers(90, 0, device=d).view(2, 1, 1, 1))),
    "floats": lambda d: dict(attn_mask=_finite_padding(d)),
}


@pytest.mark.parametrize("name", SDPA)
def test_scaled_dot_product_attention(name, device):
    inputs = qkv(100, 144, device, batch=2, heads=4, kv_heads=2)
    actual = compat.scaled_dot_product_attention(*inputs, enable_gqa=True, **SDPA[name](device))
    options = {key: x.double() if name == "floats" else x for key, x in SDPA[name]("cpu").items()}
    assert_close(
        actual, F.scaled_dot_product_attention(*(x.cpu().double() for x in inputs), enable_gqa=True, **options)
    )


@pytest.mark.parametrize("leading", [[(), ()], [(2,), (2,)], [(3, 1, 2), (2, 1)]])
def test_sdpa_broadcasts_leading_dimensions(leading, device):
    q, k = (randn(*sizes, 70, 64, device=device, seed=seed) for seed, sizes in enumerate(leading))
    actual = compat.scaled_dot_product_attention(q, k, k)
    expected = F.scaled_dot_product_attention(q.double(), k.double(), k.double())
    assert actual.shape == expected.shape
    assert_close(actual, expected)


def flash_layout(*tensors):
    return [x.transpose(1, 2).contiguous() for x in tensors]


def test_flash_attn_func(device):
    """Its window counts keys on either side, and it and ALiBi are aligned to the bottom right."""
    inputs, slopes = qkv(200, 150, device, batch=2), randn(2, 2, device=device).float().abs() / 16
    options = dict(window_size=(30, 7), alibi_slopes=slopes, softmax_scale=0.2, return_attn_probs=True)
    out, lse, _ = compat.flash_attn_func(*flash_layout(*inputs), **options)
    expected, expected_lse, eager = references(
        *inputs,
        scale=0.2,
        score_mod=lambda s, b, h, i, j: s - slopes[b, h] * (i - 50 - j).abs(),
        mask_mod=lambda b, h, i, j: (j >= i - 50 - 30) & (j <= i - 50 + 7),
    )
    assert out.is_contiguous()
    assert_attention((out.transpose(1, 2), lse), (expected, expected_lse.nan_to_num(neginf=math.inf), eager))


@pytest.mark.slow
def test_the_functions_compile_whole(device):
    def model(q, k, v, mask, slopes):
        q = compat.flex_attention(q, k, v, relative, mask)
        q = compat.scaled_dot_product_attention(q, k, v, is_causal=True)
        return compat.flash_attn_func(*flash_layout(q, k, v), alibi_slopes=slopes)

    mask = flex.create_block_mask(lambda b, h, i, j: i + 90 * b > j, 2, None, 200, 200, device)
    inputs = *qkv(200, device=device, batch=2), mask, torch.full((2, 2), 0.1, device=device)
    assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(*inputs), model(*inputs))


def test_flash_attn_varlen_func(device):
    q, k, v = qkv(200, 300, device)
    offsets = integers(0, 150, 200, device=device), integers(0, 160, 300, device=device)
    out = compat.flash_attn_varlen_func(*(x[0] for x in flash_layout(q, k, v)), *offsets, 150, 160, causal=True)
    parts = zip(q.split([150, 50], 2), k.split([160, 140], 2), v.split([160, 140], 2), strict=True)
    assert_close(out, torch.cat([reference(*part, causal=True)[0] for part in parts], 2)[0].transpose(0, 1))


@pytest.mark.parametrize("placing", ["in order", "cache_batch_idx", "block_table"])
def test_flash_attn_with_kvcache_appends_and_attends(placing, device):
    inputs, lengths = qkv(2, 256, device, batch=2, heads=4, kv_heads=2), [127, 200]
    q, k, v = flash_layout(*inputs)
    caches, options = nans(2, 2, 256, 2, 64, device=device), {}
    for b, length in enumerate(lengths):
        caches[:, b, :length] = torch.stack([k, v])[:, b, :length]
    if placing == "cache_batch_idx":
        caches, options = caches.flip(1), {placing: integers(1, 0, device=device)}
    elif placing == "block_table":
        caches, options = caches.view(2, 4, 128, 2, 64).flip(1), {placing: integers([3, 2], [1, 0], device=device)}
    new = [torch.stack([x[b, length : length + 2] for b, length in enumerate(lengths)]) for x in (k, v)]
    out = compat.flash_attn_with_kvcache(
        q, *caches, *new, cache_seqlens=integers(*lengths, device=device), causal=True, **options
    )
    assert caches.isnan().sum() == 2 * 2 * 64 * (512 - sum(lengths) - 4)
    for b, length in enumerate(lengths):
        expected, _ = reference(inputs[0][[b]], *(x[[b], :, : length + 2] for x in inputs[1:]), causal=True)
        assert_close(out[b], expected[0].transpose(0, 1))


X, OFFSETS = randn(1, 8, 8, 64), torch.tensor([0, 8], dtype=torch.int32)

REFUSED = [
    (compat.flex_attention, dict(return_aux=flex.AuxRequest(max_scores=True)), "does not support `max_scores`"),
    (compat.flex_attention, dict(block_mask=X), "must be a BlockMask"),
    (compat.scaled_dot_product_attention, dict(attn_mask=[True]), "must be a tensor, not a list"),
    (compat.scaled_dot_product_attention, dict(attn_mask=X[0, 0, :, :8], is_causal=True), "not both"),
    (compat.scaled_dot_product_attention, dict(attn_mask=X), "does not broadcast"),
    (compat.scaled_dot_product_attention, dict(attn_mask=OFFSETS[:1]), "booleans or floats"),
    (compat.flash_attn_func, dict(alibi_slopes=torch.ones(3)), r"must be \[heads\] or \[batch, heads\]"),
    (compat.flash_attn_func, dict(window_size=4), "must be a pair of integers"),
    (compat.flash_attn_with_kvcache, dict(k=X, v=X), "pass all of"),
    (compat.flash_attn_with_kvcache, dict(k=X, v=X, cache_seqlens=1), "no room for 8 more"),
]


@pytest.mark.parametrize(("function", "options", "message"), REFUSED)
def test_what_is_not_supported_raises(function, options, message):
    with pytest.raises(attncc.LaunchError, match=message):
        function(X, X, X, **options)


@pytest.mark.parametrize("function", [compat.flex_attention, compat.scaled_dot_product_attention])
def test_fewer_heads_of_keys_must_be_asked_for(function):
    with pytest.raises(attncc.LaunchError, match="enable_gqa"):
        function(X, X[:, :2], X[:, :2])
