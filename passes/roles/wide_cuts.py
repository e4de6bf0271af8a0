"""Cut a kernel whose products have more columns than one matmul instruction, or one warpgroup's registers."""

from xdsl.ir import Operation

from attncc.dialects import attn, tile
from attncc.dialects.control import find
from attncc.dialects.types import element_bytes, shape_of
from attncc.passes.analysis.axes import COLUMNS, Axis
from attncc.passes.analysis.memory import Write
from attncc.passes.analysis.slices import dependents
from attncc.passes.hardware.plan_memory import SWIZZLE_BYTES
from attncc.passes.roles.choose_cuts import Cuts
from attncc.target import Target

CONSUMERS = 2
"""That share a wide product on sm90. More would each have too few registers for the rest of a step."""


def wide_matmuls(root: Operation, target: Target) -> list[tile.DotOp]:
    return [dot for dot in find(root, tile.DotOp) if shape_of(dot.result)[-1] > target.mma_columns]


class WideCuts(Cuts):
    """Each part has some columns of the wide products.

    Those that they are computed from, as scores are, stay whole. So do those whose operand is too narrow to slice.
    """

    def __init__(self, kernel: tile.KernelOp, parts: int, target: Target):
        wide = wide_matmuls(kernel, target)

        def axis_of(dot: tile.DotOp) -> Axis:
            following = dependents([dot.result])
            feeds = dot not in wide and any(x in following for other in wide for x in (other.a, other.b))
            is_narrow = shape_of(dot.result)[COLUMNS] * element_bytes(dot.b) % (parts * SWIZZLE_BYTES) != 0
            return None if feeds or is_narrow else COLUMNS

        super().__init__(kernel, parts, target.mma_rows, {dot: axis_of(dot) for dot in find(kernel, tile.DotOp)})

    def axes_for(self, op: Operation, axis: int) -> list[Axis] | None:
        """Rows that have been repeated for the tensor cores, and picked out again, keep their columns."""
        moves_rows = isinstance(op, tile.RepeatOp | tile.FirstRowsOp) and axis == COLUMNS
        is_alike = moves_rows and shape_of(op.operands[0])[axis] == shape_of(op.results[0])[axis]
        return [axis] if is_alike else super().axes_for(op, axis)

    def root_axes(self, op: Operation) -> list[Axis] | None:
        return [None] * len(op.operands) if isinstance(op, attn.AnyAboveOp) else super().root_axes(op)

    def write_axis(self, op: Write) -> Axis:
        """What is whole, such as an LSE, is left to the first part."""
        is_read = any(result.first_use for result in op.results)
        return super().write_axis(op) if op.value in self.own or is_read else None
