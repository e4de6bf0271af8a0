"""The element level: attention whose masks and biases are ordinary functions."""

from typing import Any, Literal

import torch

from attncc.errors import LaunchError, ModError
from attncc.library.adapters import adapter_for
from attncc.library.adapters.common import Mods
from attncc.library.checks import band_of, check_dropout, check_flag, check_number, check_ranks, check_softmax, whole
from attncc.library.live_tiles import LiveTiles
from attncc.library.mods.record import explain_error, record
from attncc.library.mods.tape import MaskMod, ScoreMod
from attncc.library.planning.request import BLOCK, AttentionOptions, Inputs, Recorded, Request
from attncc.library.torch_ops import fp8_ops, ops, shortcut
from attncc.library.torch_ops.seeds import new_seed

_FLOAT_OR_NONE = (float, type(None))
_NO_MODS = Recorded("", [], [], [])


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | LiveTiles | None = None,
    softmax: bool = True,
    dropout: float = 0.0,
    return_lse: bool = False,
    kv_lengths: torch.Tensor | None = None,
    page_table: torch.Tensor | None = None,
    kv_indices: torch.Tensor | None = None,
    splits: int | None = None,
    deterministic: bool = False,
    precision: Literal["fp8"] | None = None,
    q_scale: torch.Tensor | float | None = None,
    k_scale: torch.Tensor | float | None = None,
    v_scale: torch.Tensor | float | None = None,
) -> Any:
    """Softmax attention on [batch, heads, length, dim] tensors. Returns the output, and with `return_lse` the LSE too.

    A score is `q . k * scale`, then `softcap * tanh(score / softcap)`, then `score_mod` of that. `causal` and `window`
    put the last query at the last key, and a query's window is its own key and the `window - 1` before it. `sinks`
    holds one more score for each head, which has no value. A row with no key gives 0.

    With `softmax=False` the scores themselves are the weights, and a hidden key's is 0. So `score_mod` can make sigmoid
    or ReLU attention. There is then no LSE, and neither `sinks` nor FP8.

    `dropout` is the chance that a weight is set to 0. The others grow to keep the mean. PyTorch's generator seeds it.

    For a KV cache, `kv_lengths` says how many keys each sequence has. With `page_table`, of shape [batch, pages],
    k and v are pools of shape [pages, heads, page size, dim]. `splits` overrides how many programs share a row's keys.
    If v is a view of k's first columns, as in latent attention, the cache is read once.

    `kv_indices`, of shape [batch, heads of k, queries, count], lists the only keys that each query sees. -1 is no key.

    Gradients reach q, k, v, `sinks` and the tensors that `score_mod` reads. With `deterministic`, those of q, k and v
    are the same in every run, and take longer.

    `precision="fp8"` quantises the inputs and multiplies in FP8, with no gradient. An input that is float8_e4m3fn
    already stands for itself times its scale: a number, or one per [batch, heads] or [batch, heads, 128 rows].
    """
    if not (type(q) is type(k) is type(v) is torch.Tensor and q.ndim == k.ndim == v.ndim == 4):
        check_ranks("[batch, heads, length, dim]", q=q, k=k, v=v)
    splits = None if splits is None else whole("splits", splits, 1)
    inputs = Inputs(q, k, v, sinks, kv_lengths, page_table, kv_indices=kv_indices)
    scales = (q_scale, k_scale, v_scale)
    band, fp8_scales = band_of(causal, window), scales if fp8_ops.is_wanted(precision, inputs, scales) else None
    check_softmax(softmax, return_lse, sinks, fp8=fp8_scales is not None)
    mods = score_mod, mask_mod
    outputs = attend(
        inputs, band, scale, softcap, *mods, splits, deterministic, fp8_scales, softmax, return_lse, dropout=dropout
    )
    return outputs if return_lse else outputs[0]


