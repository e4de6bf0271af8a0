"""Both passes of `attncc.attention` on the shapes of real models, and with mods, each beside its fastest peer.

Needs an H100, `pip install fa3-fwd flash-attn-4 attn-gym`, and for the "real" cases a run of `activations.py`.
"""

import functools
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import activations
import torch
from harness import Measure, main
from library import DEVICE, SOFTCAP, WINDOW, alibi_score, causal_mask, randn, softcap_score, window_mask
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import attncc
from attncc.library.reference import reference

Attend = Callable[..., torch.Tensor]
Run = Callable[[], Sequence[torch.Tensor]]
OURS, FLEX_ON_TRITON = "attncc", "flex on Triton"

ONLY_FORWARD = ("fa3", FLEX_ON_TRITON)
LONGEST_WITH_BACKWARD = 8192
"""The exact gradients of a longer sequence would take too much memory."""

RIGHT, COUNTED = 0.01, 0.05
"""Relative errors against fp64 within which our results are right, and a peer's count. Twice the least error is too."""


@dataclass(frozen=True)
class Shape:
    batch: int
    heads: int
    kv_heads: int
    length: int
    dim: int = 128
    causal: bool = True
    kv_length: int | None = None
    value_dim: int | None = None
    window: int | None = None
    softcap: float | None = None
    deterministic: bool = False
    model: str | None = None
    """Whose activations fill the inputs, in place of normal noise."""

    @property
    def reads_cache(self) -> bool:
        """Whether the queries continue a longer sequence, as in inference."""
        return self.causal and (self.kv_length or 0) > self.length


SHAPES = {
    "causal 8k": Shape(2, 32, 32, 8192),
    "causal 1k": Shape(16, 32, 32, 1024),
    "Llama 4k": Shape(4, 32, 8, 4096),
    "Llama, one 2k": Shape(1, 32, 8, 2048),
    "one key head 4k": Shape(2, 32, 1, 4096),
    "deterministic 8k": Shape(2, 32, 32, 8192, deterministic=True),
    "Flux 4608": Shape(2, 24, 24, 4608, causal=False),
    "cross 8k to 512": Shape(2, 32, 32, 8192, causal=False, kv_length=512),
    "dim 64 causal 8k": Shape(2, 64, 8, 8192, 64),
    "dim 64 full 4k": Shape(4, 32, 32, 4096, 64, causal=False),
    "gpt-oss window 128": Shape(2, 64, 8, 8192, 64, window=128),
    "ViT 257": Shape(128, 16, 16, 257, 64, causal=False),
    "SigLIP dim 72": Shape(32, 16, 16, 729, 72, causal=False),
    "Phi dim 96": Shape(4, 32, 32, 4096, 96),
    "DeepSeek 192/128": Shape(2, 32, 32, 4096, 192, value_dim=128),
    "Gemma dim 256": Shape(2, 16, 8, 8192, 256),
    "window 1024": Shape(2, 32, 8, 8192, window=WINDOW),
    "softcap": Shape(2, 32, 32, 8192, softcap=SOFTCAP),
    "real SmolLM2": Shape(4, 64, 64, 4096, 64, model=activations.SMOLLM2),
    "real SmolLM2 doubled": Shape(4, 32, 32, 4096, model=activations.SMOLLM2),
    "real Pythia": Shape(8, 32, 32, 2048, model=activations.PYTHIA),
    "chunk 512 on 32k": Shape(1, 32, 8, 512, kv_length=32768),
    "decode 1 x 32k": Shape(1, 32, 8, 1, kv_length=32768),
    "decode 8 x 2k": Shape(8, 32, 8, 1, kv_length=2048),
    "decode 256 x 512": Shape(256, 32, 8, 1, kv_length=512),
    "decode 4 drafts": Shape(32, 64, 8, 4, kv_length=8192),
}


def inputs_of(shape: Shape) -> tuple[list[torch.Tensor], float]:
    """q, k and v, with their tokens outermost as a model's projections leave them, and the scale."""
    if shape.model is None:
        keys = shape.batch, shape.kv_length or shape.length, shape.kv_heads
        sizes = (shape.batch, shape.length, shape.heads, shape.dim), (*keys, shape.dim)
        tensors, scale = randn(*sizes, (*keys, shape.value_dim or shape.dim)), shape.dim**-0.5
    else:
        kept = torch.load(activations.FILE, DEVICE)[shape.model]
        copies = shape.dim // kept.shape[-1]  # which keep the logits, if the scale is divided by their number
        repeats = shape.batch, 1, shape.heads // activations.KEPT_HEADS, copies
        tensors, scale = [x.transpose(0, 1).repeat(repeats) for x in kept], kept.shape[-1] ** -0.5 / copies
    return [x.transpose(1, 2) for x in tensors], scale


