"""Making an access through pointers touch fewer elements."""

from typing import TypeGuard

from xdsl.ir import Operation, SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder
from attncc.dialects.types import shape_of
from attncc.passes.analysis.axes import ROWS

Access = tile.LoadOp | tile.StoreOp | tile.AtomicOp


def is_maskable(op: Operation) -> TypeGuard[tile.StoreOp | tile.AtomicOp]:
    if isinstance(op, tile.AtomicOp):
        return op.expected is None and op.result.first_use is None
    return isinstance(op, tile.StoreOp)


def narrow_mask(access: Access, keep: SSAValue) -> None:
    """Leave out the elements where `keep` is false. It may be a scalar, or have axes that stretch."""
    b = Builder.before(access)
    mask = b.map("and", access.mask, keep) if access.mask else b.broadcast(keep, shape_of(access.pointers))
    if isinstance(access, tile.LoadOp):
        access.operands[1] = mask
    else:
        access.operands = [access.pointers, access.value, mask]


def keep_first_rows(access: Access, count: SSAValue) -> None:
    b, shape = Builder.before(access), shape_of(access.pointers)
    keep = b.map("lt", b.range(shape[ROWS]), count)
    for axis in range(1, len(shape)):
        keep = b.expand(keep, axis)
    narrow_mask(access, keep)
