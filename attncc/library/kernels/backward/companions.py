"""The small kernels around the backward pass. Their grid is that of the programs that hold queries, unless stated."""

import triton.language as tl

from attncc.driver.unscheduled import unscheduled
from attncc.library.kernels import pieces, tiles
from attncc.library.kernels.arguments import (
    WHOLE,
    Constant,
    ListLayout,
    Scalars,
    Strides,
    TileLists,
    Value,
    helper,
    unrolled,
)
from attncc.library.kernels.attention import NEVER
from attncc.library.kernels.backward import places, sums
from attncc.library.kernels.backward.arguments import BackwardScalars, BackwardTensors
from attncc.library.kernels.backward.places import BLOCK
from attncc.library.kernels.backward.weights import LOG2_E

ADDED_ROWS, _MOST_COLUMNS = tl.constexpr(16), tl.constexpr(pieces.WIDEST)

_COARSE = tl.constexpr(2.0**12)
_COARSE_IN_FLOAT16 = tl.constexpr(2.0**9)
"""From here on, a multiply-add with an LSE would change a weight by more than its rounding to 16 bits does."""

_SOONER_IF_SEEDED = tl.constexpr(4.0)
"""A matmul that starts from the LSE rounds at that size several times."""


@helper
def _load_rows(x: Value, strides: Strides, work: Value, h: Value, rows: Value, DIM: Constant) -> Value:
    pointers, present = places.of_rows(x, strides, work, h, rows, DIM)
    return tl.load(pointers, present, 0.0)


@helper
def _delta(out: Value, strides: Strides, t: BackwardTensors, n: BackwardScalars, place: Value, DIM: Constant) -> Value:
    """`out . do` for the rows at a `place`, which is their work, head and numbers. Registers hold only some columns."""
    WIDTH: Constant = min(DIM, _MOST_COLUMNS)
    delta = 0.0
    for first in unrolled(0, DIM, WIDTH):
        o = _load_rows(out + first, strides, *place, min(DIM - first, WIDTH))
        do = _load_rows(t.do + first, n.do, *place, min(DIM - first, WIDTH))
        delta += tl.sum(o.to(tl.float32) * do.to(tl.float32), 1)
    return delta


