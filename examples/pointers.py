"""Causal attention with ALiBi, written with pointers alone, as older Triton kernels are. The producer prefetches
K and V with asynchronous copies, since their rows are known to be contiguous and aligned."""

import torch
import triton
import triton.language as tl

import attncc

HEAD_DIM = 128
TRITON_OPTIONS = dict(num_warps=8, num_stages=3)


@attncc.jit(strict=True)
def kernel(
    q_ptr, k_ptr, v_ptr, o_ptr, slopes_ptr, scale, length, D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
):
    start_m, head = tl.program_id(0) * BLOCK_M, tl.program_id(1)
    rows, keys, dims = start_m + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N), tl.arange(0, D)
    base = head.to(tl.int64) * length * D
    q = tl.load(q_ptr + base + rows[:, None] * D + dims[None, :], mask=rows[:, None] < length, other=0.0)
    k_ptrs = k_ptr + base + keys[None, :] * D + dims[:, None]
    v_ptrs = v_ptr + base + keys[:, None] * D + dims[None, :]
    slope = tl.load(slopes_ptr + head)

    m = tl.full([BLOCK_M], float("-inf"), tl.float32)
    l = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, D], tl.float32)
    for start_n in range(0, start_m + BLOCK_M, BLOCK_N):
        cols = start_n + keys
        k = tl.load(k_ptrs, mask=cols[None, :] < length, other=0.0)
        v = tl.load(v_ptrs, mask=cols[:, None] < length, other=0.0)
        s = tl.dot(q, k) * scale + (slope * (cols - start_m))[None, :]  # a row's own offset cancels in the softmax
        s = tl.where(rows[:, None] >= cols[None, :], s, float("-inf"))
        m_new = tl.maximum(m, tl.max(s, 1))
        p = tl.exp(s - m_new[:, None])
        alpha = tl.exp(m - m_new)
        l = l * alpha + tl.sum(p, 1)
        acc = tl.dot(p.to(v.dtype), v, acc * alpha[:, None])
        m = m_new
        k_ptrs += BLOCK_N * D
        v_ptrs += BLOCK_N * D

    o = (acc / l[:, None]).to(q.dtype)
    tl.store(o_ptr + base + rows[:, None] * D + dims[None, :], o, mask=rows[:, None] < length)


def make_inputs(batch, heads, length, dtype, device, seed=0):
    gen = torch.Generator(device).manual_seed(seed)
    q, k, v = torch.randn(3, batch, heads, length, HEAD_DIM, generator=gen, dtype=dtype, device=device)
    return dict(q=q, k=k, v=v, slopes=2 ** (-8 * torch.arange(1, heads + 1, device=device).repeat(batch, 1) / heads))


def launch(inputs):
    batch, heads, length, d = inputs["q"].shape
    o = torch.full_like(inputs["q"], float("nan"))
    args = (inputs["q"], inputs["k"], inputs["v"], o, inputs["slopes"], d**-0.5, length)
    return (triton.cdiv(length, 128), batch * heads), args, dict(D=d, BLOCK_M=128, BLOCK_N=64), (o,)


def reference(inputs):
    q, k, v = (inputs[name].double() for name in "qkv")
    i = torch.arange(q.shape[2], device=q.device)
    s = q @ k.mT * HEAD_DIM**-0.5 + inputs["slopes"].double()[..., None, None] * (i - i[:, None])
    return (s.masked_fill(i[:, None] < i, float("-inf")).softmax(-1) @ v,)


def flops(inputs):
    batch, heads, length, d = inputs["q"].shape
    return 4 * d * batch * heads * (length * (length + 1) // 2)
