"""The examples' generated backward passes, beside their own forward passes and beside those written by hand.

Needs an H100.
"""

import functools
import sys
from pathlib import Path

from harness import Measure, main, time_race

from attncc.cli import bench_backward, training
from attncc.cli.problem import Size, load_module, make_inputs

ROOT, DEVICE = Path(__file__).parents[1], "cuda"
CHECKED, TIMED = Size(1, 2, 2048), Size(2, 32, 8192)

EXAMPLES = [
    "causal",
    "causal_two_loops",
    "full",
    "sigmoid",
    "window_softcap",
    "streaming",
    "bias",
    "pointers",
    "max_logit",
    "dropout",
    "power",
    "differential",
    "matmul",
    "stick_breaking",
    "linear",
]

IS_CAUSAL = {"causal": True, "causal_two_loops": True, "full": False, "library_forward": True}
"""The cases that `attncc.attention` computes too."""


def case(path: Path) -> Measure:
    module, libraries = load_module(path), {"library": IS_CAUSAL[path.stem]} if path.stem in IS_CAUSAL else {}

    def prepare(size: Size) -> training.Training:
        inputs = make_inputs(module, size, "bf16", DEVICE)
        return training.of_example(module, inputs, ["q", "k", "v"] if "q" in inputs else None)

    errors = bench_backward.checked_errors(module, prepare(CHECKED), libraries)

    def measure(rounds: int) -> dict:
        made = prepare(TIMED)
        passes = bench_backward.backward_passes(made, libraries)
        if path.stem == "sigmoid":
            by_hand = load_module(path.with_stem("sigmoid_backward")).SigmoidAttention
            out = by_hand.apply(*made.variables.values(), made.problem.inputs["bias"])
            passes["by hand"] = training.backward_of([out], made.variables, made.cotangents())
        bench_backward.check_agreement(passes)
        runners = {**passes, bench_backward.FORWARD: made.problem.launch}
        return time_race(runners, 0, {name: {"max_error": errors.get(name)} for name in runners}, rounds)

    return measure


PATHS = [*(ROOT / "examples" / f"{name}.py" for name in EXAMPLES), ROOT / "benchmarks" / "library_forward.py"]

if __name__ == "__main__":
    sys.exit(main({path.stem: functools.partial(case, path) for path in PATHS}, __doc__, __file__))
