"""Choose the tiles and the schedule of a forward pass."""

import functools

from attncc.library.kernels import pieces
from attncc.library.kernels.arguments import Scalars, Tiling
from attncc.library.mods.helpers import Helpers
from attncc.library.planning.request import BLOCK, AttentionOptions, Inputs
from attncc.schedule import Schedule

_NARROW_BAND = 2 * BLOCK
_FOR_NARROW_BANDS = Schedule(softmax="eager", interleave=False)
"""Where a query sees at most `_NARROW_BAND` keys beside its own, a program has too few steps to fill a pipeline, and
most are masked. On sm90 the plainest code is then the fastest."""

_columns = functools.cache(lambda head_dim, cut: pieces.columns(head_dim, cut))
"""Triton's wrapper makes this a tenth of a plan's time, and generation has a plan for each token."""


def tiling_for(inputs: Inputs, options: AttentionOptions, helpers: Helpers, rows: int, may_cut: bool = False) -> Tiling:
    head_dim, value_dim = inputs.q.shape[3], inputs.v.shape[3]
    page_size = max(inputs.k.shape[2], 1) if inputs.page_table else None
    cut = may_cut and page_size is None
    fits = _columns(head_dim, cut) <= 192 and value_dim <= 128
    keys = 128 if fits and not helpers.reads_tiles and (page_size or 128) % 128 == 0 else 64
    listed = options.list_rows, options.list_keys
    return Tiling(head_dim, value_dim, rows, keys, page_size, *listed, cut, softmax=options.softmax)


def schedule_for(n: Scalars) -> Schedule | None:
    """For a prefill in 16 bits on sm90. None stands for the kernel's own."""
    is_narrow = n.before is not None and n.after is not None and n.before + n.after <= _NARROW_BAND
    return _FOR_NARROW_BANDS if is_narrow else None
