"""Which tiles a program works on, and how it loads them."""

import triton.language as tl

from attncc.library.kernels import pieces
from attncc.library.kernels.arguments import (
    LONGEST,
    SCALED_ROWS,
    WHOLE,
    Constant,
    Scalars,
    Strides,
    Tensors,
    Value,
    Work,
    helper,
)
from attncc.library.kernels.pieces import padded

WORK_FIELDS = tl.constexpr(len(Work._fields))


@helper
def program(grid: Value, AXIS: Constant) -> Value:
    """The program's number along an axis. CUDA's second and third axes are short, so a `grid` may lie on the first."""
    if grid is None:
        index = tl.program_id(AXIS)
    elif AXIS == 0:
        index = tl.program_id(0) % grid[0]
    elif AXIS == 1:
        index = tl.program_id(0) // grid[0] % grid[1]
    else:
        index = tl.program_id(0) // grid[0] // grid[1]
    return index


@helper
def _load_position(pointer: Value) -> Value:
    """Clamped, which shows the compiler that arithmetic on it cannot wrap around."""
    return tl.minimum(tl.maximum(tl.load(pointer), 0), LONGEST)


@helper
def work_in(table: Value, slot: Value) -> Work:
    entry = table + slot * WORK_FIELDS
    b, first_row = tl.load(entry), _load_position(entry + 1)
    q_start, q_len = tl.load(entry + 2), _load_position(entry + 3)
    return Work(b, first_row, q_start, q_len, tl.load(entry + 4), _load_position(entry + 5))


@helper
def locate(t: Tensors, n: Scalars, first_row: Value) -> Work:
    """A packed batch has a table of work. Otherwise the grid's last axis is the batch."""
    if t.work is not None:
        b, first_row, q_start, q_len, kv_start, kv_len = work_in(t.work, program(n.grid, 0))
    else:
        b, q_start, q_len, kv_start, kv_len = program(n.grid, 2), 0, n.q_len, 0, n.kv_len
        if t.kv_lengths is not None:  # another kernel reports a wrong length
            kv_len = tl.maximum(tl.minimum(tl.load(t.kv_lengths + b), kv_len), 0).to(tl.int32)
    return Work(b, first_row, q_start, q_len, kv_start, kv_len)


@helper
def has_own_block(t: Value, work: Work) -> Value:
    """Of scales or statistics. Packed tokens outside every sequence have none, and one without keys needs none."""
    return True if t.work is None else work.kv_len > 0


@helper
def first_block(start: Value, b: Value, capacity: Value) -> Value:
    """Where FP8's pre-pass puts a packed sequence, each of which begins a block. A `capacity` is that of paged keys."""
    return start // SCALED_ROWS + b if capacity is None else b * tl.cdiv(capacity, SCALED_ROWS)


@helper
def as_read(t: Tensors, n: Scalars, work: Work) -> Work:
    """The same work, with the starts of the inputs that the attention kernel reads."""
    if t.work is not None and t.scales is not None:
        q_start = first_block(work.q_start, work.b, None) * SCALED_ROWS
        kv_start = first_block(work.kv_start, work.b, None if t.page_table is None else n.kv_len) * SCALED_ROWS
        work = Work(work.b, work.first_row, q_start, work.q_len, kv_start, work.kv_len)
    return work


@helper
def in_band(n: Scalars, work: Work, q_idx: Value, kv_idx: Value) -> Value:
    """Whether a key exists, and is within `before` and `after` of the query. The last query faces the last key."""
    position = q_idx + (work.kv_len - work.q_len)
    keep = kv_idx < (work.kv_len if n.after is None else tl.minimum(position + (n.after + 1), work.kv_len))
    if n.before is not None:
        keep &= kv_idx >= position - n.before
    return keep


