"""PyTorch's `flex_attention` and `scaled_dot_product_attention`."""

from typing import Any

import torch
from torch.nn.attention.bias import CausalBias, CausalVariant
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask

from attncc.errors import LaunchError
from attncc.library.api import LiveTiles, attend, check_ranks
from attncc.library.mods import dense
from attncc.library.mods.tape import MaskMod, ScoreMod
from attncc.library.planning.request import BLOCK, Inputs, refuse


def _check_heads(query: torch.Tensor, key: torch.Tensor, enable_gqa: bool) -> None:
    if not enable_gqa and query.shape[1] != key.shape[1]:
        message = f"the query has {query.shape[1]} heads and the key has {key.shape[1]}"
        raise LaunchError(message, way_out="pass enable_gqa=True")


def _listed(counts: torch.Tensor, indices: torch.Tensor, blocks: int) -> torch.Tensor:
    """A list of blocks as a table of booleans."""
    unused = torch.arange(indices.shape[3], device=indices.device) >= counts[..., None]
    table = indices.new_zeros((*counts.shape, blocks + 1), dtype=torch.bool)
    return table.scatter(3, indices.long().masked_fill(unused, blocks), True)


def _from_block_mask(mask: BlockMask, shape: tuple[int, ...]) -> LiveTiles | MaskMod:
    """As in compiled FlexAttention, a block that is not listed is hidden, and a full one is not masked."""
    (rows, keys), (batch, heads, _) = mask.BLOCK_SIZE, mask.kv_num_blocks.shape
    lists = [mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices]
    if lists[2] is None:
        lists[2:] = torch.zeros_like(mask.kv_num_blocks), mask.kv_indices
    sizes = (None if batch == 1 else batch, None if heads == 1 else heads, *mask.seq_lengths)
    tiles = LiveTiles(
        mask.mask_mod, sizes, [x.to(torch.int32).contiguous() for x in lists], (rows, keys), searched=False
    )
    tiles.check(shape)
    if rows % BLOCK == 0 and keys % BLOCK == 0:
        return tiles

    cut, whole = [_listed(tiles.lists[i], tiles.lists[i + 1], (shape[3] + keys - 1) // keys) for i in (0, 2)]
    is_cut, is_whole = [dense.reader("block_mask", x, (*shape[:2], *x.shape[2:])) for x in (cut, whole)]

    def mask_mod(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        block = b, h, q_idx // rows, kv_idx // keys
        return is_whole(*block) | (is_cut(*block) & mask.mask_mod(b, h, q_idx, kv_idx))

    return mask_mod


def flex_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: dict[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """`torch.nn.attention.flex_attention.flex_attention`, with no need for `torch.compile`."""
    refuse(kernel_options=bool(kernel_options), max_scores=return_aux is not None and return_aux.max_scores)
    if return_lse and return_aux is not None:
        raise LaunchError("pass either `return_lse` or `return_aux`, not both")
    if block_mask is not None and not isinstance(block_mask, BlockMask):
        raise LaunchError(f"`block_mask` must be a BlockMask, not a {type(block_mask).__name__}")
    check_ranks("[batch, heads, length, dim]", query=query, key=key, value=value)
    _check_heads(query, key, enable_gqa)
    key, value = [x.expand(query.shape[0], -1, -1, -1) if x.shape[0] == 1 else x for x in (key, value)]
    mask = None if block_mask is None else _from_block_mask(block_mask, (*query.shape[:3], key.shape[2]))
    with_lse = return_lse or return_aux is not None
    out, lse = attend(Inputs(query, key, value), (None, None), scale, None, score_mod, mask, with_lse=with_lse)
    if return_aux is not None:
        return out, AuxOutput(lse if return_aux.lse else None, None)
    return (out, lse) if return_lse else out


def _as_batch(x: torch.Tensor, leading: tuple[int, ...]) -> torch.Tensor:
    """Broadcast the dimensions before the heads, and make them one."""
    x = x[(None,) * (3 - x.ndim)]
    return x.expand(*leading, *x.shape[-3:]).flatten(0, len(leading) - 1)


def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, whose `is_causal` puts the first query at the first key."""
    refuse(dropout_p=dropout_p != 0)
    if is_causal and attn_mask is not None:
        raise LaunchError("pass either `attn_mask` or `is_causal`, not both")
    if min(query.ndim, key.ndim, value.ndim) < 2:
        raise LaunchError("the query, the key and the value must have the shape [..., length, dim]")
    leading = tuple(torch.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3], (1,)))
    q, k, v = [_as_batch(x, leading) for x in (query, key, value)]
    if q.shape[1] == 1:
        q = q.expand(-1, k.shape[1], -1, -1)
    _check_heads(q, k, enable_gqa or k.shape[1] == 1)

    after, mods = q.shape[2] - k.shape[2] if is_causal else None, (None, None)
    if isinstance(attn_mask, CausalBias):
        after = 0 if attn_mask.variant == CausalVariant.LOWER_RIGHT else q.shape[2] - k.shape[2]
    elif attn_mask is not None:
        table = _as_batch(attn_mask, leading) if len(leading) > 1 and attn_mask.ndim > 3 else attn_mask
        mods = dense.mods_for("attn_mask", table, (*q.shape[:3], k.shape[2]))
    out, _ = attend(Inputs(q, k, v), (None, after), scale, None, *mods, with_lse=False)
    return out.view((*leading, *out.shape[1:])[-max(query.ndim, key.ndim, value.ndim) :])
