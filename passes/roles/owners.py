"""While `attn-assign-roles` runs, one program holds the ops of every role. An attribute on each says whose it is."""

import contextlib
from collections.abc import Iterator
from typing import TypeVar

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Operation, SSAValue

from attncc.dialects import pipe, tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.pipe import CONSUMER, CORRECTION, EPILOGUE, MMA
from attncc.dialects.syntax import from_attribute, to_attribute
from attncc.dialects.types import ChannelType, SlotType, Typed, tile_of

OpT = TypeVar("OpT", bound=Operation)

OWNERS = "pipe.owners"
"""The roles that do an op with an effect, unless that is the consumer alone."""

SITE = "pipe.site"
"""Equal on the ops that together compute or store one value. A role that serves two programs does them together."""

LEADER, FOLLOWER = "leader", "follower"
"""Owners that stand for the first consumer, and for the others."""

EVERYONE = (CONSUMER, CORRECTION, MMA, EPILOGUE)
"""The roles that may get from a channel, with those of four warps first."""


def by(op: OpT, *roles: str) -> OpT:
    op.attributes[OWNERS] = to_attribute(roles)
    return op


def owners_of(op: Operation) -> tuple[str, ...]:
    return from_attribute(op.attributes[OWNERS]) if OWNERS in op.attributes else (CONSUMER,)


def reads_ticket(op: Operation) -> bool:
    """Whether an op reads the number of the next program, which the producer tells every other role."""
    return isinstance(op, pipe.ReadOp) and isinstance(get := op.slot.owner, pipe.GetOp) and owners_of(get) == EVERYONE


def new_channel(
    kernel: tile.KernelOp, location: LocationAttr, like: Typed, name: str | None, **properties: object
) -> SSAValue:
    """Declare a channel for tiles like this one, after the others."""
    b = Builder(kernel.body.block, next(op for op in kernel.body.ops if not isinstance(op, pipe.ChannelOp)), location)
    channel = b.value(pipe.ChannelOp, ChannelType(tile_of(like)), **{"readers": 1, "held": 1, **properties})
    return named(channel, f"{name or 'tile'}_channel")


@contextlib.contextmanager
def holding(b: Builder, channel: SSAValue, *roles: str) -> Iterator[SSAValue]:
    """Have these roles get a slot, and release it after what is built meanwhile."""
    slot = by(b.create(pipe.GetOp, channel, types=[SlotType(tile_of(channel))]), *roles).result
    yield named(slot, (channel.name_hint or "").removesuffix("_channel"))
    by(b.create(pipe.ReleaseOp, channel, slot), *roles)
