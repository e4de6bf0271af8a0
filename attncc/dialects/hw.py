"""The `hw` dialect: shared memory, barriers and the asynchronous engines, about one op to an instruction."""

from xdsl.dialects.builtin import IntegerAttr, StringAttr, TensorType, UnitAttr, i32
from xdsl.ir import Dialect
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.traits import HasParent, Pure

from attncc.dialects.pipe import verify_gather, verify_part, verify_same_tile
from attncc.dialects.syntax import Op, require
from attncc.dialects.tile import KernelOp, MatmulOp, verify_box
from attncc.dialects.types import BarriersType, BufferType, DescriptorType, FutureType, SlotType


@irdl_op_definition
class BufferOp(Op):
    """Shared memory for `slots` tiles."""

    name = "hw.buffer"
    slots = prop_def(IntegerAttr)
    column_major = opt_prop_def(UnitAttr)
    result = result_def(BufferType)
    traits = traits_def(HasParent(KernelOp))


@irdl_op_definition
class BarriersOp(Op):
    """An mbarrier for each of `slots`. A phase ends after `arrivals` arrivals, once all expected bytes have landed.

    Those that guard `tensor_memory` order accesses to it only with the help of `tmem.fence`. Those of a cluster's
    `leader` count the arrivals and bytes of both CTAs, and only the leader may wait for them.
    """

    name = "hw.barriers"
    slots = prop_def(IntegerAttr)
    arrivals = prop_def(IntegerAttr)
    tensor_memory = opt_prop_def(UnitAttr)
    leader = opt_prop_def(UnitAttr)
    result = result_def(BarriersType)
    traits = traits_def(HasParent(KernelOp))

    def verify_(self) -> None:
        require(self.arrivals.value.data > 0, "a barrier needs at least one arrival")


