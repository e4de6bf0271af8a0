"""Rows that one key dominates, rows of huge scores, and the independence of each row from its neighbours."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.attention import assert_attention, integers, qkv, references, relative_error
from support.common import randn, slow_unless
from torch.nn.attention.flex_attention import create_block_mask

import attncc
from attncc import compat
from attncc.library.reference import reference

HALVES = [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)]


def with_gradients(attend, leaves, dtype=None):
    leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in leaves]
    out = attend(*leaves)
    return out, *torch.autograd.grad(out, leaves, randn(*out.shape, device=out.device, seed=9).to(out.dtype))


def causal(*inputs, **options):
    return attncc.attention(*inputs, causal=True, **options)


def exact(*inputs, **options):
    return reference(*inputs, causal=True, **options)[0]


def assert_within_twice_sdpa(q, k, v, key, logit, others):
    """In the rows that see `key`, which scores about `logit` where the rest score about `others`."""
    q[..., 0], k[..., 0], k[:, :, key, 0] = 8, others, logit
    right = with_gradients(exact, [q, k, v], torch.float64)
    peer = with_gradients(lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), [q, k, v])
    for ours, theirs, value in zip(with_gradients(causal, [q, k, v]), peer, right, strict=True):
        ours, theirs, value = (x[:, :, key:] for x in (ours, theirs, value))
        assert relative_error(ours, value) <= 2 * relative_error(theirs, value)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(
    ("key", "logit", "others"), [(0, 18, 0), (0, 11, 0), (200, 14, 0), (130, 45, 25), (0, -85, -99)]
)
def test_gradients_beside_a_dominant_key(key, logit, others, dtype, any_device):
    """With `others` far from 0, every step looks at the scores. Otherwise the dominant key's tile is redone."""
    assert_within_twice_sdpa(*qkv(400, device=any_device, heads=2, dtype=dtype), key, logit, others)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("key", "logit"), [(0, 8), (200, 7)])
def test_gradients_beside_a_key_that_almost_dominates(key, logit, dtype, device):
    """Most of a head's error in dK is then one sum of roundings, for SDPA too. It takes many heads to compare them."""
    assert_within_twice_sdpa(*qkv(400, device=device, heads=32, dtype=dtype), key, logit, others=0)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("logit", [300, 5000, 11_340, 1e5, 1e7, 1e12])
def test_a_one_hot_row_is_its_value_and_passes_its_gradient_on(logit, dtype, any_device):
    """Each query matches one key, anywhere before it."""
    k = F.normalize(randn(1, 1, 300, 64, dtype=torch.float32), dim=-1).mul(8).to(any_device, dtype)
    chosen = (torch.arange(300) * torch.rand(300, generator=torch.Generator().manual_seed(0))).long().to(any_device)
    v = randn(1, 1, 300, 64, device=any_device, dtype=dtype, seed=1)
    out, _, _, dv = with_gradients(lambda *x: causal(*x, scale=logit / 64), [k[:, :, chosen], k, v])
    assert torch.equal(out, v[:, :, chosen])
    upstream = randn(*out.shape, device=any_device, seed=9).to(dtype).double()
    assert relative_error(dv, torch.zeros_like(upstream).index_add(2, chosen, upstream)) < torch.finfo(dtype).eps


@pytest.mark.parametrize(
    ("fill", "options"),
    slow_unless(
        [(torch.finfo(torch.float32).min, {})],
        [(fill, x) for fill in (torch.finfo(torch.float32).min, -1e30) for x in ({}, {"deterministic": True})],
    ),
    ids=str,
)
def test_rows_that_a_finite_bias_hides_are_uniform_and_have_gradients(fill, options, device):
    """The LSE of such a row is the bias, with nothing left of the logarithm. Other rows share its tiles."""
    leaves, bias = qkv(200, device=device), torch.zeros(200, device=device)
    bias[5::7] = fill

    def score_mod(score, b, h, i, j):
        return score + bias[i]

    def plain(q, k, v):
        scores = (q @ k.mT / 8 + bias[:, None]).masked_fill(torch.ones(200, 200, device=device).triu(1) > 0, -math.inf)
        return scores.softmax(-1) @ v

    ours = with_gradients(lambda *x: causal(*x, score_mod=score_mod, **options), leaves)
    for actual, expected in zip(ours, with_gradients(plain, leaves, torch.float64), strict=True):
        assert relative_error(actual, expected) < 5e-3
        assert relative_error(actual[:, :, 5::7], expected[:, :, 5::7]) < 5e-3


def test_huge_rows_have_gradients_through_a_mod_whose_slope_varies(device):
    leaves, bias = qkv(100, device=device, heads=1), torch.zeros(100, device=device)
    bias[5::7] = -1e30

    def score_mod(score, b, h, i, j):
        return 2 * score.tanh() + bias[i]

    def plain(q, k, v):
        return (2 * (q @ k.mT / 8).tanh() + bias[:, None]).softmax(-1) @ v

    ours = with_gradients(lambda *x: attncc.attention(*x, score_mod=score_mod), leaves)
    for actual, expected in zip(ours, with_gradients(plain, leaves, torch.float64), strict=True):
        assert relative_error(actual[:, :, 5::7], expected[:, :, 5::7]) < 5e-3


def test_splits_of_a_huge_row_are_weighed_by_their_keys(device):
    """The scores are all the same, and the splits have 256 and 44 keys."""
    q, k, v = qkv(1, 300, device)
    q, k = torch.full_like(q, 4096), torch.full_like(k, 4096)
    assert relative_error(causal(q, k, v, splits=2), v.double().mean(2, keepdim=True)) < 5e-3


