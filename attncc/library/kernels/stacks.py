"""Tiles whose rows are stacks: for one query after another, the heads that share its keys."""

import triton.language as tl

from attncc.library.kernels import tiles
from attncc.library.kernels.arguments import MOST_SPLITS, Constant, Scalars, Shares, Tensors, Value, Work, helper

SHARE_FIELDS = tl.constexpr(3)
"""Of a row of `Shares.of_work`."""


@helper
def locate(t: Tensors, n: Scalars, first_row: Value) -> Value:
    """The work, whose `first_row` is a query, and the tile's first row among those of all the stacks."""
    work = tiles.locate(t, n, first_row)
    return Work(work.b, work.first_row // n.stacked, work.q_start, work.q_len, work.kv_start, work.kv_len), work.first_row


@helper
def rows_of(t: Tensors, n: Scalars, work: Work, first_row: Value, ROWS: Constant) -> Value:
    """The first head of a stack. Then for each row its head, its query, and whether it exists.

    One that does not has the indices of one that does.
    """
    rows = first_row + tl.arange(0, ROWS)
    in_stack, q_idx, present = rows % n.stacked, rows // n.stacked, rows < work.q_len * n.stacked
    first_head = tiles.program(n.grid, 1) * (n.stacked if t.kv_indices is None else n.group)
    if t.kv_indices is not None:
        in_stack, present = tl.minimum(in_stack, n.group - 1), in_stack < n.group
    return first_head, first_head + in_stack, tl.minimum(q_idx, tl.maximum(work.q_len - 1, 0)), present


@helper
def share_of(shares: Shares, slot: Value) -> Value:
    """A program's split, how many there are, and the first one's share. A slot that has no work holds zeros."""
    entry = shares.of_work + slot * SHARE_FIELDS
    split, splits = tl.maximum(tl.load(entry), 0), tl.maximum(tl.load(entry + 1), 1)
    return tl.minimum(split, MOST_SPLITS), tl.minimum(splits, MOST_SPLITS), tl.load(entry + 2)
