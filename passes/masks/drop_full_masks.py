import functools
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder, Values, named
from attncc.dialects.control import defined_in, defining_op, find, inputs_of, replace, terminator, users
from attncc.dialects.functions import WRAPPING
from attncc.dialects.types import is_float, is_tile, shape_of
from attncc.passes.analysis.match import kind_of, number, operands, unbroadcast
from attncc.passes.analysis.memory import in_loop
from attncc.passes.analysis.slices import dependents, first_effect, recompute
from attncc.passes.base import KernelPass
from attncc.passes.canonical.simplify import SimplifyingBuilder
from attncc.passes.canonical.tidy import tidy
from attncc.passes.masks.distances import LANE_BITS
from attncc.passes.masks.implication import conjuncts
from attncc.passes.masks.intervals import Intervals, masks_in
from attncc.passes.masks.rectangles import pack_rectangles

_MOST_TERMS = 6
"""Each is a copy of the select, and a jump."""


@dataclass(frozen=True)
class DropFullMasksPass(KernelPass):
    """Apply a mask only in the steps where it may hide something.

    Before:  %y = select(%keep, %x, %fill)        After:  %y = scf.if (all of %keep, by its bounds) { %x }
                                                               else { select(%keep, %x, %fill) }

    The mask is computed inside the branch, and each term of an `and` has a branch of its own there. Its loads go
    there too, but for those that give each row one new element a step.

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


def _without_scalars(term: SSAValue) -> SSAValue:
    """What is left of a tile `or` some scalars, once those are known to be false."""
    parts = operands(term := unbroadcast(term), "or")
    return _without_scalars(parts[0]) if parts and not is_tile(parts[1]) else term


def _apply(b: Builder, selects: Sequence[tile.MapOp]) -> Values:
    """A tile is seldom cut by more than one of a mask's terms, so each is skipped where it holds."""
    last = selects[-1]

    def at_once(b: Builder, mask: SSAValue, values: Values) -> Values:
        keep = recompute(b, mask, {}, functools.partial(_is_repeatable, last))
        if not any(isinstance(op, tile.LoadOp) for op in b.block.ops):  # an address must stay plainly contiguous
            for op in list(b.block.ops):
                _add_lane_first(op, last.parent_op())
        keep = pack_rectangles(b, keep)
        return [b.like(select, [keep, x, select.args[2]]).result for select, x in zip(selects, values, strict=True)]

    def term_by_term(b: Builder, mask: SSAValue, values: Values) -> Values:
        terms = conjuncts(mask := _without_scalars(mask))
        if not 1 < len(terms) <= _MOST_TERMS:
            return at_once(b, mask, values)
        for term in terms:
            cut = functools.partial(term_by_term, mask=term, values=values)
            values = b.if_(_holds_everywhere(b, term), lambda _, values=values: values, cut)
        return values

    return term_by_term(b, last.args[0], [select.args[1] for select in selects])


def _add_lane_first(op: Operation, loop: Operation | None) -> None:
    """Regroup `range + start`, or each of a thread's columns may hold a register for as long as the loop runs."""
    match operands(op.results[0], "add", WRAPPING["add"]):
        case [columns, start] if isinstance(columns.owner, tile.RangeOp) and not is_tile(start):
            if loop and defined_in(start, loop):
                b = Builder.before(op)
                lane, constants = (b.map("and", columns, bits) for bits in (LANE_BITS, ~LANE_BITS))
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
        if _is_new_for_each_row(op):
            return False
        following = op.next_op
        while following is not None and following is not select and not first_effect(following):
            following = following.next_op
        return is_tile(op.result) and following is select
    cheap = isinstance(op, tile.MapOp | tile.RangeOp | tile.ExpandOp | tile.BroadcastOp)
    return cheap and is_tile(op.results[0]) and not is_float(op.results[0])


def _is_new_for_each_row(load: tile.LoadOp) -> bool:
    """Whether each step reads another element for each row. That takes few registers, and is worth starting early."""
    loop = load.parent_op()
    if not isinstance(loop, scf.ForOp) or len(shape_of(load.result)) != 1:
        return False
    vectors = dependents([load.result], within=loop, only=lambda x: len(shape_of(x)) == 1)
    expands = [op for x in vectors for op in users(x) if isinstance(op, tile.ExpandOp)]
    moves = load.result in dependents(loop.body.block.args[:1], within=loop)
    return moves and all(op.axis.value.data == 1 for op in expands)
