"""The layouts in which FP8 operands are made, for `attn-assign-layouts`. They are dealt out bit by bit."""

from collections.abc import Sequence

from attncc.dialects.layout import INTERLEAVED, LinearLayout
from attncc.dialects.types import Shape

Step = tuple[int, int]
"""A distance in rows and in depth."""


def _deal(shape: Shape, warps: int, held: Sequence[Step], shared: Sequence[Step]) -> list[list[Step]]:
    """Registers take the steps that are `held`, lanes and then warps the `shared`, and registers the rest."""
    rows, depth = ([1 << bit for bit in range(size.bit_length() - 1)] for size in shape)
    every = [*((0, step) for step in depth), *((step, 0) for step in rows)]
    own, threads = [step for step in held if step in every], 5 + warps.bit_length() - 1
    others = [step for step in dict.fromkeys([*shared, *every]) if step in every and step not in own]
    dealt = (others + [(0, 0)] * threads)[:threads]
    return [own + others[threads:], dealt[:5], dealt[5:]]


def _before(steps: list[list[Step]], shape: Shape, axis: int, interleaved: bool) -> LinearLayout:
    """The layout from which moving the depth last, and perhaps interleaving it, leaves each element where it is."""

    def moved(rows: int, depth: int) -> Step:
        depth = INTERLEAVED[depth] if interleaved and depth < len(INTERLEAVED) else depth
        return (rows, depth) if axis else (depth, rows)

    return LinearLayout.of(*([moved(*step) for step in part] for part in steps), shape if axis else shape[::-1])


def left_operand(shape: Shape, warps: int, interleaved: bool) -> LinearLayout:
    """A register holds four of a row's elements. Interleaved, each is in the thread where an accumulator has it."""
    shared = [(0, 4), (0, 8), (1, 0), (2, 0), (4, 0), (16, 0), (32, 0), (64, 0)][: 4 + warps.bit_length()]
    return _before(_deal(shape, warps, [(0, 1), (0, 2), (8, 0)], shared), shape, 1, interleaved)


def repacking(shape: Shape, warps: int, axis: int, interleaved: bool) -> tuple[LinearLayout, LinearLayout]:
    """The layouts of a repacked matrix's source and of itself. Threads read 16 bytes at a time, and keep them."""
    held = [(0, 1), (0, 2), (0, 4), (0, 8)] if axis else [(0, 1), (0, 2), (1, 0), (2, 0), (4, 0), (8, 0)]
    steps = _deal(shape, warps, held, [])
    return _before(steps, shape, axis, interleaved), _before(steps, shape, 1, False)
