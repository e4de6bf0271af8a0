"""The backward pass of `attncc.attention` beside cuDNN's, and both passes beside compiled FlexAttention's.

Needs an H100.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from harness import Measure, extra_bytes, main, time_race
from library import (
    BATCH,
    DEVICE,
    HEADS,
    LENGTH,
    SOFTCAP,
    WINDOW,
    alibi_score,
    causal_mask,
    randn,
    softcap_score,
    window_mask,
)
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import attncc
from attncc.library.reference import reference

WIDTH = HEADS * 128
"""Heads times head dim, which is the same in all cases."""

RELATIVE_ERROR = 0.01
"""Of the norm of a gradient. Rounding to bfloat16 alone gives 0.002."""

Attend = Callable[..., torch.Tensor]


def cudnn(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def flash2(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def ours(**options: Any) -> Attend:
    return functools.partial(attncc.attention, **options)


def flex(score_mod: Any, mask_mod: Any) -> Attend:
    """Its block mask is built beforehand, and is not timed."""
    block_mask = create_block_mask(mask_mod, None, None, LENGTH, LENGTH, DEVICE)
    return functools.partial(torch.compile(flex_attention, dynamic=False), score_mod=score_mod, block_mask=block_mask)


def runner(attend: Attend, inputs: list[torch.Tensor], upstream: torch.Tensor, both: bool) -> Callable[[], Any]:
    if both:
        return lambda: torch.autograd.grad(attend(*inputs), inputs, upstream)
    return functools.partial(torch.autograd.grad, attend(*inputs), inputs, upstream, retain_graph=True)


def exact_gradients(inputs: list[torch.Tensor], upstream: torch.Tensor, mods: tuple) -> tuple[torch.Tensor, ...]:
    """For the first head of the last sequence."""
    leaves = [x[-1:, :1].detach().double().requires_grad_() for x in inputs]
    out, _ = reference(*leaves, score_mod=mods[0], mask_mod=mods[1])
    return torch.autograd.grad(out, leaves, upstream[-1:, :1].double())


def distance(gradients: Any, others: Any) -> float:
    return max(float((x.float() - y).norm() / y.float().norm()) for x, y in zip(gradients, others, strict=True))


def race(candidates: dict[str, Attend], mods: tuple, dim: int, both: bool) -> Measure:
    """Time the backward pass, or `both`. `mods` say what all the candidates compute. A wrong one is not timed."""
    *inputs, upstream = randn(*[(BATCH, WIDTH // dim, LENGTH, dim)] * 4)
    inputs, runners, gradients, results = [x.requires_grad_() for x in inputs], {}, {}, {}
    for name, attend in candidates.items():
        try:
            runners[name] = runner(attend, inputs, upstream, both)
            gradients[name] = runners[name]()
        except Exception as error:  # a peer's failure must not cost the other figures
            results[name] = {"failed" if name.startswith("attncc") else "refused": f"{error}"[:500]}
    exact, peer = exact_gradients(inputs, upstream, mods), [*gradients.values()][-1]
    for name, found in gradients.items():
        errors = {"error": distance([x[-1:, :1] for x in found], exact), "gap_to_peer": distance(found, peer)}
        results[name] = errors | ({} if all(x < RELATIVE_ERROR for x in errors.values()) else {"failed": "wrong"})
    runners = {name: runners[name] for name in gradients if "failed" not in results[name]}

    positions = torch.arange(LENGTH, device=DEVICE)
    flop = (14 if both else 10) * BATCH * WIDTH * int(mods[1](0, 0, positions[:, None], positions).sum())
    return functools.partial(time_race, runners, flop, results)


def causal(dim: int) -> Measure:
    candidates: dict[str, Attend] = {"attncc": ours(causal=True)}
    if dim == 128:
        candidates["attncc deterministic"] = ours(causal=True, deterministic=True)
    if dim == 256:  # not every version of cuDNN has this backward pass
        candidates["flash2"] = flash2
    return race(candidates | {"cudnn": cudnn}, (None, causal_mask), dim, False)


def variant(options: dict[str, Any], mods: tuple) -> Measure:
    return race({"attncc": ours(**options), "flex": flex(*mods)}, mods, 128, True)


def memory() -> Measure:
    """Bytes that a backward pass takes beyond the gradients, for one sequence. Most are dQ in float32."""
    results = {}
    for length in (LENGTH, 8 * LENGTH):
        *inputs, upstream = randn(*[(1, HEADS, length, 128)] * 4)
        for name, deterministic in (("causal", False), ("deterministic", True)):
            attend = ours(causal=True, deterministic=deterministic)
            run = runner(attend, [x.requires_grad_() for x in inputs], upstream, False)
            results[f"{name} at {length}"] = extra_bytes(lambda run=run: sum(x.nbytes for x in run()), length)
    return lambda _: results


CASES = {
    "causal": functools.partial(causal, 128),
    "alibi": functools.partial(variant, dict(causal=True, score_mod=alibi_score), (alibi_score, causal_mask)),
    "softcap": functools.partial(variant, dict(causal=True, softcap=SOFTCAP), (softcap_score, causal_mask)),
    "window": functools.partial(variant, dict(window=WINDOW), (None, window_mask)),
    "head_dim_64": functools.partial(causal, 64),
    "head_dim_256": functools.partial(causal, 256),
    "memory": memory,
}

if __name__ == "__main__":
    sys.exit(main(CASES, __doc__, __file__))
