"""The two sides, stock Triton and attncc: how each compiles a launch, and how each runs it."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction

import attncc
from attncc.driver.lowering import kernel_of
from attncc.runtime.checks import normal_grid
from attncc.simulator import settings
from attncc.simulator.machine import simulate
from attncc.target import SM90
from swap import h100
from swap.launches import Launch

STOCK, OURS = "stock", "attncc"
SPECIALISED = "specialised"

_swapped: dict[int, attncc.Kernel] = {}


def swapped(function: JITFunction) -> attncc.Kernel:
    """The same kernel under `attncc.jit`. The table says why one steps down, so the warning is dropped."""
    warnings.simplefilter("ignore", attncc.StepDownWarning)
    if id(function) not in _swapped:  # two kernels with the same source compare equal
        _swapped[id(function)] = attncc.jit(function)
    return _swapped[id(function)]


def compile_stock(launch: Launch) -> Any:
    with h100.pretended():
        compiled: Any = launch.function.run(grid=launch.grid, warmup=True, **launch.arguments)
    if compiled.metadata.shared > SM90.shared_bytes:
        raise OutOfResources(compiled.metadata.shared, SM90.shared_bytes, "shared memory")
    return compiled


def compile_ours(launch: Launch) -> attncc.CompiledKernel:
    compiled = swapped(launch.function).compile(arch=SM90.name, grid=launch.grid, **launch.arguments)
    assert compiled.cubin  # a kernel that steps down is only assembled on demand
    return compiled


def verdict(report: attncc.Report) -> str:
    return SPECIALISED if report.specialised else f"steps down: {report.remarks[0].text}"


def traced(launch: Launch) -> attncc.CompiledKernel:
    kernel = swapped(launch.function)
    return kernel.traced(kernel.bind((), launch.arguments), SM90)


def simulate_unscheduled(launch: Launch) -> None:
    """Stands in for stock Triton on CPU tensors: the simulator runs the IR before any pass."""
    args = swapped(launch.function).bind((), launch.arguments).args
    simulate(kernel_of(traced(launch).imported), args, normal_grid(launch.grid), settings.current.get())


def runner(side: str, launch: Launch) -> Callable[[], object]:
    if side == STOCK and all(x.is_cpu for x in launch.tensors.values()):
        return functools.partial(simulate_unscheduled, launch)
    function = launch.function if side == STOCK else swapped(launch.function)
    return functools.partial(function.run, grid=launch.grid, warmup=False, **launch.arguments)
