import functools
from dataclasses import dataclass
from typing import ClassVar

from attncc.dialects import tile
from attncc.dialects.builder import Builder, Values
from attncc.dialects.control import erase, find
from attncc.dialects.types import shape_of
from attncc.passes.analysis.linear import Prover
from attncc.passes.analysis.memory import arguments_behind
from attncc.passes.canonical.hoist_descriptors import through_pointers
from attncc.passes.gradients.base import BackwardPass, Job
from attncc.passes.gradients.buffers import Buffers
from attncc.passes.gradients.shadows import description_of

_BEYOND = 2**31 - 1
"""A coordinate that is past the end of any tensor."""


@dataclass(frozen=True)
class GuardBoxesPass(BackwardPass):
    """Keep the copy engine from writing a box that starts before its tensor. It can read one, but faults on that.

    Before:  store_box add(%gradient, %dk, %head, %j)       After:  if %j >= 0: store_box add(%gradient, %dk, ...)
                                                                    else: (the same through masked pointers)

    Along a dimension in which the box has one element, it is simply moved past the end.
    """

    name = "attn-guard-boxes"
    jobs: ClassVar[tuple[Job, ...]] = ("exchanged", "backward")

    def run(self, kernel: tile.KernelOp) -> None:
        buffers = Buffers(kernel)
        for op in find(kernel, tile.StoreBoxOp):
            if any(buffers.kind_of(number) in ("gradient", "own") for number in arguments_behind(op.descriptor)):
                self._guard(kernel, op)

    def _guard(self, kernel: tile.KernelOp, op: tile.StoreBoxOp) -> None:
        b, prover, doubtful = Builder.before(op), Prover(), []
        for axis, (start, size) in enumerate(zip(op.coordinates, shape_of(op.descriptor), strict=True)):
            if not prover.never_negative(prover.linear(start)):
                if size == 1:
                    op.operands[2 + axis] = b.map("minu", start, _BEYOND)
                else:
                    doubtful.append(b.map("ge", start, 0))
        if not doubtful:
            return

        def as_a_box(b: Builder) -> Values:
            b.like(op, op.operands)
            return []

        def by_pointers(b: Builder) -> Values:
            copy = b.like(op, op.operands)
            through_pointers(description_of(kernel, copy), copy)
            return []

        b.if_(functools.reduce(functools.partial(b.map, "and"), doubtful), as_a_box, by_pointers)
        self.remark(op, "this box may start before its tensor, and is then written through pointers")
        erase(op)