def peers_for(shape: Shape, scale: float) -> dict[str, Attend]:
    """Those that compute this case. The wheel of FlashAttention-3 has no window and no backward pass."""
    shared = dict(softmax_scale=scale, causal=shape.causal, softcap=shape.softcap or 0.0)

    def fa3(*qkv: torch.Tensor) -> torch.Tensor:
        from fa3_fwd_interface import flash_attn_func

        return flash_attn_func(*(x.transpose(1, 2) for x in qkv), **shared, num_splits=0).transpose(1, 2)

    def fa4(*qkv: torch.Tensor) -> torch.Tensor:
        from flash_attn.cute import flash_attn_func

        more = dict(window_size=(shape.window - 1, 0) if shape.window else (None, None))
        out, _ = flash_attn_func(*(x.transpose(1, 2) for x in qkv), **shared, **more, deterministic=shape.deterministic)
        return out.transpose(1, 2)

    def cudnn(*qkv: torch.Tensor) -> torch.Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            sdpa = torch.nn.functional.scaled_dot_product_attention
            return sdpa(*qkv, is_causal=shape.causal and not shape.reads_cache, scale=scale, enable_gqa=True)

    is_plain = not (shape.window or shape.softcap or shape.deterministic or (shape.reads_cache and shape.length > 1))
    return {"fa4": fa4} | ({} if shape.window else {"fa3": fa3}) | ({"cudnn": cudnn} if is_plain else {})


def milliseconds(run: Run) -> float:
    """The median of a burst with a cold L2. The GPU spins before each launch, which hides the host's time."""
    flush = torch.empty(128 << 20, dtype=torch.uint8, device=DEVICE)
    torch.cuda.synchronize()
    time.sleep(0.1)
    spans = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(9)]
    for start, end in spans:
        flush.zero_()
        torch.cuda._sleep(5_000_000)
        start.record()
        run()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in spans)


def first_group(tensors: Sequence[torch.Tensor], group: int) -> list[torch.Tensor]:
    """Of the last sequence: the first key head's queries or output, and then its keys and values."""
    return [x[-1:, : 1 if index else group] for index, x in enumerate(tensors[:3])]


def exact_results(inputs: list[torch.Tensor], upstream: torch.Tensor, options: dict[str, Any]) -> dict[str, list]:
    """In fp64, for the `first_group`. Query heads are taken one at a time, which bounds the memory."""
    group = inputs[0].shape[1] // inputs[1].shape[1]
    leaves, outputs = [x.detach().double().requires_grad_() for x in first_group(inputs, group)], []
    for h in range(group):
        outputs.append(reference(leaves[0][:, h : h + 1], *leaves[1:], **options)[0])
        outputs[-1].backward(upstream[-1:, h : h + 1].double(), inputs=leaves)
    return {"forward": [torch.cat(outputs, 1).detach()], "backward": [x.grad for x in leaves]}


def exact_output(inputs: list[torch.Tensor], score_mod: None, mask_mod: Any) -> dict[str, list]:
    """In fp64, for the first head of the last sequence. Rows are taken a few at a time, which bounds the memory."""
    (q, k, v), rows = first_group(inputs, 1), 2048

    def from_row(first: int) -> torch.Tensor:
        shifted = dict(mask_mod=lambda b, h, i, j: mask_mod(b, h, i + first, j))
        return reference(q[:, :, first : first + rows], k, v, **shifted)[0]

    return {"forward": [torch.cat([from_row(first) for first in range(0, q.shape[2], rows)], 2)]}


def distance(found: Sequence[torch.Tensor], exact: Sequence[torch.Tensor]) -> float:
    return max(float((x.float() - y.float()).norm() / y.float().norm()) for x, y in zip(found, exact, strict=True))


def time_pass(runs: dict[str, Run], exact: list[torch.Tensor]) -> dict[str, Any]:
    """Check and time the candidates. The ratio is the time of the fastest peer that counts, over ours."""
    errors = {name: distance(first_group(run(), exact[0].shape[1]), exact) for name, run in runs.items()}
    rounds = [{name: milliseconds(runs[name]) for name in order} for order in (list(runs), reversed(runs))]
    ms = {name: statistics.fmean(times[name] for times in rounds) for name in runs}
    tolerated = 2 * min((error for name, error in errors.items() if name != OURS), default=0.0)
    result: dict[str, Any] = {"ms": ms, "error": errors}
    if counted := [name for name in runs if name != OURS and errors[name] <= max(COUNTED, 2 * errors[OURS])]:
        peer = min(counted, key=ms.__getitem__)
        result |= {"peer": peer, "ratio": ms[peer] / ms[OURS], "gap": distance(runs[OURS](), runs[peer]())}
    is_right = errors[OURS] <= max(RIGHT, tolerated) and result.get("gap", 0.0) <= max(COUNTED, 2 * tolerated)
    return result if is_right else result | {"failed": "wrong"}


