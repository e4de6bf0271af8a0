"""Send tiles through channels, and give the loads to the producer, for `attn-assign-roles`."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue, Use

from attncc.dialects import pipe, tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import ancestors, defined_in, defining_op, erase, find, users, variable_of, wrap_uses
from attncc.dialects.pipe import CONSUMER, EPILOGUE, PRODUCER
from attncc.dialects.syntax import source_line
from attncc.dialects.tmem import LANES
from attncc.dialects.types import element_bytes, is_tile, shape_of, size_in_bytes, tile_of
from attncc.errors import UnsupportedError
from attncc.passes.addresses.vectors import as_row, is_awaited_vector, steering_loads, take_from_row
from attncc.passes.analysis.contiguity import Run, contiguous_run
from attncc.passes.analysis.match import is_matmul_operand, needs_filling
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
from attncc.passes.roles.cut_matmuls import stand_in_for_part
from attncc.passes.roles.owners import EVERYONE, FOLLOWER, LEADER, by, holding, new_channel

_WORTH_PREFETCHING = 2048
"""Bytes below which a pointer load is cheaper than the barriers around it."""

_LEAST_COPY = 4
"""The bytes that a thread can copy asynchronously. A vector of such elements can be prefetched from anywhere."""


@dataclass
class Route:
    """A channel, or one for each consumer if they get different tiles."""

    channels: list[SSAValue]
    last_release: Operation | None = None


@dataclass
class Router:
    kernel: tile.KernelOp
    parts: int
    overlapping: Collection[int]
    remark: Callable[[Operation, str, bool], None]
    has_tensor_memory: bool
    frugal: bool
    routes: dict[Hashable, list[Route]] = field(default_factory=dict)

    def route(self, handed_on: Sequence[SSAValue] = ()) -> list[dict[SSAValue, SSAValue]]:
        """Returns for each part the channels that it has in place of the first part's.

        The first consumer computes the tiles that are `handed_on` for the others too.
        """
        self.part = stand_in_for_part(self.kernel)
        self.by_part = dependents([self.part])
        loads = [op for op in self.kernel.walk() if isinstance(op, Load)]
        self.unmovable = {op for op in loads if may_see_write(op, self.kernel, self.overlapping)}
        obstacles = {load: self._obstacle(load) for load in loads}
        steering = steering_loads(self.kernel)
        for store in find(self.kernel, tile.StoreBoxOp):
            if store.kind and in_loop(store) and not self.has_tensor_memory:  # with it, sums pass the consumer by
                self._route_addition(store)
        for load, obstacle in obstacles.items():
            if isinstance(load, tile.LoadBoxOp):
                self._route_box(load, obstacle)
            elif len(shape_of(load.result)) == 2:
                self._route_pointers(load, obstacle)
            elif is_awaited_vector(load, self.kernel) and load not in steering:
                self._route_vector(load, obstacle)
        for value in handed_on:
            self._hand_on(value)
        for op in find(self.kernel, pipe.AssembleOp):
            self._exchange(op)
        for dot in find(self.kernel, tile.DotOp):
            self._stage_operands(dot)
        for claim in find(self.kernel, tile.ClaimOp):
            self._share_ticket(claim)
        private = [route.channels for routes in self.routes.values() for route in routes if len(route.channels) > 1]
        return [{channels[0]: channels[part] for channels in private} for part in range(self.parts)]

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
        if not feeds_matmul and (self.frugal or not in_loop(load) or size_in_bytes(load.result) < _WORTH_PREFETCHING):
            return
        if run := self._run_to_gather(load, obstacle):
            self._gather(load, run)

    def _route_vector(self, load: tile.LoadOp, obstacle: str | None) -> None:
        if run := self._run_to_gather(load, obstacle):
            take_from_row(load, row := as_row(load))
            self.by_part = dependents([self.part])
            self._gather(row, Run(1, run.length))

    def _run_to_gather(self, load: tile.LoadOp, obstacle: str | None) -> Run | None:
        one_by_one = len(shape_of(load.result)) == 1 and element_bytes(load.result) >= _LEAST_COPY
        if obstacle or not (run := contiguous_run(load) or (Run(0, 1) if one_by_one else None)):
            reason = obstacle or "its addresses are not known to be contiguous and aligned in runs of 4 bytes"
            self.remark(load, f"this load is not prefetched: {reason}", False)
            return None
        return run

    def _gather(self, load: tile.LoadOp, run: Run) -> None:
        if needs_filling(load):
            wrap_uses(load.result, lambda loaded: Builder.after(load).select(load.mask, loaded, load.other))
        self._send(load, pipe.PutGatherOp, load.operands[:2], by_producer=True, axis=run[0], run=run[1])

    def _send(
        self, load: Load, put: type[pipe.AnyPutOp], args: Sequence[SSAValue], by_producer: bool, **run: int
    ) -> None:
        private = not by_producer or load.result in self.by_part
        for_leader = self.kernel.cluster is not None and any(map(is_matmul_operand, load.result.uses))
        # Loops take turns at one channel, whatever they stream. A tile outside them has its own, to come early.
        is_streamed = isinstance(load.parent_op(), scf.ForOp) and not self.has_tensor_memory
        tensors = None if is_streamed else arguments_behind(load.operands[0])
        origin = (put, tensors, by_producer, for_leader)
        route = self._route_for(load, load.result, origin, private, column_major=run.get("axis") == 0)
        b = Builder.before(load)
        for part, channel in enumerate(route.channels if by_producer else route.channels[:1]):
            known = {self.part: b.constant(part)} if by_producer else {}
            own = [recompute(b, arg, known, lambda op: by_producer and op.results[0] in self.by_part) for arg in args]
            by(b.create(put, channel, *own, types=(), blocks=(), **run), PRODUCER if by_producer else CONSUMER)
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
            with holding(b, channel, EPILOGUE) as slot:
                by(b.create(pipe.SendOp, slot, store.descriptor, *start, kind=store.kind), EPILOGUE)
        self.remark(store, "the epilogue role adds this to memory", True)
        erase(store)

    def _exchange(self, op: pipe.AssembleOp) -> None:
        route = self._route_for(op, op.result, op.source.type, private=False, column_major=bool(op.column_major))
        put = Builder.before(op).create(pipe.PutOp, route.channels[0], op.source, part=0)
        self._receive(route, op.result, list(op.result.uses), put)
        self.remark(op, "the consumers hand each other their parts of an operand, through shared memory", True)
        erase(op)

    def _hand_on(self, value: SSAValue) -> None:
        """The leader keeps the tile in its registers, unless its own matmul needs it in shared memory too."""
        b, uses = Builder.after_definition(value), list(value.uses)
        multiplied = [(use.operation, use.index) for use in uses if is_matmul_operand(use)]
        is_direct = all(dot.parent is b.block and _may_be_in_registers(dot, index) for dot, index in multiplied)
        route = self._route_for(b.anchor or defining_op(value), value, (LEADER, is_direct), private=False)
        put = by(b.create(pipe.PutOp, route.channels[0], value), LEADER)
        self._receive(route, value, uses, put, (FOLLOWER,) if is_direct else (CONSUMER,))
        self.remark(defining_op(value), "the first consumer computes this, and hands it to the other", True)

    def _stage_operands(self, dot: tile.DotOp) -> None:
        """The right operand must be in shared memory. So must the left if it is transposed, outlives a step,
        or would not fill the lanes of tensor memory.
        """
        loop = next((op for op in ancestors(dot) if isinstance(op, scf.ForOp)), None)
        for index, value in enumerate(dot.operands[:2]):
            is_short = self.has_tensor_memory and shape_of(value)[0] < LANES
            direct = _may_be_in_registers(dot, index) and not is_short
            if is_tile(value) and (not direct or (loop and not defined_in(value, loop))):
                b, uses = Builder.after_definition(value), [use for use in value.uses if is_matmul_operand(use)]
                if dot.chain is not None and defining_op(value).parent is dot.parent:
                    # The chain's earlier matmuls take the tile from tensor memory, and run while it is written.
                    b, uses = Builder.before(dot), [use for use in uses if not use.operation.is_before_in_block(dot)]
                b.location = dot.location
                route = self._route_for(b.anchor or dot, value, pipe.PutOp, private=True)
                self._receive(route, value, uses, b.create(pipe.PutOp, route.channels[0], value))

    def _share_ticket(self, op: tile.ClaimOp) -> None:
        """The producer claims the next program, and tells the other roles."""
        b, uses = Builder.after(op), set(op.result.uses)
        vector = named(b.broadcast(op.result, (1,)), "ticket")
        route = self._route_for(op, vector, tile.ClaimOp, private=False)
        put = by(b.create(pipe.PutOp, route.channels[0], vector), PRODUCER)
        by(op, PRODUCER)
        received = b.reshape(vector, ())
        op.result.replace_uses_with_if(received, uses.__contains__)
        self._receive(route, vector, [use for use in vector.uses if use.operation is not put], put, EVERYONE)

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

    def _receive(
        self, route: Route, value: SSAValue, uses: Sequence[Use], site: Operation, readers: Sequence[str] = (CONSUMER,)
    ) -> None:
        """Get the tile as late as its uses allow, and release it as early."""
        block, direct = site.parent, [use for use in uses if is_matmul_operand(use)]
        assert block is not None

        def in_block(some: Sequence[Use]) -> list[Operation]:
            holders = {block.find_ancestor_op_in_block(use.operation) for use in some}
            return [op for op in block.ops if op in holders]

        b = Builder(block, in_block(uses)[0], site.location)
        with holding(b, route.channels[0], *readers) as slot:
            read = named(b.value(pipe.ReadOp, value.type, named(slot, value.name_hint)), value.name_hint)
            if direct:
                b.anchor = in_block(direct)[-1].next_op
        route.last_release = next(op for op in users(slot) if isinstance(op, pipe.ReleaseOp))
        for use in uses:
            use.operation.operands[use.index] = slot if use in direct else read


def _may_be_in_registers(dot: Operation, index: int) -> bool:
    return index == 0 and isinstance(dot, tile.DotOp) and not dot.transpose_a


def _finished_before(release: Operation, site: Operation) -> bool:
    """Whether `release` comes before `site`, and not in the same step of a loop that may be rotated."""
    for op in (release, *ancestors(release)):
        if op.parent is not None and (other := op.parent.find_ancestor_op_in_block(site)):
            return op is not other and op.is_before_in_block(other) and not isinstance(op.parent_op(), scf.ForOp)
    return False
