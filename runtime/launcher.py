"""Launch a cubin on PyTorch's current stream."""

import ctypes
import math
import struct
import threading
from collections.abc import Hashable, Sequence
from typing import Any, Self

import ml_dtypes
import numpy as np
import torch
from cuda.bindings import driver  # pyright: ignore[reportAttributeAccessIssue]

from attncc import abi
from attncc.errors import LaunchError
from attncc.runtime import cuda
from attncc.runtime.checks import LONGEST_AXIS, check_descriptor, tensor_behind

_CELL = 8
"""Every parameter but a tensor map gets this many bytes. The driver reads as many as its type has."""

_SCRATCH_POINTERS = 2
"""Triton appends these to every kernel. The first is to global scratch memory, and the second is for its profiler."""

_KEPT_TENSOR_MAPS = 4096
_KEPT_LAUNCHES = 1024


class _Counter:
    """Not from PyTorch's allocator: `torch.compile` warms up in a CUDA graph's pool, and refuses what stays there."""

    def __init__(self, stream: int):
        self.address = int(cuda.checked(driver.cuMemAlloc(4)))
        cuda.checked(driver.cuMemsetD32Async(self.address, 0, 1, stream))

    def data_ptr(self) -> int:
        return self.address


_queues: dict[tuple[int, int], _Counter] = {}


def _queue(device: int, stream: int) -> torch.Tensor | _Counter:
    """Kernels leave their counter at 0, so a stream can share one. A graph may replay on any stream, so it cannot."""
    if stream and torch.cuda.is_current_stream_capturing():  # the default stream cannot be captured
        return torch.zeros(1, dtype=torch.int32, device=torch.device("cuda", device))
    return _queues.get((device, stream)) or _queues.setdefault((device, stream), _Counter(stream))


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


class Launcher:
    def __init__(self, binary: abi.Binary, cubin: bytes, names: Sequence[str]):
        """`names` are those of the launch's arguments, for errors."""
        self.binary, self.cubin, self.persistent = binary, cubin, binary.persistent
        scope: dict[str, Any] = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
        cells: list[tuple[str, str]] = []
        sizes: list[int] = []
        for index, parameter in enumerate(binary.parameters):
            if form := parameter.tensor_map:
                scope[f"pack{index}"] = _DescriptorPacker(names[parameter.source[1]], form).pack
                own = [cuda.TENSOR_MAP_BYTES, *[_CELL] * 2 * len(form.box)]
                code, convert = f"{sum(own)}s", f"pack{index}({{}})"
            else:
                own, (code, convert) = [_CELL], _CELLS[parameter.kind]
            cells.append((code, convert.format(abi.expression(parameter.source, form is not None))))
            sizes += own
        self.described = sorted({x.source[1] for x in binary.parameters if x.source[0] == "describe"})
        """The tensors of which the host makes descriptors."""
        self.scratch_offset = sum(sizes)
        sizes += [_CELL] * _SCRATCH_POINTERS
        self.evaluate = abi.evaluator((text for _, text in cells), **scope)
        self.layout = struct.Struct("".join(code for code, _ in cells))  # native, so a float that overflows is inf
        self.buffer = ctypes.create_string_buffer(sum(sizes))
        self.pointers = (ctypes.c_void_p * len(sizes))(
            *(ctypes.addressof(self.buffer) + np.cumsum([0, *sizes[:-1]])).tolist()
        )
        self.lock = threading.Lock()
        self.functions: dict[int, Any] = {}
        self.known: dict[Hashable, Sequence[Any]] = {}

    def __call__(self, args: Sequence[Any], grid: tuple[int, int, int], index: int, key: Hashable = None) -> None:
        """The caller may promise that launches with equal keys can have the same parameters, which saves time."""
        if 0 in grid:
            return None
        device = cuda.device(index)
        if int(cuda.checked(driver.cuCtxGetCurrent())) == int(device.context):
            return self._launch(args, grid, index, device, key)
        with torch.cuda.device(index):
            cuda.checked(driver.cuCtxPushCurrent(device.context))
            try:
                self._launch(args, grid, index, device, key)
            finally:
                cuda.checked(driver.cuCtxPopCurrent())

    def parameters(self, args: Sequence[Any], grid: Sequence[int], queue: Any, key: Hashable) -> Sequence[Any]:
        if key is None:
            return self.evaluate(args, grid, queue)
        small = [cuda.ends_soon(tensor_behind(args[i])) for i in self.described]
        key = key, None if queue is None else queue.data_ptr(), *small
        if (values := self.known.get(key)) is None:
            if len(self.known) >= _KEPT_LAUNCHES:
                self.known.clear()
            values = self.evaluate(args, grid, queue)
            if not any(isinstance(value, _WithStandIn) for value in values):
                self.known[key] = values
        return values

    def _launch(
        self, args: Sequence[Any], grid: tuple[int, int, int], index: int, device: cuda.Device, key: Hashable
    ) -> None:
        stream, binary = torch._C._cuda_getCurrentRawStream(index), self.binary
        if self.persistent:
            most = device.sms * binary.residents // binary.cluster
            queue, ctas = _queue(index, stream), (min(most, grid[0] * grid[1] * grid[2]), 1, 1)
        elif max(grid[1:]) <= LONGEST_AXIS:
            queue, ctas = None, binary.clusters(grid)
        else:
            raise LaunchError(
                f"axes 1 and 2 of the grid {grid} must be under 65536", way_out="use a persistent schedule"
            )
        values, scratch = self.parameters(args, grid, queue, key), None
        if binary.scratch_bytes:
            size = math.prod(ctas) * binary.cluster * binary.scratch_bytes
            scratch = torch.empty(size, dtype=torch.uint8, device=torch.device("cuda", index))
        with self.lock:
            if (function := self.functions.get(index)) is None:
                function = self.functions[index] = cuda.load_function(self.cubin, binary)
            self.layout.pack_into(self.buffer, 0, *values)
            if scratch is not None:
                struct.pack_into("Q", self.buffer, self.scratch_offset, scratch.data_ptr())
            cuda.launch(function, binary, ctas, stream, ctypes.addressof(self.pointers))
