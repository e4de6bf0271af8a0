import math
from dataclasses import dataclass

from attncc.dialects import attn, tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import defining_op
from attncc.dialects.types import is_tile
from attncc.passes.analysis.match import number, operands
from attncc.passes.analysis.recurrence import has_steps
from attncc.passes.base import KernelPass
from attncc.passes.softmax.online_softmax import OnlineSoftmax, as_guard, guarded_result
from attncc.passes.softmax.running_maxima import running_maxima, softmax_of
from attncc.passes.softmax.shift_invariance import check_shift_invariance
from attncc.passes.softmax.symbolic import Factor


@dataclass(frozen=True)
class FindSoftmaxPass(KernelPass):
    """Replace an online softmax, however it is spelled, by one op, and find out if its maximum may go stale.

    Before:  %new = max(%m, rowmax(%s))              After:  %new, %p, %alpha = attn.softmax(%s, 1, log2(e), %m) <stale>
             %p = exp(%s - %new)
             %alpha = exp(%m - %new)

    The op has a guard for rows that are still at -inf, so the kernel's own guards go, and some NaNs become zeros.
    """

    name = "attn-find-softmax"

    def run(self, kernel: tile.KernelOp) -> None:
        found: list[OnlineSoftmax] = []
        for maximum in running_maxima(kernel):
            with self.unless_declined():
                found.append(softmax_of(maximum))
        stale: list[OnlineSoftmax] = []
        for softmax in found:
            with self.unless_declined():
                check_shift_invariance(softmax, found)
                stale.append(softmax)
        for softmax in found:
            # Carrying the guarded maximum is a shift already, so it needs the same licence.
            if softmax in stale or softmax.maximum.yielded is softmax.raised:
                op = _rewrite(softmax, softmax in stale)
                self.remark(op, f"an online softmax, whose maximum {'may go stale' if op.stale else 'must be exact'}")
            else:
                reason = "the guard of this maximum changes what the kernel writes, so the softmax stays as it is"
                self.remark(defining_op(softmax.maximum.yielded), reason, applied=False)


def _rewrite(softmax: OnlineSoftmax, stale: bool) -> attn.SoftmaxOp:
    loop, maximum, scores, gain = softmax.loop, softmax.maximum, softmax.scores, softmax.gain
    while (product := operands(scores, "mul")) and not is_tile(product[1]):
        scores, gain = product[0], gain * Factor.of(product[1])
    if guard := as_guard(maximum.yielded, [softmax.raised]):  # What follows the loop expects the guarded maximum.
        guarded_result(maximum, guard.fallback)

    b = Builder.after_definition(softmax.raised)
    b.location = Builder.after_definition(softmax.weights[0]).location
    vector, old = softmax.raised.type, maximum.argument
    args = (scores, gain.build(b), softmax.unit.build(Builder.before(loop)), old)
    op = b.create(attn.SoftmaxOp, *args, types=[vector, scores.type, vector], stale=stale)
    for new, olds in ((op.raised, [softmax.raised]), (op.weights, softmax.weights), (op.rescale, softmax.rescales)):
        for value in olds:
            value.replace_all_uses_with(named(new, value.name_hint))
    maximum.set_yielded(op.raised)

    # From -inf, the first step multiplies the sums by 0. Doing that now lets later passes skip the first step.
    b = Builder.before(loop)
    for total in softmax.sums:
        initial, yielded = total.variable.initial, total.variable.yielded
        if number(maximum.initial) == -math.inf and number(initial) != 0:
            total.variable.set_sources([b.select(has_steps(b, loop), 0.0, initial), yielded])
    return op
