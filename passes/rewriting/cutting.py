"""Make an op compute a window of its tile: a consumer's part, a CTA's half, or a piece of a few columns."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from xdsl.ir import Attribute, Operation, SSAValue

from attncc.dialects import attn, pipe, tile
from attncc.dialects.builder import Builder, Operand
from attncc.dialects.control import ancestors, replace, users
from attncc.dialects.internals import retype
from attncc.dialects.syntax import to_attribute
from attncc.dialects.types import element_of, is_tile, shape_of, tensor
from attncc.passes.analysis.axes import box_dimension
from attncc.passes.analysis.match import number, operands


def resized(value: SSAValue, axis: int, size: int) -> Attribute:
    return tensor(element_of(value), [size if index == axis else old for index, old in enumerate(shape_of(value))])


def move_box(op: tile.LoadBoxOp | tile.StoreBoxOp, axis: int, size: int, start: Operand) -> None:
    """Give a box `size` rows or columns, from `start` on."""
    kernel = next(outer for outer in ancestors(op) if isinstance(outer, tile.KernelOp))
    box, dimension = list(shape_of(op.descriptor)), box_dimension(op, axis, size)
    assert dimension is not None
    b, inner = Builder.before(op), math.prod(box[dimension + 1 : -1])
    position, box[dimension] = len(op.operands) - len(box) + dimension, size // inner
    op.operands[position] = b.add(op.operands[position], start if inner == 1 else b.map("div", start, inner))
    op.operands[0] = kernel.with_box(op.descriptor, box)
    for result in op.results:
        retype(result, resized(result, axis, size))


def move_window(value: SSAValue, axis: int, start: Callable[[Builder], Operand]) -> SSAValue:
    """Finish the copy of an op whose result has been cut. Most take their window from their operands, and are done."""
    op = value.owner
    if isinstance(op, tile.RangeOp):
        b = Builder.after(op)
        return b.add(value, start(b))
    if isinstance(op, tile.LoadBoxOp):
        move_box(op, axis, shape_of(value)[axis], start(Builder.before(op)))
    elif isinstance(op, pipe.ReadOp) and isinstance(column := start(Builder.before(op)), int):
        op.properties["column"] = to_attribute(column + (op.column.value.data if op.column else 0))
    return value


@dataclass
class Piece:
    """Piece `index` of each tile that is asked for, of `width` columns. So a matrix need never be whole in registers.

    An op that `through` accepts is done again on pieces. The result of any other is cut.
    """

    index: int
    width: int
    through: Callable[[Operation], bool]
    made: dict[SSAValue, SSAValue] = field(default_factory=dict)

    def of(self, b: Builder, value: SSAValue) -> SSAValue:
        if value not in self.made and shape_of(value)[-1:] not in ((), (1,)):
            self.made[value] = self.make(b, value)
        return self.made.get(value, value)

    def make(self, b: Builder, value: SSAValue) -> SSAValue:
        op, axis = value.owner, len(shape_of(value)) - 1
        if not isinstance(op, Operation) or not self.through(op):
            return b.piece(value, self.index, self.width)
        args = [operand if isinstance(op, pipe.ReadOp) else self.of(b, operand) for operand in op.operands]
        copy = b.like(op, args, [resized(value, axis, self.width)])
        return move_window(copy.results[0], axis, lambda _: self.index * self.width)


def cut_columns(value: SSAValue, widths: Sequence[int]) -> list[SSAValue]:
    """The pieces of a matrix. The ops that serve only it, and folds of their results, are done by piece too."""
    ops: list[Operation] = []
    block = value.owner.parent if isinstance(value.owner, Operation) else None
    for op in reversed(block.ops) if block and value.has_one_use() else ():
        if isinstance(op, tile.ElementwiseOp) and shape_of(op.result) == shape_of(value):
            readers = [user for user in users(op.result) if not isinstance(user, attn.FoldOp)]
            if op is value.owner or (readers and all(user in ops for user in readers)):
                ops.append(op)
    pieces = [Piece(sum(widths[:index]) // width, width, ops.__contains__) for index, width in enumerate(widths)]
    for op in reversed(ops):
        own = [piece.of(Builder.before(op), op.results[0]) for piece in pieces]
        for fold in (user for user in users(op.results[0]) if isinstance(user, attn.FoldOp)):
            b = Builder.before(fold)
            folds = [b.like(fold, [piece]).result for piece in own]
            replace(fold, [functools.reduce(functools.partial(b.map, fold.kind.data), folds)])
    b = Builder.after_definition(value)
    return [piece.of(b, value) for piece in pieces]


def switched(value: SSAValue) -> Sequence[SSAValue]:
    """The condition, the tile and the constant, if a scalar chooses between those two to give `value`."""
    choice = operands(value, "select")
    whole = choice and not is_tile(choice[0]) and choice[1].type == value.type
    return choice if whole and number(choice[2]) is not None else ()
