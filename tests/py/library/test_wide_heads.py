"""Head dims above 256, and caches whose values are the first columns of their keys."""

import math

import pytest
import torch
from support.attention import assert_attention, check, integers, poisoned, qkv, references
from support.common import E4M3, randn, slow_unless

import attncc
from attncc.library.api import make_request
from attncc.library.planning.request import Inputs
from attncc.library.reference import reference
from attncc.library.running.forward import stage
from library.test_gradients import assert_as_good_as_eager
from library.test_gradients import check as check_backward
from library.test_sequences import check_packed, mods, offsets_of, run_packed, tokens

DIMS = [(512, 512), (576, 512), (520, 264), (320, 320), (384, 128), (64, 512)]


@pytest.mark.parametrize(("dim", "value_dim"), slow_unless(DIMS[:1], DIMS))
def test_a_causal_prefill(dim, value_dim, any_device):
    """Large scores make the rows of a warp move their maxima at different steps."""
    q, k, v = qkv(150, 270, any_device, heads=4, kv_heads=2, dim=dim, value_dim=value_dim)
    q[:, :, ::5] *= 24
    check(q, k, v, causal=True)


@pytest.mark.parametrize("heads", slow_unless([], [3, 128]))
def test_mods_and_sinks(heads, device):
    q, k, v = qkv(70, 200, device, heads=heads, kv_heads=1, dim=512, dtype=torch.float16)
    document, slopes = torch.arange(200, device=device) // 60, randn(heads, device=device).float() / 64
    options = dict(
        softcap=20.0, sinks=randn(heads, device=device).float(), mask_mod=lambda b, h, i, j: document[i] == document[j]
    )
    check(q, k, v, score_mod=lambda score, b, h, i, j: score + slopes[h] * (i - j), **options)


@pytest.mark.parametrize(("dim", "is_view"), slow_unless([], [(512, False), (576, False), (576, True)]))
def test_a_dense_bias_and_mask_leave_the_tiles_their_memory(dim, is_view, any_device):
    q, k, v = qkv(128, 192, any_device, dim=dim, value_dim=512)
    bias, is_kept = randn(2, 128, 192, device=any_device).float(), randn(128, 192, device=any_device) > -1
    mods = dict(score_mod=lambda score, b, h, i, j: score + bias[h, i, j], mask_mod=lambda b, h, i, j: is_kept[i, j])
    check(q, k, k[..., :512] if is_view else v, **mods)
    check_backward([q, k, v], lambda: mods)


def pool_of(cache, lengths, page):
    """Shuffled pages with NaN past the end of each sequence, and their table."""
    cache = cache.masked_fill(
        (torch.arange(cache.shape[2], device=cache.device) >= lengths[:, None])[:, None, :, None], math.nan
    )
    order = torch.randperm(len(cache) * cache.shape[2] // page, generator=torch.Generator().manual_seed(0))
    pages = cache.unflatten(2, (-1, page)).transpose(1, 2).flatten(0, 1)
    return pages[order], order.argsort().view(len(cache), -1).to(cache.device)


DECODES = [(16, 1, 64, None), (128, 2, 64, None), (20, 3, 16, 3)]


@pytest.mark.parametrize(("heads", "queries", "page", "splits"), slow_unless(DECODES[2:], DECODES))
def test_latent_decoding(heads, queries, page, splits, any_device):
    q, cache, _ = qkv(queries, 320, any_device, batch=2, heads=heads, kv_heads=1, dim=576)
    pool, table = pool_of(cache, lengths := integers(77, 320, device=any_device), page)
    options = dict(causal=True, kv_lengths=lengths, page_table=table, splits=splits, return_lse=True)
    with poisoned():
        actual = attncc.attention(q, pool, pool[..., :512], **options)
    for b, length in enumerate(lengths.tolist()):
        own = cache[b, None, :, :length]
        assert_attention([x[b, None] for x in actual], references(q[b, None], own, own[..., :512], causal=True))


VIEWS = [(576, 512, True), (192, 128, True), (128, 128, True), (512, 448, True), (256, 64, False)]


@pytest.mark.parametrize(("dim", "value_dim", "is_shared"), slow_unless(VIEWS[:1], VIEWS))
@pytest.mark.parametrize("queries", slow_unless([1], [1, 200]))
def test_a_view_of_the_keys_is_not_loaded(dim, value_dim, is_shared, queries, device):
    q, k, v = qkv(queries, 200, device, dim=dim, value_dim=value_dim)
    for values, is_view in ((k[..., :value_dim], True), (v, False), (k[..., :value_dim], True)):
        check(q, k, values, causal=True)
        plan, _, _ = stage(make_request(Inputs(q, k, values), (None, 0), None, None, None, None))
        assert plan.attend.fixed[-1].values_in_keys == (is_view and is_shared)


def test_a_view_with_other_rows_is_loaded(device):
    q, k, _ = qkv(1, 200, device)
    check(q, k[:, :, :100], k[:, :, ::2])


@pytest.mark.slow
def test_a_packed_batch(device):
    q_lengths, kv_lengths = [130, 0, 1, 70], [130, 9, 300, 100]
    inputs = *qkv(sum(q_lengths), sum(kv_lengths), device, heads=4, kv_heads=2, dim=512), q_lengths, kv_lengths
    check_packed(*inputs, run_packed(*inputs, causal=True, **mods(device)), causal=True, **mods(device))


@pytest.mark.parametrize(("dim", "value_dim"), slow_unless(DIMS[:1], DIMS))
def test_gradients(dim, value_dim, any_device):
    leaves = qkv(100, 150, any_device, heads=2, kv_heads=1, dim=dim, value_dim=value_dim)
    check_backward(leaves, lambda: dict(causal=True), with_lse=True)


@pytest.mark.slow
def test_gradients_of_a_bias_and_sinks_under_a_mask(device):
    document = torch.arange(200, device=device) // 70

    def options(bias, sinks):
        mask_mod = lambda b, h, i, j: document[i] == document[j]  # noqa: E731
        return dict(sinks=sinks, mask_mod=mask_mod, score_mod=lambda score, b, h, i, j: score + bias[h, j])

    leaves = *qkv(200, device=device, dim=512), randn(2, 200, device=device).float(), randn(2, device=device).float()
    check_backward(leaves, options)


@pytest.mark.slow
def test_gradients_of_a_packed_batch(device):
    lengths = [130, 1, 70]

    def ours(*inputs):
        out = attncc.packed_attention(*map(tokens, inputs), offsets_of(lengths, device), causal=True)
        return out.transpose(0, 1)[None], None

    def plain(dtype, *inputs):
        parts = zip(*(x.split(lengths, 2) for x in inputs), strict=True)
        return torch.cat([reference(*part, causal=True, dtype=dtype)[0] for part in parts], 2), None

    assert_as_good_as_eager(ours, plain, qkv(sum(lengths), device=device, dim=512))


@pytest.mark.parametrize(
    ("dim", "value_dim", "dtype", "message"),
    [
        (584, 64, torch.bfloat16, "q and k must be at most 576, not 584"),
        (64, 520, torch.bfloat16, "v must be at most 512, not 520(.|\n)*a call of its own"),
        (512, 512, E4M3, "FP8 attention takes head dims of up to 256"),
    ],
)
def test_limits(dim, value_dim, dtype, message):
    with pytest.raises(attncc.LaunchError, match=message):
        attncc.attention(*qkv(4, dim=dim, value_dim=value_dim, dtype=dtype))
