"""Make one role run both programs of a pair, as a warp runs two threads: together, each under its own predicate."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from attncc.dialects import pipe, tile
from attncc.dialects.builder import Builder, Values, named
from attncc.dialects.control import erase, inputs_of, terminator, users
from attncc.dialects.types import SlotType
from attncc.passes.analysis.slices import has_effect
from attncc.passes.analysis.uniformity import varying
from attncc.passes.rewriting.masking import narrow_mask

Channels = Mapping[SSAValue, SSAValue]


@dataclass(frozen=True)
class _Lane:
    """One program: its copy of each value, and whether it is running."""

    values: dict[SSAValue, SSAValue]
    on: SSAValue

    def __getitem__(self, value: SSAValue) -> SSAValue:
        return self.values.get(value, value)

    def only_if(self, b: Builder, condition: SSAValue) -> "_Lane":
        return _Lane(self.values, named(b.map("and", self.on, condition), "on"))


def run_one(pair: scf.ForOp, part: int) -> None:
    """Keep just one program of the pair."""
    b = Builder.before(pair)
    values = {pair.body.block.args[0]: b.constant(part)}
    b.when(b.map("lt", part, pair.ub), lambda b: [b.insert(op.clone(values)) for op in list(pair.body.block.ops)[:-1]])
    erase(pair)


def run_both(pair: scf.ForOp, channels: Sequence[Channels], site_of: Callable[[Operation], Hashable | None]) -> None:
    """Neighbouring ops that have the same site run for the first program, and then for the second.

    Every role takes the sites in that order, so none can wait for another in a circle.
    """
    b, part = Builder.before(pair), pair.body.block.args[0]
    lanes = [_Lane({part: b.constant(i), **own}, b.map("lt", i, pair.ub)) for i, own in enumerate(channels)]
    _Lockstep(varying(pair, [part, *channels[0]]), site_of).block(b, pair.body.block, lanes)
    erase(pair)


def common_steps(b: Builder, ranges: Sequence[Values]) -> tuple[SSAValue, SSAValue]:
    """The first step of either program, and the count to the last. A range is (whether it has steps, first, end)."""
    starts = [b.select(on, first, other[1]) for (on, first, _), other in (ranges, ranges[::-1])]
    start = named(b.map("min", *starts), "start")
    return start, b.sub(b.map("max", *(b.select(on, end, start) for on, _, end in ranges)), start)


@dataclass(frozen=True)
class _Lockstep:
    differing: set[SSAValue]
    site_of: Callable[[Operation], Hashable | None]

    def block(self, b: Builder, block: Block, lanes: Sequence[_Lane]) -> list[list[SSAValue]]:
        """Returns what each lane yields."""
        for site, group in itertools.groupby(list(block.ops)[:-1], key=self._group_of):
            op, *rest = group
            if isinstance(site, scf.ForOp):
                self._loop(b, site, lanes)
            elif isinstance(site, scf.IfOp):
                self._branch(b, site, lanes)
            elif site is op and self._is_common(op):
                copy = _masked(b, op, lanes[0].values, b.map("or", lanes[0].on, lanes[1].on))
                lanes[1].values.update(zip(op.results, copy.results, strict=True))
            else:
                for lane in lanes:
                    if site is op and not has_effect(op) and not op.regions:
                        _masked(b, op, lane.values, lane.on)
                    else:
                        _guarded(b, [op, *rest], lane)
        return [[lane[value] for value in terminator(block).operands] for lane in lanes]

    def _group_of(self, op: Operation) -> Hashable:
        site = self.site_of(op)
        return op if site is None else site

    def _is_common(self, op: Operation) -> bool:
        return self.differing.isdisjoint((*inputs_of(op), *op.results))

    def _branch(self, b: Builder, op: scf.IfOp, lanes: Sequence[_Lane]) -> None:
        then = self.block(b, op.true_region.block, [lane.only_if(b, lane[op.cond]) for lane in lanes])
        if op.false_region.blocks:
            others = [lane.only_if(b, b.negate(lane[op.cond])) for lane in lanes]
            for lane, *arms in zip(lanes, then, self.block(b, op.false_region.block, others), strict=True):
                for result, *choices in zip(op.results, *arms, strict=True):
                    lane.values[result] = b.select(lane[op.cond], *choices)

    def _loop(self, b: Builder, op: scf.ForOp, lanes: Sequence[_Lane]) -> None:
        index, *arguments = op.body.block.args
        lanes = [lane.only_if(b, b.map("lt", lane[op.lb], lane[op.ub])) for lane in lanes]
        start, steps = common_steps(b, [(lane.on, lane[op.lb], lane[op.ub]) for lane in lanes])

        def deal(values: Values, names: Values) -> None:
            for (lane, name), value in zip(itertools.product(lanes, names), values, strict=True):
                lane.values[name] = named(value, name.name_hint)

        def body(b: Builder, count: SSAValue, carried: Values) -> Values:
            step, inside = named(b.add(start, named(count, "count")), index.name_hint), []
            deal([step, step], [index])
            deal(carried, arguments)
            for lane in lanes:
                inside.append(
                    lane.only_if(b, b.map("and", b.map("ge", step, lane[op.lb]), b.map("lt", step, lane[op.ub])))
                )
            yields = zip(inside, self.block(b, op.body.block, inside), strict=True)
            return [
                b.select(lane.on, x, lane[old]) for lane, new in yields for x, old in zip(new, arguments, strict=True)
            ]

        b.location = op.location
        deal(b.for_(0, steps, [lane[init] for lane in lanes for init in op.iter_args], body).results, op.results)


def _masked(b: Builder, op: Operation, values: dict[SSAValue, SSAValue], on: SSAValue) -> Operation:
    """Arithmetic is harmless for a program that is not running, but its addresses may be anything."""
    copy = b.insert(op.clone(values))
    if isinstance(copy, tile.LoadOp):
        narrow_mask(copy, on)
    return copy


def _guarded(b: Builder, ops: Sequence[Operation], lane: _Lane) -> None:
    def escapes(value: SSAValue) -> bool:
        return any(not any(op.is_ancestor(user) for op in ops) for user in users(value))

    def run(b: Builder) -> Values:
        for op in ops:
            b.insert(op.clone(lane.values))
        return [lane[value] for value in results]

    def skip(b: Builder) -> Values:
        return [
            b.value(pipe.VacantOp, x.type) if isinstance(x.type, SlotType) else b.constant(0, x.type) for x in results
        ]

    results = [result for op in ops for result in op.results if escapes(result)]
    b.location = ops[0].location
    lane.values.update(zip(results, b.if_(lane.on, run, skip), strict=True))
