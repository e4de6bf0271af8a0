"""Rewrites from other spellings of the online softmax to the textbook's, for `attn-respell-softmax`.

Each takes a kernel's running maxima in program order, and yields what it has changed. A loop that continues an
earlier one takes over that one's new variables. They raise `DeclinedError`, perhaps after changing the kernel.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.dialects.builtin import f32
from xdsl.ir import Operation, SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import (
    Variable,
    add_variable,
    defining_op,
    inputs_of,
    terminator,
    users,
    variables_of,
    wrap_uses,
)
from attncc.dialects.functions import COMPARISONS
from attncc.dialects.types import element_of, shape_of
from attncc.passes.analysis.match import either_order, kind_of, number, operands, per_row
from attncc.passes.analysis.memory import origins
from attncc.passes.analysis.recurrence import has_steps
from attncc.passes.analysis.slices import dependents, is_pure, recompute
from attncc.passes.base import DeclinedError
from attncc.passes.softmax.online_softmax import as_floor_test, as_guard, guarded_result
from attncc.passes.softmax.rows import finite, times_rows
from attncc.passes.softmax.running_maxima import softmax_of
from attncc.passes.softmax.shift_invariance import Drift, Scaled, Shifted, drifts_in_step
from attncc.passes.softmax.symbolic import Factor, Terms, terms_of


class Change(NamedTuple):
    loop: Operation
    at: Operation
    text: str
    shifts: bool = False
    """Whether the loop now ends with another maximum, which no result may notice."""
    denominator: SSAValue | None = None
    """A result of the loop that must be the sum of the weights. Then the other sums are 0 wherever it is."""


class _Step(NamedTuple):
    """How a step raises a maximum: `raised = max(old, peak)`."""

    raised: SSAValue
    peak: SSAValue


def _step_of(maximum: Variable) -> _Step | None:
    block = maximum.argument.owner
    for op in users(maximum.argument):
        if op.parent is block and isinstance(op, tile.MapOp):
            for own, peak in either_order(op.result, "max", "max_nan"):
                if own is maximum.argument and peak.type == own.type and defining_op(peak).parent is block:
                    return _Step(op.result, peak)
    return None


def _exponentials(loop: Operation, raised: SSAValue) -> list[tuple[SSAValue, Terms]]:
    """Those of a step, each with its exponent. The guards of the maximum are left out."""

    def unguarded(value: SSAValue) -> SSAValue:
        return raised if (guard := as_guard(value, [raised])) and guard.guarded is raised else value

    results = [op.result for op in loop.regions[0].block.ops if isinstance(op, tile.MapOp)]
    return [(x, terms_of(operands(x, "exp2")[0], unguarded)) for x in results if kind_of(x) == "exp2"]


def _factor_of(atom: SSAValue, terms: Terms) -> Factor | None:
    factors = [factor for other, factor in terms if other is atom]
    return factors[0] if len(factors) == 1 else None


def _cancel_exponentials(loop: Operation, raised: SSAValue) -> None:
    """Put 1 in place of `exp(raised - raised)`."""
    for value, terms in _exponentials(loop, raised):
        if [atom for atom, _ in terms] == [raised, raised] and terms[0][1].close_to(terms[1][1] * -1.0):
            value.replace_all_uses_with(Builder.after_definition(value).constant(1.0, value.type))


def unfold_lse(maxima: Sequence[Variable]) -> Iterator[Change]:
    """Carry `m` and `l` in place of `lse = m + log(l)`, and raise the maximum from `m`.

    Before:  new = max(lse, peak);  lse = new + log(exp(lse - new) + sum)
    After:   new = max(m, peak);    l = l * exp(m - new) + sum
    """
    unfolded: dict[SSAValue, tuple[SSAValue, SSAValue]] = {}
    for lse in maxima:
        step, loop = _step_of(lse), lse.op
        terms = terms_of(lse.yielded, lambda same: same)
        logarithms = [(atom, factor) for atom, factor in terms if atom and kind_of(atom) in ("log", "log2")]
        if not step or len(terms) != 2 or not logarithms or not isinstance(loop, scf.ForOp):
            continue
        ((logarithm, weight), *_), at = logarithms, defining_op(lse.yielded)
        if (own := _factor_of(step.raised, terms)) is None or not own.close_to(Factor()) or weight.powers:
            continue
        (total,), before = operands(logarithm, "log", "log2"), Builder.before(loop)
        unit = (weight * (math.log(2) if kind_of(logarithm) == "log" else 1.0)).inverse()
        start, first = unfolded.get(lse.initial) or (lse.initial, before.constant(1.0, total.type))
        maximum = next((variable for variable in variables_of(loop) if variable.yielded is step.raised), None)
        if maximum is None:
            maximum = add_variable(loop, start, "m")
            maximum.set_yielded(step.raised)
        elif maximum.initial is not start:
            raise DeclinedError(at, "this running LSE does not start at the maximum that is carried beside it")
        denominator = add_variable(loop, first, "l")
        denominator.set_yielded(total)

        for value, exponent in _exponentials(loop, step.raised):
            b, inner = Builder.after_definition(value), dependents([lse.argument, logarithm], within=loop)
            old, new = _factor_of(lse.argument, exponent), _factor_of(logarithm, exponent)
            known = {step.raised: step.raised}
            known |= {lse.argument: maximum.argument} if old and old.close_to(unit) else {}
            known |= {logarithm: b.constant(0.0, total.type)} if new and new.close_to(weight * unit * -1.0) else {}
            plain = recompute(b, value, known, lambda op, inner=inner: is_pure(op) and op.results[0] in inner)
            if lse.argument in known:
                plain = times_rows(b, plain, denominator.argument)
            if logarithm in known:
                plain = times_rows(b, plain, b.map("div", 1.0, total))
            if len(known) > 1:
                value.replace_all_uses_with(plain)
        defining_op(step.raised).operands = [maximum.argument, step.peak]
        _cancel_exponentials(loop, step.raised)

        def folded(b: Builder, m: SSAValue, l: SSAValue, like: SSAValue = logarithm, by: Factor = weight) -> SSAValue:
            return b.add(m, b.mul(b.like(defining_op(like), [l]).results[0], by.build(b)))

        inside = folded(Builder.at_start(loop.body.block), maximum.argument, denominator.argument)
        lse.argument.replace_all_uses_with(inside)
        result = named(folded(Builder.after(loop), maximum.result, denominator.result), lse.result.name_hint)
        lse.result.replace_all_uses_with(result)
        unfolded[result] = maximum.result, denominator.result
        yield Change(loop, at, "the running LSE becomes a maximum and a sum, with one logarithm at the end", True)


def share_maximum(maxima: Sequence[Variable]) -> Iterator[Change]:
    """Take a tile's weights relative to the running maximum, in place of the tile's own, if that cancels.

    Before:  p = exp(s - peak) * exp(peak - new)         After:  p = exp(s - new)
    """
    for maximum in maxima:
        if (step := _step_of(maximum)) is None or not isinstance(loop := maximum.op, scf.ForOp):
            continue
        raising, body = defining_op(step.raised), loop.body.block
        peaks = [step.peak, *_guards_of(step.peak)]
        uses = [use for peak in peaks for use in peak.uses if _is_shift(use.operation, raising, peaks)]
        units = [_factor_of(maximum.argument, terms) for _, terms in _exponentials(loop, step.raised)]
        relative = dependents((x for use in uses for x in use.operation.results), within=loop)
        if not any(kind_of(x) == "exp2" for x in relative) or (unit := next(filter(None, units), None)) is None:
            continue
        failure = "the weights are relative to each tile's own maximum, which does not cancel"
        seeds = dict.fromkeys(peaks, Shifted({step.peak: unit.inverse()}))
        drifts = _drifts(seeds, [op for op in body.ops if op is not raising], failure)
        if not drifts.keys().isdisjoint(terminator(body).operands):
            raise DeclinedError(defining_op(step.peak), failure)
        b = Builder.after_definition(step.peak)
        b.insert(raising)
        shift = finite(b, step.raised)
        for use in uses:
            use.operation.operands[use.index] = shift
        _cancel_exponentials(loop, step.raised)
        yield Change(loop, defining_op(step.peak), "the weights become relative to the running maximum")


def _guards_of(peak: SSAValue) -> list[SSAValue]:
    """The values that are this maximum, except for a constant where it is -inf."""
    results = (x for op in users(peak) for x in op.results)
    return [x for x in results if (guard := as_guard(x, [peak])) and guard.guarded is peak]


def _is_shift(op: Operation, raising: Operation, peaks: Sequence[SSAValue]) -> bool:
    """Whether an op that uses a tile's maximum does more than guard it, test it or raise the running one."""
    is_test = isinstance(op, tile.MapOp) and op.kind.data in COMPARISONS
    return op is not raising and not is_test and not any(result in peaks for result in op.results)


