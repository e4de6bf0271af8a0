"""Plan the backward pass for `kv_indices`."""

import functools

from attncc.library.kernels import pieces
from attncc.library.kernels.arguments import Tiling
from attncc.library.kernels.backward.chosen import Gradients, by_chosen_keys
from attncc.library.mods.derivatives import derivatives_for
from attncc.library.mods.helpers import helpers_for
from attncc.library.planning.forward import scalars_for
from attncc.library.planning.launch import Launch
from attncc.library.planning.ranges import extents_of
from attncc.library.planning.request import BLOCK, AttentionOptions, split_specs
from attncc.library.planning.specs import (
    Shape,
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

_KEYS, _FEWEST_ROWS, _MOST_ROWS = 32, 16, 32
"""Of a tile. With these, shared memory holds the widest heads."""


@functools.lru_cache(maxsize=256)
def plan_for(
    options: AttentionOptions, needs_sinks: bool, learned: Shape, bits: Shape, *specs: SpecFields | None
) -> Launch | list[str]:
    """The launch, or else the names of the tensors that must first be copied. `specs` are as in `backward.plan_for`."""
    (out, do, _), (inputs, _, captured) = as_specs(specs[:3]), split_specs(0, specs[3:])
    if awkward := unaddressable(inputs._asdict() | dict(out=out, do=do)):
        return awkward
    (q, k, v), n, types = inputs[:3], scalars_for(inputs, options), types_of(captured)
    widths = extents_of(inputs, n).widths(bits)
    derivatives = derivatives_for(options.tape, types, widths, learned)
    mods = derivatives.score_mod, helpers_for(options.tape, types, widths).mask_mod, derivatives.terms
    rows, page_size = _FEWEST_ROWS if n.group <= _FEWEST_ROWS else _MOST_ROWS, k.shape[2] if inputs.page_table else None
    cut = q.shape[3] > pieces.WIDEST
    tiling = Tiling(q.shape[3], v.shape[3], rows, _KEYS, page_size, BLOCK, BLOCK, cut, softmax=options.softmax)
    tiles = cdiv(n.group, rows)
    n = n._replace(stacked=tiles * rows, out=strides_for(out.shape, out.strides))
    n = n._replace(lse=contiguous_strides((*q.shape[:3], 1)))
    dq = strides_for(q.shape, output_strides(q.strides, q.shape))
    strides = Gradients(strides_for(do.shape, do.strides), dq, contiguous_strides(k.shape), contiguous_strides(v.shape))
    grid = n.q_len * tiles, k.shape[1], q.shape[0]
    return Launch.on_one_axis(by_chosen_keys, grid, layouts_of(captured), n, strides, *mods, tiling)
