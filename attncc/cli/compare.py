"""How far an output is from what it should be."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

_NEIGHBOURS = 4
"""One row's error is a noisy sample, so this many rows on each side stand in for it too."""

_MATMULS = ("mm", "bmm", "addmm", "baddbmm", "mv", "dot")


def _errors(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Equal infinities agree. A NaN on one side only is infinitely wrong."""
    actual, expected = actual.double(), expected.to(actual.device).double().reshape(actual.shape)
    agree = (actual == expected) | (actual.isnan() & expected.isnan())
    return torch.where(agree, 0, (actual - expected).abs()).nan_to_num(nan=torch.inf, posinf=torch.inf)


def max_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return _errors(actual, expected).max().item() if actual.numel() else 0.0


def epsilon_of(actual: torch.Tensor, inputs: Sequence[torch.dtype] = ()) -> float:
    """That of the narrowest type on the way to an output, or 0 for integers."""
    types = [dtype for dtype in (actual.dtype, *inputs) if dtype.is_floating_point]
    return max(torch.finfo(dtype).eps for dtype in types) if actual.is_floating_point() else 0.0


def tolerance(actual: torch.Tensor, expected: torch.Tensor, inputs: Sequence[torch.dtype] = ()) -> float:
    """Two units in the last place of the largest value. That tells whether two kernels compute the same thing."""
    largest = expected.double().nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0.0
    return 2 * epsilon_of(actual, inputs) * largest


class WorstRow(NamedTuple):
    """The row whose error comes nearest to its limit, or is furthest past it."""

    place: tuple[int, ...]
    error: float
    limit: float

    @property
    def is_right(self) -> bool:
        return self.error <= self.limit

    def __str__(self) -> str:
        return f"worst row {list(self.place)}, error {self.error:.3g}, limit {self.limit:.3g}"


def _with_neighbours(values: torch.Tensor) -> torch.Tensor:
    """The largest of the values around each, along the last dimension."""
    lines = values.reshape(-1, 1, values.shape[-1] if values.ndim else 1)
    return torch.nn.functional.max_pool1d(lines, 2 * _NEIGHBOURS + 1, 1, _NEIGHBOURS).view(values.shape)


def worst_row(
    actual: torch.Tensor,
    expected: torch.Tensor,
    epsilon: float,
    ulps: float,
    eager: torch.Tensor | None = None,
    statistic: bool = False,
) -> WorstRow:
    """Judge each row by itself, so that large rows cannot hide errors in small ones.

    A row may be off by `ulps` times `epsilon` of its largest value. Given what `eager` PyTorch makes of it in the same
    type, it may instead be off by twice as much as that, and by its own rounding; but never by more than the largest
    row could be. A `statistic` has one element for each row.
    """
    if not actual.numel():
        return WorstRow((), 0.0, 0.0)

    def by_row(x: torch.Tensor) -> torch.Tensor:
        return x if statistic or not x.ndim else x.amax(-1)

    errors = by_row(_errors(actual, expected))
    largest = by_row(expected.to(actual.device).double().reshape(actual.shape).nan_to_num(0, 0, 0).abs())
    if eager is None:
        limits = ulps * epsilon * (_with_neighbours(largest) if statistic else largest)
    else:
        eager_errors = _with_neighbours(by_row(_errors(eager.reshape(actual.shape), expected)).to(actual.device))
        limits = (2 * eager_errors + epsilon / 2 * largest).clamp(max=ulps * epsilon * largest.max())
    worst = torch.where(errors == 0, 0, errors / limits).argmax()
    place = tuple(int(index) for index in torch.unravel_index(worst, errors.shape))
    return WorstRow(place, errors[place].item(), limits[place].item())


def _rounded(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """To the precision of a type, but not to its range, since a kernel may scale."""
    if not x.is_floating_point() or torch.finfo(x.dtype).eps >= torch.finfo(dtype).eps:
        return x
    (mantissa, exponent), steps = torch.frexp(x), 2 / torch.finfo(dtype).eps
    return torch.ldexp((mantissa * steps).round() / steps, exponent)


class InEagerPrecision(TorchDispatchMode):
    """Makes a float64 reference as inexact as a model's eager attention, whose matmuls take and give narrow types."""

    def __init__(self, operands: torch.dtype, results: torch.dtype):
        super().__init__()
        self.operands, self.results = operands, results

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ not in _MATMULS:
            return func(*args, **kwargs or {})
        narrow = tree_map_only(torch.Tensor, lambda x: _rounded(x, self.operands), args)
        return _rounded(func(*narrow, **kwargs or {}), self.results)
