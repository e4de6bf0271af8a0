"""Batches of short sequences, which take tiles of 64 queries by 64 keys on sm90."""

import math

import pytest
import torch
from support.attention import check, integers, poisoned, qkv
from support.common import assert_close, randn

import attncc
from attncc.library.api import make_request
from attncc.library.checks import band_of
from attncc.library.planning import forward, forward_tiles
from attncc.library.planning.request import Inputs
from attncc.library.reference import reference
from attncc.library.running.forward import stage


def rows_of_tile(batch, q_len, kv_len, dim, causal=False, window=None, arch="sm90"):
    q, k = (
        torch.empty(1, 1, length, dim, dtype=torch.bfloat16).expand(batch, 16, -1, -1) for length in (q_len, kv_len)
    )
    with attncc.simulation(arch=arch):
        plan, _, _ = stage(make_request(Inputs(q, k, k), band_of(causal, window), None, None, None, None))
    return plan.attend.fixed[-1].rows


@pytest.mark.parametrize(
    ("shape", "options", "rows"),
    [
        ((8, 257, 257, 64), {}, 64),
        ((8, 640, 640, 64), dict(causal=True), 64),
        ((1, 2048, 77, 64), {}, 64),
        ((1, 2048, 2048, 64), dict(window=128), 64),
        ((8, 257, 257, 128), {}, 64),
        ((8, 512, 512, 128), dict(causal=True), 64),
        ((8, 512, 512, 64), {}, 128),
        ((8, 128, 2048, 64), dict(causal=True), 128),
        ((1, 2048, 2048, 128), dict(window=128), 128),
        ((8, 256, 256, 128), {}, 128),
        ((8, 257, 257, 256), {}, 128),
        ((1, 257, 257, 64), {}, 128),
        ((8, 257, 257, 64), dict(arch="sm100"), 128),
    ],
    ids=str,
)
def test_they_are_chosen_where_queries_see_few_keys(shape, options, rows):
    assert rows_of_tile(*shape, **options) == rows


@pytest.fixture
def small(monkeypatch):
    """Even a small batch takes them, which the simulator has time for."""
    monkeypatch.setattr(forward_tiles, "_ENOUGH_PROGRAMS", 0)
    forward.plan_for.cache_clear()
    yield
    forward.plan_for.cache_clear()


@pytest.mark.usefixtures("small")
@pytest.mark.parametrize(("q_len", "kv_len"), [(257, 257), (65, 300), (300, 70), (129, 1)])
def test_lengths_and_causal_alignment(q_len, kv_len, device):
    check(*qkv(q_len, kv_len, device, batch=2, heads=4, kv_heads=2), causal=True)


@pytest.mark.usefixtures("small")
def test_mods_a_window_and_sinks_with_a_head_dim_in_two_pieces(device):
    bias, sinks = randn(257, 257, device=device), torch.tensor([2.0, -math.inf], device=device)
    mods = dict(score_mod=lambda score, b, h, i, j: score + bias[i, j], mask_mod=lambda b, h, i, j: j != 5)
    check(*qkv(257, device=device, dim=72, dtype=torch.float16), window=100, sinks=sinks, **mods)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [32, 64, 96, 128])
@pytest.mark.parametrize("causal", [False, True])
def test_more_programs_than_the_gpu_holds(dim, causal):
    assert rows_of_tile(24, 257, 257, dim, causal) == 64
    q, k, v = qkv(257, device="cuda", batch=24, heads=16, dim=dim)
    check(q * 8, k, v, causal=causal)


@pytest.mark.gpu
@pytest.mark.parametrize("page", [16, 64, 256])
def test_a_paged_cache_whose_unused_slots_are_nan(page):
    (q, k, v), lengths = qkv(100, 256, "cuda", batch=8, heads=16), [256, 100, 101, 127, 128, 129, 192, 255]
    for b, length in enumerate(lengths):
        k[b, :, length:] = v[b, :, length:] = math.nan
    pools = [x.unflatten(2, (-1, page)).transpose(1, 2).flatten(0, 1) for x in (k, v)]
    table = torch.arange(len(pools[0]), device="cuda").view(8, -1)
    with poisoned():
        out = attncc.attention(q, *pools, causal=True, kv_lengths=integers(*lengths, device="cuda"), page_table=table)
    for b, length in enumerate(lengths):
        inputs = q[b, None], k[b, None, :, :length], v[b, None, :, :length]
        eager = reference(*inputs, causal=True, dtype=q.dtype)[0]
        assert_close(out[b, None], reference(*inputs, causal=True)[0], eager=eager)
