"""The tables that the GPU fills ahead of attention: lists of live tiles, and the order of a packed batch's work."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from attncc.library.kernels import companions, sequences
from attncc.library.kernels.arguments import ListLayout, Numbers, Scalars, Tensors, TileLists, Work
from attncc.library.mods.helpers import Helpers, helpers_for
from attncc.library.planning.launch import Launch
from attncc.library.planning.ranges import Extents, bits_of, check_plain_reads
from attncc.library.planning.request import BLOCK, Inputs, beside, check_devices
from attncc.library.planning.specs import Shape, Spec, as_specs, cdiv, contiguous_strides, layouts_of, spec_of, types_of

LIST_WIDTH = 256
"""Entries in a list of live tiles. A fixed number keeps memory linear in the length."""


@dataclass(frozen=True)
class ListShape:
    counts: Shape
    """The batch, the heads and the blocks that have a list each."""
    cut_width: int
    whole_width: int

    @classmethod
    def of(cls, lists: Sequence[Spec]) -> "ListShape":
        return cls(tuple(lists[0].shape), lists[1].shape[3], lists[3].shape[3])

    @property
    def layout(self) -> ListLayout:
        return ListLayout(*contiguous_strides((*self.counts, 1))[:2], self.cut_width, self.whole_width)

    def empty(self, device: Any, allocate: Callable[..., torch.Tensor] = torch.empty) -> TileLists:
        shapes = self.counts, (*self.counts, self.cut_width), self.counts, (*self.counts, self.whole_width)
        return TileLists(*(allocate(shape, dtype=torch.int32, device=device) for shape in shapes))


@dataclass(frozen=True)
class Search:
    """How to find the live tiles of a mask."""

    launch: Launch
    lists: ListShape

    def __call__(self, device: torch.device, t: Any, numbers: Numbers, lists: TileLists | None = None) -> TileLists:
        """`t` holds the tensors of either pass. It fills the `lists` that are given, or else new ones."""
        lists = lists or self.lists.empty(device)
        needed = Tensors(kv_lengths=t.kv_lengths, work=t.work, lists=lists, captured=t.captured)
        self.launch(device, needed, numbers, integers=numbers.integers)
        return lists


def _search(helpers: Helpers, layouts: Shape, grid: Shape, n: Any) -> Search:
    width = max(min(cdiv(n.kv_len, BLOCK), LIST_WIDTH), 1)
    lists = ListShape(grid[::-1], width, 0)
    scalars = Scalars(n.q_len, n.kv_len, n.before, n.after, lists.layout)
    return Search(Launch.folded(companions.find_live_tiles, grid, layouts, scalars, helpers.mask_mod, BLOCK), lists)


def search_for(inputs: Inputs, helpers: Helpers, layouts: Shape, grid: Shape, n: Any) -> Search:
    """`grid` is (blocks, heads, batch). The lists leave out the dimensions that the mask does not depend on."""
    blocks, heads, batch = grid
    by_head, by_batch = "h" in helpers.mask_inputs, "b" in helpers.mask_inputs or inputs.kv_lengths
    return _search(helpers, layouts, (blocks, heads if by_head else 1, batch if by_batch else 1), n)


@functools.lru_cache(maxsize=64)
def _search_alone(tape: str, sizes: Shape, bits: Shape, device: torch.device, *specs: Any) -> Search:
    (batch, heads, q_len, kv_len), captured = sizes, as_specs(specs)
    check_devices({"the live tiles": Spec((), (), torch.int32, device, 0)}, captured)
    grid, extents = (cdiv(q_len, BLOCK), heads, batch), Extents(batch, heads, q_len, kv_len)
    helpers = helpers_for(tape, types_of(captured), extents.widths(bits))
    check_plain_reads(helpers, captured, extents)
    return _search(helpers, layouts_of(captured), grid, Scalars(q_len, kv_len))


def search_alone(
    tape: str, captured: Sequence[torch.Tensor], numbers: Numbers, sizes: Sequence[int], device: torch.device
) -> list[torch.Tensor]:
    """The lists of a mask by itself. `sizes` are the batch, the heads, and the lengths of the queries and the keys."""
    captured = beside(captured, device)
    search = _search_alone(tape, tuple(sizes), bits_of(numbers.integers), device, *map(spec_of, captured))
    return list(search(device, Tensors(captured=captured), numbers, search.lists.empty(device, torch.zeros)))


@dataclass(frozen=True)
class Order:
    """How to fill the table of work for a packed batch."""

    launch: Launch
    slots: int
    sequences: int

    def __call__(self, held: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
        """Takes the offsets of the tokens that programs hold, and of those that they loop over."""
        rows = self.slots + cdiv(self.sequences, len(Work._fields))
        work = torch.zeros(rows, len(Work._fields), dtype=torch.int32, device=held.device)
        self.launch(held.device, work, held, others)
        return work


def order_for(inputs: Inputs, held: int, others: int) -> Order | None:
    """`held` and `others` count tokens. With a page table, `others` counts those that one sequence can have."""
    if not inputs.q_offsets:
        return None
    count = inputs.q_offsets.shape[0] - 1
    slots = held // BLOCK + count + 2 if held else 0
    sizes = count, slots, held, 2**31 - 1 if inputs.page_table else others, others
    return Order(Launch(sequences.order_work, (count + 2,), sizes, BLOCK), slots, count)
