"""The CUDA driver: errors, devices and tensor maps."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from cuda.bindings import driver  # pyright: ignore[reportAttributeAccessIssue]

from attncc.abi import Binary, TensorMapFormat
from attncc.errors import AttnccError

TENSOR_MAP_BYTES, TENSOR_MAP_ALIGNMENT = 128, 64
_PORTABLE_CLUSTER = 8
_BLACKWELL = 100
_SMALL_TENSOR_BYTES, _LARGE_TENSOR_BIT = 128 * 1024, 85


def checked(outcome: tuple[Any, ...]) -> Any:
    """The value of a driver call."""
    if outcome[0]:
        raise AttnccError(f"the CUDA driver failed with {outcome[0].name}")
    return outcome[-1]


@dataclass(frozen=True)
class Device:
    name: str
    capability: int
    sms: int
    context: int
    index: int = 0

    @property
    def moves_tensor_maps(self) -> bool:
        """Whether a tensor map may be given another address. On Blackwell, a map also depends on `ends_soon`."""
        return self.capability < _BLACKWELL

    def is_current(self) -> bool:
        return int(driver.cuCtxGetCurrent()[1] or 0) == self.context

    @contextlib.contextmanager
    def made_current(self) -> Iterator[None]:
        with torch.cuda.device(self.index):
            checked(driver.cuCtxPushCurrent(self.context))
            try:
                yield
            finally:
                checked(driver.cuCtxPopCurrent())


@functools.cache
def device(index: int) -> Device:
    gpu = torch.cuda.get_device_properties(index)
    context = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(index))))
    return Device(gpu.name, 10 * gpu.major + gpu.minor, gpu.multi_processor_count, int(context), index)


class Function:
    """A kernel that is loaded into the current context, for as long as the process lasts."""

    def __init__(self, cubin: bytes, binary: Binary):
        module, names = checked(driver.cuModuleLoadData(cubin)), driver.CUfunction_attribute
        self._binary, self._handle = binary, checked(driver.cuModuleGetFunction(module, binary.name.encode()))
        self._allow(names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, binary.shared_bytes)
        if binary.cluster > _PORTABLE_CLUSTER:
            self._allow(names.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
        self._config = config = driver.CUlaunchConfig()
        config.blockDimX, config.blockDimY, config.blockDimZ = binary.threads, 1, 1
        config.sharedMemBytes = binary.shared_bytes
        if attributes := list(_launch_attributes(binary)):
            config.attrs, config.numAttrs = attributes, len(attributes)

    def _allow(self, attribute: Any, value: int) -> None:
        checked(driver.cuFuncSetAttribute(self._handle, attribute, value))

    def launch(self, grid: Sequence[int], stream: int, parameters: int) -> None:
        """The grid counts clusters, and `parameters` is the address of an array of pointers. Not for two threads."""
        config = self._config
        config.gridDimX, config.gridDimY, config.gridDimZ = grid[0] * self._binary.cluster, grid[1], grid[2]
        config.hStream = stream
        checked(driver.cuLaunchKernelEx(config, self._handle, parameters, 0))


def _launch_attributes(binary: Binary) -> Iterator[Any]:
    names = driver.CUlaunchAttributeID
    if binary.cluster > 1:
        cluster = driver.CUlaunchAttribute()
        cluster.id = names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = binary.cluster, 1, 1
        yield cluster
    if binary.cooperative:
        cooperative = driver.CUlaunchAttribute()
        cooperative.id, cooperative.value.cooperative = names.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 1
        yield cooperative
    if binary.starts_early:
        early = driver.CUlaunchAttribute()
        early.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        yield early


def ends_soon(base: torch.Tensor) -> bool:
    """Whether the tensor starts within 128 KiB of the end of its storage.

    Drivers judge that by a tensor map's sizes, which may overstate it. They then set a bit with which Blackwell's copy
    engine can fault, as NVIDIA's release notes for driver 595.71.05 describe. Clearing it is always safe.
    """
    return base.untyped_storage().nbytes() - base.storage_offset() * base.element_size() < _SMALL_TENSOR_BYTES


def encode_tensor_map(
    form: TensorMapFormat, address: int, sizes: Sequence[int], strides: Sequence[int], padding: str, small: bool
) -> bytes:
    """The driver lists dimensions from the innermost, and leaves out its stride. `ends_soon` gives `small`."""
    byte_strides = [stride * form.element_bytes for stride in strides[-2::-1]] or [0]
    encoded = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType(form.element_type),
        len(sizes),
        address,
        [driver.cuuint64_t(size) for size in reversed(sizes)],
        [driver.cuuint64_t(stride) for stride in byte_strides],
        [driver.cuuint32_t(size) for size in reversed(form.box)],
        [driver.cuuint32_t(1)] * len(sizes),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle(form.swizzle),
        getattr(driver.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{form.l2_fetch}B"),
        driver.CUtensorMapFloatOOBfill(int(padding == "nan")),
    )
    tensor_map = bytearray(ctypes.string_at(checked(encoded).getPtr(), TENSOR_MAP_BYTES))
    if small:
        tensor_map[_LARGE_TENSOR_BIT // 8] &= ~(1 << _LARGE_TENSOR_BIT % 8)
    return bytes(tensor_map)


def tensor_map_in(buffer: ctypes.Array[ctypes.c_char], offset: int) -> Any:
    """A view for `move_tensor_maps`. It does not keep the buffer alive."""
    return driver.CUtensorMap(ctypes.addressof(buffer) + offset)


def move_tensor_maps(maps: Sequence[tuple[Any, int]], addresses: Sequence[int]) -> None:
    """Give each map the address whose index it is paired with."""
    for tensor_map, index in maps:
        if (outcome := driver.cuTensorMapReplaceAddress(tensor_map, addresses[index]))[0]:
            checked(outcome)


def capture_on(index: int) -> int | None:
    """The number of the CUDA graph that a device's current stream is being captured into."""
    if not torch.cuda.is_current_stream_capturing():
        return None
    outcome = driver.cuStreamGetCaptureInfo(torch.cuda.current_stream(index).cuda_stream)
    return int(checked(outcome[:3]))
