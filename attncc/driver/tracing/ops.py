"""The custom ops behind a traced launch, which are all that PyTorch's compilers see of it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.node import has_side_effect

from attncc.driver.tracing.launches import TracedLaunch, Values, named

_TAGS = (torch.Tag.needs_exact_strides,)
"""A kernel is told its strides as numbers, or assumes them, so Inductor must not choose others."""


def _split(traced: TracedLaunch, tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The tensors that are only read, and those that are written. An op must declare which it writes."""
    return [x for i, x in enumerate(tensors) if i not in traced.written], [tensors[i] for i in traced.written]


def _join(traced: TracedLaunch, read: Sequence[Tensor], written: Sequence[Tensor]) -> list[Tensor]:
    tensors = list(read)
    for index, tensor in zip(traced.written, written, strict=True):
        tensors.insert(index, tensor)
    return tensors


@torch.library.custom_op("attncc::launch", mutates_args=["written"], tags=_TAGS)
def _launch(
    name: str, read: Sequence[Tensor], written: Sequence[Tensor], integers: Sequence[int], floats: Sequence[float]
) -> None:
    traced = named(name)
    traced.run(Values(_join(traced, read, written), integers, floats))


@has_side_effect
def launch(name: str, tensors: Sequence[Tensor], integers: Sequence[int], floats: Sequence[float]) -> None:
    """What Dynamo's graph calls."""
    traced = named(name)
    _launch(name, *_split(traced, tensors), integers, floats)
