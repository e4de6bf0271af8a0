"""Solve for the live steps of a mask whose bounds are linear in the step, for `attn-skip-empty-tiles`.

Bisection takes about 65 cycles a round on an H100, which a program of a few steps notices.
"""

from collections.abc import Callable

from xdsl.dialects.builtin import i32, i64
from xdsl.ir import SSAValue

from attncc.dialects.builder import Builder
from attncc.passes.analysis.linear import Linear, Prover
from attncc.passes.analysis.slices import dependents
from attncc.passes.masks.implication import conjuncts, slack

_LARGEST_FACTOR = 2**20
"""Sums of integers of 32 bits with such factors fit in 64."""


def solve(b: Builder, steps: SSAValue, holds: Callable[[Builder, SSAValue], SSAValue], rises: bool) -> SSAValue | None:
    """The first of the `steps` from which a condition holds if it `rises`, or from which it fails. Else their end.

    None unless it is an `and` of linear comparisons that all turn that way. What is built to find out is dead code.
    """
    step, prover = b.map("abs", steps), Prover()  # any value that the prover cannot see through stands for the step
    terms, moving = conjuncts(holds(b, step)), dependents([step])
    forms = [slack(prover, term, True) for term in terms if term in moving]
    if steps.type != i32 or not all(form and _is_solvable(form, step, moving, rises) for form in forms):
        return None

    end = b.cast(steps, i64)
    turn = b.constant(0, i64) if rises else end
    for form in filter(None, forms):
        negative_until = form if rises else form * -1 - 1
        turn = b.map("max" if rises else "min", turn, _root(b, negative_until, step, end))
    turn = b.cast(b.map("max", b.map("min", turn, end), 0), i32)
    for term in terms:
        if term not in moving:
            turn = b.select(term, turn, b.map("max", steps, 0) if rises else 0)
    return turn


def _is_solvable(form: Linear, step: SSAValue, moving: set[SSAValue], rises: bool) -> bool:
    is_small = all(atom.type == i32 and abs(factor) <= _LARGEST_FACTOR for atom, factor in form.terms.items())
    is_linear = moving & form.terms.keys() == {step}
    return is_small and is_linear and abs(form.constant) < 2**62 and (form.terms[step] > 0) == rises


def _root(b: Builder, form: Linear, step: SSAValue, like: SSAValue) -> SSAValue:
    """The least step from 0 on at which a rising form is not negative."""
    factor = int(form.terms[step])
    shortfall = (Linear({step: factor}) - form + (factor - 1)).build(b, like)
    return b.map("divu", b.map("max", shortfall, 0), factor)
