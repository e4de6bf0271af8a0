"""`attncc.attention` in FP8: its error, and its speed beside FlashAttention-3's FP8 kernel and our own bf16.

Needs an H100, and `pip install fa3-fwd`.
"""

import argparse
import functools
import json
import multiprocessing
from pathlib import Path
from typing import Any

import torch

import attncc
from attncc.cli.bench import environment
from attncc.library import forward
from attncc.library.api import band_of, make_request
from attncc.library.fp8.run import stage
from attncc.library.reference import reference
from attncc.library.request import Inputs
from attncc.runtime import timing

DEVICE, E4M3 = "cuda", torch.float8_e4m3fn
BATCH, HEADS, LENGTH, DIM, BLOCK = 2, 32, 8192, 128, 128
CHECKED_ROWS, TOLERANCE = 256, 0.07
"""An output is timed only if the RMS error of its last rows is within this share of their RMS."""


def inputs_of(batch: int, length: int, dim: int, outliers: bool = False) -> list[torch.Tensor]:
    """Normal values, laid out as in a model. With `outliers`, 0.1% get a normal term of standard deviation 10."""
    options = dict(generator=torch.Generator(DEVICE).manual_seed(0), device=DEVICE)

    def draw(*shape: int) -> torch.Tensor:
        x = torch.randn(shape, **options)
        return x + 10 * torch.randn(shape, **options) * (torch.rand(shape, **options) < 1e-3) if outliers else x

    return [draw(batch, length, HEADS, dim).bfloat16().transpose(1, 2) for _ in "qkv"]


def quantise(x: torch.Tensor, by_block: bool) -> tuple[torch.Tensor, torch.Tensor]:
    blocks = x.float().unflatten(2, (-1, BLOCK))
    scale = (blocks.abs().amax((3, 4), keepdim=True) if by_block else blocks.abs().max()) / 448
    return (blocks / scale).to(E4M3).flatten(2, 3), scale.flatten(2) if by_block else scale


def rotate(x: torch.Tensor) -> torch.Tensor:
    matrix = functools.reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * (DIM.bit_length() - 1))
    signs = torch.randint(2, (DIM, 1), generator=torch.Generator().manual_seed(0)) * 2 - 1
    return x.float() @ (signs * matrix / DIM**0.5).to(DEVICE)


def prequantised(inputs: list[torch.Tensor], by_block: bool) -> torch.Tensor:
    narrow, (q_scale, k_scale, v_scale) = zip(*(quantise(x, by_block) for x in inputs), strict=True)
    return attncc.attention(*narrow, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale)


def fa3(inputs: list[torch.Tensor], causal: bool) -> Any:
    """It takes tensors that are quantised already, and transposes V in the kernel."""
    import fa3_fwd_interface

    narrow, scales = zip(*(quantise(x, by_block=False) for x in inputs), strict=True)
    laid_out = [x.transpose(1, 2).contiguous() for x in narrow]
    named = {f"{name}_descale": x.repeat(len(inputs[0]), HEADS) for name, x in zip("qkv", scales, strict=True)}
    return lambda: fa3_fwd_interface.flash_attn_func(*laid_out, causal=causal, **named).transpose(1, 2)


def kernel_alone(inputs: list[torch.Tensor], causal: bool) -> Any:
    """On what the pre-pass has written."""
    request = make_request(Inputs(*inputs), band_of(causal, None), None, None, None, None)
    staged = stage(request, [None] * 3)
    return lambda: forward.finish(*staged)[0]


def by_head(inputs: list[torch.Tensor]) -> torch.Tensor:
    """Attention in the type of the inputs, with one head's scores in memory at a time."""
    heads = zip(*(x[0] for x in inputs), strict=True)
    return torch.stack([(q @ k.T * DIM**-0.5).softmax(1) @ v for q, k, v in heads])[None]


