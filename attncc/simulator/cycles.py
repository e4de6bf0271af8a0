"""A cycle model of one SM, replayed over what the simulator saw its roles do.

It knows the instructions that each op became, the throughput of each unit and a few latencies. It does not know
the caches or the other SMs, so it ranks schedules and shows who waits for whom; it does not predict a benchmark.
"""

import functools
import math
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from xdsl.dialects import scf
from xdsl.ir import Operation

from attncc.dialects import cluster, hw, pipe, tile, tmem
from attncc.dialects.control import Loop, defining_op
from attncc.dialects.types import SlotType, element_bytes, shape_of, size_in_bytes
from attncc.simulator.machine import Trace
from attncc.simulator.state import FOLLOWER, Event
from attncc.simulator.timeline import COPIES, TENSOR_CORES, Activity, Span, Timeline
from attncc.simulator.units import occupancy
from attncc.target import Target

Code = Mapping[Operation, Sequence[tuple[str, int]]]
"""The opcode and the stall count of each op's machine instructions."""

_SHARED_BYTES_PER_CYCLE = 128
_COPY_BYTES_PER_CYCLE = 64
_COPY_LATENCY = 900
_MATMUL_LATENCY = 60
_SIGNAL_LATENCY = 25
_REMOTE_LATENCY = 200
_LATENCIES = {tile.LoadOp: 300, tile.ClaimOp: 300, pipe.ReadOp: 30, tmem.LoadOp: 30, tmem.StoreOp: 30}
_LATENCIES |= {cluster.FenceOp: 2 * _REMOTE_LATENCY}
_SLICE = 64
"""Cycles of arithmetic after which another role may claim the units."""

_Matmul = hw.MmaOp | tmem.MmaOp
_Synchronising = hw.BarrierOp | hw.TurnOp | _Matmul | hw.MmaWaitOp | hw.CopyOutOp | hw.CopyOutWaitOp | scf.YieldOp


@dataclass
class _Clock:
    """Where one role has got to."""

    name: str
    events: deque[Event]
    free: dict[str, float]
    """When each unit of the role's SM is next free."""
    now: float = 0
    work: deque[tuple[float, Mapping[str, float]]] = field(default_factory=deque)
    """Slices of arithmetic to do before the next event: the least that each takes, and its use of each unit."""
    weights: Counter[Operation] = field(default_factory=Counter)
    """The ops of that work, with the cycles that each would take by itself."""
    began: float = 0
    """When that work began."""
    arrived: bool = False
    """Whether `work` has had the instructions of the next event."""
    matmuls: deque[tuple[Operation, float]] = field(default_factory=deque)
    """Those that have been issued, and when each ends."""
    copied_out: float = 0