@irdl_op_definition
class SlotOp(Op):
    name = "hw.slot"
    buffer = operand_def(BufferType)
    index = operand_def(i32)
    result = result_def(SlotType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        verify_same_tile(self.buffer, self.result)


class BarrierOp(Op):
    """An op on one mbarrier of an array. Subclasses with more operands repeat these, or xDSL would put them last."""

    barriers = operand_def(BarriersType)
    index = operand_def(i32)


@irdl_op_definition
class WaitOp(BarrierOp):
    """Block while the barrier's phase has this parity. So parity 1 passes on a new barrier."""

    name = "hw.wait"
    barriers = operand_def(BarriersType)
    index = operand_def(i32)
    parity = operand_def(i32)


@irdl_op_definition
class ArriveOp(BarrierOp):
    """Arrive once for the whole role, and make the phase wait for `bytes` more to land."""

    name = "hw.arrive"
    bytes = opt_prop_def(IntegerAttr)


@irdl_op_definition
class CopyInOp(BarrierOp):
    """Start to copy a box into a slot. Its bytes land on the barrier."""

    name = "hw.copy_in"
    barriers = operand_def(BarriersType)
    index = operand_def(i32)
    slot = operand_def(SlotType)
    descriptor = operand_def(DescriptorType)
    coordinates = var_operand_def(i32)

    def verify_(self) -> None:
        verify_box(self.descriptor, self.slot, self.coordinates)


@irdl_op_definition
class GatherInOp(BarrierOp):
    """Start to fill a slot as `pipe.put_gather` does. Each thread arrives on the barrier when its share has landed."""

    name = "hw.gather_in"
    barriers = operand_def(BarriersType)
    index = operand_def(i32)
    slot = operand_def(SlotType)
    pointers = operand_def(TensorType)
    mask = operand_def(TensorType)
    axis = prop_def(IntegerAttr)
    run = prop_def(IntegerAttr)

    def verify_(self) -> None:
        verify_gather(self.pointers, self.mask, self.slot)


@irdl_op_definition
class WriteOp(Op):
    """Copy a tile from registers into a slot, or into that `part` of it."""

    name = "hw.write"
    slot = operand_def(SlotType)
    value = operand_def(TensorType)
    part = opt_prop_def(IntegerAttr)

    def verify_(self) -> None:
        verify_part(self.slot, self.value, self.part)


@irdl_op_definition
class CopyOutOp(Op):
    """Start to copy a slot, or that `part` of it, to a box, or to combine it into the box with the function `kind`.

    One that is `ordered` must not meet another such copy of its role's that may still be writing.
    """

    name = "hw.copy_out"
    kind = opt_prop_def(StringAttr)
    ordered = opt_prop_def(UnitAttr)
    part = opt_prop_def(IntegerAttr)
    slot = operand_def(SlotType)
    descriptor = operand_def(DescriptorType)
    coordinates = var_operand_def(i32)

    def verify_(self) -> None:
        verify_box(self.descriptor, self.slot, self.coordinates, self.part)


@irdl_op_definition
class CopyOutWaitOp(Op):
    """Block until this role's copies out have read their slots, or even `written` their boxes."""

    name = "hw.copy_out_wait"
    written = opt_prop_def(UnitAttr)


@irdl_op_definition
class FenceOp(Op):
    """Order ordinary accesses to shared memory before later ones by the copy engine and the tensor cores."""

    name = "hw.fence"


@irdl_op_definition
class MmaOp(MatmulOp):
    """Start a matmul. Its operands stay in use until an `hw.mma_wait` retires it. It may add to a future."""

    name = "hw.mma"

    def verify_(self) -> None:
        super().verify_()
        require(isinstance(self.b.type, SlotType), f"the right operand must be in shared memory, not {self.b.type}")
        require(isinstance(self.result.type, FutureType), f"the result must be a future, not {self.result.type}")


@irdl_op_definition
class MmaWaitOp(Op):
    """Block until all but the newest `pending` matmuls of this role have finished.

    Each operand is passed through. A future that has finished comes out as a tile. Listing a matmul's register
    operand keeps its registers from being reused before the wait.
    """

    name = "hw.mma_wait"
    pending = prop_def(IntegerAttr)
    inputs = var_operand_def()
    outputs = var_result_def()

    def verify_(self) -> None:
        require(len(self.inputs) == len(self.outputs) > 0, "expected operands, and one result for each")
        for before, after in zip(self.inputs, self.outputs, strict=True):
            verify_same_tile(before, after)


@irdl_op_definition
class PinOp(Op):
    """Pass a value through, and make the back end compute it here, and what follows from it no earlier.

    Only LLVM sees it. A `hw.split_block` after it holds ptxas too.
    """

    name = "hw.pin"
    source = operand_def()
    result = result_def()

    def verify_(self) -> None:
        verify_same_tile(self.source, self.result)


@irdl_op_definition
class SplitBlockOp(Op):
    """Does nothing, but ptxas schedules the instructions on either side of it apart."""

    name = "hw.split_block"


class TurnOp(Op):
    """The consumers take turns, each on its own named barrier."""

    consumer = prop_def(IntegerAttr)

    def verify_(self) -> None:
        require((number := self.consumer.value.data) in range(4), f"turns are for consumers 0 to 3, not {number}")


@irdl_op_definition
class AwaitTurnOp(TurnOp):
    """Block until `consumer`, which is this role, has been given the turn."""

    name = "hw.await_turn"


@irdl_op_definition
class GiveTurnOp(TurnOp):
    """Give the turn to `consumer`, without blocking."""

    name = "hw.give_turn"


Hw = Dialect(
    "hw",
    [
        *(BufferOp, BarriersOp, SlotOp, WaitOp, ArriveOp, CopyInOp, GatherInOp, WriteOp, CopyOutOp, CopyOutWaitOp),
        *(FenceOp, MmaOp, MmaWaitOp, PinOp, SplitBlockOp, AwaitTurnOp, GiveTurnOp),
    ],
    [BufferType, BarriersType, FutureType],
)
