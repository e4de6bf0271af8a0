"""Read a tile from shared memory in the one branch that needs it, for `attn-insert-barriers`.

The steps that skip the branch then spend neither time nor registers on it. A release would be in the way, so this
applies to the tiles that a convoy keeps for longer.
"""

from itertools import takewhile

from xdsl.dialects import scf
from xdsl.ir import Operation

from attncc.dialects import pipe, tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import find, ops_after
from attncc.dialects.layout import ConvertOp
from attncc.passes.analysis.slices import first_effect


def sink_reads(role: pipe.RoleOp) -> None:
    for read in find(role, pipe.ReadOp):
        chain: list[Operation] = [read]
        while isinstance(user := _only_user(chain[-1]), tile.RearrangeOp | ConvertOp) and user.parent is read.parent:
            chain.append(user)
        if user and isinstance(branch := user.parent_op(), scf.IfOp) and _can_wait_for(branch, read):
            for op in chain:
                Builder.before(user).insert(op)


def _only_user(op: Operation) -> Operation | None:
    use = op.results[0].get_unique_use()
    return use and use.operation


def _can_wait_for(branch: scf.IfOp, read: pipe.ReadOp) -> bool:
    """Whether nothing up to the end of the branch could give the slot back."""
    between = takewhile(lambda op: op is not branch, ops_after(read))
    return branch.parent is read.parent and not any(map(first_effect, [*between, branch]))
