"""The lists of live tiles that the GPU fills ahead of attention."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from attncc.library.kernels.arguments import ListLayout, Numbers, Scalars, Tensors, TileLists
from attncc.library.kernels.backward.arguments import BackwardScalars, BackwardTensors
from attncc.library.kernels.bits import WORDS
from attncc.library.kernels.lists import DIGESTED, MOST_DIGESTS, digest_tensors, find_live_tiles, sort_lists
from attncc.library.kernels.survey import close_gaps, survey_blocks
from attncc.library.mods.helpers import Helpers, helpers_for
from attncc.library.planning.launch import Launch
from attncc.library.planning.ranges import Extents, check_plain_reads
from attncc.library.planning.request import BLOCK, Inputs, check_devices
from attncc.library.planning.specs import (
    Shape,
    Spec,
    SpecFields,
    as_specs,
    cdiv,
    contiguous_strides,
    layouts_of,
    types_of,
)

LIST_WIDTH = 256
"""Entries in a list of live tiles. A fixed number keeps memory linear in the length."""

_BITS_WIDTH, _BITS_WIDTH_OF_MANY_LISTS = 32, 4
"""How many blocks of a list keep their bits: a power of 2. Each takes 16 bytes for each query."""

_FEWEST_SHARERS = 4
"""How many programs must use each list, to repay a search that the compiler could do without."""


@dataclass(frozen=True)
class ListShape:
    counts: Shape
    """The batch, the heads and the blocks that have a list each."""
    cut_width: int
    whole_width: int
    bits_width: int = 0
    group: int = 1
    """How many neighbouring heads have the same lists."""

    @classmethod
    def searched(cls, counts: Shape, q_len: Any, kv_len: Any) -> "ListShape":
        """The lengths may be symbolic. There are many lists if each head has its own, or each short packed sequence."""
        are_many = counts[1] > 1 or counts[2] > 2 * cdiv(q_len, BLOCK) + 2
        width: Any = torch.sym_max(torch.sym_min(cdiv(kv_len, BLOCK), LIST_WIDTH), 1)
        bits_width: Any = torch.sym_min(width, _BITS_WIDTH_OF_MANY_LISTS if are_many else _BITS_WIDTH)
        return cls(counts, width, 0, bits_width)

    @classmethod
    def of(cls, lists: Sequence[Spec], inputs: Inputs) -> "ListShape":
        counts, group = tuple(lists[0].shape), max(inputs.q.shape[1] // max(lists[0].shape[1], 1), 1)
        return replace(cls(counts, lists[1].shape[3], *(x.shape[3] for x in lists[3:])), group=group)

    @property
    def layout(self) -> ListLayout:
        widths = self.cut_width, self.whole_width, self.bits_width, self.group
        return ListLayout(*contiguous_strides((*self.counts, 1))[:2], *widths)

    @property
    def bits_bytes_per_query(self) -> int:
        """Over all the heads of one batch entry."""
        return self.counts[1] * self.bits_width * BLOCK // 8

    def empty(self, device: torch.device, allocate: Callable[..., torch.Tensor] = torch.empty) -> TileLists:
        shapes = self.counts, (*self.counts, self.cut_width), self.counts, (*self.counts, self.whole_width)
        lists = TileLists(*(allocate(shape, dtype=torch.int32, device=device) for shape in shapes))
        if self.bits_width == 0:
            return lists
        return lists._replace(bits=lists.cut.new_empty((*self.counts, self.bits_width, WORDS.value)))


@dataclass(frozen=True)
class Search:
    """How to find the live tiles of a mask."""

    launch: Launch
    lists: ListShape

    def __call__(self, device: torch.device, t: Tensors | BackwardTensors, numbers: Numbers) -> TileLists:
        lists = self.lists.empty(device)
        needed = Tensors(kv_lengths=t.kv_lengths, work=t.work, lists=lists, captured=t.captured)
        self.launch(device, needed, numbers, None, None)
        return lists


def _search(
    helpers: Helpers, layouts: Shape, lists: ListShape, n: Scalars | BackwardScalars, digests: int | None = None
) -> Search:
    grid, scalars = lists.counts[::-1], Scalars(n.q_len, n.kv_len, n.before, n.after, lists.layout)
    masks = helpers.mask_mod, helpers.mask_span
    return Search(Launch.on_one_axis(find_live_tiles, grid, digests, layouts, scalars, *masks), lists)


def _grid_of_lists(inputs: Inputs, helpers: Helpers, grid: Shape) -> Shape:
    """`grid` is (blocks, heads, batch). The lists leave out the dimensions that the mask does not depend on."""
    blocks, heads, batch = grid
    by_head, by_batch = "h" in helpers.mask_inputs, "b" in helpers.mask_inputs or inputs.kv_lengths
    return blocks, heads if by_head else 1, batch if by_batch else 1


def is_worth_searching(inputs: Inputs, helpers: Helpers, grid: Shape) -> bool:
    """For the forward pass, where a search also spares each program the arithmetic of the mask."""
    is_shared = math.prod(grid) >= _FEWEST_SHARERS * math.prod(_grid_of_lists(inputs, helpers, grid))
    return helpers.mask_needs_search or (helpers.mask_repeats and is_shared)


def search_for(inputs: Inputs, helpers: Helpers, layouts: Shape, grid: Shape, n: Scalars | BackwardScalars) -> Search:
    """The search of one call. It keeps no bits where they would take more memory than the call's output."""
    lists = ListShape.searched(_grid_of_lists(inputs, helpers, grid)[::-1], n.q_len, n.kv_len)
    output_bytes_per_query = inputs.q.shape[1] * inputs.v.shape[3] * torch.bfloat16.itemsize
    if lists.bits_bytes_per_query > output_bytes_per_query:
        lists = replace(lists, bits_width=0)
    return _search(helpers, layouts, lists, n)


