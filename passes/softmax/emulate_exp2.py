import math
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.dialects.builtin import f32, i32
from xdsl.ir import SSAValue, Use

from attncc.dialects import attn, hw, tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import find, replace
from attncc.dialects.types import element_of, shape_of, tensor
from attncc.passes.base import KernelPass
from attncc.passes.softmax.limits import is_narrowing

_CUBIC = (0.05500895, 0.24221101, 0.6932829, 1.0)
"""2^x on [-1/2, 1/2], from the highest power down: the minimax fit, by relative error, that is exact at 0."""

_ROUNDER = 1.5 * 2**23
"""Adding this rounds to a whole number, and leaves that in the low bits of the float."""

_RUN = 8
"""Columns that are treated alike. In every layout a register then always takes the same way, so no select remains."""


@dataclass(frozen=True)
class EmulateExp2Pass(KernelPass):
    """Compute `eighths` of every eight exponentials with a polynomial on the FMA units, beside the special unit.

    Before:  %p = exp2(%x)          After:  %p = select(column // 8 % 8 < 8 - eighths, exp2(%x), cubic(%x))

    The cubic is off by up to 1.1e-4, a fifth of the rounding of fp16. So it is used only for weights that are then
    rounded to 16 bits or summed. It gives 0 from -127 down to -inf, and inf from 128 up.
    """

    name = "attn-emulate-exp2"
    eighths: int = 2

    def run(self, kernel: tile.KernelOp) -> None:
        for op in find(kernel, tile.MapOp) if self.eighths else ():
            shape = shape_of(op.result)
            if op.kind.data != "exp2" or element_of(op.result) != f32 or len(shape) != 2 or shape[1] < 4 * _RUN:
                continue
            if not all(map(_tolerates_error, op.result.uses)):
                self.remark(op, "this exponential is not just rounded to 16 bits or summed, so it stays exact", False)
                continue
            b, group = Builder.before(op), min(shape[1] // _RUN, 8)
            runs = b.map("and", b.map("shr", b.value(tile.RangeOp, tensor(i32, shape[1:])), 3), group - 1)
            exact = b.expand(b.map("lt", runs, group - math.ceil(self.eighths * group / 8)), 0)
            emulated = polynomial_exp2(b, op.args[0], attn.BOUNDED in op.attributes)
            replace(op, [named(b.select(exact, b.like(op, op.operands).result, emulated), op.result.name_hint)])
            self.remark(op, f"{self.eighths} in 8 of these exponentials are computed by a polynomial")


def polynomial_exp2(b: Builder, x: SSAValue, bounded: bool) -> SSAValue:
    """2^x as 2^(x - n), with the whole number n added to its exponent bits. `bounded` promises that x < 128."""
    x = b.map("max_nan", x if bounded else b.map("min_nan", x, 128.0), -127.0)
    rounded = b.add(x, _ROUNDER)
    fraction = b.sub(x, b.sub(rounded, _ROUNDER))
    power = b.constant(_CUBIC[0], f32)
    for coefficient in _CUBIC[1:]:
        power = b.add(b.mul(fraction, power), coefficient)
    exponent = b.map("shl", b.map("bitcast", rounded, to=i32), 23)
    return b.map("bitcast", b.add(b.map("bitcast", power, to=i32), exponent), to=f32)


def _tolerates_error(use: Use) -> bool:
    """Whether only scaling and masking lie between a use and its roundings and sums. A difference could cancel."""
    match op := use.operation:
        case attn.FoldOp() | tile.ReduceOp():
            return op.kind.data == "add"
        case tile.MapOp() if op.kind.data not in ("mul", "select"):
            return is_narrowing(op.result)
        case tile.MapOp() | hw.PinOp() | tile.PieceOp():
            return all(map(_tolerates_error, op.result.uses))
        case scf.YieldOp() if isinstance(branch := op.parent_op(), scf.IfOp):
            return all(map(_tolerates_error, branch.results[use.index].uses))
    return False
