"""Reading and writing the slots of a buffer, each of which holds one scalar or tile."""

import math

from xdsl.dialects.builtin import i1, i32, i64
from xdsl.ir import Attribute, Operation, SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder
from attncc.dialects.types import (
    DescriptorType,
    PointerType,
    element_bytes,
    element_of,
    numpy_type,
    shape_of,
    shaped,
    size_in_bytes,
    tensor,
)
from attncc.passes.gradients.buffers import Buffers, product

_LONGEST_BOX = 256


def _kept(type_: Attribute) -> Attribute:
    """Conditions are kept as integers."""
    return shaped(i32, shape_of(type_)) if element_of(type_) == i1 else type_


def dtype_of(type_: Attribute) -> str:
    return numpy_type(_kept(type_)).name


def _pointers(b: Builder, kernel: tile.KernelOp, number: int, type_: Attribute, slot: SSAValue) -> SSAValue:
    shape, buffer = shape_of(type_), Buffers(kernel)[number]
    base = kernel.parameter(PointerType(element_of(type_)), ("arg", number), f"{buffer.kind}{buffer.index}_", 16)
    pointers = b.map("offset", base, b.mul(b.cast(slot, i64), math.prod(shape)))
    for axis, size in enumerate(shape):
        steps = b.mul(b.range(size), math.prod(shape[axis + 1 :]))
        for other in (other for other in range(len(shape)) if other != axis):
            steps = b.expand(steps, other)
        pointers = b.map("offset", pointers, steps)
    return pointers


def _box(b: Builder, kernel: tile.KernelOp, number: int, type_: Attribute, slot: SSAValue) -> list[SSAValue]:
    """The descriptor and the coordinates of a slot."""
    shape, buffer = shape_of(type_), Buffers(kernel)[number]
    sizes = (product(buffer.sizes), *(("constant", size) for size in shape))
    strides = tuple(("constant", math.prod(shape[axis:])) for axis in range(len(shape) + 1))
    descriptor = DescriptorType(tensor(element_of(type_), (1, *shape)))
    source = ("describe", number, sizes, strides, "zero")
    return [
        kernel.parameter(descriptor, source, f"{buffer.kind}{buffer.index}_"),
        slot,
        *(b.constant(0) for _ in shape),
    ]


def fits_a_box(type_: Attribute) -> bool:
    shape = shape_of(type_)
    is_aligned = bool(shape) and size_in_bytes(type_) % 128 == 0 and shape[-1] * element_bytes(type_) % 16 == 0
    return is_aligned and len(shape) <= 2 and max(shape) <= _LONGEST_BOX


def read(
    b: Builder, kernel: tile.KernelOp, number: int, type_: Attribute, slot: SSAValue, prefetched: bool = False
) -> SSAValue:
    """What is `prefetched` comes as a box if it can."""
    kept = _kept(type_)
    if prefetched and fits_a_box(kept):
        box = _box(b, kernel, number, kept, slot)
        matrix = b.value(tile.LoadBoxOp, tensor(element_of(kept), tile.box_as_matrix(box[0])), *box)
        value = b.reshape(matrix, shape_of(kept))
    else:
        everywhere = b.constant(True, shaped(i1, shape_of(kept)))
        value = b.value(tile.LoadOp, kept, _pointers(b, kernel, number, kept, slot), everywhere, b.constant(0, kept))
    return value if kept == type_ else b.map("ne", value, 0)


def write(b: Builder, kernel: tile.KernelOp, number: int, value: SSAValue, slot: SSAValue, boxed: bool = False) -> None:
    value = b.map("castu", value, to=i32) if element_of(value) == i1 else value
    if boxed and fits_a_box(value.type):
        descriptor, *coordinates = _box(b, kernel, number, value.type, slot)
        b.create(tile.StoreBoxOp, descriptor, b.reshape(value, tile.box_as_matrix(descriptor)), *coordinates)
    else:
        b.create(tile.StoreOp, _pointers(b, kernel, number, value.type, slot), value)


def add(b: Builder, kernel: tile.KernelOp, number: int, value: SSAValue, slot: SSAValue, boxed: bool) -> None:
    if boxed:
        descriptor, *coordinates = _box(b, kernel, number, value.type, slot)
        b.create(tile.StoreBoxOp, descriptor, value, *coordinates, kind="add")
    else:
        combine(b, "add", _pointers(b, kernel, number, value.type, slot), value)


def combine(b: Builder, kind: str, pointers: SSAValue, value: SSAValue, mask: SSAValue | None = None) -> Operation:
    """Combine a value into memory, in any order with other programs."""
    operands = [b.broadcast(x, shape_of(value)) for x in (pointers, value, mask) if x is not None]
    return b.create(tile.AtomicOp, *operands, types=[value.type], kind=kind, ordering="relaxed", scope="gpu")
