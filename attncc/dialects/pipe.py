"""The `pipe` dialect: roles that run side by side, and the typed channels between them."""

from xdsl.dialects.builtin import IntegerAttr, StringAttr, TensorType, UnitAttr, i1, i32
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
from xdsl.traits import HasParent, MemoryReadEffect, NoTerminator, Pure

from attncc.dialects.control import variable_of
from attncc.dialects.syntax import Op, require
from attncc.dialects.tile import KernelOp, PlannedOp, has_part, verify_box
from attncc.dialects.types import ChannelType, DescriptorType, SlotType, element_of, pointee_of, shape_of, size_in_bytes

CONSUMER, PRODUCER = "consumer", "producer"
"""The roles that compute are named by this and a number. The role that loads comes last."""

MMA, CORRECTION, EPILOGUE = "mma", "correction", "epilogue"
"""The roles that issue matmuls into tensor memory, that rescale and finish accumulators there, and that store tiles."""

LOOP_ID = "pipe.loop"
"""An attribute that is equal on the copies that different roles have of one loop."""


def verify_same_tile(first: SSAValue, second: SSAValue) -> None:
    same = shape_of(first) == shape_of(second) and element_of(first) == element_of(second)
    require(same, f"{first.type} and {second.type} hold different tiles")


def verify_part(whole: SSAValue, part: SSAValue, index: IntegerAttr | None) -> None:
    if index is None:
        return verify_same_tile(whole, part)
    fits = has_part(shape_of(whole), shape_of(part), index) and element_of(whole) == element_of(part)
    require(fits, f"{part.type} is not part {index.value.data} of {whole.type}")


def verify_gather(pointers: SSAValue, mask: SSAValue, destination: SSAValue) -> None:
    fits = shape_of(pointers) == shape_of(mask) == shape_of(destination)
    require(fits and pointee_of(pointers) == element_of(destination), f"{pointers.type} cannot fill {destination.type}")


@irdl_op_definition
class RoleOp(Op):
    """Code that its own warps run, at the same time as the kernel's other roles.

    A consumer that `leads` does work for the other, so the two are unlike.
    """

    name = "pipe.role"
    kind = prop_def(StringAttr)
    warps = prop_def(IntegerAttr)
    registers = opt_prop_def(IntegerAttr)
    leads = opt_prop_def(UnitAttr)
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


def has_leader(kernel: KernelOp) -> bool:
    return any(role.leads for role in roles_of(kernel))


def is_consumer(role: RoleOp) -> bool:
    return role.kind.data.startswith(CONSUMER)


def role_around(op: Operation | None) -> RoleOp | None:
    while op is not None and not isinstance(op, RoleOp):
        op = op.parent_op()
    return op


