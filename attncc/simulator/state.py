"""What a CTA and each of its roles have, while they run."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xdsl.ir import Operation, SSAValue

from attncc.dialects import hw
from attncc.dialects.functions import Array
from attncc.dialects.syntax import source_line
from attncc.errors import RaceError
from attncc.simulator.memory import GlobalMemory
from attncc.simulator.shared import Access, Clock

FOLLOWER = "the follower's "
"""Comes before the names of what belongs to a cluster's second CTA."""


class Waiting(NamedTuple):
    ready: Callable[[], bool]
    what: str


Steps = Generator[Waiting | None, None, Sequence[Any]]
"""Yields what it waits for, or None merely to let others run. Returns an op's results."""


class Event(NamedTuple):
    """An op that ran, with its integer operands. `signal` names the phase that it `waits` for or contributes to.

    `echo` is the phase that a commit reaches in the other CTA of a cluster.
    """

    op: Operation
    scalars: tuple[int, ...]
    signal: Hashable = None
    echo: Hashable = None
    waits: bool = False


@dataclass(eq=False)
class Cta:
    index: tuple[int, int, int]
    grid: tuple[int, int, int]
    memory: GlobalMemory
    rank: int = 0
    peer: "Cta | None" = None
    inbox: dict[str, deque[Array]] = field(default_factory=lambda: defaultdict(deque))
    """What each role has been brought by the same role of the other CTA."""
    pending: list[Callable[[], None]] = field(default_factory=list)
    """Copies into shared memory, and commits, that have yet to land. A cluster has one list."""
    turns_given: Counter[int] = field(default_factory=Counter)
    turns_taken: Counter[int] = field(default_factory=Counter)
    turn_clocks: dict[int, Clock] = field(default_factory=dict)
    """What the role that last gave each consumer its turn had done itself. Each must wait for its own copies."""
    meetings: Counter["Role"] = field(default_factory=Counter)
    """How many each consumer has come to."""


@dataclass(eq=False)
class Message:
    """A tile in a channel that has not been lowered."""

    data: Array
    released_by: set["Role"] = field(default_factory=set)


@dataclass(eq=False)
class Future:
    op: hw.MmaOp
    operands: Sequence[Any]
    value: Array = None


@dataclass(eq=False)
class TensorCores:
    """Stands as the actor for a role's matmuls into tensor memory, so that only a commit can tell of them."""

    issued: int = 0
    commits: deque[Callable[[], None]] = field(default_factory=deque)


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
    unwritten: list[Array] = field(default_factory=list)
    """The addresses of each ordered copy out that may still be writing."""
    failed_swaps: int = 0
    """How many compare-exchanges in a row have found another value than they expected."""
    tensor_cores: TensorCores = field(default_factory=TensorCores)
    unfenced: dict[str, Operation] = field(default_factory=dict)
    """The last wait that lacks a fence "after" it, and the last access to tensor memory that lacks one "before"."""

    @property
    def title(self) -> str:
        return FOLLOWER * self.cta.rank + self.name

    def contents(self, value: Any) -> Any:
        """An operand that must be in registers, or in a slot that this role holds."""
        if isinstance(value, Future):
            raise RaceError(f"the accumulator of the matmul at {source_line(value.op)} is touched in flight")
        if isinstance(value, Message):
            if self in value.released_by:
                raise RaceError(f"{self.name} uses a slot that it has released")
            return value.data
        return value

    def note(self, signal: Hashable, echo: Hashable = None, *, waits: bool = False) -> None:
        if self.events is not None:
            self.events[-1] = self.events[-1]._replace(signal=signal, echo=echo, waits=waits)

    def access(self, op: Operation, asynchronous: bool) -> Access:
        return Access(self, self.clock.tick(self), asynchronous, op)

    def finish(self) -> None:
        issuing = self.clock.get(self.tensor_cores, 0) < self.tensor_cores.issued
        unfinished = {"a matmul": self.matmuls, "a copy out of shared memory": self.copies_out, "a commit": issuing}
        for what in filter(unfinished.get, unfinished):
            raise RaceError(f"{self.name} ends while {what} is in flight")
