"""Choose a kernel, its tiles and its grid. A plan depends on no tensor's contents, so it serves many calls."""

import functools
import math
from dataclasses import dataclass, field, replace

import torch

from attncc.driver.kernel import Kernel
from attncc.driver.unscheduled import unscheduled
from attncc.library.kernels import attention
from attncc.library.kernels.arguments import Scalars, Strides
from attncc.library.kernels.splits import merge_splits
from attncc.library.mods.helpers import Helpers, helpers_for
from attncc.library.planning.decoding import choose_reading, streams
from attncc.library.planning.forward_tiles import SMALL_TILE, schedule_for, suits_small_tiles, tiling_for
from attncc.library.planning.launch import Launch
from attncc.library.planning.ranges import Guard, check_plain_reads, extents_of, guard_for
from attncc.library.planning.request import BLOCK, LONGEST, AttentionOptions, Inputs, check, check_devices, split_specs
from attncc.library.planning.routine import Routine
from attncc.library.planning.specs import (
    Shape,
    SpecFields,
    cdiv,
    contiguous_strides,
    layouts_of,
    output_strides,
    strides_for,
    types_of,
    unaddressable,
)
from attncc.library.planning.tables import (
    ListShape,
    Order,
    Search,
    Sorting,
    is_worth_searching,
    order_for,
    search_for,
    sorting_for,
)

DECODE_ROWS = 64


@dataclass(frozen=True)
class ForwardPlan:
    attend: Launch
    out: Shape
    out_strides: Shape
    dtype: torch.dtype
    order: Order | None = None
    search: Search | None = None
    sorting: Sorting | None = None
    splits: int = 1
    merge: Launch | None = None
    guard: Guard | None = None
    probes: bool = False
    """Whether a mod computes an index, which only a probe can find to be out of range."""
    softmax: bool = True
    with_lse: Routine = field(default_factory=Routine, init=False, compare=False)
    without_lse: Routine = field(default_factory=Routine, init=False, compare=False)


def scalars_for(inputs: Inputs, options: AttentionOptions) -> Scalars:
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
        **{name: strides_for(x.shape, x.strides) for name, x in dict(q=q, k=k, v=v).items()},
    )


@functools.lru_cache(maxsize=2048)
def plan_for(
    options: AttentionOptions,
    sms: int,
    is_tuned: bool,
    bits: Shape,
    probing: bool,
    lists: int,
    *specs: SpecFields | None,
) -> ForwardPlan | list[str]:
    """The plan, or else the names of the inputs that must first be copied. `bits` are those of the mods' integers.

    `is_tuned` says that the call is in 16 bits on sm90, for which tiles and schedules are fitted to the shape. With
    `probing`, the mods make way for their probes, and the kernel is run as it is written.
    """
    inputs, listed, captured = split_specs(lists, specs)
    named = {f"`{name}`": spec for name, spec in inputs._asdict().items() if spec}
    check_devices(named | ({"the live tiles": listed[0]} if listed else {}), captured)
    check(inputs, options)
    if awkward := unaddressable(inputs._asdict()):
        return awkward

    n = scalars_for(inputs, options)
    extents = extents_of(inputs, n)
    helpers = helpers_for(options.tape, types_of(captured), extents.widths(bits))
    longest = check_plain_reads(helpers, captured, extents)
    if probing and helpers.probes:
        helpers = Helpers(*helpers.probes)
    sorting = sorting_for(ListShape.of(listed)) if listed and not options.searched else None
    if listed:
        n = n._replace(lists=(sorting.lists if sorting else ListShape.of(listed)).layout)
    decodes = not inputs.q_offsets and (n.q_len <= DECODE_ROWS or (options.splits or 1) > 1)
    planner = functools.partial(_decode, sms=sms) if decodes else _prefill
    plan = planner(inputs, options, helpers, layouts_of(captured), n, is_tuned)
    if probing:
        plan = replace(plan, attend=Launch(_as_written(plan.attend.kernel), plan.attend.grid, *plan.attend.fixed))
    guard = guard_for(inputs, n, longest)
    return replace(plan, sorting=sorting, guard=guard, probes=helpers.probes is not None, softmax=options.softmax)


