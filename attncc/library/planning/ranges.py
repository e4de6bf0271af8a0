"""The ranges of a call's indices, lengths and page numbers, and the checks that they must pass.

What the shapes tell is checked on the host. What lies in a GPU's memory is checked there, so that the host need not
wait. CPU tensors get the same checks on the host, with the values in the message.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from attncc.errors import LaunchError
from attncc.library.kernels import sequences
from attncc.library.kernels.arguments import Scalars
from attncc.library.mods.helpers import Helpers
from attncc.library.mods.replay import Widths
from attncc.library.mods.tape import INDICES
from attncc.library.planning.launch import Launch
from attncc.library.planning.request import BLOCK, Inputs, require
from attncc.library.planning.specs import Shape, Spec

_MEANINGS = dict(b="batch entries", h="heads", q_idx="queries", kv_idx="keys")


class Extents(NamedTuple):
    """At most how many values each of a mod's indices takes."""

    b: int
    h: int
    q_idx: int
    kv_idx: int
    on_device: tuple[str, ...] = ()
    """The indices that may stop short of that, by lengths that only the device knows."""

    def widths(self, integers: Shape) -> Widths:
        """A tile may overhang the sequence, as far as the next multiple of its size."""
        return Widths(tuple([(max(getattr(self, name), BLOCK) - 1).bit_length() for name in INDICES]), integers)


class Longest(NamedTuple):
    """How many queries and keys a sequence may have, for the tensors that the mods index by position."""

    q_idx: int
    kv_idx: int


def bits_of(integers: Sequence[int]) -> Shape:
    """How many each takes beside its sign. A few classes are enough, and each costs a plan."""
    return tuple([max((x if x >= 0 else ~x).bit_length(), 7) for x in integers]) if integers else ()


def extents_of(inputs: Inputs, n: Scalars) -> Extents:
    batch, heads = inputs.q.shape[:2]
    if inputs.q_offsets:
        return Extents(inputs.q_offsets.shape[0] - 1, heads, n.q_len, n.kv_len, ("q_idx", "kv_idx"))
    return Extents(batch, heads, n.q_len, n.kv_len, ("kv_idx",) if inputs.kv_lengths else ())


def check_plain_reads(helpers: Helpers, captured: Sequence[Spec], extents: Extents) -> Longest:
    """Raise if a tensor is too short for an index that a mod uses as it is. Returns what is left for the device."""
    longest = Longest(extents.q_idx, extents.kv_idx)
    for tensor, axis, index in sorted(helpers.plain_reads, key=str) if 0 not in extents else ():
        shape = captured[tensor].shape
        place = f"a mod indexes dimension {axis} of a tensor of shape {list(shape)} by"
        if isinstance(index, int):
            require(-shape[axis] <= index < shape[axis], f"{place} {index}", "mend the index, or the tensor")
        elif index in extents.on_device:
            longest = longest._replace(**{index: min(getattr(longest, index), shape[axis])})
        else:
            count = getattr(extents, index)
            way_out = "make the tensor as long as that. If one entry serves them all, expand it or index it by 0"
            require(count <= shape[axis], f"{place} `{index}`, and there are {count} {_MEANINGS[index]}", way_out)
    return longest


def check_offsets(inputs: Inputs) -> None:
    """For CPU tensors. On a GPU, the kernel that sorts the work does this."""
    totals = {"q_offsets": inputs.q.shape[2], "kv_offsets": inputs.k.shape[2] if inputs.page_table is None else 2**31}
    for name, total in totals.items() if inputs.q_offsets is not None else ():
        offsets = getattr(inputs, name)
        rising = offsets[0] >= 0 and offsets.diff().ge(0).all() and offsets[-1].item() <= total
        require(rising, f"`{name}` must not fall, and must lie between 0 and {total}: {offsets.tolist()}")


