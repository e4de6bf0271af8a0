"""What is checked before anything is launched, on the GPU or in the simulator."""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from attncc.errors import LaunchError

LONGEST_AXIS = 2**16 - 1
"""Of the second and third axes of CUDA's grid, which bound a kernel that has no queue."""

_MAX_PROGRAMS = 2**31 - 2**16
"""Tickets are 32-bit, and run past the last program by the number of CTAs."""


def normal_grid(grid: Any) -> tuple[int, int, int]:
    try:
        x, y, z = (*map(operator.index, grid), *(1,) * (3 - len(grid)))
    except (TypeError, ValueError):
        raise LaunchError(f"the grid must be a tuple of up to three integers, not {grid!r}") from None
    if min(x, y, z) < 0 or x * y * z > _MAX_PROGRAMS:
        raise LaunchError(f"the grid {grid!r} must have no negative size, and at most {_MAX_PROGRAMS} programs")
    return x, y, z


def tensors_in(args: Sequence[Any]) -> dict[int, torch.Tensor]:
    """The tensor behind each argument that has one, by the argument's number."""
    found = {}
    for index, arg in enumerate(args):
        tensor = tensor_behind(arg)
        if isinstance(tensor, torch.Tensor):
            found[index] = tensor
    return found


def common_device(tensors: dict[int, torch.Tensor], names: Callable[[], Sequence[str]]) -> torch.device:
    devices = {tensor.device for tensor in tensors.values()}
    if len(devices) == 1 and (device := devices.pop()).type in ("cuda", "cpu"):
        return device
    places = ", ".join(f"`{names()[index]}` on {tensor.device}" for index, tensor in tensors.items()) or "none is given"
    raise LaunchError(f"the tensors must all be on one CUDA device, or all on the CPU: {places}")


def _extent(arg: Any, tensor: torch.Tensor) -> tuple[int, int]:
    sizes, strides = (tensor.shape, tensor.stride()) if arg is tensor else (arg.shape, arg.strides)
    length = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + length * tensor.element_size()


def overlapping(args: Sequence[Any], tensors: dict[int, torch.Tensor], written: Collection[int]) -> tuple[int, ...]:
    """The arguments that are written and share memory with another, and those others."""
    storages = [tensor.untyped_storage().data_ptr() for tensor in tensors.values()]
    found: set[int] = set()
    for first, storage in zip(tensors, storages, strict=True):
        if first in written and storages.count(storage) > 1:
            start, end = _extent(args[first], tensors[first])
            for second, other in zip(tensors, storages, strict=True):
                if second != first and other == storage:
                    other_start, other_end = _extent(args[second], tensors[second])
                    if start < other_end and other_start < end:
                        found |= {first, second}
    return tuple(sorted(found))


def tensor_behind(arg: Any) -> torch.Tensor:
    """An argument may wrap its tensor, as a descriptor and `triton.reinterpret` do."""
    return getattr(arg, "base", arg)


def check_descriptor(
    name: str, base: torch.Tensor, sizes: Sequence[int], strides: Sequence[int], itemsize: int
) -> None:
    """The copy engine's limits. The kernel may take the tensor's bytes as elements of another size."""
    way_out = f"pass a copy of `{name}` made with .contiguous(), padded to rows of a multiple of 16 bytes"
    if base.data_ptr() % 16:
        raise LaunchError(f"`{name}` starts {base.data_ptr() % 16} bytes past a multiple of 16", way_out=way_out)
    if strides[-1] != 1:
        raise LaunchError(f"the last stride of `{name}` is {strides[-1]}, and must be 1", way_out=way_out)
    for stride in strides[:-1]:
        if (stride_bytes := stride * itemsize) % 16 or not 0 <= stride_bytes < 2**40:
            raise LaunchError(
                f"`{name}` has a stride of {stride_bytes} bytes, not a multiple of 16 below 2^40", way_out=way_out
            )
    if max(sizes) >= 2**31:
        way_out = "describe the tensor with more dimensions, each of them smaller"
        raise LaunchError(f"the descriptor of `{name}` needs a size of {max(sizes)}, past 2^31", way_out=way_out)
