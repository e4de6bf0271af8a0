from dataclasses import dataclass
from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.dialects.builtin import f32
from xdsl.ir import SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import defined_in, defining_op, find, variables_of, wrap_uses
from attncc.dialects.types import element_of, shape_of
from attncc.passes.analysis.match import either_order, number
from attncc.passes.analysis.recurrence import Sum, as_sum, has_steps
from attncc.passes.analysis.slices import is_pure, recompute
from attncc.passes.base import DeclinedError, KernelPass


class _Term(NamedTuple):
    """What a step adds: `product * factor`, with one factor for the tile, or for each row or column."""

    product: SSAValue
    factor: SSAValue


class _Factored(NamedTuple):
    """A tile that is `total * factor`, or 0 unless it `has_terms`."""

    total: SSAValue
    factor: SSAValue
    has_terms: SSAValue | bool


@dataclass(frozen=True)
class FactorSumsPass(KernelPass):
    """Scale a sum of products once, after its loop, so that the tensor cores can add them up.

    Before:  %acc = %acc * %alpha + dot(%p, %v) * %c       After:  %acc = dot(%p, %v, %acc * %alpha)
                                                                   ... and after the loop: %acc * %c

    The factor may be 0, so nothing is divided by it. The sum must therefore start at 0, or continue one that has the
    same factor. Products are reassociated.
    """

    name = "attn-factor-sums"

    def run(self, kernel: tile.KernelOp) -> None:
        factored: dict[SSAValue, _Factored] = {}
        for loop in find(kernel, scf.ForOp):
            for total in filter(None, map(as_sum, variables_of(loop))):
                if terms := [term for value in total.terms if (term := _as_term(value))]:
                    with self.unless_declined():
                        _factor(total, terms, factored)
                        self.remark(defining_op(total.terms[0]), "this product is scaled once, after the loop")


def _as_term(value: SSAValue) -> _Term | None:
    for product, factor in either_order(value, "mul") if value.has_one_use() and element_of(value) == f32 else ():
        if isinstance(product.owner, tile.DotOp) and shape_of(factor) != shape_of(product) == shape_of(value):
            return _Term(product, factor)
    return None


def _is_invariant(value: SSAValue, loop: scf.ForOp) -> bool:
    op = defining_op(value)
    return not defined_in(value, loop) or (is_pure(op) and all(_is_invariant(x, loop) for x in op.operands))


def _factor(total: Sum, terms: list[_Term], factored: dict[SSAValue, _Factored]) -> None:
    variable, loop, factor = total.variable, total.variable.op, terms[0].factor
    assert isinstance(loop, scf.ForOp)

    def declined(reason: str) -> DeclinedError:
        return DeclinedError(defining_op(terms[0].product), f"this product is not scaled after the loop: {reason}")

    if not _is_invariant(factor, loop):
        raise declined("its factor changes between steps")
    if total.products or [term.factor for term in terms] != [factor] * len(total.terms):
        raise declined("the other terms of its sum do not have its factor")
    earlier = factored.get(variable.initial, _Factored(variable.initial, factor, False))
    if earlier.factor is not factor or (earlier.has_terms is False and number(variable.initial) != 0):
        raise declined("its sum does not start at 0, and the factor may be 0")

    for value, term in zip(total.terms, terms, strict=True):
        value.replace_all_uses_with(term.product)
    variable.set_sources([earlier.total, variable.yielded])
    b = Builder.after(loop)
    has_terms = b.any_of(has_steps(b, loop), earlier.has_terms)  # an unused factor need not be finite
    scale = b.select(has_terms, recompute(b, factor, {}, loop.is_ancestor), 1.0)
    scaled = wrap_uses(variable.result, lambda result: b.mul(result, scale))
    factored[scaled] = _Factored(variable.result, factor, has_terms)
