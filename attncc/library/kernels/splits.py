"""The small kernels that merge the results of splits. Each weighs an output by its share of the denominator."""

import triton.language as tl

from attncc.driver.unscheduled import unscheduled
from attncc.library.kernels import pieces, stacks, tiles
from attncc.library.kernels.arguments import MOST_SPLITS, Constant, Scalars, Shares, Value, helper, unrolled
from attncc.library.kernels.attention import NEVER, logarithm

_MOST_COLUMNS = tl.constexpr(pieces.WIDEST)
"""That are merged at a time."""


@helper
def _merge(
    parts: Value, rows: Value, splits: Value, merged: Value, place: Value, DIM: Constant, SOFTMAX: Constant
) -> None:
    """Merge the first `splits` of some `rows` of the parts. `place` is where the output starts, and the LSE's index.

    Without a softmax there is no denominator, and the outputs just add up.
    """
    WIDTH: Constant = min(pieces.padded(DIM), _MOST_COLUMNS)
    present, weights, total = tl.arange(0, MOST_SPLITS) < splits, tl.full([MOST_SPLITS], 1.0, tl.float32), 1.0
    if SOFTMAX:
        logs, residues = tl.load(parts.lse + rows, present, NEVER), tl.load(parts.residue + rows, present, 0.0)
    for first in unrolled(0, DIM, WIDTH):
        columns = first + tl.arange(0, WIDTH)
        values = tl.load(parts.out + rows[:, None] * DIM + columns, present[:, None] & (columns < DIM), 0.0)
        if SOFTMAX and first == 0:  # while the first values are on their way
            top = tl.max(logs)  # pyright: ignore[reportPossiblyUnboundVariable]
            weights = tl.exp((logs - tl.where(top == NEVER, 0.0, top)) + residues)  # pyright: ignore[reportPossiblyUnboundVariable]
            total = tl.sum(weights)
            lse, residue = logarithm(top, total)
            tl.store(merged.lse + place[1], lse)
            tl.store(merged.residue + place[1], residue)
        out = tl.sum(values * weights[:, None], 0) / tl.where(total == 0.0, 1.0, total)
        tl.store(place[0] + columns, out, columns < DIM)


@unscheduled(warps=4, do_not_specialize=["n"], starts_early=True)
def merge_splits(parts: Value, merged: Value, n: Scalars, DIM: Constant, SOFTMAX: Constant) -> None:
    """`parts` and `merged` are each an `Outputs`. The grid is (queries, heads, batch)."""
    row = tl.program_id(0)
    q_idx, h, b = tiles.program(n.grid, 0), tiles.program(n.grid, 1), tiles.program(n.grid, 2)
    rows = row + tl.arange(0, MOST_SPLITS).to(tl.int64) * tl.num_programs(0)
    _merge(parts, rows, n.splits, merged, (tiles.address(merged.out, n.out, b, h, q_idx), row), DIM, SOFTMAX)


@unscheduled(warps=4, do_not_specialize=["n"], starts_early=True)
def merge_shares(shares: Shares, table: Value, merged: Value, n: Scalars, DIM: Constant, SOFTMAX: Constant) -> None:
    """For a packed batch, with its `table` of work. The grid is (heads, shares). Shares take turns at the queries."""
    h, slot = tiles.program(n.grid, 0).to(tl.int64), tl.load(shares.slots + tiles.program(n.grid, 1)) - 1
    if slot >= 0:
        work = tiles.work_in(table, slot)
        split, splits, first_share = stacks.share_of(shares, slot)
        for q_idx in range(split, work.q_len, splits):
            rows = (first_share + tl.arange(0, MOST_SPLITS)).to(tl.int64) * n.shares.batch + h * n.shares.head + q_idx
            token = work.q_start + q_idx
            place = tiles.address(merged.out, n.out, 0, h, token), h * n.lse.head + token
            _merge(shares, rows, splits, merged, place, DIM, SOFTMAX)
