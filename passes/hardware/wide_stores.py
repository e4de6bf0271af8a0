"""Which pointer stores get a layout of their own, for `attn-assign-layouts`."""

from collections.abc import Collection

from attncc.dialects import pipe, tile
from attncc.dialects.types import element_bytes, shape_of, size_in_bytes
from attncc.passes.analysis.contiguity import Run, contiguous_run
from attncc.passes.analysis.memory import may_overlap
from attncc.passes.analysis.step_loops import step_loops

_WIDEST, _FEWEST_BYTES = 16, 4096
"""The most that a thread can store at once, and the smallest tile that is worth converting."""


def wide_run(store: tile.StoreOp, role: pipe.RoleOp, overlapping: Collection[int]) -> Run | None:
    """The elements that each thread should store at once. In an accumulator's layout it would write parts of sectors.

    A store after a loop does not repay the trip through shared memory. One that another access may meet keeps its
    layout, since only the accesses of one thread are in order.
    """
    if len(shape_of(store.value)) != 2 or size_in_bytes(store.value) < _FEWEST_BYTES:
        return None
    if (loops := step_loops(role)) and not any(loop.is_ancestor(store) for loop in loops):
        return None
    accesses = (op for op in role.walk() if isinstance(op, tile.LoadOp | tile.StoreOp | tile.AtomicOp))
    if any(op is not store and may_overlap(store, op, overlapping) for op in accesses):
        return None
    run = contiguous_run(store)
    return run if run and run.length * element_bytes(store.value) == _WIDEST else None
