"""The ops of the `tmem` dialect, with the PTX ISA's rules for the order of `tcgen05` instructions.

A matmul is known to have finished only by way of a commit. Without one, it is ordered after two things alone: an
earlier matmul of the role into the same view, and an earlier one that reads the columns that it writes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.ir import Operation

from attncc.dialects import tmem
from attncc.dialects.functions import Array
from attncc.dialects.syntax import source_line
from attncc.dialects.types import numpy_type, shape_of
from attncc.errors import RaceError
from attncc.simulator.shared import Access, Barrier, Clock, Slot
from attncc.simulator.state import Role
from attncc.simulator.values import multiply_into, whole_operand

_CELL = 8
"""Columns whose accesses are tracked as one."""


@dataclass(eq=False)
class _Memory:
    words: Array
    cells: list[Slot]
    twin: "_Memory | None" = None


@dataclass(frozen=True)
class _View:
    memory: _Memory
    op: tmem.ViewOp

    @property
    def twin(self) -> "_View | None":
        return self.memory.twin and _View(self.memory.twin, self.op)

    @property
    def columns(self) -> range:
        return tmem.span_of(self.op.result)

    @property
    def cells(self) -> list[Slot]:
        return self.memory.cells[self.columns.start // _CELL : math.ceil(self.columns.stop / _CELL)]

    @property
    def data(self) -> Array:
        """Views that overlap share their bits."""
        words = self.memory.words[: shape_of(self.op.result)[0], self.columns.start : self.columns.stop]
        return words.view(numpy_type(self.op.result))


def _read(role: Role, slots: Sequence[Slot], access: Access) -> None:
    for slot in slots:
        slot.begin_read(role.clock, access.asynchronous)
        slot.end_read(access)


def _issue(role: Role, op: tmem.MmaOp, args: Sequence[Any]) -> None:
    *own, accumulate = args
    if role.cta.rank or bool(op.halved) != bool(role.cta.peer):
        raise RaceError("in a cluster, and only there, every matmul is halved and is issued by the leader")
    role.tensor_cores.issued += 1
    sides = [own, [operand.twin for operand in own]] if op.halved else [own]
    for a, b, target in sides:
        _claim(role, op, a, b, target, accumulate)
    b = whole_operand(op, [side[1].data for side in sides])
    for a, _, target in sides:
        target.data[:] = multiply_into(op, a.data, b, target.data, accumulate)


def _claim(role: Role, op: tmem.MmaOp, a: Slot | _View, b: Slot, target: _View, accumulate: Array) -> None:
    cores = role.tensor_cores
    for operand in (a, b):
        in_shared = isinstance(operand, Slot)
        _read(role, [operand] if in_shared else operand.cells, Access(cores, cores.issued, in_shared, op))
    for cell in target.cells:
        if accumulate and cell.written is None:
            raise RaceError(f"{cell.name} is added to before anything has been written to it")
        cell.reads.pop((cores, False), None)
        if cell.written and cell.written.actor is cores and cell.data == (target.columns, target.op.result.type):
            cell.written = None
        cell.begin_write(role.clock, Access(cores, cores.issued, False, op))
        cell.data = target.columns, target.op.result.type


def _commit(role: Role, barrier: Barrier) -> None:
    """Commits land late, but those of one role in order."""
    cores, landed = role.tensor_cores, Clock(role.clock)
    landed[cores] = cores.issued = cores.issued + 1
    reached = [barrier, barrier.twin] if barrier.twin else [barrier]
    role.note(*((each, each.phase) for each in reached))

    def land() -> None:
        for each in reached:
            each.signal(landed, arrivals=1)

    cores.commits.append(land)
    role.cta.pending.append(lambda: cores.commits.popleft()())


def run_tensor(role: Role, op: Operation, args: Sequence[Any]) -> Sequence[Any]:
    if isinstance(op, tmem.Access | tmem.CommitOp) and (wait := role.unfenced.get("after")):
        raise RaceError(f"a fence is missing between the wait at {source_line(wait)} and this use of tensor memory")
    match op:
        case tmem.AllocateOp():
            columns = op.columns.value.data
            cells = [Slot(f"column {first} of tensor memory") for first in range(0, columns, _CELL)]
            return [_Memory(np.full((tmem.LANES, columns), -1, np.int32), cells)]  # NaN in every float type
        case tmem.ViewOp():
            return [_View(args[0], op)]
        case tmem.LoadOp():
            # An accumulator that no matmul has written is read too, and then passed over.
            _read(role, [cell for cell in args[0].cells if cell.written], role.access(op, asynchronous=False))
            role.unfenced["before"] = op
            return [args[0].data.copy()]
        case tmem.StoreOp():
            access, role.unfenced["before"] = role.access(op, asynchronous=False), op
            for cell in args[0].cells:
                cell.begin_write(role.clock, access)
            args[0].data[:] = args[1]
        case tmem.MmaOp():
            _issue(role, op, args)
        case tmem.CommitOp():
            _commit(role, args[0][args[1]])
        case tmem.FenceOp():
            role.unfenced.pop(op.kind.data, None)
    return ()
