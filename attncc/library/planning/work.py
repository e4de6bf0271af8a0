"""The table of a packed batch's work, which the GPU fills ahead of attention."""

from dataclasses import dataclass

import torch

from attncc.library.kernels import sequences
from attncc.library.kernels.arguments import Shares, Work
from attncc.library.kernels.sequences import Stacking
from attncc.library.kernels.stacks import SHARE_FIELDS
from attncc.library.planning import routine
from attncc.library.planning.launch import Launch
from attncc.library.planning.request import BLOCK, Inputs
from attncc.library.planning.specs import cdiv


@dataclass(frozen=True)
class Order:
    """How to fill it."""

    launch: Launch
    slots: int
    sequences: int
    stacking: Stacking | None

    def __call__(self, held: torch.Tensor, others: torch.Tensor, shares: Shares | None = None) -> torch.Tensor:
        """Takes the offsets of the tokens that programs hold, and of those that they loop over."""
        rows = self.slots + cdiv(self.sequences, len(Work._fields))
        work = routine.zeros(held, (rows, len(Work._fields)), torch.int32)
        self.launch(held.device, work, shares and Shares(shares.of_work, shares.slots), held, others)
        return work

    def new_shares(self, q: torch.Tensor, value_dim: int) -> Shares | None:
        """With stacks: the tables that a call then fills, and room for the results of the splits."""
        if self.stacking is None:
            return None
        count = max(self.stacking.shares, 1)
        of_work, slots = (routine.zeros(q, x, torch.int32) for x in ((self.slots, SHARE_FIELDS.value), (count,)))
        lse = q.new_empty((count, q.shape[1], self.stacking.few), dtype=torch.float32)
        return Shares(of_work, slots, lse.new_empty((*lse.shape, value_dim)), lse, torch.empty_like(lse))


def order_for(
    inputs: Inputs, held: int, others: int, rows: int = BLOCK, stacking: Stacking | None = None
) -> Order | None:
    """`held` and `others` count tokens, and a program holds `rows`. With a page table, `others` are one sequence's."""
    if not inputs.q_offsets:
        return None
    count, tiles = inputs.q_offsets.shape[0] - 1, held // rows
    if stacking:
        tiles = held * stacking.stacked // rows + stacking.shares * cdiv(stacking.few * stacking.stacked, rows)
    slots = tiles + count + 2 if held else 0
    sizes = count, slots, held, sequences.MOST_PAGED_KEYS.value if inputs.page_table else others, others
    return Order(Launch(sequences.order_work, (count + 2,), sizes, stacking, rows), slots, count, stacking)
