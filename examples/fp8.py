"""Causal softmax attention on e4m3 inputs, head dimension 128. Q and K have a scale for each block of rows, and V
has one for each head. V is stored as the tensor cores take it: transposed, with each 16 keys in the order
0 1 8 9 2 3 10 11 4 5 12 13 6 7 14 15. The kernel undoes that with a reshape and a permutation, which the compiler
cancels. A plain `v_desc.load(...)` of a row-major V works too, and is repacked in every step."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import attncc

HEAD_DIM = BLOCK = 128
TRITON_OPTIONS = dict(num_warps=8, num_stages=3)


@attncc.jit(strict=True)
def kernel(q_desc, k_desc, v_desc, o_desc, q_scales, k_scales, v_scales, scale, D: tl.constexpr, BLOCK: tl.constexpr):
    tile, head = tl.program_id(0), tl.program_id(1)
    rows, first_block = tile * BLOCK + tl.arange(0, BLOCK), head * tl.num_programs(0)
    q = q_desc.load([head, tile * BLOCK, 0]).reshape(BLOCK, D)
    scale *= tl.load(q_scales + first_block + tile)

    m = tl.full([BLOCK], float("-inf"), tl.float32)
    l = tl.zeros([BLOCK], tl.float32)
    acc = tl.zeros([BLOCK, D], tl.float32)
    for block in range(tile + 1):
        cols = block * BLOCK + tl.arange(0, BLOCK)
        k_scale = tl.load(k_scales + first_block + block)
        k = k_desc.load([head, block * BLOCK, 0]).reshape(BLOCK, D)
        s = tl.dot(q, k.T) * (scale * k_scale)
        s = tl.where(rows[:, None] >= cols[None, :], s, float("-inf"))
        m_new = tl.maximum(m, tl.max(s, 1))
        p = tl.exp(s - m_new[:, None])
        alpha = tl.exp(m - m_new)
        l = l * alpha + tl.sum(p, 1)
        stored = v_desc.load([head, 0, block * BLOCK])
        v = stored.reshape(D, BLOCK // 16, 4, 2, 2).permute(1, 3, 2, 4, 0).reshape(BLOCK, D)
        acc = tl.dot(p.to(v.dtype), v, acc * alpha[:, None])
        m = m_new

    o = acc * (tl.load(v_scales + head) / l)[:, None]
    o_desc.store([head, tile * BLOCK, 0], o.to(o_desc.dtype).reshape(1, BLOCK, D))


def make_inputs(batch, heads, length, dtype, device, seed=0):
    """Lengths are rounded up to whole blocks."""
    gen = torch.Generator(device).manual_seed(seed)
    blocks, inputs = triton.cdiv(length, BLOCK), {}
    for name, groups in dict(q=blocks, k=blocks, v=1).items():
        x = torch.randn(batch * heads, groups, blocks * BLOCK // groups, HEAD_DIM, generator=gen, device=device)
        scales = x.abs().amax((2, 3), keepdim=True) / 448
        inputs |= {f"{name}8": (x / scales).to(torch.float8_e4m3fn), f"{name}_scales": scales}
    return inputs | {"dtype": dtype}


def launch(inputs):
    q, k, v = (inputs[f"{name}8"].flatten(1, 2) for name in "qkv")
    heads, length, d = q.shape
    stored = v.reshape(heads, length // 16, 2, 4, 2, d).permute(0, 5, 1, 3, 2, 4).reshape(heads, d, length)
    o = torch.full(q.shape, float("nan"), dtype=inputs["dtype"], device=q.device)
    descriptors = (TensorDescriptor.from_tensor(x, [1, BLOCK, BLOCK]) for x in (q, k, stored, o))
    args = (*descriptors, *(inputs[f"{name}_scales"] for name in "qkv"), d**-0.5)
    return (length // BLOCK, heads), args, dict(D=d, BLOCK=BLOCK), (o,)


def reference(inputs):
    q, k, v = ((inputs[f"{name}8"].double() * inputs[f"{name}_scales"]).flatten(1, 2) for name in "qkv")
    i = torch.arange(q.shape[1], device=q.device)
    return ((q @ k.mT * HEAD_DIM**-0.5).masked_fill(i[:, None] < i, float("-inf")).softmax(-1) @ v,)


def flops(inputs):
    heads, _, length, d = inputs["v8"].shape
    return 4 * d * heads * (length * (length + 1) // 2)
