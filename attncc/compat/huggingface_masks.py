"""The masks of transformers' models, as mods. No dense mask is built unless a layer reads it itself."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from attncc.errors import LaunchError, ModError
from attncc.library.live_tiles import LiveTiles, live_tiles
from attncc.library.mods.record import explain_error, mask_facts, record
from attncc.library.mods.tape import MaskMod
from attncc.library.planning.decoding import DECODE_ROWS
from attncc.library.planning.request import Recorded
from attncc.library.torch_ops.watchers import is_traced

EAGER = 'load the model with attn_implementation="eager" for this'

_SMALL_MASK = 2**24
"""Each layer searches a mask of no more scores for itself. Checking a shared search would take the host longer."""


@dataclass(frozen=True)
class ModelMask:
    """What a model hands from its mask function to its layers. `generate` takes it for a 4-D mask that is ready."""

    mask_mod: MaskMod | LiveTiles
    shape: tuple[int, int, int, int]
    diagonal: int | None = None
    """If the mask is only causal, the last key that the first query sees. A band then serves for it."""
    recorded: Recorded | None = None
    """Otherwise the layers share one run of the mod, as they would share a dense mask."""
    device: torch.device | None = None
    dtype: torch.dtype = torch.float32
    ndim: int = 4

    def dense(self) -> torch.Tensor:
        """What eager attention would add to its scores. A layer gets this if it treats the mask as a tensor."""
        mask_mod = self.mask_mod.mask_mod if isinstance(self.mask_mod, LiveTiles) else self.mask_mod
        assert mask_mod is not None
        places = torch.meshgrid(*(torch.arange(size, device=self.device) for size in self.shape), indexing="ij")
        return torch.where(mask_mod(*places), places[0].new_zeros((), dtype=self.dtype), torch.finfo(self.dtype).min)

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self.dense()[index]

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], _: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs or {}))
        return func(*args, **kwargs)


@torch.compiler.assume_constant_result
def _check_model(config_module: str, name: str) -> None:
    """transformers lets any model be loaded with any attention, though older ones then still use their own."""
    module = sys.modules.get(modeling := config_module.replace(".configuration_", ".modeling_"))
    if config_module.startswith("transformers.") and module and not hasattr(module, "ALL_ATTENTION_FUNCTIONS"):
        models = [x for x in vars(module).values() if isinstance(x, type) and x.__module__ == modeling]
        if not all(x._can_set_attn_implementation() for x in models if hasattr(x, "_can_set_attn_implementation")):
            message = f"`{name}` models have attention of their own, which transformers cannot replace with attncc's"
            raise LaunchError(message, way_out=EAGER)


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


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int | torch.Tensor = 0,
    mask_function: Any = None,
    attention_mask: torch.Tensor | ModelMask | None = None,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    config: Any = None,
    **hints: Any,
) -> ModelMask:
    if isinstance(attention_mask, ModelMask):
        return attention_mask
    if config is not None:
        _check_model(type(config).__module__, config.model_type)
    # A static cache advances its offset in place, before the layer attends.
    q_offset, kv_offset = [x.clone() if isinstance(x, torch.Tensor) else x for x in (q_offset, kv_offset)]
    padding = None if attention_mask is None else _for_whole_batch(attention_mask, batch_size)

    def mask_mod(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        position = kv_idx + kv_offset
        keep = mask_function(b, h, q_idx + q_offset, position)
        # A static cache has more slots than the mask has columns.
        return keep if padding is None else keep & (position < padding.shape[1]) & padding[b, position]

    shape = batch_size, 1, q_length, kv_length
    device = torch.empty(0, device=device).device  # with its index, as the layers' tensors have it
    if (diagonal := _causal_diagonal(mask_function, padding, q_offset, kv_offset, kv_length)) is not None:
        return ModelMask(mask_mod, shape, diagonal, device=device, dtype=dtype)
    mask = mask_mod
    try:
        tape = record(None, mask_mod, device)
        if q_length > DECODE_ROWS and (torch.compiler.is_compiling() or math.prod(shape) > _SMALL_MASK):
            _, by_head, reads_tensors = mask_facts(tape)
            if reads_tensors and not by_head:
                mask = live_tiles(mask_mod, batch_size, 1, q_length, kv_length, device)
    except ModError as error:
        raise explain_error(error, None, mask_mod, device) from None
    return ModelMask(mask, shape, recorded=Recorded.of(tape), device=device, dtype=dtype)
