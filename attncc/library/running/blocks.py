"""Lists of blocks that the caller has chosen. All the work here is in proportion to the lists, not to the scores."""

import torch
from torch.nn.functional import pad

from attncc.errors import LaunchError
from attncc.library.kernels.arguments import WHOLE, TileLists
from attncc.library.torch_ops.watchers import is_traced


def lists_of(blocks: torch.Tensor, key_blocks: int, are_whole: bool) -> TileLists:
    """From numbers of blocks in any order, with -1 for none. A block that is named twice counts once."""
    are_inside = ((blocks >= -1) & (blocks < key_blocks)).all()
    if not blocks.is_cpu or is_traced([blocks]):
        torch.ops.aten._assert_async.msg(are_inside, "attncc: `blocks` names a block that the keys lack")
    elif not are_inside:
        message = f"`blocks` must lie from -1 to {key_blocks - 1}, not from {blocks.min()} to {blocks.max()}"
        raise LaunchError(message, way_out="write -1 where there is no block")
    ordered = pad(blocks.to(torch.int32), (1, 0), value=-1).sort().values
    is_new = ordered.diff() != 0
    entries = ordered.where(pad(is_new, (1, 0)), key_blocks).sort().values.contiguous()
    counts = is_new.sum(-1, dtype=torch.int32).contiguous()
    marked = entries | WHOLE.value if are_whole else entries
    return TileLists(counts, marked, torch.zeros_like(counts), marked.new_empty((*counts.shape, 0)))


def transposed_compactly(given: TileLists, key_blocks: int) -> TileLists:
    """From lists of keys for each block of queries, lists of queries for each block of keys, which lie end to end."""

    def listed(counts: torch.Tensor, entries: torch.Tensor) -> torch.Tensor:
        return entries.where(torch.arange(entries.shape[3], device=entries.device) < counts[..., None], key_blocks)

    whole = listed(given.whole_counts, given.whole) | WHOLE.value
    entries = torch.cat([whole, listed(given.cut_counts, given.cut)], 3)
    width, entries = entries.shape[3], entries.flatten(2)
    blocks, order = (entries & (WHOLE.value - 1)).sort(stable=True)
    queries = (order // width).to(torch.int32) | (entries.gather(2, order) & WHOLE.value)
    edges = torch.arange(key_blocks + 1, dtype=blocks.dtype, device=blocks.device).repeat(*blocks.shape[:2], 1)
    starts = torch.searchsorted(blocks, edges)
    counts = starts.diff().to(torch.int32)
    heads = torch.arange(blocks.shape[0] * blocks.shape[1], device=blocks.device).view(*blocks.shape[:2], 1)
    return TileLists(
        counts, queries, torch.zeros_like(counts), queries, starts=heads * blocks.shape[2] + starts[..., :-1]
    )
