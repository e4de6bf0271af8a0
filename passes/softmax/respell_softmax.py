from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import Operation

from attncc.dialects import tile
from attncc.passes.base import DeclinedError, KernelPass
from attncc.passes.canonical.tidy import tidy
from attncc.passes.softmax.online_softmax import OnlineSoftmax
from attncc.passes.softmax.running_maxima import running_maxima, softmax_of
from attncc.passes.softmax.shift_invariance import check_shift_invariance
from attncc.passes.softmax.spellings import (
    Change,
    defer_division,
    drop_stand_in,
    hoist_floor,
    share_maximum,
    unfold_lse,
)


@dataclass(frozen=True)
class RespellSoftmaxPass(KernelPass):
    """Bring other spellings of the online softmax into the one that `attn-find-softmax` knows.

    Before:  %p = exp(%s - %peak)                         After:  %p = exp(%s - %new)
             %sum = %l * %alpha + rowsum(%p) * %beta              %sum = %l * %alpha + rowsum(%p)
             %o = %acc * (%l * %alpha / %sum)                     %o = %acc * %alpha + dot(%p, %v)
                  + dot(%p * %beta / %sum, %v)                    ... and after the loop: %o / %sum

    Those are a running LSE, weights that are relative to each tile's own maximum, a division in each step, and a
    clamped maximum, in any combination. The rewrites are tried on a copy, and made only if they lead to a softmax.
    The weights are rounded at another scale, and some NaNs become zeros.
    """

    name = "attn-respell-softmax"

    def run(self, kernel: tile.KernelOp) -> None:
        if not _obstacles(kernel):
            return
        with self.unless_declined():
            trial = kernel.clone()
            if changes := _respell(trial):
                _check(trial, changes)
                for change in _respell(kernel):
                    self.remark(change.at, change.text)


def _obstacles(root: Operation) -> list[DeclinedError]:
    """For each running maximum that is not a softmax's, the reason."""
    found: list[DeclinedError] = []
    for maximum in running_maxima(root):
        try:
            softmax_of(maximum)
        except DeclinedError as error:
            found.append(error)
    return found


def _respell(kernel: tile.KernelOp) -> list[Change]:
    changes: list[Change] = []
    for rewrite in (unfold_lse, share_maximum, defer_division, drop_stand_in, hoist_floor):
        if made := list(rewrite(running_maxima(kernel))):
            changes += made
            tidy(kernel)
    return changes


def _check(kernel: tile.KernelOp, changes: Sequence[Change]) -> None:
    """Raise `DeclinedError` unless each loop that has changed is a softmax now, and no result notices a shift."""
    softmaxes: list[OnlineSoftmax] = []
    for maximum in running_maxima(kernel):
        try:
            softmaxes.append(softmax_of(maximum))
        except DeclinedError:
            if any(change.loop is maximum.op for change in changes):
                raise
    for change in changes:
        own = [softmax for softmax in softmaxes if softmax.loop is change.loop]
        if not own:
            raise DeclinedError(change.at, "the loop keeps no running maximum that its sums are relative to")
        denominators = [total.variable.result for x in own for total in x.sums if x.is_denominator(total)]
        if change.denominator and change.denominator not in denominators:
            raise DeclinedError(change.at, "each step divides this sum by something other than the sum of the weights")
        for softmax in own if change.shifts else ():
            try:
                check_shift_invariance(softmax, softmaxes)
            except DeclinedError as error:
                reason = f"the textbook's softmax would end at another maximum than this kernel's, and {error.reason}"
                raise DeclinedError(error.op, reason) from None
