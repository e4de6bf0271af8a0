"""Causal linear attention: o[i] = scale * sum_{j <= i} (q[i] . k[j]) v[j], with no softmax. One program walks a head in
chunks. Within a chunk the scores are masked as usual, and all earlier chunks are summed up in one D x D state, k^T v.
The sums grow as the root of the length, so the scale is 1 / sqrt(D * length), which keeps the outputs near 1."""

import torch
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import attncc

HEAD_DIM = 128
CHUNK = 128
TRITON_OPTIONS = dict(num_warps=8, num_stages=1)


# All programs are equally long, so a queue would gain little. Without one, nothing spills on sm90.
@attncc.jit(strict=True, schedule=attncc.Schedule(persistent=False))
def kernel(q_desc, k_desc, v_desc, o_desc, scale, length, D: tl.constexpr, CHUNK: tl.constexpr):
    head = tl.program_id(0)
    places = tl.arange(0, CHUNK)

    state = tl.zeros([D, D], tl.float32)
    for start in range(0, length, CHUNK):
        q = q_desc.load([head, start, 0]).reshape(CHUNK, D)
        k = k_desc.load([head, start, 0]).reshape(CHUNK, D)
        v = v_desc.load([head, start, 0]).reshape(CHUNK, D)
        o = tl.dot(q, state.to(q.dtype))
        state = tl.dot(k.T, v, state)
        rows = start + places
        p = tl.where(rows[:, None] >= rows[None, :], tl.dot(q, k.T), 0.0)
        o = tl.dot(p.to(v.dtype), v, o)
        o_desc.store([head, start, 0], (o * scale).to(q.dtype).reshape(1, CHUNK, D))


def make_inputs(batch, heads, length, dtype, device, seed=0):
    gen = torch.Generator(device).manual_seed(seed)
    q, k, v = torch.randn(3, batch, heads, length, HEAD_DIM, generator=gen, dtype=dtype, device=device)
    return dict(q=q, k=k, v=v)


def launch(inputs):
    batch, heads, length, d = inputs["q"].shape
    o = torch.full_like(inputs["q"], float("nan"))
    tensors = (inputs["q"], inputs["k"], inputs["v"], o)
    descs = [TensorDescriptor.from_tensor(x.flatten(0, 1), [1, CHUNK, d]) for x in tensors]
    args = (*descs, (d * length) ** -0.5, length)
    return (batch * heads,), args, dict(D=d, CHUNK=CHUNK), (o,)


def reference(inputs):
    q, k, v = (inputs[name].double() for name in "qkv")
    return ((q @ k.mT).tril() @ v * (HEAD_DIM * q.shape[-2]) ** -0.5,)


def flops(inputs):
    """For each row: its half of the chunk's scores and weighted sum, and reading and updating the state."""
    batch, heads, length, d = inputs["q"].shape
    return 2 * d * batch * heads * length * (min(length, CHUNK) + 1 + 2 * d)
