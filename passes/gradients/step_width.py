"""Give all the tiles of a loop's step another width, for `attn-widen-steps` and `attn-halve-steps`."""

from xdsl.dialects import scf
from xdsl.ir import Operation, OpResult, SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder, Operand
from attncc.dialects.control import defined_in, defining_op, variable_of, variables_of
from attncc.dialects.types import shape_of
from attncc.passes.analysis.axes import COLUMNS, ROWS, Axis, operand_axes
from attncc.passes.analysis.recurrence import as_sum
from attncc.passes.analysis.slices import dependents, first_effect
from attncc.passes.base import DeclinedError
from attncc.passes.rewriting.cutting import move_window, resized
from attncc.passes.rewriting.on_demand import OnDemand


class StepTiles:
    """The tiles along whose columns a step adds up. Raises `DeclinedError` unless that is all that the loop does."""

    def __init__(self, loop: scf.ForOp):
        self.loop, self.contracted = loop, _contracted(loop)
        widths = {shape_of(op.operands[index])[axis] for op, index, axis in self.contracted}
        if len(widths) != 1 or first_effect(loop):
            raise DeclinedError(loop, "the steps do more than add up along one axis")
        self.width = widths.pop()
        self.axes: dict[tuple[SSAValue, Axis], list[Axis]] = {}
        """Each tile with an axis that runs along those columns, and the axes of its operands or sources."""
        for op, index, axis in self.contracted:
            self._trace(op.operands[index], axis)
        self._check_branches()

    def _trace(self, value: SSAValue, axis: Axis) -> None:
        if axis is None or (value, axis) in self.axes:
            return
        op, variable = defining_op(value), variable_of(value)
        if variable and isinstance(op, scf.IfOp) and defined_in(value, self.loop):
            sources, axes = variable.sources, [axis] * len(variable.sources)
        else:
            sources, axes = op.operands, None if variable or len(op.results) != 1 else operand_axes(op, axis)
        if axes is None or shape_of(value)[axis] != self.width:
            raise DeclinedError(op, "this op needs the tile that it has")
        self.axes[value, axis] = list(axes)
        for source, own in zip(sources, axes, strict=True):
            self._trace(source, own)

    def _check_branches(self) -> None:
        """What a branch gives is resized in place, so no op that stays as it is may need it."""
        resized_ops = {defining_op(value) for value, _ in self.axes} | {op for op, _, _ in self.contracted}
        for value in (value for value, _ in self.axes if variable_of(value)):
            for use in (use for x in dependents([value], only=self._is_traced) for use in x.uses):
                if use.operation not in resized_ops and not isinstance(use.operation, scf.YieldOp):
                    raise DeclinedError(use.operation, "this op needs the tile that it has")

    def _is_traced(self, value: SSAValue) -> bool:
        return any((value, axis) in self.axes for axis in range(len(shape_of(value))))

    def resize(self, b: Builder, width: int, start: Operand = 0) -> None:
        """Have each step take so many columns, from `start` on. The builder comes before all of the step's tiles."""
        resizer = _Resizer(b, self, width, start)
        for op, index, axis in self.contracted:
            resizer.demand_operand(op, index, axis)
        resizer.finish()


def _contracted(loop: scf.ForOp) -> list[tuple[Operation, int, int]]:
    """The operands of the ops that give sums their terms, each with the axis that is added up."""
    found: list[tuple[Operation, int, int]] = []
    for total in map(as_sum, variables_of(loop)):
        if total is None or total.factor is not None:
            raise DeclinedError(loop, "the loop carries more than sums")
        for dot in total.products:
            found += (dot, 0, ROWS if dot.transpose_a else COLUMNS), (dot, 1, COLUMNS if dot.transpose_b else ROWS)
        for term in total.terms:
            if not isinstance(op := term.owner, tile.ReduceOp) or op.kind.data != "add" or not term.has_one_use():
                raise DeclinedError(loop, "a term of a sum is not itself a sum over the step's columns")
            found.append((op, 0, op.axis.value.data))
    return found


class _Resizer(OnDemand[Axis]):
    def __init__(self, b: Builder, tiles: StepTiles, width: int, start: Operand):
        super().__init__()
        self.b, self.loop, self.axes, self.width, self.start = b, tiles.loop, tiles.axes, width, start

    def make(self, value: SSAValue, form: Axis) -> SSAValue:
        if form is None:
            return value
        if variable := variable_of(value):
            self.demand_variable(variable, resized(value, form, self.width), form)
            return value
        assert isinstance(value, OpResult)
        types, axes = [resized(value, form, self.width)], self.axes[value, form]
        if defined_in(value, self.loop):
            copy = self.copy(value, types, form, axes)
        else:
            copy = self.b.like(value.op, list(map(self.get, value.op.operands, axes)), types)
        return move_window(copy.results[0], form, lambda _: self.start)
