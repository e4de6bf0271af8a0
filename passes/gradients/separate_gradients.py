import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from xdsl.dialects import scf

from attncc.dialects import tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import erase, find, variables_of, wrap_uses
from attncc.dialects.types import shape_of
from attncc.passes.analysis.memory import Load, arguments_behind, in_loop
from attncc.passes.analysis.recurrence import as_sum
from attncc.passes.gradients.activity import active_loads, active_values
from attncc.passes.gradients.base import BackwardPass, sibling
from attncc.passes.gradients.weights import as_constant

Grouping = Literal["together", "sides", "tensors"]
"""Which gradients share a kernel: all, those on the same side of the loops, or those of the same tensor."""

_STEP_ROWS, _MOST_HELD = 64, 160 * 256
"""Two consumers have 160 registers a thread for gradients, beside the scores."""


@dataclass(frozen=True)
class SeparateGradientsPass(BackwardPass):
    """Make a copy of the kernel for each group of loads, in which the other loads are constants.

    Before:  %q = load_box(%queries)            After:  (a kernel with)  %q = grad.stand_in(load_box(%queries))
             scf.for { %k = load_box(%keys) }           (and one with)   %k = grad.stand_in(load_box(%keys))

    Each repeats the scores, but needs less of the chip. And where the loads outside the loops have a kernel of their
    own, a program adds up their gradients in order. A kernel without scores has nothing to repeat, and always gets
    one copy for each tensor.
    """

    name = "attn-separate-gradients"
    inputs: tuple[int, ...] = ()
    by: Grouping = "sides"

    def run(self, kernel: tile.KernelOp) -> None:
        active = active_values(kernel, self.inputs)
        for load in active_loads(kernel, kernel, self.inputs):
            if isinstance(load, tile.LoadOp) and load.other in active:
                _fill_afterwards(load)
        loads = active_loads(kernel, kernel, self.inputs)
        by = self.by if _has_scores(kernel) else "tensors"
        by = "sides" if by == "together" and sum(map(_held_elements, loads)) > _MOST_HELD else by
        groups = {load: _group(load, by) for load in loads}
        if len(set(groups.values())) < 2:
            return
        for own in dict.fromkeys(groups.values()):
            _, copies = sibling(kernel, "backward")
            for value in (copies[load.result] for load, group in groups.items() if group != own):
                as_constant(value)
        self.remark(kernel, f"the gradients are computed by {len(set(groups.values()))} kernels")
        erase(kernel)


def _has_scores(kernel: tile.KernelOp) -> bool:
    """Whether a loop does more with a product than add it up. Only then do several kernels repeat matmuls."""
    sums = [as_sum(variable) for loop in find(kernel, scf.ForOp) for variable in variables_of(loop)]
    dots = set(filter(in_loop, find(kernel, tile.DotOp)))
    return not dots or dots != {dot for total in sums if total for dot in total.products}


def _held_elements(load: Load) -> int:
    """Of its gradient, in an exchanged step. A program's own tiles are cut down to a step's rows."""
    rows, *others = shape_of(load.result) or (1,)
    return (rows if in_loop(load) else min(rows, _STEP_ROWS)) * math.prod(others) if others else 0


def _group(load: Load, by: Grouping) -> Hashable:
    return by != "together" and (in_loop(load), by == "tensors" and arguments_behind(load.operands[0]))


def _fill_afterwards(load: tile.LoadOp) -> None:
    """What a masked load is filled with may belong to another group."""
    other, load.operands[2] = load.other, Builder.before(load).constant(0, load.other.type)
    wrap_uses(load.result, lambda loaded: Builder.after(load).select(load.mask, loaded, other))
