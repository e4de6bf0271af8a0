"""Every error and warning that attncc raises on purpose."""

import linecache
from typing import NamedTuple


class SourceLine(NamedTuple):
    """A place in the user's kernel. Lines count from 1 and columns from 0."""

    file: str
    line: int
    column: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).rstrip()


def diagnostic(severity: str, message: str, where: SourceLine | None, way_out: str | None) -> str:
    """Format a message as compilers do: the place, the cause, the source line and a way out."""
    lines = [f"{where}:{where.column + 1}: {severity}: {message}" if where else message]
    if where and where.text:
        indent = len(where.text) - len(where.text.lstrip())
        lines += [f"    {where.text.lstrip()}", "    " + " " * max(where.column - indent, 0) + "^"]
    if way_out:
        lines.append(f"help: {way_out}")
    return "\n".join(lines)


class AttnccError(Exception):
    """Base class of attncc's errors."""

    def __init__(self, message: str, where: SourceLine | None = None, way_out: str | None = None):
        Exception.__init__(self, message, where, way_out)
        self.message, self.where, self.way_out = message, where, way_out

    def __str__(self) -> str:
        return diagnostic("error", self.message, self.where, self.way_out)


class CompileError(AttnccError):
    """The kernel cannot be compiled."""


class UnsupportedError(CompileError):
    """The kernel is valid Triton, but attncc cannot specialise it."""


class ResourceError(UnsupportedError):
    """The kernel needs more shared memory or registers than the chip has."""


class ModError(CompileError):
    """A `score_mod` or `mask_mod` does something that cannot be done inside a kernel."""


class GradientError(AttnccError, NotImplementedError):
    """A derivative is asked for that attention or a kernel does not have."""


class LaunchError(AttnccError, ValueError):
    """The arguments, the grid or the device cannot be used. Nothing was launched."""


class BundleError(AttnccError):
    """A bundle is missing, damaged, of a newer format or for another chip."""


class SimulationError(AttnccError):
    """The simulator met a fault, such as an access out of bounds."""


class RaceError(SimulationError):
    """Two accesses that must be ordered are not."""


class DeadlockError(SimulationError):
    """Every unfinished role is waiting."""


class StepDownWarning(UserWarning):
    """A kernel runs on stock Triton, because attncc cannot specialise it."""
