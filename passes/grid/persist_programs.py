from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.dialects.builtin import i32
from xdsl.ir import Operation, SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder, Values, named
from attncc.dialects.control import find, is_innermost, replace
from attncc.dialects.functions import WRAPPING, unwrapped
from attncc.dialects.syntax import from_attribute
from attncc.dialects.types import PointerType, is_tile, size_in_bytes
from attncc.passes.analysis.match import kind_of, number, operands
from attncc.passes.analysis.memory import Load, adds, in_loop, is_program_loop, origins, runs_once
from attncc.passes.analysis.slices import dependents
from attncc.passes.base import KernelPass
from attncc.passes.grid.align_programs import program_ids


class _Tail(NamedTuple):
    """The end of the queue, where sweeps are dealt out across each other, so that it is sorted by length."""

    waves: int
    """Programs per CTA. Two even out a causal mask; more cost L2."""
    run: int = 1
    """Neighbouring programs of a sweep that stay together, and so still share their tiles."""


_NO_TAIL, _READING, _ADDING = _Tail(0), _Tail(3), _Tail(2, run=4)
"""A step that adds to memory moves three times the bytes when it misses L2, and DRAM cannot keep up with that."""

_SIGNS = {"ge": 1, "gt": 1, "le": -1, "lt": -1}
"""Whether a comparison holds more often (1) or less often as its left side rises."""

_MONOTONIC = ("add", "sub", "mul", "div", "divu", "shl", "shr", "min", "max", "cast", *WRAPPING.values())


@dataclass(frozen=True)
class PersistProgramsPass(KernelPass):
    """Run only as many CTAs as the SMs hold, each of which claims programs from a queue until it is empty.

    Before:  %m = tile.program_id() <axis = 0>       After:  scf.while (%ticket = %cta) { %ticket < %programs } do {
             ...                                               %m = (decoded from %ticket)
                                                               ...
                                                               scf.yield (tile.claim(%queue) + %ctas)
                                                             }

    One axis of the grid is the sweep: the programs along it stream the same tiles, so they are queued together,
    longest first, and meet in L2. Where programs differ in length, the last few sweeps are dealt out across each
    other, so that only short ones remain at the end. Where just the first of each sweep is long, those all go first.
    """

    name = "attn-persist-programs"

    def run(self, kernel: tile.KernelOp) -> None:
        if kernel.cluster is not None:
            self.remark(kernel, "the CTAs of a cluster cannot share a queue, so each runs one program", False)
            return
        if runs_once(kernel):
            self.remark(kernel, "the kernel is one program without a loop, so it needs no queue", False)
            return
        for loop in find(kernel, scf.WhileOp):
            if any(op.result.first_use for op in find(loop, tile.AtomicOp)):
                self.remark(loop, "this loop may wait for another program, which must not be queued behind it", False)
                return
        body = list(kernel.body.block.ops)
        ids = find(kernel, tile.ProgramIdOp)
        sweep = min(sorted({op.axis.value.data for op in ids}), key=lambda axis: _sweep_cost(kernel, axis), default=0)
        growth = _growth(kernel, program_ids(kernel, sweep))
        additions = [op for op in find(kernel, tile.StoreBoxOp) if adds(op) and in_loop(op)]
        ascending, tail = (growth or -_direction(kernel, additions)) < 0, _ADDING if additions else _READING
        tail = tail if growth or _has_loaded_lengths(kernel) else _NO_TAIL
        has_leaders = not growth and _first_sees_more(kernel, program_ids(kernel, sweep))
        ascending |= has_leaders
        grid = [kernel.parameter(i32, ("grid", axis), f"grid{axis}") for axis in range(3)]
        for op in find(kernel, tile.NumProgramsOp):
            op.result.replace_all_uses_with(grid[op.axis.value.data])
        queue = kernel.parameter(PointerType(i32), ("queue",), "queue")

        b = Builder.at_end(kernel.body.block)
        for axis in (from_attribute(op.attributes[tile.PAIR]) for op in body if tile.PAIR in op.attributes):
            if axis >= 0:
                grid[axis] = named(b.map("shr", b.add(grid[axis], 1), 1), "pairs")
        if kernel.merged:
            axis, count = from_attribute(kernel.merged)
            grid[axis] = named(b.add(b.map("divu", b.sub(grid[axis], 1), count), 1), "merged")
        cta, ctas = named(b.value(tile.ProgramIdOp, i32, axis=0), "cta"), b.value(tile.NumProgramsOp, i32, axis=0)
        programs = named(b.mul(b.mul(grid[0], grid[1]), grid[2]), "programs")
        inner, outer = (size for axis, size in enumerate(grid) if axis != sweep)
        order = (_LeadersFirst if has_leaders else _Order)(
            b, grid[sweep], b.mul(inner, outer), named(ctas, "ctas"), tail
        )

        def run_program(b: Builder, carried: Values) -> Values:
            rank, group = order.decode(b, named(carried[0], "ticket"))
            position = [b.map("remu", group, inner), b.map("divu", group, inner)]
            position.insert(sweep, rank if ascending else b.sub(b.sub(grid[sweep], 1), rank))
            # Later passes prove things from `program_id >= 0`, and `max` keeps that in sight.
            position = [named(b.map("max", index, 0), f"program{axis}") for axis, index in enumerate(position)]
            for op in body:
                b.insert(op)
            for op in ids:
                replace(op, [position[op.axis.value.data]])
            return [b.add(b.value(tile.ClaimOp, i32, queue, programs), ctas)]

        b.while_([cta], lambda b, carried: b.map("lt", carried[0], programs), run_program)
        self.remark(
            kernel, f"CTAs claim programs from a queue; sweeps go {'up' if ascending else 'down'} grid axis {sweep}"
        )
        if has_leaders:
            self.remark(kernel, "the first program of each sweep may be the longest by far, so those are queued first")


