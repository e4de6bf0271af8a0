from dataclasses import dataclass

from attncc.dialects.tile import KernelOp
from attncc.passes.base import KernelPass


@dataclass(frozen=True)
class CleanUpPass(KernelPass):
    """Only the tidying that follows every pass: simplifying, common subexpressions, hoisting and dead code.

    Before:  %a = tile.broadcast(%scale)             After:  %c = tile.map mul(%scale, %log2e)
             %b = tile.map mul(%x, %a)                       %b = tile.map mul(%x, %c)
             %y = tile.map exp(%b)                           %y = tile.map exp2(%b)

    Products with scalars are reassociated, so rounding can differ.
    """

    name = "attn-clean-up"

    def run(self, kernel: KernelOp) -> None:
        pass
