from dataclasses import dataclass
from typing import ClassVar

from xdsl.dialects.builtin import i32

from attncc.dialects import tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import find, replace
from attncc.passes.gradients.base import BackwardPass, Job
from attncc.passes.gradients.buffers import ONE, Buffers, grid_of, product, set_grid, size_along


@dataclass(frozen=True)
class FoldGridPass(BackwardPass):
    """Give a kernel without matmuls a grid of one axis. It has no queue, and a GPU's other axes end at 65,535.

    Before:  %head = program_id <axis = 1>          After:  %head = rem(div(%program, %tiles), %heads)
    """

    name = "attn-fold-grid"
    jobs: ClassVar[tuple[Job, ...]] = ("count", "measure", "stage", "backward")

    def run(self, kernel: tile.KernelOp) -> None:
        grid = grid_of(kernel)
        has_tape = any(buffer.kind == "tape" for buffer in Buffers(kernel).used_by(kernel))
        if find(kernel, tile.DotOp) or find(kernel, tile.NumProgramsOp) or has_tape or grid[1:] == (ONE, ONE):
            return
        olds, b = find(kernel, tile.ProgramIdOp), Builder.at_start(kernel.body.block)
        rest, place = b.value(tile.ProgramIdOp, i32, axis=0), []
        for size in [size_along(b, kernel, axis) for axis in range(3)]:
            place.append(b.map("remu", rest, size))
            rest = b.map("divu", rest, size)
        for op in olds:
            replace(op, [place[op.axis.value.data]])
        for axis, size in enumerate((product(grid), ONE, ONE)):
            set_grid(kernel, axis, size)