class _Order:
    """The order of the queue: `groups` sweeps of `length` programs each, of which the last make up the tail."""

    def __init__(self, b: Builder, length: SSAValue, groups: SSAValue, ctas: SSAValue, tail: _Tail):
        wanted = b.map("divu", b.add(b.mul(ctas, tail.waves), b.sub(length, 1)), length)
        self.length, self.run = length, tail.run
        self.tail_groups = named(b.map("min", wanted, groups), "tail_groups")
        self.head_groups = b.sub(groups, self.tail_groups)
        self.head = named(b.mul(self.head_groups, length), "head_programs")

    def decode(self, b: Builder, ticket: SSAValue) -> tuple[SSAValue, SSAValue]:
        """A ticket's place in its sweep, and the number of the sweep."""
        in_tail = b.map("ge", ticket, self.head)
        place = b.select(in_tail, b.sub(ticket, self.head), ticket)
        quotient, remainder = _divide(b, place, b.select(in_tail, b.mul(self.tail_groups, self.run), self.length))
        rank, group = b.mul(quotient, self.run), remainder
        if self.run > 1:  # a sweep's last run may be shorter
            width = b.map("max", b.map("min", b.sub(self.length, rank), self.run), 1)
            group, within = _divide(b, remainder, width)
            rank = b.add(rank, within)
        return b.select(in_tail, rank, remainder), b.select(in_tail, b.add(self.head_groups, group), quotient)


class _LeadersFirst(_Order):
    """The first program of every sweep, and then the rest of the sweeps."""

    def __init__(self, b: Builder, length: SSAValue, groups: SSAValue, ctas: SSAValue, tail: _Tail):
        super().__init__(b, b.map("max", b.sub(length, 1), 1), groups, ctas, tail)
        self.leaders = groups

    def decode(self, b: Builder, ticket: SSAValue) -> tuple[SSAValue, SSAValue]:
        leads = b.map("lt", ticket, self.leaders)
        rank, group = super().decode(b, b.map("max", b.sub(ticket, self.leaders), 0))
        return b.select(leads, 0, b.add(rank, 1)), b.select(leads, ticket, group)


def _divide(b: Builder, dividend: SSAValue, divisor: SSAValue) -> tuple[SSAValue, SSAValue]:
    quotient = b.map("divu", dividend, divisor)
    return quotient, b.sub(dividend, b.mul(quotient, divisor))


def _loops(kernel: tile.KernelOp) -> list[scf.ForOp]:
    return [loop for loop in find(kernel, scf.ForOp) if not is_program_loop(loop)]


