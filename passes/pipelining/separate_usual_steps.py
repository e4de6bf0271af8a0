import functools
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.dialects.builtin import i1
from xdsl.ir import Operation, Region, SSAValue

from attncc.dialects import hw, pipe, tile
from attncc.dialects.builder import Builder, Values, named
from attncc.dialects.control import defined_in, defining_op, find, is_innermost, ops_after, replace, terminator
from attncc.dialects.types import FutureType, is_tile
from attncc.passes.analysis.match import number
from attncc.passes.analysis.memory import origins, reads_fixed_memory
from attncc.passes.analysis.recurrence import has_steps
from attncc.passes.analysis.slices import dependents, is_pure, needed_by, recompute
from attncc.passes.base import DeclinedError, KernelPass
from attncc.passes.rewriting.workarounds import keep_inside

_FEWEST_MATMULS = 3
"""In a shorter step the other consumer's matmuls hide a branch, and a second copy would only cost time to compile."""


@dataclass(frozen=True)
class SeparateUsualStepsPass(KernelPass):
    """Give the steps that skip every branch, as those that no mask cuts do, a loop of their own that has none.

    Before:  for j: ...                          After:  while j < n:
                    if rare(j): ...                          (the step as it was);  j += 1
                    ...                                      while j < n and not rare(j):
                                                                 (the step without its branches);  j += 1

    ptxas schedules only within a basic block, and keeps what a branch needs in registers throughout its loop. Each
    branch must have an idle arm, and a condition that follows from the number of the step. That is worked out a step
    ahead, under the matmuls, and the scalars that it loads are carried to the step. The numbers do not change.
    """

    name = "attn-separate-usual-steps"
    overlapping: tuple[int, ...] = ()

    def run(self, kernel: tile.KernelOp) -> None:
        for role in filter(pipe.is_consumer, self.roles(kernel)):
            for loop in find(role, scf.ForOp):
                branches = [op for op in loop.body.block.ops if isinstance(op, scf.IfOp)]
                matmuls = sum(isinstance(op, hw.MmaOp) for op in loop.body.block.ops)
                if branches and matmuls >= _FEWEST_MATMULS and is_innermost(loop):
                    with self.unless_declined():
                        self._check(kernel, loop, branches)
                        self.remark(loop, "the steps that skip every branch have a loop of their own")
                        _separate(loop, branches)

    def _check(self, kernel: tile.KernelOp, loop: scf.ForOp, branches: Sequence[scf.IfOp]) -> None:
        if number(loop.step) != 1 or any(isinstance(value.type, FutureType) for value in loop.iter_args):
            raise DeclinedError(loop, "the steps of this loop cannot be told apart, so its branches stay")

        def is_foreseeable(op: Operation) -> bool:
            is_fixed = isinstance(op, tile.LoadOp) and reads_fixed_memory(op, kernel, self.overlapping)
            return (is_pure(op) or is_fixed) and op.parent is loop.body.block and not any(map(is_tile, op.results))

        carried = dependents(loop.body.block.args[1:], within=loop)
        for branch in branches:
            if not any(map(_is_idle, branch.regions)):
                raise DeclinedError(branch, "both arms of this branch do work, so the loop keeps its branches")
            sources = origins([branch.cond], lambda op: op.operands if is_foreseeable(op) else ())
            unknown = [x for x in sources - {loop.body.block.args[0]} if defined_in(x, loop) and number(x) is None]
            if unknown or branch.cond in carried:
                raise DeclinedError(branch, "this branch cannot be foreseen, so the loop keeps its branches")


def _is_idle(arm: Region) -> bool:
    return not arm.blocks or len(arm.block.ops) == 1


def _wait_to_foresee_before(loop: scf.ForOp, loads: int) -> Operation:
    """The first wait for a matmul. But several loads may wait for one another, and the last batch hides more."""
    matmuls = [op for op in loop.body.block.ops if isinstance(op, hw.MmaOp)]
    return next(op for op in ops_after(matmuls[-1 if loads > 1 else 0]) if isinstance(op, hw.MmaWaitOp))


def _separate(loop: scf.ForOp, branches: Sequence[scf.IfOp]) -> None:
    block = loop.body.block
    end = Builder.before(terminator(block))
    skips = [branch.cond if _is_idle(branch.true_region) else end.negate(branch.cond) for branch in branches]
    skips_all = functools.reduce(functools.partial(end.map, "and"), skips)
    needed = needed_by([skips_all])[0]
    loaded = [op.result for op in block.ops if isinstance(op, tile.LoadOp) and op in needed]
    idle_until = _wait_to_foresee_before(loop, len(loaded))
    for branch in branches:
        keep_inside(branch, loop)

    def foresee(b: Builder, index: SSAValue) -> Values:
        """Whether there is such a step and it skips every branch. Then its number, and what was loaded to tell."""
        exists, known = b.map("lt", index, loop.ub), {block.args[0]: b.map("min", index, b.sub(loop.ub, 1))}
        for value in loaded:
            known[value] = recompute(b, value, known, loop.is_ancestor)
        is_usual = named(b.map("and", exists, recompute(b, skips_all, known, loop.is_ancestor)), "usual")
        return [is_usual, index, *(known[value] for value in loaded)]

    def step(b: Builder, carried: Values, skips_branches: bool) -> Values:
        """From what was foreseen of a step and the loop's variables: those of the next, led by whether it is usual."""
        copies = dict(zip([block.args[0], *loaded, *block.args[1:]], carried, strict=True))
        following = named(b.add(carried[0], 1), block.args[0].name_hint)
        known = {x.cond: b.constant(_is_idle(x.true_region), i1) for x in branches} if skips_branches else {}
        for op in (op for op in list(block.ops)[:-1] if op not in (value.owner for value in loaded)):
            copies |= known
            b.insert(op.clone(copies))
        under_matmuls = Builder.before(defining_op(copies[idle_until.results[0]]))
        return [*foresee(under_matmuls, following), *(copies.get(x, x) for x in terminator(block).operands)]

    def any_step_then_usual_ones(b: Builder, carried: Values) -> Values:
        after_one = step(b, carried, skips_branches=False)
        return b.while_(after_one, lambda _, own: own[0], lambda b, own: step(b, own[1:], skips_branches=True))[1:]

    b = Builder.before(loop)
    unread = [b.constant(0, value.type) for value in loaded]
    first = b.if_(has_steps(b, loop), lambda b: foresee(b, loop.lb)[2:], lambda _: unread)
    initial = [loop.lb, *first, *loop.iter_args]
    ends = b.while_(initial, lambda b, own: b.map("lt", own[0], loop.ub), any_step_then_usual_ones)[1 + len(loaded) :]
    replace(loop, [named(new, old.name_hint) for new, old in zip(ends, loop.results, strict=True)])
