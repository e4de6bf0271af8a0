"""`torch.ops.attncc.fp8_attention`, which has no derivative."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from attncc.errors import GradientError, LaunchError
from attncc.library.planning.request import AttentionOptions, Inputs, Request
from attncc.library.running.fp8 import forward_in_fp8, output_type
from attncc.library.torch_ops import ops
from attncc.library.torch_ops.watchers import has_tangent, is_watched

Scale = torch.Tensor | float | None


@torch.library.custom_op("attncc::fp8_attention", mutates_args=())
def _attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    sinks: torch.Tensor | None,
    kv_lengths: torch.Tensor | None,
    page_table: torch.Tensor | None,
    q_scale: torch.Tensor | None,
    k_scale: torch.Tensor | None,
    v_scale: torch.Tensor | None,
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
    q_offsets: torch.Tensor | None = None,
    kv_offsets: torch.Tensor | None = None,
    *,
    with_lse: bool = True,
) -> list[torch.Tensor]:
    options = AttentionOptions(tape, scale, softcap, before, after, splits, list_rows, list_keys, searched)
    inputs = Inputs(q, k, v, sinks, kv_lengths, page_table, q_offsets, kv_offsets)
    request = Request(inputs, options, lists, captured, integers, floats)
    return forward_in_fp8(request, (q_scale, k_scale, v_scale), with_lse)


@_attention.register_fake
def _(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any, with_lse: bool = True) -> list[torch.Tensor]:
    out, lse, _residue = ops.new_outputs(q, v, output_type((q, k, v)))
    return [out, lse] if with_lse else [out]


def _refuse() -> NoReturn:
    way_out = "train with bfloat16 or float16 inputs and no `precision`, or run under torch.no_grad()"
    raise GradientError("FP8 attention is forward only, and has no gradient", way_out=way_out)


@torch.library.custom_op("attncc::refuse_fp8_gradient", mutates_args=())
def _no_gradient(upstream: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """`torch.compile` traces the backward pass with the forward. As an op, this raises only if that is run."""
    _refuse()


_no_gradient.register_fake(lambda upstream, shape, dtype: upstream.new_empty(shape, dtype=dtype))


def _note_types(
    ctx: Any, inputs: Sequence[object], keyword_only_inputs: object, output: Sequence[torch.Tensor]
) -> None:
    def type_of(x: object) -> object:
        if isinstance(x, list) and all(isinstance(item, torch.Tensor) for item in x):
            return list(map(type_of, x))
        return (x.shape, x.dtype) if isinstance(x, torch.Tensor) and x.requires_grad else None

    ctx.types = list(map(type_of, inputs))


def _backward(ctx: Any, upstream: Sequence[torch.Tensor]) -> tuple[Any, ...]:
    def refused(type_: Any) -> Any:
        return list(map(refused, type_)) if isinstance(type_, list) else type_ and _no_gradient(upstream[0], *type_)

    return tuple(map(refused, ctx.types[: len(ctx.needs_input_grad)]))  # PyTorch leaves out a default


_attention.register_autograd(_backward, setup_context=_note_types)


def is_wanted(precision: str | None, inputs: Inputs, scales: Sequence[Scale]) -> bool:
    if precision is not None and precision != "fp8":
        raise LaunchError(f'`precision` must be "fp8" or None, not {precision!r}')
    q_scale, k_scale, v_scale = scales
    if not (precision is None and q_scale is None and k_scale is None and v_scale is None):
        return True
    for dtype in (inputs.q.dtype, inputs.k.dtype, inputs.v.dtype):
        if dtype.itemsize == 1 and dtype.is_floating_point:
            return True
    return False


def _as_tensor(name: str, scale: Scale, like: torch.Tensor) -> torch.Tensor | None:
    if isinstance(scale, (int, float, torch.SymFloat)):
        return like.new_full((), scale, dtype=torch.float32)
    if scale is not None and not isinstance(scale, torch.Tensor):
        raise LaunchError(f"`{name}_scale` must be a tensor or a number, not a {type(scale).__name__}")
    return scale


def attention(request: Request, scales: Sequence[Scale], with_lse: bool) -> Sequence[torch.Tensor]:
    inputs, options, lists, captured, integers, floats = request
    given = [_as_tensor(name, scale, inputs.q) for name, scale in zip("qkv", scales, strict=True)]
    tensors = (*inputs, *captured, *given)
    if has_tangent(tensors):
        _refuse()
    if is_watched(tensors):
        *others, _softmax, _dropout = options  # FP8 always has the first, and never the second
        arguments = *inputs[:6], *given, list(lists), captured, integers, floats, *others, *inputs[6:8]
        return _attention(*arguments, with_lse=with_lse)
    return forward_in_fp8(request, given, with_lse)
