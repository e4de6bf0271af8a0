"""Find the tiles that come and go together, and so can share their barriers, for `attn-insert-barriers`."""

from collections.abc import Callable, Sequence
from itertools import takewhile

from xdsl.ir import Block, Operation

from attncc.dialects import hw, pipe, tile
from attncc.dialects.control import find, ops_after, users
from attncc.dialects.types import is_tile, size_in_bytes
from attncc.passes.analysis.memory import in_loop
from attncc.passes.analysis.slices import is_pure
from attncc.passes.hardware.plan_memory import SMALL_BYTES

Convoy = list[pipe.ChannelOp]
"""Channels with one full and one empty barrier. The first get waits for all, and the last release frees all."""


def find_convoys(kernel: tile.KernelOp) -> list[Convoy]:
    """One step of the producer puts a convoy's boxes, and one step of each reader is done with them."""
    convoys: list[Convoy] = []
    for channel in filter(_stays_in_its_step, (pipe.declaration(put.channel) for put in find(kernel, pipe.PutBoxOp))):
        if joined := next((convoy for convoy in convoys if _travel_together([*convoy, channel])), None):
            joined.append(channel)
        else:
            convoys.append([channel])
    return [convoy for convoy in convoys if len(convoy) > 1]


def ends_by_block(convoy: Convoy, cls: type[Operation]) -> list[list[Operation]]:
    """The puts, the gets or the releases of a convoy. Each block's are in order."""
    ops = [op for channel in convoy for op in users(channel.result) if isinstance(op, cls)]
    blocks: dict[Block | None, None] = dict.fromkeys(op.parent for op in ops)
    return [[op for op in block.ops if op in ops] for block in blocks if block is not None]


def _stays_in_its_step(channel: pipe.ChannelOp) -> bool:
    ops = users(channel.result)
    puts, gets = [op for op in ops if isinstance(op, pipe.AnyPutOp)], [op for op in ops if isinstance(op, pipe.GetOp)]
    is_streamed = len(puts) == 1 and in_loop(puts[0]) and channel.held.value.data == 1
    is_let_go = all(any(_releases(op, get) for op in users(get.result)) for get in gets)
    feeds_sm90_matmuls = all(role and find(role, hw.MmaOp) for role in channel.roles_with(pipe.GetOp))
    return is_streamed and channel.writer.kind.data == pipe.PRODUCER and is_let_go and feeds_sm90_matmuls


def _releases(op: Operation, get: pipe.GetOp) -> bool:
    return isinstance(op, pipe.ReleaseOp) and op.parent is get.parent


def _travel_together(convoy: Convoy) -> bool:
    """A small tile may wait for the others. Large ones must not be kept from any work, nor the producer from them."""
    blocks = {frozenset(op.parent for op in users(channel.result)) for channel in convoy}
    gets = ends_by_block(convoy, pipe.GetOp)
    if len(blocks) > 1 or any(len(ops) != len(convoy) for ops in gets):
        return False
    large = [channel for channel in convoy if size_in_bytes(channel.result) > SMALL_BYTES]
    puts = ends_by_block(convoy, pipe.AnyPutOp)
    return (
        _only_between(puts, lambda op: is_pure(op) or op in puts[0])
        and _only_between(ends_by_block(large, pipe.GetOp), lambda op: not isinstance(op, hw.MmaWaitOp))
        and _only_between(ends_by_block(large, pipe.ReleaseOp), _is_no_work)
    )


def _is_no_work(op: Operation) -> bool:
    return isinstance(op, hw.MmaWaitOp | pipe.ReleaseOp) or (is_pure(op) and not any(map(is_tile, op.results)))


def _only_between(ends: Sequence[Sequence[Operation]], allowed: Callable[[Operation], bool]) -> bool:
    """Whether all is `allowed` that lies between the first and the last of each list."""
    spans = ([*takewhile(lambda op, last=ops[-1]: op is not last, ops_after(ops[0]))] for ops in ends if len(ops) > 1)
    return all(allowed(op) for span in spans for op in span)
