"""The `attn` dialect: the online softmax, and the two ops that it is cheaply computed with."""

from xdsl.dialects.builtin import StringAttr, TensorType, UnitAttr, f32, i1
from xdsl.ir import Dialect
from xdsl.irdl import eq, irdl_op_definition, operand_def, opt_prop_def, prop_def, result_def, traits_def
from xdsl.traits import Pure

from attncc.dialects.layout import SliceLayout
from attncc.dialects.syntax import Op, require
from attncc.dialects.types import layout_of, shape_of

FOLDED_COLUMNS = 8
"""An accumulator's columns j and j + 8 lie in the same thread, so folding to 8 columns takes no shuffle."""

BOUNDED = "attn.bounded"
"""An attribute of an `exp2` whose result is known not to overflow. Dropping it is safe."""

DIAGONAL = "attn.diagonal"
"""An attribute of an op whose matrix is constant along each diagonal, so that a thread has only about half as many
values as elements. Dropping it is safe."""


@irdl_op_definition
class SoftmaxOp(Op):
    """One step of an online softmax, in a loop that carries `maximum` and sums that are linear in the weights.

        raised  = max(maximum, rowmax(gain * scores))
        weights = exp2(unit * (gain * scores - raised))
        rescale = exp2(unit * (maximum - raised))

    `unit` is positive. Where `raised` is -inf, both exponentials are 0. With `stale`, nothing that the kernel
    writes depends on `raised` being the true maximum, so any value that avoids overflow and underflow will do.
    """

    name = "attn.softmax"
    scores = operand_def(TensorType.constr(f32))
    gain = operand_def(f32)
    unit = operand_def(f32)
    maximum = operand_def(TensorType.constr(f32))
    stale = opt_prop_def(UnitAttr)
    raised = result_def(TensorType.constr(f32))
    weights = result_def(TensorType.constr(f32))
    rescale = result_def(TensorType.constr(f32))
    traits = traits_def(Pure())

    def verify_(self) -> None:
        shape = shape_of(self.scores)
        rows = {shape_of(vector) for vector in (self.maximum, self.raised, self.rescale)}
        fits = (
            len(shape) == 2 and shape[1] >= FOLDED_COLUMNS and rows == {shape[:1]} and shape_of(self.weights) == shape
        )
        require(fits, f"expected a matrix and one maximum per row, got {self.scores.type} and {self.maximum.type}")


@irdl_op_definition
class FoldOp(Op):
    """Reduce each row part of the way: column j of the result combines columns j, j + 8, j + 16, ..."""

    name = "attn.fold"
    kind = prop_def(StringAttr)
    source = operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        shape = shape_of(self.source)
        fits = len(shape) == 2 and shape[1] >= FOLDED_COLUMNS and shape_of(self.result) == (shape[0], FOLDED_COLUMNS)
        require(fits, f"folding {self.source.type} does not give {self.result.type}")


@irdl_op_definition
class AnyAboveOp(Op):
    """Whether an element is above the limit, or NaN, in the rows that this warp holds.

    The limit is a scalar, or a tile with one for each element.

    Warps may disagree. So both sides of a branch on it must be right for rows that are under the limit, and
    neither may do anything that involves another warp. With `together`, the role's warps meet, and agree.
    """

    name = "attn.any_above"
    source = operand_def(TensorType.constr(f32))
    limit = operand_def(TensorType.constr(f32) | eq(f32))
    together = opt_prop_def(UnitAttr)
    result = result_def(i1)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        fits = shape_of(self.limit) in ((), shape_of(self.source))
        require(fits, f"{self.limit.type} is no limit for {self.source.type}")
        is_by_row = len(shape_of(self.source)) != 1 or isinstance(layout_of(self.source), SliceLayout | None)
        require(is_by_row or bool(self.together), f"in {self.source.type}, a warp does not hold its own rows")


Attn = Dialect("attn", [SoftmaxOp, FoldOp, AnyAboveOp], [])
