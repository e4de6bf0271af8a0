"""Give a channel two slots where an expanded loop would deadlock with one."""

from collections.abc import Collection

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from attncc.dialects import pipe
from attncc.dialects.control import ancestors, defining_op, find, users
from attncc.dialects.syntax import to_attribute


def hold_slots(loop: scf.ForOp, got_late: Collection[Operation]) -> None:
    """Find the slots of the step before that the role holds while it waits for a tile that cannot be put until then.

    The loop's ops are in their final order. `got_late` holds those that get tiles of the step before.
    """
    block = loop.body.block
    awaited, awaited_early = set[SSAValue](), set[SSAValue]()
    for op in loop.walk():
        if isinstance(op, pipe.GetOp | pipe.PutOp):
            awaited.add(op.channel)
            if block.find_ancestor_op_in_block(op) not in got_late:
                awaited_early.add(op.channel)
        elif isinstance(op, pipe.ReleaseOp):
            is_carried = op.slot in block.args
            if is_carried or block.find_ancestor_op_in_block(defining_op(op.slot)) in got_late:
                blocked = {channel for puts in _puts_by_step(op.channel) for channel in puts[puts.index(op.channel) :]}
                if blocked & (awaited if is_carried else awaited_early):
                    hold_two(op.channel)


def hold_for_waiting_consumers(loop: scf.ForOp) -> None:
    """Let the producer run a step ahead of consumers that wait for a late product of this loop of the MMA role."""
    for get in find(loop, pipe.GetOp):
        if pipe.declaration(get.channel).writer.kind.data == pipe.PRODUCER:
            for channel in (channel for puts in _puts_by_step(get.channel) for channel in puts):
                if pipe.declaration(channel).is_read_by_consumer:
                    hold_two(channel)


def _puts_by_step(channel: SSAValue) -> list[list[SSAValue]]:
    """For each loop that puts into a channel, all the channels that a step puts into, in order."""
    puts = [op for op in users(channel) if isinstance(op, pipe.AnyPutOp)]
    loops = {next((op for op in ancestors(put) if isinstance(op, scf.ForOp)), None) for put in puts}
    return [[put.channel for put in find(loop, pipe.AnyPutOp)] for loop in loops if loop]


def hold_two(channel: SSAValue) -> None:
    pipe.declaration(channel).properties["held"] = to_attribute(2)
