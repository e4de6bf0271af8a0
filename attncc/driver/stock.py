"""The last step down: a kernel that attncc cannot or should not specialise, compiled by Triton's own passes."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from triton.backends.nvidia.compiler import CUDAOptions
from triton.compiler.compiler import ASTSource
from triton.runtime.errors import OutOfResources

from attncc.dialects import tile
from attncc.dialects.control import find
from attncc.driver.compiled import Built, CompiledKernel
from attncc.driver.lowering import IMPORTED, Lowered, Options, kernel_of
from attncc.driver.report import Report
from attncc.emitter.backend import Assembly, Job, stock_job
from attncc.errors import ResourceError, StepDownWarning, UnsupportedError
from attncc.frontend.trace import Trace, definition_line
from attncc.passes.base import Remark
from attncc.passes.grid.forecast_loss import ForecastLossPass
from attncc.target import TARGETS, Target


class TooBigError(ResourceError, OutOfResources):
    """`triton.autotune` skips a configuration that raises Triton's own error."""


def expected_loss(scheduled: CompiledKernel, assembled: bool) -> UnsupportedError | None:
    """Why stock Triton would be faster, if the passes can tell, and if it is as safe.

    It is not for a kernel that makes descriptors: under Triton, one of length 0 can end in an illegal instruction.
    """
    remarks = scheduled.report.remarks if assembled else scheduled.lowered.remarks
    forecast = next((remark for remark in remarks if remark.origin == ForecastLossPass.name), None)
    if forecast is None or find(scheduled.imported, tile.DescribeOp):
        return None
    return UnsupportedError(forecast.text, forecast.where, "use smaller tiles, or `strict=True` to schedule it anyway")


def other_gpu(target: Target) -> UnsupportedError:
    return UnsupportedError(f"attncc has schedules for {' and '.join(TARGETS)}, and none for {target.name}")


@functools.cache
def warn_of_other_gpu(target: Target) -> None:
    message = f"{other_gpu(target).message}: its kernels run on stock Triton there, which is slower"
    warnings.warn(message, StepDownWarning, stacklevel=2)


def assemble_within_limits(target: Target, job: Job, retry: Callable[..., Job], hints: Mapping[str, Any]) -> Assembly:
    """A kernel's stages were not chosen for a GPU without a schedule. So there it gets fewer, until it fits."""
    if not target.is_scheduled:
        for fewer in range(hints.get("num_stages", CUDAOptions.num_stages) - 1, 0, -1):
            with contextlib.suppress(ResourceError):
                return job()
            job = retry(num_stages=fewer)
    return job()


class StockKernel(CompiledKernel):
    """It has no roles and no Gluon, and the simulator runs it as it was imported.

    It is cached and launched like any other, since Triton's launcher would need a C compiler.
    """

    is_scheduled = False

    def __init__(
        self,
        trace: Trace,
        options: Options,
        parameters: Sequence[str],
        source: ASTSource,
        hints: Mapping[str, Any],
        reason: UnsupportedError,
    ):
        super().__init__(source.fn.__name__, trace, options, parameters)
        self._source, self._hints, self._reason = source, dict(hints), reason
        self._siblings: dict[str, StockKernel] = {repr(self._hints): self}

    def with_hints(self, hints: Mapping[str, Any]) -> "StockKernel":
        """The same kernel under other launch options of Triton's, such as `num_warps`."""
        if (key := repr(dict(hints))) not in self._siblings:
            self._siblings[key] = StockKernel(
                self.trace, self.options, self._parameters, self._source, hints, self._reason
            )
        return self._siblings[key]

    @property
    def gluon(self) -> str:
        raise self._reason

    @property
    def report(self) -> Report:
        remark = Remark("driver", self._reason.where, False, self._reason.message)
        return Report(self.name, self.options.target.name, "none", (), (), 0, 0, False, (remark,))

    @functools.cached_property
    def ir(self) -> dict[str, str]:
        return {IMPORTED: f"{self.imported!s}\n"}

    @functools.cached_property
    def lowered(self) -> Lowered:
        return Lowered(kernel_of(self.imported), self.options, [])

    @functools.cached_property
    def written(self) -> frozenset[int]:
        return frozenset()  # nothing is reordered, so overlaps do not matter

    @property
    def _identity(self) -> tuple[object, ...]:
        """The source too, since under `debug` it has checks for overflow that the trace leaves out."""
        return *super()._identity, self._source.hash(), self._hints

    def _job(self, **changes: Any) -> Job:
        return stock_job(self._source, self.trace, self.options.target, self._hints | changes)

    def _build(self) -> Built:
        try:
            assembly = assemble_within_limits(self.options.target, self._assemble, self._job, self._hints)
        except ResourceError as error:
            raise TooBigError(error.message, definition_line(self._source.fn), error.way_out) from None
        return Built("", assembly.ptx, assembly.cubin, assembly.binary, self.report, self.options.reserve)
