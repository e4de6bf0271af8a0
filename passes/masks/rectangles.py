"""Apply an `or` of many rectangles at the cost of one, for `attn-drop-full-masks`."""

import functools

from xdsl.dialects.builtin import i1
from xdsl.ir import SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder, Values
from attncc.dialects.types import is_tile, shape_of
from attncc.passes.analysis.match import operands, unbroadcast

_FEWEST, _BITS = 4, 31


def pack_rectangles(b: Builder, mask: SSAValue) -> SSAValue:
    """The same mask, from a bit for each rectangle in each row and each column. It holds where both have one bit."""
    alternatives = {alternative: _split(b, alternative, "and") for alternative in _split(b, mask, "or")}
    rectangles = [x for x, factors in alternatives.items() if all(map(_is_thin, factors)) and not _is_thin(x)][:_BITS]
    if len(rectangles) < _FEWEST:
        return mask
    rows = columns = b.constant(0)
    for bit, factors in enumerate(map(alternatives.__getitem__, rectangles)):
        of_columns = [factor for factor in factors if shape_of(factor)[-1:] not in ((), (1,))]
        rows = b.map("or", rows, _bit_where(b, bit, [factor for factor in factors if factor not in of_columns]))
        columns = b.map("or", columns, _bit_where(b, bit, of_columns))
    others = [alternative for alternative in alternatives if alternative not in rectangles]
    return b.any_of(b.map("ne", b.map("and", rows, columns), 0), *others)


def _split(b: Builder, value: SSAValue, kind: str) -> list[SSAValue]:
    """The operands of a tree of `and`s, or of `or`s."""
    value = unbroadcast(value)
    if isinstance(expand := value.owner, tile.ExpandOp) and operands(expand.source, kind):
        return [b.expand(x, expand.axis.value.data) if is_tile(x) else x for x in _split(b, expand.source, kind)]
    return [leaf for operand in operands(value, kind) for leaf in _split(b, operand, kind)] or [value]


def _is_thin(value: SSAValue) -> bool:
    return sum(size > 1 for size in shape_of(value)) < 2


def _bit_where(b: Builder, bit: int, conditions: Values) -> SSAValue:
    return b.select(functools.reduce(functools.partial(b.map, "and"), conditions, b.constant(True, i1)), 1 << bit, 0)
