"""The CUDA driver: errors, devices and tensor maps."""

import ctypes
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from cuda.bindings import driver  # pyright: ignore[reportAttributeAccessIssue]

from attncc.abi import TensorMapFormat
from attncc.errors import AttnccError

TENSOR_MAP_BYTES = 128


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


def load_function(cubin: bytes, name: str, shared_bytes: int) -> Any:
    """Load a kernel into the current context, for as long as the process lasts."""
    function = checked(driver.cuModuleGetFunction(checked(driver.cuModuleLoadData(cubin)), name.encode()))
    attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(driver.cuFuncSetAttribute(function, attribute, shared_bytes))
    return function


def encode_tensor_map(
    form: TensorMapFormat, address: int, sizes: Sequence[int], strides: Sequence[int], padding: str
) -> bytes:
    """The driver lists dimensions from the innermost, and leaves out its stride."""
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
    return ctypes.string_at(checked(encoded).getPtr(), TENSOR_MAP_BYTES)
