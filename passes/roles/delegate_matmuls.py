"""Hand the matmuls, and the upkeep of their accumulators, to roles of their own, for `attn-assign-roles`.

An accumulator becomes a channel in tensor memory, and a flag that says whether a matmul has written it yet. One
that is rescaled goes to its keeper and back between matmuls. Any other stays with the MMA role until it is read.
A product that a loop only adds to memory passes the consumer by.
"""

import contextlib
import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence

from xdsl.dialects import scf
from xdsl.dialects.builtin import f32, i1
from xdsl.ir import Attribute, Operation, SSAValue

from attncc.dialects import attn, pipe, tile, tmem
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import (
    ancestors,
    defining_op,
    erase,
    find,
    ops_before,
    replace,
    users,
    variable_of,
    wrap_uses,
)
from attncc.dialects.internals import retype
from attncc.dialects.pipe import CONSUMER, CORRECTION, EPILOGUE, MMA
from attncc.dialects.syntax import to_attribute
from attncc.dialects.types import Shape, element_of, is_tile, shape_of, tensor
from attncc.passes.analysis.accumulators import Accumulator, accumulators, scaled
from attncc.passes.analysis.match import number
from attncc.passes.analysis.memory import Load, Write, adds, in_loop, may_overlap, synchronises
from attncc.passes.analysis.slices import dependents
from attncc.passes.rewriting.cutting import Piece, cut_columns
from attncc.passes.rewriting.workarounds import end_block
from attncc.passes.roles.owners import SITE, by, holding, new_channel, reads_ticket
from attncc.passes.roles.relays import Relays
from attncc.passes.roles.route_tiles import Router
from attncc.target import Target

_OPERAND_COLUMNS = 32
"""The depth of the last piece of a left operand."""

_KEEPER_COLUMNS = 32
"""An accumulator passes through its keeper's registers in pieces, so that the correction role needs few."""

Kept = tuple[SSAValue, SSAValue]
"""An accumulator's channel and flag."""

_Kind = tuple[Attribute, Hashable, Attribute | None]
"""What tiles must have in common to share a channel: their type, their purpose and their chain."""


def delegate_matmuls(router: Router, target: Target, interleave: bool) -> None:
    """Unless later passes may `interleave` them, products that have no room side by side take turns in a channel."""
    kernel = router.kernel
    for dot in (dot for found in accumulators(kernel) if not found.resident for dot in found.dots):
        router.remark(dot, "the sum of this matmul is also used on the way, so it is kept in registers", False)
        total, b = dot.accumulator, Builder.after(dot)
        dot.operands[2] = Builder.before(dot).constant(0, total.type)
        wrap_uses(dot.result, functools.partial(b.add, total))
    for channel in find(kernel, pipe.ChannelOp):
        _give_to_readers(channel)
    delegation = _Delegation(router)
    delegation.run()
    if not interleave and _columns_of_products(kernel) > target.tensor_columns:
        delegation.merge_channels()


def _columns_of_products(kernel: tile.KernelOp) -> int:
    return sum(map(tmem.columns_of, {op.target for op in find(kernel, pipe.MultiplyOp)}))


def _give_to_readers(channel: pipe.ChannelOp) -> None:
    """A tile goes to every role that uses any tile of its channel."""
    ops = [op for op in users(channel.result) if isinstance(op, pipe.GetOp | pipe.ReleaseOp)]
    uses = [user for op in ops for slot in op.results for user in users(slot)]
    is_read = any(isinstance(op, pipe.ReadOp) and op.result.first_use for op in uses)
    is_multiplied = any(isinstance(op, tile.DotOp) for op in uses)
    for op in ops if not any(map(reads_ticket, uses)) else ():
        by(op, *(role for role, uses_it in ((CONSUMER, is_read), (MMA, is_multiplied)) if uses_it))


