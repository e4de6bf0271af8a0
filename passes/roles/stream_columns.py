from collections.abc import Collection, Sequence
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from attncc.dialects import hw, pipe, tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import defining_op, find, inputs_of, replace, terminator, users
from attncc.dialects.internals import retype
from attncc.dialects.pipe import channel_of
from attncc.dialects.tmem import LANES
from attncc.dialects.types import is_float, shape_of
from attncc.passes.analysis.axes import keeps_columns
from attncc.passes.analysis.dependences import Dependences
from attncc.passes.analysis.memory import may_see_write
from attncc.passes.analysis.slices import first_effect, is_pure
from attncc.passes.base import KernelPass
from attncc.passes.rewriting.cutting import Piece, resized, switched

_WIDTH = 32


@dataclass(frozen=True)
class StreamColumnsPass(KernelPass):
    """Take chains' tiles through the consumer a few columns at a time. A thread cannot hold two whole rows of 128.

    Before:  %dp = pipe.read(%slot)             After:  %dp0 = pipe.read(%slot) <column = 0>;   %ds0 = mul(%p0, %dp0)
             %ds = mul(%p, %dp)                         %dp1 = pipe.read(%slot) <column = 32>;  %ds1 = mul(%p1, %dp1)
             pipe.put(%c, %ds)                          pipe.put(%c, tile.concat(%ds0, %ds1))

    What is loaded for each column is cut too. The numbers do not change.
    """

    name = "attn-stream-columns"
    overlapping: tuple[int, ...] = ()

    def run(self, kernel: tile.KernelOp) -> None:
        if all(channel.chain is None for channel in find(kernel, pipe.ChannelOp)):
            return
        fixed = {load for load in find(kernel, tile.LoadOp) if may_see_write(load, kernel, self.overlapping)}
        for role in filter(pipe.is_consumer, self.roles(kernel)):
            reads = [read for read in find(role, pipe.ReadOp) if _source(read).tensor_memory and _is_wide(read.result)]
            for block in dict.fromkeys(read.parent for read in reads):
                assert block is not None
                own = [read for read in reads if read.parent is block]
                _Stream(block, own, fixed).run()
                self.remark(own[0], f"this is computed {_WIDTH} columns at a time")


def _source(read: pipe.ReadOp) -> pipe.ChannelOp:
    return pipe.declaration(channel_of(read.slot))


def _is_wide(value: SSAValue) -> bool:
    return len(shape := shape_of(value)) == 2 and shape[0] == LANES and shape[1] > _WIDTH


