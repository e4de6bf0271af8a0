"""The kernels that the passes have made for one backward pass."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

from xdsl.dialects.builtin import ModuleOp

from attncc.abi import Source, evaluator, expression
from attncc.dialects import tile
from attncc.dialects.control import find
from attncc.driver.generated import Generated
from attncc.driver.lowering import Options
from attncc.errors import UnsupportedError
from attncc.frontend.trace import Trace
from attncc.passes.base import Remark
from attncc.passes.gradients.base import Job, job_of
from attncc.passes.gradients.buffers import Buffer, Buffers, Kind, grid_of
from attncc.passes.gradients.widen_steps import assumed_even

Observer = Callable[[str, ModuleOp], None]
"""Sees the module after each pass."""


@functools.cache
def host_function(sources: tuple[Source, ...]) -> Callable[[Sequence[object]], Sequence[int]]:
    """Integers as a function of the arguments, buffers included."""
    evaluate = evaluator(map(expression, sources))
    return lambda args: evaluate(args, (), None)


class Step:
    """One of a derivative's kernels."""

    def __init__(self, kernel: tile.KernelOp, generated: Generated):
        self.job: Job = job_of(kernel)
        self.generated, self.buffers = generated, Buffers(kernel).used_by(kernel)
        self.grid = host_function(grid_of(kernel))
        self.has_tape = any(buffer.kind == "tape" for buffer in self.buffers)
        self.reads_memory = any(find(kernel, cls) for cls in (tile.LoadOp, tile.LoadBoxOp))


class Derivative:
    """The kernels of one backward pass, in the order in which they run, and the forward kernel that goes with them."""

    def __init__(
        self,
        derive: Callable[[Observer | None], tuple[ModuleOp, list[Remark]]],
        trace: Trace,
        names: Sequence[str],
        options: Options,
        may_shrink: bool,
    ):
        self._derive, (module, self.remarks) = derive, derive(None)
        self.first_buffer, self.buffers = Buffers(module).first, Buffers(module).all
        self._module, self._even = module, host_function(assumed_even(module))
        names = [*names[: self.first_buffer], *(f"{buffer.kind} {buffer.index}" for buffer in self.buffers)]
        steps: list[Step] = []
        for kernel in find(module, tile.KernelOp):
            name, own = kernel.kind.data, replace(options, unbounded=())
            if (job := job_of(kernel)) != "forward":
                repeats = sum(step.job == job for step in steps)
                name += f"_{job}{repeats + 1 if repeats else ''}"
                own = replace(own, overlapping=(), may_shrink=may_shrink)
            steps.append(Step(kernel, Generated(kernel, name, trace, own, names)))
        self.forward = next(step for step in steps if step.job == "forward")
        self.count = next((step for step in steps if step.job == "count"), None)
        self.measure = next((step for step in steps if step.job == "measure"), None)
        self.steps = [step for step in steps if step not in (self.forward, self.count, self.measure)]
        self.used = defaultdict[Kind, list[Buffer]](list)
        """The buffers of each kind that the `steps` use."""
        for buffer in self.buffers:
            self.used[buffer.kind] += [buffer] if any(buffer in step.buffers for step in self.steps) else []
        self.repeats: dict[object, frozenset[int]] = {}
        """For each shape of launch that has been counted, the outputs of which some element is stored twice."""

    def holds_for(self, args: Sequence[Any]) -> bool:
        return all(integer % 2 == 0 for integer in self._even(args))

    @property
    def _backward_kernels(self) -> list[Generated]:
        return [step.generated for step in (self.count, self.measure, *self.steps) if step]

    def is_schedulable(self, assemble: bool) -> bool:
        """Compiles the kernels side by side, starting with those that may not be."""
        kernels = sorted(self._backward_kernels, key=lambda kernel: not kernel.has_matmuls)
        try:
            for kernel in kernels:
                kernel.start(assemble)
            for kernel in kernels:
                kernel.compiled(assemble)
        except UnsupportedError:
            return False
        return True

    @property
    def is_serialised(self) -> bool:
        """Whether ptxas has run so short of registers that it gave up on overlapping some kernel's matmuls."""
        return any(kernel.compiled(True).report.serialised for kernel in self._backward_kernels)

    def compiled_somehow(self, assemble: bool) -> Self:
        for kernel in self._backward_kernels:
            kernel.compiled_somehow(assemble)
        return self

    @property
    def text(self) -> str:
        return str(self._module)

    @functools.cached_property
    def ir(self) -> dict[str, str]:
        """All the kernels after each pass that makes them, by the name of the pass."""
        stages: dict[str, str] = {}
        self._derive(lambda name, module: stages.update({name: f"{module!s}\n"}))
        return stages
