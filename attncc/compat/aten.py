"""attncc as PyTorch's flash attention. It replaces the kernels behind ATen's ops, and so runs below autograd."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import activate_flash_attention_impl, register_flash_attention_impl

from attncc.compat.flash_calls import Batch, Options, dense, lse_of_version_2, packed, run
from attncc.library.api import make_request
from attncc.library.planning.request import refuse
from attncc.library.running.backward import Results
from attncc.library.torch_ops.autograd import gradients
from attncc.library.torch_ops.seeds import new_seed

NAME = "attncc"


def _like(template: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """`torch.compile` expects the strides that `empty_like` gives."""
    if x.shape != template.shape or x.stride() == torch.empty_like(template, device="meta").stride():
        return x
    return torch.empty_like(template).copy_(x)


def _batch(tensors: Any, cum_seq_q: Any, cum_seq_k: Any, seed: Any, seqused_k: Any = None, table: Any = None) -> Batch:
    if cum_seq_q is None:
        refuse(seqused_k=seqused_k is not None, block_table=table is not None)
        batch = dense(*tensors)
    else:
        q, k, v = tensors
        batch = packed(q, k, v, cum_seq_q, cum_seq_k, table, kv_used=seqused_k)
    return batch._replace(inputs=batch.inputs._replace(seed=seed))


def _window(left: int | None, right: int | None) -> tuple[int, int]:
    return -1 if left is None else left, -1 if right is None else right


def _forward(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cum_seq_q: torch.Tensor | None,
    cum_seq_k: torch.Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    num_splits: int | None = None,
) -> tuple[torch.Tensor, ...]:
    """Returns the output, the LSE, the seed, a tensor that is not used, and an empty debug mask."""
    refuse(return_debug_mask=return_debug_mask)
    seed, window = new_seed(query.device) if dropout_p else None, _window(window_size_left, window_size_right)
    batch = _batch((query, key, value), cum_seq_q, cum_seq_k, seed, seqused_k, block_table)
    options = Options(scale, is_causal, window, alibi_slopes=alibi_slopes, dropout_p=dropout_p, num_splits=num_splits)
    out, lse = run(batch, options, with_lse=True)
    state = query.new_empty(2, dtype=torch.uint64) if seed is None else seed.long().view(torch.uint64)
    return _like(query, out), lse_of_version_2(lse), state, state.new_empty(()), query.new_empty(0)


def _forward_into(out: torch.Tensor, *args: Any, **options: Any) -> torch.Tensor:
    own, lse, *_ = _forward(*args, **options)
    out.copy_(own)
    return lse


def _backward(
    grad_out: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    out: torch.Tensor,
    logsumexp: torch.Tensor,
    cum_seq_q: torch.Tensor | None,
    cum_seq_k: torch.Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: torch.Tensor,
    unused: torch.Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> tuple[torch.Tensor, ...]:
    """The op has no place for what rounding has taken off the LSE, so that counts as 0."""
    seed = rng_state.view(torch.int64).int() if dropout_p else None
    inputs = _batch((query, key, value), cum_seq_q, cum_seq_k, seed).inputs
    band = Options(causal=is_causal, window_size=_window(window_size_left, window_size_right)).band
    request = make_request(inputs, band, scale, None, None, None, dropout=dropout_p)
    if is_packed := cum_seq_q is not None:
        out, grad_out, logsumexp = out[None], grad_out[None], logsumexp[None]
    lse = logsumexp.masked_fill(logsumexp == math.inf, -math.inf)
    results = Results(out.transpose(1, 2), lse, torch.zeros_like(lse), grad_out.transpose(1, 2))
    found = [x.transpose(1, 2) for x in gradients(request, results, False, False, ())]
    return tuple(_like(x, dx[0] if is_packed else dx) for x, dx in zip((query, key, value), found, strict=True))


def _swapped(*tensors: torch.Tensor) -> list[torch.Tensor]:
    return [x.transpose(1, 2) for x in tensors]


def _sdpa_forward(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    (q, k, v), unpacked = _swapped(query, key, value), (None, None, query.shape[2], key.shape[2])
    out, lse, *others = _forward(q, k, v, *unpacked, dropout_p, is_causal, return_debug_mask, scale=scale)
    return out.transpose(1, 2), lse, *unpacked, *others


def _sdpa_backward(*args: Any, scale: float | None = None) -> tuple[torch.Tensor, ...]:
    """It has the arguments of `_backward`, with heads before tokens in the first five."""
    args = (*_swapped(*args[:5]), *args[5:])
    return tuple(_swapped(*_backward(*args, scale=scale)))


_KERNELS = {
    "_flash_attention_forward": _forward,
    "_flash_attention_forward_no_dropout_inplace": _forward_into,
    "_flash_attention_backward": _backward,
    "_scaled_dot_product_flash_attention": _sdpa_forward,
    "_scaled_dot_product_flash_attention_backward": _sdpa_backward,
}


@dataclass
class _Activation:
    library: torch.library.Library
    had_cudnn: bool

    def remove(self) -> None:
        self.library._destroy()
        torch.backends.cuda.enable_cudnn_sdp(self.had_cudnn)


def _activate() -> _Activation:
    """SDPA prefers cuDNN to any flash attention, so that is switched off. On the CPU, it never calls these ops."""
    activation = _Activation(torch.library.Library("aten", "IMPL"), torch.backends.cuda.cudnn_sdp_enabled())
    for name, kernel in _KERNELS.items():
        for device in ("CUDA", "CPU") if hasattr(torch.ops.aten, name) else ():  # older versions lack one
            activation.library.impl(name, kernel, device)
    torch.backends.cuda.enable_cudnn_sdp(False)
    return activation


def activate() -> None:
    """Make attncc PyTorch's flash attention, until `torch.nn.attention.restore_flash_attention_impl()`."""
    register_flash_attention_impl(NAME, register_fn=_activate)
    activate_flash_attention_impl(NAME)
