"""A cycle model of one sm90 SM, replayed over what the simulator saw its roles do.

It knows the throughput of each unit and a few latencies. It does not know ptxas's schedule, the caches or the
other SMs, so it ranks schedules and shows who waits for whom; it does not predict a benchmark.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal

from xdsl.ir import Operation

from attncc.dialects import attn, hw, pipe, tile
from attncc.dialects.control import users
from attncc.dialects.layout import Layout
from attncc.dialects.types import is_float, layout_of, shape_of, size_in_bytes
from attncc.simulator.machine import Trace
from attncc.simulator.state import Event

Activity = Literal["copy", "matmul", "vector", "wait"]
TENSOR_CORES, COPIES = "tensor cores", "copies"

_FLOP_PER_CYCLE = 4096
_COPY_BYTES_PER_CYCLE = 64
_COPY_LATENCY = 900
_MATMUL_LATENCY = 60
_LOAD_LATENCY = 300
_SYNC = 25
"""A barrier operation, or a branch."""

_CYCLES = {"fma": 1, "alu": 2, "special": 8}
"""For which one instruction of one warp occupies each unit. Units overlap, but all share one issue slot."""

_SPECIAL = {"exp", "exp2", "log", "log2", "rcp", "div", "div_rn", "sqrt", "sqrt_rn", "rsqrt", "sin", "cos", "erf"}


@dataclass(frozen=True)
class Span:
    lane: str
    activity: Activity
    start: float
    end: float
    role: str


@dataclass
class Timeline:
    spans: list[Span] = field(default_factory=list)

    @property
    def cycles(self) -> float:
        return max((span.end for span in self.spans), default=0)

    def share(self, lane: str, activity: Activity) -> float:
        busy = sum(span.end - span.start for span in self.spans if (span.lane, span.activity) == (lane, activity))
        return busy / self.cycles if self.cycles else 0


def _is_addition(op: Operation) -> bool:
    return isinstance(op, tile.MapOp) and op.kind.data in ("add", "sub")


def _instructions(op: Operation) -> tuple[str, float]:
    """The unit that an op runs on, and how many instructions each thread issues for it."""
    values = [*op.results[:1], *op.operands]
    counts = [layout.elements_per_thread(shape_of(x)) for x in values if isinstance(layout := layout_of(x), Layout)]
    count = max(counts, default=1)
    if isinstance(op, tile.LibdeviceOp | tile.AssemblyOp):
        return "special", count
    if isinstance(op, pipe.ReadOp | hw.WriteOp):
        return "alu", count / 4
    if not isinstance(op, tile.MapOp | tile.ReduceOp | attn.FoldOp):
        return "alu", count if isinstance(op, tile.CombineOp | attn.AnyAboveOp | tile.LoadOp | tile.StoreOp) else 0
    kind, on_floats = op.kind.data, is_float(op.operands[-1])
    if kind == "mul" and on_floats and all(map(_is_addition, users(op.result))):
        return "fma", 0
    if kind in _SPECIAL and on_floats:
        return "special", count
    if kind in ("add", "sub", "mul", "mul_rn", "fma") and on_floats:
        return "fma", count
    return "alu", count / 2 if kind == "cast" and on_floats else count


@dataclass
class _Clock:
    """Where one role has got to."""

    name: str
    events: deque[Event]
    now: float = 0
    matmuls: deque[float] = field(default_factory=deque)
    copied_out: float = 0


class _Replay:
    def __init__(self, trace: Trace):
        self.timeline = Timeline()
        self.clocks = [_Clock(name, deque(events)) for name, events in trace.items()]
        self.free: dict[str, float] = defaultdict(float)
        self.signalled: dict[Hashable, float] = defaultdict(float)
        self.due = Counter(e.signal for events in trace.values() for e in events if e.signal and not _waits(e.op))

    def run(self) -> Timeline:
        """Always advance the role that is furthest behind, so that units are claimed in order of time."""
        while ready := [clock for clock in self.clocks if clock.events and self._can_go(clock.events[0])]:
            clock = min(ready, key=lambda clock: clock.now)
            if _synchronises(clock.events[0].op):
                self._synchronise(clock, clock.events.popleft())
            else:
                self._compute(clock)
        return self.timeline

    def _can_go(self, event: Event) -> bool:
        return not (_waits(event.op) and self.due[event.signal])

    def _occupy(self, unit: str, activity: Activity, clock: _Clock, cycles: float) -> float:
        start = max(self.free[unit], clock.now)
        self.free[unit] = start + cycles
        self.timeline.spans.append(Span(unit, activity, start, start + cycles, clock.name))
        return start + cycles

    def _spend(self, clock: _Clock, activity: Activity, until: float) -> None:
        if until > clock.now:
            self.timeline.spans.append(Span(clock.name, activity, clock.now, until, clock.name))
            clock.now = until

    def _compute(self, clock: _Clock) -> None:
        """A run of arithmetic takes as long as its busiest unit, which the other roles share."""
        issued, latency = defaultdict[str, float](float), 0
        while clock.events and not _synchronises(clock.events[0].op):
            op = clock.events.popleft().op
            unit, count = _instructions(op)
            issued[unit] += count
            latency += _LOAD_LATENCY if isinstance(op, tile.LoadOp | tile.ClaimOp) else _SYNC if op.regions else 0
        busy = {unit: count * _CYCLES[unit] for unit, count in issued.items()} | {"issue": sum(issued.values())}
        end = clock.now + busy["issue"]
        for unit, cycles in busy.items():
            if cycles and clock.name != pipe.PRODUCER:
                self.free[unit] = max(self.free[unit], clock.now) + cycles
                end = max(end, self.free[unit])
        self._spend(clock, "vector", end + latency)

    def _synchronise(self, clock: _Clock, event: Event) -> None:
        op, done = event.op, clock.now
        match op:
            case hw.MmaOp():
                cycles = 2 * math.prod(shape_of(op.result)) * op.depth / _FLOP_PER_CYCLE
                clock.matmuls.append(self._occupy(TENSOR_CORES, "matmul", clock, cycles) + _MATMUL_LATENCY)
            case hw.MmaWaitOp():
                while len(clock.matmuls) > op.pending.value.data:
                    self._spend(clock, "wait", clock.matmuls.popleft())
            case hw.CopyInOp() | hw.GatherInOp() | hw.CopyOutOp():
                done = self._occupy(COPIES, "copy", clock, size_in_bytes(op.slot) / _COPY_BYTES_PER_CYCLE)
                clock.copied_out = done if isinstance(op, hw.CopyOutOp) else clock.copied_out
                done += _COPY_LATENCY
            case hw.CopyOutWaitOp():
                self._spend(clock, "wait", clock.copied_out)
        if _waits(op):
            self._spend(clock, "wait", self.signalled[event.signal])
        elif event.signal:
            self.due[event.signal] -= 1
            self.signalled[event.signal] = max(self.signalled[event.signal], done + _SYNC)
        clock.now += _SYNC


def _waits(op: Operation) -> bool:
    return isinstance(op, hw.WaitOp | hw.AwaitTurnOp)


def _synchronises(op: Operation) -> bool:
    return isinstance(op, hw.BarrierOp | hw.TurnOp | hw.MmaOp | hw.MmaWaitOp | hw.CopyOutOp | hw.CopyOutWaitOp)


def replay(trace: Trace) -> Timeline:
    return _Replay(trace).run()
