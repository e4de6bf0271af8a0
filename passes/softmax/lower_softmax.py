import math
from dataclasses import dataclass
from typing import NamedTuple, get_args

from xdsl.dialects import scf
from xdsl.dialects.builtin import UnitAttr, f16, f32, i1, i32
from xdsl.ir import Attribute, Operation, SSAValue

from attncc.dialects import attn, tile
from attncc.dialects.builder import Builder, Values, named
from attncc.dialects.control import Variable, add_variable, defining_op, find, replace, users, variable_of, variables_of
from attncc.dialects.types import is_tile, shape_of, tensor
from attncc.passes.analysis.match import number, operands
from attncc.passes.analysis.recurrence import Sum, as_sum
from attncc.passes.base import KernelPass
from attncc.passes.softmax.limits import DOMINANT, HEADROOM, OVERSTATED, WIDE, laziest_mode, limits_for
from attncc.schedule import Rescale
from attncc.target import target_named

_MODES = get_args(Rescale)

_TINY = 2.0**-64
"""Stands in for a scale of 0, which would turn a masked score's infinity into NaN."""

_VOTE_MARGIN = 0.25
"""A row moves this much later than the vote asks, so that no rounding makes it move without one."""


@dataclass(frozen=True)
class LowerSoftmaxPass(KernelPass):
    """Expand `attn.softmax`, bringing the maximum up to date as seldom as `mode` and the kernel allow.

    eager       every step: take the row maxima, exponentiate, and rescale the sums.
    lazy        look at each thread's largest scores, and move a row's maximum only if one is far above it.
    optimistic  just exponentiate. If the weights came out large, look after all, and redo the tile.

    The three modes are one piece of code, in which constant flags fold away what a mode does not use. A step is:

    1. Look, if the warp is watching. A row whose scores are too far above its maximum moves it. An optimistic warp
       watches only while redos would be frequent, as when a row's maximum is large or -inf.
    2. Exponentiate, by one multiply-add. A huge maximum would make that inexact, and is subtracted first.
    3. Redo, if the warp was not watching and the weights are so large that a look might have done something.
    4. Catch up, if a maximum may have moved: rescale the sums.

    A warp votes on each branch. But within it every row decides for itself, and gets the same bits whichever branches
    were taken. So no row depends on its neighbours.

    With a stale maximum the largest weight is no longer exactly 1, and in a peaked row its rounding to 16 bits would
    show in the output. A look therefore notes how the largest weights round, and that is undone after the loop. That
    takes `exact` weights, which a polynomial does not give. Without them, a row moves before a weight can dominate.

    Weights that are rounded to e4m3 have little room above them. They are fitted to the first tile, and again to any
    that far outweighs it. There all the rows of a warp move together, which makes that rarer.
    """

    name = "attn-lower-softmax"
    mode: Rescale = "optimistic"
    arch: str = "sm90"
    exact: bool = True

    def run(self, kernel: tile.KernelOp) -> None:
        in_registers = not target_named(self.arch).tensor_columns
        for op in find(kernel, attn.SoftmaxOp):
            mode, reason = laziest_mode(op, in_registers)
            if _MODES.index(mode) >= _MODES.index(self.mode):
                mode, reason = self.mode, ""
            self.remark(op, f"rescaling is {mode}" + (reason and f", because {reason}"))
            _Lowering(op, mode, in_registers, self.exact).lower()


class _State(NamedTuple):
    """What the loop carries beside the maximum and the sums."""

    first: SSAValue
    """Whether this is the first step."""
    watching: SSAValue
    """Whether the warp looks at the scores before it exponentiates them."""
    huge: SSAValue
    """Whether any of its rows has a maximum that is too large for a multiply-add."""
    excess: SSAValue
    """What rounding has added to the largest weights, in parts that each thread has to itself."""
    mass: SSAValue
    """What each thread's part of a row's weights may add up to without a redo."""


class _Looked(NamedTuple):
    maximum: SSAValue
    finite: SSAValue
    """The maximum, with 0 for -inf."""
    grew: SSAValue
    """Whether a row's maximum may have moved."""
    huge: SSAValue
    excess: SSAValue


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


def _any_above(b: Builder, source: SSAValue, limit: float) -> SSAValue:
    return b.value(attn.AnyAboveOp, i1, source, b.constant(limit, f32))


