"""DTensors. Each rank attends for its own batch entries and heads, as q is sharded. Any other sharding is gathered."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from attncc.library.adapters.common import Attend, Mods
from attncc.library.live_tiles import LiveTiles
from attncc.library.mods.record import record
from attncc.library.planning.request import Inputs, Recorded, require
from attncc.library.planning.specs import cdiv, output_strides

_BATCH, _HEADS = 0, 1

_Axes = dict[int, int]
"""For `_BATCH` and `_HEADS`, the dimension along which a tensor has them, if it does."""

_BOTH: _Axes = {_BATCH: 0, _HEADS: 1}

_SEED_STEP = 0x9E3779
"""What a shard's first head adds to the seed, and its first batch entry adds 1. So no two shards drop alike."""


def is_sharded(x: torch.Tensor) -> bool:
    """Asking for the class would import much of `torch.distributed`."""
    return hasattr(x, "device_mesh")


class _Sharding:
    def __init__(self, q: Any):
        from torch.distributed import tensor

        self.api, self.mesh = tensor, q.device_mesh
        self.cuts = [x.dim if type(x) is tensor.Shard and x.dim in _BOTH else None for x in q.placements]
        """What each dimension of the mesh cuts."""
        if q.shape[_HEADS] % self.parts(_HEADS):  # a rank might be left with none
            self.cuts = [None if cut == _HEADS else cut for cut in self.cuts]

    def parts(self, axis: int) -> int:
        return math.prod([self.mesh.size(dimension) for dimension, cut in enumerate(self.cuts) if cut == axis])

    def start(self, axis: int, size: int) -> int:
        """Where this rank's share of an axis begins."""
        start = 0
        for dimension, cut in enumerate(self.cuts):
            if cut == axis:
                chunk = cdiv(size, self.mesh.size(dimension))
                skipped = min(self.mesh.get_local_rank(dimension) * chunk, size)
                start, size = start + skipped, min(chunk, size - skipped)
        return start

    def _placements(self, axes: _Axes, shared: Any) -> list[Any]:
        """`shared` is for where the ranks do different work on the same part of the tensor."""
        whole = self.api.Replicate()
        return [self.api.Shard(axes[cut]) if cut in axes else whole if cut is None else shared for cut in self.cuts]

    def local(self, x: Any, axes: _Axes) -> Any:
        """This rank's part. A plain tensor counts as replicated, and its gradient is summed over the ranks."""
        if x is None or not (is_sharded(x) or axes or x.requires_grad):
            return x
        if not is_sharded(x):
            x = self.api.DTensor.from_local(x, self.mesh)
        require(x.device_mesh == self.mesh, "all the DTensors of a call must be on one mesh")
        x = x.redistribute(placements=self._placements(axes, self.api.Replicate()))
        return x.to_local(grad_placements=self._placements(axes, self.api.Partial()))

    def joined(self, local: torch.Tensor, shape: Sequence[int], strides: tuple[int, ...]) -> torch.Tensor:
        placements = self._placements(_BOTH, None)
        return self.api.DTensor.from_local(local, self.mesh, placements, shape=torch.Size(shape), stride=strides)


def _shifted(mod: Callable[..., Any] | None, first_entry: int, first_head: int) -> Callable[..., Any] | None:
    if not callable(mod):
        return mod
    return lambda *args: mod(*args[:-4], args[-4] + first_entry, args[-3] + first_head, *args[-2:])


def _for_each_head(x: torch.Tensor, heads: int) -> torch.Tensor:
    if is_sharded(x):
        x = x.full_tensor()  # pyright: ignore[reportAttributeAccessIssue]
    return x.repeat_interleave(heads // x.shape[1], 1)


def attend(inner: Attend, inputs: Inputs, mods: Mods) -> tuple[torch.Tensor, Any]:
    q, k, v, sinks, kv_lengths, page_table, q_offsets, kv_offsets, kv_indices, seed = inputs
    require(is_sharded(q), "k or v is a DTensor, and q is not", "make q one too, by DTensor.from_local")
    sharding, (batch, heads, q_len, _), mask_mod = _Sharding(q), q.shape, mods.mask_mod
    if isinstance(mask_mod, LiveTiles):
        require(mask_mod.searched, "lists of blocks cannot be sharded", "pass a `mask_mod`, or each rank's own tensors")
        mask_mod = mask_mod.mask_mod
    if k.shape[1] % sharding.parts(_HEADS):  # some group of heads lies on several ranks
        k, v = _for_each_head(k, heads), _for_each_head(v, heads)
        kv_indices = None if kv_indices is None else _for_each_head(kv_indices, heads)
    if kv_indices is not None:
        kv_indices = kv_indices.expand(batch, k.shape[1], -1, -1)
    first_entry, first_head = sharding.start(_BATCH, batch), sharding.start(_HEADS, heads)
    of_keys, local = _BOTH if page_table is None else {_HEADS: 1}, sharding.local
    own = Inputs(
        q=local(q, _BOTH),
        k=local(k, of_keys),
        v=local(v, of_keys),
        sinks=local(sinks, {_HEADS: 0}),
        kv_lengths=local(kv_lengths, {_BATCH: 0}),
        page_table=local(page_table, {_BATCH: 0} if q_offsets is None else {}),
        q_offsets=local(q_offsets, {}),
        kv_offsets=local(kv_offsets, {}),
        kv_indices=local(kv_indices, _BOTH),
        seed=None if seed is None else seed + (first_entry + first_head * _SEED_STEP) % 2**31,
    )
    score_mod, mask_mod = [_shifted(mod, first_entry, first_head) for mod in (mods.score_mod, mask_mod)]
    recorded = Recorded.of(record(score_mod, mask_mod, q.device))
    recorded = recorded._replace(captured=[local(x, {}) for x in recorded.captured])
    out, lse = inner(own, Mods(score_mod, mask_mod, recorded))
    shape = batch, heads, q_len, v.shape[3]
    out = sharding.joined(out, shape, output_strides(out.stride(), shape))
    return out, None if lse is None else sharding.joined(lse, shape[:3], (heads * q_len, q_len, 1))
