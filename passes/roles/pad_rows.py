from dataclasses import dataclass

from attncc.dialects import tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import find
from attncc.dialects.types import shape_of
from attncc.passes.analysis.axes import ROWS
from attncc.passes.base import KernelPass
from attncc.passes.rewriting.masking import is_maskable, keep_first_rows
from attncc.passes.rewriting.padding import Padder, following_by_row
from attncc.target import target_named


@dataclass(frozen=True)
class PadRowsPass(KernelPass):
    """Repeat the rows of a matmul that has too few for the tensor cores, and of all that follows from it row by row.

    Before:  %q = load(%qs + range(16))                 After:  %q = load(%qs + range(64) % 16)
             %o = dot(%q, %k, ...) : tensor<16x32>              %o = dot(%q, %k, ...) : tensor<64x32>
             store(%os + range(16), %o)                         store(%os + range(64) % 16, %o, range(64) < 16)

    A warp holds 16 rows, so the copies go to warps that would be idle, and no thread has more to do. Unlike zeros they
    need no mask in a load, and never make a softmax take a rare branch. An op that mixes rows gets the first copy
    alone, as does a box. The numbers do not change.
    """

    name = "attn-pad-rows"
    arch: str = "sm90"

    def run(self, kernel: tile.KernelOp) -> None:
        rows = target_named(self.arch).mma_rows
        matrices = [dot for dot in find(kernel, tile.DotOp) if len(shape_of(dot.result)) == 2]
        if short := [dot for dot in matrices if shape_of(dot.result)[ROWS] < rows]:
            for dot in short:
                self.remark(dot, f"this matmul's {shape_of(dot.result)[ROWS]} row(s) are repeated to make {rows}")
            padded = following_by_row([dot.result for dot in short])
            writes = {op: shape_of(op.value)[ROWS] for op in kernel.walk() if is_maskable(op) and op.value in padded}
            Padder(padded, rows).pad(kernel, writes)
            for write, count in writes.items():
                keep_first_rows(write, Builder.before(write).constant(count))
