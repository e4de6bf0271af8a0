"""attncc as an attention implementation of Hugging Face transformers."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from attncc.errors import LaunchError, ModError
from attncc.library.api import attend
from attncc.library.checks import band_of
from attncc.library.live_tiles import LiveTiles, live_tiles
from attncc.library.mods import dense
from attncc.library.mods.record import explain_error, mask_facts, record
from attncc.library.mods.tape import MaskMod, ScoreMod
from attncc.library.planning.decoding import DECODE_ROWS
from attncc.library.planning.request import BLOCK, Inputs, Recorded
from attncc.library.planning.specs import cdiv
from attncc.library.torch_ops.watchers import is_traced

_EAGER = 'call model.set_attn_implementation("eager") for this'
_UNSUPPORTED = {
    **dict.fromkeys(("output_attentions", "block_indices", "head_mask"), _EAGER),
    "cache": "batch the prompts with padding, and call `generate`",
}
"""Arguments that would change the result, with a way out for each."""

_SMALL_MASK = 2**24
"""Each layer searches a mask of no more scores for itself. Checking a shared search would take the host longer."""


@dataclass(frozen=True)
class _ModelMask:
    """What a model hands from its mask function to its layers. `generate` takes it for a 4-D mask that is ready."""

    mask_mod: MaskMod | LiveTiles
    shape: tuple[int, int, int, int]
    diagonal: int | None = None
    """If the mask is only causal, the last key that the first query sees. A band then serves for it."""
    recorded: Recorded | None = None
    """Otherwise the layers share one run of the mod, as they would share a dense mask."""
    device: torch.device | None = None
    ndim: int = 4

    def __getitem__(self, index: Any) -> torch.Tensor:
        """For a layer that reads the mask itself, as one that chooses keys may: a part of it, as booleans."""
        mask_mod = self.mask_mod.mask_mod if isinstance(self.mask_mod, LiveTiles) else self.mask_mod
        assert mask_mod is not None
        places = torch.meshgrid(*(torch.arange(size, device=self.device) for size in self.shape), indexing="ij")
        return mask_mod(*places)[index]


def _for_whole_batch(attention_mask: torch.Tensor, batch_size: int) -> torch.Tensor:
    """As booleans. One row serves every batch entry."""
    if attention_mask.ndim != 2 or attention_mask.shape[0] not in (1, batch_size):
        shape = list(attention_mask.shape)
        raise LaunchError(f"`attention_mask` must have one row, or one for each of {batch_size}, not the shape {shape}")
    if not torch.compiler.is_compiling() and torch.is_inference_mode_enabled():
        with torch.inference_mode(False):  # a copy whose changes are counted, so that the layers can share a search
            return attention_mask.to(torch.bool, copy=True).expand(batch_size, -1)
    return attention_mask.bool().expand(batch_size, -1)


def _hides_nothing(padding: torch.Tensor, keys: int) -> bool:
    """The host waits for the answer, as it does for transformers' own attention. In a graph it cannot, and says no."""
    if is_traced([padding]) or (padding.is_cuda and torch.cuda.is_current_stream_capturing()):
        return False
    return padding.shape[1] >= keys and bool(padding.all())


def _causal_diagonal(
    mask_function: Any, padding: torch.Tensor | None, q_offset: Any, kv_offset: Any, keys: int
) -> int | None:
    """The last key that the first query sees, if the mask is only causal and the host knows that."""
    from transformers.masking_utils import causal_mask_function

    if mask_function is not causal_mask_function or torch.is_tensor(q_offset) or torch.is_tensor(kv_offset):
        return None
    return q_offset - kv_offset if padding is None or _hides_nothing(padding, kv_offset + keys) else None


