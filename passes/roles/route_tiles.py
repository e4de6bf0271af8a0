"""Send tiles through channels, for `attn-assign-roles`. The result is one program that holds the ops of every role."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field

from xdsl.dialects import scf
from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Operation, SSAValue, Use

from attncc.dialects import pipe, tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import ancestors, defined_in, defining_op, erase, find, variable_of
from attncc.dialects.syntax import source_line
from attncc.dialects.types import ChannelType, SlotType, Typed, is_tile, shape_of, size_in_bytes, tile_of
from attncc.errors import UnsupportedError
from attncc.passes.analysis.contiguity import contiguous_run
from attncc.passes.analysis.match import number
from attncc.passes.analysis.memory import (
    Load,
    Write,
    adds,
    arguments_behind,
    in_loop,
    may_overlap,
    may_see_write,
    synchronises,
)
from attncc.passes.analysis.slices import dependents, needed_by, recompute

_WORTH_PREFETCHING = 2048
"""Bytes below which a pointer load is cheaper than the barriers around it."""


def new_channel(
    kernel: tile.KernelOp, location: LocationAttr, like: Typed, name: str | None, **properties: object
) -> SSAValue:
    """Declare a channel for tiles like this one, after the others."""
    b = Builder(kernel.body.block, next(op for op in kernel.body.ops if not isinstance(op, pipe.ChannelOp)), location)
    channel = b.value(pipe.ChannelOp, ChannelType(tile_of(like)), **{"readers": 1, "held": 1, **properties})
    return named(channel, f"{name or 'tile'}_channel")


@dataclass
class Route:
    """A channel, or one for each consumer if they get different tiles."""

    channels: list[SSAValue]
    last_release: Operation | None = None


@dataclass
class Router:
    kernel: tile.KernelOp
    part: SSAValue
    parts: int
    overlapping: Collection[int]
    remark: Callable[[Operation, str, bool], None]
    min_direct_rows: int = 0
    """A left operand of fewer rows cannot reach the tensor cores except through shared memory."""
    routes: dict[Hashable, list[Route]] = field(default_factory=dict)
    produced: set[Operation] = field(default_factory=set)
    """The ops with effects that belong to the producer."""
    sent: set[Operation] = field(default_factory=set)
    """Those that belong to the epilogue role."""
    relayed: dict[SSAValue, SSAValue] = field(default_factory=dict)
    """For each value that the producer needs as well as sends: what the consumers read, and the original."""

    def route(self, additions: bool = False) -> None:
        """With `additions`, the epilogue role does what loops add to memory by boxes."""
        self.by_part = dependents([self.part])
        loads = [op for op in self.kernel.walk() if isinstance(op, Load)]
        self.unmovable = {op for op in loads if may_see_write(op, self.kernel, self.overlapping)}
        obstacles = {load: self._obstacle(load) for load in loads}
        for store in find(self.kernel, tile.StoreBoxOp) if additions else ():
            if store.kind and in_loop(store):
                self._route_addition(store)
        for load, obstacle in obstacles.items():
            if isinstance(load, tile.LoadBoxOp):
                self._route_box(load, obstacle)
            elif len(shape_of(load.result)) == 2:
                self._route_pointers(load, obstacle)
        for op in find(self.kernel, pipe.AssembleOp):
            self._exchange(op)
        for dot in find(self.kernel, tile.DotOp):
            self._stage_operands(dot)
        for claim in find(self.kernel, tile.ClaimOp):
            self._share_scalar(claim)

    def _obstacle(self, access: Load | tile.StoreBoxOp) -> str | None:
        """Why no role but a consumer can do this access."""
        address = [access.descriptor, *access.coordinates] if isinstance(access, tile.StoreBoxOp) else [access]
        ops, values = needed_by([*address, *ancestors(access)])
        if not self.unmovable.isdisjoint(ops):
            return "it may read what the program has written"
        if any(isinstance(op, tile.DotOp | tile.LoadBoxOp | tile.AtomicOp) and op is not access for op in ops):
            return "its address, or whether it runs, depends on the consumers' work"
        if any(value in self.by_part and variable_of(value) for value in values):
            return "its address is carried by a loop and differs between consumers"
        return None

    def _route_box(self, load: tile.LoadBoxOp, obstacle: str | None) -> None:
        if load in self.unmovable:
            message = "this descriptor load may read what the same program has written"
            raise UnsupportedError(message, source_line(load), "write to another tensor, or load before storing")
        if obstacle:
            self.remark(load, f"the consumer issues this load itself: {obstacle}", False)
        self._send(load, pipe.PutBoxOp, load.operands, by_producer=not obstacle)

    def _route_pointers(self, load: tile.LoadOp, obstacle: str | None) -> None:
        feeds_matmul = any(map(is_matmul_operand, load.result.uses))
        if not feeds_matmul and not (in_loop(load) and size_in_bytes(load.result) >= _WORTH_PREFETCHING):
            return
        if obstacle or not (run := contiguous_run(load)):
            reason = obstacle or "its addresses are not known to be contiguous and aligned in runs of 4 bytes"
            self.remark(load, f"this load is not prefetched: {reason}", False)
            return
        if number(load.other) != 0 and number(load.mask) != 1:
            uses = set(load.result.uses)
            load.result.replace_uses_with_if(
                Builder.after(load).select(load.mask, load.result, load.other), uses.__contains__
            )
        self._send(load, pipe.PutGatherOp, load.operands[:2], by_producer=True, axis=run[0], run=run[1])

    def _send(
        self, load: Load, put: type[pipe.AnyPutOp], args: Sequence[SSAValue], by_producer: bool, **run: int
    ) -> None:
        private = not by_producer or load.result in self.by_part
        for_leader = self.kernel.cluster is not None and any(map(is_matmul_operand, load.result.uses))
        origin = (put, arguments_behind(load.operands[0]), by_producer, for_leader)
        route = self._route_for(load, load.result, origin, private, column_major=run.get("axis") == 0)
        b = Builder.before(load)
        for part, channel in enumerate(route.channels if by_producer else route.channels[:1]):
            known = {self.part: b.constant(part)} if by_producer else {}
            own = [recompute(b, arg, known, lambda op: by_producer and op.results[0] in self.by_part) for arg in args]
            op = b.create(put, channel, *own, types=(), blocks=(), **run)
            self.produced.update([op] if by_producer else [])
        if by_producer:
            self.remark(load, "the producer prefetches this tile", True)
        self._receive(route, load.result, list(load.result.uses), load)
        erase(load)

    def _route_addition(self, store: tile.StoreBoxOp) -> None:
        """Additions to one tensor may land in any order, but no other access may depend on when they do."""
        others = [op for op in self.kernel.walk() if isinstance(op, Load | Write) and not adds(op)]
        ordered = any(may_overlap(store, other, self.overlapping) for other in others) or synchronises(self.kernel)
        if obstacle := "other accesses must keep their order with it" if ordered else self._obstacle(store):
            self.remark(store, f"the consumer adds this to memory itself: {obstacle}", False)
            return
        b, value = Builder.before(store), store.value
        route = self._route_for(store, value, store, private=True)
        b.create(pipe.PutOp, route.channels[0], value)
        for part, channel in enumerate(route.channels):
            known = {self.part: b.constant(part)}
            start = [recompute(b, x, known, lambda op: op.results[0] in self.by_part) for x in store.coordinates]
            get = b.create(pipe.GetOp, channel, types=[SlotType(tile_of(value))])
            send = b.create(pipe.SendOp, named(get.result, value.name_hint), store.descriptor, *start, kind=store.kind)
            self.sent.update((get, send, b.create(pipe.ReleaseOp, channel, get.result)))
        self.remark(store, "the epilogue role adds this to memory", True)
        erase(store)

    def _exchange(self, op: pipe.AssembleOp) -> None:
        route = self._route_for(op, op.result, op.source.type, private=False)
        put = Builder.before(op).create(pipe.PutOp, route.channels[0], op.source, part=0)
        self._receive(route, op.result, list(op.result.uses), put)
        self.remark(op, "the consumers hand each other their parts of an operand, through shared memory", True)
        erase(op)

    def _stage_operands(self, dot: tile.DotOp) -> None:
        """The right operand must be in shared memory. So must the left if it is transposed, or outlives a step."""
        loop = next((op for op in ancestors(dot) if isinstance(op, scf.ForOp)), None)
        for index, value in enumerate(dot.operands[:2]):
            direct = index == 0 and not dot.transpose_a and shape_of(value)[0] >= self.min_direct_rows
            if is_tile(value) and (not direct or (loop and not defined_in(value, loop))):
                b, uses = Builder.after_definition(value), [use for use in value.uses if is_matmul_operand(use)]
                if dot.chain is not None and defining_op(value).parent is dot.parent:
                    # The chain's earlier matmuls take the tile from tensor memory, and run while it is written.
                    b, uses = Builder.before(dot), [use for use in uses if not use.operation.is_before_in_block(dot)]
                b.location = dot.location
                route = self._route_for(b.anchor or dot, value, pipe.PutOp, private=True)
                self._receive(route, value, uses, b.create(pipe.PutOp, route.channels[0], value))

    def _share_scalar(self, op: tile.ClaimOp) -> None:
        """The producer does this once, and tells the consumers the result."""
        b, uses = Builder.after(op), set(op.result.uses)
        vector = named(b.broadcast(op.result, (1,)), "ticket")
        route = self._route_for(op, vector, tile.ClaimOp, private=False)
        put = b.create(pipe.PutOp, route.channels[0], vector)
        self.produced.update((op, put))
        received = b.reshape(vector, ())
        op.result.replace_uses_with_if(received, uses.__contains__)
        read = self._receive(route, vector, [use for use in vector.uses if use.operation is not put], put)
        self.relayed[read] = vector

    def _route_for(
        self, site: Operation, value: SSAValue, origin: Hashable, private: bool, column_major: bool = False
    ) -> Route:
        """Reuse the channel of an earlier site whose tiles are all released by now, or else make one."""
        candidates = self.routes.setdefault((tile_of(value), origin, private, column_major), [])
        for route in candidates:
            if route.last_release and _finished_before(route.last_release, site):
                return route
        readers, count = (1, self.parts) if private else (self.parts, 1)
        options = {"readers": readers, "column_major": column_major}
        made = [new_channel(self.kernel, site.location, value, value.name_hint, **options) for _ in range(count)]
        candidates.append(Route(made))
        return candidates[-1]

    def _receive(self, route: Route, value: SSAValue, uses: Sequence[Use], site: Operation) -> SSAValue:
        """Get the tile as late as its uses allow, and release it as early. Returns its copy in registers."""
        block, channel = site.parent, route.channels[0]
        assert block is not None
        order = {op: index for index, op in enumerate(block.ops)}

        def in_block(some: Sequence[Use]) -> list[Operation]:
            return sorted(
                filter(None, (block.find_ancestor_op_in_block(use.operation) for use in some)), key=lambda op: order[op]
            )

        b = Builder.before(in_block(uses)[0])
        b.location = site.location
        slot = named(b.value(pipe.GetOp, SlotType(tile_of(value)), channel), value.name_hint)
        direct = [use for use in uses if is_matmul_operand(use)]
        read = named(b.value(pipe.ReadOp, value.type, slot), value.name_hint)
        last = in_block(direct)[-1] if direct else read.owner
        for use in uses:
            use.operation.operands[use.index] = slot if use in direct else read
        assert isinstance(last, Operation)
        b = Builder.after(last)
        b.location = site.location
        route.last_release = b.create(pipe.ReleaseOp, channel, slot)
        return read


def is_matmul_operand(use: Use) -> bool:
    return isinstance(use.operation, tile.DotOp) and use.index < 2


def _finished_before(release: Operation, site: Operation) -> bool:
    """Whether `release` comes before `site`, and not in the same step of a loop that may be rotated."""
    for op in (release, *ancestors(release)):
        if op.parent is not None and (other := op.parent.find_ancestor_op_in_block(site)):
            return op is not other and op.is_before_in_block(other) and not isinstance(op.parent_op(), scf.ForOp)
    return False
