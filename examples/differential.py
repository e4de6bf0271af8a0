"""Causal differential attention: two softmaxes, from the two halves of each query and key, weight the same values,
and the second is subtracted from the first. A step has four matmuls and two accumulators."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import attncc

HEAD_DIM = 128
TRITON_OPTIONS = dict(num_warps=8, num_stages=3)


@triton.jit
def attend(q, k, v, keep, scale, m, l, acc):
    s = tl.where(keep, tl.dot(q, k.T) * scale, float("-inf"))
    m_new = tl.maximum(m, tl.max(s, 1))
    p = tl.exp(s - m_new[:, None])
    alpha = tl.exp(m - m_new)
    return m_new, l * alpha + tl.sum(p, 1), tl.dot(p.to(v.dtype), v, acc * alpha[:, None])


@attncc.jit(strict=True)
def kernel(
    q_desc, k_desc, v_desc, o_desc, scale, weight, D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
):
    start_m, head = tl.program_id(0) * BLOCK_M, tl.program_id(1)
    rows = start_m + tl.arange(0, BLOCK_M)
    q1 = q_desc.load([head, start_m, 0]).reshape(BLOCK_M, D // 2)
    q2 = q_desc.load([head, start_m, D // 2]).reshape(BLOCK_M, D // 2)

    m1 = tl.full([BLOCK_M], float("-inf"), tl.float32)
    l1 = tl.zeros([BLOCK_M], tl.float32)
    acc1 = tl.zeros([BLOCK_M, D], tl.float32)
    m2, l2, acc2 = m1, l1, acc1
    for start_n in range(0, start_m + BLOCK_M, BLOCK_N):
        keep = rows[:, None] >= start_n + tl.arange(0, BLOCK_N)[None, :]
        k1 = k_desc.load([head, start_n, 0]).reshape(BLOCK_N, D // 2)
        k2 = k_desc.load([head, start_n, D // 2]).reshape(BLOCK_N, D // 2)
        v = v_desc.load([head, start_n, 0]).reshape(BLOCK_N, D)
        m1, l1, acc1 = attend(q1, k1, v, keep, scale, m1, l1, acc1)
        m2, l2, acc2 = attend(q2, k2, v, keep, scale, m2, l2, acc2)

    o = acc1 / l1[:, None] - weight * acc2 / l2[:, None]
    o_desc.store([head, start_m, 0], o.to(v_desc.dtype).reshape(1, BLOCK_M, D))


def make_inputs(batch, heads, length, dtype, device, seed=0):
    gen = torch.Generator(device).manual_seed(seed)
    q, k, v = torch.randn(3, batch, heads, length, HEAD_DIM, generator=gen, dtype=dtype, device=device)
    return dict(q=q, k=k, v=v, weight=0.5)


def launch(inputs):
    batch, heads, length, d = inputs["q"].shape
    o = torch.full_like(inputs["q"], float("nan"))
    boxes = ((inputs["q"], 128, d // 2), (inputs["k"], 64, d // 2), (inputs["v"], 64, d), (o, 128, d))
    descs = [TensorDescriptor.from_tensor(x.flatten(0, 1), [1, *box]) for x, *box in boxes]
    args = (*descs, (d // 2) ** -0.5, inputs["weight"])
    return (triton.cdiv(length, 128), batch * heads), args, dict(D=d, BLOCK_M=128, BLOCK_N=64), (o,)


def reference(inputs):
    q, k, v = (inputs[name].double() for name in "qkv")
    i = torch.arange(q.shape[2], device=q.device)
    first, second = (
        (a @ b.mT * (HEAD_DIM // 2) ** -0.5).masked_fill(i[:, None] < i, float("-inf")).softmax(-1)
        for a, b in zip(q.chunk(2, -1), k.chunk(2, -1), strict=True)
    )
    return ((first - inputs["weight"] * second) @ v,)


def flops(inputs):
    batch, heads, length, d = inputs["q"].shape
    return 6 * d * batch * heads * (length * (length + 1) // 2)
