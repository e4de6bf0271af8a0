from collections.abc import Collection, Sequence
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from attncc.dialects import hw, pipe, tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import defining_op, find, inputs_of, replace, retype, terminator, users
from attncc.dialects.pipe import channel_of
from attncc.dialects.syntax import to_attribute
from attncc.dialects.tmem import LANES
from attncc.dialects.types import element_of, is_float, shape_of, tensor
from attncc.passes.analysis.dependences import Dependencies
from attncc.passes.analysis.memory import may_see_write
from attncc.passes.analysis.slices import first_effect, is_pure
from attncc.passes.base import KernelPass
from attncc.passes.rewriting.cut_columns import switched

_WIDTH = 32

Pieces = dict[tuple[SSAValue, int], SSAValue]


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


def _keeps_columns(op: Operation) -> bool:
    """Whether each column of the result needs only the same column of the operands."""
    if isinstance(op, tile.ExpandOp | tile.ReshapeOp):
        return shape_of(op.source)[-1:] == shape_of(op.result)[-1:]
    return isinstance(op, tile.ElementwiseOp | tile.BroadcastOp | hw.PinOp)


class _Stream:
    def __init__(self, block: Block, reads: Collection[pipe.ReadOp], fixed: Collection[Operation]):
        self.block, self.fixed, self.graph = block, fixed, Dependencies(block)
        self.made: Pieces = {}
        self.joined: dict[SSAValue, SSAValue] = {}
        self.streamed: set[SSAValue] = {read.result for read in reads}
        self.urgent: list[Operation] = [read for read in reads if not _source(read).kept]
        """What must be done before the next put: reads of what it may overwrite, and pins."""
        self.anchors: list[Operation] = []
        """The ops that need a streamed tile whole."""
        for op in filter(self._needs, block.ops):
            if not ((_keeps_columns(op) or self._is_plain_branch(op)) and _is_wide(op.results[0])):
                self.anchors.append(op)
                self.joined.update({result: result for result in op.results})
            elif isinstance(op, hw.PinOp):
                self.urgent.append(op)
            self.streamed.update(filter(_is_wide, op.results))

    def _needs(self, op: Operation) -> list[SSAValue]:
        return [value for value in dict.fromkeys(inputs_of(op)) if value in self.streamed]

    def _is_plain_branch(self, op: Operation) -> bool:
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
        wanted = [(value, index) for value in values for index in range(shape_of(value)[1] // _WIDTH)]
        for value, index in sorted(wanted, key=lambda key: key[1]):
            self._piece(b, value, index, self.made)

    def _whole(self, b: Builder, value: SSAValue) -> SSAValue:
        if value not in self.joined and (choice := self._switched(value)):
            self.joined[value] = b.select(choice[0], self._whole(b, choice[1]), choice[2])
        elif value not in self.joined:
            pieces = [self.made[value, index] for index in range(shape_of(value)[1] // _WIDTH)]
            self.joined[value] = named(b.value(tile.ConcatOp, value.type, *pieces), value.name_hint)
        return self.joined[value]

    def _piece(self, b: Builder, value: SSAValue, index: int, made: Pieces) -> SSAValue:
        if shape_of(value)[-1:] in ((), (1,)):
            return value
        if (value, index) not in made:
            made[value, index] = self._make(b, value, index, made)
        return made[value, index]

    def _make(self, b: Builder, value: SSAValue, index: int, made: Pieces) -> SSAValue:
        op, type_ = defining_op(value), tensor(element_of(value), (*shape_of(value)[:-1], _WIDTH))
        here = self.block.is_ancestor(op)
        if here and self._is_plain_branch(op) and op not in self.anchors:
            for operand in (x for x in inputs_of(op) if x in self.streamed or (_is_wide(x) and is_float(x))):
                self._piece(b, operand, index, made)
            copy = b.insert(op.clone())
            for end in (terminator(region.block) for region in copy.regions):
                end.operands[0] = self._piece(Builder.before(end), end.operands[0], index, dict(made))
            retype(copy.results[0], type_)
            return copy.results[0]
        if isinstance(op, tile.RangeOp):
            return b.add(b.like(op, (), [type_]).result, index * _WIDTH)
        if isinstance(op, pipe.ReadOp) and op.parent is self.block:
            read = b.like(op, op.operands, [type_])
            read.properties["column"] = to_attribute((op.column.value.data if op.column else 0) + index * _WIDTH)
            return read.result
        loads = isinstance(op, tile.LoadOp) and here and op not in self.fixed
        if loads or (_keeps_columns(op) and (here or not is_float(value) or isinstance(op, tile.BroadcastOp))):
            return b.like(op, [self._piece(b, x, index, made) for x in op.operands], [type_]).results[0]
        return (Builder.after(op) if op in self.anchors else b).piece(value, index, _WIDTH)  # so the whole dies at once
