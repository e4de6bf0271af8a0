"""What each subcommand of `attncc` does."""

import json
import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from types import ModuleType

import torch

from attncc.cli import bench, problem
from attncc.cli.compare import epsilon_of, max_error, worst_row
from attncc.cli.export import write_bundle
from attncc.cli.problem import Problem, Size, UsageError
from attncc.driver.call import target_for
from attncc.driver.compiled import CompiledKernel
from attncc.driver.lowering import kernel_of
from attncc.driver.modelling import model
from attncc.runtime.bundle import Bundle
from attncc.runtime.files import write_whole
from attncc.schedule import Schedule
from attncc.simulator.machine import simulate
from attncc.simulator.settings import Settings, simulation
from attncc.target import BY_CAPABILITY, SM90

_SUFFIXES = {"ttir": "ttir", "gluon": "gluon.py", "ptx": "ptx", "cubin": "cubin", "sass": "sass"}


def _schedule(base: Schedule, flags: Sequence[str]) -> Schedule:
    changes = {name: problem.constant(text) for name, text in problem.pairs("--schedule", flags).items()}
    names = [field.name for field in fields(Schedule)]
    if unknown := changes.keys() - set(names):
        raise UsageError(f"a schedule has no {', '.join(sorted(unknown))}", way_out=f"choose from {', '.join(names)}")
    try:
        return replace(base, **changes)
    except ValueError as error:
        raise UsageError(str(error)) from None


class _Input:
    """The FILE or FILE:NAME of a command line."""

    def __init__(self, options: Namespace):
        path, _, name = (options.file, "", "kernel") if Path(options.file).exists() else options.file.rpartition(":")
        self.options, self.path, self.name = options, Path(path or options.file), name if path else "kernel"
        options.arch = options.arch or _gpu_arch() or SM90.name
        self.module: ModuleType = problem.load_module(self.path)
        self.bare = bool(options.arg or options.const)
        self.size = Size(options.batch, options.heads, options.length)

    def problem(self, device: str, to_run: bool = True) -> Problem:
        options = self.options
        if not self.bare:
            made = problem.from_inputs(
                self.module, problem.make_inputs(self.module, self.size, options.dtype, device), self.name
            )
        elif to_run and options.grid is None:
            raise UsageError("a bare kernel needs a grid to run on", way_out="add one, as in --grid 4,2")
        else:
            flags = problem.pairs("--arg", options.arg), problem.pairs("--const", options.const)
            made = problem.from_flags(
                problem.member(self.module, self.name), *flags, options.grid if to_run else None, device
            )
        made.kernel.strict |= options.strict
        made.kernel.schedule = _schedule(made.kernel.schedule, options.schedule)
        return made

    def compile(self, made: Problem) -> CompiledKernel:
        return made.kernel.compile(*made.args, arch=self.options.arch, grid=made.grid, **made.constants)


def _stage(compiled: CompiledKernel, stage: str) -> tuple[str, bytes]:
    if stage in _SUFFIXES:
        content = getattr(compiled, stage)
        return _SUFFIXES[stage], content if isinstance(content, bytes) else content.encode()
    name = next((name for name in compiled.ir if stage in (name, name.removeprefix("attn-"))), None)
    if name is None:
        stages = ", ".join(["ttir", *compiled.ir, *list(_SUFFIXES)[1:]])
        raise UsageError(f"this compilation has no stage {stage!r}", way_out=f"choose from {stages}")
    return f"{name}.mlir", compiled.ir[name].encode()


def compile_(options: Namespace) -> int:
    source = _Input(options)
    made = source.problem("cpu", to_run=False)
    compiled, names = source.compile(made), options.emit or ("ptx", "cubin")
    stages = [_stage(compiled, stage) for stage in names]
    if options.output == "-":
        sys.stdout.buffer.write(b"".join(content for _, content in stages))
        return 0
    print(compiled.report)
    for suffix, content in stages:
        write_whole(path := Path(options.output, f"{source.path.stem}.{suffix}"), content)
        print(f"wrote {path}")
    if "cubin" in names and not made.kernel.__module__.startswith("attncc."):  # the library's arguments are internal
        path = write_bundle(
            Path(options.output), source.path.stem, compiled, made.kernel.bind(made.args, made.constants)
        )
        print(f"wrote {path}, for attncc.load: {Bundle(path).signature}")
    return 0


