"""A module of generated kernels: they run in the order in which they stand, and each has a job."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import erase, find
from attncc.dialects.syntax import from_attribute
from attncc.passes.analysis.slices import first_effect
from attncc.passes.base import KernelPass
from attncc.passes.canonical.tidy import tidy

_JOB = "grad.job"

Job = Literal[
    "forward",  # the forward kernel, which also notes how its loops end
    "count",  # counts the writes to each element of the outputs
    "measure",  # finds the most steps that loops take
    "search",  # finds where each row has its maximum, if that has a cotangent
    "record",  # notes what loops carry at each step
    "stage",  # works out what a program's steps share
    "exchanged",  # holds one step's tiles, and goes through the programs that take it
    "backward",  # does all that no other does
]


def job_of(kernel: tile.KernelOp) -> Job:
    return from_attribute(kernel.attributes[_JOB]) if _JOB in kernel.attributes else "backward"


def sibling(kernel: tile.KernelOp, job: Job) -> tuple[tile.KernelOp, dict[SSAValue, SSAValue]]:
    """A copy of a kernel, which runs before it, and the copy of each value."""
    copies: dict[SSAValue, SSAValue] = {}
    copy = Builder.before(kernel).insert(kernel.clone(copies))
    copy.attributes[_JOB] = StringAttr(job)
    return copy, copies


@dataclass(frozen=True)
class BackwardPass(KernelPass):
    """Runs on the kernels that have one of its `jobs`. Those that it makes are tidied too, and dropped if idle."""

    jobs: ClassVar[tuple[Job, ...]] = ("backward",)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        before = find(op, tile.KernelOp)
        for kernel in before:
            if job_of(kernel) in self.jobs:
                self.run(kernel)
        for kernel in find(op, tile.KernelOp):
            if first_effect(kernel) is None:
                erase(kernel)
            elif kernel not in before or job_of(kernel) in self.jobs:
                tidy(kernel)
