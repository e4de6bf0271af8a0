from dataclasses import dataclass
from itertools import filterfalse

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from attncc.dialects import pipe, tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import add_variable, defined_in, defining_op, find, replace
from attncc.dialects.types import is_tile
from attncc.passes.analysis.awaited_loads import passes_under_matmul
from attncc.passes.analysis.match import number
from attncc.passes.analysis.memory import is_program_loop, reads_fixed_memory
from attncc.passes.analysis.recurrence import has_steps
from attncc.passes.analysis.slices import recompute
from attncc.passes.base import DeclinedError, KernelPass


@dataclass(frozen=True)
class PrefetchScalesPass(KernelPass):
    """Load a step ahead the scalars that a loop reads: a block's scale, a gate, or the number of a page.

    Before:  for j: %c = load(j)             After:  %first = load(0)
                    use(%c)                          for j, %c = %first: use(%c);  yield load(j + 1)

    A load that misses the L1 cache can take longer than a matmul. Nothing is read that the loop would not have read.
    A load that pipelining has already put under a matmul stays there, which spares the registers.
    """

    name = "attn-prefetch-scales"
    overlapping: tuple[int, ...] = ()

    def run(self, kernel: tile.KernelOp) -> None:
        for loop in filterfalse(is_program_loop, find(kernel, scf.ForOp)):
            scalars = [op for op in loop.body.block.ops if isinstance(op, tile.LoadOp) and not is_tile(op.result)]
            for load in filterfalse(passes_under_matmul, scalars):
                with self.unless_declined():
                    self._check(load, loop, kernel)
                    self.remark(load, "this scalar is loaded a step ahead")
                    _prefetch(load, loop)

    def _check(self, load: tile.LoadOp, loop: scf.ForOp, kernel: tile.KernelOp) -> None:
        if (role := pipe.role_around(load)) and role.kind.data == pipe.PRODUCER:
            raise DeclinedError(load, "the producer waits for this, but is steps ahead, and has no registers to spare")
        if not reads_fixed_memory(load, kernel, self.overlapping):
            reason = "it may read what is written while the kernel runs"
        elif find(loop, tile.AssertOp):
            reason = "an assertion may stop the loop before the next step"
        elif number(loop.step) != 1 or not all(_follows_from_step(x, loop) for x in load.operands):
            reason = "its address does not follow from the number of the step"
        else:
            return
        raise DeclinedError(load, f"this load is not prefetched: {reason}")


def _follows_from_step(value: SSAValue, loop: scf.ForOp) -> bool:
    """Whether it can be worked out from the number of the step."""
    if value is loop.body.block.args[0] or not defined_in(value, loop):
        return True
    is_arithmetic = isinstance(value.owner, tile.MapOp | tile.AssumeOp | tile.ConstantOp)
    return is_arithmetic and all(_follows_from_step(x, loop) for x in defining_op(value).operands)


def _prefetch(load: tile.LoadOp, loop: scf.ForOp) -> None:
    step, name = loop.body.block.args[0], load.result.name_hint

    def load_for(b: Builder, index: SSAValue, runs: SSAValue | bool) -> SSAValue:
        pointer, mask, other = (recompute(b, x, {step: index}, loop.is_ancestor) for x in load.operands)
        return named(b.like(load, [pointer, b.map("and", mask, runs), other]).result, name)

    b = Builder.before(loop)
    variable = add_variable(loop, load_for(b, loop.lb, has_steps(b, loop)), name)
    b = Builder.before(load)  # The last step loads its own again, since a masked load would be waited for.
    variable.set_yielded(load_for(b, b.map("min", b.add(step, 1), b.sub(loop.ub, 1)), True))
    replace(load, [variable.argument])
