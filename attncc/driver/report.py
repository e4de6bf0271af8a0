"""What a compilation made of a kernel, in figures."""

from dataclasses import dataclass
from typing import Self

from xdsl.ir import SSAValue

from attncc.dialects import hw, pipe, tmem
from attncc.dialects.control import find, users
from attncc.dialects.tile import KernelOp
from attncc.dialects.types import ViewType, element_of, shape_of, size_in_bytes
from attncc.driver.lowering import Lowered
from attncc.emitter.backend import Assembly
from attncc.passes.base import Remark
from attncc.passes.grid.cluster_programs import ClusterProgramsPass
from attncc.passes.grid.pair_programs import PairProgramsPass

_SHRINKING = ("driver", PairProgramsPass.name, ClusterProgramsPass.name)
"""Where one of these declines, the schedule is smaller than was asked for."""


@dataclass(frozen=True)
class RoleReport:
    name: str
    warps: int
    registers: int


@dataclass(frozen=True)
class ChannelReport:
    name: str
    tile: str
    stages: int
    bytes: int
    roles: str
    """Those that touch it."""


@dataclass(frozen=True)
class ColumnsReport:
    """A tile in tensor memory."""

    name: str
    tile: str
    first: int
    count: int


@dataclass(frozen=True)
class Report:
    kernel: str
    arch: str
    schedule: str
    roles: tuple[RoleReport, ...]
    channels: tuple[ChannelReport, ...]
    shared_bytes: int
    spilled_bytes: int
    serialised: bool
    """Whether ptxas gave up on overlapping the matmuls."""
    remarks: tuple[Remark, ...]
    tensor_memory: tuple[ColumnsReport, ...] = ()

    @property
    def specialised(self) -> bool:
        """False if the kernel stepped down to stock Triton."""
        return bool(self.roles)

    @classmethod
    def of(cls, lowered: Lowered, assembly: Assembly) -> Self:
        kernel, options = lowered.kernel, lowered.options
        return cls(
            kernel.kind.data,
            options.target.name,
            str(options.schedule),
            tuple(
                RoleReport(r.kind.data, r.warps.value.data, r.registers.value.data)
                for r in pipe.roles_of(kernel)
                if r.registers
            ),
            (*map(_channel, find(kernel, hw.BufferOp)),),
            assembly.binary.shared_bytes,
            assembly.spilled_bytes,
            assembly.serialised,
            tuple(lowered.remarks),
            _columns(kernel),
        )

    def __str__(self) -> str:
        if not self.specialised:
            return f"{self.kernel} for {self.arch}: compiled by stock Triton, because {self.remarks[0].text}"
        lines = [f"{self.kernel} for {self.arch}, schedule: {self.schedule}", "", f"{'role':<14}warps  registers"]
        lines += [f"{role.name:<14}{role.warps:>5}  {role.registers:>9}" for role in self.roles]
        lines += ["", f"{'channel':<14}{'tile':<16}stages   bytes  roles"]
        lines += [f"{c.name:<14}{c.tile:<16}{c.stages:>6}  {c.bytes:>6}  {c.roles}" for c in self.channels]
        lines += ["", f"{'tensor memory':<14}{'tile':<16}columns"] if self.tensor_memory else []
        lines += [f"{c.name:<14}{c.tile:<16}{c.first} to {c.first + c.count - 1}" for c in self.tensor_memory]
        lines += ["", f"shared memory: {self.shared_bytes} bytes", f"spills: {self.spilled_bytes} bytes"]
        lines += ["ptxas serialised the matmuls"] if self.serialised else []
        notes = [remark for remark in self.remarks if remark.origin in _SHRINKING and not remark.applied]
        return "\n".join(lines + [f"note: {remark.text}" for remark in notes])


def tile_name(value: SSAValue) -> str:
    """As in `64x128xbf16`."""
    return "x".join(map(str, (*shape_of(value), element_of(value))))


def _columns(kernel: KernelOp) -> tuple[ColumnsReport, ...]:
    found = {}
    for view in (x for op in find(kernel, tmem.MmaOp) for x in (op.target, op.a) if isinstance(x.type, ViewType)):
        assert isinstance(view.owner, tmem.ViewOp)
        name, first = (view.name_hint or "tile").removesuffix("_columns"), view.owner.column.value.data
        found[first, name] = ColumnsReport(name, tile_name(view), first, tmem.columns_of(view))
    return tuple(sorted(found.values(), key=lambda columns: (columns.first, -columns.count)))


def _channel(buffer: hw.BufferOp) -> ChannelReport:
    value, slots = buffer.result, buffer.slots.value.data
    roles = sorted({role.kind.data for role in map(pipe.role_around, users(value)) if role})
    name = (value.name_hint or "tile").removesuffix("_ring")
    return ChannelReport(name, tile_name(value), slots, slots * size_in_bytes(value), ", ".join(roles))
