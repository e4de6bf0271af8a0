"""What the two CTAs of a cluster do together.

Until channels become rings, each CTA has an MMA role, and the two meet at each matmul. Afterwards only the leader
issues matmuls, and those reach into both CTAs through the twins of its slots, columns and barriers.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.ir import Operation

from attncc.dialects import cluster, hw, pipe, tile, tmem
from attncc.dialects.functions import Array
from attncc.dialects.types import shape_of
from attncc.errors import SimulationError
from attncc.simulator.channel_ops import run_channel
from attncc.simulator.state import FOLLOWER, Role, Steps, Waiting
from attncc.simulator.values import compute, whole_operand


def link(leader: Role, follower: Role) -> None:
    """Introduce the two programs that have made their CTAs' allocations."""
    leader.cta.peer, follower.cta.peer, follower.cta.pending = follower.cta, leader.cta, leader.cta.pending
    for value, own in leader.values.items():
        op, other = value.owner, follower.values[value]
        if isinstance(op, hw.BarriersOp) and op.leader:
            follower.values[value] = own
        elif isinstance(op, hw.BarriersOp | hw.BufferOp):
            for first, second in zip(own, other, strict=True):
                first.twin, second.twin, second.name = second, first, FOLLOWER + second.name
        elif isinstance(op, tmem.AllocateOp):
            own.twin = other


def is_collective(op: Operation) -> bool:
    return op.dialect_name() == "cluster" or (isinstance(op, tile.DotOp | pipe.MultiplyOp) and bool(op.halved))


def _exchange(role: Role, data: Array) -> Steps:
    """Meet the same role of the other CTA. Returns what each brought, the leader's first."""
    if (peer := role.cta.peer) is None:
        raise SimulationError("this op needs a kernel that runs as a cluster")
    peer.inbox[role.name].append(data)
    inbox = role.cta.inbox[role.name]
    yield Waiting(lambda: bool(inbox), "the other CTA")
    return [data, inbox.popleft()][:: -1 if role.cta.rank else 1]


def _scatter(role: Role, op: cluster.ScatterOp, own: Any, value: Array) -> None:
    rank, access = role.cta.rank, role.access(op, asynchronous=False)
    for slot, half in zip((own.twin, own) if rank else (own, own.twin), np.hsplit(value, cluster.CTAS), strict=True):
        slot.begin_write(role.clock, access, part=rank)
        slot.data = np.full(shape_of(op.slot), np.nan, half.dtype) if slot.data is None else slot.data.copy()
        slot.data[rank * len(half) :][: len(half)] = half


def run_cluster(role: Role, op: Operation, args: Sequence[Any]) -> Steps:
    match op:
        case cluster.RankOp():
            return [np.int32(role.cta.rank)]
        case cluster.SwapOp():
            tiles = yield from _exchange(role, args[0])
            return [np.hsplit(np.vstack(tiles), cluster.CTAS)[role.cta.rank]]
        case cluster.ScatterOp():
            _scatter(role, op, *args)
        case cluster.FenceOp():
            role.clock.fence()
        case tile.DotOp() | pipe.MultiplyOp():
            b = whole_operand(op, (yield from _exchange(role, role.contents(args[1]))))
            if isinstance(op, tile.DotOp):
                return compute(op, [role.contents(args[0]), b, args[2]])
            yield from run_channel(role, op, [args[0], b, *args[2:]])
    return ()
