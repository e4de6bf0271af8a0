from collections.abc import Iterable
from dataclasses import dataclass

from xdsl.ir import Operation

from attncc.dialects import tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import ancestors, find, ops_after, ops_before, replace
from attncc.passes.analysis.contiguity import is_consecutive
from attncc.passes.analysis.match import number
from attncc.passes.analysis.memory import Load, may_overlap
from attncc.passes.analysis.slices import first_effect, has_effect
from attncc.passes.base import KernelPass


@dataclass(frozen=True)
class ForwardStoresPass(KernelPass):
    """Keep a vector in registers that a kernel passes through memory, and drop the stores that nothing can then see.

    Before:  scf.for { store(%at, %x);  %y = load(%at) ... }       After:  scf.for { (%x in place of %y) ... }
             store(%at, %z)                                                store(%at, %z)

    Older kernels do that to change a vector's layout. A loop that writes keeps its order, and waits for its loads.
    The numbers do not change, nor does what memory holds at the end.
    """

    name = "attn-forward-stores"
    overlapping: tuple[int, ...] = ()

    def run(self, kernel: tile.KernelOp) -> None:
        forwarded: list[tile.StoreOp] = []
        for load in find(kernel, tile.LoadOp):
            store = next(filter(first_effect, ops_before(load)), None)
            if isinstance(store, tile.StoreOp) and _covers(store, load) and is_consecutive(load.pointers):
                self.remark(load, "this load takes its values from the store before it")
                replace(load, [Builder.before(load).select(load.mask, store.value, load.other)])
                forwarded.append(store)
        for store in dict.fromkeys(forwarded):
            if self._is_overwritten(store):
                self.remark(store, "this store is dropped, since a later one overwrites it before anything reads it")
                replace(store, [])

    def _is_overwritten(self, store: tile.StoreOp) -> bool:
        """Whether the same addresses are sure to be written again, further down or after the loops around it."""
        for place in (store, *ancestors(store)):
            if self._may_see(store, place.walk()):
                return False
            for later in ops_after(place):
                if isinstance(later, tile.StoreOp) and _covers(later, store):
                    return True
                if self._may_see(store, later.walk()):
                    return False
        return False

    def _may_see(self, store: tile.StoreOp, ops: Iterable[Operation]) -> bool:
        """Whether one of the ops may read what the store has written, or let another program read it."""
        return any(
            may_overlap(store, op, self.overlapping)
            if isinstance(op, Load)
            else has_effect(op) and not isinstance(op, tile.StoreOp | tile.StoreBoxOp)
            for op in ops
        )


def _covers(store: tile.StoreOp, access: tile.LoadOp | tile.StoreOp) -> bool:
    """Whether a store writes every address of another access."""
    is_whole = store.mask is None or number(store.mask) == 1
    return store.pointers is access.pointers and (is_whole or store.mask is access.mask)