@irdl_op_definition
class ChannelOp(Op):
    """A queue that one role puts tiles into, and from which each of `readers` roles gets every tile in order.

    A reader holds up to `held` tiles at once, so there are at least that many slots. Several roles may write a
    channel only if each puts its own part of every tile.

    A channel in `tensor_memory` has one slot, which starts at `column` once that has been allocated. It is `kept`
    if each tile is built on the one before, and `ahead` if it is filled before earlier matmuls have been issued.
    `part` tells which program of a pair a channel serves, unless it serves both. The MMA role keeps to the order of
    the program only among channels of one `chain`. Where the consumers' turns keep every put and get `in_turn`, the
    channel needs no barriers.
    """

    name = "pipe.channel"
    readers = prop_def(IntegerAttr)
    held = prop_def(IntegerAttr)
    column_major = opt_prop_def(UnitAttr)
    tensor_memory = opt_prop_def(UnitAttr)
    kept = opt_prop_def(UnitAttr)
    ahead = opt_prop_def(UnitAttr)
    in_turn = opt_prop_def(UnitAttr)
    column = opt_prop_def(IntegerAttr)
    part = opt_prop_def(IntegerAttr)
    chain = opt_prop_def(IntegerAttr)
    result = result_def(ChannelType)
    traits = traits_def(HasParent(KernelOp))

    def roles_with(self, cls: type[Operation]) -> set[RoleOp | None]:
        return {role_around(use.operation) for use in self.result.uses if isinstance(use.operation, cls)}

    @property
    def writers(self) -> list[RoleOp]:
        return sorted(filter(None, self.roles_with(AnyPutOp)), key=lambda role: role.kind.data)

    @property
    def writer(self) -> RoleOp:
        return self.writers[0]

    @property
    def is_read_by_consumer(self) -> bool:
        return any(role and is_consumer(role) for role in self.roles_with(GetOp))

    @property
    def is_handed_on(self) -> bool:
        """Whether a leader computes its tiles for the other consumer."""
        readers = filter(None, self.roles_with(GetOp) - {self.writer})
        return bool(self.writer.leads) and self.parts == 1 and any(map(is_consumer, readers))

    @property
    def parts(self) -> int:
        """How many puts fill a tile."""
        puts = [use.operation for use in self.result.uses if isinstance(use.operation, PutOp)]
        return max((size_in_bytes(self.result) // size_in_bytes(put.value) for put in puts), default=1)

    def verify_(self) -> None:
        roles, writers, readers = self.roles_with(GetOp), self.roles_with(AnyPutOp), self.readers.value.data
        require(len(roles) == readers, f"the channel has {readers} readers, but {len(roles)} roles get from it")
        expected = "one role" if self.parts == 1 else f"{self.parts} roles"
        require(len(writers) == self.parts, f"{expected} must put into a channel, but {len(writers)} do")


def declaration(channel: SSAValue) -> ChannelOp:
    assert isinstance(channel.owner, ChannelOp)
    return channel.owner


class AnyPutOp(Op):
    """Wait for a free slot, and start to fill it. Subclasses repeat the operand, or xDSL would put it last."""

    channel = operand_def(ChannelType)


@irdl_op_definition
class PutOp(AnyPutOp):
    """Put a tile that is in registers, or this role's `part` of one."""

    name = "pipe.put"
    channel = operand_def(ChannelType)
    value = operand_def(TensorType)
    part = opt_prop_def(IntegerAttr)

    def verify_(self) -> None:
        verify_part(self.channel, self.value, self.part)


@irdl_op_definition
class AssembleOp(Op):
    """The tile of which each consumer has a part. `attn-assign-roles` turns it into a channel, laid out likewise."""

    name = "pipe.assemble"
    column_major = opt_prop_def(UnitAttr)
    source = operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(Pure())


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
class AcquireOp(AnyPutOp):
    """Wait for the free slot of a channel in tensor memory, to fill it with `pipe.multiply`."""

    name = "pipe.acquire"
    channel = operand_def(ChannelType)


class IssueOp(Op):
    """Start `target = a @ b`, added to `target` if `accumulate`. `a` meets the rows of `b` from `offset` on.

    With `halved`, each CTA of a cluster has half of the columns of `b`.
    """

    a = operand_def()
    b = operand_def()
    target = operand_def()
    accumulate = operand_def(i1)
    transpose_a = opt_prop_def(UnitAttr)
    transpose_b = opt_prop_def(UnitAttr)
    halved = opt_prop_def(UnitAttr)
    offset = prop_def(IntegerAttr)

    @property
    def stacked(self) -> bool:
        """A cluster lays a product of few rows over all lanes, with its right half below its left."""
        return self.halved is not None and shape_of(self.a)[1 if self.transpose_a else 0] < shape_of(self.target)[0]

    @property
    def depth(self) -> int:
        return shape_of(self.a)[0 if self.transpose_a else 1]

    def verify_(self) -> None:
        a, b, target = shape_of(self.a), shape_of(self.b), shape_of(self.target)
        a, b = a[::-1] if self.transpose_a else a, b[::-1] if self.transpose_b else b
        fits = len(a) == len(b) == 2 and self.offset.value.data + a[1] <= b[0]
        fits = fits and target == ((2 * a[0], b[1]) if self.stacked else (a[0], b[1] * (2 if self.halved else 1)))
        require(fits, f"cannot multiply {a} by {b}, from row {self.offset.value.data}, into {target}")


@irdl_op_definition
class MultiplyOp(IssueOp, PlannedOp):
    """Multiply into the slot that has been acquired. This role's releases take effect once its matmuls finish."""

    name = "pipe.multiply"
    a = operand_def(SlotType)
    b = operand_def(SlotType)
    target = operand_def(ChannelType)
    accumulate = operand_def(i1)


@irdl_op_definition
class PublishOp(Op):
    """Hand the acquired slot to its reader, once the matmuls into it have finished."""

    name = "pipe.publish"
    channel = operand_def(ChannelType)


@irdl_op_definition
class VacantOp(Op):
    """Stands for a slot where a branch did not get one. It must not be used."""

    name = "pipe.vacant"
    result = result_def(SlotType)
    traits = traits_def(Pure())


@irdl_op_definition
class GetOp(Op):
    """Wait for the next tile. Its slot may be read until it is released."""

    name = "pipe.get"
    channel = operand_def(ChannelType)
    result = result_def(SlotType)

    def verify_(self) -> None:
        verify_same_tile(self.channel, self.result)


def channel_of(slot: SSAValue) -> SSAValue:
    """The channel from which a slot was got, through any loops and branches."""
    while variable := variable_of(slot):
        slot = variable.sources[0]
    assert isinstance(slot.owner, GetOp)
    return slot.owner.channel


@irdl_op_definition
class ReleaseOp(Op):
    """Give a slot back to its channel."""

    name = "pipe.release"
    channel = operand_def(ChannelType)
    slot = operand_def(SlotType)

    def verify_(self) -> None:
        verify_same_tile(self.channel, self.slot)


@irdl_op_definition
class MeetOp(Op):
    """Wait until all the `consumers` have come this far. It is `tile.sync` for a program that they share."""

    name = "pipe.meet"
    consumers = prop_def(IntegerAttr)


def _verify_columns(slot: SSAValue, piece: SSAValue, column: IntegerAttr | None) -> None:
    if column is None:
        return verify_same_tile(slot, piece)
    (*rows, width), (*piece_rows, piece_width) = shape_of(slot), shape_of(piece)
    fits = rows == piece_rows and element_of(slot) == element_of(piece) and column.value.data + piece_width <= width
    require(fits, f"{slot.type} has no {piece.type} from column {column.value.data}")


@irdl_op_definition
class ReadOp(Op):
    """Copy a slot into registers, or the piece of it that starts at `column`."""

    name = "pipe.read"
    slot = operand_def(SlotType)
    column = opt_prop_def(IntegerAttr)
    result = result_def(TensorType)
    traits = traits_def(MemoryReadEffect())

    def verify_(self) -> None:
        _verify_columns(self.slot, self.result, self.column)


@irdl_op_definition
class UpdateOp(Op):
    """Overwrite a piece of a slot in tensor memory, for the channel's writer to build on."""

    name = "pipe.update"
    slot = operand_def(SlotType)
    value = operand_def(TensorType)
    column = prop_def(IntegerAttr)

    def verify_(self) -> None:
        _verify_columns(self.slot, self.value, self.column)


@irdl_op_definition
class SendOp(Op):
    """Store a slot, or that `part` of it, as `tile.store_box` stores a tile."""

    name = "pipe.send"
    kind = opt_prop_def(StringAttr)
    part = opt_prop_def(IntegerAttr)
    slot = operand_def(SlotType)
    descriptor = operand_def(DescriptorType)
    coordinates = var_operand_def(i32)

    def verify_(self) -> None:
        verify_box(self.descriptor, self.slot, self.coordinates, self.part)


Pipe = Dialect(
    "pipe",
    [
        *(RoleOp, ChannelOp, PutOp, PutBoxOp, PutGatherOp, AssembleOp, GetOp, ReleaseOp, ReadOp),
        *(AcquireOp, MultiplyOp, PublishOp, VacantOp, UpdateOp, SendOp, MeetOp),
    ],
    [ChannelType, SlotType],
)
