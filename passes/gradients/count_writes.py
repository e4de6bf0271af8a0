from dataclasses import dataclass

from xdsl.dialects.builtin import f32

from attncc.dialects import tile
from attncc.dialects.builder import Builder
from attncc.dialects.types import shape_of, shaped
from attncc.passes.analysis.memory import Write, in_loop
from attncc.passes.gradients.activity import keep_only, refuse, writes_to
from attncc.passes.gradients.base import BackwardPass, sibling
from attncc.passes.gradients.exclusive import is_exclusive
from attncc.passes.gradients.shadows import Shadows


@dataclass(frozen=True)
class CountWritesPass(BackwardPass):
    """Make a kernel that counts how often each element of the `outputs` is stored.

    Before:  tile.store(%lse + %rows, %x, %mask)        After:  tile.atomic add(%count + %rows, 1.0, %mask)

    Programs that store the same element must share its cotangent, and what was there before keeps it only if none
    does. An output that is `separate`, as in `attn-own-gradients`, is left out if its store is known to be exclusive.
    """

    name = "attn-count-writes"
    outputs: tuple[int, ...] = ()
    separate: tuple[int, ...] = ()
    axes: tuple[int, ...] = (0, 1, 2)

    def run(self, kernel: tile.KernelOp) -> None:
        counter, _ = sibling(kernel, "count")
        counts, counted = Shadows(counter, "count", f32), list[Write]()
        for output in self.outputs:
            writes = writes_to(counter, [output])
            stores = [op for op in writes if is_store(op)]
            if stores and stores != writes:
                raise refuse(stores[0], "an output is both stored and added to", "zero it before the launch")
            if not (output in self.separate and len(stores) == 1 and is_exclusive(counter, stores[0], self.axes)):
                counted += (op for op in stores if op not in counted)
        additions = []
        for op in counted:
            b = Builder.before(op)
            additions.append(counts.add(b, op, b.constant(1, shaped(f32, shape_of(op.value)))))
        keep_only(counter, additions)


def is_store(op: Write) -> bool:
    return "kind" not in op.properties


def may_overwrite(kernel: tile.KernelOp, output: int) -> Write | None:
    """A store with which one program may replace what it has itself stored in an output."""
    stores = list(filter(is_store, writes_to(kernel, [output])))
    return next((op for op in stores if len(stores) > 1 or in_loop(op)), None)
