"""Choose the tiles and the schedule of a forward pass."""

import functools

from attncc.library.kernels import pieces
from attncc.library.kernels.arguments import Scalars, Tiling
from attncc.library.mods.helpers import Helpers
from attncc.library.planning.request import BLOCK, AttentionOptions, Inputs, Setting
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


@functools.cache
def _widths(head_dim: int, cut: bool) -> list[int]:
    """Of a tile's pieces. Triton's wrapper would make this a tenth of a plan's time, and each token has a plan."""
    return [pieces.width(head_dim, cut, index) for index in range(pieces.count(head_dim, cut))]


def _holds_values(inputs: Inputs) -> bool:
    """For a k and a v that start at one address: whether the first pieces of a tile of K are a tile of V."""
    k, v = inputs[1:3]
    same_rows = all(size == 1 or x == y for size, x, y in zip(k.shape[:3], k.strides, v.strides, strict=False))
    of_keys, of_values = _widths(k.shape[3], True), _widths(v.shape[3], True)
    return same_rows and v.shape[3] <= k.shape[3] and of_keys[: len(of_values)] == of_values


def step_on_other_gpus(head_dim: int) -> int:
    """The rows of a tile that a loop streams, such that 99 KiB of shared memory are enough."""
    return 64 if head_dim <= 128 else 32 if head_dim <= pieces.WIDEST else 16


def tiling_for(
    inputs: Inputs, options: AttentionOptions, helpers: Helpers, rows: int, setting: Setting, may_cut: bool = False
) -> Tiling:
    head_dim, value_dim = inputs.q.shape[3], inputs.v.shape[3]
    page_size = max(inputs.k.shape[2], 1) if inputs.page_table else None
    values_in_keys = setting.same_start and not setting.fp8 and _holds_values(inputs)
    cut = (may_cut and page_size is None) or values_in_keys or head_dim > pieces.WIDEST
    fits = sum(_widths(head_dim, cut)) <= 192 and value_dim <= 128 and not inputs.kv_indices
    keys = 128 if fits and not helpers.reads_tiles and (page_size or 128) % 128 == 0 else 64
    if not setting.is_scheduled:
        keys = step_on_other_gpus(max(head_dim, value_dim))
    listed = options.list_rows, options.list_keys
    flags = dict(softmax=options.softmax, negative=(options.scale or 0) < 0, values_in_keys=values_in_keys)
    return Tiling(head_dim, value_dim, rows, keys, page_size, *listed, cut, **flags)


def _has_narrow_band(n: Scalars) -> bool:
    return n.before is not None and n.after is not None and n.before + n.after <= _NARROW_BAND


def _scores_computed(n: Scalars, mean_keys: int, side: int) -> int:
    """About how many a head has in square tiles of this side. A causal edge adds half a tile to each row."""
    keys = cdiv(n.kv_len, side) * side if n.after is None else mean_keys + side // 2
    return cdiv(n.q_len, side) * side * keys


def _mean_keys(n: Scalars) -> int:
    """That a query sees, if nothing hides those before it."""
    return n.kv_len if n.after is None else min(n.kv_len - min(n.q_len, n.kv_len) // 2 + n.after, n.kv_len)


def suits_small_tiles(tiling: Tiling, n: Scalars, programs: int) -> bool:
    """For a prefill in 16 bits on sm90 that is not packed. Each of the `programs` would take a large tile."""
    if programs < _ENOUGH_PROGRAMS or n.lists is not None:
        return False
    dim, mean_keys = max(tiling.head_dim, tiling.value_dim), _mean_keys(n)
    if dim <= 64:
        return mean_keys <= _FEW_KEYS or _has_narrow_band(n)
    small, large = (_scores_computed(n, mean_keys, side) for side in (SMALL_TILE, BLOCK))
    return dim <= 128 and mean_keys <= _FEW_KEYS and small <= _WORTH_RELOADING * large


def schedule_for(tiling: Tiling, n: Scalars) -> Schedule | None:
    """For a prefill in 16 bits on sm90. None stands for the kernel's own."""
    return _FOR_FEW_STEPS if tiling.rows == SMALL_TILE or _has_narrow_band(n) else None
