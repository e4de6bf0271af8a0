import functools
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder, Values, named
from attncc.dialects.control import defined_in, defining_op, find, inputs_of, replace, terminator, users
from attncc.dialects.functions import WRAPPING
from attncc.dialects.types import is_float, is_tile
from attncc.passes.analysis.match import kind_of, number, operands, unbroadcast
from attncc.passes.analysis.memory import in_loop
from attncc.passes.analysis.slices import first_effect, recompute
from attncc.passes.base import KernelPass
from attncc.passes.canonical.simplify import SimplifyingBuilder
from attncc.passes.canonical.tidy import tidy
from attncc.passes.masks.intervals import Intervals, masks_in
from attncc.passes.masks.rectangles import pack_rectangles

_LANE_BITS = 0b110
"""The bits of a column's number that depend on the lane, in the layout of sm90's accumulators."""

_MOST_TERMS = 6
"""Each is a copy of the select, and a jump."""


@dataclass(frozen=True)
class DropFullMasksPass(KernelPass):
    """Apply a mask only in the steps where it may hide something.

    Before:  %y = select(%keep, %x, %fill)        After:  %y = scf.if (all of %keep, by its bounds) { %x }
                                                               else { select(%keep, %x, %fill) }

    The mask is computed inside the branch, loads and all, and each term of an `and` has a branch of its own there.
    Where the first step is the only partial one, peeling it leaves a loop with no branch at all. Otherwise the mask
    shares its branch with the rare work that follows it. An `or` of many rectangles costs one test for each element.
    The numbers do not change.
    """

    name = "attn-drop-full-masks"

    def run(self, kernel: tile.KernelOp) -> None:
        branches: list[Operation] = []
        selects = [
            op for op in masks_in(kernel) if in_loop(op) and is_float(x := op.args[1]) and x.type == op.result.type
        ]
        for group in _by_mask(selects):
            last, unmasked = group[-1], [op.args[1] for op in group]
            whole = _holds_everywhere(b := Builder.before(last), last.args[0])
            if number(whole) == 0:
                self.remark(last, "no tile is known to be whole, so the mask is applied to every one", False)
                continue

            self.remark(last, "the mask is applied only to tiles that it may cut")
            results = b.if_(named(whole, "whole"), lambda _, xs=unmasked: xs, functools.partial(_apply, selects=group))
            for op, result in zip(group, results, strict=True):
                replace(op, [named(result, op.result.name_hint)])
            branches.append(defining_op(results[0]))
        tidy(kernel)
        for branch in reversed(find(kernel, scf.IfOp)):
            if branch in branches and len(branch.results) == 1:
                _share_branch(branch)


def _by_mask(selects: Sequence[tile.MapOp]) -> list[list[tile.MapOp]]:
    """Selects that apply one mask share a branch, if none is needed before the last."""
    groups: list[list[tile.MapOp]] = []
    for op in selects:
        earlier = groups[-1] if groups else []
        if earlier and (earlier[0].args[0], earlier[0].parent) == (op.args[0], op.parent) and op.parent:
            readers = (op.parent.find_ancestor_op_in_block(user) for other in earlier for user in users(other.result))
            if all(reader and op.is_before_in_block(reader) for reader in readers):
                earlier.append(op)
                continue
        groups.append([op])
    return groups


def _holds_everywhere(b: Builder, mask: SSAValue) -> SSAValue:
    return Intervals(SimplifyingBuilder(b.block, b.anchor, b.location), lambda _: True, {}).of_mask(mask)[0]


def _terms(mask: SSAValue) -> list[tuple[SSAValue, Values]]:
    """The mask as an `and` of terms, each of which is a tile `or` some scalars."""
    mask = unbroadcast(mask)
    if parts := operands(mask, "and"):
        return _terms(parts[0]) + _terms(parts[1])
    if (parts := operands(mask, "or")) and not is_tile(parts[1]):
        return [(term, [*scalars, parts[1]]) for term, scalars in _terms(parts[0])]
    return [(mask, [])]


def _apply(b: Builder, selects: Sequence[tile.MapOp]) -> Values:
    """A tile is seldom cut by more than one of a mask's terms, so each is skipped where it holds."""
    last, values = selects[-1], [select.args[1] for select in selects]

    def by(b: Builder, term: SSAValue, values: Values) -> Values:
        keep = recompute(b, term, {}, functools.partial(_is_repeatable, last))
        if not any(isinstance(op, tile.LoadOp) for op in b.block.ops):  # an address must stay plainly contiguous
            for op in list(b.block.ops):
                _add_lane_first(op, last.parent_op())
        keep = pack_rectangles(b, keep)
        return [b.like(select, [keep, x, select.args[2]]).result for select, x in zip(selects, values, strict=True)]

    terms = _terms(last.args[0])
    if not 1 < len(terms) <= _MOST_TERMS:
        return by(b, last.args[0], values)
    for term, scalars in terms:
        holds = functools.reduce(functools.partial(b.map, "or"), scalars, _holds_everywhere(b, term))
        values = b.if_(holds, lambda _, values=values: values, functools.partial(by, term=term, values=values))
    return values


def _add_lane_first(op: Operation, loop: Operation | None) -> None:
    """Regroup `range + start`, or each of a thread's columns may hold a register for as long as the loop runs."""
    match operands(op.results[0], "add", WRAPPING["add"]):
        case [columns, start] if isinstance(columns.owner, tile.RangeOp) and not is_tile(start):
            if loop and defined_in(start, loop):
                b = Builder.before(op)
                lane, constants = (b.map("and", columns, bits) for bits in (_LANE_BITS, ~_LANE_BITS))
                kind = kind_of(op.results[0]) or ""
                replace(op, [b.map(kind, b.map(kind, lane, start), constants)])


def _share_branch(masking: scf.IfOp) -> None:
    """If the masked tile goes first to another branch with an idle arm, let one jump pass both.

    Each jump that a step takes costs 1 to 2% on an H100.
    """
    (masked,), following = masking.results, masking.next_op
    while following is not None and masked not in inputs_of(following):
        following = following.next_op
    if not isinstance(following, scf.IfOp) or len(following.false_region.block.ops) > 1:
        return
    unmasked, unchanged = (terminator(r.block).operands for r in (masking.true_region, following.false_region))
    b, results = Builder.after(following), [masked, *following.results]
    uses = [{use for use in x.uses if not following.is_ancestor(use.operation)} for x in results]
    if masked in unchanged and uses[0]:  # the shared branch would give two copies of the tile
        return
    skipped = [unmasked[0] if value is masked else value for value in (masked, *unchanged)]

    def both(b: Builder) -> Values:
        b.insert(masking)
        b.insert(following)
        return results

    rare = named(b.map("or", b.negate(masking.cond), following.cond), "rare")
    for old, new, own in zip(results, b.if_(rare, both, lambda _: skipped), uses, strict=True):
        old.replace_uses_with_if(named(new, old.name_hint), own.__contains__)


def _is_repeatable(select: Operation, op: Operation) -> bool:
    """Index arithmetic on tiles, and the loads that feed it if no write comes between."""
    if isinstance(op, tile.LoadOp):
        following = op.next_op
        while following is not None and following is not select and not first_effect(following):
            following = following.next_op
        return is_tile(op.result) and following is select
    cheap = isinstance(op, tile.MapOp | tile.RangeOp | tile.ExpandOp | tile.BroadcastOp)
    return cheap and is_tile(op.results[0]) and not is_float(op.results[0])
