from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import i32
from xdsl.ir import Block, Operation, SSAValue

from attncc.dialects import cluster, hw, pipe, tile, tmem
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import (
    Control,
    Loop,
    add_variable,
    defining_op,
    erase,
    find,
    is_innermost,
    terminator,
    variable_of,
    variables_of,
)
from attncc.dialects.syntax import to_properties
from attncc.dialects.types import BarriersType, BufferType, TensorMemoryType, is_slot, size_in_bytes, tile_of
from attncc.errors import CompileError
from attncc.passes.base import KernelPass
from attncc.passes.hardware.convoys import Convoy, find_convoys
from attncc.passes.hardware.fences import fence_tensor_memory, merge_fences
from attncc.passes.hardware.plan_memory import MemoryPlan, plan_memory
from attncc.passes.hardware.rare_reads import sink_reads
from attncc.passes.hardware.rings import Columns, Ring, runs_on_leader_only
from attncc.passes.hardware.staging import stage_stores
from attncc.target import target_named

_SlotUser = hw.MmaOp | pipe.MultiplyOp | pipe.ReadOp | pipe.UpdateOp | pipe.SendOp

_MOST_LOOPS = 2
"""With more loops of matmuls in a role, the addresses that the back end hoists out of them all would be spilled."""


@dataclass(frozen=True)
class InsertBarriersPass(KernelPass):
    """Turn each channel into a ring buffer with a full and an empty mbarrier per slot, and stage box stores.

    Before:  pipe.put_box(%c, ...)        After:  hw.wait(%empty, %i, %lap ^ 1);  hw.arrive(%full, %i) <bytes>
                                                  hw.copy_in(%full, %i, %slot, ...)
             %k = pipe.get(%c)                    hw.wait(%full, %i, %lap)
             pipe.release(%c, %k)                 hw.arrive(%empty, %i)

    Each role counts its own puts and gets, so skipped steps and programs cannot put the phases out of step. Rings
    get up to `stages` slots, as memory allows once `reserve` bytes are set aside. Tiles that come and go together
    share their barriers, and those that the turns keep in order have none. One that only a branch needs is read there.

    A role that issues matmuls into tensor memory signals by commits, which arrive once those have finished. In a
    cluster only the leader runs it, so the barriers for which it waits are the leader's.
    """

    name = "attn-insert-barriers"
    stages: int = 4
    reserve: int = 0
    arch: str = "sm90"

    def run(self, kernel: tile.KernelOp) -> None:
        roles = self.roles(kernel)
        share = target_named(self.arch).shared_by(kernel.ctas_per_sm)
        plan = plan_memory(kernel, self.stages, share.shared_bytes - self.reserve)
        convoys = find_convoys(kernel)
        for convoy in convoys:
            plan.slots |= dict.fromkeys(convoy, min(plan.slots[channel] for channel in convoy))
            self.remark(convoy[0], f"{len(convoy)} tiles come and go together, and share their barriers")
        stage_stores(kernel, plan.pieces, Builder.before(roles[0]))
        rings = _rings(kernel, plan, convoys)
        for channel, slots in plan.slots.items():
            self.remark(channel, f"a ring of {slots} slot(s) of {size_in_bytes(channel.result)} bytes")
        for role in roles:
            _lower_role(role, rings)
            sink_reads(role)
            fence_tensor_memory(role)
            merge_fences(role)
            if find(role, tmem.CommitOp):
                _drain(role, Builder.before(roles[0]))
            if runs_on_leader_only(role):
                _leave_to_leader(role)
        for ring in rings.values():
            erase(ring.channel)


def _rings(kernel: tile.KernelOp, plan: MemoryPlan, convoys: Sequence[Convoy]) -> dict[SSAValue, Ring]:
    rings: dict[SSAValue, Ring] = {}
    for channel, slots in plan.slots.items():
        type_ = BufferType(tile_of(channel.result))
        buffer = Builder.before(channel).value(hw.BufferOp, type_, slots=slots, column_major=channel.column_major)
        rings[channel.result] = ring = Ring(channel, buffer, slots)
        named(buffer, f"{ring.name}_ring")
    channels = [channel for channel in find(kernel, pipe.ChannelOp) if channel.tensor_memory]
    ends = [c.column.value.data + tmem.columns_of(c.result) for c in channels if c.column is not None]
    if len(ends) < len(channels):
        raise CompileError("a channel in tensor memory has no columns", way_out="run attn-allocate-tensor-memory first")
    if ends:
        columns = max(1 << (max(ends) - 1).bit_length(), 32)
        memory = Builder.at_start(kernel.body.block).value(tmem.AllocateOp, TensorMemoryType(), columns=columns)
        rings |= {channel.result: Columns(channel, named(memory, "tensor_memory"), slots=1) for channel in channels}
    followers = [channel for convoy in convoys for channel in convoy[1:]]
    for ring in rings.values():
        if not ring.channel.in_turn and ring.channel not in followers:
            ring.add_barriers()
    for convoy in convoys:
        rings[convoy[0].result].share_barriers([rings[channel.result] for channel in convoy])
    return rings


