"""The `layout` dialect: which thread holds which element of a tile. A layout is a tensor type's encoding."""

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from xdsl.dialects.builtin import ArrayAttr, IntegerAttr, TensorType, UnitAttr
from xdsl.ir import Attribute, Dialect, ParametrizedAttribute
from xdsl.irdl import (
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
)
from xdsl.traits import Pure

from attncc.dialects.functions import Array
from attncc.dialects.pipe import verify_same_tile
from attncc.dialects.syntax import Op, from_attribute, to_attribute
from attncc.dialects.tile import RearrangeOp
from attncc.dialects.types import Shape, layout_of

THREAD_ORDER = (0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15)
"""Each 16 columns of an accumulator, thread by thread. An FP8 operand in this order needs no shuffles."""


def to_thread_order(matrix: Array, axis: int) -> Array:
    starts = np.arange(0, matrix.shape[axis], len(THREAD_ORDER))
    return matrix.take(np.add.outer(starts, THREAD_ORDER).ravel(), axis)


def _hashable(value: object) -> Hashable:
    return tuple(map(_hashable, value)) if isinstance(value, list | tuple) else value


@functools.lru_cache(maxsize=4096)
def _layout(cls: type["Layout"], *parameters: Hashable) -> Any:
    """Layouts never change, so types can share them. That spares xDSL verifying each anew."""
    return cls.new([to_attribute(parameter) for parameter in parameters])


class Layout(ParametrizedAttribute):
    @classmethod
    def of(cls, *parameters: Attribute | int | Sequence[int] | Sequence[Shape]) -> Self:
        return _layout(cls, *map(_hashable, parameters))

    def threads_along(self) -> Shape:
        """Over how many threads each dimension is spread."""
        raise NotImplementedError

    def elements_per_thread(self, shape: Shape) -> int:
        return math.prod(max(size // threads, 1) for size, threads in zip(shape, self.threads_along(), strict=True))


@dataclass(frozen=True)
class AccumulatorLayout(Layout):
    """An accumulator of instructions `columns` wide. Warps hold 16 rows each, and four lanes share a row.

    All such layouts with as many warps put every element in the same place.
    """

    warps: IntegerAttr
    columns: IntegerAttr

    def threads_along(self) -> Shape:
        return 8 * self.warps.value.data, 4


@irdl_attr_definition
class MmaLayout(AccumulatorLayout):
    """For instructions on 16-bit operands."""

    name = "layout.mma"


@irdl_attr_definition
class ByteMmaLayout(AccumulatorLayout):
    """For instructions on 8-bit operands, which are twice as deep."""

    name = "layout.byte_mma"


@irdl_attr_definition
class WideMmaLayout(AccumulatorLayout):
    """For instructions on 32-bit operands, which are half as deep."""

    name = "layout.wide_mma"


@irdl_attr_definition
class OperandLayout(Layout):
    """The left operand of a matmul. For 16-bit elements, each is where the accumulator has it."""

    name = "layout.operand"
    parent: MmaLayout | WideMmaLayout

    def threads_along(self) -> Shape:
        return self.parent.threads_along()


@irdl_attr_definition
class SliceLayout(Layout):
    """What remains of a layout when an axis is reduced away."""

    name = "layout.slice"
    axis: IntegerAttr
    parent: Layout

    def threads_along(self) -> Shape:
        threads, axis = self.parent.threads_along(), self.axis.value.data
        return threads[:axis] + threads[axis + 1 :]


@irdl_attr_definition
class BlockedLayout(Layout):
    """Runs of elements, dealt to lanes and then to warps. `order` lists the axes from the fastest."""

    name = "layout.blocked"
    run: ArrayAttr
    lanes: ArrayAttr
    warps: ArrayAttr
    order: ArrayAttr

    def threads_along(self) -> Shape:
        return tuple(a * b for a, b in zip(from_attribute(self.lanes), from_attribute(self.warps), strict=True))


@irdl_attr_definition
class LinearLayout(Layout):
    """For each bit of the number of a register, a lane and a warp, how far it moves along each axis of `shape`."""

    name = "layout.linear"
    registers: ArrayAttr
    lanes: ArrayAttr
    warps: ArrayAttr
    shape: ArrayAttr

    def threads_along(self) -> Shape:
        steps = from_attribute(self.lanes) + from_attribute(self.warps)
        return tuple(1 << sum(map(bool, along)) for along in zip(*steps, strict=True))


@irdl_attr_definition
class WordLayout(Layout):
    """Each four 8-bit elements of a thread are one value. LLVM would carry them through loops and branches singly."""

    name = "layout.words"
    parent: LinearLayout

    def threads_along(self) -> Shape:
        return self.parent.threads_along()


def _placement(layout: Attribute | None) -> object:
    """A key that is equal for layouts between which no element changes thread."""
    match layout:
        case AccumulatorLayout() | OperandLayout(parent=MmaLayout()):
            return "mma"
        case LinearLayout() if from_attribute(layout.lanes) == ((0, 2), (0, 4), (1, 0), (2, 0), (4, 0)):
            return "mma"
        case WordLayout():
            return _placement(layout.parent)
        case SliceLayout():
            return layout.axis, _placement(layout.parent)
    return layout


@irdl_op_definition
class RepackOp(RearrangeOp):
    """A matrix with `axis`, which is a matmul's depth, moved last, and perhaps put in `THREAD_ORDER`."""

    name = "layout.repack"
    axis = prop_def(IntegerAttr)
    thread_order = opt_prop_def(UnitAttr)

    def fits(self, source: Shape, result: Shape) -> bool:
        moved = {0: source[::-1], 1: source}.get(self.axis.value.data)
        return len(source) == 2 and result == moved and result[1] % len(THREAD_ORDER) == 0


@irdl_op_definition
class ConvertOp(Op):
    """The same tile in another layout."""

    name = "layout.convert"
    source = operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(Pure())

    @property
    def stays_in_threads(self) -> bool:
        """Whether both layouts give each element to the same thread."""
        return _placement(layout_of(self.source)) == _placement(layout_of(self.result))

    def verify_(self) -> None:
        verify_same_tile(self.source, self.result)


Layouts = Dialect(
    "layout",
    [ConvertOp, RepackOp],
    [MmaLayout, ByteMmaLayout, WideMmaLayout, OperandLayout, SliceLayout, BlockedLayout, LinearLayout, WordLayout],
)
