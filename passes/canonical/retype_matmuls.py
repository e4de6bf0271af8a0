from dataclasses import dataclass

from xdsl.dialects.builtin import bf16, f16, f32
from xdsl.ir import SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import find, replace, users
from attncc.dialects.types import element_of
from attncc.passes.analysis.match import kind_of, operands
from attncc.passes.base import KernelPass


@dataclass(frozen=True)
class RetypeMatmulsPass(KernelPass):
    """Give each matmul the types that suit the tensor cores, where that loses nothing.

    Before:  %h = dot(%p, %v, %zeros) : f16          After:  %x = dot(%p, %v, %zeros) : f32
             %x = cast(%h) : f32
             %s = dot(cast(%q), cast(%k), ...)               %s = dot(%q, %k, ...)

    A sum in fp16 is taken in float32, and rounded once for those who want fp16. Those who widen it again get it
    unrounded, so that it can join a running sum. Operands that are both widened from 16 bits are multiplied as they
    were, which gives the same products as tf32 at twice the rate.
    """

    name = "attn-retype-matmuls"

    def run(self, kernel: tile.KernelOp) -> None:
        for dot in reversed(find(kernel, tile.DotOp)):  # a later matmul widens the sum that an earlier one gives it
            if element_of(dot.result) == f16:
                self.remark(dot, "this matmul adds in float32")
                _add_in_float32(dot)
            elif element_of(dot.a) == f32 and not dot.precise:
                a, b = _before_widening(dot.a), _before_widening(dot.b)
                if element_of(a) == element_of(b) != f32:
                    self.remark(dot, f"both operands are widened from {element_of(a)}, and are multiplied as that")
                    dot.operands = [a, b, dot.accumulator]


def _before_widening(value: SSAValue) -> SSAValue:
    return next((x for x in operands(value, "cast") if element_of(x) in (f16, bf16)), value)


def _add_in_float32(dot: tile.DotOp) -> None:
    b = Builder.before(dot)
    start = b.cast(dot.accumulator, f32)
    total = b.like(dot, [dot.a, dot.b, start], [start.type]).result
    for op in users(dot.result):
        if isinstance(op, tile.MapOp) and kind_of(op.result) == "cast" and element_of(op.result) == f32:
            replace(op, [total])
    replace(dot, [named(b.cast(total, f16), dot.result.name_hint)])
