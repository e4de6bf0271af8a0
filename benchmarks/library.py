"""`attncc.attention` beside FlashAttention-3 and compiled FlexAttention, with its extra memory and host time.

Needs an H100, and `pip install fa3-fwd`.
"""

import functools
import itertools
import sys
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from harness import Measure, extra_bytes, main, time_race
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import attncc
from attncc.cli.compare import max_error, tolerance
from attncc.library.reference import reference

DEVICE, BATCH, HEADS, LENGTH, DIM = "cuda", 2, 32, 8192, 128
SOFTCAP, WINDOW, DOCUMENT = 50.0, 1024, 1000
PACKED_LENGTHS = (4096, 97, 1500, 512, 3000, 33, 2048, 777, 250, 1024, 2500, 547)
CHECKED_ROWS = 200

Runner = Callable[[], torch.Tensor]


@dataclass
class Case:
    runners: dict[str, Runner]
    """Each returns [batch, length, heads, dim], or for a packed batch [tokens, heads, dim]."""
    sample: Callable[[torch.Tensor], torch.Tensor]
    """The part of an output for which there is an exact result."""
    exact: Callable[[], torch.Tensor]
    scores: int
    """How many the mask keeps."""


def randn(*shapes: tuple[int, ...]) -> list[torch.Tensor]:
    generator = torch.Generator(DEVICE).manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=torch.bfloat16, device=DEVICE) for shape in shapes]


def fa3(name: str, *args: Any, **options: Any) -> torch.Tensor:
    import fa3_fwd_interface

    return getattr(fa3_fwd_interface, name)(*args, **options)


