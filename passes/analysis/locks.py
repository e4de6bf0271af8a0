"""Where a kernel may take a lock, or wait for a flag, by `tl.atomic_cas`."""

from xdsl.ir import Operation

from attncc.dialects import tile
from attncc.dialects.control import Loop, ancestors, find


def locks_in(root: Operation) -> list[tile.AtomicOp]:
    return [op for op in find(root, tile.AtomicOp) if op.expected is not None]


def may_follow_lock(op: Operation, kernel: tile.KernelOp) -> bool:
    """Whether an op may run once a lock has been taken. Anyone may have written what it reads, even another kernel."""
    if not (locks := locks_in(kernel)):
        return False
    ops, loops = list(kernel.walk()), [loop for loop in ancestors(op) if isinstance(loop, Loop)]
    return ops.index(locks[0]) < ops.index(op) or any(map(locks_in, loops))
