"""Record what a plan allocates and launches in one call, and do only that in the next.

A plan's calls have tensors of the same specs, so their launches differ only in addresses. A replay therefore skips the
code that builds the kernels' arguments, and takes all the scratch memory in one piece. That code may allocate with
PyTorch's `empty` functions and with `zeros` from here, and it may launch. Any other op would be lost.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from attncc.library.planning import rehearsal
from attncc.runtime import launcher
from attncc.runtime.launcher import Launched

_ALIGNMENT = 512
"""That of PyTorch's allocations."""


@dataclass
class _Notes:
    launches: list[tuple[Launched | None, Sequence[Any]]] = field(default_factory=list)
    zeroed: list[torch.Tensor] = field(default_factory=list)


_notes: ContextVar[_Notes | None] = ContextVar("notes", default=None)


def note_launch(launched: Launched | None, args: Sequence[Any]) -> None:
    """None stands for a launch that cannot be repeated."""
    if (notes := _notes.get()) is not None:
        notes.launches.append((launched, args))


def zeros(like: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Scratch memory that a replay fills with zeros too. It must not be a result."""
    scratch = like.new_zeros(shape, dtype=dtype)
    if (notes := _notes.get()) is not None:
        notes.zeroed.append(scratch)
    return scratch


class _Workspace(NamedTuple):
    """One allocation that stands for several tensors."""

    allocate: Callable[..., torch.Tensor]
    size: int
    offsets: Sequence[int]

    @classmethod
    def of(cls, allocate: Callable[..., torch.Tensor], tensors: Sequence[torch.Tensor]) -> "_Workspace":
        size, offsets = 0, []
        for x in tensors:
            offsets.append(size)
            size += x.nbytes + -x.nbytes % _ALIGNMENT
        return cls(allocate, size, offsets)


class Recording(NamedTuple):
    """The launches number their tensors in this order: those given, the results, and those of each workspace."""

    numbers: str
    twins: Sequence[tuple[int, int]]
    """Where one tensor was given twice. The launches do not tell which of the two they meant."""
    results: Sequence[tuple[Sequence[int], Sequence[int], torch.dtype]]
    workspaces: Sequence[_Workspace]
    launches: Sequence[Launched]

    def fits(self, given: Sequence[torch.Tensor], numbers: str) -> bool:
        return numbers == self.numbers and (not self.twins or all(given[i] is given[j] for i, j in self.twins))

    def replay(self, given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        like, results, held = given[0], [], []
        addresses = [*map(torch.Tensor.data_ptr, given)]
        for shape, strides, dtype in self.results:
            results.append(result := like.new_empty_strided(shape, strides, dtype=dtype))
            addresses.append(result.data_ptr())
        for allocate, size, offsets in self.workspaces:
            held.append(workspace := allocate(like, size, dtype=torch.uint8))
            addresses += map(workspace.data_ptr().__add__, offsets)
        launcher.repeat(self.launches, addresses)
        return results


def _recording_of(
    notes: _Notes, given: Sequence[torch.Tensor], results: Sequence[torch.Tensor], numbers: str
) -> Recording | None:
    """None if a launch cannot be repeated."""
    launches = [(launched, args) for launched, args in notes.launches if launched]
    if not 0 < len(launches) == len(notes.launches):
        return None
    named = set(map(id, (*given, *results, *notes.zeroed)))
    used = {id(args[index]): args[index] for launched, args in launches for index in launched.tensors}
    scratch = [x for key, x in used.items() if key not in named]
    assert all(x._base is None for x in (*results, *scratch))  # a view would lose its base

    slots = {id(x): slot for slot, x in enumerate((*given, *results, *notes.zeroed, *scratch))}
    kinds = (torch.Tensor.new_zeros, notes.zeroed), (torch.Tensor.new_empty, scratch)
    return Recording(
        numbers,
        [(slot, slots[id(x)]) for slot, x in enumerate(given) if slot != slots[id(x)]],
        [(tuple(x.shape), x.stride(), x.dtype) for x in results],
        [_Workspace.of(allocate, tensors) for allocate, tensors in kinds if tensors],
        [launched.renumbered({i: slots[id(args[i])] for i in launched.tensors}) for launched, args in launches],
    )


class Routine:
    """One way to carry out one plan."""

    def __init__(self) -> None:
        self.recording: Recording | None = None

    def __call__(
        self, run: Callable[[], Sequence[torch.Tensor]], given: Sequence[torch.Tensor | None], numbers: str
    ) -> Sequence[torch.Tensor]:
        """The results of `run`, which launches on the tensors that are `given` and on those that it allocates.

        `numbers` spells all else that it gives to a kernel and that the plan leaves open.
        """
        if rehearsal.is_under_way():
            return run()
        present = [x for x in given if x is not None]
        if (recording := self.recording) is not None and recording.fits(present, numbers):
            return recording.replay(present)
        token = _notes.set(notes := _Notes())
        try:
            results = run()
        finally:
            _notes.reset(token)
        self.recording = _recording_of(notes, present, results, numbers)
        return results
