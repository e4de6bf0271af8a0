from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from xdsl.ir import SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import find
from attncc.dialects.functions import Array
from attncc.dialects.layout import interleaved
from attncc.dialects.syntax import from_attribute
from attncc.dialects.types import element_of, is_fp8, shape_of
from attncc.passes.analysis.match import operands
from attncc.passes.base import KernelPass


@dataclass(frozen=True)
class FindInterleavingPass(KernelPass):
    """Notice that a kernel reorders an FP8 matmul's depth as an accumulator's threads would, which costs nothing.

    Before:  %v = reshape(permute(reshape(%stored)))      After:  tile.dot(%p, %stored, %acc) <interleaved, transpose_b>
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
                if dot.interleaved:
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


def _stored_as(value: SSAValue, agree: Callable[[Array, Array], bool]) -> tuple[SSAValue, bool] | None:
    """An origin whose positions `agree` with those of `value`, and whether it must be transposed for that."""
    for origin, positions in _origins(value):
        for transposed, stored in ((False, _positions(origin)), (True, _positions(origin).T)):
            if stored.shape == positions.shape and agree(positions, stored):
                return origin, transposed
    return None


def _absorb_left(dot: tile.DotOp) -> None:
    (wide,), depth = operands(dot.a, "cast") or (dot.a,), int(not dot.transpose_a)
    if not dot.interleaved and (found := _stored_as(wide, lambda a, b: (a == interleaved(b, depth)).all())):
        dot.operands[0] = Builder.before(dot).cast(found[0], element_of(dot.a))
        dot.set_flags(transpose_a=bool(dot.transpose_a) != found[1], interleaved=True)


def _absorb_right(dot: tile.DotOp) -> None:
    """If both operands are reordered alike, that cancels."""
    depth, cancels = int(bool(dot.transpose_b)), bool(dot.interleaved)

    def agree(used: Array, stored: Array) -> bool:
        return (used == interleaved(stored, depth) if cancels else interleaved(used, depth) == stored).all()

    if found := _stored_as(dot.b, agree):
        dot.operands[1] = found[0]
        dot.set_flags(transpose_b=bool(depth) != found[1], interleaved=not cancels)
