import math
from dataclasses import dataclass
from typing import get_args

from xdsl.dialects import scf
from xdsl.dialects.builtin import UnitAttr, bf16, f16, f32, i1, i32
from xdsl.ir import Attribute, Operation, SSAValue

from attncc.dialects import attn, tile
from attncc.dialects.builder import Builder, Values, named
from attncc.dialects.control import Join, add_variable, defining_op, find, joins, replace, users
from attncc.dialects.types import e4m3, element_bytes, element_of, is_float, is_tile, shape_of, tensor
from attncc.passes.analysis.match import kind_of, number, operands
from attncc.passes.analysis.recurrence import as_sum
from attncc.passes.analysis.slices import dependents
from attncc.passes.base import KernelPass
from attncc.schedule import Rescale
from attncc.target import target_named

_MODES = get_args(Rescale)

# These are all exponents of 2, as the scores are once they have been scaled.
_LIMITS = {f16: 14, bf16: 40}
"""How large a weight of each type may grow. For bf16 the limit is the float32 sums."""

_BITS_LOST = {f16: 13, bf16: 16}

_LAZY_MARGIN = 6
"""The lazy test looks at single scores, and the optimistic one at sums of up to 2^5 weights."""

_WIDE = 12
"""A maximum of this magnitude suggests scores that vary widely, and so rows in which a few weights dominate."""

_VERY_WIDE, _HEADROOM = 64, 48
"""bf16 has range to spare below 1 too. A maximum past the first is overstated by the second, to move less often."""

_E4M3_LARGEST, _E4M3_PEAK, _E4M3_MASS = 448.0, 256.0, 320.0
"""e4m3 spans only 2^18, so all of it is used: the largest weight is put at the second, or their sum under the third."""

_FUSABLE = 2.0**14
"""Past this magnitude, `fma(score, scale, -maximum)` loses too much to the rounding of the scaled maximum."""

_TINY = 2.0**-64
"""Stands in for a scale of 0, which would turn a masked score's infinity into NaN."""


@dataclass(frozen=True)
class LowerSoftmaxPass(KernelPass):
    """Expand `attn.softmax`, bringing the maximum up to date as seldom as `mode` and the kernel allow.

    eager       every step: take the row maxima, exponentiate, and rescale the sums.
    lazy        look at each thread's largest scores, and move the maximum only if one is far above it.
    optimistic  just exponentiate. If the weights came out too large, redo the tile from its true maxima.

    An optimistic warp backs off to lazy while a row's maximum is large or -inf. A redo raises the maximum, so redos
    cannot go on. The three modes are one piece of code, in which constant flags fold away what a mode does not use.

    With a stale maximum the largest weight is no longer exactly 1, and in a peaked row its rounding to 16 bits would
    show in the output. A lazy step therefore notes how its largest weights round, and that is undone after the loop.

    Weights that are rounded to e4m3 have little room above them. They are fitted to the first tile, and again to any
    that far outweighs it.
    """

    name = "attn-lower-softmax"
    mode: Rescale = "optimistic"
    arch: str = "sm90"

    def run(self, kernel: tile.KernelOp) -> None:
        in_registers = not target_named(self.arch).tensor_columns
        for op in find(kernel, attn.SoftmaxOp):
            mode, reason = _safest_mode(op, in_registers)
            if _MODES.index(mode) >= _MODES.index(self.mode):
                mode, reason = self.mode, ""
            self.remark(op, f"rescaling is {mode}" + (reason and f", because {reason}"))
            _Lowering(op, mode, in_registers).lower()


def _narrowings(op: attn.SoftmaxOp) -> list[SSAValue]:
    """The casts of the weights, or of what is computed from them, to fewer than 32 bits."""
    derived = dependents([op.weights], within=op.parent_op())
    return [value for value in derived if kind_of(value) == "cast" and is_float(value) and element_bytes(value) < 4]


def _multiple(value: SSAValue, weights: SSAValue) -> float:
    """At most how many times the weights a value is."""
    if value is weights or number(value) == 0:
        return 1.0
    if arms := operands(value, "select")[1:] or operands(value, "cast"):
        return max(_multiple(arm, weights) for arm in arms)
    if (product := operands(value, "mul")) and (factor := number(product[1])) is not None:
        return _multiple(product[0], weights) * max(abs(factor), 1.0)
    return math.inf


def _packs(op: Operation) -> bool:
    return isinstance(op, attn.FoldOp) or (isinstance(op, tile.MapOp) and op.kind.data == "cast")


