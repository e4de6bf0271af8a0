"""Keep the lists of a `LiveTiles` true to their mask, which may change after it has been searched.

This works on lists and tapes, as an op sees them, so that it also holds in compiled and exported programs.
"""

import functools
import re
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.weak import WeakTensorKeyDictionary

from attncc.library.kernels.arguments import Numbers
from attncc.library.mods.helpers import helpers_for
from attncc.library.mods.tape import KEEP
from attncc.library.planning import tables
from attncc.library.planning.request import Request
from attncc.runtime import cuda


class _Mask(NamedTuple):
    tape: str
    captured: Sequence[torch.Tensor]
    integers: Sequence[int]
    floats: Sequence[float]


class _Found(NamedTuple):
    state: Hashable
    """That of the mask, when it was last searched."""
    lists: Sequence[torch.Tensor] = ()
    """What that search gave, unless it was the first."""


_found = WeakTensorKeyDictionary()
"""By the first of the lists that the first search gave."""


def _capture_on(device: torch.device) -> int | None:
    return cuda.capture_on(device.index) if device.type == "cuda" else None


def _state_of(mask: _Mask, device: torch.device) -> Hashable:
    """What is equal only while the mask keeps the same scores.

    PyTorch does not count the changes to an inference tensor. And a graph's replay reads whatever the tensors hold by
    then, so a search serves within one capture, or outside all.
    """
    if any(x.is_inference() for x in mask.captured):
        return object()
    views = [(x.data_ptr(), x.shape, x.stride(), x.dtype, x._version) for x in mask.captured]
    storages = [StorageWeakRef(x.untyped_storage()) for x in mask.captured]
    return mask.tape, *views, *storages, *mask.integers, *mask.floats, _capture_on(device)


def search(
    captured: Sequence[torch.Tensor],
    integers: Sequence[int],
    floats: Sequence[float],
    tape: str,
    sizes: Sequence[int],
    device: torch.device,
) -> list[torch.Tensor]:
    """The lists of a mask. `sizes` are the batch, the heads, and the lengths of the queries and the keys."""
    lists = tables.search_alone(tape, captured, Numbers.of(integers, floats), sizes, device)
    _found[lists[0]] = _Found(_state_of(_Mask(tape, captured, integers, floats), device))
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
    mask = _Mask(tape, request.captured[:tensors], request.integers[:integers], request.floats[:floats])
    q, k, table = request.inputs.q, request.inputs.k, request.inputs.page_table
    found, state = _found.get(request.lists[0]), _state_of(mask, q.device)
    if found is not None and found.state == state:
        return found.lists or request.lists

    depends_on = helpers_for(tape, [(x.dtype, x.shape) for x in mask.captured]).mask_inputs
    batch, heads = (size if name in depends_on else 1 for name, size in zip("bh", q.shape, strict=False))
    sizes = batch, heads, q.shape[2], k.shape[2] * (1 if table is None else table.shape[1])
    lists = tables.search_alone(tape, mask.captured, Numbers.of(mask.integers, mask.floats), sizes, q.device)
    if found is not None and _capture_on(q.device) is None:  # what a capture allocates belongs to its graph
        _found[request.lists[0]] = _Found(state, lists)
    return lists
