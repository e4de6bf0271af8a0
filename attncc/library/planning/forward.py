"""Check a forward pass, and choose its kernel. For `prefill`, also its tiles and its grid."""

import functools
import math
from dataclasses import replace

from attncc.driver.kernel import Kernel
from attncc.driver.unscheduled import unscheduled
from attncc.library.kernels import attention
from attncc.library.kernels.arguments import Dropout, Scalars
from attncc.library.kernels.pieces import WIDEST
from attncc.library.mods.helpers import Helpers, helpers_for
from attncc.library.planning.forward_plan import ForwardPlan, Problem
from attncc.library.planning.forward_tiles import SMALL_TILE, schedule_for, suits_small_tiles, tiling_for
from attncc.library.planning.launch import Launch
from attncc.library.planning.ranges import check_plain_reads, extents_of, guard_for
from attncc.library.planning.request import (
    BLOCK,
    LONGEST,
    AttentionOptions,
    Inputs,
    Setting,
    check,
    check_devices,
    require,
    split_specs,
)
from attncc.library.planning.specs import (
    Shape,
    SpecFields,
    cdiv,
    contiguous_strides,
    layouts_of,
    strides_for,
    types_of,
    unaddressable,
)
from attncc.library.planning.stacks import plan_packed_stacks, plan_stacks, suits_stacks
from attncc.library.planning.tables import ListShape, is_worth_searching, search_for, sorting_for
from attncc.library.planning.work import order_for


def scalars_for(inputs: Inputs, options: AttentionOptions) -> Scalars:
    q, k, v, table, indices = *inputs[:3], inputs.page_table, inputs.kv_indices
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
        kv_indices=strides_for(indices.shape, indices.strides) if indices else None,
        count=indices.shape[3] if indices else None,
        dropout=Dropout.of(options.dropout) if inputs.seed else None,
        **{name: strides_for(x.shape, x.strides) for name, x in dict(q=q, k=k, v=v).items()},
    )


@functools.lru_cache(maxsize=2048)
def plan_for(
    options: AttentionOptions, setting: Setting, bits: Shape, lists: int, *specs: SpecFields | None
) -> ForwardPlan | list[str]:
    """The plan, or else the names of the inputs that must first be copied. `bits` are those of the mods' integers."""
    inputs, listed, captured = split_specs(lists, specs)
    named = {f"`{name}`": spec for name, spec in inputs._asdict().items() if spec}
    check_devices(named | ({"the live tiles": listed[0]} if listed else {}), captured)
    check(inputs, options)
    if setting.fp8:
        dim, way_out = max(inputs.q.shape[3], inputs.v.shape[3]), "pass bfloat16 or float16 inputs, with no `precision`"
        require(setting.is_scheduled, "FP8 attention needs an sm90 or sm100 GPU", way_out)
        require(dim <= WIDEST, f"FP8 attention takes head dims of up to {WIDEST}, not {dim}", way_out)
    if awkward := unaddressable(inputs._asdict()):
        return awkward
    n = scalars_for(inputs, options)
    extents = extents_of(inputs, n)
    helpers = helpers_for(options.tape, types_of(captured), extents.widths(bits))
    longest = check_plain_reads(helpers, captured, extents)
    if setting.probing and helpers.probes:
        helpers = Helpers(*helpers.probes)
    given = ListShape.of(listed, inputs) if listed else None
    sorting = sorting_for(given) if given and not options.searched else None
    if given:
        n = n._replace(lists=(sorting.lists if sorting else given).layout)
    problem = Problem(inputs, options, setting, helpers, layouts_of(captured), n)
    if suits_stacks(problem):
        plan = plan_packed_stacks(problem) if inputs.q_offsets else plan_stacks(problem)
    else:
        plan = _prefill(problem)
    if setting.probing:
        plan = replace(plan, attend=Launch(_as_written(plan.attend.kernel), plan.attend.grid, *plan.attend.fixed))
    guard = guard_for(inputs, n, longest)
    return replace(plan, sorting=sorting, guard=guard, probes=helpers.probes is not None, softmax=options.softmax)


@functools.cache
def _as_written(kernel: Kernel) -> Kernel:
    """For the simulator, which runs that without waiting for the passes."""
    return unscheduled(warps=4, do_not_specialize=attention.UNSPECIALISED)(kernel.fn)


def _prefill(problem: Problem) -> ForwardPlan:
    inputs, options, setting, helpers, layouts, n = problem
    (batch, heads, *_), order, search = inputs.q.shape, order_for(inputs, n.q_len, n.kv_len), None
    grid = order.slots if order else cdiv(n.q_len, BLOCK), heads, batch
    if n.lists is None and is_worth_searching(inputs, helpers, grid):
        search = search_for(inputs, helpers, layouts, grid, n)
        n = n._replace(lists=search.lists.layout)
    out, strides = problem.output
    n = n._replace(out=strides_for(out, strides), lse=contiguous_strides((*out[:3], 1)))
    tiling = tiling_for(inputs, options, helpers, BLOCK, setting, may_cut=setting.is_tuned)
    if setting.is_tuned and not order and suits_small_tiles(tiling, n, math.prod(grid)):
        tiling, grid = replace(tiling, rows=SMALL_TILE, keys=SMALL_TILE), (cdiv(n.q_len, SMALL_TILE), heads, batch)
    schedule = schedule_for(tiling, n) if setting.is_tuned else None
    attend = Launch(attention.prefill, grid, layouts, n, helpers.score_mod, helpers.mask_mod, tiling, schedule=schedule)
    return ForwardPlan(attend, out, strides, inputs.q.dtype, order, search)
