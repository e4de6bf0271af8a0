"""The ops of the `pipe` dialect: channels, before they become rings."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from xdsl.ir import Operation, SSAValue

from attncc.dialects import pipe
from attncc.dialects.functions import Array
from attncc.dialects.types import numpy_type, shape_of
from attncc.errors import RaceError
from attncc.simulator.shared import Slot
from attncc.simulator.state import Event, Message, Role, Steps, Waiting
from attncc.simulator.tile_ops import gather, load_box, store_box
from attncc.simulator.values import multiply_into, with_part


@dataclass(eq=False)
class _Channel:
    """Holds no more tiles than its readers may keep, so that a deadlock at any depth of ring shows here."""

    name: str
    readers: int
    capacity: int
    tiles: list[Message] = field(default_factory=list)
    gets: dict[Role, int] = field(default_factory=dict)
    acquired: Message | None = None
    puts: dict[Role, int] = field(default_factory=dict)
    assembling: dict[int, list[tuple[pipe.PutOp, Array]]] = field(default_factory=dict)
    """By the number of a tile, the parts of it that have been put."""


def _put_part(role: Role, op: pipe.PutOp, channel: _Channel, part: Array) -> Steps:
    count = channel.puts.get(role, 0)
    channel.puts[role], oldest = count + 1, count - channel.capacity

    def is_free() -> bool:
        return oldest < 0 or (oldest < len(channel.tiles) and len(channel.tiles[oldest].released_by) == channel.readers)

    yield Waiting(is_free, f"a free slot of {channel.name}")
    channel.assembling.setdefault(count, []).append((op, role.contents(part)))
    if len(channel.assembling[count]) == pipe.declaration(op.channel).parts:
        whole = None
        for put, value in channel.assembling.pop(count):
            whole = with_part(put, whole, value)
        channel.tiles.append(Message(whole))
    return ()


def _put(role: Role, op: pipe.AnyPutOp, channel: _Channel, args: Sequence[Any]) -> Steps:
    previous = np.full(shape_of(op.channel), np.nan, numpy_type(op.channel)) if isinstance(op, pipe.AcquireOp) else None
    if len(channel.tiles) >= channel.capacity:
        oldest = channel.tiles[-channel.capacity]
        yield Waiting(lambda: len(oldest.released_by) == channel.readers, f"a free slot of {channel.name}")
        previous, oldest.data = oldest.data, None
    match op:
        case pipe.AcquireOp():
            channel.acquired = Message(previous)
        case pipe.PutBoxOp():
            channel.tiles.append(Message(load_box(role, op.descriptor, args[2:])))
        case pipe.PutGatherOp():
            channel.tiles.append(Message(gather(role, op)))
        case _:
            channel.tiles.append(Message(role.contents(args[1])))
    return ()


def _meet(role: Role, op: pipe.MeetOp) -> Steps:
    """To the cycle model it is two events: an arrival, and a wait for the others'."""
    reached = role.cta.meetings
    reached[role] += 1
    meeting = role.cta, reached[role]
    role.note(meeting)
    if role.events is not None:
        role.events.append(Event(op, (), meeting, waits=True))

    def all_have_come() -> bool:
        return sum(count >= reached[role] for count in reached.values()) == op.consumers.value.data

    yield Waiting(all_have_come, "the other consumers")
    return ()


def _acquired(channel: _Channel) -> Message:
    if channel.acquired is None:
        raise RaceError(f"{channel.name} is filled without having been acquired")
    return channel.acquired


def _columns(op: pipe.ReadOp | pipe.UpdateOp, piece: SSAValue) -> tuple[Any, slice]:
    start = op.column.value.data if op.column else 0
    return ..., slice(start, start + shape_of(piece)[-1])


def run_channel(role: Role, op: Operation, args: Sequence[Any]) -> Steps:
    match op:
        case pipe.ChannelOp():
            return [_Channel(op.result.name_hint or "a channel", op.readers.value.data, op.held.value.data)]
        case pipe.PutOp() if op.part is not None:
            yield from _put_part(role, op, *args)
        case pipe.AnyPutOp():
            yield from _put(role, op, args[0], args)
        case pipe.GetOp():
            channel, count = args[0], args[0].gets.get(role, 0)
            yield Waiting(lambda: len(channel.tiles) > count, f"a tile of {channel.name}")
            channel.gets[role] = count + 1
            return [channel.tiles[count]]
        case pipe.ReleaseOp():
            if any(args[1] is operand for future in role.matmuls for operand in future.operands):
                raise RaceError(f"a slot of {args[0].name} is released while a matmul still reads it")
            role.contents(args[1])
            args[1].released_by.add(role)
        case pipe.ReadOp() if isinstance(slot := args[0], Slot):
            slot.begin_read(role.clock, asynchronous=False)
            slot.end_read(role.access(op, asynchronous=False))
            return [slot.data[_columns(op, op.result)]]
        case pipe.ReadOp():
            return [role.contents(args[0])[_columns(op, op.result)].copy()]
        case pipe.UpdateOp():
            role.contents(args[0])[_columns(op, op.value)] = args[1]
        case pipe.SendOp():
            store_box(role, op, args[1], role.contents(args[0]), args[2:])
        case pipe.MultiplyOp():
            target = _acquired(args[2])
            target.data = multiply_into(op, role.contents(args[0]), role.contents(args[1]), target.data, args[3])
        case pipe.PublishOp():
            args[0].tiles.append(_acquired(args[0]))
            args[0].acquired = None
        case pipe.MeetOp():
            yield from _meet(role, op)
        case pipe.VacantOp():
            return [None]
    return ()
