from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import ancestors, defined_in, find
from attncc.dialects.layout import RepackOp
from attncc.dialects.types import element_of, is_fp8, shape_of, tensor
from attncc.passes.analysis.contiguity import contiguous_run
from attncc.passes.analysis.slices import dependents
from attncc.passes.base import KernelPass
from attncc.target import target_named


@dataclass(frozen=True)
class RepackOperandsPass(KernelPass):
    """Give FP8 matmuls their operands as the tensor cores take them.

    Before:  tile.dot(%p, %v, %acc)      After:  %t = layout.repack(%v) <axis = 0, thread_order>
                                                 tile.dot(%p, %t, %acc) <thread_order, transpose_b>

    sm90 cannot transpose 8-bit elements, so the depth must be contiguous in both operands. A thread must also give
    four neighbouring columns of the left operand, and has only pairs of an accumulator's. So that they can stay in
    their thread, the right operand's depth is put in the same order. Sums are reassociated.

    With tensor memory neither holds, and a thread can reorder its own row.
    """

    name = "attn-repack-operands"
    arch: str = "sm90"

    def run(self, kernel: tile.KernelOp) -> None:
        dots, in_registers = find(kernel, tile.DotOp), not target_named(self.arch).tensor_columns
        computed = dependents(dot.result for dot in dots)
        for dot in (dot for dot in dots if is_fp8(dot.a) and len(shape_of(dot.result)) == 2):
            stays = in_registers and dot.a in computed and _stays_in_registers(dot.a)
            reorder_a, reorder_b = bool(dot.thread_order) and not stays, stays and not dot.thread_order
            a_depth, b_depth = 0 if dot.transpose_a else 1, 1 if dot.transpose_b else 0
            if reorder_a or (in_registers and not _is_depth_major(dot.a, a_depth)):
                dot.operands[0] = _repacked(dot, dot.a, a_depth, reorder_a)
                dot.set_flags(transpose_a=False)
            if reorder_b or (in_registers and not _is_depth_major(dot.b, b_depth)):
                dot.operands[1] = _repacked(dot, dot.b, b_depth, reorder_b)
                dot.set_flags(transpose_b=True)
                order = " and in thread order" if stays else ""
                self.remark(dot, f"the right operand is repacked, since its depth is not stored contiguous{order}")
            dot.set_flags(thread_order=stays)


def _stays_in_registers(value: SSAValue) -> bool:
    """Whether it is only ever a plain left operand, in the step that computes it."""
    for use in value.uses:
        if isinstance(dot := use.operation, tile.DotOp):
            loop = next((op for op in ancestors(dot) if isinstance(op, scf.ForOp)), None)
            if use.index or dot.transpose_a or (loop and not defined_in(value, loop)):
                return False
    return True


def _is_depth_major(value: SSAValue, depth: int) -> bool:
    """Whether the depth will be contiguous in shared memory, where a load through pointers lies as it did before."""
    run = contiguous_run(value.owner) if isinstance(value.owner, tile.LoadOp) else None
    return depth == 1 and (run is None or run.axis == 1)


def _repacked(dot: tile.DotOp, value: SSAValue, depth: int, thread_order: bool) -> SSAValue:
    b, shape = Builder.after_definition(value), shape_of(value)
    b.location = dot.location
    type_ = tensor(element_of(value), (shape[1 - depth], shape[depth]))
    return named(b.value(RepackOp, type_, value, axis=depth, thread_order=thread_order), value.name_hint)
