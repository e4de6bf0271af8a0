"""The kernel that rotates, quantises and lays out Q, K and V, a block of rows at a time."""

from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl

from attncc.driver.unscheduled import unscheduled
from attncc.library.kernels import pieces, tiles
from attncc.library.kernels.arguments import (
    SCALED_ROWS,
    Constant,
    Scalars,
    Tensors,
    Trio,
    Value,
    Work,
    helper,
    unrolled,
)
from attncc.library.kernels.sequences import MOST_PAGED_KEYS, span

_LARGEST = tl.constexpr(448.0)
_LEAST_PEAK = tl.constexpr(2.0**-118)
"""Stands in for a smaller peak, such as that of a block of zeros, so that its inverse is finite."""

_MOST_ROTATED = tl.constexpr(128)
"""Wider heads are rotated by halves."""


class Share(NamedTuple):
    """The programs that work on one tensor."""

    first: Value
    programs: Value
    heads: Value
    blocks: Value
    """Of each head."""


@dataclass(frozen=True)
class PrepassTiling:
    """The constants of a compilation."""

    head_dim: int
    value_dim: int
    depth: int
    """Of the rows that are written for Q and K."""
    rotated: bool
    page_size: int | None


@helper
def _signed_hadamard(SIZE: Constant) -> Value:
    """Sylvester's matrix, whose sign is the parity of the bits that its indices share, with rows negated by a hash."""
    i, j = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    noise = (i + 1) * 0x2C1B3C6D
    signs = tl.where((noise ^ (noise >> 15)) * 0x297A2D39 < 0, -1.0, 1.0)
    shared = i & j
    return tl.where(((0x6996 >> ((shared ^ (shared >> 4)) & 15)) & 1) != 0, -signs, signs)


@helper
def _sequence_of(block: Value, offsets: Value, sequences: Value, capacity: Value) -> Value:
    """The last packed sequence that begins no later than this block."""
    low, high = 0, sequences - 1
    while low < high:
        middle = (low + high + 1) // 2
        has_begun = tiles.first_block(tl.load(offsets + middle), middle, capacity) <= block
        low, high = tl.where(has_begun, middle, low), tl.where(has_begun, high, middle - 1)
    return low


@helper
def _source_of(INDEX: Constant, block: Value, t: Tensors, offsets: Trio, n: Scalars, W: Value) -> Work:
    """The rows that go into a block of the target. Both spans of the result are those of the one input."""
    if offsets is None:
        work = tiles.locate(t, n, 0)
        b, start, length = work.b, 0, work.q_len if INDEX == 0 else work.kv_len
    else:
        tokens = n.q_len if INDEX == 0 else n.kv_len
        capacity = n.kv_len if INDEX > 0 and W.page_size is not None else None
        b = _sequence_of(block, offsets[INDEX], n.batch, capacity)
        start, length = span(offsets[INDEX], b, n.batch, tokens if capacity is None else MOST_PAGED_KEYS)
        length = tl.where(b < n.batch, tl.minimum(length, tokens), 0)
        block -= tiles.first_block(start, b, capacity)
    return Work(b, block * SCALED_ROWS, start, length, start, length)


@helper
def _load_block(INDEX: Constant, WIDTH: Constant, t: Tensors, n: Scalars, work: Work, h: Value, W: Value) -> Value:
    """Rows outside the sequence, which may be NaN, become zeros."""
    rows, columns = work.first_row + tl.arange(0, SCALED_ROWS), tl.arange(0, WIDTH)[None, :]
    present, b = (rows >= 0) & (rows < work.q_len), work.b
    if INDEX > 0 and W.page_size is not None:
        b, rows = tiles.page_of(t, n, work, rows, W.page_size), rows % W.page_size
    else:
        rows += work.q_start
    starts = tiles.address((t.q, t.k, t.v)[INDEX], (n.q, n.k, n.v)[INDEX], b, h, rows)
    return tl.load(
        starts[:, None] + columns, present[:, None] & (columns < (W.value_dim if INDEX == 2 else W.head_dim)), 0.0
    )


@helper
def _convert(INDEX: Constant, t: Tensors, offsets: Trio, target: Value, n: Scalars, share: Share, W: Value) -> None:
    WIDTH: Constant = pieces.padded(W.value_dim) if INDEX == 2 else W.depth
    SIZE: Constant = min(WIDTH, _MOST_ROTATED) if INDEX < 2 and W.rotated else 1
    entry, total = tiles.program(n.grid, 2), share.heads * share.blocks
    rotation = _signed_hadamard(SIZE).to((t.q, t.k, t.v)[INDEX].dtype.element_ty) if SIZE > 1 else None
    # Pipelining the loads would leave room for fewer programs, and takes a fifth longer.
    for place in tl.range(tiles.program(n.grid, 0) - share.first, total, share.programs, num_stages=1):  # pyright: ignore[reportGeneralTypeIssues]
        h, index = place % share.heads, place // share.heads  # heads often lie side by side in memory
        x = _load_block(INDEX, WIDTH, t, n, _source_of(INDEX, index, t, offsets, n, W), h, W)
        block = (entry.to(tl.int64) * share.heads + h) * share.blocks + index
        if rotation is not None:  # the products are exact, and the scale gives the rows their lengths back
            x = tl.dot(x.reshape(x.numel // SIZE, SIZE), rotation).reshape(x.shape)
        if t.scales[INDEX] is not None:
            peak = tl.maximum(tl.max(tl.abs(x)).to(tl.float32), _LEAST_PEAK)
            tl.store(t.scales[INDEX] + block, peak * (SIZE**-0.5 / _LARGEST))
            x = (x * (_LARGEST / peak)).to(tl.float8e4nv)
        if INDEX == 2:
            x = x.reshape(SCALED_ROWS // 16, 2, 4, 2, WIDTH).permute(4, 0, 2, 1, 3).reshape(WIDTH, SCALED_ROWS)
        within = tl.arange(0, x.shape[0])[:, None] * x.shape[1] + tl.arange(0, x.shape[1])[None, :]
        tl.store(target + block * x.numel + within, x)


@unscheduled(warps=8, do_not_specialize=["n", "shares"])
def quantise(t: Tensors, offsets: Trio, targets: Trio, n: Scalars, shares: Trio, W: Constant) -> None:
    """Fill the `targets` that are given. An input with no place in `t.scales` is FP8 already, and is only copied.

    The grid is (programs of all shares, 1, batch). V is written as `tiles.load_laid_out` reads it. A packed batch has
    `offsets`, and is written as one entry, in which `tiles.first_block` finds its sequences.
    """
    for index in unrolled(3):
        if targets[index] is not None:
            place = tiles.program(n.grid, 0) - shares[index].first
            if (place >= 0) & (place < shares[index].programs):
                _convert(index, t, offsets, targets[index], n, shares[index], W)
