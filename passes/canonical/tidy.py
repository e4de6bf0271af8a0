"""Simplifying, common subexpressions, hoisting and dead code, run to a fixed point after every pass."""

import contextlib
from collections.abc import Hashable, Iterator
from contextvars import ContextVar

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder
from attncc.dialects.changes import Changes
from attncc.dialects.control import Control, defined_in, erase, replace, variables_of
from attncc.dialects.internals import operands_of, ops_in, walk
from attncc.dialects.pipe import PRODUCER, ChannelOp, RoleOp, roles_of
from attncc.dialects.types import is_tile, layout_of, shape_of
from attncc.passes.analysis.linear import Prover
from attncc.passes.analysis.match import number
from attncc.passes.analysis.slices import has_effect, is_pure, needed_by
from attncc.passes.canonical.simplify import simplify

Known = dict[Hashable, tuple[Operation, ...]]
"""The pure ops that dominate a place, by their class and operands."""


_changes: ContextVar[Changes | None] = ContextVar("changes", default=None)


@contextlib.contextmanager
def tidying_only_changes() -> Iterator[None]:
    """Meanwhile, rules that have failed on an op in one run of `tidy` are not tried on it again in the next.

    A kernel that has not changed at all is left alone, as it is after most passes.
    """
    token = _changes.set(Changes())
    try:
        yield
    finally:
        _changes.reset(token)


def tidy(kernel: tile.KernelOp) -> None:
    changes = _changes.get() or Changes()
    if changes.is_settled(kernel):
        return
    untidy = roles_of(kernel) or [kernel]
    while untidy:
        remove_dead_code(kernel)
        untidy = [root for root in untidy if _Sweep(changes).run(root.body.block, {})]
    for op in list(kernel.body.ops):
        if isinstance(op, ChannelOp) and op.result.first_use is None:  # its loop has turned out to be empty
            erase(op)
    kernel.drop_unused_parameters()
    changes.settle(kernel)


def remove_dead_code(root: tile.KernelOp | RoleOp) -> None:
    """Keep what the effects need. This also removes variables that a loop carries only for their own sake."""
    everything = walk(root)
    producers = [op for op in everything if isinstance(op, RoleOp) and op.kind.data == PRODUCER]  # even an idle one
    ops, values = needed_by([root, *producers, *filter(has_effect, everything)])
    for op in reversed(everything):
        if op not in ops and not isinstance(op, scf.YieldOp | scf.ConditionOp):
            erase(op)
        elif op.regions:
            for variable in reversed(variables_of(op)):
                if values.isdisjoint(variable.targets):
                    variable.remove()


def _erase_if_unused(op: Operation | Block) -> None:
    """Erase a pure op with what only it used. Doing so at once keeps counts of uses true for the rules that ask."""
    if isinstance(op, Operation) and op.parent and is_pure(op) and all(r.first_use is None for r in op.results):
        owners = [operand.owner for operand in op.operands]
        erase(op)
        for owner in owners:
            _erase_if_unused(owner)


def _resolve_branch(op: scf.IfOp) -> bool:
    """Put the arm that is always taken in place of the branch."""
    if (taken := number(op.cond)) is None:
        return False
    arm = op.true_region if taken else op.false_region
    *body, last = arm.ops if arm.blocks else [scf.YieldOp()]
    for inner in body:
        Builder.before(op).insert(inner)
    replace(op, tuple(last.operands))
    return True


def _simplify_variables(op: Control) -> bool:
    """Bypass a variable that never changes, and carry `v[:, None]` as `v`."""
    changed = False
    for variable in variables_of(op):
        used = [target for target in variable.targets if target.first_use is not None]
        outside = set(variable.sources) - set(variable.targets)
        shape = shape_of(variable.value)
        if not used:
            continue
        if len(outside) == 1 and not defined_in(only := outside.pop(), op):
            for target in used:
                target.replace_all_uses_with(only)
            changed = True
        elif len(shape) == 2 and shape[1] == 1 and not layout_of(variable.value):
            vectors = [Builder.before(user).reshape(user.operands[i], shape[:1]) for user, i in variable.ports]
            variable.set_sources(vectors)
            variable.retype(vectors[0].type)
            for target in used:
                column = Builder.after_definition(target).expand(target, 1)
                target.replace_uses_with_if(column, lambda use, column=column: use.operation is not column.owner)
            changed = True
    return changed


def _hoist(loop: scf.ForOp) -> bool:
    """Move invariant scalars out of a loop. Tiles stay, since registers are scarcer than instructions."""
    changed = False
    for op in ops_in(loop.body.block):
        scalar = is_pure(op) and not any(map(is_tile, op.results + operands_of(op)))
        if scalar and not any(defined_in(operand, loop) for operand in operands_of(op)):
            Builder.before(loop).insert(op)
            changed = True
    return changed


def _twin_of(op: Operation, known: Known) -> Operation | None:
    """An equal op that dominates this one. If there is none, this one becomes known."""
    key = type(op), repr(op.number) if isinstance(op, tile.ConstantOp) else operands_of(op)
    for twin in (candidates := known.get(key, ())):
        if twin is not op and twin.parent and (twin.properties, twin.result_types) == (op.properties, op.result_types):
            return twin
    known[key] = (*candidates, op)
    return None


class _Sweep:
    """One walk in program order. The rules are tried only on ops that have changed, and on those that use them."""

    def __init__(self, changes: Changes):
        self.changes, self.prover = changes, Prover()
        self.affected: set[SSAValue] = set()

    def run(self, block: Block, known: Known) -> bool:
        """Tidy a block, and return whether anything changed."""
        changed, op = False, block.first_op
        seen: set[Operation] = set()
        while op is not None:
            following = op.next_op
            seen.add(op)
            replaced = self._replace(op, known)
            changed |= replaced or (bool(op.regions) and self._run_inside(op, known))
            op = following
            if replaced:  # go back over what the rewrite inserted
                earlier = following.prev_op if following else block.last_op
                while earlier is not None and earlier not in seen:
                    op, earlier = earlier, earlier.prev_op
        return changed

    def _replace(self, op: Operation, known: Known) -> bool:
        """Replace an op by something simpler, or by an equal op, and return whether it is gone."""
        is_affected = self.changes.notice(op) or not self.affected.isdisjoint(operands_of(op))
        if is_affected:
            self.affected.update(op.body.block.args[:1] if op.regions and isinstance(op, scf.ForOp) else op.results)
        if op.regions:
            return is_affected and self._resolve_control(op)
        if not is_pure(op):
            return False
        if is_affected and (simpler := simplify(op, self.prover)) is not None:
            values = [simpler]
        elif twin := _twin_of(op, known):
            values = twin.results
        else:
            return False
        for result, value in zip(op.results, values, strict=True):
            result.replace_all_uses_with(value)
        _erase_if_unused(op)
        return True

    def _resolve_control(self, op: Operation) -> bool:
        """Replace a branch whose outcome is known, or a loop that has no step, and return whether it is gone."""
        if isinstance(op, scf.ForOp) and self.prover.compare("ge", op.lb, op.ub):
            replace(op, tuple(op.iter_args))
            return True
        return isinstance(op, scf.IfOp) and _resolve_branch(op)

    def _run_inside(self, op: Operation, known: Known) -> bool:
        changed = False
        for region in op.regions:
            for block in region.blocks:
                changed |= self.run(block, {} if isinstance(op, tile.CombineOp) else known.copy())
        if isinstance(op, scf.ForOp):
            changed |= _hoist(op)
        if isinstance(op, Control):
            changed |= _simplify_variables(op)
        return changed
