from collections.abc import Collection, Iterable
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import Operation

from attncc.dialects import pipe, tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import Loop, ancestors, defined_in, find, terminator, users
from attncc.dialects.pipe import channel_of
from attncc.dialects.syntax import to_attribute
from attncc.dialects.tmem import columns_of
from attncc.dialects.types import ChannelType, is_slot
from attncc.passes.analysis.recurrence import counts_from_zero
from attncc.passes.analysis.slices import first_effect
from attncc.passes.base import DeclinedError, KernelPass
from attncc.passes.rewriting.rotate import rotate
from attncc.target import target_named

Channels = set[pipe.ChannelOp]


@dataclass(frozen=True)
class OrderMatmulsPass(KernelPass):
    """Rotate the MMA role's loops, so that the tensor cores have work while a consumer takes its softmax.

    Before:  for j: s0 = q0 @ k[j];  s1 = q1 @ k[j]       After:  for j: o0 += p0 @ v[j - 1];  s0 = q0 @ k[j]
                    o0 += p0 @ v[j]; o1 += p1 @ v[j]                     o1 += p1 @ v[j - 1];  s1 = q1 @ k[j]

    Each program keeps its own order, so its weights may overwrite its scores. If tensor memory has room for both,
    the scores go `ahead` of the previous step's last matmuls instead. The chains of one program take turns in the
    same way. The numbers do not change.
    """

    name = "attn-order-matmuls"
    arch: str = "sm100"

    def run(self, kernel: tile.KernelOp) -> None:
        channels = [channel for channel in find(kernel, pipe.ChannelOp) if channel.tensor_memory]
        ahead = sum(columns_of(channel.result) for channel in channels) <= target_named(self.arch).tensor_columns
        for role in self.roles(kernel):
            for loop in find(role, scf.ForOp):
                if find(loop, pipe.MultiplyOp) and not any(isinstance(op, Loop) for op in loop.body.walk()):
                    with self.unless_declined():
                        self._rotate_chains(loop, ahead) if _has_chains(loop) else self._rotate(loop, ahead)

    def _rotate_chains(self, loop: scf.ForOp, ahead: bool) -> None:
        ops, matmuls = [op for op in loop.body.block.ops if first_effect(op)], find(loop, pipe.MultiplyOp)
        replies = [op for op in matmuls if not all(map(_is_independent, _channels([op], loop)))]
        _check_rotatable(loop, matmuls[0], ahead or len(set(map(_chain, matmuls))) > 1)
        self.remark(replies[-1], "this matmul is issued a step late, and the chains take turns")

        def turn(matmul: pipe.MultiplyOp) -> tuple[int, bool]:
            return _chain(matmul), (matmul in replies) == ahead

        def served(op: Operation) -> pipe.MultiplyOp:
            """A slot is got for the first matmul that is issued on it, and released after the last."""
            own = [matmul for matmul in matmuls if op is matmul or _channels([op]) & _channels([matmul], loop)]
            own = sorted(own or matmuls, key=lambda matmul: (matmul in replies, turn(matmul)))
            return op if isinstance(op, pipe.MultiplyOp) else own[-isinstance(op, pipe.ReleaseOp)]

        order = sorted(ops, key=lambda op: (turn(served(op)), matmuls.index(served(op))))
        late = [op for op in ops if served(op) in replies]
        for release in (op for op in late if isinstance(op, pipe.ReleaseOp)):
            channel, earlier = pipe.declaration(release.channel), order[: order.index(release)]
            if _is_put_before(channel, _channels(op for op in earlier if op not in late)):
                channel.properties["held"] = to_attribute(2)
        for matmul in matmuls:
            if ahead and matmul not in replies:
                pipe.declaration(matmul.target).set_flag("ahead")

        rotated = rotate(loop, late)
        body = rotated.loop.body.block
        copies = dict(zip([*late, *(op for op in ops if op not in late)], filter(first_effect, body.ops), strict=True))
        for op in order:
            Builder.before(terminator(body)).insert(copies[op])

    def _rotate(self, loop: scf.ForOp, ahead: bool) -> None:
        ops = [op for op in loop.body.block.ops if first_effect(op)]
        early, last = [op for op in ops if find(op, pipe.MultiplyOp)], []
        while early and all(pipe.declaration(op.target).kept for op in find(early[-1], pipe.MultiplyOp)):
            last.append(early.pop())
        if not early:
            return  # a loop that only accumulates is never waited for
        leading = []
        for op in early:
            if not all(_is_independent(channel) for channel in _channels([op], loop)):
                break
            leading.append(op)
        delayed, first = _channels(last, loop), _channels(leading, loop)
        _check_rotatable(loop, early[0], ahead or not first or any(channel.part is not None for channel in first))
        if not last or not leading or not delayed.isdisjoint(_channels(early, loop)):
            raise DeclinedError(early[0], "no matmul of a step can start before those of the previous step")
        self.remark(
            last[-1], "this matmul is issued a step late, " + ("after" if ahead else "before") + " the next scores"
        )

        for channel in delayed:
            if _is_put_before(channel, first):
                channel.properties["held"] = to_attribute(2)
        for channel in first:
            if ahead and channel.tensor_memory:
                channel.set_flag("ahead")
        stop = ops.index(early[len(leading)]) if len(leading) < len(early) else len(ops)
        hoisted = [index for index, op in enumerate(ops[:stop]) if _channels([op], loop) <= first]
        late = [op for op in ops if (own := _channels([op], loop)) and own <= delayed]
        positions = [index for index, op in enumerate(ops) if op not in late]

        rotated = rotate(loop, late)
        body = rotated.loop.body.block
        following = [op for op in body.ops if first_effect(op) and op not in rotated.late]
        heads = [op for op, index in zip(following, positions, strict=True) if index in hoisted]
        tails = list(filter(first_effect, rotated.late))
        order = sorted(heads + tails if ahead else tails + heads, key=_part)
        for op in [*order, *(op for op in following if op not in heads)]:
            Builder.before(terminator(body)).insert(op)


