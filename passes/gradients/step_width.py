"""Give all the tiles of a loop's step another width, for `attn-widen-steps` and `attn-halve-steps`."""

from xdsl.dialects import scf
from xdsl.ir import Operation, OpResult, SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder, Operand
from attncc.dialects.control import defined_in, variable_of, variables_of
from attncc.dialects.types import shape_of
from attncc.passes.analysis.axes import COLUMNS, ROWS, Axis
from attncc.passes.analysis.recurrence import as_sum
from attncc.passes.analysis.slices import first_effect
from attncc.passes.base import DeclinedError
from attncc.passes.gradients.drift import Drifts
from attncc.passes.rewriting.cutting import move_window, resized
from attncc.passes.rewriting.on_demand import OnDemand


class StepTiles:
    """The tiles along whose columns a step adds up. Raises `DeclinedError` unless that is all that the loop does."""

    def __init__(self, loop: scf.ForOp):
        self._operands = _contracted(loop)
        widths = {shape_of(op.operands[index])[axis] for op, index, axis in self._operands}
        if len(widths) != 1 or first_effect(loop):
            raise DeclinedError(loop, "the steps do more than add up along one axis")
        self.width = widths.pop()
        self._drifts = Drifts(loop, self.width)
        for op, index, axis in self._operands:
            self._drifts.require_none(op.operands[index], axis)

    def resize(self, b: Builder, width: int, start: Operand = 0) -> None:
        """Have each step take so many columns, from `start` on. The builder comes before all of the step's tiles."""
        resizer = _Resizer(b, self._drifts, width, start)
        for op, index, axis in self._operands:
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
    def __init__(self, b: Builder, drifts: Drifts, width: int, start: Operand):
        super().__init__()
        self.b, self.loop, self.axes, self.width, self.start = b, drifts.loop, drifts.axes, width, start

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
