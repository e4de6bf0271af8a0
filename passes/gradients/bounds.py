"""The most that an integer can be in any program, as the host computes it."""

from xdsl.dialects import scf
from xdsl.ir import BlockArgument, SSAValue

from attncc.abi import Source
from attncc.dialects import tile
from attncc.dialects.control import ancestors, find
from attncc.passes.analysis.host import on_host
from attncc.passes.canonical.simplify import SimplifyingBuilder
from attncc.passes.gradients.buffers import size_along
from attncc.passes.masks.intervals import Intervals


def latest_end(kernel: tile.KernelOp, loop: scf.ForOp) -> Source | None:
    """A bound for the end of a loop, or None if that depends on memory."""
    b = SimplifyingBuilder.at_start(kernel.body.block)

    def is_parameter(value: SSAValue) -> bool:
        return isinstance(value, BlockArgument) and value.block is kernel.body.block

    given = {
        op.result: (b.constant(0), b.sub(size_along(b, kernel, op.axis.value.data), 1))
        for op in find(kernel, tile.ProgramIdOp)
    }
    for outer in reversed([op for op in ancestors(loop) if isinstance(op, scf.ForOp)]):
        if end := Intervals(b, is_parameter, given).of(outer.ub):
            given[outer.body.block.args[0]] = b.constant(0), b.sub(end[1], 1)  # pyright: ignore[reportArgumentType]
    end = Intervals(b, is_parameter, given).of(loop.ub)
    return end and on_host(kernel, end[1])