def test_a_sink_beside_huge_scores_gets_its_gradient(device):
    q, k, v = qkv(150, 130, device, batch=2, heads=4, kv_heads=2)
    leaves = [torch.full_like(q, 512), torch.full_like(k, 512), v, torch.full((4,), 2.0**21, device=device)]
    ours = with_gradients(lambda *x: causal(*x[:3], sinks=x[3]), leaves)
    right = with_gradients(lambda *x: exact(*x[:3], sinks=x[3]), leaves, torch.float64)
    assert all(relative_error(ours[index], right[index]) < 1e-2 for index in (0, 3, 4))


def test_a_huge_sink_beside_capped_scores_takes_all_the_weight(device):
    leaves = [*qkv(150, 130, device, batch=2, heads=4, kv_heads=2), torch.full((4,), 1e7, device=device)]
    assert not any(x.any() for x in with_gradients(lambda *x: causal(*x[:3], sinks=x[3], softcap=3.0), leaves))


def magnitudes(seed, length, device):
    """Rows whose scores are narrow, wide, very wide or huge, so that each path is taken for the sake of a few."""
    choices = torch.tensor([1, 1, 1, 2, 2, 4, 8, 64, 3000, 20_000.0], device=device)
    return choices[torch.randint(10, (length, 1), generator=torch.Generator().manual_seed(seed)).to(device)]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("q_len", [40, 384])
def test_a_row_has_the_same_bits_whatever_the_other_rows_are(q_len, dtype, any_device):
    q, k, v = qkv(q_len, 512, any_device, dtype=dtype)
    q[..., 0], k[:, :, 100, 0] = 3, 30  # a late key that some rows redo their tile for
    sizes = magnitudes(0, q_len, any_device)
    mixed = causal((q * sizes / 4).to(dtype), k, v, return_lse=True)
    for size in sizes.unique():
        own = (sizes == size)[:, 0]
        alike = causal((q.float() * size / 4).to(dtype), k, v, return_lse=True)
        assert all(torch.equal(a[:, :, own], b[:, :, own]) for a, b in zip(mixed, alike, strict=True))


@pytest.mark.parametrize("spoil", [8, 1e4, math.nan])
def test_later_tokens_leave_earlier_rows_bit_for_bit(spoil, device):
    q, k, v = qkv(384, device=device)
    before = causal(2 * q, k, v)
    q[:, :, 327:] *= spoil
    k[:, :, 327:] *= spoil
    assert torch.equal(causal(2 * q, k, v)[:, :, :327], before[:, :, :327])


def by_search(q, k, v, mask_mod):
    return attncc.attention(q, k, v, mask_mod=mask_mod)


def by_block_mask(q, k, v, mask_mod):
    block_mask = create_block_mask(mask_mod, len(q), None, q.shape[2], k.shape[2], q.device)
    return compat.flex_attention(q, k, v, block_mask=block_mask)


@pytest.mark.parametrize("attend", [by_search, by_block_mask])
def test_the_mask_of_later_rows_leaves_earlier_rows_bit_for_bit(attend, device):
    """A document that starts among a block's rows turns whole tiles into cut ones, and not only the first."""
    q, k, v = qkv(600, device=device, batch=2)
    owner = torch.zeros(2, 600, dtype=torch.int64, device=device)
    owner[:, 150], rows = 1, slice(512, 560)

    def documents(b, h, i, j):
        return (owner[b, i] == owner[b, j]) & (i >= j)

    before = attend(q, k, v, documents)
    owner[:, 560:] = 2
    assert torch.equal(attend(q, k, v, documents)[:, :, rows], before[:, :, rows])


def test_the_live_tiles_of_other_drafts_leave_a_split_row_bit_for_bit(device):
    q, k, v = qkv(2, 1100, device=device)
    first_key = torch.tensor([300, 300], device=device)

    def mask_mod(b, h, i, j):
        return j >= first_key[i]

    tiles = attncc.live_tiles(mask_mod, 1, 2, 2, 1100, device)
    before = attncc.attention(q, k, v, mask_mod=tiles, splits=3, return_lse=True)
    assert_attention(before, references(q, k, v, mask_mod=mask_mod))
    first_key[1] = 0
    after = attncc.attention(q, k, v, mask_mod=tiles, splits=3, return_lse=True)
    assert all(torch.equal(x[:, :, 0], y[:, :, 0]) for x, y in zip(before, after, strict=True))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_row_has_the_same_bits_in_whichever_step_it_meets_its_first_key(dtype, device):
    """The rows' neighbours, on either side, belong to documents that lie within their block or reach far beyond it."""
    q, k, v = qkv(640, device=device, heads=1, dtype=dtype)
    q *= magnitudes(0, 640, device).clamp(max=64).to(dtype) * 4
    owner, rows = torch.arange(640, device=device), slice(272, 368)
    owner[rows] = -1

    def documents(b, h, i, j):
        return owner[i] == owner[j]

    before = attncc.attention(q, k, v, mask_mod=documents)
    owner[: rows.start], owner[rows.stop :] = -2, -3
    assert torch.equal(attncc.attention(q, k, v, mask_mod=documents)[:, :, rows], before[:, :, rows])


def test_a_packed_sequence_has_the_same_bits_whatever_its_neighbours_are(device):
    q, k, v = (x[0].transpose(0, 1) for x in qkv(400, device=device))
    before = attncc.packed_attention(q, k, v, integers(0, 200, 400, device=device), causal=True)
    q[200:] *= 100
    after = attncc.packed_attention(q, k, v, integers(0, 200, 333, device=device), causal=True)
    assert torch.equal(after[:200], before[:200])
