"""The ways in which passes keep LLVM and ptxas from undoing a schedule. None changes what a kernel computes."""

from collections.abc import Callable, Collection, Sequence

from xdsl.dialects import scf
from xdsl.dialects.builtin import i32
from xdsl.ir import Operation, SSAValue

from attncc.dialects import hw, pipe, tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import Control, defined_in, defining_op, find, users
from attncc.dialects.types import element_bytes, is_float, is_integer, is_tile, shape_of
from attncc.passes.analysis.match import number, operands
from attncc.passes.analysis.memory import origins
from attncc.passes.analysis.slices import dependents

_WIDE = 32
"""A narrower matrix holds partial sums or statistics, and takes no time."""


def pinned(b: Builder, value: SSAValue) -> SSAValue:
    """The value, computed by now. LLVM would sink its computation to its users."""
    return named(b.value(hw.PinOp, value.type, value), value.name_hint)


def pin(b: Builder, value: SSAValue, is_later: Callable[[Operation], bool]) -> None:
    """Have a value computed by now, for the users that come later."""
    if uses := {use for use in value.uses if is_later(use.operation) and not isinstance(use.operation, hw.PinOp)}:
        value.replace_uses_with_if(pinned(b, value), uses.__contains__)


def pack_left_operand(dot: Operation) -> None:
    """Have a matmul's left operand packed to 16 bits where it is computed, unless a put sees to that.

    ptxas would pack it under the matmul before. It would then keep the floats beside that one's result, and spill.
    """
    operand = dot.operands[0]
    is_fresh = is_tile(operand) and defining_op(operand).parent is dot.parent
    is_packed = isinstance(operand.owner, hw.PinOp) or any(isinstance(op, pipe.PutOp) for op in users(operand))
    if is_fresh and element_bytes(operand) == 2 and not is_packed:
        b = Builder.after_definition(operand)
        pin(b, operand, lambda _: True)
        end_block(b)


def keep_inside(branch: Operation, loop: Operation) -> None:
    """Keep a rare branch's arithmetic on tiles in it. LLVM would hoist what it can, to hold registers in every step."""
    for op in [op for op in branch.walk() if isinstance(op, tile.MapOp) and is_tile(op.result)]:
        for index, operand in enumerate(op.operands):
            if operand.type == i32 and number(operand) is None and not defined_in(operand, loop):
                op.operands[index] = pinned(Builder.before(op), operand)


def end_block(b: Builder) -> Operation:
    """Keep what follows from starting any sooner. ptxas moves work only within a basic block."""
    return b.create(hw.SplitBlockOp)


def pin_packing(b: Builder, work: Collection[Operation]) -> None:
    """Keep the packing to 16 or 8 bits among the vector `work`. LLVM would sink it below the next branch."""
    for op in work:
        if isinstance(op, tile.MapOp) and is_tile(op.result) and is_float(op.result) and element_bytes(op.result) < 4:
            pin(b, op.result, lambda user: b.block.find_ancestor_op_in_block(user) not in work)


def pin_rounded_products(kernel: tile.KernelOp) -> None:
    """Pack a product where it is rounded, if that is all that makes it an operand of another matmul.

    LLVM would pack it just before that one. ptxas then reads an accumulator among matmuls, and so serialises them all.
    """
    for operand in origins((mma.a for mma in find(kernel, hw.MmaOp)), follow=lambda _: ()):
        rounded = operands(operand, "cast")
        if rounded and isinstance(rounded[0].owner, hw.MmaWaitOp):
            pin(Builder.after_definition(operand), operand, lambda _: True)


def keep_reductions_branched(kernel: tile.KernelOp) -> None:
    """Keep ptxas from putting a reduction of integers under a predicate, in place of the branch that it is in.

    Where the condition is uniform, ptxas can give the instruction the wrong predicate. A loop may become a branch too.
    """
    for op in find(kernel, tile.ReduceOp):
        if is_integer(op.result) and not is_tile(op.result) and isinstance(op.parent_op(), Control):
            end_block(Builder.before(op))


def pin_carried_bounds(kernel: tile.KernelOp) -> None:
    """Pin the bounds of an inner loop that follow from what an outer one carries.

    Triton does not count a bound as a use, and so would keep such a variable at its first value.
    """
    for outer in find(kernel, scf.ForOp):
        inner_loops = [loop for loop in find(outer, scf.ForOp) if loop is not outer]
        carried = dependents(outer.body.block.args[1:], within=outer) if inner_loops else set()
        for loop in inner_loops:
            for index, bound in enumerate((loop.lb, loop.ub, loop.step)):
                if bound in carried and not isinstance(bound.owner, hw.PinOp):
                    loop.operands[index] = pinned(Builder.before(loop), bound)


def is_wide(value: SSAValue) -> bool:
    return len(shape_of(value)) == 2 and min(shape_of(value)) >= _WIDE


def is_exponential(op: Operation) -> bool:
    """Of a whole tile."""
    return isinstance(op, tile.MapOp) and op.kind.data == "exp2" and is_wide(op.result)


def start_exponentials(work: Sequence[Operation], eighths: int) -> Operation | None:
    """Put the first `eighths` of the work's exponentials in a basic block of its own, and return the block's end.

    ptxas hoists a wait for a matmul to the top of its block, where the warp would idle until that has finished. This
    gives the warp work to do first. LLVM shares the piece with the whole tile's exponentials.
    """
    results = [op.results[0] for op in work if op.results]
    if (value := next((op.results[0] for op in work if is_exponential(op)), None)) is None:
        return None
    b, width, ops = Builder.before(defining_op(value)), shape_of(value)[1] * eighths // 8, []
    while (args := operands(value, "exp2", "add", "sub", "mul", "fma")) and (not ops or value.has_one_use()):
        matrices = [arg for arg in args if shape_of(arg)[1:] not in ((), (1,))]
        if value not in results or matrices != [args[0]]:
            break
        ops.insert(0, defining_op(value))
        value = args[0]
    piece = b.piece(value, 0, width)
    for op in ops:
        piece = b.like(op, [piece, *op.operands[1:]], [piece.type]).results[0]
    pinned(b, piece)
    end = end_block(b)
    for op in ops:
        b.insert(op)
    return end


def pin_sizes(kernel: tile.KernelOp, role: pipe.RoleOp) -> None:
    """Have a role do its own arithmetic on the grid and the sizes, which LLVM would do once and keep through all.

    Issuing matmuls into tensor memory takes every uniform register, so that would be spilled. A size that has a
    divisor is left alone, since the pin would hide that from the back end.
    """
    for size in kernel.body.block.args:
        if size.type == i32 and kernel.divisor(size) == 1:
            pin(Builder.at_start(role.body.block), size, role.is_ancestor)
    for op in find(role, tile.GridOp):
        pin(Builder.after(op), op.result, role.is_ancestor)
