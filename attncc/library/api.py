"""The element level: attention whose masks and biases are ordinary functions."""

import operator
from dataclasses import dataclass
from typing import Any, Literal

import torch

from attncc.errors import LaunchError, ModError
from attncc.library.mods.record import explain_error, mask_facts, record
from attncc.library.mods.tape import MaskMod, ScoreMod
from attncc.library.planning.request import BLOCK, AttentionOptions, Inputs, Recorded, Request
from attncc.library.planning.specs import cdiv
from attncc.library.running.blocks import lists_of
from attncc.library.torch_ops import fp8_ops, ops, shortcut

_FLOAT_OR_NONE = (float, type(None))


@dataclass(frozen=True, eq=False)
class LiveTiles:
    """A mask, with the tiles in which it keeps anything. Pass it as `mask_mod` to as many layers as share the mask."""

    mask_mod: MaskMod | None
    sizes: tuple[int | None, int | None, int, int]
    """The batch, the heads and the two lengths that it holds for. None stands for any number."""
    lists: list[torch.Tensor]
    block: tuple[int, int] = (BLOCK, BLOCK)
    searched: bool = True
    """False if the lists are given, and say more than the mask does."""
    serves_groups: bool = False
    """Whether a head of the lists may stand for several neighbouring heads."""

    @staticmethod
    def from_blocks(
        blocks: torch.Tensor,
        q_len: int,
        kv_len: int,
        block_size: int | tuple[int, int] = BLOCK,
        mask_mod: MaskMod | None = None,
    ) -> "LiveTiles":
        """Keep the blocks of keys that are listed for each block of queries, and in them what any `mask_mod` keeps.

        `blocks` is [batch, heads, blocks of queries, count], with -1 for no block. Its batch may be 1, and its heads
        any divisor of those of q. `block_size` is a multiple of 128, or a pair for the queries and the keys.
        """
        check_ranks("[batch, heads, blocks of queries, count]", blocks=blocks)
        sides = block_size if isinstance(block_size, tuple) else (block_size, block_size)
        if len(sides) != 2 or any([_whole("block_size", side, 1) % BLOCK for side in sides]):  # noqa: C419
            way_out = "list the keys of smaller blocks in `kv_indices`"
            raise LaunchError(f"`block_size` must be a multiple of {BLOCK}, or two, not {block_size}", way_out=way_out)
        if blocks.dtype not in (torch.int32, torch.int64):
            raise LaunchError(f"`blocks` must hold int32 or int64, not {blocks.dtype}")
        (rows, keys), (batch, heads, listed, _) = sides, blocks.shape
        if listed != (wanted := cdiv(_whole("q_len", q_len, 0), rows)):
            raise LaunchError(f"{q_len} queries make {wanted} block(s) of {rows}, but `blocks` has lists for {listed}")
        lists = lists_of(blocks, cdiv(_whole("kv_len", kv_len, 0), keys), are_whole=mask_mod is None)
        sizes = None if batch == 1 else batch, heads, q_len, kv_len
        return LiveTiles(mask_mod, sizes, list(lists[:4]), (rows, keys), searched=False, serves_groups=True)

    def check(self, sizes: tuple[int, ...]) -> None:
        for axis, (own, size) in enumerate(zip(self.sizes, sizes, strict=True)):
            divides = self.serves_groups and axis == 1 and own and size % own == 0
            if own is not None and own != size and not divides:
                raise LaunchError(f"the mask is for a batch, heads and lengths of {self.sizes}, not {sizes}")


_NO_MODS = Recorded("", [], [], [])


