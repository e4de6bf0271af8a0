"""The types of the dialects, and the questions that every layer asks of them."""

import functools
import math
from collections.abc import Sequence
from typing import cast

import ml_dtypes
import numpy as np
from xdsl.dialects import builtin
from xdsl.dialects.builtin import IntegerType, NoneAttr, TensorType
from xdsl.ir import Attribute, ParametrizedAttribute, SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition

from attncc.dialects.internals import PlainChecks, kept_in_type

Shape = tuple[int, ...]

e4m3 = builtin.Float8E4M3FNType()


@irdl_attr_definition
class PointerType(ParametrizedAttribute, TypeAttribute):
    """An address in global memory."""

    name = "tile.ptr"
    pointee: Attribute


class HoldsTile(ParametrizedAttribute, TypeAttribute, metaclass=PlainChecks):
    """A type that stands for a tile kept somewhere other than in registers that may be read."""

    tile: TensorType


@irdl_attr_definition
class DescriptorType(HoldsTile):
    """A tensor in global memory that the copy engine reads and writes a box at a time."""

    name = "tile.descriptor"
    tile: TensorType


@irdl_attr_definition
class ChannelType(HoldsTile):
    """A queue of tiles from one role to others."""

    name = "pipe.channel"
    tile: TensorType


@irdl_attr_definition
class SlotType(HoldsTile):
    """One tile of a channel, or of a buffer in shared memory."""

    name = "pipe.slot"
    tile: TensorType


@irdl_attr_definition
class BufferType(HoldsTile):
    """An array of slots."""

    name = "hw.buffer"
    tile: TensorType


@irdl_attr_definition
class FutureType(HoldsTile):
    """An accumulator that a matmul is still writing."""

    name = "hw.future"
    tile: TensorType


@irdl_attr_definition
class ViewType(HoldsTile):
    """One tile in tensor memory."""

    name = "tmem.view"
    tile: TensorType


@irdl_attr_definition
class TensorMemoryType(ParametrizedAttribute, TypeAttribute):
    """A CTA's columns of tensor memory."""

    name = "tmem.memory"


@irdl_attr_definition
class BarriersType(ParametrizedAttribute, TypeAttribute):
    """An array of mbarriers."""

    name = "hw.barriers"


# Each scalar type, as NumPy and as Triton name it. Integers are signless: an op says if it reads them as unsigned.
_SCALARS: dict[Attribute, tuple[type, str]] = {
    builtin.i1: (np.bool_, "int1"),
    builtin.i8: (np.int8, "int8"),
    builtin.i16: (np.int16, "int16"),
    builtin.i32: (np.int32, "int32"),
    builtin.i64: (np.int64, "int64"),
    builtin.f16: (np.float16, "float16"),
    builtin.bf16: (ml_dtypes.bfloat16, "bfloat16"),
    builtin.f32: (np.float32, "float32"),
    builtin.f64: (np.float64, "float64"),
    e4m3: (ml_dtypes.float8_e4m3fn, "float8e4nv"),
    builtin.Float8E5M2Type(): (ml_dtypes.float8_e5m2, "float8e5"),
}

Typed = SSAValue | Attribute


def _unwrapped(type_: Attribute) -> Attribute:
    return type_.tile if isinstance(type_, HoldsTile) else type_


@kept_in_type
def shape_of(thing: Attribute) -> Shape:
    """The shape of a tile, wherever it is kept, or () for a scalar."""
    type_ = _unwrapped(thing)
    return type_.get_shape() if isinstance(type_, TensorType) else ()


@kept_in_type
def element_of(thing: Attribute) -> Attribute:
    type_ = _unwrapped(thing)
    return cast(Attribute, type_.element_type) if isinstance(type_, TensorType) else type_


@kept_in_type
def layout_of(thing: Attribute) -> Attribute | None:
    type_ = _unwrapped(thing)
    return type_.encoding if isinstance(type_, TensorType) and not isinstance(type_.encoding, NoneAttr) else None


@functools.lru_cache(maxsize=4096)
def _tensor(element: Attribute, shape: Shape, layout: Attribute | None) -> TensorType:
    """Types never change, so values can share them. That spares xDSL verifying each anew."""
    return TensorType(element, shape, layout or NoneAttr())


def tensor(element: Attribute, shape: Sequence[int], layout: Attribute | None = None) -> TensorType:
    return _tensor(element, tuple(shape), layout)


def shaped(element: Attribute, shape: Sequence[int]) -> Attribute:
    """A tile of that shape, or a scalar if it is empty."""
    return tensor(element, shape) if shape else element


def tile_of(thing: Typed) -> TensorType:
    """The type of a tile, wherever it is kept, without a layout."""
    return tensor(element_of(thing), shape_of(thing))


def is_slot(value: SSAValue) -> bool:
    return isinstance(value.type, SlotType)


def is_tile(value: SSAValue) -> bool:
    """Whether the value is a tile in registers."""
    return type(value.type) is TensorType


@kept_in_type
def is_integer(thing: Attribute) -> bool:
    return isinstance(element_of(thing), IntegerType)


@kept_in_type
def is_float(thing: Attribute) -> bool:
    return element_of(thing) in _SCALARS and not is_integer(thing)


def is_fp8(thing: Typed) -> bool:
    return is_float(thing) and element_bytes(thing) == 1


@kept_in_type
def numpy_type(thing: Attribute) -> np.dtype:
    element = element_of(thing)
    return np.dtype(np.int64 if isinstance(element, PointerType) else _SCALARS[element][0])


def element_named(name: str) -> Attribute:
    """From NumPy's name for it."""
    return next(element for element in _SCALARS if numpy_type(element).name == name)


def triton_name(thing: Typed) -> str:
    return _SCALARS[element_of(thing)][1]


def element_bytes(thing: Typed) -> int:
    return numpy_type(thing).itemsize


def size_in_bytes(thing: Typed) -> int:
    return math.prod(shape_of(thing)) * element_bytes(thing)


def pointee_of(thing: Typed) -> Attribute:
    element = element_of(thing)
    assert isinstance(element, PointerType)
    return element.pointee
