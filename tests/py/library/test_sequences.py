"""Packed batches, and decoding against contiguous and paged caches."""

import itertools
import math

import pytest
import torch
from support.attention import assert_attention, check, integers, poisoned, qkv, references
from support.common import nans, randn

import attncc
from attncc.library.api import make_request, packed_inputs
from attncc.library.running import forward


def mods(device):
    """They use every index, and read tensors."""
    slopes, hidden = randn(8, 4, device=device).float() / 64, randn(1024, device=device) > 1
    return dict(
        score_mod=lambda score, b, h, i, j: score + slopes[b, h] * (i - j).clamp(-50, 50),
        mask_mod=lambda b, h, i, j: ~hidden[j + b],
    )


def offsets_of(lengths, device):
    return integers(0, *itertools.accumulate(lengths), device=device)


def tokens(x):
    return x[0].transpose(0, 1)


def check_packed(q, k, v, q_lengths, kv_lengths, actual, skip=(), **options):
    """q, k and v are [1, heads, tokens, dim]."""
    out, lse = actual[0].transpose(0, 1)[None], actual[1][None]
    parts = [x.split(q_lengths, 2) for x in (out, lse, q)] + [x.split(kv_lengths, 2) for x in (k, v)]
    for b, (out, lse, *inputs) in enumerate(zip(*parts, strict=True)):
        if b not in skip:
            assert_attention((out, lse), references(*inputs, first_batch=b, **options))


def run_packed(q, k, v, q_lengths, kv_lengths, **options):
    offsets = offsets_of(q_lengths, q.device), offsets_of(kv_lengths, q.device)
    with poisoned():
        return attncc.packed_attention(tokens(q), tokens(k), tokens(v), *offsets, return_lse=True, **options)


Q_LENGTHS, KV_LENGTHS = [130, 0, 1, 257, 40, 128], [130, 9, 300, 100, 0, 256]


@pytest.mark.parametrize("with_mods", [False, True])
def test_a_packed_batch(with_mods, device):
    inputs = *qkv(sum(Q_LENGTHS), sum(KV_LENGTHS), device, heads=4, kv_heads=2), Q_LENGTHS, KV_LENGTHS
    options = dict(causal=True, **(mods(device) if with_mods else {}))
    check_packed(*inputs, run_packed(*inputs, **options), **options)


def test_nan_in_a_neighbouring_sequence(device):
    lengths = [70, 100, 200]
    q, k, v = qkv(370, device=device)
    for x in (q, k, v):
        x[:, :, 70:170] = math.nan
    check_packed(q, k, v, lengths, lengths, run_packed(q, k, v, lengths, lengths, causal=True), [1], causal=True)


def test_tokens_outside_every_sequence_give_zero(device):
    q, k, v = qkv(300, device=device)
    with poisoned():
        offsets = integers(5, 40, 150, device=device)
        out, lse = attncc.packed_attention(*map(tokens, (q, k, v)), offsets, causal=True, return_lse=True)
    for outside in (slice(5), slice(150, None)):
        assert out[outside].eq(0).all()
        assert lse[:, outside].eq(-math.inf).all()
    inside = (x[:, :, 5:150] for x in (q, k, v))
    check_packed(*inside, [35, 110], [35, 110], (out[5:150], lse[:, 5:150]), causal=True)


def test_the_longest_tiles_of_a_packed_batch_run_first(device):
    """Programs take the table from its end. There are more sequences than one step of the sort looks at."""
    lengths = [3] * 260 + [300, 5, 600]
    q, offsets = tokens(qkv(sum(lengths), device=device)[0]), offsets_of(lengths, device)
    request = make_request(packed_inputs(q, q, q, offsets, offsets, None, None), (None, 0), None, None, None, None)
    plan, tensors, _ = forward.stage(request)
    work = [(b, row) for b, row, _, q_len, *_ in reversed(tensors.work[: plan.order.slots].tolist()) if q_len]
    long = [(262, row) for row in range(512, -1, -128)] + [(260, row) for row in (256, 128, 0)]
    assert work == [*long, (261, 0), *((b, 0) for b in range(260))]


@pytest.mark.parametrize(
    ("offsets", "message"),
    [([0, 9, 5], "must not fall"), ([0, 11], "between 0 and 10"), ([], "and one more"), ([0.0, 10.0], "int32")],
)
def test_bad_offsets(offsets, message):
    with pytest.raises(attncc.LaunchError, match=message):
        attncc.packed_attention(*map(tokens, qkv(10)), torch.tensor(offsets))


