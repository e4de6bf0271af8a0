"""A launch whose last arguments are fixed. Once warm, it skips the sorting of arguments into classes."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from attncc.kernel import Kernel
from attncc.runtime.checks import normal_grid
from attncc.runtime.launcher import Launcher


def _flatten(values: Sequence[Any], leaves: list[Any]) -> list[Any]:
    for value in values:
        if isinstance(value, tuple):
            _flatten(value, leaves)
        else:
            leaves.append(value)
    return leaves


class Launch:
    def __init__(self, kernel: Kernel, grid: Sequence[int], *fixed: Any):
        self.kernel, self.grid, self.fixed = kernel, normal_grid(grid), fixed
        self._leaves = _flatten(fixed, [])
        self._launchers: dict[Hashable, Launcher] = {}

    def arguments(self, first: Sequence[Any]) -> list[Any]:
        return _flatten(first, []) + self._leaves

    def __call__(self, device: torch.device, *args: Any, integers: Sequence[int] = ()) -> None:
        """The tensors must have the same specs at every call. `integers` are those among the arguments."""
        if 0 in self.grid:
            return
        widths = tuple([-(2**31) <= number < 2**31 for number in integers])
        if (launcher := self._launchers.get(widths)) is not None:
            launcher(self.arguments(args), self.grid, device.index)
            return
        compiled = self.kernel[self.grid](*args, *self.fixed)
        if device.type == "cuda":
            self._launchers[widths] = compiled._launcher
