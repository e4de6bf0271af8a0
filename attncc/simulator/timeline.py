"""What the cycle model finds: who did what when, on one SM."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal

Activity = Literal["copy", "matmul", "vector", "wait"]
TENSOR_CORES, COPIES = "tensor cores", "copies"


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
    runs: dict[Hashable, list[list[float]]] = field(default_factory=lambda: defaultdict(list))
    """For each run of each innermost loop that issues matmuls, the times at which its steps end."""
    spent: dict[tuple[Hashable, str, Activity], float] = field(default_factory=lambda: defaultdict(float))
    """The cycles of the spans again, by the op that they were spent on, their lane and their activity."""

    @property
    def cycles(self) -> float:
        return max((span.end for span in self.spans), default=0)

    @property
    def roles(self) -> list[str]:
        return sorted({span.lane for span in self.spans} - {COPIES, TENSOR_CORES})

    def share(self, lane: str, activity: Activity) -> float:
        busy = sum(span.end - span.start for span in self.spans if (span.lane, span.activity) == (lane, activity))
        return busy / self.cycles if self.cycles else 0

    def main_loop(self) -> tuple[float, float] | None:
        """The mean cycles of a step of the longest loop, first steps apart, and the tensor cores' share of them."""
        loops = [[run for run in runs if len(run) > 1] for runs in self.runs.values()]
        if not (runs := max(loops, key=lambda runs: sum(run[-1] - run[0] for run in runs), default=None)):
            return None
        matmuls = [span for span in self.spans if span.lane == TENSOR_CORES]
        busy = sum(max(min(span.end, run[-1]) - max(span.start, run[0]), 0) for span in matmuls for run in runs)
        cycles = sum(run[-1] - run[0] for run in runs)
        return cycles / sum(len(run) - 1 for run in runs), busy / cycles
