"""Inputs that are hard for FP8 attention, and what counts as right."""

import math

import torch

from support.common import E4M3, randn


def assert_within_rounding(out, weights, v):
    """For inputs that e4m3 holds exactly. Rounding a weight moves it by up to 2^-4, and by 2.7% on average."""
    exact, spread = weights @ v.double(), weights @ v.double().abs()
    error = out.double() - exact
    assert (error.abs() <= (2**-4 + 2**-7) * spread + 2**-10 * spread.amax(-1, keepdim=True)).all()
    assert error.norm() <= 0.03 * (exact.norm() + (weights**2 @ v.double() ** 2).sum().sqrt())


def with_scores(scores, dim=128, rows=128):
    """A q and a k in e4m3 whose products are these scores in every row, to within a sixteenth."""
    q, k = torch.zeros(rows, dim), torch.zeros(len(scores), dim)
    q[:, :2], k[:, 0] = 1, scores.to(E4M3).float()
    k[:, 1] = scores - k[:, 0]
    return q.to(E4M3), k.to(E4M3)


def hard_scores(keys):
    """Rows of scores, in natural units."""
    position, noise = torch.arange(keys), randn(keys, dtype=torch.float32)
    first, last, jump = position < 128, position >= keys - 128, 3.5 * math.log(2)
    return {
        "the first tile outscores the others": first * jump,
        "the last tile outscores the others": last * jump,
        "one early key outscores the others": (position == 5) * jump + noise / 8,
        "each tile outscores the one before": position // 128 * jump,
        "each tile outscores the one after": (keys - 1 - position) // 128 * jump,
        "a slow rise": position / 400 + noise,
        "a slow fall": position / -400 + noise,
        "wide": 6 * noise,
    }


def equal_scores(keys):
    """Each tile has one larger score. The weights of the others lie half way between two numbers of e4m3."""
    return [(torch.arange(keys) % 128 == 7) * -math.log(weight) for weight in (0.53, 0.534, 0.0664)]


def spread_scores(keys):
    """Half or all of the mass is spread over all the keys."""
    position, noise = torch.arange(keys), randn(keys, dtype=torch.float32) / 2
    heavy = {f"key {key} has half": (position == key) * math.log(keys) + noise for key in (keys - 1, 0)}
    return {"flat": torch.zeros(keys), **heavy}
