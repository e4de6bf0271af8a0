"""One program that holds the ops of every role, with a record of whose each is. For chips with tensor memory."""

import contextlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from xdsl.dialects import scf
from xdsl.dialects.builtin import i1, i32
from xdsl.ir import Operation, SSAValue

from attncc.dialects import pipe, tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import Control, find, steering, terminator, users
from attncc.dialects.pipe import CONSUMER, CORRECTION, EPILOGUE, MMA, PRODUCER
from attncc.dialects.types import SlotType, is_tile, shape_of, tile_of
from attncc.passes.analysis.slices import dependents
from attncc.passes.roles.route_tiles import Router, new_channel

OpT = TypeVar("OpT", bound=Operation)

EVERYONE = (CONSUMER, CORRECTION, MMA, EPILOGUE)
"""The roles that may get from a channel, with those of four warps first."""


@dataclass
class Handover:
    router: Router
    owners: dict[Operation, tuple[str, ...]] = field(default_factory=dict)
    """The roles that do each op with an effect, unless that is the consumer alone."""
    sites: dict[Operation, SSAValue] = field(default_factory=dict)
    """For the ops that together compute or store a value, that value."""
    _relays: dict[Hashable, SSAValue] = field(default_factory=dict)

    def __post_init__(self) -> None:
        router, self.kernel = self.router, self.router.kernel
        sources = [op for op in self.kernel.walk() if isinstance(op, tile.DotOp | tile.AtomicOp | pipe.ReadOp)]
        seeds = (op.results[0] for op in (*sources, *router.unmovable))
        self.computed = dependents(value for value in seeds if value not in router.relayed)
        """The values that only the consumer has."""
        self.owners.update(dict.fromkeys(router.produced, (PRODUCER,)))
        for channel in find(self.kernel, pipe.ChannelOp):
            ops = [op for op in users(channel.result) if isinstance(op, pipe.GetOp | pipe.ReleaseOp)]
            self.owners.update(dict.fromkeys(ops, self._readers([slot for op in ops for slot in op.results])))

    def _readers(self, slots: list[SSAValue]) -> tuple[str, ...]:
        """A tile goes to every role that uses any tile of its channel, and a ticket goes to all."""
        ops = [user for slot in slots for user in users(slot)]
        reads = [op.result for op in ops if isinstance(op, pipe.ReadOp) and op.result.first_use]
        if any(read in self.router.relayed for read in reads):
            return EVERYONE
        return (CONSUMER,) * bool(reads) + (MMA,) * any(isinstance(op, tile.DotOp) for op in ops)

    def owners_of(self, op: Operation) -> tuple[str, ...]:
        return self.owners.get(op, (CONSUMER,))

    def by(self, op: OpT, *roles: str) -> OpT:
        self.owners[op] = roles
        return op

    @contextlib.contextmanager
    def site(self, b: Builder, key: SSAValue) -> Iterator[Builder]:
        """Note that what is built meanwhile belongs with `key`."""
        assert b.anchor is not None
        previous = b.anchor.prev_op
        yield b
        made = b.anchor.prev_op
        while made is not None and made is not previous:
            self.sites[made], made = key, made.prev_op

    @contextlib.contextmanager
    def holding(self, b: Builder, channel: SSAValue, *roles: str) -> Iterator[SSAValue]:
        """Get a slot, and release it after what is built meanwhile."""
        slot = self.by(b.create(pipe.GetOp, channel, types=[SlotType(tile_of(channel))]), *roles).result
        yield named(slot, (channel.name_hint or "").removesuffix("_channel"))
        self.by(b.create(pipe.ReleaseOp, channel, slot), *roles)

    def relay(self, b: Builder, value: SSAValue, *roles: str) -> SSAValue:
        """A scalar or a single column that these roles can use, sent to them if only the consumer has it."""
        if value not in self.computed or roles == (CONSUMER,):
            return value
        vector = b.reshape(value, shape_of(value)[:1]) if is_tile(value) else b.broadcast(value, (1,))
        vector = b.map("castu", vector, to=i32) if (flag := tile_of(value).element_type == i1) else vector
        if (key := (vector.type, roles)) not in self._relays:
            self._relays[key] = new_channel(self.kernel, b.location, vector, "factors" if is_tile(value) else "course")
        b.create(pipe.PutOp, self._relays[key], vector)
        with self.holding(b, self._relays[key], *roles) as slot:
            copy = named(b.value(pipe.ReadOp, vector.type, slot), value.name_hint)
        return b.reshape(b.map("ne", copy, 0) if flag else copy, shape_of(value))

    def relay_control(self) -> bool:
        """Tell the MMA role the course of loops and branches that it cannot work out. Returns whether there are any."""
        told = False
        for op in [op for op in self.kernel.walk() if isinstance(op, Control)]:
            if any(isinstance(inner, tile.DotOp) or MMA in self.owners_of(inner) for inner in op.walk()):
                user = terminator(op.before_region.block) if isinstance(op, scf.WhileOp) else op
                for index, value in enumerate(steering(op)):
                    told |= value in self.computed
                    user.operands[index] = self.relay(Builder.before(user), value, CONSUMER, MMA)
        return told
