"""Recompute a softmax's weights from the state in which its loop ended, for `attn-recall-state`."""

import functools
import math
from typing import NamedTuple

from xdsl.dialects.builtin import bf16, f32
from xdsl.ir import SSAValue

from attncc.dialects import grad, tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import defined_in, find, wrap_uses
from attncc.dialects.types import element_of, is_tile
from attncc.passes.analysis.match import number, operands
from attncc.passes.softmax.online_softmax import OnlineSoftmax
from attncc.passes.softmax.rows import finite

_COARSE, _COARSE_IF_PRECISE = 2.0**10, 2.0**7
"""From an exponent of this size on, its rounding in float32 would change a weight by more than bfloat16 does, or than
a more precise type does."""

_LARGEST_SEED = 2.0**100


class _Scores(NamedTuple):
    """They are `raw * gain` where all the masks hold, and -inf elsewhere."""

    raw: SSAValue
    gain: SSAValue
    masks: list[SSAValue]


def _take_apart(b: Builder, softmax: OnlineSoftmax) -> _Scores:
    raw, gain, masks = softmax.scores, softmax.gain.build(b), []
    while True:
        product, choice = operands(raw, "mul"), operands(raw, "select")
        if product and not is_tile(product[1]):
            raw, gain = product[0], b.mul(gain, product[1])
        elif choice and number(choice[2]) == -math.inf and choice[1].type == raw.type:
            raw, masks = choice[1], [*masks, choice[0]]
        else:
            return _Scores(raw, gain, masks)


def stand_in(b: Builder, value: SSAValue, original: SSAValue | None = None) -> SSAValue:
    return named(b.value(grad.StandInOp, value.type, value, *([original] if original else [])), value.name_hint)


def as_constant(value: SSAValue) -> None:
    """Let no gradient pass through a value."""
    wrap_uses(value, lambda own: stand_in(Builder.after_definition(own), own))


def recompute_weights(softmax: OnlineSoftmax, maximum: SSAValue, denominator: SSAValue | None) -> SSAValue:
    """`exp2(unit * (scores - maximum)) / denominator`, which is 0 in rows that have seen no score.

    Usually the LSE is subtracted in one multiply-add, or is the seed that the scores' matmul starts from. Where it is
    too coarse for that, the scores are rounded as in the forward pass, so that the largest cancels exactly.
    """
    outside, b = Builder.before(softmax.loop), Builder.after_definition(softmax.raised)
    b.location = Builder.after_definition(softmax.weights[0]).location
    (raw, gain, masks), unit = _take_apart(b, softmax), softmax.unit.build(outside)
    shift, has_scores = finite(outside, maximum), outside.map("ne", maximum, -math.inf)
    residue = outside.constant(0, maximum.type)
    if denominator is not None:
        has_scores = outside.map("gt", denominator, 0.0)
        residue = outside.select(has_scores, outside.map("log2", denominator), 0.0)
    lse = outside.add(outside.mul(shift, unit), residue)
    is_rough = all(element_of(dot.a) == bf16 for dot in find(softmax.loop, tile.DotOp))
    largest = outside.reduce("max", outside.map("abs", lse), 0)
    coarse = outside.map("ge", largest, _COARSE if is_rough else _COARSE_IF_PRECISE)
    residue, lse = (outside.select(has_scores, x, math.inf) for x in (residue, lse))

    rate = b.mul(gain, unit)
    is_seeded = isinstance(raw.owner, tile.DotOp) and not _varies(gain, softmax)
    if is_seeded:
        coarse = b.any_of(coarse, b.negate(b.map("lt", b.map("abs", b.map("div", 1.0, rate)), _LARGEST_SEED)))
        start = b.add(raw, b.expand(named(b.select(coarse, 0.0, b.map("div", lse, b.mul(rate, -1.0))), "seed"), 1))
    else:
        start = raw

    def exactly(b: Builder) -> list[SSAValue]:
        below = b.map("min", b.sub(b.map("mul_rn", start, gain), b.expand(shift, 1)), 0.0)
        return [b.sub(below, b.expand(b.map("div", residue, unit), 1)) if is_seeded else below]

    (exponents,) = b.if_(named(coarse, "coarse"), exactly, lambda _: [start])
    exponents = b.mul(exponents, b.select(coarse, unit, rate))
    if not is_seeded:
        exponents = b.sub(exponents, b.expand(b.select(coarse, residue, lse), 1))
    value = stand_in(b, named(b.map("exp2", exponents), "p"))
    weights = stand_in(b, value, b.mul(b.mul(raw, b.mul(rate, b.constant(math.log(2), f32))), value))
    return b.select(functools.reduce(functools.partial(b.map, "and"), masks), weights, 0.0) if masks else weights


def _varies(scalar: SSAValue, softmax: OnlineSoftmax) -> bool:
    """Whether a scalar may differ between steps."""
    if number(scalar) is not None or not defined_in(scalar, softmax.loop):
        return False
    return not isinstance(scalar.owner, tile.MapOp) or any(_varies(arg, softmax) for arg in scalar.owner.args)