def _count(block: Block, count: SSAValue, counted: Collection[Operation], name: str, found: list[SSAValue]) -> SSAValue:
    """Thread a counter through a block, and return its final value. Its value at each counted op goes into `found`."""
    for op in list(block.ops):
        if op in counted:
            found.append(count)
            count = named(Builder.before(op).add(count, 1), name)
        elif isinstance(op, Control) and any(inner in counted for inner in op.walk()):
            count = add_variable(op, count, name).result
            for region in op.regions:
                end = terminator(region.block)
                end.operands[len(end.operands) - 1] = _count(region.block, end.operands[-1], counted, name, found)
    return count


def _add_counters(block: Block, rings: dict[SSAValue, Ring]) -> dict[Operation, SSAValue]:
    """For each put and each get of a role, how many of its kind the role has done on that channel before it."""
    counts: dict[Operation, SSAValue] = {}
    counters: dict[tuple[Block | None, ...], list[SSAValue]] = {}
    for channel, ring in rings.items():
        for cls, noun in ((pipe.AnyPutOp, "puts"), (pipe.GetOp, "gets")):
            ops = [op for op in block.walk() if isinstance(op, cls) and op.channel is channel]
            # Channels that are used once in each of the same blocks count alike, and one counter saves registers.
            blocks = tuple(op.parent for op in ops)
            if blocks not in counters or len(set(blocks)) < len(blocks):
                counters[blocks] = []
                _count(block, Builder.at_start(block).constant(0), ops, f"{ring.name}_{noun}", counters[blocks])
            counts.update(zip(ops, counters[blocks], strict=True))
    return counts


def _index_slots(role: pipe.RoleOp, rings: dict[SSAValue, Ring]) -> dict[Ring, set[type[Operation]]]:
    """Make loops carry a slot's index, and each use look it up again.

    Returns the kinds of op that use each ring, or another with the same barriers.
    """
    values: list[SSAValue] = []
    for op in role.walk():
        values += op.results if isinstance(op, pipe.GetOp) else [x for each in variables_of(op) for x in each.targets]
    by_barriers: dict[object, set[type[Operation]]] = defaultdict(set)
    readers = {ring: by_barriers[ring.full or ring] for ring in rings.values()}
    loops = [op for op in role.walk() if isinstance(op, Loop) and is_innermost(op) and find(op, hw.MmaOp)]
    for slot in list(filter(is_slot, values)):
        ring = rings[pipe.channel_of(slot)]
        for use in list(slot.uses):
            if isinstance(use.operation, _SlotUser):
                readers[ring].add(type(use.operation))
                ring.use(use.operation, use.index, in_many_loops=len(loops) > _MOST_LOOPS)
        if variable := variable_of(slot):
            variable.retype(i32)
    return readers


def _lower_role(role: pipe.RoleOp, rings: dict[SSAValue, Ring]) -> None:
    counts, readers = _add_counters(role.body.block, rings), _index_slots(role, rings)
    for op in list(role.body.block.walk()):
        b = Builder.before(op)
        match op:
            case pipe.AnyPutOp():
                rings[op.channel].put(b, op, counts[op])
            case pipe.GetOp():
                ring = rings[op.channel]
                op.result.replace_all_uses_with(ring.get(b, op, counts[op], readers[ring]))
            case pipe.ReleaseOp():
                rings[op.channel].release(b, op, readers[rings[op.channel]])
            case pipe.MultiplyOp():
                target = rings[op.target].slot(b, b.constant(0))
                defining_op(target).properties.update(to_properties({"stacked": op.stacked}))
                b.create(tmem.MmaOp, op.a, op.b, target, op.accumulate, types=(), blocks=(), **op.properties)
            case pipe.PublishOp():
                rings[op.channel].announce(b, tmem.CommitOp, b.constant(0))
            case pipe.VacantOp():
                op.result.replace_all_uses_with(b.constant(0))
            case _:
                continue
        erase(op)


def _drain(role: pipe.RoleOp, top: Builder) -> None:
    """Make the role wait for its commits, since none may arrive in the shared memory of a CTA that has ended."""
    done = named(top.value(hw.BarriersOp, BarriersType(), slots=1, arrivals=1), "drained")
    b = Builder.at_end(role.body.block)
    b.create(tmem.CommitOp, done, zero := b.constant(0))
    b.create(hw.WaitOp, done, zero, zero)


def _leave_to_leader(role: pipe.RoleOp) -> None:
    ops, b = list(role.body.block.ops), Builder.at_end(role.body.block)
    b.when(b.map("eq", b.value(cluster.RankOp, i32), 0), lambda b: [b.insert(op) for op in ops])
