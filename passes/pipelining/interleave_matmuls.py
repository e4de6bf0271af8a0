from collections.abc import Collection, Sequence
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import Attribute, Operation, SSAValue

from attncc.dialects import hw, pipe, tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import Loop, defining_op, find, inputs_of, terminator, users, variables_of
from attncc.dialects.pipe import channel_of
from attncc.dialects.syntax import to_attribute
from attncc.dialects.types import FutureType, element_bytes, is_float, is_fp8, is_slot, is_tile, shape_of, size_in_bytes
from attncc.passes.analysis.dependences import Dependencies
from attncc.passes.analysis.match import kind_of, operands
from attncc.passes.analysis.memory import Write, may_overlap
from attncc.passes.analysis.recurrence import counts_from_zero
from attncc.passes.analysis.slices import dependents, has_effect
from attncc.passes.base import DeclinedError, KernelPass
from attncc.passes.canonical.tidy import tidy
from attncc.passes.pipelining.issue import issue, issue_alone, wait
from attncc.passes.pipelining.overlap_step import overlap_step
from attncc.passes.rewriting.rotate import Rotated, rotate

_TILE_REGISTERS = 216
"""The most that a consumer can spare for tiles."""


@dataclass(frozen=True)
class InterleaveMatmulsPass(KernelPass):
    """Make the matmuls asynchronous, and rotate each loop so that its vector work runs under them.

    Before:  for j: s = q @ k[j]            After:  for j: await turn
                    p = softmax(s)                         issue s = q @ k[j];  issue acc += p @ v[j - 1]
                    acc += p @ v[j]                        give turn
                                                           wait for s;  next p = softmax(s);  wait for acc

    The matmuls that use other matmuls' results, and feed none, are delayed by a step. With `ping_pong`, two
    consumers take turns to issue, so one's softmax also runs under the other's matmuls. The producer's loop is
    rotated to match. A loop that only accumulates keeps one step in flight. The numbers do not change.

    Where registers have no room for two steps, or the consumers hand each other a tile, as in a backward pass:

    Before:  for j: s, dp = ...             After:  for j: issue s and dp;  wait for s;  p = ...;  wait for dp
                    put ds;  dv += ...; dk += ...          put ds[j];  get ds[j - 1]
                    get ds;  put dq = ...                  issue dv, dk and dq[j - 1];  wait for each;  put dq
    """

    name = "attn-interleave-matmuls"
    rotate: bool = True
    ping_pong: bool = True
    overlapping: tuple[int, ...] = ()

    def run(self, kernel: tile.KernelOp) -> None:
        *others, producer = self.roles(kernel)
        consumers = list(filter(pipe.is_consumer, others))
        delayed: dict[Attribute, set[SSAValue]] = {}
        for index, role in enumerate(consumers):
            turn = index if self.ping_pong and len(consumers) == 2 else None
            for loop in find(role, scf.ForOp) if self.rotate else ():
                if any(isinstance(op, tile.DotOp) for op in loop.body.block.ops):
                    with self.unless_declined():
                        delayed.setdefault(loop.attributes[pipe.LOOP_ID], set()).update(self._pipeline(loop, turn))
            if find(role, hw.AwaitTurnOp):
                _open_and_close_turns(role, index)
        for loop in find(producer, scf.ForOp):
            channels = delayed.get(loop.attributes.pop(pipe.LOOP_ID), ())
            if late := [op for op in loop.body.block.ops if isinstance(op, pipe.AnyPutOp) and op.channel in channels]:
                rotated = rotate(loop, late)
                for op in rotated.late:  # the early tiles' slots come free first
                    if isinstance(op, pipe.AnyPutOp):
                        Builder.before(terminator(rotated.loop.body.block)).insert(op)
        for loop in find(kernel, scf.ForOp):
            loop.attributes.pop(pipe.LOOP_ID, None)
        tidy(kernel)
        for dot in find(kernel, tile.DotOp):
            issue_alone(dot)

    def _pipeline(self, loop: scf.ForOp, turn: int | None) -> set[SSAValue]:
        """Rewrite a consumer's loop, and return the channels that it now reads a step later."""
        graph = Dependencies(loop.body.block)
        dots = [op for op in graph.ops if isinstance(op, tile.DotOp)]
        for op in graph.ops:
            if any(isinstance(inner, tile.DotOp | pipe.GetOp | Loop) for inner in op.walk() if op.regions):
                raise DeclinedError(op, "the loop holds another loop, or a branch that loads or multiplies")
        if halves := [dot for dot in dots if is_fp8(dot.a) and dot.part is not None]:
            raise DeclinedError(halves[0], "there are registers for only a part of this product at a time")
        if not counts_from_zero(loop):
            raise DeclinedError(loop, "the loop does not count from 0 in steps of 1")
        if all(_only_accumulates(loop, dot) for dot in dots):
            self.remark(dots[0], "each step's matmuls run while the next step's are issued")
            _stream(loop, dots)
            return set()
        _check_steps_independent(loop, self.overlapping)
        handed = [op for op in graph.ops if isinstance(op, pipe.GetOp) and pipe.declaration(op.channel).parts > 1]
        turns = "" if turn is None else ", and the consumers take turns"
        if handed or _registers_to_overlap(graph, dots) > _TILE_REGISTERS:
            self.remark(dots[0], f"matmuls run under the vector work of their own step{turns}")
            overlap_step(*self._delay(loop, graph, handed), turn)
            return set()
        late = _late_ops(loop, graph, dots)
        channels = {op.channel for op in late if isinstance(op, pipe.GetOp)}
        self.remark(
            next(dot for dot in dots if dot in late), f"this matmul runs under the next step's vector work{turns}"
        )
        _overlap(rotate(loop, late), turn)
        return channels

    def _delay(
        self, loop: scf.ForOp, graph: Dependencies, handed: Sequence[pipe.GetOp]
    ) -> tuple[scf.ForOp, Collection[Operation]]:
        """Use what the other consumer hands over a step late, if that keeps no tile in registers meanwhile."""
        late, computed = graph.after(handed), graph.after(op for op in graph.ops if isinstance(op, tile.DotOp))
        crossing = (x for op in late for x in inputs_of(op) if is_tile(x) and x.owner in computed - late)
        if not late or any(crossing) or any(isinstance(op, pipe.PutOp) and op.part is not None for op in late):
            return loop, ()
        self.remark(handed[0], "this matmul is issued a step late, so that neither consumer waits for the other")
        for get in handed:
            pipe.declaration(get.channel).properties["held"] = to_attribute(2)
        rotated = rotate(loop, late)
        _hold_two(rotated.loop)
        return rotated.loop, rotated.late


