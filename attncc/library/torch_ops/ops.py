"""`torch.ops.attncc`: what `torch.compile`, `torch.export` and autograd see. The mods travel as a tape."""

from collections.abc import Sequence
from typing import Any

import torch

from attncc.library.planning import tables
from attncc.library.planning.request import BLOCK, AttentionOptions, Inputs, Outputs, Request
from attncc.library.planning.specs import cdiv, output_strides
from attncc.library.running import forward, searches
from attncc.library.torch_ops import autograd, transforms
from attncc.library.torch_ops.watchers import has_tangent, is_traced, is_watched, needs_gradient

_LEADING = Inputs._fields.index("kv_indices")
"""How many of the inputs are the op's first arguments. Exported programs give those by position."""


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
    searched: bool = False,
    deterministic: bool = False,
    kv_indices: torch.Tensor | None = None,
    seed: torch.Tensor | None = None,
    *,
    softmax: bool = True,
    dropout: float = 0.0,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    inputs = Inputs(q, k, v, sinks, kv_lengths, page_table, q_offsets, kv_offsets, kv_indices, seed)
    options = AttentionOptions(
        tape, scale, softcap, before, after, splits, list_rows, list_keys, searched, softmax, dropout
    )
    out, lse, residue = forward.forward(Request(inputs, options, lists, captured, integers, floats))
    return out, lse, residue


def new_outputs(q: torch.Tensor, v: torch.Tensor, dtype: torch.dtype, softmax: bool = True) -> tuple[torch.Tensor, ...]:
    shape = (*q.shape[:3], v.shape[3])
    out = q.new_empty_strided(shape, output_strides(q.stride(), shape), dtype=dtype)
    return out, *(q.new_empty(shape[:3] if softmax else (0,), dtype=torch.float32) for _ in Outputs._fields[1:])


_attention.register_fake(lambda q, k, v, *_, softmax=True, dropout=0.0: new_outputs(q, v, q.dtype, softmax))


def _save(ctx: Any, inputs: Sequence[Any], keyword_only_inputs: dict[str, Any], output: Sequence[torch.Tensor]) -> None:
    lists, captured, integers, floats, *others, deterministic, kv_indices, seed = inputs[_LEADING:]
    options = AttentionOptions(*others, **keyword_only_inputs)
    tensors = Inputs(*inputs[:_LEADING])._replace(kv_indices=kv_indices, seed=seed)
    request = Request(tensors, options, lists, captured, integers, floats)
    autograd.save(ctx, request, deterministic, output)


def _differentiate(ctx: Any, do: torch.Tensor | None, dlse: torch.Tensor | None, _: None) -> tuple[Any, ...]:
    dinputs, dcaptured = autograd.differentiate(ctx, do, dlse)
    # PyTorch takes an empty list of numbers for one of tensors, and leaves out an argument that has its default.
    numbers = (None if x else [] for x in (ctx.call.integers, ctx.call.floats))
    others = [None] * (len(AttentionOptions._fields) + 1)
    every = *dinputs[:_LEADING], [None] * ctx.call.lists, dcaptured, *numbers, *others
    return every[: len(ctx.needs_input_grad)]


_attention.register_autograd(_differentiate, setup_context=_save)

_live_tiles = torch.library.custom_op("attncc::live_tiles", searches.search, mutates_args=())


@_live_tiles.register_fake
def _(
    captured: Sequence[torch.Tensor],
    integers: Sequence[int],
    floats: Sequence[float],
    tape: str,
    sizes: Sequence[int],
    device: torch.device,
) -> list[torch.Tensor]:
    batch, heads, q_len, kv_len = sizes
    return tables.ListShape.searched((batch, heads, cdiv(q_len, BLOCK)), q_len, kv_len).empty(device).tensors


def attention(request: Request, deterministic: bool = False, with_lse: bool = True) -> Sequence[torch.Tensor]:
    """The fields of `Outputs`. Without `with_lse`, there may be only the first."""
    inputs, options, lists, captured, integers, floats = request
    tensors = (*inputs, *captured)
    if has_tangent(tensors):
        autograd.refuse_tangent()
    if is_traced(tensors):
        if torch._C._are_functorch_transforms_active():
            return transforms.attention(attention, request, deterministic)
        *others, softmax, dropout = options
        arguments = *inputs[:_LEADING], list(lists), captured, integers, floats, *others, deterministic
        return _attention(*arguments, *inputs[_LEADING:], softmax=softmax, dropout=dropout)
    if needs_gradient(tensors):
        return autograd.Attention.apply(request, deterministic, *inputs[:4], *captured)  # pyright: ignore[reportReturnType]
    return forward.forward(request) if with_lse else [forward.output(request)]


def live_tiles(captured: Sequence[torch.Tensor], *others: Any) -> list[torch.Tensor]:
    return (_live_tiles if is_watched(captured) else searches.search)(captured, *others)
