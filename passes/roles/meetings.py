"""Keep a program's accesses to memory in order when it is cut into parts."""

from collections.abc import Collection

from xdsl.ir import Operation

from attncc.dialects import pipe, tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import erase, find
from attncc.passes.analysis.memory import Load, Write, may_overlap, may_see_write
from attncc.passes.base import DeclinedError
from attncc.passes.roles.choose_cuts import Cuts

_ALSO_WRITTEN = "the kernel also writes the memory that this reads, so rows are not split"


def add_meetings(kernel: tile.KernelOp, cuts: Cuts, overlapping: Collection[int]) -> None:
    """Have the consumers wait for each other at each barrier, and before they read what any of them may have written.

    A meeting does not order a load before a later write, so each consumer must write just the elements that it read.
    Otherwise this changes nothing, and raises `DeclinedError`.
    """
    conflicts = _conflicts(kernel, overlapping)
    for load, write in conflicts:
        if not _updates_own_part(load, write, cuts):
            raise DeclinedError(load, _ALSO_WRITTEN)
    loads = {load for load, _ in conflicts if may_see_write(load, kernel, overlapping)}
    barriers = find(kernel, tile.SyncOp)
    for op in (*loads, *barriers):
        Builder.before(op).create(pipe.MeetOp, consumers=cuts.parts)
    for barrier in barriers:
        erase(barrier)


def check_independence(kernel: tile.KernelOp, overlapping: Collection[int]) -> None:
    """Raise `DeclinedError` if the parts would have to wait for each other, which separate programs cannot."""
    if barriers := find(kernel, tile.SyncOp):
        raise DeclinedError(barriers[0], "the barrier orders accesses between rows")
    if conflicts := _conflicts(kernel, overlapping):
        raise DeclinedError(conflicts[0][0], _ALSO_WRITTEN)


def _conflicts(kernel: tile.KernelOp, overlapping: Collection[int]) -> list[tuple[Load, Write]]:
    loads = [op for op in kernel.walk() if isinstance(op, Load)]
    writes = [op for op in kernel.walk() if isinstance(op, Write)]
    return [(load, write) for load in loads for write in writes if may_overlap(load, write, overlapping)]


def _updates_own_part(load: Operation, write: Write, cuts: Cuts) -> bool:
    """Whether both go through the same pointers, and are cut in the same way."""
    if not (isinstance(load, tile.LoadOp) and isinstance(write, tile.StoreOp) and load.pointers is write.pointers):
        return False
    axis = cuts.write_axis(write)
    return axis is not None and all(wanted == axis for value, wanted in cuts.needs if value is load.result)
