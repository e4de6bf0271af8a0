from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from xdsl.ir import SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import find
from attncc.dialects.functions import Array
from attncc.dialects.layout import to_thread_order
from attncc.dialects.syntax import from_attribute
from attncc.dialects.types import element_of, is_fp8, shape_of
from attncc.passes.analysis.match import operands
from attncc.passes.base import KernelPass


@dataclass(frozen=True)
class FindInterleavingPass(KernelPass):
    """Notice that a kernel reorders an FP8 matmul's depth as an accumulator's threads would, which costs nothing.

    Before:  %v = reshape(permute(reshape(%stored)))    After:  tile.dot(%p, %stored, %acc) <thread_order, transpose_b>
             tile.dot(%p, %v, %acc)

    The kernel may undo the order on the right operand, as here, or apply it to the left one. Any spelling will do,
    since the reshapes and permutations are run on the elements' positions. Sums are reassociated.
    """

    name = "attn-find-interleaving"

    def run(self, kernel: tile.KernelOp) -> None:
        for dot in find(kernel, tile.DotOp):
            if is_fp8(dot.a) and len(shape_of(dot.result)) == 2:
                _absorb_left(dot)
                _absorb_right(dot)
                if dot.thread_order:
                    self.remark(dot, "the right operand is stored in the order in which threads hold the left one")


def _origins(value: SSAValue) -> Iterator[tuple[SSAValue, Array]]:
    """Each matrix of which `value` is a rearrangement, with the position in it of each element of `value`."""
    chain: list[tile.RearrangeOp] = []
    while isinstance(op := value.owner, tile.ReshapeOp | tile.PermuteOp | tile.ExpandOp):
        value, chain = op.source, [op, *chain]
        if len(shape_of(value)) == 2:
            positions = _positions(value)
            for step in chain:
                order = from_attribute(step.order) if isinstance(step, tile.PermuteOp) else range(positions.ndim)
                positions = positions.transpose(order).reshape(shape_of(step.result))
            yield value, positions


def _positions(matrix: SSAValue) -> Array:
    return np.arange(np.prod(shape_of(matrix))).reshape(shape_of(matrix))


def _reordered_from(value: SSAValue, depth: int, undone: bool) -> tuple[SSAValue, bool] | None:
    """The matrix that gives `value` when its depth is put in thread order, or that order is `undone`.

    With it comes whether it must be transposed first.
    """
    for origin, used in _origins(value):
        for transposed, stored in ((False, _positions(origin)), (True, _positions(origin).T)):
            plain, ordered = (used, stored) if undone else (stored, used)
            if plain.shape == ordered.shape and np.array_equal(to_thread_order(plain, depth), ordered):
                return origin, transposed
    return None


def _absorb_left(dot: tile.DotOp) -> None:
    """Move a reordering of the left operand, before or after its cast, into the matmul."""
    (wide,) = operands(dot.a, "cast") or (dot.a,)
    if not dot.thread_order and (found := _reordered_from(wide, 0 if dot.transpose_a else 1, undone=False)):
        origin, transposed = found
        dot.operands[0] = Builder.before(dot).cast(origin, element_of(dot.a))
        dot.set_flags(transpose_a=bool(dot.transpose_a) != transposed, thread_order=True)


def _absorb_right(dot: tile.DotOp) -> None:
    """Move a reordering of the right operand into the matmul. If both operands are reordered alike, that cancels."""
    if found := _reordered_from(dot.b, 1 if dot.transpose_b else 0, undone=not dot.thread_order):
        dot.operands[1], transposed = found
        dot.set_flags(transpose_b=bool(dot.transpose_b) != transposed, thread_order=not dot.thread_order)
