from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue, Use

from attncc.dialects import pipe, tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import erase, find, ops_after, ops_before, users
from attncc.dialects.types import SlotType, element_bytes, is_integer, is_slot, tile_of
from attncc.passes.analysis.match import is_matmul_operand
from attncc.passes.base import KernelPass
from attncc.passes.roles.owners import new_channel


@dataclass(frozen=True)
class OrientOperandsPass(KernelPass):
    """Give tf32 and int8 matmuls their operands with the depth contiguous, since sm90 transposes only 16 bits.

    Before:  %v = pipe.get(%loaded)          After:  %v = pipe.get(%loaded);  pipe.put(%turned, pipe.read(%v))
             tile.dot(%p, %v, %acc)                  pipe.release(%loaded, %v)
             pipe.release(%loaded, %v)               %t = pipe.get(%turned);  tile.dot(%p, %t, %acc)
                                                     pipe.release(%turned, %t)

    The consumer copies a tile that lies the other way into a channel of its own. One that it has computed goes
    straight there. So does a left operand of int8, which Triton cannot keep in registers until a wait. The numbers do
    not change. FP8 operands are in order already, from `attn-repack-operands`.
    """

    name = "attn-orient-operands"

    def run(self, kernel: tile.KernelOp) -> None:
        self.roles(kernel)
        for dot in find(kernel, tile.DotOp):
            if is_integer(dot.a) and not is_slot(dot.a):
                _send(kernel, Builder.before(dot), dot.a, [x for x in dot.a.uses if x.operation is dot and not x.index])
        for get in find(kernel, pipe.GetOp):
            is_column_major = pipe.declaration(get.channel).column_major is not None
            uses = [use for use in get.result.uses if is_matmul_operand(use) and element_bytes(get.result) != 2]
            if crossed := [use for use in uses if _wants_column_major(use) != is_column_major]:
                if (put := _own_put(get)) is None:
                    self.remark(get, "the consumer transposes this tile, since its depth is not contiguous", False)
                _turn(kernel, get, put, crossed)


def _wants_column_major(use: Use) -> bool:
    assert isinstance(use.operation, tile.DotOp)
    return use.operation.depth_axes[use.index] == 0


def _own_put(get: pipe.GetOp) -> pipe.PutOp | None:
    """The op by which the role has itself put this whole tile."""
    put = next((op for op in ops_before(get) if get.channel in op.operands), None)
    return put if isinstance(put, pipe.PutOp) and put.part is None else None


def _turn(kernel: tile.KernelOp, get: pipe.GetOp, put: pipe.PutOp | None, uses: Sequence[Use]) -> None:
    """Give these uses of a slot a copy that lies the other way, and hold the slot no longer than others need it."""
    b, slot = Builder.after(put or get), get.result
    _send(kernel, b, put.value if put else named(b.value(pipe.ReadOp, tile_of(slot), slot), slot.name_hint), uses)
    release = next(op for op in users(slot) if isinstance(op, pipe.ReleaseOp))
    if others := _holders(get, [op for op in users(slot) if op is not release]):
        Builder.after(others[-1]).insert(release)
    elif put:
        for op in (release, get, put):
            erase(op)


def _send(kernel: tile.KernelOp, b: Builder, value: SSAValue, uses: Sequence[Use]) -> None:
    """Take a tile to matmuls through a new channel, which lies as they want."""
    channel = new_channel(kernel, b.location, value, value.name_hint, column_major=_wants_column_major(uses[0]))
    holders = _holders(b.create(pipe.PutOp, channel, value), [use.operation for use in uses])
    slot = named(Builder.before(holders[0]).value(pipe.GetOp, SlotType(tile_of(value)), channel), value.name_hint)
    Builder.after(holders[-1]).create(pipe.ReleaseOp, channel, slot)
    for use in uses:
        use.operation.operands[use.index] = slot


def _holders(start: Operation, ops: Sequence[Operation]) -> list[Operation]:
    """The later ops of a block that are, or hold, any of these."""
    return [later for later in ops_after(start) if any(map(later.is_ancestor, ops))]
