from collections.abc import Collection, Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import i32
from xdsl.ir import Operation, SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import defining_op, find, users, variable_fed_by
from attncc.dialects.syntax import to_attribute
from attncc.dialects.types import shape_of
from attncc.passes.analysis.axes import ROWS
from attncc.passes.analysis.match import either_order, number
from attncc.passes.analysis.memory import adds
from attncc.passes.base import DeclinedError, KernelPass
from attncc.passes.grid.align_programs import program_ids
from attncc.passes.rewriting.masking import keep_first_rows
from attncc.passes.rewriting.padding import Padder, following_by_row, row_axes
from attncc.target import target_named


@dataclass(frozen=True)
class MergeProgramsPass(KernelPass):
    """Make one program of neighbours that have too few rows for the tensor cores, and differ only in those rows.

    Before:  %m = program_id * 16 + range(16)       After:  %m = program_id * 64 + range(64)
             %q = load(%qs + %m)                            %q = load(%qs + %m, (%m is a row of the launch))
             %o = dot(%q, %k) : tensor<16x32>               %o = dot(%q, %k) : tensor<64x32>

    They then load their other tiles once, and no matmul is padded. The kernel notes how many it has `merged`, so that
    its queue leaves out the programs that have no rows. The numbers do not change.
    """

    name = "attn-merge-programs"
    arch: str = "sm90"

    def run(self, kernel: tile.KernelOp) -> None:
        wanted = target_named(self.arch).mma_rows
        dots = [dot for dot in find(kernel, tile.DotOp) if len(shape_of(dot.result)) == 2]
        heights = {shape_of(dot.result)[ROWS] for dot in dots}
        if len(heights) != 1 or (height := heights.pop()) >= wanted or kernel.merged:
            return
        for axis in range(3):
            with self.unless_declined():
                if indices := _row_indices(program_ids(kernel, axis), height):
                    tiles = following_by_row(indices)
                    _check_independent(kernel, tiles, dots)
                    _merge(kernel, axis, indices, tiles, wanted)
                    self.remark(kernel, f"each {wanted // height} programs along grid axis {axis} become one")
                    return


def _unmerged(op: Operation, reason: str) -> DeclinedError:
    return DeclinedError(op, f"programs of so few rows are not merged, since {reason}")


def _row_indices(ids: Sequence[SSAValue], height: int) -> list[SSAValue]:
    """The vectors `id * height + range(height)`. If there are any, they must be all that the ids are used for."""

    def is_start(op: Operation) -> bool:
        return any(number(factor) == height for x in op.results for _, factor in either_order(x, "mul_wrap"))

    def is_index(op: Operation) -> bool:
        ranges = [term for x in op.results for term, _ in either_order(x, "add_wrap")]
        return any(isinstance(term.owner, tile.RangeOp) and shape_of(term) == (height,) for term in ranges)

    of_ids = [op for value in ids for op in users(value)]
    of_starts = [op for start in filter(is_start, of_ids) for op in users(start.results[0])]
    others = [op for op in of_ids if not is_start(op)] + [op for op in of_starts if not is_index(op)]
    indices = [op.results[0] for op in of_starts if is_index(op)]
    if indices and others:
        raise _unmerged(others[0], "they differ in this too")
    return indices


def _check_independent(kernel: tile.KernelOp, tiles: Collection[SSAValue], dots: Sequence[tile.DotOp]) -> None:
    """No row may meet another, nothing may count the programs, and every matmul must gain."""
    for op in kernel.walk():
        if isinstance(op, tile.AtomicOp) or adds(op):
            raise _unmerged(op, "each of them must do this")
        if op in dots and op.results[0] not in tiles:
            raise _unmerged(op, "this matmul does not take their rows")
    for use in (use for value in tiles for use in value.uses):
        op, axes = use.operation, row_axes(use.operation)
        is_by_row = axes and axes[use.index] == ROWS and all(result in tiles for result in op.results)
        if not (is_by_row or variable_fed_by(use) or isinstance(op, tile.StoreOp)):
            raise _unmerged(op, "this needs the rows of one program together")


def _merge(kernel: tile.KernelOp, axis: int, indices: Sequence[SSAValue], tiles: set[SSAValue], rows: int) -> None:
    height = shape_of(indices[0])[ROWS]
    stores = [op for op in find(kernel, tile.StoreOp) if not tiles.isdisjoint(op.operands)]
    loads = [op for op in find(kernel, tile.LoadOp) if op.result in tiles]
    Padder(tiles, rows).pad(kernel, stores)

    b, count = Builder.at_start(kernel.body.block), rows // height
    program, programs = (b.value(cls, i32, axis=axis) for cls in (tile.ProgramIdOp, tile.NumProgramsOp))
    first_row = b.map("mul_wrap", program, rows)
    for index in indices:
        defining_op(index).operands = [first_row, b.range(rows)]
    left = b.map("sub_wrap", programs, b.map("mul_wrap", program, count))
    live_rows = named(b.map("mul_wrap", b.map("min", left, count), height), "live_rows")
    for access in (*loads, *stores):
        keep_first_rows(access, live_rows)
    kernel.properties["merged"] = to_attribute((axis, count))
