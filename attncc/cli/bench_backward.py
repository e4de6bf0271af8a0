"""`attncc bench --backward`: the backward pass beside its peers' and its own forward pass, with gradients checked."""

from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from attncc.cli import bench
from attncc.cli.compare import max_error, tolerance
from attncc.cli.problem import Size, UsageError, member
from attncc.cli.training import Training, backward_of, of_example
from attncc.schedule import Schedule

FORWARD = "forward"
PEERS = ("library", "fa4", "cudnn")
_CHECKED_HEADS = 2
"""Autograd on the fp64 reference keeps several copies of all the scores."""

_WORK = 2.5
"""By convention a backward pass counts as five matmuls for the forward pass's two."""

Backward = Callable[[], dict[str, Tensor]]


def backward_passes(training: Training, libraries: Mapping[str, bool]) -> dict[str, Backward]:
    """As in training, only the first output has a cotangent. `libraries` says which of them are to be causal."""
    inputs, outputs = training.problem.inputs | dict(training.variables), {bench.OURS: training.forward()}
    for name, causal in libraries.items():
        outputs[name] = [bench.LIBRARIES[name](inputs["q"], inputs["k"], inputs["v"], causal)]
    cotangents = training.cotangents(1)
    return {name: backward_of(given, training.variables, cotangents) for name, given in outputs.items()}


def checked_errors(module: ModuleType, small: Training, libraries: Mapping[str, bool]) -> dict[str, float]:
    """Each candidate's largest error in any gradient."""
    reference = member(module, "reference")
    for name, verdict in small.judge(reference, 1).items():
        if not verdict.is_right:
            raise UsageError(f"the gradient of {name} is wrong, so it is not timed: {verdict}")
    exact = small.expected(reference, small.cotangents(1))
    passes = backward_passes(small, libraries)
    return {name: max(max_error(x, exact[key]) for key, x in run().items()) for name, run in passes.items()}


def check_agreement(passes: Mapping[str, Backward]) -> None:
    ours = passes[bench.OURS]()
    for peer, run in passes.items():
        for name, theirs in run().items():
            if (gap := max_error(ours[name], theirs)) > 2 * tolerance(theirs, theirs, [x.dtype for x in ours.values()]):
                raise UsageError(f"at full size the gradient of {name} is off {peer} by {gap:.3g}, so it is not timed")


def measure(
    module: ModuleType,
    size: Size,
    dtype: str,
    q_scale: float,
    schedule: Schedule,
    rounds: int,
    names: Sequence[str] | None = None,
) -> dict[str, Any]:
    def prepare(size: Size) -> Training:
        made = of_example(module, bench.scaled_inputs(module, size, dtype, q_scale), names)
        made.problem.kernel.schedule = schedule if schedule != Schedule() else made.problem.kernel.schedule
        return made

    skipped: dict[str, str] = {}
    small = prepare(Size(1, min(size.heads, _CHECKED_HEADS), size.length))
    with torch.no_grad():
        small.problem.launch()
        expected = member(module, "reference")(small.problem.inputs)[0]
    libraries = bench.matching_libraries(PEERS, small.problem.inputs, expected, skipped)
    errors = checked_errors(module, small, libraries) | {FORWARD: max_error(small.problem.outputs[0], expected)}

    full = prepare(size)
    check_agreement(passes := backward_passes(full, libraries))
    work = module.flops(full.problem.inputs) if hasattr(module, "flops") else None
    flops = dict.fromkeys(passes, work and _WORK * work) | {FORWARD: work}
    results = bench.race({**passes, FORWARD: full.problem.launch}, errors, flops, rounds)
    case = {**vars(size), "dtype": dtype, "q_scale": q_scale, "schedule": str(full.problem.kernel.schedule)}
    return {**case, "gradients": list(full.variables), "results": results, "skipped": skipped}
