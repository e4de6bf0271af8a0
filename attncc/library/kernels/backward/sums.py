"""The sums of dQ, to which the programs that hold keys add. `BackwardTiling.sums` names their form.

rows        They lie as dQ does, in float32.
registers   Each 64 rows of a step's product are 16 lines, in the order in which sm90's threads hold them, and the
            sequences are padded as their statistics are. A thread stages four floats at a time, without conflicts.
            All its floats are in one line, so they share a swizzle and it keeps one address for them.
transposed  Likewise, but a step has too few queries for the rows of a matmul, so its product is dQ's transpose.
direct      All the keys are in one tile, so each sum has one term. That is rounded, and added to dQ itself.
"""

import triton.language as tl

from attncc.library.kernels import pieces, tiles
from attncc.library.kernels.arguments import Constant, Value, Work, helper, in_python, unrolled
from attncc.library.kernels.backward import places
from attncc.library.kernels.backward.arguments import BackwardScalars, BackwardTensors, BackwardTiling
from attncc.library.kernels.backward.places import BLOCK

_ROWS = tl.constexpr(64)
_FOLD = tl.constexpr(4)
"""A line holds this many rows of a product: those of eight threads."""


@in_python
def are_flat(tiling: BackwardTiling) -> bool:
    return tiling.sums in ("registers", "transposed")


@in_python
def width(tiling: BackwardTiling) -> int:
    """The floats kept for each query. A descriptor can drop a product's spare columns, but not its spare rows."""
    return pieces.columns(tiling.head_dim, tiling.cut) if tiling.sums == "transposed" else tiling.head_dim


@helper
def add(
    ds: Value, k: Value, whole_k: Value, t: BackwardTensors, n: BackwardScalars, work: Work, place: Value, T: Value
) -> None:
    """Add `ds.T @ k` to the sums of the tile of queries at `place`, which is a head and a row."""
    if T.sums == "transposed":
        for i in unrolled(len(k)):
            _add_flat(tl.dot(k[i].T, ds), i * k[0].shape[1], t, n, work, place, T)
    elif T.sums == "registers":
        _add_flat(tl.dot(ds.T, whole_k), 0, t, n, work, place, T)
    else:
        dq, start = tl.dot(ds.T, whole_k), tiles.address(t.dq, n.dq, work.b, place[0], work.q_start)
        rows = pieces.describe(start, n.dq, work.q_len, T.rows, T.head_dim, dq.shape[1])
        rows.atomic_add([place[1], 0], (dq * n.scale).to(rows.dtype) if T.sums == "direct" else dq)


@helper
def _add_flat(
    product: Value, COLUMN: Constant, t: BackwardTensors, n: BackwardScalars, work: Work, place: Value, T: Value
) -> None:
    """The product begins at this `COLUMN` of dQ. A list may name a tile past the end, whose place is another's."""
    h, row = place
    head, first_row = places.statistics_of(t, n, work, h)
    # [block, warp, half, line, row, chunk, lane, pair] becomes [block, warp, line, chunk, row, lane, half, pair]
    split = product.reshape(product.shape[0] // _ROWS, 4, 2, 4, 2, product.shape[1] // 8, 4, 2)
    box = split.permute(0, 1, 3, 5, 4, 6, 2, 7).reshape(1, product.shape[0] // _FOLD, product.shape[1] * _FOLD)
    KEPT: Constant = T.rows * width(T)
    LINE: Constant = (T.rows if T.sums == "transposed" else width(T)) * _FOLD
    start, count = t.dq + head * width(T), n.padded_len // T.rows
    lines = tl.make_tensor_descriptor(start, [count, KEPT // LINE, LINE], [KEPT, LINE, 1], box.shape)  # pyright: ignore[reportArgumentType]
    corner = [tl.where(row < work.q_len, (first_row + row) // T.rows, count), COLUMN // _FOLD, 0]
    lines.atomic_add(corner, box)  # pyright: ignore[reportArgumentType]


@helper
def of_block(t: BackwardTensors, n: BackwardScalars, work: Work, h: Value, T: Value) -> Value:
    """Pointers to the sums of the program's block of queries, and which of them exist."""
    if are_flat(T):
        ROWS: Constant = T.rows if T.sums == "transposed" else _FOLD
        head, column = places.statistics_of(t, n, work, h)
        starts = t.dq + (head + column + work.first_row + tl.arange(0, BLOCK // ROWS) * ROWS) * width(T)
        within = tl.arange(0, ROWS * pieces.padded(T.head_dim))[None, :]
        pointers, present = starts[:, None] + within, (within < ROWS * width(T)) & tiles.has_own_block(t, work)
    else:
        pointers, present = places.of_rows(t.dq, n.dq, work, h, work.first_row + tl.arange(0, BLOCK), T.head_dim)
    return pointers, present


@helper
def as_rows(block: Value, T: Value) -> Value:
    """What has been loaded from `of_block`, as a matrix."""
    PADDED: Constant = pieces.padded(T.head_dim)
    if T.sums == "registers":
        # [warp, line, chunk, row, lane, half, pair] becomes [warp, half, line, row, chunk, lane, pair]
        ordered = block.reshape(BLOCK // 16, 4, PADDED // 8, 2, 4, 2, 2)
        block = ordered.permute(0, 5, 1, 3, 2, 4, 6).reshape(BLOCK, PADDED)
    elif T.sums == "transposed":
        # [tile, warp, line, chunk, row, lane, half, pair] becomes [tile, chunk, lane, pair, warp, half, line, row]
        ordered = block.reshape(BLOCK // T.rows, PADDED // 16, 4, T.rows // 8, 2, 4, 2, 2)
        block = ordered.permute(0, 3, 5, 7, 1, 6, 2, 4).reshape(BLOCK, PADDED)
    return block
