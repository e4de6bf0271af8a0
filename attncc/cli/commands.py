"""What each subcommand of `attncc` does."""

import functools
import json
import sys
from argparse import Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from attncc.cli import bench, bench_backward, mods, problem
from attncc.cli.compare import epsilon_of, max_error, worst_row
from attncc.cli.explain import Places, by_line, explanation
from attncc.cli.export import write_bundle
from attncc.cli.problem import Size, UsageError
from attncc.cli.source import Source, gpu_arch, schedule_with
from attncc.driver.call import Simulated, target_for
from attncc.driver.compiled import CompiledKernel
from attncc.driver.derivative import Derivative
from attncc.driver.lowering import IMPORTED, kernel_of
from attncc.driver.modelling import model
from attncc.runtime.bundle import Bundle
from attncc.runtime.files import write_whole
from attncc.schedule import Schedule
from attncc.simulator.machine import simulate
from attncc.simulator.settings import Settings, simulation

_SUFFIXES = {"ttir": "ttir", "gluon": "gluon.py", "ptx": "ptx", "cubin": "cubin", "sass": "sass"}


def _pass_named(stage: str, names: Iterable[str]) -> str | None:
    return next((name for name in names if stage in (name, name.removeprefix("attn-"))), None)


def _stage(compiled: CompiledKernel, stage: str, others: Iterable[str] = ()) -> tuple[str, bytes]:
    """A file's suffix and its content. `others` are more stages for an error to offer."""
    if stage in _SUFFIXES:
        content = getattr(compiled, stage)
        return _SUFFIXES[stage], content if isinstance(content, bytes) else content.encode()
    if (name := _pass_named(stage, compiled.ir)) is None:
        stages = ", ".join(["ttir", *others, *compiled.ir, *list(_SUFFIXES)[1:]])
        raise UsageError(f"this compilation has no stage {stage!r}", way_out=f"choose from {stages}")
    return f"{name}.mlir", compiled.ir[name].encode()


def _training_stage(
    derivative: Derivative | None, kernels: Sequence[CompiledKernel], stage: str
) -> list[tuple[str, bytes]]:
    """One file for a pass that makes the kernels, and otherwise one for each kernel that goes through the stage."""
    derivation = derivative.ir if derivative and stage not in _SUFFIXES else {}
    if name := _pass_named(stage, derivation):
        return [(f"{name}.mlir", derivation[name].encode())]
    if stage not in ("ptx", "cubin", "sass"):
        having = [x for x in kernels if x.is_scheduled and (stage in _SUFFIXES or _pass_named(stage, x.ir))]
        kernels = kernels if stage == IMPORTED else having or kernels
    stages = {compiled.name: _stage(compiled, stage, derivation) for compiled in kernels}
    return [(f"{name}.{suffix}", content) for name, (suffix, content) in stages.items()]


def _write(source: Source, kernels: Sequence[CompiledKernel], files: Sequence[tuple[str, bytes]]) -> None:
    if source.options.output == "-":
        sys.stdout.buffer.write(b"".join(content for _, content in files))
        return
    print(*(compiled.report for compiled in kernels), sep="\n\n")
    for suffix, content in files:
        write_whole(path := Path(source.options.output, f"{source.path.stem}.{suffix}"), content)
        print(f"wrote {path}")


def compile_(options: Namespace) -> int:
    source, stages = Source(options), options.emit or ("ptx", "cubin")
    if options.backward:
        derivative, launches = source.compile_training(run=False)
        kernels = [launch.compiled for launch in launches]
        _write(source, kernels, [file for stage in stages for file in _training_stage(derivative, kernels, stage)])
        return 0
    made = source.problem("cpu", to_run=False)
    compiled = source.compile(made)
    _write(source, [compiled], [_stage(compiled, stage) for stage in stages])
    is_internal = made.kernel.__module__.startswith("attncc.")  # as the library's arguments are
    if "cubin" in stages and options.output != "-" and not is_internal:
        path = write_bundle(
            Path(options.output), source.path.stem, compiled, made.kernel.bind(made.args, made.constants)
        )
        print(f"wrote {path}, for attncc.load: {Bundle(path).signature}")
    return 0


def _device(options: Namespace) -> str:
    suits = gpu_arch() == options.arch
    if options.device == "cuda" and not suits:
        raise UsageError(f"there is no {options.arch} GPU here", way_out="leave out --device to use the simulator")
    return options.device or ("cuda" if suits else "cpu")


