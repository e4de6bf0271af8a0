"""The small kernels that list the live blocks of a few queries. All blocks are tested at once, unlike in a search."""

import triton.language as tl

from attncc.driver.unscheduled import unscheduled
from attncc.library.kernels import tiles
from attncc.library.kernels.arguments import WHOLE, Constant, Scalars, Tensors, TileLists, Value
from attncc.library.kernels.attention import UNSPECIALISED
from attncc.library.kernels.bits import SIDE

_HIDDEN = tl.constexpr(-1)
_ROWS, _ENTRIES = tl.constexpr(4), tl.constexpr(1024)
"""How many of each are taken at a time."""


@unscheduled(warps=4, do_not_specialize=UNSPECIALISED)
def survey_blocks(tested: Value, t: Tensors, numbers: Value, layouts: Value, n: Scalars, mask_mod: Constant) -> None:
    """Write each block's entry at its own place in its list, or -1 if the mask hides it from all queries.

    The grid is (blocks, heads, batch) of the lists. A list serves `n.stacked` heads.
    """
    block, stack = tiles.program(n.grid, 0), tiles.program(n.grid, 1)
    work, kv_idx = tiles.locate(t, n, 0), block * SIDE + tl.arange(0, SIDE)[None, :]
    is_live, is_whole = tl.full([_ROWS, SIDE], 0, tl.int1), tl.full([_ROWS, SIDE], 1, tl.int1)
    for first in range(0, n.q_len * n.stacked, _ROWS):
        rows = tl.minimum(first + tl.arange(0, _ROWS)[:, None], n.q_len * n.stacked - 1)
        h, q_idx = stack * n.stacked + rows % n.stacked, rows // n.stacked
        seen = tiles.in_band(n, work, q_idx, kv_idx)
        kept = mask_mod(work.b, h, q_idx, kv_idx, (t.captured, layouts, numbers))
        is_live, is_whole = is_live | (seen & kept), is_whole & (~seen | kept)
    entry = block | tl.where(tl.min(is_whole.to(tl.int32)) != 0, WHOLE, 0)
    tl.store(tested + tl.program_id(0), tl.where(tl.max(is_live.to(tl.int32)) != 0, entry, _HIDDEN))


@unscheduled(warps=4, do_not_specialize=["width"], starts_early=True)
def close_gaps(lists: TileLists, tested: Value, width: Value) -> None:
    """Make a list of the entries in a row of `tested` that are not -1."""
    row, count = tl.program_id(0).to(tl.int64), 0
    for first in range(0, width, _ENTRIES):
        index = first + tl.arange(0, _ENTRIES)
        entries = tl.load(tested + row * width + index, index < width, _HIDDEN)
        is_live = (entries != _HIDDEN).to(tl.int32)
        tl.store(lists.cut + row * width + count + tl.cumsum(is_live, 0) - 1, entries, is_live != 0)
        count += tl.sum(is_live)
    tl.store(lists.whole_counts + row, 0)
    tl.store(lists.cut_counts + row, count)
