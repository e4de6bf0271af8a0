import math
from dataclasses import dataclass
from typing import get_args

from xdsl.dialects import scf
from xdsl.dialects.builtin import bf16, f16, f32, i1, i32
from xdsl.ir import Operation, SSAValue

from attncc.dialects import attn, tile
from attncc.dialects.builder import Builder, Values, named
from attncc.dialects.control import Join, add_variable, defining_op, find, joins, replace, users
from attncc.dialects.types import element_bytes, element_of, is_float, is_tile, shape_of, tensor
from attncc.passes.analysis.match import kind_of, number, operands
from attncc.passes.analysis.recurrence import as_sum
from attncc.passes.analysis.slices import dependents
from attncc.passes.base import KernelPass
from attncc.schedule import Rescale

_MODES = get_args(Rescale)

_LIMITS = {f16: 14, bf16: 40}
"""How large a weight of each type may grow, as a power of 2. For bf16 the limit is the float32 sums."""

_LAZY_MARGIN = 6
"""The lazy test looks at single scores, and the optimistic one at sums of up to 2^5 weights."""

_LARGE, _HEADROOM = 24, 48
"""Maxima past the first power of 2 mean that scores vary widely. bf16 has range to spare below 1 too, so such a
maximum is overstated by the second, and later scores seldom reach the limit."""

_STRIKES = 3
"""Redone tiles after which a warp stops hoping."""

_TOO_WIDE = 3
"""Nor does it hope while a maximum is this many times the range in which weights may move."""

_FUSABLE = 2.0**14
"""Past this magnitude, `fma(score, scale, -maximum)` loses too much to the rounding of the scaled maximum."""

_TINY = 2.0**-64
"""Stands in for a scale of 0, which would turn a masked score's infinity into NaN."""


