"""Bring neighbouring programs into step, so that two of them can share what they load."""

from collections.abc import Collection, Sequence

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import Control, defined_in, find, replace, steering
from attncc.dialects.types import DescriptorType, shape_of, size_in_bytes
from attncc.passes.analysis.linear import Linear, is_index, linear
from attncc.passes.analysis.match import is_matmul_operand, number
from attncc.passes.analysis.memory import Load, may_see_write
from attncc.passes.analysis.recurrence import reindex
from attncc.passes.analysis.slices import dependents, has_effect, is_pure, needed_by
from attncc.passes.analysis.uniformity import is_shareable, varying
from attncc.passes.base import DeclinedError

_DEPTH = 32
"""How far to look into index arithmetic, which the passes before have piled up."""


def check_lockstep(kernel: tile.KernelOp, overlapping: Collection[int]) -> None:
    """Raise `DeclinedError` unless roles that hold no tiles can follow both programs' loops and branches."""
    data = [op for op in kernel.walk() if isinstance(op, tile.DotOp | tile.LoadBoxOp | tile.AtomicOp)]
    loads = find(kernel, tile.LoadOp)
    data += [op for op in loads if len(shape_of(op.result)) > 1 or may_see_write(op, kernel, overlapping)]
    computed = dependents(op.results[0] for op in data)
    for op in kernel.walk():
        if any(isinstance(result.type, DescriptorType) for result in op.results):
            raise DeclinedError(op, "two programs cannot choose their descriptors in lockstep")
        holds_data = any(inner in data or has_effect(inner) for inner in op.walk())
        if (isinstance(op, scf.WhileOp) and holds_data) or (isinstance(op, scf.ForOp) and number(op.step) != 1):
            raise DeclinedError(op, "two programs cannot take this loop in lockstep")
        if isinstance(op, Control) and not computed.isdisjoint(steering(op)) and any(x in data for x in op.walk()):
            raise DeclinedError(op, "this depends on computed tiles, so two programs cannot take it in lockstep")


def best_axis(kernel: tile.KernelOp) -> tuple[int, int] | None:
    """The axis of the grid along which neighbours have the most bytes a step in common, and how many."""
    shared = [align(kernel.clone(), axis) for axis in range(3)]
    return (shared.index(max(shared)), max(shared)) if any(shared) else None


def program_ids(kernel: tile.KernelOp, axis: int) -> list[SSAValue]:
    return [op.result for op in find(kernel, tile.ProgramIdOp) if op.axis.value.data == axis]


def _streamed(kernel: tile.KernelOp) -> list[Load]:
    """The loads that only matmuls multiply."""
    loads = [op for op in kernel.walk() if isinstance(op, Load)]
    return [op for op in loads if all(map(is_matmul_operand, op.result.uses))]


def align(kernel: tile.KernelOp, axis: int) -> int:
    """Renumber the loops, and return the bytes that neighbours along the axis then have in common."""
    if not (ids := program_ids(kernel, axis)):
        return 0
    for loop in find(kernel, scf.ForOp):
        loads = [load for load in _streamed(kernel) if load.parent is loop.body.block]
        if shift := _shift(loop, loads, varying(kernel, ids)):
            b, step = Builder.before(loop), loop.body.block.args[0]
            amount = named(shift.build(b, step), "shift")
            loop.operands[0], loop.operands[1] = b.add(loop.lb, amount), b.add(loop.ub, amount)
            reindex(loop, lambda b, step, amount=amount: b.sub(step, amount))
            _cancel(loop, varying(kernel, ids))
    differing = varying(kernel, ids)
    return sum(size_in_bytes(load.result) for load in _streamed(kernel) if is_shareable(load, differing))


def _shift(loop: scf.ForOp, loads: Sequence[Load], differing: set[SSAValue]) -> Linear | None:
    """The `s` for which an address that differs by program is a function of `step + s` alone."""
    _, needed = needed_by(loads)
    for value in (value for op in reversed(loop.body.block.ops) for value in op.results):
        terms = linear(value, _DEPTH).terms if value in needed and is_index(value) else {}
        stride, own = terms.get(loop.body.block.args[0]), {x: factor for x, factor in terms.items() if x in differing}
        if stride and own and all(factor % stride == 0 and not defined_in(x, loop) for x, factor in own.items()):
            return Linear({x: factor // stride for x, factor in own.items()})
    return None


def _cancel(loop: scf.ForOp, differing: set[SSAValue]) -> None:
    """Compute afresh each index in which the terms that differ by program cancel."""
    for op in reversed([op for op in loop.body.block.ops if is_pure(op) and is_index(op.results[0])]):
        value = op.results[0]
        if value in differing and differing.isdisjoint((form := linear(value, _DEPTH)).terms):
            replace(op, [named(form.build(Builder.before(op), value), value.name_hint)])
