"""All that attncc does with xDSL's IR beyond its public interface. This is why the version of xDSL is pinned.

Nothing here changes xDSL's own classes, which other programs in the process may be using.
"""

# pyright: reportAttributeAccessIssue=false

from abc import ABCMeta
from collections.abc import Iterable

from xdsl.ir import Attribute, Operation, OpResult, SSAValue, SSAValues


class PlainChecks(ABCMeta):
    """For our classes, which have no virtual subclasses. Looking for any would take a tenth of the passes' time."""

    __instancecheck__ = type.__instancecheck__


def retype(value: SSAValue, type_: Attribute) -> None:
    """Change a type in place. The caller brings the value's definition and uses into line.

    xDSL's own way replaces the value, which would invalidate the caller's tables.
    """
    value._type = type_


def set_results(op: Operation, results: Iterable[OpResult]) -> None:
    """Add or remove results in place, where xDSL would make a new op."""
    op.results = SSAValues(results)
    for index, result in enumerate(op.results):
        result.index = index


def operands_of(op: Operation) -> tuple[SSAValue, ...]:
    """The same as `tuple(op.operands)`, in a fifth of the time."""
    return op._operands


def walk(root: Operation) -> list[Operation]:
    """The same as `list(root.walk())`, which passes each op up through three generators for each level of nesting."""
    found = [root]
    for region in root.regions:
        for block in region.blocks:
            op = block.first_op
            while op is not None:
                if op.regions:
                    found += walk(op)
                else:
                    found.append(op)
                op = op._next_op
    return found
