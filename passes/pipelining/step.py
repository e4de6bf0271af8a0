"""One step of a loop, as a graph of the products that a role's matmuls compute."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from attncc.dialects import attn, pipe, tile
from attncc.dialects.control import defined_in, defining_op, find, inputs_of, terminator, users, variables_of
from attncc.dialects.types import element_bytes, shape_of
from attncc.passes.analysis.dependences import Dependences
from attncc.passes.analysis.match import operands, per_row
from attncc.passes.analysis.slices import first_effect, is_pure


@dataclass(eq=False)
class Product:
    """Matmuls that add straight to one another's result, and so are issued back to back."""

    ops: list[Operation]
    """The ops of the loop's body that are, or hold, the matmuls."""
    chain: tuple[int, ...] = ()
    """Products of different chains go to different consumers, or to different work of one, and so can take turns."""
    needs: list["Product"] = field(default_factory=list)
    """The products of the same step that must have finished before this one can start."""

    @property
    def matmuls(self) -> list[tile.PlannedOp]:
        return [matmul for op in self.ops for matmul in find(op, tile.PlannedOp)]

    @property
    def is_sent(self) -> bool:
        """Whether it goes from a consumer's registers to memory by itself, which can be done under other matmuls."""
        value = self.ops[-1].results[0] if isinstance(self.ops[-1], tile.DotOp) else None
        while value is not None and (use := value.get_unique_use()) and is_pure(use.operation):
            value = None if isinstance(use.operation, tile.DotOp) else use.operation.results[0]
        ends = users(value) if value is not None else []
        return len(ends) == 1 and isinstance(ends[0], pipe.PutOp) and _is_for_epilogue(ends[0])


def _is_for_epilogue(put: pipe.PutOp) -> bool:
    return not pipe.declaration(put.channel).is_read_by_consumer


def _can_add_in_flight(dot: tile.DotOp) -> bool:
    """Whether a matmul need not wait for the one that it adds to. Their instructions must have the same depth."""
    earlier = defining_op(dot.accumulator)
    return dot.accumulator.has_one_use() and element_bytes(earlier.operands[0]) == element_bytes(dot.a)


def ops_of(products: Iterable[Product]) -> list[Operation]:
    return [op for product in products for op in product.ops]


def is_exchange(op: Operation) -> bool:
    """Whether an op puts or gets a tile that the consumers make between them."""
    return isinstance(op, pipe.PutOp | pipe.GetOp) and pipe.declaration(op.channel).parts > 1


def hands_on(op: Operation) -> bool:
    """Whether a leader puts a tile for its follower."""
    return isinstance(op, pipe.PutOp) and pipe.declaration(op.channel).is_handed_on


def step_of(loop: scf.ForOp) -> "Step":
    return TensorMemoryStep(loop) if find(loop, pipe.MultiplyOp) else Step(loop)


class Step:
    """A step whose products come to the role's own registers, so that the dataflow shows what each needs.

    It is the loop's body, or else ops that have been `peeled` off it.
    """

    def __init__(self, loop: scf.ForOp, peeled: Sequence[Operation] = ()):
        self.loop, self.graph = loop, Dependences((peeled and loop.parent) or loop.body.block, peeled)
        self.products = self._find_products()

    def _find_products(self) -> list[Product]:
        products: list[Product] = []
        for dot in (op for op in self.graph.ops if isinstance(op, tile.DotOp)):
            started = [x for x in products if x.ops[-1] is dot.accumulator.owner and _can_add_in_flight(dot)]
            products = [x for x in products if x not in started] + [Product([*ops_of(started), dot])]
        for product in products:
            before = self.graph.before(product.ops)
            product.needs = [other for other in products if other is not product and other.ops[-1] in before]
        return products

    def last_products(self, in_order: bool = False) -> list[Product]:
        """The products that the rest of the step can do without. With `in_order`, none that another is kept behind."""
        return [product for product in self.products if not any(product in other.needs for other in self.products)]

    def held_up_by(self, late: Collection[Product]) -> list[Product]:
        """The products that cannot start until the `late` ones of the step before have finished."""
        following = self.graph.after(ops_of(late))
        carried = {variable.argument for variable in variables_of(self.loop) if variable.yielded.owner in following}
        waiting = self.graph.after(op for op in self.graph.ops if not carried.isdisjoint(inputs_of(op)))
        return [product for product in self.products if product.ops[-1] in waiting]

    def kept_behind(self, product: Product) -> list[Product]:
        """The earlier products of the step that this one must not overtake, though it may not need them."""
        return []

    def delayed_with(self, late: Collection[Product]) -> set[Operation]:
        """The ops that are late if these products are: those that follow, and those that fetch for them alone."""
        graph, end = self.graph, terminator(self.loop.body.block)
        delayed = graph.after(ops_of(late))
        computed = graph.after(ops_of(product for product in self.products if product not in late))
        read = graph.after(op for op in graph.ops if isinstance(op, pipe.ReadOp))
        for op in reversed(graph.ops):
            takes_slot = isinstance(first_effect(op), pipe.GetOp | pipe.AnyPutOp) and not find(op, tile.PlannedOp)
            gives_to_others = hands_on(op) or (isinstance(op, pipe.PutOp) and is_exchange(op))
            if (takes_slot and not gives_to_others) or op in read - computed or self._is_cheaper_late(op):
                served = [x for x in graph.ops if op in graph.direct[x] and not is_closing(x)]
                is_carried = any(end in users(result) for result in op.results)
                if served and delayed.issuperset(served) and not is_carried:
                    delayed.add(op)
        return graph.after(delayed)

    def _is_cheaper_late(self, op: Operation) -> bool:
        """Whether an op multiplies a carried matrix, which then passes under the first matmuls of the next step.

        Or a vector that has other uses by a scalar, which then need not be carried twice.
        """
        factors = operands(per_row(op.results[0]), "mul") if op.results else ()
        if [len(shape_of(x)) for x in factors] == [1, 0]:
            return not factors[0].has_one_use()
        return any(x in self.loop.body.block.args and shape_of(x)[1:] > (attn.FOLDED_COLUMNS,) for x in factors)


