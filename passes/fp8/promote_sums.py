from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue

from attncc.dialects import pipe, tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import find, replace, users, wrap_uses
from attncc.dialects.syntax import to_attribute
from attncc.dialects.types import element_of, is_fp8, shape_of, tensor
from attncc.passes.analysis import pressure
from attncc.passes.analysis.dependences import Dependences
from attncc.passes.analysis.match import number, operands
from attncc.passes.analysis.slices import is_pure
from attncc.passes.base import KernelPass
from attncc.passes.rewriting.cutting import Piece
from attncc.passes.rewriting.workarounds import pinned
from attncc.target import SM90


@dataclass(frozen=True)
class PromoteSumsPass(KernelPass):
    """Keep the running sum of an FP8 matmul out of sm90's tensor cores, which cut each product to 13 bits of it.

    Before:  %new = tile.dot(%p, %v, %acc)      After:  %step = tile.dot(%p, %v, 0)
                                                        %new = fma(%step, 1, %acc)

    In place, a sum of 16k like terms would come out a quarter too small. Clean-up would merge a plain `add` back in.
    If the sum is first rescaled, the multiply-add does that too.
    A product that would not fit beside its sum is computed and added one half after the other.
    """

    name = "attn-promote-sums"

    def run(self, kernel: tile.KernelOp) -> None:
        roles = self.roles(kernel)
        room = pressure.room_for_tiles(SM90, pressure.consumer_warps(kernel))
        for role in roles:
            for dot in (dot for dot in find(role, tile.DotOp) if is_fp8(dot.a)):
                registers = pressure.registers_for([dot.result], role.warps.value.data)
                is_tight = 3 * registers > room  # for the sum, the product, and the scores
                has_halves = dot.part is None and shape_of(dot.result)[1] >= 16
                can_halve = is_tight and has_halves and 1.5 * registers <= pressure.MOST
                if number(dot.accumulator) != 0:
                    if 2 * registers > pressure.MOST and not can_halve:
                        self.remark(dot, "there is no room for a second accumulator, so this sum keeps 13 bits", False)
                        continue
                    _promote(dot)
                    self.remark(dot, "each product is added to the sum in float32")
                if ops := _way_into_sum(dot):
                    _rescale_in_addition(ops[-1], (dot, *ops)[-2].results[0])
                if can_halve and (ops := _way_into_sum(dot)):
                    self.remark(dot, "this product is computed one half at a time")
                    _halve(dot, ops)


def _promote(dot: tile.DotOp) -> None:
    total = dot.accumulator
    dot.operands[2] = Builder.before(dot).constant(0, total.type)
    wrap_uses(dot.result, lambda step: named(Builder.after(dot).map("fma", step, 1.0, total), step.name_hint))


def _way_into_sum(dot: tile.DotOp) -> list[Operation]:
    """The ops that do no more than scale the product, and the one that then adds it to a whole tile."""
    ops: list[Operation] = []
    value = dot.result
    while value.has_one_use() and isinstance(op := users(value)[0], tile.MapOp) and op.parent is dot.parent:
        ops.append(op)
        if op.kind.data in ("add", "fma") and sum(arg.type == value.type for arg in op.args) > 1:
            return ops
        if op.kind.data != "mul":
            break
        value = op.result
    return []


def _rescale_in_addition(addition: Operation, product: SSAValue) -> None:
    """Have the multiply-add rescale the sum too. That saves an op, or at least keeps it among the exponentials."""
    terms = operands(addition.results[0], "add", "fma")
    is_plain = len(terms) == 2 or (terms[0] is product and number(terms[1]) == 1)
    total = terms[0] if terms[-1] is product else terms[-1]
    if is_plain and total.has_one_use() and (factors := operands(total, "mul")):
        fused = Builder.before(addition).map("fma", *factors, product)
        replace(addition, [named(fused, addition.results[0].name_hint)])


def _halve(dot: tile.DotOp, ops: list[Operation]) -> None:
    total, (rows, columns) = ops[-1].results[0], shape_of(dot.result)
    b, half = Builder.before(ops[-1]), tensor(element_of(total), (rows, columns // 2))
    graph = Dependences(b.block)
    waiting = graph.after([dot, *(op for op in graph.ops[graph.ops.index(ops[-1]) :] if not is_pure(op))])
    for op in graph.ops[graph.ops.index(ops[-1]) :]:
        if op not in waiting:  # what is finished first frees its registers
            b.insert(op)
    others = [x for x in ops[-1].operands if x.type == total.type and x.owner not in (dot, *ops)]
    pieces = [{x: b.piece(x, index, columns // 2) for x in others} for index in range(2)]
    sums = []
    for index, made in enumerate(pieces):
        part = b.like(dot, [dot.a, dot.b, b.constant(0, half)], [half])
        part.properties["part"] = to_attribute(index)
        added = Piece(index, columns // 2, ops.__contains__, made | {dot.result: part.result}).of(b, total)
        sums.append(pinned(b, added))
    for release in [op for slot in (dot.a, dot.b) for op in users(slot) if isinstance(op, pipe.ReleaseOp)]:
        if release.parent is b.block and release.is_before_in_block(ops[-1]):
            b.insert(release)
    total.replace_all_uses_with(named(b.value(tile.ConcatOp, total.type, *sums), total.name_hint))
