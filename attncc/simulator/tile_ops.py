"""The ops of the `tile` dialect that touch global memory or the grid."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.ir import Operation, SSAValue

from attncc.dialects import hw, pipe, tile
from attncc.dialects.functions import Array, evaluate
from attncc.dialects.types import element_bytes, element_of, numpy_type, shape_of
from attncc.errors import DeadlockError, SimulationError
from attncc.simulator.memory import Descriptor
from attncc.simulator.state import Role, Steps
from attncc.simulator.values import compute

MOST_FAILED_SWAPS = 200_000
"""Far more than a program makes while the few others that the simulator runs beside it hold a lock in turn."""


def load_box(role: Role, descriptor: SSAValue, coordinates: Sequence[Array]) -> Array:
    source: Descriptor = role.values[descriptor]
    addresses, inside = source.box(coordinates, shape_of(descriptor), element_bytes(descriptor))
    return role.cta.memory.load(addresses, inside, numpy_type(descriptor).type(source.padding))


def store_box(
    role: Role,
    op: tile.StoreBoxOp | pipe.SendOp | hw.CopyOutOp,
    target: Descriptor,
    data: Array,
    start: Sequence[Array],
) -> None:
    addresses, inside = target.box(start, shape_of(op.descriptor), element_bytes(op.descriptor))
    if not isinstance(op, tile.StoreBoxOp):
        data = data[tile.window(data.shape, addresses.shape, op.part)]
    if op.kind is not None:
        data = evaluate(op.kind.data, [role.cta.memory.load(addresses, inside, data), data], element_of(op.descriptor))
    role.cta.memory.store(addresses, data, inside)


def gather(role: Role, op: pipe.PutGatherOp | hw.GatherInOp) -> Array:
    pointers, mask, run = role.values[op.pointers], role.values[op.mask], op.run.value.data
    dtype = numpy_type(op.operands[0] if isinstance(op, pipe.PutGatherOp) else op.slot)
    runs, kept = (np.moveaxis(x, op.axis.value.data, -1).reshape(-1, run) for x in (pointers, mask))
    expected = runs[:, :1] // (run * dtype.itemsize) * (run * dtype.itemsize) + np.arange(run) * dtype.itemsize
    if (kept != kept[:, :1]).any() or (runs != expected)[kept].any():
        raise SimulationError(f"this load was taken to be contiguous and aligned in runs of {run}, and is not")
    return role.cta.memory.load(pointers, mask, dtype.type(0))


def _combined(op: tile.AtomicOp, old: Array, value: Array, condition: Array) -> Array:
    if op.expected is not None:
        bits = f"u{old.itemsize}"
        return np.where(old.view(bits) == condition.view(bits), value, old)
    return value if op.kind.data == "exchange" else evaluate(op.kind.data, [old, value], element_of(op.value))


def _atomic(role: Role, op: tile.AtomicOp, addresses: Array, values: Array, condition: Array = True) -> Array:
    """Addresses that repeat are served in rounds."""
    memory, shape = role.cta.memory, np.shape(addresses)
    addresses, values, condition = (np.broadcast_to(x, shape).flatten() for x in (addresses, values, condition))
    before, left = np.zeros_like(values), condition.copy() if op.mask else np.full(len(values), True)
    while left.any():
        now = np.flatnonzero(left)[np.unique(addresses[left], return_index=True)[1]]
        before[now] = memory.load(addresses[now], left[now], values[now])
        memory.store(addresses[now], _combined(op, before[now], values[now], condition[now]), True)
        left[now] = False
    return before.reshape(shape)[()]


def run_atomic(role: Role, op: tile.AtomicOp, args: Sequence[Array]) -> Steps:
    """An atomic whose result is read. The program may be waiting for another, which therefore gets to run."""
    yield None
    found = _atomic(role, op, *args)
    if op.expected is not None:
        role.failed_swaps = role.failed_swaps + 1 if np.all(found != args[2]) else 0
        if role.failed_swaps > MOST_FAILED_SWAPS:
            raise DeadlockError(
                f"`tl.atomic_cas` has failed {MOST_FAILED_SWAPS} times in a row: is a lock never released?"
            )
    return [found]


def run_tile(role: Role, op: Operation, args: Sequence[Any]) -> Sequence[Any] | None:
    memory = role.cta.memory
    match op:
        case tile.GridOp():
            return [
                np.int32((role.cta.index if isinstance(op, tile.ProgramIdOp) else role.cta.grid)[op.axis.value.data])
            ]
        case tile.ClaimOp():
            ticket = memory.load(args[0], True, np.int32(0))
            memory.store(args[0], (ticket + 1) % args[1], True)
            return [ticket]
        case tile.LoadOp():
            return [memory.load(*args)]
        case tile.StoreOp():
            return memory.store(args[0], args[1], args[2] if op.mask else True)
        case tile.AtomicOp():
            return [_atomic(role, op, *args)]
        case tile.DescribeOp():
            extents, rank = [int(arg) for arg in args[1:]], len(op.sizes)
            return [Descriptor(int(args[0]), extents[:rank], extents[rank:], math.nan if op.pad_nan else 0)]
        case tile.LoadBoxOp():
            return [load_box(role, op.descriptor, args[1:])]
        case tile.StoreBoxOp():
            return store_box(role, op, args[0], args[1], args[2:])
        case tile.AssertOp() if not np.all(args[0]):
            raise SimulationError(f"an assertion failed: {op.kind.data}")
        case tile.SyncOp() | tile.AssertOp():
            return None
    return compute(op, args)