def packed_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    q_offsets: torch.Tensor,
    kv_offsets: torch.Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    softmax: bool = True,
    dropout: float = 0.0,
    return_lse: bool = False,
    page_table: torch.Tensor | None = None,
    deterministic: bool = False,
    precision: Literal["fp8"] | None = None,
    q_scale: torch.Tensor | float | None = None,
    k_scale: torch.Tensor | float | None = None,
    v_scale: torch.Tensor | float | None = None,
) -> Any:
    """`attention` on sequences that lie end to end in [tokens, heads, dim] tensors. The LSE is [heads, tokens].

    Sequence b has the queries from `q_offsets[b]` up to `q_offsets[b + 1]`, and likewise its keys. The mods' indices
    count from its start. With `page_table`, k and v are pools, and `kv_offsets` gives only the lengths. The
    scale of an FP8 input is a number, or one per [sequences, heads].
    """
    inputs = packed_inputs(q, k, v, q_offsets, q_offsets if kv_offsets is None else kv_offsets, page_table, sinks)
    scales = (q_scale, k_scale, v_scale)
    band, fp8_scales = band_of(causal, window), scales if fp8_ops.is_wanted(precision, inputs, scales) else None
    check_softmax(softmax, return_lse, sinks, fp8=fp8_scales is not None)
    mods = score_mod, mask_mod
    out, lse = attend(
        inputs, band, scale, softcap, *mods, None, deterministic, fp8_scales, softmax, return_lse, dropout=dropout
    )
    return (out[0].transpose(0, 1), lse[0]) if return_lse else out[0].transpose(0, 1)


def packed_inputs(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    q_offsets: torch.Tensor,
    kv_offsets: torch.Tensor,
    page_table: torch.Tensor | None,
    sinks: torch.Tensor | None,
) -> Inputs:
    check_ranks("[tokens, heads, dim]", q=q)
    check_ranks("[sequences + 1]", q_offsets=q_offsets, kv_offsets=kv_offsets)
    check_ranks("[tokens, heads, dim]" if page_table is None else "[pages, heads, page size, dim]", k=k, v=v)
    q, k, v = [x.transpose(0, 1)[None] if x.ndim == 3 else x for x in (q, k, v)]
    return Inputs(q, k, v, sinks, None, page_table, q_offsets, kv_offsets)


def _autocast(inputs: Inputs) -> Inputs:
    if not torch.is_autocast_enabled(kind := "cuda" if inputs.q.is_cuda else "cpu"):
        return inputs
    q, k, v = [x if x.element_size() == 1 else x.to(torch.get_autocast_dtype(kind)) for x in inputs[:3]]
    return Inputs(q, k, v, *inputs[3:])


def make_request(
    inputs: Inputs,
    band: tuple[int | None, int | None],
    scale: float | None,
    softcap: float | None,
    score_mod: ScoreMod | None,
    mask_mod: MaskMod | LiveTiles | None,
    splits: int | None = None,
    softmax: bool = True,
    recorded: Recorded | None = None,
    dropout: float = 0.0,
) -> Request:
    """`band` is how many keys a query sees before and after its own position. Mods that are `recorded` are not run."""
    for x in inputs:
        if x is not None and not isinstance(x, torch.Tensor):
            name = next(name for name, given in inputs._asdict().items() if given is x)
            raise LaunchError(f"`{name}` must be a tensor, not a {type(x).__name__}")
    if inputs.page_table is not None:
        check_ranks("[batch, pages]", page_table=inputs.page_table)
    check_number("scale", scale)
    check_number("softcap", softcap)
    lists, block, searched = [], (BLOCK, BLOCK), False
    inputs = _autocast(inputs)
    if isinstance(mask_mod, LiveTiles):
        if inputs.kv_indices is not None:
            raise LaunchError("`kv_indices` and live tiles both list the keys", way_out="pass the `mask_mod` itself")
        if inputs.q_offsets is not None:
            raise LaunchError("live tiles are for batches that are not packed", way_out="pass the `mask_mod` itself")
        pages = 1 if inputs.page_table is None else inputs.page_table.shape[-1]
        mask_mod.check((*inputs.q.shape[:3], inputs.k.shape[2] * pages))
        lists, block, searched, mask_mod = mask_mod.lists, mask_mod.block, mask_mod.searched, mask_mod.mask_mod
    if recorded is None:
        recorded = Recorded.of(record(score_mod, mask_mod, inputs.q.device))
    tape, captured, integers, floats = recorded
    options = AttentionOptions(tape, scale, softcap, *band, splits, *block, searched, bool(softmax), float(dropout))
    return Request(inputs, options, lists, captured, integers, floats)


