"""The small kernels that read offsets, lengths, pages and indices. A wrong one stops them with a message."""

from typing import NamedTuple

import triton.language as tl

from attncc.driver.unscheduled import unscheduled
from attncc.library.kernels import tiles
from attncc.library.kernels.arguments import MOST_SPLITS, Constant, Scalars, Shares, Value, helper, unrolled

_SCANNED, _CHECKED = tl.constexpr(256), tl.constexpr(2048)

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


class Stacking(NamedTuple):
    """How the tiles of a packed batch are counted, where their rows are stacks of heads."""

    stacked: Value
    few: Value
    """A sequence of at most so many queries is split, once it has keys for two `share`s."""
    share: Value
    shares: Value
    """How many there is room for. A sequence's own begin at that of its first key."""


@helper
def _programs(q_len: Value, kv_start: Value, kv_len: Value, stacking: Stacking, ROWS: Constant) -> Value:
    """The tiles of a sequence, and the splits of each."""
    if stacking is None:
        count, splits = tl.cdiv(q_len, ROWS), 1
    else:
        count, splits = tl.cdiv(q_len * stacking.stacked, ROWS), tl.minimum(kv_len // stacking.share, MOST_SPLITS)
        has_room = kv_start // stacking.share + splits <= stacking.shares  # always, unless sequences share pages
        splits = tl.where((q_len <= stacking.few) & has_room, tl.maximum(splits, 1), 1)
    return count, splits


@helper
def _priority(q_len: Value, kv_len: Value, stacking: Stacking) -> Value:
    """Long programs go first. Where prefills and decodes mix, a causal mask shortens only the first.

    A chunk of a prefill counts double. It has no short programs to end with, and leaves the memory idle if it is last.
    """
    priority = kv_len
    if stacking is not None:
        is_chunk = (q_len > stacking.few) & (q_len <= kv_len // 4)
        priority = tl.where(is_chunk, kv_len, (kv_len - tl.minimum(q_len, kv_len) // 2) // 2)
    return priority


@helper
def _slots_before(q_start: Value, kv_start: Value, stacking: Stacking, ROWS: Constant) -> Value:
    """At most how many programs the sequences before these starts have, apart from one each."""
    if stacking is None:
        slots = q_start // ROWS
    else:
        shares = tl.minimum(kv_start // stacking.share, stacking.shares)
        slots = q_start * stacking.stacked // ROWS + shares * tl.cdiv(stacking.few * stacking.stacked, ROWS)
    return slots


@helper
def _store_fields(table: Value, row: Value, fields: Value, mask: Value) -> None:
    for field in unrolled(len(fields)):
        tl.store(table + row * len(fields) + field, fields[field], mask)


@unscheduled(warps=4, do_not_specialize=["sizes", "stacking"])
def order_work(
    work: Value, shares: Shares, q_offsets: Value, kv_offsets: Value, sizes: Value, stacking: Stacking, ROWS: Constant
) -> None:
    """Write a `Work` for each tile of one sequence, and after all the slots, the number of the sequence's first.

    Programs run from the last slot down. Neighbouring sequences share a range of slots that is sure to be long enough,
    and there they are sorted by `_priority`. The tokens outside every sequence count as two more, which have no keys,
    so that their output is 0. With `stacking`, a `first_row` counts the rows of stacks.
    """
    sequences, slots, queries, keys, longest = sizes
    b, lanes = tl.program_id(0) - 1, tl.arange(0, _SCANNED)
    in_order = _is_in_order(q_offsets, b, sequences, queries) & _is_in_order(kv_offsets, b, sequences, keys)
    tl.device_assert(in_order, "attncc: offsets must not fall, and must lie between 0 and the number of tokens")
    q_start, q_len = span(q_offsets, b, sequences, queries)
    kv_start, kv_len = _keys_of(kv_offsets, b, sequences, keys)
    before = tl.program_id(0) // SORTED_TOGETHER * SORTED_TOGETHER
    starts = span(q_offsets, before - 1, sequences, queries)[0], span(kv_offsets, before - 1, sequences, keys)[0]
    ahead, priority = _slots_before(starts[0], starts[1], stacking, ROWS) + before, _priority(q_len, kv_len, stacking)
    for first in range(before - 1, tl.minimum(before - 1 + SORTED_TOGETHER, sequences + 1), _SCANNED):
        other = first + lanes
        other_queries = span(q_offsets, other, sequences, queries)[1]
        other_start, other_keys = _keys_of(kv_offsets, other, sequences, keys)
        other_priority = _priority(other_queries, other_keys, stacking)
        earlier = (other_priority > priority) | ((other_priority == priority) & (other < b))
        other_tiles, other_splits = _programs(other_queries, other_start, other_keys, stacking, ROWS)
        ahead += tl.sum(tl.where(earlier, other_tiles * other_splits, 0))
    count, splits = _programs(q_len, kv_start, kv_len, stacking, ROWS)
    first_slot, first_share = slots - ahead - count * splits, 0 if shares is None else kv_start // stacking.share
    tl.store(work + slots * tiles.WORK_FIELDS + b, first_slot, (b >= 0) & (b < sequences))
    for first in range(0, count * splits, _SCANNED):
        own = first + lanes
        slot, is_own = first_slot + own, (own < count * splits) & (first_slot + own >= 0)
        fields = tl.maximum(b, 0), own // splits * ROWS, q_start, q_len, kv_start, tl.minimum(kv_len, longest)
        _store_fields(work, slot, fields, is_own)
        if shares is not None:
            _store_fields(shares.of_work, slot, (own % splits, splits, first_share), is_own)
            tl.store(shares.slots + first_share + own, slot + 1, is_own & (own < splits) & (splits > 1))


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


@unscheduled(warps=8, do_not_specialize=["n"])
def check_indices(kv_indices: Value, kv_lengths: Value, n: Scalars) -> None:
    """A program checks the `kv_indices` of one query. The grid is (queries, heads, batch)."""
    q_idx, h, b = tiles.program(n.grid, 0), tiles.program(n.grid, 1), tiles.program(n.grid, 2)
    own, kv_len = tiles.indices_of(kv_indices, n.kv_indices, b, h, q_idx), n.kv_len
    if kv_lengths is not None:
        kv_len = tl.load(kv_lengths + b)
    for first in range(0, n.count, _CHECKED):
        entries = first + tl.arange(0, _CHECKED)
        keys = tl.load(own + entries, entries < n.count, -1)
        tl.device_assert((keys >= -1) & (keys < kv_len), "attncc: `kv_indices` names a key that its sequence lacks")
