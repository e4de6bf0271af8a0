from dataclasses import dataclass

from xdsl.dialects.builtin import f32
from xdsl.ir import SSAValue

from attncc.dialects import attn, tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import find, replace
from attncc.dialects.functions import PACKED
from attncc.dialects.types import element_of, shape_of
from attncc.passes.analysis.match import either_order, operands
from attncc.passes.base import KernelPass


@dataclass(frozen=True)
class PackFloatsPass(KernelPass):
    """Do the float32 arithmetic on matrices two elements to an instruction, which frees issue slots.

    Before:  %y = sub(mul(%s, %scale), %m)          After:  %y = fma_x2(%s, %scale, mul(%m, -1))
             %l = attn.fold add(%p)                         %l = add_x2(left half of %p, right half of %p), and so on

    Products are fused into sums, as the back end would have done.
    """

    name = "attn-pack-floats"

    def run(self, kernel: tile.KernelOp) -> None:
        for fold in find(kernel, attn.FoldOp):
            if fold.kind.data == "add":
                b, total = Builder.before(fold), fold.source
                while (width := shape_of(total)[1] // 2) >= attn.FOLDED_COLUMNS:
                    total = b.add(b.piece(total, 0, width), b.piece(total, 1, width))
                replace(fold, [total])
        for op in reversed(find(kernel, tile.MapOp)):
            if op.kind.data in PACKED and _is_matrix(op.result):
                b = Builder.before(op)
                fused = _fused(b, op)
                packed = b.map(PACKED["fma" if fused else op.kind.data], *(fused or op.args))
                replace(op, [named(packed, op.result.name_hint)])


def _is_matrix(value: SSAValue) -> bool:
    return element_of(value) == f32 and len(shape := shape_of(value)) == 2 and min(shape) >= attn.FOLDED_COLUMNS


def _fused(b: Builder, op: tile.MapOp) -> list[SSAValue]:
    """The operands of a multiply-add that computes the op, if there is one that saves an instruction."""
    terms = list(either_order(op.result, "add"))
    if op.kind.data == "sub" and not _is_matrix(op.args[1]):  # Only a scalar or a vector is cheap to negate.
        terms = [(op.args[0], b.mul(op.args[1], -1.0))]
    for product, other in terms:
        if (factors := operands(product, "mul")) and product.has_one_use() and _is_matrix(product):
            return [*factors, other]
    return []
