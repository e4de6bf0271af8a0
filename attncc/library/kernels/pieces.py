"""Tiles whose head dim lies in one or two pieces, each a power of 2 wide. A width of 96 is then 64 and 32, not 128.

Such a tile is a tuple. `CUT` says whether two pieces are allowed. Spare columns are zeros.
"""

import triton.language as tl

from attncc.library.kernels.arguments import Constant, Strides, Value, helper, in_python, unrolled

_NARROWEST_CUT = 64
"""Narrower tiles keep the tensor cores waiting for other work anyway."""


WIDEST = 256
"""Beyond so many columns a sum is wide: two consumers share it, and a tile has 64 rows."""

_WIDEST_REST = 64
"""Of the second piece of a wide tile. With more, one consumer could not hold a sum of both."""


@in_python
def padded(head_dim: int) -> int:
    """The width of a tile in one piece."""
    return max(1 << (head_dim - 1).bit_length(), 16)


@in_python
def width(head_dim: int, cut: bool, index: int) -> int:
    """Of a piece, or 0 if there is none of that index."""
    half = padded(head_dim) // 2
    rest, most = padded(head_dim - half), half // 2 if head_dim <= WIDEST else _WIDEST_REST
    if cut and head_dim > _NARROWEST_CUT and rest <= most:
        return (half, rest)[index]
    return (padded(head_dim), 0)[index]


@in_python
def columns(head_dim: int, cut: bool) -> int:
    """Of all the pieces."""
    return width(head_dim, cut, 0) + width(head_dim, cut, 1)


@in_python
def count(head_dim: int, cut: bool) -> int:
    return 2 if width(head_dim, cut, 1) else 1


@helper
def describe(start: Value, strides: Strides, length: Value, ROWS: Constant, DIM: Constant, WIDTH: Constant) -> Value:
    """A descriptor that ends with the sequence, since what lies beyond may be NaN, or another sequence's output."""
    return tl.make_tensor_descriptor(start, [length, DIM], [strides.row, 1], [ROWS, WIDTH])  # pyright: ignore[reportArgumentType]


@helper
def load(
    start: Value, strides: Strides, length: Value, row: Value, ROWS: Constant, DIM: Constant, CUT: Constant
) -> Value:
    """The tile that begins at `row` of a sequence."""
    tile = ()
    for i in unrolled(count(DIM, CUT)):
        tile += (describe(start, strides, length, ROWS, DIM, width(DIM, CUT, i)).load([row, i * width(DIM, CUT, 0)]),)
    return tile


@helper
def store(
    start: Value, strides: Strides, length: Value, row: Value, tile: Value, DIM: Constant, ADDS: Constant = False
) -> None:
    for i in unrolled(len(tile)):
        descriptor = describe(start, strides, length, tile[i].shape[0], DIM, tile[i].shape[1])
        if ADDS:
            descriptor.atomic_add([row, i * tile[0].shape[1]], tile[i])
        else:
            descriptor.store([row, i * tile[0].shape[1]], tile[i].to(descriptor.dtype))


@helper
def _columns_of(DIM: Constant, CUT: Constant, INDEX: Constant) -> Value:
    return INDEX * width(DIM, CUT, 0) + tl.arange(0, width(DIM, CUT, INDEX))[None, :]


@helper
def gather(starts: Value, present: Value, DIM: Constant, CUT: Constant) -> Value:
    """The tile whose rows begin at the pointers `starts`, with zeros for those that are not `present`."""
    tile = ()
    for i in unrolled(count(DIM, CUT)):
        own = _columns_of(DIM, CUT, i)
        tile += (tl.load(starts[:, None] + own, present[:, None] & (own < DIM), 0.0),)
    return tile


@helper
def scatter(starts: Value, present: Value, tile: Value, DIM: Constant, CUT: Constant, ADDS: Constant = False) -> None:
    """The reverse of `gather`."""
    for i in unrolled(len(tile)):
        own = _columns_of(DIM, CUT, i)
        if ADDS:
            tl.atomic_add(starts[:, None] + own, tile[i], present[:, None] & (own < DIM), sem="relaxed")
        else:
            tl.store(starts[:, None] + own, tile[i], present[:, None] & (own < DIM))


@helper
def zeros(ROWS: Constant, DIM: Constant, CUT: Constant) -> Value:
    tile = ()
    for i in unrolled(count(DIM, CUT)):
        tile += (tl.full([ROWS, width(DIM, CUT, i)], 0.0, tl.float32),)
    return tile


@helper
def times(tile: Value, factor: Value) -> Value:
    scaled = ()
    for i in unrolled(len(tile)):
        scaled += (tile[i] * factor,)
    return scaled


@helper
def inner_products(a: Value, b: Value, total: Value = None) -> Value:
    """`a @ b.T`, which is in one piece, added to any `total`."""
    for i in unrolled(len(a)):
        total = tl.dot(a[i], b[i].T, total)
    return total


@helper
def add_weighted(total: Value, weights: Value, tile: Value) -> Value:
    """`total + weights @ tile`. The weights are in one piece."""
    added = ()
    for i in unrolled(len(tile)):
        added += (tl.dot(weights, tile[i], total[i]),)
    return added
