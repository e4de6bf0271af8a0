"""The layouts in which FP8 operands are made, for `attn-assign-layouts`. They are dealt out bit by bit."""

from attncc.dialects.layout import THREAD_ORDER, LinearLayout, RepackOp
from attncc.dialects.types import Shape, shape_of

Step = tuple[int, int]
"""How far one bit of the number of a register, a lane or a warp moves: in rows, and in depth."""

_LANE_BITS = 5


def _deal(shape: Shape, warps: int, held: list[Step], spread: list[Step], axis: int, reorder: bool) -> LinearLayout:
    """A layout in which registers take the steps that are `held`, lanes and warps the `spread`, and registers the rest.

    That holds once the depth, which is `axis`, has been moved last, and with `reorder` put in thread order.
    """
    rows, depth = ([1 << bit for bit in range(size.bit_length() - 1)] for size in shape)
    every = [*((0, step) for step in depth), *((step, 0) for step in rows)]
    own, thread_bits = [step for step in held if step in every], _LANE_BITS + warps.bit_length() - 1
    others = [step for step in dict.fromkeys([*spread, *every]) if step in every and step not in own]
    threads = (others + [(0, 0)] * thread_bits)[:thread_bits]

    def before(rows: int, depth: int) -> Step:
        depth = THREAD_ORDER[depth] if reorder and depth < len(THREAD_ORDER) else depth
        return (rows, depth) if axis else (depth, rows)

    levels = own + others[thread_bits:], threads[:_LANE_BITS], threads[_LANE_BITS:]
    return LinearLayout.of(*([before(*step) for step in level] for level in levels), shape if axis else shape[::-1])


def left_operand(shape: Shape, warps: int, thread_order: bool) -> LinearLayout:
    """A register holds four of a row's elements. In thread order, each is in the thread where an accumulator has it."""
    lanes, by_warp = [(0, 4), (0, 8), (1, 0), (2, 0), (4, 0)], [(16 << bit, 0) for bit in range(warps.bit_length() - 1)]
    return _deal(shape, warps, [(0, 1), (0, 2), (8, 0)], lanes + by_warp, axis=1, reorder=thread_order)


def repacking(op: RepackOp, warps: int, of_source: bool) -> LinearLayout:
    """The layout of a repacked matrix, or of its source. Threads read 16 bytes at a time, and keep them."""
    shape, axis = shape_of(op.result), op.axis.value.data
    held = [(0, 1), (0, 2), (0, 4), (0, 8)] if axis else [(0, 1), (0, 2), (1, 0), (2, 0), (4, 0), (8, 0)]
    return _deal(shape, warps, held, [], axis if of_source else 1, reorder=of_source and bool(op.thread_order))
