import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.dialects.builtin import i1
from xdsl.ir import Operation, SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import defined_in, defining_op, find, ops_before, replace, variable_fed_by, variables_of
from attncc.dialects.types import is_integer, shape_of
from attncc.passes.analysis.contiguity import contiguous_run
from attncc.passes.analysis.match import is_matmul_operand, number
from attncc.passes.analysis.memory import Load
from attncc.passes.analysis.slices import first_effect, is_pure, recompute
from attncc.passes.base import DeclinedError, KernelPass
from attncc.passes.canonical.tidy import tidy
from attncc.passes.masks.implication import conjuncts, implies


@dataclass(frozen=True)
class MergeBranchesPass(KernelPass):
    """Load a tile once, before a branch whose arms would each load it, so that a matmul can read it where it lands.

    Before:  %k = scf.if %whole { load(%at) }             After:  %k = load(%at, %whole | %inside)
                  else { load(%at, %inside) }

    Loads are merged if they have the same addresses, or if the branch chooses a matmul's operand between them, or
    between one and a constant. What both arms then compute alike leaves the branch too, which often empties it.
    A condition that implies the mask is dropped. No more is read than before, and the numbers do not change.
    """

    name = "attn-merge-branches"

    def run(self, kernel: tile.KernelOp) -> None:
        while any(self._merge_one(branch) for branch in reversed(find(kernel, scf.IfOp))):
            tidy(kernel)

    def _merge_one(self, branch: scf.IfOp) -> bool:
        for pair in _pairs(branch):
            with self.unless_declined():
                _check(branch, pair)
                self.remark(pair.loads[0], "one load before the branch serves both of its arms")
                _merge(branch, pair)
                _hoist_twins(branch)
                return True
        return False


class _Pair(NamedTuple):
    """What the true arm and the false arm have. One is loaded, and the other is loaded in the same way or constant."""

    if_true: SSAValue
    if_false: SSAValue

    @property
    def loads(self) -> list[Load]:
        return [value.owner for value in self if isinstance(value.owner, Load)]


def _pairs(branch: scf.IfOp) -> Iterator[_Pair]:
    """None unless the branch loads a matrix. Smaller loads count then, as its addresses may come from them."""
    arms = [[op for op in region.ops if isinstance(op, Load)] for region in branch.regions if region.blocks]
    if len(arms) < 2 or not any(len(shape_of(load.result)) == 2 for load in itertools.chain(*arms)):
        return
    for one, other in itertools.product(*arms):
        addresses = zip(
            *(op.operands[: 1 if isinstance(op, tile.LoadOp) else None] for op in (one, other)), strict=False
        )
        if all(_is_same(branch, *address) for address in addresses):
            yield _Pair(one.result, other.result)
    for variable in variables_of(branch):
        pair = _Pair(*variable.sources)
        own = [load for load in pair.loads if load.parent_op() is branch]
        is_loaded = own and all(value.owner in own or number(value) is not None for value in pair)
        if is_loaded and _feeds_matmul(variable.result):
            yield pair


def _feeds_matmul(value: SSAValue) -> bool:
    """Whether it is a matmul's operand, here or after further branches."""
    onward = (x.result for use in value.uses if (x := variable_fed_by(use)) and isinstance(x.op, scf.IfOp))
    return any(map(is_matmul_operand, value.uses)) or any(map(_feeds_matmul, onward))


def _is_same(branch: scf.IfOp, one: SSAValue, other: SSAValue) -> bool:
    """Whether the two arms compute a value alike."""
    if one is other or not (defined_in(one, branch) and defined_in(other, branch)):
        return one is other
    ops = defining_op(one), defining_op(other)
    operands = zip(ops[0].operands, ops[1].operands, strict=True)
    return _is_same_function(*ops) and all(_is_same(branch, *pair) for pair in operands)


def _is_same_function(one: Operation, other: Operation) -> bool:
    kinds = [(type(op), op.properties, op.operand_types, op.result_types) for op in (one, other)]
    return is_pure(one) and not one.regions and kinds[0] == kinds[1]


