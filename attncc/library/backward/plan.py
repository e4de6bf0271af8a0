"""Choose the backward kernels, their tiles and their grids. As in the forward pass, a plan serves many calls."""

import functools
import os
from dataclasses import dataclass
from typing import Any, NamedTuple

from attncc.errors import LaunchError
from attncc.library import arguments, tiles
from attncc.library.arguments import Strides
from attncc.library.backward import companions, kernels
from attncc.library.backward.arguments import Scalars, Tiling
from attncc.library.companions import order_work
from attncc.library.launch import Launch
from attncc.library.mods.derivatives import derivatives_for
from attncc.library.mods.helpers import Helpers, helpers_for
from attncc.library.plan import (
    LIST_WIDTH,
    Search,
    Shape,
    _contiguous,
    _list_layout,
    _scalars,
    _strides,
    cdiv,
    layouts_of,
    output_strides,
    search_for,
)
from attncc.library.request import BLOCK, Inputs, Options, Spec
from attncc.schedule import Schedule
from attncc.target import Target

_MOST_COLUMNS = 256
"""Of dK and dV together, beyond which their accumulators do not fit in registers."""

_SCHEDULES = {"1": Schedule(), "2": Schedule(ctas=2)}


class Needs(NamedTuple):
    """What a backward pass is asked for, besides the gradients of q, k and v."""

    deterministic: bool = False
    sinks: bool = False
    captured: tuple[int, ...] = ()
    """The numbers of the captured tensors that need a gradient."""


@dataclass(frozen=True)
class Order:
    """How to fill the table of work for a packed batch."""

    launch: Launch
    slots: int


@dataclass(frozen=True)
class Plan:
    prepare: Launch
    padded_len: int
    by_keys: dict[tuple[str, ...], Launch]
    """For each launch, the gradients that it gives."""
    by_queries: Launch | None
    convert: Launch | None
    query_order: Order | None
    key_order: Order | None
    search: Search | None
    transpose: Search | None


def _order(sequences: int, held: int, others: int) -> Order:
    slots = held // BLOCK + min(sequences + 2, held)
    return Order(Launch(order_work, (sequences + 2,), (sequences, slots, held, others, others), BLOCK), slots)


def _like(x: Spec) -> Strides:
    return _strides(x.shape, output_strides(x.strides, x.shape))


def _backward_scalars(inputs: Inputs, do: Spec, options: Options) -> Scalars:
    n, (_, heads, q_len, _) = _scalars(inputs, options), inputs.q.shape
    shared = {name: getattr(n, name) for name in ("q_len", "kv_len", "before", "after", "scale", "softcap", *"qkv")}
    spare = inputs.q_offsets.shape[0] if inputs.q_offsets else 0
    return Scalars(
        **shared,
        group=n.group if n.group > 1 else None,
        heads=heads,
        padded_len=(cdiv(q_len, BLOCK) + spare) * BLOCK,
        do=_strides(do.shape, do.strides),
        **{f"d{name}": _like(getattr(inputs, name)) for name in "qkv"},
    )


def _search(inputs: Inputs, helpers: Helpers, layouts: Shape, n: Scalars, grid: Shape) -> Search:
    blocks, heads, batch = grid
    by_batch = "b" in helpers.mask_inputs or inputs.kv_lengths
    grid = blocks, heads if "h" in helpers.mask_inputs else 1, batch if by_batch else 1
    return search_for(helpers, layouts, grid, arguments.Scalars(n.q_len, n.kv_len, n.before, n.after))


def _transposition(n: Scalars, counts: Shape, key_blocks: int, options: Options) -> Search:
    """Lists that a search has kept short stay so. A `BlockMask`'s cannot: a run would show blocks that it hides."""
    batch, heads, query_blocks = counts
    shortened = n.lists.cut_width == LIST_WIDTH < cdiv(n.kv_len, options.list_keys)
    width = max(min(query_blocks, LIST_WIDTH) if shortened else query_blocks, 1)
    counts = (batch, heads, key_blocks)
    scalars = Scalars(n.q_len, n.kv_len, lists=_list_layout(counts, width, width))
    launch = Launch(companions.transpose_lists, counts[::-1], scalars, n.lists, query_blocks, options.list_keys)
    return Search(launch, counts, width)


