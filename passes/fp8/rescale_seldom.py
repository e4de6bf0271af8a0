from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.dialects.builtin import f32, i1
from xdsl.ir import SSAValue

from attncc.dialects import attn, tile
from attncc.dialects.builder import Builder, Values, named
from attncc.dialects.control import add_variable, defining_op, find, ops_after, variables_of, wrap_uses
from attncc.dialects.types import is_fp8, shape_of
from attncc.passes.analysis.match import either_order
from attncc.passes.analysis.recurrence import Sum, as_sum
from attncc.passes.base import KernelPass
from attncc.passes.rewriting.workarounds import end_block
from attncc.passes.softmax.rows import times_rows

_RANGE = 2.0**16
"""What is owed after a payment. It is never under 1, so a sum is no nearer to overflowing than it was."""

_MOST_COLUMNS_TO_OVERLAP = 128
"""A narrower sum is rescaled among the next step's exponentials, and leaves no registers for a factor."""


@dataclass(frozen=True)
class RescaleSeldomPass(KernelPass):
    """Owe a wide sum of scaled FP8 products its rescaling, so that a step adds to it with one multiply-add.

    Before:  %acc = %acc * %alpha + dot(%p, %v) * %s      After:  %owed = %owed * %alpha
                                                                  if rarely %owed < 1: move a factor from it to %acc
                                                                  %acc = %acc + dot(%p, %v) * (%s / %owed)
                                                                  ... and after the loop: %acc * %owed

    `%alpha` must be a softmax's, so that what is owed stays bounded. Each row decides for itself. Products
    are reassociated.
    """

    name = "attn-rescale-seldom"

    def run(self, kernel: tile.KernelOp) -> None:
        rescales = [op.rescale for op in find(kernel, attn.SoftmaxOp)]
        for loop in find(kernel, scf.ForOp):
            for total in filter(None, map(as_sum, variables_of(loop))):
                if total.factor in rescales and not total.products and len(total.terms) == 1:
                    for product, scale in either_order(total.terms[0], "mul"):
                        if _is_wide_fp8_product(product, total) and shape_of(scale)[1:] in ((), (1,)):
                            self.remark(
                                defining_op(product), "this sum is rescaled only once its maximum has moved far"
                            )
                            _owe(total, product, scale)


def _is_wide_fp8_product(value: SSAValue, total: Sum) -> bool:
    is_wide = value.type == total.variable.argument.type and shape_of(value)[-1] > _MOST_COLUMNS_TO_OVERLAP
    return is_wide and isinstance(value.owner, tile.DotOp) and is_fp8(value.owner.a)


def _owe(total: Sum, product: SSAValue, scale: SSAValue) -> None:
    variable, loop, alpha = total.variable, total.variable.op, total.factor
    assert isinstance(loop, scf.ForOp) and alpha is not None
    owed = add_variable(loop, Builder.before(loop).constant(1, alpha.type), "owed")

    later = (op for op in ops_after(defining_op(alpha)) if isinstance(op, tile.DotOp))
    b = Builder.before(next(later, defining_op(variable.yielded)))  # so that the branch parts no matmuls
    due = named(b.mul(owed.argument, alpha), "due")

    def pay(b: Builder) -> Values:
        end_block(b)  # or ptxas would drop the branch, and issue its work under a predicate in every step
        can_owe = b.map("ge", due, 1.0)
        paid = b.select(can_owe, 1.0, b.mul(due, 1 / _RANGE))
        return [times_rows(b, variable.argument, paid), b.select(can_owe, due, _RANGE)]

    pays = named(b.value(attn.AnyAboveOp, i1, b.mul(due, -1.0), b.constant(-1, f32)), "pays")
    paid, left = b.if_(pays, pay, lambda _: [variable.argument, due])
    owed.set_yielded(named(left, "owed"))
    b = Builder.before(defining_op(variable.yielded))
    factor = b.mul(scale, b.expand(b.map("div", 1.0, left), 1))
    variable.set_yielded(named(b.map("fma", product, factor, paid), variable.argument.name_hint))
    wrap_uses(variable.result, lambda result: times_rows(Builder.after(loop), result, owed.result))
