"""Causal sigmoid attention, head dimension 64:
o[i] = sum_{j <= i} sigmoid(q[i] . k[j] / sqrt(D) + b) v[j] with b = -log(length). Each weight
depends on its own score alone, so there is no row maximum, no row sum and no rescaling: the
accumulator is all that the loop carries. The mask is applied to the weights, not to the scores."""

import math

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import attncc

HEAD_DIM = 64
TRITON_OPTIONS = dict(num_warps=8, num_stages=3)


@attncc.jit(strict=True)
def kernel(q_desc, k_desc, v_desc, o_desc, scale, bias, D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    start_m = tl.program_id(0) * BLOCK_M
    head = tl.program_id(1)
    rows = start_m + tl.arange(0, BLOCK_M)
    q = q_desc.load([head, start_m, 0]).reshape(BLOCK_M, D)

    acc = tl.zeros([BLOCK_M, D], tl.float32)
    for start_n in range(0, start_m + BLOCK_M, BLOCK_N):
        cols = start_n + tl.arange(0, BLOCK_N)
        k = k_desc.load([head, start_n, 0]).reshape(BLOCK_N, D)
        p = tl.sigmoid(tl.dot(q, k.T) * scale + bias)
        p = tl.where(rows[:, None] >= cols[None, :], p, 0.0)
        v = v_desc.load([head, start_n, 0]).reshape(BLOCK_N, D)
        acc = tl.dot(p.to(v.dtype), v, acc)

    o_desc.store([head, start_m, 0], acc.to(q.dtype).reshape(1, BLOCK_M, D))


def make_inputs(batch, heads, length, dtype, device, seed=0):
    gen = torch.Generator(device).manual_seed(seed)
    shape = (batch, heads, length, HEAD_DIM)
    q, k, v = (torch.randn(shape, generator=gen, dtype=dtype, device=device) for _ in range(3))
    return dict(q=q, k=k, v=v, bias=-math.log(length))


def launch(inputs):
    q, k, v = inputs["q"], inputs["k"], inputs["v"]
    batch, heads, length, d = q.shape
    block_m, block_n = 128, 128
    o = torch.full_like(q, float("nan"))

    def desc(x, rows):
        return TensorDescriptor.from_tensor(x.flatten(0, 1), [1, rows, d])

    grid = (triton.cdiv(length, block_m), batch * heads)
    args = (desc(q, block_m), desc(k, block_n), desc(v, block_n), desc(o, block_m), d**-0.5, inputs["bias"])
    return grid, args, dict(D=d, BLOCK_M=block_m, BLOCK_N=block_n), (o,)


def reference(inputs):
    q, k, v = (inputs[name].double() for name in "qkv")
    return (torch.sigmoid(q @ k.mT * HEAD_DIM**-0.5 + inputs["bias"]).tril() @ v,)


def flops(inputs):
    batch, heads, length, d = inputs["q"].shape
    return 4 * d * batch * heads * (length * (length + 1) // 2)
