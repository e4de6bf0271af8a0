"""A launch whose last arguments are fixed. Once warm, it skips the sorting of arguments into classes."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from attncc.driver.compiled import CompiledKernel
from attncc.driver.kernel import Kernel
from attncc.library.planning import rehearsal
from attncc.runtime.checks import normal_grid
from attncc.schedule import Schedule

_NUMBERS = (int, float, bool)


def _flatten(values: Sequence[object], leaves: list[Any]) -> list[Any]:
    for value in values:
        if isinstance(value, tuple):
            _flatten(value, leaves)
        else:
            leaves.append(value)
    return leaves


def _identities(leaves: Sequence[Any]) -> list[Hashable]:
    """All that can differ between the calls of a `Launch`. A number is spelt, since 0.0 and -0.0 are equal."""
    return [repr(x) if type(x) in _NUMBERS else x.data_ptr() for x in leaves if x is not None]


class Launch:
    def __init__(self, kernel: Kernel, grid: Sequence[int], *fixed: Any, schedule: Schedule | None = None):
        self.kernel, self.grid, self.fixed = kernel, normal_grid(grid), fixed
        self.schedule = schedule
        self._leaves = _flatten(fixed, [])
        self._warm: CompiledKernel | None = None

    @classmethod
    def on_one_axis(cls, kernel: Kernel, grid: Sequence[int], *fixed: Any) -> "Launch":
        """The kernel finds its place by `tiles.program`, from the grid in its scalars."""
        given = [x._replace(grid=tuple(grid)) if "grid" in getattr(x, "_fields", ()) else x for x in fixed]
        return cls(kernel, (math.prod(grid),), *given)

    def arguments(self, first: Sequence[object]) -> list[Any]:
        return _flatten(first, []) + self._leaves

    def __call__(self, device: torch.device, *args: object, integers: Sequence[int] = ()) -> None:
        """The tensors must have the same specs at every call, and the `integers` among the arguments their widths."""
        if 0 in self.grid:
            return
        if rehearsal.is_under_way():
            self._start(device, args)
            return
        if (warm := self._warm) is not None:
            leaves = _flatten(args, [])
            every = leaves + self._leaves
            if not integers or not warm.limits.exceeded_by(every, self.grid):
                warm.launcher(every, self.grid, device.index, (self, *_identities(leaves)))
                return
        if device.type == "cuda" and self._start(device, args):
            rehearsal.rehearse()
        with torch.no_grad():  # the library's ops have backward passes of their own
            compiled = self.kernel[self.grid](*args, *self.fixed, schedule=self.schedule)
        if device.type == "cuda":
            self._warm = compiled

    def _start(self, device: torch.device, args: Sequence[object]) -> bool:
        return self.kernel.start(device, *args, *self.fixed, schedule=self.schedule)
