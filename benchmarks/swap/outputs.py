"""Checks what one launch leaves in its tensors against what another left there."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from attncc.cli.compare import epsilon_of

_LARGEST_ULPS, _NORM_ULPS = 4, 2
"""The limits of a difference, in units in the last place of the narrowest type that the kernel is given."""


class Difference(NamedTuple):
    """The worst over a launch's tensors."""

    largest: float
    """The largest difference, over the largest output."""
    norm: float
    """The norm of the differences, over that of the outputs. It shows errors that a few large rows would hide."""
    agrees: bool


def _same(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a == b) | (a.isnan() & b.isnan())


class Reference:
    """Every tensor of a launch before and after it ran, so that a stray write shows too."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], run: Callable[[], object], scratch: Sequence[str] = ()):
        self._tensors = {name: x for name, x in tensors.items() if name not in scratch}
        self._before = {name: x.clone() for name, x in self._tensors.items()}
        run()
        self._after = {name: x.clone() for name, x in self._tensors.items() if not _same(x, self._before[name]).all()}
        if not any(self._written(name).any() for name in self._after):
            raise ValueError("the reference wrote nothing but zeros, infinities and NaNs, so nothing can be checked")

    def _written(self, name: str) -> torch.Tensor:
        """The finite values that the reference wrote, and zeros elsewhere."""
        after = self._after[name]
        return torch.where(_same(after, self._before[name]), 0, after).double().nan_to_num(0, 0, 0)

    def restore(self) -> None:
        for name, x in self._tensors.items():
            if name in self._after or not _same(x, self._before[name]).all():
                x.copy_(self._before[name])

    def difference(self) -> Difference:
        """Of the tensors as they are now."""
        types, found = [x.dtype for x in self._tensors.values()], [Difference(0.0, 0.0, True)]
        for name, actual in self._tensors.items():
            expected = self._after.get(name, self._before[name])
            if (same := _same(actual, expected)).all():
                continue
            if name not in self._after:
                return Difference(torch.inf, torch.inf, False)
            errors = torch.where(same, 0, actual.double() - expected.double()).abs().nan_to_num(torch.inf, torch.inf)
            written, unit = self._written(name), epsilon_of(actual, types)
            largest, norm = (errors.max() / written.abs().max()).item(), (_norm(errors) / _norm(written)).item()
            found.append(Difference(largest, norm, largest <= _LARGEST_ULPS * unit and norm <= _NORM_ULPS * unit))
        return Difference(max(x.largest for x in found), max(x.norm for x in found), all(x.agrees for x in found))


def _norm(x: torch.Tensor) -> torch.Tensor:
    return x.square().sum().sqrt()
