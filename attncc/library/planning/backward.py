"""Choose the backward kernels, their tiles and their grids. As in the forward pass, a plan serves many calls."""

import functools
import os
from dataclasses import dataclass, replace
from typing import NamedTuple

from attncc.errors import LaunchError
from attncc.library.kernels.arguments import Scalars, Strides
from attncc.library.kernels.backward import companions, gradients
from attncc.library.kernels.backward import sums as dq_sums
from attncc.library.kernels.backward.arguments import BackwardScalars
from attncc.library.mods.derivatives import derivatives_for
from attncc.library.mods.helpers import helpers_for
from attncc.library.planning.backward_tiles import choose_tiles
from attncc.library.planning.forward import scalars_for
from attncc.library.planning.key_splits import choose_splits
from attncc.library.planning.launch import Launch
from attncc.library.planning.ranges import extents_of
from attncc.library.planning.request import BLOCK, AttentionOptions, Inputs, split_specs
from attncc.library.planning.routine import Routine
from attncc.library.planning.specs import (
    Shape,
    Spec,
    SpecFields,
    as_specs,
    cdiv,
    contiguous_strides,
    layouts_of,
    output_strides,
    strides_for,
    types_of,
    unaddressable,
)
from attncc.library.planning.tables import LIST_WIDTH, ListShape, Search, search_for
from attncc.library.planning.work import Order, order_for
from attncc.schedule import Schedule
from attncc.target import Target

_SCHEDULES = {"1": Schedule(), "2": Schedule(ctas=2)}

_SMALL_CAP = 256
"""Under such a soft cap only a sink can make an LSE large, and then every weight is 0."""


class Needs(NamedTuple):
    """What a backward pass is asked for, besides the gradients of q, k and v."""

    deterministic: bool = False
    sinks: bool = False
    captured: tuple[int, ...] = ()
    """The numbers of the captured tensors that need a gradient."""
    row_sums: bool = False
    """Whether `by_queries` gives the rows' sums of dS, and no gradient is computed."""


@dataclass(frozen=True)
class Transposition:
    """How to turn lists of keys for each block of queries into lists of queries for each block of keys."""

    launch: Launch | None
    """Without one, PyTorch sorts the entries, and the lists lie end to end."""
    lists: ListShape


@dataclass(frozen=True)
class Sums:
    """A gradient's float32 scratch, and the launch that makes the gradient of it."""

    shape: Shape
    finish: Launch


@dataclass(frozen=True)
class BackwardPlan:
    prepare: Launch | None
    """Without a softmax there is none, since the rows have no statistics."""
    query_grid: Shape
    padded_len: int
    by_keys: dict[tuple[str, ...], Launch]
    """For each launch, the gradients that it gives."""
    by_queries: Launch | None
    """Without it, the programs that hold keys add to dQ's `sums`, or if there are none to dQ itself."""
    sums: Sums | None
    shares: dict[str, Sums]
    """Of dK and dV, where a tile of keys is split."""
    query_order: Order | None
    key_order: Order | None
    search: Search | None
    transpose: Transposition | None
    capped: bool
    """Whether the scores are known to be too small for any block to be coarse."""
    seeded: bool
    """Whether the products `q . k` start from the LSE."""
    routine: Routine | None
    """There is none if PyTorch's ops have a part in a result."""


def _like(x: Spec) -> Strides:
    return strides_for(x.shape, output_strides(x.strides, x.shape))


def _backward_scalars(inputs: Inputs, do: Spec, n: Scalars) -> BackwardScalars:
    _, heads, q_len, _ = inputs.q.shape
    shared = "q_len", "kv_len", "before", "after", "scale", "softcap", "dropout", *"qkv"
    spare = inputs.q_offsets.shape[0] if inputs.q_offsets else 0
    return BackwardScalars(
        **{name: getattr(n, name) for name in shared},
        group=n.group if n.group > 1 else None,
        heads=heads,
        padded_len=(cdiv(q_len, BLOCK) + spare) * BLOCK,
        do=strides_for(do.shape, do.strides),
        **{f"d{name}": _like(getattr(inputs, name)) for name in "qkv"},
    )


def _transposition(
    n: BackwardScalars, given: ListShape, key_blocks: int, options: AttentionOptions, are_given: bool
) -> Transposition:
    """Lists that a search has kept short stay so. Given ones cannot: a run would show blocks that they hide.

    So long ones that leave out most blocks are packed end to end, which keeps their memory linear in the length.
    """
    batch, heads, query_blocks = given.counts
    shortened = not are_given and given.cut_width == LIST_WIDTH < cdiv(n.kv_len, options.list_keys)
    width = max(min(query_blocks, LIST_WIDTH) if shortened else query_blocks, 1)
    lists = ListShape((batch, heads, key_blocks), width, width, group=given.group)
    if are_given and query_blocks > LIST_WIDTH and given.cut_width + given.whole_width < key_blocks:
        return Transposition(None, replace(lists, cut_width=query_blocks, whole_width=0))
    own, other = (replace(shape, group=1).layout for shape in (lists, given))  # the grid has the lists' own heads
    fixed = BackwardScalars(n.q_len, n.kv_len, lists=own), other, query_blocks, options.list_keys
    return Transposition(Launch.on_one_axis(companions.transpose_lists, lists.counts[::-1], *fixed), lists)


