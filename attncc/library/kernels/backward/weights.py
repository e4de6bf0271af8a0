"""Recompute the weights P from the scores and the LSE. Unless its seed hides a score, its P need not be finite."""

import math

import triton.language as tl

from attncc.library.kernels.arguments import Value, helper
from attncc.library.kernels.attention import tanh
from attncc.library.kernels.backward.arguments import BackwardScalars

LOG2_E = tl.constexpr(math.log2(math.e))


@helper
def _less_shift(score: Value, shift: Value, coarse: Value) -> Value:
    """The score is rounded first, as in the forward pass, so that the largest of a row can cancel exactly."""
    exact = tl.inline_asm_elementwise("sub.rn.f32 $0, $1, $2;", "=f,f,f", [score, shift], tl.float32, True, 1)
    return tl.minimum(exact, tl.where(coarse, 0.0, float("inf")))


@helper
def _new_scores(s: Value, n: BackwardScalars, place: Value, score_mod: Value) -> Value:
    """The scores after the cap and the mod, as a tile and the unit that multiplies it. Then as `from_products`."""
    unit, slope = n.scale, 1.0
    if n.softcap is not None:
        s, unit = tanh(s * (n.scale / n.softcap)), n.softcap
        slope = 1.0 - s * s
    score = s * unit
    if score_mod is not None:
        modded, factor = score_mod(score, *place)
        s, unit, slope = tl.broadcast_to(modded, s.shape), 1.0, slope * factor
    slope *= tl.full([], 1.0, tl.float32)  # a tensor, even if it is constant
    return s, unit, slope, score


@helper
def without_softmax(s: Value, n: BackwardScalars, place: Value, score_mod: Value) -> Value:
    """As `from_products`, where the new scores themselves are P."""
    s, unit, slope, score = _new_scores(s, n, place, score_mod)
    return s * unit, slope, score


@helper
def tied_to(s: Value, x: Value) -> Value:
    """`x`, made to depend on the products `s`. It changes only where those are not finite.

    `attn-chain-matmuls` finds a step's chains only if both P and dS need the products, and without chains tensor memory
    runs out. A softmax sees to that. But a linear mod has a slope that does not need them, and a mod may ignore them.
    """
    return tl.fma(s, 0.0, x)


@helper
def from_products(
    s: Value, lse: Value, coarse: Value, shifts: Value, n: BackwardScalars, place: Value, score_mod: Value
) -> Value:
    """From the products `q . k`: P, the slope of the cap and the mod, and the score that the mod is given.

    `shifts` point at those of the queries, and are read only if the block is `coarse`.
    """
    s, unit, slope, score = _new_scores(s, n, place, score_mod)
    # Across a branch, a whole tile of slopes would have to stay in registers beside the scores.
    if score_mod is not None and slope.numel == s.numel:
        s, unit = _less_shift(s * unit, tl.load(shifts, coarse, 0.0), coarse), 1.0
    else:
        if coarse:
            s = _less_shift(s * unit, tl.load(shifts), True)
        unit = tl.where(coarse, 1.0, unit)
    return tl.exp2(s * (unit * LOG2_E) - lse), slope, score


@helper
def from_seeded(s: Value, coarse: Value, shift: Value, residue: Value, n: BackwardScalars) -> Value:
    """P, from products that started at their seeds. The `shift` and the `residue` count only in a `coarse` block."""
    if coarse:
        s = _less_shift(s * n.scale, shift, True) - residue
    return tl.exp2(s * (tl.where(coarse, 1.0, n.scale) * LOG2_E))


@helper
def from_lse(s: Value, lse: Value, residue: Value, n: BackwardScalars, place: Value, score_mod: Value) -> Value:
    """As `from_products`, from the LSE and its residue as the forward pass gave them."""
    s, unit, slope, score = _new_scores(s, n, place, score_mod)
    return tl.exp(_less_shift(s * unit, lse, True) - residue), slope, score
