"""Stick-breaking attention: going back from a query, each earlier key takes the share beta = sigmoid(score) of the
weight that is left. So p[i, j] = beta[i, j] * prod_{j < n < i} (1 - beta[i, n]), and there is nothing to normalise.
The product is a sum of logarithms: a reverse cumulative sum within a tile, plus a total that the loop carries."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import attncc

HEAD_DIM = 128
TRITON_OPTIONS = dict(num_warps=8, num_stages=3)


@attncc.jit(strict=True)
def kernel(q_desc, k_desc, v_desc, o_desc, scale, D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    start_m, head = tl.program_id(0) * BLOCK_M, tl.program_id(1)
    rows = start_m + tl.arange(0, BLOCK_M)
    q = q_desc.load([head, start_m, 0]).reshape(BLOCK_M, D)

    log_left = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, D], tl.float32)
    for start_n in range(start_m + BLOCK_M - BLOCK_N, -1, -BLOCK_N):
        earlier = rows[:, None] > start_n + tl.arange(0, BLOCK_N)[None, :]
        k = k_desc.load([head, start_n, 0]).reshape(BLOCK_N, D)
        v = v_desc.load([head, start_n, 0]).reshape(BLOCK_N, D)
        s = tl.dot(q, k.T) * scale
        # log(1 - beta) is -softplus(s). Written this way, no exponential overflows, and the slope is right at 0 too.
        size = tl.where(s > 0, s, -s)
        softplus = tl.where(s > 0, s, 0.0) + tl.log(1.0 + tl.exp(-size))
        log_rest = tl.where(earlier, -softplus, 0.0)
        # The sum includes the key's own log(1 - beta), and adding s to that gives log(beta).
        p = tl.exp(tl.where(earlier, s + tl.cumsum(log_rest, 1, reverse=True) + log_left[:, None], float("-inf")))
        log_left += tl.sum(log_rest, 1)
        acc = tl.dot(p.to(v.dtype), v, acc)

    o_desc.store([head, start_m, 0], acc.to(q.dtype).reshape(1, BLOCK_M, D))


def make_inputs(batch, heads, length, dtype, device, seed=0):
    gen = torch.Generator(device).manual_seed(seed)
    q, k, v = torch.randn(3, batch, heads, length, HEAD_DIM, generator=gen, dtype=dtype, device=device)
    return dict(q=q, k=k, v=v)


def launch(inputs):
    batch, heads, length, d = inputs["q"].shape
    o = torch.full_like(inputs["q"], float("nan"))
    boxes = ((inputs["q"], 128), (inputs["k"], 64), (inputs["v"], 64), (o, 128))
    descs = [TensorDescriptor.from_tensor(x.flatten(0, 1), [1, rows, d]) for x, rows in boxes]
    args = (*descs, d**-0.5)
    return (triton.cdiv(length, 128), batch * heads), args, dict(D=d, BLOCK_M=128, BLOCK_N=64), (o,)


def reference(inputs):
    q, k, v = (inputs[name].double() for name in "qkv")
    s = q @ k.mT * HEAD_DIM**-0.5
    log_rest = torch.nn.functional.logsigmoid(-s).tril(-1)
    log_p = (s + log_rest.flip(-1).cumsum(-1).flip(-1)).tril(-1)
    return (log_p.exp().tril(-1) @ v,)


def flops(inputs):
    batch, heads, length, d = inputs["q"].shape
    return 4 * d * batch * heads * (length * (length - 1) // 2)
