import math
from dataclasses import dataclass

from attncc.dialects import pipe, tile, tmem
from attncc.dialects.control import find
from attncc.dialects.syntax import source_line, to_attribute
from attncc.errors import ResourceError
from attncc.passes.analysis.pressure import MOST, SCALARS, WARPGROUP, Peak, equal_share, register_pool
from attncc.passes.base import KernelPass
from attncc.passes.rewriting.workarounds import pin_carried_bounds, pin_sizes
from attncc.target import target_named

_MOST_FOR_HELPERS = 88

_UNIFORM = 8
"""How many of a thread's scalars sm100 keeps in uniform registers."""


@dataclass(frozen=True)
class AllocateRegistersPass(KernelPass):
    """Move registers from the producer to the consumers, by what each has live at once.

    Before:  pipe.role producer <warps = 1>      After:  pipe.role producer <registers = 24, warps = 1>
             pipe.role consumer0 <warps = 4>             pipe.role consumer0 <registers = 240, warps = 4>

    The other roles get what they need, and the consumers share the rest. If that is too little, this is an error, so
    that the driver can try a smaller schedule, unless `allow_spills` is set.
    """

    name = "attn-allocate-registers"
    allow_spills: bool = False
    arch: str = "sm90"

    def run(self, kernel: tile.KernelOp) -> None:
        *others, producer = roles = self.roles(kernel)
        consumers = [role for role in others if pipe.is_consumer(role)] or others[:1]
        peaks = [Peak(role) for role in consumers]
        groups = sum(role.warps.value.data // WARPGROUP for role in consumers)
        # Roles of one warp share a warpgroup, and so a number of registers.
        helpers = [[role] for role in roles if role not in consumers and role.warps.value.data > 1]
        helpers += filter(None, [[role for role in roles if role.warps.value.data == 1]])
        needs = [max(map(helper_need, group)) for group in helpers]
        pool = register_pool(target_named(self.arch).shared_by(kernel.ctas_per_sm), groups + len(helpers))
        if producer.warps.value.data > 1:  # the back end hoists address arithmetic into what the consumers can spare
            spare = pool - sum(needs) - groups * _round_up(max(peak.registers for peak in peaks) + SCALARS)
            loader = helpers.index([producer])
            needs[loader] = min(needs[loader] + max(spare, 0), _MOST_FOR_HELPERS)
        share = equal_share(pool - sum(needs), groups)
        shares = _with_more_for_leader(share, peaks) if pipe.has_leader(kernel) else [share] * len(consumers)
        for role, peak, share in zip(consumers, peaks, shares, strict=True):
            message = f"a consumer has about {peak.registers} registers live here, and is given {share}"
            if peak.essential > share and not self.allow_spills:
                raise ResourceError(message, source_line(peak.at), "use smaller tiles")
            self.remark(peak.at, message, applied=peak.registers <= share)
            role.properties["registers"] = to_attribute(share)
        taken = sum(shares) * groups // len(consumers)
        for index, group in enumerate(helpers):
            most = _MOST_FOR_HELPERS if needs[index] <= _MOST_FOR_HELPERS else min(needs[index] + SCALARS, MOST)
            needs[index] = min(needs[index] + pool - taken - sum(needs), most)
            for role in group:
                role.properties["registers"] = to_attribute(needs[index])
        for role in roles if find(kernel, tmem.MmaOp) else ():
            pin_sizes(kernel, role)
        pin_carried_bounds(kernel)


def _with_more_for_leader(share: int, peaks: list[Peak]) -> list[int]:
    """A follower keeps what it needs of an equal `share`, and gives up the rest."""
    follower = min(_round_up(peaks[1].registers + SCALARS), share)
    return [min(2 * share - follower, MOST), follower]


def helper_need(role: pipe.RoleOp) -> int:
    """The registers for a role that is no consumer. Only the correction role may hold a whole tile."""
    uniform = 0 if role.kind.data == pipe.PRODUCER else _UNIFORM
    most = MOST if role.kind.data == pipe.CORRECTION else _MOST_FOR_HELPERS
    return min(max(_round_up(Peak(role).registers - uniform), SCALARS), most)


def _round_up(registers: int) -> int:
    return math.ceil(registers / 8) * 8