def _may_run_anyway(branch: scf.IfOp, value: SSAValue) -> bool:
    """Whether a value is cheap and safe to compute where its arm is not taken. A divisor or a promise may not be."""
    op = defining_op(value)
    if not defined_in(value, branch):
        return True
    if isinstance(op, tile.MapOp) and op.kind.data in ("div", "divu", "rem", "remu") and is_integer(value):
        return (number(op.args[1]) or 0) > 0 and _may_run_anyway(branch, op.args[0])
    is_cheap = isinstance(op, tile.MapOp | tile.RearrangeOp | tile.ConstantOp | tile.RangeOp | tile.GridOp)
    return is_cheap and all(_may_run_anyway(branch, operand) for operand in op.operands)


def _check(branch: scf.IfOp, pair: _Pair) -> None:
    loads = first, *others = pair.loads

    def declined(reason: str) -> DeclinedError:
        return DeclinedError(first, f"this load stays in its branch: {reason}")

    if any(first_effect(op) for load in loads for op in ops_before(load)):
        raise declined("its arm writes to memory before it")
    if any(isinstance(load, tile.LoadBoxOp) for load in loads):
        if not others or first.operands[0] is not others[0].operands[0]:
            raise declined("the other arm does not load through the same descriptor")
    elif len(shape_of(first.result)) == 2 and len({contiguous_run(x) for x in loads if isinstance(x, tile.LoadOp)}) > 1:
        raise declined("the two arms' loads are not contiguous in the same runs")
    for values in zip(*(load.operands for load in loads), strict=True):
        is_shared = others and _is_same(branch, *values)
        if not is_shared and not all(_may_run_anyway(branch, value) for value in values):
            raise declined("its addresses or its mask can be computed only there")


def _merge(branch: scf.IfOp, pair: _Pair) -> None:
    b, load = Builder.before(branch), pair.loads[0]
    b.location = load.location

    def outside(value: SSAValue) -> SSAValue:
        return recompute(b, value, {}, branch.is_ancestor)

    def operands_for(value: SSAValue) -> list[SSAValue]:
        """A constant is what a load gives if it is all masked."""
        masked = [load.operands[0], b.constant(False, i1), value]
        return list(value.owner.operands) if isinstance(value.owner, Load) else masked

    def either(one: SSAValue, other: SSAValue) -> SSAValue:
        return outside(one) if _is_same(branch, one, other) else b.select(branch.cond, outside(one), outside(other))

    ours, theirs = map(operands_for, pair)
    if isinstance(load, tile.LoadBoxOp):
        operands = [either(*values) for values in zip(ours, theirs, strict=True)]
    else:
        mask = b.constant(True, i1)
        for taken, own, rest in ((True, ours[1], theirs[1]), (False, theirs[1], ours[1])):
            for term in conjuncts(own):
                is_shared, term = any(_is_same(branch, term, x) for x in conjuncts(rest)), outside(term)
                if not is_shared and not implies(b, branch.cond, not taken, term):
                    term = b.any_of(term, b.negate(branch.cond) if taken else branch.cond)
                mask = b.map("and", mask, term)
        fills = [arm[2] for arm in (ours, theirs) if number(arm[1]) != 1] or [ours[2]]
        operands = [either(ours[0], theirs[0]), b.broadcast(mask, shape_of(load.result)), either(fills[0], fills[-1])]
    merged = named(b.like(load, operands).result, load.result.name_hint)
    for variable in variables_of(branch):
        if tuple(variable.sources) == pair:
            variable.set_sources([merged, merged])
    for old in pair.loads:
        replace(old, [merged])


def _hoist_twins(branch: scf.IfOp) -> None:
    """Move out of a branch what both arms compute from the same values."""
    for op in list(branch.true_region.ops):
        twins = (x for x in branch.false_region.ops if _is_same_function(op, x) and [*x.operands] == [*op.operands])
        if twin := next(twins, None):
            replace(twin, Builder.before(branch).insert(op).results)
