from dataclasses import dataclass
from typing import ClassVar

from xdsl.dialects.builtin import f64, i1
from xdsl.ir import SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import erase, find
from attncc.dialects.types import PointerType
from attncc.passes.analysis.memory import Write, arguments_behind
from attncc.passes.canonical.hoist_descriptors import through_pointers
from attncc.passes.gradients import slots
from attncc.passes.gradients.base import BackwardPass, Job
from attncc.passes.gradients.buffers import Buffers, parameter
from attncc.passes.gradients.shadows import Shadows, description_of

DIGIT = 2.0**36
"""A high digit is worth this many low ones. So 2^18 low ones add up exactly in a float64."""


@dataclass(frozen=True)
class AddExactlyPass(BackwardPass):
    """Make the additions to gradients exact, so that their order does not matter.

    Before:  atomic add(%gradient, %x)          After:  atomic add(%high, round(%x / %unit / 2^36))
                                                        atomic add(%low, round(the rest / %unit))

    Both digits are whole numbers in float64. The host sets `%unit` to a tiny fraction of the largest cotangent.
    """

    name = "attn-add-exactly"
    jobs: ClassVar[tuple[Job, ...]] = ("exchanged", "backward")

    def run(self, kernel: tile.KernelOp) -> None:
        buffers = Buffers(kernel)

        def is_addition(op: Write) -> bool:
            return any(buffers.kind_of(number) == "gradient" for number in arguments_behind(op.operands[0]))

        for op in filter(is_addition, find(kernel, tile.StoreBoxOp)):
            through_pointers(description_of(kernel, op, "high"), op)
        highs, lows = Shadows(kernel, "high", f64), Shadows(kernel, "low", f64)
        b = Builder.at_start(kernel.body.block)
        unit = b.value(
            tile.LoadOp, f64, parameter(kernel, "unit", 0, PointerType(f64)), b.constant(True, i1), b.constant(0, f64)
        )
        per_high = b.map("div", 1 / DIGIT, unit)
        for op in filter(is_addition, find(kernel, tile.AtomicOp)):
            b = Builder.before(op)
            whole = b.mul(b.cast(op.value, f64), per_high)
            high = _rounded(b, whole)
            for digits, digit in ((highs, high), (lows, _rounded(b, b.mul(b.sub(whole, high), DIGIT)))):
                slots.combine(b, "add", digits.of(op.pointers), digit, op.mask)
            self.remark(op, "this addition is exact")
            erase(op)


def _rounded(b: Builder, value: SSAValue) -> SSAValue:
    return b.map("floor", b.add(value, 0.5))
