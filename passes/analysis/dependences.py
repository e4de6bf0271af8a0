"""Which ops of a block must come before which, and a way to reorder them within that."""

from collections.abc import Collection, Iterable, Sequence

from xdsl.ir import Block, Operation

from attncc.dialects import pipe
from attncc.dialects.builder import Builder
from attncc.dialects.control import defining_op, find, inputs_of, terminator, users
from attncc.passes.analysis.slices import has_effect


class Dependences:
    """Which ops of a block must come before which: by data, by slots and channels, and by order in memory.

    A `stretch` of consecutive ops may stand for the block.
    """

    def __init__(self, block: Block, stretch: Sequence[Operation] = ()):
        self.block, self.ops = block, list(stretch) or list(block.ops)[:-1]
        self.direct: dict[Operation, set[Operation]] = {}
        last: dict[object, Operation] = {}
        for op in self.ops:
            before = {defining_op(value) for value in inputs_of(op)}
            for release in find(op, pipe.ReleaseOp):
                before.update(filter(None, map(block.find_ancestor_op_in_block, users(release.slot))))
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
    """What an op acts on. Ops on the same resource keep their order, and a release is ordered by its slot alone."""
    if isinstance(op, pipe.AnyPutOp | pipe.GetOp | pipe.PublishOp):
        return op.channel
    if isinstance(op, pipe.MultiplyOp):
        return op.target
    return "memory" if has_effect(op) and not isinstance(op, pipe.ReleaseOp) else None


class Reordering(Dependences):
    """Gives a block a new order, by moving its ops to the end one after another. All must be placed in the end."""

    def __init__(self, block: Block, stretch: Sequence[Operation] = ()):
        super().__init__(block, stretch)
        self.b = Builder.after(stretch[-1]) if stretch else Builder.before(terminator(block))
        self.placed: set[Operation] = set()

    def place(self, ops: Iterable[Operation]) -> None:
        """Place these ops next, after whatever they need that has not been placed."""
        for op in self.in_order(self.before(ops)):
            if op not in self.placed:
                self._place_one(op)

    def _place_one(self, op: Operation) -> None:
        self.placed.add(self.b.insert(op))
