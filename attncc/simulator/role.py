"""One role of one CTA, as a coroutine that yields wherever another could overtake it."""

import math
from collections import deque
from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from attncc.dialects import hw, pipe, tile
from attncc.dialects.control import terminator
from attncc.dialects.functions import Array, evaluate
from attncc.dialects.syntax import source_line
from attncc.dialects.types import FutureType, element_bytes, element_of, numpy_type, shape_of, size_in_bytes
from attncc.errors import RaceError, SimulationError
from attncc.simulator.memory import Descriptor, GlobalMemory
from attncc.simulator.shared import Access, Barrier, Clock, Slot
from attncc.simulator.values import compute, multiply


class Waiting(NamedTuple):
    ready: Callable[[], bool]
    what: str


Steps = Generator[Waiting | None, None, Sequence[Any]]
"""Yields what it waits for, or None merely to let others run. Returns an op's results."""


class Event(NamedTuple):
    """An op that ran, for the cycle model. `signal` names the phase that it waited for or contributed to."""

    op: Operation
    signal: Hashable = None


@dataclass(eq=False)
class Cta:
    index: tuple[int, int, int]
    grid: tuple[int, int, int]
    memory: GlobalMemory
    copies: list[Callable[[], None]] = field(default_factory=list)
    """Copies into shared memory that have yet to land."""
    turns_given: list[int] = field(default_factory=lambda: [0, 0])
    turns_taken: list[int] = field(default_factory=lambda: [0, 0])


@dataclass(eq=False)
class Channel:
    """Holds no more tiles than its readers may keep, so that a deadlock at any depth of ring shows here."""

    name: str
    readers: int
    capacity: int
    tiles: list["Message"] = field(default_factory=list)


@dataclass(eq=False)
class Message:
    data: Array
    released_by: set["Role"] = field(default_factory=set)


@dataclass(eq=False)
class Future:
    op: hw.MmaOp
    operands: Sequence[Any]
    value: Array = None


