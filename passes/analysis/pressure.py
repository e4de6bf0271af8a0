"""How many registers and columns of tensor memory there are, and how many the tiles take. Every pass asks here."""

import math
from collections.abc import Collection, Iterable

from xdsl.ir import Block, Operation, SSAValue

from attncc.dialects import hw, pipe, tile, tmem
from attncc.dialects.control import Control, Loop, find, inputs_of, users, variable_of
from attncc.dialects.internals import walk
from attncc.dialects.layout import ConvertOp, Layout
from attncc.dialects.types import element_bytes, is_float, is_tile, layout_of, shape_of
from attncc.passes.analysis.memory import is_program_loop
from attncc.passes.analysis.slices import dependents
from attncc.target import Target

SCALARS = 24
"""A thread's registers for counters, addresses and temporaries, which is also the fewest that a role can have."""

MOST = 248
"""The most registers that a thread can have."""

WARPGROUP = 4
"""The warps that issue a matmul together, and that have one number of registers."""

_CHEAP_SPILLS = 24
"""How many registers cost less to spill outside the innermost loops than a smaller schedule would cost in them."""

_TO_ISSUE = 24
"""What the role that issues matmuls into tensor memory adds, for the counters of its many channels."""


def register_pool(target: Target, warpgroups: int) -> int:
    """The registers that one thread of each warpgroup have between them. All start with the same multiple of 8."""
    return target.registers // warpgroups // 8 * 8 * warpgroups


def equal_share(registers: int, warpgroups: int) -> int:
    return min(registers // warpgroups // 8 * 8, MOST)


def room_for_tiles(target: Target, consumer_warps: int) -> int:
    """The registers that a consumer's thread can spare for tiles, if the other roles make do with the fewest."""
    warpgroups = consumer_warps // WARPGROUP
    return equal_share(register_pool(target, warpgroups + 1) - SCALARS, warpgroups) - SCALARS


def consumer_warps(kernel: tile.KernelOp) -> int:
    return sum(role.warps.value.data for role in pipe.roles_of(kernel) if pipe.is_consumer(role))


def registers_for(values: Iterable[SSAValue], warps: int = WARPGROUP) -> int:
    """The registers that each thread needs for these tiles. One that has no layout yet is spread evenly."""

    def elements(value: SSAValue) -> float:
        layout, shape = layout_of(value), shape_of(value)
        return layout.elements_per_thread(shape) if isinstance(layout, Layout) else math.prod(shape) / (32 * warps)

    return sum(math.ceil(elements(value) * element_bytes(value) / 4) for value in values)


def still_needed(values: Iterable[SSAValue], done: Collection[Operation], block: Block) -> list[SSAValue]:
    """Those of the tiles that stay in registers once the ops of the block that are `done` have run."""
    return [
        value
        for value in dict.fromkeys(values)
        if is_tile(value) and any(block.find_ancestor_op_in_block(user) not in done for user in users(value))
    ]


def unshared_columns(kernel: tile.KernelOp) -> int:
    """The columns of tensor memory that the kernel takes if no two channels share any."""
    return sum(tmem.columns_of(channel.result) for channel in find(kernel, pipe.ChannelOp) if channel.tensor_memory)


class Peak:
    """The most registers that a role has live at a point that the back end cannot schedule across, and that point.

    Between such points it fuses elementwise chains, so their intermediate tiles never exist whole. Of those
    registers, `essential` cannot be spilled cheaply.
    """

    def __init__(self, role: pipe.RoleOp):
        self.registers, self.at, self.essential = SCALARS, role, SCALARS
        loops = [op for op in role.walk() if op.regions and isinstance(op, Loop) and not is_program_loop(op)]
        innermost = [loop for loop in loops if sum(map(loop.is_ancestor, loops)) == 1]
        self._steps = {op for loop in innermost for op in walk(loop)}
        sources = (op for op in role.walk() if isinstance(op, hw.MmaOp | tmem.LoadOp | pipe.ReadOp | tile.LoadOp))
        sources = (op for op in sources if layout_of(op.results[0]))
        self._data = dependents((result for op in sources for result in op.results), only=layout_of)
        self._scan(role.body.block, set())

    def _is_kept(self, value: SSAValue) -> bool:
        """Whether a value takes registers while it is live. Index arithmetic is recomputed where it is used."""
        is_data = value in self._data or (variable_of(value) is not None and is_float(value))
        return is_data and isinstance(layout_of(value), Layout)

    def _sample(self, op: Operation, live: set[SSAValue], extra: int = 0) -> None:
        distinct = {value.owner.source if isinstance(value.owner, ConvertOp) else value for value in live}
        total = SCALARS + extra + registers_for(filter(self._is_kept, distinct))
        self.essential = max(self.essential, total if op in self._steps else total - _CHEAP_SPILLS)
        if total > self.registers:
            self.registers, self.at = total, op

    def _scan(self, block: Block, live: set[SSAValue]) -> None:
        live = set(live)
        for op in reversed(block.ops):
            if isinstance(op, hw.MmaWaitOp | tmem.LoadOp):
                self._sample(op, live | set(op.results))
            live.difference_update(op.results)
            if is_control := bool(op.regions) and isinstance(op, Control):
                looping = set(inputs_of(op)) - set(op.operands) if isinstance(op, Loop) else set()
                for region in op.regions:
                    for inner in region.blocks:
                        self._scan(inner, live | looping)
            live.update(inputs_of(op))
            if isinstance(op, hw.GatherInOp) and isinstance(layout := layout_of(op.pointers), Layout):
                copies = layout.elements_per_thread(shape_of(op.pointers)) // op.run.value.data
                is_vector = shape_of(op.pointers)[0] == 1  # whose few addresses are worked out one at a time
                self._sample(op, live - {op.pointers, op.mask}, extra=0 if is_vector else 16 + 2 * copies)
            elif isinstance(op, tmem.MmaOp):
                self._sample(op, live, extra=_TO_ISSUE)
            elif is_control or isinstance(op, tmem.StoreOp):
                self._sample(op, live)
