"""What can be learnt of a case without a GPU: what attncc makes of it, and whether that computes the same values."""

import collections
import contextlib
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp

import attncc
from attncc.dialects import pipe, tile
from attncc.dialects.syntax import source_line
from attncc.dialects.types import shape_of
from attncc.driver.lowering import run_pipeline
from attncc.errors import SourceLine
from attncc.passes.analysis.awaited_loads import awaited_loads
from swap import sides
from swap.cases import Case, Inputs, label
from swap.launches import Launch, launches_of
from swap.outputs import Reference


def _loads_not_prefetched(compiled: attncc.CompiledKernel) -> Iterator[str]:
    """The loads that a remark names, and any other that a consumer waits for in a loop."""
    shapes: dict[SourceLine | None, set[str]] = collections.defaultdict(set)
    for role in pipe.roles_of(compiled.lowered.kernel):
        if pipe.is_consumer(role):
            for load in (load for load in awaited_loads(role) if isinstance(load, tile.LoadOp)):
                shapes[source_line(load)].add("x".join(map(str, shape_of(load.result))) or "scalar")
    lines = {where: f"a consumer loads this in a loop ({', '.join(sorted(own))})" for where, own in shapes.items()}
    lines |= {r.where: r.text for r in compiled.report.remarks if not r.applied and "prefetch" in r.text}
    for where, text in lines.items():
        yield f"{Path(where.file).name}:{where.line}: {text}" if where else text


class _SavedError(Exception):
    """Ends the pipeline early."""


def _save_ir(launch: Launch, after: str, path: Path) -> None:
    """It runs no later pass, so it serves kernels that one of those refuses."""

    def observe(name: str, module: ModuleOp) -> None:
        if name == after:
            path.write_text(f"{module!s}\n")
            raise _SavedError

    compiled = sides.traced(launch)
    with contextlib.suppress(_SavedError):
        run_pipeline(compiled.imported, compiled.options, observe)
        raise LookupError(f"there is no pass named {after}")


def describe(case: Case, number: int, ir: tuple[str, Path] | None, remarks: bool) -> tuple[bool, Sequence[str]]:
    """Compiles one configuration. Returns whether it went well, and the lines to print."""
    launch = launches_of(case, Inputs("cpu", filled=False), lambda earlier: None)[number]
    if ir:
        with contextlib.suppress(attncc.UnsupportedError):  # the verdict gives the reason
            _save_ir(launch, ir[0], ir[1] / f"{case.name}{f'.{number}' if number else ''}.mlir")
    start = time.monotonic()
    compiled = sides.compile_ours(launch)
    report = compiled.report
    lines = [f"{sides.verdict(report)} ({time.monotonic() - start:.1f} s)"]
    if report.specialised:
        roles = ", ".join(f"{role.name} {role.warps}w/{role.registers}r" for role in report.roles)
        lines.append(f"{roles}; spills {report.spilled_bytes} bytes; schedule: {report.schedule}")
        lines += ["ptxas serialised the matmuls"] * report.serialised
        lines += _loads_not_prefetched(compiled)
    if remarks:
        lines += [f"{f'line {r.where.line}: ' if r.where else ''}{r}" for r in report.remarks]
    return True, lines


def check(case: Case, number: int) -> tuple[bool, Sequence[str]]:
    """Simulates one configuration at a tiny size, beside the project's own configuration unscheduled."""
    launches = launches_of(case, Inputs("cpu", tiny=True), sides.simulate_unscheduled)
    reference = Reference(launches[0].tensors, sides.runner(sides.STOCK, launches[0]), case.scratch)
    reference.restore()
    launches[number].run_hook()
    compiled = sides.runner(sides.OURS, launches[number])()
    assert isinstance(compiled, attncc.CompiledKernel)
    found = reference.difference()
    text = f"{'agrees' if found.agrees else 'DIFFERS'}: largest {found.largest:.1e}, norm {found.norm:.1e}"
    return found.agrees, [text + ("" if compiled.is_scheduled else " (it steps down)")]


def heading(case: Case, number: int) -> str:
    return f"{case.name} [{number}: {label(case.configs[number])}]"
