"""What a channel becomes, for `attn-insert-barriers`: slots, with a full and an empty mbarrier for each."""

from collections.abc import Collection, Sequence
from itertools import takewhile

from xdsl.dialects.builtin import i32
from xdsl.ir import Operation, SSAValue

from attncc.dialects import cluster, hw, pipe, tile, tmem
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import defining_op, erase, ops_after, ops_before, replace, users
from attncc.dialects.types import BarriersType, SlotType, ViewType, element_bytes, shape_of, size_in_bytes, tile_of
from attncc.passes.hardware.convoys import ends_by_block
from attncc.passes.hardware.fences import guards_tensor_memory
from attncc.passes.rewriting.cutting import switched


def _needs_empty_barrier(channel: pipe.ChannelOp) -> bool:
    """Whether the writer must be told that a slot is free. A reply can tell it that, as weights do for scores.

    It is enough to look at the consumer: unless a channel is `ahead`, the MMA role keeps to the same order.
    """

    def keeps_order(other: pipe.ChannelOp) -> bool:
        return bool(other.tensor_memory) and not other.kept and not other.ahead and other.chain == channel.chain

    def has_reply(op: Operation) -> bool:
        """Whether a get comes before this put, or a put after this release, with no use of the channel between."""
        cls, ops = (pipe.GetOp, ops_before(op)) if isinstance(op, pipe.PutOp) else (pipe.PutOp, ops_after(op))
        near = takewhile(lambda other: all(channel.result not in inner.operands for inner in other.walk()), ops)
        return any(isinstance(other, cls) and keeps_order(pipe.declaration(other.channel)) for other in near)

    ops = [op for op in users(channel.result) if isinstance(op, pipe.PutOp | pipe.ReleaseOp)]
    own = [op for op in ops if (role := pipe.role_around(op)) and pipe.is_consumer(role)]
    return not (keeps_order(channel) and own and all(map(has_reply, own)))


def runs_on_leader_only(role: pipe.RoleOp | None) -> bool:
    """Whether it is the MMA role of a cluster."""
    if role is None or role.kind.data != pipe.MMA:
        return False
    return isinstance(kernel := role.parent_op(), tile.KernelOp) and kernel.cluster is not None


def _write(b: Builder, cls: type[Operation], slot: SSAValue, value: SSAValue) -> None:
    """Write a value with an op of this class. A choice between whole tiles becomes a branch, which costs less."""
    if not (choice := switched(value)):
        b.create(cls, slot, value)
        return
    condition, chosen, constant = choice
    b.if_(
        condition,
        lambda b: b.create(cls, slot, chosen).results,
        lambda b: b.create(cls, slot, b.value(tile.BroadcastOp, value.type, constant)).results,
    )


