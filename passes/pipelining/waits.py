"""Order a step of a consumer that issues its own matmuls, so that it waits for each as late as it can."""

from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue

from attncc.dialects import attn, hw, pipe, tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import ancestors, inputs_of, users
from attncc.dialects.types import is_fp8, is_tile, shape_of
from attncc.passes.analysis import pressure
from attncc.passes.analysis.dependences import Reordering
from attncc.passes.analysis.slices import has_effect
from attncc.passes.pipelining.futures import issue, wait
from attncc.passes.pipelining.pacing import pace_for
from attncc.passes.pipelining.plan import Plan
from attncc.passes.pipelining.step import Product, hands_on, is_exchange, ops_of
from attncc.passes.pipelining.turns import Turn
from attncc.passes.rewriting.workarounds import (
    end_block,
    pack_left_operand,
    pin_packing,
    pinned,
    start_exponentials,
)
from attncc.target import target_named


def issue_in_batches(plan: Plan, turn: Turn | None) -> None:
    step = _Waits(plan)
    for batch in plan.batches:
        step.start(batch, turn, is_last=batch is plan.batches[-1])
    if turn:
        step.prepare_diagonals()
    step.finish()


def _kernel_around(op: Operation) -> tile.KernelOp:
    return next(outer for outer in ancestors(op) if isinstance(outer, tile.KernelOp))


def _room(op: Operation) -> int:
    return pressure.room_for_tiles(target_named("sm90"), pressure.consumer_warps(_kernel_around(op)))