class _Stream:
    def __init__(self, block: Block, reads: Collection[pipe.ReadOp], fixed: Collection[Operation]):
        self.block, self.fixed, self.graph = block, fixed, Dependences(block)
        self.wholes: dict[SSAValue, SSAValue] = {}
        self.streamed: set[SSAValue] = {read.result for read in reads}
        self.urgent: list[Operation] = [read for read in reads if not _source(read).kept]
        """What must be done before the next put: reads of what it may overwrite, and pins."""
        self.anchors: list[Operation] = []
        """The ops that need a streamed tile whole."""
        for op in filter(self._needs, block.ops):
            if not ((keeps_columns(op) or self.is_plain_branch(op)) and _is_wide(op.results[0])):
                self.anchors.append(op)
                self.wholes.update({result: result for result in op.results})
            elif isinstance(op, hw.PinOp):
                self.urgent.append(op)
            self.streamed.update(filter(_is_wide, op.results))
        count = max(shape_of(value)[1] for value in self.streamed) // _WIDTH
        self.pieces = [_StreamedPiece(self, index, {}) for index in range(count)]

    def _needs(self, op: Operation) -> list[SSAValue]:
        return [value for value in dict.fromkeys(inputs_of(op)) if value in self.streamed]

    def is_plain_branch(self, op: Operation) -> bool:
        """Whether it only gives a tile, so that it can be taken again for each piece."""
        plain = isinstance(op, scf.IfOp) and len(op.results) == 1 and not first_effect(op)
        return plain and not any(inner in self.fixed or isinstance(inner, pipe.ReadOp) for inner in op.walk())

    def run(self) -> None:
        for position, op in enumerate(self.anchors):
            b, wanted, later = Builder.before(op), self._needs(op), self.anchors[position + 1 :]
            if isinstance(op, pipe.PutOp):
                puts = [other for other in later if isinstance(other, pipe.PutOp)]  # they may share its arithmetic
                wanted += [put.value for put in puts if self._hoist(put.value, op, later)]
                wanted += [other.results[0] for other in self.urgent if other.is_before_in_block(op)]
            self._compute(b, wanted)
            for value in self._needs(op):
                value.replace_uses_with_if(self._whole(b, value), lambda use, op=op: op.is_ancestor(use.operation))
        for pin in (op for op in self.urgent if isinstance(op, hw.PinOp)):
            replace(pin, pin.operands)
        for release in [op for op in self.block.ops if isinstance(op, pipe.ReleaseOp)]:
            for read in filter(None, map(self.block.find_ancestor_op_in_block, users(release.slot))):
                if release.is_before_in_block(read):
                    Builder.after(read).insert(release)

    def _hoist(self, value: SSAValue, anchor: Operation, later: Collection[Operation]) -> bool:
        """Move what computes a value above `anchor`, if that is only arithmetic."""
        ops = list(filter(anchor.is_before_in_block, self.graph.in_order(self.graph.before([defining_op(value)]))))
        inner = (x for op in ops for x in op.walk())
        if any(x in later or not (is_pure(x) or isinstance(x, scf.IfOp | scf.YieldOp)) for x in inner):
            return False
        for op in ops:
            Builder.before(anchor).insert(op)
        return True

    def _switched(self, value: SSAValue) -> Sequence[SSAValue]:
        """A choice between whole tiles stays whole, since a put can branch on it."""
        choice = switched(value)
        return choice if choice and choice[1] in self.streamed else ()

    def _compute(self, b: Builder, values: Sequence[SSAValue]) -> None:
        values = [choice[1] if (choice := self._switched(value)) else value for value in values]
        for piece in self.pieces:
            for value in (value for value in values if piece.index < shape_of(value)[1] // _WIDTH):
                piece.of(b, value)

    def _whole(self, b: Builder, value: SSAValue) -> SSAValue:
        if value not in self.wholes and (choice := self._switched(value)):
            self.wholes[value] = b.select(choice[0], self._whole(b, choice[1]), choice[2])
        elif value not in self.wholes:
            pieces = [piece.made[value] for piece in self.pieces[: shape_of(value)[1] // _WIDTH]]
            self.wholes[value] = named(b.value(tile.ConcatOp, value.type, *pieces), value.name_hint)
        return self.wholes[value]

    def is_redone(self, op: Operation) -> bool:
        """Whether an op is done again for each piece. Outside the block, that goes only for indices and constants."""
        if self.block.is_ancestor(op):
            is_read = isinstance(op, pipe.ReadOp) and op.parent is self.block
            if is_read or keeps_columns(op) or (isinstance(op, tile.LoadOp) and op not in self.fixed):
                return True
        return isinstance(op, tile.RangeOp | tile.BroadcastOp) or (keeps_columns(op) and not is_float(op.results[0]))


class _StreamedPiece(Piece):
    def __init__(self, stream: _Stream, index: int, made: dict[SSAValue, SSAValue]):
        super().__init__(index, _WIDTH, stream.is_redone, made)
        self.stream = stream

    def make(self, b: Builder, value: SSAValue) -> SSAValue:
        op, stream = defining_op(value), self.stream
        if op in stream.anchors and not self.through(op):
            return Builder.after(op).piece(value, self.index, _WIDTH)  # so that the whole tile dies at once
        if op in stream.anchors or not stream.block.is_ancestor(op) or not stream.is_plain_branch(op):
            return super().make(b, value)
        for operand in (x for x in inputs_of(op) if x in stream.streamed or (_is_wide(x) and is_float(x))):
            self.of(b, operand)
        copy = b.insert(op.clone())
        for end in (terminator(region.block) for region in copy.regions):
            inside = _StreamedPiece(stream, self.index, dict(self.made))
            end.operands[0] = inside.of(Builder.before(end), end.operands[0])
        retype(copy.results[0], resized(value, len(shape_of(value)) - 1, _WIDTH))
        return copy.results[0]
