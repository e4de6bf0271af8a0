"""Which tokens each rank holds while the keys go round: the shards that the caller gave, or stripes."""

from __future__ import annotations  # some builds of PyTorch lack the types of `torch.distributed`

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from attncc.library.planning.request import LONGEST


@dataclass(frozen=True)
class Shards:
    """Each rank keeps its consecutive queries, or keys."""

    totals: list[int]
    """How many tokens each rank holds."""
    stride = 1
    """From one of them to the next."""

    def tokens_after(self, rank: int) -> int:
        """How many the sequence has after the last that a rank holds."""
        return sum(self.totals[rank + 1 :])

    def position(self, rank: int, b: Any, index: Any) -> Any:
        """In a mod: where the token that a rank holds at an index lies in its whole sequence."""
        return index + sum(self.totals[:rank])

    def deal(self, x: torch.Tensor, group: dist.ProcessGroup | None) -> torch.Tensor:
        """From this rank's shard to what it is to hold. Tokens lie along dimension 2."""
        return x

    def collect(self, x: torch.Tensor, group: dist.ProcessGroup | None) -> torch.Tensor:
        """The reverse of `deal`."""
        return x


@dataclass(frozen=True)
class Stripes:
    """As `Shards`, where the tokens are dealt to the ranks in turn, from the end of each sequence.

    Any two ranks then hold a sample of the whole mask, so all have the same work at each step of the ring. And a band
    that is aligned to the end of the sequence is still a band between them.
    """

    totals: list[int]
    stride: int
    lengths: int | torch.Tensor
    """Of the sequence, or of each in a packed batch."""
    offsets: torch.Tensor
    """For each rank, those of the sequences in what it is dealt."""
    order: torch.Tensor
    """This rank's own tokens, sorted by where they go."""
    sent: list[int]
    received: list[int]

    def tokens_after(self, rank: int) -> int:
        return rank

    def position(self, rank: int, b: Any, index: Any) -> Any:
        length = self.lengths if isinstance(self.lengths, int) else self.lengths[b].clamp(0, LONGEST)
        return index * self.stride + (length - 1 - rank + self.stride) % self.stride

    def deal(self, x: torch.Tensor, group: dist.ProcessGroup | None) -> torch.Tensor:
        tokens: Any = _Exchange.apply(x.movedim(2, 0)[self.order], self.sent, self.received, group)
        return tokens.movedim(0, 2)

    def collect(self, x: torch.Tensor, group: dist.ProcessGroup | None) -> torch.Tensor:
        tokens: Any = _Exchange.apply(x.movedim(2, 0), self.received, self.sent, group)
        return torch.empty_like(tokens).index_copy(0, self.order, tokens).movedim(0, 2)


Layout = Shards | Stripes


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, sent: list[int], received: list[int], group: Any) -> torch.Tensor:
        ctx.reverse, result = (received, sent, group), x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(result, x.contiguous(), received, sent, group)
        return result

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> Any:
        return _Exchange.apply(upstream[0], *ctx.reverse), None, None, None


@functools.lru_cache(maxsize=8)
def stripes_for(shards: tuple[int, ...], offsets: tuple[int, ...] | None, rank: int, device: torch.device) -> Stripes:
    """`shards` has how many tokens each rank is given, and `offsets` are those of a packed batch."""
    ranks, total = len(shards), sum(shards)
    with torch.inference_mode(False), torch.device("cpu"):  # a later call may save these for its backward pass
        edges = torch.tensor(offsets or (0, total))
        lengths = edges.diff()
        owners = ((edges[1:].repeat_interleave(lengths) - 1 - torch.arange(total)) % ranks).split(list(shards))
        dealt = (lengths + ranks - 1 - torch.arange(ranks)[:, None]) // ranks
        return Stripes(
            totals=dealt.sum(1).tolist(),
            stride=ranks,
            lengths=total if offsets is None else lengths.to(device),
            offsets=torch.nn.functional.pad(dealt.cumsum(1), (1, 0)).to(device),
            order=owners[rank].argsort(stable=True).to(device),
            sent=owners[rank].bincount(minlength=ranks).tolist(),
            received=[int((shard == rank).sum()) for shard in owners],
        )


@dataclass(frozen=True)
class Meeting:
    """The queries of one rank and the keys of another, in their own indices."""

    queries: Layout
    q_rank: int
    keys: Layout
    kv_rank: int

    def band(self, before: int | None, after: int | None) -> tuple[int | None, int | None]:
        lag, stride = self.queries.tokens_after(self.q_rank) - self.keys.tokens_after(self.kv_rank), self.keys.stride
        return None if before is None else (before + lag) // stride, None if after is None else (after - lag) // stride

    def is_hidden(self, before: int | None, after: int | None) -> bool:
        """Whether such a `band` keeps nothing."""
        ahead = before is not None and before <= -self.queries.totals[self.q_rank]
        behind = after is not None and after <= -self.keys.totals[self.kv_rank]
        return ahead or behind or (before is not None and after is not None and before + after < 0)

    def mod(self, whole: Callable[..., Any] | None) -> Any:
        def own(*args: Any) -> Any:
            b, _, q_idx, kv_idx = args[-4:]
            place = self.queries.position(self.q_rank, b, q_idx), self.keys.position(self.kv_rank, b, kv_idx)
            return whole(*args[:-2], *place)  # pyright: ignore[reportOptionalCall]

        return whole and own
