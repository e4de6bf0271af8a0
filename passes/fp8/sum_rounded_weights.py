from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.dialects.builtin import f32
from xdsl.ir import SSAValue

from attncc.dialects import attn, tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import add_variable, ancestors, find, users, variables_of, wrap_uses
from attncc.dialects.types import element_of, is_fp8, shape_of, tensor
from attncc.passes.analysis.match import either_order, kind_of, number, operands
from attncc.passes.analysis.recurrence import Sum, as_sum
from attncc.passes.analysis.slices import dependents, has_effect
from attncc.passes.base import DeclinedError, KernelPass
from attncc.passes.softmax.rounding import sums_weights
from attncc.passes.softmax.rows import times_rows
from attncc.target import target_named


@dataclass(frozen=True)
class SumRoundedWeightsPass(KernelPass):
    """Divide by the sum of a softmax's weights as the matmul takes them, rounded to 8 bits.

    Before:  %l = %l * %alpha + attn.fold add(%p)        After:  %l = %l * %alpha + tile.dot(%p8, 1/4)
             %acc = tile.dot(%p8, %v, %acc * %alpha)             %acc = tile.dot(%p8, %v, %acc * %alpha)

    Equal weights all round the same way, which would move an output by up to 6%. This way they add up to 1.

    If the denominator has another use, such as an LSE, it stays exact. The rounded sum is then carried beside it, and
    the accumulators are scaled by their ratio after the loop. Tensor memory has no room for one more product, so there
    the threads do the adding.
    """

    name = "attn-sum-rounded-weights"
    arch: str = "sm90"

    def run(self, kernel: tile.KernelOp) -> None:
        for op in reversed(find(kernel, attn.SoftmaxOp)):
            loop = op.parent_op()
            assert isinstance(loop, scf.ForOp)
            sums = [total for total in map(as_sum, variables_of(loop)) if total and total.factor is op.rescale]
            denominator = next((total for total in sums if sums_weights(total, op.weights)), None)
            rounded = [x for x in dependents([op.weights], within=loop) if kind_of(x) == "cast" and is_fp8(x)]
            if denominator and rounded:
                with self.unless_declined():
                    self._rewrite(op, denominator, rounded, sums)

    def _rewrite(self, op: attn.SoftmaxOp, denominator: Sum, rounded: list[SSAValue], sums: list[Sum]) -> None:
        weights, multiple = rounded[0], _multiple(operands(rounded[0], "cast")[0], op.weights)
        if len(rounded) > 1 or not multiple or len(denominator.terms) > 1:
            raise DeclinedError(op, "the denominator sums other weights than are rounded, so equal ones have a bias")
        weighted = dependents([weights], within=op.parent_op())
        accumulators = [total for total in sums if not weighted.isdisjoint(total.inputs)]
        if not accumulators or not all(_is_linear(total, weights) for total in accumulators):
            raise DeclinedError(op, "the rounded weights are not just multiplied and summed, so equal ones have a bias")

        add_up = _add_in_threads if target_named(self.arch).tensor_columns else _add_by_matmul
        summed = add_up(denominator, weights, 1 / multiple)
        if _only_normalises(denominator, accumulators):
            self.remark(op, "the denominator sums the weights as they are rounded")
            denominator.variable.result.replace_all_uses_with(summed)
        else:
            self.remark(op, "the denominator has another use, so the rounded weights are summed beside it")
            _correct(accumulators, denominator.variable.result, summed)


def _multiple(value: SSAValue, weights: SSAValue) -> float | None:
    """The constant that the weights are multiplied by to give a value."""
    factors = (number(other) for own, other in either_order(value, "mul") if own is weights)
    return 1.0 if value is weights else next(factors, None)


def _is_linear(total: Sum, weights: SSAValue) -> bool:
    """Whether all that a step adds is products of the weights, perhaps scaled by something else."""
    weighted = dependents([weights], within=total.variable.op)

    def is_product(term: SSAValue) -> bool:
        if isinstance(dot := term.owner, tile.DotOp):
            return takes_weights(dot) and number(dot.accumulator) == 0
        return any(other not in weighted and is_product(own) for own, other in either_order(term, "mul"))

    def takes_weights(dot: tile.DotOp) -> bool:
        return dot.a is weights and not dot.transpose_a and dot.b not in weighted

    return all(map(takes_weights, total.products)) and all(map(is_product, total.terms))


def _only_normalises(denominator: Sum, accumulators: list[Sum]) -> bool:
    """Whether it reaches memory only as a factor or a divisor of the accumulators."""
    accumulated = dependents(total.variable.result for total in accumulators)
    reached = dependents(
        [denominator.variable.result], only=lambda value: accumulated.isdisjoint(operands(value, "mul", "div"))
    )
    return not any(has_effect(op) for value in reached for op in users(value))


def _carry(denominator: Sum, initial: SSAValue, term: SSAValue) -> SSAValue:
    """The result of a new sum that is rescaled as the denominator is."""
    assert isinstance(denominator.variable.op, scf.ForOp) and denominator.factor is not None
    total, b = add_variable(denominator.variable.op, initial, "rounded"), Builder.after_definition(term)
    total.set_yielded(b.add(times_rows(b, total.argument, denominator.factor), term))
    return total.result


def _add_in_threads(denominator: Sum, weights: SSAValue, factor: float) -> SSAValue:
    b = Builder.after_definition(weights)
    return _carry(denominator, denominator.variable.initial, b.mul(b.fold("add", b.cast(weights, f32)), factor))


def _add_by_matmul(denominator: Sum, weights: SSAValue, factor: float) -> SSAValue:
    """Every column gets a quarter of the row's sum. Only the even ones count, so a thread keeps half as many.

    It is the first matmul: issuing holds a warp up until the last few instructions, so those should be long.
    """
    loop, initial = denominator.variable.op, denominator.variable.initial
    kernel = next(op for op in ancestors(loop) if isinstance(op, tile.KernelOp))
    columns, share, b = attn.FOLDED_COLUMNS, 2 / attn.FOLDED_COLUMNS, Builder.at_start(kernel.body.block)
    shares = named(b.constant(share, tensor(element_of(weights), (columns, shape_of(weights)[1]))), "shares")
    b = Builder.before(loop)
    spread = b.broadcast(b.expand(b.mul(b.reduce("add", initial, 1), share), 1), shape_of(initial))

    b = Builder.after_definition(weights)
    zeros = b.constant(0, initial.type)
    product = b.value(tile.DotOp, zeros.type, weights, shares, zeros, transpose_b=True, thread_order=True)
    total = _carry(denominator, spread, b.mul(product, factor))

    b = Builder.after(loop)
    is_even = b.map("eq", b.map("and", b.range(columns), 1), 0)
    return b.select(b.expand(is_even, 0), total, 0.0)


def _correct(accumulators: list[Sum], exact: SSAValue, rounded: SSAValue) -> None:
    """Scale the accumulators as if the rounded weights had added up to the exact ones."""
    b = Builder.after_definition(rounded)
    wanted, summed = (b.reduce("add", folded, 1) for folded in (exact, rounded))
    factors = b.select(b.map("gt", summed, 0.0), b.map("div", wanted, summed), 1.0)
    for total in accumulators:
        wrap_uses(total.variable.result, lambda accumulator: times_rows(b, accumulator, factors))