def _tilings(inputs: Inputs, options: Options, target: Target) -> tuple[Tiling, Tiling]:
    """For the programs that hold keys, and for those that hold queries."""
    dims, lists = (inputs.q.shape[3], inputs.v.shape[3]), (options.list_rows, options.list_keys)
    step = 32 if min(dims) > 128 else 64
    rows = BLOCK if target.tensor_columns and max(dims) <= 128 else step
    return Tiling(*dims, rows, BLOCK, *lists), Tiling(*dims, BLOCK, step, *lists)


def schedule_of_keys() -> Schedule:
    """Clusters are for those who ask, until they have run on hardware."""
    if (ctas := os.environ.get("ATTNCC_BACKWARD_CTAS") or "1") not in ("1", "2"):
        raise LaunchError(f"ATTNCC_BACKWARD_CTAS must be 1 or 2, not {ctas!r}")
    return _SCHEDULES[ctas]


@functools.lru_cache(maxsize=256)
def plan_for(options: Options, needs: Needs, target: Target, schedule: Schedule, lists: int, *specs: Any) -> Plan:
    """`specs` are those of the output, its gradient and the LSE's, and then as in the forward pass."""
    (out, do, _, *known), count = [spec and Spec(*spec) for spec in specs], len(Inputs._fields)
    inputs, listed, captured = Inputs(*known[:count]), known[count : count + lists], known[count + lists :]
    types, layouts = [(spec.dtype, spec.shape) for spec in captured], layouts_of(captured)
    helpers, derivatives = helpers_for(options.tape, types), derivatives_for(options.tape, types, needs.captured)
    n, (batch, heads, *_), kv_heads = _backward_scalars(inputs, do, options), inputs.q.shape, inputs.k.shape[1]

    query_order = key_order = None
    if inputs.q_offsets:
        sequences = inputs.q_offsets.shape[0] - 1
        query_order, key_order = _order(sequences, n.q_len, n.kv_len), _order(sequences, n.kv_len, n.q_len)
    query_grid = (query_order.slots if query_order else cdiv(n.q_len, BLOCK), heads, batch)
    key_grid = (key_order.slots if key_order else cdiv(n.kv_len, BLOCK), kv_heads, batch)

    search = transpose = None
    if listed or helpers.mask_reads_tensors:
        search = None if listed else _search(inputs, helpers, layouts, n, query_grid)
        counts = search.counts if search else tuple(listed[0].shape)
        widths = (search.width, search.width) if search else (listed[1].shape[3], listed[3].shape[3])
        n = n._replace(lists=_list_layout(counts, *widths))
        transpose = _transposition(n, counts, cdiv(key_grid[0] * BLOCK, options.list_keys), options)

    of_keys, of_queries = _tilings(inputs, options, target)
    wide = tiles.padded(of_keys.head_dim) + tiles.padded(of_keys.value_dim) > _MOST_COLUMNS
    fused = not (wide or needs.deterministic or derivatives.terms)
    mods, summed = (derivatives.score_mod, helpers.mask_mod), n._replace(dq=_contiguous(inputs.q.shape))
    key_scalars = summed._replace(lists=transpose and _list_layout(transpose.counts, transpose.width, transpose.width))
    groups = [("dq", "dk", "dv")] if fused else [("dk",), ("dv",)] if wide else [("dk", "dv")]
    fixed = layouts, key_scalars, *mods, of_keys
    by_keys = {group: Launch(kernels.by_keys, key_grid, *fixed, schedule=schedule) for group in groups}
    by_queries = Launch(kernels.by_queries, query_grid, layouts, n, *mods, derivatives.terms, of_queries)

    plain = summed._replace(before=None, after=None, lists=None, softcap=None, group=None)
    prepare = Launch(companions.prepare, query_grid, plain, _strides(out.shape, out.strides), of_queries)
    convert = Launch(companions.convert, (cdiv(n.q_len, BLOCK), heads, batch), plain, n.dq, of_queries)
    last = (None, convert) if fused else (by_queries, None)
    return Plan(prepare, n.padded_len, by_keys, *last, query_order, key_order, search, transpose)
