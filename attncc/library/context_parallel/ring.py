"""Attention for one rank's queries, as all the ranks' keys and values go round a ring.

No process ever holds more than its own shard and the two that are passing, in either pass.
"""

from __future__ import annotations  # some builds of PyTorch lack the types of `torch.distributed`

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from attncc.library.planning.request import Inputs, Outputs, Request
from attncc.library.running.backward import Results, is_corrected, sums_of_rows
from attncc.library.running.forward import forward
from attncc.library.torch_ops.autograd import gradients

_Shards = Sequence[torch.Tensor]


@dataclass(frozen=True)
class Ring:
    group: dist.ProcessGroup | None
    kv_lengths: list[int]
    """Of each rank's shard."""

    def owner(self, step: int) -> int:
        """The rank whose keys this one holds at a step."""
        return (dist.get_rank(self.group) - step) % len(self.kv_lengths)

    def anyone(self, says: bool, device: torch.device) -> bool:
        """Whether any rank says so."""
        count = torch.tensor([int(says)], device=device)
        dist.all_reduce(count, group=self.group)
        return bool(count)

    def pass_on(self, tensors: _Shards, step: int) -> tuple[_Shards, list[dist.Work]]:
        """Start to send what this rank holds at a step. Returns what it will hold next, and the work to wait for."""
        if len(self.kv_lengths) == 1:
            return tensors, []
        length = self.kv_lengths[self.owner(step + 1)]
        coming = [x.new_empty(*x.shape[:2], length, x.shape[3]) for x in tensors]
        ops = [
            dist.P2POp(op, x, group=self.group, group_peer=self.owner(distance))
            for op, own, distance in ((dist.isend, [x.contiguous() for x in tensors], -1), (dist.irecv, coming, 1))
            for x in own
            if x.numel()
        ]
        return coming, dist.batch_isend_irecv(ops) if ops else []

    def circulate(self, *tensors: torch.Tensor) -> Iterator[_Shards]:
        """Each rank's tensors in turn. The next travel while the caller works."""
        held = tensors
        for step in range(len(self.kv_lengths) - 1):
            transfer = self.pass_on(held, step)
            yield held
            held = _arrived(*transfer)
        yield held


def _arrived(tensors: _Shards, works: list[dist.Work]) -> _Shards:
    for work in works:
        work.wait()
    return tensors


def _merged(first: Outputs, second: Outputs, softmax: bool) -> Outputs:
    """The results over two sets of keys, in float32."""
    if not softmax:
        return first._replace(out=first.out.float() + second.out)
    top = torch.maximum(first.lse, second.lse)
    empty = top == -math.inf
    weights = [((x.lse - top.masked_fill(empty, 0)) + x.residue).exp() for x in (first, second)]
    total = (weights[0] + weights[1]).masked_fill(empty, 1)
    out = first.out * (weights[0] / total)[..., None] + second.out * (weights[1] / total)[..., None]
    lse = top + total.log()
    return Outputs(out, lse, ((top - lse) + total.log()).masked_fill(empty, 0))


def _requests(ring: Ring, steps: Sequence[Request | None], tensors: Sequence[Any]) -> Iterator[Request | None]:
    """Each step's request with its tensors, as the keys arrive. The sinks count once, at the first."""
    q, k, v, sinks, *captured = tensors
    for step, (keys, request) in enumerate(zip(ring.circulate(k, v), steps, strict=True)):
        own = dict(q=q, k=keys[0], v=keys[1], sinks=None if step else sinks)
        yield request and request._replace(inputs=request.inputs._replace(**own), captured=captured)


class _RingAttention(torch.autograd.Function):
    """`steps` has a request for each shard of keys, less its tensors, or None if these queries see none of them."""

    @staticmethod
    def forward(ctx: Any, ring: Ring, steps: Sequence[Request | None], deterministic: bool, *tensors: Any) -> Any:
        assert steps[0] is not None  # a rank always takes its own keys
        ctx.learned, total = [index for index, needs in enumerate(ctx.needs_input_grad[7:]) if needs], None
        ctx.corrects = ring.anyone(is_corrected(steps[0].options, ctx.learned), tensors[0].device)
        for request in filter(None, _requests(ring, steps, tensors)):
            part = forward(request)
            total = part if total is None else _merged(total, part, request.options.softmax)
        assert total is not None
        out, lse = total.out.to(tensors[0].dtype), total.lse
        ctx.save_for_backward(out, lse, total.residue, *tensors)
        ctx.ring, ctx.steps, ctx.deterministic = ring, steps, deterministic
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *upstream: torch.Tensor) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        """With the whole row's output and LSE, each shard's share of the gradients needs only that shard."""
        out, lse, residue, *tensors = ctx.saved_tensors
        ring, needed, results = ctx.ring, ctx.needs_input_grad[3:], Results(out, lse, residue, *upstream)
        if ctx.corrects:  # that takes a round of its own, in which every rank must pass the keys on
            row_sums = torch.zeros_like(lse)
            for request in filter(None, _requests(ring, ctx.steps, tensors)):
                row_sums += sums_of_rows(request, results)
            results = results._replace(row_sums=row_sums)
        places = [0, 1, 2, *(place for place in range(3, len(tensors)) if needed[place])]
        sums = {place: torch.zeros_like(tensors[place], dtype=torch.float32) for place in places}
        transfer: tuple[_Shards, list[dist.Work]] = (sums[1], sums[2]), []
        for step, request in enumerate(_requests(ring, ctx.steps, tensors)):
            shares: _Shards = ()
            if request is not None:
                shares = gradients(request, results, ctx.deterministic, needed[3] and not step, ctx.learned)
            sums[1], sums[2] = _arrived(*transfer)  # dK and dV follow their keys round the ring, and home
            for place, share in zip((x for x in places if x != 3 or not step), shares, strict=False):
                sums[place] += share
            transfer = ring.pass_on((sums[1], sums[2]), step)
        sums[1], sums[2] = _arrived(*transfer)
        return None, None, None, *(sums[i].to(x.dtype) if i in sums else None for i, x in enumerate(tensors))


def around(ring: Ring, requests: Sequence[Request | None], deterministic: bool) -> Any:
    """The output and the LSE. There is a request for each step, or None. All have this rank's own tensors."""
    assert requests[0] is not None  # a rank always takes its own keys
    tensors = *requests[0].inputs[:4], *requests[0].captured
    left_out = dict.fromkeys(Inputs._fields[:4])
    steps = [x and x._replace(inputs=x.inputs._replace(**left_out), captured=()) for x in requests]
    return _RingAttention.apply(ring, steps, deterministic, *tensors)
