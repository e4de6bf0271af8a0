"""attncc compiles plain Triton attention into warp-specialised kernels. `__all__` is its public surface."""

import importlib
from typing import TYPE_CHECKING, Any

from attncc.errors import (
    AttnccError,
    BundleError,
    CompileError,
    DeadlockError,
    GradientError,
    LaunchError,
    ModError,
    RaceError,
    ResourceError,
    SimulationError,
    StepDownWarning,
    UnsupportedError,
)
from attncc.schedule import Schedule
from attncc.simulator.settings import simulation

if TYPE_CHECKING:
    from attncc import compat
    from attncc.compat.aten import activate
    from attncc.compat.huggingface import register_transformers
    from attncc.driver.compiled import CompiledKernel
    from attncc.driver.kernel import Kernel, jit
    from attncc.driver.report import Report
    from attncc.driver.tuning import autotune
    from attncc.library.api import attention, packed_attention
    from attncc.library.context_parallel.api import context_parallel_attention
    from attncc.library.live_tiles import LiveTiles, live_tiles
    from attncc.runtime.bundle import Bundle, load

__all__ = [
    "AttnccError",
    "Bundle",
    "BundleError",
    "CompileError",
    "CompiledKernel",
    "DeadlockError",
    "GradientError",
    "Kernel",
    "LaunchError",
    "LiveTiles",
    "ModError",
    "RaceError",
    "Report",
    "ResourceError",
    "Schedule",
    "SimulationError",
    "StepDownWarning",
    "UnsupportedError",
    "activate",
    "attention",
    "autotune",
    "compat",
    "context_parallel_attention",
    "jit",
    "live_tiles",
    "load",
    "packed_attention",
    "register_transformers",
    "simulation",
]

# Imported on first use, since `attncc-opt` needs no PyTorch or Triton, and `load` no Triton or xDSL.
_MODULES = {"CompiledKernel": "driver.compiled", "Report": "driver.report", "autotune": "driver.tuning"}
_MODULES |= dict.fromkeys(("Kernel", "jit"), "driver.kernel")
_MODULES |= dict.fromkeys(("attention", "packed_attention"), "library.api")
_MODULES |= dict.fromkeys(("LiveTiles", "live_tiles"), "library.live_tiles")
_MODULES |= dict.fromkeys(("Bundle", "load"), "runtime.bundle")
_MODULES |= {"context_parallel_attention": "library.context_parallel.api"}
_MODULES |= {"activate": "compat.aten", "register_transformers": "compat.huggingface", "compat": "compat"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'attncc' has no attribute {name!r}")
    module = importlib.import_module(f"attncc.{_MODULES[name]}")
    if _MODULES[name] == "driver.kernel":  # whoever has a kernel may launch it under `torch.compile`
        importlib.import_module("attncc.driver.tracing.hook").install()
    globals()[name] = module if name == _MODULES[name] else getattr(module, name)
    return globals()[name]
