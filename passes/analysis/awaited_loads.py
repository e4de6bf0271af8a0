"""The loads in a lowered kernel's loops that are not prefetched, so that a role waits for memory in each step."""

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from attncc.dialects import hw, pipe, tile
from attncc.dialects.control import Loop, inputs_of, ops_after, users, variable_fed_by
from attncc.dialects.types import is_tile
from attncc.passes.analysis.slices import dependents
from attncc.passes.analysis.step_loops import step_loops

Load = tile.LoadOp | hw.CopyInOp | hw.GatherInOp


def awaited_loads(role: pipe.RoleOp) -> list[Load]:
    """It goes by what the role does, so it finds those that no pass has remarked on too."""
    inside = dict.fromkeys(op for loop in step_loops(role) for op in loop.walk())
    return [op for op in inside if isinstance(op, Load) and not _is_prefetched(op, role.kind.data == pipe.PRODUCER)]


def _is_prefetched(load: Operation, by_producer: bool) -> bool:
    """The producer runs ahead, so what it puts in a channel is prefetched. So is what only the next step needs."""
    if not isinstance(load, tile.LoadOp):
        return by_producer
    if by_producer and any(isinstance(user, hw.WriteOp) for x in dependents([load.result]) for user in users(x)):
        return True
    return _is_only_carried(load.result) or passes_under_matmul(load)


def passes_under_matmul(load: tile.LoadOp) -> bool:
    """Whether it is of a scalar, and the role waits for a matmul before it needs that for more than other scalars."""
    following = dependents([load.result], within=load.parent_op())
    for op in () if is_tile(load.result) else ops_after(load):
        if isinstance(op, hw.MmaWaitOp):
            return True
        is_arithmetic = isinstance(op, tile.MapOp | tile.AssumeOp) and not is_tile(op.results[0])
        if not is_arithmetic and not following.isdisjoint(inputs_of(op)):
            break
    return False


def _is_only_carried(value: SSAValue) -> bool:
    for use in value.uses:
        if not isinstance(use.operation, scf.YieldOp) or (variable := variable_fed_by(use)) is None:
            return False
        if not isinstance(variable.op, Loop) and not _is_only_carried(variable.result):
            return False
    return True
