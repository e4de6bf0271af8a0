"""What two programs that run in lockstep have in common."""

from collections.abc import Iterable

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from attncc.dialects import pipe, tile
from attncc.dialects.control import Control, ancestors, inputs_of, variables_of
from attncc.passes.analysis.memory import Load
from attncc.passes.analysis.slices import needed_by


def varying(root: Operation, seeds: Iterable[SSAValue]) -> set[SSAValue]:
    """The values that may differ between programs that differ in the seeds.

    A loop's index does not: the programs step together, and each sits out the steps that are not its own.
    """
    found = set(seeds)
    for op in root.walk():
        if isinstance(op, Control):
            found.update(target for variable in variables_of(op) for target in variable.targets)
        elif op is not root and (isinstance(op, tile.AtomicOp) or not found.isdisjoint(inputs_of(op))):
            found.update(op.results)
    return found


def is_shareable(load: Load | pipe.AnyPutOp, differing: set[SSAValue]) -> bool:
    """Whether both programs stream the same tiles here, and it is safe to in a step that both sit out."""
    loop = load.parent_op()
    if not isinstance(loop, scf.ForOp) or tile.PAIR in loop.attributes or not differing.isdisjoint(load.operands):
        return False
    if isinstance(load, tile.LoadBoxOp | pipe.PutBoxOp):
        return True
    ops, _ = needed_by([load])  # Pointers that were looked up in such a step may lead anywhere.
    return not any(isinstance(op, tile.LoadOp) and op is not load and loop in ancestors(op) for op in ops)
