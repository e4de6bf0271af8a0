"""The causal example's emitted Gluon, compiled and launched by Triton alone, beside FlashAttention-3."""

import tempfile
from pathlib import Path

from variants import example

from attncc.cli.bench import LIBRARIES
from attncc.cli.compare import max_error, tolerance
from attncc.cli.problem import Size, from_inputs, load_module, make_inputs
from attncc.runtime.timing import race

if __name__ == "__main__":
    causal = example("causal")
    problem = from_inputs(causal, make_inputs(causal, Size(2, 32, 8192), "bf16", "cuda"))
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "emitted.py")).write_text(
            problem.kernel.compile(*problem.args, **problem.constants).gluon
        )
        emitted = load_module(path)
    launches = {
        "gluon": lambda: emitted.launch(problem.grid, *problem.args),
        "fa3": lambda: LIBRARIES["fa3"](*problem.inputs.values(), True),
    }
    _, expected = (launch() for launch in launches.values())
    assert max_error(problem.outputs[0], expected) <= tolerance(expected, expected)
    for regime in ("sustained", "burst"):
        times = race(launches, regime, rounds=3)
        print(f"{regime}: {times['fa3'] / times['gluon']:.3f}x FlashAttention-3")
