"""Processes on the loopback interface give what one process gives."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.attention import qkv, relative_error
from support.common import assert_close, assert_statistic, join_group, randn

import attncc
from attncc.library.context_parallel import ring
from attncc.library.planning.request import Outputs

LENGTH = 260


def options(name, sinks, slopes):
    def score_mod(score, b, h, i, j):
        return score + slopes[h] * (j - i) / 100 + (j == 200)

    if name == "slope":  # its gradient is right only if delta is corrected over all the shards
        return dict(causal=True, score_mod=lambda score, b, h, i, j: score + slopes[h] * (j + 10_000) / 100)
    if name == "frozen on rank 0":
        slopes = slopes.detach() if dist.is_initialized() and dist.get_rank() == 0 else slopes
    if name == "own table":  # a rank knows only the rows of its own queries, which must then stay with it
        table = randn(LENGTH).float()
        if dist.is_initialized():
            table[slice(100) if dist.get_rank() else slice(100, None)] = 0
        return dict(causal=True, score_mod=lambda score, b, h, i, j: score * table[i])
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


def assert_same(parts, whole):
    """`parts` has each of the `results` from all the ranks."""
    out, lse, *gradients = (torch.cat(x, 2) if x[0].ndim > 1 else sum(x) for x in parts)
    assert_statistic(lse, whole[1])
    for actual, expected in zip((out, *gradients), (whole[0], *whole[2:]), strict=True):
        assert_close(actual, expected, torch.bfloat16, ulps=2)  # both sides have been rounded


def one_rank(rank, folder, cases):
    join_group(folder, rank, 2)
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
            [
                ("mods", 150, 150),
                ("window", 130, 130),
                ("mask", 100, 170),
                ("window", 0, LENGTH),
                ("own table", 100, 100),
            ],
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
        assert_same(parts, whole)


OFFSETS = [0, 130, 130, 131, 260], [0, 100, 107, 160, 260]
CUTS = [0, 50, 50, 171, LENGTH]


def packed_results(attention, tokens, window):
    q, k, v = leaves = [x[0].transpose(0, 1)[tokens].requires_grad_() for x in qkv(LENGTH, heads=2, kv_heads=1)]
    options = dict(window=window, causal=True, score_mod=lambda s, b, h, i, j: s + ((i + 2 * j + b) % 3 == 0))
    out, lse = attention(q, k, v, *map(torch.tensor, OFFSETS), return_lse=True, **options)
    return lse.detach().T, out.detach(), *torch.autograd.grad(out, leaves, randn(LENGTH, 2, 64, seed=9)[tokens])


def tiles_at_each_step(attend):
    """Those of 128 by 128 in which the band keeps a score. No kernel runs."""
    counts = []

    def count(request):
        (q, k, *_), options = request.inputs, request.options
        offsets = [x.shape[2:3] for x in (q, k)]
        if request.inputs.q_offsets is not None:
            offsets = request.inputs.q_offsets.diff().tolist(), request.inputs.kv_offsets.diff().tolist()
        masks = [torch.ones(1, m, n).tril(n - m + options.after) for m, n in zip(*offsets, strict=True)]
        counts.append(sum(torch.nn.functional.max_pool2d(x, 128, ceil_mode=True).sum().item() for x in masks))
        return Outputs(q, *torch.zeros(2, *q.shape[:3]))

    with mock.patch.object(ring, "forward", count):
        attend()
    return torch.tensor(counts)


def one_of_four(rank, folder):
    join_group(folder, rank, 4)
    attend, tokens, x = attncc.context_parallel_attention, slice(*CUTS[rank : rank + 2]), randn(1, 1, 2048, 8)
    packed, offsets = [x[0].transpose(0, 1)] * 3, torch.tensor([0, 5000, 5300, 8192])
    for call in (lambda: attend(x, x, x, causal=True), lambda: attend(*packed, offsets, causal=True)):
        dist.all_gather(tiles := list(torch.empty(4, 4)), tiles_at_each_step(call))
        assert torch.stack(tiles).sum(1).max() <= 1.05 * torch.stack(tiles).sum(1).mean()
        assert torch.stack(tiles).amax(0).sum() <= 1.05 * torch.stack(tiles).sum(1).mean()  # the ranks move in step
    with pytest.raises(attncc.LaunchError, match="must rise from 0 to the 8192 tokens"):
        attend(*packed, offsets // 4)
    found = [packed_results(attend, tokens, window) for window in (None, 2)]
    unmasked = attend(*(x[:, :, tokens] for x in qkv(LENGTH)))
    torch.save((found, results(attend, "mods", tokens, tokens), unmasked), folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.slow
def test_four_ranks_have_equal_work_and_take_packed_batches(tmp_path):
    torch.multiprocessing.spawn(one_of_four, (tmp_path,), nprocs=4)
    packed, dense, unmasked = zip(*(torch.load(tmp_path / f"{rank}.pt") for rank in range(4)), strict=True)
    for window, parts in zip((None, 2), zip(*packed, strict=True), strict=True):
        lse, *others = map(torch.cat, zip(*parts, strict=True))
        whole = packed_results(attncc.packed_attention, slice(None), window)
        assert_statistic(lse.T, whole[0].T)
        assert max(map(relative_error, others, whole[1:])) < 0.01
    assert_same(zip(*dense, strict=True), results(attncc.attention, "mods", slice(None), slice(None)))
    assert_close(torch.cat(unmasked, 2), attncc.attention(*qkv(LENGTH)), torch.bfloat16, ulps=2)


def test_a_missing_process_group_is_named():
    with pytest.raises(attncc.LaunchError, match="init_process_group"):
        attncc.context_parallel_attention(*qkv(10))
