"""Recognise the online-softmax recurrence in a loop, from its dataflow."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.dialects.builtin import f32
from xdsl.ir import Operation, SSAValue

from attncc.dialects import tile
from attncc.dialects.attn import FOLDED_COLUMNS
from attncc.dialects.builder import Builder
from attncc.dialects.control import Variable, defined_in, defining_op, inputs_of, variable_of, variables_of, wrap_uses
from attncc.dialects.types import element_of, is_float, is_tile, shape_of
from attncc.passes.analysis.match import either_order, kind_of, number, operands, per_row
from attncc.passes.analysis.recurrence import Sum, as_sum, has_steps
from attncc.passes.analysis.slices import dependents, first_effect
from attncc.passes.base import DeclinedError
from attncc.passes.softmax.symbolic import ONE, Factor, Terms, same_terms, terms_of


@dataclass(frozen=True)
class OnlineSoftmax:
    """The values of a recurrence, named as in `attn.softmax`."""

    loop: scf.ForOp
    maximum: Variable
    scores: SSAValue
    gain: Factor
    unit: Factor
    raised: SSAValue
    weights: tuple[SSAValue, ...]
    rescales: tuple[SSAValue, ...]
    sums: tuple[Sum, ...]
    others: tuple[SSAValue, ...] = ()
    """Exponentials of other things than the scores, relative to the same maximum. `attn.softmax` has none."""

    def is_denominator(self, total: Sum) -> bool:
        """Whether it adds up the weights themselves, and so is 0 only in rows that have seen no score."""
        if total.products or len(total.terms) != 1 or not isinstance(reduction := total.terms[0].owner, tile.ReduceOp):
            return False
        source = reduction.source
        while cast := operands(source, "cast"):
            (source,) = cast
        return source in self.weights


class FloorTest(NamedTuple):
    """A condition that asks whether a vector is at its least possible value, and its outcome where it is."""

    vector: SSAValue
    at_floor: bool


def as_floor_test(condition: SSAValue, floor: float) -> FloorTest | None:
    condition = per_row(condition)
    if (negation := operands(condition, "xor")) and number(negation[1]) == 1:
        inner = as_floor_test(negation[0], floor)
        return inner and FloorTest(inner.vector, not inner.at_floor)
    sides = either_order(condition, "eq", "ne", "lt", "le", "gt", "ge")
    for (vector, bound), (at_most, above) in zip(sides, [("le", "gt"), ("ge", "lt")], strict=False):
        if number(bound) == floor and (kind := kind_of(condition)) in ("eq", "ne", at_most, above):
            return FloorTest(per_row(vector), at_floor=kind in ("eq", at_most))
    return None


class Guard(NamedTuple):
    """A choice that gives `guarded`, except for a finite `fallback` in the rows where a maximum is -inf."""

    guarded: SSAValue
    fallback: float


def as_guard(value: SSAValue, maxima: Collection[SSAValue]) -> Guard | None:
    if choice := operands(value, "select"):
        condition, *arms = choice
        if (test := as_floor_test(condition, -math.inf)) and test.vector in maxima:
            fill, guarded = arms if test.at_floor else reversed(arms)
            if (fallback := number(fill)) is not None and math.isfinite(fallback):
                return Guard(guarded, fallback)
    return None


def row_reduction(value: SSAValue, *kinds: str) -> tile.ReduceOp | None:
    """The op that gives `value`, if it reduces the rows of a matrix that is wide enough to fold, by one of `kinds`."""
    op = value.owner
    if not isinstance(op, tile.ReduceOp) or op.kind.data not in kinds or op.axis.value.data != 1:
        return None
    return op if len(shape := shape_of(op.source)) == 2 and shape[1] >= FOLDED_COLUMNS else None


def guarded_result(maximum: Variable, fallback: float) -> SSAValue:
    """Give what follows the loop the `fallback` in rows that its steps leave at -inf. Returns the guarded value."""
    b = Builder.after(maximum.op)
    fill = b.select(has_steps(b, maximum.op), fallback, -math.inf)
    return wrap_uses(maximum.result, lambda result: b.select(b.map("ne", result, -math.inf), result, fill))


def recognise(loop: scf.ForOp, variable: Variable, with_others: bool = False) -> OnlineSoftmax | None:
    """The softmax of a variable that each step raises to `rowmax(scores) * gain`, and then perhaps guards."""
    raised = variable.yielded
    for arm in operands(variable.yielded, "select")[1:]:
        if (guard := as_guard(variable.yielded, [arm])) and guard.guarded is arm:
            raised = arm
    for own, other in either_order(raised, "max", "max_nan"):
        if own is variable.argument and element_of(own) == f32:
            (atom, gain), *others = terms_of(other, lambda same: same)
            if atom and not others and (reduction := row_reduction(atom, "max", "max_nan")):
                return _check(loop, variable, raised, reduction.source, gain, with_others)
    return None


def _check(
    loop: scf.ForOp, maximum: Variable, raised: SSAValue, scores: SSAValue, gain: Factor, with_others: bool
) -> OnlineSoftmax:
    """Raise `DeclinedError` unless the loop uses a running maximum only as an online softmax does."""
    old, at = maximum.argument, defining_op(raised)
    tainted = dependents([old], within=loop)

    def unguarded(value: SSAValue) -> SSAValue:
        guard = as_guard(value, [raised])
        if guard and [x for x, _ in terms_of(guard.guarded, unguarded)] == [raised]:
            return guard.guarded
        difference = _kept_unless_positive(value)
        return difference if difference and is_never_positive(terms_of(difference, unguarded)) else value

    def is_never_positive(terms: Terms) -> bool:
        rate = next((factor * -1.0 for atom, factor in terms if atom is raised), ONE)
        minuends = [(old, rate)], terms_of(scores, lambda same: same, rate * gain)
        is_difference = any(same_terms(terms, [*minuend, (raised, rate * -1.0)]) for minuend in minuends)
        return is_difference and rate.constant > 0 and not rate.powers

    weights: list[SSAValue] = []
    rescales: list[SSAValue] = []
    others: list[SSAValue] = []
    units: list[Factor] = []
    keeps_empty_sums = False
    for op in loop.body.block.ops:
        if not isinstance(op, tile.MapOp) or op.result not in tainted:
            continue
        if op.kind.data == "exp2":
            terms = terms_of(op.args[0], unguarded)
            unit = next((factor * -1.0 for atom, factor in terms if atom is raised), ONE)
            if same_terms(terms, [(old, unit), (raised, unit * -1.0)]) and op.result.type == old.type:
                rescales.append(op.result)
                units.append(unit)
            elif same_terms(terms, [*terms_of(scores, unguarded, unit * gain), (raised, unit * -1.0)]):
                weights.append(op.result)
                units.append(unit)
            elif with_others and [atom for atom, _ in terms if atom in tainted] == [raised]:
                others.append(op.result)
                units.append(unit)
        elif (guard := as_guard(op.result, [raised])) and guard.guarded in weights and guard.fallback == 0:
            weights.append(op.result)
        elif (guard := as_guard(op.result, [old, raised])) and guard.guarded in rescales:
            rescales.append(op.result)
            keeps_empty_sums |= guard.fallback != 0
        elif _masks_again(op.result, weights, scores):
            weights.append(op.result)

    if not weights or not rescales or scores in tainted or not all(unit.close_to(units[0]) for unit in units):
        raise DeclinedError(at, "the weights and the rescaling are not both exponentials relative to this maximum")
    unit, first = units[0], number(maximum.initial)
    # From a maximum of -inf, a unit that is not positive gives NaN in the source too.
    if unit.constant <= 0 or (unit.powers and first != -math.inf) or any(defined_in(s, loop) for s, _ in unit.powers):
        raise DeclinedError(at, "the scale inside the exponentials may not be positive, or changes between steps")
    for op in loop.body.block.ops:
        if (effect := first_effect(op)) and not tainted.isdisjoint(inputs_of(op)):
            raise DeclinedError(effect, "a value that depends on the running maximum is written inside the loop")

    sums = []
    for variable in variables_of(loop):
        if variable != maximum and variable.yielded in tainted:
            total = as_sum(variable)
            if total is None or total.factor not in rescales or not _is_linear(total, tainted, weights + others):
                owner = variable.yielded.owner
                reason = "a carried value is not a rescaled sum that is linear in the weights"
                raise DeclinedError(owner if isinstance(owner, Operation) else at, reason)
            sums.append(total)
    found = tuple(weights), tuple(rescales), tuple(sums), tuple(others)
    softmax = OnlineSoftmax(loop, maximum, scores, gain, unit, raised, *found)
    if keeps_empty_sums and not _is_zero_in_empty_rows(softmax):
        raise DeclinedError(at, "rows whose maximum is -inf keep their sums, which may not be 0")
    return softmax


def _is_zero_in_empty_rows(softmax: OnlineSoftmax) -> bool:
    """Whether the sums are 0 wherever the maximum is -inf, so that any finite factor rescales them there."""
    starts = {total.variable.initial for total in softmax.sums if number(total.variable.initial) != 0}
    if softmax.others or not starts:
        return not softmax.others
    before = variable_of(softmax.maximum.initial)
    if before is None or not isinstance(before.op, scf.ForOp) or before.result is not softmax.maximum.initial:
        return False
    earlier = recognise(before.op, before)
    return bool(earlier and starts <= {x.variable.result for x in earlier.sums} and _is_zero_in_empty_rows(earlier))


def _kept_unless_positive(value: SSAValue) -> SSAValue | None:
    """The `x` of `where(x <= 0, x, -inf)`, which is another guard against the NaN of a row that is at -inf."""
    if (choice := operands(value, "select")) and (test := operands(choice[0], "le")):
        return choice[1] if test[0] is choice[1] and (number(test[1]), number(choice[2])) == (0, -math.inf) else None
    return None


def _masks_again(value: SSAValue, weights: Collection[SSAValue], scores: SSAValue) -> bool:
    """Whether `value` zeroes the weights under the mask that has already made them zero."""
    second, first = operands(value, "select"), operands(scores, "select")
    if not (first and second and first[0] is second[0] and second[1] in weights):
        return False
    return number(second[2]) == 0 and number(first[2]) == -math.inf


def _is_linear(total: Sum, tainted: Collection[SSAValue], weights: Collection[SSAValue]) -> bool:
    """Whether all that a step adds to the sum scales by a positive c when a row of the weights does."""

    def is_linear_product(dot: tile.DotOp) -> bool:
        return dot.transpose_a is None and is_linear(dot.a) and dot.b not in tainted

    def is_linear(value: SSAValue) -> bool:
        op = value.owner
        if value in weights or number(value) == 0:
            return True
        if value not in tainted or not is_tile(value) or not is_float(value):
            return False
        if isinstance(op, tile.DotOp):
            return is_linear_product(op) and is_linear(op.accumulator)
        if isinstance(op, tile.ReduceOp | tile.ExpandOp):
            adds = isinstance(op, tile.ExpandOp) or op.kind.data == "add"
            return adds and op.axis.value.data == 1 and is_linear(op.source)
        match kind_of(value), *defining_op(value).operands:
            case "add" | "sub" | "cast" | "abs" | "max" | "min", *args:
                return all(map(is_linear, args))
            case "select", condition, *arms:
                return condition not in tainted and all(map(is_linear, arms))
            case "div", dividend, divisor:
                return divisor not in tainted and is_linear(dividend)
        return any(other not in tainted and is_linear(own) for own, other in either_order(value, "mul"))

    return all(map(is_linear, total.terms)) and all(map(is_linear_product, total.products))
