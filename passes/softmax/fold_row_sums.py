from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.dialects.builtin import f32

from attncc.dialects import attn, tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import add_variable, find, terminator, variables_of
from attncc.dialects.types import element_of, shape_of
from attncc.passes.analysis.recurrence import Sum, as_sum
from attncc.passes.base import KernelPass
from attncc.passes.softmax.online_softmax import row_reduction


@dataclass(frozen=True)
class FoldRowSumsPass(KernelPass):
    """Carry a row sum as the sums that each thread has of its own columns, and finish it after the loop.

    Before:  %l = %l * %alpha + rowsum(%p)        After:  %own = %own * %alpha + attn.fold add(%p)
                                                          ... and after the loop: %l = rowsum(%own)

    This takes two shuffles per row out of every step. Sums are reassociated.
    """

    name = "attn-fold-row-sums"

    def run(self, kernel: tile.KernelOp) -> None:
        for loop in find(kernel, scf.ForOp):
            for total in map(as_sum, variables_of(loop)):
                if total and not total.products and (reductions := _row_sums(total)):
                    _fold(loop, total, reductions)
                    self.remark(reductions[0], "each thread sums its own columns until the loop ends")


def _row_sums(total: Sum) -> list[tile.ReduceOp]:
    """The reductions that give the terms, if each is a float32 sum of a matrix's rows."""
    reductions = [op for term in total.terms if (op := row_reduction(term, "add"))]
    fits = all(element_of(term) == f32 and term.type == total.variable.argument.type for term in total.terms)
    return reductions if fits and len(reductions) == len(total.terms) else []


def _fold(loop: scf.ForOp, total: Sum, reductions: list[tile.ReduceOp]) -> None:
    old, b = total.variable, Builder.before(loop)
    shares = b.expand(b.mul(old.initial, 1 / attn.FOLDED_COLUMNS), 1)
    new = add_variable(loop, b.broadcast(shares, (*shape_of(old.initial), attn.FOLDED_COLUMNS)), old.argument.name_hint)

    b, own = Builder.before(terminator(loop.body.block)), new.argument
    b.location = reductions[0].location
    if total.factor is not None:
        own = b.mul(own, b.expand(total.factor, 1) if shape_of(total.factor) else total.factor)
    for op in reductions:
        own = b.add(own, Builder.after(op).fold("add", op.source))
    new.set_yielded(own)
    old.result.replace_all_uses_with(named(Builder.after(loop).reduce("add", new.result, 1), old.argument.name_hint))
