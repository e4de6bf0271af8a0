from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.dialects.builtin import UnitAttr, f32
from xdsl.ir import SSAValue

from attncc.dialects import attn, tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import defining_op, find, ops_after, replace, users
from attncc.dialects.functions import WRAPPING
from attncc.dialects.types import is_float, is_tile, shape_of
from attncc.passes.analysis.match import kind_of, operands, unbroadcast
from attncc.passes.analysis.memory import in_loop
from attncc.passes.base import KernelPass
from attncc.passes.canonical.simplify import may_round_differently
from attncc.passes.masks.distances import Distance
from attncc.target import target_named


@dataclass(frozen=True)
class RegroupDistancesPass(KernelPass):
    """Compute the distance of a key from a query as one number for each thread, plus a constant for each element.

    Before:  %d = (%columns + %start) - (%rows + %first)     After:  %base = %start - %first + (the thread's own bits)
             %x = cast(%d) : f32                                     %x = cast(%base) + cast(the other bits)

    Work is then shared along diagonals, and the back end cannot compute each element's part ahead of the loop, where
    it would spill. A distance that cannot wrap around is converted to float32 before the constant is added, which can
    change the last bit of one over 2^24.

    A bias that follows from the distance alone is marked, since there are registers to compute it under the matmul.
    """

    name = "attn-regroup-distances"
    arch: str = "sm90"

    def run(self, kernel: tile.KernelOp) -> None:
        whole_rows = target_named(self.arch).tensor_columns > 0
        for op in reversed(find(kernel, tile.MapOp)):
            if isinstance(op.parent_op(), scf.ForOp) and in_loop(op) and (distance := Distance.of(op.result)):
                self.remark(op, "this distance is one number for each thread, plus constants")
                if distance.has_diagonals and not whole_rows:
                    _mark_diagonals(op)
                _regroup(op, distance, whole_rows)


def _mark_diagonals(distance: tile.MapOp) -> None:
    """Mark the floats that follow from a distance and from scalars, where they meet anything else."""
    diagonals: list[SSAValue] = [distance.result]
    for op in ops_after(distance):
        tiles = [x for x in op.operands if is_tile(unbroadcast(x))]
        if isinstance(op, tile.ElementwiseOp | tile.LoadOp) and tiles and all(x in diagonals for x in tiles):
            diagonals += op.results
    for value in filter(is_float, diagonals):
        if any(x not in diagonals for user in users(value) for x in user.results):
            defining_op(value).attributes[attn.DIAGONAL] = UnitAttr()


def _regroup(op: tile.MapOp, distance: Distance, whole_rows: bool) -> None:
    b, shape = Builder.before(op), shape_of(op.result)
    base, constants = distance.parts(b, whole_rows)
    for converted in [] if distance.may_wrap else _conversions(op.result):
        total = b.broadcast(b.add(b.cast(base, f32), b.cast(constants, f32)), shape)
        is_direct = operands(converted, "cast")[0] is op.result
        replace(defining_op(converted), [total if is_direct else b.map("abs", total)])
    replace(op, [b.broadcast(b.map(WRAPPING["add"], base, constants), shape)])


def _conversions(distance: SSAValue) -> list[SSAValue]:
    """To float32, of a distance or of its magnitude."""
    sources = [distance, *(x for user in users(distance) for x in user.results if kind_of(x) == "abs")]
    results = (x for source in sources for user in users(source) for x in user.results)
    return [x for x in results if kind_of(x) == "cast" and may_round_differently(x)]