def _has_loaded_lengths(kernel: tile.KernelOp) -> bool:
    loaded = dependents(op.result for op in find(kernel, tile.LoadOp))
    return not loaded.isdisjoint(bound for loop in _loops(kernel) for bound in (loop.lb, loop.ub))


def _sweep_cost(kernel: tile.KernelOp, axis: int) -> tuple[int, int, bool]:
    """Rank an axis by the streamed bytes that depend on it, and then by whether the lengths of loops do not.

    Programs that take their tiles from a list often list the same ones, so an address that is looked up counts less.
    """
    ids = program_ids(kernel, axis)
    streamed = [op for op in kernel.walk() if isinstance(op, Load) and is_tile(op.result) and in_loop(op)]
    innermost = list(filter(is_innermost, _loops(kernel)))

    def distinct_bytes(through_loads: bool) -> int:
        def follow(op: Operation) -> Values:
            return () if op in innermost or (isinstance(op, Load) and not through_loads) else op.operands

        return sum(size_in_bytes(op.result) for op in streamed if not origins(op.operands, follow).isdisjoint(ids))

    same_lengths = dependents(ids).isdisjoint(bound for loop in _loops(kernel) for bound in (loop.lb, loop.ub))
    return distinct_bytes(through_loads=False), distinct_bytes(through_loads=True), same_lengths


def _growth(kernel: tile.KernelOp, seeds: Sequence[SSAValue]) -> int:
    """A guess at whether programs get longer (positive) or shorter as the seeds rise: by their loops, or else masks."""
    by_bounds = sum(_trend(loop.ub, seeds) - _trend(loop.lb, seeds) for loop in _loops(kernel))
    return by_bounds or sum(_widening(op, loop, seeds) for loop in _loops(kernel) for op in find(loop, tile.MapOp))


def _first_sees_more(kernel: tile.KernelOp, seeds: Sequence[SSAValue]) -> bool:
    """A guess at whether a mask lets the lowest seeds take part in every step, as it does the keys of a prefix."""

    def holds_only_at_first(condition: SSAValue, loop: scf.ForOp) -> bool:
        while isinstance(condition.owner, tile.RearrangeOp):
            condition = condition.owner.source
        if not (sides := operands(condition, *_SIGNS)) or condition in dependents(loop.body.block.args, within=loop):
            return False
        return _SIGNS[kind_of(condition) or ""] * (_trend(sides[0], seeds) - _trend(sides[1], seeds)) < 0

    masks = ((op.result, loop) for loop in _loops(kernel) for op in find(loop, tile.MapOp) if is_tile(op.result))
    return any(holds_only_at_first(choice, loop) for mask, loop in masks for choice in operands(mask, "or"))


def _direction(kernel: tile.KernelOp, additions: Sequence[tile.StoreBoxOp]) -> int:
    """Whether steps add to rising or falling places. Under a window, a program that is ahead should start later."""
    steps = [loop.body.block.args[0] for loop in _loops(kernel)]
    return sum(_trend(coordinate, steps) for op in additions for coordinate in op.coordinates)


def _widening(op: tile.MapOp, loop: scf.ForOp, seeds: Sequence[SSAValue]) -> int:
    """A guess at whether a comparison holds in more (1) or in fewer (-1) of a loop's steps as the seeds rise."""
    if not is_tile(op.result) or (sign := _SIGNS.get(op.kind.data)) is None:
        return 0
    by_seeds, by_step = (_trend(op.args[0], x) - _trend(op.args[1], x) for x in (seeds, loop.body.block.args[:1]))
    return sign * by_seeds if by_step else 0


def _trend(value: SSAValue, seeds: Sequence[SSAValue], depth: int = 16) -> int:
    """A guess at whether a value rises (1) or falls (-1) with the seeds."""
    while isinstance(value.owner, tile.RearrangeOp):
        value = value.owner.source
    if value in seeds or not depth or not (args := operands(value, *_MONOTONIC)):
        return int(value in seeds)
    trends = [_trend(arg, seeds, depth - 1) for arg in args]
    kind = unwrapped(kind_of(value) or "")
    if kind == "sub":
        trends[1] *= -1
    total = sum(trends) * (-1 if kind == "mul" and (number(args[1]) or 0) < 0 else 1)
    return (total > 0) - (total < 0)
