"""`torch.ops.attncc`: what `torch.compile`, `torch.export` and autograd see. The mods travel as a tape."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from attncc.errors import GradientError
from attncc.library import forward
from attncc.library.plan import LIST_WIDTH, cdiv, output_strides
from attncc.library.request import BLOCK, Inputs, Options, Request


@torch.library.custom_op("attncc::attention", mutates_args=())
def _attention(
    inputs: Sequence[torch.Tensor | None],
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
    decodes: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    options = Options(tape, scale, softcap, before, after, splits, list_rows, list_keys, decodes)
    return forward.forward(Request(Inputs(*inputs), options, lists, captured, integers, floats))


@_attention.register_fake
def _(inputs: Sequence[torch.Tensor], *_: Any) -> tuple[torch.Tensor, torch.Tensor]:
    q, _, v = inputs[:3]
    shape = (*q.shape[:3], v.shape[3])
    return q.new_empty_strided(shape, output_strides(q.stride(), shape)), q.new_empty(shape[:3], dtype=torch.float32)


def _refuse_gradient(*_: Any) -> NoReturn:
    way_out = "run the model under torch.no_grad() or torch.inference_mode(), and train with another attention"
    raise GradientError("attncc's attention has no backward pass", way_out=way_out)


_attention.register_autograd(_refuse_gradient)

_live_tiles = torch.library.custom_op("attncc::live_tiles", forward.find_live_tiles, mutates_args=())


@_live_tiles.register_fake
def _(captured: Any, integers: Any, floats: Any, tape: str, sizes: Sequence[int], device: Any) -> list[torch.Tensor]:
    batch, heads, q_len, kv_len = sizes
    counts = (batch, heads, cdiv(q_len, BLOCK))
    width = torch.sym_max(torch.sym_min(cdiv(kv_len, BLOCK), LIST_WIDTH), 1)
    return [torch.empty(shape, dtype=torch.int32, device=device) for shape in (counts, (*counts, width)) * 2]


def _is_watched(tensors: Sequence[torch.Tensor | None]) -> bool:
    """Whether anything in PyTorch needs to see the op. If not, the dispatcher's 20 microseconds are saved."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch.jit.is_tracing():
        return True
    if torch._C._are_functorch_transforms_active():
        return True
    records = torch.is_grad_enabled()
    return any(x is not None and ((records and x.requires_grad) or type(x) not in _PLAIN) for x in tensors)


_PLAIN = (torch.Tensor, torch.nn.Parameter)


def attention(request: Request) -> tuple[torch.Tensor, torch.Tensor]:
    inputs, options, lists, captured, integers, floats = request
    if _is_watched((*inputs, *captured)):
        return _attention(list(inputs), list(lists), captured, integers, floats, *options)
    return forward.forward(request)


def live_tiles(captured: Sequence[torch.Tensor], *others: Any) -> list[torch.Tensor]:
    return (_live_tiles if _is_watched(captured) else forward.find_live_tiles)(captured, *others)
