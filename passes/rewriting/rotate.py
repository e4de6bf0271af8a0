"""Rotate a loop, so that the late part of each step runs beside the early part of the next."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from attncc.dialects import pipe, tile
from attncc.dialects.builder import Builder, Values, named
from attncc.dialects.control import defined_in, inputs_of, replace
from attncc.passes.analysis.slices import dependents, is_pure

Mapping = dict[SSAValue, SSAValue]


@dataclass
class Rotated:
    loop: scf.ForOp
    late: list[Operation] = field(default_factory=list)
    """The ops in the new body that finish the previous step. They come first."""


def rotate(loop: scf.ForOp, late: Collection[Operation]) -> Rotated:
    """Rewrite a loop that counts from 0 in steps of 1. No other op of a step may use the results of its late ops.

    Before:  for j in 0..n: early(j); late(j)       After:  if n > 0: early(0)
                                                                      for j in 1..n: late(j - 1); early(j)
                                                                      late(n - 1)
    """
    *body, end = loop.body.block.ops
    step, *arguments = loop.body.block.args
    indexing = _index_arithmetic(loop, body)
    early_ops = [op for op in body if op not in late]
    late_ops = [op for op in body if op in late or op in indexing]
    late_results = {result for op in late_ops for result in op.results}

    # What the early part hands to the late part, or to the next step. Index arithmetic is cheaper to do again.
    wanted = [*(value for op in late_ops for value in inputs_of(op)), *end.operands]
    crossing = [x for x in dict.fromkeys(wanted) if defined_in(x, loop) and x not in late_results and x is not step]

    def run(b: Builder, ops: Iterable[Operation], mapping: Mapping) -> list[Operation]:
        return [b.insert(op.clone(mapping)) for op in ops]

    def early(b: Builder, index: SSAValue, carried: Values) -> Values:
        mapping = {step: index, **dict(zip(arguments, carried, strict=True))}
        run(b, early_ops, mapping)
        return [mapping[value] for value in crossing]

    def finish(b: Builder, index: SSAValue, handed: Values) -> tuple[Values, list[Operation]]:
        mapping = {step: index, **dict(zip(crossing, handed, strict=True))}
        ops = run(b, late_ops, mapping)
        return [mapping.get(value, value) for value in end.operands], ops

    rotated = Rotated(loop)

    def middle(b: Builder, index: SSAValue, handed: Values) -> Values:
        carried, rotated.late = finish(b, b.sub(named(index, step.name_hint), 1), handed)
        return early(b, index, carried)

    def pipeline(b: Builder) -> Values:
        rotated.loop = b.for_(1, loop.ub, early(b, loop.lb, loop.iter_args), middle)
        return finish(b, b.sub(loop.ub, 1), rotated.loop.results)[0]

    b = Builder.before(loop)
    results = b.if_(b.map("gt", loop.ub, 0), pipeline, lambda _: tuple(loop.iter_args))
    replace(loop, [named(new, old.name_hint) for new, old in zip(results, loop.results, strict=True)])
    return rotated


def _index_arithmetic(loop: scf.ForOp, body: list[Operation]) -> set[Operation]:
    seeds = [result for op in body if isinstance(op, tile.DotOp | pipe.GetOp) for result in op.results]
    data = dependents([*loop.body.block.args[1:], *seeds], within=loop)
    return {op for op in body if is_pure(op) and data.isdisjoint(op.results)}
