from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from attncc.dialects import hw, tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import Loop, defining_op, find, inputs_of, replace, terminator
from attncc.dialects.syntax import to_attribute
from attncc.dialects.types import is_tile, shape_of, size_in_bytes
from attncc.passes.analysis.accumulators import accumulators
from attncc.passes.analysis.dependences import Dependencies
from attncc.passes.analysis.memory import Load, may_see_write
from attncc.passes.analysis.slices import first_effect, is_pure
from attncc.passes.base import DeclinedError, KernelPass
from attncc.passes.canonical.tidy import remove_dead_code

_HELD_BYTES = 128 * 128 * 4
"""What a consumer can keep in registers from one chain to the next, and still work on that."""


@dataclass
class _Chain:
    """Matmuls whose results the consumer reads, and those that wait for what it makes of them."""

    feeds: list[tile.DotOp]
    replies: list[tile.DotOp] = field(default_factory=list)
    pinned: list[SSAValue] = field(default_factory=list)
    """What only later chains need, but this one computes."""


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

    def run(self, kernel: tile.KernelOp) -> None:
        carried = {dot for found in accumulators(kernel) if found.carried and found.resident for dot in found.dots}
        loops = [loop for loop in find(kernel, scf.ForOp) if _is_plain(loop)]
        if not (loops := [loop for loop in loops if _chains(loop, carried)]):
            return
        for loop in loops:
            _split_branches(loop)
        remove_dead_code(kernel)
        steps = {loop: chains for loop in loops if (chains := _chains(loop, carried))}
        with self.unless_declined():
            for loop, chains in steps.items():
                if any(isinstance(op, Load) and may_see_write(op, kernel, self.overlapping) for op in loop.walk()):
                    raise DeclinedError(loop, "the loop may read what it writes, so its order is kept")
                if (held := _hold_least(loop, chains)) > _HELD_BYTES:
                    self.remark(chains[1].feeds[0], f"a second chain would keep {held} bytes in registers", False)
                    feeds = [dot for chain in chains for dot in chain.feeds]
                    chains[:] = [_Chain(feeds, [dot for chain in chains for dot in chain.replies])]
                for chain in chains:  # a result that leaves the loop may overwrite what the others have read
                    chain.replies.sort(key=lambda dot: dot not in carried)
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
    """A branch that gives several tiles, as one for two masks does, would tie each to what the others need."""
    for op in list(loop.body.block.ops):
        if isinstance(op, scf.IfOp) and sum(map(is_tile, op.results)) > 1 and not first_effect(op):
            replace(op, [Builder.before(op).insert(op.clone()).results[result.index] for result in op.results])


def _chains(loop: scf.ForOp, carried: set[tile.DotOp]) -> list[_Chain]:
    """A matmul that needs products which no earlier one needs starts a chain. Empty if none needs more than one."""
    graph, dots = Dependencies(loop.body.block), find(loop, tile.DotOp)
    needs = {dot: [other for other in dots if other is not dot and other in graph.before([dot])] for dot in dots}
    feeds = [dot for dot in dots if not needs[dot] and any(dot in needed for needed in needs.values())]
    replies = sorted((dot for dot in dots if needs[dot]), key=lambda dot: len(needs[dot]))
    layered = len(feeds) + len(replies) == len(dots) and all(set(needs[dot]) <= set(feeds) for dot in replies)
    if not layered or not replies or len(needs[replies[-1]]) < 2 or not carried.isdisjoint(feeds):
        return []
    chains: list[_Chain] = []
    for dot in replies:
        if fresh := [feed for feed in needs[dot] if not any(feed in chain.feeds for chain in chains)]:
            chains.append(_Chain(fresh))
        next(chain for chain in reversed(chains) if not set(chain.feeds).isdisjoint(needs[dot])).replies.append(dot)
    return chains


def _bytes(values: Iterable[SSAValue]) -> int:
    return sum(map(size_in_bytes, values))


def _hold_least(loop: scf.ForOp, chains: Sequence[_Chain]) -> int:
    """Settle what each chain leaves in registers for the later ones, and return the most bytes of that.

    A chain computes just what its matmuls need, unless it leaves less by also doing all else that it can.
    """
    graph, sizes = Dependencies(loop.body.block), [0]

    def left_by(done: set[Operation]) -> list[SSAValue]:
        used = dict.fromkeys(value for op in graph.ops if op not in done for value in inputs_of(op))
        return [value for value in used if is_tile(value) and defining_op(value) in done & following]

    for count, chain in enumerate(chains[:-1], 1):
        following = graph.after(dot for earlier in chains[:count] for dot in earlier.feeds)
        needed = graph.before(dot for earlier in chains[:count] for dot in earlier.replies)
        possible = following - graph.after(dot for later in chains[count:] for dot in later.feeds)
        lazy, eager = left_by(needed), left_by(needed | set(filter(is_pure, possible)))
        chain.pinned = eager if _bytes(eager) < _bytes(lazy) else []
        sizes.append(min(_bytes(lazy), _bytes(eager)))
    return max(sizes)


def _outline(chains: Sequence[_Chain]) -> tuple[object, ...]:
    return tuple(tuple((shape_of(dot.a), dot.result.type) for dot in (*x.feeds, *x.replies)) for x in chains)


def _sort(loop: scf.ForOp, chains: Sequence[_Chain]) -> None:
    block, placed = loop.body.block, set[Operation]()
    graph, b = Dependencies(block), Builder.before(terminator(block))

    def place(ops: set[Operation]) -> None:
        placed.update([b.insert(op) for op in graph.in_order(ops - placed)])

    for index, chain in enumerate(chains):
        for dot in chain.feeds:
            place(graph.before([dot]))
        place(graph.before(defining_op(dot.a) for dot in chain.replies))
        for value in chain.pinned:
            place(graph.before([defining_op(value)]))
            pin = named(b.value(hw.PinOp, value.type, value), value.name_hint)
            value.replace_uses_with_if(
                pin,
                lambda use, pin=pin: (
                    use.operation is not pin.owner and block.find_ancestor_op_in_block(use.operation) not in placed
                ),
            )
        for dot in chain.replies:
            place(graph.before([dot]))
        for dot in (*chain.feeds, *chain.replies):
            dot.properties["chain"] = to_attribute(index)
    place(set(graph.ops))
