"""Cold compile time beside stock Triton's or, given `launch` and a GPU, the host time of a warm launch."""

import os
import subprocess
import sys
import tempfile
import time
import timeit

import torch
import triton
from variants import example

from attncc.cli.problem import Problem, Size, from_inputs, make_inputs
from attncc.frontend.trace import backend_for, specialise
from attncc.target import SM90

NAMES = ("causal", "causal_two_loops", "sigmoid", "matmul")


def small(name: str, device: str) -> Problem:
    module = example(name)
    return from_inputs(module, make_inputs(module, Size(1, 2, 128), "bf16", device))


def compile_once(name: str, compiler: str) -> float:
    problem = small(name, "cpu")
    options, start = example(name).TRITON_OPTIONS, time.perf_counter()
    if compiler == "attncc":
        problem.kernel.compile(*problem.args, **problem.constants)
    else:
        call = problem.kernel.bind(problem.args, problem.constants)
        triton.compile(
            specialise(problem.kernel, SM90, call.bound, call.specialisation), backend_for(SM90).target, options
        )
    return time.perf_counter() - start


def cold_seconds(name: str, compiler: str) -> float:
    """The first compilation of a new process, with empty caches."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"ATTNCC_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
        return float(subprocess.check_output([sys.executable, __file__, name, compiler], env=environment))


def launch_microseconds(name: str) -> list[float]:
    problem = small(name, "cuda")
    times = []
    for launch in (problem.launch, problem.on_stock_triton(example(name).TRITON_OPTIONS)):
        launch()
        times.append(min(timeit.repeat(launch, setup=torch.cuda.synchronize, number=200, repeat=7)) / 200 * 1e6)
    return times


if __name__ == "__main__":
    if sys.argv[1:2] == ["launch"]:
        for name in NAMES:
            print("{}: warm launch {:.1f} us, Triton {:.1f} us".format(name, *launch_microseconds(name)))
    elif len(sys.argv) == 3:
        print(compile_once(*sys.argv[1:]))
    else:
        for name in NAMES:
            turns = [[cold_seconds(name, who) for who in ("attncc", "triton")] for _ in range(5)]
            ours, theirs = map(min, zip(*turns, strict=True))
            print(f"{name}: cold compile {ours:.2f} s, Triton {theirs:.2f} s, {ours / theirs:.1f}x")
