"""Take the rounding error of a softmax's backward pass out of the gradients that would magnify it.

A shift of a row's scores changes nothing, so their cotangents should add up to 0. But delta comes from the rounded
output, and leaves a *residue*, which is spread over the row as its weights are. That is noise to the gradient of a
matrix. It can swamp that of a slope or a gate, which adds up the row with large factors that should cancel.

So the state is given a shift of 0, whose cotangent is the residue. Its derivative is that of the sum of the weights in
a copy of the loop, and through those the residue is subtracted again.
"""

from collections.abc import Collection

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import add_variable, terminator, variables_of, wrap_uses
from attncc.dialects.types import shape_of
from attncc.passes.analysis.memory import Load
from attncc.passes.analysis.slices import dependents
from attncc.passes.gradients.weights import as_constant, stand_in


def _is_thin(load: Load) -> bool:
    return sum(size > 1 for size in shape_of(load.result)) < 2


def feel_residue(loads: Collection[Load], scores: Collection[SSAValue]) -> bool:
    """Whether any of these scalars or vectors goes into some scores other than by a matmul."""
    thin = (load.result for load in loads if _is_thin(load))
    return not dependents(thin, only=lambda value: not isinstance(value.owner, tile.DotOp)).isdisjoint(scores)


def shift_weights(loop: scf.ForOp, weights: SSAValue, first: SSAValue) -> SSAValue:
    """Make a loop's weights fall as `exp(-shift)`, and return that shift.

    The loop must carry only sums. `first` is the weight that each row has before it, as from a sink.
    """
    copies: dict[SSAValue, SSAValue] = {}
    copy = (b := Builder.before(loop)).insert(loop.clone(copies))
    for op in list(copy.walk()):
        if isinstance(op, tile.DotOp) or (isinstance(op, Load) and not _is_thin(op)):
            as_constant(op.result)
    inner = Builder.before(terminator(copy.body.block))
    row_sums = inner.reduce("add", copies[weights], 1)
    for variable in variables_of(copy):
        variable.set_yielded(variable.argument)
    total = add_variable(copy, first, "weights")
    total.set_yielded(inner.add(total.argument, row_sums))
    shift = named(stand_in(b, b.constant(0, row_sums.type), total.result), "shift")

    def shifted(own: SSAValue) -> SSAValue:
        b = Builder.after_definition(own)
        return stand_in(b, own, b.sub(own, b.mul(stand_in(b, own), b.expand(shift, 1))))

    wrap_uses(weights, shifted)
    return shift
