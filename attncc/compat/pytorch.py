"""PyTorch's `flex_attention` and `scaled_dot_product_attention`."""

from typing import Any

import torch
from torch.nn.attention.bias import CausalBias, CausalVariant
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask

from attncc.errors import LaunchError
from attncc.library.adapters.jagged import check_jagged
from attncc.library.api import attend
from attncc.library.checks import check_ranks, truth
from attncc.library.live_tiles import LiveTiles
from attncc.library.mods import dense
from attncc.library.mods.tape import MaskMod, ScoreMod
from attncc.library.planning.request import BLOCK, Inputs, require


def check_heads(query: torch.Tensor, key: torch.Tensor, enable_gqa: bool) -> None:
    if not truth("enable_gqa", enable_gqa) and query.shape[1] != key.shape[1]:
        message = f"the query has {query.shape[1]} heads and the key has {key.shape[1]}"
        raise LaunchError(message, way_out="pass enable_gqa=True")


def _listed(counts: torch.Tensor, indices: torch.Tensor, blocks: int) -> torch.Tensor:
    """A list of blocks as a table of booleans."""
    unused = torch.arange(indices.shape[3], device=indices.device) >= counts[..., None]
    table = indices.new_zeros((*counts.shape, blocks + 1), dtype=torch.bool)
    return table.scatter(3, indices.long().masked_fill(unused, blocks), True)


def _from_block_mask(mask: BlockMask, shape: tuple[int, ...]) -> LiveTiles | MaskMod:
    """As in compiled FlexAttention, a block that is not listed is hidden, and a full one is not masked."""
    lists = [mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices]
    if lists[2] is None:
        lists[2:] = torch.zeros_like(mask.kv_num_blocks), mask.kv_indices
    lists = [x[(None,) * (3 - mask.kv_num_blocks.ndim)] for x in lists]  # it may leave out the batch and the heads
    (rows, keys), (batch, heads, _) = mask.BLOCK_SIZE, lists[0].shape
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
    """`torch.nn.attention.flex_attention.flex_attention`, with no need for `torch.compile`.

    `kernel_options` only tune its kernels, or make promises that these do not need.
    """
    require(return_aux is None or isinstance(return_aux, AuxRequest), "`return_aux` must be an AuxRequest, or None")
    if return_aux is not None and return_aux.max_scores:
        way_out = "use the LSE, which exceeds a row's largest score by at most the log of its length"
        raise LaunchError("attncc does not support `max_scores`", way_out=way_out)
    if truth("return_lse", return_lse) and return_aux is not None:
        raise LaunchError("pass either `return_lse` or `return_aux`, not both")
    if block_mask is not None and not isinstance(block_mask, BlockMask):
        raise LaunchError(f"`block_mask` must be a BlockMask, not a {type(block_mask).__name__}")
    check_ranks("[batch, heads, length, dim]", query=query, key=key, value=value)
    check_heads(query, key, enable_gqa)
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


def _leading_sizes(*tensors: torch.Tensor) -> tuple[int, ...]:
    """Those before the heads, broadcast."""
    try:
        return tuple(torch.broadcast_shapes(*[x.shape[:-3] for x in tensors], (1,)))
    except RuntimeError:
        shapes = ", ".join([str(list(x.shape)) for x in tensors])
        raise LaunchError(f"the sizes before the heads do not broadcast: {shapes}") from None


def _from_top_left(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    return q_idx >= kv_idx


def _on_jagged(inputs: Inputs, dropout: float, is_causal: bool, scale: float | None, enable_gqa: bool) -> torch.Tensor:
    q, k, v = inputs[:3]
    check_ranks("[batch, heads, length, dim]", query=q, key=k, value=v)
    check_jagged(inputs)
    check_heads(q, k, enable_gqa)
    is_square = q.offsets() is k.offsets()
    band, mask_mod = (
        (None, 0 if is_causal and is_square else None),
        _from_top_left if is_causal and not is_square else None,
    )
    return attend(inputs, band, scale, None, None, mask_mod, with_lse=False, dropout=dropout)[0]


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
    if truth("is_causal", is_causal) and attn_mask is not None:
        raise LaunchError("pass either `attn_mask` or `is_causal`, not both")
    if not all([isinstance(x, torch.Tensor) and x.ndim >= 2 for x in (query, key, value)]):  # noqa: C419
        raise LaunchError("the query, the key and the value must be tensors of shape [..., length, dim]")
    if attn_mask is not None and not isinstance(attn_mask, torch.Tensor):
        raise LaunchError(f"`attn_mask` must be a tensor, not a {type(attn_mask).__name__}")
    if query.is_nested or key.is_nested or value.is_nested:
        require(attn_mask is None, "nested tensors cannot take `attn_mask`", "pass a `mask_mod` to attncc.attention")
        return _on_jagged(Inputs(query, key, value), dropout_p, is_causal, scale, enable_gqa)
    leading = _leading_sizes(query, key, value)
    q, k, v = [_as_batch(x, leading) for x in (query, key, value)]
    if q.shape[1] == 1:
        q = q.expand(-1, k.shape[1], -1, -1)
    check_heads(q, k, k.shape[1] == 1 or enable_gqa)

    after, mods = q.shape[2] - k.shape[2] if is_causal else None, (None, None)
    if isinstance(attn_mask, CausalBias):
        after = 0 if attn_mask.variant == CausalVariant.LOWER_RIGHT else q.shape[2] - k.shape[2]
    elif attn_mask is not None:
        table = _as_batch(attn_mask, leading) if len(leading) > 1 and attn_mask.ndim > 3 else attn_mask
        mods = dense.mods_for("attn_mask", table, (*q.shape[:3], k.shape[2]))
    out, _ = attend(Inputs(q, k, v), (None, after), scale, None, *mods, with_lse=False, dropout=dropout_p)
    return out.view((*leading, *out.shape[1:])[-max(query.ndim, key.ndim, value.ndim) :])
