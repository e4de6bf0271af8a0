import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from xdsl.dialects import scf
from xdsl.dialects.builtin import bf16, f16, f32, i1
from xdsl.ir import Operation, SSAValue

from attncc.dialects import attn, tile
from attncc.dialects.builder import Builder, Values, named
from attncc.dialects.control import add_variable, defining_op, find, joins, replace, users
from attncc.dialects.types import element_bytes, element_of, is_float, is_tile, shape_of, tensor
from attncc.passes.analysis.match import kind_of, number, operands
from attncc.passes.analysis.recurrence import as_sum
from attncc.passes.analysis.slices import dependents
from attncc.passes.base import KernelPass
from attncc.schedule import Rescale

_MODES = get_args(Rescale)

_HEADROOM = {f16: 14, bf16: 40}
"""How large a weight of each type may grow, as a power of 2. For bf16 the limit is the float32 sums."""

_LAZY_MARGIN = 6
"""The lazy test looks at single scores, and the optimistic one at sums of up to 2^5 weights."""

_FUSABLE = 2.0**14
"""Past this magnitude, `fma(score, scale, -maximum)` loses too much to the rounding of the scaled maximum."""

_TINY = 2.0**-64
"""Stands in for a scale of 0, which would turn a masked score's infinity into NaN."""


@dataclass(frozen=True)
class LowerSoftmaxPass(KernelPass):
    """Expand `attn.softmax`, bringing the maximum up to date as seldom as `mode` and the kernel allow.

    eager       every step: take the row maxima, exponentiate, and rescale the sums.
    lazy        compare the scores with the maximum that we have, and be eager only if one is far above it.
    optimistic  just exponentiate. If the weights came out too large, redo the tile eagerly, and stay lazy for the
                rest of the loop.

    All three are one piece of code under two flags. `unsettled` makes a step eager, and holds while a row's maximum
    is -inf or huge. `burnt` makes it lazy. Constant flags fold away what a mode does not use.

    With a stale maximum the largest weight is no longer exactly 1, so its rounding to 16 bits shows in the output.
    """

    name = "attn-lower-softmax"
    mode: Rescale = "optimistic"

    def run(self, kernel: tile.KernelOp) -> None:
        for op in find(kernel, attn.SoftmaxOp):
            mode, reason = _safest_mode(op)
            if _MODES.index(mode) >= _MODES.index(self.mode):
                mode, reason = self.mode, ""
            self.remark(op, f"rescaling is {mode}" + (reason and f", because {reason}"))
            _Lowering(op, mode).lower()


def _narrowings(op: attn.SoftmaxOp) -> list[SSAValue]:
    """The casts of the weights, or of what is computed from them, to fewer than 32 bits."""
    derived = dependents([op.weights], within=op.parent_op())
    return [value for value in derived if kind_of(value) == "cast" and is_float(value) and element_bytes(value) < 4]


def _is_at_most(value: SSAValue, weights: SSAValue) -> bool:
    choice = operands(value, "select")
    return value is weights or (bool(choice) and all(number(x) == 0 or _is_at_most(x, weights) for x in choice[1:]))


def _safest_mode(op: attn.SoftmaxOp) -> tuple[Rescale, str]:
    if op.stale is None or shape_of(op.scores)[1] < attn.FOLDED_COLUMNS:
        return "eager", "the true maximum is needed"
    for value in _narrowings(op):
        if element_of(value) != bf16 and not (
            element_of(value) == f16 and _is_at_most(operands(value, "cast")[0], op.weights)
        ):
            return "eager", f"a larger weight could overflow {element_of(value)}"
    if not all(isinstance(user, attn.FoldOp) or kind_of(user.results[0]) == "cast" for user in users(op.weights)):
        return "lazy", "redoing a tile would keep the weights in registers beside the scores"
    return "optimistic", ""


def _unscaled(b: Builder, scores: SSAValue) -> tuple[SSAValue, SSAValue]:
    """Split scores into a tile and a scalar factor, looking through masks. The scalar may have either sign."""
    if (product := operands(scores, "mul")) and not is_tile(product[1]):
        base, gain = _unscaled(b, product[0])
        return base, b.mul(gain, product[1])
    if (choice := operands(scores, "select")) and number(choice[2]) == -math.inf:
        base, gain = _unscaled(b, choice[1])
        if base is not choice[1]:
            gain = b.select(b.map("lt", b.map("abs", gain), _TINY), _TINY, gain)
            fill = b.select(b.map("lt", gain, 0.0), math.inf, -math.inf)
            return b.like(defining_op(scores), [choice[0], base, fill]).results[0], gain
    return scores, b.constant(1.0, f32)


