from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import i32
from xdsl.ir import Operation, SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder, Operand, named
from attncc.dialects.control import find
from attncc.dialects.syntax import to_attribute
from attncc.dialects.tmem import LANES
from attncc.dialects.types import shape_of
from attncc.passes.analysis.axes import ROWS
from attncc.passes.base import DeclinedError, KernelPass
from attncc.passes.grid.align_programs import align, best_axis, check_lockstep, program_ids
from attncc.passes.roles.choose_cuts import Cuts
from attncc.passes.roles.cut_matmuls import cut_matmuls, stand_in_for_part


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
        if kernel.cluster is not None:
            return
        with self.unless_declined():
            rows = {shape_of(dot.result)[0] for dot in find(kernel, tile.DotOp)}
            if rows not in ({LANES}, {2 * LANES}):
                raise DeclinedError(kernel, f"a CTA runs one program, since not all matmuls have {LANES} rows")
            if rows == {LANES} and len({dot.chain for dot in find(kernel, tile.DotOp)} - {None}) > 1:
                raise DeclinedError(kernel, "a CTA runs one program, whose own chains of matmuls take turns")
            check_lockstep(kernel, self.overlapping)
            if rows == {2 * LANES}:
                cuts = Cuts(kernel, 2, LANES, dict.fromkeys(find(kernel, tile.DotOp), ROWS))
                if cuts.handed or cuts.repeated:
                    raise DeclinedError(kernel, "each half of the rows needs the other, so they are not two programs")
                cut_matmuls(kernel, cuts, self.overlapping, as_consumers=False)
                stand_in_for_part(kernel).replace_all_uses_with(_wrap(kernel, list(kernel.body.block.ops), 2, axis=-1))
                self.remark(kernel, "the rows are cut into a pair of programs")
                return
            if not (found := best_axis(kernel)):
                raise DeclinedError(kernel, "a CTA runs one program, since no two are known to stream the same tiles")
            axis, shared = found
            align(kernel, axis)
            _pair(kernel, axis)
            self.remark(kernel, f"a CTA runs two programs along grid axis {axis}, which share {shared} bytes a step")


def _wrap(kernel: tile.KernelOp, program: Sequence[Operation], count: Operand, axis: int) -> SSAValue:
    """Move the program into a loop over the parts of a pair, and return its index."""
    loop = Builder(kernel.body.block, None, kernel.location).for_(0, count, (), lambda *_: ())
    loop.attributes[tile.PAIR] = to_attribute(axis)
    b = Builder.at_start(loop.body.block)
    for op in program:
        b.insert(op)
    return named(loop.body.block.args[0], "part")


def _pair(kernel: tile.KernelOp, axis: int) -> None:
    program, ids, b = list(kernel.body.block.ops), program_ids(kernel, axis), Builder.at_start(kernel.body.block)
    first = named(b.mul(b.value(tile.ProgramIdOp, i32, axis=axis), 2), "first")
    part = _wrap(kernel, program, b.map("min", b.sub(b.value(tile.NumProgramsOp, i32, axis=axis), first), 2), axis)
    own = Builder.after_definition(part).add(first, part)
    for value in ids:
        value.replace_all_uses_with(own)