def _may_take_shortcut(inputs: Inputs, scale: object, softcap: object, mask_mod: object) -> bool:
    """Whether a call has no lists and no inputs but q, k and v, and leaves `make_request` nothing to refuse."""
    _, _, _, sinks, kv_lengths, page_table, q_offsets, _, kv_indices, _ = inputs
    if not (sinks is None and kv_lengths is None and page_table is None and q_offsets is None and kv_indices is None):
        return False
    return type(scale) in _FLOAT_OR_NONE and type(softcap) in _FLOAT_OR_NONE and not isinstance(mask_mod, LiveTiles)


def attend(
    inputs: Inputs,
    band: tuple[int | None, int | None],
    scale: float | None,
    softcap: float | None,
    score_mod: ScoreMod | None,
    mask_mod: MaskMod | LiveTiles | None,
    splits: int | None = None,
    deterministic: bool = False,
    fp8_scales: tuple[fp8_ops.Scale, ...] | None = None,
    softmax: bool = True,
    with_lse: bool = True,
    recorded: Recorded | None = None,
    dropout: float = 0.0,
) -> tuple[torch.Tensor, Any]:
    """The output, and the LSE or None. Dropout draws a seed, unless the inputs have one."""
    check_flag("deterministic", deterministic)
    if type(dropout) is not float or dropout != 0:
        check_dropout(dropout, fp8_scales is not None)
        if dropout and inputs.seed is None:
            inputs = inputs._replace(seed=new_seed(inputs.q.device))
    if (adapt := adapter_for(inputs)) is not None:
        scale = inputs.q.size(3) ** -0.5 if scale is None else scale
        others = splits, deterministic, fp8_scales, softmax, with_lse

        def again(inputs: Inputs, mods: Mods) -> tuple[torch.Tensor, Any]:
            return attend(inputs, band, scale, softcap, mods.score_mod, mods.mask_mod, *others, mods.recorded, dropout)

        return adapt(again, inputs, Mods(score_mod, mask_mod, recorded))
    if recorded is None and score_mod is None and mask_mod is None:
        recorded = _NO_MODS
    try:
        is_plain = fp8_scales is None and not with_lse and not dropout
        if is_plain and recorded is not None and _may_take_shortcut(inputs, scale, softcap, mask_mod):
            inputs, (before, after) = _autocast(inputs), band
            options = AttentionOptions(
                recorded.tape, scale, softcap, before, after, splits, BLOCK, BLOCK, False, bool(softmax)
            )
            if (out := shortcut.attention(inputs, options, recorded, bool(deterministic))) is not None:
                return out, None
        request = make_request(inputs, band, scale, softcap, score_mod, mask_mod, splits, softmax, recorded, dropout)
        if fp8_scales is None:
            outputs = ops.attention(request, bool(deterministic), bool(with_lse))
        elif inputs.kv_indices is not None:
            way_out = "pass bfloat16 or float16 inputs, with no `precision` and no FP8 scales"
            raise LaunchError(
                "FP8 attention scales whole blocks of keys, so it cannot take `kv_indices`", way_out=way_out
            )
        else:
            outputs = fp8_ops.attention(request, fp8_scales, bool(with_lse))
        return outputs[0], outputs[1] if with_lse else None
    except ModError as error:
        mask = mask_mod.mask_mod if isinstance(mask_mod, LiveTiles) else mask_mod
        raise explain_error(error, score_mod, mask, inputs.q.device) from None
