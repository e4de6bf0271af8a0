"""Non-causal softmax attention with a dense additive bias, head dimension 128:
o[h, i] = sum_j softmax_j(q[h, i] . k[h, j] / sqrt(D) + bias[h, i, j]) v[h, j], the bias being shared
by the batch. Every argument is a plain pointer. The descriptors are made inside the kernel, and
each step reads a tile of the bias, as large as the tile of scores, with a masked pointer load."""

import torch
import triton
import triton.language as tl

import attncc

HEAD_DIM = 128
TRITON_OPTIONS = dict(num_warps=8, num_stages=3)


@attncc.jit(strict=True)
def kernel(
    q_ptr,
    k_ptr,
    v_ptr,
    bias_ptr,
    o_ptr,
    scale,
    heads,
    length,
    D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    start_m = tl.program_id(0) * BLOCK_M
    head = tl.program_id(1).to(tl.int64)
    base = head * length * D
    q_desc = tl.make_tensor_descriptor(q_ptr + base, [length, D], [D, 1], [BLOCK_M, D])
    k_desc = tl.make_tensor_descriptor(k_ptr + base, [length, D], [D, 1], [BLOCK_N, D])
    v_desc = tl.make_tensor_descriptor(v_ptr + base, [length, D], [D, 1], [BLOCK_N, D])
    o_desc = tl.make_tensor_descriptor(o_ptr + base, [length, D], [D, 1], [BLOCK_M, D])
    bias_ptr += (head % heads) * length * length
    rows = start_m + tl.arange(0, BLOCK_M)
    q = q_desc.load([start_m, 0])

    m = tl.full([BLOCK_M], float("-inf"), tl.float32)
    l = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, D], tl.float32)
    for start_n in range(0, length, BLOCK_N):
        cols = start_n + tl.arange(0, BLOCK_N)
        k = k_desc.load([start_n, 0])
        bias = tl.load(
            bias_ptr + rows[:, None] * length + cols[None, :],
            mask=(rows[:, None] < length) & (cols[None, :] < length),
            other=0.0,
        )
        s = tl.dot(q, k.T) * scale + bias.to(tl.float32)
        s = tl.where(cols[None, :] < length, s, float("-inf"))
        m_new = tl.maximum(m, tl.max(s, 1))
        p = tl.exp(s - m_new[:, None])
        alpha = tl.exp(m - m_new)
        l = l * alpha + tl.sum(p, 1)
        v = v_desc.load([start_n, 0])
        acc = tl.dot(p.to(v.dtype), v, acc * alpha[:, None])
        m = m_new

    o_desc.store([start_m, 0], (acc / l[:, None]).to(q.dtype))


def make_inputs(batch, heads, length, dtype, device, seed=0):
    gen = torch.Generator(device).manual_seed(seed)

    def randn(*shape):
        return torch.randn(shape, generator=gen, dtype=dtype, device=device)

    q, k, v = (randn(batch, heads, length, HEAD_DIM) for _ in range(3))
    return dict(q=q, k=k, v=v, bias=randn(heads, length, length))


def launch(inputs):
    q, k, v = inputs["q"], inputs["k"], inputs["v"]
    batch, heads, length, d = q.shape
    block_m, block_n = 128, 64
    o = torch.full_like(q, float("nan"))
    if q.is_cuda:  # Descriptors made in a kernel need scratch space in global memory.
        triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device=q.device))

    grid = (triton.cdiv(length, block_m), batch * heads)
    args = (q, k, v, inputs["bias"], o, d**-0.5, heads, length)
    return grid, args, dict(D=d, BLOCK_M=block_m, BLOCK_N=block_n), (o,)


def reference(inputs):
    q, k, v = (inputs[name].double() for name in "qkv")
    s = q @ k.mT * HEAD_DIM**-0.5 + inputs["bias"].double()
    return (s.softmax(-1) @ v,)


def flops(inputs):
    batch, heads, length, d = inputs["q"].shape
    return 4 * d * batch * heads * length * length