class Ring:
    """Slots in shared memory."""

    def __init__(self, channel: pipe.ChannelOp, storage: SSAValue, slots: int):
        self.name = (channel.result.name_hint or "tile").removesuffix("_channel")
        self.channel, self.storage, self.slots = channel, storage, slots
        self.filled_by = next(type(op) for op in users(channel.result) if isinstance(op, pipe.AnyPutOp))
        self.full: SSAValue | None = None
        self.empty: SSAValue | None = None
        self.bytes_due = size_in_bytes(channel.result)
        """What lands on the full barrier in one phase."""
        self.covered: Collection[Operation] = ()
        """The puts, gets and releases for which another of the convoy waits or arrives."""

    def add_barriers(self) -> None:
        channel, slots, b = self.channel, self.slots, Builder.before(self.channel)

        def barriers(suffix: str, arrivals: int, waiter: type[Operation]) -> SSAValue:
            leader = any(map(runs_on_leader_only, channel.roles_with(waiter)))
            arrivals *= cluster.CTAS if leader else 1
            options = {"slots": slots, "arrivals": arrivals, "tensor_memory": channel.tensor_memory, "leader": leader}
            return named(b.value(hw.BarriersOp, BarriersType(), **options), f"{self.name}_{suffix}")

        by_threads = self.filled_by is pipe.PutGatherOp
        self.full = barriers("full", 32 * channel.writer.warps.value.data if by_threads else channel.parts, pipe.GetOp)
        readers = channel.readers.value.data
        self.empty = barriers("empty", readers, pipe.AnyPutOp) if _needs_empty_barrier(channel) else None

    def share_barriers(self, rings: Sequence["Ring"]) -> None:
        """Give this ring's barriers to all those of its convoy."""
        convoy = [ring.channel for ring in rings]
        covered = [op for cls in (pipe.AnyPutOp, pipe.GetOp) for ops in ends_by_block(convoy, cls) for op in ops[1:]]
        covered += [op for ops in ends_by_block(convoy, pipe.ReleaseOp) for op in ops[:-1]]
        for ring in rings:
            ring.full, ring.empty, ring.covered = self.full, self.empty, covered
            ring.bytes_due = sum(size_in_bytes(channel.result) for channel in convoy)

    def _position(self, b: Builder, count: SSAValue) -> tuple[SSAValue, SSAValue]:
        """The slot of the `count`-th tile, and the parity of its lap."""
        index = named(b.map("remu", count, self.slots), f"{self.name}_index")
        return index, b.map("and", b.map("divu", count, self.slots), 1)

    def put(self, b: Builder, op: pipe.AnyPutOp, count: SSAValue) -> None:
        index, lap = self._position(b, count)
        if self.empty is not None and op not in self.covered:
            b.create(hw.WaitOp, self.empty, index, b.map("xor", lap, 1))
        self._fill(b, op, index)

    def get(self, b: Builder, op: pipe.GetOp, count: SSAValue, readers: Collection[type[Operation]]) -> SSAValue:
        index, lap = self._position(b, count)
        if self.full is not None and op not in self.covered:
            b.create(hw.WaitOp, self.full, index, lap)
        if self.filled_by is pipe.PutGatherOp and (hw.MmaOp in readers or pipe.MultiplyOp in readers):
            b.create(hw.FenceOp)  # The writer cannot fence, since it does not wait for its copies.
        return index

    def release(self, b: Builder, op: pipe.ReleaseOp, readers: Collection[type[Operation]]) -> None:
        if op in self.covered:
            return
        if self.filled_by is pipe.PutBoxOp and pipe.ReadOp in readers:
            b.create(hw.FenceOp)
        if self.empty is not None:
            b.create(tmem.CommitOp if pipe.MultiplyOp in readers else hw.ArriveOp, self.empty, op.slot)

    def announce(self, b: Builder, cls: type[hw.BarrierOp], index: SSAValue, *args: SSAValue, **more: object) -> None:
        """Create an op on the full barrier, if there is one."""
        if self.full is not None:
            b.create(cls, self.full, index, *args, types=(), blocks=(), **more)

    def slot(self, b: Builder, index: SSAValue) -> SSAValue:
        return named(b.value(hw.SlotOp, SlotType(tile_of(self.storage)), self.storage, index), self.name)

    def _is_best_addressed_at(self, op: Operation, index: SSAValue) -> bool:
        """Whether to work out a slot's address at its use. A matmul's descriptors, if hoisted, take many registers."""
        if isinstance(op, pipe.MultiplyOp):
            return pipe.declaration(op.target).chain is not None and not self.channel.tensor_memory
        return isinstance(op, hw.MmaOp) and isinstance(index.owner, Operation) and index.owner.parent is not op.parent

    def use(self, op: Operation, position: int, in_many_loops: bool = False) -> None:
        """Lower an op's use of a slot, which has become an index."""
        b = Builder.before(op)
        index = op.operands[position]
        if self._is_best_addressed_at(op, index) or (in_many_loops and isinstance(op, hw.MmaOp)):
            index = b.value(hw.PinOp, i32, index)
        op.operands[position] = self.slot(b, index)
        if isinstance(op, pipe.SendOp):
            b.create(hw.CopyOutOp, *op.operands, kind=op.kind, part=op.part)
            b.create(hw.CopyOutWaitOp)
            erase(op)

    def _fill(self, b: Builder, op: pipe.AnyPutOp, index: SSAValue) -> None:
        slot = self.slot(b, index)
        match op:
            case pipe.PutBoxOp():
                if op not in self.covered:
                    self.announce(b, hw.ArriveOp, index, bytes=self.bytes_due)
                self.announce(b, hw.CopyInOp, index, slot, op.descriptor, *op.coordinates)
            case pipe.PutGatherOp():
                self.announce(b, hw.GatherInOp, index, slot, op.pointers, op.mask, axis=op.axis, run=op.run)
            case pipe.PutOp() if isinstance(swap := op.value.owner, cluster.SwapOp):
                _write(b, cluster.ScatterOp, slot, swap.source)
                b.create(cluster.FenceOp)
                self.announce(b, hw.ArriveOp, index)
            case pipe.PutOp():
                b.create(hw.WriteOp, slot, op.value, part=op.part)
                if len(shape_of(slot)) == 2:  # Only a matrix can go to the tensor cores or the copy engine.
                    b.create(hw.FenceOp)
                self.announce(b, hw.ArriveOp, index)


