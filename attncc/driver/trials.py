"""What the autotuner found for one size of launch: the table that it prints, and keeps on disk."""

import math
from dataclasses import dataclass

from attncc.schedule import Schedule


@dataclass(frozen=True)
class Trial:
    schedule: Schedule
    time: float | None
    """In the table's unit. There is none for a schedule that is no candidate, or that is the only one."""
    obstacle: str | None
    """Why it is no candidate."""

    @property
    def name(self) -> str:
        if not self.schedule.stock:
            return str(self.schedule)
        hints = [f"{name}={value}" for name, value in self.schedule.stock_hints.items()]
        return ", ".join(["stock Triton", *(hints or ["as launched"])])


@dataclass(frozen=True)
class Table:
    kernel: str
    machine: str
    unit: str
    trials: tuple[Trial, ...]
    best: Schedule

    def __str__(self) -> str:
        """The fastest comes first."""
        width = max(len(trial.name) for trial in self.trials) + 2
        lines = [f"attncc tuned {self.kernel} on {self.machine}", f"  {'candidate':<{width}}{self.unit:>10}"]
        for trial in sorted(self.trials, key=lambda trial: math.inf if trial.time is None else trial.time):
            time = "-" if trial.time is None else f"{trial.time:.{4 if self.unit == 'ms' else 0}f}"
            verdict = f"no candidate: {trial.obstacle}" if trial.obstacle else "chosen" * (trial.schedule == self.best)
            lines.append(f"  {trial.name:<{width}}{time:>10}  {verdict}".rstrip())
        return "\n".join(lines)
