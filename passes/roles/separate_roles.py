"""Give each role a copy of the program without the other roles' effects, for `attn-assign-roles`."""

from collections.abc import Callable, Mapping

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from attncc.dialects import attn, pipe, tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import defining_op, erase, find, users
from attncc.dialects.pipe import CONSUMER, CORRECTION, EPILOGUE, MMA, PRODUCER
from attncc.dialects.syntax import to_attribute
from attncc.passes.analysis.dependences import Reordering
from attncc.passes.analysis.slices import has_effect, is_pure
from attncc.passes.analysis.uniformity import is_shareable, varying
from attncc.passes.canonical.tidy import remove_dead_code
from attncc.passes.grid.lockstep import run_both, run_one
from attncc.passes.roles.handover import EVERYONE, Handover
from attncc.passes.roles.route_tiles import Router


class _Slicer:
    def __init__(self, router: Router):
        self.router, self.kernel = router, router.kernel
        self.program = [op for op in self.kernel.body.ops if not isinstance(op, pipe.ChannelOp)]
        self.originals: dict[Operation, Operation] = {}

    def add(
        self, name: str, warps: int, owns: Callable[[Operation], bool], part: int = 0, channels: Mapping | None = None
    ) -> pipe.RoleOp:
        b = Builder(self.kernel.body.block, None, self.kernel.location)
        body = b.inside()
        role = b.create(pipe.RoleOp, blocks=[body.block], kind=name, warps=warps)
        mapping = {self.router.part: body.constant(part), **(channels or {})}
        copies = [copy for op in self.program for copy in body.insert(op.clone(mapping)).walk()]
        self.originals.update(zip(copies, (inner for op in self.program for inner in op.walk()), strict=True))
        for copy in reversed(copies):
            original = self.originals[copy]
            if name == PRODUCER and isinstance(copy, pipe.ReadOp) and original.results[0] in self.router.relayed:
                copy.result.replace_all_uses_with(mapping[self.router.relayed[original.results[0]]])
            elif has_effect(original) and not owns(original):
                erase(copy)
            elif "part" in copy.properties and not isinstance(copy, pipe.SendOp):
                copy.properties["part"] = to_attribute(part)
        remove_dead_code(role)
        return role

    def add_producer(self) -> pipe.RoleOp:
        gathers = any(isinstance(op, pipe.PutGatherOp) for op in self.router.produced)
        return self.add(PRODUCER, 4 if gathers else 1, self.router.produced.__contains__)

    def finish(self) -> None:
        for op in reversed(self.program):
            erase(op)
        for channel in find(self.kernel, pipe.ChannelOp):
            channel.properties["readers"] = to_attribute(len(channel.roles_with(pipe.GetOp)))


def separate_by_part(router: Router, warps: int) -> None:
    """A consumer for each part, which does all but the producer's loads and the epilogue's stores."""
    slicer, routes = _Slicer(router), [route for routes in router.routes.values() for route in routes]
    delegated = router.produced | router.sent
    for part in range(router.parts):
        own = {route.channels[0]: route.channels[part] for route in routes if len(route.channels) > 1}
        slicer.add(f"{CONSUMER}{part}", warps, lambda op: op not in delegated, part, own)
    if router.sent:
        slots = [defining_op(read).operands[0] for read in router.relayed]
        tickets = {op for slot in slots for op in (defining_op(slot), *users(slot))}
        slicer.add(EPILOGUE, 1, (router.sent | tickets).__contains__)
    slicer.add_producer()
    slicer.finish()


def separate_by_owner(handover: Handover) -> None:
    """A consumer for each program of a pair, and one of each other role that has work, for both programs."""
    kernel, slicer, pair = handover.kernel, _Slicer(handover.router), _pair_in(handover.kernel)
    channels = _channels_by_part(handover, pair) if pair else []
    busy = {
        name for op in filter(has_effect, kernel.walk()) if (own := handover.owners_of(op)) != EVERYONE for name in own
    }

    def add(name: str, suffix: object = "") -> pipe.RoleOp:
        warps = 4 if name in (CONSUMER, CORRECTION) else 1
        return slicer.add(f"{name}{suffix}", warps, lambda op: name in handover.owners_of(op))

    for part in range(len(channels) or 1) if CONSUMER in busy else ():
        role = add(CONSUMER, part)
        if own := _pair_in(role):
            run_one(own, part, channels[part])
        for block in dict.fromkeys(put.parent for put in find(role, pipe.PutOp)):
            _put_early(block or role.body.block)
    for role in [*(add(name) for name in EVERYONE[1:] if name in busy), slicer.add_producer()]:
        if own := _pair_in(role):
            run_both(own, channels, lambda op: handover.sites.get(slicer.originals[op]))
    slicer.finish()


def _pair_in(root: Operation) -> scf.ForOp | None:
    return next((loop for loop in find(root, scf.ForOp) if tile.PAIR in loop.attributes), None)


def _channels_by_part(handover: Handover, pair: scf.ForOp) -> list[dict[SSAValue, SSAValue]]:
    """Each program gets its own copy of a channel, unless the MMA role can take the same tiles from it for both."""
    differing, parts = varying(pair, pair.body.block.args), [{}, {}]

    def is_shared(op: Operation) -> bool:
        if isinstance(op, pipe.AnyPutOp):
            return op in handover.router.produced and is_shareable(op, differing)
        return handover.owners_of(op) == (MMA,)

    for channel in find(handover.kernel, pipe.ChannelOp):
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
