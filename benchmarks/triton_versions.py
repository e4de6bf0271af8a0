"""Check and time cubins from several versions of Triton, in one run beside FlashAttention-3.

Each folder holds the bundles that one version wrote, on any machine:

    pip install --no-deps --target tritons/3.9 'triton==3.9.*'
    PYTHONPATH=tritons/3.9 attncc compile examples/causal.py -o bundles/3.9
    python benchmarks/triton_versions.py bundles/* -o benchmarks/results/triton_versions.json

Every bundle is checked against its reference. Those that the first folder has too are timed.
"""

import argparse
import functools
import json
import sys
from pathlib import Path

import torch
from variants import example

import attncc
from attncc.cli import bench
from attncc.cli.compare import max_error, tolerance
from attncc.cli.problem import Problem, Size, from_inputs, make_inputs
from attncc.runtime import timing
from attncc.runtime.manifest import SUFFIX

CHECKED, TIMED = Size(1, 4, 2048 + 96), Size(2, 32, 8192)
"""A bundle takes only multiples of 16 where it was compiled for one, and `top_k.py` keeps half of the length."""


def prepared(name: str, size: Size) -> Problem:
    return from_inputs(example(name), make_inputs(example(name), size, "bf16", "cuda"))


def runner(folder: Path, name: str, problem: Problem) -> bench.Runner:
    launch, plain = attncc.load(folder, name)[problem.grid], [getattr(arg, "base", arg) for arg in problem.args]
    return lambda: (launch(*plain), problem.outputs[0])[1]


def check(folder: Path, name: str) -> dict[str, float | bool]:
    problem = prepared(name, CHECKED)
    runner(folder, name, problem)()
    pairs = list(zip(problem.outputs, example(name).reference(problem.inputs), strict=True))
    right = all(max_error(*pair) <= tolerance(*pair, problem.types) for pair in pairs)
    print(f"{folder}/{name}: {'ok' if right else 'WRONG'}")
    return {"max_error": max_error(*pairs[0]), "right": right}


def times(folders: list[Path], name: str) -> dict[str, dict[str, float]]:
    problem = prepared(name, TIMED)
    runners = {folder.name: runner(folder, name, problem) for folder in folders}
    if name == "causal":
        runners["fa3"] = functools.partial(bench.LIBRARIES["fa3"], *(problem.inputs[x] for x in "qkv"), True)
    first = runners[folders[0].name]().clone()
    for label, run in runners.items():
        problem.outputs[0].fill_(torch.nan)
        assert max_error(run(), first) <= 2 * tolerance(first, first), f"{label} differs at full size"
    return {f"{regime}_ms": timing.race(runners, regime, rounds=3) for regime in ("sustained", "burst")}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("-o", "--output", type=Path, default="triton_versions.json")
    options = parser.parse_args()
    held = {x: sorted(path.name.removesuffix(SUFFIX) for path in x.glob(f"*{SUFFIX}")) for x in options.folders}
    checks = {folder.name: {name: check(folder, name) for name in names} for folder, names in held.items()}
    record = {**bench.environment(), "checked": vars(CHECKED), "checks": checks, "timed": vars(TIMED), "kernels": {}}
    for name in held[options.folders[0]]:
        record["kernels"][name] = times([folder for folder in held if name in held[folder]], name)
        print(name, record["kernels"][name])
        options.output.write_text(json.dumps(record, indent=1) + "\n")
    sys.exit(not all(result["right"] for results in checks.values() for result in results.values()))
