from dataclasses import dataclass

from xdsl.dialects import scf

from attncc.dialects import attn, tile
from attncc.dialects.control import Variable, find, variables_of
from attncc.dialects.types import shape_of
from attncc.passes.analysis.match import either_order, unbroadcast
from attncc.passes.analysis.recurrence import as_sum, counts_from_zero, reindex
from attncc.passes.analysis.slices import dependents, first_effect
from attncc.passes.base import DeclinedError, KernelPass
from attncc.passes.masks.intervals import masks_in


@dataclass(frozen=True)
class ReverseKeysPass(KernelPass):
    """Visit the keys from last to first, in a loop that masks or takes a softmax.

    Before:  scf.for %j = 0 to %n { f(%j) }       After:  scf.for %j = 0 to %n { f(%n - 1 - %j) }

    The diagonal of a causal mask then falls in the first step, which `attn-expand-pipeline` peels. In language models
    it also tends to hold a row's largest scores. Sums are reassociated.

    A softmax whose masks hide the same keys from every row keeps its order. Its last tile may have only one key, and
    so would give every row a poor first maximum.
    """

    name = "attn-reverse-keys"

    def run(self, kernel: tile.KernelOp) -> None:
        for loop in find(kernel, scf.ForOp):
            body = list(loop.body.block.ops)
            softmaxes, masks = [op for op in body if isinstance(op, attn.SoftmaxOp)], masks_in(loop)
            attends = softmaxes or any(op in masks for op in body)
            if attends and counts_from_zero(loop) and any(isinstance(op, tile.DotOp) for op in body):
                with self.unless_declined():
                    if effect := first_effect(loop):
                        raise DeclinedError(effect, "the loop writes to memory, so its order is kept")
                    if not all(_is_order_free(loop, variable) for variable in variables_of(loop)):
                        raise DeclinedError(loop, "a carried value depends on the order of the keys, which is kept")
                    if softmaxes and masks and all(map(_is_same_for_all_rows, masks)):
                        raise DeclinedError(loop, "the mask has no diagonal, so the order of the keys is kept")
                    reindex(loop, lambda b, step, loop=loop: b.sub(b.sub(loop.ub, 1), step))
                    self.remark(loop, "keys are visited from last to first")


def _is_same_for_all_rows(select: tile.MapOp) -> bool:
    return shape_of(unbroadcast(select.args[0]))[:1] in ((), (1,))


def _is_order_free(loop: scf.ForOp, variable: Variable) -> bool:
    softmaxes = [op for op in loop.body.block.ops if isinstance(op, attn.SoftmaxOp)]
    maxima = [op.maximum for op in softmaxes]
    history = dependents((argument for argument in loop.body.block.args[1:] if argument not in maxima), within=loop)
    relative = dependents(maxima, within=loop)
    argument, yielded = variable.argument, variable.yielded
    for op in softmaxes:
        if op.maximum is argument:
            return op.raised is yielded and op.scores not in history | relative
    if any(own is argument and other not in history | relative for own, other in either_order(yielded, "min", "max")):
        return True
    total = as_sum(variable)
    if total is None or not history.isdisjoint(total.inputs):
        return False
    return (
        relative.isdisjoint(total.inputs) if total.factor is None else total.factor in [op.rescale for op in softmaxes]
    )
