"""What attncc costs on the host.

    overheads.py           cold compile times, beside stock Triton's
    overheads.py masks     the cold compile time of an `or` of spans, beside a causal mask's
    overheads.py launch    the host time of a warm launch, which needs a GPU

Each cold time is the best of some new processes with empty caches. Each process first compiles another kernel, which
keeps one-off work, such as Triton's hashing of itself, out of the figure.
"""

import argparse
import functools
import multiprocessing
import operator
import os
import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
import triton
from variants import example

from attncc.cli.problem import Problem, Size, from_inputs, make_inputs
from attncc.frontend.trace import backend_for, specialise
from attncc.library.api import make_request
from attncc.library.planning.request import Inputs
from attncc.library.running import forward
from attncc.target import SM90

NAMES = ("causal", "causal_two_loops", "sigmoid", "matmul")
SPANS = [(256 * index, 256 * index + 200) for index in range(16)]


def causal(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx


def spans_of_keys(b, h, q_idx, kv_idx):
    return functools.reduce(operator.or_, [(kv_idx >= start) & (kv_idx < end) for start, end in SPANS])


def spans_of_both(b, h, q_idx, kv_idx):
    """Each span attends to itself."""
    inside = [(q_idx >= start) & (q_idx < end) & (kv_idx >= start) & (kv_idx < end) for start, end in SPANS]
    return functools.reduce(operator.or_, inside)


MASKS = {mask.__name__: mask for mask in (causal, spans_of_keys, spans_of_both)}


class Seconds(NamedTuple):
    wall: float
    cpu: float
    """Of the process and its children, such as ptxas. It is the steadier figure on a busy machine."""

    def __str__(self) -> str:
        return f"{self.wall:.2f} s ({self.cpu:.2f} s of CPU)"

    def over(self, other: "Seconds") -> str:
        return f"{self.wall / other.wall:.1f}x ({self.cpu / other.cpu:.1f}x)"


Compiler = Callable[[str], Callable[[], object]]
"""Sets up the problem of that name, and returns the function that compiles it."""


def small(name: str, device: str) -> Problem:
    module = example(name)
    return from_inputs(module, make_inputs(module, Size(1, 2, 128), "bf16", device))


def with_attncc(name: str) -> Callable[[], object]:
    problem = small(name, "cpu")
    return lambda: problem.kernel.compile(*problem.args, **problem.constants)


def with_triton(name: str) -> Callable[[], object]:
    problem, options = small(name, "cpu"), example(name).TRITON_OPTIONS
    call = problem.kernel.bind(problem.args, problem.constants)
    source = specialise(problem.kernel, SM90, call.bound, call.specialisation)
    return lambda: triton.compile(source, backend_for(SM90).target, options)


def with_library(name: str) -> Callable[[], object]:
    """The kernel that `attncc.attention` would launch for a mask."""
    x = torch.empty(1, 2, 4096, 128, dtype=torch.bfloat16)

    def compile_kernel() -> object:
        plan, *arguments = forward.stage(make_request(Inputs(x, x, x), (None, None), None, None, None, MASKS[name]))
        return plan.attend.kernel.compile(*arguments, *plan.attend.fixed)

    return compile_kernel


def _time_in_this_process(compiler: Compiler, name: str) -> Seconds:
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(ATTNCC_CACHE_DIR=cache, TRITON_CACHE_DIR=cache)
        (with_triton if compiler is with_triton else with_attncc)("sigmoid" if name == "matmul" else "matmul")()
        compile_kernel = compiler(name)
        wall, cpu = time.perf_counter(), sum(os.times()[:4])
        compile_kernel()
        return Seconds(time.perf_counter() - wall, sum(os.times()[:4]) - cpu)


def cold_seconds(compiler: Compiler, name: str, runs: int) -> Seconds:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
        times = [processes.submit(_time_in_this_process, compiler, name).result() for _ in range(runs)]
    return Seconds(min(each.wall for each in times), min(each.cpu for each in times))


def launch_microseconds(name: str) -> list[float]:
    problem = small(name, "cuda")
    times = []
    for launch in (problem.launch, problem.on_stock_triton(example(name).TRITON_OPTIONS)):
        launch()
        times.append(min(timeit.repeat(launch, setup=torch.cuda.synchronize, number=200, repeat=7)) / 200 * 1e6)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", nargs="?", choices=("compile", "masks", "launch"), default="compile")
    parser.add_argument("--examples", nargs="+", default=NAMES)
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    if args.what == "launch":
        for name in args.examples:
            print("{}: warm launch {:.1f} us, Triton {:.1f} us".format(name, *launch_microseconds(name)))
    elif args.what == "masks":
        times = {name: cold_seconds(with_library, name, args.runs) for name in MASKS}
        for name, seconds in times.items():
            print(f"{name}: cold compile {seconds}, {seconds.over(times['causal'])}")
    else:
        for name in args.examples:
            ours, theirs = (cold_seconds(compiler, name, args.runs) for compiler in (with_attncc, with_triton))
            print(f"{name}: cold compile {ours}, Triton {theirs}, {ours.over(theirs)}")


if __name__ == "__main__":
    main()