def _drifts(
    seeds: Mapping[SSAValue, Shifted | Scaled], ops: Sequence[Operation], failure: str
) -> Mapping[SSAValue, Drift]:
    try:
        return drifts_in_step(seeds, ops)
    except DeclinedError as error:
        raise DeclinedError(error.op, f"{failure} before this op") from None


def defer_division(maxima: Sequence[Variable]) -> Iterator[Change]:
    """Carry `acc * l` in place of an average `acc`, and divide once.

    Before:  acc = acc * (l * alpha / l_new) + dot(p / l_new, v)       After:  acc = acc * alpha + dot(p, v)
    """
    undivided: dict[tuple[SSAValue, SSAValue], SSAValue] = {}
    for loop in dict.fromkeys(maximum.op for maximum in maxima if isinstance(maximum.op, scf.ForOp)):
        for total in variables_of(loop):
            guards = (x for op in users(total.yielded) for x in op.results if _guards_sum(x, total.yielded))
            divisors = [total.yielded, *guards]
            quotients = [x for x in dependents(divisors, within=loop) if _divides_by(x, divisors)]
            divided = dependents(quotients, within=loop)
            for average in variables_of(loop):
                if average.yielded in divided and _has_rows_of(average.value, total.value):
                    at = defining_op(average.yielded)
                    start = undivided.get((average.initial, total.initial)) or _times_start(average, total)
                    average.set_sources([start, _step_without_division(average, total, divisors)])
                    undivided[_divide_result(average, total), total.result] = average.result
                    yield Change(loop, at, "the division of this sum moves out of the loop", denominator=total.result)


