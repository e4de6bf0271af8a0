"""The distance of a key from a query, as one number for each thread plus a constant for each element.

Elements on one diagonal then have the same expression, so all that follows from the distance is computed once for
them: on sm90 that is 34 times for a thread's 64 elements.
"""

from dataclasses import dataclass
from typing import NamedTuple

from xdsl.dialects.builtin import i32
from xdsl.ir import SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import users
from attncc.dialects.functions import WRAPPING, unwrapped
from attncc.dialects.types import element_of, is_tile, shape_of
from attncc.passes.analysis.axes import COLUMNS, ROWS
from attncc.passes.analysis.match import kind_of, operands, unbroadcast

LANE_BITS = 0b110
"""The bits of a column's number that depend on the lane, in the layout of sm90's accumulators."""

_ROW_BITS = 0b110111
"""Those of a row's number that depend on the lane or the warp. In any other layout the numbers are the same."""

_SUMS = ("add", "sub", WRAPPING["add"], WRAPPING["sub"])


class _Term(NamedTuple):
    value: SSAValue
    sign: int
    axis: int | None
    """Along which it varies in the sum."""
    may_wrap: bool

    @property
    def is_range(self) -> bool:
        return isinstance(self.value.owner, tile.RangeOp)


@dataclass(frozen=True)
class Distance:
    """A sum in which the columns have just a range, from which something of the rows is taken. No address is that."""

    terms: list[_Term]

    @classmethod
    def of(cls, value: SSAValue) -> "Distance | None":
        is_matrix = len(shape_of(value)) == 2 and min(shape_of(value)) > 1 and element_of(value) == i32
        is_part = all(kind_of(result) in _SUMS for user in users(value) for result in user.results)
        if not is_matrix or kind_of(value) not in _SUMS or is_part:
            return None
        terms = _terms(value)
        columns, rows = ([term for term in terms if term.axis == axis] for axis in (COLUMNS, ROWS))
        if len(columns) != 1 or not columns[0].is_range:
            return None
        return cls(terms) if any(term.sign != columns[0].sign for term in rows) else None

    @property
    def may_wrap(self) -> bool:
        return any(term.may_wrap for term in self.terms)

    @property
    def has_diagonals(self) -> bool:
        return all(term.is_range for term in self.terms if term.axis is not None)

    def parts(self, b: Builder, whole_rows: bool) -> tuple[SSAValue, SSAValue]:
        """The thread's number, which is one of the distances, and the constants. A thread may have `whole_rows`."""
        base = constants = b.constant(0)
        own_bits = {ROWS: -1, COLUMNS: 0} if whole_rows else {ROWS: _ROW_BITS, COLUMNS: LANE_BITS}
        for term in sorted(self.terms, key=lambda term: term.axis is not None):
            value, kind = term.value, WRAPPING["add" if term.sign > 0 else "sub"]
            if term.axis is not None and len(shape_of(value)) == 1:
                value = b.expand(value, 1 - term.axis)
            if term.axis is not None and term.is_range:
                constants = b.map(kind, constants, b.map("and", value, ~own_bits[term.axis]))
                value = b.map("and", value, own_bits[term.axis])
            base = b.map(kind, base, value)
        return named(base, "base"), constants


def _terms(value: SSAValue, sign: int = 1, axis: int | None = None, may_wrap: bool = False) -> list[_Term]:
    value = unbroadcast(value)
    if len(shape := shape_of(value)) == 2:
        axis = ROWS if shape[COLUMNS] == 1 else COLUMNS
        if isinstance(value.owner, tile.ExpandOp):
            return _terms(value.owner.source, sign, axis, may_wrap)
    if is_tile(value) and (pair := operands(value, *_SUMS)):
        kind = kind_of(value) or ""
        signs, may_wrap = (sign, sign if unwrapped(kind) == "add" else -sign), may_wrap or kind != unwrapped(kind)
        return [term for x, own in zip(pair, signs, strict=True) for term in _terms(x, own, axis, may_wrap)]
    return [_Term(value, sign, axis if is_tile(value) else None, may_wrap)]