@helper
def band_of_tile(n: Scalars, work: Work, queries: Value, KEYS: Constant) -> Value:
    """The range of keys that a tile of so many queries may see. It starts at a multiple of `KEYS`."""
    position, first, end = work.first_row + (work.kv_len - work.q_len), 0, work.kv_len
    if n.before is not None:
        first = tl.maximum(position - n.before, 0) // KEYS * KEYS
    if n.after is not None:
        end = tl.minimum(position + queries + n.after, end)
    return first, end


@helper
def list_row(t: Tensors, n: Scalars, work: Work, h: Value, ROWS: Constant) -> Value:
    block = work.first_row // ROWS if t.work is None else program(n.grid, 0)
    return work.b.to(tl.int64) * n.lists.batch_stride + (h // n.lists.group).to(tl.int64) * n.lists.head_stride + block


@helper
def listed_range(t: Tensors, n: Scalars, work: Work, h: Value, HELD: Constant, LISTED: Constant) -> Value:
    """A program's row of the lists, how many of its blocks are whole, and how many positions they all have."""
    row = list_row(t, n, work, h, HELD)
    whole_count = tl.load(t.lists.whole_counts + row)
    return row, whole_count, (whole_count + tl.load(t.lists.cut_counts + row)) * LISTED


@helper
def _listed_entry(t: Tensors, n: Scalars, row: Value, index: Value, whole_count: Value) -> Value:
    """The entry at an index of the two lists, the whole blocks coming first."""
    whole, rest = index < whole_count, index - whole_count
    slot = tl.minimum(rest, n.lists.cut_width - 1)
    whole_block = tl.load(t.lists.whole + row * n.lists.whole_width + index, whole, 0)
    first = tl.load(t.lists.starts + row) if isinstance(t.lists.starts, tl.tensor) else row * n.lists.cut_width
    cut_block = tl.load(t.lists.cut + first + slot, ~whole, 0) + (rest - slot)
    return tl.where(whole, whole_block | WHOLE, cut_block)


@helper
def listed_start(
    t: Tensors, n: Scalars, row: Value, whole_count: Value, count: Value, LISTED: Constant, STEP: Constant
) -> Value:
    """The multiple of `STEP` that comes after `count` listed positions, and whether its block is whole."""
    entry = _listed_entry(t, n, row, count // LISTED, whole_count)
    tile = (entry & (WHOLE - 1)) * (LISTED // STEP) + count % LISTED // STEP
    return tl.minimum(tl.maximum(tile, 0), LONGEST // STEP) * STEP, (entry & WHOLE) != 0


@helper
def listed_before(
    t: Tensors, n: Scalars, row: Value, listed: Value, position: Value, LISTED: Constant, STEP: Constant
) -> Value:
    """How many of the `listed` positions of a sorted list lie in steps that start before `position`."""
    low, high = 0, listed // STEP
    while low < high:
        middle = (low + high) // 2
        start, _ = listed_start(t, n, row, 0, middle * STEP, LISTED, STEP)
        low, high = tl.where(start < position, middle + 1, low), tl.where(start < position, high, middle)
    return low * STEP


@helper
def _aligned(stride: Value) -> Value:
    return tl.multiple_of(stride.to(tl.int64), 8)


@helper
def address(x: Value, strides: Strides, b: Value, h: Value, row: Value) -> Value:
    """Where a row of Q, K, V or the output starts."""
    return x + (b * _aligned(strides.batch) + h * _aligned(strides.head) + row * _aligned(strides.row))


@helper
def page_of(t: Tensors, n: Scalars, work: Work, key: Value, PAGE: Constant) -> Value:
    """Clamped, so that a wrong table cannot lead outside the pool. Another kernel reports it."""
    page = tl.load(t.page_table + work.b.to(tl.int64) * n.table_stride + key // PAGE, key < work.kv_len, 0)
    return tl.maximum(tl.minimum(page, n.pages - 1), 0)


@helper
def indices_of(kv_indices: Value, strides: Strides, b: Value, h: Value, q_idx: Value) -> Value:
    return kv_indices + (
        b.to(tl.int64) * strides.batch + h.to(tl.int64) * strides.head + q_idx.to(tl.int64) * strides.row
    )


@helper
def chosen_keys(t: Tensors, n: Scalars, work: Work, h: Value, first: Value, KEYS: Constant) -> Value:
    """A query's `kv_indices` from entry `first` on. Those that it does not see become the end of the sequence.

    So does a wrong one, which another kernel reports.
    """
    entries = first + tl.arange(0, KEYS)
    keys = tl.load(indices_of(t.kv_indices, n.kv_indices, work.b, h, work.first_row) + entries, entries < n.count, -1)
    keys = tl.where(keys < 0, work.kv_len, tl.minimum(keys, work.kv_len)).to(tl.int32)
    if n.before is not None:  # the pages before a window may be anything
        keys = tl.where(in_band(n, work, work.first_row, keys), keys, work.kv_len)
    return keys


@helper
def address_of_keys(
    x: Value, strides: Strides, t: Tensors, n: Scalars, work: Work, h: Value, keys: Value, T: Value
) -> Value:
    """Where some rows of K or V start, or of their gradients."""
    if T.page_size is None:
        starts = address(x, strides, work.b, h, keys)
    else:
        starts = address(x, strides, page_of(t, n, work, keys, T.page_size), h, keys % T.page_size)
    return starts


@helper
def load_keys(
    x: Value, strides: Strides, DIM: Constant, t: Tensors, n: Scalars, work: Work, h: Value, start: Value, T: Value
) -> Value:
    """The tile of K or V that begins at key `start`, as `pieces`, with zeros past the end of the sequence.

    With `kv_indices`, `start` counts their entries.
    """
    if t.kv_indices is not None:
        keys = chosen_keys(t, n, work, h, start, T.keys)
        tile = pieces.gather(address_of_keys(x, strides, t, n, work, h, keys, T), keys < work.kv_len, DIM, T.cut)
    elif T.page_size is None:
        sequence = address(x, strides, work.b, h, work.kv_start)
        tile = pieces.load(sequence, strides, work.kv_len, start, T.keys, DIM, T.cut)
    elif T.page_size % T.keys == 0:
        first = address(x, strides, page_of(t, n, work, start, T.page_size), h, start % T.page_size)
        tile = pieces.load(first, strides, tl.minimum(work.kv_len - start, T.keys), 0, T.keys, DIM, T.cut)
    else:
        keys = start + tl.arange(0, T.keys)
        tile = pieces.gather(address_of_keys(x, strides, t, n, work, h, keys, T), keys < work.kv_len, DIM, T.cut)
    return tile


@helper
def load_laid_out(t: Tensors, n: Scalars, work: Work, h: Value, start: Value, T: Value) -> Value:
    """The tile of V that begins at key `start`. Each block is stored transposed, with each 16 keys interleaved."""
    DIM: Constant = padded(T.value_dim)
    shape = [n.blocks * DIM, SCALED_ROWS]
    blocks = tl.make_tensor_descriptor(address(t.v, n.v, work.b, h, 0), shape, [SCALED_ROWS, 1], [DIM, T.keys])  # pyright: ignore[reportArgumentType]
    stored = blocks.load([(work.kv_start + start) // SCALED_ROWS * DIM, start % SCALED_ROWS])
    return (stored.reshape(DIM, T.keys // 16, 4, 2, 2).permute(1, 3, 2, 4, 0).reshape(T.keys, DIM),)


@helper
def scale_of(scales: Value, strides: Strides, b: Value, h: Value, row: Value, present: Value) -> Value:
    """The scale of a row of an FP8 input, or 1 if that is not `present`. The plan checks that 32 bits reach it."""
    head = scales + (b * strides.batch + h * strides.head)
    return tl.load(head + row // SCALED_ROWS * strides.row, present, 1.0)
