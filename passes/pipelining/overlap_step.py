"""Overlap matmuls and vector work within one step of a loop, for `attn-interleave-matmuls`.

This is for steps of many matmuls, as in a backward pass, where registers have no room for two steps at once.
"""

from collections.abc import Collection, Iterable, Sequence

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from attncc.dialects import hw, pipe, tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import inputs_of, terminator, users
from attncc.dialects.types import is_tile, size_in_bytes
from attncc.passes.analysis.dependences import Dependencies
from attncc.passes.pipelining.issue import issue, wait


def overlap_step(loop: scf.ForOp, late: Collection[Operation], turn: int | None) -> None:
    """Issue the matmuls in batches, each as soon as the one before has given what it needs.

    Those that are `late` finish the previous step, and end the second batch. No role blocks during its turn, so turns
    cannot deadlock with channels.
    """
    step = _Step(loop)
    left = sorted(step.dots, key=late.__contains__)
    while left:
        ready = [dot for dot in left if step.graph.before(step.graph.direct[dot]).isdisjoint(left)]
        batch = ready if step.placed else [dot for dot in ready if dot not in late] or ready
        step.start(batch, turn)
        left = [dot for dot in left if dot not in batch]
    step.finish()


class _Step:
    def __init__(self, loop: scf.ForOp):
        self.graph, self.b = Dependencies(loop.body.block), Builder.before(terminator(loop.body.block))
        self.b.location = loop.location
        self.dots = [op for op in self.graph.ops if isinstance(op, tile.DotOp)]
        self.placed: set[Operation] = set()
        self.in_flight: dict[Operation, SSAValue] = {}
        """The futures of the matmuls that have not been waited for, oldest first."""

    def _place(self, ops: Iterable[Operation]) -> None:
        """Place these ops and what they need, each after a wait for the matmuls that it needs."""
        for op in self.graph.in_order(self.graph.before(ops)):
            for dot in [dot for dot in self.in_flight if dot in self.graph.direct[op] and op not in self.placed][-1:]:
                self._retire(dot)
            if op not in self.placed:
                self.placed.add(self.b.insert(op))

    def _free_work(self) -> list[Operation]:
        """What follows from the matmuls that have finished, and needs no other."""
        finished = [dot for dot in self.dots if dot in self.placed and dot not in self.in_flight]
        blocked = self.graph.after(dot for dot in self.dots if dot not in finished)
        work = self.graph.in_order(self.graph.after(finished) - blocked - self.placed)
        return work if blocked.isdisjoint(self.graph.after(work)) else self._leanest(work)

    def _leanest(self, work: list[Operation]) -> list[Operation]:
        """As much of the work, in order, as leaves the fewest registers live for the matmuls that follow."""
        block = self.b.block

        def live_bytes(count: int) -> int:
            done = self.placed.union(work[:count])
            values = {x for op in work for x in (*inputs_of(op), *op.results) if is_tile(x)}
            values = {x for x in values if x.owner in done or isinstance(x.owner, hw.MmaWaitOp)}
            live = (x for x in values if not done.issuperset(map(block.find_ancestor_op_in_block, users(x))))
            return sum(map(size_in_bytes, live))

        return work[: min(range(len(work), -1, -1), key=live_bytes)]

    def _retire(self, dot: Operation) -> None:
        work = self._free_work()
        self._place(work)
        if any(isinstance(op, pipe.PutOp) for op in work):
            self._release()
        done = list(self.in_flight)[: list(self.in_flight).index(dot) + 1]
        futures = [self.in_flight.pop(op) for op in done]
        wait(self.b, futures, pending=len(self.in_flight))

    def start(self, batch: Sequence[tile.DotOp], turn: int | None) -> None:
        needs = {op for dot in batch for op in self.graph.direct[dot]}
        for dot in [dot for dot in self.in_flight if dot in self.graph.before(needs)]:
            self._fetch(dot)
            self._retire(dot)
        self._place(needs)
        self._place(op for op in self._free_work() if isinstance(op, pipe.PutOp | pipe.ReleaseOp))
        self._release()
        if turn is not None:
            self.b.create(hw.AwaitTurnOp, consumer=turn)
        for dot in batch:
            self.placed.add(dot)
            self.in_flight[dot] = issue(self.b, dot).result
        if turn is not None:
            self.b.create(hw.GiveTurnOp, consumer=1 - turn)

    def _release(self) -> None:
        """Slots that were read into registers need a fence, which they can share with a put."""
        done = self.placed - self.in_flight.keys()
        self._place(op for op in self.graph.ops if isinstance(op, pipe.ReleaseOp) and self.graph.direct[op] <= done)

    def _fetch(self, dot: Operation) -> None:
        """Start to get what will be combined with a matmul's result, so that the latency passes under the matmul."""
        self._place(self._free_work())
        others = [other for other in self.dots if other not in self.placed or other in self.in_flight]
        following = self.graph.after([dot]) - self.graph.after(other for other in others if other is not dot)
        inputs = self.graph.before(following) - self.graph.after(others)
        self._place(op for op in inputs if isinstance(op, pipe.GetOp | tile.LoadOp))

    def finish(self) -> None:
        for dot in list(self.in_flight):
            if len(self.graph.after([dot])) > 1 or len(self.in_flight) == 1:
                self._retire(dot)
        self._place(self.graph.ops)