@pytest.mark.parametrize(("q_len", "heads", "splits"), [(1, 8, None), (1, 6, 3), (5, 2, 64), (40, 6, 2), (70, 2, 2)])
def test_decoding_with_split_keys_and_stacked_heads(q_len, heads, splits, device):
    check(*qkv(q_len, 700, device, batch=2, heads=heads, kv_heads=2), causal=True, splits=splits)


def test_decoding_with_a_window_softcap_and_sinks(device):
    sinks = torch.tensor([2.0, -math.inf, 0.0, 9.0], device=device)
    check(*qkv(2, 700, device, heads=4, kv_heads=2), window=300, softcap=3.0, sinks=sinks, splits=3)


LENGTHS = [300, 0, 1, 512, 129]


def cache(x, page_size):
    """With NaN in every unused slot. The pages are shuffled, and a table's unused entries are -1."""
    x = x.clone()
    for b, length in enumerate(LENGTHS):
        x[b, :, length:] = math.nan
    if page_size is None:
        return x, None
    x = torch.cat([x, nans(*x.shape[:2], -x.shape[2] % page_size, x.shape[3], device=x.device)], 2)
    pages = x.unflatten(2, (-1, page_size)).transpose(1, 2).flatten(0, 1)
    order = torch.randperm(len(pages), generator=torch.Generator().manual_seed(0)).to(x.device)
    table = order.argsort().view(len(x), -1).int()
    unused = torch.arange(table.shape[1]) * page_size >= torch.tensor(LENGTHS)[:, None]
    return pages[order], table.masked_fill(unused.to(x.device), -1)


@pytest.mark.parametrize(
    ("q_len", "page_size", "splits", "with_mods"),
    [(1, None, 1, False), (3, None, 2, True), (2, 256, 2, True), (1, 24, 1, False), (100, 64, None, False)],
)
def test_a_cache_with_nan_in_its_unused_slots(q_len, page_size, splits, with_mods, device):
    q, k, v = qkv(q_len, 512, device, batch=len(LENGTHS), heads=4, kv_heads=2)
    (keys, table), (values, _) = cache(k, page_size), cache(v, page_size)
    options = dict(causal=True, **(mods(device) if with_mods else {}))
    about = dict(kv_lengths=integers(*LENGTHS, device=device), page_table=table, splits=splits)
    with poisoned():
        actual = attncc.attention(q, keys, values, return_lse=True, **about, **options)
    for b, length in enumerate(LENGTHS):
        expected = references(q[[b]], k[[b], :, :length], v[[b], :, :length], first_batch=b, **options)
        assert_attention([x[[b]] for x in actual], expected)


def test_packed_queries_against_a_paged_cache(device):
    q_lengths = [200, 2, 1, 0, 129]
    q, (_, k, v) = qkv(sum(q_lengths), device=device)[0], qkv(1, 512, device, batch=len(LENGTHS))
    (keys, table), (values, _) = cache(k, 16), cache(v, 16)
    offsets = offsets_of(q_lengths, device), offsets_of(LENGTHS, device)
    with poisoned():
        actual = attncc.packed_attention(tokens(q), keys, values, *offsets, page_table=table, return_lse=True)
    k, v = (torch.cat([x[[b], :, :length] for b, length in enumerate(LENGTHS)], 2) for x in (k, v))
    check_packed(q, k, v, q_lengths, LENGTHS, actual)


@pytest.mark.parametrize(("count", "place"), [(1100, "cpu"), pytest.param(200_000, "cuda", marks=pytest.mark.gpu)])
def test_every_tile_of_many_sequences_has_a_slot(count, place):
    """They are sorted in groups, and each group has its own range of slots."""
    choices = torch.randint(6, (count,), generator=torch.Generator().manual_seed(0))
    lengths = torch.tensor([0, 1, 127, 128, 129, 300])[choices].tolist()
    q, offsets = torch.zeros(sum(lengths), 1, 8, dtype=torch.bfloat16, device=place), offsets_of(lengths, place)
    request = make_request(packed_inputs(q, q, q, offsets, offsets, None, None), (None, 0), None, None, None, None)
    plan, tensors, _ = forward.stage(request)
    work, firsts = tensors.work[: plan.order.slots].tolist(), tensors.work[plan.order.slots :].flatten().tolist()
    assert sum(q_len > 0 for _, _, _, q_len, *_ in work) == sum(-(-length // 128) for length in lengths)
    for b, (length, first) in enumerate(zip(lengths, firsts, strict=False)):
        rows = list(range(0, length, 128))
        assert [entry[:2] for entry in work[first : first + len(rows)]] == [[b, row] for row in rows]
