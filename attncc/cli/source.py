"""The FILE or FILE:NAME of a command line, with the flags that say how to launch it."""

import warnings
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from types import ModuleType

import torch

from attncc.cli import problem, training
from attncc.cli.problem import Problem, Size, UsageError
from attncc.cli.training import Training
from attncc.driver.call import Simulated, noting_launches
from attncc.driver.compiled import CompiledKernel
from attncc.driver.derivative import Derivative
from attncc.errors import StepDownWarning
from attncc.schedule import Schedule
from attncc.simulator.settings import simulation
from attncc.target import BY_CAPABILITY, SM90


def schedule_with(base: Schedule, flags: Sequence[str]) -> Schedule:
    changes = {name: problem.constant(text) for name, text in problem.pairs("--schedule", flags).items()}
    names = [field.name for field in fields(Schedule)]
    if unknown := changes.keys() - set(names):
        raise UsageError(f"a schedule has no {', '.join(sorted(unknown))}", way_out=f"choose from {', '.join(names)}")
    try:
        return replace(base, **changes)
    except ValueError as error:
        raise UsageError(str(error)) from None


def gpu_arch() -> str | None:
    major, minor = torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)
    target = BY_CAPABILITY.get(10 * major + minor)
    return target.name if target else None


class Source:
    def __init__(self, options: Namespace):
        path, _, name = (options.file, "", "kernel") if Path(options.file).exists() else options.file.rpartition(":")
        self.options, self.path, self.name = options, Path(path or options.file), name if path else "kernel"
        options.arch = options.arch or gpu_arch() or SM90.name
        self.module: ModuleType = problem.load_module(self.path)
        self.bare = bool(options.arg or options.const)
        self.size = Size(options.batch, options.heads, options.length)

    def problem(self, device: str, to_run: bool = True) -> Problem:
        options = self.options
        if not self.bare:
            inputs = problem.make_inputs(self.module, self.size, options.dtype, device)
            return self._with_flags(problem.from_inputs(self.module, inputs, self.name))
        if to_run and options.grid is None:
            raise UsageError("a bare kernel needs a grid to run on", way_out="add one, as in --grid 4,2")
        flags = problem.pairs("--arg", options.arg), problem.pairs("--const", options.const)
        kernel = problem.member(self.module, self.name)
        return self._with_flags(problem.from_flags(kernel, *flags, options.grid if to_run else None, device))

    def training(self, device: str, to_run: bool = True) -> Training:
        if self.bare:
            return training.of_bare_kernel(self.problem(device, to_run), self.options.wrt)
        inputs = problem.make_inputs(self.module, self.size, self.options.dtype, device)
        made = training.of_example(self.module, inputs, self.options.wrt, self.name)
        self._with_flags(made.problem)
        return made

    def _with_flags(self, made: Problem) -> Problem:
        made.kernel.strict |= self.options.strict
        made.kernel.schedule = schedule_with(made.kernel.schedule, self.options.schedule)
        return made

    def compile(self, made: Problem) -> CompiledKernel:
        return made.kernel.compile(*made.args, arch=self.options.arch, grid=made.grid, **made.constants)

    def compile_training(self, run: bool) -> tuple[Derivative | None, list[Simulated]]:
        """The first launch of each kernel of both passes. A file of mods has the library's, and no derivative."""
        made = self.training("cpu", run)
        with simulation(arch=self.options.arch), noting_launches(run) as launches, self.strictness():
            made.gradients(made.cotangents())
        derivatives = [x for origin in made.problem.kernel.differentiable.values() for x in origin.fitted.values()]
        first = {launch.compiled: launch for launch in reversed(launches)}
        return next(iter(derivatives), None), [launch for launch in launches if first[launch.compiled] is launch]

    def strictness(self) -> warnings.catch_warnings:
        """With --strict, no generated kernel may step down either."""
        return warnings.catch_warnings(action="error" if self.options.strict else None, category=StepDownWarning)
