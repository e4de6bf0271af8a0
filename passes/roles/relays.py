"""Send other roles the scalars and the factors that only a consumer has. For chips with tensor memory."""

from collections.abc import Hashable, Iterable

from xdsl.dialects import scf
from xdsl.dialects.builtin import i1, i32
from xdsl.ir import SSAValue

from attncc.dialects import pipe, tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import Control, steering, terminator
from attncc.dialects.pipe import CONSUMER, MMA
from attncc.dialects.types import is_tile, shape_of, tile_of
from attncc.passes.analysis.memory import Load
from attncc.passes.analysis.slices import dependents
from attncc.passes.roles.owners import holding, new_channel, owners_of, reads_ticket


class Relays:
    def __init__(self, kernel: tile.KernelOp, unmovable: Iterable[Load]):
        self.kernel = kernel
        sources = [op for op in kernel.walk() if isinstance(op, tile.DotOp | tile.AtomicOp | pipe.ReadOp)]
        self.computed = dependents(op.results[0] for op in (*sources, *unmovable) if not reads_ticket(op))
        """The values that only the consumer has."""
        self._channels: dict[Hashable, SSAValue] = {}

    def relay(self, b: Builder, value: SSAValue, *roles: str) -> SSAValue:
        """A scalar or a single column that these roles can use, sent to them if only the consumer has it."""
        if value not in self.computed or roles == (CONSUMER,):
            return value
        is_flag = tile_of(value).element_type == i1
        vector = b.reshape(value, shape_of(value)[:1]) if is_tile(value) else b.broadcast(value, (1,))
        vector = b.map("castu", vector, to=i32) if is_flag else vector
        if (key := (vector.type, roles)) not in self._channels:
            name = "factors" if is_tile(value) else "course"
            self._channels[key] = new_channel(self.kernel, b.location, vector, name)
        b.create(pipe.PutOp, self._channels[key], vector)
        with holding(b, self._channels[key], *roles) as slot:
            copy = named(b.value(pipe.ReadOp, vector.type, slot), value.name_hint)
        return b.reshape(b.map("ne", copy, 0) if is_flag else copy, shape_of(value))

    def relay_control(self) -> bool:
        """Tell the MMA role the course of loops and branches that it cannot work out. Returns whether there are any."""
        told = False
        for op in [op for op in self.kernel.walk() if isinstance(op, Control)]:
            if any(isinstance(inner, tile.DotOp) or MMA in owners_of(inner) for inner in op.walk()):
                user = terminator(op.before_region.block) if isinstance(op, scf.WhileOp) else op
                for index, value in enumerate(steering(op)):
                    told |= value in self.computed
                    user.operands[index] = self.relay(Builder.before(user), value, CONSUMER, MMA)
        return told
