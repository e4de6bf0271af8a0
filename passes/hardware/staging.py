"""Send box stores through buffers in shared memory, for `attn-insert-barriers`."""

from xdsl.ir import Attribute

from attncc.dialects import hw, pipe, tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import erase, find
from attncc.dialects.types import BufferType, SlotType, element_of, layout_of, shape_of, tensor, tile_of

Staging = tuple[pipe.RoleOp | None, Attribute]
"""The stores of one role that have the same tile share a buffer."""


def staging_of(store: tile.StoreBoxOp) -> Staging:
    return pipe.role_around(store), tile_of(store.value)


def stage_stores(kernel: tile.KernelOp, pieces_of: dict[Staging, int], top: Builder) -> None:
    """Write each piece to the buffer once the previous one has left it, so a copy runs under whatever comes next."""
    buffers = {}
    for (role, type_), pieces in pieces_of.items():
        rows, columns = shape_of(type_)
        piece = BufferType(tensor(element_of(type_), (rows, columns // pieces)))
        buffers[role, type_] = named(top.value(hw.BufferOp, piece, slots=1), "staging")
    for store in find(kernel, tile.StoreBoxOp):
        b, buffer, pieces = Builder.before(store), buffers[staging_of(store)], pieces_of[staging_of(store)]
        descriptor, (*outer, column), (rows, width) = store.descriptor, store.coordinates, shape_of(buffer)
        if pieces > 1:
            descriptor = kernel.with_box(descriptor, (*shape_of(descriptor)[:-1], width))
        slot = b.value(hw.SlotOp, SlotType(tile_of(buffer)), buffer, b.constant(0))
        type_ = tensor(element_of(buffer), (rows, width), layout_of(store.value))
        for index in range(pieces):
            value = store.value if pieces == 1 else b.value(tile.PieceOp, type_, store.value, index=index)
            b.create(hw.CopyOutWaitOp, written=store.ordered if index == 0 else None)
            b.create(hw.WriteOp, slot, value)
            b.create(hw.FenceOp)
            corner = *outer, b.add(column, index * width)
            b.create(hw.CopyOutOp, slot, descriptor, *corner, kind=store.kind, ordered=store.ordered)
        erase(store)
    for role in dict.fromkeys(role for role, _ in pieces_of if role):
        Builder.at_end(role.body.block).create(hw.CopyOutWaitOp)
