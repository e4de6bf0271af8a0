"""Kernels with no matmul: compiled by Triton's back end, and launched or simulated like any of attncc's."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from attncc.abi import Binary
from attncc.emitter.backend import parameters_of
from attncc.errors import UnsupportedError
from attncc.frontend.trace import specialise, trace
from attncc.kernel import Call, Kernel, target_for
from attncc.lowering import Options
from attncc.runtime.launcher import Launcher
from attncc.schedule import Schedule
from attncc.stock import StockKernel


class _Compiled(StockKernel):
    @functools.cached_property
    def _launcher(self) -> Launcher:
        """Triton's own would need a C compiler."""
        about, parameters = self._stock.metadata, parameters_of(self._lowered.kernel, [])
        binary = Binary(about.name, self._options.target.capability, 32 * about.num_warps, about.shared, parameters)
        return Launcher(binary, self.cubin, self._names)


class _Unscheduled(Kernel):
    def __init__(self, fn: Callable[..., Any], warps: int, do_not_specialize: Sequence[str]):
        super().__init__(fn, True, Schedule(), do_not_specialize=do_not_specialize)
        self.hints = {"num_warps": warps}

    def _compile(self, call: Call, options: Options, assemble: bool) -> _Compiled:
        source = specialise(self, options.target, call.bound, call.specialisation)
        reason = UnsupportedError("the kernel has no matmul to schedule")
        return _Compiled(trace(source, options.target), options, call.names, source, self.hints, reason)

    def _run_stock(self, call: Call, grid: tuple[int, int, int], device: torch.device) -> None:
        self.prepare(call, target_for(device), {}, assemble=True)._launcher(call.args, grid, device.index)


def unscheduled(warps: int, do_not_specialize: Sequence[str]) -> Callable[[Callable[..., Any]], Kernel]:
    return lambda fn: _Unscheduled(fn, warps, do_not_specialize)