def causal_mask(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx


def window_mask(b, h, q_idx, kv_idx):
    return (q_idx >= kv_idx) & (q_idx - kv_idx < WINDOW)


def document_mask(length: int) -> Any:
    document = torch.arange(length, dtype=torch.int32, device=DEVICE) // DOCUMENT
    return lambda b, h, q_idx, kv_idx: (document[q_idx] == document[kv_idx]) & (q_idx >= kv_idx)


def alibi_score(score, b, h, q_idx, kv_idx):
    return score + torch.exp2(-8.0 * (h + 1) / HEADS) * (kv_idx - q_idx)


def softcap_score(score, b, h, q_idx, kv_idx):
    return SOFTCAP * torch.tanh(score / SOFTCAP)


def compiled_flex(inputs: list[torch.Tensor], score_mod: Any, mask_mod: Any) -> Runner:
    """Its block mask is built beforehand, and is not timed."""
    length = inputs[0].shape[2]
    block_mask = create_block_mask(mask_mod, None, None, length, length, DEVICE)
    return functools.partial(torch.compile(flex_attention, dynamic=False), *inputs, score_mod, block_mask)


def prefill(ours: dict[str, dict], flash: dict | None, flex: bool, mods: tuple, batch: int, length: int) -> Case:
    """`mods` say what all the candidates compute. The tensors are laid out as in a model, with the length outermost."""
    laid_out = randn(*[(batch, length, HEADS, DIM)] * 3)
    inputs, (score_mod, mask_mod) = [x.transpose(1, 2) for x in laid_out], mods
    calls = {name: functools.partial(attncc.attention, *inputs, **options) for name, options in ours.items()}
    calls |= {"flex": compiled_flex(inputs, *mods)} if flex else {}
    runners = {name: lambda call=call: call().transpose(1, 2) for name, call in calls.items()}
    runners |= {} if flash is None else {"fa3": functools.partial(fa3, "flash_attn_func", *laid_out, **flash)}

    def exact() -> torch.Tensor:
        q, k, v = (x[-1:] for x in inputs)
        skipped = length - CHECKED_ROWS
        shifted = dict(mask_mod=lambda b, h, i, j: mask_mod(b, h, i + skipped, j))
        shifted |= dict(score_mod=lambda s, b, h, i, j: score_mod(s, b, h, i + skipped, j)) if score_mod else {}
        return reference(q[:, :, skipped:], k, v, **shifted)[0].transpose(1, 2)

    positions = torch.arange(length, device=DEVICE)
    kept = int(mask_mod(0, 0, positions[:, None], positions).sum())
    return Case(runners, lambda out: out[-1:, -CHECKED_ROWS:], exact, batch * HEADS * kept)


def causal() -> Case:
    ours = {"attncc": dict(causal=True), "attncc by mask_mod": dict(mask_mod=causal_mask)}
    return prefill(ours, dict(causal=True), False, (None, causal_mask), BATCH, LENGTH)


def causal_512() -> Case:
    batch = BATCH * LENGTH // 512
    return prefill({"attncc": dict(causal=True)}, dict(causal=True), False, (None, causal_mask), batch, 512)


def alibi() -> Case:
    ours = {"attncc": dict(score_mod=alibi_score, mask_mod=causal_mask)}
    return prefill(ours, None, True, (alibi_score, causal_mask), BATCH, LENGTH)


def softcap() -> Case:
    flags = dict(causal=True, softcap=SOFTCAP)
    ours = {"attncc": flags, "attncc by score_mod": dict(causal=True, score_mod=softcap_score)}
    return prefill(ours, flags, True, (softcap_score, causal_mask), BATCH, LENGTH)


def window() -> Case:
    ours = {"attncc": dict(window=WINDOW), "attncc by mask_mod": dict(mask_mod=window_mask)}
    return prefill(ours, None, True, (None, window_mask), BATCH, LENGTH)


def documents() -> Case:
    mask = document_mask(LENGTH)
    tiles = attncc.live_tiles(mask, BATCH, HEADS, LENGTH, LENGTH, DEVICE)
    ours = {"attncc": dict(mask_mod=tiles), "attncc with its search": dict(mask_mod=mask)}
    return prefill(ours, None, True, (None, mask), BATCH, LENGTH)


def packed() -> Case:
    inputs, longest, last = randn(*[(sum(PACKED_LENGTHS), HEADS, DIM)] * 3), max(PACKED_LENGTHS), PACKED_LENGTHS[-1]
    offsets = torch.tensor([0, *itertools.accumulate(PACKED_LENGTHS)], dtype=torch.int32, device=DEVICE)
    runners = {
        "attncc": lambda: attncc.packed_attention(*inputs, offsets, causal=True),
        "fa3": lambda: fa3("flash_attn_varlen_func", *inputs, offsets, offsets, longest, longest, causal=True),
    }

    def exact() -> torch.Tensor:
        return reference(*(x[-last:].transpose(0, 1)[None] for x in inputs), causal=True)[0][0].transpose(0, 1)

    return Case(runners, lambda out: out[-last:], exact, HEADS * sum(n * (n + 1) // 2 for n in PACKED_LENGTHS))


def decoding() -> Case:
    batch, kv_heads, page = 16 * BATCH, HEADS // 4, 128
    laid_out = randn((batch, 1, HEADS, DIM), *[(batch, LENGTH, kv_heads, DIM)] * 2)
    q, k, v = (x.transpose(1, 2) for x in laid_out)
    lengths = torch.full((batch,), LENGTH, dtype=torch.int32, device=DEVICE)
    order = torch.randperm(batch * LENGTH // page, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    pools = [x.view(-1, page, kv_heads, DIM)[order].transpose(1, 2) for x in laid_out[1:]]
    table = order.argsort().view(batch, -1).int()
    runners = {
        "attncc": lambda: attncc.attention(q, k, v, kv_lengths=lengths).transpose(1, 2),
        "attncc paged": lambda: attncc.attention(q, *pools, kv_lengths=lengths, page_table=table).transpose(1, 2),
        "fa3": lambda: fa3("flash_attn_with_kvcache", *laid_out, cache_seqlens=lengths),
        "fa3 with no lengths": lambda: fa3("flash_attn_func", *laid_out, num_splits=0),
    }
    return Case(runners, lambda out: out[-1:], lambda: reference(q[-1:], k[-1:], v[-1:])[0].transpose(1, 2), 0)


def race(make: Callable[[], Case]) -> Measure:
    """A candidate that fails or is wrong is not timed."""
    case, outputs, results = make(), {}, {}
    for name, run in case.runners.items():
        try:
            outputs[name] = run()
        except Exception as error:  # a peer's failure must not cost the other figures
            results[name] = {"failed": f"{type(error).__name__}: {error}"[:500]}
    exact = case.exact()
    for name, output in outputs.items():
        error, limit = max_error(case.sample(output), exact), tolerance(output, exact)
        results[name] = {"max_error": error} | ({"failed": f"off by more than {limit:.3g}"} if error > limit else {})
    right = [name for name in outputs if "failed" not in results[name]]
    for name in right[:-1]:  # the whole of each output, against the last peer's
        gap = results[name]["gap_to_peer"] = max_error(outputs[name], peer := outputs[right[-1]])
        if gap > 2 * tolerance(peer, peer):
            results[name]["failed"] = f"off {right[-1]} by {gap:.3g}"
    runners = {name: case.runners[name] for name in right if "failed" not in results[name]}
    return functools.partial(time_race, runners, 4 * DIM * case.scores, results)


def memory() -> Measure:
    """Bytes beyond the inputs and the output, for one sequence. Most are the LSE."""
    results = {}
    for length in (LENGTH, 16 * LENGTH):
        inputs = randn(*[(1, HEADS, length, DIM)] * 3)
        for name, mask in (("causal", causal_mask), ("documents", document_mask(length))):
            run = functools.partial(attncc.attention, *inputs, mask_mod=mask)
            run()  # a call that compiles takes more
            results[f"{name} at {length}"] = extra_bytes(lambda run=run: run().nbytes, length)
    return lambda _: results


def host_time() -> Measure:
    """Microseconds of a warm call, on a problem so small that the GPU keeps up."""
    inputs, mask = randn(*[(1, 2, 256, DIM)] * 3), document_mask(256)
    tiles = attncc.live_tiles(mask, 1, 2, 256, 256, DEVICE)
    calls = {
        "attncc causal": lambda: attncc.attention(*inputs, causal=True),
        "attncc alibi": lambda: attncc.attention(*inputs, score_mod=alibi_score, mask_mod=causal_mask),
        "attncc documents": lambda: attncc.attention(*inputs, mask_mod=tiles),
        "attncc documents with its search": lambda: attncc.attention(*inputs, mask_mod=mask),
        "flex alibi": compiled_flex(inputs, alibi_score, causal_mask),
    }
    for call in calls.values():
        call()

    def measure(_: int) -> dict[str, Any]:
        turns = [
            [timeit.timeit(call, torch.cuda.synchronize, number=100) for call in calls.values()] for _ in range(15)
        ]
        return {name: {"microseconds": min(times) / 100 * 1e6} for name, *times in zip(calls, *turns, strict=True)}

    return measure


_RACES = (causal, alibi, softcap, window, documents, packed, causal_512, decoding)
CASES = {make.__name__: functools.partial(race, make) for make in _RACES} | {"memory": memory, "host_time": host_time}


if __name__ == "__main__":
    sys.exit(main(CASES, __doc__, __file__))
