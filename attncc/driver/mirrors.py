"""Buffers that a generated kernel addresses as the forward kernel addresses one of its tensors."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

_ALIGNMENT = 16
"""In elements. It gives the 16 bytes that descriptors and vector accesses need, in any type."""


class Layout(NamedTuple):
    """Where a tensor lies in a storage of `length` elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    length: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        length = tensor.untyped_storage().nbytes() // tensor.element_size()
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), length)

    def view(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.strides, flat.storage_offset() + self.offset)

    def distinct(self) -> "Layout":
        """Without the repeats of an expanded tensor."""
        return self._replace(shape=tuple(n if s else min(n, 1) for n, s in zip(self.shape, self.strides, strict=True)))

    def fill(self, flat: Tensor, values: Tensor) -> None:
        distinct = self.distinct()
        distinct.view(flat).copy_(values[tuple(map(slice, distinct.shape))])

    def may_overlap(self) -> bool:
        span = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride < span:
                return True
            span += stride * (size - 1)
        return False

    def restored(self, tensor: Tensor) -> Tensor:
        """The tensor, or else a copy of it that lies like this, with zeros around it."""
        if Layout.of(tensor) == self:
            return tensor
        self.fill(flat := tensor.new_zeros(self.length), tensor)
        return self.view(flat)


def storage_of(tensor: Tensor) -> Tensor:
    return tensor.detach().as_strided((Layout.of(tensor).length,), (1,), 0)


@dataclass(frozen=True)
class Described:
    """All that a launch needs of a tensor descriptor."""

    base: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    padding: str = "zero"

    def data_ptr(self) -> int:
        return self.base.data_ptr()


def _dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Spec:
    """An argument that has a tensor, without the data."""

    layout: Layout
    dtype: torch.dtype
    misalignment: int
    descriptor: Described | None
    is_separate: bool
    """Whether it is a descriptor with just the tensor's elements. Its mirrors are then dense, whatever its strides."""

    @classmethod
    def of(cls, arg: Any, tensor: Tensor, is_alone: bool) -> Self:
        layout, misalignment = Layout.of(tensor), tensor.data_ptr() // tensor.element_size() % _ALIGNMENT
        if arg is tensor:
            return cls(layout, tensor.dtype, misalignment, None, False)
        own = Described(None, tuple(arg.shape), tuple(arg.strides), arg.padding)
        is_same = (own.shape, own.strides) == layout[:2]
        is_reshaped = (
            tensor.is_contiguous()
            and own.strides == _dense_strides(own.shape)
            and math.prod(own.shape) == tensor.numel()
        )
        return cls(layout, tensor.dtype, misalignment, own, is_alone and (is_same or is_reshaped))

    def argument(self, tensor: Tensor) -> Any:
        """As it was given to the forward kernel."""
        tensor = self.layout.restored(tensor)
        return replace(self.descriptor, base=tensor) if self.descriptor else tensor

    def new_mirror(self, dtype: torch.dtype, device: torch.device, zeroed: bool = True) -> "Mirror":
        make = torch.zeros if zeroed else torch.empty
        if self.descriptor and self.is_separate:
            *rows, columns = self.descriptor.shape
            padded = (*rows, columns + -columns % (16 // self.dtype.itemsize))
            return Mirror(self, make(padded, dtype=dtype, device=device))
        lead = (self.misalignment - self.layout.offset) % _ALIGNMENT
        return Mirror(self, make(lead + self.layout.length, dtype=dtype, device=device)[lead:])

    def mirror_of(self, values: Tensor) -> "Mirror":
        """One that holds these values, which have the tensor's shape. It may share their memory."""
        is_aligned = (values.data_ptr() // values.element_size() - self.misalignment) * values.element_size() % 16 == 0
        if self.descriptor and self.is_separate:
            if is_aligned and values.is_contiguous() and self.descriptor.shape[-1] * values.element_size() % 16 == 0:
                return Mirror(self, values.view(self.descriptor.shape))
        elif is_aligned and Layout.of(values) == self.layout:
            return Mirror(self, storage_of(values))
        mirror = self.new_mirror(values.dtype, values.device, zeroed=not self.is_separate)
        if self.is_separate:
            mirror.elements().copy_(values)
        else:
            self.layout.fill(mirror.data, values)
        return mirror


@dataclass(frozen=True)
class Mirror:
    spec: Spec
    data: Tensor
    """For a separate descriptor, its elements with padded rows. For any other argument, all of its storage."""

    def argument(self) -> Any:
        own = self.spec.descriptor
        if own and self.spec.is_separate:
            return Described(self.data, own.shape, _dense_strides(tuple(self.data.shape)))
        start = self.data[self.spec.layout.offset :]
        return Described(start, own.shape, own.strides) if own else start

    def elements(self) -> Tensor:
        """A view of those of the argument's tensor."""
        if self.spec.descriptor and self.spec.is_separate:
            return self.data[..., : self.spec.descriptor.shape[-1]].view(self.spec.layout.shape)
        return self.spec.layout.view(self.data)

    def as_gradient(self, copy: bool = False) -> Tensor:
        """Where elements of the tensor share memory, they share its gradient, which autograd will add up again."""
        layout = self.spec.layout
        if self.spec.is_separate or not layout.may_overlap():
            return self.elements().to(self.spec.dtype, copy=copy)
        places = (
            layout.view(torch.arange(layout.length, device=self.data.device))
            if layout.distinct().may_overlap()
            else None
        )
        if places is None:
            distinct = layout.distinct().view(self.data)
            return (
                (distinct / (math.prod(layout.shape) // max(distinct.numel(), 1)))
                .to(self.spec.dtype)
                .expand(layout.shape)
            )
        sharers = torch.zeros_like(self.data).index_add_(0, places.flatten(), self.data.new_ones(places.numel()))
        return layout.view(self.data / sharers).to(self.spec.dtype)
