from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from attncc.dialects import attn, tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import add_variable, defined_in, defining_op, find, replace
from attncc.dialects.types import is_float, is_tile
from attncc.passes.analysis.match import operands
from attncc.passes.analysis.recurrence import counts_from_zero, has_steps
from attncc.passes.analysis.slices import first_effect, recompute
from attncc.passes.base import KernelPass


@dataclass(frozen=True)
class PrefetchScalesPass(KernelPass):
    """Load a step ahead the scalars by which a softmax's scores are multiplied, such as a block scale of K.

    Before:  for j: %c = load(j)             After:  %first = load(0)
                    softmax(%s * %c)                 for j, %c = %first: softmax(%s * %c);  yield load(j + 1)

    A load that misses the L1 cache takes longer than an FP8 matmul. The numbers do not change.
    """

    name = "attn-prefetch-scales"

    def run(self, kernel: tile.KernelOp) -> None:
        for softmax in find(kernel, attn.SoftmaxOp):
            loop = softmax.parent_op()
            if isinstance(loop, scf.ForOp) and counts_from_zero(loop) and not first_effect(loop):
                for load in dict.fromkeys(_scales(softmax.scores) + _scales(softmax.gain)):
                    if load.parent is loop.body.block and all(_follows_from_step(x, loop) for x in load.operands):
                        self.remark(load, "this scale is loaded a step ahead")
                        _prefetch(load, loop)


def _scales(value: SSAValue) -> list[tile.LoadOp]:
    """The loads of scalars that are factors of `value`, looking through casts and masks."""
    if isinstance(value.owner, tile.LoadOp):
        return [value.owner] if is_float(value) and not is_tile(value) else []
    factors = operands(value, "mul", "cast") or operands(value, "select")[1:2]
    return [load for factor in factors for load in _scales(factor)]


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
    b = Builder.before(load)  # The last step loads its own scale again, since a masked load would be waited for.
    variable.set_yielded(load_for(b, b.map("min", b.add(step, 1), b.sub(loop.ub, 1)), True))
    replace(load, [variable.argument])
