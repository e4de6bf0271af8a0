"""Packed batches in which prefills and decodes lie side by side."""

import pytest
import torch
from support.attention import poisoned, qkv
from support.common import randn, slow_unless

import attncc
from attncc.library.api import make_request, packed_inputs
from attncc.library.kernels import attention
from attncc.library.planning import forward as planning
from attncc.library.planning import stacks
from attncc.library.running import forward
from library.test_sequences import check_packed, offsets_of, run_packed, tokens

Q_LENGTHS, KV_LENGTHS = [1, 150, 1, 0, 3, 1, 2], [900, 300, 40, 10, 520, 0, 700]


@pytest.fixture(autouse=True)
def short_shares(monkeypatch):
    """So that the long sequences here are split."""
    monkeypatch.setattr(stacks, "_LEAST_SHARE", 256)
    monkeypatch.setattr(stacks, "_SHARES_PER_SM", 64)
    planning.plan_for.cache_clear()
    yield
    planning.plan_for.cache_clear()


def staged(q, k, v, q_lengths, kv_lengths):
    offsets = offsets_of(q_lengths, q.device), offsets_of(kv_lengths, q.device)
    inputs = packed_inputs(*map(tokens, (q, k, v)), *offsets, None, None)
    return forward.stage(make_request(inputs, (None, 0), None, None, None, None))[:2]


@pytest.mark.parametrize("group", slow_unless([4, 3], [4, 3, 256]))
def test_with_sinks(group, any_device):
    """The copy engine moves a stack only if its height is a power of 2."""
    inputs = *qkv(sum(Q_LENGTHS), sum(KV_LENGTHS), any_device, heads=group, kv_heads=1), Q_LENGTHS, KV_LENGTHS
    options = dict(causal=True, sinks=randn(group, device=any_device).float())
    check_packed(*inputs, run_packed(*inputs, **options), **options)
    plan, tensors = staged(*inputs)
    assert plan.attend.kernel is attention.stacked
    assert tensors.shares.slots.count_nonzero() == (3 if group == 256 else 3 + 2 + 2)


@pytest.mark.slow
def test_a_window_and_a_mod_without_a_softmax(device):
    q, k, v = qkv(sum(Q_LENGTHS), sum(KV_LENGTHS), device, heads=4, kv_heads=2)
    options = dict(window=600, softmax=False, score_mod=lambda score, b, h, i, j: score.sigmoid() / (h + 9))
    offsets = offsets_of(Q_LENGTHS, device), offsets_of(KV_LENGTHS, device)
    with poisoned():
        out = attncc.packed_attention(*map(tokens, (q, k, v)), *offsets, **options).transpose(0, 1)[None]
    parts = out.split(Q_LENGTHS, 2), q.split(Q_LENGTHS, 2), k.split(KV_LENGTHS, 2), v.split(KV_LENGTHS, 2)
    for actual, *inputs in zip(*parts, strict=True):
        torch.testing.assert_close(actual, attncc.attention(*inputs, **options), rtol=2e-2, atol=2e-3)


def test_a_sequences_bits_do_not_depend_on_the_others(device):
    inputs = qkv(sum(Q_LENGTHS), sum(KV_LENGTHS), device, heads=4, kv_heads=1)
    sinks, others = randn(4, device=device).float(), ([1, 1, 1, 1, 1, 1, 152], [900, 1, 1, 1, 1, 1, 1565])
    first, second = (run_packed(*inputs, *x, causal=True, sinks=sinks)[0][0] for x in ((Q_LENGTHS, KV_LENGTHS), others))
    assert torch.equal(first, second)


@pytest.mark.parametrize("page", slow_unless([16], [16, 128]))
def test_sequences_that_share_pages_may_outgrow_the_shares(page, device):
    q, k, v = qkv(5, 1024, device, heads=8, kv_heads=2)
    pools = (x[0].unflatten(1, (-1, page)).transpose(0, 1) for x in (k, v))
    table, lengths = torch.arange(1024 // page, device=device).repeat(5, 1), ([1] * 5, [1024] * 5)
    offsets = (offsets_of(x, device) for x in lengths)
    with poisoned():
        actual = attncc.packed_attention(tokens(q), *pools, *offsets, page_table=table, return_lse=True)
    check_packed(q, k.repeat(1, 1, 5, 1), v.repeat(1, 1, 5, 1), *lengths, actual)


def test_training_keeps_the_kernel_for_prefills():
    lengths = [200, 1, 1]
    assert staged(*qkv(202, heads=4, kv_heads=1), lengths, lengths)[0].attend.kernel is attention.prefill
