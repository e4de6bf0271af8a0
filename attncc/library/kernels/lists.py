"""The small kernels that make lists of live tiles, and keep them true to their mask."""

import triton
import triton.language as tl

from attncc.driver.unscheduled import unscheduled
from attncc.library.kernels import bits, tiles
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
from attncc.library.mods.blocks import COLUMNS_OF_A_BLOCK

DIGESTED = tl.constexpr(1024)
"""How many elements a program of `digest_tensors` takes at a time."""

MOST_DIGESTS = tl.constexpr(1024)

_SURVEYED = tl.constexpr(32)
"""How many blocks a search bounds at a time."""
_WIDE = tl.constexpr(COLUMNS_OF_A_BLOCK)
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
def _as_word(flags: Value) -> Value:
    return tl.sum(tl.where(flags, tl.full([_SURVEYED], 1, tl.int64) << tl.arange(0, _SURVEYED), 0))


@helper
def _survey(work: Work, h: Value, first: Value, end: Value, captured: Value, mask_span: Value) -> Value:
    """Two words, with a bit for each block from `first` on: those known to be whole, and those that may be live."""
    lines, thread = tl.arange(0, bits.SIDE // _WIDE)[:, None] * _WIDE, tl.arange(0, _SURVEYED * _WIDE)[None, :]
    q_idx = work.first_row + lines + tl.arange(0, _WIDE)[None, :]
    kv_idx = tl.minimum(first + thread // _WIDE, end - 1) * bits.SIDE + lines + thread % _WIDE
    every, some = mask_span(work.b, h, q_idx, kv_idx, captured)
    return _as_word(every), _as_word(some & (first + tl.arange(0, _SURVEYED) < end))


@helper
def _either(a: Value, b: Value) -> Value:
    return a | b


@helper
def _outcome(parts: Value) -> Value:
    """Whether all the bits of a block are set, and whether any is."""
    every, some = parts[0], parts[0]
    for part in unrolled(1, len(parts)):
        every, some = every & parts[part], some | parts[part]
    found: Value = tl.reduce(tl.where(some != 0, 1, 0) | tl.where(every != 0xFF, 2, 0), 0, _either)
    return (found & 2) == 0, (found & 1) != 0


@helper
def _list_blocks(t: Tensors, n: Scalars, work: Work, h: Value, captured: Value, mask_mod: Value, span: Value) -> None:
    row, width = tiles.list_row(t, n, work, h, bits.SIDE), n.lists.cut_width
    start, last = tiles.band_of_tile(n, work, bits.SIDE, bits.SIDE)
    count, run_start, end = 0, 0, tl.cdiv(last, bits.SIDE)
    for first in range(start // bits.SIDE, end, _SURVEYED):
        block = first
        whole_ones, live_ones = _survey(work, h, first, end, captured, span)
        while live_ones != 0:
            if (live_ones & 1) != 0:
                is_whole, is_live = (whole_ones & 1) != 0, True
                may_start_a_run = (count == width - 1) & (block + 1 < end)
                if (not is_whole) | may_start_a_run:
                    parts = bits.evaluate(work, h, block, captured, mask_mod)
                    is_whole, is_live = _outcome(parts)
                    if isinstance(t.lists.bits, tl.tensor) and is_live & (count < width):
                        bits.store(bits.address(t, n, row, count), parts)
                if is_live & (count >= width):  # the list is full, so its last entry's run grows to this block
                    count = width + block - run_start
                elif is_live:
                    mark = tl.where(is_whole & ~may_start_a_run, WHOLE, 0)
                    tl.store(t.lists.cut + row * width + count, block | mark)
                    count, run_start = count + 1, block
            block, whole_ones, live_ones = block + 1, whole_ones >> 1, live_ones >> 1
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
    mask_span: Constant,
) -> None:
    """For a block of queries, list the blocks of keys in which the mask keeps something.

    The mask is evaluated only in the blocks that its span leaves in doubt.

    With `digests`, each list is stamped with their sum, and one that already has that stamp is left as it is.
    """
    work, h = tiles.locate(t, n, tiles.program(n.grid, 0) * bits.SIDE), tiles.program(n.grid, 1)
    captured = t.captured, layouts, numbers
    if digests is None:
        _list_blocks(t, n, work, h, captured, mask_mod, mask_span)
    else:
        lanes, own = tl.arange(0, MOST_DIGESTS), stamps + tiles.list_row(t, n, work, h, bits.SIDE)
        stamp = tl.sum(tl.load(digests + lanes, lanes < digest_count, 0)) | 1  # a new list has 0
        if tl.load(own) != stamp:
            _list_blocks(t, n, work, h, captured, mask_mod, mask_span)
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
