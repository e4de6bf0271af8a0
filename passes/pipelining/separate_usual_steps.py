import functools
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import Operation, Region, SSAValue

from attncc.dialects import hw, pipe, tile
from attncc.dialects.builder import Builder, Values, named
from attncc.dialects.control import (
    defined_in,
    defining_op,
    find,
    is_innermost,
    ops_after,
    ops_before,
    replace,
    terminator,
)
from attncc.dialects.types import FutureType, is_float, is_tile
from attncc.passes.analysis.match import number, operands
from attncc.passes.analysis.memory import origins, reads_fixed_memory
from attncc.passes.analysis.recurrence import has_steps
from attncc.passes.analysis.slices import dependents, is_pure, recompute
from attncc.passes.base import DeclinedError, KernelPass
from attncc.passes.rewriting.workarounds import is_wide, keep_inside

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
    ahead, under the matmuls, and the scalars that it loads are carried to the step.

    A usual step also skips the multiplication of a tile by a scalar that is chosen to be 1. That is worth a loop even
    if some branches must stay, and without `for_branches` nothing else is. The numbers do not change.
    """

    name = "attn-separate-usual-steps"
    overlapping: tuple[int, ...] = ()
    for_branches: bool = True

    def run(self, kernel: tile.KernelOp) -> None:
        for role in filter(pipe.is_consumer, self.roles(kernel)):
            for loop in filter(is_innermost, find(role, scf.ForOp)):
                with self.unless_declined():
                    self._run_on(kernel, loop)

    def _run_on(self, kernel: tile.KernelOp, loop: scf.ForOp) -> None:
        branches = [op for op in loop.body.block.ops if isinstance(op, scf.IfOp)]
        factors = [x for x in _factors_of_one(loop) if self._is_foreseeable(x, kernel, loop)]
        matmuls = sum(isinstance(op, hw.MmaOp) for op in loop.body.block.ops)
        if not ((factors and matmuls) or (branches and self.for_branches and matmuls >= _FEWEST_MATMULS)):
            return
        if number(loop.step) != 1 or any(isinstance(value.type, FutureType) for value in loop.iter_args):
            raise DeclinedError(loop, "the steps of this loop cannot be told apart, so its branches stay")
        skipped = []
        for branch in branches:
            if (obstacle := self._obstacle(branch, kernel, loop)) is None:
                skipped.append(branch)
            elif not factors:
                raise DeclinedError(branch, f"{obstacle}, so the loop keeps its branches")
        what = "every branch" if branches and skipped == branches else "a factor of 1"
        self.remark(loop, f"the steps that skip {what} have a loop of their own")
        if factors:  # FP8 has no registers for the mask of a first step, which may be the same in all programs
            for peeled in (op for op in ops_before(loop) if isinstance(op, scf.IfOp)):
                keep_inside(peeled, peeled)
        _separate(loop, skipped, factors)

    def _obstacle(self, branch: scf.IfOp, kernel: tile.KernelOp, loop: scf.ForOp) -> str | None:
        if not any(map(_is_idle, branch.regions)):
            return "both arms of this branch do work"
        if branch.cond in _carried_by(loop) or not self._is_foreseeable(branch.cond, kernel, loop):
            return "this branch cannot be foreseen"
        return None

    def _is_foreseeable(self, value: SSAValue, kernel: tile.KernelOp, loop: scf.ForOp) -> bool:
        """Whether it can be worked out by the end of the step before."""

        def is_early(op: Operation) -> bool:
            if isinstance(op, tile.LoadOp):
                return reads_fixed_memory(op, kernel, self.overlapping) and op.result not in _carried_by(loop)
            return is_pure(op)

        return all(is_early(op) and not any(map(is_tile, op.results)) for op in _ops_behind(value, loop))


def _is_idle(arm: Region) -> bool:
    return not arm.blocks or len(arm.block.ops) == 1


def _carried_by(loop: scf.ForOp) -> set[SSAValue]:
    return dependents(loop.body.block.args[1:], within=loop)


def _ops_behind(value: SSAValue, loop: scf.ForOp) -> list[Operation]:
    """Those that compute it within one step, in order."""
    wanted, ops = {value}, []
    for op in reversed(loop.body.block.ops):
        if not wanted.isdisjoint(op.results):
            wanted.update(op.operands)
            ops.append(op)
    return ops[::-1]


def _factors_of_one(loop: scf.ForOp) -> list[SSAValue]:
    """The scalars that multiply a whole tile in a step, and that a select may make 1."""

    def may_be_one(factor: SSAValue) -> bool:
        return all(1 in map(number, operands(choice, "select")[1:]) for choice in origins([factor], lambda _: ()))

    products = [operands(x, "mul") for op in loop.body.block.ops for x in op.results if is_wide(x)]
    scalars = dict.fromkeys(pair[1] for pair in products if pair and not is_tile(pair[1]))
    return [x for x in scalars if defined_in(x, loop) and may_be_one(x)]


def _wait_to_foresee_before(loop: scf.ForOp, loaded: Values) -> Operation:
    """The first wait for a matmul. But several indices may wait for one another, and the last batch hides more."""
    matmuls = [op for op in loop.body.block.ops if isinstance(op, hw.MmaOp)]
    indices = [x for x in loaded if not is_float(x)]
    return next(op for op in ops_after(matmuls[-1 if len(indices) > 1 else 0]) if isinstance(op, hw.MmaWaitOp))


def _separate(loop: scf.ForOp, branches: Sequence[scf.IfOp], factors: Values) -> None:
    block, (own_index, *arguments) = loop.body.block, loop.body.block.args
    end = Builder.before(terminator(block))
    skips = [branch.cond if _is_idle(branch.true_region) else end.negate(branch.cond) for branch in branches]
    skips_all = functools.reduce(functools.partial(end.map, "and"), [*skips, *(end.map("eq", x, 1) for x in factors)])
    usual = {x.cond: _is_idle(x.true_region) for x in branches} | dict.fromkeys(factors, 1)
    loaded = [op.result for op in _ops_behind(skips_all, loop) if isinstance(op, tile.LoadOp)]
    idle_until = _wait_to_foresee_before(loop, loaded)
    for branch in branches:
        keep_inside(branch, loop)

    def load_for(b: Builder, index: SSAValue) -> dict[SSAValue, SSAValue]:
        """What a step loads to tell whether it is usual. The last step stands in for one that does not exist."""
        known = {own_index: b.map("min", index, b.sub(loop.ub, 1))}
        for value in loaded:
            known[value] = recompute(b, value, known, loop.is_ancestor)
        return known

    def step(b: Builder, carried: Values, skips_branches: bool) -> Values:
        """From a step's number, loads and variables: those of the next, led by whether it exists and is usual."""
        copies = dict(zip([own_index, *loaded, *arguments], carried, strict=True))
        following = named(b.add(carried[0], 1), own_index.name_hint)
        constants = {x: b.constant(value, x.type) for x, value in usual.items()} if skips_branches else {}
        for op in (op for op in list(block.ops)[:-1] if op not in (value.owner for value in loaded)):
            copies |= constants
            b.insert(op.clone(copies))
        yielded = [copies.get(x, x) for x in terminator(block).operands]

        under_matmuls = Builder.before(defining_op(copies[idle_until.results[0]]))
        exists, known = under_matmuls.map("lt", following, loop.ub), load_for(under_matmuls, following)
        known |= zip(arguments, yielded, strict=True)
        deciding = b if factors else under_matmuls  # a factor may follow from what the step yields
        is_usual = deciding.map("and", exists, recompute(deciding, skips_all, known, loop.is_ancestor))
        return [named(is_usual, "usual"), following, *(known[value] for value in loaded), *yielded]

    def any_step_then_usual_ones(b: Builder, carried: Values) -> Values:
        after_one = step(b, carried, skips_branches=False)
        return b.while_(after_one, lambda _, own: own[0], lambda b, own: step(b, own[1:], skips_branches=True))[1:]

    b = Builder.before(loop)
    unread = [b.constant(0, value.type) for value in loaded]
    first = b.if_(has_steps(b, loop), lambda b: list(load_for(b, loop.lb).values())[1:], lambda _: unread)
    initial = [loop.lb, *first, *loop.iter_args]
    ends = b.while_(initial, lambda b, own: b.map("lt", own[0], loop.ub), any_step_then_usual_ones)[1 + len(loaded) :]
    replace(loop, [named(new, old.name_hint) for new, old in zip(ends, loop.results, strict=True)])
