import itertools
import math
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from attncc.abi import Source, integers_in
from attncc.dialects import tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import find
from attncc.dialects.syntax import from_attribute, to_attribute
from attncc.dialects.types import shape_of
from attncc.passes.analysis.contiguity import is_multiple
from attncc.passes.analysis.host import on_host
from attncc.passes.analysis.match import kind_of, operands
from attncc.passes.analysis.recurrence import reindex
from attncc.passes.base import DeclinedError
from attncc.passes.canonical.hoist_descriptors import hoist_if_possible
from attncc.passes.canonical.simplify import SimplifyingBuilder
from attncc.passes.gradients.activity import active_loads
from attncc.passes.gradients.base import BackwardPass
from attncc.passes.gradients.buffers import Buffers, module_of
from attncc.passes.gradients.drift import check_steps_continue
from attncc.passes.gradients.step_width import StepTiles
from attncc.passes.gradients.sweeps import can_exchange, choose_axis, shared_along

_EVEN = "grad.even"

_WIDEST = 128
"""Two consumers then hold 64 keys each, which is what a matmul's instruction takes."""

_MOST_HELD = 128 * 256
"""The elements of gradients that the consumers can hold, in half their registers."""

_MOST_CASES = 16


@dataclass(frozen=True)
class WidenStepsPass(BackwardPass):
    """Make one step of every two, if the loop is to be exchanged with the grid and its tiles are narrow.

    Before:  scf.for %j = 0 to %n {                     After:  scf.for %j = 0 to %n / 2 {
               %k = load_box(%keys, 64 * %j) : 64x128             %k = load_box(%keys, 128 * %j) : 128x128

    A backward program then holds twice the keys, which halves all that it loads and adds to memory. The loop's bounds
    must be even. Where only the host can tell, the module notes which of its integers must be.
    """

    name = "attn-widen-steps"
    inputs: tuple[int, ...] = ()

    def run(self, kernel: tile.KernelOp) -> None:
        hoist_if_possible(kernel)  # only a parameter's box can be changed
        for loop in find(kernel, scf.ForOp):
            loads = active_loads(kernel, loop, self.inputs)
            if can_exchange(kernel, loop, loads):
                held = shared_along(kernel, loop, choose_axis(kernel, loop, loads), loads)
                with self.unless_declined():
                    self._widen(kernel, loop, sum(math.prod(shape_of(load.result)) for load in held))

    def _widen(self, kernel: tile.KernelOp, loop: scf.ForOp, held: int) -> None:
        if 2 * held > _MOST_HELD or 2 * (tiles := StepTiles(loop)).width > _WIDEST:
            return
        check_steps_continue(tiles)
        even = [source for bound in (loop.lb, loop.ub) for source in _evenness(kernel, loop, bound)]
        module_of(kernel).attributes[_EVEN] = to_attribute([*assumed_even(module_of(kernel)), *even])
        tiles.resize(Builder.at_start(loop.body.block), 2 * tiles.width)
        b = Builder.before(loop)
        loop.operands[0], loop.operands[1] = b.map("shr", loop.lb, 1), b.map("shr", loop.ub, 1)
        reindex(loop, lambda b, step: b.mul(step, 2))
        self.remark(loop, f"two steps of {tiles.width} become one of {2 * tiles.width}")


def assumed_even(module: Operation) -> tuple[Source, ...]:
    """The module's kernels are right only for launches in which all these are even."""
    return from_attribute(module.attributes[_EVEN]) if _EVEN in module.attributes else ()


def _evenness(kernel: tile.KernelOp, loop: scf.ForOp, bound: SSAValue) -> list[Source]:
    """The integers that the host must find to be even, for a bound to be."""
    b = SimplifyingBuilder.before(loop)

    def cases(value: SSAValue) -> list[SSAValue]:
        """It equals one of these."""
        if is_multiple(value, 2) and value is bound:
            return [value]
        if pair := operands(value, "min", "max"):
            return [case for operand in pair for case in cases(operand)][: _MOST_CASES + 1]
        pairs = itertools.product(*map(cases, pair)) if (pair := operands(value, "add", "sub", "shr", "div")) else ()
        return [b.map(kind_of(value) or "", *pair) for pair in itertools.islice(pairs, _MOST_CASES + 1)] or [value]

    sources = [on_host(kernel, case) for case in cases(bound) if not is_multiple(case, 2)]
    known = [x for x in sources if x and all(integer[1] < Buffers(kernel).first for integer in integers_in(x))]
    if known != sources or len(cases(bound)) > _MOST_CASES or any(x[0] == "constant" for x in known):
        raise DeclinedError(loop, "the steps are not known to come in pairs")
    return known
