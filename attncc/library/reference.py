"""What `attncc.attention` computes, in float64 and with every score in memory."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from attncc.library.mods.tape import MaskMod, ScoreMod


class _Gathering(TorchFunctionMode):
    """Older versions of PyTorch ask an index of no dimensions for its value, which `vmap` cannot give."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        items = (args[1] if isinstance(args[1], tuple) else args[1:]) if func is torch.Tensor.__getitem__ else ()
        if not any(map(torch.is_tensor, items)) or any(x is None or x is ... for x in items):
            return func(*args, **kwargs or {})
        picked = torch.ops.aten.index.Tensor(args[0], [x if torch.is_tensor(x) else None for x in items])
        return picked[tuple(x for x in items if not torch.is_tensor(x))]


def everywhere(mod: Callable[..., Any], scores: torch.Tensor, first_batch: int, takes_score: bool) -> torch.Tensor:
    """The value of a mod at each score."""
    indices = [torch.arange(size, device=scores.device) for size in scores.shape]
    indices[0] += first_batch

    def at(score: torch.Tensor, *place: torch.Tensor) -> torch.Tensor:
        with _Gathering():
            value = mod(score, *place) if takes_score else mod(*place)
        return torch.as_tensor(value, device=scores.device).reshape(())

    for axis in reversed(range(4)):
        at = torch.vmap(at, (0, *(0 if other == axis else None for other in range(4))))
    return at(scores, *indices) if scores.numel() else scores


def reference(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    softmax: bool = True,
    first_batch: int = 0,
    dtype: torch.dtype = torch.float64,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and the LSE. The mods' `b` counts from `first_batch`. Without a softmax the LSE has no elements.

    With a `dtype` of 16 bits, this is a model's eager attention: only the softmax is in float32.
    """
    k, v = (x.to(dtype).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.to(dtype) @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if score_mod is not None:
        scores = everywhere(score_mod, scores, first_batch, takes_score=True)
    scores = scores.to(torch.promote_types(dtype, torch.float32))
    hidden = -math.inf if softmax else 0.0
    if mask_mod is not None:
        scores = scores.masked_fill(~everywhere(mask_mod, scores, first_batch, takes_score=False).bool(), hidden)
    if causal or window is not None:
        queries, keys = (torch.arange(-length, 0, device=q.device) for length in scores.shape[2:])
        distance = queries[:, None] - keys
        scores = scores.masked_fill((distance < 0) | (distance >= (window or math.inf)), hidden)
    if not softmax:
        return scores.to(dtype) @ v, scores.new_empty(0)
    every = scores if sinks is None else torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
    empty = (every == -math.inf).all(-1, keepdim=True)  # such a row must not make a gradient NaN
    lse = every.masked_fill(empty, 0).logsumexp(-1, keepdim=True).masked_fill(empty, 0)
    return (scores - lse).exp().to(dtype) @ v, lse.masked_fill(empty, -math.inf)[..., 0]
