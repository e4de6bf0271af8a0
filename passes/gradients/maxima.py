"""Make the sums of an online softmax plain ones, by putting the final maximum in place of the running one."""

import contextlib
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.dialects.builtin import i32
from xdsl.ir import Operation, SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import (
    Variable,
    add_variable,
    find,
    terminator,
    users,
    variable_of,
    variables_of,
    wrap_uses,
)
from attncc.dialects.types import is_tile, shape_of, shaped
from attncc.passes.analysis.match import kind_of, number, operands
from attncc.passes.analysis.slices import recompute
from attncc.passes.base import DeclinedError
from attncc.passes.gradients.residues import shift_weights
from attncc.passes.gradients.weights import recompute_weights, stand_in
from attncc.passes.softmax.online_softmax import OnlineSoftmax, as_floor_test, recognise
from attncc.passes.softmax.rows import finite, times_rows
from attncc.passes.softmax.shift_invariance import check_shift_invariance

_BEFORE_THE_LOOP = -1
"""The position of a maximum that no score has raised."""


@dataclass(frozen=True)
class Maximum:
    softmax: OnlineSoftmax
    denominator: Variable | None
    """The sum of the weights, if the loop has one."""
    matters: bool
    """Whether the outputs would change if it were off, so that it has a cotangent of its own."""

    @property
    def variables(self) -> list[Variable]:
        return [self.softmax.maximum, *(total.variable for total in self.softmax.sums)]

    @property
    def starts_and_scores(self) -> list[SSAValue]:
        """All that the weights are made of."""
        starts = (self.softmax.maximum, *filter(None, [self.denominator]))
        return [*(variable.initial for variable in starts), self.softmax.scores]


def find_maxima(kernel: tile.KernelOp, among: Collection[Operation] | None = None) -> dict[Variable, Maximum]:
    """The running maxima that can be frozen. Only `among` these ops, or all, can make one matter."""
    softmaxes: list[OnlineSoftmax] = []
    for loop in find(kernel, scf.ForOp):
        for variable in variables_of(loop):
            with contextlib.suppress(DeclinedError):
                softmaxes += filter(None, [recognise(loop, variable, with_others=True)])
    found: dict[Variable, Maximum] = {}
    for softmax in softmaxes:
        try:
            check_shift_invariance(softmax, softmaxes, among)
            matters = False
        except DeclinedError:
            matters = True
        if not matters or softmax.maximum.yielded is softmax.raised:
            earlier = [maximum.denominator for maximum in found.values() if maximum.denominator]
            found[softmax.maximum] = Maximum(softmax, _denominator(softmax, earlier), matters)
    return found


def _denominator(softmax: OnlineSoftmax, earlier: Sequence[Variable]) -> Variable | None:
    """It must never be negative."""
    for total in softmax.sums if not softmax.others else ():
        start = number(total.variable.initial)
        if softmax.is_denominator(total) and (
            variable_of(total.variable.initial) in earlier if start is None else start >= 0
        ):
            return total.variable
    return None


def final_state(b: Builder, maximum: Maximum) -> list[SSAValue]:
    """What is noted of the maximum and the sums.

    If it can, the state is shifted to the LSE. That does not depend on the maximum, which may then still go stale.
    """
    peak, *sums = (variable.result for variable in maximum.variables)
    if maximum.matters or maximum.denominator is None:
        return [peak, *sums]
    total, unit = maximum.denominator.result, maximum.softmax.unit.build(b)
    lse = named(b.add(peak, b.mul(b.map("log2", total), b.map("div_rn", 1.0, unit))), "lse")
    shrink = b.select(b.map("ne", total, 0.0), b.map("exp2", b.mul(b.sub(peak, lse), unit)), 0.0)
    return [lse, *(times_rows(b, value, shrink) for value in sums)]


def _positions(b: Builder, softmax: OnlineSoftmax) -> SSAValue:
    """The number of each of a step's columns, among those of all steps."""
    columns = shape_of(softmax.scores)[1]
    return b.expand(b.add(b.range(columns), b.mul(softmax.loop.body.block.args[0], columns)), 0)


def track_position(softmax: OnlineSoftmax) -> SSAValue:
    """Have the loop find each row's first largest score. Its own maximum stays as `attn-find-softmax` wants it."""
    loop, type_ = softmax.loop, shaped(i32, shape_of(softmax.raised))
    best = add_variable(loop, softmax.maximum.initial, "best")
    position = add_variable(loop, Builder.before(loop).constant(_BEFORE_THE_LOOP, type_), "position")
    b = Builder.before(terminator(loop.body.block))
    peak = b.reduce("max", softmax.scores, 1)
    is_peak = b.map("eq", softmax.scores, b.expand(peak, 1))
    own = b.reduce("min", b.select(is_peak, _positions(b, softmax), 2**31 - 1), 1)
    peak = b.mul(peak, softmax.gain.build(b))
    position.set_yielded(b.select(b.map("gt", peak, best.argument), own, position.argument))
    best.set_yielded(b.map("max", best.argument, peak))
    return position.result


