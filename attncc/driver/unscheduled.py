"""Kernels with no matmul: compiled by Triton's back end, and launched or simulated like any of attncc's."""

from collections.abc import Callable, Sequence
from typing import Any

from attncc.driver.kernel import Call, Kernel
from attncc.driver.lowering import Options
from attncc.driver.stock import StockKernel
from attncc.errors import UnsupportedError
from attncc.frontend.trace import specialise, trace
from attncc.schedule import Schedule


class _Unscheduled(Kernel):
    def __init__(self, fn: Callable[..., Any], warps: int, do_not_specialize: Sequence[str]):
        super().__init__(fn, True, Schedule(), do_not_specialize=do_not_specialize)
        self.hints = {"num_warps": warps, "debug": True, "sanitize_overflow": False}  # to keep their assertions

    def _compile(self, call: Call, options: Options, assemble: bool) -> StockKernel:
        source = specialise(self, options.target, call.bound, call.specialisation)
        reason = UnsupportedError("the kernel has no matmul to schedule")
        return StockKernel(trace(source, options.target, call.debug), options, call.names, source, self.hints, reason)


def unscheduled(warps: int, do_not_specialize: Sequence[str]) -> Callable[[Callable[..., Any]], Kernel]:
    return lambda fn: _Unscheduled(fn, warps, do_not_specialize)
