"""The ATen ops behind small layers, in terms of indexing, elementwise ops and sums, which a mod can unroll."""

from collections.abc import Callable
from typing import Any

import torch


def _embedding(
    weight: torch.Tensor,
    indices: torch.Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> torch.Tensor:
    if scale_grad_by_freq or sparse:
        raise NotImplementedError("with `scale_grad_by_freq` or `sparse`")
    if indices.ndim:
        return torch.stack([_embedding(weight, indices[i], padding_idx) for i in range(len(indices))])
    row = weight[indices]
    return row if padding_idx < 0 else torch.where(indices == padding_idx, row.detach(), row)


def _product(left: torch.Tensor, right: torch.Tensor, added: torch.Tensor | None = None) -> torch.Tensor:
    """Of vectors or matrices. As in PyTorch, 16-bit products are summed in float32, and rounded once."""
    if left.dtype != right.dtype:
        raise TypeError(f"the operands are {left.dtype} and {right.dtype}, and must have one dtype")
    wide = torch.promote_types(left.dtype, torch.float32) if left.dtype.is_floating_point else left.dtype
    x, y = left.to(wide), right.to(wide)
    total = (x * y).sum(-1) if right.ndim == 1 else (x[..., None] * y).sum(-2)
    return (total if added is None else total + added).to(left.dtype)


def _added_product(
    added: torch.Tensor, left: torch.Tensor, right: torch.Tensor, *, beta: float = 1, alpha: float = 1
) -> torch.Tensor:
    if beta != 1 or alpha != 1:
        raise NotImplementedError("with `beta` or `alpha`")
    return _product(left, right, added)


def _bucketize(x: Any, boundaries: torch.Tensor, *, out_int32: bool = False, right: bool = False) -> torch.Tensor:
    """NaN comes after all the boundaries."""
    if boundaries.ndim != 1:
        raise NotImplementedError("with boundaries that are not one vector")
    x = x[..., None] if isinstance(x, torch.Tensor) and x.ndim else x
    is_before = x < boundaries if right else x <= boundaries
    return (~is_before).sum(-1, dtype=torch.int32 if out_int32 else torch.int64)


def _searchsorted(
    boundaries: torch.Tensor,
    x: Any,
    *,
    right: bool = False,
    side: str | None = None,
    sorter: Any = None,
    **options: Any,
) -> torch.Tensor:
    """To count the boundaries before a value needs no `sorter`."""
    return _bucketize(x, boundaries, right=right or side == "right", **options)


LAYERS: dict[str, Callable[..., torch.Tensor]] = {
    "embedding": _embedding,
    **dict.fromkeys(("dot", "mv", "mm"), _product),
    **dict.fromkeys(("addmv", "addmm"), _added_product),
    "bucketize": _bucketize,
    "searchsorted": _searchsorted,
}
