"""The source of the bundle beside it, which was written in format 1 and must never be written again."""

import torch
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import attncc


@attncc.jit(strict=True)
def kernel(x_desc, SHAPE: tl.constexpr, pointers, gain, stride, rows, unused):
    """Each program stores `gain * x @ w` for 64 rows of x."""
    w_desc = tl.make_tensor_descriptor(pointers[0], [SHAPE[1], SHAPE[1]], [SHAPE[1], 1], [SHAPE[1], SHAPE[1]])
    start = tl.program_id(0) * SHAPE[0]
    y = tl.dot(x_desc.load([start, 0]), w_desc.load([0, 0])) * gain
    row, column = start + tl.arange(0, SHAPE[0])[:, None], tl.arange(0, SHAPE[1])[None, :]
    tl.store(pointers[1] + row * stride + column, y, mask=row < rows)


def make_inputs(batch, heads, length, dtype, device):
    return {name: torch.randn(rows, 64, dtype=dtype, device=device) for name, rows in (("x", length), ("w", 64))}


def launch(inputs):
    x, w = inputs["x"], inputs["w"]
    y = torch.full_like(x, torch.nan, dtype=torch.float32)
    args = (TensorDescriptor.from_tensor(x, [64, 64]), (64, 64), (w, y), 0.5, 64, len(x), None)
    return (-(-len(x) // 64),), args, {}, (y,)
