"""Whether the tiles of a loop's next step simply continue those of this one, so that one wide step can do both.

The *drift* of a tile along an axis is what one step adds to it, less what moving `width` places along the axis does.
`64 * step + arange(64)` has none, and nor has anything that is computed from such tiles element by element.
"""

from collections import Counter

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from attncc.dialects import tile
from attncc.dialects.control import defined_in, defining_op, variable_of
from attncc.dialects.functions import unwrapped
from attncc.dialects.types import is_float, is_tile, shape_of
from attncc.passes.analysis.axes import Axis, box_dimension, operand_axes
from attncc.passes.analysis.match import kind_of, number
from attncc.passes.analysis.slices import dependents
from attncc.passes.base import DeclinedError

Drift = dict[frozenset[tuple[SSAValue, int]], int]
"""A polynomial in scalars that the loop does not change: the factor of each product of powers."""

_CONSTANT = frozenset[tuple[SSAValue, int]]()


def _sum(first: Drift, second: Drift, sign: int) -> Drift:
    total = {key: first.get(key, 0) + sign * second.get(key, 0) for key in first | second}
    return {key: factor for key, factor in total.items() if factor}


def _times(drift: Drift, scalar: SSAValue) -> Drift:
    if (constant := number(scalar)) is not None:
        return {key: factor * int(constant) for key, factor in drift.items()}
    if kind_of(scalar) == "cast":
        return _times(drift, defining_op(scalar).operands[0])
    if kind_of(scalar) in ("mul", "mul_wrap"):
        first, second = defining_op(scalar).operands
        return _times(_times(drift, first), second)
    return {frozenset((Counter(dict(key)) + Counter([scalar])).items()): factor for key, factor in drift.items()}


class Drifts:
    def __init__(self, loop: scf.ForOp, width: int):
        self.loop, self.width, self.step = loop, width, loop.body.block.args[0]
        self.by_step = dependents(loop.body.block.args, within=loop)
        self.axes: dict[tuple[SSAValue, Axis], list[Axis]] = {}
        """For each tile that has been looked at along an axis, the axes of the operands or sources."""
        self._known: dict[tuple[SSAValue, Axis], Drift] = {}

    def require_none(self, value: SSAValue, axis: Axis) -> None:
        if self.of(value, axis):
            raise DeclinedError(defining_op(value), "the next step's tile does not continue this one")

    def of(self, value: SSAValue, axis: Axis) -> Drift:
        """Raises `DeclinedError` if it is not the same in all steps."""
        if value is self.step:
            return {_CONSTANT: 1}
        if axis is None and value not in self.by_step:
            return {}
        if (value, axis) not in self._known:
            self._known[value, axis] = self._find(value, axis)
        return self._known[value, axis]

    def _find(self, value: SSAValue, axis: Axis) -> Drift:
        op, variable = defining_op(value), variable_of(value)
        if variable and isinstance(op, scf.IfOp) and defined_in(value, self.loop) and op.cond not in self.by_step:
            sources, axes = variable.sources, [axis] * len(variable.sources)
        else:
            sources, axes = op.operands, [None] * len(op.operands) if axis is None else operand_axes(op, axis)
            is_made_for_step = isinstance(op, tile.ReshapeOp) and self.width not in shape_of(op.source)
            if variable or axes is None or len(op.results) > 1 or (axis is not None and is_made_for_step):
                raise DeclinedError(op, "this op cannot take the tiles of two steps as one")
        self.axes[value, axis] = axes
        drifts = [self.of(source, own) for source, own in zip(sources, axes, strict=True)]
        if isinstance(op, tile.RangeOp):
            return {_CONSTANT: -self.width}
        if isinstance(op, tile.LoadBoxOp) and axis is not None:
            dimension = box_dimension(op, axis)
            assert dimension is not None
            drifts[1 + dimension] = _sum(drifts[1 + dimension], {_CONSTANT: self.width}, -1)
        if not any(drifts):
            return {}
        if is_float(value) or (drift := self._through(op, drifts)) is None:
            raise DeclinedError(op, "the next step's tile does not continue this one")
        return drift

    def _through(self, op: Operation, drifts: list[Drift]) -> Drift | None:
        """That of an integer or a pointer that is linear in its operands."""
        kind = unwrapped(kind_of(op.results[0]) or "")
        if isinstance(op, tile.BroadcastOp | tile.ExpandOp | tile.PermuteOp | tile.AssumeOp) or kind == "cast":
            return drifts[0]
        if kind in ("add", "offset", "sub"):
            return _sum(drifts[0], drifts[1], -1 if kind == "sub" else 1)
        factor = op.operands[-1]
        if kind == "mul" and not is_tile(factor) and factor not in self.by_step:
            return _times(drifts[0], factor)
        if kind == "mul" and not is_tile(factor := op.operands[0]) and factor not in self.by_step:
            return _times(drifts[1], factor)
        return None
