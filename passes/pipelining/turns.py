"""The turns in which consumers issue their batches, and what those make sure of."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from attncc.dialects import hw, pipe
from attncc.dialects.builder import Builder
from attncc.dialects.control import find, ops_before, users
from attncc.passes.pipelining.plan import Plan
from attncc.passes.pipelining.step import is_exchange


class Turn(NamedTuple):
    """The number of a consumer, and of the one that issues after it."""

    own: int
    following: int

    def pass_on(self, b: Builder) -> None:
        b.create(hw.AwaitTurnOp, consumer=self.own)
        b.create(hw.GiveTurnOp, consumer=self.following)


def turns_of(plans: Mapping[pipe.RoleOp, Sequence[Plan]]) -> dict[pipe.RoleOp, Turn]:
    """Each consumer's place in the round, if there are several and all issue the same batches."""
    consumers = list(filter(pipe.is_consumer, plans))
    rounds = {tuple((len(x.batches), x.staggered) for x in plans[role] if not x.overhangs) for role in consumers}
    if len(consumers) < 2 or len(rounds) > 1 or rounds == {()}:
        return {}
    return {role: Turn(own=index, following=(index + 1) % len(consumers)) for index, role in enumerate(consumers)}


def add_idle_turns(role: pipe.RoleOp, turn: Turn, plans: Sequence[Plan]) -> None:
    """Keep the round going where a consumer has nothing to issue.

    The last consumer gives the first turn, and consumer 0 takes the one that is left over. After a staggered loop, the
    last consumer passes while the others issue their final late products.
    """
    if turn.following == 0:
        Builder.at_start(role.body.block).create(hw.GiveTurnOp, consumer=0)
        for loop in (plan.step.loop for plan in plans if plan.staggered):
            b = Builder.after(loop)
            b.when(b.map("gt", loop.ub, 0), turn.pass_on)
    if turn.own == 0:
        Builder(role.body.block, None, role.location).create(hw.AwaitTurnOp, consumer=0)


def ordered_by_turns(plans: Sequence[Sequence[Plan]]) -> list[pipe.ChannelOp]:
    """The channels whose barriers the turns make needless, given the plans of each consumer, carried out.

    It takes two consumers in a staggered loop, which put their parts after their first turn and before their last.
    Consumer 1 then reads in its last turn, after consumer 0's put, and consumer 0 a step later. A slot is written again
    two steps on, after a turn that the other consumer gave once it had finished the step in which it read that slot.
    """
    if len(plans) != 2:
        return []
    channels = []
    for first, last in zip(*([plan for plan in own if plan.staggered] for own in plans), strict=True):
        places = {first.step.loop.parent, first.step.loop.body.block, last.step.loop.body.block}
        for exchange in filter(is_exchange, find(last.step.loop, pipe.PutOp)):
            puts = [op for op in users(exchange.operands[0]) if isinstance(op, pipe.PutOp)]
            turns_before = (sum(isinstance(op, hw.GiveTurnOp) for op in ops_before(put)) for put in puts)
            is_once_a_step = len(puts) == len(places) and {put.parent for put in puts} == places
            if is_once_a_step and all(0 < count < len(last.batches) for count in turns_before):
                channels.append(pipe.declaration(exchange.operands[0]))
    return channels