def is_closing(op: Operation) -> bool:
    """Whether an op, or a branch around one, is done with a slot and hands it on."""
    return isinstance(first_effect(op), pipe.ReleaseOp | pipe.PublishOp)


class TensorMemoryStep(Step):
    """A step of the MMA role. Its products go to other roles, so the channels show what each needs."""

    def _find_products(self) -> list[Product]:
        products: list[Product] = []
        unpublished: dict[SSAValue, Product] = {}
        for op in self.graph.ops:
            for multiply in find(op, pipe.MultiplyOp)[:1]:
                target = pipe.declaration(multiply.target)
                chain = tuple(0 if number is None else number.value.data for number in (target.part, target.chain))
                latest = [product for product in products if product.chain == chain][-1:]
                if latest != [unpublished.get(multiply.target)] or _are_planned_apart(latest[0].matmuls[0], multiply):
                    products.append(Product([], chain))
                    unpublished[multiply.target] = products[-1]
                unpublished[multiply.target].ops.append(op)
            for publish in find(op, pipe.PublishOp):
                unpublished.pop(publish.channel, None)
        for index, product in enumerate(products):
            product.needs = [earlier for earlier in products[:index] if self._may_wait_for(product, earlier)]
        return products

    def _may_wait_for(self, product: Product, earlier: Product) -> bool:
        """Whether a role that a product waits for may itself be waiting for an earlier one.

        A consumer takes all the chains of its program in order, and the correction role those of both programs.
        """
        own, other = target_of(product), target_of(earlier)
        if own is other or other.kept:
            return own is other
        if other.is_read_by_consumer:
            return own.part == other.part and self._waits_for_consumer(product)
        return bool(own.kept)

    def _waits_for_consumer(self, product: Product) -> bool:
        """Whether an operand of the product, or the sum that it adds to, may wait for a consumer's work."""
        slots = [slot for matmul in product.matmuls for slot in matmul.operands[:2] if defined_in(slot, self.loop)]
        writers = [pipe.declaration(pipe.channel_of(slot)).writer for slot in slots]
        return bool(target_of(product).kept) or any(map(pipe.is_consumer, writers))

    def last_products(self, in_order: bool = False) -> list[Product]:
        last = super().last_products()
        overtaken = {other for product in self.products if product not in last for other in self.kept_behind(product)}
        return [product for product in last if product not in overtaken or (target_of(product).kept and not in_order)]

    def held_up_by(self, late: Collection[Product]) -> list[Product]:
        return [x for x in self.products if self._waits_for_consumer(x) or any(_is_freed_after(x, y) for y in late)]

    def kept_behind(self, product: Product) -> list[Product]:
        """Those of its chain, since a consumer takes them in that order, and their tiles may share columns."""
        return [other for other in self.products[: self.products.index(product)] if other.chain == product.chain]


def _are_planned_apart(first: tile.PlannedOp, second: tile.PlannedOp) -> bool:
    """Expanding a loop can bring two products of one sum side by side. Each must keep its own place in the plan."""
    return (first.batch, first.late) != (second.batch, second.late)


def target_of(product: Product) -> pipe.ChannelOp:
    return pipe.declaration(find(product.ops[0], pipe.MultiplyOp)[0].target)


def _is_freed_after(product: Product, other: Product) -> bool:
    """Whether the reader of a product frees its slot only once it has had another product of the same step."""
    own, awaited = target_of(product), target_of(other)
    if own.kept or awaited.kept:
        return False
    for role in filter(None, own.roles_with(pipe.GetOp)):
        has_waited = False
        for op in role.walk():
            has_waited |= isinstance(op, pipe.GetOp) and op.channel is awaited.result
            if has_waited and isinstance(op, pipe.ReleaseOp) and op.channel is own.result:
                return True
    return False


def goes_to_consumer(product: Product) -> bool:
    """Whether a consumer reads a product in tensor memory in every step."""
    return not target_of(product).kept and target_of(product).is_read_by_consumer
