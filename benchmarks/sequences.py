"""Packed batches of very many short sequences, in both passes. The time should grow in proportion to their number.

Needs an H100, and `pip install fa3-fwd`. FlashAttention-3 is the peer for the forward pass.
"""

import functools
import sys

import torch
from harness import Measure, main, time_race
from library import DEVICE, DIM, fa3, randn
from models import RIGHT, distance

import attncc
from attncc.library.reference import reference

HEADS, LONGEST = 2, 16


def race(count: int) -> Measure:
    """The last sequence is checked against fp64, and the whole output against the peer's."""
    lengths = torch.randint(1, LONGEST + 1, (count,), generator=torch.Generator().manual_seed(0))
    lengths[-1] = LONGEST
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).to(DEVICE, torch.int32)
    *inputs, upstream = randn(*[(int(lengths.sum()), HEADS, DIM)] * 4)
    leaves = [x.clone().requires_grad_() for x in inputs]
    out = attncc.packed_attention(*leaves, offsets, causal=True)
    runners = {
        "attncc": lambda: attncc.packed_attention(*inputs, offsets, causal=True),
        "attncc backward": functools.partial(torch.autograd.grad, out, leaves, upstream, retain_graph=True),
        "fa3": lambda: fa3("flash_attn_varlen_func", *inputs, offsets, offsets, LONGEST, LONGEST, causal=True),
    }

    last = [x[-LONGEST:].double().requires_grad_() for x in inputs]
    exact = reference(*(x.transpose(0, 1)[None] for x in last), causal=True)[0][0].transpose(0, 1)
    gradients = torch.autograd.grad(exact, last, upstream[-LONGEST:].double())
    errors = {
        "attncc": distance([out.detach()[-LONGEST:]], [exact.detach()]),
        "attncc backward": distance([x[-LONGEST:] for x in runners["attncc backward"]()], gradients),
        "fa3": distance([runners["fa3"]()], [runners["attncc"]()]),
    }
    results = {name: {"error": x} | ({} if x < RIGHT else {"failed": "wrong"}) for name, x in errors.items()}
    right = {name: run for name, run in runners.items() if "failed" not in results[name]}
    return functools.partial(time_race, right, 0, results)


CASES = {str(count): functools.partial(race, count) for count in (7_500, 30_000, 200_000)}

if __name__ == "__main__":
    sys.exit(main(CASES, __doc__, __file__))
