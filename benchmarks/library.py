"""`attncc.attention` beside FlashAttention-3 and compiled FlexAttention, with its extra memory and host time.

Needs an H100, and `pip install fa3-fwd`. Each case has a process, in which it is compiled beside the others. Then they
are timed in turn, and the figures are written as JSON after each.
"""

import argparse
import functools
import itertools
import json
import multiprocessing
import sys
import time
import timeit
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config as inductor_config
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import attncc
from attncc.cli.bench import environment
from attncc.cli.compare import max_error, tolerance
from attncc.library.reference import reference
from attncc.runtime import timing

DEVICE, BATCH, HEADS, LENGTH, DIM = "cuda", 2, 32, 8192, 128
SOFTCAP, WINDOW, DOCUMENT = 50.0, 1024, 1000
PACKED_LENGTHS = (4096, 97, 1500, 512, 3000, 33, 2048, 777, 250, 1024, 2500, 547)
CHECKED_ROWS = 200

Runner = Callable[[], torch.Tensor]
Measure = Callable[[int], dict[str, Any]]
"""Takes a case's figures, given the number of sustained rounds. All that it needs has been compiled."""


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
    return functools.partial(time_race, runners, case.scores, results)


def time_race(runners: dict[str, Runner], scores: int, results: dict[str, Any], rounds: int) -> dict[str, Any]:
    for regime, count in (("sustained", rounds), ("burst", 1)):
        times = timing.race(runners, regime, count)
        peers = [name for name in times if not name.startswith("attncc")]
        for name, ms in times.items():
            speedups = {peer: times[peer] / ms for peer in peers if name not in peers}
            results[name][regime] = {"ms": ms, "tflops": 4 * DIM * scores / ms / 1e9 or None, "speedup": speedups}
    return results


def memory() -> Measure:
    """Bytes beyond the inputs and the output, for one sequence. Most are the LSE."""
    results = {}
    for length in (LENGTH, 16 * LENGTH):
        inputs = randn(*[(1, HEADS, length, DIM)] * 3)
        for name, mask in (("causal", causal_mask), ("documents", document_mask(length))):
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_stats()["requested_bytes.all.current"]
            size = attncc.attention(*inputs, mask_mod=mask).nbytes
            extra = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - size
            results[f"{name} at {length}"] = {"bytes": extra, "bytes_per_token": extra / length}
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


@functools.cache
def prepared(name: str) -> Measure:
    return CASES[name]()


def prepare(name: str) -> None:
    start = time.monotonic()
    inductor_config.compile_threads = 1  # a pool of workers takes longer to start than these kernels take to compile
    prepared(name)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    print(f"prepared {name} in {time.monotonic() - start:.0f} s", flush=True)


def measure(name: str, rounds: int) -> dict[str, Any]:
    return prepared(name)(rounds)


def summary(result: dict[str, Any]) -> str:
    if "sustained" not in result:
        return json.dumps(result)
    first, burst = result["sustained"], result["burst"]
    ratios = "".join(f"  {x:.3f}x {peer} (burst {burst['speedup'][peer]:.3f}x)" for peer, x in first["speedup"].items())
    return f"{first['ms']:.3f} ms" + (f"  {first['tflops']:.0f} TFLOP/s" if first["tflops"] else "") + ratios


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("-o", "--output", type=Path, default=Path("benchmarks/results/library.json"))
    parser.add_argument("--rounds", type=int, default=2, help="of the sustained timing")
    options = parser.parse_args()
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"there is no case {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("benchmarks need a GPU, and there is none")

    names, start = options.cases or list(CASES), time.monotonic()
    workers = {name: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for name in names}
    preparing = {name: worker.submit(prepare, name) for name, worker in workers.items()}
    record = {**environment(), "cases": {}}
    wait(preparing.values())
    print(f"compiled in {time.monotonic() - start:.0f} s", flush=True)
    options.output.parent.mkdir(parents=True, exist_ok=True)
    for name in names:
        try:
            preparing[name].result()
            results = workers[name].submit(measure, name, options.rounds).result()
        except Exception:
            results = {"case": {"failed": traceback.format_exc()[-1500:]}}
        record["cases"][name], record["seconds"] = results, time.monotonic() - start
        options.output.write_text(json.dumps(record, indent=1) + "\n")
        print(name, *(f"  {candidate:34}{summary(x)}" for candidate, x in results.items()), sep="\n", flush=True)
    print(f"wrote {options.output} after {record['seconds']:.0f} s")
    return int(any("failed" in result for results in record["cases"].values() for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