class _Waits(Reordering):
    """To place a matmul is to issue it, and to place an op that needs one is to wait for it first."""

    def __init__(self, plan: Plan):
        super().__init__(plan.step.graph.block, plan.step.graph.ops)
        self.b.location = plan.step.loop.location
        self.late, self.dots = plan.late, ops_of(plan.step.products)
        self.product_of = {dot: product for product in plan.step.products for dot in product.ops}
        self.sent = [product for product in plan.step.products if product.is_sent]
        self.is_fp8 = any(is_fp8(dot.operands[0]) for dot in self.dots)
        self.in_flight: dict[Operation, SSAValue] = {}
        """The futures of the matmuls that have not been waited for, oldest first."""
        self.issued: dict[Operation, hw.MmaOp] = {}
        self.only_turn: Operation | None = None
        """The op that gives the turn up, if a step has just one and the consumers exchange nothing."""
        self.has_bias, self.has_leader = False, pipe.has_leader(_kernel_around(plan.step.loop))

    def _place_one(self, op: Operation) -> None:
        own = self.product_of[op].ops if op in self.product_of else ()
        if awaited := [dot for dot in self.in_flight if dot in self.direct[op] and dot not in own]:
            self._retire(awaited[-1])
        if isinstance(op, tile.DotOp):
            self.placed.add(op)
            self.issued[op] = issue(self.b, op)
            self.in_flight[op] = self.issued[op].result
        elif op not in self.placed:
            super()._place_one(op)

    def start(self, batch: Sequence[Product], turn: Turn | None, is_last: bool) -> None:
        """Issue a batch. Nothing in a turn waits for another consumer, so turns cannot deadlock with channels."""
        # A late product gets its operands under the matmuls before it.
        prepared = [x for x in batch if x not in self.late or any(map(is_exchange, self.before(x.ops)))]
        needs = {op for dot in ops_of(prepared) for op in self.direct[dot]} - set(ops_of(batch))
        for dot in [dot for dot in self.in_flight if dot in self.before(needs)]:
            self._fetch_for(dot)
            self._retire(dot)
        if self.has_leader and self.in_flight:  # its tiles may have one slot each, which must not wait for the next's
            self._retire(list(self.in_flight)[-1])
        # Small loads go first, so that their latency passes under the matmuls. FP8 cannot spare their instructions.
        loads = self._small_loads() if is_last else []
        self.place(needs if self.is_fp8 else [*needs, *loads])
        # A leader first gives the tensor cores its own work, and under that hands on the follower's.
        self.place(op for op in self._free_work() if isinstance(op, pipe.PutOp | pipe.ReleaseOp) and not hands_on(op))
        self._release()
        if batch[0] in self.sent:
            for dot in ops_of(batch[1:]):
                pack_left_operand(dot)
        if turn:
            self.b.create(hw.AwaitTurnOp, consumer=turn.own)
        for product in batch:
            self.place(product.ops)
        if turn:
            gives = self.b.create(hw.GiveTurnOp, consumer=turn.following)
            if len(ops_of(batch)) == len(self.dots) and not any(map(is_exchange, self.ops)):
                self.only_turn = gives
        self.place(loads)

    def prepare_diagonals(self) -> None:
        """Compute a bias of the distance before the wait for its scores, which gains 4% with ALiBi on an H100."""
        blocked = self.after(self.dots) | self.placed
        biases = [op for op in self.ops if attn.DIAGONAL in op.attributes and op not in blocked]
        held = [*self.in_flight.values(), *filter(is_tile, (dot.operands[0] for dot in self.in_flight))]
        needed = pressure.registers_for(held) + pressure.registers_for(op.results[0] for op in biases) // 2
        if biases and len(self.in_flight) == len(self.dots) and not self.is_fp8 and needed <= _room(biases[0]):
            self.place(biases)
            for op in biases:
                pinned(self.b, op.results[0])
            end_block(self.b)
            self.has_bias = True

    def finish(self) -> None:
        """Wait for the matmuls that are left, and do under each all the work that can be done without it."""
        first, *others = self._groups()
        self._retire(first[-1])
        for group in others:
            self._work_under(group)
        self.place(self.ops)

    def _groups(self) -> list[list[Operation]]:
        """The matmuls in flight, by their waits. One has its own if it is sent, or if that only frees its operands."""
        groups: list[list[Operation]] = [[]]
        for dot, future in self.in_flight.items():
            product = self.product_of[dot]
            if groups[-1] and (product in self.late) != (self.product_of[groups[-1][-1]] in self.late):
                groups.append([])
            groups[-1].append(dot)
            is_sent = product in self.sent and dot is product.ops[-1]
            if is_sent or (users(future) == [self.b.anchor] and len(self.after([dot])) > 1):
                groups.append([])
        return list(filter(None, groups))

    def _work_under(self, dots: Sequence[Operation]) -> None:
        released = self._release()
        left = [op for op in self.ops if op not in self.after(self.in_flight) | self.placed]
        work = [op for op in left if has_effect(op) or any(map(is_tile, op.results))]
        self.place(work)
        late = [self.issued[dot] for dot in dots]
        pace = pace_for(work, late, list(self.issued.values()) if self.only_turn else [], self.has_bias)
        if pace.keeps_turn and self.only_turn and (branches := [op for op in work if op.regions]):
            Builder.after(branches[-1]).insert(self.only_turn)
        split = start_exponentials(work, pace.eighths) if pace.eighths else None
        if pace.keeps_turn_for_eighths and self.only_turn and split:
            Builder.after(split).insert(self.only_turn)
        if split:
            for release in released:  # each has a barrier, which passes unnoticed among the exponentials
                Builder.before(split).insert(release)
        # An FP8 product takes an accumulator of its own, whose registers the rest of the exponentials need.
        self._wait_for(dots[-1], Builder.after(split) if split and self.is_fp8 else self.b)
        self._release()
        pin_packing(self.b, work)

    def _wait_for(self, dot: Operation, b: Builder) -> None:
        """Wait for a matmul, for the rest of its product, and for those that were issued before."""
        dots = list(self.in_flight)
        count = 1 + max(index for index, other in enumerate(dots) if other in self.product_of[dot].ops)
        futures = [self.in_flight.pop(other) for other in dots[:count]]
        wait(b, futures, pending=len(self.in_flight))

    def _retire(self, dot: Operation) -> None:
        """Wait for a matmul, after the work that earlier ones have made possible."""
        work = self._free_work()
        self.place(work)
        if any(isinstance(op, pipe.PutOp) for op in work):
            self._release()  # slots that were read into registers need a fence, which they share with the put
        if dot in self.in_flight:
            self._wait_for(dot, self.b)

    def _release(self) -> list[Operation]:
        """Release the slots that are done with, and return those ops."""
        done = self.placed - self.in_flight.keys()
        releases = [op for op in self.ops if isinstance(op, pipe.ReleaseOp) and self.direct[op] <= done]
        releases = [op for op in releases if op not in self.placed]
        self.place(releases)
        return releases

    def _unfinished(self) -> list[Operation]:
        return [dot for dot in self.dots if dot in self.in_flight or dot not in self.placed]

    def _free_work(self) -> list[Operation]:
        """What follows from the matmuls that have finished, and needs no other.

        If more is to come, this is only as much of it, in order, as leaves the fewest registers live meanwhile.
        """
        blocked = self.after(self._unfinished())
        work = self.in_order(self.after(set(self.dots) - blocked) - blocked - self.placed)
        if blocked.isdisjoint(self.after(work)):
            return work
        values = [value for op in work for value in (*inputs_of(op), *op.results)]

        def registers_after(count: int) -> int:
            done = self.placed.union(work[:count])
            computed = (x for x in values if x.owner in done or isinstance(x.owner, hw.MmaWaitOp))
            return pressure.registers_for(pressure.still_needed(computed, done, self.b.block))

        return work[: min(range(len(work), -1, -1), key=registers_after)]

    def _small_loads(self) -> list[Operation]:
        blocked = self.after(self.dots)
        loads = [op for op in self.ops if isinstance(op, tile.LoadOp) and len(shape_of(op.result)) < 2]
        return [load for load in loads if load not in blocked]

    def _fetch_for(self, dot: Operation) -> None:
        """Start to get what will be combined with a matmul's result, so that the latency passes under the matmul."""
        self.place(self._free_work())
        unfinished = self._unfinished()
        following = self.after([dot]) - self.after(other for other in unfinished if other is not dot)
        inputs = self.before(following) - self.after(unfinished)
        self.place(op for op in inputs if isinstance(op, pipe.GetOp | tile.LoadOp))
