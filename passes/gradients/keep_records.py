from collections import defaultdict
from dataclasses import dataclass
from typing import ClassVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, bf16, f16
from xdsl.ir import Attribute

from attncc.dialects import grad, tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import erase, find, replace, users
from attncc.dialects.types import element_named, element_of
from attncc.passes.analysis.match import kind_of
from attncc.passes.gradients import slots
from attncc.passes.gradients.base import BackwardPass, Job
from attncc.passes.gradients.buffers import Buffers, module_of, parameter

_NARROW = (bf16, f16)


@dataclass(frozen=True)
class KeepRecordsPass(BackwardPass):
    """Turn recalls into loads, and the notes that they need into stores. Other notes are dropped.

    Before:  grad.note(%l, %program) <record = 9>           After:  tile.store(%record + 128 * %program + ..., %l)
             %l = grad.recall(%program) <record = 9>                %l = tile.load(%record + 128 * %program + ...)

    A tile that is only ever rounded is kept rounded. A tape has room for a few programs only, so the kernels that use
    one are launched on a window of the grid at a time, and are told where that starts.
    """

    name = "attn-keep-records"
    jobs: ClassVar[tuple[Job, ...]] = ("forward", "search", "record", "stage", "exchanged", "backward")

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        _narrow_tapes(op)
        for kernel in find(op, tile.KernelOp):
            read_records(kernel)
        super().apply(ctx, op)

    def run(self, kernel: tile.KernelOp) -> None:
        buffers, others = Buffers(kernel), [x for x in find(module_of(kernel), tile.KernelOp) if x is not kernel]
        recalled = {buffer for other in others for buffer in buffers.used_by(other)}
        for op in find(kernel, grad.NoteOp):
            if (buffer := buffers[op.record.value.data]) in recalled:
                b, value = Builder.before(op), op.value
                if buffer.dtype != slots.dtype_of(value.type):
                    value = b.cast(value, element_named(buffer.dtype))
                slots.write(b, kernel, op.record.value.data, value, op.slot, boxed=buffer.dtype != "float32")
            erase(op)
        if any(buffer.kind == "tape" for buffer in buffers.used_by(kernel)):
            for op in find(kernel, tile.ProgramIdOp):
                b, uses = Builder.after(op), set(op.result.uses)
                first = b.map("max", parameter(kernel, "first", op.axis.value.data), 0)
                op.result.replace_uses_with_if(b.add(op.result, first), uses.__contains__)


def read_records(kernel: tile.KernelOp) -> None:
    buffers = Buffers(kernel)
    for op in find(kernel, grad.RecallOp):
        b, number, type_ = Builder.before(op), op.record.value.data, op.result.type
        if buffers[number].dtype != slots.dtype_of(type_) and (narrow := _rounding(op)):
            replace(users(op.result)[0], [slots.read(b, kernel, number, narrow, op.slot, prefetched=True)])
            erase(op)
        else:
            replace(op, [named(slots.read(b, kernel, number, type_, op.slot), op.result.name_hint)])


def _narrow_tapes(module: ModuleOp) -> None:
    buffers, roundings = Buffers(module), defaultdict[int, set[Attribute | None]](set)
    for op in find(module, grad.RecallOp):
        roundings[op.record.value.data].add(_rounding(op))
    for number, (narrow, *others) in roundings.items():
        if narrow and not others and buffers[number].kind == "tape":
            buffers.number(buffers[number]._replace(dtype=slots.dtype_of(narrow)))


def _rounding(op: grad.RecallOp) -> Attribute | None:
    """The 16-bit type that a recalled tile is cast to, if that is all that is done with it."""
    use = op.result.get_unique_use()
    cast = use and isinstance(use.operation, tile.MapOp) and use.operation.result
    return cast.type if cast and kind_of(cast) == "cast" and element_of(cast) in _NARROW else None
