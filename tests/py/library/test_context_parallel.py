"""Two processes on the loopback interface give what one process gives."""

import datetime
import os

import pytest
import torch
import torch.distributed as dist
from support.attention import qkv
from support.common import assert_close, assert_statistic, randn

import attncc

LENGTH = 260


def options(name, sinks, slopes):
    def score_mod(score, b, h, i, j):
        return score + slopes[h] * (j - i) / 100 + (j == 200)

    if name == "slope":  # its gradient is right only if delta is corrected over all the shards
        return dict(causal=True, score_mod=lambda score, b, h, i, j: score + slopes[h] * (j + 10_000) / 100)
    if name == "frozen on rank 0":
        slopes = slopes.detach() if dist.is_initialized() and dist.get_rank() == 0 else slopes
    if name in ("mods", "frozen on rank 0"):
        return dict(causal=True, sinks=sinks, score_mod=score_mod)
    return dict(window=30) if name == "window" else dict(mask_mod=lambda b, h, i, j: (j > i + 100) | (i == 200))


def results(attention, name, rows, keys):
    """The output, the LSE and the gradients, for these queries and keys."""
    q, k, v = qkv(LENGTH, heads=2, kv_heads=1)
    small = [randn(2, seed=seed).float() for seed in (3, 4)]
    leaves = [x.requires_grad_() for x in (q[:, :, rows], k[:, :, keys], v[:, :, keys], *small)]
    out, lse = attention(*leaves[:3], return_lse=True, **options(name, *small))
    upstream = [randn(1, 2, LENGTH, *x.shape[3:], seed=9, dtype=x.dtype)[:, :, rows] for x in (out, lse)]
    if name == "slope":  # the LSE's share would hide the rest
        upstream[1].zero_()
    gradients = torch.autograd.grad((out, lse), leaves, upstream, allow_unused=True, materialize_grads=True)
    return out.detach(), lse.detach(), *gradients


def one_rank(rank, folder, cases):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    patience = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", f"file://{folder}/store", patience, world_size=2, rank=rank)
    with pytest.raises(attncc.LaunchError, match="may differ only in length"):
        attncc.context_parallel_attention(*qkv(10, heads=1 + rank))
    for index, (name, *cuts) in enumerate(cases):
        shards = (slice(cut, None) if rank else slice(cut) for cut in cuts)
        torch.save(results(attncc.context_parallel_attention, name, *shards), folder / f"{index}-{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.parametrize(
    "cases",
    [
        [("mods", 100, 170)],
        pytest.param(
            [("mods", 150, 150), ("window", 130, 130), ("mask", 100, 170), ("window", 0, LENGTH)],
            marks=pytest.mark.slow,
        ),
        # Rank 0 has no queries in the last case, so it has no share of the gradients either.
        pytest.param([("slope", 100, 170), ("frozen on rank 0", 0, LENGTH)], marks=pytest.mark.slow),
    ],
    ids=["mods", "masks and empty shards", "learned tensors"],
)
def test_two_ranks_match_one_process(cases, tmp_path):
    """A case is a variant, and where its queries and its keys are cut."""
    torch.multiprocessing.spawn(one_rank, (tmp_path, cases), nprocs=2)
    for index, (name, *_) in enumerate(cases):
        whole = results(attncc.attention, name, slice(None), slice(None))
        parts = zip(*(torch.load(tmp_path / f"{index}-{rank}.pt") for rank in range(2)), strict=True)
        out, lse, *gradients = (torch.cat(x, 2) if x[0].ndim > 1 else sum(x) for x in parts)
        assert_statistic(lse, whole[1])
        for actual, expected in zip((out, *gradients), (whole[0], *whole[2:]), strict=True):
            assert_close(actual, expected, torch.bfloat16, ulps=2)  # both sides have been rounded


def test_a_missing_process_group_is_named():
    with pytest.raises(attncc.LaunchError, match="init_process_group"):
        attncc.context_parallel_attention(*qkv(10))
