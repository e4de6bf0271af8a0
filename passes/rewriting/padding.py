"""Giving more rows to tiles that are computed row by row, by repeating what they are computed from."""

from collections.abc import Collection

from xdsl.dialects import scf
from xdsl.ir import Operation, OpResult, SSAValue

from attncc.dialects import attn, tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import Control, variable_fed_by, variables_of
from attncc.dialects.internals import retype
from attncc.dialects.types import is_tile, shape_of
from attncc.passes.analysis.axes import ROWS, Axis, operand_axes
from attncc.passes.analysis.match import is_matmul_operand
from attncc.passes.analysis.memory import in_loop
from attncc.passes.rewriting.cutting import resized
from attncc.passes.rewriting.on_demand import OnDemand


def row_axes(op: Operation) -> list[Axis] | None:
    """The axis of each operand that runs along the rows of the result. A single row is not taken to stretch."""
    if not op.results or not is_tile(op.results[0]):
        return None
    if shape_of(op.results[0])[ROWS] == 1 and isinstance(op, tile.ElementwiseOp | tile.BroadcastOp):
        return [ROWS if is_tile(operand) else None for operand in op.operands]
    return operand_axes(op, ROWS)


def following_by_row(seeds: list[SSAValue]) -> set[SSAValue]:
    """The seeds, and the tiles in which each row is computed from the same row of one of them."""
    found, work = set[SSAValue](), list(seeds)
    while work:
        if (value := work.pop()) not in found:
            found.add(value)
            for use in value.uses:
                if variable := variable_fed_by(use):
                    work += variable.targets
                elif (axes := row_axes(use.operation)) and axes[use.index] == ROWS:
                    work += [x for x in use.operation.results if shape_of(x)[ROWS] == shape_of(value)[ROWS]]
    return found


class Padder(OnDemand[Axis]):
    """A form is the axis along which a tile is repeated. Tiles that are `padded` grow where they stand, at the end."""

    def __init__(self, padded: set[SSAValue], rows: int):
        super().__init__()
        self.padded, self.rows = padded, rows

    def pad(self, kernel: tile.KernelOp, writes: Collection[Operation]) -> None:
        """The `writes` get all the rows, so the caller must mask them. Other ops that cannot grow get the first."""
        ops = list(kernel.walk())
        for op in ops:
            if isinstance(op, Control | scf.YieldOp | scf.ConditionOp):
                continue
            if op in writes or (isinstance(op, attn.AnyAboveOp) and not self.padded.isdisjoint(op.operands)):
                self.demand(op, [ROWS] * len(op.operands))
            else:
                axes = None if self.padded.isdisjoint(op.results) else row_axes(op)
                self.demand(op, axes or [None] * len(op.operands))
        for variable in (variable for op in ops for variable in variables_of(op) if variable.value in self.padded):
            for port in variable.ports:
                self.demand_operand(*port, ROWS)
        self.finish()
        for value in [*self.padded, *(result for op in writes for result in op.results)]:
            retype(value, resized(value, ROWS, self.rows))

    def make(self, value: SSAValue, form: Axis) -> SSAValue:
        if form == (ROWS if value in self.padded else None):
            return value
        if form is None:
            return named(Builder.after_definition(value).value(tile.FirstRowsOp, value.type, value), value.name_hint)
        type_, size = resized(value, form, self.rows), shape_of(value)[form]
        if isinstance(value.owner, tile.RangeOp):
            b = Builder.after(value.owner)
            return b.map("and", b.range(self.rows), size - 1)
        if size > 1 and value not in self.padded and isinstance(value, OpResult) and _is_best_done_again(value.op):
            return self.copy(value, [type_], form, operand_axes(value.op, form) or ()).results[0]
        source = self.get(value, None)
        cls = tile.RepeatOp if size > 1 else tile.BroadcastOp
        return named(Builder.after_definition(source).value(cls, type_, source), value.name_hint)


def _is_best_done_again(op: Operation) -> bool:
    """Addresses must stay in sight of later passes. But a tile that is streamed beside the matmuls is loaded once."""
    if isinstance(op, tile.LoadOp):
        return len(shape_of(op.result)) == 1 or not in_loop(op) or any(map(is_matmul_operand, op.result.uses))
    return isinstance(op, tile.ElementwiseOp | tile.BroadcastOp | tile.ExpandOp)
