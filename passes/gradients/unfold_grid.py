from dataclasses import dataclass

from xdsl.dialects.builtin import i32
from xdsl.ir import SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import replace, users
from attncc.passes.analysis.host import on_host
from attncc.passes.gradients.base import BackwardPass
from attncc.passes.gradients.buffers import ONE, Buffers, grid_of, set_grid, size_along
from attncc.passes.grid.align_programs import program_ids


@dataclass(frozen=True)
class UnfoldGridPass(BackwardPass):
    """Make two axes of one that the kernel takes apart itself, so that a loop can be exchanged with either.

    Before:  %tile = rem(%program, %n)          After:  %tile, %head = program_id <axis = 0>, program_id <axis = 1>
             %head = div(%program, %n)                  scf.if %head * %n + %tile < %programs { ... }

    The host must know `%n`, which counts tiles or heads, and the grid must have an axis to spare.
    """

    name = "attn-unfold-grid"

    def run(self, kernel: tile.KernelOp) -> None:
        if Buffers(kernel).has("tape"):
            return  # a window of the grid is in flight at a time
        for axis in range(3):
            spare = [x for x, size in enumerate(grid_of(kernel)) if size == ONE and not program_ids(kernel, x)]
            if spare and (divisor := _divisor_of(kernel, program_ids(kernel, axis))):
                _unfold(kernel, axis, spare[0], divisor)
                self.remark(kernel, f"grid axis {axis} is unfolded into two")


def _divisions(ids: list[SSAValue], kind: str) -> list[tile.MapOp]:
    return [
        op for x in ids for op in users(x) if isinstance(op, tile.MapOp) and (op.kind.data, op.args[0]) == (kind, x)
    ]


def _divisor_of(kernel: tile.KernelOp, ids: list[SSAValue]) -> SSAValue | None:
    """One of which the kernel takes both the quotient and the remainder."""
    quotients, remainders = ({op.args[1] for op in _divisions(ids, kind)} for kind in ("div", "rem"))
    divisor, *others = quotients & remainders or [None]
    return divisor if divisor and not others and on_host(kernel, divisor) else None


def _unfold(kernel: tile.KernelOp, axis: int, spare: int, divisor: SSAValue) -> None:
    olds, body, b = program_ids(kernel, axis), list(kernel.body.block.ops), Builder.at_end(kernel.body.block)
    programs, whole = size_along(b, kernel, axis), grid_of(kernel)[axis]
    size = "max", on_host(kernel, divisor), ONE
    set_grid(kernel, axis, size)
    set_grid(kernel, spare, ("div", ("add", whole, ("sub", size, ONE)), size))
    remainder, quotient = (b.value(tile.ProgramIdOp, i32, axis=x) for x in (axis, spare))
    program = named(b.add(b.mul(quotient, size_along(b, kernel, axis)), remainder), "program")
    for kind, value in (("rem", remainder), ("div", quotient)):
        for op in (op for op in _divisions(olds, kind) if op.args[1] is divisor):
            replace(op, [value])
    b.when(b.map("lt", program, programs), lambda inner: [inner.insert(op) for op in body if op.parent])
    for old in olds:
        old.replace_all_uses_with(program)
