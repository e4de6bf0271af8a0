import contextlib
import math
from dataclasses import dataclass

from xdsl.dialects import scf

from attncc.dialects import tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import defined_in, find
from attncc.dialects.types import shape_of
from attncc.passes.analysis.memory import in_loop
from attncc.passes.analysis.recurrence import reindex
from attncc.passes.base import DeclinedError
from attncc.passes.canonical.hoist_descriptors import hoist_if_possible
from attncc.passes.gradients.activity import active_loads
from attncc.passes.gradients.base import BackwardPass
from attncc.passes.gradients.step_width import StepTiles
from attncc.passes.gradients.sweeps import can_exchange

_NARROWEST, _NARROWEST_ADDED = 32, 64
"""A step's columns are the rows of the gradients that it adds to memory, and a matmul has at least 64."""

_MOST_ELEMENTS = 200 * 256
"""Of all the tiles that two consumers keep in their registers."""


@dataclass(frozen=True)
class HalveStepsPass(BackwardPass):
    """Make two steps of each, if a program keeps its loop and the backward step would not fit its registers.

    Before:  scf.for %j = 0 to %n {                         After:  scf.for %j = 0 to 2 * %n {
               %k = load_box(%keys, 128 * %j) : 128x128               %k = load_box(%keys, 64 * %j) : 64x128

    That step has each tile of scores, its cotangent, and one more on its way to a matmul.
    """

    name = "attn-halve-steps"
    inputs: tuple[int, ...] = ()

    def run(self, kernel: tile.KernelOp) -> None:
        held = sum(math.prod(shape_of(load.result)) for load in active_loads(kernel, kernel, self.inputs))
        for loop in find(kernel, scf.ForOp):
            loads = active_loads(kernel, loop, self.inputs)
            if not in_loop(loop) and _is_crowded(loop, held) and not can_exchange(kernel, loop, loads):
                hoist_if_possible(kernel)  # only a parameter's box can be changed
                with contextlib.suppress(DeclinedError):
                    self._halve(loop, StepTiles(loop), _NARROWEST_ADDED if loads else _NARROWEST)

    def _halve(self, loop: scf.ForOp, tiles: StepTiles, narrowest: int) -> None:
        if (width := tiles.width // 2) < narrowest:
            return
        b = Builder.before(loop)
        loop.operands[0], loop.operands[1] = b.mul(loop.lb, 2), b.mul(loop.ub, 2)
        reindex(loop, lambda b, step: b.map("div", step, 2))
        inner = Builder.at_start(loop.body.block)
        tiles.resize(inner, width, inner.mul(inner.map("rem", loop.body.block.args[0], 2), width))
        self.remark(loop, f"each step of {tiles.width} becomes two of {width}")


def _is_crowded(loop: scf.ForOp, held: int) -> bool:
    dots = [dot for dot in find(loop, tile.DotOp) if not defined_in(dot.a, loop)]
    scores = [math.prod(shape_of(dot.result)) for dot in dots]
    return held + 2 * sum(scores) + max(scores, default=0) > _MOST_ELEMENTS
