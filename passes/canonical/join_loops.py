from collections import Counter
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Operation, SSAValue

from attncc.dialects import attn, tile
from attncc.dialects.builder import Builder, Values, named
from attncc.dialects.control import defined_in, defining_op, find, replace, terminator, users
from attncc.dialects.functions import REDUCTIONS
from attncc.dialects.types import DescriptorType, is_tile
from attncc.passes.analysis.match import either_order, operands
from attncc.passes.analysis.recurrence import counts_from_zero
from attncc.passes.analysis.slices import first_effect, is_pure, recompute
from attncc.passes.base import DeclinedError, KernelPass


@dataclass(frozen=True)
class JoinLoopsPass(KernelPass):
    """Join a loop to the next one that continues its work, so that one pipeline runs through both.

    Before:  scf.for %j = 0 to %a { f(%s) }             After:  scf.for %j = 0 to %a + %b {
             scf.for %j = 0 to %b { f(mask(%s)) }                 f(select(%j < %a | %keep, %s, -inf))
                                                                }

    The loops must load, multiply and normalise in the same order. What they do in between may differ, and is chosen
    by the step. The numbers do not change.
    """

    name = "attn-join-loops"

    def run(self, kernel: tile.KernelOp) -> None:
        for second in find(kernel, scf.ForOp):
            firsts = [init.owner for init in second.iter_args if isinstance(init.owner, scf.ForOp)]
            if firsts and firsts[0].parent is second.parent:
                with self.unless_declined():
                    _check(firsts[0], second)
                    self.remark(second, "this loop is joined to the one before it")
                    _join(firsts[0], second)


def _anchors(loop: scf.ForOp) -> list[Operation]:
    """The ops that both loops must have."""
    costly = tile.DotOp | attn.SoftmaxOp
    return [op for op in loop.body.block.ops if isinstance(op, costly) or not is_pure(op)][:-1]


def _alike(first: Operation, second: Operation) -> bool:
    properties = [{name: value for name, value in op.properties.items() if name != "stale"} for op in (first, second)]
    return (
        type(first) is type(second)
        and properties[0] == properties[1]
        and not first.regions
        and first.result_types == second.result_types
        and Counter(first.operand_types) == Counter(second.operand_types)
        and all(
            a is b for a, b in zip(first.operands, second.operands, strict=True) if isinstance(a.type, DescriptorType)
        )
    )


def _check(first: scf.ForOp, second: scf.ForOp) -> None:
    handed_over = all(users(result) == [second] for result in first.results) and set(second.iter_args) == set(
        first.results
    )
    if not handed_over or not counts_from_zero(first) or not counts_from_zero(second):
        raise DeclinedError(second, "this loop does not simply continue from the results of the one before it")
    op = first.next_op
    while op is not None and op is not second:
        if not is_pure(op) and (first_effect(op) or first_effect(first)):
            raise DeclinedError(op, "this access lies between two loops that could otherwise be joined")
        op = op.next_op
    anchors = _anchors(first), _anchors(second)
    types = [[op.operand_types for op in ops] for ops in anchors]
    if types[0] != types[1] or not all(map(_alike, *anchors)):
        raise DeclinedError(second, "this loop does not load and multiply as the one before it does")


def _join(first: scf.ForOp, second: scf.ForOp) -> None:
    b = Builder.before(second)
    split = b.map("max", first.ub, 0)
    order = [first.results.index(init) for init in second.iter_args]  # pyright: ignore[reportArgumentType]

    def body(b: Builder, step: SSAValue, carried: Values) -> Values:
        merger = _Merger(b, (first, second), named(b.map("lt", named(step, "step"), split), "in_first"))
        merger.bind(
            first.body.block.args,
            second.body.block.args,
            [step, *carried],
            [b.sub(step, split), *(carried[i] for i in order)],
        )
        for one, other in zip(_anchors(first), _anchors(second), strict=True):
            merged = b.like(one, [merger.merge(*pair) for pair in zip(one.operands, other.operands, strict=True)])
            if not isinstance(other.properties.get("stale"), UnitAttr):
                merged.properties.pop("stale", None)
            merger.bind(one.results, other.results, merged.results, merged.results)
        yields = [terminator(loop.body.block).operands for loop in (first, second)]
        return [merger.merge(yields[0][index], yields[1][order.index(index)]) for index in range(len(order))]

    joined = b.for_(0, b.add(split, b.map("max", second.ub, 0)), first.iter_args, body)
    joined.location = first.location
    replace(second, [joined.results[index] for index in order])
    replace(first, joined.results)


class _Merger:
    """Builds one value from each loop's version of it, sharing as many ops as it can."""

    def __init__(self, b: Builder, loops: tuple[scf.ForOp, scf.ForOp], in_first: SSAValue):
        self.b, self.loops, self.in_first = b, loops, in_first
        self.known: tuple[dict[SSAValue, SSAValue], ...] = ({}, {})
        self.merged: dict[tuple[SSAValue, SSAValue], SSAValue | None] = {}

    def bind(self, ones: Values, others: Values, for_ones: Values, for_others: Values) -> None:
        self.known[0].update(zip(ones, for_ones, strict=True))
        self.known[1].update(zip(others, for_others, strict=True))

    def _copy(self, b: Builder, side: int, value: SSAValue) -> SSAValue:
        return recompute(b, value, self.known[side], self.loops[side].is_ancestor)

    def merge(self, one: SSAValue, other: SSAValue) -> SSAValue:
        shared = self._share(one, other)
        return (
            shared
            or self.b.if_(self.in_first, lambda b: [self._copy(b, 0, one)], lambda b: [self._copy(b, 1, other)])[0]
        )

    def _share(self, one: SSAValue, other: SSAValue) -> SSAValue | None:
        if (one, other) not in self.merged:
            self.merged[one, other] = self._share_anew(one, other) if one.type == other.type else None
        return self.merged[one, other]

    def _share_anew(self, one: SSAValue, other: SSAValue) -> SSAValue | None:
        b, pair = self.b, (one, other)
        if one is other:
            return one
        if not is_tile(one):
            return b.select(self.in_first, self._copy(b, 0, one), self._copy(b, 1, other))
        computed = [
            defined_in(x, loop) and x not in known for x, loop, known in zip(pair, self.loops, self.known, strict=True)
        ]
        if not any(computed):
            ours, theirs = (known.get(x, x) for x, known in zip(pair, self.known, strict=True))
            return ours if ours is theirs else None
        ops = defining_op(one), defining_op(other)
        if all(computed) and len(ops[0].results) == 1 and _alike(*ops):
            for theirs in [ops[1].operands, *either_order(other, *REDUCTIONS)]:
                args = [self._share(*args) for args in zip(ops[0].operands, theirs, strict=True)]
                if None not in args:
                    return b.like(ops[0], [arg for arg in args if arg]).results[0]
        for side, value in enumerate(pair):  # a mask that only one loop has
            choice = operands(value, "select") if computed[side] else ()
            if choice and (kept := self._share(*((choice[1], other) if side == 0 else (one, choice[1])))):
                elsewhere = self.in_first if side else b.negate(self.in_first)
                keep = b.map("or", self._copy(b, side, choice[0]), elsewhere)
                return b.select(keep, kept, self._copy(b, side, choice[2]))
        return None
