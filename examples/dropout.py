"""Causal attention with dropout after the softmax, which no score modifier can express: a dropped weight still
counts in the denominator. The random bits are a hash of the position, so the reference can draw the same ones."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import attncc

HEAD_DIM = 128
TRITON_OPTIONS = dict(num_warps=8, num_stages=3)


@triton.jit
def random_byte(seed, head, row, col):
    x = ((seed + head * 7919 + row * 104729) ^ (col * 1299709)) * 0x2C1B3C6D
    return (x >> 24) + 128


@attncc.jit(strict=True)
def kernel(
    q_desc, k_desc, v_desc, o_desc, scale, seed, dropped, D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
):
    start_m, head = tl.program_id(0) * BLOCK_M, tl.program_id(1)
    rows = start_m + tl.arange(0, BLOCK_M)
    q = q_desc.load([head, start_m, 0]).reshape(BLOCK_M, D)

    m = tl.full([BLOCK_M], float("-inf"), tl.float32)
    l = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, D], tl.float32)
    for start_n in range(0, start_m + BLOCK_M, BLOCK_N):
        cols = start_n + tl.arange(0, BLOCK_N)
        k = k_desc.load([head, start_n, 0]).reshape(BLOCK_N, D)
        v = v_desc.load([head, start_n, 0]).reshape(BLOCK_N, D)
        s = tl.where(rows[:, None] >= cols[None, :], tl.dot(q, k.T) * scale, float("-inf"))
        m_new = tl.maximum(m, tl.max(s, 1))
        p = tl.exp(s - m_new[:, None])
        alpha = tl.exp(m - m_new)
        l = l * alpha + tl.sum(p, 1)
        p = tl.where(random_byte(seed, head, rows[:, None], cols[None, :]) >= dropped, p, 0.0)
        acc = tl.dot(p.to(v.dtype), v, acc * alpha[:, None])
        m = m_new

    o_desc.store([head, start_m, 0], (acc / (l * (1 - dropped / 256))[:, None]).to(q.dtype).reshape(1, BLOCK_M, D))


def make_inputs(batch, heads, length, dtype, device, seed=0):
    gen = torch.Generator(device).manual_seed(seed)
    q, k, v = torch.randn(3, batch, heads, length, HEAD_DIM, generator=gen, dtype=dtype, device=device)
    return dict(q=q, k=k, v=v, seed=seed + 1234, dropped=26)


def launch(inputs):
    batch, heads, length, d = inputs["q"].shape
    o = torch.full_like(inputs["q"], float("nan"))
    boxes = ((inputs["q"], 128), (inputs["k"], 128), (inputs["v"], 128), (o, 128))
    descs = [TensorDescriptor.from_tensor(x.flatten(0, 1), [1, rows, d]) for x, rows in boxes]
    args = (*descs, d**-0.5, inputs["seed"], inputs["dropped"])
    return (triton.cdiv(length, 128), batch * heads), args, dict(D=d, BLOCK_M=128, BLOCK_N=128), (o,)


def reference(inputs):
    q, k, v = (inputs[name].double() for name in "qkv")
    i = torch.arange(q.shape[2], device=q.device, dtype=torch.int32)
    head = torch.arange(q.shape[0] * q.shape[1], device=q.device, dtype=torch.int32).view(*q.shape[:2], 1, 1)
    keep = random_byte.fn(inputs["seed"], head, i[:, None], i) >= inputs["dropped"]
    p = (q @ k.mT * HEAD_DIM**-0.5).masked_fill(i[:, None] < i, float("-inf")).softmax(-1)
    return (p * keep / (1 - inputs["dropped"] / 256) @ v,)


def flops(inputs):
    batch, heads, length, d = inputs["q"].shape
    return 4 * d * batch * heads * (length * (length + 1) // 2)
