"""The functions of the `flash_attn` package, version 2. Their tensors are [batch, length, heads, dim]."""

import math
from collections.abc import Callable
from typing import Any

import torch

from attncc.errors import LaunchError
from attncc.library.api import attend, check_ranks, packed_inputs
from attncc.library.planning.request import LONGEST, Inputs, refuse

_LAYOUT = "[batch, length, heads, dim]"


def _attend(
    inputs: Inputs,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: torch.Tensor | None,
    spare_keys: Callable[[], Any],
    splits: int | None = None,
    deterministic: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`spare_keys` gives how many more keys there are than queries: a number, or a tensor of one for each sequence."""
    if (
        not isinstance(window_size, (tuple, list))
        or [isinstance(x, (int, torch.SymInt)) for x in window_size] != [True] * 2
    ):
        raise LaunchError(f"`window_size` must be a pair of integers, not {window_size!r}")
    before, after = [None if reach < 0 else reach for reach in window_size]
    score_mod = None
    if alibi_slopes is not None:
        batch = inputs.q.shape[0] if inputs.q_offsets is None else inputs.q_offsets.shape[0] - 1
        if alibi_slopes.shape not in ((inputs.q.shape[1],), (batch, inputs.q.shape[1])):
            raise LaunchError(f"`alibi_slopes` must be [heads] or [batch, heads], not {list(alibi_slopes.shape)}")
        slopes, spare = alibi_slopes.expand(batch, -1), spare_keys()

        def alibi(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
            shift = spare[b].clamp(-LONGEST, LONGEST - 1) if torch.is_tensor(spare) else spare  # to stay in 32 bits
            return score - slopes[b, h] * abs(q_idx + shift - kv_idx)

        score_mod = alibi
    band = before, 0 if causal else after
    out, lse = attend(inputs, band, softmax_scale, softcap or None, score_mod, None, splits, deterministic)
    return out.transpose(1, 2), lse


def _their_lse(lse: torch.Tensor) -> torch.Tensor:
    """FlashAttention-2 gives +inf for a row with no key."""
    return lse.masked_fill(lse == -math.inf, math.inf)


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`return_attn_probs` adds the LSE, and None for the dropout mask."""
    refuse(dropout_p=dropout_p != 0)
    check_ranks(_LAYOUT, q=q, k=k, v=v)
    inputs = Inputs(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
    options = softmax_scale, causal, window_size, softcap, alibi_slopes
    out, lse = _attend(inputs, *options, lambda: k.shape[1] - q.shape[1], deterministic=deterministic)
    return (out, _their_lse(lse), None) if return_attn_probs else out


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: torch.Tensor | None = None,
) -> Any:
    """The longest lengths only size FlashAttention's grid, so the result does not depend on them."""
    refuse(dropout_p=dropout_p != 0)
    if block_table is not None:
        check_ranks("[pages, page size, heads, dim]", k=k, v=v)
        k, v = k.transpose(1, 2), v.transpose(1, 2)
    inputs = packed_inputs(q, k, v, cu_seqlens_q, cu_seqlens_k, block_table, None)
    options = softmax_scale, causal, window_size, softcap, alibi_slopes
    out, lse = _attend(inputs, *options, lambda: (cu_seqlens_k - cu_seqlens_q).diff(), deterministic=deterministic)
    return (out[0], _their_lse(lse[0]), None) if return_attn_probs else out[0]


def _append(cache: torch.Tensor, new: torch.Tensor, lengths: torch.Tensor, table: torch.Tensor | None) -> None:
    if new.shape[0] != lengths.shape[0] or new.shape[2:] != cache.shape[2:] or new.dtype != cache.dtype:
        message = f"new keys or values of {new.dtype} {list(new.shape)} do not fit the batch of {lengths.shape[0]}"
        raise LaunchError(f"{message}, or the cache of {cache.dtype} {list(cache.shape)}")
    capacity = cache.shape[1] * (1 if table is None else table.shape[1])
    if lengths.is_cpu and not torch.compiler.is_compiling() and (lengths + new.shape[1] > capacity).any():
        raise LaunchError(
            f"a cache of {capacity} keys that holds {lengths.tolist()} has no room for {new.shape[1]} more"
        )
    positions = lengths.long()[:, None] + torch.arange(new.shape[1], device=new.device)
    if table is None:
        cache[torch.arange(new.shape[0], device=new.device)[:, None], positions] = new
    else:
        cache[table.gather(1, positions // cache.shape[1]), positions % cache.shape[1]] = new


def flash_attn_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor | None = None,
    v: torch.Tensor | None = None,
    rotary_cos: torch.Tensor | None = None,
    rotary_sin: torch.Tensor | None = None,
    cache_seqlens: int | torch.Tensor | None = None,
    cache_batch_idx: torch.Tensor | None = None,
    cache_leftpad: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: torch.Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """`k` and `v` are first written into the caches, at `cache_seqlens`."""
    refuse(
        rotary_cos=rotary_cos is not None, rotary_sin=rotary_sin is not None, cache_leftpad=cache_leftpad is not None
    )
    check_ranks(_LAYOUT, q=q, k_cache=k_cache, v_cache=v_cache)
    if cache_batch_idx is not None and block_table is not None:
        raise LaunchError("pass either `cache_batch_idx` or `block_table`, not both")
    table, lengths = block_table if cache_batch_idx is None else cache_batch_idx[:, None], cache_seqlens
    if table is None:
        k_cache, v_cache = k_cache[: q.shape[0]], v_cache[: q.shape[0]]
    if lengths is not None and not isinstance(lengths, torch.Tensor):
        lengths = torch.full(q.shape[:1], lengths, dtype=torch.int32, device=q.device)
    if k is not None or v is not None:
        if k is None or v is None or lengths is None:
            raise LaunchError("to append to the caches, pass all of `k`, `v` and `cache_seqlens`")
        check_ranks(_LAYOUT, k=k, v=v)
        _append(k_cache, k, lengths, table)
        _append(v_cache, v, lengths, table)
        lengths = lengths + k.shape[1]

    def spare_keys() -> Any:
        capacity = k_cache.shape[1] * (1 if table is None else table.shape[1])
        return (capacity if lengths is None else lengths) - q.shape[1]

    inputs = Inputs(q.transpose(1, 2), k_cache.transpose(1, 2), v_cache.transpose(1, 2), None, lengths, table)
    out, lse = _attend(
        inputs, softmax_scale, causal, window_size, softcap, alibi_slopes, spare_keys, num_splits or None
    )
    return (out, _their_lse(lse)) if return_softmax_lse else out
