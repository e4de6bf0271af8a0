"""Skip the empty steps between a loop's live ones, for `attn-skip-empty-tiles`.

A mask with a remainder, such as a neighbourhood in an image, leaves many short runs of live steps. So before the loop,
the lanes of a warp each test a group of steps, and their answers become the bits of a few words. The loop then
visits the groups whose bits are set.
"""

import functools
from collections.abc import Callable

from xdsl.dialects import scf
from xdsl.ir import SSAValue

from attncc.dialects.builder import Builder, Values, named
from attncc.dialects.control import users, wrap_uses
from attncc.dialects.types import is_tile
from attncc.passes.analysis.linear import Prover, is_index
from attncc.passes.analysis.match import kind_of
from attncc.passes.analysis.recurrence import reindex
from attncc.passes.analysis.slices import dependents, needed_by

_BITS = 32
"""Of a word, and the lanes of a warp."""

_WORDS = 4
"""In a loop of more steps than these have bits, a group has several steps: a power of 2."""

MayHold = Callable[[Builder, SSAValue, SSAValue], SSAValue]
"""Whether the mask may hold in any step from a first to a last."""


def repeats(loop: scf.ForOp, masks: Values) -> bool:
    """Whether the masks take the remainder of positions that move with the step."""
    moving = dependents(loop.body.block.args[:1], within=loop) & needed_by(masks)[1]
    return any(kind_of(value) == "rem" and is_tile(value) for value in moving)


def keep_signs(loop: scf.ForOp) -> None:
    """Clamp at 0 the starts of tiles that are never negative, while the plain number of the step still proves that.

    The back end then knows it too. Otherwise it would divide each position with its sign, in three times the code.
    """
    prover, moving = Prover(), dependents(loop.body.block.args[:1], within=loop)
    for start in [value for op in loop.body.block.ops for value in op.results if value in moving]:
        starts_tile = not is_tile(start) and any(is_tile(x) for user in users(start) for x in user.results)
        if starts_tile and is_index(start) and prover.never_negative(prover.linear(start)):
            wrap_uses(start, lambda start: Builder.after_definition(start).map("max", start, 0))


def rough_range(loop: scf.ForOp, may_hold: MayHold) -> tuple[SSAValue, SSAValue]:
    """Steps that include all the live ones. One test by each lane is quicker than bisection on so long a mask."""
    b = Builder.before(loop)
    group = b.add(b.map("divu", b.map("max", b.sub(loop.ub, 1), 0), _BITS), 1)
    is_live, first, last = _test_groups(b, b.range(_BITS), group, loop.ub, may_hold)
    end = named(b.reduce("max", b.select(is_live, b.add(last, 1), 0), 0), "end")
    return named(b.reduce("min", b.select(is_live, first, end), 0), "first"), end


def _test_groups(b: Builder, numbers: SSAValue, group: SSAValue, steps: SSAValue, may_hold: MayHold) -> Values:
    """For the groups with these numbers: whether each may be live, its first step, and its last."""
    start = b.mul(numbers, group)
    first, last = (b.map("min", x, b.sub(steps, 1)) for x in (start, b.add(start, b.sub(group, 1))))
    return [named(b.map("and", b.map("lt", start, steps), may_hold(b, first, last)), "is_live"), first, last]


def skip_gaps(loop: scf.ForOp, may_hold: MayHold) -> None:
    b, steps = Builder.before(loop), loop.ub
    (doublings,) = b.while_(
        [b.constant(0)],
        lambda b, carried: b.map("ge", b.map("shr", b.sub(steps, 1), carried[0]), _WORDS * _BITS),
        lambda b, carried: [b.add(carried[0], 1)],
    )
    group = named(b.map("shl", 1, doublings), "group")
    live_steps, *words = _survey(b, steps, group, may_hold)
    loop.operands[1] = named(live_steps, "live_steps")

    def original(b: Builder, step: SSAValue) -> SSAValue:
        first = b.mul(_place_of_bit(b, words, b.map("shr", step, doublings)), group)
        return b.add(first, b.map("and", step, b.sub(group, 1)))

    reindex(loop, original)


def _survey(b: Builder, steps: SSAValue, group: SSAValue, may_hold: MayHold) -> Values:
    """How many steps the live groups have, and then the words. Only the last group may be short."""

    def is_unfinished(b: Builder, carried: Values) -> SSAValue:
        return b.map("lt", b.mul(b.mul(carried[0], _BITS), group), steps)

    def fill_word(b: Builder, carried: Values) -> Values:
        (index, live_steps, *words), lanes = carried, b.range(_BITS)
        is_live, first, last = _test_groups(b, b.add(lanes, b.mul(index, _BITS)), group, steps, may_hold)
        word = b.reduce("or", b.select(is_live, b.map("shl", 1, lanes), 0), 0)
        found = b.reduce("add", b.select(is_live, b.add(b.sub(last, first), 1), 0), 0)
        words = [b.select(b.map("eq", index, place), word, old) for place, old in enumerate(words)]
        return [b.add(index, 1), b.add(live_steps, found), *words]

    return b.while_([b.constant(0)] * (2 + _WORDS), is_unfinished, fill_word)[1:]


def _place_of_bit(b: Builder, words: Values, rank: SSAValue) -> SSAValue:
    """Where the set bit is that has `rank` others before it. Each round keeps the lower or the upper half."""
    place = b.constant(0)
    for width in (_WORDS * _BITS >> halvings for halvings in range(1, (_WORDS * _BITS).bit_length())):
        if width >= _BITS:
            lower, upper = words[: width // _BITS], words[width // _BITS :]
        else:
            lower, upper = [b.map("and", words[0], 2**width - 1)], [b.map("shru", words[0], width)]
        count = functools.reduce(b.add, [b.map("popcount", word) for word in lower])
        is_upper = b.map("ge", rank, count)
        words = [b.select(is_upper, high, low) for high, low in zip(upper, lower, strict=True)]
        rank, place = b.sub(rank, b.select(is_upper, count, 0)), b.add(place, b.select(is_upper, width, 0))
    return place
