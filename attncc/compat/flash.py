"""The functions of the `flash_attn` package, version 2.

`return_attn_probs` adds the LSE, and None for the dropout mask. The longest lengths of a packed batch only size
FlashAttention's grid, so the result does not depend on them.
"""

from typing import Any

import torch

from attncc.compat import flash_cache
from attncc.compat.flash_cache import Cache, Rotary, Tokens
from attncc.compat.flash_calls import DENSE, PACKED, Batch, Options, dense, lse_of_version_2, packed, run, unstacked
from attncc.library.checks import truth


def _attend(batch: Batch, options: Options, return_attn_probs: bool) -> Any:
    out, lse = run(batch, options, truth("return_attn_probs", return_attn_probs))
    return (out, lse_of_version_2(lse), None) if return_attn_probs else out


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
    options = Options(softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, dropout_p)
    return _attend(dense(q, k, v), options, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    options = Options(softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, dropout_p)
    return _attend(dense(*unstacked("qkv", qkv, 3, DENSE)), options, return_attn_probs)


def flash_attn_kvpacked_func(
    q: torch.Tensor,
    kv: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    options = Options(softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, dropout_p)
    return _attend(dense(q, *unstacked("kv", kv, 2, DENSE)), options, return_attn_probs)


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
    options = Options(softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, dropout_p)
    return _attend(packed(q, k, v, cu_seqlens_q, cu_seqlens_k, block_table), options, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: torch.Tensor,
    cu_seqlens: torch.Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    options = Options(softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, dropout_p)
    q, k, v = unstacked("qkv", qkv, 3, PACKED)
    return _attend(packed(q, k, v, cu_seqlens, cu_seqlens), options, return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: torch.Tensor,
    kv: torch.Tensor,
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
) -> Any:
    options = Options(softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, dropout_p)
    k, v = unstacked("kv", kv, 2, PACKED)
    return _attend(packed(q, k, v, cu_seqlens_q, cu_seqlens_k), options, return_attn_probs)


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
    options = Options(softmax_scale, causal, window_size, softcap, alibi_slopes, num_splits=num_splits)
    cache = Cache(k_cache, v_cache, cache_seqlens, cache_leftpad, cache_batch_idx, block_table)
    rotary = Rotary(rotary_cos, rotary_sin, rotary_interleaved)
    q, cache = flash_cache.update(cache, Tokens((q,)), Tokens((k, v)), rotary, options)
    out, lse = run(flash_cache.as_batch(q, None, cache), options, truth("return_softmax_lse", return_softmax_lse))
    return (out, lse_of_version_2(lse)) if return_softmax_lse else out
