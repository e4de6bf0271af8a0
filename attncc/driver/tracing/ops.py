"""The custom ops behind a traced launch, which are all that PyTorch's compilers see of it."""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx.node import has_side_effect

from attncc.driver.tracing.launches import TracedLaunch, Values, example, named
from attncc.errors import GradientError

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


@torch.library.custom_op("attncc::launch_forward", mutates_args=["written"], tags=_TAGS)
def _forward(
    name: str,
    read: Sequence[Tensor],
    written: Sequence[Tensor],
    integers: Sequence[int],
    floats: Sequence[float],
    needs: Sequence[int],
    records_size: int,
) -> Tensor:
    """A launch that will be differentiated. It returns the records that it saves for that."""
    traced, records = named(name), written[0].new_empty(records_size, dtype=torch.uint8)
    traced.forward(Values(_join(traced, read, written), integers, floats), frozenset(needs), records)
    return records


_forward.register_fake(lambda _, __, written, *others: written[0].new_empty(others[-1], dtype=torch.uint8))


@torch.library.custom_op("attncc::launch_backward", mutates_args=(), tags=_TAGS)
def _backward(
    name: str,
    tensors: Sequence[Tensor],
    integers: Sequence[int],
    floats: Sequence[float],
    needs: Sequence[int],
    records: Tensor,
    outputs: Sequence[int],
    cotangents: Sequence[Tensor],
) -> list[Tensor]:
    """The gradients of `needs`, from the cotangents of `outputs`. Both are indices among the tensors."""
    by_index = dict(zip(outputs, cotangents, strict=True))
    gradients = named(name).backward(Values(tensors, integers, floats), frozenset(needs), records, by_index)
    return [_as_promised(gradients.get(index), tensors[index]) for index in needs]


@_backward.register_fake
def _(_: str, tensors: Sequence[Tensor], __: Any, ___: Any, needs: Sequence[int], *others: Any) -> list[Tensor]:
    return [tensors[index].new_empty(tensors[index].shape) for index in needs]


def _as_promised(gradient: Tensor | None, tensor: Tensor) -> Tensor:
    """Compiled code counts on an op's results being laid out like the fake ones."""
    if gradient is None:
        return tensor.new_zeros(tensor.shape)
    if gradient.is_contiguous() and gradient.storage_offset() == 0:
        return gradient
    return gradient.clone(memory_format=torch.contiguous_format)


def _refuse_second_derivative(*_: Any) -> NoReturn:
    raise GradientError("a kernel has no second derivative", way_out="use eager PyTorch where one is needed")


_backward.register_autograd(_refuse_second_derivative)


def _copy(tensor: Tensor) -> Tensor:
    """With the same strides, which `clone` keeps only for a tensor without gaps."""
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _share_memory(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage() is second.untyped_storage()


class _IntoCopies(torch.autograd.Function):
    """Launch into copies of the written tensors, and return those. Inductor does without the copying where it can."""

    @staticmethod
    def forward(ctx: Any, name: str, integers: Any, floats: Any, needs: list[int], *tensors: Tensor) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        traced = named(name)
        read, written = _split(traced, tensors)
        copies = [_copy(tensor) for tensor in written]
        size = traced.records_size(Values(tensors, integers, floats), frozenset(needs))
        records = _forward(name, read, copies, integers, floats, needs, size)

        # The backward pass needs what was read as it was, though the results are about to be copied over some of it.
        saved = _join(traced, read, copies)
        for index, tensor in enumerate(tensors):
            is_output_only = index in traced.written and index not in traced.read
            if not is_output_only and any(_share_memory(tensor, other) for other in written):
                saved[index] = _copy(tensor)
        ctx.save_for_backward(records, *saved)
        ctx.launch = name, integers, floats, needs
        ctx.set_materialize_grads(False)
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        (name, integers, floats, needs), (records, *tensors) = ctx.launch, ctx.saved_tensors
        given = {index: x for index, x in zip(named(name).written, cotangents, strict=True) if x is not None}
        results = _backward(name, tensors, integers, floats, needs, records, [*given], [*given.values()])
        gradients = dict(zip(needs, results, strict=True))
        return None, None, None, None, *map(gradients.get, range(len(tensors)))


def _starts_within(first: Tensor, second: Tensor) -> bool:
    """Whether the first tensor's first element is known to be one of the second's."""
    if not _share_memory(first, second):
        return False
    distance = example(first.storage_offset()) * first.itemsize - example(second.storage_offset()) * second.itemsize
    for stride, size in sorted(zip(map(example, second.stride()), map(example, second.shape), strict=True))[::-1]:
        if stride and distance > 0:
            distance -= min(distance // (stride * second.itemsize), size - 1) * stride * second.itemsize
    return distance == 0 and 0 not in map(example, (*first.shape, *second.shape))


def _is_leaf(tensor: Tensor) -> bool:
    """Whether it is, or is a view of, a leaf that requires a gradient. Autograd cannot follow a write to one."""
    return any(x is not None and x.is_leaf and x.requires_grad for x in (tensor, tensor._base))


@has_side_effect
def launch(name: str, tensors: Sequence[Tensor], integers: Sequence[int], floats: Sequence[float]) -> None:
    """What Dynamo's graph calls."""
    traced = named(name)
    read, written = _split(traced, tensors)
    needs = [index for index in sorted({*traced.read, *traced.written}) if tensors[index].requires_grad]
    if not (needs and torch.is_grad_enabled()):
        return _launch(name, read, written, integers, floats)

    kernel = traced.kernel.__name__
    if any(map(_is_leaf, written)) and not {*needs} <= {*traced.written}:
        message = f"`{kernel}` writes a leaf that requires a gradient, so none can pass through its new values"
        warnings.warn(f"{message}: allocate it without requires_grad, or launch under torch.no_grad()", stacklevel=1)
    if all(_is_leaf(tensor) or not tensor.is_floating_point() for tensor in written):
        with torch.no_grad():
            return _launch(name, read, written, integers, floats)
    if any(itertools.starmap(_starts_within, itertools.permutations(written, 2))):
        message = f"torch.compile cannot differentiate `{kernel}`, since two of the tensors that it writes overlap"
        raise GradientError(message, way_out="pass views that share no element, or launch under torch.no_grad()")
    copies: Any = _IntoCopies.apply(name, integers, floats, needs, *tensors)
    for tensor, copy in zip(written, copies, strict=True):
        with torch.set_grad_enabled(not _is_leaf(tensor)):
            tensor.copy_(copy)
