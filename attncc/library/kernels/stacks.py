"""Tiles whose rows are stacks: for one query after another, the heads that share its keys."""

import triton.language as tl

from attncc.library.kernels import pieces, tiles
from attncc.library.kernels.arguments import (
    MOST_SPLITS,
    Constant,
    Scalars,
    Shares,
    Strides,
    Tensors,
    Value,
    Work,
    helper,
    unrolled,
)

SHARE_FIELDS = tl.constexpr(3)
"""Of a row of `Shares.of_work`."""

_WIDEST_STAGED = tl.constexpr(512)
"""With wider keys, shared memory has no room for the output to pass through."""


@helper
def _height(n: Scalars, T: Value) -> Value:
    return n.stacked if T.stacked is None else T.stacked


@helper
def locate(t: Tensors, n: Scalars, tile: Value, T: Value) -> Value:
    """The work, whose `first_row` is a query. Then the tile's first row among those of all stacks, and its queries."""
    b, first_row, q_start, q_len, kv_start, kv_len = tiles.locate(t, n, tile * T.rows)
    first_query = first_row // _height(n, T)
    queries = (first_row + T.rows - 1) // _height(n, T) + 1 - first_query
    return Work(b, first_query, q_start, q_len, kv_start, kv_len), first_row, queries


@helper
def rows_of(t: Tensors, n: Scalars, work: Work, first_row: Value, T: Value) -> Value:
    """The first head of a stack. Then for each row its head, its query, and whether it exists.

    One that does not has the indices of one that does.
    """
    rows, height = first_row + tl.arange(0, T.rows), _height(n, T)
    in_stack, q_idx, present = rows % height, rows // height, rows < work.q_len * height
    first_head = tiles.program(n.grid, 1) * (height if t.kv_indices is None else n.group)
    if t.kv_indices is not None:
        in_stack, present = tl.minimum(in_stack, n.group - 1), in_stack < n.group
    return first_head, first_head + in_stack, tl.minimum(q_idx, tl.maximum(work.q_len - 1, 0)), present


@helper
def _describe(
    x: Value, strides: Strides, work: Work, first_head: Value, DIM: Constant, WIDTH: Constant, T: Value
) -> Value:
    """The stacks of a sequence, in boxes of a tile's rows."""
    HEADS: Constant = min(T.stacked, T.rows)
    start, shape = tiles.address(x, strides, work.b, first_head, work.q_start), [work.q_len, T.stacked, DIM]
    return tl.make_tensor_descriptor(start, shape, [strides.row, strides.head, 1], [T.rows // HEADS, HEADS, WIDTH])  # pyright: ignore[reportArgumentType]


@helper
def load_queries(t: Tensors, n: Scalars, work: Work, first_row: Value, T: Value) -> Value:
    first_head, h, q_idx, present = rows_of(t, n, work, first_row, T)
    if T.stacked is None:
        tile = pieces.gather(tiles.address(t.q, n.q, work.b, h, work.q_start + q_idx), present, T.head_dim, T.cut)
    else:
        tile = ()
        for i in unrolled(pieces.count(T.head_dim, T.cut)):
            boxes = _describe(t.q, n.q, work, first_head, T.head_dim, pieces.width(T.head_dim, T.cut, i), T)
            box = boxes.load([work.first_row, first_row % T.stacked, i * pieces.width(T.head_dim, T.cut, 0)])
            tile += (box.reshape(T.rows, box.shape[2]),)
    return tile


@helper
def _store_statistics(results: Value, to: Value, strides: Strides, place: Value, present: Value, T: Value) -> None:
    if T.softmax:
        b, h, q_idx = place
        offsets = b.to(tl.int64) * strides.batch + h.to(tl.int64) * strides.head + q_idx
        tl.store(to.lse + offsets, results[1], present)
        tl.store(to.residue + offsets, results[2], present)


@helper
def store(results: Value, t: Tensors, n: Scalars, work: Work, first_row: Value, b: Value, T: Value) -> None:
    """Store the output, the LSE and its residue in batch entry `b`."""
    first_head, h, q_idx, present = rows_of(t, n, work, first_row, T)
    out, place = results[0], (b, h, work.q_start + q_idx)
    if T.stacked is None or T.head_dim > _WIDEST_STAGED:
        pieces.scatter(tiles.address(t.out, n.out, *place), present, out, T.value_dim, T.cut)
    else:  # then no split has a batch of its own
        for i in unrolled(len(out)):
            boxes = _describe(t.out, n.out, work, first_head, T.value_dim, out[i].shape[1], T)
            corner = [work.first_row, first_row % T.stacked, i * out[0].shape[1]]
            boxes.store(corner, out[i].to(boxes.dtype).reshape(boxes.block_shape))
    _store_statistics(results, t, n.lse, place, present, T)


@helper
def store_share(results: Value, t: Tensors, n: Scalars, work: Work, first_row: Value, share: Value, T: Value) -> None:
    _, h, q_idx, present = rows_of(t, n, work, first_row, T)
    rows = share.to(tl.int64) * n.shares.batch + h * n.shares.head + q_idx
    pieces.scatter(t.shares.out + rows * T.value_dim, present, results[0], T.value_dim, T.cut)
    _store_statistics(results, t.shares, n.shares, (share, h, q_idx), present, T)


@helper
def share_of(shares: Shares, slot: Value) -> Value:
    """A program's split, how many there are, and the first one's share. A slot that has no work holds zeros."""
    entry = shares.of_work + slot * SHARE_FIELDS
    split, splits = tl.maximum(tl.load(entry), 0), tl.maximum(tl.load(entry + 1), 1)
    return tl.minimum(split, MOST_SPLITS), tl.minimum(splits, MOST_SPLITS), tl.load(entry + 2)
