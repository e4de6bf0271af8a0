"""The bits of the blocks that a mask cuts: a search writes them, and the forward pass applies them.

A row of a block has four words. Each holds the keys that one thread has of that row of scores on sm90, in order, so
that a single instruction can turn many bits into predicates.

A list has room for the bits of its first and its last few blocks, which is where a mask cuts a long run.
"""

import triton.language as tl

from attncc.library.kernels.arguments import Constant, Scalars, Tensors, Value, Work, helper, unrolled

SIDE = tl.constexpr(128)
"""The rows of a block, and its keys."""

_ROW_WORDS = tl.constexpr(4)
WORDS = tl.constexpr(SIDE.value * _ROW_WORDS.value)
"""Of a block."""

_THREADS, _PARTS = tl.constexpr(256), tl.constexpr(8)
"""The threads of a search, and the parts in which they go through the rows of a block."""


@helper
def address(t: Tensors, n: Scalars, row: Value, index: Value) -> Value:
    """The words of a list's entry. Later entries take turns in the second half of the room, then a power of 2."""
    half = n.lists.bits_width >> 1
    slot = tl.where(index < n.lists.bits_width, index, half + (index & (half - 1)))
    return t.lists.bits + (row * n.lists.bits_width + slot) * WORDS


@helper
def _position(index: Value, length: Value) -> Value:
    """Past the end of a sequence its last position stands in, which changes neither what is kept nor what is hidden."""
    return tl.maximum(tl.minimum(index, length - 1), 0)  # which LLVM then divides without a sign


@helper
def evaluate(work: Work, h: Value, block: Value, captured: Value, mask_mod: Value) -> Value:
    """The bytes of a block, in parts. A thread has one byte of each part, so it has the same 8 keys in 8 rows."""
    thread, parts = tl.arange(0, _THREADS), ()
    first_key = block * SIDE + (thread & 3) * 32 + (thread >> 2 & 3) * 2
    for part in unrolled(_PARTS):
        q_idx = _position(work.first_row + part * (SIDE // _PARTS) + (thread >> 4), work.q_len)
        byte = tl.full([_THREADS], 0.0, tl.float32)  # a float, since the comparisons keep the integer units busy
        for bit in unrolled(8):
            kv_idx = _position(first_key + (bit // 2 * 8 + bit % 2), work.kv_len)
            byte = tl.where(mask_mod(work.b, h, q_idx, kv_idx, captured), byte + 2**bit, byte)
        parts += (byte.to(tl.int32),)
    return parts


@helper
def store(words: Value, parts: Value) -> None:
    first = words.to(tl.pointer_type(tl.int8)) + tl.arange(0, _THREADS)
    for part in unrolled(_PARTS):
        tl.store(first + part * _THREADS, parts[part].to(tl.int8))


@helper
def _word(starts: Value, start: Value, KEYS: Constant) -> Value:
    word = tl.load(starts)
    return (word if KEYS == SIDE else word >> (start % SIDE // _ROW_WORDS))[:, None]


@helper
def of_step(t: Tensors, n: Scalars, row: Value, start: Value, end: Value, KEYS: Constant) -> Value:
    """Whether a step has bits, if its block is cut, and their mask. `start` and `end` count listed keys."""
    index, half = start // SIDE, n.lists.bits_width >> 1
    is_among_last = end // SIDE - index <= n.lists.bits_width - half
    has_bits = ((index < half) | is_among_last) & (index < n.lists.cut_width)
    rows, key = address(t, n, row, index) + tl.arange(0, SIDE) * _ROW_WORDS, tl.arange(0, KEYS)[None, :]
    low = tl.where((key & 2) == 0, _word(rows, start, KEYS), _word(rows + 1, start, KEYS))
    high = tl.where((key & 2) == 0, _word(rows + 2, start, KEYS), _word(rows + 3, start, KEYS))
    return has_bits, (tl.where((key & 4) == 0, low, high) & (1 << ((key >> 3) * 2 + (key & 1)))) != 0
