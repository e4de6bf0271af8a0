"""The ops of the `hw` dialect: rings, barriers, the copy engine and sm90's matmuls."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.ir import Operation

from attncc.dialects import hw
from attncc.dialects.control import defining_op
from attncc.dialects.functions import Array
from attncc.dialects.syntax import source_line
from attncc.dialects.types import FutureType, element_bytes, element_of, shape_of, size_in_bytes
from attncc.errors import RaceError, SimulationError
from attncc.simulator.memory import Descriptor
from attncc.simulator.shared import Access, Barrier, Clock, Slot
from attncc.simulator.state import Future, Role, Steps, Waiting
from attncc.simulator.tile_ops import gather, load_box, store_box
from attncc.simulator.values import multiply, with_part


def _copy_in(role: Role, op: hw.CopyInOp | hw.GatherInOp, barrier: Barrier, slot: Slot, args: Sequence[Any]) -> None:
    """The slot stands as the actor, so only a barrier can tell a role that the copy has landed."""
    landed = Clock(role.clock)
    landed[slot] = 1 + (slot.written.time if slot.written else 0)
    slot.begin_write(role.clock, Access(slot, landed[slot], isinstance(op, hw.CopyInOp), op))
    data = gather(role, op) if isinstance(op, hw.GatherInOp) else load_box(role, op.descriptor, args[4:])

    def land() -> None:
        slot.data = data
        if isinstance(op, hw.GatherInOp):
            barrier.signal(landed, arrivals=32 * role.warps)
        else:
            barrier.signal(landed, bytes_due=-size_in_bytes(op.slot))

    role.cta.pending.append(land)


def _start_read(role: Role, op: Operation, slot: Slot) -> None:
    slot.begin_read(role.clock, asynchronous=True)
    slot.in_flight.append(op)


def _finish_read(role: Role, op: Operation, operand: Any) -> Array:
    if not isinstance(operand, Slot):
        return operand.value if isinstance(operand, Future) else role.contents(operand)
    operand.in_flight.remove(op)
    operand.end_read(role.access(op, asynchronous=True))
    return operand.data


def _check_orientation(op: hw.MmaOp) -> None:
    for operand, depth in zip((op.a, op.b), op.depth_axes, strict=True):
        if isinstance(operand.owner, hw.SlotOp) and element_bytes(operand) != 2:
            is_column_major = "column_major" in defining_op(operand.owner.buffer).properties
            if is_column_major != (depth == 0):
                raise SimulationError(f"the tensor cores cannot transpose an operand of {element_of(operand)}")


def _matmul_wait(role: Role, op: hw.MmaWaitOp, args: Sequence[Any]) -> Sequence[Any]:
    while len(role.matmuls) > op.pending.value.data:
        future = role.matmuls.popleft()
        future.value = multiply(future.op, *(_finish_read(role, future.op, x) for x in future.operands))
        future.operands = ()
    done = [arg.value if isinstance(arg, Future) and arg.value is not None else arg for arg in args]
    return [
        arg if isinstance(result.type, FutureType) else role.contents(arg)
        for arg, result in zip(done, op.results, strict=True)
    ]


def _turn(role: Role, op: hw.TurnOp) -> Steps:
    given, taken, consumer = role.cta.turns_given, role.cta.turns_taken, op.consumer.value.data
    if isinstance(op, hw.AwaitTurnOp):
        role.note((role.cta, consumer, taken[consumer]), waits=True)
        yield Waiting(lambda: given[consumer] > taken[consumer], "its turn")
        taken[consumer] += 1
        role.clock.merge(role.cta.turn_clocks[consumer])
    elif given[consumer] > taken[consumer]:
        raise RaceError(f"consumer {consumer} is given the turn again before it has taken it")
    else:
        role.note((role.cta, consumer, given[consumer]))
        given[consumer] += 1
        role.cta.turn_clocks[consumer] = role.clock.of(role)
    return ()


def _on_barrier(role: Role, op: hw.BarrierOp, barrier: Barrier, args: Sequence[Any]) -> Steps:
    if isinstance(op, hw.WaitOp):
        if role.cta.rank and barrier.twin is None:
            raise RaceError(f"{role.title} waits for {barrier.name}, which only the leader can see")
        yield Waiting(lambda: barrier.passes(args[2]), f"parity {args[2]} of {barrier.name}")
        role.note((barrier, barrier.phase - 1), waits=True)
        barrier.observe(role.clock)
        role.unfenced |= {"after": op} if barrier.guards_tensor_memory else {}
        return ()
    role.note((barrier, barrier.phase))
    if barrier.guards_tensor_memory and (access := role.unfenced.get("before")):
        raise RaceError(f"a fence is missing between `{access.name}` at {source_line(access)} and this arrival")
    if isinstance(op, hw.ArriveOp):
        barrier.signal(role.clock, arrivals=1, bytes_due=op.bytes.value.data if op.bytes is not None else 0)
    elif isinstance(op, hw.CopyInOp | hw.GatherInOp):
        _copy_in(role, op, barrier, args[2], args)
    return ()


def _check_order(role: Role, op: hw.CopyOutOp, target: Descriptor, start: Sequence[Array]) -> None:
    addresses, inside = target.box(start, shape_of(op.descriptor), element_bytes(op.descriptor))
    if any(np.isin(addresses[inside], earlier).any() for earlier in role.unwritten):
        raise RaceError(f"{role.title} stores a box that an earlier copy may still be writing")
    role.unwritten.append(addresses[inside])


def run_hardware(role: Role, op: Operation, args: Sequence[Any]) -> Steps:
    match op:
        case hw.BufferOp():
            return [[Slot(f"{op.result.name_hint or 'buffer'}[{i}]") for i in range(op.slots.value.data)]]
        case hw.BarriersOp():
            name, guards = op.result.name_hint or "barriers", op.tensor_memory is not None
            return [[Barrier(f"{name}[{i}]", op.arrivals.value.data, guards) for i in range(op.slots.value.data)]]
        case hw.SlotOp():
            return [args[0][args[1]]]
        case hw.BarrierOp():
            yield from _on_barrier(role, op, args[0][args[1]], args)
        case hw.TurnOp():
            yield from _turn(role, op)
        case hw.FenceOp():
            role.clock.fence()
        case hw.WriteOp():
            slot, value, part = args[0], role.contents(args[1]), None if op.part is None else op.part.value.data
            slot.begin_write(role.clock, role.access(op, asynchronous=False), part)
            slot.data = value if part is None else with_part(op, slot.data, value)
        case hw.CopyOutOp():
            _start_read(role, op, args[0])
            role.copies_out.append((op, args))
            if op.ordered:
                _check_order(role, op, args[1], args[2:])
        case hw.CopyOutWaitOp():
            for copy, (slot, descriptor, *coordinates) in role.copies_out:
                store_box(role, copy, descriptor, _finish_read(role, copy, slot), coordinates)
            role.copies_out.clear()
            if op.written:
                role.unwritten.clear()
        case hw.MmaOp():
            _check_orientation(op)
            for operand in args[:2]:
                _start_read(role, op, operand) if isinstance(operand, Slot) else role.contents(operand)
            role.matmuls.append(Future(op, args))
            return [role.matmuls[-1]]
        case hw.MmaWaitOp():
            return _matmul_wait(role, op, args)
    return ()
