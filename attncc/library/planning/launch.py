"""A launch whose last arguments are fixed. Once warm, it skips the sorting of arguments into classes."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from attncc.driver.compiled import CompiledKernel
from attncc.driver.kernel import Kernel
from attncc.library.planning import rehearsal, routine
from attncc.runtime.checks import normal_grid
from attncc.schedule import Schedule

_by_class: dict[tuple[Kernel, Hashable], CompiledKernel] = {}
"""Generation has a new plan for each token. Its launches find their kernels here, without Triton's binder."""


def _flatten(values: Sequence[object], leaves: list[Any]) -> list[Any]:
    for value in values:
        if isinstance(value, tuple):
            _flatten(value, leaves)
        else:
            leaves.append(value)
    return leaves


class Launch:
    def __init__(self, kernel: Kernel, grid: Sequence[int], *fixed: Any, schedule: Schedule | None = None):
        self.kernel, self.grid, self.fixed = kernel, normal_grid(grid), fixed
        self.schedule = schedule
        self._leaves = _flatten(fixed, [])
        self._compiled: CompiledKernel | None = None

    @classmethod
    def on_one_axis(cls, kernel: Kernel, grid: Sequence[int], *fixed: Any) -> "Launch":
        """The kernel finds its place by `tiles.program`, from the grid in its scalars."""
        given = [x._replace(grid=tuple(grid)) if "grid" in getattr(x, "_fields", ()) else x for x in fixed]
        return cls(kernel, (math.prod(grid),), *given)

    def arguments(self, first: Sequence[object]) -> list[Any]:
        return _flatten(first, []) + self._leaves

    def __call__(self, device: torch.device, *args: object) -> None:
        """The tensors must have the same specs at every call, and the integers among the arguments their widths.

        A tensor that the kernel writes must share no memory with another.
        """
        if 0 in self.grid:
            return
        if rehearsal.is_under_way():
            self._start(device, args)
        elif device.type == "cuda":
            self._launch_on_gpu(device, args)
        else:
            self._run_kernel(args)

    def _launch_on_gpu(self, device: torch.device, args: Sequence[object]) -> None:
        compiled, leaves = self._compiled or _by_class.get(self._class_of(args)), self.arguments(args)
        if compiled is None or compiled.limits.exceeded_by(leaves, self.grid):
            self._compile_and_launch(device, args)
            routine.note_launch(None, leaves)
        else:
            self._compiled = compiled
            routine.note_launch(compiled.launcher(leaves, self.grid, device.index), leaves)

    def _compile_and_launch(self, device: torch.device, args: Sequence[object]) -> None:
        if self._start(device, args):
            rehearsal.rehearse()
        self._compiled = compiled = self._run_kernel(args)
        if not (compiled.options.unbounded or compiled.options.overlapping):  # other launches may have a faster one
            _by_class[self._class_of(args)] = compiled

    def _class_of(self, args: Sequence[object]) -> tuple[Kernel, Hashable]:
        _, key = self.kernel.classify(*args, *self.fixed, schedule=self.schedule)
        return self.kernel, key

    def _run_kernel(self, args: Sequence[object]) -> CompiledKernel:
        with torch.no_grad():  # the library's ops have backward passes of their own
            return self.kernel[self.grid](*args, *self.fixed, schedule=self.schedule)

    def _start(self, device: torch.device, args: Sequence[object]) -> bool:
        return self.kernel.start(device, *args, *self.fixed, schedule=self.schedule)
