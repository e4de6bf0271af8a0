import math
from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes
import numpy as np
from xdsl.dialects import scf
from xdsl.dialects.builtin import f32
from xdsl.ir import SSAValue

from attncc.dialects import attn, tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import add_variable, defining_op, find, variables_of, wrap_uses
from attncc.dialects.types import element_of, is_fp8, numpy_type, shape_of, tensor
from attncc.passes.analysis.match import either_order, number, operands
from attncc.passes.analysis.recurrence import Sum, as_sum
from attncc.passes.base import DeclinedError, KernelPass
from attncc.passes.softmax.limits import largest_product, limits_for
from attncc.passes.softmax.rows import Rows

_SMALLEST, _LARGEST = float(np.finfo(np.float32).smallest_subnormal), float(np.finfo(np.float32).max)

_MOST_IN_UNITS = 2.0**125
"""How large a sum may be in its units. That leaves float32 room for the rounding of a subnormal unit."""


class _Term(NamedTuple):
    """What a step adds: the product of `dot`, times `scale`."""

    dot: tile.DotOp
    scale: SSAValue


class _InUnits(NamedTuple):
    """A sum whose rows stand for `total * unit`."""

    total: SSAValue
    unit: SSAValue
    reach: SSAValue
    """The magnitudes of the scales of a row's terms, summed as the terms are.

    Times the largest product, it bounds the sum. No unit but the smallest is above it, which bounds a conversion.
    """


@dataclass(frozen=True)
class DeferScalesPass(KernelPass):
    """Keep a sum of scaled FP8 products in units of its latest scale, so that the tensor cores can add to it in place.

    Before:  %acc = %acc * %alpha + dot(%p, %v) * %s      After:  %acc = dot(%p, %v, %acc * (%alpha * %unit / %s))
                                                                  %unit = %s
                                                                  ... and after the loop: %acc * %unit

    Each row has its own unit, which ignores a step in which the row has no weights. So a block that a row does not
    see cannot affect it, whatever its scale.

    FP8 bounds a product, and so the scales that a row has met bound its sum. A unit is never so small that this bound
    would overflow, nor 0. A smaller scale is raised to that floor, which for e4m3 at a depth of 128 is 2^-100 of the
    row's earlier scales. Products are reassociated.
    """

    name = "attn-defer-scales"

    def run(self, kernel: tile.KernelOp) -> None:
        deferred: dict[SSAValue, _InUnits] = {}
        for loop in find(kernel, scf.ForOp):
            for total in filter(None, map(as_sum, variables_of(loop))):
                if term := next(filter(None, map(_as_term, total.terms)), None):
                    with self.unless_declined():
                        _check(total, term, deferred)
                        self.remark(term.dot, "this sum is kept in units of its latest scale")
                        _defer(total, term, deferred)


def _as_term(value: SSAValue) -> _Term | None:
    for product, scale in either_order(value, "mul") if element_of(value) == f32 else ():
        if isinstance(dot := product.owner, tile.DotOp) and is_fp8(dot.a) and product.type == value.type:
            return _Term(dot, scale)
    return None


def _check(total: Sum, term: _Term, deferred: dict[SSAValue, _InUnits]) -> None:
    dot, start = term.dot, total.variable.initial
    factors = filter(None, (term.scale, total.factor))
    if len(shape_of(dot.result)) != 2 or any(shape_of(factor)[1:] not in ((), (1,)) for factor in factors):
        reason = "a factor differs within a row"
    elif total.products or len(total.terms) > 1 or number(dot.accumulator) != 0:
        reason = "its sum has other terms"
    elif dot.parent is not total.variable.argument.owner:
        reason = "it is computed before the loop"
    elif not all(value.has_one_use() for value in (dot.result, *total.terms)):
        reason = "it is also used by itself"
    elif start not in deferred and number(start) != 0:
        reason = "its sum does not start at 0, so nothing bounds it"
    else:
        return
    raise DeclinedError(dot, f"this product is scaled in every step: {reason}")


