"""Matrix product c = a @ b, where a is M x K and b is K x N, with M = batch * length,
N = 128 * heads and K = length rounded up to a multiple of 8 (descriptor rows are 16-byte aligned).
It is not attention at all: the loop holds a single dot, both of whose operands are loaded at every
step, and nothing happens between one dot and the next."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import attncc

TRITON_OPTIONS = dict(num_warps=8, num_stages=3)


@attncc.jit(strict=True)
def kernel(a_desc, b_desc, c_desc, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    start_n = tl.program_id(0) * BLOCK_N
    start_m = tl.program_id(1) * BLOCK_M

    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start_k in range(0, K, BLOCK_K):
        a = a_desc.load([start_m, start_k])
        b = b_desc.load([start_k, start_n])
        acc = tl.dot(a, b, acc)

    c_desc.store([start_m, start_n], acc.to(c_desc.dtype))


def make_inputs(batch, heads, length, dtype, device, seed=0):
    gen = torch.Generator(device).manual_seed(seed)
    m, n, k = batch * length, 128 * heads, 8 * triton.cdiv(length, 8)
    return dict(
        a=torch.randn(m, k, generator=gen, dtype=dtype, device=device),
        b=torch.randn(k, n, generator=gen, dtype=dtype, device=device),
    )


def launch(inputs):
    a, b = inputs["a"], inputs["b"]
    (m, k), n = a.shape, b.shape[1]
    block_m, block_n, block_k = 128, 128, 64
    c = a.new_full((m, n), float("nan"))

    grid = (triton.cdiv(n, block_n), triton.cdiv(m, block_m))
    args = (
        TensorDescriptor.from_tensor(a, [block_m, block_k]),
        TensorDescriptor.from_tensor(b, [block_k, block_n]),
        TensorDescriptor.from_tensor(c, [block_m, block_n]),
        k,
    )
    return grid, args, dict(BLOCK_M=block_m, BLOCK_N=block_n, BLOCK_K=block_k), (c,)


def reference(inputs):
    return (inputs["a"].double() @ inputs["b"].double(),)


def flops(inputs):
    return 2 * inputs["a"].numel() * inputs["b"].shape[1]
