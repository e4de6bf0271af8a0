"""Causal attention with dropout, beside cuDNN's. Needs an H100.

Each candidate has a mask of its own. That is read back for one head, on which the results are checked against float64.
"""

import functools
import sys
from collections.abc import Callable, Sequence

import torch
from harness import main
from open_models import Contest, checked, heads_of, relative
from torch.nn.attention import SDPBackend, sdpa_kernel

import attncc

RATE, BATCH, HEADS, LENGTH, DIM = 0.1, 2, 32, 8192, 128

Attend = Callable[..., torch.Tensor]


def cudnn(*inputs: torch.Tensor) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return torch.nn.functional.scaled_dot_product_attention(*inputs, dropout_p=RATE, is_causal=True)


CANDIDATES = {"attncc": functools.partial(attncc.attention, causal=True, dropout=RATE), "cudnn": cudnn}


def seeded(attend: Attend, *inputs: torch.Tensor) -> torch.Tensor:
    torch.cuda.manual_seed(1)
    return attend(*inputs)


def exact_results(attend: Attend, inputs: Sequence[torch.Tensor], upstream: torch.Tensor) -> list[torch.Tensor]:
    """The first head's output and gradients. The mask shows where the values are columns of the identity."""
    zeros, identity, kept = torch.zeros_like(upstream), torch.eye(LENGTH).to(upstream), []
    for columns in identity.split(DIM, 1):
        kept.append(seeded(attend, zeros, zeros, torch.empty_like(zeros).copy_(columns).requires_grad_())[0, 0] != 0)
    q, k, v = leaves = [x[0, 0].detach().double().requires_grad_() for x in inputs]
    scores = (q @ k.T * DIM**-0.5).masked_fill(identity.cumsum(0) == 0, -torch.inf)
    out = scores.softmax(1) * torch.cat(kept, 1) / (1 - RATE) @ v
    return [out.detach(), *torch.autograd.grad(out, leaves, upstream[0, 0].double())]


def contest(forward: bool, backward: bool) -> Contest:
    inputs = [heads_of(BATCH, LENGTH, HEADS, DIM).requires_grad_() for _ in "qkv"]
    upstream = heads_of(BATCH, LENGTH, HEADS, DIM)

    def runner(attend: Attend) -> Callable[[], tuple[list[torch.Tensor], list[torch.Tensor]]]:
        exact, earlier = exact_results(attend, inputs, upstream), seeded(attend, *inputs)

        def run() -> tuple[list[torch.Tensor], list[torch.Tensor]]:
            out = seeded(attend, *inputs) if forward else earlier
            return [out, *(torch.autograd.grad(out, inputs, upstream, retain_graph=True) if backward else ())], exact

        return run

    def error(results: tuple[list[torch.Tensor], list[torch.Tensor]]) -> float:
        return max(relative(actual[0, 0].detach(), exact) for actual, exact in zip(*results, strict=False))

    runners = {name: runner(attend) for name, attend in CANDIDATES.items()}
    return Contest(runners, error, (4 * forward + 10 * backward) * DIM * BATCH * HEADS * (LENGTH * (LENGTH + 1) // 2))


PASSES = {"forward": (True, False), "backward": (False, True), "both": (True, True)}

if __name__ == "__main__":
    sys.exit(main({name: functools.partial(checked, contest, *x) for name, x in PASSES.items()}, __doc__, __file__))
