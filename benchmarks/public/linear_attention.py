"""flash-linear-attention's parallel, forgetting, native sparse (NSA) and chunk kernels, at head dim 128."""

import collections
import functools
import importlib.util
import math
import os
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from swap import h100
from swap.cases import Case, Grid, Inputs, options
from swap.modules import bare_packages, stand_in

from attncc.target import SM90

FOLDER, REPOSITORY = "flash-linear-attention", "fla-org/flash-linear-attention"
VERSION = "bc3b101dcb713ddc5bd8924b66754eb68b5ccf89"

_DIM, _CHUNK = 128, 64
_SCALE = _DIM**-0.5


@functools.cache
def _stand_ins(root: Path) -> None:
    """Only the Triton back end is wanted. einops is used after the last kernel, which the launchers never get past."""
    os.environ["FLA_DISABLE_BACKEND_DISPATCH"] = "1"
    bare_packages(root, "fla", "fla.ops", "fla.ops.attn", "fla.ops.common", "fla.ops.nsa", "fla.ops.simple_gla")
    vars(sys.modules["fla"])["__version__"] = VERSION
    stand_in("fla.ops.common.backends", dispatch=lambda operation: lambda function: function)
    if not importlib.util.find_spec("einops"):
        stand_in("einops", reduce=None)


@functools.cache
def _module(root: Path, name: str) -> Any:
    """Its autograd functions are not called, and to wrap them for `torch.compile` takes seconds of imports.

    Its launchers choose block sizes by the shared memory of a tensor's device. A CPU tensor must get an H100's too.
    """
    _stand_ins(root)
    unchanged = mock.Mock(side_effect=lambda function: function)
    with h100.pretended(), mock.patch("torch.compile", unchanged), mock.patch("torch.compiler.disable", unchanged):
        shared_bytes = collections.defaultdict(lambda: SM90.shared_bytes)
        vars(importlib.import_module("fla.utils._device"))["get_all_max_shared_mem"] = lambda: shared_bytes
        return importlib.import_module(f"fla.ops.{name}")


def _log_gates(inputs: Inputs, *shape: int) -> torch.Tensor:
    """In base 2. A token is half forgotten after about a hundred more."""
    return -0.02 * inputs.rand(*shape)


def _parallel(root: Path, gated: bool, inputs: Inputs) -> None:
    """Forgetting attention is the same kernels, given the sums of its gates."""
    module, shape = _module(root, "attn.parallel"), inputs.size((2, 4096, 16), (1, 330, 2))
    q, k, v, upstream = (inputs.randn(*shape, _DIM) for _ in range(4))
    gates = _log_gates(inputs, *shape).cumsum(1) if gated else None
    out, lse = module.parallel_attn_fwd(q, k, v, gates, None, _SCALE)
    module.parallel_attn_bwd(q, k, v, out, gates, lse, upstream, scale=_SCALE)


def _selected_blocks(inputs: Inputs, length: int, heads: int, count: int) -> torch.Tensor:
    """For each token, its own block of keys and earlier ones at random. Later ones fill the list, and are ignored."""
    own = torch.arange(length, device=inputs.device)[:, None, None] // _CHUNK
    blocks = torch.arange(math.ceil(length / _CHUNK), device=inputs.device)
    scores = inputs.rand(1, length, heads, len(blocks)) + (blocks == own) - 2.0 * (blocks > own)
    return scores.topk(count).indices.sort().values.to(torch.int32).contiguous()


def _sparse(root: Path, inputs: Inputs) -> None:
    module, (length, heads, count) = _module(root, "nsa.parallel"), inputs.size((4096, 4, 16), (144, 1, 2))
    q, upstream = (inputs.randn(1, length, 16 * heads, _DIM) for _ in range(2))
    k, v = (inputs.randn(1, length, heads, _DIM) for _ in range(2))
    selection = _selected_blocks(inputs, length, heads, count), count, _CHUNK, _SCALE
    out, lse = module.parallel_nsa_fwd(q, k, v, *selection)
    module.parallel_nsa_bwd(q, k, v, out, lse, upstream, *selection)


