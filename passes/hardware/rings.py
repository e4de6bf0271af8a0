"""What a channel becomes, for `attn-insert-barriers`: slots, with a full and an empty mbarrier for each."""

from collections.abc import Sequence

from xdsl.dialects.builtin import i32
from xdsl.ir import Operation, SSAValue

from attncc.dialects import cluster, hw, pipe, tile, tmem
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import defining_op, erase, replace, users
from attncc.dialects.types import (
    BarriersType,
    BufferType,
    SlotType,
    ViewType,
    element_bytes,
    shape_of,
    size_in_bytes,
    tile_of,
)
from attncc.passes.rewriting.cut_columns import switched


def _is_freed_by_reply(channel: pipe.ChannelOp) -> bool:
    """Whether a tile that comes back always tells the writer that the slot is free, as weights do for scores.

    It is enough to look at the consumer: unless a channel is `ahead`, the MMA role keeps to the same order.
    """
    ops = [op for op in users(channel.result) if isinstance(op, pipe.PutOp | pipe.ReleaseOp)]
    own = [op for op in ops if (role := pipe.role_around(op)) and pipe.is_consumer(role)]

    def passes(other: pipe.ChannelOp) -> bool:
        return bool(other.tensor_memory) and not other.kept and not other.ahead and other.chain == channel.chain

    def has_reply(op: pipe.PutOp | pipe.ReleaseOp) -> bool:
        putting, other = isinstance(op, pipe.PutOp), op
        while (other := other.prev_op if putting else other.next_op) is not None:
            if any(channel.result in inner.operands for inner in other.walk()):
                break
            if isinstance(other, pipe.GetOp if putting else pipe.PutOp) and passes(pipe.declaration(other.channel)):
                return True
        return False

    return passes(channel) and bool(own) and all(map(has_reply, own))


def is_leaders(role: pipe.RoleOp | None) -> bool:
    """Whether only the leader of a cluster runs the role."""
    kernel = role and role.parent_op()
    return (
        isinstance(kernel, tile.KernelOp)
        and kernel.cluster is not None
        and role is not None
        and role.kind.data == pipe.MMA
    )


def _write(b: Builder, cls: type[Operation], slot: SSAValue, value: SSAValue) -> None:
    """A choice between whole tiles costs less as a branch than element by element."""
    if not (choice := switched(value)):
        b.create(cls, slot, value)
        return
    b.if_(
        choice[0],
        lambda b: b.create(cls, slot, choice[1]).results,
        lambda b: b.create(cls, slot, b.value(tile.BroadcastOp, value.type, choice[2])).results,
    )


class Ring:
    """Slots in shared memory."""

    def __init__(self, channel: pipe.ChannelOp, slots: int):
        self.name = (channel.result.name_hint or "tile").removesuffix("_channel")
        self.channel, self.slots, self.tile = channel, slots, tile_of(channel.result)
        self.filled_by = next(type(op) for op in users(channel.result) if isinstance(op, pipe.AnyPutOp))
        b = Builder.before(channel)

        def barriers(suffix: str, arrivals: int, waits: type[Operation]) -> SSAValue:
            leader = any(map(is_leaders, channel.roles_with(waits)))
            arrivals *= cluster.CTAS if leader else 1
            options = {"slots": slots, "arrivals": arrivals, "tensor_memory": channel.tensor_memory, "leader": leader}
            return named(b.value(hw.BarriersOp, BarriersType(), **options), f"{self.name}_{suffix}")

        self.storage = self._allocate(b)
        by_threads = self.filled_by is pipe.PutGatherOp
        self.full = barriers("full", 32 * channel.writer.warps.value.data if by_threads else channel.parts, pipe.GetOp)
        self.empty = (
            None if _is_freed_by_reply(channel) else barriers("empty", channel.readers.value.data, pipe.AnyPutOp)
        )

    def _allocate(self, b: Builder) -> SSAValue:
        buffer = b.value(hw.BufferOp, BufferType(self.tile), slots=self.slots, column_major=self.channel.column_major)
        return named(buffer, f"{self.name}_ring")

    def position(self, b: Builder, count: SSAValue) -> tuple[SSAValue, SSAValue]:
        """The slot of the `count`-th tile, and the parity of its lap."""
        index = named(b.map("remu", count, self.slots), f"{self.name}_index")
        return index, b.map("and", b.map("divu", count, self.slots), 1)

    def slot(self, b: Builder, index: SSAValue) -> SSAValue:
        return named(b.value(hw.SlotOp, SlotType(self.tile), self.storage, index), self.name)

    def _is_best_addressed_at(self, op: Operation, index: SSAValue) -> bool:
        """A matmul has a descriptor for each piece of a slot. Hoisted out of a loop, they would take many registers."""
        if isinstance(op, pipe.MultiplyOp):
            return pipe.declaration(op.target).chain is not None and not self.channel.tensor_memory
        return isinstance(op, hw.MmaOp) and isinstance(index.owner, Operation) and index.owner.parent is not op.parent

    def use(self, op: Operation, position: int) -> None:
        """Lower an op's use of a slot, which has become an index."""
        b = Builder.before(op)
        index = op.operands[position]
        if self._is_best_addressed_at(op, index):
            index = b.value(hw.PinOp, i32, index)
        op.operands[position] = self.slot(b, index)
        if isinstance(op, pipe.SendOp):
            b.create(hw.CopyOutOp, *op.operands, kind=op.kind, part=op.part)
            b.create(hw.CopyOutWaitOp)
            erase(op)

    def fill(self, b: Builder, op: pipe.AnyPutOp, index: SSAValue) -> None:
        slot = self.slot(b, index)
        if isinstance(op, pipe.PutBoxOp):
            b.create(hw.ArriveOp, self.full, index, bytes=size_in_bytes(slot))
            b.create(hw.CopyInOp, self.full, index, slot, *op.operands[1:])
        elif isinstance(op, pipe.PutGatherOp):
            b.create(hw.GatherInOp, self.full, index, slot, op.pointers, op.mask, axis=op.axis, run=op.run)
        elif isinstance(swap := op.operands[1].owner, cluster.SwapOp):
            _write(b, cluster.ScatterOp, slot, swap.source)
            b.create(cluster.FenceOp)
            b.create(hw.ArriveOp, self.full, index)
        else:
            b.create(hw.WriteOp, slot, op.operands[1], types=(), blocks=(), **op.properties)
            if len(shape_of(slot)) == 2:  # only a matrix can go to the tensor cores or the copy engine
                b.create(hw.FenceOp)
            b.create(hw.ArriveOp, self.full, index)


