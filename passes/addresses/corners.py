"""Read the mask of an access as the corner of its tile that is left: so many rows, and so many columns."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from xdsl.dialects.builtin import i1, i32, i64
from xdsl.ir import SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import defining_op
from attncc.dialects.types import element_of, shape_of
from attncc.passes.addresses.slopes import FALLING, FLAT, RISING, Slopes, UnevenError, first_element, inner_axis
from attncc.passes.analysis.contiguity import is_multiple
from attncc.passes.analysis.linear import Linear, Prover, linear
from attncc.passes.analysis.match import kind_of, number, operands

Axes = tuple[int | None, ...]
"""For each axis of the access, that of a value which runs along it."""

_FAR = 2**61
"""No tile starts beyond this, so a bound that lies further out keeps the same places."""


class Bound(NamedTuple):
    """The places along an axis that are kept: those at which `start` plus the place is under `end`. Both are i64."""

    start: SSAValue
    end: SSAValue

    @property
    def count(self) -> Linear:
        return linear(self.end) - linear(self.start)


class Corner(NamedTuple):
    is_live: SSAValue
    """A condition on the whole tile."""
    bounds: tuple[list[Bound], ...]
    """For each axis."""

    def places(self, b: Builder, axis: int, size: int) -> SSAValue:
        """How many are kept along an axis, or 0 unless the tile is live."""
        counts = (b.sub(bound.end, bound.start) for bound in self.bounds[axis])
        least = functools.reduce(functools.partial(b.map, "min"), counts, b.constant(size, i64))
        return b.select(self.is_live, b.cast(b.map("max", least, 0), i32), 0)


def corner_of(b: Builder, mask: SSAValue, slopes: Slopes) -> Corner:
    """Raises `UnevenError` for a mask of any other shape."""
    is_live, bounds = b.constant(True, i1), tuple(list[Bound]() for _ in shape_of(mask))
    for term, axes in _terms(mask, tuple(range(len(bounds)))):
        cut = [axis for axis, own in enumerate(axes) if _varies(term, own, slopes)]
        if len(cut) > 1:
            raise UnevenError
        if cut and (bound := _bound(b, term, axes[cut[0]], slopes)):
            bounds[cut[0]].append(bound)
        else:
            is_live = b.map("and", is_live, first_element(b, term))
    return Corner(is_live, bounds)


def _terms(mask: SSAValue, axes: Axes) -> Iterator[tuple[SSAValue, Axes]]:
    """The conditions that must all hold."""
    op = mask.owner
    if isinstance(op, tile.BroadcastOp | tile.ExpandOp) or (isinstance(op, tile.MapOp) and kind_of(mask) == "and"):
        for operand in op.operands:
            yield from _terms(operand, tuple(inner_axis(op, operand, axis) for axis in axes))
    elif (sides := operands(mask, "ne")) and number(sides[1]) == 0 and (choice := operands(sides[0], "select")):
        is_flag = number(choice[1]) and number(choice[2]) == 0 and shape_of(choice[0]) == shape_of(mask)
        yield from _terms(choice[0], axes) if is_flag else [(mask, axes)]
    else:
        yield mask, axes


def _varies(term: SSAValue, axis: int | None, slopes: Slopes) -> bool:
    if axis is None or kind_of(term) not in ("lt", "le", "gt", "ge"):
        return slopes.along(term, axis) != FLAT
    op = defining_op(term)
    return any(slopes.along(side, inner_axis(op, side, axis)) != FLAT for side in op.operands)


def _bound(b: Builder, comparison: SSAValue, axis: int | None, slopes: Slopes) -> Bound | None:
    """What a comparison leaves along an axis, or None if all its elements are as the first is."""
    op, kind = defining_op(comparison), kind_of(comparison)
    sides = list(op.operands)[:: 1 if kind in ("lt", "le") else -1]
    rises = [slopes.along(side, inner_axis(op, side, axis)) for side in sides]
    if element_of(sides[0]) not in (i32, i64) or not all(
        slopes.never_wraps(b, x, inner_axis(op, x, axis)) for x in sides
    ):
        raise UnevenError
    low, high = (_widened(b, first_element(b, side)) for side in sides)
    bound = Bound(low, b.add(high, int(kind in ("le", "ge"))))
    assert axis is not None
    if rises in ([RISING, FLAT], [FLAT, FALLING]):
        return None if Prover().never_negative(bound.count - shape_of(comparison)[axis]) else bound
    if rises in ([FLAT, RISING], [FALLING, FLAT]):  # it holds from the place `1 - count` on
        first_kept = b.sub(1, b.sub(bound.end, bound.start))
        if Prover().never_negative(bound.count - 1) or is_multiple(
            linear(first_kept).build(b, low), shape_of(comparison)[axis]
        ):
            return None
    raise UnevenError


def _widened(b: Builder, index: SSAValue) -> SSAValue:
    """In 64 bits, with room to spare for a difference."""
    form = linear(index)
    if index.type == i32 or (all(atom.type == i32 for atom in form.terms) and abs(form.constant) < _FAR):
        return b.cast(index, i64)
    return b.map("min", b.map("max", index, -_FAR), _FAR)