def _safest_mode(op: attn.SoftmaxOp, in_registers: bool) -> tuple[Rescale, str]:
    if op.stale is None:
        return "eager", "the true maximum is needed"
    for value in _narrowings(op):
        most = {bf16: math.inf, f16: 1.0, e4m3: _E4M3_LARGEST}.get(element_of(value), 0.0)
        if _multiple(value, op.weights) > most:
            return "eager", f"a larger weight could overflow {element_of(value)}"
    if not in_registers or not all(map(_packs, users(op.weights))):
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


def _finite(b: Builder, maximum: SSAValue) -> SSAValue:
    return b.select(b.map("ne", maximum, -math.inf), maximum, 0.0)


def _times_rows(b: Builder, value: SSAValue, factors: SSAValue) -> SSAValue:
    return b.mul(value, b.expand(factors, 1) if len(shape_of(value)) == 2 else factors)


class _Lowering:
    """An accumulator that will not be `in_registers` is left to be rescaled where it is, by another role."""

    def __init__(self, op: attn.SoftmaxOp, mode: Rescale, in_registers: bool):
        loop = op.parent_op()
        assert isinstance(loop, scf.ForOp)
        self.op, self.loop, self.mode, self.b = op, loop, mode, Builder.before(op)
        self.in_registers = in_registers
        self.base, gain = _unscaled(self.b, op.scores)
        self.gain = named(self.b.mul(gain, op.gain), "gain")
        self.scale = named(self.b.mul(self.gain, op.unit), "scale")
        self.narrowest = min(map(element_of, _narrowings(op)), key=lambda type_: _LIMITS.get(type_, 0), default=bf16)
        self.limit, self.margin, self.lift = _LIMITS.get(self.narrowest, 0), _LAZY_MARGIN, 0.0
        multiples = [_multiple(value, op.weights) for value in _narrowings(op) if element_of(value) == e4m3]
        self.tight = bool(multiples) and op.stale is not None and max(multiples) <= _E4M3_LARGEST
        """Whether the weights are fitted to e4m3. The maximum is then understated, to `lift` them."""
        self.mass = 2.0**self.limit
        """What a thread's part of a row's sum may reach before the tile is redone."""
        if self.tight:
            self.limit, self.lift = (math.log2(x / max(multiples)) for x in (_E4M3_LARGEST, _E4M3_PEAK))
            self.margin, self.mass = 0, _E4M3_MASS / max(multiples)
        self.folded = tensor(f32, (shape_of(op.scores)[0], attn.FOLDED_COLUMNS))
        self.sums = [total for total in map(as_sum, joins(loop)) if total and total.factor is op.rescale]

    def _variable(self, name: str, initially: float, type_: Attribute = i1) -> Join:
        return add_variable(self.loop, named(Builder.before(self.loop).constant(initially, type_), name), name)

    def _any_above(self, b: Builder, source: SSAValue, exponent: float) -> SSAValue:
        return b.value(attn.AnyAboveOp, i1, b.mul(source, self.op.unit), b.constant(exponent, f32))

    def _shifted(self, b: Builder, maximum: SSAValue) -> SSAValue:
        """The scores less a maximum, with no multiply-add, so that the largest comes out as exactly 0."""
        return b.sub(b.map("mul_rn", self.base, self.gain), b.expand(_finite(b, maximum), 1))

    def _exponents(self, b: Builder, base: SSAValue, maximum: SSAValue) -> SSAValue:
        return b.sub(b.mul(base, self.scale), b.expand(b.mul(maximum, self.op.unit), 1))

    def _rounding(self, b: Builder, exponents: SSAValue) -> SSAValue:
        """What the cast to 16 bits adds to these weights, ties apart. Casting single elements would be slower."""
        weights, ulp = b.map("exp2", exponents), 1 << _BITS_LOST.get(self.narrowest, 0)
        bits = b.map("and", b.add(b.map("bitcast", weights, to=i32), ulp // 2), -ulp)
        return b.sub(b.map("bitcast", bits, to=f32), weights)

    def _rescale(self, b: Builder, old: SSAValue, new: SSAValue) -> SSAValue:
        return named(b.map("exp2", b.mul(b.sub(old, _finite(b, new)), self.op.unit)), "rescale")

    def _raise(self, b: Builder, scores: SSAValue, old: SSAValue, excess: SSAValue) -> Values:
        """A maximum that covers the scores, whether it is too large for a multiply-add, and `excess` moved to it."""
        peak = b.reduce("max", scores, 1)
        if self.mode != "eager" and self.narrowest == bf16:
            very_wide = self._any_above(b, b.map("abs", _finite(b, peak)), _VERY_WIDE)
            peak = b.add(peak, b.select(very_wide, b.map("div", float(_HEADROOM), self.op.unit), 0.0))
        if self.tight:  # a huge maximum would round the lift, and has no small weights to keep
            fusable = b.map("lt", b.map("abs", b.mul(peak, self.op.unit)), _FUSABLE)
            peak = b.sub(peak, b.select(fusable, b.map("div", self.lift, self.op.unit), 0.0))
        raised = named(b.map("max", old, peak), "raised")
        huge = self._any_above(b, b.map("abs", _finite(b, raised)), _FUSABLE)
        return [raised, huge, _times_rows(b, excess, self._rescale(b, old, raised))]

    def _look(self, b: Builder, first: SSAValue, huge: SSAValue, excess: SSAValue) -> Values:
        """The maximum to use, the same with 0 for -inf, whether it has moved, and the new `huge` and `excess`."""
        old, falling = self.op.maximum, b.map("lt", self.gain, 0.0)
        peaks = named(b.value(attn.FoldOp, self.folded, self.base, kind="max"), "peaks")

        def noted(b: Builder, own: SSAValue, raised: SSAValue, huge: SSAValue, moved: SSAValue) -> SSAValue:
            return b.add(moved, b.select(huge, 0.0, self._rounding(b, self._exponents(b, own, _finite(b, raised)))))

        def move(b: Builder) -> Values:
            (own,) = b.if_(
                falling, lambda b: [b.value(attn.FoldOp, self.folded, self.base, kind="min")], lambda _: [peaks]
            )
            raised, huge, moved = self._raise(b, b.mul(own, self.gain), old, excess)
            return [raised, _finite(b, raised), huge, noted(b, own, raised, huge, moved) if self.in_registers else own]

        # All that is rare, a negative scale included, goes behind one branch: each that is taken costs about 2%.
        largest = peaks if self.in_registers else b.expand(b.reduce("max", peaks, 1), 1)
        margins = self._exponents(b, largest, old)
        kept = [old, old, huge, b.add(excess, self._rounding(b, margins)) if self.in_registers else peaks]
        grew = b.value(attn.AnyAboveOp, i1, margins, b.constant(self.limit - self.margin, f32))
        for reason in (first, huge, falling, self.mode == "eager"):
            grew = b.map("or", grew, reason)
        raised, finite, huge, last = b.if_(named(grew, "grew"), move, lambda _: kept)
        if not self.in_registers:  # another role waits for the weights, and out of the branch the note can follow them
            last = noted(b, last, raised, huge, _times_rows(b, excess, self._rescale(b, old, raised)))
        return [raised, finite, grew, huge, last]

    def _either_form(self, b: Builder, exact: SSAValue, raised: SSAValue, finite: SSAValue) -> SSAValue:
        """The exponents. Their multiply-add is best left after the branch, where it runs beside the exponentials.

        But scores from tensor memory land in fixed registers, and ptxas would copy those that pass through a branch.
        """
        unit = self.op.unit
        if not self.in_registers:
            return b.if_(
                exact,
                lambda b: [b.mul(self._shifted(b, raised), unit)],
                lambda b: [self._exponents(b, self.base, finite)],
            )[0]
        fused = [self.base, self.scale, b.mul(finite, unit)]
        x, scale, offset = b.if_(
            exact, lambda b: [self._shifted(b, raised), unit, b.constant(0.0, finite.type)], lambda _: fused
        )
        return b.sub(b.mul(x, scale), b.expand(offset, 1))

    def _make_room(self, b: Builder, scores: SSAValue, maximum: SSAValue, weights: SSAValue) -> Values:
        """Shrink each row whose sum is above `mass`, so that only a tile that far outweighs it is redone.

        Its largest weight lands on a power of 2, which e4m3 holds exactly.
        """
        total = b.reduce("add", b.value(attn.FoldOp, self.folded, weights, kind="add"), 1)
        surplus = b.map("log2", b.mul(total, 1 / self.mass))
        largest = b.mul(b.sub(b.reduce("max", scores, 1), maximum), self.op.unit)
        shift = b.select(b.map("gt", surplus, 0.0), b.add(largest, b.map("ceil", b.sub(surplus, largest))), 0.0)
        smaller = _times_rows(b, weights, b.map("exp2", b.mul(shift, -1.0)))
        return [b.add(maximum, b.map("div", shift, self.op.unit)), smaller]

    def _undo_rounding(self, excess: SSAValue) -> None:
        """Scale the accumulators as if the denominator had summed the rounded weights. It stays exact itself."""

        def of_weights(values: Values, cls: type[Operation]) -> bool:
            ops = [value.owner for value in values]
            return bool(ops) and all(isinstance(op, cls) and op.operands[0] is self.op.weights for op in ops)

        denominator = next((total for total in self.sums if of_weights(total.terms, attn.FoldOp)), None)
        if self.mode == "eager" or self.tight or denominator is None:
            return
        b = Builder.after(self.loop)
        exact = b.reduce("add", denominator.join.targets[1], 1)
        factors = b.select(b.map("gt", exact, 0.0), b.map("div", exact, b.add(exact, b.reduce("add", excess, 1))), 1.0)
        for total in self.sums:
            if not total.terms and of_weights([dot.a for dot in total.products], tile.MapOp):
                result, uses = total.join.targets[1], set(total.join.targets[1].uses)
                result.replace_uses_with_if(_times_rows(b, result, factors), uses.__contains__)

    def lower(self) -> None:
        op, b, hopeful = self.op, self.b, self.mode == "optimistic"
        sums = [total.join.targets[0] for total in self.sums if self.in_registers or not total.products]
        rescaled, readers = [users(total)[0] for total in sums], users(op.weights) if hopeful else []
        weighs = hopeful and self.tight  # then the first step is done as a redo is, to see the sum of its weights
        state = [self._variable("first", True), self._variable("wary", not weighs), self._variable("huge", False)]
        state.append(self._variable("excess", 0.0, self.folded))
        (first, wary, huge, excess), no = (variable.targets[0] for variable in state), b.constant(False, i1)
        self._undo_rounding(state[3].targets[1])

        trusted = [op.maximum, op.maximum, no, no, excess]
        looks = b.map("or", wary, not hopeful)
        raised, finite, grew, huge, excess = b.if_(
            looks, lambda b: self._look(b, first, huge, excess), lambda _: trusted
        )
        # A huge maximum needs the exact form. A step that can be redone leaves that to the redo.
        redoable = b.map("or", b.map("and", b.negate(first), hopeful), weighs)
        exponents = self._either_form(b, b.map("and", huge, b.negate(redoable)), raised, finite)
        weights = named(b.map("exp2", exponents), op.weights.name_hint)
        if not hopeful:
            defining_op(weights).attributes[attn.BOUNDED] = UnitAttr()
        masses = b.value(attn.FoldOp, self.folded, weights, kind="add")
        too_large = b.value(attn.AnyAboveOp, i1, masses, b.constant(self.mass, f32))
        too_large = b.map("or", too_large, first) if weighs else too_large
        failed = named(b.map("and", b.map("or", too_large, huge), redoable), "failed")

        def read(b: Builder, weights: SSAValue) -> list[SSAValue]:
            return [b.like(reader, [weights]).results[0] for reader in readers]

        def redo(b: Builder) -> Values:
            scores = b.map("mul_rn", self.base, self.gain)
            maximum, *rest = self._raise(b, scores, raised, excess)
            weights = b.map("exp2", b.mul(self._shifted(b, maximum), op.unit))
            maximum, weights = self._make_room(b, scores, maximum, weights) if weighs else (maximum, weights)
            return [maximum, *rest, *read(b, weights)]

        def catch_up(b: Builder) -> Values:
            maximum, *rest = b.if_(failed, redo, lambda _: [raised, huge, excess, *hoped])
            rescale = self._rescale(b, op.maximum, maximum)
            level = b.add(maximum, b.map("div", self.lift, op.unit)) if self.tight else maximum
            wide = self._any_above(b, b.map("abs", level), _WIDE)
            return [maximum, rescale, wide, *rest, *(_times_rows(b, total, rescale) for total in sums)]

        hoped = read(b, weights)
        unchanged = [op.maximum, b.constant(1.0, op.rescale.type), wary, no, excess, *hoped, *sums]
        maximum, rescale, *results = b.if_(b.map("or", grew, failed), catch_up, lambda _: unchanged)
        for variable, value in zip(state, [no, *results[:3]], strict=True):
            variable.set_sources([variable.sources[0], named(value, variable.targets[0].name_hint)])
        for old, new in zip([*readers, *rescaled], results[3:], strict=True):
            replace(old, [named(new, old.results[0].name_hint)])
        for old, new in zip(op.results, (named(maximum, op.maximum.name_hint), weights, rescale), strict=True):
            old.replace_all_uses_with(new)