def _registers_to_overlap(graph: Dependencies, dots: Sequence[tile.DotOp]) -> int:
    """What a thread holds while the last matmuls of a step run beside the first of the next."""
    role = pipe.role_around(dots[0])
    assert role is not None
    results = [dot.result for dot in dots if dot.accumulator.owner not in dots]
    operands = {dot.a for dot in dots if is_tile(dot.a) and not _feeds(graph, dot, dots)}
    return sum(map(size_in_bytes, (*results, *operands))) // (4 * 32 * role.warps.value.data)


def _check_steps_independent(loop: scf.ForOp, overlapping: Collection[int]) -> None:
    writes = [op for op in loop.walk() if isinstance(op, Write | tile.SyncOp)]
    for load in find(loop, tile.LoadOp):
        if any(isinstance(write, tile.SyncOp) or may_overlap(load, write, overlapping) for write in writes):
            raise DeclinedError(load, "the loop writes what it reads, so its steps do not overlap")


def _feeds(graph: Dependencies, dot: tile.DotOp, others: Collection[Operation]) -> bool:
    """Whether one of the other matmuls is computed from this one, other than by adding straight to it."""
    following = graph.after(op for op in graph.ops if dot in graph.direct[op] and not isinstance(op, tile.DotOp))
    return not following.isdisjoint(others) or any(
        isinstance(user, tile.DotOp) and _feeds(graph, user, others) for user in users(dot.result)
    )


