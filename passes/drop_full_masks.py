import functools
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import Operation

from attncc.dialects import tile
from attncc.dialects.builder import Builder, Values, named
from attncc.dialects.control import defining_op, find, inputs_of, replace, terminator
from attncc.dialects.types import is_float, is_tile
from attncc.passes.analysis.intervals import Intervals, masks_in
from attncc.passes.analysis.match import number
from attncc.passes.analysis.memory import in_loop
from attncc.passes.analysis.slices import first_effect, recompute
from attncc.passes.base import KernelPass
from attncc.passes.fold import simplified
from attncc.passes.tidy import tidy


@dataclass(frozen=True)
class DropFullMasksPass(KernelPass):
    """Apply a mask only in the steps where it may hide something.

    Before:  %y = select(%keep, %x, %fill)        After:  %y = scf.if (all of %keep, by its bounds) { %x }
                                                               else { select(%keep, %x, %fill) }

    The mask is computed inside the branch, loads and all. Where the first step is the only partial one, peeling it
    leaves a loop with no branch at all. A mask that loads may cut any step, so it shares a branch with the rare work
    that follows it. The numbers do not change.
    """

    name = "attn-drop-full-masks"

    def run(self, kernel: tile.KernelOp) -> None:
        branches: list[Operation] = []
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
            branches.append(defining_op(result))
        tidy(kernel)
        for branch in reversed(find(kernel, scf.IfOp)):
            if branch in branches and find(branch, tile.LoadOp):
                _share_branch(branch)


def _share_branch(masking: scf.IfOp) -> None:
    """If the masked tile goes first to another branch with an idle arm, let one jump pass both.

    Each jump that a step takes costs about 2% on an H100.
    """
    (masked,), following = masking.results, masking.next_op
    while following is not None and masked not in inputs_of(following):
        following = following.next_op
    if not isinstance(following, scf.IfOp) or len(following.false_region.block.ops) > 1:
        return
    unmasked, unchanged = (terminator(r.block).operands for r in (masking.true_region, following.false_region))
    if masked in unchanged:
        return
    b, results = Builder.after(following), [masked, *following.results]
    uses = [{use for use in x.uses if not following.is_ancestor(use.operation)} for x in results]

    def both(b: Builder) -> Values:
        b.insert(masking)
        b.insert(following)
        return results

    rare = named(b.map("or", b.negate(masking.cond), following.cond), "rare")
    for old, new, own in zip(results, b.if_(rare, both, lambda _: [*unmasked, *unchanged]), uses, strict=True):
        old.replace_uses_with_if(named(new, old.name_hint), own.__contains__)


def _is_repeatable(select: Operation, op: Operation) -> bool:
    """Index arithmetic on tiles, and the loads that feed it if no write comes between."""
    if isinstance(op, tile.LoadOp):
        loop = select.parent_op()
        return is_tile(op.result) and loop is not None and op.parent is select.parent and not first_effect(loop)
    cheap = isinstance(op, tile.MapOp | tile.RangeOp | tile.ExpandOp | tile.BroadcastOp)
    return cheap and is_tile(op.results[0]) and not is_float(op.results[0])
