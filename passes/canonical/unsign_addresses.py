from dataclasses import dataclass

from attncc.dialects import tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import find
from attncc.dialects.types import element_of, shape_of
from attncc.passes.analysis.contiguity import signed_divisions
from attncc.passes.analysis.slices import needed_by
from attncc.passes.base import KernelPass


@dataclass(frozen=True)
class UnsignAddressesPass(KernelPass):
    """Divide without signs in the addresses of a matrix, where the dividend is never negative.

    Before:  %page = div(%keys, 16)        After:  %page = divu(%keys, 16)
             %slot = rem(%keys, 16)                %slot = remu(%keys, 16)

    Only then do neighbours have one quotient and consecutive remainders, so that the load can be prefetched. The sign
    is proved here because the indices of programs and steps are still plain. Later passes work them out from queues
    and searches. The numbers do not change.
    """

    name = "attn-unsign-addresses"

    def run(self, kernel: tile.KernelOp) -> None:
        loads = [load for load in find(kernel, tile.LoadOp) if len(shape_of(load.result)) == 2]
        addressing, _ = needed_by(operand for load in loads for operand in load.operands)
        for op in dict.fromkeys(op for load in loads for op in signed_divisions(load)):
            b, (dividend, divisor) = Builder.before(op), op.args
            value = b.map(f"{op.kind.data}u", dividend, b.map("abs", divisor))
            if op.kind.data == "div":
                value = b.mul(value, b.select(b.map("lt", divisor, 0), b.constant(-1, element_of(divisor)), 1))
            self.remark(op, "what is divided here is never negative, so neighbouring addresses stay together")
            # Masks keep the signed one, whose bounds other passes know.
            op.result.replace_uses_with_if(named(value, op.result.name_hint), lambda use: use.operation in addressing)