class _Replay:
    def __init__(self, trace: Trace, code: Code, target: Target):
        self.code, self.target, self.timeline = code, target, Timeline()
        sms: list[dict[str, float]] = [defaultdict(float), defaultdict(float)]
        self.clocks = [_Clock(name, deque(events), sms[name.startswith(FOLLOWER)]) for name, events in trace.items()]
        self.signalled: dict[Hashable, float] = defaultdict(float)
        events = (event for events in trace.values() for event in events if not event.waits)
        self.due = Counter(signal for event in events for signal in (event.signal, event.echo) if signal)
        self.cost, self.is_main = functools.cache(self._cost), functools.cache(_is_main_loop)

    def run(self) -> Timeline:
        """Always advance the role that is furthest behind, so that units are claimed in order of time."""
        while ready := [clock for clock in self.clocks if self._can_go(clock)]:
            clock = min(ready, key=lambda clock: clock.now)
            if clock.work:
                self._compute(clock)
            elif clock.arrived:
                self._synchronise(clock, clock.events.popleft())
                clock.arrived = False
            else:
                self._decode(clock)
        self.timeline.spans = [span for span in self.timeline.spans if not span.role.startswith(FOLLOWER)]
        return self.timeline

    def _can_go(self, clock: _Clock) -> bool:
        if clock.work or not clock.events:
            return bool(clock.work)
        return not (clock.arrived and clock.events[0].waits and self.due[clock.events[0].signal])

    def _cost(self, op: Operation) -> tuple[int, Counter[str]]:
        """One warp of each warpgroup shares a quarter of the SM."""
        instructions, role, busy = self.code.get(op, ()), pipe.role_around(op), Counter[str]()
        for opcode, _ in instructions:
            for _ in range(math.ceil(role.warps.value.data / 4) if role else 1):
                busy.update(occupancy(opcode))
        latency = _LATENCIES.get(type(op), 0) if instructions else 0  # pyright: ignore[reportCallIssue, reportArgumentType]
        return sum(max(stall, 1) for _, stall in instructions) + latency, busy

    def _decode(self, clock: _Clock) -> None:
        """ptxas mixes the instructions between two synchronisations, so they are spread evenly."""
        stalls, busy = 0, Counter[str]()
        clock.weights, clock.began = Counter(), clock.now
        while clock.events and not clock.arrived:
            op = clock.events[0].op
            own_stalls, own_busy = self.cost(op)
            stalls += own_stalls
            busy.update(own_busy)
            clock.weights[op] += max(own_stalls, *own_busy.values(), 0)
            clock.arrived = isinstance(op, _Synchronising | pipe.MeetOp | tmem.LoadOp | scf.ForOp)
            if not clock.arrived:
                clock.events.popleft()
        if slices := math.ceil(max(stalls, *busy.values(), 0) / _SLICE):
            clock.work.extend([(stalls / slices, {unit: cycles / slices for unit, cycles in busy.items()})] * slices)

    def _compute(self, clock: _Clock) -> None:
        stalls, busy = clock.work.popleft()
        for unit, cycles in busy.items():
            clock.free[unit] = max(clock.free[unit], clock.now) + cycles
        self._spend(clock, "vector", max([clock.now + stalls, *(clock.free[unit] for unit in busy)]))
        if not clock.work:
            stretch = (clock.now - clock.began) / clock.weights.total()
            for op, weight in clock.weights.items():
                self._charge(op, clock, clock.name, "vector", weight * stretch)

    def _charge(self, op: Operation, clock: _Clock, lane: str, activity: Activity, cycles: float) -> None:
        if cycles > 0 and not clock.name.startswith(FOLLOWER):
            self.timeline.spent[op, lane, activity] += cycles

    def _wait(self, op: Operation, clock: _Clock, until: float) -> None:
        self._charge(op, clock, clock.name, "wait", until - clock.now)
        self._spend(clock, "wait", until)

    def _occupy(self, op: Operation, unit: str, activity: Activity, clock: _Clock, cycles: float) -> float:
        self._charge(op, clock, unit, activity, cycles)
        start = max(clock.free[unit], clock.now)
        clock.free[unit] = start + cycles
        self.timeline.spans.append(Span(unit, activity, start, start + cycles, clock.name))
        return start + cycles

    def _spend(self, clock: _Clock, activity: Activity, until: float) -> None:
        if until > clock.now:
            self.timeline.spans.append(Span(clock.name, activity, clock.now, until, clock.name))
            clock.now = until

    def _matmul_cycles(self, op: _Matmul) -> float:
        """The slower of its arithmetic and its reads of shared memory."""
        rows, columns = shape_of(op.result if isinstance(op, hw.MmaOp) else op.target)
        depth = op.depth * element_bytes(op.a)  # so FP8 runs at twice the rate
        own_rows, own_columns = rows, columns
        if isinstance(op, tmem.MmaOp):  # fewer rows take as long, and an SM of a cluster reads only its own halves
            own_rows, own_columns = shape_of(op.a)[bool(op.transpose_a)], shape_of(op.b)[not op.transpose_b]
            rows = tmem.LANES
        read = depth * (own_columns + own_rows * isinstance(op.a.type, SlotType))
        return max(rows * columns * depth / self.target.flop_per_cycle, read / _SHARED_BYTES_PER_CYCLE)

    def _synchronise(self, clock: _Clock, event: Event) -> None:
        op, done = event.op, clock.now
        match op:
            case scf.ForOp() if self.is_main(op):
                self.timeline.runs[op].append([])
            case scf.YieldOp() if self.is_main(loop := op.parent_op()):
                self.timeline.runs[loop][-1].append(clock.now)
            case hw.MmaOp() | tmem.MmaOp():
                clock.matmuls.append((op, self._occupy(op, TENSOR_CORES, "matmul", clock, self._matmul_cycles(op))))
            case hw.MmaWaitOp():
                while len(clock.matmuls) > op.pending.value.data:
                    matmul, end = clock.matmuls.popleft()
                    self._wait(matmul, clock, end + _MATMUL_LATENCY)
            case tmem.CommitOp() if clock.matmuls:
                done = max(done, clock.matmuls[-1][1] + _MATMUL_LATENCY)
            case hw.CopyInOp() | hw.GatherInOp() | hw.CopyOutOp():
                done = self._occupy(op, COPIES, "copy", clock, size_in_bytes(op.slot) / _COPY_BYTES_PER_CYCLE)
                clock.copied_out = done if isinstance(op, hw.CopyOutOp) else clock.copied_out
                done += _COPY_LATENCY
            case hw.CopyOutWaitOp():
                self._wait(op, clock, clock.copied_out)
        if event.waits:
            self._wait(op, clock, self.signalled[event.signal])
        else:
            for signal in filter(None, (event.signal, event.echo)):
                self.due[signal] -= 1
                latency = _REMOTE_LATENCY if clock.name.startswith(FOLLOWER) and _is_leaders(op) else _SIGNAL_LATENCY
                self.signalled[signal] = max(self.signalled[signal], done + latency)


def _is_leaders(op: Operation) -> bool:
    return isinstance(op, hw.BarrierOp) and "leader" in defining_op(op.barriers).properties


def _is_main_loop(op: Operation | None) -> bool:
    inside = list(op.body.walk()) if isinstance(op, scf.ForOp) else []
    return any(isinstance(x, _Matmul) for x in inside) and not any(isinstance(x, Loop) for x in inside)


def replay(trace: Trace, code: Code, target: Target) -> Timeline:
    return _Replay(trace, code, target).run()
