import math
from dataclasses import dataclass
from typing import NamedTuple, get_args

from xdsl.dialects import scf
from xdsl.dialects.builtin import UnitAttr, f32, i1
from xdsl.ir import Attribute, SSAValue

from attncc.dialects import attn, tile
from attncc.dialects.builder import Builder, Values, named
from attncc.dialects.control import Variable, add_variable, defining_op, find, replace, users, variable_of, variables_of
from attncc.dialects.types import shape_of, tensor
from attncc.passes.analysis.match import number
from attncc.passes.analysis.recurrence import as_sum
from attncc.passes.analysis.slices import dependents
from attncc.passes.base import KernelPass
from attncc.passes.roles.wide_cuts import wide_matmuls
from attncc.passes.softmax.limits import (
    DOMINANT,
    FITTING_RANGE,
    FP8_HUGE_FROM,
    largest_unmasked,
    laziest_mode,
    limits_for,
)
from attncc.passes.softmax.rounding import RoundingErrors, dominant_from, find_denominator, undo_rounding
from attncc.passes.softmax.rows import Rows, finite, times_rows
from attncc.schedule import Rescale
from attncc.target import target_named

_MODES = get_args(Rescale)


@dataclass(frozen=True)
class LowerSoftmaxPass(KernelPass):
    """Expand `attn.softmax`, bringing the maximum up to date as seldom as `mode` and the kernel allow.

    A step has four stages:

    1. Check the scores. If one is too far above its row's maximum, move that.
    2. Exponentiate, by one multiply-add. A huge maximum would make that inexact, so stage 1 subtracts it.
    3. Redo stages 1 and 2, if the check was skipped and the weights are so large that it might have done something.
    4. Rescale the sums, if a maximum may have moved.

    eager       always moves the maximum, and so always rescales.
    lazy        always checks, and so never redoes.
    optimistic  checks only while redos would be frequent: in the first step, and when a row is wide or at -inf.

    A warp votes on each branch. But within it every row decides for itself, and gets the same bits whichever branches
    were taken, and in whichever step it meets its first score. So no row depends on its neighbours.

    The rounding of large weights is undone after the loop. That takes `exact` weights, which a polynomial does not
    give. Without them, a row moves before a weight can dominate it.

    Weights that are rounded to e4m3 are fitted to it: the maximum follows each tile's largest score, down as well as
    up, and is understated so that they use all of its range. A tile of equal weights is then exact.
    """

    name = "attn-lower-softmax"
    mode: Rescale = "optimistic"
    arch: str = "sm90"
    exact: bool = True

    def run(self, kernel: tile.KernelOp) -> None:
        in_registers = not (target := target_named(self.arch)).tensor_columns
        keeps_products = in_registers and not wide_matmuls(kernel, target)
        for op in find(kernel, attn.SoftmaxOp):
            mode, reason = laziest_mode(op, in_registers)
            if _MODES.index(mode) >= _MODES.index(self.mode):
                mode, reason = self.mode, ""
            self.remark(op, f"rescaling is {mode}" + (reason and f", because {reason}"))
            _Step(op, mode, in_registers, self.exact, keeps_products).lower()


class _State(NamedTuple):
    """The variables that the loop carries beside the maximum and the sums."""

    is_first: Variable
    checks_scores: Variable
    """Whether an optimistic warp does stage 1."""
    any_huge: Variable
    """Whether any row of the warp has a huge maximum."""
    errors: Variable
    """What rounding has added to each thread's largest weights."""
    sum_limit: Variable
    """What a thread's weights of a row may add up to without a redo."""


class _Checked(NamedTuple):
    """What stage 1 leaves."""

    maximum: SSAValue
    finite_maximum: SSAValue
    may_have_moved: SSAValue
    any_huge: SSAValue
    errors: SSAValue
    raw: SSAValue
    """With the next two, the operands of `Rows.exponents`. A huge row has had its maximum subtracted."""
    scale: SSAValue
    offset: SSAValue


class _Redone(NamedTuple):
    """What stage 3 leaves."""

    maximum: SSAValue
    any_huge: SSAValue
    errors: SSAValue
    expects_more: SSAValue
    """Whether later tiles are likely to be redone too, whatever `sum_limit` is."""
    sum_limit: SSAValue
    packed: Values
    """The casts and the folds of the weights. A redo replaces these, so the weights need not stay in registers."""


