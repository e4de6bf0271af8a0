"""The loops of a kernel that has roles, apart from the one in which a CTA runs program after program."""

from xdsl.dialects import scf
from xdsl.ir import Operation

from attncc.dialects import hw, pipe, tile
from attncc.dialects.control import Loop, ancestors, find
from attncc.passes.analysis.memory import is_program_loop


def step_loops(role: pipe.RoleOp) -> list[Operation]:
    """The loops that one program runs. Every role has a copy of the queue's loop, but only the producer's claims."""
    is_persistent = bool(find(next(ancestors(role)), tile.ClaimOp))

    def runs_programs(loop: Operation) -> bool:
        return is_program_loop(loop) or (is_persistent and isinstance(loop, scf.WhileOp) and loop.parent_op() is role)

    return [op for op in role.walk() if isinstance(op, Loop) and not runs_programs(op)]


def main_loops(role: pipe.RoleOp) -> list[Operation]:
    """The innermost loops in which the role works with the others, or on the tensor cores."""
    busy = [loop for loop in step_loops(role) if any(isinstance(op, hw.BarrierOp | hw.MmaOp) for op in loop.walk())]
    return [loop for loop in busy if not any(loop in ancestors(other) for other in busy)]
