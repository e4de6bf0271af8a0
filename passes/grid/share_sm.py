from dataclasses import dataclass

from attncc.dialects import hw, pipe, tile
from attncc.dialects.control import find
from attncc.dialects.syntax import to_attribute
from attncc.dialects.types import shape_of
from attncc.passes.analysis.pressure import SCALARS, WARPGROUP, Peak, equal_share, register_pool
from attncc.passes.base import KernelPass
from attncc.passes.hardware.allocate_registers import helper_need
from attncc.passes.hardware.plan_memory import least_memory, scratch_bytes, streamed_channels
from attncc.target import Target, target_named

MOST_RESIDENTS = 4
"""With more, a consumer would have under 104 registers."""

_BESIDE_ACCUMULATOR = 32
"""ptxas refuses a matmul unless the registers with which every thread starts exceed its accumulator's by this many."""


@dataclass(frozen=True)
class ShareSmPass(KernelPass):
    """Let as many CTAs share an SM as it has room for, up to `most`.

    Before:  tile.kernel { (one consumer) }         After:  tile.kernel <residents = 2> { (one consumer) }

    One consumer cannot keep the tensor cores busy during its own vector work, and a program without a loop mostly
    waits for memory. Each CTA must still have the registers that its roles need, and two slots for what it streams.
    The later passes give it only its share of both.
    """

    name = "attn-share-sm"
    most: int = MOST_RESIDENTS
    reserve: int = 0
    arch: str = "sm90"

    def run(self, kernel: tile.KernelOp) -> None:
        roles, target = self.roles(kernel), target_named(self.arch)
        groups = sum(role.warps.value.data // WARPGROUP for role in roles if pipe.is_consumer(role))
        for residents in range(self.most, 1, -1):
            if self._fits(kernel, target.shared_by(residents), groups):
                kernel.properties["residents"] = to_attribute(residents)
                self.remark(kernel, f"{residents} CTAs share each SM")
                return
        if groups == 1:
            self.remark(kernel, "there is one consumer, and no room on its SM for a second CTA", False)

    def _fits(self, kernel: tile.KernelOp, share: Target, groups: int) -> bool:
        roles = self.roles(kernel)
        memory = least_memory(kernel, share.shared_bytes - self.reserve - scratch_bytes(kernel))
        memory.slots |= {channel: max(memory.slots[channel], 2) for channel in streamed_channels(memory)}
        helpers = [role for role in roles if not pipe.is_consumer(role)]
        spare = register_pool(share, groups + 1) - max(map(helper_need, helpers))
        needed = max(Peak(role).registers for role in roles if pipe.is_consumer(role)) + SCALARS
        one_group = len(helpers) == 1 or all(role.warps.value.data == 1 for role in helpers)
        widest = max((shape_of(op.result)[1] // 2 for op in find(kernel, hw.MmaOp)), default=0)
        at_start = register_pool(share, groups + 1) // (groups + 1)
        has_registers = needed <= equal_share(spare, groups) and widest + _BESIDE_ACCUMULATOR <= at_start
        return one_group and has_registers and memory.total() <= memory.capacity
