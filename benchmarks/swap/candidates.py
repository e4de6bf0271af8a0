"""The tasks of a timed comparison. A candidate is one side in one configuration."""

import functools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from triton.runtime.driver import driver

from attncc.runtime import timing
from swap import h100, sides
from swap.cases import Case, Inputs, label
from swap.launches import Launch, launches_of
from swap.outputs import Reference
from swap.workers import announce, reason_for

DEVICE = "cuda"
PATIENCE = 30
"""Seconds for a step on the GPU, which may be the first to load a library."""

_LONGEST_LAUNCH = 3
_SCREENING_LAUNCHES = 5
_FLUSH_BYTES = 256 << 20


@dataclass
class Candidate:
    side: str
    number: int
    config: str
    published: bool = False
    failed: str | None = None
    faulted: bool = False
    """Whether it failed on the GPU, and not in compiling."""
    verdict: str | None = None
    spilled_bytes: int | None = None
    largest_difference: float | None = None
    norm_difference: float | None = None
    agrees: bool = False
    screening_ms: float | None = None
    burst_ms: float | None = None
    """Only the best of each side has one."""

    @classmethod
    def of(cls, case: Case, side: str, number: int) -> "Candidate":
        return cls(side, number, label(case.configs[number]))


def best(candidates: Sequence[Candidate], side: str) -> Candidate | None:
    """The fastest of those that are right. Failing that, one that is wrong, so that it can be shown."""
    timed = [x for x in candidates if x.side == side and x.screening_ms]
    return min(timed, key=lambda x: (not x.agrees, x.screening_ms), default=None)


def _compile(candidate: Candidate, launch: Launch) -> Any:
    return (sides.compile_stock if candidate.side == sides.STOCK else sides.compile_ours)(launch)


def build(case: Case, candidates: Sequence[Candidate]) -> list[Candidate]:
    """Fill the disk caches, without a GPU. Candidates that come to the same kernel as an earlier one are left out."""
    is_reference = (candidates[0].side, candidates[0].number) == (sides.STOCK, 0)
    launches = launches_of(case, Inputs("cpu", filled=False), sides.compile_stock if is_reference else lambda x: None)
    built: dict[int, Candidate] = {}
    for candidate in candidates:
        launch = launches[candidate.number]
        try:
            compiled = _compile(candidate, launch)
        except Exception as error:
            compiled, candidate.failed = candidate, reason_for(error)
        else:
            if candidate.side == sides.OURS:
                report = compiled.report
                candidate.verdict = sides.verdict(report)
                candidate.spilled_bytes = report.spilled_bytes if report.specialised else None
        built.setdefault(id(compiled), candidate).published |= launch.published
    return list(built.values())


def start_gpu() -> dict[str, Any]:
    """Make the process's CUDA context, and load the kernels of PyTorch's that a check uses."""
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != h100.CAPABILITY:
        raise RuntimeError("timing needs an sm90 GPU, and there is none")
    x = Inputs(DEVICE).randn(8)
    reference = Reference({"x": x}, x.neg_)
    x.neg_()
    reference.difference()
    return {"gpu": torch.cuda.get_device_name()}


def load(case: Case, candidates: Sequence[Candidate]) -> None:
    """Do the host's share of each first launch, while another process has the GPU."""

    def load_stock(launch: Launch) -> None:
        compiled = sides.compile_stock(launch)
        driver.active.launcher_cls(compiled.src, compiled.metadata)  # pyright: ignore[reportAttributeAccessIssue]

    stock: list[Launch] = []
    launches = launches_of(case, Inputs("cpu", filled=False), stock.append)
    for launch in stock + [launches[x.number] for x in candidates if x.side == sides.STOCK and not x.failed]:
        load_stock(launch)
    for launch in [launches[x.number] for x in candidates if x.side == sides.OURS and not x.failed]:
        sides.compile_ours(launch)


def _screening_ms(run: Callable[[], object]) -> float:
    """A median with a cold L2, like a burst's, but without the rest before it."""
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=DEVICE)
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_SCREENING_LAUNCHES)]
    run()
    for start, end in events:
        flush.zero_()
        start.record()
        run()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events)


def measure(case: Case, candidates: list[Candidate], rounds: int) -> list[Candidate]:
    """Check and screen every candidate, then race the best of each side. The first candidate is the reference.

    The stage that it announces is the place of the candidate that is running, which is to blame for a fault or a hang.
    """
    launches = launches_of(case, Inputs(DEVICE), lambda earlier: sides.runner(sides.STOCK, earlier)())
    usable = {place: x for place, x in enumerate(candidates) if not x.failed}
    runners = {place: sides.runner(x.side, launches[x.number]) for place, x in usable.items()}
    first = next(iter(usable))
    launch = launches[usable[first].number]
    exact = functools.partial(case.reference, launch.arguments) if case.reference else runners[first]
    reference = Reference(launch.tensors, exact, case.scratch)
    for place, candidate in usable.items():
        announce(place, PATIENCE)
        reference.restore()
        launches[candidate.number].run_hook()
        try:
            runners[place]()
        except Exception as error:
            torch.cuda.synchronize()  # raises if the GPU has faulted
            candidate.failed, candidate.faulted = reason_for(error), True
            continue
        announce(place, _LONGEST_LAUNCH)
        torch.cuda.synchronize()
        announce(place, PATIENCE)
        candidate.largest_difference, candidate.norm_difference, candidate.agrees = reference.difference()
        announce(place, _LONGEST_LAUNCH)
        candidate.screening_ms = _screening_ms(runners[place])
    winners = [best(candidates, side) for side in (sides.STOCK, sides.OURS)]
    finalists = {place: runners[place] for place, x in usable.items() if any(x is winner for winner in winners)}
    announce(None, _LONGEST_LAUNCH * (rounds + 1))
    for place, ms in timing.race(finalists, "burst", rounds).items():
        candidates[place].burst_ms = ms
    return candidates
