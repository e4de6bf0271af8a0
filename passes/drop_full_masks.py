import functools
from dataclasses import dataclass

from xdsl.ir import Operation

from attncc.dialects import tile
from attncc.dialects.builder import Builder, Values, named
from attncc.dialects.control import replace
from attncc.dialects.types import is_float, is_tile
from attncc.passes.analysis.intervals import Intervals, masks_in
from attncc.passes.analysis.match import number
from attncc.passes.analysis.memory import in_loop
from attncc.passes.analysis.slices import first_effect, recompute
from attncc.passes.base import KernelPass
from attncc.passes.fold import simplified


@dataclass(frozen=True)
class DropFullMasksPass(KernelPass):
    """Apply a mask only in the steps where it may hide something.

    Before:  %y = select(%keep, %x, %fill)        After:  %y = scf.if (all of %keep, by its bounds) { %x }
                                                               else { select(%keep, %x, %fill) }

    The mask is computed inside the branch, loads and all. Where the first step is the only partial one, peeling it
    leaves a loop with no branch at all. The numbers do not change.
    """

    name = "attn-drop-full-masks"

    def run(self, kernel: tile.KernelOp) -> None:
        for op in masks_in(kernel):
            keep, x, _ = op.args
            if not (in_loop(op) and is_float(x) and x.type == op.result.type):
                continue
            whole = simplified(
                Builder.before(op), lambda b, keep=keep: Intervals(b, lambda _: True, {}).of_mask(keep)[0]
            )
            if number(whole) == 0:
                self.remark(op, "the mask is not index arithmetic alone, so it is applied to every tile", applied=False)
                continue

            def masked(b: Builder, op: tile.MapOp = op) -> Values:
                keep = recompute(b, op.args[0], {}, functools.partial(_is_repeatable, op))
                return b.like(op, [keep, *op.args[1:]]).results

            self.remark(op, "the mask is applied only to tiles that it may cut")
            (result,) = Builder.before(op).if_(named(whole, "whole"), lambda _, x=x: [x], masked)
            replace(op, [named(result, op.result.name_hint)])


def _is_repeatable(select: Operation, op: Operation) -> bool:
    """Index arithmetic on tiles, and the loads that feed it if no write comes between."""
    if isinstance(op, tile.LoadOp):
        loop = select.parent_op()
        return is_tile(op.result) and loop is not None and op.parent is select.parent and not first_effect(loop)
    cheap = isinstance(op, tile.MapOp | tile.RangeOp | tile.ExpandOp | tile.BroadcastOp)
    return cheap and is_tile(op.results[0]) and not is_float(op.results[0])
