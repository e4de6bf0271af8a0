"""Causal softmax attention that also returns each row's largest score, as QK clipping needs. The
running maximum is an output here, so a rewrite that lets it go stale would be wrong."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import attncc

HEAD_DIM = 128
TRITON_OPTIONS = dict(num_warps=8, num_stages=3)


@attncc.jit(strict=True)
def kernel(
    q_desc,
    k_desc,
    v_desc,
    o_desc,
    max_ptr,
    scale,
    length,
    D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    start_m = tl.program_id(0) * BLOCK_M
    head = tl.program_id(1)
    rows = start_m + tl.arange(0, BLOCK_M)
    q = q_desc.load([head, start_m, 0]).reshape(BLOCK_M, D)

    m = tl.full([BLOCK_M], float("-inf"), tl.float32)
    l = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, D], tl.float32)
    for start_n in range(0, start_m + BLOCK_M, BLOCK_N):
        cols = start_n + tl.arange(0, BLOCK_N)
        k = k_desc.load([head, start_n, 0]).reshape(BLOCK_N, D)
        s = tl.dot(q, k.T) * scale
        s = tl.where(rows[:, None] >= cols[None, :], s, float("-inf"))
        m_new = tl.maximum(m, tl.max(s, 1))
        p = tl.exp(s - m_new[:, None])
        alpha = tl.exp(m - m_new)
        l = l * alpha + tl.sum(p, 1)
        v = v_desc.load([head, start_n, 0]).reshape(BLOCK_N, D)
        acc = tl.dot(p.to(v.dtype), v, acc * alpha[:, None])
        m = m_new

    o = acc / l[:, None]
    o_desc.store([head, start_m, 0], o.to(q.dtype).reshape(1, BLOCK_M, D))
    tl.store(max_ptr + head * length + rows, m, mask=rows < length)


def make_inputs(batch, heads, length, dtype, device, seed=0):
    gen = torch.Generator(device).manual_seed(seed)
    shape = (batch, heads, length, HEAD_DIM)
    return {name: torch.randn(shape, generator=gen, dtype=dtype, device=device) for name in "qkv"}


def launch(inputs):
    q, k, v = inputs["q"], inputs["k"], inputs["v"]
    batch, heads, length, d = q.shape
    block_m, block_n = 128, 128
    o = torch.full_like(q, float("nan"))
    top = torch.full((batch, heads, length), float("nan"), dtype=torch.float32, device=q.device)

    def desc(x, rows):
        return TensorDescriptor.from_tensor(x.flatten(0, 1), [1, rows, d])

    grid = (triton.cdiv(length, block_m), batch * heads)
    args = (desc(q, block_m), desc(k, block_n), desc(v, block_n), desc(o, block_m), top, d**-0.5, length)
    return grid, args, dict(D=d, BLOCK_M=block_m, BLOCK_N=block_n), (o, top)


def reference(inputs):
    q, k, v = (inputs[name].double() for name in "qkv")
    i = torch.arange(q.shape[2], device=q.device)
    s = (q @ k.mT * HEAD_DIM**-0.5).masked_fill(i[:, None] < i, float("-inf"))
    return s.softmax(-1) @ v, s.amax(-1)


def flops(inputs):
    batch, heads, length, d = inputs["q"].shape
    return 4 * d * batch * heads * (length * (length + 1) // 2)
