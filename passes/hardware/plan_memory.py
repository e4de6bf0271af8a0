"""Share out shared memory between ring buffers and the staging of stores, for `attn-insert-barriers`."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from xdsl.ir import Attribute, Operation

from attncc.dialects import pipe, tile
from attncc.dialects.control import ancestors, find, users
from attncc.dialects.layout import (
    ByteMmaLayout,
    ConvertOp,
    Layout,
    LinearLayout,
    MmaLayout,
    OperandLayout,
    SliceLayout,
    WordLayout,
)
from attncc.dialects.syntax import from_attribute, source_line
from attncc.dialects.types import element_bytes, element_of, layout_of, shape_of, size_in_bytes, tensor
from attncc.errors import ResourceError
from attncc.passes.analysis.memory import in_loop, is_program_loop

_OVERHEAD = 1024
"""Barriers, padding and the arguments of the roles."""

SWIZZLE_BYTES = 128
"""The width at which a tile in shared memory has no bank conflicts. None is cut into narrower pieces."""

Staging = tuple[pipe.RoleOp | None, Attribute]
"""The stores of one role that have the same tile share a buffer."""


def staging_of(store: tile.StoreBoxOp) -> Staging:
    return pipe.role_around(store), tensor(element_of(store.value), shape_of(store.value))


@dataclass
class MemoryPlan:
    slots: dict[pipe.ChannelOp, int] = field(default_factory=dict)
    pieces: dict[Staging, int] = field(default_factory=dict)
    """In how many rounds of columns a store goes through its buffer."""

    def total(self) -> int:
        rings = sum(size_in_bytes(channel.result) * slots for channel, slots in self.slots.items())
        return rings + sum(size_in_bytes(type_) // pieces for (_, type_), pieces in self.pieces.items())


def _placement(layout: Attribute | None) -> object:
    """Equal for layouts between which no element changes thread."""
    match layout:
        case MmaLayout() | ByteMmaLayout() | OperandLayout():
            return "mma"
        case LinearLayout() if from_attribute(layout.lanes) == ((0, 2), (0, 4), (1, 0), (2, 0), (4, 0)):
            return "mma"
        case WordLayout():
            return _placement(layout.parent)
        case SliceLayout():
            return layout.axis, _placement(layout.parent)
    return layout


def _scratch_bytes(op: Operation) -> int:
    """Roughly what Triton allocates for an op that moves elements between warps."""
    if isinstance(op, tile.ReduceOp | tile.CombineOp):
        source = op.operands[0]
        layout, axis = layout_of(source), op.axis.value.data
        local = isinstance(layout, Layout) and axis == 1 and layout.threads_along()[0] >= 32
        return 0 if local else 8 * len(op.operands) * size_in_bytes(source) // shape_of(source)[axis]
    if isinstance(op, ConvertOp) and _placement(layout_of(op.source)) == _placement(layout_of(op.result)):
        return 0
    moves = isinstance(op, ConvertOp | tile.PermuteOp | tile.ReshapeOp) and shape_of(op.results[0])
    return min(size_in_bytes(op.results[0]), 8192) if moves else 0


def plan_memory(kernel: tile.KernelOp, stages: int, capacity: int) -> MemoryPlan:
    """Start from the least that works, and add what helps most for as long as it fits."""
    channels = [channel for channel in find(kernel, pipe.ChannelOp) if not channel.tensor_memory]
    plan = MemoryPlan({channel: channel.held.value.data for channel in channels})
    for store in find(kernel, tile.StoreBoxOp):
        most = shape_of(store.value)[1] * element_bytes(store.value) // SWIZZLE_BYTES
        pieces = max(most, 1) if store.descriptor.owner is kernel.body.block else 1  # each piece needs its own box
        plan.pieces[staging_of(store)] = min(pieces, plan.pieces.get(staging_of(store), pieces))
    scratch = _OVERHEAD + sum(max(map(_scratch_bytes, role.walk())) for role in pipe.roles_of(kernel))
    if plan.total() + scratch > capacity:
        largest = max(plan.slots, key=lambda channel: size_in_bytes(channel.result))
        message = f"the kernel needs {plan.total() + scratch} bytes of shared memory, and {capacity} are available"
        raise ResourceError(message, source_line(largest), f"shrink this tile of shape {shape_of(largest.result)}")

    for table, key, value in _wishes(plan, stages):
        previous, table[key] = table[key], value
        if plan.total() + scratch > capacity:
            table[key] = previous
    return plan


def _wishes(plan: MemoryPlan, stages: int) -> Iterator[tuple[dict, object, int]]:
    streamed, per_program, outgoing, exchanged = [], [], [], []
    for channel in plan.slots:
        puts = [user for user in users(channel.result) if isinstance(user, pipe.AnyPutOp)]
        if channel.parts > 1:
            exchanged.append(channel)
        elif channel.writer.kind.data == pipe.CORRECTION:
            outgoing.append(channel)
        elif channel.writer.kind.data == pipe.PRODUCER:
            if any(map(in_loop, puts)) or len(puts) > 1:
                streamed.append(channel)
            elif any(map(is_program_loop, ancestors(puts[0]))):
                per_program.append(channel)

    def deepen(channels: list[pipe.ChannelOp]) -> Iterator[tuple[dict, object, int]]:
        yield from (
            (plan.slots, channel, plan.slots[channel] + 1) for channel in channels if plan.slots[channel] < stages
        )

    yield from deepen(streamed)
    yield from deepen([channel for channel in exchanged if plan.slots[channel] == 1])
    yield from deepen(outgoing)
    for _ in range(3):
        yield from ((plan.pieces, staging, pieces // 2) for staging, pieces in list(plan.pieces.items()) if pieces > 1)
    yield from deepen(per_program)
    for _ in range(stages):  # a small tile gains nothing from more slots than the largest, and would cost registers
        yield from deepen([channel for channel in streamed if not _is_small(channel)])
        deepest = max((plan.slots[channel] for channel in streamed if not _is_small(channel)), default=stages)
        yield from deepen([channel for channel in streamed if _is_small(channel) and plan.slots[channel] < deepest])


def _is_small(channel: pipe.ChannelOp) -> bool:
    return size_in_bytes(channel.result) <= _OVERHEAD
