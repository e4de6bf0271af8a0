"""Where a row's maximum moves to, and what its exponents then are, for `attn-lower-softmax`.

Nothing here depends on another row, and multiply-adds are spelt out, so a row gets the same bits on every path.
"""

import copy
import math

from xdsl.dialects.builtin import f32
from xdsl.ir import SSAValue

from attncc.dialects import attn
from attncc.dialects.builder import Builder, Values, named
from attncc.dialects.control import defining_op
from attncc.dialects.types import is_tile, shape_of
from attncc.passes.analysis.match import number, operands
from attncc.passes.softmax.limits import HEADROOM, VERY_WIDE_FROM, VERY_WIDE_TO, WIDE, Limits

_TINY = 2.0**-64
"""Stands in for a gain of 0, which would turn a masked score's infinity into NaN."""

_VOTE_MARGIN = 0.25
"""A row moves this much later than the warp's vote asks, so that no rounding makes it move without a vote."""


def finite(b: Builder, maximum: SSAValue) -> SSAValue:
    """The maximum with 0 for -inf, which can be subtracted from a masked score without giving NaN."""
    return b.select(b.map("ne", maximum, -math.inf), maximum, 0.0)


def times_rows(b: Builder, value: SSAValue, factors: SSAValue) -> SSAValue:
    return b.mul(value, b.expand(factors, 1) if len(shape_of(value)) == 2 else factors)


def _split_gain(b: Builder, scores: SSAValue) -> tuple[SSAValue, SSAValue]:
    """Split scores into a tile and a scalar factor, looking through masks. The scalar may have either sign."""
    if (product := operands(scores, "mul")) and not is_tile(product[1]):
        raw, gain = _split_gain(b, product[0])
        return raw, b.mul(gain, product[1])
    if (choice := operands(scores, "select")) and number(choice[-1]) == -math.inf:
        mask, kept, _ = choice
        raw, gain = _split_gain(b, kept)
        if raw is not kept:
            gain = b.select(b.map("lt", b.map("abs", gain), _TINY), _TINY, gain)
            fill = b.select(b.map("lt", gain, 0.0), math.inf, -math.inf)
            return b.like(defining_op(scores), [mask, raw, fill]).results[0], gain
    return scores, b.constant(1.0, f32)


class Rows:
    """A score is `raw * gain`, and its exponent is `(score - maximum) * unit`, or `raw * scale + offset`."""

    def __init__(self, op: attn.SoftmaxOp, limits: Limits, least: SSAValue | None = None):
        b = Builder.before(op)
        self.old_maximum, self.unit, self.limits = op.maximum, op.unit, limits
        self.least = op.maximum if least is None else least
        """The lowest that a maximum may move to."""
        self.raw, gain = _split_gain(b, op.scores)
        self.gain = named(b.mul(gain, op.gain), "gain")
        self.scale = named(b.mul(self.gain, op.unit), "scale")
        self.wide_from = b.map("div", float(WIDE), op.unit)

    def with_raw(self, raw: SSAValue) -> "Rows":
        rows = copy.copy(self)
        rows.raw = raw
        return rows

    def magnitude(self, b: Builder, maximum: SSAValue) -> SSAValue:
        return b.map("abs", b.mul(maximum, self.unit))

    def is_huge(self, b: Builder, maximum: SSAValue) -> SSAValue:
        return b.map("gt", self.magnitude(b, maximum), self.limits.huge_from)

    def offset(self, b: Builder, maximum: SSAValue) -> SSAValue:
        return b.mul(maximum, b.mul(self.unit, -1.0))

    def exponents(self, b: Builder, raw: SSAValue, scale: SSAValue, offset: SSAValue) -> SSAValue:
        return b.map("fma", raw, b.expand(scale, 1) if is_tile(scale) else scale, b.expand(offset, 1))

    def plain_operands(self, b: Builder, maximum: SSAValue) -> Values:
        """Operands for `exponents`, if no row is huge."""
        return [self.raw, b.broadcast(self.scale, shape_of(maximum)), self.offset(b, maximum)]

    def exact_operands(self, b: Builder, maximum: SSAValue) -> Values:
        """Operands for `exponents` with which a huge row subtracts its maximum first. Other rows keep their bits."""
        huge = self.is_huge(b, maximum)
        gain, shift = b.expand(b.select(huge, self.gain, 1.0), 1), b.expand(b.select(huge, maximum, 0.0), 1)
        raw, scale = b.sub(b.map("mul_rn", self.raw, gain), shift), b.select(huge, self.unit, self.scale)
        return [raw, scale, b.select(huge, 0.0, self.offset(b, maximum))]

    def rescale(self, b: Builder, maximum: SSAValue) -> SSAValue:
        """The factor that takes a sum from the old maximum to this one."""
        return named(b.map("exp2", b.mul(b.sub(self.old_maximum, finite(b, maximum)), self.unit)), "rescale")

    def peaks(self, b: Builder) -> tuple[SSAValue, SSAValue]:
        """Each thread's largest scores before the gain, which may be negative, and each row's largest after it."""
        (peaks,) = b.if_(
            b.map("lt", self.gain, 0.0),
            lambda b: [b.fold("min", self.raw)],
            lambda b: [b.fold("max", self.raw)],
        )
        return peaks, b.reduce("max", b.mul(peaks, self.gain), 1)

    def new_maximum(self, b: Builder, largest: SSAValue, always_moves: SSAValue | bool) -> SSAValue:
        """Move the maximum if the row's `largest` score is too far above it, or if it is huge, as -inf is."""
        old = self.old_maximum
        too_far = b.map("gt", b.mul(b.sub(largest, old), self.unit), self.limits.slack + _VOTE_MARGIN)
        moves = b.any_of(too_far, self.is_huge(b, old), always_moves)
        return named(b.select(moves, b.map("max", self.least, self._target(b, largest)), old), "raised")

    def lifted(self, b: Builder, largest: SSAValue) -> SSAValue:
        """The maximum that gives the largest score a weight of 2^lift."""
        return b.sub(largest, b.map("div", self.limits.lift, self.unit)) if self.limits.fitted else largest

    def _target(self, b: Builder, largest: SSAValue) -> SSAValue:
        """Where a maximum moves to: the row's largest score, shifted as the limits ask, unless that would round it."""
        magnitude = self.magnitude(b, largest)
        if self.limits.fitted:
            can_shift = b.map("lt", magnitude, self.limits.huge_from - HEADROOM)
            return b.select(can_shift, self.lifted(b, largest), largest)
        if self.limits.overstates:
            very_wide = b.map("and", b.map("gt", magnitude, VERY_WIDE_FROM), b.map("lt", magnitude, VERY_WIDE_TO))
            return b.add(largest, b.select(very_wide, b.map("div", float(HEADROOM), self.unit), 0.0))
        return largest
