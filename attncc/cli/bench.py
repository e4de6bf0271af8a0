"""`attncc bench`: a kernel beside its peers, in one process, on random data, with the outputs checked."""

import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from types import ModuleType
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from triton.runtime.errors import OutOfResources

from attncc.cli.compare import max_error, tolerance
from attncc.cli.problem import Problem, Size, UsageError, from_inputs, make_inputs, member
from attncc.driver.call import target_for
from attncc.library import api
from attncc.runtime import timing
from attncc.schedule import Schedule

OURS, TRITON = "attncc", "triton"
_CHECKED_HEADS = 4
"""The fp64 reference holds all the scores, so it sees only this many heads."""

Runner = Callable[[], torch.Tensor]
"""Launches a candidate, and returns its first output."""


def _flash(module: str, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    attend = importlib.import_module(module).flash_attn_func
    output = attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), causal=causal)
    return (output[0] if isinstance(output, tuple) else output).transpose(1, 2)


def _cudnn(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


LIBRARIES = {
    "fa3": functools.partial(_flash, "fa3_fwd_interface"),
    "fa4": functools.partial(_flash, "flash_attn.cute"),
    "cudnn": _cudnn,
    "library": lambda q, k, v, causal: api.attention(q, k, v, causal=causal),
}
_PEERS = {"sm90": ("fa3", "cudnn"), "sm100": ("fa4", "cudnn")}


def _runners(module: ModuleType, problem: Problem, schedule: Schedule, causal: dict[str, bool]) -> dict[str, Runner]:
    def with_output(launch: Callable[[], object]) -> Runner:
        return lambda: (launch(), problem.outputs[0])[1]

    stock = problem.on_stock_triton(getattr(module, "TRITON_OPTIONS", {}))
    runners = {OURS: with_output(functools.partial(problem.launch, schedule=schedule)), TRITON: with_output(stock)}
    for name, flag in causal.items():
        runners[name] = functools.partial(LIBRARIES[name], *(problem.inputs[x] for x in "qkv"), flag)
    return runners


def matching_libraries(
    names: Sequence[str], inputs: dict[str, Any], expected: torch.Tensor, skipped: dict[str, str]
) -> dict[str, bool]:
    """The libraries whose plain attention, causal or not, is what the reference computes."""
    found = {}
    for name in names:
        try:
            for causal in (True, False) if all(x in inputs for x in "qkv") else ():
                output = LIBRARIES[name](inputs["q"], inputs["k"], inputs["v"], causal)
                if output.shape == expected.shape and max_error(output, expected) <= tolerance(output, expected):
                    found[name] = causal
            if name not in found:
                skipped[name] = "it does not compute this variant"
        except (ImportError, RuntimeError) as error:
            skipped[name] = "it is not installed" if isinstance(error, ImportError) else str(error).splitlines()[0]
    return found


def _outputs(problem: Problem, runners: dict[str, Runner], skipped: dict[str, str]) -> dict[str, torch.Tensor]:
    outputs = {}
    for name, run in runners.items():
        problem.outputs[0].fill_(torch.nan)
        try:
            outputs[name] = run().clone()
        except OutOfResources as error:
            if name == OURS:
                raise
            skipped[name] = f"out of {error.name}"
    return outputs


def scaled_inputs(module: ModuleType, size: Size, dtype: str, q_scale: float) -> dict[str, Any]:
    inputs = make_inputs(module, size, dtype, "cuda")
    return {**inputs, "q": inputs["q"] * q_scale} if q_scale != 1 else inputs


def measure(
    module: ModuleType, size: Size, dtype: str, q_scale: float, schedule: Schedule, rounds: int
) -> dict[str, Any]:
    def prepare(size: Size) -> Problem:
        return from_inputs(module, scaled_inputs(module, size, dtype, q_scale))

    skipped: dict[str, str] = {}
    small = prepare(Size(1, min(size.heads, _CHECKED_HEADS), size.length))
    expected = member(module, "reference")(small.inputs)[0]
    libraries = matching_libraries(_PEERS[target_for(expected.device).name], small.inputs, expected, skipped)
    outputs = _outputs(small, _runners(module, small, schedule, libraries), skipped)
    errors = {name: max_error(output, expected) for name, output in outputs.items()}
    if errors[OURS] > tolerance(outputs[OURS], expected, small.types):
        raise UsageError(f"the kernel is off its reference by {errors[OURS]:.3g}, so it is not timed")

    full = prepare(size)
    runners = {name: run for name, run in _runners(module, full, schedule, libraries).items() if name in errors}
    outputs = _outputs(full, runners, skipped)
    for name, output in outputs.items():
        if (gap := max_error(outputs[OURS], output)) > 2 * tolerance(output, output, full.types):
            raise UsageError(f"at full size the kernel is off {name} by {gap:.3g}, so it is not timed")
    del outputs, expected

    flops = module.flops(full.inputs) if hasattr(module, "flops") else None
    results = race(runners, errors, dict.fromkeys(runners, flops), rounds)
    case = {**vars(size), "dtype": dtype, "q_scale": q_scale, "schedule": str(schedule)}
    return {**case, "results": results, "skipped": skipped}


def race(
    runners: Mapping[str, Callable[[], object]],
    errors: Mapping[str, float],
    flops: Mapping[str, float | None],
    rounds: int,
) -> dict[str, dict[str, Any]]:
    results: dict[str, dict[str, Any]] = {name: {"max_error": error} for name, error in errors.items()}
    for regime in ("sustained", "burst"):
        times = timing.race(runners, regime, rounds if regime == "sustained" else min(rounds, 3))
        for name, ms in times.items():
            tflops = (work := flops[name]) and work / ms / 1e9
            results[name][regime] = {"ms": ms, "tflops": tflops, "attncc_speedup": ms / times[OURS]}
    return results


def environment() -> dict[str, Any]:
    versions = {name: metadata.version(name) for name in ("torch", "triton")}
    return {"gpu": torch.cuda.get_device_name(), **versions, "cudnn": torch.backends.cudnn.version()}


def table(case: dict[str, Any]) -> str:
    lines = [f"{'':8}{'sustained':>26}{'burst':>26}", f"{'':8}{'      ms  TFLOP/s  speed-up' * 2}  max error"]
    for name, result in case["results"].items():
        cells = (result[regime] for regime in ("sustained", "burst"))
        text = "".join(f"{cell['ms']:8.3f}{cell['tflops'] or 0:9.0f}{cell['attncc_speedup']:9.3f}x" for cell in cells)
        lines.append(f"{name:8}{text}{result['max_error']:11.4f}")
    return "\n".join(lines + [f"{name} is left out: {reason}" for name, reason in case["skipped"].items()])
