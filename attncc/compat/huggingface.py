"""attncc as an attention implementation of Hugging Face transformers."""

import functools
from typing import Any

import torch

from attncc.compat.huggingface_masks import EAGER, ModelMask, make_mask
from attncc.errors import LaunchError
from attncc.library.api import attend
from attncc.library.checks import band_of
from attncc.library.live_tiles import LiveTiles
from attncc.library.mods import dense
from attncc.library.mods.record import record
from attncc.library.mods.tape import MaskMod, ScoreMod
from attncc.library.planning.decoding import DECODE_ROWS
from attncc.library.planning.request import BLOCK, Inputs, Recorded, require
from attncc.library.planning.specs import cdiv

_UNSUPPORTED = {
    **dict.fromkeys(("output_attentions", "block_indices", "head_mask"), EAGER),
    "cache": "upgrade transformers to 5.27 or later, or batch the prompts with padding and call `generate`",
}
"""Arguments that would change the result, with a way out for each."""

_PAGED = "with a paged cache, attncc takes no mask, position bias or chosen keys from the model"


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
    attention_mask: ModelMask | torch.Tensor | None,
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
    if isinstance(attention_mask, ModelMask) and attention_mask.diagonal is not None:
        band = None, attention_mask.diagonal - (shape[3] - shape[2])
    elif isinstance(attention_mask, ModelMask):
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
    packed = {}
    if kwargs.get("read_index") is not None:  # a paged cache has gathered each sequence's keys
        require(attention_mask is None and score_mod is None and indices is None, _PAGED, "call `generate`")
        packed = dict(q_offsets=kwargs["cu_seq_lens_q"], kv_offsets=kwargs["cu_seq_lens_k"])
    elif kwargs.get("cu_seq_lens_q") is not None:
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
    if mask is not None and isinstance(attention_mask, ModelMask) and attention_mask.device != query.device:
        mask = mask.mask_mod if isinstance(mask, LiveTiles) else mask
        recorded = _moved(score_mod, mask, query.device)
    inputs = Inputs(query, key, value, sinks, kv_indices=indices, **packed)
    out, _ = attend(inputs, band, scaling, softcap, score_mod, mask, with_lse=False, recorded=recorded, dropout=dropout)
    return out.transpose(1, 2).contiguous(), None


@functools.cache
def _allow_continuous_batching() -> None:
    """transformers keeps a list of the implementations that its paged cache works with, and no way to add to it."""
    from transformers.generation import continuous_batching

    manager: Any = continuous_batching.ContinuousBatchingManager
    switch = getattr(manager, "switch_to_cb_friendly_attn", None)

    def keep_attncc(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if switch and model.config._attn_implementation != "attncc":
            switch(self, model, *args, **kwargs)

    manager.switch_to_cb_friendly_attn = keep_attncc


def register_transformers() -> None:
    """After this, a model takes `attn_implementation="attncc"`."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register("attncc", _attend)
    AttentionMaskInterface.register("attncc", make_mask)
    _allow_continuous_batching()
