import itertools
from dataclasses import dataclass

from attncc.dialects import pipe, tile
from attncc.dialects.control import find
from attncc.dialects.syntax import source_line, to_attribute
from attncc.dialects.tmem import columns_of
from attncc.dialects.types import shape_of
from attncc.errors import ResourceError
from attncc.passes.base import KernelPass
from attncc.target import target_named

_ALIGNMENT = 16

Conflicts = set[frozenset[pipe.ChannelOp]]


@dataclass(frozen=True)
class AllocateTensorMemoryPass(KernelPass):
    """Give each channel in tensor memory its columns, and let channels that are never live together share them.

    Before:  %s = pipe.channel <tensor_memory>       After:  %s = pipe.channel <column = 0, tensor_memory>
             %p = pipe.channel <tensor_memory>               %p = pipe.channel <column = 0, tensor_memory>

    Sharing adds no barrier. So two channels share only if each one's reader is the other's writer, and so finishes
    with the columns before it writes them itself, as with scores and the weights that are made of them.
    """

    name = "attn-allocate-tensor-memory"
    arch: str = "sm100"

    def run(self, kernel: tile.KernelOp) -> None:
        capacity, live_together = target_named(self.arch).tensor_columns, _live_together(self.roles(kernel))
        channels = [channel for channel in find(kernel, pipe.ChannelOp) if channel.tensor_memory]
        placed: dict[pipe.ChannelOp, range] = {}
        for channel in sorted(channels, key=lambda channel: -columns_of(channel.result)):
            size = columns_of(channel.result)
            taken = [span for other, span in placed.items() if not _may_share(channel, other, live_together)]
            spans = (range(start, start + size) for start in itertools.count(0, _ALIGNMENT))
            placed[channel] = own = next(span for span in spans if not any(_meet(span, other) for other in taken))
            channel.properties["column"] = to_attribute(own.start)
        if (needed := max((span.stop for span in placed.values()), default=0)) > capacity:
            largest = next(iter(placed))
            message = f"the kernel needs {needed} columns of tensor memory, and {capacity} are available"
            raise ResourceError(message, source_line(largest), f"shrink this tile of shape {shape_of(largest.result)}")
        for channel, own in placed.items():
            shares = any(other is not channel and _meet(own, span) for other, span in placed.items())
            self.remark(channel, f"columns {own.start} to {own.stop - 1} of tensor memory" + ", shared" * shares)


def _meet(first: range, second: range) -> bool:
    return first.start < second.stop and second.start < first.stop


def _live_together(roles: list[pipe.RoleOp]) -> Conflicts:
    """The pairs of channels of which a role touches one while it holds the other's slot."""
    found: Conflicts = set()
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


def _may_share(first: pipe.ChannelOp, second: pipe.ChannelOp, live_together: Conflicts) -> bool:
    opposed = first.roles_with(pipe.GetOp) == {second.writer} and second.roles_with(pipe.GetOp) == {first.writer}
    passing = not any(channel.kept or channel.ahead for channel in (first, second))
    return opposed and passing and frozenset((first, second)) not in live_together