def _check_rotatable(loop: scf.ForOp, first: Operation, has_room: bool) -> None:
    if not counts_from_zero(loop):
        raise DeclinedError(loop, "the loop does not count from 0 in steps of 1")
    if find(loop, pipe.ReadOp):
        raise DeclinedError(first, "the course of a step depends on a consumer's results")
    if not has_room:
        raise DeclinedError(first, "tensor memory has no room for the next scores beside the weights")


def _has_chains(loop: scf.ForOp) -> bool:
    """Whether the loop runs the chains of a single program."""
    targets = [pipe.declaration(op.target) for op in find(loop, pipe.MultiplyOp)]
    return all(target.part is None for target in targets) and any(not x.kept and x.chain is not None for x in targets)


def _chain(matmul: pipe.MultiplyOp) -> int:
    chain = pipe.declaration(matmul.target).chain
    return 0 if chain is None else chain.value.data


def _channels(ops: Iterable[Operation], loop: Operation | None = None) -> Channels:
    """The channels that the ops touch, themselves or through a slot that the loop has got."""
    found = set()
    for value in (value for op in ops for inner in op.walk() for value in inner.operands):
        if isinstance(value.type, ChannelType):
            found.add(pipe.declaration(value))
        elif loop and is_slot(value) and defined_in(value, loop) and not isinstance(value.owner, pipe.VacantOp):
            found.add(pipe.declaration(channel_of(value)))
    return found


def _is_independent(channel: pipe.ChannelOp) -> bool:
    """Whether a matmul can use the channel without waiting for this step's work by a consumer."""
    return not channel.kept and channel.writer.kind.data in (pipe.PRODUCER, pipe.MMA)


def _is_put_before(channel: pipe.ChannelOp, others: Collection[pipe.ChannelOp]) -> bool:
    """Whether the producer would wait for this channel's slot, which is released late, before it loads the others."""
    if channel.writer.kind.data != pipe.PRODUCER:
        return False
    for put in (op for op in users(channel.result) if isinstance(op, pipe.AnyPutOp)):
        puts = find(next((op for op in ancestors(put) if isinstance(op, Loop)), put), pipe.AnyPutOp)
        if any(op.channel.owner in others for op in puts[puts.index(put) :]):
            return True
    return False


def _part(op: Operation) -> int:
    """What the programs share is got for the first, and released after the second."""
    parts = [channel.part.value.data for channel in _channels([op]) if channel.part is not None]
    return parts[0] if parts else int(isinstance(op, pipe.ReleaseOp))
