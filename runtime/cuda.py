"""The CUDA driver: errors, devices and tensor maps."""

import ctypes
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from cuda.bindings import driver  # pyright: ignore[reportAttributeAccessIssue]

from attncc.abi import Binary, TensorMapFormat
from attncc.errors import AttnccError

TENSOR_MAP_BYTES = 128
_PORTABLE_CLUSTER = 8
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
    context: Any


@functools.cache
def device(index: int) -> Device:
    properties = torch.cuda.get_device_properties(index)
    context = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(index))))
    return Device(properties.name, 10 * properties.major + properties.minor, properties.multi_processor_count, context)


def load_function(cubin: bytes, binary: Binary) -> Any:
    """Load a kernel into the current context, for as long as the process lasts."""
    function = checked(driver.cuModuleGetFunction(checked(driver.cuModuleLoadData(cubin)), binary.name.encode()))
    names = driver.CUfunction_attribute
    checked(
        driver.cuFuncSetAttribute(function, names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, binary.shared_bytes)
    )
    if binary.cluster > _PORTABLE_CLUSTER:
        checked(driver.cuFuncSetAttribute(function, names.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1))
    return function


def launch(function: Any, binary: Binary, grid: Sequence[int], stream: int, parameters: int) -> None:
    """The grid counts clusters. `parameters` is the address of an array of pointers to them."""
    if binary.cluster == 1 and not binary.cooperative:
        checked(
            driver.cuLaunchKernel(function, *grid, binary.threads, 1, 1, binary.shared_bytes, stream, parameters, 0)
        )
        return
    cluster, cooperative = driver.CUlaunchAttribute(), driver.CUlaunchAttribute()
    cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = binary.cluster, 1, 1
    cooperative.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
    cooperative.value.cooperative = 1
    attributes = [cluster] * (binary.cluster > 1) + [cooperative] * binary.cooperative
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid[0] * binary.cluster, grid[1], grid[2]
    config.blockDimX, config.blockDimY, config.blockDimZ = binary.threads, 1, 1
    config.sharedMemBytes, config.hStream = binary.shared_bytes, driver.CUstream(stream)
    config.attrs, config.numAttrs = attributes, len(attributes)
    checked(driver.cuLaunchKernelEx(config, function, parameters, 0))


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
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill(int(padding == "nan")),
    )
    tensor_map = bytearray(ctypes.string_at(checked(encoded).getPtr(), TENSOR_MAP_BYTES))
    if small:
        tensor_map[_LARGE_TENSOR_BIT // 8] &= ~(1 << _LARGE_TENSOR_BIT % 8)
    return bytes(tensor_map)


def capture_on(index: int) -> int | None:
    """The number of the CUDA graph that a device's current stream is being captured into."""
    if not torch.cuda.is_current_stream_capturing():
        return None
    outcome = driver.cuStreamGetCaptureInfo(torch.cuda.current_stream(index).cuda_stream)
    return int(checked(outcome[:3]))
