"""Global memory: the storage of the launch's tensors, at their real addresses."""

import ctypes
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from attncc.dialects.functions import Array
from attncc.errors import SimulationError


@dataclass(frozen=True)
class Descriptor:
    base: int
    sizes: Sequence[int]
    strides: Sequence[int]
    padding: float

    def box(self, start: Sequence[Array], box: Sequence[int], itemsize: int) -> tuple[Array, Array]:
        """The addresses of a box, as a matrix, and which of them lie inside the tensor."""
        if int(start[-1]) * itemsize % 16:
            raise SimulationError(f"a box starts at column {start[-1]}, which is not a multiple of 16 bytes")
        addresses, inside = np.array(self.base, np.int64), np.array(True)
        for first, length, size, stride in zip(start, box, self.sizes, self.strides, strict=True):
            index = int(first) + np.arange(length)
            addresses = addresses[..., None] + index * stride * itemsize
            inside = inside[..., None] & ((index >= 0) & (index < size))
        return addresses.reshape(-1, box[-1]), inside.reshape(-1, box[-1])


def _elements(start: int, count: int, dtype: np.dtype) -> Array:
    return np.frombuffer(memoryview((ctypes.c_char * (count * dtype.itemsize)).from_address(start)), dtype)


class GlobalMemory:
    def __init__(self, tensors: Iterable[torch.Tensor]):
        self._storages = [tensor.untyped_storage() for tensor in tensors]  # which keeps them alive
        self._spans = [(storage.data_ptr(), storage.nbytes()) for storage in self._storages]

    def _locate(self, addresses: Array, dtype: np.dtype) -> Iterable[tuple[Array, Array, Array]]:
        """Each storage that is addressed, as an array, with what selects the addresses in it, and their indices."""
        if not addresses.size:
            return
        lowest, highest, missing = int(addresses.min()), int(addresses.max()), np.ones(addresses.shape, bool)
        for start, size in self._spans:
            count = size // dtype.itemsize
            end = start + count * dtype.itemsize
            if start <= lowest and highest < end and missing.all():  # as is usual, one storage has them all
                yield _elements(start, count, dtype), ..., (addresses - start) // dtype.itemsize
                return
            if lowest < end and start <= highest and (hit := missing & (addresses >= start) & (addresses < end)).any():
                yield _elements(start, count, dtype), hit, (addresses[hit] - start) // dtype.itemsize
                missing &= ~hit
        if missing.any():
            raise SimulationError(f"{missing.sum()} of {missing.size} addresses lie outside every tensor of the launch")

    def load(self, addresses: Array, mask: Array, other: Array) -> Array:
        result, mask = np.array(np.broadcast_to(other, np.shape(addresses))), np.asarray(mask)
        found = result[mask]
        for array, hit, index in self._locate(np.asarray(addresses)[mask], result.dtype):
            found[hit] = array[index]
        result[mask] = found
        return result[()]

    def store(self, addresses: Array, values: Array, mask: Array) -> None:
        mask = np.broadcast_to(mask, np.shape(addresses))
        chosen = np.asarray(values)[mask]
        for array, hit, index in self._locate(np.asarray(addresses)[mask], chosen.dtype):
            array[index] = chosen[hit]
