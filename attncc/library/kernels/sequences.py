"""The small kernels that read the offsets, lengths and pages of sequences. A wrong one stops them with a message."""

import triton.language as tl

from attncc.driver.unscheduled import unscheduled
from attncc.library.kernels import tiles
from attncc.library.kernels.arguments import Constant, Scalars, Value, helper, unrolled

_SCANNED = tl.constexpr(256)

MOST_PAGED_KEYS = tl.constexpr(2**31 - 1)
"""The offsets of paged keys give only lengths, so no tensor bounds them."""

SORTED_TOGETHER = tl.constexpr(1024)
"""How many neighbouring sequences are sorted by length. A fixed number keeps the time linear in the batch."""


@helper
def span(offsets: Value, sequence: Value, sequences: Value, total: Value) -> Value:
    """The start and length of a packed sequence, clamped so that wrong offsets cannot lead outside the tensors.

    Numbers -1 and `sequences` stand for the tokens before the first sequence and after the last.
    """
    start = tl.where(sequence < 0, 0, tl.load(offsets + sequence, (sequence >= 0) & (sequence <= sequences), total))
    start = tl.minimum(tl.maximum(start, 0), total).to(tl.int32)
    end = tl.minimum(tl.maximum(tl.load(offsets + sequence + 1, sequence < sequences, total), start), total)
    return start, end.to(tl.int32) - start


@helper
def _keys_of(offsets: Value, sequence: Value, sequences: Value, total: Value) -> Value:
    start, length = span(offsets, sequence, sequences, total)
    return start, tl.where((sequence >= 0) & (sequence < sequences), length, 0)


@helper
def _is_in_order(offsets: Value, sequence: Value, sequences: Value, total: Value) -> Value:
    start = tl.load(offsets + sequence, sequence >= 0, 0)
    return start <= tl.load(offsets + sequence + 1, sequence < sequences, total)


@unscheduled(warps=4, do_not_specialize=["sizes"])
def order_work(work: Value, q_offsets: Value, kv_offsets: Value, sizes: Value, ROWS: Constant) -> None:
    """Write a `Work` for each tile of one sequence, and after all the slots, the number of the sequence's first.

    Programs run from the last slot down. Neighbouring sequences share a range of slots that is sure to be long enough,
    and there the one with most keys comes first. The tokens outside every sequence count as two more, which have no
    keys, so that their output is 0.
    """
    sequences, slots, queries, keys, longest = sizes
    b, lanes = tl.program_id(0) - 1, tl.arange(0, _SCANNED)
    in_order = _is_in_order(q_offsets, b, sequences, queries) & _is_in_order(kv_offsets, b, sequences, keys)
    tl.device_assert(in_order, "attncc: offsets must not fall, and must lie between 0 and the number of tokens")
    q_start, q_len = span(q_offsets, b, sequences, queries)
    kv_start, kv_len = _keys_of(kv_offsets, b, sequences, keys)

    before = tl.program_id(0) // SORTED_TOGETHER * SORTED_TOGETHER
    ahead = span(q_offsets, before - 1, sequences, queries)[0] // ROWS + before
    for first in range(before - 1, tl.minimum(before - 1 + SORTED_TOGETHER, sequences + 1), _SCANNED):
        other = first + lanes
        other_queries = span(q_offsets, other, sequences, queries)[1]
        other_keys = _keys_of(kv_offsets, other, sequences, keys)[1]
        earlier = (other_keys > kv_len) | ((other_keys == kv_len) & (other < b))
        ahead += tl.sum(tl.where(earlier, tl.cdiv(other_queries, ROWS), 0))

    count = tl.cdiv(q_len, ROWS)
    first_slot = slots - ahead - count
    tl.store(work + slots * tiles.WORK_FIELDS + b, first_slot, (b >= 0) & (b < sequences))
    for first in range(0, count, _SCANNED):
        tile = first + lanes
        slot = first_slot + tile
        fields = tl.maximum(b, 0), tile * ROWS, q_start, q_len, kv_start, tl.minimum(kv_len, longest)
        for field in unrolled(tiles.WORK_FIELDS):
            tl.store(work + slot * tiles.WORK_FIELDS + field, fields[field], (tile < count) & (slot >= 0))


@unscheduled(warps=1, do_not_specialize=["n", "longest", "page_size"])
def check_sequence(
    kv_lengths: Value,
    page_table: Value,
    q_offsets: Value,
    kv_offsets: Value,
    n: Scalars,
    longest: Value,
    page_size: Value,
) -> None:
    """A program checks one sequence: its queries and keys against the `longest`, and the pages that it uses."""
    b, q_len, kv_len = tl.program_id(0), n.q_len, n.kv_len
    if kv_lengths is not None:
        kv_len = tl.load(kv_lengths + b)
    if q_offsets is not None:
        q_len = tl.load(q_offsets + b + 1) - tl.load(q_offsets + b)
        kv_len = tl.load(kv_offsets + b + 1) - tl.load(kv_offsets + b)
    tl.device_assert((kv_len >= 0) & (kv_len <= n.kv_len), "attncc: a length is negative, or more than the cache holds")
    fits = (q_len <= longest[0]) & (kv_len <= longest[1])
    tl.device_assert(fits, "attncc: a sequence is longer than a tensor that a mod indexes by position")
    if page_table is not None:
        seen = 0 if n.before is None else tl.maximum(kv_len - q_len - n.before, 0).to(tl.int32)
        end = tl.cdiv(tl.minimum(kv_len, n.kv_len), page_size).to(tl.int32)
        for first in range(seen // page_size, end, _SCANNED):
            entries = first + tl.arange(0, _SCANNED)
            pages = tl.load(page_table + b.to(tl.int64) * n.table_stride + entries, entries < end, 0)
            tl.device_assert((pages >= 0) & (pages < n.pages), "attncc: `page_table` names a page outside the pool")
