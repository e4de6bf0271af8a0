"""attncc compiles plain Triton attention into warp-specialised kernels. These names are its public surface."""

from attncc.compiled import CompiledKernel
from attncc.errors import (
    AttnccError,
    CompileError,
    DeadlockError,
    LaunchError,
    RaceError,
    ResourceError,
    SimulationError,
    StepDownWarning,
    UnsupportedError,
)
from attncc.kernel import Kernel, jit
from attncc.report import Report
from attncc.schedule import Schedule
from attncc.simulator.settings import simulation

__all__ = [
    "AttnccError",
    "CompileError",
    "CompiledKernel",
    "DeadlockError",
    "Kernel",
    "LaunchError",
    "RaceError",
    "Report",
    "ResourceError",
    "Schedule",
    "SimulationError",
    "StepDownWarning",
    "UnsupportedError",
    "jit",
    "simulation",
]
