"""Share a tile of keys between several programs, where there would be too few to keep the SMs evenly loaded."""

import math
import statistics

from attncc.library.kernels.backward.arguments import BackwardScalars, BackwardTiling
from attncc.library.planning.backward_tiles import BackwardTiles, packed_sequences
from attncc.library.planning.request import Inputs
from attncc.library.planning.specs import cdiv

# Costs on an H100, in the time that an SM takes for one query against a tile of keys.
_PROGRAM = 128
"""To load a tile of keys, and to store its gradients."""
_SHARE = 256
"""To store a split's gradients in float32, and to add them to the others'."""
_LAUNCHES = 192
"""For the kernels that add, however little they have to do."""

_MOST_STEPS_APART = 2.5
"""Beyond this, programs miss each other's tiles in L2. They start apart by the mean length over the number of SMs."""

_MOST_PROGRAMS_PER_SM, _MOST_SPLITS = 8, 64
"""Splitting further could gain little, and the first bounds the memory of the shares."""


def choose_splits(inputs: Inputs, n: BackwardScalars, chosen: BackwardTiles, sms: int) -> int:
    """The number with the shortest time by a rough model. The sequences of a packed batch are taken to be equal."""
    tiling, sequences, heads = chosen.first, packed_sequences(inputs), inputs.k.shape[0] * inputs.k.shape[1]
    lengths = _queries_by_tile(n, tiling, cdiv(n.q_len, sequences), cdiv(n.kv_len, sequences))
    tiles, stacks = len(lengths) * heads * sequences, (n.group or 1) // tiling.stacked
    if not tiles or not max(lengths):
        return 1
    if tiling.paired and stacks == 1:  # splits of one head take turns at its tiles, which puts neighbours out of step
        return 1
    steps = [cdiv(length, tiling.rows) * tiling.stacked for length in lengths]

    def time(splits: int) -> float:
        own = [cdiv(stacks, splits) * count if stacks > 1 else cdiv(count, splits) for count in steps]
        programs = [count * tiling.rows + _PROGRAM + _SHARE * (splits > 1) for count in own]
        even_load = statistics.fmean(programs) * tiles * splits / sms
        return max(*programs, math.ceil(even_load / min(programs)) * min(programs)) + _LAUNCHES * (splits > 1)

    fewest = 1
    if chosen.adds and len(set(steps)) > 1:
        fewest = min(math.ceil(statistics.fmean(steps) / (_MOST_STEPS_APART * sms)), tiling.stacked)
    return min(range(fewest, max(min(_MOST_PROGRAMS_PER_SM * sms // tiles, _MOST_SPLITS), fewest) + 1), key=time)


def _queries_by_tile(n: BackwardScalars, tiling: BackwardTiling, q_len: int, kv_len: int) -> list[int]:
    """How many queries of a head may see each tile of keys, as in `places.band_of_keys`."""
    lengths = []
    for facing in range(q_len - kv_len, q_len, tiling.keys):
        first = 0 if n.after is None else max(facing - n.after, 0)
        end = q_len if n.before is None else min(facing + tiling.keys + n.before, q_len)
        lengths.append(max(end - first, 0))
    return lengths
