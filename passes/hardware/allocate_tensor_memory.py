import itertools
from dataclasses import dataclass

from attncc.dialects import pipe, tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import find
from attncc.dialects.syntax import source_line, to_attribute
from attncc.dialects.tmem import columns_of, meet
from attncc.dialects.types import shape_of
from attncc.errors import ResourceError
from attncc.passes.base import KernelPass
from attncc.target import target_named

_ALIGNMENT = 16

Pairs = set[frozenset[pipe.ChannelOp]]


@dataclass(frozen=True)
class AllocateTensorMemoryPass(KernelPass):
    """Give each channel in tensor memory its columns, and let channels that are never live together share them.

    Before:  %s = pipe.channel <tensor_memory>       After:  %s = pipe.channel <column = 0, tensor_memory>
             %p = pipe.channel <tensor_memory>               %p = pipe.channel <column = 0, tensor_memory>

    Sharing adds no barrier. So two channels share only if each one's reader is the other's writer, and so finishes
    with the columns before it writes them itself, as with scores and the weights that are made of them.

    If that is not enough, a product that goes to a third role takes the columns of the chain that it ends. Its slot
    is then acquired before the chain starts, so that the chain waits for that role.
    """

    name = "attn-allocate-tensor-memory"
    arch: str = "sm100"

    def run(self, kernel: tile.KernelOp) -> None:
        capacity, live_together = target_named(self.arch).tensor_columns, _live_together(self.roles(kernel))
        channels = [channel for channel in find(kernel, pipe.ChannelOp) if channel.tensor_memory]
        pairs = {frozenset(pair) for pair in itertools.combinations(channels, 2) if _may_share(*pair)} - live_together
        if _extent(placed := _place(channels, pairs)) > capacity:
            for last in channels:
                chain = _chain_ended_by(last, channels, pairs, live_together)
                pairs.update(frozenset((last, other)) for other in chain)
                _acquire_before(last, chain)
            placed = _place(channels, pairs)
        if (needed := _extent(placed)) > capacity:
            largest = next(iter(placed))
            message = f"the kernel needs {needed} columns of tensor memory, and {capacity} are available"
            raise ResourceError(message, source_line(largest), f"shrink this tile of shape {shape_of(largest.result)}")
        for channel, own in placed.items():
            channel.properties["column"] = to_attribute(own.start)
            shares = any(other is not channel and meet(own, span) for other, span in placed.items())
            self.remark(channel, f"columns {own.start} to {own.stop - 1} of tensor memory" + ", shared" * shares)


def _place(channels: list[pipe.ChannelOp], may_share: Pairs) -> dict[pipe.ChannelOp, range]:
    placed: dict[pipe.ChannelOp, range] = {}
    for channel in sorted(channels, key=lambda channel: -columns_of(channel.result)):
        taken = [span for other, span in placed.items() if frozenset((channel, other)) not in may_share]
        spans = (range(start, start + columns_of(channel.result)) for start in itertools.count(0, _ALIGNMENT))
        placed[channel] = next(span for span in spans if not any(meet(span, other) for other in taken))
    return placed


def _extent(placed: dict[pipe.ChannelOp, range]) -> int:
    return max((span.stop for span in placed.values()), default=0)


def _live_together(roles: list[pipe.RoleOp]) -> Pairs:
    """The pairs of channels of which a role touches one while it holds the other's slot."""
    found: Pairs = set()
    for role in roles:
        held: set[pipe.ChannelOp] = set()
        for op in role.walk():
            if isinstance(op, pipe.AnyPutOp | pipe.GetOp):
                channel = pipe.declaration(op.channel)
                found.update(frozenset((channel, other)) for other in held)
                held.update([channel] if isinstance(op, pipe.AcquireOp | pipe.GetOp) else [])
            elif isinstance(op, pipe.PublishOp | pipe.ReleaseOp):
                held.discard(pipe.declaration(op.channel))
    return found


def _passes(channel: pipe.ChannelOp) -> bool:
    return not channel.kept and not channel.ahead


def _may_share(first: pipe.ChannelOp, second: pipe.ChannelOp) -> bool:
    opposed = first.roles_with(pipe.GetOp) == {second.writer} and second.roles_with(pipe.GetOp) == {first.writer}
    return opposed and _passes(first) and _passes(second) and first.chain == second.chain


def _visits(role: pipe.RoleOp, *channels: pipe.ChannelOp) -> list[pipe.AcquireOp | pipe.GetOp]:
    return [op for op in role.walk() if isinstance(op, pipe.AcquireOp | pipe.GetOp) and op.channel.owner in channels]


def _chain_ended_by(
    last: pipe.ChannelOp, channels: list[pipe.ChannelOp], may_share: Pairs, live_together: Pairs
) -> list[pipe.ChannelOp]:
    """The channels of its chain, if the MMA role knows in each step that they are done with when it fills `last`."""
    role, readers = last.writer, filter(None, last.roles_with(pipe.GetOp))
    if last.chain is None or not _passes(last) or role.kind.data != pipe.MMA or any(map(pipe.is_consumer, readers)):
        return []
    chain = [x for x in channels if x is not last and not x.kept and (x.chain, x.part) == (last.chain, last.part)]

    def precedes(first: pipe.ChannelOp, second: pipe.ChannelOp) -> bool:
        order = [op.channel.owner for op in _visits(role, first, second)]
        return order == [first, second] * (len(order) // 2)

    def is_done(channel: pipe.ChannelOp) -> bool:
        """A product has been read once an operand that could overwrite it comes back."""
        replied = any(frozenset((channel, other)) in may_share and precedes(channel, other) for other in chain)
        apart = _passes(channel) and frozenset((channel, last)) not in live_together
        return apart and precedes(channel, last) and (channel.writer is not role or replied)

    return chain if all(map(is_done, chain)) else []


def _acquire_before(channel: pipe.ChannelOp, chain: list[pipe.ChannelOp]) -> None:
    visits = _visits(channel.writer, channel, *chain) if chain else []
    for start in range(0, len(visits), len(chain) + 1):
        Builder.before(visits[start]).insert(visits[start + len(chain)])