@dataclass(frozen=True)
class LowerSoftmaxPass(KernelPass):
    """Expand `attn.softmax`, bringing the maximum up to date as seldom as `mode` and the kernel allow.

    eager       every step: take the row maxima, exponentiate, and rescale the sums.
    lazy        compare the scores with the maximum that we have, and move it only if one is far above it.
    optimistic  just exponentiate. If the weights came out too large, redo the tile from its true maxima.

    An optimistic warp backs off to lazy once it has redone a few tiles, and while a row's maximum is very large or -inf.
    The three modes are one piece of code, in which constant flags fold away what a mode does not use.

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


def _packs(op: Operation) -> bool:
    return isinstance(op, attn.FoldOp) or (isinstance(op, tile.MapOp) and op.kind.data == "cast")


def _safest_mode(op: attn.SoftmaxOp) -> tuple[Rescale, str]:
    if op.stale is None:
        return "eager", "the true maximum is needed"
    for value in _narrowings(op):
        if element_of(value) != bf16 and not (
            element_of(value) == f16 and _is_at_most(operands(value, "cast")[0], op.weights)
        ):
            return "eager", f"a larger weight could overflow {element_of(value)}"
    if not all(map(_packs, users(op.weights))):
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
        self.limit = min((_LIMITS.get(element_of(x), 0) for x in _narrowings(op)), default=_LIMITS[bf16])
        self.headroom = _HEADROOM if mode != "eager" and self.limit == _LIMITS[bf16] else 0

    def _finite(self, b: Builder, maximum: SSAValue) -> SSAValue:
        return b.select(b.map("ne", maximum, -math.inf), maximum, 0.0)

    def _shifted(self, b: Builder, maximum: SSAValue) -> SSAValue:
        """The scores less a maximum, with no multiply-add, so that the largest comes out as exactly 0."""
        return b.sub(b.map("mul_rn", self.base, self.gain), b.expand(self._finite(b, maximum), 1))

    def _fold(self, b: Builder, kind: str, source: SSAValue) -> SSAValue:
        return b.value(attn.FoldOp, tensor(f32, (shape_of(source)[0], attn.FOLDED_COLUMNS)), source, kind=kind)

    def _any_above(self, b: Builder, source: SSAValue, limit: float) -> SSAValue:
        """`source` is in the kernel's units, and `limit` is a power of 2."""
        return b.value(attn.AnyAboveOp, i1, b.mul(source, self.op.unit), b.constant(limit, f32))

    def _raised(self, b: Builder, scores: SSAValue) -> SSAValue:
        peak = b.reduce("max", scores, 1)
        if self.headroom:
            large = self._any_above(b, b.map("abs", self._finite(b, peak)), _LARGE)
            peak = b.add(peak, b.select(large, b.map("div", float(self.headroom), self.op.unit), 0.0))
        return b.map("max", self.op.maximum, peak)

    def _look(self, b: Builder, first: SSAValue) -> Values:
        """The maximum to use, the same if finite and else 0, whether it has moved, and whether it is huge."""
        old, rising = self.op.maximum, b.map("ge", self.gain, 0.0)
        (peaks,) = b.if_(
            rising, lambda b: [self._fold(b, "max", self.base)], lambda b: [self._fold(b, "min", self.base)]
        )
        peaks = named(b.mul(peaks, self.gain), "peaks")
        grew = b.map("or", first, self._any_above(b, b.sub(peaks, b.expand(old, 1)), self.limit - _LAZY_MARGIN))
        grew = b.constant(True, i1) if self.mode == "eager" else named(grew, "grew")
        (raised,) = b.if_(grew, lambda b: [self._raised(b, peaks)], lambda _: [old])
        finite = self._finite(b, named(raised, "raised"))
        return [raised, finite, grew, self._any_above(b, b.map("abs", finite), _FUSABLE)]

    def _flag(self, name: str, initially: int) -> Join:
        type_ = i1 if isinstance(initially, bool) else i32
        return add_variable(self.loop, Builder.before(self.loop).constant(initially, type_), name)

    def lower(self) -> None:
        op, b, hopeful = self.op, self.b, self.mode == "optimistic"
        totals = map(as_sum, joins(self.loop))
        sums = [total.join.targets[0] for total in totals if total and total.factor is op.rescale]
        rescaled, readers = [users(total)[0] for total in sums], users(op.weights) if hopeful else []
        flags = [self._flag("first", True), self._flag("wary", True), self._flag("strikes", 0)]
        (first, wary, strikes), no = (flag.targets[0] for flag in flags), b.constant(False, i1)

        trusted = [op.maximum, op.maximum, no, no]
        raised, finite, grew, huge = b.if_(
            b.map("or", wary, not hopeful), lambda b: self._look(b, first), lambda _: trusted
        )
        # A huge maximum needs the exact form. A step that can be redone leaves that to the redo.
        redoable = b.map("and", b.negate(first), hopeful)
        fused = [self.base, b.mul(self.gain, op.unit), b.mul(finite, op.unit)]
        x, scale, offset = b.if_(
            b.map("and", named(huge, "huge"), b.negate(redoable)),
            lambda b: [self._shifted(b, raised), op.unit, b.constant(0.0, finite.type)],
            lambda _: fused,
        )
        weights = named(b.map("exp2", b.sub(b.mul(x, scale), b.expand(offset, 1))), op.weights.name_hint)
        too_large = b.value(attn.AnyAboveOp, i1, self._fold(b, "add", weights), b.constant(2.0**self.limit, f32))
        failed = named(b.map("and", b.map("or", too_large, huge), redoable), "failed")

        def read(b: Builder, weights: SSAValue) -> list[SSAValue]:
            return [b.like(reader, [weights]).results[0] for reader in readers]

        def redo(b: Builder) -> Values:
            maximum = self._raised(b, b.map("mul_rn", self.base, self.gain))
            return [maximum, *read(b, b.map("exp2", b.mul(self._shifted(b, maximum), op.unit)))]

        def catch_up(b: Builder) -> Values:
            maximum, *outputs = b.if_(failed, redo, lambda _: [raised, *hoped])
            rescale = named(b.map("exp2", b.mul(b.sub(op.maximum, self._finite(b, maximum)), op.unit)), "rescale")
            scaled = [b.mul(total, b.expand(rescale, 1) if len(shape_of(total)) == 2 else rescale) for total in sums]
            struck = b.add(strikes, b.map("castu", failed, to=i32))
            unsettled = self._any_above(b, b.map("abs", maximum), _TOO_WIDE * (self.limit + self.headroom))
            return [maximum, b.map("or", unsettled, b.map("ge", struck, _STRIKES)), struck, rescale, *outputs, *scaled]

        hoped = read(b, weights)
        unchanged = [op.maximum, wary, strikes, b.constant(1.0, op.rescale.type), *hoped, *sums]
        maximum, *results = b.if_(b.map("or", grew, failed), catch_up, lambda _: unchanged)
        for flag, value in zip(flags, [no, *results[:2]], strict=True):
            flag.set_sources([flag.sources[0], value])
        for old, new in zip([*readers, *rescaled], results[3:], strict=True):
            replace(old, [named(new, old.results[0].name_hint)])
        op.raised.replace_all_uses_with(named(maximum, op.maximum.name_hint))
        op.rescale.replace_all_uses_with(results[2])
        op.weights.replace_all_uses_with(weights)
