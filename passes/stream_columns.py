from collections.abc import Collection, Iterable
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from attncc.dialects import pipe, tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import defining_op, find, inputs_of, retype, terminator, users
from attncc.dialects.tmem import LANES
from attncc.dialects.types import element_of, is_float, shape_of, tensor
from attncc.passes.analysis.memory import may_see_write
from attncc.passes.analysis.slices import first_effect, is_pure
from attncc.passes.base import KernelPass
from attncc.passes.cut_columns import switched
from attncc.passes.issue import Dependencies, channel_of

_WIDTH = 32

Pieces = dict[tuple[SSAValue, int], SSAValue]


@dataclass(frozen=True)
class StreamColumnsPass(KernelPass):
    """Take chains' tiles through the consumer a few columns at a time. A thread cannot hold two whole rows of 128.

    Before:  %dp = pipe.read(%slot)             After:  %dp0 = pipe.read(%slot) <column = 0>;   %ds0 = mul(%p0, %dp0)
             %ds = mul(%p, %dp)                         %dp1 = pipe.read(%slot) <column = 32>;  %ds1 = mul(%p1, %dp1)
             pipe.put(%c, %ds)                          pipe.put(%c, tile.join(%ds0, %ds1))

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
    return isinstance(op, tile.ElementwiseOp | tile.BroadcastOp)


class _Stream:
    def __init__(self, block: Block, reads: Collection[pipe.ReadOp], fixed: Collection[Operation]):
        self.block, self.fixed, self.graph = block, fixed, Dependencies(block)
        self.passing = [read for read in reads if not _source(read).kept]
        self.made: Pieces = {}
        self.joined: dict[SSAValue, SSAValue] = {}
        self.anchors: list[Operation] = []
        """The ops that need a streamed tile whole."""
        # A branch for each piece costs time. It is needed only where a whole tile would wait beside another.
        cuts_branches = len(self.passing) > len({_source(read).chain for read in self.passing})
        self.streamed: set[SSAValue] = {read.result for read in reads}
        for op in filter(self._needs, block.ops):
            branch = cuts_branches and isinstance(op, scf.IfOp) and len(op.results) == 1 and not first_effect(op)
            if not ((branch or _keeps_columns(op)) and _is_wide(op.results[0])):
                self.anchors.append(op)
                self.joined.update({result: result for result in op.results})
            self.streamed.update(filter(_is_wide, op.results))

    def _needs(self, op: Operation) -> list[SSAValue]:
        return [value for value in dict.fromkeys(inputs_of(op)) if value in self.streamed]

    def run(self) -> None:
        for position, op in enumerate(self.anchors):
            b, wanted, later = Builder.before(op), self._needs(op), self.anchors[position + 1 :]
            if isinstance(op, pipe.PutOp):
                # The put may overwrite what is still to be read, and other puts may share their arithmetic with it.
                for other in later:
                    if isinstance(other, pipe.PutOp) and self._hoist(other.value, op, later):
                        wanted.append(other.value)
                wanted += [read.result for read in self.passing if read.is_before_in_block(op)]
            self._compute(b, wanted)
            for value in self._needs(op):
                value.replace_uses_with_if(self._whole(b, value), lambda use, op=op: op.is_ancestor(use.operation))
        for release in [op for op in self.block.ops if isinstance(op, pipe.ReleaseOp)]:
            for read in users(release.slot):
                if read.parent is self.block and release.is_before_in_block(read):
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

    def _compute(self, b: Builder, values: Iterable[SSAValue]) -> None:
        wanted = [(index, value) for value in values for index in range(shape_of(value)[1] // _WIDTH)]
        for index, value in sorted(wanted, key=lambda entry: entry[0]):
            self._piece(b, value, index, self.made)

    def _whole(self, b: Builder, value: SSAValue) -> SSAValue:
        if value not in self.joined and (choice := switched(value)) and choice[1] in self.streamed:
            self.joined[value] = b.select(choice[0], self._whole(b, choice[1]), choice[2])  # a put can branch on it
        elif value not in self.joined:
            pieces = [self.made[value, index] for index in range(shape_of(value)[1] // _WIDTH)]
            self.joined[value] = named(b.value(tile.JoinOp, value.type, *pieces), value.name_hint)
        return self.joined[value]

    def _piece(self, b: Builder, value: SSAValue, index: int, made: Pieces) -> SSAValue:
        if shape_of(value)[-1:] in ((), (1,)):
            return value
        if (value, index) not in made:
            made[value, index] = self._make(b, value, index, made)
        return made[value, index]

    def _make(self, b: Builder, value: SSAValue, index: int, made: Pieces) -> SSAValue:
        op, type_ = defining_op(value), tensor(element_of(value), (*shape_of(value)[:-1], _WIDTH))
        here = op.parent is self.block or op.parent is b.block
        if isinstance(op, tile.RangeOp):
            return b.add(b.like(op, (), [type_]).result, index * _WIDTH)
        if isinstance(op, pipe.ReadOp) and op.parent is self.block:
            first = op.column.value.data if op.column else 0
            read = b.create(pipe.ReadOp, op.slot, types=[type_], column=first + index * _WIDTH)
            read.location = op.location
            return named(read.result, value.name_hint)
        if isinstance(op, scf.IfOp) and value in self.streamed and value not in self.joined:
            for operand in self._needs(op):
                self._piece(b, operand, index, made)
            copy = b.insert(op.clone())
            for end in (terminator(region.block) for region in copy.regions):
                end.operands[0] = self._piece(Builder.before(end), end.operands[0], index, dict(made))
            retype(copy.results[0], type_)
            return copy.results[0]
        loads = isinstance(op, tile.LoadOp) and here and op not in self.fixed
        if loads or (_keeps_columns(op) and (here or not is_float(value) or isinstance(op, tile.BroadcastOp))):
            return b.like(op, [self._piece(b, operand, index, made) for operand in op.operands], [type_]).results[0]
        return b.piece(value, index, _WIDTH)
