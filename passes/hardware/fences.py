"""Where fences go, for `attn-insert-barriers`."""

from itertools import takewhile

from xdsl.ir import Operation

from attncc.dialects import hw, pipe, tmem
from attncc.dialects.builder import Builder
from attncc.dialects.control import defining_op, erase, find, ops_after, ops_before
from attncc.passes.analysis.slices import is_pure

_Fence = hw.FenceOp | tmem.FenceOp
_NeedsNoFence = hw.ArriveOp | hw.FenceOp | hw.MmaOp | hw.MmaWaitOp | hw.TurnOp | hw.PinOp


def guards_tensor_memory(op: Operation, cls: type[hw.BarrierOp]) -> bool:
    """Whether `op` is of this class, and on a barrier that guards tensor memory."""
    return isinstance(op, cls) and "tensor_memory" in defining_op(op.barriers).properties


def fence_tensor_memory(role: pipe.RoleOp) -> None:
    """Put a fence after each wait for tensor memory, and after each run of accesses from which an arrival follows."""
    for op in list(role.walk()):
        if guards_tensor_memory(op, hw.WaitOp):
            Builder.after(op).create(tmem.FenceOp, kind="after")
        elif isinstance(op, tmem.LoadOp | tmem.StoreOp) and _ends_run(op):
            Builder.after(op).create(tmem.FenceOp, kind="before")


def _ends_run(access: Operation) -> bool:
    for op in ops_after(access):
        if isinstance(op, tmem.Access):
            return False
        if any(guards_tensor_memory(inner, hw.ArriveOp) for inner in op.walk()):
            break
    return True


def merge_fences(role: pipe.RoleOp) -> None:
    """Drop a fence that has no ordinary access since the last one, and keep one of each kind after several waits."""
    for fence in find(role, hw.FenceOp):
        earlier = takewhile(lambda op: is_pure(op) or isinstance(op, _NeedsNoFence), ops_before(fence))
        if any(isinstance(op, hw.FenceOp) for op in earlier):
            erase(fence)
    for fence in [op for op in role.walk() if isinstance(op, _Fence)]:
        later = takewhile(lambda op: is_pure(op) or isinstance(op, hw.WaitOp | _Fence), ops_after(fence))
        if any((op.name, op.properties) == (fence.name, fence.properties) for op in later):
            erase(fence)