def _late_ops(loop: scf.ForOp, graph: Dependencies, dots: Sequence[tile.DotOp]) -> set[Operation]:
    """The last matmuls of a step, with what follows from them and what is fetched for them alone."""
    last = [dot for dot in dots if not _feeds(graph, dot, dots)]
    first = [dot for dot in dots if dot not in last]
    late = graph.after(last)
    recurring = [variable.argument for variable in variables_of(loop) if variable.yielded.owner in late]
    waiting = dependents(recurring, within=loop)
    if not any(dot.result not in waiting and graph.before([dot]).isdisjoint(set(dots) - {dot}) for dot in first):
        raise DeclinedError(dots[0], "no matmul of a step can start before those of the previous step have finished")

    computed = graph.after(first)
    for op in reversed(graph.ops):
        readers = [other for other in graph.ops if op in graph.direct[other] and not isinstance(other, pipe.ReleaseOp)]
        wanted_early = (
            not readers
            or not late.issuperset(readers)
            or terminator(loop.body.block) in [u for r in op.results for u in users(r)]
        )
        fetches = isinstance(op, pipe.GetOp | pipe.AnyPutOp) or (op not in computed and _reads_slot(graph, op))
        if fetches and not wanted_early:
            late.add(op)
    return graph.after(late)


def _reads_slot(graph: Dependencies, op: Operation) -> bool:
    return any(isinstance(source, pipe.ReadOp) for source in graph.before([op]))


def _hold_two(loop: scf.ForOp) -> None:
    """A slot that is carried into the next step is still held when its successor is fetched."""
    for argument in filter(is_slot, loop.body.block.args):
        channel = channel_of(argument).owner
        assert isinstance(channel, pipe.ChannelOp)
        channel.properties["held"] = to_attribute(2)


def _overlap(rotated: Rotated, turn: int | None) -> None:
    """Order the rotated body: issue everything that can start, then work under it, then wait for the rest."""
    _hold_two(rotated.loop)
    block = rotated.loop.body.block
    graph, b = Dependencies(block), Builder.before(terminator(block))
    b.location = rotated.loop.location
    dots = [op for op in graph.ops if isinstance(op, tile.DotOp)]
    late = [dot for dot in dots if dot in rotated.late]
    blocked = graph.after(late)
    early: list[tile.DotOp] = []
    for dot in dots:
        needs = graph.before(graph.direct[dot] - set(early))
        if dot not in blocked and needs.isdisjoint(dots):
            early.append(dot)
    blocked |= graph.after(dot for dot in dots if dot not in early)
    placed: set[Operation] = set(early + late)

    def place(ops: Collection[Operation]) -> None:
        for op in graph.in_order(graph.before(ops) - placed):
            placed.add(b.insert(op))

    def releases(available: Collection[Operation]) -> list[Operation]:
        return [op for op in graph.ops if isinstance(op, pipe.ReleaseOp) and graph.direct[op] <= set(available)]

    # Small loads go first, so that their latency passes under the matmuls. An FP8 step cannot spare their instructions.
    fp8 = any(is_fp8(dot.a) for dot in late)
    loads = [op for op in graph.ops if isinstance(op, tile.LoadOp) and len(shape_of(op.result)) < 2]
    loads = [load for load in loads if graph.before([load]).isdisjoint(dots)]
    place([*early, *(() if fp8 else loads)])
    if turn is not None:
        b.create(hw.AwaitTurnOp, consumer=turn)
    first = [issue(b, dot).result for dot in early]
    place(late)
    second = [issue(b, dot).result for dot in late]
    if turn is not None:
        b.create(hw.GiveTurnOp, consumer=1 - turn)
    place(loads)
    if early:
        wait(b, first, pending=len(late))
    place(freed := releases(placed - blocked))
    shadow = [
        op for op in graph.ops if op not in blocked | placed and (has_effect(op) or any(map(is_tile, op.results)))
    ]
    place(shadow)
    pieces = 8 if fp8 else 2 if sum(shape_of(x)[1] for x in second) >= 128 else 4
    if split := _start_exponentials(shadow, pieces):
        for release in freed:  # each has a barrier, which passes unnoticed among the exponentials
            Builder.before(split).insert(release)
    # An FP8 product takes an accumulator of its own, whose registers the rest of the exponentials need.
    wait(Builder.after(split) if fp8 and split else b, second, pending=0)
    place(releases(placed))
    for op in shadow:
        _pin_if_packed(b, op, shadow)
    place(graph.ops)


