"""Causal latent attention, as in DeepSeek's models. All heads share one cache: c has 512 columns, and
is both the keys and the values, and r has 64 more for the keys alone. With
s[i, j] = (q[i] . c[j] + q_rope[i] . r[j]) / sqrt(576), it returns o[i] = sum_{j <= i} softmax_j(s[i, j]) c[j].
No warpgroup has the registers for so wide a sum, but that is not the kernel's concern."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import attncc

LATENT_DIM, ROPE_DIM = 512, 64
TRITON_OPTIONS = dict(num_warps=8, num_stages=1)


@attncc.jit(strict=True)
def kernel(
    q_desc,
    q_rope_desc,
    c_desc,
    r_desc,
    o_desc,
    scale,
    heads,
    D: tl.constexpr,
    R: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    start_m = tl.program_id(0) * BLOCK_M
    head = tl.program_id(1)
    batch = head // heads
    rows = start_m + tl.arange(0, BLOCK_M)
    q = q_desc.load([head, start_m, 0]).reshape(BLOCK_M, D)
    q_rope = q_rope_desc.load([head, start_m, 0]).reshape(BLOCK_M, R)
    m = tl.full([BLOCK_M], float("-inf"), tl.float32)
    l = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, D], tl.float32)
    for start_n in range(0, start_m + BLOCK_M, BLOCK_N):
        cols = start_n + tl.arange(0, BLOCK_N)
        c = c_desc.load([batch, start_n, 0]).reshape(BLOCK_N, D)
        r = r_desc.load([batch, start_n, 0]).reshape(BLOCK_N, R)
        s = tl.dot(q_rope, r.T, tl.dot(q, c.T)) * scale
        s = tl.where(rows[:, None] >= cols[None, :], s, float("-inf"))
        m_new = tl.maximum(m, tl.max(s, 1))
        p = tl.exp(s - m_new[:, None])
        alpha = tl.exp(m - m_new)
        l = l * alpha + tl.sum(p, 1)
        acc = tl.dot(p.to(c.dtype), c, acc * alpha[:, None])
        m = m_new
    o = acc / l[:, None]
    o_desc.store([head, start_m, 0], o.to(q.dtype).reshape(1, BLOCK_M, D))


def make_inputs(batch, heads, length, dtype, device, seed=0):
    gen = torch.Generator(device).manual_seed(seed)
    shapes = {
        "q": (batch, heads, length, LATENT_DIM),
        "q_rope": (batch, heads, length, ROPE_DIM),
        "c": (batch, 1, length, LATENT_DIM),
        "r": (batch, 1, length, ROPE_DIM),
    }
    return {name: torch.randn(shape, generator=gen, dtype=dtype, device=device) for name, shape in shapes.items()}


def launch(inputs):
    q = inputs["q"]
    batch, heads, length, _ = q.shape
    block = 64
    o = torch.full_like(q, float("nan"))

    def desc(x):
        return TensorDescriptor.from_tensor(x.flatten(0, 1), [1, block, x.shape[-1]])

    grid = (triton.cdiv(length, block), batch * heads)
    tensors = q, inputs["q_rope"], inputs["c"], inputs["r"], o
    args = (*map(desc, tensors), (LATENT_DIM + ROPE_DIM) ** -0.5, heads)
    return grid, args, dict(D=LATENT_DIM, R=ROPE_DIM, BLOCK_M=block, BLOCK_N=block), (o,)


def reference(inputs):
    q, q_rope, c, r = (inputs[name].double() for name in ("q", "q_rope", "c", "r"))
    i = torch.arange(q.shape[2], device=q.device)
    s = (q @ c.mT + q_rope @ r.mT) * (LATENT_DIM + ROPE_DIM) ** -0.5
    return (s.masked_fill(i[:, None] < i, float("-inf")).softmax(-1) @ c,)


def flops(inputs):
    batch, heads, length, _ = inputs["q"].shape
    return 2 * (2 * LATENT_DIM + ROPE_DIM) * batch * heads * (length * (length + 1) // 2)
