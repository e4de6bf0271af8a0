"""Helpers that several test files share."""

import datetime
import functools
import hashlib
import linecache
import math
import os
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor
from xdsl.parser import Parser

from attncc.cli.compare import epsilon_of, worst_row
from attncc.cli.problem import Size, from_inputs, load_module, make_inputs
from attncc.dialects import make_context, pipe
from attncc.driver.call import target_for
from attncc.driver.lowering import kernel_of
from attncc.frontend.importer import import_kernel
from attncc.frontend.trace import specialise, trace
from attncc.simulator.machine import simulate
from attncc.simulator.settings import Settings
from attncc.target import SM90

ROOT = Path(__file__).parents[3]
E4M3 = torch.float8_e4m3fn
EXAMPLES = sorted(path.stem for path in (ROOT / "examples").glob("*.py"))

on_both_chips = pytest.mark.parametrize(
    "any_device", ["sm90", "sm100", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
"""For a test whose sm100 case runs by default too."""


@functools.cache
def example(name):
    return load_module(ROOT / "examples" / f"{name}.py")


def problem(name, heads=2, length=256, dtype="bf16", device="cpu", batch=1):
    return from_inputs(example(name), make_inputs(example(name), Size(batch, heads, length), dtype, device))


def define(source, **scope):
    """Run source text as a module whose functions Triton can read."""
    file = f"generated_{hashlib.sha256(source.encode()).hexdigest()[:10]}.py"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    scope["__name__"] = file[:-3]
    exec(compile(source, file, "exec"), scope)
    return scope


def randn(*shape, device="cpu", dtype=torch.bfloat16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def nans(*shape, device="cpu", dtype=torch.bfloat16):
    return torch.full(shape, math.nan, device=device, dtype=dtype)


@triton.jit
def matrix(pointer, ROWS: tl.constexpr, COLUMNS: tl.constexpr = 64):
    return pointer + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)


def box(tensor, rows):
    return TensorDescriptor.from_tensor(tensor, [1, rows, tensor.shape[-1]])


def assert_close(actual, expected, narrowest=None, ulps=1.0, eager=None, statistic=False):
    """Each row is within `ulps` of its largest value, in the narrowest type that the result has passed through.

    Rounding the output takes half of one, and rounding the weights can take as much again. Where there is a result
    of `eager` PyTorch's, that sets each row's limit.
    """
    worst = worst_row(actual, expected, epsilon_of(actual, [narrowest or actual.dtype]), ulps, eager, statistic)
    assert worst.is_right, worst


def assert_statistic(actual, expected, ulps=100):
    """For one number a row, such as the LSE, which never passes through 16 bits."""
    assert_close(actual, expected, ulps=ulps, statistic=True)


def assert_matches_reference(name, made):
    first, reference = made.outputs[0], example(name).reference
    narrowest = next((x.dtype for x in made.inputs.values() if getattr(x, "dtype", None) == E4M3), first.dtype)
    for actual, expected, eager in zip(made.outputs, reference(made.inputs), made.as_eager(reference), strict=True):
        if actual.ndim == first.ndim:
            assert_close(actual, expected, narrowest, eager=eager)
        else:
            assert_statistic(actual, expected)


def imported(kernel, args, constants):
    call = kernel.bind(args, constants)
    return import_kernel(trace(specialise(kernel, SM90, call.bound, call.specialisation), SM90)), call


def run_unscheduled(kernel, grid, args, constants, device):
    """The kernel as it was written: on stock Triton, or in the simulator before any pass."""
    if device == "cuda":
        triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))
        triton.jit(kernel.fn)[grid](*args, **constants, num_warps=4, num_stages=1)
    else:
        module, call = imported(kernel, args, constants)
        simulate(kernel_of(module), call.args, call.grid(grid), Settings())


def where_changed(check):
    """An observer of a pipeline. It gives `check` the IR as read back from its text, unless the pass left it alone."""
    seen = set()

    def observe(_, module):
        if (text := str(module)) not in seen:
            seen.add(text)
            check(kernel_of(Parser(make_context(), text).parse_module()))

    return observe


def slow_unless(quick, cases):
    """Parameters for a test, of which only the `quick` ones run by default."""
    marked = ((case, () if case in quick else pytest.mark.slow) for case in cases)
    return [pytest.param(*(case if isinstance(case, tuple) else (case,)), marks=marks) for case, marks in marked]


def join_group(folder, rank, ranks):
    """Of gloo processes on the loopback interface."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(minutes=5), ranks, rank)


def arch_of(device):
    return target_for(torch.empty(0, device=device).device).name


def consumers_of(compiled):
    return sum(map(pipe.is_consumer, pipe.roles_of(compiled.lowered.kernel)))


def remarks(compiled):
    return "\n".join(str(remark) for remark in compiled.lowered.remarks)
