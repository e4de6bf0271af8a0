"""`attncc.autotune`: try schedules and stock Triton at the first launch of each size, and keep the winner on disk."""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from tqdm.auto import tqdm
from triton.backends.nvidia.compiler import CUDAOptions
from triton.runtime.jit import KernelInterface

from attncc.driver.call import Call, Grid, target_for
from attncc.driver.compiled import CompiledKernel
from attncc.driver.kernel import Kernel
from attncc.driver.modelling import model
from attncc.driver.trials import Table, Trial
from attncc.errors import CompileError, LaunchError, ResourceError
from attncc.runtime import cache, checks, cuda, records, timing
from attncc.schedule import Schedule

_VARIATIONS = ({}, {"ping_pong": False}, {"softmax": "lazy"}, {"stages": 2}, {"diagonal_first": False})

_USUAL_HINTS = ((4, 2), (4, 3), (8, 2), (8, 3))
"""The warps and the stages with which stock Triton is tried, beside those of the launch."""


class _Clock:
    """Times launches on a GPU."""

    unit, times_stock_triton = "ms", True

    def __init__(self, device: torch.device):
        self.device = device

    @property
    def name(self) -> str:
        return cuda.device(self.device.index).name

    def time(self, kernels: Mapping[Schedule, CompiledKernel], call: Call, grid: Grid) -> dict[Schedule, float]:
        launches = {s: functools.partial(x.launcher, call.args, grid, self.device.index) for s, x in kernels.items()}
        with torch.cuda.device(self.device):
            return timing.race(launches, "burst", rounds=3)


class _ModelledClock(_Clock):
    """Stands in for the clock on CPU tensors. The cycle model replays roles, and stock Triton's kernels have none."""

    unit, times_stock_triton = "cycles", False

    @property
    def name(self) -> str:
        return f"the cycle model of {target_for(self.device).name}"

    def time(self, kernels: Mapping[Schedule, CompiledKernel], call: Call, grid: Grid) -> dict[Schedule, float]:
        return {schedule: float(model(compiled, call.args, grid).cycles) for schedule, compiled in kernels.items()}