@helper
def _store_lse(
    t: BackwardTensors, n: BackwardScalars, first: Value, lse: Value, residue: Value, mask: Value, limit: Value
) -> None:
    """Store a block's LSEs in the form that `BackwardTensors` describes. The block is coarse from `limit` on."""
    entries, has_keys, coarse = first + tl.arange(0, BLOCK), lse != NEVER, False
    if t.coarse is not None:
        finite = tl.where(has_keys, lse, 0.0)
        coarse = tl.max(tl.abs(finite)) >= (limit if t.residue is None else limit / _SOONER_IF_SEEDED)
        tl.store(t.coarse + first // BLOCK, coarse, mask)
        tl.store(t.shift + entries, finite, coarse & mask)
    subtracted = tl.where(has_keys, tl.where(coarse, residue, lse), -NEVER)
    if t.residue is None:
        tl.store(t.lse + entries, subtracted * LOG2_E, mask)
    else:
        tl.store(t.residue + entries, subtracted, coarse & mask)
        tl.store(t.lse + entries, tl.where(coarse, 0.0, tl.div_rn(-subtracted, n.scale)), mask)


@unscheduled(warps=8, do_not_specialize=["n", "out_strides"])
def prepare(
    t: BackwardTensors,
    out: Value,
    lse: Value,
    residue: Value,
    dlse: Value,
    sinks: Value,
    dsinks: Value,
    n: BackwardScalars,
    out_strides: Strides,
    T: Constant,
) -> None:
    """Fill the rows' statistics, zero dQ if it will be added to, and write each program's share of `dsinks`.

    A sink also has its share in the `row_sums`.
    """
    work, h = tiles.locate(t, n, tiles.program(n.grid, 0) * BLOCK), tiles.program(n.grid, 1)
    rows, head = work.first_row + tl.arange(0, BLOCK), tiles.program(n.grid, 2).to(tl.int64) * n.heads + h
    given = head * n.q_len + work.q_start + rows
    natural = tl.load(lse + given, rows < work.q_len, NEVER)
    delta = _delta(out, out_strides, t, n, (work, h, rows), T.value_dim)
    if dlse is not None:
        delta -= tl.load(dlse + given, rows < work.q_len, 0.0)
    # What comes back for a row with no key may well be NaN, since its LSE was -inf.
    has_keys, rest = natural != NEVER, tl.load(residue + given, rows < work.q_len, 0.0)
    delta = tl.where(has_keys, delta, 0.0)

    first, column = places.statistics_of(t, n, work, h)
    first += column + work.first_row
    has_place = tiles.has_own_block(t, work)
    limit = _COARSE_IN_FLOAT16 if out.dtype.element_ty == tl.float16 else _COARSE
    _store_lse(t, n, first, natural, rest, has_place, limit)
    tl.store(t.minus_delta + first + tl.arange(0, BLOCK), -delta, has_place)
    if t.dq is not None:
        pointers, present = sums.of_block(t, n, work, h, T)
        tl.store(pointers, 0.0, present)
    if dsinks is not None:
        weights = tl.where(has_keys, tl.exp((tl.load(sinks + h).to(tl.float32) - natural) - rest), 0.0)
        tl.store(dsinks + tl.program_id(0), -tl.sum(weights * delta))
        if t.row_sums is not None:
            pointers, present = places.of_row_sums(t, n, work, h, rows)
            tl.store(pointers, -weights * delta, present)


@unscheduled(warps=8, do_not_specialize=["n", "strides"])
def convert(t: BackwardTensors, dq: Value, n: BackwardScalars, strides: Strides, T: Constant) -> None:
    """Scale and round the sums in `t.dq`."""
    work, h = tiles.locate(t, n, tiles.program(n.grid, 0) * BLOCK), tiles.program(n.grid, 1)
    rows = work.first_row + tl.arange(0, BLOCK)
    pointers, present = sums.of_block(t, n, work, h, T)
    rounded = (tl.load(pointers, present, 0.0) * n.scale).to(dq.dtype.element_ty)
    pointers, present = places.of_rows(dq, strides, work, h, rows, T.head_dim)
    tl.store(pointers, sums.as_rows(rounded, T), present)


@unscheduled(warps=4, do_not_specialize=["n", "splits", "share_strides", "strides"])
def add_shares(
    t: BackwardTensors,
    shares: Value,
    gradient: Value,
    n: Scalars,
    splits: Value,
    share_strides: Strides,
    strides: Strides,
    DIM: Constant,
) -> None:
    """Add up the splits' shares of dK or dV, in a fixed order. A program takes `ADDED_ROWS` keys, given as queries."""
    work, h = tiles.locate(t, n, tiles.program(n.grid, 0) * ADDED_ROWS), tiles.program(n.grid, 1)
    rows, total = work.first_row + tl.arange(0, ADDED_ROWS), tl.full([ADDED_ROWS, pieces.padded(DIM)], 0.0, tl.float32)
    for split in range(splits):
        total += _load_rows(shares, share_strides, work, h * splits + split, rows, DIM)
    pointers, present = places.of_rows(gradient, strides, work, h, rows, DIM)
    tl.store(pointers, total, present)


@helper
def _lists(counts: Value, entries: Value, rows: Value, present: Value, width: Value, block: Value) -> Value:
    """Which of the rows list a block, by an entry or in the run that follows the last, and which mark it as whole."""
    count, found, marked = tl.load(counts + rows, present, 0), present & False, present & False
    for index in range(tl.minimum(tl.max(count), width)):
        entry = tl.load(entries + rows * width + index, index < count, 0)
        first, run = entry & (WHOLE - 1), tl.where(index == width - 1, count - index, 1)
        found |= (index < count) & (block >= first) & (block < first + run)
        marked |= entry == (block | WHOLE)
    return found, marked


@helper
def _ranks(chosen: Value, before: Value) -> Value:
    return before + tl.cumsum(chosen.to(tl.int32), 0) - chosen.to(tl.int32)


@unscheduled(warps=4, do_not_specialize=["n", "layout", "blocks"])
def transpose_lists(
    t: BackwardTensors,
    given: TileLists,
    query_work: Value,
    n: BackwardScalars,
    layout: ListLayout,
    blocks: Value,
    KEYS: Constant,
) -> None:
    """From lists of keys for `blocks` blocks of queries, fill `t.lists` with lists of queries for each block of keys.

    The grid is (blocks of keys, heads, batch), without the dimensions that the lists leave out.
    """
    work, h = places.locate_keys(t, n, tiles.program(n.grid, 0) * KEYS), tiles.program(n.grid, 1)
    row, own, width = tiles.list_row(t, n, work, h, KEYS), work.first_row // KEYS, n.lists.cut_width
    first_row = work.b.to(tl.int64) * layout.batch_stride + h.to(tl.int64) * layout.head_stride
    if query_work is not None:  # then only the sequence's own blocks count
        first_row += tl.load(query_work + blocks * tiles.WORK_FIELDS + work.b, work.q_len > 0, 0)
        blocks = tl.cdiv(work.q_len, BLOCK)
    whole_count, cut_count, run_start, run_end = 0, 0, -1, -1
    for first in range(0, blocks, BLOCK):
        block = first + tl.arange(0, BLOCK)
        rows, present = first_row + block, block < blocks
        in_whole, _ = _lists(given.whole_counts, given.whole, rows, present, layout.whole_width, own)
        in_cut, marked = _lists(given.cut_counts, given.cut, rows, present, layout.cut_width, own)
        is_whole, live = in_whole | marked, in_whole | in_cut

        # Whole blocks that do not fit count as cut. Once the cut ones do not fit, all the rest become one run.
        whole_rank = _ranks(is_whole, whole_count)
        is_whole &= whole_rank < width
        cut_rank = _ranks(live & ~is_whole, cut_count)
        is_whole, is_cut = is_whole & (cut_rank < width), live & ~is_whole & (cut_rank < width)
        tl.store(t.lists.whole + row * width + whole_rank, block, is_whole)
        tl.store(t.lists.cut + row * width + cut_rank, block, is_cut)
        whole_count, cut_count = whole_count + tl.sum(is_whole.to(tl.int32)), cut_count + tl.sum(is_cut.to(tl.int32))
        run_start = tl.maximum(run_start, tl.max(tl.where(is_cut, block, -1)))
        run_end = tl.maximum(run_end, tl.max(tl.where(live & ~is_whole, block, -1)))
    tl.store(t.lists.whole_counts + row, whole_count)
    tl.store(t.lists.cut_counts + row, cut_count + run_end - run_start)
