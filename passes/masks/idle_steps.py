"""Does a step of a loop change nothing when a mask is false everywhere?"""

import math
from typing import TypeGuard

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from attncc.dialects import attn, tile
from attncc.dialects.control import terminator
from attncc.dialects.functions import evaluate_numbers, neutral, unwrapped
from attncc.passes.analysis.match import number
from attncc.passes.analysis.slices import has_effect

Known = SSAValue | float
"""A constant that fills the value, or a value that it equals."""


def is_idle_without(loop: scf.ForOp, mask: SSAValue) -> bool:
    """Run the body on what is known. As the contract allows, values that are not known count as finite."""
    known: dict[SSAValue, Known] = {mask: 0}

    def look_up(value: SSAValue) -> Known:
        constant = number(value)
        return known.get(value, value if constant is None else constant)

    for op in loop.body.block.ops:
        if mask not in op.results:
            known.update(zip(op.results, _run(op, [look_up(operand) for operand in op.operands]), strict=True))
    if not all(only_adds(op) and look_up(op.value) == 0 for op in loop.walk() if has_effect(op)):
        return False
    yielded = terminator(loop.body.block).operands
    return all(look_up(value) is argument for value, argument in zip(yielded, loop.body.block.args[1:], strict=True))


def only_adds(op: Operation) -> TypeGuard[tile.StoreBoxOp | tile.AtomicOp]:
    """Whether all that an op does is to add a value to memory."""
    adds = isinstance(op, tile.StoreBoxOp | tile.AtomicOp) and op.kind is not None and op.kind.data == "add"
    return adds and all(result.first_use is None for result in op.results)


def _run(op: Operation, args: list[Known]) -> list[Known]:
    filled = bool(args) and not isinstance(args[0], SSAValue)
    match op:
        case attn.SoftmaxOp() if args[0] == -math.inf:
            # The rescaling is 0 in rows that have seen no score, but their sums are 0 too.
            return [args[3], 0.0, 1.0]
        case tile.DotOp() if 0 in args[:2]:
            return [args[2]]
        case tile.RearrangeOp() if filled:
            return [args[0]]
        case tile.ReduceOp() if filled and (args[0] == 0 or op.kind.data not in ("add", "mul", "xor")):
            return [args[0]]
        case tile.MapOp():
            value = _run_map(op, args)
            if not isinstance(value, SSAValue) or value.type == op.result.type:
                return [value]
    return list(op.results)


def _run_map(op: tile.MapOp, args: list[Known]) -> Known:
    kind = unwrapped(op.kind.data)
    numbers = [arg for arg in args if not isinstance(arg, SSAValue)]
    if len(numbers) == len(args) and kind != "bitcast":
        return evaluate_numbers(kind, numbers, op.args, op.result)
    if kind == "select":
        return op.result if isinstance(args[0], SSAValue) and args[1] != args[2] else args[1 if args[0] else 2]
    if len(args) != 2 or not numbers:
        return op.result
    constant, other = args if not isinstance(args[0], SSAValue) else args[::-1]
    commutes = kind in ("add", "mul", "min", "max", "min_nan", "max_nan", "and", "or")
    if constant == neutral(kind, op.result) and (commutes or other is args[0]):
        return other
    absorbs = {"mul": 0, "div": 0, "and": 0, "add": -math.inf, "sub": -math.inf}
    return constant if constant == absorbs.get(kind) and (commutes or other is args[1]) else op.result
