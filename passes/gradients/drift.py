"""Whether the tiles of a loop's next step simply continue those of this one, so that one wide step can do both.

The *drift* of a tile along an axis is what one step adds to it, less what moving a step's width along the axis does.
`64 * step + arange(64)` has none, and nor has anything that is computed from such tiles element by element.
"""

import functools
from collections import Counter

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from attncc.dialects import tile
from attncc.dialects.control import defining_op, variable_of
from attncc.dialects.functions import unwrapped
from attncc.dialects.types import is_float, is_tile
from attncc.passes.analysis.axes import Axis, box_dimension
from attncc.passes.analysis.match import kind_of, number
from attncc.passes.analysis.slices import dependents
from attncc.passes.base import DeclinedError
from attncc.passes.gradients.step_width import StepTiles

Drift = dict[frozenset[tuple[SSAValue, int]], int]
"""A polynomial in scalars that the loop does not change: the factor of each product of powers."""

_CONSTANT = frozenset[tuple[SSAValue, int]]()

_BROKEN = "the next step's tile does not continue this one"


def check_steps_continue(tiles: StepTiles) -> None:
    """Raises `DeclinedError` if any term of a sum has a drift."""
    step = tiles.loop.body.block.args[0]
    by_step = dependents(tiles.loop.body.block.args, within=tiles.loop)

    @functools.cache
    def drift_of(value: SSAValue, axis: Axis) -> Drift:
        if value is step:
            return {_CONSTANT: 1}
        if axis is None and value not in by_step:
            return {}
        op, variable = defining_op(value), variable_of(value)
        if variable and not (isinstance(op, scf.IfOp) and op.cond not in by_step):
            raise DeclinedError(op, _BROKEN)
        sources = variable.sources if variable else op.operands
        drifts = list(map(drift_of, sources, [None] * len(sources) if axis is None else tiles.axes[value, axis]))
        if isinstance(op, tile.RangeOp):
            return {_CONSTANT: -tiles.width}
        if isinstance(op, tile.LoadBoxOp) and axis is not None:
            position = 1 + (box_dimension(op, axis) or 0)
            drifts[position] = _sum(drifts[position], {_CONSTANT: tiles.width}, -1)
        if not any(drifts):
            return {}
        if is_float(value) or (drift := _through(op, drifts, by_step)) is None:
            raise DeclinedError(op, _BROKEN)
        return drift

    for op, index, axis in tiles.contracted:
        if drift_of(op.operands[index], axis):
            raise DeclinedError(op, _BROKEN)


def _through(op: Operation, drifts: list[Drift], by_step: set[SSAValue]) -> Drift | None:
    """That of an integer or a pointer that is linear in its operands."""
    kind = unwrapped(kind_of(op.results[0]) or "")
    if isinstance(op, tile.BroadcastOp | tile.ExpandOp | tile.PermuteOp | tile.AssumeOp) or kind == "cast":
        return drifts[0]
    if kind in ("add", "offset", "sub"):
        return _sum(drifts[0], drifts[1], -1 if kind == "sub" else 1)
    for drift, factor in zip(drifts, reversed(op.operands), strict=True) if kind == "mul" else ():
        if not is_tile(factor) and factor not in by_step:
            return _times(drift, factor)
    return None


def _sum(first: Drift, second: Drift, sign: int) -> Drift:
    total = {key: first.get(key, 0) + sign * second.get(key, 0) for key in first | second}
    return {key: factor for key, factor in total.items() if factor}


def _times(drift: Drift, scalar: SSAValue) -> Drift:
    if (constant := number(scalar)) is not None:
        return {key: factor * int(constant) for key, factor in drift.items()}
    if kind_of(scalar) in ("cast", "mul", "mul_wrap"):
        return functools.reduce(_times, defining_op(scalar).operands, drift)
    return {frozenset((Counter(dict(key)) + Counter([scalar])).items()): factor for key, factor in drift.items()}
