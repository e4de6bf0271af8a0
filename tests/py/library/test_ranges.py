"""Indices, lengths, offsets and page numbers that are out of range are reported, on the host or by the GPU."""

import subprocess
import sys

import pytest
import torch
from support.attention import check, integers, qkv
from support.common import ROOT, randn

import attncc
from attncc.library.planning import ranges
from attncc.library.running import forward

SHORT = {
    "`b`, and there are 2 batch entries": lambda t: lambda b, h, i, j: t[:1][b, j],
    "`h`, and there are 3 heads": lambda t: lambda b, h, i, j: t[h, j],
    "`q_idx`, and there are 100 queries": lambda t: lambda b, h, i, j: t[b, i.long()],
    "`kv_idx`, and there are 90 keys": lambda t: lambda b, h, i, j: t[:, :89][b, j] | (i > j),
    r"shape \[2, 90\] by 90": lambda t: lambda b, h, i, j: t[b, 90],
}


@pytest.mark.parametrize("message", SHORT)
def test_a_tensor_that_is_too_short_is_refused_on_the_host(message, device):
    mask_mod = SHORT[message](torch.ones(2, 90, dtype=torch.bool, device=device))
    inputs = qkv(100, 90, device, batch=2, heads=3)
    with pytest.raises(attncc.LaunchError, match=message):
        attncc.attention(*inputs, mask_mod=mask_mod)
    with pytest.raises(attncc.LaunchError, match=message):
        attncc.attention(*inputs, score_mod=lambda score, *place: score + mask_mod(*place))
    with pytest.raises(attncc.LaunchError, match=message):
        attncc.live_tiles(mask_mod, 2, 3, 100, 90, device)


TABLE = randn(40).float()


def by_distance(score, b, h, i, j):
    return score + TABLE[i - j]


@pytest.mark.parametrize(
    ("options", "place"),
    [
        (dict(causal=True, score_mod=by_distance), "q_idx=40"),
        (dict(score_mod=lambda score, b, h, i, j: score + TABLE[(score * 30).long()]), "q_idx=0"),
        (dict(causal=True, mask_mod=lambda b, h, i, j: (TABLE[j + h] > 0) & (i > 60)), "q_idx=61"),
    ],
)
def test_the_simulator_reports_a_score_that_reads_out_of_range(options, place):
    with pytest.raises(attncc.SimulationError, match=rf"shape \[40\] out of range, for a score at b=0, h=0, {place}"):
        attncc.attention(*qkv(100), **options)


def test_a_score_that_is_hidden_may_read_out_of_range(device):
    table, (q, k, v) = TABLE.to(device), qkv(100, device=device)
    actual = attncc.attention(
        q,
        k,
        v,
        score_mod=lambda score, b, h, i, j: score + table[i - j],
        mask_mod=lambda b, h, i, j: (i >= j) & (i - j < 40) & (table[i - j] > -1),
    )
    clamped = dict(
        score_mod=lambda score, b, h, i, j: score + table[(i - j).clamp(0, 39)],
        mask_mod=lambda b, h, i, j: (i >= j) & (i - j < 40) & (table[(i - j).clamp(0, 39)] > -1),
    )
    assert torch.equal(actual, check(q, k, v, **clamped)[0])


FAULTS = {
    "a length is negative, or more than the cache holds": "attention(q, k, k, kv_lengths=ints(3, 65))",
    "a length is negative": "attention(q, k, k, kv_lengths=ints(-1, 5), precision='fp8')",
    "names a page outside": "attention(q, k, k, kv_lengths=ints(64, 65), page_table=ints([0, 9], [1, 2]))",
    "a sequence is longer than a tensor": "attention(q, k, k, kv_lengths=ints(3, 9), mask_mod=by_key)",
    "`kv_indices` names a key": "attention(q, k, k, kv_indices=ints([[[3, 64]]]))",
    "names a key that its sequence lacks": "attention(q, k, k, kv_indices=ints([[[-1, 5]]]), kv_lengths=ints(9, 5))",
    "offsets must not fall": "packed_attention(t, t, t, ints(0, 9, 5))",
    "must lie between 0 and the number of tokens": "packed_attention(t, t, t, ints(0, 9), ints(0, 11))",
}
PROGRAM = """
import torch
from attncc import attention, packed_attention
q, k, t = (torch.ones(x, dtype=torch.bfloat16, device=device) for x in ((2, 1, 1, 64), (2, 1, 64, 64), (10, 1, 64)))
ints, seen = lambda *x: torch.tensor(x, device=device), torch.ones(8, dtype=torch.bool, device=device)
by_key = lambda b, h, i, j: seen[j]
{}.cpu()
"""


@pytest.mark.parametrize("message", FAULTS)
def test_the_host_refuses_cpu_tensors_and_the_gpus_checks_agree(message, monkeypatch):
    program = PROGRAM.format(FAULTS[message])
    with pytest.raises(attncc.LaunchError):
        exec(program, {"device": "cpu"})
    monkeypatch.setattr(forward, "check_offsets", lambda _: None)
    monkeypatch.setattr(ranges.Guard, "__call__", ranges.Guard.on_device)
    with pytest.raises(attncc.SimulationError, match=message):
        exec(program, {"device": "cpu"})


@pytest.mark.gpu
@pytest.mark.parametrize("message", FAULTS)
def test_the_gpu_stops_with_a_message(message):
    """That ends the CUDA context, so each has a process of its own."""
    program = "device = 'cuda'" + PROGRAM.format(FAULTS[message])
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=ROOT, check=False)
    assert done.returncode
    assert message in done.stderr


def test_pages_that_no_query_sees_may_be_anything(device):
    """Servers free those that have left the window."""
    q, k, v = qkv(1, 192, device)
    pools = (x[0].unflatten(1, (3, 64)).transpose(0, 1) for x in (k, v))
    table, lengths = integers([-1, 1, 2, 99], device=device), integers(192, device=device)
    paged = attncc.attention(q, *pools, window=128, page_table=table, kv_lengths=lengths)
    torch.testing.assert_close(paged, attncc.attention(q, k, v, window=128), rtol=2e-2, atol=2e-3)