def _chunk_inputs(inputs: Inputs) -> tuple[torch.Tensor, ...]:
    """Queries, keys, values, the output's gradient, and the sums of the gates within each chunk."""
    batch, chunks, heads = inputs.size((4, 64, 16), (1, 4, 2))
    gates = _log_gates(inputs, batch, chunks, _CHUNK, heads).cumsum(2).flatten(1, 2)
    return *(inputs.randn(batch, chunks * _CHUNK, heads, _DIM) for _ in range(4)), gates


def _chunk_forward(root: Path, inputs: Inputs) -> None:
    q, k, v, _, gates = _chunk_inputs(inputs)
    _module(root, "simple_gla.chunk").chunk_simple_gla_fwd(q, k, v, gates, scale=_SCALE)


def _chunk_backward(root: Path, inputs: Inputs) -> None:
    """It has no gates, since with them the project refuses Triton 3.6 on Hopper, which gives wrong gradients."""
    q, k, v, upstream, _ = _chunk_inputs(inputs)
    _module(root, "simple_gla.chunk").chunk_simple_gla_bwd(q, k, v, None, None, None, upstream, None, _SCALE)


def _refit_parallel(arguments: dict[str, Any], grid: Grid) -> Grid:
    return grid[0], math.ceil(arguments["T"] / arguments["BT"]), grid[2]


_PARALLEL = {
    "dkv": ("parallel_attn_bwd_kernel_dkv", [{}, options(8, 2, BS=32), options(4, 2, BT=64), options(8, 2)]),
    "dq": ("parallel_attn_bwd_kernel_dq", [{}, options(4, 2, BT=64), options(8, 2)]),
    "fwd": ("parallel_attn_fwd_kernel", [{}, options(8, 2, BS=128), options(4, 2, BT=64), options(4, 3, BT=64)]),
}
_SPARSE = {
    "dkv": (
        "parallel_nsa_bwd_kernel_dkv",
        [options(4, 2, BQ=4), options(4, 2, BQ=2), options(8, 2, BQ=8), options(4, 1, BQ=4)],
    ),
    "dq": ("parallel_nsa_bwd_kernel_dq", [options(4, 2), options(2, 2), options(4, 1), options(2, 1)]),
    "fwd": ("parallel_nsa_fwd_kernel", [options(4, 2), options(2, 2), options(1, 1), options(4, 1), options(2, 1)]),
}
_STATES = [
    options(4, 3, BK=64, BV=64),
    options(8, 4, BK=64, BV=64),
    options(4, 3, BK=64, BV=32),
    options(4, 4, BK=64, BV=64),
]
_CHUNKS = {
    "dqkwg": (_chunk_backward, "chunk_bwd_kernel_dqkwg", [options(4, 2), options(4, 3), options(2, 2)]),
    "dv": (_chunk_backward, "chunk_bwd_kernel_dv", [options(4, 2), options(2, 2)]),
    "dh": (_chunk_backward, "chunk_bwd_kernel_dh", _STATES),
    "h": (_chunk_forward, "chunk_fwd_kernel_h", _STATES),
    "o": (
        _chunk_forward,
        "chunk_fwd_kernel_o",
        [options(8, 3, BK=128, BV=128), options(4, 3, BK=64, BV=64), options(4, 3, BK=128, BV=128)],
    ),
}


def cases(root: Path) -> list[Case]:
    on, found = functools.partial, []
    for family, gated in (("forgetting", True), ("parallel", False)):
        call = on(_parallel, root, gated)
        found += [Case(f"fla-{family}-{name}", call, *rest, _refit_parallel) for name, rest in _PARALLEL.items()]
    found += [Case(f"fla-nsa-{name}", on(_sparse, root), *rest) for name, rest in _SPARSE.items()]
    for name, (run, kernel, configs) in _CHUNKS.items():
        found.append(Case(f"fla-chunk-{name}", on(run, root), kernel, configs))
    return found
