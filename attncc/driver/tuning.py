"""`attncc.autotune`: try schedules at the first launch of each size, and keep the winner on disk."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
from tqdm.auto import tqdm
from triton.runtime.jit import KernelInterface

from attncc.driver.call import Call, target_for
from attncc.driver.compiled import CompiledKernel
from attncc.driver.kernel import Kernel
from attncc.driver.modelling import model
from attncc.driver.stock import StockKernel
from attncc.errors import CompileError, LaunchError, ResourceError
from attncc.frontend.trace import specialise, trace
from attncc.runtime import cache, checks, cuda, timing
from attncc.schedule import Schedule

_VARIATIONS = ({}, {"ping_pong": False}, {"softmax": "lazy"}, {"stages": 2}, {"diagonal_first": False})


class Autotuned(KernelInterface):
    """A kernel that picks its own schedule. `best` is the one that the latest launch used."""

    def __init__(self, kernel: Kernel, schedules: Sequence[Schedule], key: Sequence[str]):
        self.fn, self.arg_names, self.schedules, self.key = kernel, kernel.arg_names, schedules, key
        self.best: Schedule | None = None
        self._chosen: dict[Any, Schedule] = {}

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
        problem = (device, sizes, *call.specialisation, *(call.bound[name] for name in self.key))
        if problem not in self._chosen:
            machine = cuda.device(device.index).name if device.type == "cuda" else "the cycle model"
            source = trace(specialise(self.fn, target := target_for(device), call.bound, call.specialisation), target)
            key = cache.key_for(source, self.schedules, machine, sizes, [call.bound[name] for name in self.key])
            if (record := cache.load(key)) is None:
                record = asdict(self._tune(call, call.grid(grid), device))
                cache.store(key, record)
            self._chosen[problem] = Schedule(**record)
        self.best = self._chosen[problem]
        return self.best

    def _candidates(self, call: Call, grid: Sequence[int], device: torch.device) -> dict[Schedule, CompiledKernel]:
        """The schedules that fit. If none does, the first one's error is the one to show."""
        found, tensors = {}, checks.tensors_in(call.args)
        for schedule in tqdm(self.schedules, desc=f"tuning {self.fn.__name__}", unit="schedule", leave=False):
            try:
                compiled = self.fn.prepare(
                    replace(call, schedule=schedule), target_for(device), tensors, device.type == "cuda", grid
                )
            except ResourceError:
                continue
            if not isinstance(compiled, StockKernel):
                found[schedule] = compiled
        return found

    def _tune(self, call: Call, grid: tuple[int, int, int], device: torch.device) -> Schedule:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise LaunchError("a kernel cannot be tuned during graph capture", way_out="launch it once before")
        candidates, tensors = self._candidates(call, grid, device), checks.tensors_in(call.args)
        if len(candidates) < 2 or 0 in grid:
            return next(iter(candidates), self.schedules[0])
        written = [
            tensors[index].untyped_storage() for index in next(iter(candidates.values())).written & tensors.keys()
        ]
        saved = [storage.clone() for storage in written]
        try:
            if device.type == "cpu":
                costs = {s: model(compiled, call.args, grid).cycles for s, compiled in candidates.items()}
            else:
                launches = {
                    s: functools.partial(c.launcher, call.args, grid, device.index) for s, c in candidates.items()
                }
                with torch.cuda.device(device):
                    costs = timing.race(launches, "burst", rounds=3)
        finally:
            for storage, contents in zip(written, saved, strict=True):
                storage.copy_(contents)
        return min(costs, key=costs.__getitem__)


def autotune(schedules: Iterable[Schedule] | None = None, key: Sequence[str] = ()) -> Callable[[Kernel], Autotuned]:
    """Put above `@attncc.jit`. By default the candidates are the kernel's schedule and a few variations of it.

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
