from dataclasses import dataclass
from fractions import Fraction

from xdsl.dialects import scf
from xdsl.dialects.builtin import i32
from xdsl.ir import SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import defined_in, find, users, variables_of
from attncc.dialects.types import is_tile
from attncc.passes.analysis.contiguity import is_multiple
from attncc.passes.analysis.linear import is_index, linear
from attncc.passes.analysis.match import either_order, number, operands
from attncc.passes.analysis.memory import in_loop
from attncc.passes.analysis.recurrence import is_plain_sum, reindex
from attncc.passes.analysis.slices import dependents
from attncc.passes.gradients.base import BackwardPass


@dataclass(frozen=True)
class AlignStepsPass(BackwardPass):
    """Number a loop's steps alike in all programs, so that equal steps take equal tiles.

    Before:  scf.for %j = 0 to (%end - %start + 63) >> 6 {      After:  scf.for %t = %start / 64 to (%end + 63) >> 6 {
               %key = %j * 64 + %start                                    %key = %t * 64

    `%start` must be known to be a multiple of the stride. A loop that goes down is turned round first.
    """

    name = "attn-align-steps"

    def run(self, kernel: tile.KernelOp) -> None:
        for loop in find(kernel, scf.ForOp):
            if not in_loop(loop) and all(map(is_plain_sum, variables_of(loop))):
                if _descends(loop):
                    reindex(loop, lambda b, step, loop=loop: b.sub(b.sub(b.add(loop.lb, loop.ub), 1), step))
                    self.remark(loop, "the steps only add, so they are taken in rising order")
                _cancel_programs(kernel, loop)
                by_program = dependents(op.result for op in find(kernel, tile.ProgramIdOp))
                for index, stride, start in _indices(loop):
                    if start in by_program and is_multiple(start, stride):
                        _align(loop, index, stride, start)
                        self.remark(loop, "the steps are numbered from the start of the tensor")
                        break


def _descends(loop: scf.ForOp) -> bool:
    """Whether all the indices that go into tiles or boxes fall as the step rises."""
    step = loop.body.block.args[0]
    taken = [x for op in loop.walk() if any(map(is_tile, op.results)) for x in op.operands if is_index(x)]
    factors = [factor for index in taken if (factor := linear(index).terms.get(step))]
    return bool(factors) and max(factors) < 0


def _cancel_programs(kernel: tile.KernelOp, loop: scf.ForOp) -> None:
    """Rewrite indices that only seem to depend on the program, as `(step - i) * 64 + i * 64` does."""
    step = loop.body.block.args[0]
    by_program = dependents((op.result for op in find(kernel, tile.ProgramIdOp)), only=lambda x: x is not step)
    for value in [op.result for op in find(loop, tile.MapOp) if op.result in by_program and is_index(op.result)]:
        if step in (form := linear(value)).terms and by_program.isdisjoint(form.terms):
            value.replace_all_uses_with(named(form.build(Builder.after_definition(value), value), value.name_hint))


def _indices(loop: scf.ForOp) -> list[tuple[SSAValue, int, SSAValue]]:
    """The values `step * stride + start`, with their strides and starts, where the loop's end depends on the start."""
    step = loop.body.block.args[0]
    products = [op.result for op in users(step) if isinstance(op, tile.MapOp) and operands(op.result, "mul")]
    strides = {step: 1} | {x: int(stride) for x in products if (stride := number(operands(x, "mul")[1]) or 0) > 0}
    return [
        (op.result, stride, start)
        for scaled, stride in strides.items()
        for op in users(scaled)
        if isinstance(op, tile.MapOp) and op.result.type == i32
        for own, start in either_order(op.result, "add")
        if own is scaled and not defined_in(start, loop) and _is_subtracted(start, loop.ub)
    ]


def _is_subtracted(start: SSAValue, steps: SSAValue) -> bool:
    span = (operands(steps, "shr", "div") or [steps])[0]
    return not linear(span).terms or any(linear(span).terms.get(atom, 0) < 0 for atom in linear(start).terms)


def _align(loop: scf.ForOp, index: SSAValue, stride: int, start: SSAValue) -> None:
    b, step = Builder.before(loop), loop.body.block.args[0]
    form = linear(start) * Fraction(1, stride)
    is_whole = all(factor.denominator == 1 for factor in (form.constant, *form.terms.values()))
    first = named(form.build(b, start) if is_whole else b.map("div", start, stride), "first")
    span, *divisor = operands(loop.ub, "shr", "div") or [loop.ub]
    size = 2 ** (number(divisor[0]) or 0) if operands(loop.ub, "shr") else number(divisor[0]) if divisor else 1
    # With the start cancelled, it is plain to see how the end moves from program to program.
    if size == stride:
        end = b.map("div", (linear(span) + linear(start)).build(b, start), stride)
    else:
        end = (linear(loop.ub) + linear(first)).build(b, first)
    loop.operands[0], loop.operands[1] = first, named(end, "end")
    reindex(loop, lambda b, step: b.sub(step, first))
    index.replace_all_uses_with(named(Builder.at_start(loop.body.block).mul(step, stride), index.name_hint))
