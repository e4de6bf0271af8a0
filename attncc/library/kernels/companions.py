"""The small kernels around attention. They have no matmul to schedule, so Triton's own back end compiles them."""

import triton.language as tl

from attncc.driver.unscheduled import unscheduled
from attncc.library.kernels import tiles
from attncc.library.kernels.arguments import WHOLE, Constant, Scalars, Tensors, Value, Work, helper, unrolled
from attncc.library.kernels.attention import NEVER, UNSPECIALISED, logarithm

MOST_SPLITS = tl.constexpr(64)
_KEPT, _HIDDEN = tl.constexpr(1), tl.constexpr(2)
_SURVEYED, _ANY_KEPT = tl.constexpr(16), tl.constexpr(0x55555555)
"""How many blocks' flags fit in a word, and the `_KEPT` of them all."""
_UNROLLED = tl.constexpr(8)


@helper
def _either(a: Value, b: Value) -> Value:
    return a | b


@helper
def _survey(work: Work, h: Value, first: Value, n: Scalars, captured: Value, mask_mod: Value, BLOCK: Constant) -> Value:
    """`_KEPT` and `_HIDDEN` for each of the blocks from `first` on, two bits to a block.

    A thread has a few keys and goes down the rows, so that threads need not talk until the end.
    """
    lanes, rows = tl.arange(0, _SURVEYED * BLOCK), tl.minimum(work.q_len - work.first_row, BLOCK)
    kv_idx = tl.minimum(first, n.kv_len) * BLOCK + lanes  # LLVM would widen a plain counter, and the mask's compares
    seen, kept = tl.full(lanes.shape, 0, tl.int32), tl.full(lanes.shape, 0.0, tl.float32)
    for row in range(0, rows, _UNROLLED):
        for offset in unrolled(_UNROLLED):
            q_idx = work.first_row + tl.minimum(row + offset, rows - 1)
            keep = mask_mod(work.b, h, q_idx, kv_idx, captured)
            if n.before is None and n.after is None:
                seen += 1
            else:
                counted = tiles.in_band(n, work, q_idx, kv_idx)
                seen, keep = seen + counted, keep & counted
            kept = tl.where(keep, kept + 1.0, kept)  # a float, since the comparisons keep the integer units busy
    found = tl.where(kept > 0.0, _KEPT, 0) | tl.where(kept < seen, _HIDDEN, 0)
    return tl.reduce(tl.where(kv_idx < work.kv_len, found, 0) << (lanes // BLOCK * 2), 0, _either)


@unscheduled(warps=8, do_not_specialize=UNSPECIALISED)
def find_live_tiles(
    t: Tensors, numbers: Value, layouts: Value, n: Scalars, mask_mod: Constant, BLOCK: Constant
) -> None:
    """Evaluate the mask for a block of queries, and list the blocks of keys in which it keeps something."""
    work, h = tiles.locate(t, n, tiles.program(n.grid, 0) * BLOCK), tiles.program(n.grid, 1)
    row, width = tiles.list_row(t, n, work, h, BLOCK), n.lists.cut_width
    start, end = tiles.band_of_tile(n, work, BLOCK, BLOCK)
    count, run_start = 0, 0
    for first in range(start // BLOCK, tl.cdiv(end, BLOCK), _SURVEYED):
        block, flags = first, _survey(work, h, first, n, (t.captured, layouts, numbers), mask_mod, BLOCK)
        while (flags & _ANY_KEPT) != 0:
            if (flags & _KEPT) != 0:
                if count >= width:  # the list is full, so its last entry's run grows to this block
                    count = width + block - run_start
                else:
                    may_start_a_run = (count == width - 1) & ((block + 1) * BLOCK < end)
                    mark = tl.where(((flags & _HIDDEN) != 0) | may_start_a_run, 0, WHOLE)
                    tl.store(t.lists.cut + row * width + count, block | mark)
                    count, run_start = count + 1, block
            block, flags = block + 1, (flags >> 2) & 0x3FFFFFFF
    tl.store(t.lists.whole_counts + row, 0)
    tl.store(t.lists.cut_counts + row, count)


@unscheduled(warps=4, do_not_specialize=["n"])
def merge_splits(parts: Value, merged: Value, n: Scalars, DIM: Constant) -> None:
    """Weigh each split's output by its share of the denominator. The grid is (queries, heads, batch).

    `parts` and `merged` are each an `Outputs`.
    """
    row, split, columns = tl.program_id(0), tl.arange(0, MOST_SPLITS), tl.arange(0, tiles.padded(DIM))
    rows, present = row + split.to(tl.int64) * tl.num_programs(0), split < n.splits
    logs, residues = tl.load(parts.lse + rows, present, NEVER), tl.load(parts.residue + rows, present, 0.0)
    values = tl.load(parts.out + rows[:, None] * DIM + columns, present[:, None] & (columns < DIM), 0.0)

    top = tl.max(logs)
    weights = tl.exp((logs - tl.where(top == NEVER, 0.0, top)) + residues)
    total = tl.sum(weights)
    out = tl.sum(values * weights[:, None], 0) / tl.where(total == 0.0, 1.0, total)
    lse, residue = logarithm(top, total)
    q_idx, h, b = tiles.program(n.grid, 0), tiles.program(n.grid, 1), tiles.program(n.grid, 2)
    tl.store(tiles.address(merged.out, n.out, b, h, q_idx) + columns, out, columns < DIM)
    tl.store(merged.lse + row, lse)
    tl.store(merged.residue + row, residue)