def _defer(total: Sum, term: _Term, deferred: dict[SSAValue, _InUnits]) -> None:
    variable, loop = total.variable, total.variable.op
    assert isinstance(loop, scf.ForOp)
    b, vector = Builder.before(loop), tensor(f32, shape_of(variable.result)[:1])
    empty = _InUnits(variable.initial, b.constant(_SMALLEST, vector), b.constant(0, vector))
    start = deferred.get(variable.initial, empty)
    unit, reach = add_variable(loop, start.unit, "unit"), add_variable(loop, start.reach, "reach")

    b = Builder.before(defining_op(variable.yielded))
    following = _step(b, _InUnits(variable.argument, unit.argument, reach.argument), term, total.factor)
    variable.set_sources([start.total, following.total])
    unit.set_yielded(following.unit)
    reach.set_yielded(following.reach)

    b = Builder.after(loop)
    last = b.expand(b.select(b.map("gt", reach.result, 0.0), unit.result, reach.result), 1)  # which keeps 0 and NaN
    # A plain `mul` would be merged with the factors that follow it, and their product could underflow.
    scaled = wrap_uses(variable.result, lambda result: b.map("mul_rn", result, last))
    deferred[scaled] = _InUnits(variable.result, unit.result, reach.result)


def _step(b: Builder, old: _InUnits, term: _Term, factor: SSAValue | None) -> _InUnits:
    """Multiply the sum by `factor`, convert it to the term's unit, and add the product."""
    dot, scale = term.dot, _by_row(b, term.scale)
    decay = b.constant(1, f32) if factor is None else _by_row(b, factor)
    adds = named(_has_weights(b, dot), "adds")
    kept = b.map("min_nan", b.mul(old.reach, b.map("abs", decay)), _LARGEST / 2)
    floor = b.map("max", b.mul(kept, largest_product(dot) / _MOST_IN_UNITS), _SMALLEST)
    wanted = b.select(adds, scale, b.mul(old.unit, decay))
    unit = named(b.select(b.map("lt", b.map("abs", wanted), floor), floor, wanted), "unit")
    reach = named(b.add(kept, b.select(adds, b.map("abs", scale), 0.0)), "reach")
    converted = b.mul(old.total, b.expand(_conversion(b, decay, old.unit, unit), 1))
    return _InUnits(b.like(dot, [dot.a, dot.b, converted]).result, unit, reach)


def _by_row(b: Builder, factor: SSAValue) -> SSAValue:
    """A scalar as it is, or a single column as a vector."""
    return b.reshape(factor, shape_of(factor)[:1])


def _has_weights(b: Builder, dot: tile.DotOp) -> SSAValue:
    """For each row of the left operand, a flag that is false only if the row is all zeros.

    A softmax tells by its largest score, so the sum can be converted while the exponentials are taken.
    """
    (wide,) = operands(dot.a, "cast") or (dot.a,)
    if isinstance(op := wide.owner, attn.SoftmaxOp) and wide is op.weights and not dot.transpose_a:
        _, largest = Rows(op, limits_for(op, undoes_rounding=False)).peaks(b)
        vanishing = float(ml_dtypes.finfo(numpy_type(dot.a)).smallest_subnormal) / 4
        return b.map("gt", b.mul(b.sub(largest, op.raised), op.unit), math.log2(vanishing))
    return b.map("ne", b.reduce("max", b.map("abs", b.cast(dot.a, f32)), 0 if dot.transpose_a else 1), 0.0)


def _conversion(b: Builder, decay: SSAValue, old: SSAValue, new: SSAValue) -> SSAValue:
    """`decay * old / new`, in an order that does not overflow. Equal units give exactly `decay`, which is mostly 1."""
    ratio = b.select(b.map("eq", old, new), 1.0, b.map("div", old, new))
    is_finite = b.map("le", b.map("abs", ratio), _LARGEST)
    return named(b.select(is_finite, b.mul(ratio, decay), b.map("div", b.mul(old, decay), new)), "conversion")
