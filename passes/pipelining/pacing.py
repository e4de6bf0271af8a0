"""How much of its vector work a consumer does before it waits for its late matmuls, and before it gives up its turn.

Where the tensor cores bound a step, the next consumer should issue at once. Where the vector work does, that leaves
two consumers only one batch apart: they compete for the exponential unit, and later both leave it idle. So each keeps
its turn until about half way through its step. The thresholds were measured on an H100.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.ir import Operation

from attncc.dialects import tile
from attncc.dialects.types import element_bytes, shape_of
from attncc.passes.rewriting.workarounds import is_exponential, is_wide

_BYTES_PER_CYCLE, _SPECIALS_PER_CYCLE = 4096, 16
"""An SM's rates: of multiply-adds times the size of their operands, and of exponentials and their like."""

_OPS_TO_OUTLAST_MATMUL, _OPS_TO_HALF_WAY = 3, 6


class Pace(NamedTuple):
    eighths: int
    """Of the exponentials, how many come before the wait. With none, ptxas is left to place it."""
    keeps_turn: bool = False
    """Until the exponentials start."""
    keeps_turn_for_eighths: bool = False
    """Until those first ones are done."""


def pace_for(
    work: Sequence[Operation], late: Sequence[tile.MatmulOp], batch: Sequence[tile.MatmulOp], has_bias: bool
) -> Pace:
    """For the `work` that runs under the `late` matmuls. `batch` is all of the step's, if it has only one turn."""
    if any(element_bytes(matmul.a) == 1 for matmul in late):
        return Pace(eighths=1, keeps_turn=bool(batch))  # there are registers for no more
    last_branch = max((index for index, op in enumerate(work) if isinstance(op, scf.IfOp)), default=0)
    ahead = [op for op in work[:last_branch] if isinstance(op, tile.ElementwiseOp) and is_wide(op.result)]
    if has_bias or len(ahead) >= _OPS_TO_OUTLAST_MATMUL:  # ptxas cannot hoist the wait past the branch
        is_light = len(ahead) <= _OPS_TO_HALF_WAY and not any(map(_is_special, ahead))
        return Pace(eighths=0, keeps_turn=bool(batch) and is_light)

    special = sum(math.prod(shape_of(op.results[0])) for op in work if _is_special(op)) / _SPECIALS_PER_CYCLE
    tensor = sum(math.prod(shape_of(x.result)) * x.depth * element_bytes(x.a) for x in batch) / _BYTES_PER_CYCLE
    columns = sum(shape_of(matmul.result)[1] for matmul in late)
    if batch and tensor <= 1.5 * special:
        return Pace(2 if columns <= 64 else 1, keeps_turn_for_eighths=sum(map(is_exponential, work)) == 1)
    return Pace(eighths=4 if columns >= 128 else 2)  # which last about as long as the late matmuls


def _is_special(op: Operation) -> bool:
    """Kernels resort to assembly for what the special function unit has, such as `tanh`."""
    return is_exponential(op) or (isinstance(op, tile.AssemblyOp) and is_wide(op.result))
