"""Kernels with nothing to gain from roles: compiled by Triton's back end, and launched or simulated as usual."""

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
    def __init__(self, fn: Callable[..., Any], do_not_specialize: Sequence[str], hints: dict[str, Any]):
        super().__init__(fn, True, Schedule(), do_not_specialize=do_not_specialize)
        self.hints = hints | {"debug": True, "sanitize_overflow": False}  # to keep their assertions

    def _wrap(self, traced: Trace, source: ASTSource, call: Call, options: Options) -> StockKernel:
        reason = UnsupportedError("the kernel is not to be scheduled")
        return StockKernel(traced, options, call.names, source, self.hints, reason)

    def _compile(self, compiled: CompiledKernel, call: Call, options: Options, assemble: bool) -> CompiledKernel:
        """There are no passes to refuse it, so its cubin can wait until that is needed."""
        return compiled


def unscheduled(
    warps: int, do_not_specialize: Sequence[str], starts_early: bool = False, stages: int = 3
) -> Callable[[Callable[..., Any]], Kernel]:
    """A kernel that `starts_early` is put on the SMs while the one before it still runs, and waits there."""
    hints = {"num_warps": warps, "num_stages": stages, "launch_pdl": starts_early}
    return lambda fn: _Unscheduled(fn, do_not_specialize, hints)
