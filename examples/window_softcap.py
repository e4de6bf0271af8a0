"""Sliding-window attention with soft-capped scores, head dimension 256. With
s[i, j] = cap * tanh(q[i] . k[j] / (sqrt(D) * cap)), it returns
o[i] = sum_{0 <= i - j < window} softmax_j(s[i, j]) v[j]. The window is a run-time integer and
appears only in the mask: the loop visits every key tile, and it is left to the compiler to find
the ones that matter. Whole tiles are masked, so the running maximum is guarded while it is -inf."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import attncc

HEAD_DIM = 256
TRITON_OPTIONS = dict(num_warps=8, num_stages=2)


@triton.jit
def tanh(x):
    return 2.0 * tl.sigmoid(2.0 * x) - 1.0


@attncc.jit(strict=True)
def kernel(
    q_desc,
    k_desc,
    v_desc,
    o_desc,
    scale,
    cap,
    window,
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
    for start_n in range(0, length, BLOCK_N):
        cols = start_n + tl.arange(0, BLOCK_N)
        k = k_desc.load([head, start_n, 0]).reshape(BLOCK_N, D)
        s = cap * tanh(tl.dot(q, k.T) * (scale / cap))
        distance = rows[:, None] - cols[None, :]
        s = tl.where((distance >= 0) & (distance < window), s, float("-inf"))
        m_new = tl.maximum(m, tl.max(s, 1))
        m_safe = tl.where(m_new == float("-inf"), 0.0, m_new)
        p = tl.exp(s - m_safe[:, None])
        alpha = tl.exp(m - m_safe)
        l = l * alpha + tl.sum(p, 1)
        v = v_desc.load([head, start_n, 0]).reshape(BLOCK_N, D)
        acc = tl.dot(p.to(v.dtype), v, acc * alpha[:, None])
        m = m_new

    o = acc / tl.where(l == 0.0, 1.0, l)[:, None]
    o_desc.store([head, start_m, 0], o.to(q.dtype).reshape(1, BLOCK_M, D))


def make_inputs(batch, heads, length, dtype, device, seed=0):
    gen = torch.Generator(device).manual_seed(seed)
    shape = (batch, heads, length, HEAD_DIM)
    q, k, v = (torch.randn(shape, generator=gen, dtype=dtype, device=device) for _ in range(3))
    # The queries are enlarged so that the cap changes the result.
    return dict(q=4 * q, k=k, v=v, cap=20.0, window=min(1024, length // 4 + 1))


def launch(inputs):
    q, k, v = inputs["q"], inputs["k"], inputs["v"]
    batch, heads, length, d = q.shape
    block_m, block_n = 128, 64
    o = torch.full_like(q, float("nan"))

    def desc(x, rows):
        return TensorDescriptor.from_tensor(x.flatten(0, 1), [1, rows, d])

    grid = (triton.cdiv(length, block_m), batch * heads)
    args = (
        desc(q, block_m),
        desc(k, block_n),
        desc(v, block_n),
        desc(o, block_m),
        d**-0.5,
        inputs["cap"],
        inputs["window"],
        length,
    )
    return grid, args, dict(D=d, BLOCK_M=block_m, BLOCK_N=block_n), (o,)


def reference(inputs):
    q, k, v = (inputs[name].double() for name in "qkv")
    i = torch.arange(q.shape[2], device=q.device)
    distance = i[:, None] - i
    s = inputs["cap"] * torch.tanh(q @ k.mT * HEAD_DIM**-0.5 / inputs["cap"])
    s = s.masked_fill((distance < 0) | (distance >= inputs["window"]), float("-inf"))
    return (s.softmax(-1) @ v,)


def flops(inputs):
    batch, heads, length, d = inputs["q"].shape
    return 4 * d * batch * heads * sum(min(i + 1, inputs["window"]) for i in range(length))
