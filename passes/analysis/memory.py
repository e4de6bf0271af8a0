"""Which argument an access goes to, and how its addresses run."""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.ir import BlockArgument, Operation, SSAValue

from attncc.dialects import tile
from attncc.dialects.control import ancestors, defining_op, find, variable_of
from attncc.dialects.functions import unwrapped
from attncc.dialects.types import (
    DescriptorType,
    PointerType,
    element_bytes,
    element_of,
    is_float,
    is_tile,
    pointee_of,
    shape_of,
)
from attncc.passes.analysis.match import kind_of, number

Load = tile.LoadOp | tile.LoadBoxOp
Write = tile.StoreOp | tile.StoreBoxOp | tile.AtomicOp

ANYWHERE = -1
"""Stands for the argument behind an address that was made from an integer or read from memory."""


def _is_address(value: SSAValue) -> bool:
    return isinstance(element_of(value), PointerType) or isinstance(value.type, DescriptorType)


def arguments_behind(address: SSAValue) -> frozenset[int]:
    """The numbers of the launch arguments that a pointer or a descriptor may point into."""
    found: set[int] = set()
    seen, work = {address}, [address]
    while work:
        value = work.pop()
        op, variable = defining_op(value), variable_of(value)
        if isinstance(op, tile.KernelOp) and isinstance(value, BlockArgument):
            found.add(op.source(value)[1])
            continue
        sources = (
            variable.sources if variable else [] if isinstance(op, Load) else list(filter(_is_address, op.operands))
        )
        if not sources:
            found.add(ANYWHERE)
        work += [source for source in sources if source not in seen]
        seen.update(sources)
    return frozenset(found)


def written_arguments(kernel: tile.KernelOp) -> frozenset[int]:
    return frozenset().union(*(arguments_behind(op.operands[0]) for op in kernel.walk() if isinstance(op, Write)))


def may_overlap(first: Operation, second: Operation, overlapping: Collection[int]) -> bool:
    """Distinct arguments do not overlap, except for those that the launch found to."""
    a, b = arguments_behind(first.operands[0]), arguments_behind(second.operands[0])
    return ANYWHERE in a | b or bool(a & b) or not (a.isdisjoint(overlapping) or b.isdisjoint(overlapping))


def adds(op: Operation) -> bool:
    return isinstance(op, tile.StoreBoxOp) and op.kind is not None


def synchronises(kernel: tile.KernelOp) -> bool:
    """Whether the kernel may tell others that its writes are done."""
    releases = (op.ordering.data in ("release", "acq_rel") for op in find(kernel, tile.AtomicOp))
    return any(releases) or bool(find(kernel, tile.SyncOp))


def _loops_in_program(op: Operation) -> Iterator[Operation]:
    for loop in ancestors(op):
        if isinstance(loop, scf.ForOp | scf.WhileOp) and not is_program_loop(loop):
            yield loop


def is_program_loop(op: Operation) -> bool:
    """Whether each run of this loop's body is another program of the grid."""
    if tile.PAIR in op.attributes:
        return True
    return isinstance(op, scf.WhileOp) and any(isinstance(inner, tile.ClaimOp) for inner in op.after_region.ops)


def in_loop(op: Operation) -> bool:
    """Whether one program may run `op` several times."""
    return any(True for _ in _loops_in_program(op))


def may_see_write(load: Operation, kernel: tile.KernelOp, overlapping: Collection[int]) -> bool:
    """Whether `load` may have to see a write of its own program, or of one that an atomic has synchronised with."""
    ops, loops = list(kernel.walk()), set(_loops_in_program(load))
    earlier = {*ops[: ops.index(load)], *(op for loop in loops for op in loop.walk())}
    writes = [op for op in ops if isinstance(op, Write) and may_overlap(load, op, overlapping)]
    return bool(writes) and any(op in writes or isinstance(op, tile.AtomicOp) for op in earlier)


class _Run(NamedTuple):
    """Each aligned group along an axis starts at a multiple of `divisor` and grows by `step`, which is 0 or 1."""

    step: int
    divisor: int


class _Runs:
    """Finds how values run in groups of `length`. Pointers count in elements."""

    def __init__(self, length: int):
        self.length = length
        self.memo: dict[tuple[SSAValue, int | None], _Run | None] = {}

    def along(self, value: SSAValue, axis: int | None) -> _Run | None:
        if axis is not None and (not is_tile(value) or shape_of(value)[axis] == 1):
            axis = None
        if (value, axis) not in self.memo:
            self.memo[value, axis] = self._find(value, axis) or (_Run(0, 1) if axis is None else None)
        return self.memo[value, axis]

    def _promised(self, value: SSAValue, divisor: int) -> _Run:
        unit = element_bytes(pointee_of(value)) if _is_address(value) else 1
        return _Run(0, max(divisor // unit, 1))

    def _find(self, value: SSAValue, axis: int | None) -> _Run | None:
        op = defining_op(value)
        if (constant := number(value)) is not None:
            return _Run(0, 1 if is_float(value) else abs(int(constant)))
        match op:
            case tile.KernelOp() if isinstance(value, BlockArgument):
                return self._promised(value, op.divisor(value))
            case tile.AssumeOp():
                return self._promised(value, op.divisor.value.data)
            case tile.RangeOp() if axis is not None:
                return _Run(1, self.length)
            case tile.BroadcastOp():
                return self.along(op.source, axis)
            case tile.ExpandOp():
                return self.along(op.source, None if axis is None else axis - (axis > op.axis.value.data))
            case tile.MapOp() | tile.LoadOp():
                runs = [run for operand in op.operands if (run := self.along(operand, axis))]
                return self._combine(unwrapped(kind_of(value) or ""), runs) if len(runs) == len(op.operands) else None
        return None

    def _combine(self, kind: str, runs: list[_Run]) -> _Run | None:
        steps = [run.step for run in runs]
        common = math.gcd(*(run.divisor for run in (runs[1:] if kind == "select" else runs)))
        if kind in ("add", "offset") and sum(steps) <= 1:
            return _Run(sum(steps), common)
        if kind in ("cast", "castu", "sub") and not any(steps[1:]):
            return _Run(steps[0], common)
        if not any(steps):
            product = math.prod(run.divisor for run in runs)
            return _Run(0, product if kind == "mul" else common if kind in ("min", "max", "select", "rem") else 1)
        if common % self.length == 0:
            if (kind in ("lt", "ge") and steps == [1, 0]) or (kind in ("gt", "le") and steps == [0, 1]):
                return _Run(0, 1)
            if kind == "rem" and steps == [1, 0]:
                return _Run(1, common)
        return None


def contiguous_run(load: tile.LoadOp) -> tuple[int, int] | None:
    """An axis, and a length of 4 to 16 bytes in which the load is contiguous, aligned and masked as one."""
    size = element_bytes(load.result)
    for length in (width // size for width in (16, 8, 4) if width >= size):
        runs = _Runs(length)
        for axis, extent in reversed(list(enumerate(shape_of(load.result)))):
            pointers, mask = runs.along(load.pointers, axis), runs.along(load.mask, axis)
            contiguous = pointers and pointers.step == 1 and pointers.divisor % length == 0 and extent >= length
            if contiguous and (length == 1 or (mask and mask.step == 0)):
                return axis, length
    return None
