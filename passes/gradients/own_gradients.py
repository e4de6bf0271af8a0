from dataclasses import dataclass
from typing import ClassVar

from attncc.dialects import tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import erase, find
from attncc.dialects.types import DescriptorType, element_named, shape_of, tensor
from attncc.passes.analysis.memory import arguments_behind
from attncc.passes.gradients.activity import writes_to
from attncc.passes.gradients.base import BackwardPass, Job
from attncc.passes.gradients.buffers import ONE, Buffer, Buffers, grid_of, module_of
from attncc.passes.gradients.exclusive import is_exclusive, reach_of


@dataclass(frozen=True)
class OwnGradientsPass(BackwardPass):
    """Store a gradient in its tensor's own type, where each element has only one term.

    Before:  store_box add(%gradient, %dk, %head, %j * 128)     After:  store_box(%own, cast(%dk), %head, %j * 128)

    That spares a float32 buffer, its zeros and its rounding. The descriptors that are `separate` have an element of
    their own at each coordinate.
    """

    name = "attn-own-gradients"
    jobs: ClassVar[tuple[Job, ...]] = ("exchanged", "backward")
    separate: tuple[int, ...] = ()

    def run(self, kernel: tile.KernelOp) -> None:
        buffers, axes = Buffers(kernel), [axis for axis, size in enumerate(grid_of(kernel)) if size != ONE]
        for op in find(kernel, tile.StoreBoxOp):
            number, *others = arguments_behind(op.descriptor)
            if (
                others
                or buffers.kind_of(number) != "gradient"
                or (argument := buffers[number].index) not in self.separate
            ):
                continue
            if writes_to(module_of(kernel), [number]) == [op] and is_exclusive(kernel, op, axes):
                element = element_named(buffers[number].dtype)
                own = buffers.number(Buffer("own", argument, buffers[number].dtype, sizes=reach_of(kernel, op)))
                type_ = DescriptorType(tensor(element, shape_of(op.descriptor)))
                b, descriptor = Builder.before(op), kernel.parameter(type_, ("arg", own), op.descriptor.name_hint)
                b.create(tile.StoreBoxOp, descriptor, b.cast(op.value, element), *op.coordinates)
                self.remark(op, "each element of this gradient has one term, so it is stored")
                erase(op)
