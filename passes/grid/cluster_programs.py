from collections.abc import Collection, Sequence
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.dialects.builtin import UnitAttr, i32
from xdsl.ir import BlockArgument, Operation, SSAValue

from attncc.dialects import cluster, tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import (
    Control,
    ancestors,
    defining_op,
    find,
    inputs_of,
    steering,
    terminator,
    users,
    variables_of,
)
from attncc.dialects.internals import retype
from attncc.dialects.syntax import to_attribute
from attncc.dialects.tmem import LANES
from attncc.dialects.types import element_bytes, element_of, is_tile, shape_of, tensor
from attncc.passes.analysis.accumulators import accumulators
from attncc.passes.analysis.axes import COLUMNS, ROWS, UNCUTTABLE_BOX, box_dimension
from attncc.passes.analysis.linear import linear
from attncc.passes.analysis.match import kind_of, number
from attncc.passes.analysis.memory import Load, Write, adds, in_loop, may_overlap, synchronises
from attncc.passes.analysis.recurrence import reindex
from attncc.passes.analysis.slices import recompute
from attncc.passes.analysis.uniformity import varying
from attncc.passes.base import DeclinedError, KernelPass
from attncc.passes.grid.align_programs import align, best_axis, check_lockstep, program_ids
from attncc.passes.grid.lockstep import common_steps
from attncc.passes.rewriting.cutting import move_box
from attncc.passes.rewriting.masking import narrow_mask

_NARROWEST = 32
"""The fewest columns of a matmul that two CTAs can share."""

_OUTSIDE = 2**31 - 2**10
"""A column at which a box misses every tensor."""


@dataclass(frozen=True)
class ClusterProgramsPass(KernelPass):
    """Run two neighbouring programs on the CTAs of a cluster, whose tensor cores then work as one.

    Before:  %s = dot(%k, load_box(%q).T)           After:  %s = dot(%k, load_box(half of %q).T) <halved>
             %dq = dot(%ds.T, %k)                           %dq = dot(cluster.swap(%ds).T, half of both %k) <halved>
             store_box add(%dq)                             store_box add(%dq), with half of the rows

    Each CTA stages half of a right operand that both have. Products that both would add to one box become one
    matmul of twice the depth, of which each adds half. Both CTAs take every step of either, and multiply by zeros in
    those that are not their own, so what such a step loads counts as finite. Sums are reassociated.

    Unless `available`, the back end cannot compile a cluster.
    """

    name = "attn-cluster-programs"
    overlapping: tuple[int, ...] = ()
    available: bool = True

    def run(self, kernel: tile.KernelOp) -> None:
        with self.unless_declined():
            if not self.available:
                raise DeclinedError(kernel, "a cluster needs Triton 3.8 or later, so each CTA works alone")
            _check_effects(kernel, self.overlapping)
            check_lockstep(kernel, self.overlapping)
            if not (found := best_axis(kernel)):
                raise DeclinedError(kernel, "each CTA works alone, since no two are known to stream the same tiles")
            for attempt in (kernel.clone(), kernel):
                align(attempt, found[0])
                _Cluster(attempt, found[0]).build()
            self.remark(kernel, f"two CTAs along grid axis {found[0]} share their matmuls, and halve their additions")


def _check_effects(kernel: tile.KernelOp, overlapping: Collection[int]) -> None:
    accesses = [op for op in kernel.walk() if isinstance(op, Load | Write)]
    if not (additions := [op for op in accesses if adds(op) and in_loop(op)]):
        raise DeclinedError(kernel, "each CTA works alone, since no loop adds a box to memory that two could halve")
    for op in accesses:
        if synchronises(kernel) or (not adds(op) and any(may_overlap(op, x, overlapping) for x in additions)):
            raise DeclinedError(
                additions[0], "other accesses must keep their order with this, so two CTAs cannot share it"
            )
        may_be_cut = isinstance(op, tile.LoadBoxOp | tile.StoreBoxOp) and tile.box_as_matrix(op.descriptor)[ROWS] > 1
        if may_be_cut and box_dimension(op, ROWS) is None:
            raise DeclinedError(op, UNCUTTABLE_BOX)
        if isinstance(op, tile.AtomicOp) and op.result.first_use:
            raise DeclinedError(op, "two CTAs cannot take the results of atomics in lockstep")