@dataclass(eq=False)
class Role:
    name: str
    warps: int
    cta: Cta
    values: dict[SSAValue, Any]
    events: list[Event] | None = None
    op: Operation | None = None
    clock: Clock = field(default_factory=Clock)
    matmuls: deque[Future] = field(default_factory=deque)
    copies_out: list[tuple[hw.CopyOutOp, Sequence[Any]]] = field(default_factory=list)
    gets: dict[Channel, int] = field(default_factory=dict)

    def run(self, ops: Sequence[Operation]) -> Steps:
        for op in ops:
            self.op, args = op, [self.values[operand] for operand in op.operands]
            if self.events is not None:
                self.events.append(Event(op))
            if op.regions and not isinstance(op, tile.CombineOp):
                results = yield from self._control(op, args)
            elif op.name.startswith(("hw.", "pipe.")) and not isinstance(op, hw.PinOp):
                yield None
                results = yield from (self._hardware if op.name.startswith("hw.") else self._pipe)(op, args)
            else:
                results = self._tile(op, [self._contents(arg) for arg in args])
            self.values.update(zip(op.results, results or (), strict=True))
        return ()

    def finish(self) -> None:
        for what, unfinished in (("a matmul", self.matmuls), ("a copy out of shared memory", self.copies_out)):
            if unfinished:
                raise RaceError(f"{self.name} ends while {what} is in flight")

    def _block(self, block: Block, args: Sequence[Any]) -> Steps:
        self.values.update(zip(block.args, args, strict=True))
        yield from self.run(list(block.ops)[:-1])
        return [self.values[operand] for operand in terminator(block).operands]

    def _control(self, op: Operation, args: Sequence[Any]) -> Steps:
        if isinstance(op, scf.IfOp):
            region = op.true_region if args[0] else op.false_region
            return (yield from self._block(region.block, ())) if region.blocks else ()
        if isinstance(op, scf.ForOp):
            carried = args[3:]
            for index in range(*map(int, args[:3])):
                carried = yield from self._block(op.body.block, [type(args[0])(index), *carried])
            return carried
        assert isinstance(op, scf.WhileOp)
        while True:
            again, *args = yield from self._block(op.before_region.block, args)
            if not again:
                return args
            args = yield from self._block(op.after_region.block, args)

    def _contents(self, value: Any) -> Any:
        if isinstance(value, Future):
            raise RaceError(f"the accumulator of the matmul at {source_line(value.op)} is touched in flight")
        if isinstance(value, Message):
            if self in value.released_by:
                raise RaceError(f"{self.name} uses a slot that it has released")
            return value.data
        return value

    def _note(self, signal: Hashable) -> None:
        if self.events is not None:
            self.events[-1] = Event(self.events[-1].op, signal)

    # Global memory

    def _load_box(self, descriptor: SSAValue, coordinates: Sequence[Array]) -> Array:
        source: Descriptor = self.values[descriptor]
        addresses, inside = source.box(coordinates, shape_of(descriptor), element_bytes(descriptor))
        return self.cta.memory.load(addresses, inside, numpy_type(descriptor).type(source.padding))

    def _store_box(
        self, op: tile.StoreBoxOp | hw.CopyOutOp, target: Descriptor, data: Array, start: Sequence[Array]
    ) -> None:
        addresses, inside = target.box(start, shape_of(op.descriptor), element_bytes(op.descriptor))
        if op.kind is not None:
            data = evaluate(
                op.kind.data, [self.cta.memory.load(addresses, inside, data), data], element_of(op.descriptor)
            )
        self.cta.memory.store(addresses, data, inside)

    def _gather(self, op: pipe.PutGatherOp | hw.GatherInOp) -> Array:
        pointers, mask, run = self.values[op.pointers], self.values[op.mask], op.run.value.data
        dtype = numpy_type(op.operands[0] if isinstance(op, pipe.PutGatherOp) else op.slot)
        runs, kept = (np.moveaxis(x, op.axis.value.data, -1).reshape(-1, run) for x in (pointers, mask))
        expected = runs[:, :1] // (run * dtype.itemsize) * (run * dtype.itemsize) + np.arange(run) * dtype.itemsize
        if (kept != kept[:, :1]).any() or (runs != expected)[kept].any():
            raise SimulationError(f"this load was taken to be contiguous and aligned in runs of {run}, and is not")
        return self.cta.memory.load(pointers, mask, dtype.type(0))

    def _atomic(self, op: tile.AtomicOp, addresses: Array, values: Array, mask: Array = True) -> Array:
        """Addresses that repeat are served in rounds."""
        memory, shape = self.cta.memory, np.shape(addresses)
        addresses, values, left = (np.broadcast_to(x, shape).flatten() for x in (addresses, values, mask))
        before = np.zeros_like(values)
        while left.any():
            now = np.flatnonzero(left)[np.unique(addresses[left], return_index=True)[1]]
            before[now] = memory.load(addresses[now], left[now], values[now])
            new = (
                values[now]
                if op.kind.data == "exchange"
                else evaluate(op.kind.data, [before[now], values[now]], element_of(op.value))
            )
            memory.store(addresses[now], new, True)
            left[now] = False
        return before.reshape(shape)[()]

    def _tile(self, op: Operation, args: Sequence[Any]) -> Sequence[Any] | None:
        memory = self.cta.memory
        match op:
            case tile.GridOp():
                return [
                    np.int32(
                        (self.cta.index if isinstance(op, tile.ProgramIdOp) else self.cta.grid)[op.axis.value.data]
                    )
                ]
            case tile.ClaimOp():
                ticket = memory.load(args[0], True, np.int32(0))
                memory.store(args[0], (ticket + 1) % args[1], True)
                return [ticket]
            case tile.LoadOp():
                return [memory.load(*args)]
            case tile.StoreOp():
                return memory.store(args[0], args[1], args[2] if op.mask else True)
            case tile.AtomicOp():
                return [self._atomic(op, *args)]
            case tile.DescribeOp():
                extents, rank = [int(arg) for arg in args[1:]], len(op.sizes)
                return [Descriptor(int(args[0]), extents[:rank], extents[rank:], math.nan if op.pad_nan else 0)]
            case tile.LoadBoxOp():
                return [self._load_box(op.descriptor, args[1:])]
            case tile.StoreBoxOp():
                return self._store_box(op, args[0], args[1], args[2:])
            case tile.SyncOp():
                return None
        return compute(op, args)

    # Channels, before they become rings

    def _pipe(self, op: Operation, args: Sequence[Any]) -> Steps:
        match op:
            case pipe.ChannelOp():
                return [Channel(op.result.name_hint or "a channel", op.readers.value.data, op.held.value.data)]
            case pipe.ReadOp() if isinstance(slot := args[0], Slot):
                slot.begin_read(self.clock, asynchronous=False)
                slot.end_read(self._access(op, asynchronous=False))
                return [slot.data]
            case pipe.ReadOp():
                return [self._contents(args[0])]
            case pipe.ReleaseOp():
                if any(args[1] is operand for future in self.matmuls for operand in future.operands):
                    raise RaceError(f"a slot of {args[0].name} is released while a matmul still reads it")
                self._contents(args[1])
                args[1].released_by.add(self)
                return ()
            case pipe.GetOp():
                channel, count = args[0], self.gets.get(args[0], 0)
                yield Waiting(lambda: len(channel.tiles) > count, f"a tile of {channel.name}")
                self.gets[channel] = count + 1
                return [channel.tiles[count]]
        channel = args[0]
        if len(channel.tiles) >= channel.capacity:
            oldest = channel.tiles[-channel.capacity]
            yield Waiting(lambda: len(oldest.released_by) == channel.readers, f"a free slot of {channel.name}")
            oldest.data = None
        if isinstance(op, pipe.PutBoxOp):
            channel.tiles.append(Message(self._load_box(op.descriptor, args[2:])))
        else:
            channel.tiles.append(
                Message(self._gather(op) if isinstance(op, pipe.PutGatherOp) else self._contents(args[1]))
            )
        return ()

    # Rings, barriers and the engines

    def _access(self, op: Operation, asynchronous: bool) -> Access:
        return Access(self, self.clock.tick(self), asynchronous, op)

    def _copy_in(self, op: hw.CopyInOp | hw.GatherInOp, barrier: Barrier, slot: Slot, args: Sequence[Any]) -> None:
        """The slot stands as the actor, so only a barrier can tell a role that the copy has landed."""
        landed = Clock(self.clock)
        landed[slot] = 1 + (slot.written.time if slot.written else 0)
        slot.begin_write(self.clock, Access(slot, landed[slot], isinstance(op, hw.CopyInOp), op))
        data = self._gather(op) if isinstance(op, hw.GatherInOp) else self._load_box(op.descriptor, args[4:])

        def land() -> None:
            slot.data = data
            if isinstance(op, hw.GatherInOp):
                barrier.signal(landed, arrivals=32 * self.warps)
            else:
                barrier.signal(landed, bytes_due=-size_in_bytes(op.slot))

        self.cta.copies.append(land)

    def _start_read(self, op: Operation, slot: Slot) -> None:
        slot.begin_read(self.clock, asynchronous=True)
        slot.in_flight.append(op)

    def _finish_read(self, op: Operation, operand: Any) -> Array:
        if not isinstance(operand, Slot):
            return operand.value if isinstance(operand, Future) else self._contents(operand)
        operand.in_flight.remove(op)
        operand.end_read(self._access(op, asynchronous=True))
        return operand.data

    def _matmul_wait(self, op: hw.MmaWaitOp, args: Sequence[Any]) -> Sequence[Any]:
        while len(self.matmuls) > op.pending.value.data:
            future = self.matmuls.popleft()
            future.value = multiply(future.op, *(self._finish_read(future.op, x) for x in future.operands))
            future.operands = ()
        done = [arg.value if isinstance(arg, Future) and arg.value is not None else arg for arg in args]
        return [
            arg if isinstance(result.type, FutureType) else self._contents(arg)
            for arg, result in zip(done, op.results, strict=True)
        ]

    def _turn(self, op: hw.TurnOp) -> Steps:
        given, taken, consumer = self.cta.turns_given, self.cta.turns_taken, op.consumer.value.data
        if isinstance(op, hw.AwaitTurnOp):
            self._note((self.cta, consumer, taken[consumer]))
            yield Waiting(lambda: given[consumer] > taken[consumer], "its turn")
            taken[consumer] += 1
        elif given[consumer] > taken[consumer]:
            raise RaceError(f"consumer {consumer} is given the turn again before it has taken it")
        else:
            self._note((self.cta, consumer, given[consumer]))
            given[consumer] += 1
        return ()

    def _on_barrier(self, op: hw.BarrierOp, barrier: Barrier, args: Sequence[Any]) -> Steps:
        if isinstance(op, hw.WaitOp):
            yield Waiting(lambda: barrier.passes(args[2]), f"parity {args[2]} of {barrier.name}")
            self._note((barrier, barrier.phase - 1))
            barrier.observe(self.clock)
            return ()
        self._note((barrier, barrier.phase))
        if isinstance(op, hw.ArriveOp):
            barrier.signal(self.clock, arrivals=1, bytes_due=op.bytes.value.data if op.bytes is not None else 0)
        elif isinstance(op, hw.CopyInOp | hw.GatherInOp):
            self._copy_in(op, barrier, args[2], args)
        return ()

    def _hardware(self, op: Operation, args: Sequence[Any]) -> Steps:
        match op:
            case hw.BufferOp():
                return [[Slot(f"{op.result.name_hint or 'buffer'}[{i}]") for i in range(op.slots.value.data)]]
            case hw.BarriersOp():
                name = op.result.name_hint or "barriers"
                return [[Barrier(f"{name}[{i}]", op.arrivals.value.data) for i in range(op.slots.value.data)]]
            case hw.SlotOp():
                return [args[0][args[1]]]
            case hw.BarrierOp():
                yield from self._on_barrier(op, args[0][args[1]], args)
            case hw.TurnOp():
                yield from self._turn(op)
            case hw.FenceOp():
                self.clock.fence()
            case hw.WriteOp():
                args[0].begin_write(self.clock, self._access(op, asynchronous=False))
                args[0].data = self._contents(args[1])
            case hw.CopyOutOp():
                self._start_read(op, args[0])
                self.copies_out.append((op, args))
            case hw.CopyOutWaitOp():
                for copy, (slot, descriptor, *coordinates) in self.copies_out:
                    self._store_box(copy, descriptor, self._finish_read(copy, slot), coordinates)
                self.copies_out.clear()
            case hw.MmaOp():
                for operand in args[:2]:
                    self._start_read(op, operand) if isinstance(operand, Slot) else self._contents(operand)
                self.matmuls.append(Future(op, args))
                return [self.matmuls[-1]]
            case hw.MmaWaitOp():
                return self._matmul_wait(op, args)
        return ()
