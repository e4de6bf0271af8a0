"""A timed comparison of many cases. Most processes compile, while a few take turns on the GPU."""

import json
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from swap import candidates as tasks
from swap import results
from swap.candidates import PATIENCE, Candidate
from swap.cases import Case
from swap.sides import OURS, STOCK
from swap.workers import Pool, TaskError

_GPU_PROCESSES = 4
"""One times while the others load their next kernels, which takes longer."""

_ATTEMPTS = 2


@dataclass(frozen=True)
class Limits:
    processes: int
    compile_seconds: float
    """For one task."""
    seconds: float
    """For the whole run. Cases that are not done by then are reported as failed."""
    rounds: int


class Race:
    def __init__(self, limits: Limits):
        self._limits, self._began = limits, time.monotonic()
        self._deadline = self._began + limits.seconds
        self._compilers = Pool(max(limits.processes - 2, 1))
        self._timers = Pool(min(_GPU_PROCESSES, limits.processes), uses_gpu=True)
        self._building = ThreadPoolExecutor(len(self._compilers.workers))
        self._gpu = threading.Lock()

    def _left(self, most: float) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TaskError("the run was out of time")
        return min(left, most)

    def _build(self, case: Case, side: str, numbers: Sequence[int]) -> list[Candidate]:
        candidates = [Candidate.of(case, side, number) for number in numbers]
        try:
            return self._compilers.run(self._left(self._limits.compile_seconds), tasks.build, case, candidates)
        except TaskError as error:
            for candidate in candidates:
                candidate.failed = f"compiling: {error}"
            return candidates

    def _start_building(self, case: Case) -> list[Future[list[Candidate]]]:
        """Stock Triton's first configuration comes first, to be the reference."""
        jobs = [(STOCK, [number]) for number in range(len(case.configs))]
        jobs += [(OURS, numbers) for numbers in case.groups]
        return [self._building.submit(self._build, case, side, numbers) for side, numbers in jobs]

    def _measure(self, case: Case, builds: Sequence[Future[list[Candidate]]]) -> dict[str, Any]:
        """A candidate that hangs or faults the GPU is struck out, and the rest are tried again."""
        candidates, failure = [candidate for build in builds for candidate in build.result()], None
        for _ in range(_ATTEMPTS):
            if lost := [side for side in (STOCK, OURS) if all(x.failed for x in candidates if x.side == side)]:
                return results.result_of(candidates, f"no configuration works on {lost[0]}")
            try:
                with self._timers.lend() as worker:
                    worker.run(self._left(self._limits.compile_seconds), tasks.load, case, candidates)
                    with self._gpu:
                        measured = worker.run(
                            self._left(PATIENCE), tasks.measure, case, candidates, self._limits.rounds
                        )
                return results.result_of(measured)
            except TaskError as error:
                failure = str(error)
                if error.stage is None:
                    break
                candidates[error.stage].failed, candidates[error.stage].faulted = failure, True
        return results.result_of(candidates, failure)

    def run(self, cases: Sequence[Case], output: Path, about: Mapping[str, Any]) -> bool:
        """Prints each row as it comes, and rewrites the JSON after each. Returns whether no case failed."""
        record = {name: metadata.version(name) for name in ("torch", "triton")} | dict(about)
        done: dict[str, dict[str, Any]] = {}
        threads = ThreadPoolExecutor(len(cases) + _GPU_PROCESSES)
        try:
            starts = [threads.submit(worker.run, 4 * PATIENCE, tasks.start_gpu) for worker in self._timers.workers]
            builds = [self._start_building(case) for case in cases]
            for start in starts:
                record |= start.result()
            pending = {threads.submit(self._measure, case, own): case for case, own in zip(cases, builds, strict=True)}
            print(results.HEADER, flush=True)
            output.parent.mkdir(parents=True, exist_ok=True)
            for future in as_completed(pending):
                name = pending[future].name
                done[name] = future.result()
                print(results.row(name, done[name]), flush=True)
                ordered = {case.name: done[case.name] for case in cases if case.name in done}
                record |= {"seconds": time.monotonic() - self._began, **results.summary_of(ordered), "cases": ordered}
                output.write_text(json.dumps(record, indent=1) + "\n")
        finally:
            self._deadline = self._began  # after an error, what is still waiting gives up
            self._compilers.close()
            self._timers.close()
        print(results.footer(record), f"wrote {output} after {record['seconds']:.0f} s", sep="\n")
        return not record["failed"]
