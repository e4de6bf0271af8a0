"""The functions of FlashAttention-3, whose module has this name.

`pack_gqa`, `sm_margin`, `scheduler_metadata` and the longest lengths only tune its kernels, and are not needed here.
"""

import math
from typing import Any

import torch

from attncc.compat import flash_cache
from attncc.compat.flash_cache import Cache, Rotary, Tokens
from attncc.compat.flash_calls import DENSE, Batch, Options, dense, packed, run, unstacked
from attncc.library.checks import check_ranks, truth, whole
from attncc.library.planning.request import require
from attncc.library.torch_ops.watchers import is_watched

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def _side_by_side(v: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
    """A latent cache is often one tensor, of which these are views. It is then not copied."""
    if not is_watched((k, v)) and k.stride() == v.stride() and v.stride(-1) == 1:
        is_one_tensor = k.untyped_storage().data_ptr() == v.untyped_storage().data_ptr()
        if is_one_tensor and k.storage_offset() == v.storage_offset() + v.shape[-1]:
            return v.as_strided((*v.shape[:-1], v.shape[-1] + k.shape[-1]), v.stride())
    return torch.cat([v, k], -1)


def _with_qv(batch: Batch, qv: torch.Tensor | None) -> Batch:
    """`qv . v` is added to each score. So the values are the first columns of wider keys."""
    if qv is None:
        return batch
    q, k, v, *_ = inputs = batch.inputs
    is_packed = inputs.q_offsets is not None
    wanted = [*q.transpose(1, 2).shape[is_packed:3], v.shape[3]]
    require(isinstance(qv, torch.Tensor) and list(qv.shape) == wanted, f"`qv` must be a tensor of shape {wanted}")
    is_16_bit = qv.dtype == q.dtype == k.dtype == v.dtype and q.element_size() == 2
    require(is_16_bit, "with `qv`, it and q, k and v must all be bfloat16 or all float16", "convert them")
    require(k.shape[:3] == v.shape[:3], "k and v may differ only in their head dim")
    queries = torch.cat([qv[None] if is_packed else qv, q.transpose(1, 2)], 3).transpose(1, 2)
    keys = _side_by_side(v, k)
    return batch._replace(inputs=inputs._replace(q=queries, k=keys, v=keys[..., : v.shape[3]]))


def _attend(batch: Batch, options: Options, with_lse: bool) -> Any:
    out, lse = run(batch, options, truth("return_attn_probs", with_lse))
    return (out, lse) if with_lse else out


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: torch.Tensor | None = None,
    q_descale: torch.Tensor | None = None,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`return_attn_probs` adds the LSE."""
    own = dict(num_splits=num_splits, attention_chunk=attention_chunk, descales=(q_descale, k_descale, v_descale))
    options = Options(softmax_scale, causal, window_size, softcap, deterministic=deterministic)._replace(**own)
    return _attend(_with_qv(dense(q, k, v), qv), options, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: torch.Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: torch.Tensor | None = None,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """With `num_heads_q`, `qkv` may instead have the heads of q, k and v one after another."""
    if num_heads_q is not None and getattr(qkv, "ndim", None) == 4:
        others = qkv.shape[2] - whole("num_heads_q", num_heads_q, 1)
        message = f"the {qkv.shape[2]} heads of `qkv` must be {num_heads_q} for q, and as many for k as for v"
        require(others > 0 and others % 2 == 0, message)
        q, k, v = qkv.split([num_heads_q, others // 2, others // 2], 2)
    else:
        q, k, v = unstacked("qkv", qkv, 3, DENSE)
    own = dict(attention_chunk=attention_chunk, descales=(q_descale, k_descale, v_descale))
    options = Options(softmax_scale, causal, window_size, softcap, deterministic=deterministic)._replace(**own)
    return _attend(dense(q, k, v), options, return_attn_probs)


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: torch.Tensor | None = None,
    seqused_k: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: torch.Tensor | None = None,
    q_descale: torch.Tensor | None = None,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Tokens that are not used get zeros, in the output and in the gradients."""
    own = dict(num_splits=num_splits, attention_chunk=attention_chunk, descales=(q_descale, k_descale, v_descale))
    options = Options(softmax_scale, causal, window_size, softcap, deterministic=deterministic)._replace(**own)
    batch = packed(q, k, v, cu_seqlens_q, cu_seqlens_k, None, seqused_q, seqused_k)
    return _attend(_with_qv(batch, qv), options, return_attn_probs)


def flash_attn_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor | None = None,
    v: torch.Tensor | None = None,
    qv: torch.Tensor | None = None,
    rotary_cos: torch.Tensor | None = None,
    rotary_sin: torch.Tensor | None = None,
    cache_seqlens: int | torch.Tensor | None = None,
    cache_batch_idx: torch.Tensor | None = None,
    cache_leftpad: torch.Tensor | None = None,
    page_table: torch.Tensor | None = None,
    cu_seqlens_q: torch.Tensor | None = None,
    cu_seqlens_k_new: torch.Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: torch.Tensor | None = None,
    q_descale: torch.Tensor | None = None,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: torch.Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """`return_softmax_lse` adds the LSE, and None twice for the results of the splits."""
    own = dict(num_splits=num_splits, attention_chunk=attention_chunk, descales=(q_descale, k_descale, v_descale))
    options = Options(softmax_scale, causal, window_size, softcap)._replace(**own)
    cache = Cache(k_cache, v_cache, cache_seqlens, cache_leftpad, cache_batch_idx, page_table)
    rotary = Rotary(rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens)
    q, cache = flash_cache.update(cache, Tokens((q,), cu_seqlens_q), Tokens((k, v), cu_seqlens_k_new), rotary, options)
    out, lse = run(
        _with_qv(flash_cache.as_batch(q, cu_seqlens_q, cache), qv),
        options,
        truth("return_softmax_lse", return_softmax_lse),
    )
    return (out, lse, None, None) if return_softmax_lse else out


def flash_attn_combine(
    out_partial: torch.Tensor,
    lse_partial: torch.Tensor,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Merge the outputs and LSEs of several sets of keys. An output whose LSE is -inf may hold anything."""
    check_ranks("[splits, batch, length, heads, dim]", out_partial=out_partial)
    check_ranks("[splits, batch, length, heads]", lse_partial=lse_partial)
    require(out_partial.shape[:4] == lse_partial.shape, "`lse_partial` must have the first sizes of `out_partial`")
    shape = out_partial.shape[1:]
    require(out is None or (torch.is_tensor(out) and out.shape == shape), f"`out` must have the shape {list(shape)}")
    require(out_dtype is None or isinstance(out_dtype, torch.dtype), f"`out_dtype` must be a dtype, not {out_dtype!r}")
    is_empty = (lse_partial == -math.inf)[..., None]
    weighted = (lse_partial.softmax(0)[..., None] * out_partial).masked_fill(is_empty, 0)
    merged = weighted.sum(0).to(out_dtype or out_partial.dtype)
    return merged if out is None else out.copy_(merged), lse_partial.logsumexp(0)


def get_scheduler_metadata(*args: Any, **kwargs: Any) -> torch.Tensor:
    """An empty tensor, since each call orders its own work on the GPU."""
    return torch.empty(0, dtype=torch.int32)