class _Outcome(NamedTuple):
    """What stage 4 leaves: the results of the step, and the state for the next."""

    maximum: SSAValue
    rescale: SSAValue
    checks_scores: SSAValue
    any_huge: SSAValue
    errors: SSAValue
    sum_limit: SSAValue
    packed: Values
    sums: Values


def _any_above(b: Builder, source: SSAValue, limit: SSAValue | float) -> SSAValue:
    """A warp's vote."""
    return b.value(attn.AnyAboveOp, i1, source, limit if isinstance(limit, SSAValue) else b.constant(limit, f32))


def _let_fall(op: attn.SoftmaxOp, maximum: Variable) -> SSAValue | None:
    """The lowest that a fitted maximum may fall to. None if a later loop goes on from it, and could fall further."""
    following = dependents([maximum.result])
    if any(other.maximum in following for other in find(op.get_toplevel_object(), attn.SoftmaxOp)):
        return None
    assert isinstance(maximum.op, scf.ForOp)
    least, b = add_variable(maximum.op, maximum.initial, "least"), Builder.after(op)
    least.set_yielded(b.map("max", least.argument, b.sub(op.raised, b.map("div", float(FITTING_RANGE), op.unit))))
    return least.argument


class _Step:
    """Lowers one op. Unless the role that does so `keeps_products` whole, their sums are left for others to rescale."""

    def __init__(self, op: attn.SoftmaxOp, mode: Rescale, in_registers: bool, exact: bool, keeps_products: bool):
        maximum = variable_of(op.maximum)
        assert maximum is not None and isinstance(maximum.op, scf.ForOp)
        self.op, self.loop, self.in_registers = op, maximum.op, in_registers
        self.eager, self.optimistic = mode == "eager", mode == "optimistic"
        self.starts_empty = number(maximum.initial) == -math.inf
        self.packers = users(op.weights) if self.optimistic else []
        sums = [total for total in map(as_sum, variables_of(self.loop)) if total and total.factor is op.rescale]
        self.sums = [total.variable.argument for total in sums if keeps_products or not total.products]

        denominator = find_denominator(op.weights, sums) if exact and not self.eager else None
        self.limits = limits_for(op, undoes_rounding=denominator is not None)
        least = _let_fall(op, maximum) if self.limits.fitted else None
        self.rows, self.state = Rows(op, self.limits, least), self._add_state()
        self.errors = RoundingErrors(self.rows, self.state.errors.argument, denominator if self.optimistic else None)
        if denominator:
            undo_rounding(self.state.errors.result, denominator, sums)

    def _add_state(self) -> _State:
        def carry(name: str, initially: float, type_: Attribute = i1) -> Variable:
            return add_variable(self.loop, named(Builder.before(self.loop).constant(initially, type_), name), name)

        by_thread = tensor(f32, (shape_of(self.op.scores)[0], attn.FOLDED_COLUMNS))
        return _State(
            is_first=carry("is_first", True),
            checks_scores=carry("checks_scores", True),
            any_huge=carry("any_huge", False),
            errors=carry("errors", 0.0, by_thread),
            sum_limit=carry("sum_limit", 2.0**DOMINANT, by_thread),
        )

    def lower(self) -> None:
        op, state, b = self.op, self.state, Builder.before(self.op)
        no, rescalings = b.constant(False, i1), [users(total)[0] for total in self.sums]

        plain = self.rows.plain_operands(b, op.maximum)
        unchecked = _Checked(op.maximum, op.maximum, no, no, state.errors.argument, *plain)
        checks = b.any_of(state.checks_scores.argument, not self.optimistic)
        checked = b.choose(checks, self._follow if self.eager and self.in_registers else self._check, unchecked)

        weights = self._exponentiate(b, checked)
        added = b.fold("add", weights)
        redoes = named(b.map("and", _any_above(b, added, state.sum_limit.argument), b.negate(checks)), "redoes")

        usual = _Outcome(
            maximum=op.maximum,
            rescale=b.constant(1.0, op.rescale.type),
            checks_scores=state.checks_scores.argument,
            any_huge=no,
            errors=checked.errors,
            sum_limit=state.sum_limit.argument,
            packed=self._pack(b, weights),
            sums=self.sums,
        )
        rescales = b.any_of(checked.may_have_moved, redoes)
        outcome = b.choose(rescales, lambda b: self._rescale(b, checked, added, redoes, usual), usual)

        following = (no, outcome.checks_scores, outcome.any_huge, outcome.errors, outcome.sum_limit)
        for variable, value in zip(state, following, strict=True):
            variable.set_yielded(named(value, variable.argument.name_hint))
        for old, new in zip([*self.packers, *rescalings], [*outcome.packed, *outcome.sums], strict=True):
            replace(old, [named(new, old.results[0].name_hint)])
        replace(op, [named(outcome.maximum, op.maximum.name_hint), weights, outcome.rescale])

    def _check(self, b: Builder) -> _Checked:
        """Stage 1. All that is rare, a negative gain included, is behind one branch: each one taken costs about 2%."""
        rows, old, any_huge = self.rows, self.op.maximum, self.state.any_huge.argument

        def move(b: Builder) -> Values:
            peaks, largest = rows.peaks(b)
            maximum = self._new_maximum(b, largest)
            shift, is_huge = finite(b, maximum), self._any_huge(b, maximum)
            errors, plain = self.errors.after_moving(b, peaks, maximum), rows.plain_operands(b, shift)
            subtracts = b.map("and", is_huge, self.in_registers)
            operands = b.if_(subtracts, lambda b: rows.exact_operands(b, shift), lambda _: plain)
            return [maximum, shift, is_huge, errors, peaks, *operands]

        is_negative, peaks = b.map("lt", rows.gain, 0.0), b.fold("max", rows.raw)
        tested = named(peaks, "peaks") if self.in_registers else b.expand(b.reduce("max", peaks, 1), 1)
        exponents = rows.exponents(b, tested, rows.scale, rows.offset(b, old))
        kept = [old, old, any_huge, self.errors.after_keeping(b, peaks), peaks, *rows.plain_operands(b, old)]
        too_far = _any_above(b, exponents, self.limits.slack)
        moves = named(b.any_of(too_far, self.state.is_first.argument, any_huge, is_negative, self.eager), "moves")
        maximum, finite_maximum, any_huge, errors, peaks, *operands = b.if_(moves, move, lambda _: kept)
        if not self.in_registers:  # Another role waits for the weights, and out of the branch this can follow them.
            errors = self.errors.after_moving(b, peaks, maximum)
        return _Checked(maximum, finite_maximum, moves, any_huge, errors, *operands)

    def _follow(self, b: Builder) -> _Checked:
        """Stage 1 where the maximum always moves. A negative gain or a huge row takes a branch, and starts again.

        Scores from FP8 operands are bounded, so a small gain rules out both without a vote.
        """
        rows = self.rows

        def again(b: Builder) -> Values:
            maximum = self._new_maximum(b, rows.peaks(b)[1])
            exponents = rows.exponents(b, *rows.exact_operands(b, finite(b, maximum)))
            return [maximum, exponents, b.constant(1.0, f32), b.constant(0.0, maximum.type)]

        largest = b.map("mul_rn", b.reduce("max", b.fold("max", rows.raw), 1), rows.gain)
        maximum = named(b.map("max", rows.least, rows.lifted(b, largest)), "raised")
        shift, bound = finite(b, maximum), self.limits.fitted and largest_unmasked(rows.raw)
        # Without a vote the maximum may be an earlier, huge one. An infinite offset would make a masked score NaN.
        offset = b.map("min", rows.offset(b, maximum), 2.0**127) if bound else rows.offset(b, shift)
        usual = [maximum, rows.raw, rows.scale, offset]  # a scale for each row would take registers

        def vote(b: Builder) -> Values:
            is_large = _any_above(b, rows.magnitude(b, shift), self.limits.huge_from / 2)
            return b.if_(named(b.any_of(is_large, b.map("lt", rows.gain, 0.0)), "is_rare"), again, lambda _: usual)

        if bound:
            is_mild = b.map("and", b.map("ge", rows.gain, 0.0), b.map("le", rows.scale, FP8_HUGE_FROM / bound))
            maximum, *operands = b.if_(named(is_mild, "is_mild"), lambda _: usual, vote)
        else:
            maximum, *operands = vote(b)
        yes, no = b.constant(True, i1), b.constant(False, i1)
        return _Checked(maximum, finite(b, maximum), yes, no, self.state.errors.argument, *operands)

    def _exponentiate(self, b: Builder, checked: _Checked) -> SSAValue:
        """Stage 2. The multiply-add is best left after the branches, where it runs beside the exponentials.

        But scores from tensor memory land in fixed registers, and ptxas would copy those that pass through a branch.
        So there stage 1 has left a huge maximum in them.
        """
        rows, maximum = self.rows, checked.finite_maximum
        if self.in_registers:
            exponents = rows.exponents(b, checked.raw, checked.scale, checked.offset)
        else:
            plain = rows.plain_operands(b, maximum)
            (exponents,) = b.if_(
                checked.any_huge,
                lambda b: [rows.exponents(b, *rows.exact_operands(b, maximum))],
                lambda b: [rows.exponents(b, *plain)],
            )
        weights = named(b.map("exp2", exponents), self.op.weights.name_hint)
        if not self.optimistic:
            defining_op(weights).attributes[attn.BOUNDED] = UnitAttr()
        return weights

    def _redo(self, b: Builder, raw: SSAValue) -> _Redone:
        """Stage 3. So that more tiles like this one are not redone too, it raises the limit, or turns on the check.

        Stage 1 was skipped, so `raw` is as it was. To take it from there keeps one copy of it in registers.
        """
        rows, limit = self.rows.with_raw(raw), self.limits.thread_sum
        peaks, largest = rows.peaks(b)
        maximum = self._new_maximum(b, largest)
        weights = b.map("exp2", rows.exponents(b, *rows.exact_operands(b, finite(b, maximum))))
        errors, sums = self.errors.after_moving(b, peaks, maximum), b.fold("add", weights)
        more, sum_limit = _any_above(b, sums, limit), self._sum_limit(b, sums)
        return _Redone(maximum, self._any_huge(b, maximum), errors, more, sum_limit, self._pack(b, weights))

    def _rescale(self, b: Builder, checked: _Checked, added: SSAValue, redoes: SSAValue, usual: _Outcome) -> _Outcome:
        """Stages 3 and 4, which share a branch. The next step checks its scores if a row is now wide."""
        # A maximum that started from a sink may be far below the first scores, whose like should not be redone.
        limit = b.constant(2.0**DOMINANT, added.type) if self.starts_empty else self._sum_limit(b, added)
        no = b.constant(False, i1)
        as_checked = _Redone(checked.maximum, checked.any_huge, checked.errors, no, limit, usual.packed)
        new = b.choose(redoes, lambda b: self._redo(b, checked.raw), as_checked)
        rescale = self.rows.rescale(b, new.maximum)
        checks_scores = b.any_of(self._any_wide(b, new.maximum), new.expects_more)
        sums = [times_rows(b, total, rescale) for total in self.sums]
        return _Outcome(new.maximum, rescale, checks_scores, new.any_huge, new.errors, new.sum_limit, new.packed, sums)

    def _sum_limit(self, b: Builder, sums: SSAValue) -> SSAValue:
        """For the steps after one whose weights have these sums."""
        return b.map("min", dominant_from(b, sums), self.limits.thread_sum)

    def _new_maximum(self, b: Builder, largest: SSAValue) -> SSAValue:
        # A maximum of -inf moves anyway. Saying so lets a first step that is peeled off drop the comparisons.
        is_empty = self.starts_empty and self.state.is_first.argument
        return self.rows.new_maximum(b, largest, always_moves=self.eager or is_empty)

    def _any_huge(self, b: Builder, maximum: SSAValue) -> SSAValue:
        return _any_above(b, self.rows.magnitude(b, finite(b, maximum)), self.limits.huge_from)

    def _any_wide(self, b: Builder, maximum: SSAValue) -> SSAValue:
        return _any_above(b, b.map("abs", maximum), self.rows.wide_from)

    def _pack(self, b: Builder, weights: SSAValue) -> Values:
        return [b.like(packer, [weights]).results[0] for packer in self.packers]