def _unscheduled(source: Source, device: str) -> Sequence[torch.Tensor]:
    """A bare kernel's reference is the kernel itself, before any pass."""
    twin = source.problem(device)
    if device == "cuda":
        twin.on_stock_triton({})()
    else:
        call = twin.kernel.bind(twin.args, twin.constants)
        imported = twin.kernel.prepare(call, target_for(torch.device(device)), {}, assemble=False).imported
        simulate(kernel_of(imported), call.args, call.grid(twin.grid), Settings())
    return twin.outputs


def _heading(source: Source, device: str) -> str:
    options = source.options
    place = (
        f"on {torch.cuda.get_device_name()}"
        if device == "cuda"
        else f"in the simulator, on {options.sms} {options.arch} SMs"
    )
    return f"{source.path.name} ran {place}" + ("" if source.bare else f": {options.dtype}, {source.size}")


def _run_backward(source: Source, device: str) -> int:
    if source.bare:
        way_out = "put `make_inputs`, `launch` and `reference` beside it, and leave out --arg and --const"
        raise UsageError("a bare kernel has no reference to check its gradients against", way_out=way_out)
    options, reference = source.options, problem.member(source.module, "reference")
    with simulation(options.sms, options.seed, options.arch), source.strictness():
        verdicts = source.training(device).judge(reference)
    print(_heading(source, device))
    for name, verdict in verdicts.items():
        print(f"gradient of {name}: {verdict}: {'ok' if verdict.is_right else 'WRONG'}")
    return int(not all(verdict.is_right for verdict in verdicts.values()))


def run(options: Namespace) -> int:
    source, device = Source(options), _device(options)
    if options.backward:
        return _run_backward(source, device)
    made = source.problem(device)
    with simulation(options.sms, options.seed, options.arch):
        made.launch()
    print(_heading(source, device))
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


def _places(source: Source, compiled: CompiledKernel) -> Places:
    if getattr(source.module, "launch", None) is not mods.launch:
        return Places()
    inputs = problem.make_inputs(source.module, source.size, source.options.dtype, "cpu")
    return Places(mods.locator(inputs, compiled.imported), "attncc.attention itself")


def explain(options: Namespace) -> int:
    from attncc.cli import picture  # Matplotlib takes half a second to import

    source = Source(options)
    runnable = not source.bare or options.grid is not None
    if options.backward:
        derivative, launches = source.compile_training(runnable)
        if derivative:
            print(f"how the backward pass is made\n\n{by_line(derivative.remarks, Places())}\n")
    else:
        made = source.problem("cpu", to_run=runnable)
        call = made.kernel.bind(made.args, made.constants)
        launches = [Simulated(source.compile(made), call.args, call.grid(made.grid or (1,)))]
    for compiled, args, grid in launches:
        timeline = model(compiled, args, grid) if runnable and compiled.report.specialised else None
        print(explanation(compiled, timeline, _places(source, compiled)), end="\n\n")
        if timeline is None:
            print("no timeline: " + ("the kernel has no roles" if runnable else "that needs --grid and shapes"))
            continue
        infix = f".{compiled.name}" if options.backward else ""
        Path(options.output).mkdir(parents=True, exist_ok=True)
        path = Path(options.output, f"{source.path.stem}{infix}.timeline.png")
        picture.draw(timeline, f"{source.path.name}{infix.replace('.', ': ')}", path)
        print(f"wrote {path}")
    return 0


def bench_(options: Namespace) -> int:
    modules = [problem.load_module(Path(file)) for file in options.files]
    if not torch.cuda.is_available():
        raise UsageError("benchmarks need a GPU, and there is none", way_out="`attncc explain` gives modelled cycles")
    schedule, path = schedule_with(Schedule(), options.schedule), Path(options.output)
    path.parent.mkdir(parents=True, exist_ok=True)
    measure = functools.partial(bench_backward.measure, names=options.wrt) if options.backward else bench.measure
    record = {**bench.environment(), "cases": []}
    for file, module in zip(options.files, modules, strict=True):
        for size in (Size(*shape) for shape in options.shape or [(2, 32, 8192)]):
            case = measure(module, size, options.dtype, options.q_scale, schedule, options.rounds)
            print(f"{file}: {options.dtype}, {size}\n{bench.table(case)}\n", flush=True)
            record["cases"].append({"kernel": Path(file).stem, **case})
            path.write_text(json.dumps(record, indent=1) + "\n")
    print(f"wrote {path}")
    return 0
