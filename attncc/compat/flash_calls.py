"""FlashAttention's conventions, which its versions and PyTorch's ops for it share. Heads come after tokens."""

import math
import numbers
import operator
from typing import Any, NamedTuple

import torch

from attncc.errors import LaunchError
from attncc.library.api import attend, packed_inputs
from attncc.library.checks import check_ranks, truth, whole
from attncc.library.kernels.arguments import MOST_SPLITS
from attncc.library.mods.tape import MaskMod, ScoreMod
from attncc.library.planning.request import LONGEST, Inputs, require

DENSE, PACKED, POOL = "[batch, length, heads, dim]", "[tokens, heads, dim]", "[pages, page size, heads, dim]"

_PARTS = 3
"""Into which `packed` cuts a sequence that is not all used: what is used, the other queries, and the other keys."""


class Options(NamedTuple):
    """As the caller gave them. FlashAttention takes NumPy's numbers, and tensors of one element, for numbers."""

    softmax_scale: Any = None
    causal: Any = False
    window_size: Any = (-1, -1)
    softcap: Any = 0.0
    alibi_slopes: torch.Tensor | None = None
    deterministic: Any = False
    dropout_p: Any = 0.0
    num_splits: Any = 0
    attention_chunk: Any = 0
    descales: tuple[torch.Tensor | None, ...] = (None, None, None)
    """Of FP8's q, k and v, as [batch, heads of k]."""

    @property
    def band(self) -> tuple[int | None, int | None]:
        """How many keys a query sees before and after its own position."""
        try:
            before, after = [x if isinstance(x, (int, torch.SymInt)) else operator.index(x) for x in self.window_size]
        except (TypeError, ValueError):
            raise LaunchError(f"`window_size` must be a pair of integers, not {self.window_size!r}") from None
        return None if before < 0 else before, 0 if truth("causal", self.causal) else None if after < 0 else after  # pyright: ignore[reportReturnType]


class Batch(NamedTuple):
    """A call's tensors, as the library takes them."""

    inputs: Inputs
    parts: int = 1
    """How many of the library's sequences stand for one of the caller's."""

    @property
    def size(self) -> int:
        q, offsets = self.inputs.q, self.inputs.q_offsets
        return q.shape[0] if offsets is None else (offsets.shape[0] - 1) // self.parts

    def spare_keys(self) -> Any:
        """How many more keys there are than queries: a number, or a tensor of one for each sequence."""
        q, k, _, _, lengths, table, q_offsets, kv_offsets, *_ = self.inputs
        if q_offsets is not None:
            return (kv_offsets - q_offsets).diff()
        capacity = k.shape[2] * (1 if table is None else table.shape[1])
        return (capacity if lengths is None else lengths) - q.shape[2]

    def for_each_part(self, x: torch.Tensor) -> torch.Tensor:
        return x if self.parts == 1 else x.repeat_interleave(self.parts, 0)


def _number(name: str, value: Any) -> Any:
    if value is None or isinstance(value, (float, torch.SymFloat)):
        return value
    if isinstance(value, numbers.Real) or (isinstance(value, torch.Tensor) and value.numel() == 1):
        return float(value)  # pyright: ignore[reportArgumentType]
    raise LaunchError(f"`{name}` must be a number, not {value!r}")


def check_integers(count: int, **tensors: Any) -> None:
    """Each is None, or has one integer for each of `count` sequences."""
    for name, x in tensors.items():
        if x is not None:
            check_ranks("[batch]", **{name: x})
            message = f"`{name}` must have {count} int32 or int64, not {x.shape[0]} of {x.dtype}"
            require(x.shape[0] == count and x.dtype in (torch.int32, torch.int64), message)


def unstacked(name: str, stack: torch.Tensor, count: int, layout: str) -> tuple[torch.Tensor, ...]:
    """The tensors that are stacked before the heads."""
    check_ranks(layout.replace("heads", f"{count}, heads"), **{name: stack})
    require(stack.shape[-3] == count, f"`{name}` must have {count} before its heads, not {list(stack.shape)}")
    return stack.unbind(-3)


def dense(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Batch:
    check_ranks(DENSE, q=q, k=k, v=v)
    return Batch(Inputs(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)))


