"""Along which axis of the grid the programs' steps meet the same tiles. That axis and the loop can be exchanged."""

import math
from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from attncc.dialects import tile
from attncc.dialects.control import ancestors, is_innermost, variables_of
from attncc.dialects.types import shape_of
from attncc.passes.analysis.linear import Prover
from attncc.passes.analysis.match import kind_of, number, operands
from attncc.passes.analysis.memory import Load, Write, in_loop
from attncc.passes.analysis.recurrence import is_plain_sum
from attncc.passes.analysis.slices import dependents
from attncc.passes.base import DeclinedError
from attncc.passes.gradients.shadows import place_of
from attncc.passes.grid.align_programs import program_ids


def varying(kernel: tile.KernelOp, loop: scf.ForOp, axis: int) -> set[SSAValue]:
    """What differs between the programs along an axis, in the same step of a loop."""
    return dependents(program_ids(kernel, axis), only=lambda value: value is not loop.body.block.args[0])


def shared_along(
    kernel: tile.KernelOp, loop: scf.ForOp, axis: int, accesses: Sequence[Load | Write]
) -> list[Load | Write]:
    """The accesses of a step that go to the same place in all those programs."""
    differs = varying(kernel, loop, axis)
    return [op for op in accesses if op.parent is loop.body.block and differs.isdisjoint(place_of(op))]


def choose_axis(kernel: tile.KernelOp, loop: scf.ForOp, accesses: Sequence[Load | Write]) -> int:
    """The axis along which the most of these accesses are shared. Raises `DeclinedError` if no exchange is possible."""
    if in_loop(loop) or not is_innermost(loop):
        raise DeclinedError(loop, "the loops are nested")
    if not all(map(is_plain_sum, variables_of(loop))):
        raise DeclinedError(loop, "the loop carries more than sums")

    def shared(axis: int) -> int:
        shapes = (
            shape_of(op.result if isinstance(op, Load) else op.value)
            for op in shared_along(kernel, loop, axis, accesses)
        )
        return sum(math.prod(shape) for shape in shapes if len(shape) > 1)

    axis = max((axis for axis in range(3) if program_ids(kernel, axis)), key=shared, default=None)
    if axis is None or not shared(axis):
        raise DeclinedError(loop, "along no axis of the grid do the programs' steps take the same tiles")
    differs = varying(kernel, loop, axis)
    conditions = [op.cond for op in ancestors(loop) if isinstance(op, scf.IfOp)]
    if any(op.results for op in ancestors(loop)) or None in [
        trend(x, axis, differs) for x in (loop.lb, loop.ub, *conditions)
    ]:
        raise DeclinedError(loop, "the programs that take a step are not known to be neighbours")
    if not Prover().never_negative(Prover().linear(loop.lb)):
        raise DeclinedError(loop, "the loop may start before 0")
    return axis


def can_exchange(kernel: tile.KernelOp, loop: scf.ForOp, accesses: Sequence[Load | Write]) -> bool:
    try:
        choose_axis(kernel, loop, accesses)
    except DeclinedError:
        return False
    return True


def trend(value: SSAValue, axis: int, differs: set[SSAValue]) -> int | None:
    """Whether a scalar never falls (1) or never rises (-1) along the axis, or is constant. None if unknown."""
    if value not in differs:
        return 0
    if isinstance(value.owner, tile.ProgramIdOp):
        return 1
    if isinstance(value.owner, tile.AssumeOp):
        return trend(value.owner.source, axis, differs)
    kind, args = kind_of(value), operands(value, kind_of(value) or "")
    constant = number(args[-1]) if args else None
    match kind:
        case "add" | "min" | "max" | "cast" | "and" | "or" if kind not in ("and", "or") or str(value.type) == "i1":
            signs = [1] * len(args)
        case "sub" | "gt" | "ge":
            signs = [1, -1]
        case "lt" | "le":
            signs = [-1, 1]
        case "mul" | "div" | "shr" if constant:
            signs = [1 if constant > 0 else -1, 1]
        case "xor" if str(value.type) == "i1" and constant == 1:
            signs = [-1, 1]
        case _:
            return None
    trends = {
        None if (x := trend(arg, axis, differs)) is None else x * sign for arg, sign in zip(args, signs, strict=True)
    } - {0}
    return trends.pop() if len(trends) == 1 else None