def _gpu_arch() -> str | None:
    major, minor = torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)
    target = BY_CAPABILITY.get(10 * major + minor)
    return target.name if target else None


def _device(options: Namespace) -> str:
    suits = _gpu_arch() == options.arch
    if options.device == "cuda" and not suits:
        raise UsageError(f"there is no {options.arch} GPU here", way_out="leave out --device to use the simulator")
    return options.device or ("cuda" if suits else "cpu")


def _unscheduled(source: _Input, device: str) -> Sequence[torch.Tensor]:
    """A bare kernel's reference is the kernel itself, before any pass."""
    twin = source.problem(device)
    if device == "cuda":
        twin.on_stock_triton({})()
    else:
        call = twin.kernel.bind(twin.args, twin.constants)
        imported = twin.kernel.prepare(call, target_for(torch.device(device)), {}, assemble=False).imported
        simulate(kernel_of(imported), call.args, call.grid(twin.grid), Settings())
    return twin.outputs


def run(options: Namespace) -> int:
    source, device = _Input(options), _device(options)
    made = source.problem(device)
    with simulation(options.sms, options.seed, options.arch):
        made.launch()
    place = (
        f"on {torch.cuda.get_device_name()}"
        if device == "cuda"
        else f"in the simulator, on {options.sms} {options.arch} SMs"
    )
    print(f"{source.path.name} ran {place}" + ("" if source.bare else f": {options.dtype}, {source.size}"))
    if source.bare:
        expected, eager = _unscheduled(source, device), [None] * len(made.outputs)
    else:
        reference = problem.member(source.module, "reference")
        expected, eager = reference(made.inputs), made.as_eager(reference)
    wrong = False
    for index, (actual, exact, inexact) in enumerate(zip(made.outputs, expected, eager, strict=True)):
        statistic = actual.ndim < made.outputs[0].ndim
        worst = worst_row(actual, exact, epsilon_of(actual, made.types), 2, inexact, statistic)
        verdict = "ok" if worst.is_right else "WRONG"
        print(f"output {index}: max error {max_error(actual, exact):.3g}; {worst}: {verdict}")
        wrong |= not worst.is_right
    return int(wrong)


def explain(options: Namespace) -> int:
    from attncc.cli import explain  # Matplotlib takes half a second to import

    source = _Input(options)
    runnable = not source.bare or options.grid is not None
    made = source.problem("cpu", to_run=runnable)
    compiled = source.compile(made)
    print(f"{compiled.report}\n\n{explain.by_line(compiled.report.remarks)}\n")
    if not runnable or not compiled.report.specialised:
        print("no timeline: " + ("the kernel has no roles" if runnable else "that needs --grid and shapes"))
        return 0
    call = made.kernel.bind(made.args, made.constants)
    timeline = model(compiled, call, call.grid(made.grid))
    Path(options.output).mkdir(parents=True, exist_ok=True)
    explain.draw(timeline, source.path.name, path := Path(options.output, f"{source.path.stem}.timeline.png"))
    print(f"{explain.summary(timeline)}\nwrote {path}")
    return 0


def bench_(options: Namespace) -> int:
    modules = [problem.load_module(Path(file)) for file in options.files]
    if not torch.cuda.is_available():
        raise UsageError("benchmarks need a GPU, and there is none", way_out="`attncc explain` gives modelled cycles")
    schedule, path = _schedule(Schedule(), options.schedule), Path(options.output)
    path.parent.mkdir(parents=True, exist_ok=True)
    record = {**bench.environment(), "cases": []}
    for file, module in zip(options.files, modules, strict=True):
        for size in (Size(*shape) for shape in options.shape or [(2, 32, 8192)]):
            case = bench.measure(module, size, options.dtype, options.q_scale, schedule, options.rounds)
            print(f"{file}: {options.dtype}, {size}\n{bench.table(case)}\n", flush=True)
            record["cases"].append({"kernel": Path(file).stem, **case})
            path.write_text(json.dumps(record, indent=1) + "\n")
    print(f"wrote {path}")
    return 0
