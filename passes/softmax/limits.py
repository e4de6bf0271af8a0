"""How far a softmax's maximum may fall behind its scores, for `attn-lower-softmax`.

Scores are counted here in exponents of 2: one that is 7 above the maximum has a weight of 2^7.
"""

import math
from dataclasses import dataclass

import ml_dtypes
from xdsl.dialects.builtin import bf16, f16
from xdsl.ir import Attribute, Operation, SSAValue

from attncc.dialects import attn, tile
from attncc.dialects.control import users
from attncc.dialects.types import e4m3, element_bytes, element_of, is_float, is_fp8, numpy_type
from attncc.passes.analysis.match import kind_of, number, operands
from attncc.passes.analysis.slices import dependents
from attncc.schedule import Rescale

WIDE = 12
"""A row is wide if its maximum has this magnitude. Its scores then tend to vary widely, and a few to dominate."""

VERY_WIDE_FROM, VERY_WIDE_TO, HEADROOM = 64, 2**12, 48
"""bf16 has range to spare below 1 too, so a very wide row's maximum is overstated by the headroom, to move less often.
A larger maximum would round that sum, and the largest weight would no longer be a power of 2."""

DOMINANT = 8
"""A weight that is this far above the rest of its row is all of it, to within 16 bits. The output should then be its
value exactly, which the gradients rely on. So its rounding is undone, or else the maximum moves and makes it 1."""

_ROOM = {f16: 14, bf16: 40}
"""How large a weight may grow if its rounding is undone. For bf16 the limit is the float32 sums."""

_E4M3_PEAK = 256.0
"""e4m3 spans only 2^18, so all of it is used: the largest weight is put at its highest power of 2."""

FITTING_RANGE = 16
"""How far below a row's largest score its maximum may fall to fit a tile. The sums grow by as much meanwhile."""

FP8_HUGE_FROM = 2.0**23
"""sm90 keeps 13 bits of a product of FP8 operands, so large scores are equal or far apart. The error of a multiply-add
then matters only if it takes a tile's largest weight out of range. Up to here, it is a factor of under 4."""


@dataclass(frozen=True)
class Limits:
    narrowest: Attribute
    """The type with the least range among those that the weights are rounded to."""
    slack: float
    """How far a score may be above the maximum before a check of the scores moves it."""
    thread_sum: float
    """The most that a thread's weights of a row may add up to, in a step that does not check the scores."""
    overstates: bool = False
    """Whether a very wide row gets `HEADROOM`."""
    fitted: bool = False
    """Whether each tile's weights are fitted to e4m3, by a maximum that is `lift` under the tile's largest score."""
    lift: float = 0.0

    @property
    def huge_from(self) -> float:
        """A maximum is huge past this magnitude: `fma(score, scale, -maximum)` is off by a rounding of the weights."""
        return 2.0**11 if self.narrowest == f16 else 2.0**14


def limits_for(op: attn.SoftmaxOp, undoes_rounding: bool) -> Limits:
    narrowings = _narrowings(op)
    narrowest = min(map(element_of, narrowings), key=lambda type_: _ROOM.get(type_, 0), default=bf16)
    multiples = [_multiple(value, op.weights) for value in narrowings if element_of(value) == e4m3]
    if multiples and op.stale is not None and math.isfinite(most := max(multiples)):
        return Limits(narrowest, DOMINANT, thread_sum=2.0**DOMINANT, fitted=True, lift=math.log2(_E4M3_PEAK / most))
    if undoes_rounding and narrowest in _ROOM:
        return Limits(narrowest, _ROOM[narrowest], thread_sum=2.0 ** _ROOM[narrowest], overstates=narrowest == bf16)
    return Limits(narrowest, DOMINANT, thread_sum=2.0**DOMINANT)


def laziest_mode(op: attn.SoftmaxOp, in_registers: bool) -> tuple[Rescale, str]:
    """The mode that moves the maximum least often and is still right, and what rules out a lazier one."""
    if op.stale is None:
        return "eager", "the true maximum is needed"
    if limits_for(op, undoes_rounding=False).fitted:
        return "eager", "each tile's weights are fitted to e4m3"
    for value in _narrowings(op):
        most = {bf16: math.inf, f16: 1.0}.get(element_of(value), 0.0)
        if _multiple(value, op.weights) > most:
            return "eager", f"a larger weight could overflow {element_of(value)}"
    if not in_registers or not all(map(_packs, users(op.weights))):
        return "lazy", "redoing a tile would keep the weights in registers beside the scores"
    return "optimistic", ""


def largest_product(dot: tile.DotOp) -> float:
    return dot.depth * math.prod(float(ml_dtypes.finfo(numpy_type(x)).max) for x in (dot.a, dot.b))


def largest_unmasked(scores: SSAValue) -> float | None:
    """The most that the magnitude of a score can be, if they are a product of FP8 operands."""
    while (choice := operands(scores, "select")) and _is_infinite(choice[2]):
        scores = choice[1]
    is_bounded = isinstance(dot := scores.owner, tile.DotOp) and is_fp8(dot.a) and number(dot.accumulator) == 0
    return largest_product(dot) if is_bounded else None  # pyright: ignore[reportArgumentType]


def _is_infinite(fill: SSAValue) -> bool:
    return all(number(x) in (math.inf, -math.inf) for x in operands(fill, "select")[1:] or [fill])


def is_narrowing(value: SSAValue) -> bool:
    """Whether it is a cast to a float of fewer than 32 bits."""
    return kind_of(value) == "cast" and is_float(value) and element_bytes(value) < 4


def _narrowings(op: attn.SoftmaxOp) -> list[SSAValue]:
    return list(filter(is_narrowing, dependents([op.weights], within=op.parent_op())))


def _multiple(value: SSAValue, weights: SSAValue) -> float:
    """At most how many times the weights a value is."""
    if value is weights or number(value) == 0:
        return 1.0
    if arms := operands(value, "select")[1:] or operands(value, "cast"):
        return max(_multiple(arm, weights) for arm in arms)
    if (product := operands(value, "mul")) and (factor := number(product[1])) is not None:
        return _multiple(product[0], weights) * max(abs(factor), 1.0)
    return math.inf


def _packs(op: Operation) -> bool:
    """Whether it is a fold or a cast, whose result takes fewer registers than the weights."""
    return isinstance(op, attn.FoldOp) or (isinstance(op, tile.MapOp) and op.kind.data == "cast")
