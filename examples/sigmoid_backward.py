"""The gradients of sigmoid.py's attention, and `SigmoidAttention`, which trains with both kernels.

A program holds a tile of keys and walks the queries that see it. The scores are computed transposed, so that dK and
dV stay in registers. Every program adds its share of dQ to a float32 buffer, which must start as zeros."""

import math

import sigmoid
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import attncc

TRITON_OPTIONS = dict(num_warps=8, num_stages=2)


@attncc.jit(strict=True)
def kernel(
    q_desc,
    k_desc,
    v_desc,
    do_desc,
    dq_desc,
    dk_desc,
    dv_desc,
    length,
    scale,
    bias,
    D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    start_n = tl.program_id(0) * BLOCK_N
    head = tl.program_id(1)
    keys = start_n + tl.arange(0, BLOCK_N)
    k = k_desc.load([head, start_n, 0]).reshape(BLOCK_N, D)
    v = v_desc.load([head, start_n, 0]).reshape(BLOCK_N, D)

    dk = tl.zeros([BLOCK_N, D], tl.float32)
    dv = tl.zeros([BLOCK_N, D], tl.float32)
    for start_m in range(0, length, BLOCK_M):
        queries = start_m + tl.arange(0, BLOCK_M)
        q = q_desc.load([head, start_m, 0]).reshape(BLOCK_M, D)
        do = do_desc.load([head, start_m, 0]).reshape(BLOCK_M, D)
        p = tl.sigmoid(tl.dot(k, q.T) * scale + bias)
        p = tl.where(queries[None, :] >= keys[:, None], p, 0.0)
        dv = tl.dot(p.to(do.dtype), do, dv)
        ds = (p * (1 - p) * scale * tl.dot(v, do.T)).to(q.dtype)
        dk = tl.dot(ds, q, dk)
        dq_desc.atomic_add([head, start_m, 0], tl.dot(ds.T, k).reshape(1, BLOCK_M, D))

    dk_desc.store([head, start_n, 0], dk.to(k.dtype).reshape(1, BLOCK_N, D))
    dv_desc.store([head, start_n, 0], dv.to(v.dtype).reshape(1, BLOCK_N, D))


def make_inputs(batch, heads, length, dtype, device, seed=0):
    inputs = sigmoid.make_inputs(batch, heads, length, dtype, device, seed)
    return dict(inputs, do=sigmoid.make_inputs(batch, heads, length, dtype, device, seed + 1)["q"])


def launch(inputs):
    q, k, v, do = (inputs[name] for name in ("q", "k", "v", "do"))
    batch, heads, length, d = q.shape
    block_m, block_n = 64, 128
    dq, dk, dv = torch.zeros_like(q, dtype=torch.float32), torch.full_like(k, math.nan), torch.full_like(v, math.nan)
    rows = (block_m, block_n, block_n, block_m, block_m, block_n, block_n)
    descriptors = [
        TensorDescriptor.from_tensor(x.flatten(0, 1), [1, size, d])
        for x, size in zip((q, k, v, do, dq, dk, dv), rows, strict=True)
    ]
    grid = (triton.cdiv(length, block_n), batch * heads)
    args = (*descriptors, length, d**-0.5, inputs["bias"])
    return grid, args, dict(D=d, BLOCK_M=block_m, BLOCK_N=block_n), (dv, dk, dq)


def reference(inputs):
    leaves = {name: inputs[name].double().requires_grad_() for name in "vkq"}
    with torch.enable_grad():
        (out,) = sigmoid.reference(inputs | leaves)
    return torch.autograd.grad(out, list(leaves.values()), inputs["do"].double())


def flops(inputs):
    return 5 * sigmoid.flops(inputs) // 2


class SigmoidAttention(torch.autograd.Function):
    """`SigmoidAttention.apply(q, k, v, bias)`, on [batch, heads, length, dim] tensors."""

    @staticmethod
    def forward(ctx, q, k, v, bias):
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        grid, args, constants, (out,) = sigmoid.launch(dict(q=q, k=k, v=v, bias=bias))
        sigmoid.kernel[grid](*args, **constants)
        ctx.save_for_backward(q, k, v)
        ctx.bias = bias
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, do):
        q, k, v = ctx.saved_tensors
        grid, args, constants, (dv, dk, dq) = launch(dict(q=q, k=k, v=v, do=do.contiguous(), bias=ctx.bias))
        kernel[grid](*args, **constants)
        return dq.to(q.dtype), dk, dv, None
