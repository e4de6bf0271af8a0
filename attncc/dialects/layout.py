"""The `layout` dialect: which thread holds which element of a tile. A layout is a tensor type's encoding."""

import math
from collections.abc import Sequence
from typing import Self

from xdsl.dialects.builtin import ArrayAttr, IntegerAttr, TensorType
from xdsl.ir import Attribute, Dialect, ParametrizedAttribute
from xdsl.irdl import irdl_attr_definition, irdl_op_definition, operand_def, result_def, traits_def
from xdsl.traits import Pure

from attncc.dialects.pipe import verify_same_tile
from attncc.dialects.syntax import Op, from_attribute, to_attribute
from attncc.dialects.types import Shape


class Layout(ParametrizedAttribute):
    @classmethod
    def of(cls, *parameters: Attribute | int | Sequence[int]) -> Self:
        return cls.new([to_attribute(parameter) for parameter in parameters])

    def threads_along(self) -> Shape:
        """Over how many threads each dimension is spread."""
        raise NotImplementedError

    def elements_per_thread(self, shape: Shape) -> int:
        return math.prod(max(size // threads, 1) for size, threads in zip(shape, self.threads_along(), strict=True))


@irdl_attr_definition
class MmaLayout(Layout):
    """An accumulator of instructions `columns` wide. Warps hold 16 rows each, and four lanes share a row.

    Layouts that differ only in `columns` put every element in the same place.
    """

    name = "layout.mma"
    warps: IntegerAttr
    columns: IntegerAttr

    def threads_along(self) -> Shape:
        return 8 * self.warps.value.data, 4


@irdl_attr_definition
class OperandLayout(Layout):
    """The left operand of a matmul. For 16-bit elements, each is where the accumulator has it."""

    name = "layout.operand"
    parent: MmaLayout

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


@irdl_op_definition
class ConvertOp(Op):
    """The same tile in another layout."""

    name = "layout.convert"
    source = operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        verify_same_tile(self.source, self.result)


Layouts = Dialect("layout", [ConvertOp], [MmaLayout, OperandLayout, SliceLayout, BlockedLayout])
