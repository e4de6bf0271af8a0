"""One role of one CTA, as a coroutine that yields wherever another could overtake it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.dialects import scf
from xdsl.ir import Block, Operation

from attncc.dialects import hw, layout, tile
from attncc.dialects.internals import operands_of, ops_in
from attncc.simulator.channel_ops import run_channel
from attncc.simulator.cluster_ops import is_collective, run_cluster
from attncc.simulator.hardware_ops import run_hardware
from attncc.simulator.state import Event, Role, Steps
from attncc.simulator.tensor_ops import run_tensor
from attncc.simulator.tile_ops import run_atomic, run_tile
from attncc.simulator.values import compute

_ARITHMETIC = tile.MapOp, tile.ConstantOp, tile.RearrangeOp, layout.ConvertOp
"""Most ops are of these classes, which need no more than `compute`."""


def run(role: Role, ops: Sequence[Operation]) -> Steps:
    for op in ops:
        role.op, args = op, [role.values[operand] for operand in operands_of(op)]
        if role.events is not None:
            role.events.append(Event(op, tuple(int(arg) for arg in args if isinstance(arg, np.integer | np.bool_))))
        if isinstance(op, _ARITHMETIC):
            results = compute(op, list(map(role.contents, args)))
        elif (dialect := op.dialect_name()) == "scf":
            results = yield from _control(role, op, args)
        elif is_collective(op):
            yield None
            results = yield from run_cluster(role, op, args)
        elif dialect in ("hw", "pipe") and not isinstance(op, hw.PinOp):
            yield None
            results = yield from (run_hardware if dialect == "hw" else run_channel)(role, op, args)
        elif dialect == "tmem":
            yield None
            results = run_tensor(role, op, args)
        elif isinstance(op, tile.AtomicOp) and op.result.first_use:
            results = yield from run_atomic(role, op, [role.contents(arg) for arg in args])
        else:
            results = run_tile(role, op, [role.contents(arg) for arg in args])
        role.values.update(zip(op.results, results or (), strict=True))
    return ()


def _block(role: Role, block: Block, args: Sequence[Any]) -> Steps:
    role.values.update(zip(block.args, args, strict=True))
    *body, last = ops_in(block)
    yield from run(role, body)
    if role.events is not None:
        role.events.append(Event(last, ()))
    return [role.values[operand] for operand in operands_of(last)]


def _control(role: Role, op: Operation, args: Sequence[Any]) -> Steps:
    if isinstance(op, scf.IfOp):
        region = op.true_region if args[0] else op.false_region
        return (yield from _block(role, region.block, ())) if region.blocks else ()
    if isinstance(op, scf.ForOp):
        carried = args[3:]
        for index in range(*map(int, args[:3])):
            carried = yield from _block(role, op.body.block, [type(args[0])(index), *carried])
        return carried
    assert isinstance(op, scf.WhileOp)
    while True:
        again, *args = yield from _block(role, op.before_region.block, args)
        if not again:
            return args
        args = yield from _block(role, op.after_region.block, args)
