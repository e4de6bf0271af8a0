"""Which accumulators can stay where the tensor cores put them, from their first matmul to their last."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from attncc.dialects import tile
from attncc.dialects.control import Loop, Variable, users, variable_fed_by, variable_of
from attncc.dialects.types import shape_of
from attncc.passes.analysis.match import either_order, number


@dataclass(eq=False)
class Accumulator:
    """A tile that starts as zeros, is added to by matmuls, perhaps scaled by rows before each, and is then read."""

    values: list[SSAValue] = field(default_factory=list)
    dots: list[tile.DotOp] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)
    finals: list[SSAValue] = field(default_factory=list)
    """The values that are read. Only one is reached on any path."""
    resident: bool = True
    """False if it starts as something else, is read on the way, or is copied."""

    @property
    def carried(self) -> bool:
        return any(isinstance(variable.op, Loop) for variable in self.variables)

    @property
    def rescaled(self) -> bool:
        return any(scaled(dot)[1] is not None for dot in self.dots)


def scaled(dot: tile.DotOp) -> tuple[SSAValue, SSAValue | None]:
    """What a matmul adds to, and the factor per row, or for all rows, by which that is first multiplied."""
    for total, factor in either_order(dot.accumulator, "mul") if dot.accumulator.has_one_use() else ():
        if total.type == dot.result.type and shape_of(factor)[1:] in ((), (1,)):
            return total, factor
    return dot.accumulator, None


def _successors(value: SSAValue, seen: frozenset[Variable] = frozenset()) -> Iterator[SSAValue | None]:
    """For each use, the value in which the accumulator goes on to another matmul, or None if the use reads it."""
    for use in value.uses:
        op, variable = use.operation, variable_fed_by(use)
        if variable:
            onward = variable not in seen and any(
                x for y in variable.targets for x in _successors(y, seen | {variable})
            )
            yield variable.value if onward else None
        elif isinstance(op, tile.DotOp):
            yield op.result if use.index == 2 else None
        else:
            dots = (dot for result in op.results for dot in users(result) if isinstance(dot, tile.DotOp))
            yield next((dot.result for dot in dots if dot.accumulator.owner is op and scaled(dot)[0] is value), None)


def _runs_once(ops: Sequence[Operation], block: Block) -> bool:
    """Whether exactly one of the ops runs, once, whenever the block does."""
    outer = {block.find_ancestor_op_in_block(op) for op in ops}
    if len(outer) != 1 or not isinstance(branch := outer.pop(), scf.IfOp) or branch in ops:
        return len(ops) == 1 and ops[0].parent is block
    return all(
        bool(region.blocks) and _runs_once([op for op in ops if region.is_ancestor(op)], region.block)
        for region in branch.regions
    )


def _follow(dot: tile.DotOp) -> Accumulator:
    found, work = Accumulator(), [dot.result]
    while work:
        if (value := work.pop()) in found.values or number(value) == 0:
            continue
        variable, owner = variable_of(value), value.owner
        if not variable and not isinstance(owner, tile.DotOp):
            found.resident = False
            continue
        found.values.append(value)
        if isinstance(owner, tile.DotOp):
            found.dots.append(owner)
            work.append(scaled(owner)[0])
        elif variable and variable not in found.variables:
            found.variables.append(variable)
            work += [*variable.sources, *variable.targets]
        following = list(_successors(value))
        work += filter(None, following)
        block = owner if isinstance(owner, Block) else owner.parent
        assert block is not None
        if not any(following):
            found.finals.append(value)
            found.resident &= bool(following)
        elif not all(following) or not _runs_once(users(value), block):
            found.resident = False
    places = [(variable.ports[0].op, variable.op) for variable in found.variables]
    found.resident &= len(set(places)) == len(places) and (found.carried or not found.rescaled)
    return found


def accumulators(root: Operation) -> list[Accumulator]:
    """Each matmul belongs to one."""
    found: list[Accumulator] = []
    for op in root.walk():
        if isinstance(op, tile.DotOp) and not any(op in accumulator.dots for accumulator in found):
            found.append(_follow(op))
    return found
