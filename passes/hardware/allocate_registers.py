import math
from dataclasses import dataclass

from xdsl.dialects.builtin import i32
from xdsl.ir import Block, Operation, SSAValue

from attncc.dialects import hw, pipe, tile, tmem
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import Control, Loop, find, inputs_of, variable_of
from attncc.dialects.layout import ConvertOp, Layout
from attncc.dialects.syntax import source_line, to_attribute
from attncc.dialects.types import element_bytes, is_float, layout_of, shape_of
from attncc.errors import ResourceError
from attncc.passes.analysis.slices import dependents
from attncc.passes.base import KernelPass
from attncc.target import target_named

_SCALARS = 24
"""Registers for counters, addresses and temporaries, which is also the fewest that a role can have."""

_MOST = 248
_MOST_FOR_HELPERS = 88

_UNIFORM = 8
"""Of those, what sm100 keeps in uniform registers."""

_TO_ISSUE = 24
"""What the role that issues matmuls into tensor memory adds, for the counters of its many channels."""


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
        pressures = [_Pressure(role) for role in consumers]
        groups = sum(role.warps.value.data // 4 for role in consumers)
        # Roles of one warp share a warpgroup, and so a number of registers.
        helpers = [[role] for role in roles if role not in consumers and role.warps.value.data > 1]
        helpers += filter(None, [[role for role in roles if role.warps.value.data == 1]])
        needs = [max(map(_helper_need, group)) for group in helpers]
        # A CTA starts with the same number for each warpgroup, so only a multiple of 8 of those can be shared out.
        pool = target_named(self.arch).registers // (total := groups + len(helpers)) // 8 * 8 * total
        if producer.warps.value.data > 1:  # the back end hoists address arithmetic into what the consumers can spare
            spare = pool - sum(needs) - groups * _round_up(max(pressure.peak for pressure in pressures) + _SCALARS)
            loader = helpers.index([producer])
            needs[loader] = min(needs[loader] + max(spare, 0), _MOST_FOR_HELPERS)
        share = min((pool - sum(needs)) // groups // 8 * 8, _MOST)
        for role, pressure in zip(consumers, pressures, strict=True):
            message = f"a consumer has about {pressure.peak} registers live here, and is given {share}"
            if pressure.peak > share and not self.allow_spills:
                raise ResourceError(message, source_line(pressure.at), "use smaller tiles")
            self.remark(pressure.at, message, applied=pressure.peak <= share)
            role.properties["registers"] = to_attribute(share)
        for index, group in enumerate(helpers):
            most = _MOST_FOR_HELPERS if needs[index] <= _MOST_FOR_HELPERS else min(needs[index] + _SCALARS, _MOST)
            needs[index] = min(needs[index] + pool - groups * share - sum(needs), most)
            for role in group:
                role.properties["registers"] = to_attribute(needs[index])
        for role in roles if find(kernel, tmem.MmaOp) else ():
            _keep_to_itself(kernel, role)


def _helper_need(role: pipe.RoleOp) -> int:
    """Only the correction role may hold a whole tile."""
    uniform = 0 if role.kind.data == pipe.PRODUCER else _UNIFORM
    most = _MOST if role.kind.data == pipe.CORRECTION else _MOST_FOR_HELPERS
    return min(max(_round_up(_Pressure(role).peak - uniform), _SCALARS), most)


def _keep_to_itself(kernel: tile.KernelOp, role: pipe.RoleOp) -> None:
    """LLVM would compute what the roles share of the grid and the sizes once, and keep it through all of them.

    Issuing matmuls into tensor memory takes every uniform register, so that would be spilled. A pin would hide
    a divisor from the back end.
    """
    sizes = [value for value in kernel.body.block.args if value.type == i32 and kernel.divisor(value) == 1]
    for value in (*sizes, *(op.result for op in find(role, tile.GridOp))):
        uses = {use for use in value.uses if role.is_ancestor(use.operation)}
        b = Builder.at_start(role.body.block) if value in sizes else Builder.after_definition(value)
        if uses:
            value.replace_uses_with_if(named(b.value(hw.PinOp, value.type, value), value.name_hint), uses.__contains__)


def _round_up(registers: int) -> int:
    return math.ceil(registers / 8) * 8


class _Pressure:
    """The most registers that a role has live at a point that the back end cannot schedule across.

    Between such points it fuses elementwise chains, so their intermediate tiles never exist whole.
    """

    def __init__(self, role: pipe.RoleOp):
        self.peak, self.at = _SCALARS, role
        sources = (op for op in role.walk() if isinstance(op, hw.MmaOp | tmem.LoadOp | pipe.ReadOp | tile.LoadOp))
        sources = (op for op in sources if layout_of(op.results[0]))
        self.data = dependents((result for op in sources for result in op.results), only=layout_of)
        self._scan(role.body.block, set())

    def _weight(self, value: SSAValue) -> int:
        layout = layout_of(value)
        if not isinstance(layout, Layout) or (value not in self.data and not (variable_of(value) and is_float(value))):
            return 0  # index arithmetic is recomputed where it is used
        return math.ceil(layout.elements_per_thread(shape_of(value)) * element_bytes(value) / 4)

    def _sample(self, op: Operation, live: set[SSAValue], extra: int = 0) -> None:
        distinct = {value.owner.source if isinstance(value.owner, ConvertOp) else value for value in live}
        total = _SCALARS + extra + sum(map(self._weight, distinct))
        if total > self.peak:
            self.peak, self.at = total, op

    def _scan(self, block: Block, live: set[SSAValue]) -> None:
        for op in reversed(block.ops):
            if isinstance(op, hw.MmaWaitOp | tmem.LoadOp):
                self._sample(op, live | set(op.results))
            live = live - set(op.results)
            if isinstance(op, Control):
                looping = set(inputs_of(op)) - set(op.operands) if isinstance(op, Loop) else set()
                for region in op.regions:
                    for inner in region.blocks:
                        self._scan(inner, live | looping)
            live |= set(inputs_of(op))
            if isinstance(op, hw.GatherInOp) and isinstance(layout := layout_of(op.pointers), Layout):
                copies = layout.elements_per_thread(shape_of(op.pointers)) // op.run.value.data
                self._sample(op, live - {op.pointers, op.mask}, extra=16 + 2 * copies)
            elif isinstance(op, tmem.MmaOp):
                self._sample(op, live, extra=_TO_ISSUE)
            elif isinstance(op, Control | tmem.StoreOp):
                self._sample(op, live)
