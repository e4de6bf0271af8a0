"""Jagged nested tensors of shape [batch, heads, length, dim]. They are packed batches already."""

from typing import Any

import torch

from attncc.library.adapters.common import Attend, Mods
from attncc.library.planning.request import Inputs, require


def check_jagged(inputs: Inputs) -> None:
    way_out = "pass torch.nested.nested_tensor(sequences, layout=torch.jagged).transpose(1, 2)"
    for name, x in zip("qkv", inputs[:3], strict=True):
        message = f"if one of q, k and v is nested, all must be jagged along their third dimension, and {name} is not"
        require(x.layout == torch.jagged and x._ragged_idx == 2, message, way_out)
        require(x.lengths() is None, f"{name} has holes between its sequences", way_out)


def _like(q: Any, tokens: torch.Tensor) -> torch.Tensor:
    """From [tokens, heads, ...]. Having q's offsets, it can be added to q."""
    known = dict(min_seqlen=q._maybe_min_seqlen, max_seqlen=q._maybe_max_seqlen)
    return torch.nested.nested_tensor_from_jagged(tokens, q.offsets(), **known).transpose(1, 2)


def attend(inner: Attend, inputs: Inputs, mods: Mods) -> tuple[torch.Tensor, Any]:
    q, k, v = inputs[:3]
    check_jagged(inputs)
    for name in ("kv_lengths", "page_table", "kv_indices"):
        require(getattr(inputs, name) is None, f"jagged tensors cannot take `{name}`", "pad them to one length")
    if k.offsets() is not v.offsets():
        message = "attncc: jagged keys and values must have the same lengths"
        require(k.shape[0] == v.shape[0], message)
        torch.ops.aten._assert_async.msg((k.offsets() == v.offsets()).all(), message)
    packed = Inputs(q.values()[None], k.values()[None], v.values()[None], *inputs[3:])
    out, lse = inner(packed._replace(q_offsets=q.offsets(), kv_offsets=k.offsets()), mods)
    return _like(q, out[0].transpose(0, 1)), None if lse is None else _like(q, lse[0].T)
