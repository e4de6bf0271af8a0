from dataclasses import dataclass

from attncc.dialects import tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import find
from attncc.dialects.types import shape_of, size_in_bytes
from attncc.passes.analysis.axes import ROWS, box_dimension
from attncc.passes.analysis.memory import Load, in_loop, may_overlap, synchronises
from attncc.passes.base import KernelPass
from attncc.passes.canonical.hoist_descriptors import described_again, through_pointers
from attncc.passes.hardware.plan_memory import LEAST_OVERHEAD, SWIZZLE_BYTES
from attncc.passes.roles.wide_cuts import CONSUMERS, wide_matmuls
from attncc.target import target_named


@dataclass(frozen=True)
class StoreDirectlyPass(KernelPass):
    """Store a wide kernel's results from the registers, where to stage them would leave its loop short of memory.

    Before:  store_box(%desc, %out, %row, 0)     After:  store(%base + (%row + range) * %stride + range, %out, %inside)

    A box leaves through shared memory. Latent attention has none to spare: without that buffer it holds two tiles
    of the cache, and so loads one while it works on the other. A `frugal` kernel has already failed to fit.
    The numbers do not change.
    """

    name = "attn-store-directly"
    overlapping: tuple[int, ...] = ()
    arch: str = "sm90"
    frugal: bool = False

    def run(self, kernel: tile.KernelOp) -> None:
        target, stores = target_named(self.arch), find(kernel, tile.StoreBoxOp)
        if not wide_matmuls(kernel, target) or not stores or not all(self._may_leave_box(x, kernel) for x in stores):
            return
        operands = {x for dot in find(kernel, tile.DotOp) for x in (dot.a, dot.b)}
        least, room = sum(map(size_in_bytes, operands)), target.shared_bytes - LEAST_OVERHEAD
        streamed = sum(size_in_bytes(x) for x in operands if isinstance(x.owner, Load) and in_loop(x.owner))
        staging = sum(
            CONSUMERS * SWIZZLE_BYTES * shape_of(type_)[0] for type_ in {store.value.type for store in stores}
        )
        if self.frugal or any(needed <= room < needed + staging for needed in (least, least + streamed)):
            for store in stores:
                self.remark(store, "this is stored from the registers, which leaves shared memory to the loop")
                through_pointers(described_again(Builder.before(store), kernel, store.descriptor), store)

    def _may_leave_box(self, store: tile.StoreBoxOp, kernel: tile.KernelOp) -> bool:
        """It must be a plain matrix, run once, and need no order with any load."""
        loads = (op for op in kernel.walk() if isinstance(op, Load))
        is_ordered = synchronises(kernel) or any(may_overlap(store, load, self.overlapping) for load in loads)
        return box_dimension(store, ROWS) is not None and not in_loop(store) and not is_ordered
