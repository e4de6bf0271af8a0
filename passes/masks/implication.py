"""Does the outcome of a branch's condition mean that a mask holds in the whole tile?"""

from xdsl.ir import SSAValue

from attncc.dialects.builder import Builder
from attncc.passes.analysis.linear import Linear, Prover, is_index
from attncc.passes.analysis.match import kind_of, number, operands, unbroadcast
from attncc.passes.masks.intervals import Intervals


def conjuncts(mask: SSAValue) -> list[SSAValue]:
    """The masks of which it is the `and`."""
    parts = operands(mask := unbroadcast(mask), "and")
    return [term for part in parts for term in conjuncts(part)] if parts else [mask] * (number(mask) != 1)


def implies(b: Builder, condition: SSAValue, outcome: bool, mask: SSAValue) -> bool:
    """Try to prove it. The mask's bounds are left at the builder, as dead code."""
    prover = Prover()
    facts = _facts(prover, condition, outcome)
    goals = [slack(prover, term, True) for term in conjuncts(Intervals(b, lambda _: True, {}).of_mask(mask)[0])]
    return all(goal is not None and any(prover.never_negative(goal - fact) for fact in facts) for goal in goals)


def _facts(prover: Prover, condition: SSAValue, outcome: bool) -> list[Linear]:
    """Forms that are not negative if the condition has this outcome."""
    if parts := operands(condition, "and" if outcome else "or"):
        return [fact for part in parts for fact in _facts(prover, part, outcome)]
    if (negation := operands(condition, "xor")) and number(negation[1]) == 1:
        return _facts(prover, negation[0], not outcome)
    return [] if (fact := slack(prover, condition, outcome)) is None else [fact]


def slack(prover: Prover, comparison: SSAValue, outcome: bool) -> Linear | None:
    """A form that is not negative exactly if a comparison of integers has this outcome."""
    sides = operands(comparison, "gt", "ge") or operands(comparison, "lt", "le")[::-1]
    if not sides or not is_index(sides[0]):
        return None
    gap = prover.linear(sides[0]) - prover.linear(sides[1]) - int(kind_of(comparison) in ("gt", "lt"))
    return gap if outcome else gap * -1 - 1