class Autotuned(KernelInterface):
    """A kernel that picks its own schedule. `best` is the one that the latest launch used, and `table` says why."""

    def __init__(self, kernel: Kernel, schedules: Sequence[Schedule], key: Sequence[str]):
        self.fn, self.arg_names, self.schedules, self.key = kernel, kernel.arg_names, schedules, key
        self.best: Schedule | None = None
        self.table: Table | None = None
        self._tables: dict[Any, Table] = {}

    def compile(self, *args: Any, **kwargs: Any) -> CompiledKernel:
        return self.fn.compile(*args, **{"schedule": self.best, **kwargs})

    def run(self, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> CompiledKernel:
        if warmup or "schedule" in kwargs:
            return self.fn.run(*args, grid=grid, warmup=warmup, **kwargs)
        schedule = self.choose(self.fn.bind(args, kwargs), grid)
        return self.fn.run(*args, grid=grid, warmup=False, schedule=schedule, **kwargs)

    def choose(self, call: Call, grid: Any) -> Schedule:
        """The schedule for this launch. The first launch of a size has to try them all."""
        tensors = checks.tensors_in(call.args)
        device = checks.common_device(tensors, lambda: call.names)
        sizes = tuple(tuple((size - 1).bit_length() for size in tensor.shape) for tensor in tensors.values())
        facts = (sizes, repr(call.given_hints), self.fn.strict, *(call.bound[name] for name in self.key))
        problem = (device, target_for(device).name, *call.specialisation, *facts)
        if (table := self._tables.get(problem)) is None:
            table = self._tables[problem] = self._recall_or_tune(call, call.grid(grid), facts)
        self.table, self.best = table, table.best
        return table.best

    def _recall_or_tune(self, call: Call, grid: Grid, facts: Sequence[Any]) -> Table:
        """`facts` are all that the choice depends on, beside the kernel and the machine."""
        clock = _Clock(call.device) if call.device.type == "cuda" else _ModelledClock(call.device)
        key = cache.key_for("tuning", self.fn.traced(call).trace, self.schedules, clock.name, facts)
        if (record := cache.load(key)) is None:
            table = self._tune(call, grid, clock)
            cache.store(key, records.encode(table))
            print(table, file=sys.stderr)
            return table
        table = records.decode(Table, record)
        if table.best.stock and all(trial.time is None for trial in table.trials if not trial.schedule.stock):
            self._prepare(call, self.schedules[0], grid)  # stock Triton had no rival, and each process is warned of why
        return table

    def _prepare(self, call: Call, schedule: Schedule, grid: Grid) -> CompiledKernel:
        tensors, device = checks.tensors_in(call.args), call.device
        return self.fn.prepare(
            replace(call, schedule=schedule), target_for(device), tensors, device.type == "cuda", grid
        )

    def _stock_schedules(self, call: Call, clock: _Clock) -> list[Schedule]:
        """Stock Triton under the launch's own hints, and under the usual ones if it can be timed."""
        own = replace(self.schedules[0], stock="the autotuner has chosen it", stock_warps=None, stock_stages=None)
        if self.fn.strict or not clock.times_stock_triton:
            return [own]
        given = tuple(call.given_hints.get(name, getattr(CUDAOptions, name)) for name in ("num_warps", "num_stages"))
        others = (hints for hints in _USUAL_HINTS if hints != given)
        return [own, *(replace(own, stock_warps=warps, stock_stages=stages) for warps, stages in others)]

    def _candidate(self, call: Call, schedule: Schedule, grid: Grid, clock: _Clock) -> CompiledKernel | str:
        """The kernel under this schedule, or else why it is no candidate."""
        if not schedule.stock:
            try:
                compiled = self._prepare(call, schedule, grid)
            except ResourceError as error:
                return error.message
            return compiled if compiled.is_scheduled else f"it steps down, since {compiled.report.remarks[0].text}"
        if self.fn.strict:
            return "the kernel is strict"
        if not clock.times_stock_triton:
            return "the cycle model cannot time it"
        compiled = self._prepare(call, schedule, grid)
        try:
            compiled.prepare(assemble=True)
        except CompileError as error:  # Triton may fail under hints that the kernel's author never tried
            return error.message if isinstance(error, ResourceError) else f"Triton fails on it: {error.__cause__!r:.80}"
        return compiled

    def _tune(self, call: Call, grid: Grid, clock: _Clock) -> Table:
        """If there is no candidate, the first schedule is chosen, and its launch says what is wrong."""
        if call.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise LaunchError("a kernel cannot be tuned during graph capture", way_out="launch it once before")
        schedules = [*self.schedules, *self._stock_schedules(call, clock)]
        shown = tqdm(schedules, desc=f"tuning {self.fn.__name__}", unit="schedule", leave=False)
        found = {schedule: self._candidate(call, schedule, grid, clock) for schedule in shown}
        kernels = {schedule: x for schedule, x in found.items() if isinstance(x, CompiledKernel)}
        times = self._time(kernels, call, grid, clock) if len(kernels) > 1 and 0 not in grid else {}
        best = min(times, key=times.__getitem__) if times else next(iter(kernels), self.schedules[0])
        trials = tuple(Trial(s, times.get(s), x if isinstance(x, str) else None) for s, x in found.items())
        return Table(self.fn.__name__, clock.name, clock.unit, trials, best)

    def _time(
        self, kernels: Mapping[Schedule, CompiledKernel], call: Call, grid: Grid, clock: _Clock
    ) -> dict[Schedule, float]:
        """Run the candidates, and then restore what they have written."""
        tensors = checks.tensors_in(call.args)
        numbers = self.fn.accesses(call).written.union(*(compiled.written for compiled in kernels.values()))
        written = [tensors[number].untyped_storage() for number in numbers & tensors.keys()]
        saved = [storage.clone() for storage in written]
        try:
            return clock.time(kernels, call, grid)
        finally:
            for storage, contents in zip(written, saved, strict=True):
                storage.copy_(contents)


def autotune(schedules: Iterable[Schedule] | None = None, key: Sequence[str] = ()) -> Callable[[Kernel], Autotuned]:
    """Put above `@attncc.jit`. By default the candidates are the kernel's schedule and a few variations of it.

    Stock Triton is a candidate too, unless the kernel is strict or the tensors are on the CPU.
    A new choice is made when a tensor's shape moves to another power of 2, or an argument named in `key` changes.
    On CPU tensors the cycle model stands in for the clock.
    """

    def decorate(kernel: Kernel) -> Autotuned:
        if not isinstance(kernel, Kernel):
            raise CompileError(f"attncc.autotune needs an attncc.jit kernel, not {kernel!r}")
        if unknown := set(key) - set(kernel.arg_names):
            raise CompileError(f"`{kernel.__name__}` has no parameter named {', '.join(sorted(unknown))}")
        given = [replace(kernel.schedule, **change) for change in _VARIATIONS] if schedules is None else list(schedules)
        if not given or not all(isinstance(schedule, Schedule) for schedule in given):
            raise CompileError(f"attncc.autotune needs at least one attncc.Schedule, not {given!r}")
        return Autotuned(kernel, list(dict.fromkeys(given)), key)

    if callable(schedules):
        raise CompileError("attncc.autotune must be called", way_out="write @attncc.autotune()")
    return decorate