def _start_exponentials(shadow: Sequence[Operation], pieces: int) -> Operation | None:
    """ptxas hoists a wait to the top of its block, where the warp would idle until the late matmul has finished.

    So the first of `pieces` of the exponentials goes in a block before it, and LLVM shares it with the whole tile's.
    It should last about as long as that matmul: on an H100, half is 4% faster than a quarter at head dim 128, and
    10% slower at 64. In FP8 there are registers for only an eighth.
    """
    results = [op.results[0] for op in shadow if op.results]
    value = next((x for x in results if kind_of(x) == "exp2" and len(shape_of(x)) == 2 and shape_of(x)[1] >= 32), None)
    if value is None:
        return None
    b, shape, chain = Builder.before(defining_op(value)), shape_of(value), []
    while (args := operands(value, "exp2", "add", "sub", "mul", "fma")) and (not chain or value.has_one_use()):
        matrices = [arg for arg in args if shape_of(arg)[1:] not in ((), (1,))]
        if value not in results or matrices != [args[0]]:
            break
        chain.insert(0, defining_op(value))
        value = args[0]
    piece = b.piece(value, 0, shape[1] // pieces)
    for op in chain:
        piece = b.like(op, [piece, *op.operands[1:]], [piece.type]).results[0]
    b.value(hw.PinOp, piece.type, piece)
    split = b.create(hw.SplitBlockOp)
    for op in chain:
        b.insert(op)
    return split


def _pin_if_packed(b: Builder, op: Operation, shadow: Collection[Operation]) -> None:
    """Keep the packing to 16 or 8 bits among the exponentials. LLVM would sink it below the next branch."""
    if isinstance(op, tile.MapOp) and is_tile(op.result) and is_float(op.result) and element_bytes(op.result) < 4:
        later = {use for use in op.result.uses if b.block.find_ancestor_op_in_block(use.operation) not in shadow}
        if later:
            pinned = named(b.value(hw.PinOp, op.result.type, op.result), op.result.name_hint)
            op.result.replace_uses_with_if(pinned, later.__contains__)


def _only_accumulates(loop: scf.ForOp, dot: tile.DotOp) -> bool:
    """Whether a matmul of two slots adds to a variable that nothing else in the loop touches."""
    carried = any(
        (variable.argument, variable.yielded) == (dot.accumulator, dot.result) for variable in variables_of(loop)
    )
    return carried and dot.accumulator.has_one_use() and dot.result.has_one_use() and is_slot(dot.a)


def _stream(loop: scf.ForOp, dots: Sequence[tile.DotOp]) -> None:
    """Carry the accumulators as futures, and release each step's slots once the next step has been issued."""
    operands = {slot for dot in dots for slot in (dot.a, dot.b)}
    late = [op for op in loop.body.block.ops if isinstance(op, pipe.ReleaseOp) and op.slot in operands]
    rotated = rotate(loop, late)
    loop, end = rotated.loop, terminator(rotated.loop.body.block)
    _hold_two(loop)
    accumulators = [variable for variable in variables_of(loop) if isinstance(variable.yielded.owner, tile.DotOp)]
    for variable in accumulators:
        for dot in (source.owner for source in variable.sources):
            assert isinstance(dot, tile.DotOp)
            issue(Builder.before(dot), dot)
        assert isinstance(variable.yielded.type, FutureType)
        variable.retype(variable.yielded.type)
    b, futures = Builder.before(end), [variable.yielded for variable in accumulators]
    passed = b.create(hw.MmaWaitOp, *futures, types=[future.type for future in futures], pending=len(futures))
    for variable, future in zip(accumulators, passed.results, strict=True):
        variable.set_yielded(named(future, variable.argument.name_hint))
    for op in rotated.late:
        if isinstance(op, pipe.ReleaseOp):
            b.insert(op)
    wait(Builder.after(loop), [variable.result for variable in accumulators], pending=0)


def _open_and_close_turns(role: pipe.RoleOp, index: int) -> None:
    """Consumer 0 goes first, and at the end takes the turn that is left over."""
    if index == 1:
        Builder.at_start(role.body.block).create(hw.GiveTurnOp, consumer=0)
    else:
        Builder(role.body.block, None, role.location).create(hw.AwaitTurnOp, consumer=0)
