"""The integers that the host can work out before a launch."""

from xdsl.ir import BlockArgument, SSAValue

from attncc.abi import Source
from attncc.dialects import tile
from attncc.dialects.types import is_integer
from attncc.passes.analysis.match import kind_of, number, operands


def on_host(kernel: tile.KernelOp, value: SSAValue) -> Source | None:
    """How the host computes an integer, if it is the same in every program."""
    if isinstance(value, BlockArgument):
        return kernel.source(value) if value.block is kernel.body.block and is_integer(value) else None
    if (constant := number(value)) is not None:
        return "constant", int(constant)
    if isinstance(value.owner, tile.NumProgramsOp):
        return "grid", value.owner.axis.value.data
    if isinstance(value.owner, tile.AssumeOp):
        return on_host(kernel, value.owner.source)
    parts = [on_host(kernel, arg) for arg in operands(value, "add", "sub", "mul", "div", "shr", "min", "max", "cast")]
    if not parts or None in parts or not is_integer(value):
        return None
    return parts[0] if kind_of(value) == "cast" else (kind_of(value), *parts)
