"""Causal grouped-query attention, head dimension 128:
o[h, i] = sum_{j <= i} softmax_j(q[h, i] . k[g, j] / sqrt(D)) v[g, j] with g = h // group, where
group is 2 for an even number of heads and 1 otherwise. The keys are covered by two loops that come
from one helper, first the tiles below the diagonal with no mask and then the diagonal with one.
Exponentials are base 2, with log2(e) folded into the scale."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import attncc

HEAD_DIM = 128
TRITON_OPTIONS = dict(num_warps=8, num_stages=3)


@triton.jit
def attend(
    acc,
    l,
    m,
    q,
    k_desc,
    v_desc,
    kv_head,
    rows,
    lo,
    hi,
    scale_log2,
    MASKED: tl.constexpr,
    D: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    for start_n in range(lo, hi, BLOCK_N):
        k = k_desc.load([kv_head, start_n, 0]).reshape(BLOCK_N, D)
        s = tl.dot(q, k.T)
        if MASKED:
            cols = start_n + tl.arange(0, BLOCK_N)
            s = tl.where(rows[:, None] >= cols[None, :], s, float("-inf"))
        m_new = tl.maximum(m, tl.max(s, 1) * scale_log2)
        p = tl.exp2(s * scale_log2 - m_new[:, None])
        alpha = tl.exp2(m - m_new)
        l = l * alpha + tl.sum(p, 1)
        v = v_desc.load([kv_head, start_n, 0]).reshape(BLOCK_N, D)
        acc = tl.dot(p.to(v.dtype), v, acc * alpha[:, None])
        m = m_new
    return acc, l, m


@attncc.jit(strict=True)
def kernel(
    q_desc,
    k_desc,
    v_desc,
    o_desc,
    scale,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    start_m = tl.program_id(0) * BLOCK_M
    head = tl.program_id(1)
    kv_head = head // GROUP
    rows = start_m + tl.arange(0, BLOCK_M)
    scale_log2 = scale * 1.4426950408889634
    q = q_desc.load([head, start_m, 0]).reshape(BLOCK_M, D)

    m = tl.full([BLOCK_M], float("-inf"), tl.float32)
    l = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, D], tl.float32)
    acc, l, m = attend(acc, l, m, q, k_desc, v_desc, kv_head, rows, 0, start_m, scale_log2, False, D, BLOCK_N)
    acc, l, m = attend(
        acc, l, m, q, k_desc, v_desc, kv_head, rows, start_m, start_m + BLOCK_M, scale_log2, True, D, BLOCK_N
    )

    o = acc / l[:, None]
    o_desc.store([head, start_m, 0], o.to(q.dtype).reshape(1, BLOCK_M, D))


def make_inputs(batch, heads, length, dtype, device, seed=0):
    gen = torch.Generator(device).manual_seed(seed)
    kv_heads = heads // 2 if heads % 2 == 0 else heads

    def randn(n):
        return torch.randn(batch, n, length, HEAD_DIM, generator=gen, dtype=dtype, device=device)

    return dict(q=randn(heads), k=randn(kv_heads), v=randn(kv_heads))


def launch(inputs):
    q, k, v = inputs["q"], inputs["k"], inputs["v"]
    batch, heads, length, d = q.shape
    block_m, block_n = 128, 128
    o = torch.full_like(q, float("nan"))

    def desc(x, rows):
        return TensorDescriptor.from_tensor(x.flatten(0, 1), [1, rows, d])

    grid = (triton.cdiv(length, block_m), batch * heads)
    args = (desc(q, block_m), desc(k, block_n), desc(v, block_n), desc(o, block_m), d**-0.5)
    return grid, args, dict(GROUP=heads // k.shape[1], D=d, BLOCK_M=block_m, BLOCK_N=block_n), (o,)


def reference(inputs):
    q, k, v = (inputs[name].double() for name in "qkv")
    group = q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    i = torch.arange(q.shape[2], device=q.device)
    s = (q @ k.mT * HEAD_DIM**-0.5).masked_fill(i[:, None] < i, float("-inf"))
    return (s.softmax(-1) @ v,)


def flops(inputs):
    batch, heads, length, d = inputs["q"].shape
    return 4 * d * batch * heads * (length * (length + 1) // 2)
