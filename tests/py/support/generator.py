"""Seeded random attention kernels, as source text."""

import random
from dataclasses import dataclass

import torch

import attncc
from support.common import box, define, nans, randn

ATOMS = [
    "i >= j",
    "j <= i + shift",
    "i - j < window",
    "tl.abs(i - j) <= window",
    "j < prefix",
    "i // chunk == j // chunk",
    "j >= i // chunk * chunk",
    "j % 256 < window",
    "~(j > i + window)",
    "2 * j - i > shift",
    "tl.minimum(i, prefix) <= j",
    "(i ^ j) % 3 != 0",
]

SCORES = [
    "s * scale",
    "s * 0.125",
    "s / cap",
    "s * scale - 0.01 * tl.abs(i - j)",
    "cap * (2 * tl.sigmoid(2 * s * scale / cap) - 1)",
    "cap * libdevice.tanh(s * (scale / cap))",
    "s * scale + tl.load(bias + j, mask=j < keys, other=0.0)",
    "(s + 3.0) * scale",
]

MASKINGS = [
    "s = tl.where(keep, s, NEG_INF)",
    "s = tl.where(~keep, NEG_INF, s)",
    "s += tl.where(keep, 0.0, NEG_INF)",
    "s = tl.where(keep, s, -1e6)",
]

ACCUMULATIONS = [
    "acc = tl.dot(p.to(v.dtype), v, acc * alpha[:, None])",
    "acc = alpha[:, None] * acc + tl.dot(p.to(v.dtype), v)",
]

LOADS = {
    "descriptor": "k, v = K.load([head, n, 0]).reshape(N, D).T, V.load([head, n, 0]).reshape(N, D)",
    "made in the kernel": "k, v = own_k.load([n, 0]).T, own_v.load([n, 0])",
    "pointers": "k = tl.load(k_ptr + j * D + dims[:, None], mask=j < keys, other=0.0)\n"
    "v = tl.load(v_ptr + cols[:, None] * D + dims[None, :], mask=cols[:, None] < keys, other=0.0)",
}

LOOPS = [
    "for n in range(0, keys, N):\n{step}",
    "for t in range(tl.cdiv(keys, N)):\n    n = t * N\n{step}",
    "n = 0\nwhile n < keys:\n{step}\n    n += N",
    "for n in range(0, start, N):\n{step}\nfor n in range(start, keys, N):\n{step}",
    "for n in range(tl.maximum(start - window, 0) // N * N, tl.minimum(start + M, keys), N):\n{step}",
    "for n in range(0, keys, N):\n    if n // N % 3 != 1:\n{nested}",
]

KERNEL = """
import triton.language as tl
from triton.language.extra import libdevice

NEG_INF = tl.constexpr(float("-inf"))

def kernel(Q, K, V, O, k_ptr, v_ptr, bias, stat, scale, cap, queries, keys, shift, window, prefix, chunk,
           M: tl.constexpr, N: tl.constexpr, D: tl.constexpr):
    start, head = tl.program_id({axis}) * M, tl.program_id(1 - {axis})
    rows, dims = start + tl.arange(0, M), tl.arange(0, D)
    k_ptr, v_ptr = k_ptr + head * keys * D, v_ptr + head * keys * D
    own_k = tl.make_tensor_descriptor(k_ptr, [keys, D], [D, 1], [N, D])
    own_v = tl.make_tensor_descriptor(v_ptr, [keys, D], [D, 1], [N, D])
    q = Q.load([head, start, 0]).reshape(M, D)
    m, l, acc = tl.full([M], NEG_INF, tl.float32), tl.full([M], {l0}, tl.float32), tl.zeros([M, D], tl.float32)
{loop}
    O.store([head, start, 0], (acc / tl.where(l == 0, 1.0, l)[:, None]).to(q.dtype).reshape(1, M, D))
    tl.store(stat + head * queries + rows, {statistic}, mask=rows < queries)
"""


def indent(text, levels=1):
    return "\n".join("    " * levels + line for line in text.splitlines())


def mask(rng, depth):
    if depth == 0 or rng.random() < 0.3:
        return rng.choice(ATOMS)
    return f"({mask(rng, depth - 1)}) {rng.choice('&&|')} ({mask(rng, depth - 1)})"


