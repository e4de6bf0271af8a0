"""Plan the kernel whose rows are stacks of heads: for decoding, wide heads, `kv_indices` and mixed batches."""

import functools
from dataclasses import replace

import torch

from attncc.library.kernels import attention
from attncc.library.kernels.arguments import Scalars, Strides, Tiling
from attncc.library.kernels.pieces import WIDEST
from attncc.library.kernels.sequences import Stacking
from attncc.library.kernels.splits import merge_shares, merge_splits
from attncc.library.planning.decoding import DECODE_ROWS, choose_reading, keys_seen, streams
from attncc.library.planning.forward_plan import ForwardPlan, Problem
from attncc.library.planning.forward_tiles import tiling_for
from attncc.library.planning.launch import Launch
from attncc.library.planning.request import BLOCK, LONGEST
from attncc.library.planning.specs import Shape, cdiv, contiguous_strides, strides_for
from attncc.library.planning.tables import Search, Survey, is_worth_searching, search_for, survey_for
from attncc.library.planning.work import order_for
from attncc.schedule import Schedule

_FEWEST_SURVEYED = 1024
"""Fewer keys are read in less time than it takes to find those that a mask hides."""

_MOST_GATHERED = 256
"""Stacks that go through pointers make a prefill a sixth slower. So their sequences have no more queries on average."""

_SHARES_PER_SM, _LEAST_SHARE, _MOST_SHARING_QUERIES = 2, 2048, 16
"""In a packed batch: the splits that all the keys together would give each SM, their keys, and who may have any."""


def _is_wide(problem: Problem) -> bool:
    return max(problem.inputs.q.shape[3], problem.inputs.v.shape[3]) > WIDEST


def suits_stacks(problem: Problem) -> bool:
    """The host cannot see a packed batch's lengths. But if it has a cache, some sequences may well have one query."""
    inputs, options, setting, helpers, _, n = problem
    if _is_wide(problem) or inputs.kv_indices:
        return True
    if not inputs.q_offsets:
        return n.q_len <= DECODE_ROWS or (options.splits or 1) > 1
    has_cache = bool(inputs.page_table) or n.kv_len > n.q_len
    is_cheap = _fits_boxes(problem, n.group) or n.q_len <= _MOST_GATHERED * (inputs.q_offsets.shape[0] - 1)
    return has_cache and n.group > 1 and is_cheap and not setting.fp8 and not helpers.mask_needs_search


def _stacked(n: Scalars, rows: int) -> int:
    """Heads share a tile if they have the same lists."""
    if n.count is not None:
        return cdiv(n.group, rows) * rows
    heads = n.group if n.lists is None or n.lists.head_stride == 0 or n.lists.group % max(n.group, 1) == 0 else 1
    return heads if 0 < heads * (n.q_len + BLOCK) < LONGEST else 1


def _fits_boxes(problem: Problem, stacked: int) -> bool:
    """Whether the copy engine can move stacks of queries and outputs. Each height then has a kernel of its own."""
    n, is_power_of_2 = problem.n, stacked.bit_count() == 1
    return problem.setting.is_tuned and is_power_of_2 and stacked <= n.group and (stacked == 1 or n.q.head != 0)


def _search(problem: Problem) -> Search | Survey | None:
    inputs, _, _, helpers, layouts, n = problem
    if n.lists is not None or n.count is not None:
        return None
    if n.q_len <= DECODE_ROWS:
        is_worth_it = helpers.mask_needs_search and keys_seen(n) >= _FEWEST_SURVEYED
        return survey_for(inputs, helpers, layouts, n) if is_worth_it else None
    grid = cdiv(n.q_len, BLOCK), *inputs.q.shape[1::-1]
    return search_for(inputs, helpers, layouts, grid, n) if is_worth_searching(inputs, helpers, grid) else None


@functools.lru_cache(maxsize=64)
def _merge(out: Shape, strides: Strides, splits: int, softmax: bool, *_spec: torch.dtype | torch.device) -> Launch:
    """It serves keys of any length. `_spec` is the rest of what a `Launch` needs to be the same at every call."""
    batch, heads, q_len, dim = out
    n = Scalars(None, None, splits=splits, out=strides)
    return Launch.on_one_axis(merge_splits, (q_len, heads, batch), n, dim, softmax)


