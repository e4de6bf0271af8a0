"""Recognise the online-softmax recurrence in a loop, from its dataflow."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.dialects.builtin import f32
from xdsl.ir import Operation, SSAValue

from attncc.dialects import tile
from attncc.dialects.attn import FOLDED_COLUMNS
from attncc.dialects.control import Variable, defined_in, inputs_of, variables_of
from attncc.dialects.types import element_of, is_float, is_tile, shape_of
from attncc.passes.analysis.match import either_order, kind_of, number, operands, per_row
from attncc.passes.analysis.recurrence import Sum, as_sum
from attncc.passes.analysis.slices import dependents, first_effect
from attncc.passes.base import DeclinedError
from attncc.passes.softmax.symbolic import ONE, Factor, same_terms, terms_of


@dataclass(frozen=True)
class OnlineSoftmax:
    """The parts of a recurrence, named as in `attn.softmax`."""

    loop: scf.ForOp
    maximum: Variable
    scores: SSAValue
    gain: Factor
    unit: Factor
    raised: SSAValue
    weights: tuple[SSAValue, ...]
    rescales: tuple[SSAValue, ...]
    sums: tuple[Sum, ...]

    def is_denominator(self, total: Sum) -> bool:
        """Whether it adds up the weights themselves, and so is 0 only in rows that have seen no score."""
        sources = [term.owner.source for term in total.terms if isinstance(term.owner, tile.ReduceOp)]
        while sources and (narrowed := operands(sources[0], "cast")):
            sources[0] = narrowed[0]
        return len(total.inputs) == len(sources) == 1 and sources[0] in self.weights


def tested_against(condition: SSAValue, floor: float) -> tuple[SSAValue, bool] | None:
    """If `condition` asks whether a vector is at its floor: the vector, and the outcome where it is."""
    condition = per_row(condition)
    if (negation := operands(condition, "xor")) and number(negation[1]) == 1:
        inner = tested_against(negation[0], floor)
        return inner and (inner[0], not inner[1])
    for side, (tested, bound) in enumerate(either_order(condition, "eq", "ne", "lt", "le", "gt", "ge")):
        outcomes = {"eq": True, "ne": False, ("le", "ge")[side]: True, ("gt", "lt")[side]: False}
        if number(bound) == floor and (kind := kind_of(condition)) in outcomes:
            return per_row(tested), outcomes[kind]
    return None


def guard(value: SSAValue, maxima: Collection[SSAValue]) -> tuple[SSAValue, float] | None:
    """If `value` is `x` except for a finite constant where one of the maxima is -inf: `x` and the constant."""
    choice = operands(value, "select")
    test = choice and tested_against(choice[0], -math.inf)
    if test and test[0] in maxima:
        fallback = number(choice[1 if test[1] else 2])
        if fallback is not None and math.isfinite(fallback):
            return choice[2 if test[1] else 1], fallback
    return None


def _row_maximum(value: SSAValue) -> tuple[SSAValue, Factor] | None:
    """The scores and the gain, if `value` is `rowmax(scores) * gain`."""
    (atom, gain), *others = terms_of(value, lambda same: same)
    op = atom and atom.owner
    if others or not isinstance(op, tile.ReduceOp) or op.kind.data not in ("max", "max_nan"):
        return None
    shape = shape_of(op.source)
    return (op.source, gain) if op.axis.value.data == 1 and len(shape) == 2 and shape[1] >= FOLDED_COLUMNS else None


def running_maxima(loop: scf.ForOp) -> Iterator[tuple[Variable, SSAValue, SSAValue, Factor]]:
    """Each variable that the loop raises to a tile's row maxima, with its new value, the scores and their gain."""
    for variable in variables_of(loop):
        argument, yielded = variable.argument, variable.yielded
        arms = operands(yielded, "select")[1:]
        raised = next((arm for arm in arms if (found := guard(yielded, [arm])) and found[0] is arm), yielded)
        for own, other in either_order(raised, "max", "max_nan"):
            if own is argument and element_of(own) == f32 and (found := _row_maximum(other)):
                yield variable, raised, *found


def recognise(loop: scf.ForOp, maximum: Variable, raised: SSAValue, scores: SSAValue, gain: Factor) -> OnlineSoftmax:
    """Check that the loop uses a running maximum only as an online softmax does."""
    old, at = maximum.argument, raised.owner
    assert isinstance(at, tile.MapOp)
    tainted = dependents([old], within=loop)

    def unguarded(value: SSAValue) -> SSAValue:
        found = guard(value, [raised])
        return found[0] if found and [atom for atom, _ in terms_of(found[0], unguarded)] == [raised] else value

    weights: list[SSAValue] = []
    rescales: list[SSAValue] = []
    units: list[Factor] = []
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
        elif (found := guard(op.result, [raised])) and found[0] in weights and found[1] == 0:
            weights.append(op.result)
        elif (found := guard(op.result, [old, raised])) and found[0] in rescales and found[1] == 0:
            rescales.append(op.result)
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
    degrees = _Degrees(tainted, weights)
    for variable in variables_of(loop):
        if variable != maximum and variable.yielded in tainted:
            total = as_sum(variable)
            if total is None or total.factor not in rescales or not degrees.is_linear(total):
                owner = variable.yielded.owner
                reason = "a carried value is not a rescaled sum that is linear in the weights"
                raise DeclinedError(owner if isinstance(owner, Operation) else at, reason)
            sums.append(total)
    return OnlineSoftmax(loop, maximum, scores, gain, unit, raised, tuple(weights), tuple(rescales), tuple(sums))


def _masks_again(value: SSAValue, weights: Collection[SSAValue], scores: SSAValue) -> bool:
    """Whether `value` zeroes the weights under the mask that has already made them zero."""
    second, first = operands(value, "select"), operands(scores, "select")
    if not (first and second and first[0] is second[0] and second[1] in weights):
        return False
    return number(second[2]) == 0 and number(first[2]) == -math.inf


class _Degrees:
    """Finds the values that scale by c when each row of the weights does."""

    def __init__(self, tainted: Collection[SSAValue], weights: Collection[SSAValue]):
        self.tainted, self.weights = tainted, weights

    def is_linear(self, total: Sum) -> bool:
        return all(map(self._linear, total.terms)) and all(map(self._linear_product, total.products))

    def _linear_product(self, dot: tile.DotOp) -> bool:
        return dot.transpose_a is None and self._linear(dot.a) and dot.b not in self.tainted

    def _linear(self, value: SSAValue) -> bool:
        op = value.owner
        if value in self.weights or number(value) == 0:
            return True
        if value not in self.tainted or not is_tile(value) or not is_float(value):
            return False
        if isinstance(op, tile.DotOp):
            return self._linear_product(op) and self._linear(op.accumulator)
        if isinstance(op, tile.ReduceOp | tile.ExpandOp):
            adds = isinstance(op, tile.ExpandOp) or op.kind.data == "add"
            return adds and op.axis.value.data == 1 and self._linear(op.source)
        if args := operands(value, "add", "sub", "cast"):
            return all(map(self._linear, args))
        if args := operands(value, "select"):
            return args[0] not in self.tainted and all(map(self._linear, args[1:]))
        pairs = [*either_order(value, "mul"), *list(either_order(value, "div"))[:1]]
        return any(other not in self.tainted and self._linear(own) for own, other in pairs)
