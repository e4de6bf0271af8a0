"""What differs between chips."""

from dataclasses import dataclass

from attncc.errors import CompileError


@dataclass(frozen=True)
class Target:
    name: str
    capability: int
    shared_bytes: int
    """Shared memory that one CTA may use."""
    registers: int
    """Registers of one SM, divided by the 128 threads of a warpgroup."""
    mma_rows: int
    """Rows of one matmul instruction."""
    mma_columns: int
    """The most columns of one matmul instruction."""


SM90 = Target("sm90", capability=90, shared_bytes=227 * 1024, registers=512, mma_rows=64, mma_columns=256)

TARGETS = {target.name: target for target in (SM90,)}


def target_named(arch: str) -> Target:
    if arch not in TARGETS:
        raise CompileError(f"unknown architecture {arch!r}", way_out=f"choose from {', '.join(TARGETS)}")
    return TARGETS[arch]
