import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.dialects.builtin import i1
from xdsl.ir import SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder, Values, named
from attncc.dialects.control import ancestors, defined_in, find
from attncc.passes.analysis.match import number, operands
from attncc.passes.analysis.recurrence import counts_from_zero, reindex
from attncc.passes.analysis.slices import dependents, has_effect
from attncc.passes.base import DeclinedError, KernelPass
from attncc.passes.canonical.simplify import SimplifyingBuilder
from attncc.passes.masks.gaps import MayHold, keep_signs, repeats, rough_range, skip_gaps
from attncc.passes.masks.idle_steps import is_idle_without, only_adds
from attncc.passes.masks.intervals import Intervals, masks_in
from attncc.passes.masks.linear_ranges import solve

_MAX_RANGES = 4
Range = tuple[SSAValue, SSAValue]
"""Steps from the first up to the second."""


@dataclass(frozen=True)
class SkipEmptyTilesPass(KernelPass):
    """Visit only the steps in which a mask may keep something.

    Before:  scf.for %j = 0 to %n { ... }       After:  %first, %end = (bisection on the mask's bounds)
                                                        scf.for %i = 0 to %end - %first { %j = %first + %i ... }

    Interval arithmetic says whether the mask may hold anywhere in a range of steps, and bisection finds the ends, so
    any index arithmetic works without being solved. Each alternative of an `or` gets its own range, which skips the
    gap between a prefix and a window. A step is skipped only if it changes nothing, so the numbers stay the same.
    Adding zeros to memory counts as nothing. Where the loop's own bounds cannot be right, linear masks are solved.

    With `gaps`, a mask that repeats has the empty steps within its ranges skipped too. Neighbouring programs then
    take different tiles, so they cannot be paired.
    """

    name = "attn-skip-empty-tiles"
    gaps: bool = True

    def run(self, kernel: tile.KernelOp) -> None:
        for loop in find(kernel, scf.ForOp):
            selects = [op for op in masks_in(loop) if op.parent is loop.body.block]
            if selects and counts_from_zero(loop):
                with self.unless_declined():
                    self._skip(loop, selects)

    def _skip(self, loop: scf.ForOp, selects: Sequence[tile.MapOp]) -> None:
        masks = _decisive_masks(loop, selects)
        select = next((op for op in selects if op.args[0] in masks), selects[0])
        if has_gaps := self.gaps and repeats(loop, masks):
            keep_signs(loop)
        find_range = rough_range if has_gaps else functools.partial(_live_range, solves=_is_unfitted(loop, masks))
        ranges = [find_range(loop, functools.partial(_may_hold, loop, term)) for term in _alternatives(masks)]
        _visit_only(loop, ranges)
        self.remark(select, f"tiles that the mask empties are skipped, leaving {len(ranges)} range(s)")
        if has_gaps:
            skip_gaps(loop, functools.partial(_may_hold, loop, masks))
            self.remark(select, "the mask repeats, so empty tiles within a range are skipped too")


def _may_hold(loop: scf.ForOp, masks: Values, b: Builder, first: SSAValue, last: SSAValue) -> SSAValue:
    """Whether all the masks may hold somewhere in the steps from `first` to `last`."""
    intervals = Intervals(b, lambda value: not defined_in(value, loop), {loop.body.block.args[0]: (first, last)})
    result = b.constant(True, i1)
    for mask in masks:
        result = b.map("and", result, intervals.of_mask(mask)[1])
    return result


def _decisive_masks(loop: scf.ForOp, selects: Sequence[tile.MapOp]) -> Values:
    """The masks without which a step is idle, and which are known to be empty in some steps."""
    if effect := next((op for op in loop.walk() if has_effect(op) and not only_adds(op)), None):
        raise DeclinedError(effect, "every step writes to memory, so none is skipped")
    decisive = [op for op in selects if is_idle_without(loop, op.args[0])]
    if not decisive:
        raise DeclinedError(selects[0], "a fully masked tile would still change the result, so none is skipped")

    masks = list(dict.fromkeys(op.args[0] for op in decisive))
    step = loop.body.block.args[0]
    if number(_may_hold(loop, masks, SimplifyingBuilder.at_start(loop.body.block), step, step)) == 1:
        raise DeclinedError(decisive[0], "no tile that the loop visits is known to be empty")
    return masks