def _launch(problem: Problem, grid: Shape, n: Scalars, tiling: Tiling, schedule: Schedule | None) -> Launch:
    mods = problem.helpers.score_mod, problem.helpers.mask_mod
    return Launch(attention.stacked, grid, problem.layouts, n, *mods, tiling, schedule=schedule)


def plan_stacks(problem: Problem) -> ForwardPlan:
    inputs, options, setting, helpers, _, n = problem
    (batch, heads, *_), tiling = inputs.q.shape, tiling_for(inputs, options, helpers, DECODE_ROWS, setting)
    if search := _search(problem):
        n = n._replace(lists=search.lists.layout)
    stacked = _stacked(n, tiling.rows)
    grid = cdiv(n.q_len * stacked, tiling.rows), inputs.k.shape[1] if inputs.kv_indices else heads // stacked, batch
    if n.lists is not None and n.q_len == 1 and "h" not in helpers.mask_inputs:  # all the rows see the same keys
        tiling = replace(tiling, splits_lists=True)
    is_streamed = setting.is_tuned and streams(tiling, n, helpers)
    splits = options.splits if n.q_len <= DECODE_ROWS else options.splits or 1
    tiling, splits, schedule = choose_reading(inputs, n, tiling, grid, splits, setting.sms, is_streamed)
    is_prefill = n.q_len > DECODE_ROWS and splits == 1
    if is_prefill and _fits_boxes(problem, stacked):
        tiling = replace(tiling, stacked=stacked)
    (out, strides), q = problem.output, inputs.q
    written, final = (splits * batch, *out[1:]), strides_for(out, strides)
    merge = _merge(out, final, splits, options.softmax, q.dtype, q.device) if splits > 1 else None
    n = n._replace(
        batch=batch,
        stacked=stacked,
        splits=None if is_prefill else splits,
        out=contiguous_strides(written) if merge else final,
        lse=contiguous_strides((*written[:3], 1)),
    )
    attend = _launch(problem, (grid[0] * splits, *grid[1:]), n, tiling, schedule)
    return ForwardPlan(attend, out, strides, q.dtype, search=search, splits=splits, merge=merge)


def _stacking(problem: Problem, rows: int) -> Stacking:
    """The length of a split follows from the shapes alone, so that no sequence's bits depend on the others."""
    inputs, n = problem.inputs, problem.n
    stacked, sequences = _stacked(n, rows), inputs.q_offsets.shape[0] - 1
    few = max(min(rows // stacked, _MOST_SHARING_QUERIES), 1)
    keys = min(inputs.k.shape[0] * inputs.k.shape[2], sequences * n.kv_len) if inputs.page_table else n.kv_len
    programs = max(inputs.q.shape[1] // stacked * cdiv(few * stacked, rows), 1)
    share = max(cdiv(keys * programs, _SHARES_PER_SM * problem.setting.sms), _LEAST_SHARE)
    can_split = keys_seen(n) >= 2 * share
    return Stacking(stacked, few, min(share, LONGEST), keys // share if can_split else 0)


def plan_packed_stacks(problem: Problem) -> ForwardPlan:
    """One kernel serves prefills and decodes alike, so that the tensor cores and the memory are busy at once."""
    inputs, options, setting, helpers, _, n = problem
    tiling = tiling_for(inputs, options, helpers, DECODE_ROWS if _is_wide(problem) else BLOCK, setting)
    stacking, (out, strides) = _stacking(problem, tiling.rows), problem.output
    order = order_for(inputs, n.q_len, n.kv_len, tiling.rows, stacking)
    assert order is not None
    heads, dim = out[1], out[3]
    n = n._replace(out=strides_for(out, strides), lse=contiguous_strides((*out[:3], 1)))
    n = n._replace(stacked=stacking.stacked, shares=Strides(heads * stacking.few, stacking.few, 1))
    merged = Scalars(None, None, out=n.out, lse=n.lse, shares=n.shares)
    merge = Launch.on_one_axis(merge_shares, (heads, stacking.shares, 1), merged, dim, options.softmax)
    if _fits_boxes(problem, stacking.stacked):
        tiling = replace(tiling, stacked=stacking.stacked)
    attend = _launch(problem, (order.slots, heads // stacking.stacked, 1), n, tiling, None)
    return ForwardPlan(attend, out, strides, inputs.q.dtype, order, merge=merge)
