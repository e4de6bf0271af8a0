"""The small kernel that merges the splits of decoding."""

import triton.language as tl

from attncc.driver.unscheduled import unscheduled
from attncc.library.kernels import pieces, tiles
from attncc.library.kernels.arguments import Constant, Scalars, Value
from attncc.library.kernels.attention import NEVER, logarithm

MOST_SPLITS = tl.constexpr(64)


@unscheduled(warps=4, do_not_specialize=["n"], starts_early=True)
def merge_splits(parts: Value, merged: Value, n: Scalars, DIM: Constant, SOFTMAX: Constant) -> None:
    """Weigh each split's output by its share of the denominator. The grid is (queries, heads, batch).

    `parts` and `merged` are each an `Outputs`. Without a softmax there is no denominator, and the outputs just add up.
    """
    row, split, columns = tl.program_id(0), tl.arange(0, MOST_SPLITS), tl.arange(0, pieces.padded(DIM))
    rows, present = row + split.to(tl.int64) * tl.num_programs(0), split < n.splits
    logs, residues, lse, residue = None, None, None, None
    if SOFTMAX:
        logs, residues = tl.load(parts.lse + rows, present, NEVER), tl.load(parts.residue + rows, present, 0.0)
    values = tl.load(parts.out + rows[:, None] * DIM + columns, present[:, None] & (columns < DIM), 0.0)

    if SOFTMAX:
        top = tl.max(logs)
        weights = tl.exp((logs - tl.where(top == NEVER, 0.0, top)) + residues)
        total = tl.sum(weights)
        out = tl.sum(values * weights[:, None], 0) / tl.where(total == 0.0, 1.0, total)
        lse, residue = logarithm(top, total)
    else:
        out = tl.sum(values, 0)
    q_idx, h, b = tiles.program(n.grid, 0), tiles.program(n.grid, 1), tiles.program(n.grid, 2)
    tl.store(tiles.address(merged.out, n.out, b, h, q_idx) + columns, out, columns < DIM)
    if SOFTMAX:
        tl.store(merged.lse + row, lse)
        tl.store(merged.residue + row, residue)
