"""The small kernels around attention. They have no matmul to schedule, so Triton's own back end compiles them."""

import triton.language as tl

from attncc.library import tiles
from attncc.library.arguments import Constant, Scalars, Strides, Tensors, Value, Work, helper, unrolled
from attncc.library.kernels import NEVER, UNSPECIALISED
from attncc.library.unscheduled import unscheduled

MOST_SPLITS = tl.constexpr(64)
_SCANNED = tl.constexpr(256)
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
    work, h = tiles.locate(t, n, tl.program_id(0) * BLOCK), tl.program_id(1)
    row = tiles.list_row(t, n, work, h, BLOCK)
    start, end = tiles.band_of_tile(n, work, BLOCK, BLOCK)
    whole_count, cut_count, run_start = 0, 0, 0
    for first in range(start // BLOCK, tl.cdiv(end, BLOCK), _SURVEYED):
        block, flags = first, _survey(work, h, first, n, (t.captured, layouts, numbers), mask_mod, BLOCK)
        while (flags & _ANY_KEPT) != 0:
            if (flags & _KEPT) != 0:
                if cut_count >= n.lists.cut_width:  # the list is full, so its last entry's run grows to this block
                    cut_count = n.lists.cut_width + block - run_start
                elif ((flags & _HIDDEN) == 0) & (whole_count < n.lists.whole_width):
                    tl.store(t.lists.whole + row * n.lists.whole_width + whole_count, block)
                    whole_count += 1
                else:
                    tl.store(t.lists.cut + row * n.lists.cut_width + cut_count, block)
                    cut_count, run_start = cut_count + 1, block
            block, flags = block + 1, (flags >> 2) & 0x3FFFFFFF
    tl.store(t.lists.whole_counts + row, whole_count)
    tl.store(t.lists.cut_counts + row, cut_count)


@helper
def _span(offsets: Value, sequence: Value, sequences: Value, total: Value) -> Value:
    """The start and length of a packed sequence, clamped so that wrong offsets cannot lead outside the tensors.

    Numbers -1 and `sequences` stand for the tokens before the first sequence and after the last.
    """
    start = tl.where(sequence < 0, 0, tl.load(offsets + sequence, (sequence >= 0) & (sequence <= sequences), total))
    start = tl.minimum(tl.maximum(start, 0), total).to(tl.int32)
    end = tl.minimum(tl.maximum(tl.load(offsets + sequence + 1, sequence < sequences, total), start), total)
    return start, end.to(tl.int32) - start


@helper
def _keys_of(offsets: Value, sequence: Value, sequences: Value, total: Value) -> Value:
    start, length = _span(offsets, sequence, sequences, total)
    return start, tl.where((sequence >= 0) & (sequence < sequences), length, 0)


@unscheduled(warps=4, do_not_specialize=["sizes"])
def order_work(work: Value, q_offsets: Value, kv_offsets: Value, sizes: Value, ROWS: Constant) -> None:
    """Write a `Work` for each tile of one sequence. Programs run from the last slot down: most keys first.

    The tokens outside every sequence count as two more, which have no keys, so that their output is 0.
    """
    sequences, slots, queries, keys, longest = sizes
    b, lanes = tl.program_id(0) - 1, tl.arange(0, _SCANNED)
    q_start, q_len = _span(q_offsets, b, sequences, queries)
    kv_start, kv_len = _keys_of(kv_offsets, b, sequences, keys)
    ahead = 0
    for first in range(-1, sequences + 1, _SCANNED):
        other = first + lanes
        other_queries = _span(q_offsets, other, sequences, queries)[1]
        other_keys = _keys_of(kv_offsets, other, sequences, keys)[1]
        earlier = (other_keys > kv_len) | ((other_keys == kv_len) & (other < b))
        ahead += tl.sum(tl.where(earlier, tl.cdiv(other_queries, ROWS), 0))

    count = tl.cdiv(q_len, ROWS)
    for first in range(0, count, _SCANNED):
        tile = first + lanes
        slot = slots - ahead - count + tile
        fields = tl.maximum(b, 0), tile * ROWS, q_start, q_len, kv_start, tl.minimum(kv_len, longest)
        for field in unrolled(tiles.WORK_FIELDS):
            tl.store(work + slot * tiles.WORK_FIELDS + field, fields[field], (tile < count) & (slot >= 0))


@unscheduled(warps=4, do_not_specialize=["strides", "splits"])
def merge_splits(
    parts: Value, part_lse: Value, out: Value, lse: Value, strides: Strides, splits: Value, DIM: Constant
) -> None:
    """Weigh each split's output by its share of the denominator. The grid is (queries, heads, batch)."""
    q_idx, h, b = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    row = (b.to(tl.int64) * tl.num_programs(1) + h) * tl.num_programs(0) + q_idx
    split, columns = tl.arange(0, MOST_SPLITS), tl.arange(0, tiles.padded(DIM))
    rows = row + split.to(tl.int64) * tl.num_programs(0) * tl.num_programs(1) * tl.num_programs(2)
    logs = tl.load(part_lse + rows, split < splits, NEVER)
    values = tl.load(parts + rows[:, None] * DIM + columns, (split < splits)[:, None] & (columns < DIM), 0.0)

    top = tl.max(logs)
    weights = tl.exp(logs - tl.where(top == NEVER, 0.0, top))
    total = tl.sum(weights)
    merged = tl.sum(values * weights[:, None], 0) / tl.where(total == 0.0, 1.0, total)
    tl.store(tiles.address(out, strides, b, h, q_idx) + columns, merged, columns < DIM)
    tl.store(lse + row, top + tl.log(total))
