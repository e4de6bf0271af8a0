"""The `tmem` dialect: sm100's tensor memory, and the matmuls that one warp issues into it."""

import math

from xdsl.dialects.builtin import IntegerAttr, StringAttr, TensorType, UnitAttr, i1, i32
from xdsl.ir import Dialect, SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, prop_def, result_def, traits_def
from xdsl.traits import HasParent, Pure

from attncc.dialects.hw import BarrierOp
from attncc.dialects.pipe import IssueOp, verify_same_tile
from attncc.dialects.syntax import Op, require
from attncc.dialects.tile import KernelOp
from attncc.dialects.types import BarriersType, SlotType, TensorMemoryType, Typed, ViewType, element_bytes, shape_of

LANES = 128
"""Rows of tensor memory. A thread of a warpgroup reaches one."""


def columns_of(tile: Typed) -> int:
    """The 32-bit columns that a tile takes."""
    return math.ceil(shape_of(tile)[1] * element_bytes(tile) / 4)


@irdl_op_definition
class AllocateOp(Op):
    name = "tmem.allocate"
    columns = prop_def(IntegerAttr)
    result = result_def(TensorMemoryType)
    traits = traits_def(HasParent(KernelOp))

    def verify_(self) -> None:
        count = self.columns.value.data
        require(count in (32, 64, 128, 256, 512), f"an allocation is a power of 2 from 32 to 512 columns, not {count}")


@irdl_op_definition
class ViewOp(Op):
    """The tile that starts at `column`. It is `stacked` as the target of a matmul that is."""

    name = "tmem.view"
    memory = operand_def(TensorMemoryType)
    column = prop_def(IntegerAttr)
    stacked = opt_prop_def(UnitAttr)
    result = result_def(ViewType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        shape = shape_of(self.result)
        require(len(shape) == 2 and shape[0] in (LANES // 2, LANES), f"a view has 64 or 128 rows, not shape {shape}")
        if isinstance(owner := self.memory.owner, AllocateOp):
            end = self.column.value.data + columns_of(self.result)
            require(end <= owner.columns.value.data, f"the view ends at column {end}, past its allocation")


def span_of(view: SSAValue) -> range:
    """The columns of a view."""
    assert isinstance(view.owner, ViewOp)
    return range(first := view.owner.column.value.data, first + columns_of(view))


def meet(first: range, second: range) -> bool:
    return first.start < second.stop and second.start < first.stop


@irdl_op_definition
class LoadOp(Op):
    """Copy a view into registers, and wait for it."""

    name = "tmem.load"
    view = operand_def(ViewType)
    result = result_def(TensorType)

    def verify_(self) -> None:
        verify_same_tile(self.view, self.result)


@irdl_op_definition
class StoreOp(Op):
    """Copy a tile from registers into a view, and wait for it and for the role's other warps."""

    name = "tmem.store"
    view = operand_def(ViewType)
    value = operand_def(TensorType)

    def verify_(self) -> None:
        verify_same_tile(self.view, self.value)


@irdl_op_definition
class MmaOp(IssueOp):
    """Start a matmul into a view. Only a commit tells when it has finished. If `halved`, it runs in both CTAs."""

    name = "tmem.mma"
    a = operand_def(SlotType | ViewType)
    b = operand_def(SlotType)
    target = operand_def(ViewType)
    accumulate = operand_def(i1)


@irdl_op_definition
class CommitOp(BarrierOp):
    """Arrive on the barrier, in every CTA of a cluster, once all the matmuls that this role has started are done."""

    name = "tmem.commit"
    barriers = operand_def(BarriersType)
    index = operand_def(i32)


@irdl_op_definition
class FenceOp(Op):
    """Order accesses to tensor memory `before` the next arrival on a barrier, or `after` the last wait."""

    name = "tmem.fence"
    kind = prop_def(StringAttr)

    def verify_(self) -> None:
        require(self.kind.data in ("before", "after"), f"a fence is `before` or `after`, not {self.kind.data}")


Access = LoadOp | StoreOp | MmaOp

Tmem = Dialect("tmem", [AllocateOp, ViewOp, LoadOp, StoreOp, MmaOp, CommitOp, FenceOp], [TensorMemoryType, ViewType])
