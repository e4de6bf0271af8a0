from collections.abc import Callable
from dataclasses import dataclass

from xdsl.dialects.builtin import i32
from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from attncc.dialects import hw, pipe, tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import Control, add_variable, erase, find, join_of, joins, replace, terminator, users
from attncc.dialects.types import (
    BarriersType,
    BufferType,
    DescriptorType,
    SlotType,
    element_of,
    layout_of,
    shape_of,
    size_in_bytes,
    tensor,
)
from attncc.passes.analysis.slices import is_pure
from attncc.passes.base import KernelPass
from attncc.passes.issue import channel_of, is_slot
from attncc.passes.plan_memory import MemoryPlan, plan_memory, staging_of
from attncc.target import target_named


@dataclass(frozen=True)
class InsertBarriersPass(KernelPass):
    """Turn each channel into a ring buffer with a full and an empty mbarrier per slot, and stage box stores.

    Before:  pipe.put_box(%c, ...)        After:  hw.wait(%empty, %i, %lap ^ 1);  hw.arrive(%full, %i) <bytes>
                                                  hw.copy_in(%full, %i, %slot, ...)
             %k = pipe.get(%c)                    hw.wait(%full, %i, %lap)
             pipe.release(%c, %k)                 hw.arrive(%empty, %i)

    Each role counts its own puts and gets, so skipped steps and programs cannot put the phases out of step. Rings
    get up to `stages` slots, as memory allows once `reserve` bytes are set aside.
    """

    name = "attn-insert-barriers"
    stages: int = 4
    reserve: int = 0
    arch: str = "sm90"

    def run(self, kernel: tile.KernelOp) -> None:
        roles = self.roles(kernel)
        plan = plan_memory(kernel, self.stages, target_named(self.arch).shared_bytes - self.reserve)
        _stage_stores(kernel, plan, Builder.before(roles[0]))
        rings = {channel.result: _Ring(channel, slots) for channel, slots in plan.slots.items()}
        for channel, slots in plan.slots.items():
            self.remark(channel, f"a ring of {slots} slot(s) of {size_in_bytes(channel.result)} bytes")
        for role in roles:
            _lower_role(role, rings)
            _merge_fences(role)
        for channel in plan.slots:
            erase(channel)


class _Ring:
    def __init__(self, channel: pipe.ChannelOp, slots: int):
        puts = [user for user in users(channel.result) if isinstance(user, pipe.AnyPutOp)]
        writer, name = pipe.role_around(puts[0]), (channel.result.name_hint or "tile").removesuffix("_channel")
        assert writer is not None
        self.name, self.slots, self.filled_by = name, slots, type(puts[0])
        self.tile = tensor(element_of(channel.result), shape_of(channel.result))
        b = Builder.before(channel)

        def barriers(suffix: str, arrivals: int) -> SSAValue:
            return named(b.value(hw.BarriersOp, BarriersType(), slots=slots, arrivals=arrivals), f"{name}_{suffix}")

        buffer = b.value(hw.BufferOp, BufferType(self.tile), slots=slots, column_major=channel.column_major)
        self.buffer = named(buffer, f"{name}_ring")
        self.full = barriers("full", 32 * writer.warps.value.data if self.filled_by is pipe.PutGatherOp else 1)
        self.empty = barriers("empty", channel.readers.value.data)

    def position(self, b: Builder, count: SSAValue) -> tuple[SSAValue, SSAValue]:
        """The slot of the `count`-th tile, and the parity of its lap."""
        return named(b.map("remu", count, self.slots), f"{self.name}_index"), b.map(
            "and", b.map("divu", count, self.slots), 1
        )

    def slot(self, b: Builder, index: SSAValue) -> SSAValue:
        return named(b.value(hw.SlotOp, SlotType(self.tile), self.buffer, index), self.name)


def _count(block: Block, count: SSAValue, counts: Callable[[Operation], bool], name: str) -> dict[Operation, SSAValue]:
    """Thread a counter through a role's control flow. Returns its value at each op that `counts`."""
    found: dict[Operation, SSAValue] = {}

    def through(block: Block, count: SSAValue) -> SSAValue:
        for op in list(block.ops):
            if counts(op):
                found[op], count = count, named(Builder.before(op).add(count, 1), name)
            elif isinstance(op, Control) and any(map(counts, op.walk())):
                count = add_variable(op, count, name).targets[-1]
                for region in op.regions:
                    end = terminator(region.block)
                    end.operands[len(end.operands) - 1] = through(region.block, end.operands[-1])
        return count

    through(block, count)
    return found


