"""The `cluster` dialect: what passes between the two CTAs that issue their matmuls as one. Rank 0 is the leader."""

from xdsl.dialects.builtin import TensorType, i32
from xdsl.ir import Dialect, SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, result_def, traits_def
from xdsl.traits import Pure

from attncc.dialects.syntax import Op, require
from attncc.dialects.types import SlotType, element_of, shape_of

CTAS = 2


def _verify_swap(source: SSAValue, result: SSAValue) -> None:
    shape = shape_of(source)
    fits = len(shape) == 2 and shape_of(result) == (shape[0] * CTAS, shape[1] / CTAS)
    require(fits and element_of(source) == element_of(result), f"halves of {source.type} do not make {result.type}")


@irdl_op_definition
class RankOp(Op):
    name = "cluster.rank"
    result = result_def(i32)
    traits = traits_def(Pure())


@irdl_op_definition
class SwapOp(Op):
    """Each CTA gets its own half of the columns of both CTAs' tiles, with the leader's rows first."""

    name = "cluster.swap"
    source = operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        _verify_swap(self.source, self.result)


@irdl_op_definition
class ScatterOp(Op):
    """Write this CTA's share of a `cluster.swap` into the slot, in the shared memory of both."""

    name = "cluster.scatter"
    slot = operand_def(SlotType)
    value = operand_def(TensorType)

    def verify_(self) -> None:
        _verify_swap(self.value, self.slot)


@irdl_op_definition
class FenceOp(Op):
    """As `hw.fence`, and also for what has been written into the other CTA."""

    name = "cluster.fence"


Cluster = Dialect("cluster", [RankOp, SwapOp, ScatterOp, FenceOp], [])
