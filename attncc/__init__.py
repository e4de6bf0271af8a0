"""attncc compiles plain Triton attention into warp-specialised kernels. `__all__` is its public surface."""

import importlib
from typing import TYPE_CHECKING, Any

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
from attncc.schedule import Schedule
from attncc.simulator.settings import simulation

if TYPE_CHECKING:
    from attncc.compiled import CompiledKernel
    from attncc.kernel import Kernel, jit
    from attncc.report import Report
    from attncc.tuning import autotune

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
    "autotune",
    "jit",
    "simulation",
]

# These import PyTorch and Triton, which `attncc-opt` has no use for.
_MODULES = {"CompiledKernel": "compiled", "Kernel": "kernel", "jit": "kernel", "Report": "report", "autotune": "tuning"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'attncc' has no attribute {name!r}")
    return getattr(importlib.import_module(f"attncc.{_MODULES[name]}"), name)
