"""`attncc.attention` in FP8: its error, and its speed beside FlashAttention-3's FP8 kernel and our own bf16.

Needs an H100, and `pip install fa3-fwd`.
"""

import functools
import sys
from typing import Any

import torch
from harness import Measure, main, time_race

import attncc
from attncc.library.api import make_request
from attncc.library.checks import band_of
from attncc.library.planning.request import Inputs
from attncc.library.reference import reference
from attncc.library.running import forward
from attncc.library.running.fp8 import stage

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


def errors_at(length: int) -> dict[str, Any]:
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


def errors() -> Measure:
    results = {f"{name} at {n}": x for n in (1024, 4096, LENGTH) for name, x in errors_at(n).items()}
    return lambda _: results


def race(dim: int, causal: bool, length: int = LENGTH, outliers: bool = False) -> Measure:
    """FlashAttention-3's error is only noted, since its sums lose bits. Any other candidate must be right."""
    inputs = inputs_of(BATCH * LENGTH // length, length, dim, outliers)
    runners = {"attncc kernel": kernel_alone(inputs, causal), "fa3": fa3(inputs, causal)} if length == LENGTH else {}
    runners["attncc with pre-pass"] = functools.partial(attncc.attention, *inputs, causal=causal, precision="fp8")
    runners["bf16"] = functools.partial(attncc.attention, *inputs, causal=causal)
    (q, k, v), results = (x[-1:, -4:] for x in inputs), {}
    exact = reference(q[:, :, -CHECKED_ROWS:], k, v, causal=causal)[0]
    for name, run in runners.items():
        results[name] = {"error": ((run()[-1:, -4:, -CHECKED_ROWS:] - exact).norm() / exact.norm()).item()}
        if name != "fa3" and not results[name]["error"] < TOLERANCE:
            raise ValueError(f"{name} is off by {results[name]['error']:.3f}, so it is not timed")
    flop = 4 * dim * len(inputs[0]) * HEADS * (length * (length + 1) // 2 if causal else length**2)
    return functools.partial(time_race, runners, flop, results)


def shorter(causal: bool) -> Measure:
    """As many tokens, in more sequences."""
    races = {length: race(DIM, causal, length) for length in (1024, 2048, 4096)}
    return lambda rounds: {f"{name} at {n}": x for n, run in races.items() for name, x in run(rounds).items()}


CASES = {
    "errors": errors,
    "causal": functools.partial(race, DIM, True),
    "full": functools.partial(race, DIM, False),
    "causal_256": functools.partial(race, 256, True),
    "full_256": functools.partial(race, 256, False),
    "causal_outliers": functools.partial(race, DIM, True, outliers=True),
    "full_outliers": functools.partial(race, DIM, False, outliers=True),
    "causal_256_outliers": functools.partial(race, 256, True, outliers=True),
    "causal_shorter": functools.partial(shorter, True),
    "full_shorter": functools.partial(shorter, False),
}

if __name__ == "__main__":
    sys.exit(main(CASES, __doc__, __file__))