@dataclass(frozen=True)
class Survey:
    """How to find the blocks that a mask leaves to a few queries."""

    test: Launch
    close: Launch
    lists: ListShape

    def __call__(self, device: torch.device, t: Tensors, numbers: Numbers) -> TileLists:
        lists = self.lists.empty(device)
        tested = torch.empty_like(lists.cut)
        self.test(device, tested, Tensors(kv_lengths=t.kv_lengths, captured=t.captured), numbers)
        self.close(device, lists, tested)
        return lists


def survey_for(inputs: Inputs, helpers: Helpers, layouts: Shape, n: Scalars) -> Survey:
    """The heads that share keys also share a list, since they share a tile."""
    blocks, heads, batch = _grid_of_lists(
        inputs, helpers, (cdiv(n.kv_len, BLOCK), inputs.k.shape[1], inputs.q.shape[0])
    )
    lists = ListShape((batch, heads, 1), blocks, 0, group=max(n.group, 1))
    scalars = Scalars(n.q_len, n.kv_len, n.before, n.after, stacked=n.group if "h" in helpers.mask_inputs else 1)
    test = Launch.on_one_axis(survey_blocks, (blocks, heads, batch), layouts, scalars, helpers.mask_mod)
    return Survey(test, Launch(close_gaps, (heads * batch,), blocks), lists)


@dataclass(frozen=True)
class Renewal:
    """How to search a mask again, in the same lists, if the tensors that it reads hold anything new."""

    search: Search
    digest: Launch

    def __call__(
        self, captured: Sequence[torch.Tensor], numbers: Numbers, lists: TileLists, stamps: torch.Tensor
    ) -> None:
        device, digests = stamps.device, stamps.new_empty(self.digest.grid[0])
        self.digest(device, digests, captured)
        t = Tensors(lists=lists, captured=tuple(captured))
        self.search.launch(device, t, numbers, digests, stamps)


def _walk(spec: Spec) -> tuple[int, tuple[tuple[int, int], ...]]:
    """What `digest_tensors` needs to visit a tensor's elements. Expanded dimensions go, and adjoining ones merge."""
    dimensions: list[tuple[int, int]] = []
    for stride, size in sorted(zip(spec.strides, spec.shape, strict=True)):
        if size == 1 or (size and not stride):
            continue
        if dimensions and stride == math.prod(dimensions[-1]):
            inner, stride = dimensions.pop()
            size *= inner
        dimensions.append((size, stride))
    return math.prod(size for size, _ in dimensions), tuple(dimensions or [(1, 1)])


@functools.lru_cache(maxsize=64)
def renewal_for(tape: str, sizes: Shape, bits: Shape, device: torch.device, *specs: SpecFields | None) -> Renewal:
    """For a mask by itself. `sizes` are the batch, the heads, and the lengths of the queries and the keys."""
    (batch, heads, q_len, kv_len), captured = sizes, as_specs(specs)
    check_devices({"the live tiles": Spec((), (), torch.int32, device, 0)}, captured)
    extents = Extents(batch, heads, q_len, kv_len)
    helpers = helpers_for(tape, types_of(captured), extents.widths(bits))
    check_plain_reads(helpers, captured, extents)
    walks = tuple(map(_walk, captured))
    programs = min(cdiv(max((count for count, _ in walks), default=0), DIGESTED.value), MOST_DIGESTS.value)
    lists = ListShape.searched((batch, heads, cdiv(q_len, BLOCK)), q_len, kv_len)
    search = _search(helpers, layouts_of(captured), lists, Scalars(q_len, kv_len), programs)
    return Renewal(search, Launch(digest_tensors, (programs,), walks))


@dataclass(frozen=True)
class Sorting:
    """How to turn the two lists of a `BlockMask` into one, in the order of the keys."""

    launch: Launch
    lists: ListShape

    def __call__(self, given: TileLists) -> TileLists:
        result = self.lists.empty(device := given.cut.device)
        self.launch(device, result, given)
        return result


def sorting_for(given: ListShape) -> Sorting:
    result = ListShape(given.counts, given.cut_width + given.whole_width, 0, group=given.group)
    return Sorting(Launch(sort_lists, (math.prod(given.counts),), given.layout, result.cut_width), result)
