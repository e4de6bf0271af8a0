from collections.abc import Collection
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import Attribute, Operation, SSAValue

from attncc.dialects import pipe, tile
from attncc.dialects.builder import Builder, Values, named
from attncc.dialects.control import defined_in, find, inputs_of, replace, terminator, users
from attncc.passes.analysis.slices import dependents, is_pure
from attncc.passes.base import KernelPass
from attncc.passes.pipelining.plan import Plan
from attncc.passes.pipelining.step import Product, TensorMemoryStep, ops_of, target_of
from attncc.passes.rewriting.workarounds import pinned


@dataclass(frozen=True)
class ExpandPipelinePass(KernelPass):
    """Rotate each loop that has a plan, so that its body holds the late part of one step and the rest of the next.

    Before:  for j in 0..n: early(j); late(j)       After:  if n > 0: early(0)
                                                                      for j in 1..n: late(j - 1); early(j)
                                                                      late(n - 1)

    With a late matmul go the ops that follow from it, and those that fetch for it alone. Where matmuls overhang, just
    the releases of their operands are late. The producer and the epilogue role follow suit: they serve a channel a
    step late if the consumers use it a step late. The numbers do not change.
    """

    name = "attn-expand-pipeline"

    def run(self, kernel: tile.KernelOp) -> None:
        loops = [loop for role in self.roles(kernel) for loop in find(role, scf.ForOp)]
        followers = [loop for loop in loops if pipe.LOOP_ID in loop.attributes and not _is_consumers(loop)]
        used_early: set[tuple[Attribute | None, SSAValue]] = set()
        for loop in (loop for loop in loops if loop not in followers):
            plan = Plan.read(loop)
            late = _late_ops(plan) if plan else set()
            early = [op for op in loop.walk() if isinstance(op, pipe.GetOp | pipe.PutOp) and op not in late]
            used_early.update((loop.attributes.get(pipe.LOOP_ID), op.channel) for op in early)
            if plan and isinstance(plan.step, TensorMemoryStep):
                _mark_ahead(plan)
            if late:
                _Rotation(loop, late).run(keeps_plan=bool(plan and plan.staggered))
        for loop in followers:
            ends = [op for op in loop.body.block.ops if isinstance(op, pipe.AnyPutOp | pipe.GetOp)]
            if late := [op for op in ends if (loop.attributes[pipe.LOOP_ID], op.channel) not in used_early]:
                _follow(loop, late, ends)


def _is_consumers(loop: scf.ForOp) -> bool:
    return (role := pipe.role_around(loop)) is not None and pipe.is_consumer(role)


def _follow(loop: scf.ForOp, late: Collection[Operation], ends: Collection[Operation]) -> None:
    """Rotate a loop that only serves the consumers. Of its puts or gets, `ends`, some are `late`."""
    if all(isinstance(op, pipe.GetOp) for op in ends):
        if len(late) < len(ends):  # otherwise it takes the tiles in the order in which they come already
            _Rotation(loop, [*late, *(user for get in late for user in users(get.results[0]))]).run()
        return
    for copy in _Rotation(loop, late).run():
        if isinstance(copy, pipe.AnyPutOp) and copy.parent:  # the early tiles' slots come free first
            Builder.before(terminator(copy.parent)).insert(copy)


def _mark_ahead(plan: Plan) -> None:
    """Flag the tiles that the MMA role fills out of the program's order, which therefore cannot share memory."""
    early = [product for product in plan.order if product not in plan.late]

    def overtakes(product: Product, late: Product) -> bool:
        """Whether it is issued before a late product of the step before, or one that it followed in its own step."""
        is_issued_first = product.chain == late.chain and plan.order.index(product) < plan.order.index(late)
        return is_issued_first or late in plan.step.kept_behind(product)

    if any(overtakes(product, late) for product in early for late in plan.late):
        for product in early:
            target_of(product).set_flags(ahead=True)


def _late_ops(plan: Plan) -> set[Operation]:
    if not plan.overhangs:
        return plan.step.delayed_with(plan.late)
    slots = {slot for matmul in ops_of(plan.step.products) for slot in matmul.operands}
    return {op for op in plan.step.graph.ops if isinstance(op, pipe.ReleaseOp) and op.slot in slots}


class _Rotation:
    """Rewrites a loop that counts from 0 in steps of 1. No early op may use the result of a late one."""

    def __init__(self, loop: scf.ForOp, late: Collection[Operation]):
        self.loop = loop
        *body, self.end = loop.body.block.ops
        self.index, *self.arguments = loop.body.block.args
        fetched = [result for op in body if isinstance(op, tile.DotOp | pipe.GetOp) for result in op.results]
        data = dependents([*self.arguments, *fetched], within=loop)
        self.early = [op for op in body if op not in late]
        self.late = [op for op in body if op in late or (is_pure(op) and data.isdisjoint(op.results))]
        """With the index arithmetic, which is cheaper to do again than to carry."""
        own = {self.index, *(result for op in self.late for result in op.results)}
        wanted = [*(value for op in self.late for value in inputs_of(op)), *self.end.operands]
        self.crossing = [value for value in dict.fromkeys(wanted) if defined_in(value, loop) and value not in own]
        """What the early part hands to the late part, or to the next step."""

    def _start_step(self, b: Builder, index: SSAValue, carried: Values) -> Values:
        copies = {self.index: index, **dict(zip(self.arguments, carried, strict=True))}
        for op in self.early:
            b.insert(op.clone(copies))
        return [copies[value] for value in self.crossing]

    def _finish_step(self, b: Builder, index: SSAValue, crossing: Values) -> Values:
        copies = {self.index: index, **dict(zip(self.crossing, crossing, strict=True))}
        for op in self.late:
            b.insert(op.clone(copies))
        return [copies.get(value, value) for value in self.end.operands]

    def run(self, keeps_plan: bool = False) -> list[Operation]:
        """Returns the ops of the new body that finish the step before. `keeps_plan` speaks of the peeled steps."""
        loop, finishing, b = self.loop, [], Builder.before(self.loop)
        steps = pinned(b, loop.ub) if keeps_plan else loop.ub  # so that no known count dissolves the branch or the loop

        def body(b: Builder, index: SSAValue, crossing: Values) -> Values:
            carried = self._finish_step(b, b.sub(named(index, self.index.name_hint), 1), crossing)
            finishing.extend(b.block.ops)
            return self._start_step(b, index, carried)

        def all_steps(b: Builder) -> Values:
            rotated = b.for_(1, steps, self._start_step(b, loop.lb, loop.iter_args), body)
            results = self._finish_step(b, b.sub(steps, 1), rotated.results)
            for peeled in (op for op in b.block.ops if op is not rotated and not keeps_plan):
                for matmul in find(peeled, tile.PlannedOp):
                    matmul.forget_plan()
            return results

        results = b.if_(b.map("gt", steps, 0), all_steps, lambda _: tuple(loop.iter_args))
        replace(loop, [named(new, old.name_hint) for new, old in zip(results, loop.results, strict=True)])
        return finishing
