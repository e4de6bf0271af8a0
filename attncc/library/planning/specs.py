"""What a plan knows of a tensor, and the strides that kernels are given."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from attncc.library.kernels.arguments import Strides

Shape = tuple[int, ...]


class Spec(NamedTuple):
    """All that a plan may know of a tensor."""

    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype
    device: torch.device
    misalignment: int


SpecFields = tuple[Sequence[int], Sequence[int], torch.dtype, torch.device, int]
"""A `Spec` as a plain tuple, which is quicker to make at every call."""


def spec_of(x: torch.Tensor | None) -> SpecFields | None:
    return None if x is None else (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16)


def as_specs(fields: Sequence[SpecFields | None]) -> list[Any]:
    return [spec and Spec(*spec) for spec in fields]


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


def is_addressable(name: str, spec: Spec) -> bool:
    """Whether the kernels can read the input of this name where it lies."""
    steps = [stride for size, stride in zip(spec.shape, spec.strides, strict=True) if size > 1]
    if 0 in spec.shape or not steps:
        return True
    if name not in ("q", "k", "v"):
        return spec.strides[-1] == 1 or spec.shape[-1] == 1
    repeated_rows = spec.shape[2] > 1 and spec.strides[2] == 0
    return not (spec.misalignment or repeated_rows or steps[-1] != 1 or any(step % 8 for step in steps[:-1]))


def output_strides(q_strides: Sequence[int], shape: Sequence[int]) -> Shape:
    """Like q, the output has either its heads or its rows outermost."""
    _, heads, rows, dim = shape
    return (heads * rows * dim, *((dim, heads * dim) if q_strides[1] < q_strides[2] else (rows * dim, dim)), 1)


def addressable_copy(name: str, x: torch.Tensor) -> torch.Tensor:
    """It keeps the order of heads and rows, which the outputs follow."""
    if name in ("q", "k", "v") and x.stride(1) < x.stride(2):
        return x.transpose(1, 2).clone(memory_format=torch.contiguous_format).transpose(1, 2)
    return x.clone(memory_format=torch.contiguous_format)


def strides_for(shape: Sequence[int], strides: Sequence[int]) -> Strides:
    """A dimension of size 1 may have any stride. For a packed batch, that of the batch must be 0."""
    usual = (0, 0, 8 * cdiv(shape[-1], 8))
    return Strides(*(stride if size > 1 else x for size, stride, x in zip(shape, strides, usual, strict=False)))


def contiguous_strides(shape: Sequence[int]) -> Strides:
    _, heads, rows, dim = shape
    return strides_for(shape, (heads * rows * dim, rows * dim, dim))


def types_of(captured: Sequence[Spec]) -> list[tuple[torch.dtype, Sequence[int]]]:
    """What the code of a mod depends on."""
    return [(spec.dtype, spec.shape) for spec in captured]


def layouts_of(captured: Sequence[Spec]) -> Shape:
    """What a mod is given at run time."""
    return tuple(number for spec in captured for number in (*spec.shape, *spec.strides))