def normaliser(rng):
    """The lines from the masked scores to the new state, and a statistic to store."""
    if rng.random() < 0.2:
        weights = rng.choice(["tl.sigmoid(s)", "tl.minimum(tl.maximum(s, 0.0), 9.0)"])
        return [f"p = {weights}", "l += tl.sum(p, 1)", "acc = tl.dot(p.to(v.dtype), v, acc)"], "l"
    exp, log = rng.choice([("tl.exp({})", "tl.log(l)"), ("tl.exp2({})", "tl.log2(l)")])
    lines = [
        rng.choice(["m_new = tl.maximum(m, tl.max(s, 1))", "m_new = tl.maximum(tl.max(s, 1), m)"]),
        rng.choice(["safe = tl.where(m_new == NEG_INF, 0.0, m_new)", "safe = tl.where(m_new > NEG_INF, m_new, 0.0)"]),
        f"p, alpha = {exp.format('s - safe[:, None]')}, {exp.format('m - safe')}",
        rng.choice(["l = l * alpha + tl.sum(p, 1)", "l = tl.sum(p, 1) + alpha * l"]),
        rng.choice(ACCUMULATIONS),
        "m = m_new",
    ]
    return lines, rng.choice([f"m + {log}", f"m + {log}", f"m + {log}", "m"])


@dataclass
class Case:
    source: str
    kernel: attncc.Kernel
    grid: tuple
    constants: dict
    dtype: torch.dtype
    lengths: tuple
    scalars: tuple

    def arguments(self, device):
        (queries, keys), (m, n, d) = self.lengths, self.constants.values()
        q, k, v = (
            randn(2, size, d, device=device, dtype=self.dtype, seed=i) for i, size in enumerate((queries, keys, keys))
        )
        o, stat = (
            nans(2, queries, d, device=device, dtype=self.dtype),
            nans(2, queries, device=device, dtype=torch.float32),
        )
        bias = randn(keys, device=device, dtype=torch.float32, seed=9)
        scale, cap, *indices = self.scalars
        return (box(q, m), box(k, n), box(v, n), box(o, m), k, v, bias, stat, scale, cap, queries, keys, *indices), (
            o,
            stat,
        )


def generate(seed):
    rng = random.Random(seed)
    d = rng.choice([64, 64, 128, 256])
    m, n = rng.choice([64, 128, 128]), rng.choice([32, 64] if d == 256 else [32, 64, 128])
    lines, statistic = normaliser(rng)
    step = "\n".join(
        [
            "cols = n + tl.arange(0, N)",
            "i, j = rows[:, None], cols[None, :]",
            rng.choice(list(LOADS.values())),
            "s = tl.dot(q, k)",
            f"s = {rng.choice(SCORES)}",
            f"keep = ({mask(rng, 2)}) & (j < keys)",
            rng.choice(MASKINGS),
            *lines,
        ]
    )
    loop = rng.choice(LOOPS).format(step=indent(step), nested=indent(step, 2))
    axis = rng.randrange(2)
    source = KERNEL.format(axis=axis, l0=rng.choice([0.0, 0.0, 1.0]), loop=indent(loop), statistic=statistic)
    flags = ("interleave", "ping_pong", "persistent", "mask_ranges", "diagonal_first")
    schedule = attncc.Schedule(
        softmax=rng.choice(["eager", "lazy", "optimistic", "optimistic"]),
        consumers=rng.choice([1, 2, 2, 2]),
        stages=rng.randint(1, 4),
        **{flag: rng.random() < 0.85 for flag in flags},
    )
    queries, keys = (rng.choice([1, 64, 256, rng.randint(2, 600), rng.randint(2, 600)]) for _ in range(2))
    scale = rng.choice([0.125, 0.125, 0.125, -0.125, 0.0, 2.0, 30.0])
    indices = rng.randint(-200, 200), rng.randint(0, 300), rng.randint(0, 150), rng.choice([7, 64, 100, 200])
    grid = (-(-queries // m), 2)[:: 1 - 2 * axis]
    kernel = attncc.jit(define(source)["kernel"], strict=True, schedule=schedule)
    dtype = rng.choice([torch.bfloat16, torch.float16])
    return Case(source, kernel, grid, dict(M=m, N=n, D=d), dtype, (queries, keys), (scale, 8.0, *indices))