def _largest_score(softmax: OnlineSoftmax, position: SSAValue) -> SSAValue:
    """The maximum as a plain sum, of the one score at the position."""
    b = Builder.before(softmax.loop)
    first = b.select(b.map("eq", position, _BEFORE_THE_LOOP), softmax.maximum.initial, 0.0)
    total, b = add_variable(softmax.loop, first, "largest"), Builder.before(terminator(softmax.loop.body.block))
    is_largest = b.map("eq", b.expand(position, 1), _positions(b, softmax))
    scores = b.select(is_largest, b.mul(softmax.scores, softmax.gain.build(b)), 0.0)
    total.set_yielded(b.add(total.argument, b.reduce("add", scores, 1)))
    return total.result


def freeze(
    maximum: Maximum, recalled: Mapping[Variable, SSAValue], position: SSAValue | None, corrects: bool = False
) -> None:
    """Rewrite the loop to add up weights that are relative to the final state, which is `recalled` before it.

    What follows the loop gets the recalled state. Each sum there stands in for

        (plain sum) * denominator + initial * exp2(unit * (initial maximum - maximum))

    The maximum is a constant. If it matters, it stands in for the score at `position`, and the sums fall as that rises.
    If the pass `corrects` for the residue, it stands in for a shift, and the weights fall.
    """
    softmax, loop, peak = maximum.softmax, maximum.softmax.loop, recalled[maximum.softmax.maximum]
    uses = {variable: set(variable.result.uses) for variable in maximum.variables}
    total = maximum.denominator and recalled[maximum.denominator]
    guard = maximum.denominator and _guard_of(maximum.denominator.result)
    largest = position and _largest_score(softmax, position)
    weights = _rewrite_steps(softmax, peak, total)

    before, b = Builder.before(loop), Builder.after(loop)
    unit, shift = softmax.unit.build(before), None
    carried = before.map("exp2", before.mul(before.sub(softmax.maximum.initial, finite(before, peak)), unit))
    if corrects and maximum.denominator and total:
        first = before.map("div", before.mul(maximum.denominator.initial, carried), total)
        shift = shift_weights(loop, weights, before.select(before.map("gt", total, 0.0), first, 0.0))
        carried = b.sub(carried, b.mul(stand_in(b, carried), shift))
    if maximum.denominator and total and guard:  # so that it cancels the guarded one that the kernel divides by
        factor = recompute(b, guard, {maximum.denominator.result: total}, lambda op: op.parent is loop.parent)
    else:
        factor = total
    originals = {softmax.maximum: b.map("div", shift, b.mul(unit, math.log(2))) if shift else largest}
    for variable in maximum.variables[1:]:
        value, initial = variable.result, variable.initial
        variable.set_sources([before.constant(0, initial.type), variable.yielded])
        if total and factor:  # an empty row's cotangents need not be finite
            value = times_rows(b, value, factor)
            value = value if len(shape_of(value)) == 2 else b.select(b.map("gt", total, 0.0), value, 0.0)
        if number(softmax.maximum.initial) != -math.inf:
            value = b.add(value, times_rows(b, initial, carried))
        if largest:
            value = b.sub(value, times_rows(b, recalled[variable], b.mul(largest, b.mul(unit, math.log(2)))))
        originals[variable] = value
    for variable, original in originals.items():
        variable.result.replace_uses_with_if(stand_in(b, recalled[variable], original), uses[variable].__contains__)
    if guard and factor:
        wrap_uses(guard, lambda own: stand_in(Builder.after_definition(own), factor, own))


def _rewrite_steps(softmax: OnlineSoftmax, peak: SSAValue, denominator: SSAValue | None) -> SSAValue:
    """Returns the weights."""
    weights, b = recompute_weights(softmax, peak, denominator), Builder.before(softmax.loop)
    for value in softmax.weights:
        value.replace_all_uses_with(weights)
    for value in softmax.rescales:
        value.replace_all_uses_with(b.constant(1, value.type))
    softmax.raised.replace_all_uses_with(peak)
    softmax.maximum.argument.replace_all_uses_with(peak)
    return weights


def _guard_of(denominator: SSAValue) -> SSAValue | None:
    """A value that is the denominator, except for a constant where that is 0."""
    for op in users(denominator):
        if isinstance(op, tile.MapOp) and kind_of(op.result) == "select" and is_tile(op.args[0]):
            test, (_, kept, fill) = as_floor_test(op.args[0], 0), operands(op.result, "select")
            if test and test.vector is denominator is kept and not test.at_floor and number(fill):
                return op.result
    return None
