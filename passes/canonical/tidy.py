"""Folding, common subexpressions, hoisting and dead code, run to a fixed point after every pass."""

from collections.abc import Hashable, Sequence

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import Control, defined_in, erase, replace, variables_of
from attncc.dialects.pipe import RoleOp, roles_of
from attncc.dialects.types import is_tile, layout_of, shape_of
from attncc.passes.analysis.linear import compare
from attncc.passes.analysis.match import number
from attncc.passes.analysis.slices import has_effect, is_pure, needed_by
from attncc.passes.canonical.simplify import fold

Known = dict[Hashable, Operation]


def tidy(kernel: tile.KernelOp) -> None:
    remove_dead_code(kernel)
    for root in roles_of(kernel) or [kernel]:
        while _simplify(root.body.block, {}):
            remove_dead_code(root)
    kernel.drop_unused_parameters()


def remove_dead_code(root: tile.KernelOp | RoleOp) -> None:
    """Keep what the effects need. This also removes variables that a loop carries only for their own sake."""
    everything = list(root.walk())
    ops, values = needed_by([root, *filter(has_effect, everything)])
    for op in reversed(everything):
        if op in ops:
            for variable in reversed(variables_of(op)):
                if values.isdisjoint(variable.targets):
                    variable.remove()
        elif not isinstance(op, scf.YieldOp | scf.ConditionOp):
            erase(op)


def _inline(block: Block, op: scf.IfOp) -> None:
    b = Builder.before(op)
    *body, last = block.ops
    for inner in body:
        b.insert(inner)
    replace(op, tuple(last.operands))


def _erase_if_unused(op: Operation | Block) -> None:
    if isinstance(op, Operation) and op.parent and is_pure(op) and all(r.first_use is None for r in op.results):
        _erase_with_operands(op)


def _erase_with_operands(op: Operation) -> None:
    """Erasing at once keeps counts of uses true for the rules that ask."""
    owners = [operand.owner for operand in op.operands]
    erase(op)
    for owner in owners:
        _erase_if_unused(owner)


def _resolve_control(op: Control) -> bool:
    """Remove a loop or a branch whose course is known."""
    if isinstance(op, scf.IfOp) and (taken := number(op.cond)) is not None:
        region = op.true_region if taken else op.false_region
        _inline(region.block, op) if region.blocks else erase(op)
    elif isinstance(op, scf.ForOp) and compare("ge", op.lb, op.ub):
        replace(op, tuple(op.iter_args))
    else:
        return False
    return True


def _simplify_joins(op: Control) -> bool:
    """Bypass a variable that never changes, and carry `v[:, None]` as `v`."""
    changed = False
    for variable in variables_of(op):
        used = [target for target in variable.targets if target.first_use is not None]
        outside = {source for source in variable.sources if source not in variable.targets}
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
    for op in list(loop.body.block.ops):
        scalar = is_pure(op) and not any(map(is_tile, (*op.operands, *op.results)))
        if scalar and not any(defined_in(operand, loop) for operand in op.operands):
            Builder.before(loop).insert(op)
            changed = True
    return changed


def _identity(op: Operation) -> Hashable:
    properties = repr(op.number) if isinstance(op, tile.ConstantOp) else tuple(sorted(op.properties.items()))
    return type(op), tuple(op.operands), properties, op.results[0].type


def _substitute(op: Operation, known: Known) -> bool:
    """Replace a pure op by something simpler, or by an equal op that dominates it."""
    if (value := fold(op)) is not None:
        values: Sequence[SSAValue] = [value]
        value.name_hint = value.name_hint or op.results[0].name_hint
    elif (twin := known.get(key := _identity(op))) not in (None, op) and twin is not None and twin.parent:
        values = twin.results
    else:
        known[key] = op
        return False
    for result, value in zip(op.results, values, strict=True):
        result.replace_all_uses_with(value)
    _erase_with_operands(op)
    return True


def _simplify(block: Block, known: Known) -> bool:
    changed = False
    seen: set[Operation] = set()
    op = block.first_op
    while op is not None:
        following = op.next_op
        seen.add(op)
        if is_pure(op) and not op.regions:
            replaced = _substitute(op, known)
        else:
            replaced = isinstance(op, Control) and _resolve_control(op)
            if not replaced:
                changed |= _simplify_regions(op, known)
        changed |= replaced
        op = following
        if replaced:  # go back over what the rewrite inserted
            earlier = following.prev_op if following else block.last_op
            while earlier is not None and earlier not in seen:
                op, earlier = earlier, earlier.prev_op
    return changed


def _simplify_regions(op: Operation, known: Known) -> bool:
    changed = False
    for region in op.regions:
        for block in region.blocks:
            isolated = isinstance(op, tile.CombineOp)
            changed |= _simplify(block, {} if isolated else known.copy())
    if isinstance(op, scf.ForOp):
        changed |= _hoist(op)
    if isinstance(op, Control):
        changed |= _simplify_joins(op)
    return changed
