"""Kernels with no matmul: compiled by Triton's back end, and launched or simulated like any of attncc's."""

from collections.abc import Callable, Sequence
from typing import Any

from triton.compiler.compiler import ASTSource

from attncc.driver.call import Call
from attncc.driver.compiled import CompiledKernel
from attncc.driver.kernel import Kernel
from attncc.driver.lowering import Options
from attncc.driver.stock import StockKernel
from attncc.errors import UnsupportedError
from attncc.frontend.trace import Trace
from attncc.schedule import Schedule


class _Unscheduled(Kernel):
    def __init__(self, fn: Callable[..., Any], warps: int, do_not_specialize: Sequence[str], starts_early: bool):
        super().__init__(fn, True, Schedule(), do_not_specialize=do_not_specialize)
        self.hints = {"num_warps": warps, "debug": True, "sanitize_overflow": False}  # to keep their assertions
        self.hints["launch_pdl"] = starts_early

    def _wrap(self, traced: Trace, source: ASTSource, call: Call, options: Options) -> StockKernel:
        reason = UnsupportedError("the kernel has no matmul to schedule")
        return StockKernel(traced, options, call.names, source, self.hints, reason)

    def _compile(self, compiled: CompiledKernel, call: Call, options: Options, assemble: bool) -> CompiledKernel:
        """There are no passes to refuse it, so its cubin can wait until that is needed."""
        return compiled


def unscheduled(
    warps: int, do_not_specialize: Sequence[str], starts_early: bool = False
) -> Callable[[Callable[..., Any]], Kernel]:
    """A kernel that `starts_early` is put on the SMs while the one before it still runs, and waits there."""
    return lambda fn: _Unscheduled(fn, warps, do_not_specialize, starts_early)
