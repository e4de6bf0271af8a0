from dataclasses import dataclass

from xdsl.dialects import scf

from attncc.dialects import pipe, tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import find
from attncc.passes.analysis.dependences import Reordering
from attncc.passes.analysis.slices import first_effect
from attncc.passes.base import KernelPass
from attncc.passes.canonical.tidy import tidy
from attncc.passes.pipelining.futures import issue_alone, issue_overhanging
from attncc.passes.pipelining.held_slots import hold_for_waiting_consumers, hold_slots, hold_two
from attncc.passes.pipelining.plan import Peeled, Plan
from attncc.passes.pipelining.step import TensorMemoryStep, goes_to_consumer, is_closing, ops_of
from attncc.passes.pipelining.turns import Turn, add_idle_turns, ordered_by_turns, turns_of
from attncc.passes.pipelining.waits import issue_in_batches
from attncc.passes.rewriting.workarounds import keep_reductions_branched, pin_rounded_products


@dataclass(frozen=True)
class InterleaveMatmulsPass(KernelPass):
    """Issue the matmuls of each expanded loop as its plan says, and derive the waits, the turns and the slots held.

    Before:  for j: acc += p @ v[j - 1] <late>      After:  for j: await turn
                    s = q @ k[j]                                   issue s = q @ k[j];  issue acc += p @ v[j - 1]
                    next p = softmax(s)                            give turn
                                                                   wait for s;  next p = softmax(s);  wait for acc

    With `ping_pong`, the consumers take turns to issue a batch, so one's vector work also runs under another's
    matmuls. Where the turns also order the tiles that two consumers hand each other, those need no barriers.

    The MMA role never waits for a matmul, so there only the order changes. A matmul that has no plan is issued where
    it stands. The numbers do not change.
    """

    name = "attn-interleave-matmuls"
    ping_pong: bool = True

    def run(self, kernel: tile.KernelOp) -> None:
        plans = {role: list(filter(None, map(Plan.read, find(role, scf.ForOp)))) for role in self.roles(kernel)}
        peeled = {plan.step: plan.peeled() for own in plans.values() for plan in own}
        for matmul in find(kernel, tile.PlannedOp):
            matmul.forget_plan()
        turns = turns_of(plans) if self.ping_pong and not pipe.has_leader(kernel) else {}
        for role in plans:
            for plan in plans[role]:
                self._carry_out(plan, turns.get(role))
                for part in peeled[plan.step]:
                    _carry_out_peeled(part, turns.get(role))
        for role, turn in turns.items():
            add_idle_turns(role, turn, plans[role])
        for channel in ordered_by_turns([plans[role] for role in turns]):
            channel.set_flags(in_turn=True)
            hold_two(channel.result)
            self.remark(channel, "the turns order the hand-over of this tile, so it needs no barriers")
        tidy(kernel)
        for dot in find(kernel, tile.DotOp):
            issue_alone(dot)
        pin_rounded_products(kernel)
        keep_reductions_branched(kernel)

    def _carry_out(self, plan: Plan, turn: Turn | None) -> None:
        loop, got_late = plan.step.loop, plan.step.graph.before(ops_of(plan.late))
        if isinstance(plan.step, TensorMemoryStep):
            _issue_in_order(plan)
        elif plan.overhangs:
            issue_overhanging(loop)
        else:
            issue_in_batches(plan, turn)
            if turn:
                self.remark(loop, "the consumers take turns to issue")
        hold_slots(loop, got_late)


def _carry_out_peeled(peeled: Peeled, turn: Turn | None) -> None:
    if peeled.plan:
        issue_in_batches(peeled.plan, turn)
    if turn:
        for _ in range(peeled.turns - (len(peeled.plan.batches) if peeled.plan else 0)):
            turn.pass_on(Builder.before(peeled.end))


def _issue_in_order(plan: Plan) -> None:
    """Sort a step of the MMA role. A slot is got for the first matmul that needs it, and released after the last."""
    order = Reordering(plan.step.loop.body.block)
    order.place(op for op in order.ops if not first_effect(op))
    for op in ops_of(plan.order):
        order.place([op])
        order.place([closing for closing in filter(is_closing, order.ops) if order.direct[closing] <= order.placed])
    order.place(order.ops)
    if any(map(goes_to_consumer, plan.late)):
        hold_for_waiting_consumers(plan.step.loop)