class _Cluster:
    def __init__(self, kernel: tile.KernelOp, axis: int):
        self.kernel, self.axis, self.ids = kernel, axis, program_ids(kernel, axis)
        self.differing = varying(kernel, self.ids)
        for op in find(kernel, tile.NumProgramsOp):
            op.result.replace_all_uses_with(self._size(op.axis.value.data))
        b = Builder.at_start(kernel.body.block)
        self.rank = named(b.value(cluster.RankOp, i32), "rank")
        first, last = b.mul(b.value(tile.ProgramIdOp, i32, axis=axis), cluster.CTAS), b.sub(self._size(axis), 1)
        # If the grid is odd, the last CTA repeats its neighbour's program, so that its addresses are valid.
        self.programs = named(first, "first"), named(b.map("min", b.add(first, 1), last), "second")
        self.own = named(b.select(b.map("eq", self.rank, 0), *self.programs), "program")
        self.real = named(b.map("le", b.add(first, self.rank), last), "real")
        self.on: dict[Operation, SSAValue] = {}
        """For each loop that the two take differently, whether a step is this CTA's."""

    def _size(self, axis: int) -> SSAValue:
        return self.kernel.parameter(i32, ("grid", axis), f"grid{axis}")

    def build(self) -> None:
        kernel, found = self.kernel, accumulators(self.kernel)
        if rescaled := [accumulator for accumulator in found if accumulator.rescaled]:
            raise DeclinedError(rescaled[0].dots[0], "two CTAs cannot share a matmul whose sum is rescaled")
        dots, writes = find(kernel, tile.DotOp), [op for op in kernel.walk() if isinstance(op, Write)]
        merged = {dot: self._addition(dot) for dot in dots if not self._shares_operand(dot)}
        if not merged:
            raise DeclinedError(kernel, "each CTA works alone, since no two add products to the same box")
        summed = [accumulator for accumulator in found if accumulator.carried and accumulator.resident]
        for op in [op for op in kernel.walk() if isinstance(op, Control) and find(op, tile.DotOp)]:
            if not self.differing.isdisjoint(steering(op)):
                self._unite(op, {value for accumulator in summed for value in accumulator.values})
        for dot in dots:
            on = self._is_on(dot)
            if dot in merged or (on is not self.real and any(dot in accumulator.dots for accumulator in summed)):
                dot.operands[0] = named(Builder.before(dot).select(on, dot.a, 0.0), dot.a.name_hint)
            if dot in merged:
                self._merge(dot, merged[dot])
            else:
                self._halve(dot)
            dot.properties["halved"] = UnitAttr()
        for write in writes:
            if not any(write in ops for ops in merged.values()):
                _mask(write, self._is_on(write))
        for value in self.ids:
            value.replace_all_uses_with(self.own)
        kernel.properties["cluster"] = to_attribute(self.axis)

    def _is_on(self, op: Operation) -> SSAValue:
        return next((self.on[loop] for loop in ancestors(op) if loop in self.on), self.real)

    def _shares_operand(self, dot: tile.DotOp) -> bool:
        """Every matmul of a cluster must be shared, so this declines those that cannot be."""
        rows, columns = shape_of(dot.result)
        if rows != LANES or columns < _NARROWEST or element_bytes(dot.a) != 2:
            needs = f"{LANES} rows, {_NARROWEST} or more columns and 16-bit operands"
            raise DeclinedError(dot, f"two CTAs share only matmuls of {needs}")
        if not isinstance(dot.b.owner, tile.LoadBoxOp) or isinstance(dot.a.owner, tile.LoadOp):
            raise DeclinedError(dot, "two CTAs share only matmuls whose loaded operands come through descriptors")
        return dot.b not in self.differing

    def _addition(self, dot: tile.DotOp) -> list[Operation]:
        """The ops by which both programs scale a product alike, and add it to the same box."""
        ops: list[Operation] = []
        value = dot.result
        while value.has_one_use() and (op := users(value)[0]).parent is dot.parent:
            ops.append(op)
            if any(x in self.differing or is_tile(x) for x in op.operands if x is not value):
                break
            if adds(op) and number(dot.accumulator) == 0 and dot.transpose_a and dot.depth == LANES:
                return ops
            if not op.results or kind_of(value := op.results[0]) not in ("mul", "cast"):
                break
        raise DeclinedError(dot, "two CTAs neither have the same right operand here, nor add the product to one box")

    def _of_program(self, b: Builder, value: SSAValue, program: SSAValue) -> SSAValue:
        def check(values: Sequence[SSAValue]) -> None:
            for carried in (x for x in values if isinstance(x, BlockArgument) and x in self.differing):
                raise DeclinedError(defining_op(carried), "one CTA cannot work out what this loop carries in the other")

        def differs(op: Operation) -> bool:
            check(inputs_of(op))
            return not self.differing.isdisjoint(op.results)

        check([value])
        return recompute(b, value, dict.fromkeys(self.ids, program), differs)

    def _unite(self, loop: Control, summed: Collection[SSAValue]) -> None:
        """Run from the first step of either program to the last of either."""
        if not isinstance(loop, scf.ForOp) or any(dot.parent_op() is not loop for dot in find(loop, tile.DotOp)):
            raise DeclinedError(loop, "two CTAs may part here, and can do that only in an innermost loop")
        b, step, own = Builder.before(loop), loop.body.block.args[0], (loop.lb, loop.ub)
        ranges = [(self._of_program(b, loop.lb, x), self._of_program(b, loop.ub, x)) for x in self.programs]
        start, steps = common_steps(b, [(b.map("lt", *bounds), *bounds) for bounds in ranges])
        loads, b = find(loop, tile.LoadOp), Builder.at_start(loop.body.block)

        def within(first: SSAValue, end: SSAValue) -> SSAValue:
            return b.map("and", b.map("ge", step, first), b.map("lt", step, end))

        self.on[loop] = on = named(b.map("and", within(*own), self.real), "on")
        either = b.map("or", *(within(*bounds) for bounds in ranges))
        for load in loads:
            load.operands[1] = Builder.before(load).map(
                "and", load.mask, on if load.result in self.differing else either
            )
        for variable in variables_of(loop):
            if (old := variable.argument) not in summed:
                variable.set_yielded(Builder.before(terminator(loop.body.block)).select(on, variable.yielded, old))
        loop.operands[0], loop.operands[1] = Builder.before(loop).constant(0, step.type), steps
        reindex(loop, lambda b, count: b.add(start, count))

    def _halve(self, dot: tile.DotOp) -> tile.LoadBoxOp:
        """Each matmul loads its own operands, since only the leader may wait for them."""
        for index, load in enumerate(operand.owner for operand in dot.operands[:2]):
            if isinstance(load, tile.LoadBoxOp) and (
                index or not all(isinstance(x, tile.DotOp) for x in users(load.result))
            ):
                dot.operands[index] = Builder.before(load).like(load, load.operands).result
        load, half = dot.b.owner, shape_of(dot.result)[1] // cluster.CTAS
        assert isinstance(load, tile.LoadBoxOp)
        move_box(load, ROWS if dot.transpose_b else COLUMNS, half, Builder.before(load).mul(self.rank, half))
        return load

    def _merge(self, dot: tile.DotOp, ops: Sequence[Operation]) -> None:
        *scalings, store = ops
        load, rows = self._halve(dot), LANES // cluster.CTAS
        assert isinstance(store, tile.StoreBoxOp)
        strides = [
            {atom: factor for atom, factor in linear(x).terms.items() if atom in self.differing}
            for x in load.coordinates
        ]
        along = box_dimension(load, ROWS)
        adjacent = [
            [{program: LANES} if index == along else {} for index in range(len(strides))] for program in self.ids
        ]
        if dot.transpose_b or strides not in adjacent:
            raise DeclinedError(load, "two CTAs can sum over both of these tiles only if one follows the other")
        b = Builder.before(load)
        move_box(load, ROWS, cluster.CTAS * LANES, b.mul(b.sub(self.programs[0], self.own), LANES))
        b, columns = Builder.before(dot), shape_of(dot.result)[1]
        swapped = b.value(cluster.SwapOp, tensor(element_of(dot.a), (cluster.CTAS * LANES, rows)), dot.a)
        dot.operands[0] = named(swapped, dot.a.name_hint)
        for op in (dot, *scalings):
            retype(op.results[0], tensor(element_of(op.results[0]), (rows, columns)))
        dot.operands[2] = b.constant(0, dot.result.type)
        move_box(store, ROWS, rows, Builder.before(store).mul(self.rank, rows))


def _mask(write: Write, on: SSAValue) -> None:
    """A branch would keep the write from the roles that finish accumulators."""
    if isinstance(write, tile.StoreBoxOp):
        write.operands[len(write.operands) - 1] = Builder.before(write).select(on, write.coordinates[-1], _OUTSIDE)
    else:
        narrow_mask(write, on)
