"""Undo the rounding of a row's largest weights, for `attn-lower-softmax`.

Under a stale maximum the largest weight is not exactly 1. The matmul takes it rounded to 16 bits and the denominator
does not, which would show in a row that it dominates. So the loop sums the errors of each thread's largest weights,
and the accumulators are corrected after it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import f16, f32, i32
from xdsl.ir import Operation, SSAValue

from attncc.dialects import attn, tile
from attncc.dialects.builder import Builder, Values
from attncc.dialects.control import wrap_uses
from attncc.passes.analysis.recurrence import Sum
from attncc.passes.softmax.limits import DOMINANT
from attncc.passes.softmax.rows import Rows, finite, times_rows


def _all_made_by(cls: type[Operation], values: Values, weights: SSAValue) -> bool:
    return all(isinstance(value.owner, cls) and value.owner.operands[0] is weights for value in values)


def sums_weights(total: Sum, weights: SSAValue) -> bool:
    return bool(total.terms) and _all_made_by(attn.FoldOp, total.terms, weights)


def find_denominator(weights: SSAValue, sums: Sequence[Sum]) -> Sum | None:
    """The sum of the weights, if rounding can be undone through it: every matmul must take them just cast."""
    for total in sums:
        operands = [dot.a for dot in total.products]
        if total.products and (total.terms or not _all_made_by(tile.MapOp, operands, weights)):
            return None
    return next((total for total in sums if sums_weights(total, weights)), None)


def dominant_from(b: Builder, total: SSAValue) -> SSAValue:
    """Past what a weight may dominate its row, given a thread's sum of the row. The maximum's own weight is 1."""
    return b.map("fma", total, 2.0**DOMINANT, 2.0**DOMINANT)


@dataclass(frozen=True)
class RoundingErrors:
    """Works out what a step makes of the errors that the loop carries. `peaks` are as in `Rows.peaks`."""

    rows: Rows
    carried: SSAValue
    must_dominate: Sum | None
    """In optimistic mode, the denominator. Other weights may pass without a check, so they must never count."""

    def after_keeping(self, b: Builder, peaks: SSAValue) -> SSAValue:
        """The errors after a step that keeps the old maximum."""
        return self._add(b, self.carried, peaks, self.rows.old_maximum)

    def after_moving(self, b: Builder, peaks: SSAValue, maximum: SSAValue) -> SSAValue:
        """The errors after a step that may move it. A row's first scores, and huge ones, are relative to their own."""
        rows, shift = self.rows, finite(b, maximum)
        rescaled = b.map("mul_rn", self.carried, b.expand(rows.rescale(b, maximum), 1))
        added = self._add(b, rescaled, peaks, shift)
        is_exact = b.map("or", b.map("eq", rows.old_maximum, -math.inf), rows.is_huge(b, shift))
        return b.select(b.expand(is_exact, 1), rescaled, added)

    def _add(self, b: Builder, errors: SSAValue, peaks: SSAValue, maximum: SSAValue) -> SSAValue:
        """Add what the cast to 16 bits adds to the peaks' weights, ties apart. A real cast would be slower."""
        rows = self.rows
        weights = b.map("exp2", rows.exponents(b, peaks, rows.scale, rows.offset(b, maximum)))
        ulp = 1 << (13 if rows.limits.narrowest == f16 else 16)
        rounded = b.map("and", b.add(b.map("bitcast", weights, to=i32), ulp // 2), -ulp)
        added = b.add(errors, b.sub(b.map("bitcast", rounded, to=f32), weights))
        if self.must_dominate is None:
            return added
        dominates = b.map("gt", weights, dominant_from(b, self.must_dominate.variable.argument))
        is_wide = b.map("gt", b.map("abs", maximum), rows.wide_from)  # such a row is checked in every step
        return b.select(b.map("or", dominates, b.expand(is_wide, 1)), added, errors)


def undo_rounding(errors: SSAValue, denominator: Sum, sums: Sequence[Sum]) -> None:
    """After the loop, scale the accumulators as if the denominator had summed the rounded weights. It stays exact."""
    b = Builder.after_definition(errors)
    exact = b.reduce("add", denominator.variable.result, 1)
    factors = b.select(b.map("gt", exact, 0.0), b.map("div", exact, b.add(exact, b.reduce("add", errors, 1))), 1.0)
    for total in sums:
        if total.products:
            wrap_uses(total.variable.result, lambda accumulator: times_rows(b, accumulator, factors))