def _guards_sum(value: SSAValue, total: SSAValue) -> bool:
    """Whether a value is the sum, except for a constant where that is 0."""
    choice = operands(value, "select")
    test = as_floor_test(choice[0], 0) if choice else None
    return test == (total, False) and choice[1] is total and bool(number(choice[2]))


def _divides_by(value: SSAValue, divisors: Sequence[SSAValue]) -> bool:
    return bool(pair := operands(value, "div", "div_rn")) and per_row(pair[1]) in divisors


def _has_rows_of(value: SSAValue, vector: SSAValue) -> bool:
    is_matrix = len(shape_of(value)) == 2 and shape_of(value)[:1] == shape_of(vector)
    return is_matrix and element_of(value) == element_of(vector) == f32


def _times_start(average: Variable, total: Variable) -> SSAValue:
    """What the undivided sum starts as. A loop without steps must give the average back from that."""
    if number(average.initial) == 0:
        return average.initial
    if not 0 < (number(total.initial) or 0) < math.inf:
        reason = "this average does not start at 0, and its denominator may, so it is divided in each step"
        raise DeclinedError(defining_op(average.yielded), reason)
    return times_rows(Builder.before(average.op), average.initial, total.initial)


def _step_without_division(average: Variable, total: Variable, divisors: Sequence[SSAValue]) -> SSAValue:
    """The new average times the new denominator, as a function of the old average times the old denominator.

    If the step is inversely proportional to the one denominator, and has the other only in that product, both may be 1.
    """
    loop, block = average.op, average.op.regions[0].block
    old, new = total.argument, total.yielded
    seeds = {old: Scaled({old: 1}), average.argument: Scaled({old: -1})} | dict.fromkeys(divisors, Scaled({new: 1}))
    ops, work = set[Operation](), [average.yielded]
    while work:
        if (value := work.pop()) not in seeds and (op := defining_op(value)).parent is block and op not in ops:
            ops.add(op)
            work += inputs_of(op)
    failure = "each step divides this sum, by a denominator that does not cancel"
    drifts = _drifts(seeds, [op for op in block.ops if op in ops], failure)
    if drifts.get(average.yielded) != Scaled({new: -1}):
        raise DeclinedError(defining_op(average.yielded), f"{failure} in the next")
    for value in dependents([average.argument], within=loop):
        for use in value.uses:
            if use.operation not in ops and (use.operation, use.index) not in average.ports:
                raise DeclinedError(use.operation, "this needs the average of each step, so its division stays")
    b, changed = Builder.before(terminator(block)), dependents([old, *divisors], within=loop)
    ones = dict.fromkeys([old, *divisors], b.constant(1.0, new.type))
    return recompute(b, average.yielded, ones, lambda op: op in ops and not changed.isdisjoint(op.results))


