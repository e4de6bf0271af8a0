"""Triton's fused-attention tutorial: causal, in fp16, with descriptors made on the host."""

import functools
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from swap.cases import Case, Config, Grid, Inputs, options
from swap.modules import import_file

FOLDER, REPOSITORY, VERSION = "triton", "triton-lang/triton", "v3.6.0"


@functools.cache
def _module(root: Path) -> Any:
    return import_file(root / "python/tutorials/06-fused-attention.py", "fused_attention")


def _both_passes(root: Path, batch: int, dim: int, inputs: Inputs) -> None:
    """The passes are called without autograd, which would run the second on another thread."""
    shape = inputs.size((batch, 16, 4096), (1, 2, 384))
    q, k, v, upstream = (inputs.randn(*shape, dim, dtype=torch.float16) for _ in range(4))
    function, context = _module(root)._attention, mock.Mock()
    function.forward(context, q, k, v, True, dim**-0.5, warp_specialize=False)  # on Hopper it is not for causal masks
    context.saved_tensors = context.save_for_backward.call_args.args
    function.backward(context, upstream)


def _forward(rows: int, keys: int, warps: int, stages: int) -> Config:
    return options(warps, stages, BLOCK_M=rows, BLOCK_N=keys)


def _backward(held: int, step: int, warps: int, stages: int) -> Config:
    return options(warps, stages, BLOCK_M1=step, BLOCK_N1=held, BLOCK_M2=held, BLOCK_N2=step)


def _refit_backward(arguments: dict[str, Any], grid: Grid) -> Grid:
    return arguments["N_CTX"] // arguments["BLOCK_N1"], *grid[1:]


_FORWARD = {
    64: [_forward(128, 64, 4, 3), _forward(64, 64, 4, 3), _forward(128, 64, 8, 3), _forward(64, 64, 4, 2)],
    128: [
        _forward(128, 128, 8, 3),
        _forward(128, 128, 8, 2),
        _forward(64, 64, 4, 3),
        _forward(128, 64, 8, 3),
        _forward(64, 64, 4, 2),
        _forward(128, 64, 4, 2),
    ],
}
_BACKWARD = [{}, _backward(128, 64, 8, 3), _backward(64, 64, 4, 2), options(8, 3), _backward(128, 64, 4, 2)]


def cases(root: Path) -> list[Case]:
    found = []
    for dim in (64, 128):
        forward, backward = (functools.partial(_both_passes, root, batch, dim) for batch in (4, 2))
        found.append(Case(f"tutorial-bwd-{dim}", backward, "_attn_bwd", _BACKWARD, _refit_backward))
        found.append(Case(f"tutorial-fwd-{dim}", forward, "_attn_fwd", _FORWARD[dim]))
    return found