class Columns(Ring):
    """One slot in tensor memory."""

    def __init__(self, channel: pipe.ChannelOp, memory: SSAValue):
        self.memory = memory
        super().__init__(channel, 1)

    def _allocate(self, b: Builder) -> SSAValue:
        return self.memory

    def view(self, b: Builder, like: SSAValue, column: int = 0) -> SSAValue:
        assert self.channel.column is not None
        start = self.channel.column.value.data + column * element_bytes(like) // 4
        return named(b.value(tmem.ViewOp, ViewType(tile_of(like)), self.memory, column=start), f"{self.name}_columns")

    def slot(self, b: Builder, index: SSAValue) -> SSAValue:
        return self.view(b, self.channel.result)

    def use(self, op: Operation, position: int) -> None:
        b = Builder.before(op)
        if isinstance(op, pipe.ReadOp):
            view = self.view(b, op.result, op.column.value.data if op.column else 0)
            replace(op, [named(b.value(tmem.LoadOp, op.result.type, view), op.result.name_hint)])
        elif isinstance(op, pipe.UpdateOp):
            b.create(tmem.StoreOp, self.view(b, op.value, op.column.value.data), op.value)
            erase(op)
        else:
            super().use(op, position)

    def fill(self, b: Builder, op: pipe.AnyPutOp, index: SSAValue) -> None:
        if isinstance(op, pipe.PutOp):
            self._store(b, op.value)
            b.create(hw.ArriveOp, self.full, index)

    def _store(self, b: Builder, value: SSAValue) -> None:
        """A concatenation is stored by piece, each as early as can be, to free its registers."""
        choice = switched(value)
        concat = (choice[1] if choice else value).owner
        if not isinstance(concat, tile.ConcatOp):
            return _write(b, tmem.StoreOp, self.view(b, value), value)
        for index, piece in enumerate(concat.pieces):
            column, anchor = index * shape_of(piece)[1], b.anchor
            columns = tmem.span_of(self.view(b, piece, column))
            while anchor and (op := anchor.prev_op) and not _holds_back(op, [piece, *choice[::2]], columns):
                anchor = op
            early = Builder(b.block, anchor, b.location)
            own = early.value(tile.MapOp, piece.type, choice[0], piece, choice[2], kind="select") if choice else piece
            _write(early, tmem.StoreOp, self.view(early, piece, column), own)


def _holds_back(op: Operation, operands: Sequence[SSAValue], columns: range) -> bool:
    """Whether a store to these columns must stay after the op."""
    for inner in op.walk():
        if isinstance(inner, tmem.LoadOp | tmem.StoreOp) and tmem.meet(tmem.span_of(inner.view), columns):
            return True
        if isinstance(inner, hw.WaitOp) and "tensor_memory" in defining_op(inner.barriers).properties:
            return True
    return any(value.owner is op for value in operands)
