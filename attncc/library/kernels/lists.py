"""The small kernels that make lists of live tiles, and keep them true to their mask."""

import triton
import triton.language as tl

from attncc.driver.unscheduled import unscheduled
from attncc.library.kernels import tiles
from attncc.library.kernels.arguments import (
    WHOLE,
    Constant,
    ListLayout,
    Scalars,
    Tensors,
    TileLists,
    Value,
    Work,
    helper,
    unrolled,
)
from attncc.library.kernels.attention import UNSPECIALISED

DIGESTED = tl.constexpr(1024)
"""How many elements a program of `digest_tensors` takes at a time."""

MOST_DIGESTS = tl.constexpr(1024)

_KEPT, _HIDDEN = tl.constexpr(1), tl.constexpr(2)
_SURVEYED, _ANY_KEPT = tl.constexpr(16), tl.constexpr(0x55555555)
"""How many blocks' flags fit in a word, and the `_KEPT` of them all."""
_UNROLLED = tl.constexpr(8)
_RANKED = tl.constexpr(64)


@triton.constexpr_function
def _unsigned_like(dtype: tl.dtype) -> tl.dtype:
    return tl.dtype(f"uint{max(dtype.primitive_bitwidth, 8)}")


@helper
def _bits(x: Value) -> Value:
    return x.to(_unsigned_like(x.dtype), bitcast=x.dtype.primitive_bitwidth > 1).to(tl.uint64)


@helper
def _scramble(x: Value) -> Value:
    """A bijection in which each bit of `x` reaches every bit of the result."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@unscheduled(warps=4, do_not_specialize=["walks"])
def digest_tensors(digests: Value, captured: Value, walks: Value) -> None:
    """Hash a share of the tensors' elements, with their positions, into one word for each program.

    A tensor's walk is its number of elements, then the size and the stride of each dimension, innermost first.
    """
    digest = tl.full([DIGESTED], 0, tl.uint64)
    for number in unrolled(len(captured)):
        count, dimensions = walks[number]
        for first in range(tl.program_id(0).to(tl.int64) * DIGESTED, count, tl.num_programs(0) * DIGESTED):
            index = first + tl.arange(0, DIGESTED)
            pointers, outer = captured[number], index
            for axis in unrolled(len(dimensions) - 1):
                size, stride = dimensions[axis]
                pointers, outer = pointers + outer % size * stride, outer // size
            _, stride = dimensions[len(dimensions) - 1]
            elements = tl.load(pointers + outer * stride, index < count)
            position = (index * len(captured) + number + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
            digest += tl.where(index < count, _scramble(_bits(elements) + position), 0)
    tl.store(digests + tl.program_id(0), tl.sum(digest).to(tl.int64))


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


@helper
def _list_blocks(
    t: Tensors, n: Scalars, work: Work, h: Value, captured: Value, mask_mod: Value, BLOCK: Constant
) -> None:
    row, width = tiles.list_row(t, n, work, h, BLOCK), n.lists.cut_width
    start, end = tiles.band_of_tile(n, work, BLOCK, BLOCK)
    count, run_start = 0, 0
    for first in range(start // BLOCK, tl.cdiv(end, BLOCK), _SURVEYED):
        block, flags = first, _survey(work, h, first, n, captured, mask_mod, BLOCK)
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


@unscheduled(warps=8, do_not_specialize=[*UNSPECIALISED, "digest_count"])
def find_live_tiles(
    t: Tensors,
    numbers: Value,
    digests: Value,
    stamps: Value,
    digest_count: Value,
    layouts: Value,
    n: Scalars,
    mask_mod: Constant,
    BLOCK: Constant,
) -> None:
    """Evaluate the mask for a block of queries, and list the blocks of keys in which it keeps something.

    With `digests`, each list is stamped with their sum, and one that already has that stamp is left as it is.
    """
    work, h = tiles.locate(t, n, tiles.program(n.grid, 0) * BLOCK), tiles.program(n.grid, 1)
    captured = t.captured, layouts, numbers
    if digests is None:
        _list_blocks(t, n, work, h, captured, mask_mod, BLOCK)
    else:
        lanes, own = tl.arange(0, MOST_DIGESTS), stamps + tiles.list_row(t, n, work, h, BLOCK)
        stamp = tl.sum(tl.load(digests + lanes, lanes < digest_count, 0)) | 1  # a new list has 0
        if tl.load(own) != stamp:
            _list_blocks(t, n, work, h, captured, mask_mod, BLOCK)
            tl.atomic_xchg(own, stamp)  # so that another stream sees the stamp no earlier than the list


@helper
def _entries(given: TileLists, layout: ListLayout, row: Value, whole_count: Value, index: Value, count: Value) -> Value:
    """The entries at some indices of the two lists, the whole blocks coming first."""
    is_whole = index < whole_count
    whole = tl.load(given.whole + row * layout.whole_width + index, is_whole, 0)
    cut = tl.load(given.cut + row * layout.cut_width + (index - whole_count), ~is_whole & (index < count), 0)
    return tl.where(is_whole, whole | WHOLE, cut)


@unscheduled(warps=4, do_not_specialize=["layout", "width"])
def sort_lists(result: TileLists, given: TileLists, layout: ListLayout, width: Value) -> None:
    """Make one list, in the order of the keys, of the cut and the whole blocks of a block of queries."""
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, _RANKED)
    whole_count = tl.minimum(tl.load(given.whole_counts + row), layout.whole_width)
    count = whole_count + tl.minimum(tl.load(given.cut_counts + row), layout.cut_width)
    for first in range(0, count, _RANKED):
        index, rank = first + lanes, tl.full([_RANKED], 0, tl.int32)
        entries = _entries(given, layout, row, whole_count, index, count)
        blocks = entries[:, None] & (WHOLE - 1)
        for other_first in range(0, count, _RANKED):
            other = other_first + lanes[None, :]
            others = _entries(given, layout, row, whole_count, other, count) & (WHOLE - 1)
            earlier = (others < blocks) | ((others == blocks) & (other < index[:, None]))
            rank += tl.sum((earlier & (other < count)).to(tl.int32), 1)
        tl.store(result.cut + row * width + rank, entries, index < count)
    tl.store(result.whole_counts + row, 0)
    tl.store(result.cut_counts + row, count)
