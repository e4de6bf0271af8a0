"""Counted loops, and the sums that they carry."""

from collections.abc import Callable
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import Loop, Variable, defined_in, wrap_uses
from attncc.dialects.functions import WRAPPING
from attncc.dialects.types import is_integer
from attncc.passes.analysis.match import either_order, kind_of, number, per_row


def counts_from_zero(loop: scf.ForOp) -> bool:
    return number(loop.lb) == 0 and number(loop.step) == 1


def has_steps(b: Builder, loop: Operation) -> SSAValue:
    """Whether a `for` loop runs at all."""
    assert isinstance(loop, scf.ForOp)
    return b.map("lt", loop.lb, loop.ub)


def reindex(loop: scf.ForOp, original: Callable[[Builder, SSAValue], SSAValue]) -> None:
    """Make each step of the loop do the work of step `original(step)`."""
    wrap_uses(loop.body.block.args[0], lambda step: original(Builder.at_start(loop.body.block), step))


def increment_of(argument: SSAValue, yielded: SSAValue, loop: Loop) -> SSAValue | None:
    """What each step adds to an integer or a pointer, if that is always the same."""
    if is_integer(argument) or kind_of(yielded) == "offset":
        for base, step in either_order(yielded, "add", WRAPPING["add"], "offset"):
            if base is argument and (number(step) is not None or not defined_in(step, loop)):
                return step
    return None


@dataclass(frozen=True)
class Sum:
    """A variable that each step multiplies by a factor per row, if there is one, and then adds to."""

    variable: Variable
    factor: SSAValue | None
    terms: tuple[SSAValue, ...]
    products: tuple[tile.DotOp, ...]
    """Matmuls that add to it as their accumulator."""

    @property
    def inputs(self) -> list[SSAValue]:
        return [*self.terms, *(operand for dot in self.products for operand in (dot.a, dot.b))]


def as_sum(variable: Variable) -> Sum | None:
    """Describe a variable of a `for` loop as a sum, if the loop uses it for nothing else."""
    value, yielded = variable.argument, variable.yielded
    factor, terms, products = None, [], []
    while (use := value.get_unique_use()) is not None and value is not yielded:
        op = use.operation
        if op.parent is not variable.argument.owner or len(op.results) != 1 or op.results[0].type != value.type:
            return None
        added = [other for own, other in either_order(op.results[0], "add", WRAPPING["add"]) if own is value]
        scaled = [other for own, other in either_order(op.results[0], "mul") if own is value]
        if isinstance(op, tile.DotOp) and op.accumulator is value:
            products.append(op)
        elif added:
            terms += added
        elif scaled and value is variable.argument:
            factor = per_row(scaled[0])
        else:
            return None
        value = op.results[0]
    return Sum(variable, factor, tuple(terms), tuple(products)) if value is yielded and value.has_one_use() else None


def is_plain_sum(variable: Variable) -> bool:
    """Whether the steps only add to it, so that their order does not matter."""
    return (found := as_sum(variable)) is not None and found.factor is None
