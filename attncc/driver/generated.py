"""Compile and launch the kernels that passes have made. They have no source of their own, only IR."""

import functools
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp, StringAttr

from attncc.dialects import tile
from attncc.dialects.control import find
from attncc.dialects.syntax import source_line
from attncc.dialects.types import shape_of
from attncc.driver.call import Grid, needs_cubin, run_in_simulator
from attncc.driver.compiled import Built, CompiledKernel
from attncc.driver.lowering import IMPORTED, Lowered, Options, kernel_of
from attncc.driver.report import Report
from attncc.driver.stock import assemble_within_limits, other_gpu
from attncc.emitter.backend import Job, plain_job
from attncc.errors import StepDownWarning, UnsupportedError, diagnostic
from attncc.frontend.trace import Trace
from attncc.passes.base import Remark
from attncc.passes.canonical.hoist_descriptors import hoist_if_possible
from attncc.passes.gradients.base import job_of

_ELEMENTS_A_WARP = 2048
"""Of the largest tile of a kernel that is not scheduled, which gets 4 or 8 warps."""


class GeneratedKernel(CompiledKernel):
    """`trace` is that of the user's kernel, which has the lines that this one's ops name."""

    def __init__(self, module: ModuleOp, trace: Trace, options: Options, parameters: Sequence[str]):
        super().__init__(kernel_of(module).kind.data, trace, options, parameters)
        self.imported = module

    @property
    def _identity(self) -> tuple[object, ...]:
        return *super()._identity, str(self.imported)


class PlainKernel(GeneratedKernel):
    """One that is not scheduled, for this `reason`. Triton's own passes compile it, and `gluon` is plain Triton."""

    is_scheduled = False

    def __init__(self, like: GeneratedKernel, reason: str, hints: Mapping[str, Any]):
        super().__init__(like.imported, like.trace, like.options, like._parameters)
        largest = max(math.prod(shape_of(result)) for op in self.imported.walk() for result in op.results)
        warps = min(max(largest // _ELEMENTS_A_WARP, 4), 8)
        usual = {"num_warps": warps, "num_stages": 1} if job_of(kernel_of(self.imported)) != "forward" else {}
        self._reason, self._hints = reason, {**usual, **hints}

    @property
    def report(self) -> Report:
        remark = Remark("driver", None, False, self._reason)
        return Report(self.name, self.options.target.name, "none", (), (), 0, 0, False, (remark,))

    @functools.cached_property
    def ir(self) -> dict[str, str]:
        return {IMPORTED: f"{self.imported!s}\n"}

    @functools.cached_property
    def lowered(self) -> Lowered:
        kernel = kernel_of(self.imported.clone())
        if self.options.target.is_scheduled:  # elsewhere descriptors become pointers
            hoist_if_possible(kernel)
        return Lowered(kernel, self.options, [])

    @property
    def _identity(self) -> tuple[object, ...]:
        return *super()._identity, self._hints

    def _job(self, **changes: Any) -> Job:
        """Triton's ptxas miscompiles some backward steps that have asynchronous matmuls, which then fault."""
        kernel = self.lowered.kernel
        return plain_job(kernel, self.options.target, self._hints | changes, asynchronous=job_of(kernel) == "forward")

    def _build(self) -> Built:
        assembly = assemble_within_limits(self.options.target, self._assemble, self._job, self._hints)
        return Built(assembly.gluon, assembly.ptx, assembly.cubin, assembly.binary, self.report, self.options.reserve)


class Generated:
    """A generated kernel with all its compiled forms. One with matmuls is scheduled, or else steps down and warns."""

    def __init__(self, kernel: tile.KernelOp, name: str, trace: Trace, options: Options, names: Sequence[str]):
        self.kernel, self.names = kernel.clone(), names
        self.kernel.kind = StringAttr(name)
        self._module, self._trace, self._options = ModuleOp([self.kernel]), trace, options
        self._begun: dict[tuple[Options, bool], GeneratedKernel] = {}
        self._ready: dict[tuple[Options, bool], GeneratedKernel] = {}
        self.has_matmuls = bool(find(kernel, tile.DotOp))
        self._hints: Mapping[str, Any] | None = None if self.has_matmuls else {}
        """Triton's options, if the kernel is not to be scheduled."""
        self.reason = "it has no matmul to schedule"
        if not options.target.is_scheduled:
            self.step_down(other_gpu(options.target).message, {})

    def step_down(self, reason: str, hints: Mapping[str, Any]) -> None:
        if hints != self._hints:
            self.reason, self._hints = reason, hints
            self._begun.clear()
            self._ready.clear()

    def _begin(self, options: Options, assemble: bool) -> GeneratedKernel:
        if (options, assemble) not in self._begun:
            compiled = GeneratedKernel(self._module, self._trace, options, self.names)
            compiled = self._begun[options, assemble] = (
                compiled if self._hints is None else PlainKernel(compiled, self.reason, self._hints)
            )
            if assemble:
                compiled.start()
        return self._begun[options, assemble]

    def start(self, assemble: bool) -> None:
        """Leave the back end running, so that several kernels compile side by side."""
        self._begin(self._options, assemble)

    def compiled(self, assemble: bool, options: Options | None = None) -> GeneratedKernel:
        """Raises `UnsupportedError` if the kernel should be scheduled, and cannot be."""
        key = options or self._options, assemble
        if key not in self._ready:
            (compiled := self._begin(*key)).prepare(assemble)
            self._ready[key] = compiled
        return self._ready[key]

    def compiled_somehow(self, assemble: bool, options: Options | None = None) -> GeneratedKernel:
        try:
            return self.compiled(assemble, options)
        except UnsupportedError as error:
            if self._hints is not None:
                raise
            message = f"`{self.kernel.kind.data}` steps down to stock Triton: {error.message}"
            where = error.where or source_line(self.kernel)
            warnings.warn(diagnostic("warning", message, where, error.way_out), StepDownWarning, stacklevel=2)
            self.step_down(error.message, {})
            return self.compiled(assemble, options)

    def launch(self, args: Sequence[Any], grid: Grid, device: torch.device) -> GeneratedKernel:
        assemble, options = needs_cubin(device), self._options
        while too_large := (compiled := self.compiled_somehow(assemble, options)).limits.exceeded_by(args, grid):
            options = replace(options, unbounded=(*options.unbounded, *too_large))
        if device.type == "cuda":
            compiled.launcher(args, grid, device.index)
        else:
            run_in_simulator(compiled, args, self.names, grid)
        return compiled