def errors(length: int) -> dict[str, Any]:
    q, k, v = inputs = inputs_of(1, length, DIM, outliers=True)
    outputs = {
        "baseline": by_head([x.float() * scale for x, scale in (quantise(x, by_block=False) for x in inputs)]),
        "fa3": fa3(inputs, causal=False)(),
        "neither": prequantised(inputs, by_block=False),
        "block scales alone": prequantised(inputs, by_block=True),
        "rotation alone": prequantised([rotate(q), rotate(k), v], by_block=False),
        "both": attncc.attention(*inputs, precision="fp8"),
    }
    exact = by_head([x.double() for x in inputs])
    rmse = {name: (out - exact).square().mean().sqrt().item() for name, out in outputs.items()}
    return {name: {"rmse": error, "times_lower": rmse["baseline"] / error} for name, error in rmse.items()}


def speeds(inputs: list[torch.Tensor], causal: bool, names: list[str], regimes: list[Any], rounds: int) -> Any:
    makers = {
        "kernel": lambda: kernel_alone(inputs, causal),
        "fa3": lambda: fa3(inputs, causal),
        "with pre-pass": lambda: functools.partial(attncc.attention, *inputs, causal=causal, precision="fp8"),
        "bf16": lambda: functools.partial(attncc.attention, *inputs, causal=causal),
    }
    runners, (q, k, v) = {name: makers[name]() for name in names}, (x[-1:, -4:] for x in inputs)
    exact, results = reference(q[:, :, -CHECKED_ROWS:], k, v, causal=causal)[0], {}
    for name, run in runners.items():
        results[name] = {"error": ((run()[-1:, -4:, -CHECKED_ROWS:] - exact).norm() / exact.norm()).item()}
        if name != "fa3" and not results[name]["error"] < TOLERANCE:
            raise ValueError(f"{name} is off by {results[name]['error']:.3f}, so it is not timed")
    batch, heads, length, dim = inputs[0].shape
    flops = 4 * dim * batch * heads * (length * (length + 1) // 2 if causal else length**2)
    for regime in regimes:
        for name, ms in timing.race(runners, regime, rounds).items():
            results[name][regime] = {"ms": ms, "tflops": flops / ms / 1e9}
    return results


def warm(dim: int, causal: bool, precision: Any) -> None:
    attncc.attention(*inputs_of(1, 256, dim), causal=causal, precision=precision)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("benchmarks/results/fp8.json"))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if not torch.cuda.device_count():
        parser.error("benchmarks need a GPU, and there is none")
    shapes = [(dim, causal) for dim in (DIM, 256) for causal in (True, False)]
    with multiprocessing.Pool(2 * len(shapes)) as pool:  # fills the compile cache
        pool.starmap(warm, [(*shape, precision) for shape in shapes for precision in ("fp8", None)])

    record: dict[str, Any] = {**environment(), "cases": {}}

    def note(case: str, results: dict[str, Any]) -> None:
        record["cases"][case] = results
        options.output.write_text(json.dumps(record, indent=1) + "\n")
        print(case)
        for name, result in results.items():
            figures = (
                f"{key} {x['tflops']:.0f} TFLOP/s" if isinstance(x, dict) else f"{key} {x:.4g}"
                for key, x in result.items()
            )
            print(f"  {name:20}{', '.join(figures)}", flush=True)

    masks, both, whole = {True: "causal", False: "full"}, ["sustained", "burst"], ["with pre-pass", "bf16"]
    for length in (1024, 4096, LENGTH):
        note(f"error, length {length}", errors(length))
    for dim, causal in shapes:
        results = speeds(inputs_of(BATCH, LENGTH, dim), causal, ["kernel", "fa3", *whole], both, options.rounds)
        note(f"{masks[causal]}, head dim {dim}", results)
    with_outliers = inputs_of(BATCH, LENGTH, DIM, outliers=True)
    note("causal, outliers", speeds(with_outliers, True, ["kernel", "fa3", *whole], both[:1], options.rounds))
    for length in (1024, 2048, 4096):
        for causal, mask in masks.items():
            inputs = inputs_of(BATCH * LENGTH // length, length, DIM)
            note(f"{mask}, length {length}", speeds(inputs, causal, whole, both[:1], options.rounds))


if __name__ == "__main__":
    main()
