"""Shared memory and barriers, with the happens-before relation between their accesses.

Each role has a vector clock: what it knows to have finished. An access that does not know of a conflicting one is
a race, whether or not the order that the simulator happened to take gave a wrong value.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from xdsl.ir import Operation

from attncc.dialects.functions import Array
from attncc.dialects.syntax import source_line
from attncc.errors import RaceError


class _Fenced(NamedTuple):
    """A clock's entry for how much of an actor's work is known to be followed by a proxy fence."""

    actor: Hashable


class Clock(dict[Hashable, int]):
    def merge(self, other: "Clock") -> None:
        for actor, time in other.items():
            if time > self.get(actor, 0):
                self[actor] = time

    def of(self, actor: Hashable) -> "Clock":
        """The part that speaks of one actor."""
        return Clock({key: time for key, time in self.items() if key in (actor, _Fenced(actor))})

    def fence(self) -> None:
        self.update({_Fenced(actor): time for actor, time in self.items() if not isinstance(actor, _Fenced)})

    def tick(self, actor: Hashable) -> int:
        self[actor] = self.get(actor, 0) + 1
        return self[actor]


class Access(NamedTuple):
    actor: Hashable
    time: int
    asynchronous: bool
    """Made by the copy engine or the tensor cores, which see ordinary accesses only through a fence."""
    op: Operation

    def __str__(self) -> str:
        return f"`{self.op.name}` at {source_line(self.op) or 'an unknown line'}"


@dataclass(eq=False)
class Slot:
    name: str
    data: Array = None
    written: Access | None = None
    reads: dict[tuple[Hashable, bool], Access] = field(default_factory=dict)
    in_flight: list[Operation] = field(default_factory=list)
    """The asynchronous reads that have started and have not been waited for."""
    parts: dict[int, Access] = field(default_factory=dict)
    """The last write of each part, if the slot is written in parts."""
    twin: "Slot | None" = None
    """The same slot in the other CTA of a cluster."""

    def _check(self, earlier: Access, clock: Clock, asynchronous: bool, complaint: str) -> None:
        if clock.get(earlier.actor, 0) < earlier.time:
            raise RaceError(f"{self.name} is {complaint}: nothing orders this after {earlier}")
        if asynchronous and not earlier.asynchronous and clock.get(_Fenced(earlier.actor), 0) < earlier.time:
            raise RaceError(f"a fence is missing between {earlier} and this asynchronous access to {self.name}")

    def begin_read(self, clock: Clock, asynchronous: bool) -> None:
        if self.written is None:
            raise RaceError(f"{self.name} is read before it is full: nothing has been written to it")
        for write in self.parts.values() or [self.written]:
            self._check(write, clock, asynchronous, "read before it is full")

    def end_read(self, access: Access) -> None:
        self.reads[access.actor, access.asynchronous] = access

    def begin_write(self, clock: Clock, access: Access, part: int | None = None) -> None:
        if self.in_flight:
            reader = self.in_flight[0]
            raise RaceError(f"{self.name} is overwritten while `{reader.name}` at {source_line(reader)} still reads it")
        for earlier in filter(None, [*self.reads.values(), self.written if part is None else self.parts.get(part)]):
            self._check(earlier, clock, access.asynchronous, "overwritten while in use")
        self.written = access
        if part is None:
            self.reads = {}
        else:
            self.parts[part] = access


@dataclass(eq=False)
class Barrier:
    """An mbarrier."""

    name: str
    arrivals: int
    guards_tensor_memory: bool = False
    phase: int = 0
    arrived: int = 0
    bytes_due: int = 0
    observed: bool = True
    gathering: Clock = field(default_factory=Clock)
    published: Clock = field(default_factory=Clock)
    twin: "Barrier | None" = None
    """The same barrier in the other CTA of a cluster, unless both use the leader's."""

    def passes(self, parity: int) -> bool:
        return self.phase % 2 != parity

    def observe(self, clock: Clock) -> None:
        self.observed = True
        clock.merge(self.published)

    def signal(self, clock: Clock, arrivals: int = 0, bytes_due: int = 0) -> None:
        if not self.observed:
            raise RaceError(f"{self.name} moves on from phase {self.phase - 1}, which no wait has seen")
        self.arrived += arrivals
        self.bytes_due += bytes_due
        if self.arrived > self.arrivals:
            raise RaceError(f"{self.name} gets more than its {self.arrivals} arrival(s) in one phase")
        self.gathering.merge(clock)
        if self.arrived == self.arrivals and not self.bytes_due:
            self.phase, self.arrived, self.observed = self.phase + 1, 0, False
            self.published = Clock(self.gathering)
