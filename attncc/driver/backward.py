"""A launch that may be differentiated: its forward pass, which keeps records, and its backward pass."""

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from attncc.driver.call import Call, Grid, needs_cubin, target_for
from attncc.driver.compiled import CompiledKernel
from attncc.driver.derivative import Derivative
from attncc.driver.differentiable import Differentiable
from attncc.driver.generated import Generated
from attncc.driver.lowering import Options
from attncc.driver.mirrors import Spec
from attncc.driver.pullback import Pullback, slot_bytes
from attncc.errors import GradientError, UnsupportedError
from attncc.frontend import promises
from attncc.runtime import checks
from attncc.target import Target


class Forward(Protocol):
    """What this needs of a `Kernel`."""

    differentiable: dict[tuple[CompiledKernel, Options], Differentiable]

    def traced(self, call: Call, target: Target | None = None) -> CompiledKernel: ...

    def launch(self, call: Call, grid: Grid) -> CompiledKernel: ...

    def prepare(
        self, call: Call, target: Target, tensors: dict[int, Tensor], assemble: bool, grid: Sequence[int]
    ) -> CompiledKernel: ...


def _reason_to_step_down(generated: Generated, call: Call, assemble: bool) -> str | None:
    if call.schedule.stock:
        return call.schedule.stock
    try:
        promises.check_options(call.hints)
        return None if generated.has_matmuls and generated.compiled(assemble).is_scheduled else generated.reason
    except UnsupportedError as error:
        return error.message


class Launch:
    """`needs` are the numbers of the arguments whose tensors require a gradient."""

    def __init__(self, kernel: Forward, call: Call, grid: Grid, needs: frozenset[int], target: Target | None = None):
        self.kernel, self.call, self.grid = kernel, call, grid
        self.tensors, self.device = checks.tensors_in(call.args), call.device
        self.target = target or target_for(self.device)
        self.traced = kernel.traced(call, self.target)
        self.read, self.written = self.traced.accesses
        self.needs = needs & (self.read | self.written)
        self.outputs = [number for number in sorted(self.written) if self.tensors[number].is_floating_point()]

    @functools.cached_property
    def pullback(self) -> Pullback:
        """Raises `GradientError` for a kernel that attncc cannot read."""
        args, overlapping = self.call.args, checks.overlapping(self.call.args, self.tensors, self.written)
        options = Options(self.target, self.call.schedule, overlapping)
        while too_large := (origin := self._differentiable(options)).limits.exceeded_by(args, self.grid):
            options = replace(options, unbounded=(*options.unbounded, *too_large))
        specs = {i: Spec.of(args[i], tensor, i not in overlapping) for i, tensor in self.tensors.items()}
        numbers = [None if number in specs else arg for number, arg in enumerate(args)]
        return Pullback(origin, numbers, specs, self.grid, self.device, self.needs, self.read, self.written)

    def _differentiable(self, options: Options) -> Differentiable:
        if (key := (self.traced, options)) not in self.kernel.differentiable:
            self.kernel.differentiable[key] = Differentiable(self.traced, self.call.names, options)
        return self.kernel.differentiable[key]

    @functools.cached_property
    def derivative(self) -> Derivative | None:
        """That of all the outputs, if they have one. It needs whatever that of any of them does."""
        with contextlib.suppress(GradientError):
            return self.pullback.derivative(self.outputs)

    @property
    def record_bytes(self) -> int:
        """What each program saves for the backward pass."""
        return sum(map(slot_bytes, self.derivative.used["record"])) if self.derivative else 0

    def records_in(self, memory: Tensor | None) -> dict[int, Tensor]:
        """Nothing, unless the memory is of the size that this launch needs."""
        if memory is None or not self.derivative or not 0 < memory.numel() == self.record_bytes * math.prod(self.grid):
            return {}
        return self.pullback.split_records(self.derivative, memory)

    def forward(self, records: Tensor | None) -> CompiledKernel:
        """Run the forward pass, and save into `records`, which has `record_bytes` bytes for each program."""
        if not self.derivative or not (parts := self.records_in(records)):
            return self.kernel.launch(self.call, self.grid)
        generated, assemble = self.derivative.forward.generated, needs_cubin(self.device)
        reason = _reason_to_step_down(generated, self.call, assemble)
        # If there is one, the kernel as it was written raises the error, or warns of it.
        if reason and not self.kernel.prepare(self.call, self.target, self.tensors, assemble, self.grid).is_scheduled:
            generated.step_down(reason, self.call.hints)
        return self.pullback.forward(self.derivative, self.call.args, parts)

    def backward(self, records: Tensor | None, cotangents: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """The gradient of each of `needs`, which for a tensor that was written is that of its old contents.

        The call's arguments must hold the inputs as they were, and the outputs as the launch left them. Without
        `records`, the forward pass runs again.
        """
        of_reads, counts = self.pullback.backward(self.tensors, self.records_in(records), cotangents)
        gradients = {}
        for number in self.needs:
            gradient = of_reads[number].as_gradient() if number in of_reads else torch.zeros_like(self.tensors[number])
            if (kept := cotangents.get(number)) is not None:
                gradient = gradient + (kept.masked_fill(counts[number].elements() > 0, 0) if number in counts else kept)
            gradients[number] = gradient
        return gradients
