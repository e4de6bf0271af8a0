"""Which argument an access goes to, and which other accesses it may meet."""

from collections.abc import Callable, Collection, Iterable

from xdsl.dialects import scf
from xdsl.ir import BlockArgument, Operation, SSAValue

from attncc.dialects import hw, pipe, tile
from attncc.dialects.control import Loop, ancestors, defining_op, find, variable_of
from attncc.dialects.types import DescriptorType, PointerType, element_of

Load = tile.LoadOp | tile.LoadBoxOp
Write = tile.StoreOp | tile.StoreBoxOp | tile.AtomicOp

ANYWHERE = -1
"""Stands for the argument behind an address that was made from an integer or read from memory."""


def origins(values: Iterable[SSAValue], follow: Callable[[Operation], Iterable[SSAValue]]) -> set[SSAValue]:
    """Trace values back through variables, and the operands that `follow` picks, to where there are none to follow."""
    seen, work, found = set(), list(values), set()
    while work:
        value = work.pop()
        if value not in seen:
            seen.add(value)
            variable = variable_of(value)
            sources = variable.sources if variable else list(follow(defining_op(value)))
            work += sources
            if not sources:
                found.add(value)
    return found


def arguments_behind(address: SSAValue) -> frozenset[int]:
    """The numbers of the launch arguments that a pointer or a descriptor may point into."""

    def addresses(op: Operation) -> list[SSAValue]:
        operands = () if isinstance(op, Load) else op.operands
        return [x for x in operands if isinstance(element_of(x), PointerType) or isinstance(x.type, DescriptorType)]

    def number(origin: SSAValue) -> int:
        op = defining_op(origin)
        return op.source(origin)[1] if isinstance(op, tile.KernelOp) and isinstance(origin, BlockArgument) else ANYWHERE

    return frozenset(map(number, origins([address], addresses)))


def written_arguments(kernel: tile.KernelOp) -> frozenset[int]:
    return frozenset().union(*(arguments_behind(op.operands[0]) for op in kernel.walk() if isinstance(op, Write)))


def may_overlap(first: Operation, second: Operation, overlapping: Collection[int]) -> bool:
    """Whether two accesses may meet. Distinct arguments do not, unless the launch found both to be `overlapping`."""
    a, b = arguments_behind(first.operands[0]), arguments_behind(second.operands[0])
    return ANYWHERE in a | b or bool(a & b) or not (a.isdisjoint(overlapping) or b.isdisjoint(overlapping))


def adds(op: Operation) -> bool:
    """Whether it is a store that combines its tile with what is in memory."""
    return isinstance(op, tile.StoreBoxOp) and op.kind is not None


def synchronises(kernel: tile.KernelOp) -> bool:
    """Whether the kernel may tell others that its writes are done."""
    releases = (op.ordering.data in ("release", "acq_rel") for op in find(kernel, tile.AtomicOp))
    return any(releases) or any(isinstance(op, tile.SyncOp | pipe.MeetOp) for op in kernel.walk())


def _loops_in_program(op: Operation) -> list[Operation]:
    return [loop for loop in ancestors(op) if isinstance(loop, Loop) and not is_program_loop(loop)]


def is_program_loop(op: Operation) -> bool:
    """Whether each run of this loop's body is another program of the grid."""
    if tile.PAIR in op.attributes:
        return True
    return isinstance(op, scf.WhileOp) and any(isinstance(inner, tile.ClaimOp) for inner in op.after_region.ops)


def in_loop(op: Operation) -> bool:
    """Whether one program may run `op` several times."""
    return bool(_loops_in_program(op))


def runs_once(kernel: tile.KernelOp) -> bool:
    """Whether it has no loop, and cannot tell one program from another. Then only its latency counts."""
    return not any(isinstance(op, Loop | tile.ProgramIdOp | tile.AtomicOp) for op in kernel.walk())


def is_bound_by_memory(scope: Operation) -> bool:
    """Whether a role or a loop stores a tile in each step, and has only one matmul to show for it."""
    matmuls = [op for op in scope.walk() if isinstance(op, tile.DotOp | hw.MmaOp)]
    return len(matmuls) == 1 and any(store.ordered for store in find(scope, tile.StoreBoxOp))


def reads_fixed_memory(load: Operation, kernel: tile.KernelOp, overlapping: Collection[int]) -> bool:
    """Whether it gives the same at any time. A kernel that reads an atomic may be waiting for another's writes."""
    is_written = any(isinstance(op, Write) and may_overlap(load, op, overlapping) for op in kernel.walk())
    return not is_written and all(op.result.first_use is None for op in find(kernel, tile.AtomicOp))


def may_see_write(load: Operation, kernel: tile.KernelOp, overlapping: Collection[int]) -> bool:
    """Whether `load` may have to see a write of its own program, or of one that an atomic has synchronised with.

    A compare-exchange may have waited for anyone, even another kernel.
    """
    ops, loops = list(kernel.walk()), _loops_in_program(load)
    earlier = {*ops[: ops.index(load)], *(op for loop in loops for op in loop.walk())}
    writes = [op for op in ops if isinstance(op, Write) and may_overlap(load, op, overlapping)]
    if any(isinstance(op, tile.AtomicOp) and op.expected is not None for op in earlier):
        return True
    return bool(writes) and any(op in writes or isinstance(op, tile.AtomicOp) for op in earlier)