def _shares(x: Spec, count: int) -> Sums:
    batch, heads, length, dim = x.shape
    shape, grid = (batch, heads * count, length, dim), (cdiv(length, companions.ADDED_ROWS.value), heads, batch)
    fixed = Scalars(length, length), count, contiguous_strides(shape), _like(x), dim
    return Sums(shape, Launch.on_one_axis(companions.add_shares, grid, *fixed))


def schedule_of_keys() -> Schedule:
    """Clusters are for those who ask, until they have run on hardware."""
    if (ctas := os.environ.get("ATTNCC_BACKWARD_CTAS") or "1") not in ("1", "2"):
        raise LaunchError(f"ATTNCC_BACKWARD_CTAS must be 1 or 2, not {ctas!r}")
    return _SCHEDULES[ctas]


@functools.lru_cache(maxsize=256)
def plan_for(
    options: AttentionOptions,
    needs: Needs,
    target: Target,
    sms: int,
    schedule: Schedule,
    bits: Shape,
    lists: int,
    *specs: SpecFields | None,
) -> BackwardPlan | list[str]:
    """The plan, or else the names of the tensors that must first be copied.

    `specs` are those of the output, its gradient and the LSE's, and then as in the forward pass.
    """
    (out, do, _), (inputs, listed, captured) = as_specs(specs[:3]), split_specs(lists, specs[3:])
    if awkward := unaddressable(inputs._asdict() | dict(out=out, do=do)):
        return awkward

    types, layouts = types_of(captured), layouts_of(captured)
    forward_scalars = scalars_for(inputs, options)
    widths = extents_of(inputs, forward_scalars).widths(bits)
    helpers = helpers_for(options.tape, types, widths)
    derivatives = derivatives_for(options.tape, types, widths, needs.captured)
    n, (batch, heads, *_), kv_heads = _backward_scalars(inputs, do, forward_scalars), inputs.q.shape, inputs.k.shape[1]

    query_order = order_for(inputs, n.q_len, n.kv_len)
    query_grid = (query_order.slots if query_order else cdiv(n.q_len, BLOCK), heads, batch)
    search = given = transpose = None
    if listed or helpers.mask_needs_search:
        search = None if listed else search_for(inputs, helpers, layouts, query_grid, n)
        given = search.lists if search else ListShape.of(listed, inputs)
        n = n._replace(lists=given.layout)

    may_add = not (needs.deterministic or needs.row_sums or derivatives.terms)
    chosen = choose_tiles(inputs, options, n, target, helpers, may_add, schedule.ctas)
    key_order = order_for(inputs, n.kv_len, n.q_len, chosen.first.keys)
    key_grid = (key_order.slots if key_order else cdiv(n.kv_len, chosen.first.keys), kv_heads, batch)
    if given:  # in a packed batch, each program has a list of its own
        key_blocks = key_grid[0] if key_order else cdiv(n.kv_len, options.list_keys)
        transpose = _transposition(n, given, key_blocks, options, are_given=bool(listed) and not options.searched)

    summed_rows = n.padded_len if dq_sums.are_flat(chosen.first) else n.q_len
    sums = batch, heads, summed_rows, dq_sums.width(chosen.first)
    has_sums, mods = chosen.adds and chosen.first.sums != "direct", (derivatives.score_mod, helpers.mask_mod)
    summed = n._replace(dq=contiguous_strides(sums)) if has_sums else n

    key_scalars, shares = summed._replace(lists=transpose and transpose.lists.layout), {}
    if (splits := choose_splits(inputs, n, chosen, sms)) > 1:
        shares = {f"d{name}": _shares(getattr(inputs, name), 1 if chosen.adds else splits) for name in "kv"}
        key_scalars = key_scalars._replace(splits=splits, **{x: contiguous_strides(shares[x].shape) for x in shares})
        key_grid = key_grid[0], kv_heads * splits, batch
    by_keys = {
        group: Launch(gradients.by_keys, key_grid, layouts, key_scalars, *mods, tiling, schedule=schedule)
        for group, tiling in chosen.of_keys.items()
    }
    rows = chosen.of_queries.rows
    tile_grid = (*query_grid[:2], BLOCK // rows) if query_order else (cdiv(n.q_len, rows), heads, batch)
    by_queries = Launch(gradients.by_queries, tile_grid, layouts, n, *mods, derivatives.terms, chosen.of_queries)

    # The small kernels are given only what they use, so that one compilation serves many calls.
    plain = summed._replace(before=None, after=None, lists=None, softcap=None, group=None, dropout=None)
    tiling = replace(chosen.first, stacked=1, descending=False)
    prepare = Launch.on_one_axis(companions.prepare, query_grid, plain, strides_for(out.shape, out.strides), tiling)
    uses_torch = needs.sinks or needs.captured or needs.row_sums or (transpose and transpose.launch is None)
    return BackwardPlan(
        prepare=prepare if options.softmax else None,
        query_grid=query_grid,
        padded_len=n.padded_len,
        by_keys=by_keys,
        by_queries=None if chosen.adds else by_queries,
        sums=Sums(sums, Launch.on_one_axis(companions.convert, query_grid, plain, n.dq, tiling)) if has_sums else None,
        shares=shares,
        query_order=query_order,
        key_order=key_order,
        search=search,
        transpose=transpose,
        capped=derivatives.score_mod is None and options.softcap is not None and abs(options.softcap) <= _SMALL_CAP,
        seeded=chosen.seeded,
        routine=Routine() if options.softmax and not uses_torch else None,
    )