@dataclass(frozen=True)
class Guard:
    """Checks the lengths of the sequences and the pages that they use, and any `kv_indices`."""

    of_sequences: Launch | None
    of_indices: Launch | None

    def __call__(self, inputs: Inputs) -> None:
        if not inputs.q.is_cpu:
            return self.on_device(inputs)
        if self.of_sequences:
            _check_on_host(inputs, *self.of_sequences.fixed)
        if self.of_indices:
            _check_indices_on_host(inputs, *self.of_indices.fixed)

    def on_device(self, inputs: Inputs) -> None:
        device = inputs.q.device
        if self.of_sequences:
            self.of_sequences(device, inputs.kv_lengths, inputs.page_table, inputs.q_offsets, inputs.kv_offsets)
        if self.of_indices:
            self.of_indices(device, inputs.kv_indices, inputs.kv_lengths)


def guard_for(inputs: Inputs, n: Scalars, longest: Longest) -> Guard | None:
    of_sequences = of_indices = None
    if inputs.kv_lengths or inputs.page_table or longest != (n.q_len, n.kv_len):
        needed = Scalars(n.q_len, n.kv_len, n.before, pages=n.pages, table_stride=n.table_stride)
        grid, page_size = (extents_of(inputs, n).b,), max(inputs.k.shape[2], 1) if inputs.page_table else None
        of_sequences = Launch(sequences.check_sequence, grid, needed, tuple(longest), page_size)
    if inputs.kv_indices:
        rows = n.q_len, inputs.kv_indices.shape[1], inputs.q.shape[0]
        needed = Scalars(n.q_len, n.kv_len, kv_indices=n.kv_indices, count=n.count)
        of_indices = Launch.on_one_axis(sequences.check_indices, rows, needed)
    return Guard(of_sequences, of_indices) if of_sequences or of_indices else None


def _check_indices_on_host(inputs: Inputs, n: Scalars) -> None:
    batch = inputs.q.shape[0]
    lengths = torch.full((batch,), n.kv_len) if inputs.kv_lengths is None else inputs.kv_lengths
    indices = inputs.kv_indices.expand(batch, -1, -1, -1)
    for place in ((indices < -1) | (indices >= lengths[:, None, None, None])).nonzero()[:1].tolist():
        found = f"`kv_indices{place}` is {indices[tuple(place)]}, and that sequence has {lengths[place[0]]} keys"
        raise LaunchError(found, way_out="write -1 where there is no key")


def _check_on_host(inputs: Inputs, n: Scalars, longest: tuple[int, int], page_size: int | None) -> None:
    if inputs.q_offsets is not None:
        q_lengths, kv_lengths = inputs.q_offsets.diff(), inputs.kv_offsets.diff()
    else:
        q_lengths = torch.full(inputs.q.shape[:1], n.q_len)
        kv_lengths = torch.full_like(q_lengths, n.kv_len) if inputs.kv_lengths is None else inputs.kv_lengths
    fit = kv_lengths.ge(0).all() and kv_lengths.le(n.kv_len).all()
    require(fit, f"each sequence must have from 0 to {n.kv_len} keys, not {kv_lengths.tolist()}")
    for index, lengths, most in zip(Longest._fields, (q_lengths, kv_lengths), longest, strict=True):
        message = f"a mod indexes a tensor of length {most} by `{index}`, and the sequences have {lengths.tolist()}"
        require(lengths.le(most).all(), f"{message} {_MEANINGS[index]}", "make the tensor as long as the longest")
    if page_size is not None:
        starts = torch.arange(inputs.page_table.shape[1]) * page_size
        seen = torch.zeros_like(kv_lengths) if n.before is None else kv_lengths - q_lengths - n.before
        used = inputs.page_table[(starts < kv_lengths[:, None]) & (starts + page_size > seen[:, None])]
        inside = used.ge(0).all() and used.lt(n.pages).all()
        require(inside, f"`page_table` names a page outside the {n.pages} that k has")
