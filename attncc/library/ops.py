"""`torch.ops.attncc`: what `torch.compile`, `torch.export` and autograd see. The mods travel as a tape."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from attncc.library import forward, tables
from attncc.library.backward import autograd
from attncc.library.request import BLOCK, Inputs, Options, Request
from attncc.library.specs import cdiv, output_strides

_PLAIN = (torch.Tensor, torch.nn.Parameter)


@torch.library.custom_op("attncc::attention", mutates_args=())
def _attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    sinks: torch.Tensor | None,
    kv_lengths: torch.Tensor | None,
    page_table: torch.Tensor | None,
    q_offsets: torch.Tensor | None,
    kv_offsets: torch.Tensor | None,
    lists: Sequence[torch.Tensor],
    captured: Sequence[torch.Tensor],
    integers: Sequence[int],
    floats: Sequence[float],
    tape: str,
    scale: float | None,
    softcap: float | None,
    before: int | None,
    after: int | None,
    splits: int | None,
    list_rows: int,
    list_keys: int,
    deterministic: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = Inputs(q, k, v, sinks, kv_lengths, page_table, q_offsets, kv_offsets)
    options = Options(tape, scale, softcap, before, after, splits, list_rows, list_keys)
    return forward.forward(Request(inputs, options, lists, captured, integers, floats))


def new_outputs(q: torch.Tensor, v: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    shape = (*q.shape[:3], v.shape[3])
    out = q.new_empty_strided(shape, output_strides(q.stride(), shape), dtype=dtype)
    return out, q.new_empty(shape[:3], dtype=torch.float32)


_attention.register_fake(lambda q, k, v, *_: new_outputs(q, v, q.dtype))
_attention.register_autograd(autograd.differentiate, setup_context=autograd.save)

_live_tiles = torch.library.custom_op("attncc::live_tiles", tables.find_live_tiles, mutates_args=())


@_live_tiles.register_fake
def _(captured: Any, integers: Any, floats: Any, tape: str, sizes: Sequence[int], device: Any) -> list[torch.Tensor]:
    batch, heads, q_len, kv_len = sizes
    width: Any = torch.sym_max(torch.sym_min(cdiv(kv_len, BLOCK), tables.LIST_WIDTH), 1)
    return list(tables.ListShape((batch, heads, cdiv(q_len, BLOCK)), width, width).empty(device))


def is_watched(tensors: Sequence[torch.Tensor | None]) -> bool:
    """Whether anything in PyTorch needs to see the op. If not, the dispatcher's time is saved."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return True
    for x in tensors:
        if x is not None and (type(x) not in _PLAIN or (x.requires_grad and torch.is_grad_enabled())):
            return True
    return torch._C._are_functorch_transforms_active()


def has_tangent(tensors: Sequence[torch.Tensor | None]) -> bool:
    """Whether a forward-mode derivative is wanted, which an op would drop in silence."""
    if forward_ad._current_level < 0:
        return False
    return any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors)


def attention(request: Request, deterministic: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    inputs, options, lists, captured, integers, floats = request
    tensors = (*inputs, *captured)
    if has_tangent(tensors):
        autograd.refuse("attention has no forward-mode derivative", "use backward() or torch.autograd.grad")
    if is_watched(tensors):
        return _attention(*inputs, list(lists), captured, integers, floats, *options, deterministic)
    return forward.forward(request)


def live_tiles(captured: Sequence[torch.Tensor], *others: Any) -> list[torch.Tensor]:
    return (_live_tiles if is_watched(captured) else tables.find_live_tiles)(captured, *others)