def live_tiles(
    mask_mod: MaskMod, batch: int, heads: int, q_len: int, kv_len: int, device: torch.device | str
) -> LiveTiles:
    """Search a mask once. A call that finds the mask or its tensors changed searches again."""
    for name, size in dict(batch=batch, heads=heads, q_len=q_len, kv_len=kv_len).items():
        _whole(name, size, 0)
    device = torch.empty(0, device=device).device
    try:
        tape = record(None, mask_mod, device)
        by_batch, by_head, _ = mask_facts(tape)
    except ModError as error:
        raise explain_error(error, None, mask_mod, device) from None
    batch_size, head_count = batch if by_batch else None, heads if by_head else None
    sizes = [batch if by_batch else 1, heads if by_head else 1, q_len, kv_len]
    lists = ops.live_tiles(tape.tensors, tape.integers, tape.floats, tape.text, sizes, device)
    return LiveTiles(mask_mod, (batch_size, head_count, q_len, kv_len), lists)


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
    splits = None if splits is None else _whole("splits", splits, 1)
    inputs = Inputs(q, k, v, sinks, kv_lengths, page_table, kv_indices=kv_indices)
    scales = (q_scale, k_scale, v_scale)
    band, fp8_scales = band_of(causal, window), scales if fp8_ops.is_wanted(precision, inputs, scales) else None
    check_softmax(softmax, return_lse, sinks, fp8=fp8_scales is not None)
    outputs = attend(
        inputs, band, scale, softcap, score_mod, mask_mod, splits, deterministic, fp8_scales, softmax, return_lse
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
    out, lse = attend(inputs, band, scale, softcap, *mods, None, deterministic, fp8_scales, softmax, return_lse)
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


def check_ranks(layout: str, **tensors: object) -> None:
    rank = layout.count(",") + 1
    for name, x in tensors.items():
        if not isinstance(x, torch.Tensor) or x.ndim != rank:
            found = f"one of shape {list(x.shape)}" if isinstance(x, torch.Tensor) else f"a {type(x).__name__}"
            raise LaunchError(f"`{name}` must be a tensor of shape {layout}, not {found}")


def check_softmax(softmax: bool, return_lse: bool, sinks: torch.Tensor | None, fp8: bool = False) -> None:
    """Refuse the options that need a softmax, if there is none."""
    if softmax not in (False, True):
        raise LaunchError(f"`softmax` must be True or False, not {softmax!r}")
    if softmax:
        return
    if return_lse:
        message = "`return_lse` asks for the log of the softmax's denominator, and with `softmax=False` there is none"
        raise LaunchError(message, way_out="leave it out: outputs over separate sets of keys just add up")
    if sinks is not None:
        message = "`sinks` add to the softmax's denominator, and with `softmax=False` there is none"
        raise LaunchError(message, way_out="leave them out, or add a bias for each head in `score_mod`")
    if fp8:
        message = "FP8 attention needs the softmax to keep its weights within 8 bits, so it cannot take `softmax=False`"
        raise LaunchError(message, way_out="pass bfloat16 or float16 inputs, with no `precision` and no FP8 scales")


def _whole(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(type(value), "__index__") or value < least:
        raise LaunchError(f"`{name}` must be an integer of at least {least}, not {value!r}")
    return value if isinstance(value, (int, torch.SymInt)) else operator.index(value)  # pyright: ignore[reportReturnType]


def _check_number(name: str, value: object) -> None:
    if value is not None and not isinstance(value, (int, float, torch.SymFloat)):
        raise LaunchError(f"`{name}` must be a Python number, not a {type(value).__name__}")


def band_of(causal: bool, window: int | None) -> tuple[int | None, int | None]:
    if causal not in (False, True):
        raise LaunchError(f"`causal` must be True or False, not {causal!r}")
    return (None, 0 if causal else None) if window is None else (_whole("window", window, 1) - 1, 0)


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
) -> Request:
    """`band` is how many keys a query sees before and after its own position. Mods that are `recorded` are not run."""
    for x in inputs:
        if x is not None and not isinstance(x, torch.Tensor):
            name = next(name for name, given in inputs._asdict().items() if given is x)
            raise LaunchError(f"`{name}` must be a tensor, not a {type(x).__name__}")
    if inputs.page_table is not None:
        check_ranks("[batch, pages]", page_table=inputs.page_table)
    _check_number("scale", scale)
    _check_number("softcap", softcap)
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
    options = AttentionOptions(tape, scale, softcap, *band, splits, *block, searched, bool(softmax))
    return Request(inputs, options, lists, captured, integers, floats)


def _may_take_shortcut(inputs: Inputs, scale: object, softcap: object, mask_mod: object) -> bool:
    """Whether a call has no lists and no inputs but q, k and v, and leaves `make_request` nothing to refuse."""
    _, _, _, sinks, kv_lengths, page_table, q_offsets, _, kv_indices = inputs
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
) -> tuple[torch.Tensor, Any]:
    """The output, and the LSE or None."""
    if deterministic not in (False, True):
        raise LaunchError(f"`deterministic` must be True or False, not {deterministic!r}")
    if recorded is None and score_mod is None and mask_mod is None:
        recorded = _NO_MODS
    try:
        is_plain = fp8_scales is None and not with_lse
        if is_plain and recorded is not None and _may_take_shortcut(inputs, scale, softcap, mask_mod):
            inputs, (before, after) = _autocast(inputs), band
            options = AttentionOptions(
                recorded.tape, scale, softcap, before, after, splits, BLOCK, BLOCK, False, bool(softmax)
            )
            if (out := shortcut.attention(inputs, options, recorded, bool(deterministic))) is not None:
                return out, None
        request = make_request(inputs, band, scale, softcap, score_mod, mask_mod, splits, softmax, recorded)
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
