"""A launch's arguments, and the device that they put it on."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from triton import knobs

from attncc.dialects.types import DescriptorType, element_bytes
from attncc.driver.compiled import CompiledKernel
from attncc.errors import LaunchError
from attncc.frontend.trace import flattened
from attncc.runtime import checks, cuda
from attncc.schedule import Schedule
from attncc.simulator import settings
from attncc.simulator.machine import parameter_values, simulate
from attncc.target import OLDEST, Target, target_of

Grid = tuple[int, int, int]


@dataclass(frozen=True)
class Call:
    """A launch's arguments, bound to the kernel's parameters."""

    bound: dict[str, Any]
    specialisation: list[Any]
    given_hints: dict[str, Any]
    schedule: Schedule
    args: Sequence[Any]
    """In order, with tuples flattened."""

    @property
    def names(self) -> list[str]:
        return [name for name, value in self.bound.items() for _ in flattened([value])]

    @property
    def hints(self) -> dict[str, Any]:
        """Triton's launch options. A schedule that asks for stock Triton may override those that were given."""
        return self.given_hints | self.schedule.stock_hints

    @property
    def debug(self) -> bool:
        return bool(self.hints.get("debug") or knobs.runtime.debug)

    @property
    def device(self) -> torch.device:
        return checks.common_device(checks.tensors_in(self.args), lambda: self.names)

    def grid(self, grid: Any) -> Grid:
        return checks.normal_grid(grid(self.bound) if callable(grid) else grid)


def target_for(device: torch.device) -> Target:
    if device.type == "cpu":
        return settings.current.get().target
    gpu = cuda.device(device.index)
    if gpu.capability < OLDEST:
        message = f"{gpu.name} is an sm{gpu.capability} GPU, and attncc needs sm{OLDEST} or later"
        raise LaunchError(message, way_out="pass CPU tensors to use the simulator, or use PyTorch's attention")
    return target_of(gpu.capability)


class Machine(NamedTuple):
    target: Target
    sms: int


@functools.cache
def _gpu(device: torch.device) -> Machine | None:
    return None if device.type == "cpu" else Machine(target_for(device), cuda.device(device.index).sms)


def machine_of(device: torch.device) -> Machine:
    """A GPU stays as it is, but the simulator has settings."""
    return _gpu(device) or Machine(target_for(device), settings.current.get().sms)


class Simulated(NamedTuple):
    """A launch on CPU tensors."""

    compiled: CompiledKernel
    args: Sequence[Any]
    grid: Grid


_noting: ContextVar[tuple[list[Simulated], bool] | None] = ContextVar("noting", default=None)


@contextlib.contextmanager
def noting_launches(run: bool) -> Iterator[list[Simulated]]:
    """Gives the launches that the block makes on CPU tensors. Unless they `run`, they are only compiled."""
    launches: list[Simulated] = []
    token = _noting.set((launches, run))
    try:
        yield launches
    finally:
        _noting.reset(token)


def needs_cubin(device: torch.device) -> bool:
    """Only the back end knows for sure whether a kernel fits. So launches that are noted ask it too, as a GPU's do."""
    return device.type == "cuda" or _noting.get() is not None


def run_in_simulator(compiled: CompiledKernel, args: Sequence[Any], names: Sequence[str], grid: Grid) -> None:
    launches, runs = _noting.get() or ([], True)
    launches.append(Simulated(compiled, args, grid))
    if not runs:
        return
    kernel = compiled.lowered.kernel
    for parameter, value in zip(kernel.body.block.args, parameter_values(kernel, args, grid, None), strict=True):
        if isinstance(parameter.type, DescriptorType):
            name, (base, sizes, strides, _) = names[int(kernel.source(parameter)[1])], value
            checks.check_descriptor(name, base, sizes, strides, element_bytes(parameter))
    simulate(kernel, args, grid, settings.current.get())
