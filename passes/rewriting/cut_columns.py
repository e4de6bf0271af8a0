"""Compute a matrix a few columns at a time, so that it never has to be in registers whole."""

import functools
from collections.abc import Collection, Sequence

from xdsl.ir import Operation, SSAValue

from attncc.dialects import attn, tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import replace, users
from attncc.dialects.types import element_of, is_tile, shape_of, tensor
from attncc.passes.analysis.match import number, operands


def switched(value: SSAValue) -> Sequence[SSAValue]:
    """The condition, the tile and the constant, if a scalar chooses between those two to give `value`."""
    choice = operands(value, "select")
    whole = choice and not is_tile(choice[0]) and choice[1].type == value.type
    return choice if whole and number(choice[2]) is not None else ()


def piece_of(b: Builder, value: SSAValue, index: int, width: int, ops: Collection[Operation], made: dict) -> SSAValue:
    """Piece `index` of a matrix, by computing the elementwise `ops` on pieces. `made` holds the pieces so far."""
    if value not in made and shape_of(value)[1:] not in ((), (1,)):
        if isinstance(op := value.owner, Operation) and op in ops:
            args = [piece_of(b, operand, index, width, ops, made) for operand in op.operands]
            made[value] = b.like(op, args, [tensor(element_of(value), (shape_of(value)[0], width))]).results[0]
        else:
            made[value] = b.piece(value, index, width)
    return made.get(value, value)


def cut_columns(value: SSAValue, widths: Sequence[int]) -> list[SSAValue]:
    """The pieces of a matrix. The ops that serve only it, and folds of their results, are done by piece too."""
    ops: list[Operation] = []
    block = value.owner.parent if isinstance(value.owner, Operation) else None
    for op in reversed(block.ops) if block and value.has_one_use() else ():
        if isinstance(op, tile.ElementwiseOp) and shape_of(op.result) == shape_of(value):
            readers = [user for user in users(op.result) if not isinstance(user, attn.FoldOp)]
            if op is value.owner or (readers and all(user in ops for user in readers)):
                ops.append(op)
    made: list[dict[SSAValue, SSAValue]] = [{} for _ in widths]

    def pieces(b: Builder, value: SSAValue) -> list[SSAValue]:
        return [piece_of(b, value, sum(widths[:i]) // width, width, ops, made[i]) for i, width in enumerate(widths)]

    for op in reversed(ops):
        own = pieces(Builder.before(op), op.results[0])
        for fold in (user for user in users(op.results[0]) if isinstance(user, attn.FoldOp)):
            b = Builder.before(fold)
            folds = [b.like(fold, [piece]).result for piece in own]
            replace(fold, [functools.reduce(functools.partial(b.map, fold.kind.data), folds)])
    return pieces(Builder.after_definition(value), value)
