from collections.abc import Callable
from dataclasses import dataclass

from xdsl.dialects.builtin import i32
from xdsl.ir import Block, Operation, SSAValue

from attncc.dialects import cluster, hw, pipe, tile, tmem
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import (
    Control,
    add_variable,
    defining_op,
    erase,
    find,
    replace,
    terminator,
    users,
    variable_of,
    variables_of,
)
from attncc.dialects.pipe import channel_of
from attncc.dialects.syntax import to_properties
from attncc.dialects.types import (
    BarriersType,
    BufferType,
    SlotType,
    TensorMemoryType,
    element_of,
    is_slot,
    layout_of,
    shape_of,
    size_in_bytes,
    tensor,
)
from attncc.errors import CompileError
from attncc.passes.analysis.slices import is_pure
from attncc.passes.base import KernelPass
from attncc.passes.hardware.plan_memory import MemoryPlan, plan_memory, staging_of
from attncc.passes.hardware.rings import Columns, Ring, is_leaders
from attncc.target import target_named

_SlotUser = hw.MmaOp | pipe.MultiplyOp | pipe.ReadOp | pipe.UpdateOp | pipe.SendOp


@dataclass(frozen=True)
class InsertBarriersPass(KernelPass):
    """Turn each channel into a ring buffer with a full and an empty mbarrier per slot, and stage box stores.

    Before:  pipe.put_box(%c, ...)        After:  hw.wait(%empty, %i, %lap ^ 1);  hw.arrive(%full, %i) <bytes>
                                                  hw.copy_in(%full, %i, %slot, ...)
             %k = pipe.get(%c)                    hw.wait(%full, %i, %lap)
             pipe.release(%c, %k)                 hw.arrive(%empty, %i)

    Each role counts its own puts and gets, so skipped steps and programs cannot put the phases out of step. Rings
    get up to `stages` slots, as memory allows once `reserve` bytes are set aside.

    A role that issues matmuls into tensor memory signals by commits, which arrive once those have finished. In a
    cluster only the leader runs it, so the barriers for which it waits are the leader's.
    """

    name = "attn-insert-barriers"
    stages: int = 4
    reserve: int = 0
    arch: str = "sm90"

    def run(self, kernel: tile.KernelOp) -> None:
        roles = self.roles(kernel)
        plan = plan_memory(kernel, self.stages, target_named(self.arch).shared_bytes - self.reserve)
        _stage_stores(kernel, plan, Builder.before(roles[0]))
        rings = _rings(kernel, plan)
        for channel, slots in plan.slots.items():
            self.remark(channel, f"a ring of {slots} slot(s) of {size_in_bytes(channel.result)} bytes")
        for role in roles:
            _lower_role(role, rings)
            _fence_tensor_memory(role)
            _merge_fences(role)
            if find(role, tmem.CommitOp):
                _drain(role, Builder.before(roles[0]))
            if is_leaders(role):
                _leave_to_leader(role)
        for ring in rings.values():
            erase(ring.channel)


def _rings(kernel: tile.KernelOp, plan: MemoryPlan) -> dict[SSAValue, Ring]:
    rings = {channel.result: Ring(channel, slots) for channel, slots in plan.slots.items()}
    channels = [channel for channel in find(kernel, pipe.ChannelOp) if channel.tensor_memory]
    ends = [c.column.value.data + tmem.columns_of(c.result) for c in channels if c.column is not None]
    if len(ends) < len(channels):
        raise CompileError("a channel in tensor memory has no columns", way_out="run attn-allocate-tensor-memory first")
    if ends:
        columns = max(1 << (max(ends) - 1).bit_length(), 32)
        memory = Builder.at_start(kernel.body.block).value(tmem.AllocateOp, TensorMemoryType(), columns=columns)
        rings |= {channel.result: Columns(channel, named(memory, "tensor_memory")) for channel in channels}
    return rings


def _count(block: Block, count: SSAValue, counts: Callable[[Operation], bool], name: str) -> list[SSAValue]:
    """Thread a counter through a role's control flow. Returns its value at each op that `counts`."""
    found: list[SSAValue] = []

    def through(block: Block, count: SSAValue) -> SSAValue:
        for op in list(block.ops):
            if counts(op):
                found.append(count)
                count = named(Builder.before(op).add(count, 1), name)
            elif isinstance(op, Control) and any(map(counts, op.walk())):
                count = add_variable(op, count, name).result
                for region in op.regions:
                    end = terminator(region.block)
                    end.operands[len(end.operands) - 1] = through(region.block, end.operands[-1])
        return count

    through(block, count)
    return found


