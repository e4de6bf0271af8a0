from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.dialects.builtin import f32

from attncc.dialects import attn, tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import add_variable, find, terminator, variables_of
from attncc.dialects.types import element_of, shape_of, tensor
from attncc.passes.analysis.recurrence import Sum, as_sum
from attncc.passes.base import KernelPass


@dataclass(frozen=True)
class FoldRowSumsPass(KernelPass):
    """Carry a row sum as partial sums that each thread has to itself, and finish it after the loop.

    Before:  %l = %l * %alpha + rowsum(%p)        After:  %parts = %parts * %alpha + attn.fold add(%p)
                                                          ... and after the loop: %l = rowsum(%parts)

    This takes two shuffles per row out of every step. Sums are reassociated.
    """

    name = "attn-fold-row-sums"

    def run(self, kernel: tile.KernelOp) -> None:
        for loop in find(kernel, scf.ForOp):
            for total in map(as_sum, variables_of(loop)):
                if total and total.terms and not total.products and element_of(total.terms[0]) == f32:
                    whole = [term.owner for term in total.terms if term.type == total.variable.argument.type]
                    reductions = [op for op in whole if isinstance(op, tile.ReduceOp)]
                    if len(reductions) == len(total.terms) and all(map(_is_row_sum, reductions)):
                        _fold(loop, total, reductions)
                        self.remark(reductions[0], "each thread keeps its own part of this sum until the loop ends")


def _is_row_sum(op: tile.ReduceOp) -> bool:
    shape = shape_of(op.source)
    return op.kind.data == "add" and op.axis.value.data == 1 and len(shape) == 2 and shape[1] >= attn.FOLDED_COLUMNS


def _fold(loop: scf.ForOp, total: Sum, reductions: list[tile.ReduceOp]) -> None:
    first, (argument, result) = total.variable.initial, total.variable.targets
    shape = (*shape_of(first), attn.FOLDED_COLUMNS)
    b = Builder.before(loop)
    shares = b.broadcast(b.expand(b.mul(first, 1 / attn.FOLDED_COLUMNS), 1), shape)
    variable = add_variable(loop, shares, argument.name_hint)

    b, parts = Builder.before(terminator(loop.body.block)), variable.argument
    b.location = reductions[0].location
    if total.factor is not None:
        parts = b.mul(parts, b.expand(total.factor, 1) if shape_of(total.factor) else total.factor)
    for op in reductions:
        parts = b.add(parts, Builder.after(op).value(attn.FoldOp, tensor(f32, shape), op.source, kind="add"))
    variable.set_sources([shares, parts])
    result.replace_all_uses_with(named(Builder.after(loop).reduce("add", variable.result, 1), argument.name_hint))
