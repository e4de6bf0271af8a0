"""Layouts in which a reshaped or permuted accumulator stays in its registers, for `attn-assign-layouts`."""

from typing import NamedTuple

import numpy as np

from attncc.dialects import pipe, tile
from attncc.dialects.layout import Layout, LinearLayout, MmaLayout
from attncc.dialects.syntax import from_attribute
from attncc.dialects.types import Shape, shape_of

Rearrangement = tile.ReshapeOp | tile.PermuteOp


class _Steps(NamedTuple):
    """For each bit of the number of a register, a lane and a warp, how far it moves along each axis."""

    registers: list[Shape]
    lanes: list[Shape]
    warps: list[Shape]


def goes_to_shared_memory(op: Rearrangement) -> bool:
    """Whether the result is only rearranged further and then put in a channel, which can be done from any layout."""
    use = op.result.get_unique_use()
    if use is not None and isinstance(use.operation, Rearrangement):
        return goes_to_shared_memory(use.operation)
    return use is not None and isinstance(use.operation, pipe.PutOp)


def rearranged(op: Rearrangement, source: Layout) -> LinearLayout | None:
    """The layout of the result in which no element has moved, if the source is in an accumulator's or such a one."""
    before, after = shape_of(op.source), shape_of(op.result)
    if (steps := _steps_of(source, before)) is None:
        return None

    def moved(step: Shape) -> Shape:
        if isinstance(op, tile.PermuteOp):
            return tuple(step[axis] for axis in from_attribute(op.order))
        return tuple(map(int, np.unravel_index(np.ravel_multi_index(step, before), after)))

    return LinearLayout.of(*([moved(step) for step in part] for part in steps), after)


def _steps_of(layout: Layout, shape: Shape) -> _Steps | None:
    if isinstance(layout, LinearLayout):
        return _Steps(*map(from_attribute, layout.parameters[:3]))
    if not isinstance(layout, MmaLayout) or shape[0] < (covered := 16 * layout.warps.value.data) or shape[1] < 8:
        return None
    further = [(0, column) for column in _doubling(8, shape[1])] + [(row, 0) for row in _doubling(covered, shape[0])]
    lanes = [(0, 2), (0, 4), (1, 0), (2, 0), (4, 0)]
    return _Steps([(0, 1), (8, 0), *further], lanes, [(row, 0) for row in _doubling(16, covered)])


def _doubling(start: int, end: int) -> list[int]:
    return [1 << bit for bit in range(start.bit_length() - 1, end.bit_length() - 1)]
