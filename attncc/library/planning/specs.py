"""What a plan knows of a tensor, and the strides that kernels are given."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from attncc.library.kernels.arguments import Strides

Shape = tuple[int, ...]
_Tensors = TypeVar("_Tensors", bound=NamedTuple)

_TILED = ("q", "k", "v", "out", "do")
"""The tensors that the copy engine reads."""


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
    return specs_of([x])[0]


def specs_of(tensors: Sequence[torch.Tensor | None]) -> list[SpecFields | None]:
    return [None if x is None else (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16) for x in tensors]


def as_specs(fields: Sequence[SpecFields | None]) -> list[Any]:
    return [spec and Spec(*spec) for spec in fields]


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


def _is_addressable(name: str, spec: Spec) -> bool:
    """Whether the kernels can read the tensor of this name where it lies."""
    steps = [stride for size, stride in zip(spec.shape, spec.strides, strict=True) if size > 1]
    if 0 in spec.shape or not steps:
        return True
    if name not in _TILED:
        return spec.strides[-1] == 1 or spec.shape[-1] == 1
    repeated_rows = spec.shape[2] > 1 and spec.strides[2] == 0
    return not (spec.misalignment or repeated_rows or steps[-1] != 1 or any(step % 8 for step in steps[:-1]))


def unaddressable(named: Mapping[str, Spec | None]) -> list[str]:
    return [name for name, spec in named.items() if spec and not _is_addressable(name, spec)]


def output_strides(q_strides: Sequence[int], shape: Sequence[int]) -> Shape:
    """Like q, the output has either its heads or its rows outermost."""
    _, heads, rows, dim = shape
    return (heads * rows * dim, *((dim, heads * dim) if q_strides[1] < q_strides[2] else (rows * dim, dim)), 1)


def _addressable_copy(name: str, x: torch.Tensor) -> torch.Tensor:
    """It keeps the order of heads and rows, which the outputs follow."""
    if name in _TILED and x.stride(1) < x.stride(2):
        return x.transpose(1, 2).clone(memory_format=torch.contiguous_format).transpose(1, 2)
    return x.clone(memory_format=torch.contiguous_format)


def with_copies(tensors: _Tensors, names: Sequence[str]) -> _Tensors:
    """A named tuple, with an addressable copy in each of its fields that `names` has."""
    fields = tensors._asdict()
    return tensors._replace(**{name: _addressable_copy(name, fields[name]) for name in names if name in fields})


def strides_for(shape: Sequence[int], strides: Sequence[int]) -> Strides:
    """A dimension of size 1 may have any stride. For a packed batch, that of the batch must be 0."""
    batch, head, row = strides[:3]
    row = row if shape[2] > 1 else 8 * cdiv(shape[-1], 8)
    return Strides(batch if shape[0] > 1 else 0, head if shape[1] > 1 else 0, row)


def contiguous_strides(shape: Sequence[int]) -> Strides:
    _, heads, rows, dim = shape
    return strides_for(shape, (heads * rows * dim, rows * dim, dim))


def types_of(captured: Sequence[Spec]) -> list[tuple[torch.dtype, Sequence[int]]]:
    """What the code of a mod depends on."""
    return [(spec.dtype, spec.shape) for spec in captured]


def layouts_of(captured: Sequence[Spec]) -> Shape:
    """What a mod is given at run time."""
    return tuple(number for spec in captured for number in (*spec.shape, *spec.strides))
