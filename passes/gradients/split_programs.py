from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.dialects.builtin import i32
from xdsl.ir import SSAValue

from attncc.dialects import grad, tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import find
from attncc.dialects.types import shape_of
from attncc.passes.analysis.axes import ROWS
from attncc.passes.analysis.linear import Linear, linear
from attncc.passes.base import DeclinedError
from attncc.passes.canonical.hoist_descriptors import hoist_if_possible
from attncc.passes.gradients.activity import active_loads
from attncc.passes.gradients.base import BackwardPass
from attncc.passes.gradients.buffers import Buffers, grid_of, set_grid
from attncc.passes.gradients.keep_records import read_records
from attncc.passes.gradients.shadows import Box
from attncc.passes.gradients.sweeps import can_exchange, choose_axis, shared_along
from attncc.passes.grid.align_programs import program_ids
from attncc.passes.roles.choose_cuts import Cuts
from attncc.passes.roles.cut_matmuls import cut_matmuls, stand_in_for_part


@dataclass(frozen=True)
class SplitProgramsPass(BackwardPass):
    """Cut each program into several of `rows` rows, if its loop is to be exchanged with the grid.

    Before:  %q = load_box(%queries, 128 * %program) : 128x64    After:  %q = load_box(%queries, 64 * %program) : 64x64

    The programs then become steps, and a backward step has too many tiles for the registers to hold them whole.
    """

    name = "attn-split-programs"
    inputs: tuple[int, ...] = ()
    rows: int = 64

    def run(self, kernel: tile.KernelOp) -> None:
        dots, loops = find(kernel, tile.DotOp), find(kernel, scf.ForOp)
        if any(Buffers(kernel).kind_of(op.record.value.data) == "tape" for op in find(kernel, grad.RecallOp)):
            return
        heights = {shape_of(dot.result)[:-1] for dot in dots}
        if len(heights) != 1 or not loops or len(height := heights.pop()) != 1 or height[0] <= self.rows:
            return
        read_records(kernel)
        hoist_if_possible(kernel)  # only a parameter's box can be cut
        adding = {loop: loads for loop in loops if (loads := active_loads(kernel, loop, self.inputs))}
        if not adding or not all(can_exchange(kernel, *item) for item in adding.items()):
            return
        axis = min(choose_axis(kernel, *item) for item in adding.items())
        with self.unless_declined():
            cuts = Cuts(kernel, parts := height[0] // self.rows, self.rows, dict.fromkeys(dots, ROWS))
            if cuts.handed or cuts.repeated:
                raise DeclinedError(kernel, "some of the rows need the others, so they stay in one program")
            held = {x.result for loop, loads in adding.items() for x in shared_along(kernel, loop, axis, loads)}
            if any(value in held and cut is not None for value, cut in cuts.needs):
                raise DeclinedError(kernel, "the parts would no longer take the same tiles")
            split(kernel, cuts, axis)
            self.remark(kernel, f"each program is cut into {parts}, of {self.rows} rows")


def split(kernel: tile.KernelOp, cuts: Cuts, axis: int) -> None:
    """Make a program of each part, beside the others along an axis of the grid."""
    cut_matmuls(kernel, cuts, (), as_consumers=False)
    _renumber(kernel, axis, cuts.parts)


def _renumber(kernel: tile.KernelOp, axis: int, parts: int) -> None:
    olds, b = program_ids(kernel, axis), Builder.at_start(kernel.body.block)
    program = b.value(tile.ProgramIdOp, i32, axis=axis)
    whole, part = named(b.map("div", program, parts), "whole_program"), named(b.map("rem", program, parts), "part")
    for old in olds:
        old.replace_all_uses_with(whole)
    stand_in_for_part(kernel).replace_all_uses_with(part)
    set_grid(kernel, axis, ("mul", grid_of(kernel)[axis], ("constant", parts)))

    def rejoined(b: Builder, coordinate: SSAValue) -> SSAValue:
        form = linear(coordinate)
        if not (factor := form.terms.get(part)) or form.terms.get(whole) != factor * parts:
            return coordinate
        return (form + Linear({program: 1, whole: -parts, part: -1}) * factor).build(b, coordinate)

    for op in [op for op in kernel.walk() if isinstance(op, Box)]:
        rest = op.operands[: -len(op.coordinates)]
        op.operands = [*rest, *(rejoined(Builder.before(op), coordinate) for coordinate in op.coordinates)]
