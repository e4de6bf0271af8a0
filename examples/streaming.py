"""Each query sees the first few keys, a window before itself, and a learned sink logit that takes weight and gives
no value. The loop visits every tile; the compiler finds the two live ranges and skips the gap between them."""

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
    scale,
    sinks_ptr,
    prefix,
    window,
    length,
    D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    start_m, head = tl.program_id(0) * BLOCK_M, tl.program_id(1)
    rows = start_m + tl.arange(0, BLOCK_M)
    q = q_desc.load([head, start_m, 0]).reshape(BLOCK_M, D)

    # The sink is a key that has been seen before the loop begins.
    m = tl.zeros([BLOCK_M], tl.float32) + tl.load(sinks_ptr + head)
    l = tl.full([BLOCK_M], 1.0, tl.float32)
    acc = tl.zeros([BLOCK_M, D], tl.float32)
    for start_n in range(0, length, BLOCK_N):
        cols = start_n + tl.arange(0, BLOCK_N)
        k = k_desc.load([head, start_n, 0]).reshape(BLOCK_N, D)
        v = v_desc.load([head, start_n, 0]).reshape(BLOCK_N, D)
        distance = rows[:, None] - cols[None, :]
        keep = (distance >= 0) & ((cols[None, :] < prefix) | (distance < window))
        s = tl.where(keep, tl.dot(q, k.T) * scale, float("-inf"))
        m_new = tl.maximum(m, tl.max(s, 1))
        p = tl.exp(s - m_new[:, None])
        alpha = tl.exp(m - m_new)
        l = l * alpha + tl.sum(p, 1)
        acc = tl.dot(p.to(v.dtype), v, acc * alpha[:, None])
        m = m_new

    o_desc.store([head, start_m, 0], (acc / l[:, None]).to(q.dtype).reshape(1, BLOCK_M, D))


def make_inputs(batch, heads, length, dtype, device, seed=0):
    gen = torch.Generator(device).manual_seed(seed)
    q, k, v = torch.randn(3, batch, heads, length, HEAD_DIM, generator=gen, dtype=dtype, device=device)
    sinks = torch.randn(batch, heads, generator=gen, device=device)
    return dict(q=q, k=k, v=v, sinks=sinks, prefix=4, window=min(1024, length // 4 + 1))


def launch(inputs):
    batch, heads, length, d = inputs["q"].shape
    o = torch.full_like(inputs["q"], float("nan"))
    boxes = ((inputs["q"], 128), (inputs["k"], 128), (inputs["v"], 128), (o, 128))
    descs = [TensorDescriptor.from_tensor(x.flatten(0, 1), [1, rows, d]) for x, rows in boxes]
    args = (*descs, d**-0.5, inputs["sinks"], inputs["prefix"], inputs["window"], length)
    return (triton.cdiv(length, 128), batch * heads), args, dict(D=d, BLOCK_M=128, BLOCK_N=128), (o,)


def reference(inputs):
    q, k, v = (inputs[name].double() for name in "qkv")
    i = torch.arange(q.shape[2], device=q.device)
    keep = (i[:, None] >= i) & ((i < inputs["prefix"]) | (i[:, None] - i < inputs["window"]))
    weights = (q @ k.mT * HEAD_DIM**-0.5).masked_fill(~keep, float("-inf")).exp()
    return (weights / (weights.sum(-1, keepdim=True) + inputs["sinks"].double().exp()[..., None, None]) @ v,)


def flops(inputs):
    batch, heads, length, d = inputs["q"].shape
    return 4 * d * batch * heads * sum(min(i + 1, inputs["prefix"] + inputs["window"]) for i in range(length))