def _alternatives(masks: Values) -> list[Values]:
    """The conjunction of the masks as an `or` of `and`s, split only as far as `_MAX_RANGES` allows."""

    def split(mask: SSAValue) -> list[Values]:
        while isinstance(mask.owner, tile.RearrangeOp):
            mask = mask.owner.source
        if parts := operands(mask, "or"):
            terms = split(parts[0]) + split(parts[1])
            return terms if len(terms) <= _MAX_RANGES else [[mask]]
        return _alternatives(parts) if (parts := operands(mask, "and")) else [[mask]]

    terms = [list(itertools.chain(*choice)) for choice in itertools.product(*map(split, masks))]
    return list(terms) if len(terms) <= _MAX_RANGES else [masks]


def bisect(b: Builder, steps: Range, guess: SSAValue, holds: Callable[[Builder, SSAValue], SSAValue]) -> SSAValue:
    """The first of the steps at which `holds`, which then stays true, or else their end. It tries `guess` first."""

    def halve(b: Builder, carried: Values) -> Values:
        low, high, middle = carried
        found = holds(b, named(middle, "middle"))
        low, high = b.select(found, low, b.add(middle, 1)), b.select(found, middle, high)
        return [low, high, b.map("shru", b.add(low, high), 1)]

    return b.while_([*steps, guess], lambda b, carried: b.map("lt", carried[0], carried[1]), halve)[0]


def _is_unfitted(loop: scf.ForOp, masks: Values) -> bool:
    """Whether all programs take the same steps, although their masks differ. The loop's bounds are then far off."""
    own = dependents(op.results[0] for op in find(list(ancestors(loop))[-1], tile.ProgramIdOp))
    return loop.ub not in own and not own.isdisjoint(masks)


def _live_range(loop: scf.ForOp, may_hold: MayHold, solves: bool) -> Range:
    """Often the loop's own bounds are right. Then one try at each end shows that."""
    b = Builder.before(loop)
    zero, last = b.constant(0), b.sub(loop.ub, 1)
    first = solve(b, loop.ub, lambda b, step: may_hold(b, zero, step), rises=True) if solves else None
    end = solve(b, loop.ub, lambda b, step: may_hold(b, step, last), rises=False) if solves else None
    first = first or bisect(b, (zero, loop.ub), zero, lambda b, step: may_hold(b, zero, step))
    end = end and b.map("max", end, first)
    end = end or bisect(b, (first, loop.ub), last, lambda b, step: b.negate(may_hold(b, step, last)))
    return named(first, "first"), named(end, "end")


def _visit_only(loop: scf.ForOp, ranges: list[Range]) -> None:
    b = Builder.before(loop)
    for i, j in itertools.combinations(range(len(ranges)), 2):  # sort by first step
        swap = b.map("gt", ranges[i][0], ranges[j][0])
        ranges[i], ranges[j] = (
            (b.select(swap, y[0], x[0]), b.select(swap, y[1], x[1]))
            for x, y in ((ranges[i], ranges[j]), (ranges[j], ranges[i]))
        )
    total, covered, pieces = b.constant(0), None, []
    for first, end in ranges:
        first = first if covered is None else b.map("max", first, covered)
        covered = end if covered is None else b.map("max", first, end)
        pieces.append((total, b.sub(first, total)))
        total = b.add(total, b.sub(covered, first))

    def original(b: Builder, step: SSAValue) -> SSAValue:
        skipped = pieces[0][1]
        for start, gap in pieces[1:]:
            skipped = b.select(b.map("ge", step, start), gap, skipped)
        return b.add(step, skipped)

    loop.operands[1] = named(total, "live_steps")
    reindex(loop, original)
