"""The memory from which the driver reads a kernel's parameters, and how a launch's arguments get there."""

import ctypes
import math
import operator
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import ml_dtypes
import numpy as np
import torch

from attncc import abi
from attncc.runtime import cuda
from attncc.runtime.checks import check_descriptor, tensor_behind

_CELL = 8
"""Every parameter but a tensor map gets this many bytes. The driver reads as many as its type has."""

_SCRATCH_POINTERS = 2
"""Triton appends these to every kernel. The first is to global scratch memory, and the second is for its profiler."""

_KEPT_TENSOR_MAPS = 4096

_CELLS = {
    "pointer": ("Q", "{}.data_ptr()"),
    "float64": ("d", "{}"),
    "float32": ("f4x", "{}"),
    **{kind: ("8s", f"{kind}({{}}).tobytes()") for kind in ("float16", "bfloat16")},
    **dict.fromkeys(abi.INTEGERS, ("Q", "{} & 0xFFFF_FFFF_FFFF_FFFF")),
}
"""For each kind of parameter but a descriptor: its `struct` format, and how to convert its value."""


class _DescriptorPacker:
    """Packs a tensor map, then its sizes and strides. Encoding takes longer than a launch, so maps are kept."""

    def __init__(self, name: str, form: abi.TensorMapFormat):
        self.name, self.form = name, form
        self.known: dict[tuple[Any, ...], bytes] = {}

    def pack(self, descriptor: tuple[torch.Tensor, tuple[int, ...], tuple[int, ...], str]) -> bytes:
        given, sizes, strides, padding = descriptor
        base = tensor_behind(given)
        key = (base.data_ptr(), sizes, strides, padding, cuda.ends_soon(base))
        if (packed := self.known.get(key)) is None:
            check_descriptor(self.name, base, sizes, strides, self.form.element_bytes)
            extents = struct.pack(f"<{2 * len(sizes)}q", *sizes, *strides)
            if min(sizes) <= 0 or not base.data_ptr():
                return _WithStandIn.of(self.form, base, padding, extents)
            if len(self.known) == _KEPT_TENSOR_MAPS:
                self.known.clear()
            packed = self.known[key] = cuda.encode_tensor_map(self.form, *key) + extents
        return packed


class _WithStandIn(bytes):
    """A packed descriptor that is empty. A tensor map cannot be, so this one describes a single element of padding.

    A kernel may store to that, so each launch gets a new one. Like any temporary, it is freed in the order of the
    stream, or lives in the pool of the graph that is being captured.
    """

    stand_in: torch.Tensor

    @classmethod
    def of(cls, form: abi.TensorMapFormat, like: torch.Tensor, padding: str, extents: bytes) -> Self:
        stand_in, rank = like.new_full((16,), math.nan if padding == "nan" else 0), len(form.box)
        sizes, strides = (1,) * rank, (16,) * (rank - 1) + (1,)
        packed = cls(cuda.encode_tensor_map(form, stand_in.data_ptr(), sizes, strides, padding, True) + extents)
        packed.stand_in = stand_in
        return packed


def _aligned_buffer(size: int, alignment: int) -> ctypes.Array[ctypes.c_char]:
    memory = ctypes.create_string_buffer(size + alignment)
    return (ctypes.c_char * size).from_buffer(memory, -ctypes.addressof(memory) % alignment)


class Places(NamedTuple):
    """Where the buffer holds the addresses of tensors. Each place is paired with the number of its tensor."""

    cells: list[tuple[int, int]]
    maps: list[tuple[Any, int]]


class Parameters:
    """One thread at a time may fill the buffer and launch from it."""

    def __init__(self, parameters: Sequence[abi.Parameter], names: Sequence[str]):
        """`names` are those of the launch's arguments, for errors."""
        scope: dict[str, Any] = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
        codes, conversions = "", list[str]()
        starts: list[int] = []
        fields: list[int] = []  # where each of the cubin's parameters starts: a descriptor is several
        for index, parameter in enumerate(parameters):
            if form := parameter.tensor_map:
                scope[f"pack{index}"] = _DescriptorPacker(names[operator.index(parameter.source[1])], form).pack
                codes += "x" * (-struct.calcsize(codes) % cuda.TENSOR_MAP_ALIGNMENT)
                size = cuda.TENSOR_MAP_BYTES + 2 * len(form.box) * _CELL
                own, code, convert = [0, *range(cuda.TENSOR_MAP_BYTES, size, _CELL)], f"{size}s", f"pack{index}({{}})"
            else:
                own, (code, convert) = [0], _CELLS[parameter.kind]
            starts.append(struct.calcsize(codes))
            fields += [starts[-1] + offset for offset in own]
            codes += code
            conversions.append(convert.format(abi.expression(parameter.source, form is not None)))
        self.evaluate = abi.evaluator(conversions, **scope)
        """Gives the values that `write` takes, from the arguments, the grid and the queue."""
        self._layout = struct.Struct(codes)  # native, so a float that overflows is inf
        fields += [self._layout.size + index * _CELL for index in range(_SCRATCH_POINTERS)]

        self.buffer = _aligned_buffer(fields[-1] + _CELL, cuda.TENSOR_MAP_ALIGNMENT)
        self.pointers = (ctypes.c_void_p * len(fields))(*(ctypes.addressof(self.buffer) + x for x in fields))
        self.address = ctypes.addressof(self.pointers)
        """What the driver is given."""
        self._cells = memoryview(self.buffer).cast("B").cast("Q")

        self._queue_cells: list[int] = []
        self.places = Places([], [])
        for parameter, start in zip(parameters, starts, strict=True):
            if parameter.source == ("queue",):
                self._queue_cells.append(start // _CELL)
            elif parameter.tensor_map:
                self.places.maps.append((cuda.tensor_map_in(self.buffer, start), parameter.source[1]))
            elif parameter.kind == "pointer":
                self.places.cells.append((start // _CELL, parameter.source[1]))

    def write(self, values: Sequence[Any], scratch: torch.Tensor | None = None) -> None:
        self._layout.pack_into(self.buffer, 0, *values)
        if scratch is not None:
            self._cells[-_SCRATCH_POINTERS] = scratch.data_ptr()

    def restore(self, earlier: bytes, places: Places, addresses: Sequence[int], queue: Any) -> None:
        """Bring back what the buffer held for an earlier launch, but with new addresses."""
        self.buffer.raw, cells = earlier, self._cells
        for cell, index in places.cells:
            cells[cell] = addresses[index]
        cuda.move_tensor_maps(places.maps, addresses)
        for cell in self._queue_cells:
            cells[cell] = queue.data_ptr()


def has_stand_in(values: Sequence[Any]) -> bool:
    """Whether the values serve only one launch."""
    return _WithStandIn in map(type, values)
