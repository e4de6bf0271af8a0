"""The functions of `torch.nn.attention.varlen`. The result does not depend on `max_q` or `max_k`."""

from typing import Any

import torch
from torch.nn.attention.varlen import AuxRequest

from attncc.compat.flash_calls import Options, lse_of_version_2, packed, run
from attncc.compat.pytorch import check_heads
from attncc.library.planning.request import require


def varlen_attn(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cu_seq_q: torch.Tensor,
    cu_seq_k: torch.Tensor | None,
    max_q: int,
    max_k: int,
    *,
    return_aux: AuxRequest | None = None,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    num_splits: int | None = None,
) -> Any:
    """`window_size=(-1, 0)` is causal. The LSE is [heads, tokens]."""
    batch = packed(query, key, value, cu_seq_q, cu_seq_k, block_table, kv_used=seqused_k)
    check_heads(*batch.inputs[:2], enable_gqa)
    require(return_aux is None or isinstance(return_aux, AuxRequest), "`return_aux` must be an AuxRequest, or None")
    with_lse = return_aux is not None and return_aux.lse
    out, lse = run(batch, Options(scale, window_size=window_size, num_splits=num_splits), with_lse)
    return (out, lse_of_version_2(lse)) if with_lse else out


def varlen_attn_out(out: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """`varlen_attn`, with its output written to `out`."""
    result = varlen_attn(*args, **kwargs)
    own, *lse = result if isinstance(result, tuple) else (result,)
    require(isinstance(out, torch.Tensor) and out.shape == own.shape, f"`out` must have the shape {list(own.shape)}")
    return (out.copy_(own), *lse) if lse else out.copy_(own)
