"""Choose the tiles and the schedule of a forward pass."""

import functools

from attncc.library.kernels import pieces
from attncc.library.kernels.arguments import Scalars, Tiling
from attncc.library.mods.helpers import Helpers
from attncc.library.planning.request import BLOCK, AttentionOptions, Inputs
from attncc.library.planning.specs import cdiv
from attncc.schedule import Schedule

_NARROW_BAND = 2 * BLOCK
_FOR_FEW_STEPS = Schedule(softmax="eager", interleave=False)
"""Where a query sees at most `_NARROW_BAND` keys beside its own, a program has too few steps to fill a pipeline, and
most are masked. On sm90 the plainest code is then the fastest."""

SMALL_TILE, _FEW_KEYS = 64, 320
"""Where queries see no more keys than this on average, square tiles of half the size waste less at the edges. Several
CTAs then share an SM, and each hides the start and the end of the others' programs."""

_WORTH_RELOADING = 0.9
"""Small tiles load the keys twice as often. Above head dim 64 that pays only if they leave this share of the work."""

_ENOUGH_PROGRAMS = 128
"""With fewer large tiles, a call is over in microseconds, and not worth compiling another kernel for."""

_columns = functools.cache(lambda head_dim, cut: pieces.columns(head_dim, cut))
"""Triton's wrapper makes this a tenth of a plan's time, and generation has a plan for each token."""


def tiling_for(inputs: Inputs, options: AttentionOptions, helpers: Helpers, rows: int, may_cut: bool = False) -> Tiling:
    head_dim, value_dim = inputs.q.shape[3], inputs.v.shape[3]
    page_size = max(inputs.k.shape[2], 1) if inputs.page_table else None
    cut = may_cut and page_size is None
    fits = _columns(head_dim, cut) <= 192 and value_dim <= 128
    keys = 128 if fits and not helpers.reads_tiles and (page_size or 128) % 128 == 0 else 64
    listed = options.list_rows, options.list_keys
    flags = dict(softmax=options.softmax, negative=(options.scale or 0) < 0)
    return Tiling(head_dim, value_dim, rows, keys, page_size, *listed, cut, **flags)


def _has_narrow_band(n: Scalars) -> bool:
    return n.before is not None and n.after is not None and n.before + n.after <= _NARROW_BAND


def _scores_computed(n: Scalars, side: int) -> int:
    """About how many a head has in square tiles of this side. A causal edge adds half a tile to each row."""
    keys = cdiv(n.kv_len, side) * side if n.after is None else _mean_keys(n) + side // 2
    return cdiv(n.q_len, side) * side * keys


def _mean_keys(n: Scalars) -> int:
    """That a query sees, if nothing hides those before it."""
    return n.kv_len if n.after is None else min(n.kv_len - min(n.q_len, n.kv_len) // 2 + n.after, n.kv_len)


def suits_small_tiles(tiling: Tiling, n: Scalars, programs: int) -> bool:
    """For a prefill in 16 bits on sm90 that is not packed. Each of the `programs` would take a large tile."""
    dim, is_short = max(tiling.head_dim, tiling.value_dim), _mean_keys(n) <= _FEW_KEYS
    if programs < _ENOUGH_PROGRAMS or n.lists is not None:
        return False
    if dim <= 64:
        return is_short or _has_narrow_band(n)
    return dim <= 128 and is_short and _scores_computed(n, SMALL_TILE) <= _WORTH_RELOADING * _scores_computed(n, BLOCK)


def schedule_for(tiling: Tiling, n: Scalars) -> Schedule | None:
    """For a prefill in 16 bits on sm90. None stands for the kernel's own."""
    return _FOR_FEW_STEPS if tiling.rows == SMALL_TILE or _has_narrow_band(n) else None
