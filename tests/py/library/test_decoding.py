"""How decoding reads its keys, and what it asks of the chip."""

import re

import pytest
import torch
from support.attention import assert_attention, check, poisoned, qkv, references
from support.common import randn

import attncc
from attncc.emitter.ptx_edits import evicting_first
from attncc.library.api import make_request
from attncc.library.planning.request import Inputs
from attncc.library.running import forward


def staged(batch, kv_len, q_len=1, dim=128, softcap=None, arch="sm90", kv_lengths=None):
    """For 32 heads that share 8, on the SMs of an H100."""
    q, k, v = (torch.empty(batch, *x, dim, dtype=torch.bfloat16) for x in ((32, q_len), (8, kv_len), (8, kv_len)))
    request = make_request(Inputs(q, k, v, kv_lengths=kv_lengths), (None, 0), None, softcap, None, None)
    with attncc.simulation(arch=arch, sms=132):
        return forward.stage(request)


@pytest.mark.parametrize(("batch", "splits"), [(1, 7), (4, 4), (8, 1), (20, 1), (33, 1), (35, 2)])
def test_keys_are_split_unless_the_programs_saturate_the_memory_all_at_once(batch, splits):
    assert staged(batch, 4096)[0].splits == splits


def test_sequences_that_may_be_unequal_are_split_to_fill_the_sms():
    assert staged(8, 4096, kv_lengths=torch.ones(8, dtype=torch.int32))[0].splits == 2


def test_only_a_short_stream_is_evicted_first():
    assert [staged(8, kv_len)[0].attend.schedule.evict_first for kv_len in (4096, 8192)] == [True, False]


@pytest.mark.parametrize("other", [dict(q_len=17), dict(dim=64), dict(softcap=5.0), dict(arch="sm100")], ids=str)
def test_other_calls_are_not_streamed(other):
    plan, _, _ = staged(8, 2048, **other)
    assert plan.attend.schedule == attncc.Schedule(persistent=False)
    assert plan.attend.fixed[-1].keys == 128


def test_a_stream_gives_its_hints_and_shares_its_sm():
    plan, tensors, numbers = staged(1, 2048)
    kernel = plan.attend.kernel.compile(tensors, numbers, *plan.attend.fixed, schedule=plan.attend.schedule)
    loads = re.findall(r"cp\.async\.bulk\.tensor\S*", kernel.ptx)
    assert loads
    assert all(load.endswith(".L2::cache_hint") for load in loads)
    assert [x.tensor_map.l2_fetch for x in kernel.binary.parameters if x.tensor_map] == [256, 256]
    assert (kernel.binary.residents, kernel.binary.starts_early) == (2, False)


def test_a_store_gets_no_hint():
    store = "\t@%p1 cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%rd1, {%r1, %r2}], [%r3];"
    assert evicting_first(store) == store


def test_the_merge_starts_early_and_waits_before_it_touches_memory():
    plan, tensors, _ = staged(1, 2048)
    parts = forward.Outputs(tensors.out, tensors.lse, tensors.residue)
    kernel = plan.merge.kernel.compile(parts, parts._replace(out=tensors.q), *plan.merge.fixed)
    assert kernel.binary.starts_early
    assert re.findall(r"\b(ACQBULK|LDG|STG)\b", kernel.sass)[0] == "ACQBULK"


@pytest.mark.parametrize(("q_len", "splits"), [(1, 1), (3, 3)])
def test_a_stream_is_right(q_len, splits, device):
    check(*qkv(q_len, 333, device, batch=2, heads=8, kv_heads=2, dim=128), causal=True, splits=splits)


@pytest.mark.parametrize(("queries", "by_head"), [(1, False), pytest.param(3, True, marks=pytest.mark.slow)])
def test_blocks_that_a_tensor_hides_are_not_read(queries, by_head, device):
    q, k, v = qkv(queries, 1500, device, batch=2, heads=4, kv_heads=2)
    is_kept = randn(2, 4, 1500, device=device) > 0
    is_kept[..., 100:1100], is_kept[0, :, 1280:1408] = False, True

    def mask_mod(b, h, i, j):
        return is_kept[b, h if by_head else 0, j]

    expected = references(q, k, v, causal=True, mask_mod=mask_mod)
    v[:, :, 128:1024] = torch.nan
    for splits in (1, 3):
        with poisoned():
            actual = attncc.attention(q, k, v, causal=True, mask_mod=mask_mod, splits=splits, return_lse=True)
        assert_attention(actual, expected)
