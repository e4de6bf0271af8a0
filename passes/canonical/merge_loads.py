from dataclasses import dataclass

from attncc.dialects import tile
from attncc.dialects.control import ops_before, replace
from attncc.dialects.types import shape_of
from attncc.passes.analysis.memory import Load, reads_fixed_memory
from attncc.passes.base import KernelPass


@dataclass(frozen=True)
class MergeLoadsPass(KernelPass):
    """Load a matrix once where a block asks for it twice, as when one cache holds both the keys and the values.

    Before:  %k = load_box(%cache, %j, 0)        After:  %k = load_box(%cache, %j, 0)
             %v = load_box(%cache, %j, 0)                (%k in place of %v)

    The kernel must not write that memory. The numbers do not change.
    """

    name = "attn-merge-loads"
    overlapping: tuple[int, ...] = ()

    def run(self, kernel: tile.KernelOp) -> None:
        for load in [op for op in kernel.walk() if isinstance(op, Load) and len(shape_of(op.result)) == 2]:
            same = (op for op in ops_before(load) if isinstance(op, type(load)) and _asks_for_the_same(op, load))
            if (earlier := next(same, None)) and reads_fixed_memory(load, kernel, self.overlapping):
                self.remark(load, "this tile has been loaded already")
                replace(load, earlier.results)


def _asks_for_the_same(first: Load, second: Load) -> bool:
    return tuple(first.operands) == tuple(second.operands) and first.properties == second.properties
