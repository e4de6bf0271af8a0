"""Share out shared memory between ring buffers and the staging of stores, for `attn-insert-barriers`."""

from dataclasses import dataclass

from xdsl.ir import Operation

from attncc.dialects import pipe, tile
from attncc.dialects.control import ancestors, find, users
from attncc.dialects.layout import ConvertOp, Layout, LinearLayout, SliceLayout
from attncc.dialects.syntax import source_line
from attncc.dialects.types import element_bytes, layout_of, shape_of, size_in_bytes
from attncc.errors import ResourceError
from attncc.passes.analysis.memory import in_loop, is_bound_by_memory, is_program_loop
from attncc.passes.hardware.staging import Staging, staging_of

_OVERHEAD_PER_BUFFER, LEAST_OVERHEAD = 67, 1016
"""For barriers, padding and the arguments of the roles. With a persistent kernel's tickets, the least is 1 KiB."""

_STAGES_IF_BOUND_BY_MEMORY = 2
"""Such a kernel gets slower with each further slot."""

SMALL_BYTES = 1024
"""A tile of at most this size takes no time to load, and no room to keep."""

SWIZZLE_BYTES = 128
"""The width at which a tile in shared memory has no bank conflicts. None is cut into narrower pieces."""


class SharedMemoryError(ResourceError):
    """Even the fewest slots do not fit."""


@dataclass
class MemoryPlan:
    capacity: int
    slots: dict[pipe.ChannelOp, int]
    pieces: dict[Staging, int]
    """In how many pieces a store goes through its buffer."""

    def total(self) -> int:
        rings = sum(size_in_bytes(channel.result) * slots for channel, slots in self.slots.items())
        return rings + sum(size_in_bytes(type_) // pieces for (_, type_), pieces in self.pieces.items())

    def deepen(self, channels: list[pipe.ChannelOp], most: int) -> None:
        """Give one more slot to each channel that has fewer than `most`, if it fits."""
        for channel in channels:
            if self.slots[channel] < most and self.total() + size_in_bytes(channel.result) <= self.capacity:
                self.slots[channel] += 1

    def widen(self) -> None:
        """Double the width of each store's pieces, if that fits."""
        for (role, type_), pieces in self.pieces.items():
            if pieces > 1 and self.total() + size_in_bytes(type_) // pieces <= self.capacity:
                self.pieces[role, type_] //= 2


def scratch_bytes(kernel: tile.KernelOp) -> int:
    return sum(max(map(_scratch_bytes, role.walk())) for role in pipe.roles_of(kernel))


def _scratch_bytes(op: Operation) -> int:
    """Roughly what Triton allocates for an op that moves elements between warps."""
    if isinstance(op, tile.ReduceOp | tile.CombineOp):
        source = op.operands[0]
        layout, axis = layout_of(source), op.axis.value.data
        local = isinstance(layout, Layout) and axis == 1 and layout.threads_along()[0] >= 32
        return 0 if local else 8 * len(op.operands) * size_in_bytes(source) // shape_of(source)[axis]
    if isinstance(op, ConvertOp) and op.stays_in_threads:
        return 0
    if isinstance(op, tile.PermuteOp | tile.ReshapeOp) and isinstance(layout_of(op.result), LinearLayout):
        return 0
    if isinstance(op, tile.ReshapeOp) and _only_drops_axis(op):
        return 0
    moves = isinstance(op, ConvertOp | tile.PermuteOp | tile.ReshapeOp | tile.FirstRowsOp) and shape_of(op.results[0])
    return min(size_in_bytes(op.results[0]), 8192) if moves else 0


def _only_drops_axis(op: tile.ReshapeOp) -> bool:
    """Whether it makes a vector of a row, whose elements stay with their threads."""
    layout = layout_of(op.source)
    return shape_of(op.source)[:-1] == (1,) and layout is not None and layout_of(op.result) == SliceLayout.of(0, layout)


def least_memory(kernel: tile.KernelOp, capacity: int) -> MemoryPlan:
    """The fewest slots and the narrowest pieces that work, whether or not they fit."""
    slots = {channel: channel.held.value.data for channel in find(kernel, pipe.ChannelOp) if not channel.tensor_memory}
    pieces: dict[Staging, int] = {}
    for store in find(kernel, tile.StoreBoxOp):
        most = shape_of(store.value)[1] * element_bytes(store.value) // SWIZZLE_BYTES
        own = max(most, 1) if store.descriptor.owner is kernel.body.block else 1  # each piece needs its own box
        pieces[staging_of(store)] = min(own, pieces.get(staging_of(store), own))
    overhead = max(_OVERHEAD_PER_BUFFER * (len(slots) + len(pieces)), LEAST_OVERHEAD)
    return MemoryPlan(capacity - overhead, slots, pieces)


def plan_memory(kernel: tile.KernelOp, stages: int, capacity: int) -> MemoryPlan:
    """Start from the least that works, and add what helps most for as long as it fits."""
    plan = least_memory(kernel, capacity - scratch_bytes(kernel))
    slots = plan.slots
    if (excess := plan.total() - plan.capacity) > 0:
        largest = max(slots, key=lambda channel: size_in_bytes(channel.result))
        message = f"the kernel needs {capacity + excess} bytes of shared memory, and {capacity} are available"
        raise SharedMemoryError(message, source_line(largest), f"shrink this tile of shape {shape_of(largest.result)}")

    if any(map(is_bound_by_memory, pipe.roles_of(kernel))):
        stages = min(stages, _STAGES_IF_BOUND_BY_MEMORY)
    loaded, streamed = _loaded_channels(plan), streamed_channels(plan)
    per_program = [x for x in loaded if x not in streamed and any(map(is_program_loop, ancestors(_puts(x)[0])))]
    plan.deepen(streamed, stages)
    plan.deepen([channel for channel in slots if channel.parts > 1], min(stages, 2))
    plan.deepen([x for x in slots if x.parts == 1 and x.writer.kind.data == pipe.CORRECTION], stages)
    for _ in range(3):
        plan.widen()
    plan.deepen(per_program, stages)

    small = [channel for channel in streamed if size_in_bytes(channel.result) <= SMALL_BYTES]
    large = [channel for channel in streamed if channel not in small]
    for _ in range(stages):  # A small tile gains nothing from more slots than the large, and would cost registers.
        plan.deepen(large, stages)
        plan.deepen(small, min(stages, max((slots[channel] for channel in large), default=stages)))
    return plan


def _loaded_channels(plan: MemoryPlan) -> list[pipe.ChannelOp]:
    return [channel for channel in plan.slots if channel.writer.kind.data == pipe.PRODUCER]


def streamed_channels(plan: MemoryPlan) -> list[pipe.ChannelOp]:
    """Those that the producer fills several times in a program."""
    return [x for x in _loaded_channels(plan) if len(_puts(x)) > 1 or any(map(in_loop, _puts(x)))]


def _puts(channel: pipe.ChannelOp) -> list[Operation]:
    return [user for user in users(channel.result) if isinstance(user, pipe.AnyPutOp)]
