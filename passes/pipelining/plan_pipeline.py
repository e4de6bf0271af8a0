from collections.abc import Iterable
from dataclasses import dataclass, replace

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from attncc.dialects import pipe, tile
from attncc.dialects.control import Loop, ancestors, defined_in, find, inputs_of, variables_of
from attncc.dialects.types import is_fp8, is_slot, is_tile
from attncc.passes.analysis import pressure
from attncc.passes.analysis.memory import Write, is_bound_by_memory, may_overlap
from attncc.passes.analysis.recurrence import counts_from_zero
from attncc.passes.base import DeclinedError, KernelPass
from attncc.passes.hardware.plan_memory import least_memory, streamed_channels
from attncc.passes.pipelining.plan import Plan
from attncc.passes.pipelining.step import Product, Step, TensorMemoryStep, is_exchange, ops_of, step_of, target_of
from attncc.target import target_named


@dataclass(frozen=True)
class PlanPipelinePass(KernelPass):
    """Decide when each matmul of a loop is issued, so that the tensor cores have work during the vector work.

    Before:  for j: %s = dot(%q, %k)          After:  for j: %s = dot(%q, %k) <batch = 0>
                    %p = softmax(%s)                         %p = softmax(%s)
                    %acc = dot(%p, %v, %acc)                 %acc = dot(%p, %v, %acc) <batch = 0, late>

    The first of these plans is taken that the dependences allow, and that registers and tensor memory have room for:

    1. A loop that only accumulates issues each step before it waits for the last one.
    2. The last products of a step are late, and are issued just after the first products of the next.
    3. They are late and issued just before those, which may then reuse their memory. This takes several chains, so
       that the tensor cores work on one while a consumer works on another.
    4. Only the products that need a tile from another consumer are late, so that no consumer waits for another.
       The last consumer to take its turn has every part by then, so it issues those on time.
    5. No product is late. Each is issued as soon as it can start. Where consumers have to wait for each other's tiles,
       a product that needs fewer of the others gets a batch of its own, so that it runs while they wait for the rest.
       A leader gives every product its own, so that it runs while the next one's tiles are loaded.

    Nothing is rewritten: `attn-expand-pipeline` and `attn-interleave-matmuls` carry the plan out.
    """

    name = "attn-plan-pipeline"
    overlapping: tuple[int, ...] = ()
    arch: str = "sm90"

    def run(self, kernel: tile.KernelOp) -> None:
        for role in self.roles(kernel):
            for loop in dict.fromkeys(map(_loop_around, find(role, tile.PlannedOp))):
                if isinstance(loop, scf.ForOp):
                    with self.unless_declined():
                        step = step_of(loop)
                        self._check(step)
                        plan = self._choose(step, kernel, role)
                        plan.write()
                        self.remark(loop, f"a step issues {plan}")

    def _check(self, step: Step) -> None:
        """Decline a loop whose ops cannot be reordered, or would gain nothing by it."""
        loop, in_tensor_memory = step.loop, isinstance(step, TensorMemoryStep)
        for op in (op for op in step.graph.ops if op.regions):
            targets = {multiply.target for multiply in find(op, pipe.MultiplyOp)}
            tangled = len(targets) > 1 if in_tensor_memory else find(op, tile.DotOp) or find(op, pipe.GetOp)
            if tangled or any(isinstance(inner, Loop) for inner in op.walk()):
                raise DeclinedError(op, "the loop holds another loop, or a branch that loads or multiplies")
        if in_tensor_memory and find(loop, pipe.ReadOp):
            raise DeclinedError(step.products[0].ops[0], "the course of a step depends on a consumer's results")
        if halves := [dot for dot in find(loop, tile.DotOp) if is_fp8(dot.a) and dot.part is not None]:
            raise DeclinedError(halves[0], "there are registers for only a part of this product at a time")
        if not counts_from_zero(loop):
            raise DeclinedError(loop, "the loop does not count from 0 in steps of 1")
        if meetings := find(loop, pipe.MeetOp):
            raise DeclinedError(meetings[0], "the consumers wait for each other here, so the steps do not overlap")
        if is_bound_by_memory(loop):
            raise DeclinedError(loop, "a step stores a tile and has one matmul, so memory bounds it in any order")
        writes = [op for op in loop.walk() if isinstance(op, Write | tile.SyncOp)]
        for load in find(loop, tile.LoadOp):
            if any(isinstance(write, tile.SyncOp) or may_overlap(load, write, self.overlapping) for write in writes):
                raise DeclinedError(load, "the loop writes what it reads, so its steps do not overlap")

    def _choose(self, step: Step, kernel: tile.KernelOp, role: pipe.RoleOp) -> Plan:
        if all(_only_accumulates(step, x) for x in step.products) and self._can_load_ahead(step, step.products, kernel):
            self.remark(step.products[0].ops[0], "each step's matmuls run while the next step's are issued")
            return Plan(step, [step.products], overhangs=not isinstance(step, TensorMemoryStep))
        exchanges = any(map(is_exchange, step.graph.ops))
        with self.unless_declined():
            return (self._delay_exchange if exchanges else self._overlap_steps)(step, kernel, role)
        if role.leads:
            return Plan(step, [[product] for product in Plan.with_late(step, late=()).order])
        return Plan.one_by_one(step) if exchanges else Plan.with_late(step, late=())

    def _overlap_steps(self, step: Step, kernel: tile.KernelOp, role: pipe.RoleOp) -> Plan:
        late = step.last_products()
        waiting = [*late, *step.held_up_by(late)]
        if all(product.needs or product in waiting for product in step.products):
            reason = "no matmul of a step can start before those of the previous step have finished"
            raise DeclinedError(step.products[0].ops[0], reason if len(step.products) > 1 else "a step has one matmul")
        if not (shortage := self._shortage(step, late, kernel, role)):
            self.remark(late[0].ops[-1], "this matmul runs under the next step's vector work")
            return Plan.with_late(step, late)
        if len({product.chain for product in step.products}) == 1:
            raise DeclinedError(late[0].ops[-1], f"this matmul stays in its own step, since {shortage}")
        late = step.last_products(in_order=True)
        self.remark(late[0].ops[-1], "this matmul is issued a step late, and the chains take turns")
        return Plan.with_late(step, late, late_first=True)

    def _shortage(self, step: Step, late: list[Product], kernel: tile.KernelOp, role: pipe.RoleOp) -> str | None:
        """What is lacking to have all the products of a step at once, beside the operands of the late ones."""
        target = target_named(self.arch)
        if isinstance(step, TensorMemoryStep):
            needed, room, unit = pressure.unshared_columns(kernel), target.tensor_columns, "columns of tensor memory"
        else:
            results = [product.ops[-1].results[0] for product in step.products]
            operands = {dot.operands[0] for dot in ops_of(late) if is_tile(dot.operands[0])}
            needed = pressure.registers_for([*results, *operands], role.warps.value.data)
            room, unit = pressure.room_for_tiles(target, pressure.consumer_warps(kernel)), "registers"
        if needed > room:
            return f"two steps would take {needed} {unit}, and there are {room}"
        if not self._can_load_ahead(step, late, kernel):
            return "shared memory would have no room for the next step's tiles"
        return None

    def _can_load_ahead(self, step: Step, late: list[Product], kernel: tile.KernelOp) -> bool:
        """A tile that is multiplied both early and late takes two slots, and needs a third to be loaded into.

        A leader's tiles are so large that memory may not hold two of any. Loads then set the pace, and are best kept
        in the order of the program.
        """

        def slots_of(dots: Iterable[Operation]) -> set[SSAValue]:
            return {x for dot in dots for x in dot.operands if is_slot(x) and defined_in(x, step.loop)}

        early, delayed = slots_of(ops_of(x for x in step.products if x not in late)), slots_of(ops_of(late))
        if isinstance(step, TensorMemoryStep) or (early.isdisjoint(delayed) and not pipe.has_leader(kernel)):
            return True
        memory = least_memory(kernel, target_named(self.arch).shared_bytes)
        memory.slots |= dict.fromkeys(streamed_channels(memory), 2)
        memory.slots |= {pipe.declaration(pipe.channel_of(slot)): 3 for slot in early & delayed}
        return memory.total() <= memory.capacity

    def _delay_exchange(self, step: Step, kernel: tile.KernelOp, role: pipe.RoleOp) -> Plan:
        graph = step.graph
        gets = [op for op in graph.ops if isinstance(op, pipe.GetOp) and is_exchange(op)]
        following = graph.after(gets)
        late = [product for product in step.products if product.ops[-1] in following]
        delayed = step.delayed_with(late)
        computed = graph.after(ops_of(step.products)) - delayed
        if any(is_tile(value) and value.owner in computed for op in delayed for value in inputs_of(op)):
            raise DeclinedError(gets[0], "the consumers wait for each other here, or a tile would stay in registers")
        if any(isinstance(op, pipe.PutOp) and is_exchange(op) for op in delayed):
            raise DeclinedError(gets[0], "the consumers wait for each other here, since they exchange what follows too")
        if not self._can_hold_two_steps(step, late, kernel):
            raise DeclinedError(gets[0], "the consumers wait for each other here, since shared memory holds one step")
        self.remark(gets[0], "this matmul is issued a step late, so that neither consumer waits for the other")
        plan, on_time = Plan.with_late(step, late, level=1), Plan.with_late(step, late=())
        if list(map(set, plan.batches)) != list(map(set, on_time.batches)) or not set(late) < set(plan.batches[-1]):
            return plan  # the consumers could not take the same turns
        is_last = not (isinstance(role.next_op, pipe.RoleOp) and pipe.is_consumer(role.next_op))
        return replace(on_time if is_last else plan, staggered=True)

    def _can_hold_two_steps(self, step: Step, late: list[Product], kernel: tile.KernelOp) -> bool:
        """Whether there is shared memory for a second slot of each tile of the step that a late product reads."""
        memory = least_memory(kernel, target_named(self.arch).shared_bytes)
        slots = [x for dot in ops_of(late) for x in dot.operands if is_slot(x) and defined_in(x, step.loop)]
        memory.slots |= {pipe.declaration(pipe.channel_of(slot)): 2 for slot in slots}
        return memory.total() <= memory.capacity


def _loop_around(matmul: tile.PlannedOp) -> Loop | None:
    return next((op for op in ancestors(matmul) if isinstance(op, Loop)), None)


def _only_accumulates(step: Step, product: Product) -> bool:
    """Whether a product adds to a sum that nothing else in the loop touches, and needs no registers for operands."""
    if isinstance(step, TensorMemoryStep):
        return bool(target_of(product).kept)
    dot = product.ops[0]
    assert isinstance(dot, tile.DotOp)
    carried = [(variable.argument, variable.yielded) for variable in variables_of(step.loop)]
    is_private = dot.accumulator.has_one_use() and dot.result.has_one_use()
    return (dot.accumulator, dot.result) in carried and is_private and is_slot(dot.a)