def _any_of(b: Builder, first: SSAValue, *others: SSAValue | bool) -> SSAValue:
    for other in others:
        first = b.map("or", first, other)
    return first


class _Lowering:
    """An accumulator that will not be `in_registers` is left to be rescaled where it is, by another role."""

    def __init__(self, op: attn.SoftmaxOp, mode: Rescale, in_registers: bool, exact: bool):
        loop = op.parent_op()
        assert isinstance(loop, scf.ForOp)
        self.op, self.loop, self.mode, self.b = op, loop, mode, Builder.before(op)
        self.in_registers = in_registers
        self.base, gain = _unscaled(self.b, op.scores)
        self.gain = named(self.b.mul(gain, op.gain), "gain")
        self.scale = named(self.b.mul(self.gain, op.unit), "scale")
        self.wide = self.b.map("div", float(WIDE), op.unit)
        self.folded = tensor(f32, (shape_of(op.scores)[0], attn.FOLDED_COLUMNS))

        self.sums = [total for total in map(as_sum, variables_of(loop)) if total and total.factor is op.rescale]
        self.denominator = next((total for total in self.sums if self._of_weights(total.terms, attn.FoldOp)), None)
        self.accumulators = list(filter(self._is_accumulator, self.sums))
        only_these = all(total in self.accumulators for total in self.sums if total.products)
        can_undo = exact and mode != "eager" and self.denominator is not None and only_these
        self.limits = limits_for(op, can_undo)
        self.fitted = self.limits.lift is not None
        self.undoes_rounding = can_undo and not self.fitted

    def _of_weights(self, values: Values, cls: type[Operation]) -> bool:
        """Whether ops of this class make all the values straight from the weights."""
        ops = [value.owner for value in values]
        return bool(ops) and all(isinstance(op, cls) and op.operands[0] is self.op.weights for op in ops)

    def _is_accumulator(self, total: Sum) -> bool:
        return not total.terms and self._of_weights([dot.a for dot in total.products], tile.MapOp)

    # What each row works out for itself. Multiply-adds are spelt out, so that every path rounds alike.

    def _magnitude(self, b: Builder, maximum: SSAValue) -> SSAValue:
        return b.map("abs", b.mul(maximum, self.op.unit))

    def _is_wide(self, b: Builder, maximum: SSAValue) -> SSAValue:
        return b.map("gt", b.map("abs", maximum), self.wide)

    def _is_huge(self, b: Builder, maximum: SSAValue) -> SSAValue:
        return b.map("gt", self._magnitude(b, maximum), self.limits.fusable)

    def _offset(self, b: Builder, maximum: SSAValue) -> SSAValue:
        return b.mul(maximum, b.mul(self.op.unit, -1.0))

    def _exponents(self, b: Builder, base: SSAValue, scale: SSAValue, offset: SSAValue) -> SSAValue:
        return b.map("fma", base, b.expand(scale, 1) if is_tile(scale) else scale, b.expand(offset, 1))

    def _careful_operands(self, b: Builder, finite: SSAValue) -> Values:
        """Those of `_exponents`. A huge row subtracts its maximum first, so that its largest score becomes just 0."""
        huge = self._is_huge(b, finite)
        gain, shift = (b.expand(b.select(huge, *sides), 1) for sides in ((self.gain, 1.0), (finite, 0.0)))
        base, scale = b.sub(b.map("mul_rn", self.base, gain), shift), b.select(huge, self.op.unit, self.scale)
        return [base, scale, b.select(huge, 0.0, self._offset(b, finite))]

    def _rescale(self, b: Builder, old: SSAValue, new: SSAValue) -> SSAValue:
        return named(b.map("exp2", b.mul(b.sub(old, _finite(b, new)), self.op.unit)), "rescale")

    def _target(self, b: Builder, peak: SSAValue) -> SSAValue:
        """Where a maximum moves to, given the row's largest score. A huge one would round any shift."""
        magnitude = self._magnitude(b, peak)
        if self.limits.lift is not None:
            can_shift = b.map("lt", magnitude, self.limits.fusable - HEADROOM)
            return b.sub(peak, b.select(can_shift, b.map("div", self.limits.lift, self.op.unit), 0.0))
        if self.limits.overstates:
            very_wide = b.map("and", b.map("gt", magnitude, OVERSTATED[0]), b.map("lt", magnitude, OVERSTATED[1]))
            return b.add(peak, b.select(very_wide, b.map("div", float(HEADROOM), self.op.unit), 0.0))
        return peak

    def _margins(self, b: Builder, peaks: SSAValue, maximum: SSAValue) -> SSAValue:
        """The exponents of each thread's largest scores."""
        return self._exponents(b, peaks, self.scale, self._offset(b, maximum))

    def _dominating(self, b: Builder, total: SSAValue) -> SSAValue:
        """Past what a weight may dominate its row, given part of the row's sum. The maximum's own weight is 1."""
        return b.map("fma", total, 2.0**DOMINANT, 2.0**DOMINANT)

    def _with_rounding(self, b: Builder, excess: SSAValue, margins: SSAValue, maximum: SSAValue) -> SSAValue:
        """Add what the cast to 16 bits adds to each thread's largest weights, ties apart. A real cast would be slower.

        In optimistic mode, the weights that may pass without a look never count.
        """
        weights, ulp = b.map("exp2", margins), 1 << (13 if self.limits.narrowest == f16 else 16)
        bits = b.map("and", b.add(b.map("bitcast", weights, to=i32), ulp // 2), -ulp)
        noted = b.add(excess, b.sub(b.map("bitcast", bits, to=f32), weights))
        if self.mode != "optimistic" or self.denominator is None:
            return noted
        dominates = b.map("gt", weights, self._dominating(b, self.denominator.variable.argument))
        return b.select(b.map("or", dominates, b.expand(self._is_wide(b, maximum), 1)), noted, excess)

    def _noted(self, b: Builder, state: _State, peaks: SSAValue, maximum: SSAValue) -> SSAValue:
        """The excess after a step in which the maximum may move. A row's first scores, and huge ones, add none."""
        finite = _finite(b, maximum)
        excess = b.map("mul_rn", state.excess, b.expand(self._rescale(b, self.op.maximum, maximum), 1))
        noted = self._with_rounding(b, excess, self._margins(b, peaks, finite), finite)
        is_exact = b.map("or", b.map("eq", self.op.maximum, -math.inf), self._is_huge(b, finite))
        return b.select(b.expand(is_exact, 1), excess, noted)

    def _raised(self, b: Builder, peak: SSAValue, first: SSAValue) -> SSAValue:
        """The new maximum, given the row's largest score."""
        old = self.op.maximum
        too_far = b.map("gt", b.mul(b.sub(peak, old), self.op.unit), self.limits.slack + _VOTE_MARGIN)
        # A maximum of -inf counts as huge, so this changes no row. It lets a peeled first step drop the comparisons.
        variable = variable_of(old)
        is_empty = first if variable and number(variable.initial) == -math.inf else False
        moves = _any_of(b, too_far, self._is_huge(b, old), is_empty, self.mode == "eager" or self.fitted)
        return named(b.select(moves, b.map("max", old, self._target(b, peak)), old), "raised")

    # The parts of a step.

    def _any_huge(self, b: Builder, maximum: SSAValue) -> SSAValue:
        return _any_above(b, self._magnitude(b, _finite(b, maximum)), self.limits.fusable)

    def _peaks(self, b: Builder) -> tuple[SSAValue, SSAValue]:
        """Each thread's largest scores before the gain, which may be negative, and each row's largest after it."""
        (peaks,) = b.if_(
            b.map("lt", self.gain, 0.0),
            lambda b: [b.value(attn.FoldOp, self.folded, self.base, kind="min")],
            lambda b: [b.value(attn.FoldOp, self.folded, self.base, kind="max")],
        )
        return peaks, b.reduce("max", b.mul(peaks, self.gain), 1)

    def _look(self, b: Builder, state: _State) -> _Looked:
        old, falling = self.op.maximum, b.map("lt", self.gain, 0.0)
        highest = b.value(attn.FoldOp, self.folded, self.base, kind="max")

        def move(b: Builder) -> Values:
            peaks, peak = self._peaks(b)
            raised = self._raised(b, peak, state.first)
            note = self._noted(b, state, peaks, raised) if self.in_registers else peaks
            return [raised, _finite(b, raised), self._any_huge(b, raised), note]

        # All that is rare, a negative scale included, goes behind one branch: each that is taken costs about 2%.
        largest = named(highest, "peaks") if self.in_registers else b.expand(b.reduce("max", highest, 1), 1)
        margins = self._margins(b, largest, old)
        note = self._with_rounding(b, state.excess, margins, old) if self.in_registers else highest
        kept = [old, old, state.huge, note]
        grew = _any_above(b, margins, self.limits.slack)
        grew = named(_any_of(b, grew, state.first, state.huge, falling, self.mode == "eager"), "grew")
        raised, finite, huge, note = b.if_(grew, move, lambda _: kept)
        # Another role waits for weights that are not in registers, and out of the branch the note can follow them.
        excess = note if self.in_registers else self._noted(b, state, note, raised)
        return _Looked(raised, finite, grew, huge, excess)

    def _exponentiate(self, b: Builder, finite: SSAValue, careful: SSAValue) -> SSAValue:
        """The multiply-add is best left after the branch, where it runs beside the exponentials.

        But scores from tensor memory land in fixed registers, and ptxas would copy those that pass through a branch.
        """
        plain = [self.base, b.broadcast(self.scale, shape_of(finite)), self._offset(b, finite)]
        if self.in_registers:
            chosen = b.if_(careful, lambda b: self._careful_operands(b, finite), lambda _: plain)
            return b.map("exp2", self._exponents(b, *chosen))
        (exponents,) = b.if_(
            careful,
            lambda b: [self._exponents(b, *self._careful_operands(b, finite))],
            lambda b: [self._exponents(b, *plain)],
        )
        return b.map("exp2", exponents)

    def _redo(self, b: Builder, state: _State) -> Values:
        """The maximum, the excess and the weights, as they are after a look."""
        peaks, peak = self._peaks(b)
        maximum = self._raised(b, peak, state.first)
        weights = b.map("exp2", self._exponents(b, *self._careful_operands(b, _finite(b, maximum))))
        if self.fitted:
            maximum, weights = self._make_room(b, peak, maximum, weights)
        return [maximum, self._noted(b, state, peaks, maximum), weights]

    def _make_room(self, b: Builder, peak: SSAValue, maximum: SSAValue, weights: SSAValue) -> tuple[SSAValue, SSAValue]:
        """Shrink each row whose sum is above the limit, so that only a tile that far outweighs it is redone.

        Its largest weight lands on a power of 2, which e4m3 holds exactly.
        """
        total = b.reduce("add", b.value(attn.FoldOp, self.folded, weights, kind="add"), 1)
        surplus = b.map("log2", b.mul(total, 1 / self.limits.mass))
        largest = b.mul(b.sub(peak, maximum), self.op.unit)
        shift = b.select(b.map("gt", surplus, 0.0), b.add(largest, b.map("ceil", b.sub(surplus, largest))), 0.0)
        smaller = _times_rows(b, weights, b.map("exp2", b.mul(shift, -1.0)))
        return b.add(maximum, b.map("div", shift, self.op.unit)), smaller

    def _any_wide(self, b: Builder, maximum: SSAValue) -> SSAValue:
        if self.limits.lift is not None:
            maximum = b.add(maximum, b.map("div", self.limits.lift, self.op.unit))
        return b.value(attn.AnyAboveOp, i1, b.map("abs", maximum), self.wide)

    def _against_more_redos(self, b: Builder, weights: SSAValue) -> Values:
        """Whether to watch, and else the mass to allow, so that more tiles like this one are not redone too."""
        masses = b.value(attn.FoldOp, self.folded, weights, kind="add")
        crowded = b.map("and", _any_above(b, masses, self.limits.mass), not self.fitted)
        return [crowded, b.map("min", self._dominating(b, masses), self.limits.mass)]

    def _undo_rounding(self, excess: SSAValue) -> None:
        """Scale the accumulators as if the denominator had summed the rounded weights. It stays exact itself."""
        assert self.denominator is not None
        b = Builder.after(self.loop)
        exact = b.reduce("add", self.denominator.variable.result, 1)
        factors = b.select(b.map("gt", exact, 0.0), b.map("div", exact, b.add(exact, b.reduce("add", excess, 1))), 1.0)
        for total in self.accumulators:
            result, uses = total.variable.result, set(total.variable.result.uses)
            result.replace_uses_with_if(_times_rows(b, result, factors), uses.__contains__)

    def _variable(self, name: str, initially: float, type_: Attribute = i1) -> Variable:
        return add_variable(self.loop, named(Builder.before(self.loop).constant(initially, type_), name), name)

    def lower(self) -> None:
        op, b, optimistic = self.op, self.b, self.mode == "optimistic"
        sums = [total.variable.argument for total in self.sums if self.in_registers or not total.products]
        rescalings, readers = [users(total)[0] for total in sums], users(op.weights) if optimistic else []
        redoes_first = optimistic and self.fitted  # to see the sum of the first weights
        variables = [
            self._variable("first", True),
            self._variable("watching", not redoes_first),
            self._variable("huge", False),
            excess := self._variable("excess", 0.0, self.folded),
            self._variable("mass", 2.0**DOMINANT, self.folded),
        ]
        state, no = _State(*(variable.argument for variable in variables)), b.constant(False, i1)
        if self.undoes_rounding:
            self._undo_rounding(excess.result)

        unseen = _Looked(op.maximum, op.maximum, no, no, state.excess)
        looks = b.map("or", state.watching, not optimistic)
        looked = _Looked(*b.if_(looks, lambda b: self._look(b, state), lambda _: unseen))

        # A step that can be redone leaves huge rows to the redo, which saves a branch.
        can_redo = b.map("or", b.map("and", b.negate(state.first), optimistic), redoes_first)
        careful = b.map("and", looked.huge, b.negate(can_redo))
        weights = named(self._exponentiate(b, looked.finite, careful), op.weights.name_hint)
        if not optimistic:
            defining_op(weights).attributes[attn.BOUNDED] = UnitAttr()
        masses = b.value(attn.FoldOp, self.folded, weights, kind="add")
        limit = b.constant(self.limits.mass, f32) if self.fitted else state.mass
        unchecked = b.map("or", b.negate(state.watching), self.fitted)
        too_large = b.map("and", b.value(attn.AnyAboveOp, i1, masses, limit), unchecked)
        failed = _any_of(b, too_large, looked.huge, b.map("and", state.first, redoes_first))
        failed = named(b.map("and", failed, can_redo), "failed")

        def read(b: Builder, weights: SSAValue) -> list[SSAValue]:
            return [b.like(reader, [weights]).results[0] for reader in readers]

        def redo(b: Builder) -> Values:
            maximum, excess, weights = self._redo(b, state)
            precautions = self._against_more_redos(b, weights)
            return [maximum, self._any_huge(b, maximum), excess, *precautions, *read(b, weights)]

        def catch_up(b: Builder) -> Values:
            least_mass = b.constant(2.0**DOMINANT, self.folded)
            as_hoped = [looked.maximum, looked.huge, looked.excess, no, least_mass, *hoped]
            maximum, huge, excess, crowded, mass, *packed = b.if_(failed, redo, lambda _: as_hoped)
            rescale = self._rescale(b, op.maximum, maximum)
            following = _State(no, b.map("or", self._any_wide(b, maximum), crowded), huge, excess, mass)
            return [maximum, rescale, *following, *packed, *(_times_rows(b, total, rescale) for total in sums)]

        hoped, one = read(b, weights), b.constant(1.0, op.rescale.type)
        unchanged = [op.maximum, one, *state._replace(first=no, huge=no, excess=looked.excess), *hoped, *sums]
        maximum, rescale, *results = b.if_(b.map("or", looked.grew, failed), catch_up, lambda _: unchanged)
        following = _State(*results[: len(variables)])._replace(first=no)  # in plain sight, for peeling to fold
        for variable, value in zip(variables, following, strict=True):
            variable.set_yielded(named(value, variable.argument.name_hint))
        for old, new in zip([*readers, *rescalings], results[len(variables) :], strict=True):
            replace(old, [named(new, old.results[0].name_hint)])
        for old, new in zip(op.results, (named(maximum, op.maximum.name_hint), weights, rescale), strict=True):
            old.replace_all_uses_with(new)
