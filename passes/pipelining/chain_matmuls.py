from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import Loop, defining_op, find, inputs_of, replace
from attncc.dialects.syntax import to_attribute
from attncc.dialects.types import is_tile, shape_of
from attncc.passes.analysis import pressure
from attncc.passes.analysis.accumulators import accumulators
from attncc.passes.analysis.dependences import Dependences, Reordering
from attncc.passes.analysis.memory import Load, may_see_write
from attncc.passes.analysis.slices import first_effect, is_pure
from attncc.passes.base import DeclinedError, KernelPass
from attncc.passes.canonical.tidy import remove_dead_code
from attncc.passes.pipelining.step import Product, Step, ops_of
from attncc.passes.rewriting.workarounds import pin
from attncc.target import target_named

_WORKING = 96
"""The registers in which a consumer works on a chain, a few columns at a time."""


@dataclass
class _Chain:
    feeds: list[Product]
    """The products that the consumer reads."""
    replies: list[Product] = field(default_factory=list)
    """Those that wait for what it makes of them."""
    pinned: list[SSAValue] = field(default_factory=list)
    """What only later chains need, but this one computes."""

    @property
    def dots(self) -> list[Operation]:
        return ops_of([*self.feeds, *self.replies])


@dataclass(frozen=True)
class ChainMatmulsPass(KernelPass):
    """Sort the matmuls of a step that combines several products into chains, which later passes let take turns.

    Before:  s = k @ q;  dp = v @ do              After:  s = k @ q;    p = f(s);       dv += p @ do    (chain 0)
             p = f(s);  ds = g(p, dp)                     dp = v @ do;  ds = g(p, dp);  dk += ds @ q    (chain 1)
             dq = ds.T @ k;  dk += ds @ q                               dq = ds.T @ k                   (chain 1)
             dv += p @ do

    The tensor cores work on one chain while the consumer works on the other. A chain keeps its order, so its tiles
    may share columns of tensor memory. If too much would stay in registers between chains, there is only one. The
    numbers do not change.
    """

    name = "attn-chain-matmuls"
    overlapping: tuple[int, ...] = ()
    arch: str = "sm100"

    def run(self, kernel: tile.KernelOp) -> None:
        carried = {dot for found in accumulators(kernel) if found.carried and found.resident for dot in found.dots}
        loops = [loop for loop in find(kernel, scf.ForOp) if _is_plain(loop)]
        if not (loops := [loop for loop in loops if _chains(loop, carried)]):
            return
        for loop in loops:
            _split_branches(loop)
        remove_dead_code(kernel)
        steps = {loop: chains for loop in loops if (chains := _chains(loop, carried))}
        room = pressure.room_for_tiles(target_named(self.arch), pressure.WARPGROUP)
        with self.unless_declined():
            for loop, chains in steps.items():
                if any(isinstance(op, Load) and may_see_write(op, kernel, self.overlapping) for op in loop.walk()):
                    raise DeclinedError(loop, "the loop may read what it writes, so its order is kept")
                if (held := _hold_least(loop, chains)) > room - _WORKING:
                    self.remark(chains[1].dots[0], f"a second chain would keep {held} registers of each thread", False)
                    feeds = [product for chain in chains for product in chain.feeds]
                    chains[:] = [_Chain(feeds, [product for chain in chains for product in chain.replies])]
                for chain in chains:  # a result that leaves the loop may overwrite what the others have read
                    chain.replies.sort(key=lambda product: carried.isdisjoint(product.ops))
            if len(set(map(_outline, steps.values()))) > 1:
                raise DeclinedError(list(steps)[-1], "the loops have unlike matmuls, which cannot share columns")
            for loop, chains in steps.items():
                _sort(loop, chains)
                self.remark(loop, f"the matmuls of a step make {len(chains)} chain(s)")


def _is_plain(loop: scf.ForOp) -> bool:
    """Whether each step runs each of the loop's matmuls once."""
    nested = any(isinstance(op, Loop) for op in loop.body.walk())
    return not nested and all(dot.parent is loop.body.block for dot in find(loop, tile.DotOp))


def _split_branches(loop: scf.ForOp) -> None:
    """Give each tile of a branch, as of one for two masks, a branch of its own, so that none waits for the others."""
    for op in list(loop.body.block.ops):
        if isinstance(op, scf.IfOp) and sum(map(is_tile, op.results)) > 1 and not first_effect(op):
            replace(op, [Builder.before(op).insert(op.clone()).results[result.index] for result in op.results])


def _chains(loop: scf.ForOp, carried: Collection[Operation]) -> list[_Chain]:
    """Sort a step whose products are all feeds or replies. A reply that needs feeds that no other did starts a chain.

    There are no chains unless some reply needs several feeds.
    """
    step = Step(loop)
    replies = sorted((product for product in step.products if product.needs), key=lambda product: len(product.needs))
    feeds = {feed for reply in replies for feed in reply.needs}
    if feeds != set(step.products) - set(replies) or any(dot in carried for dot in ops_of(feeds)):
        return []
    chains: list[_Chain] = []
    for reply in replies if any(len(reply.needs) > 1 for reply in replies) else ():
        if fresh := [feed for feed in reply.needs if not any(feed in chain.feeds for chain in chains)]:
            chains.append(_Chain(fresh))
        next(chain for chain in reversed(chains) if not set(chain.feeds).isdisjoint(reply.needs)).replies.append(reply)
    return chains


def _hold_least(loop: scf.ForOp, chains: Sequence[_Chain]) -> int:
    """Settle what each chain leaves in registers for the later ones, and return the most registers that this takes.

    A chain computes just what its matmuls need, unless it leaves less by also doing all else that it can.
    """
    graph, most = Dependences(loop.body.block), 0
    used = [value for op in graph.ops for value in inputs_of(op)]
    for count, chain in enumerate(chains[:-1], 1):
        following = graph.after(dot for earlier in chains[:count] for dot in ops_of(earlier.feeds))
        needed = graph.before(dot for earlier in chains[:count] for dot in earlier.dots)
        possible = following - graph.after(dot for later in chains[count:] for dot in ops_of(later.feeds))
        lazy, eager = (
            pressure.still_needed((x for x in used if x.owner in done & following), done, loop.body.block)
            for done in (needed, needed | set(filter(is_pure, possible)))
        )
        least = min(lazy, eager, key=pressure.registers_for)
        chain.pinned = eager if least is eager else []
        most = max(most, pressure.registers_for(least))
    return most


def _outline(chains: Sequence[_Chain]) -> tuple[object, ...]:
    return tuple(tuple((shape_of(dot.operands[0]), dot.results[0].type) for dot in chain.dots) for chain in chains)


def _sort(loop: scf.ForOp, chains: Sequence[_Chain]) -> None:
    block = loop.body.block
    order = Reordering(block)
    for index, chain in enumerate(chains):
        for dot in ops_of(chain.feeds):
            order.place([dot])
        order.place(defining_op(dot.operands[0]) for dot in ops_of(chain.replies))
        for value in chain.pinned:
            order.place([defining_op(value)])
            pin(order.b, value, lambda user: block.find_ancestor_op_in_block(user) not in order.placed)
        for dot in ops_of(chain.replies):
            order.place([dot])
        for dot in chain.dots:
            dot.properties["chain"] = to_attribute(index)
    order.place(order.ops)
