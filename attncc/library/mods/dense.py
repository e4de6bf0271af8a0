"""Mods that read a mask or a bias from a tensor with an element for each score."""

from collections.abc import Sequence

import torch

from attncc.errors import LaunchError
from attncc.library.mods.tape import MaskMod, ScoreMod


def reader(name: str, table: torch.Tensor, shape: Sequence[int]) -> MaskMod:
    """`table[b, h, q_idx, kv_idx]`, for a table that broadcasts to `shape`."""
    sizes = [1] * (4 - table.ndim) + list(table.shape)
    if table.ndim > 4 or any([size != 1 and size != full for size, full in zip(sizes, shape, strict=True)]):  # noqa: C419
        raise LaunchError(f"`{name}` has the shape {list(table.shape)}, which does not broadcast to {list(shape)}")
    # A mask that does not depend on the head, say, is searched once and not for each head.
    varying = [axis for axis, size in enumerate(sizes) if size != 1]
    table = table.reshape([sizes[axis] for axis in varying])
    return lambda *indices: table[tuple([indices[axis] for axis in varying])] if varying else table


def adding(bias: MaskMod, inner: ScoreMod | None = None) -> ScoreMod:
    def score_mod(score: torch.Tensor, *indices: torch.Tensor) -> torch.Tensor:
        return (score if inner is None else inner(score, *indices)) + bias(*indices)

    return score_mod


def mods_for(name: str, mask: torch.Tensor, shape: Sequence[int]) -> tuple[ScoreMod | None, MaskMod | None]:
    """As in PyTorch, a boolean mask says what to keep, and a mask of floats is added to the scores."""
    if mask.dtype == torch.bool:
        return None, reader(name, mask, shape)
    if not mask.dtype.is_floating_point:
        raise LaunchError(f"`{name}` must hold booleans or floats, not {mask.dtype}")
    return adding(reader(name, mask, shape)), None
