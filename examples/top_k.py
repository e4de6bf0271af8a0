"""Latent attention in which each query has its own list of keys, as in DeepSeek-V3.2. An entry of -1
is no key. The heads of a query share its list, so they are the rows of a tile, and each step gathers
rows of the cache. A row has 576 columns for the keys, of which the first 512 are the values too.
There is one query for every 64 keys."""

import torch
import triton
import triton.language as tl

import attncc

LATENT_DIM, ROPE_DIM, MOST_KEYS = 512, 64, 2048
TRITON_OPTIONS = dict(num_warps=8, num_stages=1)


@attncc.jit(strict=True)
def kernel(
    q_ptr,
    cache_ptr,
    indices_ptr,
    o_ptr,
    scale,
    heads,
    queries,
    length,
    count,
    D: tl.constexpr,
    R: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    h = tl.program_id(0) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    query, batch = tl.program_id(1), tl.program_id(2).to(tl.int64)
    row = (batch * heads + h) * queries + query
    latent, rope = tl.arange(0, D)[None, :], D + tl.arange(0, R)[None, :]
    q = tl.load(q_ptr + row * (D + R) + latent, h < heads, 0.0)
    q_rope = tl.load(q_ptr + row * (D + R) + rope, h < heads, 0.0)
    m = tl.full([BLOCK_H], float("-inf"), tl.float32)
    l = tl.zeros([BLOCK_H], tl.float32)
    acc = tl.zeros([BLOCK_H, D], tl.float32)
    for start in range(0, count, BLOCK_N):
        entries = start + tl.arange(0, BLOCK_N)
        keys = tl.load(indices_ptr + (batch * queries + query) * count + entries, entries < count, -1)
        rows = cache_ptr + (batch * length + keys[:, None]) * (D + R)
        c = tl.load(rows + latent, keys[:, None] >= 0, 0.0)
        r = tl.load(rows + rope, keys[:, None] >= 0, 0.0)
        s = tl.dot(q_rope, r.T, tl.dot(q, c.T)) * scale
        s = tl.where(keys[None, :] >= 0, s, float("-inf"))
        m_new = tl.maximum(m, tl.max(s, 1))
        m_safe = tl.where(m_new == float("-inf"), 0.0, m_new)
        p = tl.exp(s - m_safe[:, None])
        alpha = tl.exp(m - m_safe)
        l = l * alpha + tl.sum(p, 1)
        acc = tl.dot(p.to(c.dtype), c, acc * alpha[:, None])
        m = m_new
    o = acc / tl.where(l == 0.0, 1.0, l)[:, None]
    tl.store(o_ptr + row * D + latent, o.to(q.dtype), h < heads)


def make_inputs(batch, heads, length, dtype, device, seed=0):
    """A query chooses half of the keys, up to `MOST_KEYS`. After its first, one entry in ten is -1."""
    gen = torch.Generator(device).manual_seed(seed)
    queries, count = triton.cdiv(length, 64), min(triton.cdiv(length, 2), MOST_KEYS)
    q = torch.randn(batch, heads, queries, LATENT_DIM + ROPE_DIM, generator=gen, dtype=dtype, device=device)
    cache = torch.randn(batch, 1, length, LATENT_DIM + ROPE_DIM, generator=gen, dtype=dtype, device=device)
    indices = torch.rand(batch, 1, queries, length, generator=gen, device=device).topk(count).indices.int()
    indices[..., 1::10] = -1
    return {"q": q, "cache": cache, "indices": indices}


def launch(inputs):
    q, cache, indices = inputs["q"], inputs["cache"], inputs["indices"]
    batch, heads, queries, _ = q.shape
    block = 64
    o = q.new_full((batch, heads, queries, LATENT_DIM), float("nan"))
    grid = (triton.cdiv(heads, block), queries, batch)
    sizes = heads, queries, cache.shape[2], indices.shape[3]
    args = (q, cache, indices, o, (LATENT_DIM + ROPE_DIM) ** -0.5, *sizes)
    return grid, args, dict(D=LATENT_DIM, R=ROPE_DIM, BLOCK_H=block, BLOCK_N=block), (o,)


def reference(inputs):
    q, cache, indices = inputs["q"].double(), inputs["cache"].double(), inputs["indices"].long()
    chosen = torch.zeros(*indices.shape[:3], cache.shape[2] + 1, dtype=torch.bool, device=q.device)
    chosen = chosen.scatter(3, indices + 1, True)[..., 1:]
    s = (q @ cache.mT * (LATENT_DIM + ROPE_DIM) ** -0.5).masked_fill(~chosen, float("-inf"))
    return (s.softmax(-1) @ cache[..., :LATENT_DIM],)


def flops(inputs):
    return 2 * (2 * LATENT_DIM + ROPE_DIM) * inputs["q"].shape[1] * inputs["indices"].numel()
