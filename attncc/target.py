"""What differs between chips."""

from dataclasses import dataclass, replace

from attncc.errors import CompileError

_RESERVED_BYTES = 1024
"""The shared memory that the driver keeps for each CTA."""


@dataclass(frozen=True)
class Target:
    name: str
    capability: int
    flop_per_cycle: int
    """Of one SM's tensor cores, on 16-bit operands."""
    tensor_columns: int = 0
    """Of tensor memory. Where there is any, accumulators live there, and one warp issues every matmul."""
    polynomial: int = 0
    """The default of `Schedule.polynomial`."""
    shared_bytes: int = 227 * 1024
    """Shared memory that one CTA may use."""
    registers: int = 512
    """Registers of one SM, divided by the 128 threads of a warpgroup."""
    mma_rows: int = 64
    """The fewest rows of one matmul instruction."""
    mma_columns: int = 256
    """The most columns of one matmul instruction."""
    is_scheduled: bool = True
    """Whether the passes know the chip. If not, stock Triton compiles every kernel."""

    def shared_by(self, residents: int) -> "Target":
        """What each of so many CTAs has of an SM."""
        shared_bytes = (self.shared_bytes + _RESERVED_BYTES) // residents // 1024 * 1024 - _RESERVED_BYTES
        return replace(self, shared_bytes=shared_bytes, registers=self.registers // residents)


SM90 = Target("sm90", capability=90, flop_per_cycle=4096)
SM100 = Target("sm100", capability=100, flop_per_cycle=8192, tensor_columns=512, polynomial=2)

TARGETS = {target.name: target for target in (SM90, SM100)}
BY_CAPABILITY = {target.capability: target for target in TARGETS.values()}

OLDEST = 80
"""The first capability with matmuls of bfloat16."""

_SHARED_KIB = {80: 163, 86: 99, 87: 163, 89: 99, 103: 227, 110: 227, 120: 99, 121: 99}
"""Of the other NVIDIA GPUs."""


def target_of(capability: int) -> Target:
    """A chip that is newer than attncc is taken to have the least shared memory of any."""
    if capability in BY_CAPABILITY:
        return BY_CAPABILITY[capability]
    shared_bytes = 1024 * _SHARED_KIB.get(capability, min(_SHARED_KIB.values()))
    like = SM100 if capability // 10 in (10, 11) else SM90
    return replace(like, name=f"sm{capability}", capability=capability, shared_bytes=shared_bytes, is_scheduled=False)


def target_named(arch: str) -> Target:
    known = {f"sm{capability}": capability for capability in (*BY_CAPABILITY, *_SHARED_KIB)}
    if arch not in known:
        raise CompileError(f"unknown architecture {arch!r}", way_out=f"choose from {', '.join(known)}")
    return target_of(known[arch])