def _make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int | torch.Tensor = 0,
    mask_function: Any = None,
    attention_mask: torch.Tensor | _ModelMask | None = None,
    device: torch.device | str = "cpu",
    **hints: Any,
) -> _ModelMask:
    if isinstance(attention_mask, _ModelMask):
        return attention_mask
    # A static cache advances its offset in place, before the layer attends.
    q_offset, kv_offset = [x.clone() if isinstance(x, torch.Tensor) else x for x in (q_offset, kv_offset)]
    padding = None if attention_mask is None else _for_whole_batch(attention_mask, batch_size)

    def mask_mod(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        position = kv_idx + kv_offset
        keep = mask_function(b, h, q_idx + q_offset, position)
        # A static cache has more slots than the mask has columns.
        return keep if padding is None else keep & (position < padding.shape[1]) & padding[b, position]

    shape, device = (batch_size, 1, q_length, kv_length), torch.device(device)
    if (diagonal := _causal_diagonal(mask_function, padding, q_offset, kv_offset, kv_length)) is not None:
        return _ModelMask(mask_mod, shape, diagonal, device=device)
    mask = mask_mod
    try:
        tape = record(None, mask_mod, device)
        if q_length > DECODE_ROWS and (torch.compiler.is_compiling() or math.prod(shape) > _SMALL_MASK):
            _, by_head, reads_tensors = mask_facts(tape)
            if reads_tensors and not by_head:
                mask = live_tiles(mask_mod, batch_size, 1, q_length, kv_length, device)
    except ModError as error:
        raise explain_error(error, None, mask_mod, device) from None
    return _ModelMask(mask, shape, recorded=Recorded.of(tape), device=device)


def _within_sequences(mask: MaskMod | LiveTiles | None, offsets: torch.Tensor, shape: tuple[int, ...]) -> MaskMod:
    if shape[0] != 1 or shape[2] != shape[3]:
        raise LaunchError("attncc takes `cu_seq_lens_q` only for one row of packed sequences, with no cache")
    sequence = torch.bucketize(torch.arange(shape[2], device=offsets.device), offsets, right=True, out_int32=True)
    inner = mask.mask_mod if isinstance(mask, LiveTiles) else mask
    return lambda b, h, i, j: (sequence[i] == sequence[j]) & (inner is None or inner(b, h, i, j))


def _is_sparse(indices: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> bool:
    """Whether it takes fewer steps to gather each query's keys than to mask them all.

    These models often repeat the keys for every head, and then one head is all that a tile of gathered keys serves.
    """
    queries, group = query.shape[2], query.shape[1] // key.shape[1]
    return queries * cdiv(group, DECODE_ROWS) * indices.shape[3] < cdiv(queries * group, BLOCK) * key.shape[2]


def _within_chosen(mask: MaskMod | LiveTiles | None, indices: torch.Tensor, shape: tuple[int, ...]) -> MaskMod:
    chosen = indices.new_zeros((*indices.shape[:3], shape[3] + 1), dtype=torch.bool)
    chosen = chosen.scatter_(3, indices.long() + 1, True)[..., 1:]
    if chosen.shape[1] > 1:
        chosen = chosen.repeat_interleave(shape[1] // chosen.shape[1], 1)
    is_chosen, inner = dense.reader("indices", chosen, shape), mask.mask_mod if isinstance(mask, LiveTiles) else mask
    return lambda b, h, i, j: is_chosen(b, h, i, j) & (inner is None or inner(b, h, i, j))


def _in_16_bits(module: torch.nn.Module, *tensors: torch.Tensor) -> list[torch.Tensor]:
    """A norm or a rotary embedding may give float32 in a 16-bit model. A float32 model is left to be refused."""
    types = [x.dtype for x in (*tensors, *module.parameters()) if x.dtype in (torch.bfloat16, torch.float16)]
    return [x.to(types[0]) if types and x.dtype == torch.float32 else x for x in tensors]


def _moved(score_mod: ScoreMod | None, mask_mod: MaskMod | None, device: torch.device) -> Recorded:
    """For a layer that is on another device than its mask."""
    recorded = Recorded.of(record(score_mod, mask_mod, device))
    return recorded._replace(captured=[x.to(device) for x in recorded.captured])


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: _ModelMask | torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    indices: torch.Tensor | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """A mask says all about causality and windows, so those arguments count only where there is none."""
    for name, way_out in _UNSUPPORTED.items() if kwargs else ():
        if kwargs.get(name) is not None and kwargs[name] is not False:
            raise LaunchError(f"attncc does not support `{name}`", way_out=way_out)
    if torch.float32 in (query.dtype, key.dtype, value.dtype):
        query, key, value = _in_16_bits(module, query, key, value)
    shape, band, score_mod, mask, recorded = (*query.shape[:3], key.shape[2]), (None, None), None, None, None
    if isinstance(attention_mask, _ModelMask) and attention_mask.diagonal is not None:
        band = None, attention_mask.diagonal - (shape[3] - shape[2])
    elif isinstance(attention_mask, _ModelMask):
        mask, recorded = attention_mask.mask_mod, attention_mask.recorded
    elif isinstance(attention_mask, torch.Tensor) and attention_mask.ndim == 4:
        score_mod, mask = dense.mods_for("attention_mask", attention_mask[..., : shape[3]], shape)
    elif attention_mask is not None:
        raise LaunchError("this model passes attention a mask that is neither attncc's nor a 4-D tensor")
    else:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        before, after = band_of(causal, sliding_window)
        band = before, after if causal else before
    if position_bias is not None:
        score_mod = dense.adding(dense.reader("position_bias", position_bias, shape), score_mod)
    if kwargs.get("cu_seq_lens_q") is not None:
        mask, recorded = _within_sequences(mask, kwargs["cu_seq_lens_q"], shape), None
    if indices is not None:
        indices, recorded = indices[:, None] if indices.ndim == 3 else indices, None
        if _is_sparse(indices, query, key):
            mask = mask.mask_mod if isinstance(mask, LiveTiles) else mask
        else:
            mask, indices = _within_chosen(mask, indices, shape), None
    sinks = kwargs.get("sinks") if s_aux is None else s_aux
    if score_mod is not None or torch.compiler.is_compiling():  # Dynamo would take recorded sizes for constants
        recorded = None
    if mask is not None and isinstance(attention_mask, _ModelMask) and attention_mask.device != query.device:
        mask = mask.mask_mod if isinstance(mask, LiveTiles) else mask
        recorded = _moved(score_mod, mask, query.device)
    inputs = Inputs(query, key, value, sinks, kv_indices=indices)
    out, _ = attend(inputs, band, scaling, softcap, score_mod, mask, with_lse=False, recorded=recorded, dropout=dropout)
    return out.transpose(1, 2).contiguous(), None


def register_transformers() -> None:
    """After this, a model takes `attn_implementation="attncc"`."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register("attncc", _attend)
    AttentionMaskInterface.register("attncc", _make_mask)
