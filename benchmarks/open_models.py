"""What recent open models need: latent decoding, head dim 512, chosen keys and blocks, and mixed batches.

Needs an H100. The peers come from `pip install fa3-fwd ffpa-attn`. One that cannot run a case is noted, and not timed.
"""

import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from harness import Measure, main, time_race

import attncc
from attncc.library.reference import reference

DEVICE, LATENT, ROPE, PAGE = "cuda", 512, 64, 64
CHECKED_ROWS, TOLERANCE = 64, 0.01
"""A result is timed only if the RMS error of some of its rows, against float64, is within this share of their RMS."""

Run = Callable[[], Any]


class Contest(NamedTuple):
    runners: dict[str, Run]
    error: Callable[[Any], float]
    flop: int
    bytes_read: int = 0


def randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def heads_of(batch: int, length: int, heads: int, dim: int) -> torch.Tensor:
    """Laid out as in a model."""
    return randn(batch, length, heads, dim).transpose(1, 2)


def relative(actual: torch.Tensor, exact: torch.Tensor) -> float:
    return ((actual - exact).norm() / exact.norm()).item()


def paged(caches: Sequence[torch.Tensor], page: int) -> tuple[list[torch.Tensor], torch.Tensor]:
    """Pools whose pages are in a random order, and their table."""
    batch, heads, length, _ = caches[0].shape
    order = torch.randperm(batch * length // page, device=DEVICE)
    pools = [x.transpose(1, 2).reshape(-1, page, heads, x.shape[3])[order].transpose(1, 2) for x in caches]
    return pools, order.argsort().int().view(batch, -1)


def fa3() -> Any:
    import fa3_fwd_interface

    return fa3_fwd_interface


def ffpa(backend: str, *inputs: torch.Tensor) -> torch.Tensor:
    from ffpa_attn import ffpa_attn_func

    return ffpa_attn_func(*inputs, is_causal=True, enable_gqa=True, backend=backend)


def sdpa(*inputs: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)


def latent_decoding(heads: int, queries: int, batch: int = 128, length: int = 4096) -> Contest:
    """FlashAttention-3's wheel has no paging, so it reads the same cache in one piece."""
    q, cache = heads_of(batch, queries, heads, LATENT + ROPE), heads_of(batch, length, 1, LATENT + ROPE)
    (pool,), table = paged([cache], PAGE)
    options = dict(causal=True, page_table=table, kv_lengths=table.new_full((batch,), length))
    (qv, q_rope), (values, k_rope) = (x.transpose(1, 2).split([LATENT, ROPE], 3) for x in (q, cache))
    theirs = dict(qv=qv, causal=True, softmax_scale=(LATENT + ROPE) ** -0.5)
    runners = {
        "attncc": lambda: attncc.attention(q, pool, pool[..., :LATENT], **options),
        "fa3": lambda: fa3().flash_attn_func(q_rope, k_rope, values, **theirs).transpose(1, 2),
    }
    exact = reference(q[-1:], cache[-1:], cache[-1:, ..., :LATENT], causal=True)[0]
    flop = 2 * (2 * LATENT + ROPE) * batch * heads * queries * length
    return Contest(runners, lambda out: relative(out[-1:], exact), flop, cache.nbytes)


def wide_candidates(inputs: Sequence[torch.Tensor]) -> dict[str, Run]:
    peers: dict[str, Run] = {f"ffpa, {name}": functools.partial(ffpa, name, *inputs) for name in ("cutedsl", "triton")}
    if inputs[0].shape[1] == inputs[1].shape[1]:
        peers["sdpa"] = functools.partial(sdpa, *inputs)
    return {"attncc": functools.partial(attncc.attention, *inputs, causal=True), **peers}


def wide_forward(heads: int, kv_heads: int, length: int = 8192) -> Contest:
    q, k, v = inputs = [heads_of(1, length, count, LATENT) for count in (heads, kv_heads, kv_heads)]
    exact = reference(q[:, -1:, -CHECKED_ROWS:], k[:, -1:], v[:, -1:], causal=True)[0]
    flop = 4 * LATENT * heads * (length * (length + 1) // 2)
    return Contest(wide_candidates(inputs), lambda out: relative(out[:, -1:, -CHECKED_ROWS:], exact), flop)


def wide_backward(heads: int, kv_heads: int, length: int = 8192) -> Contest:
    """It counts five matmuls for the forward pass's two, however many a candidate does."""
    inputs = [heads_of(1, length, count, LATENT).requires_grad_() for count in (heads, kv_heads, kv_heads)]
    upstream, group = heads_of(1, length, heads, LATENT), heads // kv_heads

    def backward_of(forward: Run) -> Run:
        out = functools.cache(forward)
        return lambda: torch.autograd.grad(out(), inputs, upstream, retain_graph=True)

    k, v = (x[:, -1:].detach().double().requires_grad_() for x in inputs[1:])
    for head in range(heads - group, heads):
        q = inputs[0][:, head, None].detach().double().requires_grad_()
        reference(q, k, v, causal=True)[0].backward(upstream[:, head, None].double())
    exact = q.grad, k.grad, v.grad

    def error(gradients: Sequence[torch.Tensor]) -> float:
        return max(relative(x[:, -1:], y) for x, y in zip(gradients, exact, strict=True))

    runners = {name: backward_of(forward) for name, forward in wide_candidates(inputs).items()}
    return Contest(runners, error, 10 * LATENT * heads * (length * (length + 1) // 2))


def top_k(backward: bool, heads: int = 128, queries: int = 4096, length: int = 8192, count: int = 2048) -> Contest:
    q, cache = heads_of(1, queries, heads, LATENT + ROPE), heads_of(1, length, 1, LATENT + ROPE)
    indices = torch.rand(1, 1, queries, length, device=DEVICE).topk(count).indices.int()
    last, chosen = q[:, :, -1:].double().requires_grad_(), cache[:, :, indices[0, 0, -1]]
    exact, flop = reference(last, chosen, chosen[..., :LATENT])[0], 2 * heads * queries * count

    def forward() -> torch.Tensor:
        return attncc.attention(q, cache, cache[..., :LATENT], kv_indices=indices)

    if not backward:
        return Contest({"attncc": forward}, lambda out: relative(out[:, :, -1:], exact), flop * (2 * LATENT + ROPE))
    inputs, out = (q.requires_grad_(), cache.requires_grad_()), forward()
    (dq,) = torch.autograd.grad(exact, last, out[:, :, -1:].double())
    runners = {"attncc": lambda: torch.autograd.grad(out, inputs, out, retain_graph=True)}
    return Contest(runners, lambda x: relative(x[0][:, :, -1:], dq), flop * (5 * LATENT + 3 * ROPE))


def mixed(prefill: int, decodes: int, length: int, page: int = 128, heads: int = 32, kv_heads: int = 8) -> Contest:
    """Each sequence has `length` keys. FlashAttention-3 reads them unpaged."""
    q, (k, v) = randn(prefill + decodes, heads, 128), (heads_of(decodes + 1, length, kv_heads, 128) for _ in "kv")
    pools, table = paged([k, v], page)
    q_offsets = table.new_tensor([0, *itertools.accumulate([prefill] + [1] * decodes)])
    kv_offsets, lengths = torch.arange(decodes + 2, device=DEVICE).int() * length, table.new_full((decodes,), length)
    first, rest = q[None, :prefill].transpose(1, 2), q[prefill:, :, None]
    flat = [x.transpose(1, 2).flatten(0, 1) for x in (k, v)]

    def two_calls() -> tuple[torch.Tensor, torch.Tensor]:
        prefilled = attncc.attention(first, *pools, causal=True, page_table=table[:1])
        return prefilled[0].transpose(0, 1), attncc.attention(rest, *pools, kv_lengths=lengths, page_table=table[1:])

    def error(out: Any) -> float:
        out = out if torch.is_tensor(out) else torch.cat([out[0], out[1][:, :, 0]])
        of_prefill = reference(first[:, :, -1:], k[:1], v[:1])[0][0, :, 0]
        return max(
            relative(out[prefill - 1], of_prefill), relative(out[-1], reference(rest[-1:], k[-1:], v[-1:])[0][0, :, 0])
        )

    runners = {
        "attncc": lambda: attncc.packed_attention(q, *pools, q_offsets, kv_offsets, causal=True, page_table=table),
        "two calls": two_calls,
        "fa3": lambda: fa3().flash_attn_varlen_func(q, *flat, q_offsets, kv_offsets, prefill, length, causal=True),
    }
    return Contest(runners, error, 0, k.nbytes + v.nbytes)


def chosen_blocks(length: int = 32768, heads: int = 16, count: int = 16) -> Contest:
    """Each head chooses its own, anew in each call."""
    q, k, v = (heads_of(1, length, heads, 128) for _ in "qkv")
    blocks = torch.rand(1, heads, length // 128, length // 128, device=DEVICE).topk(count).indices.int()
    tiles = attncc.LiveTiles.from_blocks(blocks, length, length)

    def as_a_mask(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return (blocks[b, h, q_idx // 128] == kv_idx // 128).any()

    runners = {
        "attncc": lambda: attncc.attention(q, k, v, mask_mod=attncc.LiveTiles.from_blocks(blocks, length, length)),
        "attncc, lists at hand": lambda: attncc.attention(q, k, v, mask_mod=tiles),
        "as a mask": lambda: attncc.attention(q, k, v, mask_mod=as_a_mask),
    }
    keys = (blocks[0, -1, -1, :, None] * 128 + torch.arange(128, device=DEVICE)).flatten()
    exact = reference(q[:, -1:, -CHECKED_ROWS:], k[:, -1:, keys], v[:, -1:, keys])[0]
    return Contest(
        runners, lambda out: relative(out[:, -1:, -CHECKED_ROWS:], exact), 4 * 128 * heads * length * count * 128
    )


def masked_decoding(kept: int, batch: int = 8, length: int = 32768) -> Contest:
    """A tensor mask leaves each sequence its last keys."""
    q, k, v = (heads_of(batch, *sizes, 128) for sizes in ((1, 32), (length, 8), (length, 8)))
    is_kept = (torch.arange(length, device=DEVICE) >= length - kept).repeat(batch, 1)
    runners = {
        "attncc": lambda: attncc.attention(q, k, v, mask_mod=lambda b, h, q_idx, kv_idx: is_kept[b, kv_idx]),
        "only those keys": lambda: attncc.attention(q, k[:, :, -kept:], v[:, :, -kept:]),
    }
    exact = reference(q[-1:], k[-1:, :, -kept:], v[-1:, :, -kept:])[0]
    return Contest(runners, lambda out: relative(out[-1:], exact), 0, 2 * k[:, :, -kept:].numel() * k.itemsize)


def checked(make: Callable[..., Contest], *args: Any) -> Measure:
    torch.manual_seed(0)
    contest, results, runners = make(*args), {}, {}
    for name, run in contest.runners.items():
        try:
            if not (error := contest.error(run())) < TOLERANCE:
                raise ValueError(f"it is off by {error:.3f}")
            results[name], runners[name] = {"error": error}, run
        except Exception as failure:
            if name.startswith("attncc"):
                raise
            results[name] = {"not timed": f"{type(failure).__name__}: {failure}"[:300]}

    def measure(rounds: int) -> dict[str, Any]:
        time_race(runners, contest.flop, results, rounds)
        for name, regime in itertools.product(runners, ("sustained", "burst")):
            results[name][regime]["terabytes_per_s"] = contest.bytes_read / results[name][regime]["ms"] / 1e9 or None
        return results

    return measure


CONTESTS = {
    "latent_128_heads": (latent_decoding, 128, 2),
    "latent_16_heads": (latent_decoding, 16, 1),
    "dim_512": (wide_forward, 8, 8),
    "dim_512_grouped": (wide_forward, 16, 2),
    "dim_512_backward": (wide_backward, 8, 8),
    "dim_512_grouped_backward": (wide_backward, 16, 2),
    "top_k": (top_k, False),
    "top_k_backward": (top_k, True, 128, 512),
    "mixed": (mixed, 512, 64, 4096),
    "mixed_small_pages": (mixed, 512, 64, 4096, 16),
    "mixed_long_prefill": (mixed, 8192, 16, 8192),
    "mixed_few_decodes": (mixed, 16, 2, 65536),
    "chosen_blocks": (chosen_blocks,),
    "masked_decoding": (masked_decoding, 2048),
    "unmasked_decoding": (masked_decoding, 32768),
}

if __name__ == "__main__":
    sys.exit(main({name: functools.partial(checked, *x) for name, x in CONTESTS.items()}, __doc__, __file__))
