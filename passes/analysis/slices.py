"""What depends on what."""

import functools
from collections.abc import Callable, Iterable, Mapping

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue
from xdsl.traits import IsTerminator, MemoryReadEffect, Pure

from attncc.dialects import tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import (
    Control,
    ancestors,
    defining_op,
    receiver,
    steering,
    variable_fed_by,
    variable_of,
    variables_of,
)
from attncc.dialects.internals import operands_of, parent_of, walk
from attncc.dialects.pipe import RoleOp


@functools.cache
def _traits(cls: type[Operation]) -> tuple[bool, bool]:
    structural = issubclass(cls, Control | RoleOp | tile.KernelOp) or cls.has_trait(IsTerminator)
    pure = cls.has_trait(Pure) and not structural
    return pure, not (pure or structural or cls.has_trait(MemoryReadEffect))


def is_pure(op: Operation) -> bool:
    return _traits(type(op))[0]


def has_effect(op: Operation) -> bool:
    """Whether `op` itself must run even if nothing uses its results. Loads need not, nor loops and branches."""
    return _traits(type(op))[1]


def first_effect(op: Operation) -> Operation | None:
    return next(filter(has_effect, walk(op)), None)


def needed_by(roots: Iterable[Operation | SSAValue]) -> tuple[set[Operation], set[SSAValue]]:
    """The ops and values that `roots` need, through data and through the control flow around them."""
    ops: set[Operation] = set()
    values: set[SSAValue] = set()
    work: list[SSAValue] = []

    def need(op: Operation | None) -> None:
        while op is not None and op not in ops:
            ops.add(op)
            work.extend(steering(op) if op.regions and isinstance(op, Control) else operands_of(op))
            if op.regions and isinstance(op, tile.CombineOp):
                for inner in op.body.ops:
                    need(inner)
            op = parent_of(op)

    for root in roots:
        if isinstance(root, Operation):
            need(root)
        else:
            work.append(root)
    while work:
        if (value := work.pop()) not in values:
            values.add(value)
            need(owner := defining_op(value))
            if owner.regions and (variable := variable_of(value)):
                work += variable.sources
    return ops, values


def dependents(
    seeds: Iterable[SSAValue], within: Operation | None = None, only: Callable[[SSAValue], object] | None = None
) -> set[SSAValue]:
    """The seeds and all that is computed from them, by way of the values that `only` accepts.

    With `within`, just inside that op, in one run of its body.
    """
    found = set(seeds)
    work = list(found)
    while work:
        for use in work.pop().uses:
            owner = receiver(use.operation)
            if owner is None or (within is not None and within not in ancestors(owner)):
                continue
            if variable := variable_fed_by(use):
                reached = list(variable.targets)
            elif owner.regions and isinstance(owner, Control):
                reached = [target for variable in variables_of(owner) for target in variable.targets]
                reached += owner.body.block.args[:1] if isinstance(owner, scf.ForOp) else ()
            else:
                reached = list(owner.results)
            fresh = [value for value in reached if value not in found and (only is None or only(value))]
            found.update(fresh)
            work += fresh
    return found


def recompute(
    b: Builder, value: SSAValue, known: Mapping[SSAValue, SSAValue], through: Callable[[Operation], bool]
) -> SSAValue:
    """Compute `value` again at the builder, copying the ops that `through` accepts and substituting `known`."""
    copies = dict(known)

    def visit(value: SSAValue) -> SSAValue:
        op = value.owner
        if value not in copies and isinstance(op, Operation) and through(op):
            for inner in op.walk():
                for operand in inner.operands:
                    if not op.is_ancestor(operand.owner):
                        visit(operand)
            b.insert(op.clone(copies))
        return copies.get(value, value)

    return visit(value)
