"""Turn matmuls into an issue and a wait, and order the work between them."""

from collections.abc import Collection, Iterable, Sequence

from xdsl.ir import Block, Operation, SSAValue

from attncc.dialects import hw, pipe, tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import defining_op, inputs_of, join_of, replace, users
from attncc.dialects.types import FutureType, SlotType, element_of, is_fp8, is_tile, shape_of, tensor
from attncc.passes.analysis.slices import has_effect, is_pure


class Dependencies:
    """Which ops of a block must come before which: by data, by slots and channels, and by order in memory."""

    def __init__(self, block: Block):
        self.ops = list(block.ops)[:-1]
        self.direct: dict[Operation, set[Operation]] = {}
        last: dict[object, Operation] = {}
        for op in self.ops:
            before = {defining_op(value) for value in inputs_of(op)}
            if isinstance(op, pipe.ReleaseOp):
                before.update(filter(None, map(block.find_ancestor_op_in_block, users(op.slot))))
            for resource in {resource for inner in op.walk() if (resource := _resource(inner))}:
                before.update([last[resource]] if resource in last else [])
                last[resource] = op
            self.direct[op] = before & self.direct.keys()

    def before(self, ops: Iterable[Operation]) -> set[Operation]:
        """These ops and all that must precede them."""
        found = set(ops)
        for op in reversed(self.ops):
            if op in found:
                found |= self.direct[op]
        return found

    def after(self, ops: Iterable[Operation]) -> set[Operation]:
        """These ops and all that must follow them."""
        found = set(ops)
        for op in self.ops:
            if not found.isdisjoint(self.direct[op]):
                found.add(op)
        return found

    def in_order(self, ops: Collection[Operation]) -> list[Operation]:
        return [op for op in self.ops if op in ops]


def _resource(op: Operation) -> object:
    """Ops on the same resource keep their order. A release is ordered by its slot alone."""
    if isinstance(op, pipe.AnyPutOp | pipe.GetOp):
        return op.operands[0]
    return "memory" if has_effect(op) and not isinstance(op, pipe.ReleaseOp) else None


def channel_of(slot: SSAValue) -> SSAValue:
    while join := join_of(slot):
        slot = join.sources[0]
    assert isinstance(slot.owner, pipe.GetOp)
    return slot.owner.channel


def issue(b: Builder, dot: tile.DotOp) -> hw.MmaOp:
    """Replace a matmul by its issue. Its users see a future until `wait` is called."""
    future = FutureType(tensor(element_of(dot.result), shape_of(dot.result)))
    mma = b.create(hw.MmaOp, *dot.operands, types=[future], blocks=(), **dot.properties)
    mma.location, mma.result.name_hint = dot.location, dot.result.name_hint
    replace(dot, mma.results)
    return mma


def wait(b: Builder, futures: Sequence[SSAValue], pending: int) -> None:
    """Wait for the futures, and give their tiles to every user but a matmul that has already been chained to one."""
    mmas = [future.owner for future in futures if isinstance(future.owner, hw.MmaOp)]
    finished = [future for future in futures if not any(mma.accumulator is future for mma in mmas)]
    uses = {use for future in finished for use in future.uses}
    types = [tensor(element_of(future), shape_of(future)) for future in finished]
    # Triton's wait cannot hold 8-bit operands. ptxas guards their registers all the same.
    kept = list(dict.fromkeys(mma.a for mma in mmas if is_tile(mma.a) and not is_fp8(mma.a)))
    op = b.create(hw.MmaWaitOp, *finished, *kept, types=[*types, *(value.type for value in kept)], pending=pending)
    op.location = defining_op(finished[0]).location
    for future, result in zip(finished, op.results, strict=False):
        result.name_hint = future.name_hint
        future.replace_uses_with_if(result, uses.__contains__)


def issue_alone(dot: tile.DotOp) -> None:
    """Issue a matmul where it stands, and wait for it once the arithmetic that follows needs it."""
    mma = issue(Builder.before(dot), dot)
    blocked, following, anchor = {mma.result}, mma.next_op, None
    while following is not None and not isinstance(following, tile.DotOp):
        op, following = following, following.next_op
        if isinstance(op, pipe.ReleaseOp):
            independent = op.slot not in mma.operands
        elif is_pure(op):
            independent = blocked.isdisjoint(op.operands)
        else:
            following = op
            break
        if not independent:
            blocked.update(op.results)
            anchor = anchor or op
        elif anchor is not None:
            Builder.before(anchor).insert(op)
    assert mma.parent is not None
    wait(Builder(mma.parent, anchor or following, mma.location), [mma.result], pending=0)


def is_slot(value: SSAValue) -> bool:
    return isinstance(value.type, SlotType)
