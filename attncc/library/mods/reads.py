"""How to tell whether a mod reads a captured tensor out of range.

An index that is an argument or a number is checked against the sizes of a call. For any other, a probe is run.
"""

import functools
from collections.abc import Collection, Iterator
from typing import NamedTuple

from attncc.library.mods.expression import Element, Node, constant, test, where
from attncc.library.mods.tape import INDICES

PROBE_STEP = 100.0
"""A probe's score is this times the number of the tensor that is read out of range, which the LSE then shows."""


class PlainRead(NamedTuple):
    tensor: int
    axis: int
    indexed_by: str | int
    """One of `INDICES`, or a number."""


def _plain(index: Node) -> str | int | None:
    return index.template if index.template in INDICES else None if index.number is None else int(index.number)


def plain_reads(element: Element) -> Iterator[PlainRead]:
    for axis, index in enumerate(map(_plain, element.indices)):
        if index is not None:
            yield PlainRead(element.tensor, axis, index)


def is_computed(element: Element) -> bool:
    return None in map(_plain, element.indices)


def _in_a_fixed_order(elements: Collection[Element]) -> list[Element]:
    return sorted(filter(is_computed, elements), key=lambda element: element.tensor)


def probing_score(elements: Collection[Element]) -> Node:
    """A score that is -inf unless one of the elements is out of range."""
    score = constant(float("-inf"), "float32")
    for element in _in_a_fixed_order(elements):
        score = where(element.inside, score, constant(element.tensor * PROBE_STEP, "float32"))
    return score


def probing_mask(keep: Node) -> Node:
    """A mask that hides a score only if some term of `keep` does so without reading out of range."""
    if keep.template == "{0} & {1}" and keep.kind == "int1":
        return test("{0} & {1}", *map(probing_mask, keep.args))
    strays = (test("~{0}", element.inside) for element in _in_a_fixed_order(keep.reads))
    return functools.reduce(functools.partial(test, "{0} | {1}"), strays, keep)
