"""What a mask does in a whole block of scores, from the extremes of what it computes for the rows and the columns.

That takes work for each query and each key, but none for each score. The nodes that come out expect `q_idx` and
`kv_idx` to be matrices in which the blocks lie side by side, and they have one element for each block.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from attncc.library.mods.expression import RANGES, Element, Node, apply, cast, constant, in_order, test, where
from attncc.library.mods.tape import POSITIONS

COLUMNS_OF_A_BLOCK = 8
"""Of those matrices. A thread goes down a column, so that threads need hardly talk."""

_MOST_EXTREMES = 24
"""Each takes two reductions, which are slow to compile."""

_RISING = ("{0} + {1}", "tl.minimum({0}, {1})", "tl.maximum({0}, {1})")
_CASTS = ("{0}.to(tl.int32)", "{0}.to(tl.int64)")
_RISING_IN_FIRST = ("{0} * {1}", "{0} // {1}", "{0} >> {1}")
"""If the second operand is a positive number."""
_FALLING_IN_LAST = ("{0} - {1}", "-{0}", "~{0}", "{0} > {1}", "{0} >= {1}")
_FALLING_IN_FIRST = ("{0} < {1}", "{0} <= {1}")


class Span(NamedTuple):
    """No element is under `low` or over `high`. For a mask: whether all hold, and whether any may."""

    low: Node
    high: Node


def span_of(keep: Node) -> Span:
    nodes = in_order(keep, _sources)
    if sum(len(node.inputs & POSITIONS) == 1 for node in nodes) > _MOST_EXTREMES:
        return _static(keep)
    spans = _Spans()
    for node in nodes:
        spans.add(node)
    return spans.found[keep]


def _sources(node: Node) -> Sequence[Node]:
    """What a value of both positions is a function of. Other values are simply computed."""
    if not node.inputs >= POSITIONS:
        return ()
    return node.origin.indices if isinstance(node.origin, Element) else node.args


def _static(node: Node) -> Span:
    return Span(constant(node.bounds.low, node.kind), constant(node.bounds.high, node.kind))


def _extreme(name: str, x: Node) -> Node:
    if x.kind == "int1":
        return cast(_extreme(name, cast(x, "int32")), "int1")
    of_columns, width = apply(f"tl.{name}({{0}}, 0)", x), COLUMNS_OF_A_BLOCK
    return apply(f"tl.{name}({{0}}.reshape({{0}}.shape[0] // {width}, {width}), 1)", of_columns, bounds=x.bounds)


def _both(x: Node, y: Node) -> Node:
    return test("{0} & {1}", x, y)


def _at_corner(result: Node) -> Node:
    """The value for a block's first query and first key."""
    copies: dict[Node, Node] = {}
    for node in in_order(result, lambda node: node.args):
        is_position = node.template in POSITIONS
        copies[node] = _extreme("min", node) if is_position else replace(node, args=tuple(map(copies.get, node.args)))
    return copies[result]


class _Spans:
    def __init__(self) -> None:
        self.found: dict[Node, Span] = {}
        """For integers and booleans. A float may be NaN, so it has none."""
        self.steady: dict[Node, Node] = {}
        """Whether a value is known to be the same throughout a block."""

    def add(self, node: Node) -> None:
        """Its sources must have been added."""
        if sources := _sources(node):
            self.steady[node] = functools.reduce(_both, (self.steady[x] for x in sources))
            if not node.is_float:
                self.found[node] = self._by_rule(node) or self._if_steady(node)
        elif node.inputs.isdisjoint(POSITIONS):
            self.steady[node], self.found[node] = constant(True, "int1"), Span(node, node)
        elif node.is_float:
            self.steady[node] = constant(False, "int1")
        else:
            self.found[node] = Span(_extreme("min", node), _extreme("max", node))
            self.steady[node] = test("{0} == {1}", *self.found[node])

    def _if_steady(self, node: Node) -> Span:
        """This decides a mask that looks whole blocks up in a table."""
        corner = _at_corner(node)
        return Span(*(cast(where(self.steady[node], corner, end), node.kind) for end in _static(node)))

    def _by_rule(self, node: Node) -> Span | None:
        may_wrap = node.kind in ("int64", "uint64") and node.bounds == RANGES[node.kind]
        if may_wrap or isinstance(node.origin, Element) or any(x.is_float for x in node.args):
            return None
        template, x, y = node.template, self.found[node.args[0]], self.found[node.args[-1]]

        def at(*ends: Node) -> Node:
            return replace(node, args=ends[-len(node.args) :])

        is_logical = template in ("{0} & {1}", "{0} | {1}") and node.kind == "int1"
        keeps_value = template in _CASTS and node.args[0].bounds.within(node.bounds)
        is_scaled = template in _RISING_IN_FIRST and (node.args[1].number or 0) > 0
        if is_logical or keeps_value or is_scaled or template in _RISING:
            return Span(at(x.low, y.low), at(x.high, y.high))
        if template in _FALLING_IN_LAST:
            return Span(at(x.low, y.high), at(x.high, y.low))
        if template in _FALLING_IN_FIRST:
            return Span(at(x.high, y.low), at(x.low, y.high))
        if template == "tl.abs({0})":
            nearest = apply("tl.maximum(tl.maximum({0}, -{1}), 0)", *x, bounds=node.bounds)
            return Span(nearest, apply("tl.maximum(-{0}, {1})", *x, bounds=node.bounds))
        if template in ("{0} == {1}", "{0} != {1}"):
            every = test("({0} >= {3}) & ({1} <= {2})", *x, *y)
            some = test("({1} >= {2}) & ({0} <= {3})", *x, *y)
            return Span(every, some) if "==" in template else Span(test("~{0}", some), test("~{0}", every))
        if template == "tl.where({0}, {1}, {2})":
            return _chosen(x, self.found[node.args[1]], y, node)
        return None


def _chosen(condition: Span, x: Span, y: Span, like: Node) -> Span:
    hulls = ("{2} & {3}", "{2} | {3}") if like.kind == "int1" else ("tl.minimum({2}, {3})", "tl.maximum({2}, {3})")
    templates = (f"tl.where({{0}}, {{2}}, tl.where({{1}}, {hull}, {{3}}))" for hull in hulls)
    return Span(
        *(apply(text, *condition, p, q, bounds=like.bounds) for text, p, q in zip(templates, x, y, strict=True))
    )
