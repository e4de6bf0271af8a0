"""How far a softmax's maximum may fall behind its scores, for `attn-lower-softmax`.

Scores are counted here in exponents of 2: one that is 7 above the maximum has a weight of 2^7.
"""

import math
from dataclasses import dataclass

from xdsl.dialects.builtin import bf16, f16
from xdsl.ir import Attribute, Operation, SSAValue

from attncc.dialects import attn, tile
from attncc.dialects.control import users
from attncc.dialects.types import e4m3, element_bytes, element_of, is_float
from attncc.passes.analysis.match import kind_of, number, operands
from attncc.passes.analysis.slices import dependents
from attncc.schedule import Rescale

WIDE = 12
"""A maximum of this magnitude suggests scores that vary widely, and so rows in which a few weights dominate."""

OVERSTATED, HEADROOM = (64, 2**12), 48
"""bf16 has range to spare below 1 too. A maximum of a magnitude in the first is overstated by the second, to move less
often. A larger one would round the sum, and the largest weight would no longer be a power of 2."""

DOMINANT = 8
"""A weight that is this far above the rest of its row is all of it, to within 16 bits. The output should then be its
value exactly, which the gradients rely on. So its rounding is undone, or else the maximum moves and makes it 1."""

_ROOM = {f16: 14, bf16: 40}
"""How large a weight may grow if its rounding is undone. For bf16 the limit is the float32 sums."""

_E4M3_LARGEST, _E4M3_PEAK, _E4M3_MASS = 448.0, 256.0, 320.0
"""e4m3 spans only 2^18, so all of it is used: the largest weight is put at the second, or their sum under the third."""


@dataclass(frozen=True)
class Limits:
    narrowest: Attribute
    """The type with the least range among those that the weights are rounded to."""
    slack: float
    """How far a score may be above the maximum before a look at the scores moves it."""
    mass: float
    """The most that a thread's part of a row's weights may add up to, in a step that does not look."""
    overstates: bool = False
    """Whether a very wide row gets `HEADROOM`."""
    lift: float | None = None
    """For weights that are fitted to e4m3, by how much the maximum is understated."""

    @property
    def fusable(self) -> float:
        """Past this magnitude of the maximum, `fma(score, scale, -maximum)` is off by a rounding of the weights."""
        return 2.0**11 if self.narrowest == f16 else 2.0**14


def limits_for(op: attn.SoftmaxOp, undoes_rounding: bool) -> Limits:
    narrowings = _narrowings(op)
    narrowest = min(map(element_of, narrowings), key=lambda type_: _ROOM.get(type_, 0), default=bf16)
    multiples = [_multiple(value, op.weights) for value in narrowings if element_of(value) == e4m3]
    if multiples and op.stale is not None and (most := max(multiples)) <= _E4M3_LARGEST:
        return Limits(narrowest, math.log2(_E4M3_LARGEST / most), _E4M3_MASS / most, lift=math.log2(_E4M3_PEAK / most))
    if undoes_rounding and narrowest in _ROOM:
        return Limits(narrowest, _ROOM[narrowest], 2.0 ** _ROOM[narrowest], overstates=narrowest == bf16)
    return Limits(narrowest, DOMINANT, 2.0**DOMINANT)


def laziest_mode(op: attn.SoftmaxOp, in_registers: bool) -> tuple[Rescale, str]:
    """The mode that moves the maximum least often and is still right, and what rules out a lazier one."""
    if op.stale is None:
        return "eager", "the true maximum is needed"
    for value in _narrowings(op):
        most = {bf16: math.inf, f16: 1.0, e4m3: _E4M3_LARGEST}.get(element_of(value), 0.0)
        if _multiple(value, op.weights) > most:
            return "eager", f"a larger weight could overflow {element_of(value)}"
    if not in_registers or not all(map(_packs, users(op.weights))):
        return "lazy", "redoing a tile would keep the weights in registers beside the scores"
    return "optimistic", ""


def _narrowings(op: attn.SoftmaxOp) -> list[SSAValue]:
    """The casts of the weights, or of what is computed from them, to fewer than 32 bits."""
    derived = dependents([op.weights], within=op.parent_op())
    return [value for value in derived if kind_of(value) == "cast" and is_float(value) and element_bytes(value) < 4]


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
    return isinstance(op, attn.FoldOp) or (isinstance(op, tile.MapOp) and op.kind.data == "cast")