def _widths(depth: int) -> list[int]:
    """A left operand is handed over in pieces, so that the matmul of one runs under the exponentials of the next.

    Nothing hides the matmul of the last, so that is short.
    """
    return [depth] if depth <= _OPERAND_COLUMNS else [depth // 2, *_widths(depth // 2)]


def _in_columns(dot: tile.DotOp) -> Attribute:
    """How a product lies in tensor memory. See `IssueOp.stacked`."""
    rows, columns = shape_of(dot.result)
    return tensor(f32, (2 * rows, columns // 2)) if dot.halved and rows < tmem.LANES else dot.result.type


def _unstacked(b: Builder, value: SSAValue, shape: Shape) -> SSAValue:
    if shape_of(value) == shape:
        return value
    return b.reshape(b.permute(b.reshape(value, (2, shape[0], shape[1] // 2)), (1, 0, 2)), shape)


def _flag(b: Builder, value: SSAValue) -> SSAValue:
    return value if variable_of(value) else b.constant(number(value) != 0, i1)


def _read(b: Builder, slot: SSAValue, column: int, width: int) -> SSAValue:
    type_ = tensor(element_of(slot), (shape_of(slot)[0], width))
    return named(b.value(pipe.ReadOp, type_, slot, column=column), slot.name_hint)


class _Delegation:
    def __init__(self, router: Router):
        self.router, self.kernel, self.relays = router, router.kernel, Relays(router.kernel, router.unmovable)
        self.sites: dict[SSAValue, int] = {}
        self.reusable: dict[_Kind, list[tuple[SSAValue, set[Operation | None]]]] = {}
        self.outputs: dict[object, SSAValue] = {}

    def run(self) -> None:
        steered, found = self.relays.relay_control(), accumulators(self.kernel)
        finals = [value for accumulator in found if accumulator.carried for value in accumulator.finals]
        epilogue = [] if steered else self._epilogue(finals)
        additions = {} if steered else {accumulator: self._addition(accumulator) for accumulator in found}
        left: dict[SSAValue, Kept] = {}
        for accumulator in found:
            if addition := additions.get(accumulator):
                self._finish(addition, self._delegate(accumulator, CORRECTION), at_once=True)
            else:
                left |= self._delegate(accumulator, CORRECTION if accumulator.carried and epilogue else CONSUMER)
        if epilogue:
            self._finish(epilogue, left, at_once=False)

    def merge_channels(self) -> None:
        """Leave one channel for each type of product that the consumer reads at once, and so before the next."""
        for (_, purpose, chain), ((first, _), *others) in self.reusable.items():
            for other, _ in others if purpose == CONSUMER and chain is None else ():
                text = "this product waits for the columns of another, since tensor memory has no room for all"
                self.router.remark(defining_op(other), text, True)
                replace(defining_op(other), [first])

    @contextlib.contextmanager
    def _site(self, b: Builder, value: SSAValue) -> Iterator[Builder]:
        """Mark what is built meanwhile as belonging with a value."""
        assert b.anchor is not None
        previous = b.anchor.prev_op
        yield b
        for op in itertools.takewhile(lambda op: op is not previous, ops_before(b.anchor)):
            op.attributes[SITE] = to_attribute(self.sites.setdefault(value, len(self.sites)))

    def _addition(self, accumulator: Accumulator) -> list[Operation]:
        """The ops by which a step adds a product to memory, if that is all that follows from it."""
        ops = [] if accumulator.variables or synchronises(self.kernel) else self._epilogue(accumulator.finals)
        return ops if all(in_loop(op) and (adds(op) or isinstance(op, tile.ElementwiseOp)) for op in ops) else []

    def _epilogue(self, finals: Sequence[SSAValue]) -> list[Operation]:
        """The ops that follow from the accumulators, if the correction role can do them a few columns at a time."""
        following, computed = dependents(finals), self.relays.computed
        ops = [op for op in self.kernel.walk() if not following.isdisjoint(op.operands)]
        if len({op.parent for op in (*ops, *map(defining_op, finals))}) != 1 or len(set(map(shape_of, finals))) != 1:
            return []
        others = [op for op in self.kernel.walk() if isinstance(op, Load | Write) and op not in ops]

        def suits(op: Operation) -> bool:
            if not isinstance(op, tile.StoreBoxOp):
                inputs = (x for x in op.operands if x in computed and x not in following)
                return isinstance(op, tile.ElementwiseOp) and all(shape_of(x)[1:] in ((), (1,)) for x in inputs)
            rivals = [other for other in others if not (adds(op) and adds(other))]
            ordered = bool(op.ordered) or any(may_overlap(op, other, self.router.overlapping) for other in rivals)
            return op.descriptor.owner is self.kernel.body.block and computed.isdisjoint(op.coordinates) and not ordered

        return ops if all(map(suits, ops)) else []

    def _channel(self, dot: tile.DotOp, like: Attribute, name: str | None, purpose: Hashable) -> SSAValue:
        """A channel for tiles that are used at once. Matmuls in different loops share one."""
        loop = next((op for op in ancestors(dot) if isinstance(op, scf.ForOp)), None)
        candidates = self.reusable.setdefault((like, purpose, dot.chain), [])
        if not any(loop not in loops for _, loops in candidates):
            made = new_channel(self.kernel, dot.location, like, name, tensor_memory=True, chain=dot.chain)
            candidates.append((made, set()))
        channel, loops = next(candidate for candidate in candidates if loop not in candidate[1])
        loops.add(loop)
        return channel

    def _delegate(self, accumulator: Accumulator, keeper: str) -> dict[SSAValue, Kept]:
        """Returns the final values that are left for the correction role to read."""
        first, rescaled = accumulator.dots[0], accumulator.rescaled
        purpose = first if len(accumulator.values) > 1 else keeper
        channel = self._channel(first, _in_columns(first), first.result.name_hint or "product", purpose)
        if accumulator.carried:
            pipe.declaration(channel).set_flags(kept=True)
        additions = [(dot, *scaled(dot)) for dot in accumulator.dots]
        for variable in accumulator.variables:
            variable.set_sources([_flag(Builder.before(op), op.operands[index]) for op, index in variable.ports])
            variable.retype(i1)
        for dot, total, factor in additions:
            self._multiply(dot, (channel, _flag(Builder.before(dot), total)), factor, keeper if rescaled else None)

        def open_unused(b: Builder) -> None:
            for cls in (pipe.AcquireOp, pipe.PublishOp) if rescaled else (pipe.AcquireOp,):
                by(b.create(cls, channel), MMA)

        left = {}
        for value in accumulator.finals:
            uses, dot = set(value.uses), value.owner
            b = Builder.before(dot) if isinstance(dot, tile.DotOp) else Builder.after_definition(value)
            with self._site(b, value):
                started = _flag(b, value)
                b.when(b.negate(started), open_unused)
                if not rescaled:
                    by(b.create(pipe.PublishOp, channel), MMA)
                if keeper == CORRECTION:
                    left[value] = channel, started
                    continue
                with holding(b, channel, keeper) as slot:
                    read = _unstacked(b, _read(b, slot, 0, shape_of(slot)[1]), shape_of(first.result))
            self.relays.computed.add(result := b.select(started, read, 0.0))
            value.replace_uses_with_if(named(result, value.name_hint), uses.__contains__)
        return left

    def _multiply(self, dot: tile.DotOp, kept: Kept, factor: SSAValue | None, keeper: str | None) -> None:
        channel, started = kept
        widths = [dot.depth] if dot.chain is not None else _widths(dot.depth)
        pieces = cut_columns(dot.a, widths) if is_tile(dot.a) else [dot.a]
        with self._site(Builder.before(dot), dot.result) as b:
            if keeper:
                self._rescale(b, kept, None if factor is None else self.relays.relay(b, factor, keeper), keeper)
            acquires = b.map("or", b.negate(started), keeper is not None)
            b.when(acquires, lambda b: by(b.create(pipe.AcquireOp, channel), MMA))
            for index, a in enumerate(pieces):
                with contextlib.ExitStack() as stack:
                    if index:
                        end_block(b)  # so that the last piece is handed over before this one is started
                    if is_tile(a):
                        b.create(pipe.PutOp, own := self._channel(dot, a.type, "operand", index), a)
                        a = stack.enter_context(holding(b, own, MMA))
                    adds, offset = b.map("or", started, index > 0), sum(widths[:index])
                    op = b.create(pipe.MultiplyOp, a, dot.b, channel, adds, types=(), blocks=(), offset=offset)
                    by(op, MMA).properties.update({k: v for k, v in dot.properties.items() if k != "chain"})
            if keeper:
                by(b.create(pipe.PublishOp, channel), MMA)

    def _rescale(self, b: Builder, kept: Kept, factor: SSAValue | None, keeper: str) -> None:
        """The trip through registers is made only if some row's factor is not 1."""
        channel, started = kept
        width, moved = min(shape_of(channel)[1], _KEEPER_COLUMNS), b.constant(False, i1)
        if factor is not None and is_tile(factor):  # all four warps must agree, since a store ends with a barrier
            change = b.map("abs", b.sub(factor, 1.0))
            moved = b.value(attn.AnyAboveOp, i1, change, b.constant(0.0, f32), together=True)
        elif factor is not None:
            moved = b.map("ne", factor, 1.0)

        def scale(b: Builder, slot: SSAValue) -> None:
            for column in range(0, shape_of(slot)[1], width):
                piece = b.mul(_read(b, slot, column, width), 1.0 if factor is None else factor)
                by(b.create(pipe.UpdateOp, slot, piece, column=column), keeper)

        def visit(b: Builder) -> None:
            with holding(b, channel, keeper) as slot:
                b.when(named(moved, "moved"), lambda b: scale(b, slot))

        b.when(started, visit)

    def _finish(self, ops: Sequence[Operation], finals: dict[SSAValue, Kept], at_once: bool) -> None:
        """The correction role computes the outputs piece by piece, and the epilogue role stores them.

        Columns that the next step waits for are all read `at_once`, and released before any piece is stored.
        """
        stores = [op for op in ops if isinstance(op, tile.StoreBoxOp)]
        ((rows, columns),) = {shape_of(channel) for channel, _ in finals.values()}
        width = min(columns, _KEEPER_COLUMNS)
        for value in (result for op in ops for result in op.results):  # a stacked product is only scaled
            retype(value, tensor(element_of(value), (rows, columns)))
        inputs = dict.fromkeys(x for op in ops for x in op.operands if x not in finals and x.owner not in ops)
        with self._site(Builder.before(stores[-1]), stores[-1].value) as b, contextlib.ExitStack() as stack:
            relayed = {x: self.relays.relay(b, x, CORRECTION) for x in inputs if x in self.relays.computed}
            slots = {x: stack.enter_context(holding(b, kept[0], CORRECTION)) for x, kept in finals.items()}
            reads: Iterable[dict[SSAValue, SSAValue]] = (
                {x: b.select(finals[x][1], _read(b, slot, column, width), 0.0) for x, slot in slots.items()}
                for column in range(0, columns, width)
            )
            if at_once:
                reads = list(reads)
                stack.close()
            for index, made in enumerate(reads):
                cut = Piece(index, width, ops.__contains__, made | relayed)
                for store in stores:
                    piece = cut.of(b, store.value)
                    if piece.type not in self.outputs:
                        self.outputs[piece.type] = new_channel(self.kernel, store.location, piece, "output")
                    by(b.create(pipe.PutOp, self.outputs[piece.type], piece), CORRECTION)
                    self._send(b, store, self.outputs[piece.type], index * width)
        for store in stores:
            erase(store)
        self.router.remark(stores[0], "the correction role finishes this, and the epilogue role stores it", True)

    def _send(self, b: Builder, store: tile.StoreBoxOp, channel: SSAValue, column: int) -> None:
        descriptor = self.kernel.with_box(store.descriptor, (*shape_of(store.descriptor)[:-1], shape_of(channel)[1]))
        (*outer, first), (rows, columns) = store.coordinates, tile.box_as_matrix(store.descriptor)
        with holding(b, channel, EPILOGUE) as slot:
            for part in (0, 1) if rows < shape_of(slot)[0] else (None,):
                start = b.add(first, column + (part or 0) * columns // 2)
                by(b.create(pipe.SendOp, slot, descriptor, *outer, start, kind=store.kind, part=part), EPILOGUE)
