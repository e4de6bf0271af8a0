"""Choose a kernel, its tiles and its grid. A plan depends on no tensor's contents, so it serves many calls."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from attncc.library import companions, kernels
from attncc.library.arguments import ListLayout, Scalars, Strides, Tiling
from attncc.library.launch import Launch
from attncc.library.mods.helpers import Helpers, helpers_for
from attncc.library.request import BLOCK, LONGEST, Inputs, Options, Spec, check, check_devices

LIST_WIDTH = 256
"""Entries in a list of live tiles. A fixed number keeps memory linear in the length."""

DECODE_ROWS = 64
_FEWEST_STEPS = 4
"""A split of fewer tiles would not repay the merge."""


Shape = tuple[int, ...]


@dataclass(frozen=True)
class Search:
    """How to find the live tiles of a mask."""

    launch: Launch
    counts: Shape
    width: int


@dataclass(frozen=True)
class Plan:
    attend: Launch
    out: Shape
    out_strides: Shape
    splits: int
    order: Launch | None
    slots: int
    search: Search | None
    merge: Launch | None
    dtype: torch.dtype


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


def is_addressable(name: str, spec: Spec) -> bool:
    """Whether the kernels can read the input of this name where it lies."""
    steps = [stride for size, stride in zip(spec.shape, spec.strides, strict=True) if size > 1]
    if 0 in spec.shape or not steps:
        return True
    if name not in ("q", "k", "v"):
        return spec.strides[-1] == 1 or spec.shape[-1] == 1
    repeated_rows = spec.shape[2] > 1 and spec.strides[2] == 0
    return not (spec.misalignment or repeated_rows or steps[-1] != 1 or any(step % 8 for step in steps[:-1]))


def output_strides(q_strides: Sequence[int], shape: Sequence[int]) -> Shape:
    """Like q, the output has either its heads or its rows outermost."""
    _, heads, rows, dim = shape
    return (heads * rows * dim, *((dim, heads * dim) if q_strides[1] < q_strides[2] else (rows * dim, dim)), 1)


def _strides(shape: Sequence[int], strides: Sequence[int]) -> Strides:
    """A dimension of size 1 may have any stride. For a packed batch, that of the batch must be 0."""
    usual = (0, 0, 8 * cdiv(shape[-1], 8))
    return Strides(*(stride if size > 1 else x for size, stride, x in zip(shape, strides, usual, strict=False)))


def _contiguous(shape: Sequence[int]) -> Strides:
    _, heads, rows, dim = shape
    return _strides(shape, (heads * rows * dim, rows * dim, dim))


def _list_layout(counts: Sequence[int], cut_width: int, whole_width: int) -> ListLayout:
    return ListLayout(*_contiguous((*counts, 1))[:2], cut_width, whole_width)


def layouts_of(captured: Sequence[Spec]) -> Shape:
    return tuple(number for spec in captured for number in (*spec.shape, *spec.strides))


def search_for(helpers: Helpers, layouts: Shape, grid: Sequence[int], n: Scalars) -> Search:
    """`grid` is (blocks, heads, batch). The lists leave out the dimensions that the mask does not depend on."""
    blocks, heads, batch = grid
    counts = (batch, heads, blocks)
    width = max(min(cdiv(n.kv_len, BLOCK), LIST_WIDTH), 1)
    scalars = Scalars(n.q_len, n.kv_len, n.before, n.after, _list_layout(counts, width, width))
    return Search(Launch(companions.find_live_tiles, grid, layouts, scalars, helpers.mask_mod, BLOCK), counts, width)


def _choose_splits(programs: int, steps: int, sms: int) -> int:
    """The fewest that fill the SMs nearly as well as any number does."""
    candidates = range(1, max(min(steps // _FEWEST_STEPS, companions.MOST_SPLITS.value), 1) + 1)
    filled = [programs * splits / max(cdiv(programs * splits, sms), 1) for splits in candidates]
    return next(splits for splits, share in zip(candidates, filled, strict=True) if share >= 0.85 * max(filled))


def _tiling(inputs: Inputs, options: Options, helpers: Helpers, rows: int) -> Tiling:
    head_dim, value_dim = inputs.q.shape[3], inputs.v.shape[3]
    page_size = max(inputs.k.shape[2], 1) if inputs.page_table else None
    roomy = max(head_dim, value_dim) <= 128 and not helpers.reads_tiles and (page_size or 128) % 128 == 0
    return Tiling(head_dim, value_dim, rows, 128 if roomy else 64, page_size, options.list_rows, options.list_keys)


def _scalars(inputs: Inputs, options: Options) -> Scalars:
    q, k, v, table = *inputs[:3], inputs.page_table
    before, after = (None if reach is None else min(reach, LONGEST) for reach in (options.before, options.after))
    return Scalars(
        q_len=q.shape[2],
        kv_len=min(k.shape[2] * table.shape[1] * (k.shape[0] > 0), LONGEST) if table else k.shape[2],
        before=before,
        after=after,
        scale=q.shape[3] ** -0.5 if options.scale is None else float(options.scale),
        softcap=None if options.softcap is None else float(options.softcap),
        group=q.shape[1] // k.shape[1],
        pages=k.shape[0] if table else None,
        table_stride=table.strides[0] if table else None,
        **{name: _strides(x.shape, x.strides) for name, x in dict(q=q, k=k, v=v).items()},
    )


@functools.lru_cache(maxsize=256)
def plan_for(options: Options, sms: int, lists: int, *specs: Any) -> Plan | list[str]:
    """The plan, or else the names of the inputs that must first be copied.

    `specs` are those of the `Inputs`, then of as many tile lists as `lists` says, then of the captured tensors.
    """
    known, count = [spec and Spec(*spec) for spec in specs], len(Inputs._fields)
    inputs, listed, captured = Inputs(*known[:count]), known[count : count + lists], known[count + lists :]
    named = {f"`{name}`": spec for name, spec in inputs._asdict().items() if spec}
    others = {"the live tiles": listed[0]} if listed else {}
    check_devices(named | others | {f"captured tensor {index}": spec for index, spec in enumerate(captured)})
    check(inputs, options)
    if awkward := [name for name, spec in inputs._asdict().items() if spec and not is_addressable(name, spec)]:
        return awkward

    helpers = helpers_for(options.tape, [(spec.dtype, spec.shape) for spec in captured])
    n = _scalars(inputs, options)
    if listed:
        n = n._replace(lists=_list_layout(listed[0].shape, listed[1].shape[3], listed[3].shape[3]))
    decodes = not inputs.q_offsets and (n.q_len <= DECODE_ROWS or (options.splits or 1) > 1)
    planner = functools.partial(_decode, sms=sms) if decodes else _prefill
    return planner(inputs, options, helpers, layouts_of(captured), n)


def _output(inputs: Inputs) -> tuple[Shape, Shape]:
    shape = (*inputs.q.shape[:3], inputs.v.shape[3])
    return shape, output_strides(inputs.q.strides, shape)


def _prefill(inputs: Inputs, options: Options, helpers: Helpers, layouts: Shape, n: Scalars) -> Plan:
    (batch, heads, *_), order, search = inputs.q.shape, None, None
    blocks = cdiv(n.q_len, BLOCK)
    if inputs.q_offsets:
        sequences = inputs.q_offsets.shape[0] - 1
        blocks = n.q_len // BLOCK + min(sequences + 2, n.q_len)
        sizes = sequences, blocks, n.q_len, 2**31 - 1 if inputs.page_table else n.kv_len, n.kv_len
        order = Launch(companions.order_work, (sequences + 2,), sizes, BLOCK)
    if helpers.mask_reads_tensors and n.lists is None:
        by_batch = "b" in helpers.mask_inputs or inputs.kv_lengths
        grid = blocks, heads if "h" in helpers.mask_inputs else 1, batch if by_batch else 1
        search = search_for(helpers, layouts, grid, n)
        n = n._replace(lists=_list_layout(search.counts, search.width, search.width))
    out, strides = _output(inputs)
    n = n._replace(out=_strides(out, strides), lse=_contiguous((*out[:3], 1)))
    constants = helpers.score_mod, helpers.mask_mod, _tiling(inputs, options, helpers, BLOCK)
    attend = Launch(kernels.prefill, (blocks, heads, batch), layouts, n, *constants)
    return Plan(attend, out, strides, 1, order, blocks, search, None, inputs.q.dtype)


def _decode(inputs: Inputs, options: Options, helpers: Helpers, layouts: Shape, n: Scalars, sms: int) -> Plan:
    (batch, heads, *_), tiling = inputs.q.shape, _tiling(inputs, options, helpers, DECODE_ROWS)
    one_list = n.lists is None or (n.lists.head_stride == 0 and n.q_len <= options.list_rows)
    stacked = max(n.group, 1) if one_list else 1
    tiles = cdiv(n.q_len * stacked, tiling.rows)
    seen = n.kv_len if n.before is None else min(n.before + n.q_len, n.kv_len)
    splits = options.splits or _choose_splits(tiles * heads // stacked * batch, cdiv(seen, tiling.keys), sms)

    (out, strides), merge = _output(inputs), None
    written, final = (splits * batch, *out[1:]), _strides(out, strides)
    if splits > 1:
        merge = Launch(companions.merge_splits, (n.q_len, heads, batch), final, splits, out[3])
    n = n._replace(batch=batch, stacked=stacked, splits=splits, lse=_contiguous((*written[:3], 1)))
    n = n._replace(out=_contiguous(written) if merge else final)
    grid = tiles * splits, heads // stacked, batch
    attend = Launch(kernels.decode, grid, layouts, n, helpers.score_mod, helpers.mask_mod, tiling)
    return Plan(attend, out, strides, splits, None, 0, None, merge, inputs.q.dtype)
