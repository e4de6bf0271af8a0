from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.dialects.builtin import f32, i1
from xdsl.ir import SSAValue

from attncc.dialects import attn, tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import add_variable, defining_op, find, variables_of, wrap_uses
from attncc.dialects.types import is_fp8
from attncc.passes.analysis.match import either_order, number
from attncc.passes.analysis.recurrence import Sum, as_sum
from attncc.passes.base import KernelPass
from attncc.passes.softmax.rows import times_rows

_RANGE = 2.0**24
"""A scale is ordinary within this factor of 1. A sum in such units is far from both ends of float32's range."""


@dataclass(frozen=True)
class KeepInUnitsPass(KernelPass):
    """Keep a softmax's sum of scaled FP8 products in units of its latest scale, so that a step is one multiply-add.

    Before:  %acc = %acc * %alpha + dot(%p, %v) * %s      After:  %new, %rest = (%s, 1) if ordinary else (1, %s)
                                                                  %acc = %acc * (%alpha * %unit / %new)
                                                                         + dot(%p, %v) * %rest
                                                                  %unit = %new
                                                                  ... and after the loop: %acc * %unit

    `attn-separate-usual-steps` then drops the factor of 1. From the first scale that is not ordinary, the sum is kept
    as the source keeps it. Products are reassociated.
    """

    name = "attn-keep-in-units"

    def run(self, kernel: tile.KernelOp) -> None:
        rescales = [op.rescale for op in find(kernel, attn.SoftmaxOp)]
        for loop in find(kernel, scf.ForOp):
            for total in filter(None, map(as_sum, variables_of(loop))):
                is_bounded = total.factor in rescales and number(total.variable.initial) == 0
                if is_bounded and not total.products and len(total.terms) == 1:
                    for product, scale in either_order(total.terms[0], "mul"):
                        if _is_fp8_product(product, total) and scale.type == f32 and number(scale) is None:
                            self.remark(defining_op(product), "this sum is kept in units of its latest scale")
                            _keep_in_units(total, product, scale)


def _is_fp8_product(value: SSAValue, total: Sum) -> bool:
    return value.type == total.variable.argument.type and isinstance(dot := value.owner, tile.DotOp) and is_fp8(dot.a)


def _keep_in_units(total: Sum, product: SSAValue, scale: SSAValue) -> None:
    variable, loop, alpha = total.variable, total.variable.op, total.factor
    assert isinstance(loop, scf.ForOp) and alpha is not None
    b = Builder.before(loop)
    unit = add_variable(loop, b.constant(1, f32), "unit")
    all_ordinary = add_variable(loop, b.constant(True, i1), "ordinary")

    b = Builder.before(defining_op(variable.yielded))
    magnitude = b.map("abs", scale)
    in_range = b.map("and", b.map("ge", magnitude, 1 / _RANGE), b.map("le", magnitude, _RANGE))
    ordinary = named(b.map("and", all_ordinary.argument, in_range), "ordinary")
    new, rest = named(b.select(ordinary, scale, 1.0), "unit"), named(b.select(ordinary, 1.0, scale), "rest")
    conversion = named(b.mul(alpha, b.mul(unit.argument, b.map("rcp", new))), "conversion")
    added = b.add(times_rows(b, variable.argument, conversion), b.mul(product, rest))
    variable.set_yielded(named(added, variable.argument.name_hint))
    unit.set_yielded(new)
    all_ordinary.set_yielded(ordinary)
    wrap_uses(variable.result, lambda result: Builder.after(loop).mul(result, unit.result))
