"""When each product of a step is issued. Between passes, this is kept in the properties of `tile.PlannedOp`."""

import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.ir import Operation

from attncc.dialects import tile
from attncc.dialects.control import find, is_innermost, ops_after, ops_before, terminator
from attncc.dialects.syntax import source_line, to_properties
from attncc.passes.pipelining.step import Product, Step, step_of


@dataclass(frozen=True)
class Plan:
    step: Step
    batches: list[list[Product]]
    """The products in the order in which they are issued. No wait for a product comes within a batch."""
    late: Collection[Product] = ()
    """The products that are issued a step late, among those of the next step."""
    overhangs: bool = False
    """Whether the products are waited for only once those of the next step have been issued."""
    staggered: bool = False
    """Whether the last consumer issues on time what the others issue late. Peeled steps then keep to the plan too."""

    @classmethod
    def with_late(cls, step: Step, late: Collection[Product], level: int = 0, late_first: bool = False) -> "Plan":
        """Issue each product as soon as it can start, but the `late` ones no sooner than `level`.

        A product's level is the number of waits that come before it. Within a level the chains take turns, and within
        a chain the late products come last, unless `late_first` or they are sent to memory.
        """
        levels: dict[Product, int] = {}
        for product in (product for product in step.products if product in late):
            levels[product] = max([level, *(levels[other] + 1 for other in product.needs if other in late)])
        after_late, held_up = max(levels.values(), default=-1) + 1, step.held_up_by(late)
        for product in (product for product in step.products if product not in late):
            floors = [levels[other] + 1 for other in product.needs]
            floors += [levels[other] for other in step.kept_behind(product) if other not in late]
            levels[product] = max([after_late if product in held_up else 0, *floors])

        def batch(product: Product) -> tuple[object, ...]:
            return levels[product], product.chain, late_first and product not in late

        return cls(step, _in_batches(step, batch, late), late)

    @classmethod
    def one_by_one(cls, step: Step) -> "Plan":
        """Nothing is late, and a product does not wait for one that needs more, whose vector work it then hides."""

        def needs(product: Product) -> int:
            return len(product.needs)

        levels = (itertools.groupby(sorted(level, key=needs), needs) for level in cls.with_late(step, late=()).batches)
        return cls(step, [list(batch) for level in levels for _, batch in level])

    @property
    def order(self) -> list[Product]:
        return [product for batch in self.batches for product in batch]

    def write(self) -> None:
        for number, batch in enumerate(self.batches):
            for product in batch:
                flags = {"late": product in self.late, "overhangs": self.overhangs, "staggered": self.staggered}
                properties = to_properties({"batch": number, **flags})
                for matmul in product.matmuls:
                    matmul.properties.update(properties)

    @classmethod
    def read(cls, loop: scf.ForOp) -> "Plan | None":
        """The plan of a loop, if it is the innermost around planned matmuls."""
        matmuls = find(loop, tile.PlannedOp)
        if not matmuls or not is_innermost(loop) or any(matmul.batch is None for matmul in matmuls):
            return None
        return cls._of(step_of(loop))

    @classmethod
    def _of(cls, step: Step) -> "Plan":
        def batch(product: Product) -> tuple[int, ...]:
            return (max(matmul.batch.value.data for matmul in product.matmuls if matmul.batch is not None),)

        late, first = [product for product in step.products if product.matmuls[0].late], step.products[0].matmuls[0]
        return cls(step, _in_batches(step, batch, late), late, bool(first.overhangs), bool(first.staggered))

    def peeled(self) -> list["Peeled"]:
        """What comes before and after an expanded loop, if that keeps to its plan."""
        loop = self.step.loop
        if not (self.staggered and self.late) or loop.parent is None:
            return []

        def plan_of(ops: list[Operation]) -> Plan | None:
            return self._of(Step(loop, ops)) if any(isinstance(op, tile.DotOp) for op in ops) else None

        first = Peeled(plan_of(list(ops_before(loop))[::-1]), len(self.batches), loop)
        return [first, Peeled(plan_of(list(ops_after(loop))[:-1]), 1, terminator(loop.parent))]

    def __str__(self) -> str:
        def spelt(product: Product) -> str:
            where = source_line(product.matmuls[-1])
            return (f"line {where.line}" if where else "a matmul") + " of the step before" * (product in self.late)

        return ", then ".join(f"[{', '.join(map(spelt, batch))}]" for batch in self.batches)


class Peeled(NamedTuple):
    """The early part of a loop's first step, or the late part of its last."""

    plan: Plan | None
    turns: int
    """How many the other consumers expect. The plan has fewer batches if a product has turned out to be unused."""
    end: Operation
    """The op that follows."""


def _in_batches(
    step: Step, batch: Callable[[Product], tuple[object, ...]], late: Collection[Product]
) -> list[list[Product]]:
    order = sorted(step.products, key=lambda product: (batch(product), not product.is_sent, product in late))
    return [list(products) for _, products in itertools.groupby(order, batch)]
