"""`context_parallel_attention`: deal the tokens out, go round the ring, and collect the results."""

from __future__ import annotations  # some builds of PyTorch lack the types of `torch.distributed`

import zlib
from typing import Any

import torch
import torch.distributed as dist

from attncc.errors import LaunchError
from attncc.library.api import make_request, packed_inputs
from attncc.library.checks import band_of, check_ranks, check_softmax
from attncc.library.context_parallel.layouts import Meeting, Shards, Stripes, stripes_for
from attncc.library.context_parallel.ring import Ring, around
from attncc.library.mods.tape import MaskMod, ScoreMod
from attncc.library.planning.request import Inputs, Request, require


def _gathered(numbers: Any, device: torch.device, group: dist.ProcessGroup | None) -> torch.Tensor:
    own = torch.tensor(numbers, device=device)
    gathered = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(gathered, own, group)
    return torch.stack(gathered).cpu()


def _are_alike(request: Request, group: dist.ProcessGroup | None) -> bool:
    """Whether the ranks' calls differ only in q, k and v. Otherwise one rank cannot attend for another's queries."""
    device, tensors = request.inputs.q.device, [x for x in request.tensors[3:] if x is not None]
    form = request.options, request.numbers, [(x.shape, x.dtype, x.requires_grad) for x in tensors]
    if len(_gathered([zlib.crc32(repr(form).encode())], device, group).unique()) > 1:
        return False
    if not tensors:
        return True
    own = torch.cat([x.detach().to(device).contiguous().view(-1).view(torch.uint8) for x in tensors])
    dist.broadcast(first := own.clone(), group=group, group_src=0)
    return bool(_gathered([torch.equal(own, first)], device, group).all())


def _shards(inputs: Inputs, group: dist.ProcessGroup | None) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The lengths of every rank's queries and keys. If the shapes do not fit together, every rank raises."""
    shapes = _gathered([x.shape for x in inputs[:3]], inputs.q.device, group)
    others = shapes[..., [0, 1, 3]]
    fit = (others == others[0]).all() and (shapes[:, 1, 2] == shapes[:, 2, 2]).all()
    require(fit, f"the ranks' shards may differ only in length, but q, k and v have the shapes {shapes.tolist()}")
    return tuple(shapes[:, 0, 2].tolist()), tuple(shapes[:, 1, 2].tolist())


def _stripes(name: str, shards: tuple[int, ...], offsets: Any, rank: int, device: torch.device) -> Stripes:
    if offsets is not None:
        require(offsets.dtype in (torch.int32, torch.int64), f"`{name}` must hold int32 or int64, not {offsets.dtype}")
        offsets = offsets.tolist()
        spans = offsets[:1] == [0] and offsets[-1] == sum(shards) and offsets == sorted(offsets)
        message = f"`{name}` must rise from 0 to the {sum(shards)} tokens of all the ranks together: {offsets}"
        require(spans, message, "give every rank the offsets of the whole batch, with any padding as a last sequence")
    return stripes_for(shards, offsets and tuple(offsets), rank, device)


def context_parallel_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    q_offsets: torch.Tensor | None = None,
    kv_offsets: torch.Tensor | None = None,
    *,
    group: dist.ProcessGroup | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    softmax: bool = True,
    return_lse: bool = False,
    deterministic: bool = False,
) -> Any:
    """`attention` for this rank's queries, where the ranks of `group` hold consecutive shards of the sequence.

    With `q_offsets`, it is `packed_attention`. The shards are then of all the tokens, and the offsets span them all.

    Mods, `causal` and `window` see positions in the whole sequence. Every rank must make the call, and run its
    backward pass. The gradients of `sinks` and of captured tensors are this rank's share: sum them over the ranks.
    """
    if not dist.is_available() or not dist.is_initialized():
        raise LaunchError("there is no process group", way_out="call torch.distributed.init_process_group first")
    if is_packed := q_offsets is not None:
        inputs = packed_inputs(q, k, v, q_offsets, q_offsets if kv_offsets is None else kv_offsets, None, sinks)
    else:
        require(kv_offsets is None, "`kv_offsets` are for a packed batch", "pass `q_offsets` too")
        check_ranks("[batch, heads, length, dim]", q=q, k=k, v=v)
        inputs = Inputs(q, k, v, sinks)
    check_softmax(softmax, return_lse, sinks)
    require(mask_mod is None or callable(mask_mod), "`mask_mod` must be a function: live tiles cannot be shared out")
    band, rank, (q_shards, kv_shards) = band_of(causal, window), dist.get_rank(group), _shards(inputs, group)
    may_be_uneven = is_packed or band != (None, None) or mask_mod is not None
    if may_be_uneven and _are_alike(make_request(inputs, band, scale, softcap, score_mod, mask_mod), group):
        queries = _stripes("q_offsets", q_shards, inputs.q_offsets, rank, q.device)
        keys = _stripes("kv_offsets", kv_shards, inputs.kv_offsets, rank, q.device)
    else:
        way_out = "give them the same offsets, options and sinks, and mods that capture the same tensors and numbers"
        require(not is_packed, "the ranks take a packed batch only if they differ in nothing but q, k and v", way_out)
        queries, keys = Shards(list(q_shards)), Shards(list(kv_shards))
    held = Inputs(queries.deal(inputs.q, group), keys.deal(inputs.k, group), keys.deal(inputs.v, group), sinks)

    def request_for(owner: int) -> Request | None:
        meeting, own = Meeting(queries, rank, keys, owner), held
        if meeting.is_hidden(*(between := meeting.band(*band))) and owner != rank:
            return None
        if is_packed:
            own = held._replace(q_offsets=queries.offsets[rank], kv_offsets=keys.offsets[owner])  # pyright: ignore[reportAttributeAccessIssue]
        return make_request(own, between, scale, softcap, meeting.mod(score_mod), meeting.mod(mask_mod), None, softmax)

    ring = Ring(group, keys.totals)
    out, lse = around(ring, [request_for(ring.owner(step)) for step in range(len(kv_shards))], deterministic)
    out, lse = queries.collect(out, group), queries.collect(lse, group) if return_lse else lse
    if is_packed:
        return (out[0].transpose(0, 1), lse[0]) if return_lse else out[0].transpose(0, 1)
    return (out, lse) if return_lse else out
