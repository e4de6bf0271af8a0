"""How far an output is from what it should be."""

from collections.abc import Sequence

import torch


def max_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Equal infinities agree. A NaN on one side only is infinitely wrong."""
    actual, expected = actual.double(), expected.to(actual.device).double().reshape(actual.shape)
    agree = (actual == expected) | (actual.isnan() & expected.isnan())
    errors = torch.where(agree, 0, (actual - expected).abs()).nan_to_num(nan=torch.inf, posinf=torch.inf)
    return errors.max().item() if errors.numel() else 0.0


def tolerance(actual: torch.Tensor, expected: torch.Tensor, inputs: Sequence[torch.dtype] = ()) -> float:
    """Two units in the last place of the largest value, in the narrowest type on the way to it."""
    types = [dtype for dtype in (actual.dtype, *inputs) if dtype.is_floating_point]
    if not actual.is_floating_point() or not expected.numel():
        return 0.0
    largest = expected.double().nan_to_num(0, 0, 0).abs().max().item()
    return 2 * max(torch.finfo(dtype).eps for dtype in types) * largest
