"""Which tiles a backward program works on, and where they lie."""

import triton.language as tl

from attncc.library.kernels import pieces, tiles
from attncc.library.kernels.arguments import Constant, Strides, Value, Work, helper
from attncc.library.kernels.backward.arguments import BackwardScalars, BackwardTensors
from attncc.library.planning import request

BLOCK = tl.constexpr(request.BLOCK)
_SHORTEST_BOX = tl.constexpr(32)
_BLOCK_BITS = tl.constexpr(request.BLOCK.bit_length() - 1)


@helper
def locate_queries(t: BackwardTensors, n: BackwardScalars, ROWS: Constant) -> Work:
    """A packed batch's table has whole blocks. Programs that hold less share one, along the last axis of the grid."""
    work = tiles.locate(t, n, tl.program_id(0) * ROWS)
    if t.work is not None and ROWS < BLOCK:
        first_row = work.first_row + tl.program_id(2) * ROWS
        work = Work(work.b, first_row, work.q_start, work.q_len, work.kv_start, work.kv_len)
    return work


@helper
def locate_keys(t: BackwardTensors, n: BackwardScalars, first_key: Value) -> Work:
    """`tiles.locate` for a program that holds keys, so that its `first_row` is a key."""
    work = tiles.locate(t, n, first_key)
    if t.work is not None:
        work = Work(work.b, work.first_row, work.kv_start, work.kv_len, work.q_start, work.q_len)
    return work


@helper
def band_of_keys(n: BackwardScalars, work: Work, ROWS: Constant, KEYS: Constant) -> Value:
    """The range of queries that may see a tile of keys. It starts at a multiple of `ROWS`."""
    facing, first, end = work.first_row - (work.kv_len - work.q_len), 0, work.q_len
    if n.after is not None:
        first = tl.maximum(facing - n.after, 0) // ROWS * ROWS
    if n.before is not None:
        end = tl.minimum(facing + KEYS + n.before, end)
    return first, end


@helper
def sees(n: BackwardScalars, work: Work, q_idx: Value, kv_idx: Value) -> Value:
    """`tiles.in_band`, solved for the query. Arithmetic on a tile's columns would take a register for each."""
    facing, keep = kv_idx - (work.kv_len - work.q_len), kv_idx < work.kv_len
    if n.after is not None:
        keep &= q_idx >= facing - n.after
    if n.before is not None:
        keep &= q_idx <= facing + n.before
    return keep


@helper
def is_cut(n: BackwardScalars, work: Work, row: Value, T: Value) -> Value:
    """Whether `sees` fails anywhere between the program's keys and the tile of queries that starts at `row`."""
    first_key, last_key = work.first_row, work.first_row + T.keys - 1
    return ~(sees(n, work, row, last_key) & sees(n, work, row + T.rows - 1, first_key))


@helper
def load_queries(x: Value, strides: Strides, work: Work, h: Value, row: Value, DIM: Constant, T: Value) -> Value:
    return pieces.load(tiles.address(x, strides, work.b, h, work.q_start), strides, work.q_len, row, T.rows, DIM, T.cut)


@helper
def load_keys(
    x: Value, strides: Strides, work: Work, h: Value, row: Value, DIM: Constant, CUT: Constant, T: Value
) -> Value:
    return pieces.load(tiles.address(x, strides, work.b, h, work.kv_start), strides, work.kv_len, row, T.keys, DIM, CUT)


@helper
def of_rows(x: Value, strides: Strides, work: Work, h: Value, rows: Value, DIM: Constant) -> Value:
    """Pointers to a tile of queries, and which of them exist."""
    columns = tl.arange(0, pieces.padded(DIM))[None, :]
    starts = tiles.address(x, strides, work.b, h, work.q_start + rows)
    return starts[:, None] + columns, (rows < work.q_len)[:, None] & (columns < DIM)


@helper
def _head_number(t: BackwardTensors, n: BackwardScalars, work: Work, h: Value) -> Value:
    """In the whole batch. The sequences of a packed one share their heads."""
    return work.b.to(tl.int64) * n.heads + h if t.work is None else h.to(tl.int64)


@helper
def of_row_sums(t: BackwardTensors, n: BackwardScalars, work: Work, h: Value, rows: Value) -> Value:
    """Pointers to the `row_sums` of a tile of queries, and which of them exist."""
    return t.row_sums + (_head_number(t, n, work, h) * n.q_len + work.q_start) + rows, rows < work.q_len


@helper
def statistics_of(t: BackwardTensors, n: BackwardScalars, work: Work, h: Value) -> Value:
    """Where a head's `lse` and `minus_delta` start, and the column of the sequence's first query."""
    head, column = _head_number(t, n, work, h), 0
    if t.work is not None:  # each sequence before this one may have added a block of padding
        column = (work.q_start // BLOCK + work.b) * BLOCK
    return (head * (n.padded_len >> _BLOCK_BITS)) * BLOCK, column  # so that the back end sees the alignment


@helper
def is_coarse(t: BackwardTensors, work: Work, head: Value, column: Value, row: Value) -> Value:
    """Whether a query lies in a block that has its LSEs in `t.shift`. A list may name a block past the end."""
    coarse = False
    if t.coarse is not None:
        block = t.coarse + (head >> _BLOCK_BITS) + ((column + row) >> _BLOCK_BITS)
        coarse = tl.load(block, t.lists is None or row < work.q_len, 0) != 0
    return coarse


@helper
def load_statistic(head: Value, n: BackwardScalars, column: Value, ROWS: Constant) -> Value:
    """As a row of a transposed tile."""
    if ROWS < _SHORTEST_BOX:
        columns = column + tl.arange(0, ROWS)
        row = tl.load(head + columns, columns < n.padded_len, 0.0)
    else:
        row = tl.make_tensor_descriptor(head, [n.padded_len], [1], [ROWS]).load([column])  # pyright: ignore[reportArgumentType]
    return row[None, :]