def _lower_role(role: pipe.RoleOp, rings: dict[SSAValue, Ring]) -> None:
    block = role.body.block
    counts: dict[Operation, SSAValue] = {}
    shared: dict[tuple[Block | None, ...], list[SSAValue]] = {}
    for channel, ring in rings.items():
        for cls, noun in ((pipe.AnyPutOp, "puts"), (pipe.GetOp, "gets")):
            ops = [op for op in block.walk() if isinstance(op, cls) and op.channel is channel]
            # Channels that are used once in the same block count alike, and one variable saves registers.
            if len(set(key := tuple(op.parent for op in ops))) != len(key) or key not in shared:
                zero = Builder.at_start(block).constant(0)
                shared[key] = _count(block, zero, set(ops).__contains__, f"{ring.name}_{noun}")
            counts.update(zip(ops, shared[key], strict=True))

    # A slot becomes its index, which is what loops then carry, and is looked up again at each use.
    slots = [
        value
        for op in role.walk()
        for value in (*op.results, *(variable.value for variable in variables_of(op)))
        if is_slot(value)
    ]
    held = {slot: rings[channel_of(slot)] for slot in slots if variable_of(slot) or isinstance(slot.owner, pipe.GetOp)}
    readers = {
        ring: {type(user) for slot in held if held[slot] is ring for user in users(slot)} for ring in held.values()
    }
    for slot, ring in held.items():
        for use in list(slot.uses):
            if isinstance(use.operation, _SlotUser):
                ring.use(use.operation, use.index)
        if variable := variable_of(slot):
            variable.retype(i32)

    for op in list(block.walk()):
        b = Builder.before(op)
        match op:
            case pipe.AnyPutOp():
                ring = rings[op.channel]
                index, lap = ring.position(b, counts[op])
                if ring.empty is not None:
                    b.create(hw.WaitOp, ring.empty, index, b.map("xor", lap, 1))
                ring.fill(b, op, index)
                erase(op)
            case pipe.GetOp():
                ring = rings[op.channel]
                index, lap = ring.position(b, counts[op])
                b.create(hw.WaitOp, ring.full, index, lap)
                if ring.filled_by is pipe.PutGatherOp and readers[ring] & {hw.MmaOp, pipe.MultiplyOp}:
                    b.create(hw.FenceOp)  # the writer cannot fence, since it does not wait for its copies
                replace(op, [index])
            case pipe.ReleaseOp():
                ring = rings[op.channel]
                if ring.filled_by is pipe.PutBoxOp and pipe.ReadOp in readers[ring]:
                    b.create(hw.FenceOp)
                if ring.empty is not None:
                    b.create(tmem.CommitOp if pipe.MultiplyOp in readers[ring] else hw.ArriveOp, ring.empty, op.slot)
                erase(op)
            case pipe.MultiplyOp():
                target = rings[op.target].slot(b, b.constant(0))
                defining_op(target).properties.update(to_properties({"folded": op.folded}))
                b.create(tmem.MmaOp, op.a, op.b, target, op.accumulate, types=(), blocks=(), **op.properties)
                erase(op)
            case pipe.PublishOp():
                b.create(tmem.CommitOp, rings[op.channel].full, b.constant(0))
                erase(op)
            case pipe.VacantOp():
                replace(op, [b.constant(0)])


def _guards_tensor_memory(op: Operation) -> bool:
    return isinstance(op, hw.BarrierOp) and "tensor_memory" in defining_op(op.barriers).properties


def _fence_tensor_memory(role: pipe.RoleOp) -> None:
    """Put a fence after each wait for tensor memory, and after each run of accesses from which an arrival follows."""
    for op in list(role.walk()):
        if isinstance(op, hw.WaitOp) and _guards_tensor_memory(op):
            Builder.after(op).create(tmem.FenceOp, kind="after")
        elif isinstance(op, tmem.LoadOp | tmem.StoreOp) and _ends_run(op):
            Builder.after(op).create(tmem.FenceOp, kind="before")


def _ends_run(access: Operation) -> bool:
    op = access.next_op
    while op is not None and not isinstance(op, tmem.Access):
        if any(isinstance(inner, hw.ArriveOp) and _guards_tensor_memory(inner) for inner in op.walk()):
            break
        op = op.next_op
    return not isinstance(op, tmem.Access)


def _drain(role: pipe.RoleOp, top: Builder) -> None:
    """No commit may be left to arrive in the shared memory of a CTA that has ended."""
    done = named(top.value(hw.BarriersOp, BarriersType(), slots=1, arrivals=1), "drained")
    b = Builder(role.body.block, None, role.location)
    b.create(tmem.CommitOp, done, zero := b.constant(0))
    b.create(hw.WaitOp, done, zero, zero)


def _leave_to_leader(role: pipe.RoleOp) -> None:
    ops, b = list(role.body.block.ops), Builder(role.body.block, None, role.location)
    b.when(b.map("eq", b.value(cluster.RankOp, i32), 0), lambda b: [b.insert(op) for op in ops])


def _merge_fences(role: pipe.RoleOp) -> None:
    """One fence serves for several waits in a row, or for several arrivals."""
    for fence in find(role, hw.FenceOp):
        op = fence.prev_op
        while op is not None and (is_pure(op) or isinstance(op, hw.ArriveOp)):
            op = op.prev_op
        if isinstance(op, hw.FenceOp):
            erase(fence)
    fences = hw.FenceOp | tmem.FenceOp
    for fence in [op for op in role.walk() if isinstance(op, fences)]:
        op = fence.next_op
        while op is not None and (is_pure(op) or isinstance(op, hw.WaitOp | fences)):
            if (op.name, op.properties) == (fence.name, fence.properties):
                erase(fence)
                break
            op = op.next_op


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
            descriptor = kernel.with_box(descriptor, (*shape_of(descriptor)[:-1], shape[1]))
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
