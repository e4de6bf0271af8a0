from dataclasses import dataclass

from xdsl.ir import SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder, Values, named
from attncc.dialects.types import shape_of
from attncc.passes.analysis.axes import COLUMNS, ROWS
from attncc.passes.base import DeclinedError, KernelPass
from attncc.passes.roles.cut_matmuls import cut_matmuls, stand_in_for_part
from attncc.passes.roles.wide_cuts import CONSUMERS, WideCuts, wide_matmuls
from attncc.target import Target, target_named


@dataclass(frozen=True)
class SplitColumnsPass(KernelPass):
    """Run a program several times, each for some of its columns, if a CTA cannot hold all of its wide products.

    Before:  for j: %p = softmax(dot(%q, %k))            After:  for part in 0..2:
                    %acc = dot(%p, %v, %acc) : 64x512                for j: %p = softmax(dot(%q, %k))
             store(%acc)                                                    %acc = dot(%p, %v[part], %acc) : 64x256
                                                                     store(%acc, at column 256 * part)

    What the parts have in common is computed again for each. On sm90, two `consumers` hold 64 rows of 512 columns
    between them, so that needs no split. The numbers do not change.
    """

    name = "attn-split-columns"
    consumers: int = 2
    overlapping: tuple[int, ...] = ()
    arch: str = "sm90"

    def run(self, kernel: tile.KernelOp) -> None:
        target = target_named(self.arch)
        wide = [dot for dot in wide_matmuls(kernel, target) if len(shape_of(dot.result)) == 2]
        if not wide or (parts := self._parts(wide, target)) == 1:
            return
        with self.unless_declined():
            cuts = WideCuts(kernel, parts, target)
            if cuts.handed or any(dot in wide for dot in cuts.repeated):
                raise DeclinedError(wide[0], "all the columns of this product are needed together")
            self.remark(wide[0], f"this product is too wide, so the program runs {parts} times, for a part of it each")
            cut_matmuls(kernel, cuts, self.overlapping, as_consumers=False)
            _repeat_program(kernel, parts)

    def _parts(self, wide: list[tile.DotOp], target: Target) -> int:
        """A power of 2. The products of one loop are all held at once."""
        is_short = all(shape_of(dot.result)[ROWS] <= target.mma_rows for dot in wide)
        are_shared = is_short and self.consumers >= CONSUMERS and not target.tensor_columns
        room = target.mma_columns * (CONSUMERS if are_shared else 1)
        sums = [dot for dot in wide if dot.accumulator.owner not in wide]
        held = max(sum(shape_of(x.result)[COLUMNS] for x in sums if x.parent is dot.parent) for dot in sums)
        return 1 << ((held - 1) // room).bit_length()


def _repeat_program(kernel: tile.KernelOp, parts: int) -> None:
    program = list(kernel.body.block.ops)

    def body(b: Builder, part: SSAValue, _: Values) -> Values:
        stand_in_for_part(kernel).replace_all_uses_with(named(part, "part"))
        for op in program:
            b.insert(op)
        return ()

    Builder.at_end(kernel.body.block).for_(0, parts, (), body)
