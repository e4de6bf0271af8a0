"""`flash_attn_triton.py` of flash-attention: causal, at head dim 128."""

import functools
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch
import triton
import triton.language as tl
from swap.cases import Case, Inputs, options
from swap.modules import import_file

FOLDER, REPOSITORY, VERSION = "flash-attention", "Dao-AILab/flash-attention", "0251105a2fb19d2957484b7f023cd8c115286ced"


@triton.jit
def _dot(a, b, trans_a: tl.constexpr = False, trans_b: tl.constexpr = False):  # pyright: ignore
    if trans_a:
        a = tl.trans(a)
    if trans_b:
        b = tl.trans(b)
    return tl.dot(a, b)


@functools.cache
def _module(root: Path) -> Any:
    """The file is written for Triton 2.0, whose `tl.dot` could transpose. Both sides get a `tl.dot` that can."""
    module = import_file(root / "flash_attn/flash_attn_triton.py", "flash_attn_triton")
    module.tl = ModuleType("older_language")
    vars(module.tl).update({name: getattr(tl, name) for name in tl.__all__}, dot=_dot)
    return module


def _both_passes(root: Path, batch: int, length: int, inputs: Inputs) -> None:
    module, shape = _module(root), inputs.size((batch, length, 16), (1, 384, 2))
    q, k, v, upstream = (inputs.randn(*shape, 128) for _ in range(4))
    with mock.patch.object(torch.Tensor, "is_cuda", True):  # it asserts that
        out, lse, _ = module._flash_attn_forward(q, k, v, causal=True)
    module._flash_attn_backward(upstream, q, k, v, out, lse, *map(torch.empty_like, (q, k, v)), causal=True)


def _exact_forward(arguments: dict[str, Any]) -> None:
    """The kernel passes a vector through memory with no barrier, and stock Triton's warps race on it."""
    q, k, v, out = (arguments[name].transpose(1, 2) for name in ("Q", "K", "V", "Out"))
    hidden = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).triu(1)
    for index in range(len(q)):
        scores = (q[index].float() @ k[index].float().mT * arguments["softmax_scale"]).masked_fill(hidden, -torch.inf)
        out[index], arguments["Lse"][index] = scores.softmax(-1) @ v[index].float(), scores.logsumexp(-1)


_FORWARD = [{}, options(8, 2), options(8, 3, BLOCK_N=64), options(8, 3)]
_BACKWARD = [
    {"SEQUENCE_PARALLEL": False},
    {"SEQUENCE_PARALLEL": True},
    options(8, 2, SEQUENCE_PARALLEL=True, BLOCK_M=64),
    options(8, 2, SEQUENCE_PARALLEL=False, BLOCK_M=64),
]


def cases(root: Path) -> list[Case]:
    return [
        Case("flash-bwd", functools.partial(_both_passes, root, 8, 1024), "_bwd_kernel", _BACKWARD),
        Case(
            "flash-fwd",
            functools.partial(_both_passes, root, 4, 4096),
            "_fwd_kernel",
            _FORWARD,
            scratch=["TMP"],
            reference=_exact_forward,
        ),
    ]