def _lower_role(role: pipe.RoleOp, rings: dict[SSAValue, _Ring]) -> None:
    block = role.body.block
    counts: dict[Operation, SSAValue] = {}
    for channel, ring in rings.items():
        for cls, noun in ((pipe.AnyPutOp, "puts"), (pipe.GetOp, "gets")):
            zero = Builder.at_start(block).constant(0)
            counts |= _count(
                block,
                zero,
                lambda op, cls=cls, channel=channel: isinstance(op, cls) and op.channel is channel,
                f"{ring.name}_{noun}",
            )

    # A slot becomes its index, which is what loops then carry, and is looked up again at each use.
    slots = [
        value for op in role.walk() for value in (*op.results, *(j.targets[0] for j in joins(op))) if is_slot(value)
    ]
    held = {slot: rings[channel_of(slot)] for slot in slots if join_of(slot) or isinstance(slot.owner, pipe.GetOp)}
    readers = {
        ring: {type(user) for slot in held if held[slot] is ring for user in users(slot)} for ring in held.values()
    }
    for slot, ring in held.items():
        for use in list(slot.uses):
            if isinstance(use.operation, hw.MmaOp | pipe.ReadOp):
                use.operation.operands[use.index] = ring.slot(Builder.before(use.operation), slot)
        if join := join_of(slot):
            join.retype(i32)

    for op in list(role.walk()):
        if isinstance(op, pipe.AnyPutOp):
            _lower_put(op, rings[op.channel], counts[op])
        elif isinstance(op, pipe.GetOp):
            b, ring = Builder.before(op), rings[op.channel]
            index, lap = ring.position(b, counts[op])
            b.create(hw.WaitOp, ring.full, index, lap)
            if ring.filled_by is pipe.PutGatherOp and hw.MmaOp in readers[ring]:
                b.create(hw.FenceOp)  # the writer cannot fence, since it does not wait for its copies
            replace(op, [index])
        elif isinstance(op, pipe.ReleaseOp):
            b, ring = Builder.before(op), rings[op.channel]
            if ring.filled_by is pipe.PutBoxOp and pipe.ReadOp in readers[ring]:
                b.create(hw.FenceOp)
            b.create(hw.ArriveOp, ring.empty, op.slot)
            erase(op)


def _merge_fences(role: pipe.RoleOp) -> None:
    """One fence serves for several waits in a row."""
    for fence in find(role, hw.FenceOp):
        op = fence.next_op
        while op is not None and (is_pure(op) or isinstance(op, hw.WaitOp)):
            op = op.next_op
        if isinstance(op, hw.FenceOp):
            erase(fence)


def _lower_put(op: pipe.AnyPutOp, ring: _Ring, count: SSAValue) -> None:
    b = Builder.before(op)
    index, lap = ring.position(b, count)
    b.create(hw.WaitOp, ring.empty, index, b.map("xor", lap, 1))
    slot = ring.slot(b, index)
    if isinstance(op, pipe.PutBoxOp):
        b.create(hw.ArriveOp, ring.full, index, bytes=size_in_bytes(slot))
        b.create(hw.CopyInOp, ring.full, index, slot, *op.operands[1:])
    elif isinstance(op, pipe.PutGatherOp):
        b.create(hw.GatherInOp, ring.full, index, slot, op.pointers, op.mask, axis=op.axis, run=op.run)
    else:
        b.create(hw.WriteOp, slot, op.operands[1])
        if len(shape_of(slot)) == 2:  # only a matrix can go to the tensor cores
            b.create(hw.FenceOp)
        b.create(hw.ArriveOp, ring.full, index)
    erase(op)


def _stage_stores(kernel: tile.KernelOp, plan: MemoryPlan, top: Builder) -> None:
    """A store waits for the previous one to leave the buffer, so the copy runs under whatever comes next."""
    buffers = {}
    for (role, type_), pieces in plan.pieces.items():
        rows, columns = shape_of(type_)
        piece = BufferType(tensor(element_of(type_), (rows, columns // pieces)))
        buffers[role, type_] = named(top.value(hw.BufferOp, piece, slots=1), "staging")
    for store in find(kernel, tile.StoreBoxOp):
        b, buffer, pieces = Builder.before(store), buffers[staging_of(store)], plan.pieces[staging_of(store)]
        shape, element, descriptor = shape_of(buffer), element_of(buffer), store.descriptor
        if pieces > 1:
            assert isinstance(descriptor, BlockArgument)
            box = DescriptorType(tensor(element, (*shape_of(descriptor)[:-1], shape[1])))
            descriptor = kernel.parameter(box, kernel.source(descriptor), descriptor.name_hint)
        slot = b.value(hw.SlotOp, SlotType(tensor(element, shape)), buffer, b.constant(0))
        *outer, column = store.coordinates
        for index in range(pieces):
            type_ = tensor(element, shape, layout_of(store.value))
            value = store.value if pieces == 1 else b.value(tile.PieceOp, type_, store.value, index=index)
            b.create(hw.CopyOutWaitOp)
            b.create(hw.WriteOp, slot, value)
            b.create(hw.FenceOp)
            b.create(hw.CopyOutOp, slot, descriptor, *outer, b.add(column, index * shape[1]), kind=store.kind)
        erase(store)
    for role in dict.fromkeys(role for role, _ in plan.pieces if role):
        Builder(role.body.block, None, role.location).create(hw.CopyOutWaitOp)
