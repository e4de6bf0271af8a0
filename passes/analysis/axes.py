"""The table of each op's axes: how its operands must be cut, to give its result cut along one."""

import math

from xdsl.ir import Operation

from attncc.dialects import attn, grad, hw, tile
from attncc.dialects.control import defining_op
from attncc.dialects.layout import RepackOp
from attncc.dialects.syntax import from_attribute
from attncc.dialects.types import is_tile, shape_of

Axis = int | None
"""The axis along which a tile is cut, or None for the whole tile."""

ROWS, COLUMNS = 0, 1

UNCUTTABLE_BOX = "the rows of this box do not lie along one dimension of one descriptor"


def operand_axes(op: Operation, axis: int) -> list[Axis] | None:
    """The axis of each operand that runs along this axis of the result. None if the op mixes elements along it."""
    shape = shape_of(op.results[0])
    match op:
        case tile.ElementwiseOp() | tile.BroadcastOp() | tile.LoadOp() | hw.PinOp() | grad.StandInOp():
            return [axis if is_tile(x) and shape_of(x)[axis] > 1 else None for x in op.operands]
        case tile.ExpandOp():
            return [axis - (axis > op.axis.value.data)]
        case tile.PermuteOp():
            return [from_attribute(op.order)[axis]]
        case tile.ReshapeOp():  # two axes run along each other if as many elements lie outside both
            source, outside = shape_of(op.source), math.prod(shape[:axis])
            return [i for i, size in enumerate(source) if size > 1 and math.prod(source[:i]) == outside] or None
        case RepackOp() if axis == ROWS:
            return [1 - op.axis.value.data]
        case tile.ReduceOp():
            return [axis + (axis >= op.axis.value.data)]
        case tile.CombineOp() if op.kind.data == "reduce":
            return [axis + (axis >= op.axis.value.data)] * len(op.operands)
        case tile.CombineOp() if axis != op.axis.value.data:
            return [axis] * len(op.operands)
        case tile.PieceOp() | attn.FoldOp() if axis < len(shape) - 1:
            return [axis]
        case tile.DotOp() if axis == ROWS:
            return [COLUMNS if op.transpose_a else ROWS, None, ROWS]
        case tile.DotOp():
            return [None, ROWS if op.transpose_b else COLUMNS, COLUMNS]
        case attn.SoftmaxOp() if axis == ROWS:
            return [ROWS, None, None, ROWS]
        case tile.RangeOp():
            return []
        case tile.LoadBoxOp() if box_dimension(op, axis) is not None:
            return [None] * len(op.operands)
    return None


def box_dimension(op: tile.LoadBoxOp | tile.StoreBoxOp, axis: int, size: int = 1) -> int | None:
    """The dimension of a box along which to cut this axis of its matrix, if there is one and the box can be changed.

    Rows may lie along several, as a query's heads and the queries do. Parts of `size` rows are then cut from the first.
    """
    box = shape_of(op.descriptor)
    dimensions = [len(box) - 1] if axis == COLUMNS else [index for index, size in enumerate(box[:-1]) if size > 1]
    is_parameter = isinstance(defining_op(op.descriptor), tile.KernelOp)
    return (
        dimensions[0] if dimensions and size % math.prod(box[x] for x in dimensions[1:]) == 0 and is_parameter else None
    )


def keeps_columns(op: Operation) -> bool:
    """Whether an op is arithmetic in which each column of the result needs only the same column of the operands."""
    if not isinstance(op, tile.ElementwiseOp | tile.BroadcastOp | tile.ExpandOp | tile.ReshapeOp | hw.PinOp):
        return False
    shape = shape_of(op.results[0])
    if not shape or (axes := operand_axes(op, len(shape) - 1)) is None:
        return False
    return all(axis is None or shape_of(x)[axis:] == shape[-1:] for x, axis in zip(op.operands, axes, strict=True))
