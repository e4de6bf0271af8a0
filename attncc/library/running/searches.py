"""Keep the lists of a `LiveTiles` true to their mask, which may change after it has been searched.

The host sees whether the mask has other ops, numbers or tensors, and then makes new lists. What the tensors hold can
change without PyTorch's knowledge, so the device checks that at every call, and renews the lists in place.

This works on lists and tapes, as an op sees them, so that it also holds in compiled and exported programs.
"""

import functools
import re
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from attncc.library.kernels.arguments import Numbers, TileLists
from attncc.library.mods.helpers import helpers_for
from attncc.library.mods.tape import KEEP
from attncc.library.planning import rehearsal
from attncc.library.planning.ranges import bits_of
from attncc.library.planning.request import Request, beside
from attncc.library.planning.specs import as_specs, spec_of, types_of
from attncc.library.planning.tables import Renewal, renewal_for
from attncc.runtime import cuda


class _RecordedMask(NamedTuple):
    tape: str
    captured: Sequence[torch.Tensor]
    integers: Sequence[int]
    floats: Sequence[float]


class _Searched(NamedTuple):
    identity: Hashable
    renewal: Renewal
    numbers: Numbers
    lists: TileLists
    stamps: torch.Tensor

    def renew(self, captured: Sequence[torch.Tensor]) -> TileLists:
        captured = beside(captured, self.stamps.device)
        rehearsal.side_by_side(lambda: self.renewal(captured, self.numbers, self.lists, self.stamps))
        return self.lists


_searched = WeakTensorKeyDictionary()
"""The latest search for each `LiveTiles`, by the first of its own lists."""


def _capture_on(device: torch.device) -> int | None:
    return cuda.capture_on(device.index) if device.type == "cuda" else None


def _identity_of(mask: _RecordedMask, device: torch.device) -> Hashable:
    """All of a mask but what its tensors hold. A graph may outlive any lists but its own, so a capture counts too."""
    views = [(x.data_ptr(), x.shape, x.stride(), x.dtype) for x in mask.captured]
    return mask.tape, *views, *mask.integers, *mask.floats, _capture_on(device)


def _search(mask: _RecordedMask, sizes: Sequence[int], device: torch.device) -> _Searched:
    specs = map(spec_of, beside(mask.captured, device))
    renewal = renewal_for(mask.tape, tuple(sizes), bits_of(mask.integers), device, *specs)
    lists = renewal.search.lists.empty(device, torch.zeros)
    stamps = torch.zeros_like(lists.cut_counts, dtype=torch.int64)
    searched = _Searched(_identity_of(mask, device), renewal, Numbers.of(mask.integers, mask.floats), lists, stamps)
    searched.renew(mask.captured)
    return searched


def search(
    captured: Sequence[torch.Tensor],
    integers: Sequence[int],
    floats: Sequence[float],
    tape: str,
    sizes: Sequence[int],
    device: torch.device,
) -> list[torch.Tensor]:
    """The lists of a mask. `sizes` are the batch, the heads, and the lengths of the queries and the keys."""
    searched = _search(_RecordedMask(tape, captured, integers, floats), sizes, device)
    lists = [x.detach() for x in searched.lists.tensors]  # an entry that held its own key would never be dropped
    _searched[lists[0]] = searched
    return lists


@functools.lru_cache(maxsize=256)
def _mask_in(tape: str) -> tuple[str, int, int, int]:
    """The mask's lines, with which a tape starts, and how many tensors, integers and floats they use."""
    lines = tape.split("; ")
    text = "; ".join(lines[: 1 + next(index for index, line in enumerate(lines) if line.startswith(f"{KEEP} = "))])
    tensors, integers, floats = (len(set(re.findall(rf"\b{prefix}\d+\b", text))) for prefix in "tif")
    return text, tensors, integers, floats


def current_lists(request: Request) -> Sequence[torch.Tensor]:
    """The request's lists, or if those may be out of date, the ones that its mask has now."""
    if not request.options.searched:
        return request.lists
    tape, tensors, integers, floats = _mask_in(request.options.tape)
    mask = _RecordedMask(tape, request.captured[:tensors], request.integers[:integers], request.floats[:floats])
    q, k, table = request.inputs.q, request.inputs.k, request.inputs.page_table
    latest = _searched.get(request.lists[0])
    if latest is not None and latest.identity == _identity_of(mask, q.device):
        return (latest.renew(mask.captured) if mask.captured else latest.lists).tensors

    depends_on = helpers_for(tape, types_of(as_specs(list(map(spec_of, mask.captured))))).mask_inputs
    batch, heads = (size if name in depends_on else 1 for name, size in zip("bh", q.shape, strict=False))
    sizes = batch, heads, q.shape[2], k.shape[2] * (1 if table is None else table.shape[1])
    searched = _search(mask, sizes, q.device)
    # What a capture allocates belongs to its graph, and a rehearsal fills no lists.
    if latest is not None and _capture_on(q.device) is None and not rehearsal.is_under_way():
        _searched[request.lists[0]] = searched
    return searched.lists.tensors
