"""Does anything that a kernel writes change if a softmax's maximum is off by some amount in each row?

Suppose that the maximum is off by d, in units where the weights halve when d grows by 1. Then every value that
depends on it must be `Shifted` or `Scaled`, and only values in which d has cancelled may be written. A maximum that
is taken from it later, as with a sink, is off by another amount, so each drift names the maximum that it is from.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from xdsl.dialects import scf
from xdsl.dialects.builtin import bf16, f32
from xdsl.ir import Operation, SSAValue

from attncc.dialects import tile
from attncc.dialects.control import Control, Variable, inputs_of, variables_of
from attncc.dialects.types import element_of, is_float, is_tile, shape_of
from attncc.passes.analysis.match import is_matmul_operand, kind_of, number
from attncc.passes.base import DeclinedError
from attncc.passes.softmax.online_softmax import OnlineSoftmax, as_floor_test
from attncc.passes.softmax.symbolic import Factor


@dataclass(frozen=True)
class Shifted:
    """The true value plus, for each maximum, its d times a rate."""

    rates: Mapping[SSAValue, Factor]

    def __mul__(self, factor: Factor | float) -> "Shifted":
        return Shifted({origin: rate * factor for origin, rate in self.rates.items()})


@dataclass(frozen=True)
class Scaled:
    """The true value times, for each maximum, `2 ** (-power * d)`."""

    powers: Mapping[SSAValue, int]
    denominator: bool = field(default=False, compare=False)
    """It is 0 only in rows that have seen no score, where d is 0."""


Drift = Shifted | Scaled | None


def _same(a: Drift, b: Drift) -> bool:
    if isinstance(a, Shifted) and isinstance(b, Shifted):
        return a.rates.keys() == b.rates.keys() and all(rate.close_to(b.rates[x]) for x, rate in a.rates.items())
    return a == b


def check_shift_invariance(
    softmax: OnlineSoftmax, others: Sequence[OnlineSoftmax], among: Collection[Operation] | None = None
) -> None:
    """Raise `DeclinedError` at the first op that would notice, `among` these or all.

    `others` are the kernel's recurrences.
    """
    tracer = _Tracer(others)
    tracer.leave(softmax, softmax.raised)
    kernel = softmax.loop.get_toplevel_object()
    assert isinstance(kernel, Operation)
    known, ops = -1, [op for op in kernel.walk() if among is None or op in among]
    while known != len(tracer.drifts):  # an outer loop may bring the results round again
        known = len(tracer.drifts)
        for op in ops:
            tracer.visit(op)
    for op in ops:
        tracer.check_variables(op)


def drifts_in_step(seeds: Mapping[SSAValue, Shifted | Scaled], ops: Iterable[Operation]) -> Mapping[SSAValue, Drift]:
    """The drifts that follow from the `seeds` through some ops of a step. Raises `DeclinedError` if one cannot be said.

    Weights may be rounded to any type here, so the caller must not let them pass 1.
    """
    tracer, ops = _Tracer((), bounded=True), [op for op in ops if seeds.keys().isdisjoint(op.results)]
    tracer.drifts.update(seeds)
    for op in ops:
        if op.regions and not tracer.drifts.keys().isdisjoint(inputs_of(op)):
            raise DeclinedError(op, "it passes through a branch or an inner loop")
        tracer.visit(op)
    return tracer.drifts


def _is_rounded_weight(value: SSAValue) -> bool:
    """Whether a cast serves only matmuls, and sums that must agree with them."""
    return all(is_matmul_operand(use) or any(kind_of(x) == "cast" for x in use.operation.results) for use in value.uses)


class _Tracer:
    """Follows the drift forward from a softmax's loop. A value that has none is not in `drifts`."""

    def __init__(self, recurrences: Sequence[OnlineSoftmax], bounded: bool = False):
        self.recurrences, self.bounded = recurrences, bounded
        self.drifts: dict[SSAValue, Shifted | Scaled] = {}

    @staticmethod
    def _state(softmax: OnlineSoftmax, origin: SSAValue) -> list[tuple[Variable, Shifted | Scaled]]:
        sums = [(total.variable, Scaled({origin: 1}, softmax.is_denominator(total))) for total in softmax.sums]
        return [(softmax.maximum, Shifted({origin: softmax.unit.inverse()})), *sums]

    def leave(self, softmax: OnlineSoftmax, origin: SSAValue) -> None:
        self.drifts.update({variable.result: drift for variable, drift in self._state(softmax, origin)})

    def _pass_through(self, softmax: OnlineSoftmax) -> None:
        """Carry the drift through a later softmax, which must take over all of the state or none."""
        incoming = self.drifts.get(softmax.maximum.initial)
        origin = next(iter(incoming.rates)) if isinstance(incoming, Shifted) else softmax.raised
        state = [(variable.initial, drift) for variable, drift in self._state(softmax, origin)]
        if any(value in self.drifts for value, _ in state):
            self._agree(softmax.loop, state)
            self.leave(softmax, origin)

    def _other_variables(self, op: Operation) -> list[Variable]:
        """The variables of `op` that are not the state of a softmax."""
        owned = [variable for softmax in self.recurrences for variable, _ in self._state(softmax, softmax.raised)]
        return [variable for variable in variables_of(op) if variable not in owned]

    def visit(self, op: Operation) -> None:
        if isinstance(op, Control):
            for softmax in self.recurrences:
                if softmax.loop is op:
                    self._pass_through(softmax)
            for variable in self._other_variables(op):
                if drift := next(filter(None, map(self.drifts.get, variable.sources)), None):
                    self.drifts.update(dict.fromkeys(variable.targets, drift))
        elif isinstance(op, scf.YieldOp | scf.ConditionOp) or self.drifts.keys().isdisjoint(op.operands):
            return
        elif drift := self._through(op):
            self.drifts[op.results[0]] = drift

    def check_variables(self, op: Operation) -> None:
        """Check that each way into a loop or out of a branch brings the whole state, or none of it, which is d = 0."""
        ways: dict[Operation, list[tuple[SSAValue, Drift]]] = {}
        for variable in self._other_variables(op):
            if drift := self.drifts.get(variable.value):
                for user, index in variable.ports:
                    ways.setdefault(user, []).append((user.operands[index], drift))
        for way in ways.values():
            if any(source in self.drifts for source, _ in way):
                self._agree(op, way)

    def _agree(self, op: Operation, expected: Sequence[tuple[SSAValue, Drift]]) -> None:
        for value, drift in expected:
            if not _same(self.drifts.get(value), drift) and not (isinstance(drift, Scaled) and number(value) == 0):
                raise DeclinedError(op, "the maximum and the sums do not stay together")

    def _through(self, op: Operation) -> Drift:
        """The drift of an op's result, given that an operand has one."""
        if isinstance(op, tile.MapOp):
            return self._through_map(op)
        first = self.drifts.get(op.operands[0])
        by_rows = bool(op.results) and shape_of(op.results[0])[:1] == shape_of(op.operands[0])[:1]
        if by_rows and (isinstance(op, tile.BroadcastOp) or (isinstance(op, tile.ExpandOp) and op.axis.value.data)):
            return first
        if isinstance(op, tile.ReduceOp) and op.axis.value.data and op.kind.data == "add" and isinstance(first, Scaled):
            return Scaled(first.powers)
        if isinstance(op, tile.DotOp) and isinstance(first, Scaled):
            adds_alike = self.drifts.get(op.accumulator) == first or number(op.accumulator) == 0
            if adds_alike and op.b not in self.drifts and not op.transpose_a:
                return Scaled(first.powers)
        raise DeclinedError(op, "the maximum, or a sum that is relative to it, is needed as it is")

    def _through_map(self, op: tile.MapOp) -> Drift:
        kind, args = op.kind.data, op.args
        if self._emptiness(op.result) is not None:
            return None
        match kind, *map(self.drifts.get, args):
            case "cast", Scaled() as a if element_of(op.result) in (f32, bf16):
                return a
            case "cast", Scaled() as a if self.bounded and is_float(op.result) and _is_rounded_weight(op.result):
                return a
            case "add" | "sub", Shifted() | None as a, Shifted() | None as b:
                ours, theirs = a.rates if a else {}, (b * (-1.0 if kind == "sub" else 1.0)).rates if b else {}
                if all(ours[origin].close_to(theirs[origin] * -1.0) for origin in ours.keys() & theirs.keys()):
                    rates = {origin: ours.get(origin) or theirs[origin] for origin in ours.keys() ^ theirs.keys()}
                    return Shifted(rates) if rates else None
            case ("max" | "max_nan", Shifted(rates), None) | ("max" | "max_nan", None, Shifted(rates)):
                if len(rates) == 1:
                    return Shifted({op.result: next(iter(rates.values()))})
            case "add" | "sub", Scaled() as a, Scaled() as b if a == b:
                return Scaled(a.powers, a.denominator and kind == "add")
            case "mul", Shifted() as a, None if not is_tile(args[1]):
                return a * Factor.of(args[1])
            case "mul" | "div" | "div_rn", Scaled() | None as a, Scaled() | None as b:
                powers = Counter(a.powers if a else {})
                powers.update({x: power if kind == "mul" else -power for x, power in (b.powers if b else {}).items()})
                left = {origin: power for origin, power in powers.items() if power}
                is_denominator = bool(kind == "mul" and a and b and (a.denominator or b.denominator))
                if all(abs(power) == 1 for power in left.values()):
                    return Scaled(left, is_denominator) if left else None
            case "log" | "log2", Scaled() as a:
                log_of_2 = math.log(2) if kind == "log" else 1
                return Shifted({origin: Factor(-power * log_of_2) for origin, power in a.powers.items()})
            case "exp2", Shifted(rates):
                powers = {origin: -1 if rate.constant > 0 else 1 for origin, rate in rates.items()}
                if all(rates[origin].close_to(Factor(-power)) for origin, power in powers.items()):
                    return Scaled(powers)
            case "select", None, a, b:
                test = self._emptiness(args[0])
                if _same(a, b) or test is not None:
                    return b if test else a
                if isinstance(a, Scaled) and number(args[2]) == 0:
                    return Scaled(a.powers)
        raise DeclinedError(op, f"this `{kind}` would give another result from another maximum")

    def _emptiness(self, condition: SSAValue) -> bool | None:
        """The outcome of `condition` in rows that have seen no score, if that is what it asks."""
        if (test := as_floor_test(condition, -math.inf)) and isinstance(self.drifts.get(test.vector), Shifted):
            return test.at_floor
        test = as_floor_test(condition, 0)
        drift = test and self.drifts.get(test.vector)
        return test.at_floor if test and isinstance(drift, Scaled) and drift.denominator else None
