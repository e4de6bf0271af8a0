"""Give each role a copy of the program without the other roles' effects, for `attn-assign-roles`."""

from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from attncc.dialects import attn, pipe, tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import erase, find, ops_before, replace, users
from attncc.dialects.pipe import CONSUMER, CORRECTION, MMA, PRODUCER
from attncc.dialects.syntax import to_attribute
from attncc.dialects.types import shape_of
from attncc.passes.analysis.dependences import Reordering
from attncc.passes.analysis.pressure import WARPGROUP
from attncc.passes.analysis.slices import has_effect, is_pure
from attncc.passes.analysis.uniformity import is_shareable, varying
from attncc.passes.canonical.tidy import remove_dead_code
from attncc.passes.grid.lockstep import Channels, run_both, run_one
from attncc.passes.roles.cut_matmuls import stand_in_for_part
from attncc.passes.roles.owners import EVERYONE, FOLLOWER, LEADER, OWNERS, SITE, owners_of


def separate_roles(kernel: tile.KernelOp, channels: Sequence[Channels], consumer_warps: int) -> None:
    """Make a consumer for each part, on its own `channels`, and one of each other role that has work, for all parts."""
    if pair := _pair_in(kernel):
        channels = _channels_of_pair(kernel, pair)
    program = [op for op in kernel.body.ops if not isinstance(op, pipe.ChannelOp)]
    busy = {name for op in kernel.walk() if owners_of(op) != EVERYONE for name in owners_of(op)}
    gathers = any(shape_of(put.pointers)[0] > 1 for put in find(kernel, pipe.PutGatherOp))  # a warp copies a vector
    warps = {CONSUMER: consumer_warps, CORRECTION: WARPGROUP, PRODUCER: WARPGROUP if gathers else 1}

    def add(name: str, part: int = 0) -> pipe.RoleOp:
        b = Builder.at_end(kernel.body.block)
        body, is_consumer = b.inside(), name == CONSUMER
        kind = f"{name}{part}" if is_consumer else name
        role = b.create(pipe.RoleOp, blocks=[body.block], kind=kind, warps=warps.get(name, 1))
        copies = {stand_in_for_part(kernel): body.constant(part), **(channels[part] if is_consumer else {})}
        for op in program:
            body.insert(op.clone(copies))
        _keep_own(role, name, part)
        return role

    for part in range(len(channels)):
        role = add(CONSUMER, part)
        if own := _pair_in(role):
            run_one(own, part)
        for block in dict.fromkeys(put.parent for put in find(role, pipe.PutOp) if MMA in busy):
            _put_early(block or role.body.block)
    for name in [*(name for name in EVERYONE if name != CONSUMER and name in busy), PRODUCER]:
        if own := _pair_in(add(name)):
            run_both(own, channels, lambda op: op.attributes.get(SITE))
    for op in reversed(program):
        erase(op)
    for op in kernel.walk():
        op.attributes.pop(OWNERS, None)
        op.attributes.pop(SITE, None)
    for channel in find(kernel, pipe.ChannelOp):
        channel.properties["readers"] = to_attribute(len(channel.roles_with(pipe.GetOp)))


def _keep_own(role: pipe.RoleOp, name: str, part: int) -> None:
    """Erase the effects of other roles, and all that only they need."""
    names = {name, FOLLOWER if part else LEADER} if name == CONSUMER else {name}
    for op in reversed(list(role.body.walk())):
        if has_effect(op) and names.isdisjoint(owners_of(op)):
            if isinstance(op, pipe.GetOp):
                _use_own_tile(op, names)
            erase(op)
        elif name == CONSUMER and "part" in op.properties:
            op.properties["part"] = to_attribute(part)
    remove_dead_code(role)


def _use_own_tile(get: pipe.GetOp, names: set[str]) -> None:
    """Where a role has itself put the tile that others get, as a leader or with a ticket, it still has that."""
    put = next((op for op in ops_before(get) if isinstance(op, pipe.PutOp) and op.channel is get.channel), None)
    if put is None or names.isdisjoint({LEADER, PRODUCER} & {*owners_of(put)}):
        return
    for read in (op for op in users(get.result) if isinstance(op, pipe.ReadOp)):
        replace(read, [put.value])
    get.result.replace_all_uses_with(put.value)


def _pair_in(root: Operation) -> scf.ForOp | None:
    return next((loop for loop in find(root, scf.ForOp) if tile.PAIR in loop.attributes), None)


def _channels_of_pair(kernel: tile.KernelOp, pair: scf.ForOp) -> list[dict[SSAValue, SSAValue]]:
    """Each program gets its own copy of a channel, unless the MMA role can take the same tiles from it for both."""
    differing, parts = varying(pair, pair.body.block.args), [{}, {}]

    def is_shared(op: Operation) -> bool:
        if isinstance(op, pipe.AnyPutOp):
            return owners_of(op) == (PRODUCER,) and is_shareable(op, differing)
        return owners_of(op) == (MMA,)

    for channel in find(kernel, pipe.ChannelOp):
        ops = users(channel.result)
        if any(map(pair.is_ancestor, ops)) and not all(map(is_shared, ops)):
            for part, own in enumerate((channel, Builder.after(channel).like(channel, ()))):
                own.properties["part"] = to_attribute(part)
                parts[part][channel.result] = own.result
    return parts


def _put_early(block: Block) -> None:
    """Put off all arithmetic until an op with an effect needs it, since other roles wait for a consumer's puts."""
    order = Reordering(block)
    for op in order.ops:
        if not all(is_pure(inner) or isinstance(inner, scf.IfOp | scf.YieldOp) for inner in op.walk()):
            needed = order.before([op])
            # Folds and pieces free the registers of their operand, so they go with that.
            shrinking = [x for x in order.ops if isinstance(x, attn.FoldOp | tile.PieceOp)]
            order.place([op, *(x for x in shrinking if order.direct[x] <= needed)])
    order.place(order.ops)
