"""The `pipe` dialect: roles that run side by side, and the typed channels that join them."""

from xdsl.dialects.builtin import IntegerAttr, StringAttr, TensorType, UnitAttr, i32
from xdsl.ir import Dialect, Operation, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import HasParent, MemoryReadEffect, NoTerminator

from attncc.dialects.syntax import Op, require
from attncc.dialects.tile import KernelOp, verify_box
from attncc.dialects.types import ChannelType, DescriptorType, SlotType, element_of, pointee_of, shape_of

PRODUCER = "producer"
"""The name of the role that loads. The others are its consumers."""

LOOP_ID = "pipe.loop"
"""An attribute that is equal on the copies that different roles have of one loop."""


def verify_same_tile(first: SSAValue, second: SSAValue) -> None:
    same = shape_of(first) == shape_of(second) and element_of(first) == element_of(second)
    require(same, f"{first.type} and {second.type} hold different tiles")


def verify_gather(pointers: SSAValue, mask: SSAValue, destination: SSAValue) -> None:
    fits = shape_of(pointers) == shape_of(mask) == shape_of(destination)
    require(fits and pointee_of(pointers) == element_of(destination), f"{pointers.type} cannot fill {destination.type}")


@irdl_op_definition
class RoleOp(Op):
    """Code that its own warps run, at the same time as the kernel's other roles."""

    name = "pipe.role"
    kind = prop_def(StringAttr)
    warps = prop_def(IntegerAttr)
    registers = opt_prop_def(IntegerAttr)
    body = region_def("single_block")
    traits = traits_def(NoTerminator(), HasParent(KernelOp))

    def verify_(self) -> None:
        require(self.warps.value.data in (1, 4, 8), f"a role has 1, 4 or 8 warps, not {self.warps.value.data}")
        require(self.next_op is None or isinstance(self.next_op, RoleOp), "only other roles may follow a role")
        if self.registers is not None:
            count = self.registers.value.data
            require(count in range(24, 257, 8), f"a role has 24 to 256 registers in steps of 8, not {count}")


def roles_of(kernel: KernelOp) -> list[RoleOp]:
    return [op for op in kernel.body.block.ops if isinstance(op, RoleOp)]


def role_around(op: Operation | None) -> RoleOp | None:
    while op is not None and not isinstance(op, RoleOp):
        op = op.parent_op()
    return op


@irdl_op_definition
class ChannelOp(Op):
    """A queue that one role puts tiles into, and from which each of `readers` roles gets every tile in order.

    A reader holds up to `held` tiles at once, so there are at least that many slots.
    """

    name = "pipe.channel"
    readers = prop_def(IntegerAttr)
    held = prop_def(IntegerAttr)
    column_major = opt_prop_def(UnitAttr)
    result = result_def(ChannelType)
    traits = traits_def(HasParent(KernelOp))

    def verify_(self) -> None:
        roles = {role_around(use.operation) for use in self.result.uses if isinstance(use.operation, GetOp)}
        readers = self.readers.value.data
        require(len(roles) == readers, f"the channel has {readers} readers, but {len(roles)} roles get from it")
        writers = {role_around(use.operation) for use in self.result.uses if isinstance(use.operation, AnyPutOp)}
        require(len(writers) == 1, f"one role must put into a channel, but {len(writers)} do")


class AnyPutOp(Op):
    """Wait for a free slot, and start to fill it. Subclasses repeat the operand, or xDSL would put it last."""

    channel = operand_def(ChannelType)


@irdl_op_definition
class PutOp(AnyPutOp):
    """Put a tile that is in registers."""

    name = "pipe.put"
    channel = operand_def(ChannelType)
    value = operand_def(TensorType)

    def verify_(self) -> None:
        verify_same_tile(self.channel, self.value)


@irdl_op_definition
class PutBoxOp(AnyPutOp):
    """Put a box of a descriptor."""

    name = "pipe.put_box"
    channel = operand_def(ChannelType)
    descriptor = operand_def(DescriptorType)
    coordinates = var_operand_def(i32)

    def verify_(self) -> None:
        verify_box(self.descriptor, self.channel, self.coordinates)


@irdl_op_definition
class PutGatherOp(AnyPutOp):
    """Put what pointers address, with zeros where masked. Along `axis`, runs of `run` are contiguous and aligned."""

    name = "pipe.put_gather"
    channel = operand_def(ChannelType)
    pointers = operand_def(TensorType)
    mask = operand_def(TensorType)
    axis = prop_def(IntegerAttr)
    run = prop_def(IntegerAttr)

    def verify_(self) -> None:
        verify_gather(self.pointers, self.mask, self.channel)


@irdl_op_definition
class GetOp(Op):
    """Wait for the next tile. Its slot may be read until it is released."""

    name = "pipe.get"
    channel = operand_def(ChannelType)
    result = result_def(SlotType)

    def verify_(self) -> None:
        verify_same_tile(self.channel, self.result)


@irdl_op_definition
class ReleaseOp(Op):
    """Give a slot back to its channel."""

    name = "pipe.release"
    channel = operand_def(ChannelType)
    slot = operand_def(SlotType)

    def verify_(self) -> None:
        verify_same_tile(self.channel, self.slot)


@irdl_op_definition
class ReadOp(Op):
    """Copy a slot into registers."""

    name = "pipe.read"
    slot = operand_def(SlotType)
    result = result_def(TensorType)
    traits = traits_def(MemoryReadEffect())

    def verify_(self) -> None:
        verify_same_tile(self.slot, self.result)


Pipe = Dialect(
    "pipe", [RoleOp, ChannelOp, PutOp, PutBoxOp, PutGatherOp, GetOp, ReleaseOp, ReadOp], [ChannelType, SlotType]
)
