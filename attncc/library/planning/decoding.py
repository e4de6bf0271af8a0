"""Choose how decoding reads the keys: in which tiles, in how many splits, and with what hints for L2."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

from attncc.library.kernels.arguments import MOST_SPLITS, Scalars, Tiling
from attncc.library.mods.helpers import Helpers
from attncc.library.planning.request import Inputs
from attncc.library.planning.specs import Shape, cdiv
from attncc.runtime.checks import LONGEST_AXIS
from attncc.schedule import Schedule

DECODE_ROWS = 64
"""Of a tile. A call with no more queries than this decodes."""

_FEWEST_STEPS = 4
"""A split of fewer tiles would not repay the merge."""

# Of streaming, as measured on an H100.
_STREAMED_DIM, _STREAMED_KEYS, _STREAMS_PER_SM = 128, 64, 2
"""With tiles of 16 KiB two CTAs share an SM, and the first and the last steps are over sooner."""
_SATURATING = 0.45
"""The share of the SMs that can draw all of the memory's bandwidth."""
_FEW_BYTES = 150 << 20
"""About thrice L2. A stream of no more is up to 10% faster if it evicts only itself, and so need not wait for what
other kernels have left there to be written back. A long one is 2% slower."""


class Reading(NamedTuple):
    tiling: Tiling
    splits: int
    schedule: Schedule


def _filling_splits(programs: int, steps: int, sms: int) -> int:
    """The fewest that fill the SMs nearly as well as any number does."""
    candidates = range(1, max(min(steps // _FEWEST_STEPS, MOST_SPLITS.value), 1) + 1)
    filled = [programs * splits / max(cdiv(programs * splits, sms), 1) for splits in candidates]
    return next(splits for splits, share in zip(candidates, filled, strict=True) if share >= 0.85 * max(filled))


def keys_seen(n: Scalars) -> int:
    """The most that a tile of queries loops over."""
    if n.count is not None:
        return n.count
    return n.kv_len if n.before is None else min(n.before + n.q_len, n.kv_len)


def streams(tiling: Tiling, n: Scalars, helpers: Helpers) -> bool:
    """Whether a 16-bit call on sm90 reads each key once, and does so little with it that memory bounds the speed."""
    is_light = helpers.score_mod is None and helpers.mask_mod is None and n.softcap is None and n.lists is None
    is_light &= n.count is None
    return is_light and tiling.head_dim == tiling.value_dim == _STREAMED_DIM and n.q_len * n.group <= tiling.rows


def choose_reading(
    inputs: Inputs, n: Scalars, tiling: Tiling, grid: Shape, splits: int | None, sms: int, is_streamed: bool
) -> Reading:
    """`grid` is that of one split, and `splits` is the caller's choice, if any."""
    programs, has_queue = grid[0] * grid[1] * grid[2], max(grid[1:]) > LONGEST_AXIS or n.q_len > DECODE_ROWS
    seen = keys_seen(n)
    all_at_once = _SATURATING * sms <= programs <= _STREAMS_PER_SM * sms
    if splits is None and is_streamed and all_at_once and not inputs.kv_lengths:  # unequal lengths would leave a tail
        splits = 1
    splits = splits or _filling_splits(programs, cdiv(seen, tiling.keys), sms)
    if not is_streamed:
        return Reading(tiling, splits, _schedule(has_queue))
    size = programs * seen * (tiling.head_dim + tiling.value_dim) * inputs.k.dtype.itemsize
    schedule = _schedule(has_queue, evict_first=size <= _FEW_BYTES, l2_fetch=256)
    return Reading(replace(tiling, keys=_STREAMED_KEYS), splits, schedule)


@functools.cache
def _schedule(has_queue: bool, **hints: Any) -> Schedule:
    """Decoding is over in microseconds, of which a queue takes one or two. So only a grid that is too long has one."""
    return Schedule(persistent=has_queue, **hints)
