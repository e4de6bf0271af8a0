from dataclasses import dataclass

from xdsl.ir import SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import find, replace
from attncc.dialects.types import is_fp8, is_tile, shape_of
from attncc.passes.analysis.match import either_order, number, operands, unbroadcast
from attncc.passes.analysis.memory import in_loop, origins
from attncc.passes.base import KernelPass


@dataclass(frozen=True)
class SeedMatmulsPass(KernelPass):
    """Make a term that is added to every row of a matmul's result the value from which the matmul starts.

    Before:  %dp = dot(%v, %do, %zeros)         After:  %x = dot(%v, %do, broadcast(-%delta[None, :]))
             %x = sub(%dp, %delta[None, :])

    A thread holds a quarter of such a term. This frees those registers while the result is worked on, and takes the
    reading of the term out of that work. The term must come from boxes, which the producer has loaded by then. The sum
    is rounded as the tensor cores round, which FP8 matmuls do too coarsely.
    """

    name = "attn-seed-matmuls"

    def run(self, kernel: tile.KernelOp) -> None:
        for dot in find(kernel, tile.DotOp):
            use = dot.result.get_unique_use()
            chain = _chain_ending_in(dot)
            if use is None or number(chain[0].accumulator) != 0 or is_fp8(dot.a) or not in_loop(dot):
                continue
            if not isinstance(total := use.operation, tile.MapOp) or total.parent is not dot.parent:
                continue
            subtracted = operands(total.result, "sub")
            pairs = [subtracted] if subtracted else either_order(total.result, "add")
            term = next((unbroadcast(other) for own, other in pairs if own is dot.result), None)
            if term is not None and shape_of(term) == (1, shape_of(dot.result)[1]) and _comes_from_boxes(term):
                b = Builder.before(total)
                start = b.broadcast(b.mul(term, -1.0) if subtracted else term, shape_of(dot.result))
                self.remark(dot, "this matmul starts from the term that is added to it")
                for link in chain:
                    start = b.like(link, [link.a, link.b, start]).result
                replace(total, [start])


def _chain_ending_in(dot: tile.DotOp) -> list[tile.DotOp]:
    """The matmuls that add straight to one another's result."""
    earlier = dot.accumulator.owner
    if isinstance(earlier, tile.DotOp) and earlier.parent is dot.parent and dot.accumulator.has_one_use():
        return [*_chain_ending_in(earlier), dot]
    return [dot]


def _comes_from_boxes(term: SSAValue) -> bool:
    """Whether it is computed from boxes alone, and so waits for no matmul and no load of the consumer's own."""
    sources = origins([term], lambda op: op.operands if isinstance(op, tile.MapOp | tile.RearrangeOp) else ())
    tiles = list(filter(is_tile, sources))
    return bool(tiles) and all(isinstance(source.owner, tile.LoadBoxOp) for source in tiles)