def _divide_result(average: Variable, total: Variable) -> SSAValue:
    b = Builder.after(average.op)
    b.location = defining_op(average.yielded).location
    reciprocal = b.select(b.map("ne", total.result, 0.0), b.map("div", 1.0, total.result), 0.0)
    return wrap_uses(average.result, lambda result: times_rows(b, result, reciprocal))


def drop_stand_in(maxima: Sequence[Variable]) -> Iterator[Change]:
    """Guard the running maximum where it is subtracted, in place of giving an empty tile a maximum of its own.

    Before:  new = max(m, where(peak == -inf, c, peak));  p = exp(s - new)
    After:   new = max(m, peak);                          p = exp(s - where(new == -inf, c, new))
    """
    floors: dict[SSAValue, float] = {}
    starts: list[tuple[Variable, Operation, float]] = []
    for maximum in maxima:
        step = _step_of(maximum)
        arms = operands(step.peak, "select")[1:] if step and step.raised is maximum.yielded else ()
        if not step or not (guard := as_guard(step.peak, arms)) or step.peak not in _guards_of(guard.guarded):
            continue
        b, at = Builder.after_definition(step.raised), defining_op(step.peak)
        for idle in _guards_of(step.raised):
            idle.replace_all_uses_with(step.raised)
        raised = named(b.like(defining_op(step.raised), [maximum.argument, guard.guarded]).results[0], "raised")
        step.raised.replace_all_uses_with(b.select(b.map("ne", raised, -math.inf), raised, guard.fallback))
        maximum.set_yielded(raised)
        floors[guarded_result(maximum, guard.fallback)] = guard.fallback
        starts.append((maximum, at, guard.fallback))
        yield Change(maximum.op, at, "an empty tile leaves the running maximum as it is", True)
    for maximum, at, fallback in starts:  # A row without scores must end at the same maximum.
        for start in origins([maximum.initial], lambda _: ()):
            least = floors.get(start, number(start))
            if least is None or -math.inf < least < fallback:
                raise DeclinedError(at, "the maximum may start below what an empty tile raises it to")


def hoist_floor(maxima: Sequence[Variable]) -> Iterator[Change]:
    """Raise the maximum to a constant floor once, before the loop.

    Before:  new = max(m, max(peak, c))         After:  (m starts at max(m, c))  new = max(m, peak)
    """
    for maximum in maxima:
        if not isinstance(loop := maximum.op, scf.ForOp) or (clamp := _floor_under(maximum.yielded)) is None:
            continue
        at, (clamped, floor) = defining_op(clamp), operands(clamp, "max", "max_nan")
        clamp.replace_all_uses_with(clamped)
        softmax, b, old = softmax_of(maximum), Builder.before(loop), maximum.initial
        start = b.map("max", old, b.select(has_steps(b, loop), number(floor) or 0.0, -math.inf))
        rescale = b.map("exp2", b.mul(b.sub(old, start), softmax.unit.build(b)))
        rescale = b.select(b.map("ne", start, -math.inf), rescale, 1.0)
        maximum.set_sources([start, maximum.yielded])
        for total in (total.variable for total in softmax.sums if number(total.variable.initial) != 0):
            total.set_sources([times_rows(b, total.initial, rescale), total.yielded])
        yield Change(loop, at, "the floor of the running maximum is applied once, before the loop")


def _floor_under(raised: SSAValue) -> SSAValue | None:
    """The `max(x, constant)` that a maximum is, or is raised from, if nothing else sees what lies between."""
    for value in [raised, *operands(raised, "max", "max_nan")]:
        pair = operands(value, "max", "max_nan")
        if pair and (floor := number(pair[1])) is not None and math.isfinite(floor):
            return value if (pair[0] if value is raised else value).has_one_use() else None
    return None
