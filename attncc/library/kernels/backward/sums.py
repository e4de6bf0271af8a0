"""The float32 sums of dQ, to which the programs that hold keys add.

They lie as dQ does, or else in `register_order`. Each 64 rows are then one flat block, in the order in which sm90's
threads hold a product, and the sequences are padded as their statistics are. A thread then stages four floats at a
time, without bank conflicts.
"""

import triton.language as tl

from attncc.library.kernels import pieces, tiles
from attncc.library.kernels.arguments import Constant, Value, Work, helper, in_python
from attncc.library.kernels.backward import places
from attncc.library.kernels.backward.arguments import BackwardScalars, BackwardTensors, BackwardTiling
from attncc.library.kernels.backward.places import BLOCK

_ROWS = tl.constexpr(64)
_LINE = tl.constexpr(256)
"""The longest side of a descriptor's box."""


@in_python
def width(tiling: BackwardTiling) -> int:
    """The floats kept for each row. A descriptor can drop a tile's spare columns only where those come last."""
    return pieces.padded(tiling.head_dim) if tiling.register_order and tiling.rows > _ROWS else tiling.head_dim


@helper
def add(dq: Value, t: BackwardTensors, n: BackwardScalars, work: Work, h: Value, row: Value, T: Value) -> None:
    """Add to the sums of a tile of queries. A list may name one past the end, whose place is another's."""
    if T.register_order:
        head, column = places.statistics_of(t, n, work, h)
        # [block, warp, half, row, chunk, lane, pair] becomes [block, chunk, warp, row, lane, half, pair]
        ordered = dq.reshape(T.rows // _ROWS, 4, 2, 8, dq.shape[1] // 8, 4, 2).permute(0, 4, 1, 3, 5, 2, 6)
        LINES: Constant = dq.numel // _LINE
        KEPT: Constant = T.rows * width(T)
        start, count = t.dq + head * width(T), n.padded_len // T.rows
        lines = tl.make_tensor_descriptor(start, [count, KEPT // _LINE, _LINE], [KEPT, _LINE, 1], [1, LINES, _LINE])  # pyright: ignore[reportArgumentType]
        tile = tl.where(row < work.q_len, (column + row) // T.rows, count)
        lines.atomic_add([tile, 0, 0], ordered.reshape(1, LINES, _LINE))  # pyright: ignore[reportArgumentType]
    else:
        start = tiles.address(t.dq, n.dq, work.b, h, work.q_start)
        pieces.describe(start, n.dq, work.q_len, T.rows, T.head_dim, dq.shape[1]).atomic_add([row, 0], dq)


@helper
def of_block(t: BackwardTensors, n: BackwardScalars, work: Work, h: Value, T: Value) -> Value:
    """Pointers to the sums of the program's block of queries, and which of them exist."""
    PADDED: Constant = pieces.padded(T.head_dim)
    if T.register_order:
        head, column = places.statistics_of(t, n, work, h)
        starts = t.dq + (head + column + work.first_row + tl.arange(0, BLOCK // _ROWS) * _ROWS) * width(T)
        within = tl.arange(0, _ROWS * PADDED)[None, :]
        pointers, present = starts[:, None] + within, (within < _ROWS * width(T)) & places.has_statistics(t, work)
    else:
        pointers, present = places.of_rows(t.dq, n.dq, work, h, work.first_row + tl.arange(0, BLOCK), T.head_dim)
    return pointers, present


@helper
def as_rows(block: Value, T: Value) -> Value:
    """What has been loaded from `of_block`, as a matrix."""
    if T.register_order:
        PADDED: Constant = pieces.padded(T.head_dim)
        ordered = block.reshape(BLOCK // _ROWS, PADDED // 8, 4, 8, 4, 2, 2)
        block = ordered.permute(0, 2, 5, 3, 1, 4, 6).reshape(BLOCK, PADDED)
    return block