def race(
    candidates: dict[str, Attend],
    inputs: list[torch.Tensor],
    options: dict[str, Any],
    *learned: torch.Tensor,
    trains: bool = True,
) -> Measure:
    """`options` tell the reference what the candidates compute. Gradients of `learned` are taken too."""
    upstream = torch.randn_like(candidates[OURS](*inputs)).detach()
    is_short = inputs[0].shape[2] <= LONGEST_WITH_BACKWARD
    has_backward = trains and is_short
    passes: dict[str, dict[str, Run]] = {"forward": {}} | ({"backward": {}} if has_backward else {})
    refused = {}
    for name, attend in candidates.items():
        try:
            forward = torch.no_grad()(lambda attend=attend: [attend(*inputs)])
            forward()
            passes["forward"][name] = forward
            if has_backward and name not in ONLY_FORWARD:
                leaves = [x.detach().requires_grad_() for x in inputs]
                out, wanted = attend(*leaves), [*leaves, *learned]
                backward = functools.partial(torch.autograd.grad, out, wanted, upstream, retain_graph=True)
                backward()
                passes["backward"][name] = backward
        except Exception as error:  # a peer's failure must not cost the other figures
            if name == OURS:
                raise
            refused[name] = repr(error)[:300]

    def measure(_: int) -> dict[str, Any]:
        exact = exact_results(inputs, upstream, options) if is_short else exact_output(inputs, **options)
        results = {way: time_pass(runs, exact[way]) for way, runs in passes.items()}
        del exact
        torch.cuda.empty_cache()
        return results | ({"refused": refused} if refused else {})

    return measure


def on_shape(shape: Shape) -> Measure:
    inputs, scale = inputs_of(shape)
    options = dict(causal=shape.causal, window=shape.window, softcap=shape.softcap, scale=scale)
    ours = functools.partial(attncc.attention, **options, deterministic=shape.deterministic)
    return race({OURS: ours} | peers_for(shape, scale), inputs, options, trains=not shape.reads_cache)


def with_mods(score_mod: Any, mask_mod: Any, *learned: torch.Tensor, shape: Shape = SHAPES["causal 8k"]) -> Measure:
    """Beside compiled FlexAttention on both of its back ends. That on FlashAttention-4 has no gradient for `learned`.

    Its block mask is made beforehand. We are given the plain mods, so any search is timed.
    """
    mods = dict(score_mod=score_mod, mask_mod=mask_mod)
    is_long = shape.length > LONGEST_WITH_BACKWARD
    make_mask = torch.compile(create_block_mask) if is_long else create_block_mask  # which bounds its memory
    block_mask = make_mask(mask_mod, None, None, shape.length, shape.length, DEVICE)

    def flex(**options: Any) -> Attend:
        compiled = torch.compile(flex_attention, dynamic=False)
        return functools.partial(compiled, score_mod=score_mod, block_mask=block_mask, kernel_options=options)

    peers = {"flex": flex(BACKEND="FLASH"), FLEX_ON_TRITON: flex(BACKEND="TRITON")}
    peers = {"flex": flex(BACKEND="TRITON", bwd_num_stages=2)} if learned else peers
    return race({OURS: functools.partial(attncc.attention, **mods)} | peers, inputs_of(shape)[0], mods, *learned)


def documents() -> Measure:
    ids = torch.arange(SHAPES["causal 8k"].length, device=DEVICE) // 1000
    return with_mods(None, lambda b, h, q_idx, kv_idx: (ids[q_idx] == ids[kv_idx]) & (kv_idx <= q_idx))


def natten(generator: str, *sizes: int) -> Measure:
    """One of attn-gym's neighbourhoods in an image."""
    from attn_gym.masks import natten as masks

    return with_mods(None, getattr(masks, generator)(*sizes), shape=Shape(1, 16, 16, 32768, causal=False))


def learned_bias() -> Measure:
    """A table of relative positions for each head, whose last entry serves all far keys."""
    table = torch.zeros(SHAPES["causal 8k"].heads, 128, device=DEVICE, requires_grad=True)
    return with_mods(lambda score, b, h, i, j: score + table[h, (i - j).clamp(0, 127)], causal_mask, table)


CASES = {name: functools.partial(on_shape, shape) for name, shape in SHAPES.items()} | {
    "ALiBi mod": functools.partial(with_mods, alibi_score, causal_mask),
    "softcap mod": functools.partial(with_mods, softcap_score, causal_mask),
    "window mod": functools.partial(with_mods, None, window_mask),
    "documents mod": documents,
    "NATTEN mod": functools.partial(natten, "generate_natten", 256, 256, 13, 13),
    "NATTEN 181 mod": functools.partial(natten, "generate_natten", 181, 181, 13, 13),
    "tiled NATTEN mod": functools.partial(natten, "generate_tiled_natten", 256, 128, 13, 13, 8, 16),
    "learned bias mod": learned_bias,
}

if __name__ == "__main__":
    sys.exit(main(CASES, __doc__, __file__))