@functools.cache
def _as_written(kernel: Kernel) -> Kernel:
    """For the simulator, which runs that without waiting for the passes."""
    return unscheduled(warps=4, do_not_specialize=attention.UNSPECIALISED)(kernel.fn)


def _output(inputs: Inputs) -> tuple[Shape, Shape]:
    shape = (*inputs.q.shape[:3], inputs.v.shape[3])
    return shape, output_strides(inputs.q.strides, shape)


def _prefill(
    inputs: Inputs, options: AttentionOptions, helpers: Helpers, layouts: Shape, n: Scalars, is_tuned: bool
) -> ForwardPlan:
    (batch, heads, *_), order, search = inputs.q.shape, order_for(inputs, n.q_len, n.kv_len), None
    grid = order.slots if order else cdiv(n.q_len, BLOCK), heads, batch
    if n.lists is None and is_worth_searching(inputs, helpers, grid):
        search = search_for(inputs, helpers, layouts, grid, n)
        n = n._replace(lists=search.lists.layout)
    out, strides = _output(inputs)
    n = n._replace(out=strides_for(out, strides), lse=contiguous_strides((*out[:3], 1)))
    tiling = tiling_for(inputs, options, helpers, BLOCK, may_cut=is_tuned)
    if is_tuned and not order and suits_small_tiles(tiling, n, math.prod(grid)):
        tiling, grid = replace(tiling, rows=SMALL_TILE, keys=SMALL_TILE), (cdiv(n.q_len, SMALL_TILE), heads, batch)
    schedule = schedule_for(tiling, n) if is_tuned else None
    attend = Launch(attention.prefill, grid, layouts, n, helpers.score_mod, helpers.mask_mod, tiling, schedule=schedule)
    return ForwardPlan(attend, out, strides, inputs.q.dtype, order, search)


@functools.lru_cache(maxsize=64)
def _merge(out: Shape, strides: Strides, splits: int, softmax: bool, *_spec: torch.dtype | torch.device) -> Launch:
    """It serves keys of any length. `_spec` is the rest of what a `Launch` needs to be the same at every call."""
    batch, heads, q_len, dim = out
    n = Scalars(None, None, splits=splits, out=strides)
    return Launch.on_one_axis(merge_splits, (q_len, heads, batch), n, dim, softmax)


def _decode(
    inputs: Inputs, options: AttentionOptions, helpers: Helpers, layouts: Shape, n: Scalars, is_tuned: bool, sms: int
) -> ForwardPlan:
    (batch, heads, *_), tiling = inputs.q.shape, tiling_for(inputs, options, helpers, DECODE_ROWS)
    one_list = n.lists is None or (n.lists.head_stride == 0 and n.q_len <= options.list_rows)
    stacked = max(n.group, 1) if one_list else 1
    grid = cdiv(n.q_len * stacked, tiling.rows), heads // stacked, batch
    is_streamed = is_tuned and streams(tiling, n, helpers)
    tiling, splits, schedule = choose_reading(inputs, n, tiling, grid, options.splits, sms, is_streamed)

    (out, strides), q = _output(inputs), inputs.q
    written, final = (splits * batch, *out[1:]), strides_for(out, strides)
    merge = _merge(out, final, splits, options.softmax, q.dtype, q.device) if splits > 1 else None
    n = n._replace(
        batch=batch,
        stacked=stacked,
        splits=splits,
        out=contiguous_strides(written) if merge else final,
        lse=contiguous_strides((*written[:3], 1)),
    )
    grid = grid[0] * splits, *grid[1:]
    attend = Launch(attention.decode, grid, layouts, n, helpers.score_mod, helpers.mask_mod, tiling, schedule=schedule)
    return ForwardPlan(attend, out, strides, inputs.q.dtype, splits=splits, merge=merge)
