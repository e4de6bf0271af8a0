from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.dialects.builtin import i32
from xdsl.ir import Operation, SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder, Operand, named
from attncc.dialects.control import Control, defined_in, find, replace, steering
from attncc.dialects.syntax import to_attribute
from attncc.dialects.tmem import CHAIN, LANES
from attncc.dialects.types import DescriptorType, shape_of, size_in_bytes
from attncc.passes.analysis.linear import Linear, is_index, linear
from attncc.passes.analysis.match import number
from attncc.passes.analysis.memory import Load, may_see_write
from attncc.passes.analysis.recurrence import reindex
from attncc.passes.analysis.slices import dependents, has_effect, is_pure, needed_by
from attncc.passes.analysis.uniformity import is_matmul_operand, is_shareable, varying
from attncc.passes.base import DeclinedError, KernelPass
from attncc.passes.split_rows import split_in_parts, stand_in_for_part

_DEPTH = 32
"""How far to look into index arithmetic, which the passes before have piled up."""


@dataclass(frozen=True)
class PairProgramsPass(KernelPass):
    """Give a CTA two neighbouring programs that stream the same tiles, so that it loads them once for both.

    Before:  %m = program_id                      After:  scf.for %part = 0 to min(2, %programs - 2 * %id) {
             scf.for %j = 0 to %m + 1 {                     %m = 2 * %id + %part
               load_box(%keys, (%m - %j) * 128)             scf.for %t = -%m to 1 { load_box(%keys, -%t * 128) }
             }                                            } {tile.pair}

    Loops are renumbered so that equal steps load equal tiles. Their trip counts may still differ: the roles that
    serve both programs run them in lockstep. A program of 256 rows is cut into a pair instead. The numbers do
    not change.
    """

    name = "attn-pair-programs"
    overlapping: tuple[int, ...] = ()

    def run(self, kernel: tile.KernelOp) -> None:
        with self.unless_declined():
            rows = {shape_of(dot.result)[0] for dot in find(kernel, tile.DotOp)}
            if rows not in ({LANES}, {2 * LANES}):
                raise DeclinedError(kernel, f"a CTA runs one program, since not all matmuls have {LANES} rows")
            if rows == {LANES} and len({dot.attributes.get(CHAIN) for dot in find(kernel, tile.DotOp)} - {None}) > 1:
                raise DeclinedError(kernel, "a CTA runs one program, whose own chains of matmuls take turns")
            self._check_lockstep(kernel)
            if rows == {2 * LANES}:
                split_in_parts(kernel, 2, LANES, self.overlapping)
                stand_in_for_part(kernel).replace_all_uses_with(_wrap(kernel, list(kernel.body.block.ops), 2, axis=-1))
                self.remark(kernel, "the rows are cut into a pair of programs")
                return
            shared = [_align(kernel.clone(), axis) for axis in range(3)]
            if not any(shared):
                raise DeclinedError(kernel, "a CTA runs one program, since no two are known to stream the same tiles")
            axis = shared.index(max(shared))
            _align(kernel, axis)
            _pair(kernel, axis)
            self.remark(
                kernel, f"a CTA runs two programs along grid axis {axis}, which share {max(shared)} bytes a step"
            )

    def _check_lockstep(self, kernel: tile.KernelOp) -> None:
        """Roles that hold no tiles must be able to follow both programs' loops and branches."""
        data = [op for op in kernel.walk() if isinstance(op, tile.DotOp | tile.LoadBoxOp | tile.AtomicOp)]
        loads = find(kernel, tile.LoadOp)
        data += [op for op in loads if len(shape_of(op.result)) > 1 or may_see_write(op, kernel, self.overlapping)]
        computed = dependents(op.results[0] for op in data)
        for op in kernel.walk():
            if any(isinstance(result.type, DescriptorType) for result in op.results):
                raise DeclinedError(op, "two programs cannot choose their descriptors in lockstep")
            holds_data = any(inner in data or has_effect(inner) for inner in op.walk())
            if (isinstance(op, scf.WhileOp) and holds_data) or (isinstance(op, scf.ForOp) and number(op.step) != 1):
                raise DeclinedError(op, "two programs cannot take this loop in lockstep")
            if isinstance(op, Control) and not computed.isdisjoint(steering(op)) and any(x in data for x in op.walk()):
                raise DeclinedError(op, "this depends on computed tiles, so two programs cannot take it in lockstep")


def _ids(kernel: tile.KernelOp, axis: int) -> list[SSAValue]:
    return [op.result for op in find(kernel, tile.ProgramIdOp) if op.axis.value.data == axis]


def _streamed(kernel: tile.KernelOp) -> list[Load]:
    return [op for op in kernel.walk() if isinstance(op, Load) and is_matmul_operand(op.result)]


def _align(kernel: tile.KernelOp, axis: int) -> int:
    """Renumber the loops, and return the bytes that neighbours along the axis then have in common."""
    if not (ids := _ids(kernel, axis)):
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
    step, needed = loop.body.block.args[0], needed_by(loads)[1]
    for value in (value for op in reversed(loop.body.block.ops) for value in op.results):
        if value in needed and is_index(value) and (stride := (form := linear(value, _DEPTH)).terms.get(step)):
            own = {atom: factor for atom, factor in form.terms.items() if atom in differing}
            if own and all(factor % stride == 0 and not defined_in(atom, loop) for atom, factor in own.items()):
                return Linear({atom: factor // stride for atom, factor in own.items()})
    return None


def _cancel(loop: scf.ForOp, differing: set[SSAValue]) -> None:
    """Compute afresh each index in which the terms that differ by program cancel."""
    for op in reversed([op for op in loop.body.block.ops if is_pure(op) and is_index(op.results[0])]):
        value = op.results[0]
        if value in differing and differing.isdisjoint((form := linear(value, _DEPTH)).terms):
            replace(op, [named(form.build(Builder.before(op), value), value.name_hint)])


def _wrap(kernel: tile.KernelOp, program: Sequence[Operation], count: Operand, axis: int) -> SSAValue:
    """Move the program into a loop over the parts of a pair, and return its index."""
    loop = Builder(kernel.body.block, None, kernel.location).for_(0, count, (), lambda *_: ())
    loop.attributes[tile.PAIR] = to_attribute(axis)
    b = Builder.at_start(loop.body.block)
    for op in program:
        b.insert(op)
    return named(loop.body.block.args[0], "part")


def _pair(kernel: tile.KernelOp, axis: int) -> None:
    program, ids, b = list(kernel.body.block.ops), _ids(kernel, axis), Builder.at_start(kernel.body.block)
    first = named(b.mul(b.value(tile.ProgramIdOp, i32, axis=axis), 2), "first")
    part = _wrap(kernel, program, b.map("min", b.sub(b.value(tile.NumProgramsOp, i32, axis=axis), first), 2), axis)
    own = Builder.after_definition(part).add(first, part)
    for value in ids:
        value.replace_all_uses_with(own)