def offsets_of(lengths: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


def _cut(offsets: torch.Tensor, used: torch.Tensor | None, rest_in_part: int) -> torch.Tensor:
    """The offsets of `_PARTS` for each sequence. The first has the tokens that are used, and one other has the rest."""
    starts, ends = offsets[:-1], offsets[1:]
    middles = ends if used is None else starts + used
    return torch.cat(
        [torch.stack([starts, middles, ends if rest_in_part == 1 else middles], 1).flatten(), offsets[-1:]]
    )


def packed(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    q_offsets: torch.Tensor,
    kv_offsets: torch.Tensor | None,
    table: torch.Tensor | None = None,
    q_used: torch.Tensor | None = None,
    kv_used: torch.Tensor | None = None,
) -> Batch:
    """Only the first `q_used` and `kv_used` tokens of a sequence take part. With a page `table`, k and v are pools."""
    check_ranks("[sequences + 1]", cu_seqlens_q=q_offsets)
    check_integers(q_offsets.shape[0] - 1, seqused_q=q_used, seqused_k=kv_used)
    if table is not None:
        check_ranks(POOL, k=k, v=v)
        k, v = k.transpose(1, 2), v.transpose(1, 2)
        if kv_used is not None:
            kv_offsets, kv_used = offsets_of(kv_used), None
    inputs = packed_inputs(q, k, v, q_offsets, kv_offsets, table, None)  # pyright: ignore[reportArgumentType]
    check_integers(q_offsets.shape[0], cu_seqlens_k=kv_offsets)
    if q_used is None and kv_used is None:
        return Batch(inputs)
    cut = dict(q_offsets=_cut(q_offsets, q_used, 1), kv_offsets=_cut(inputs.kv_offsets, kv_used, 2))
    return Batch(
        inputs._replace(**cut, page_table=None if table is None else table.repeat_interleave(_PARTS, 0)), _PARTS
    )


def _mods(batch: Batch, options: Options) -> tuple[ScoreMod | None, MaskMod | None]:
    """ALiBi, and chunks. Both put the last query at the last key."""
    slopes, chunk = options.alibi_slopes, whole("attention_chunk", options.attention_chunk, 0)
    if slopes is None and not chunk:
        return None, None
    spare, heads = batch.spare_keys(), batch.inputs.q.shape[1]
    if slopes is not None:
        if not isinstance(slopes, torch.Tensor) or slopes.shape not in ((heads,), (batch.size, heads)):
            found = list(slopes.shape) if isinstance(slopes, torch.Tensor) else f"a {type(slopes).__name__}"
            raise LaunchError(f"`alibi_slopes` must be [heads] or [batch, heads], not {found}")
        slopes = batch.for_each_part(slopes.expand(batch.size, -1))

    def position(b: Any, q_idx: Any) -> Any:
        return q_idx + (spare[b].clamp(-LONGEST, LONGEST - 1) if torch.is_tensor(spare) else spare)  # in 32 bits

    def alibi(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return score - slopes[b, h] * abs(position(b, q_idx) - kv_idx)  # pyright: ignore[reportOptionalSubscript]

    def in_one_chunk(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return position(b, q_idx) // chunk == kv_idx // chunk

    return None if slopes is None else alibi, in_one_chunk if chunk else None


def _fp8_scales(batch: Batch, options: Options) -> tuple[torch.Tensor | None, ...] | None:
    q, k = batch.inputs[:2]
    if q.element_size() > 1:
        given = any([x is not None for x in options.descales])  # noqa: C419
        require(not given, f"descales are for float8_e4m3fn inputs, and q is {q.dtype}", "leave them out")
        return None
    scales = []
    for name, scale, repeats in zip("qkv", options.descales, (q.shape[1] // k.shape[1], 1, 1), strict=True):
        if scale is not None:
            check_ranks("[batch, heads of k]", **{f"{name}_descale": scale})
            scale = batch.for_each_part(scale).repeat_interleave(repeats, 1)
        scales.append(scale)
    return tuple(scales)


def run(batch: Batch, options: Options, with_lse: bool) -> tuple[torch.Tensor, Any]:
    """The output in the caller's layout, and the LSE or None. That is [batch, heads, length] or [heads, tokens]."""
    scale, cap, rate = [_number(name, getattr(options, name)) for name in ("softmax_scale", "softcap", "dropout_p")]
    splits = min(whole("num_splits", 0 if options.num_splits is None else options.num_splits, -1), MOST_SPLITS.value)
    out, lse = attend(
        batch.inputs,
        options.band,
        scale,
        cap if cap and cap > 0 else None,
        *_mods(batch, options),
        splits if splits > 0 else None,
        truth("deterministic", options.deterministic),
        _fp8_scales(batch, options),
        with_lse=with_lse,
        dropout=rate or 0.0,
    )
    if batch.inputs.q_offsets is None:
        return out.transpose(1, 2), lse
    return out[0].transpose(0, 1), lse[0] if with_lse else None


def lse_of_version_2(lse: torch.Tensor) -> torch.Tensor:
    """It has +inf for a row with no key."""
    return lse.masked_fill(lse == -math.inf, math.inf)