class _Lowering:
    def __init__(self, op: attn.SoftmaxOp, mode: Rescale):
        loop = op.parent_op()
        assert isinstance(loop, scf.ForOp)
        self.op, self.loop, self.mode, self.b = op, loop, mode, Builder.before(op)
        self.base, gain = _unscaled(self.b, op.scores)
        self.gain = named(self.b.mul(gain, op.gain), "gain")
        self.headroom = min((_HEADROOM.get(element_of(x), 0) for x in _narrowings(op)), default=_HEADROOM[bf16])

    def _finite(self, b: Builder, maximum: SSAValue) -> SSAValue:
        return b.select(b.map("ne", maximum, -math.inf), maximum, 0.0)

    def _exact(self, b: Builder, base: SSAValue) -> tuple[SSAValue, SSAValue]:
        """The scores less their true maximum, and that maximum. No multiply-add, so the largest comes out as 0."""
        scores = b.map("mul_rn", base, self.gain)
        raised = named(b.map("max", self.op.maximum, b.reduce("max", scores, 1)), "raised")
        return b.sub(scores, b.expand(self._finite(b, raised), 1)), raised

    def _fold(self, b: Builder, kind: str, source: SSAValue) -> SSAValue:
        return b.value(attn.FoldOp, tensor(f32, (shape_of(source)[0], attn.FOLDED_COLUMNS)), source, kind=kind)

    def _any_above(self, b: Builder, source: SSAValue, limit: float) -> SSAValue:
        return b.value(attn.AnyAboveOp, i1, source, b.constant(limit, f32))

    def _exponents(self, b: Builder, unsettled: SSAValue, wary: SSAValue) -> Values:
        """x, scale and offset, such that the weights are exp2(x * scale - offset); the maximum; and if it moved."""
        op, no = self.op, b.constant(False, i1)
        scale, offset = named(b.mul(self.gain, op.unit), "scale"), named(b.mul(op.maximum, op.unit), "offset")
        stale = [self.base, scale, offset, op.maximum, no]

        def fresh(b: Builder) -> Values:
            shifted, raised = self._exact(b, self.base)
            return [shifted, op.unit, b.constant(0.0, offset.type), raised, b.constant(True, i1)]

        def look_first(b: Builder) -> Values:
            rising = b.map("ge", self.gain, 0.0)
            (peaks,) = b.if_(
                rising, *(lambda b, kind=kind: [self._fold(b, kind, self.base)] for kind in ("max", "min"))
            )
            grew = self._any_above(b, b.sub(b.mul(peaks, scale), b.expand(offset, 1)), self.headroom - _LAZY_MARGIN)
            return b.if_(b.map("or", unsettled, grew), fresh, lambda _: stale)

        return fresh(b) if self.mode == "eager" else b.if_(wary, look_first, lambda _: stale)

    def lower(self) -> None:
        op, b, loop = self.op, self.b, self.loop
        sums = [total.join.targets[0] for total in map(as_sum, joins(loop)) if total and total.factor is op.rescale]
        rescaled = [users(total)[0] for total in sums]
        outside = Builder.before(loop)
        flags = [add_variable(loop, outside.constant(True, i1), "unsettled")]
        flags.append(add_variable(loop, outside.constant(self.mode != "optimistic", i1), "burnt"))
        unsettled, burnt = (flag.targets[0] for flag in flags)
        wary = named(b.map("or", unsettled, burnt), "wary")

        x, scale, offset, raised, moved = self._exponents(b, unsettled, wary)
        weights = named(b.map("exp2", b.sub(b.mul(x, scale), b.expand(offset, 1))), op.weights.name_hint)
        readers: Sequence[Operation] = users(op.weights) if self.mode == "optimistic" else []
        overflow = b.constant(False, i1)
        if self.mode == "optimistic":
            too_large = self._any_above(b, self._fold(b, "add", weights), 2.0**self.headroom)
            overflow = named(b.map("and", too_large, b.negate(wary)), "overflow")

        def read(b: Builder, weights: SSAValue) -> list[SSAValue]:
            return [b.like(reader, [weights]).results[0] for reader in readers]

        def redo(b: Builder) -> Values:
            shifted, raised = self._exact(b, x)
            return [raised, *read(b, b.map("exp2", b.mul(shifted, op.unit)))]

        def catch_up(b: Builder) -> Values:
            maximum, *outputs = b.if_(overflow, redo, lambda _: [raised, *hoped])
            rescale = named(b.map("exp2", b.mul(b.sub(op.maximum, self._finite(b, maximum)), op.unit)), "rescale")
            scaled = [b.mul(total, b.expand(rescale, 1) if len(shape_of(total)) == 2 else rescale) for total in sums]
            huge = self._any_above(b, b.map("abs", b.mul(maximum, op.unit)), _FUSABLE)
            return [maximum, huge, b.map("or", burnt, overflow), *outputs, *scaled]

        hoped = read(b, weights)
        unchanged = [op.maximum, unsettled, burnt, *hoped, *sums]
        maximum, *results = b.if_(b.map("or", moved, overflow), catch_up, lambda _: unchanged)
        for flag, value in zip(flags, results[:2], strict=True):
            flag.set_sources([flag.sources[0], value])
        for old, new in zip([*readers, *rescaled], results[2:], strict=True):
            replace(old, [named(new, old.results[0].name_hint)])
        op.raised.replace_all_uses_with(named(maximum, op.maximum.name_hint))
        op.weights.replace_all_uses_with(weights)
