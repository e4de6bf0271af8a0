"""What launches on a GPU have found out, which spares a later one Triton's binder and the search for its kernel."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from attncc.abi import Source
from attncc.driver.call import Call, Grid
from attncc.driver.compiled import CompiledKernel
from attncc.frontend.captures import Captures
from attncc.frontend.trace import flattened
from attncc.runtime import checks


class Warm:
    """For the launches whose arguments are of the same classes as those of one call."""

    def __init__(self, call: Call, written: frozenset[int], captures: Captures):
        self.captures, self.device, self._written = captures, call.device.index, written
        self._has_tuples = any(isinstance(value, tuple) for value in call.bound.values())
        tensors = checks.tensors_in(call.args)
        self._plain = [index for index, tensor in tensors.items() if tensor is call.args[index]]
        self._descriptors = [index for index in tensors if index not in self._plain]
        self._kernels: dict[tuple[tuple[int, ...], tuple[Source, ...]], CompiledKernel] = {}
        """By what classes do not tell: the arguments that overlap, and the integers that are too large."""

    def keep(self, kernels: Iterable[CompiledKernel]) -> None:
        for compiled in kernels:
            self._kernels[compiled.options.overlapping, compiled.options.unbounded] = compiled

    def args_of(self, values: Sequence[Any]) -> Sequence[Any]:
        """The arguments as a kernel numbers them, from the value of each parameter."""
        return list(flattened(values)) if self._has_tuples else values

    def tensors_in(self, args: Sequence[Any]) -> dict[int, torch.Tensor]:
        return {index: args[index] for index in self._plain} | {index: args[index].base for index in self._descriptors}

    def kernel_for(self, args: Sequence[Any], tensors: dict[int, torch.Tensor], grid: Grid) -> CompiledKernel | None:
        """The one that `Kernel.prepare` would give, if an earlier launch has needed it."""
        overlapping, unbounded = checks.overlapping(args, tensors, self._written), ()
        while (compiled := self._kernels.get((overlapping, unbounded))) is not None:
            if not (too_large := compiled.limits.exceeded_by(args, grid)):
                return compiled
            unbounded = (*unbounded, *too_large)
        return None