class Columns(Ring):
    """One slot in tensor memory."""

    def view(self, b: Builder, like: SSAValue, column: int = 0) -> SSAValue:
        assert self.channel.column is not None
        start = self.channel.column.value.data + column * element_bytes(like) // 4
        return named(b.value(tmem.ViewOp, ViewType(tile_of(like)), self.storage, column=start), f"{self.name}_columns")

    def slot(self, b: Builder, index: SSAValue) -> SSAValue:
        return self.view(b, self.channel.result)

    def use(self, op: Operation, position: int, in_many_loops: bool = False) -> None:
        b = Builder.before(op)
        if isinstance(op, pipe.ReadOp):
            view = self.view(b, op.result, op.column.value.data if op.column else 0)
            replace(op, [named(b.value(tmem.LoadOp, op.result.type, view), op.result.name_hint)])
        elif isinstance(op, pipe.UpdateOp):
            b.create(tmem.StoreOp, self.view(b, op.value, op.column.value.data), op.value)
            erase(op)
        else:
            super().use(op, position, in_many_loops)

    def _fill(self, b: Builder, op: pipe.AnyPutOp, index: SSAValue) -> None:
        if isinstance(op, pipe.PutOp):
            self._store(b, op.value)
            self.announce(b, hw.ArriveOp, index)

    def _store(self, b: Builder, value: SSAValue) -> None:
        """Store a tile. A concatenation goes by piece, each as early as can be, to free its registers."""
        condition, chosen, constant = switched(value) or (None, value, None)
        if not isinstance(chosen.owner, tile.ConcatOp):
            return _write(b, tmem.StoreOp, self.view(b, value), value)
        for index, piece in enumerate(chosen.owner.pieces):
            column = index * shape_of(piece)[1]
            early = _earliest_store(self.view(b, piece, column), [piece, condition, constant])
            if condition and constant:
                piece = early.value(tile.MapOp, piece.type, condition, piece, constant, kind="select")
            _write(early, tmem.StoreOp, self.view(early, piece, column), piece)


def _earliest_store(view: SSAValue, needed: Collection[SSAValue | None]) -> Builder:
    """Where a store to the view can move up to: after what it needs, any access to its columns, and any wait."""

    def holds_back(op: Operation) -> bool:
        meets = isinstance(op, tmem.LoadOp | tmem.StoreOp) and tmem.meet(tmem.span_of(op.view), tmem.span_of(view))
        return meets or guards_tensor_memory(op, hw.WaitOp) or any(result in needed for result in op.results)

    b = Builder.before(defining_op(view))
    for op in takewhile(lambda op: not any(map(holds_back, op.walk())), ops_before(defining_op(view))):
        b.anchor = op
    return b
