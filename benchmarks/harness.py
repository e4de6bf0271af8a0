"""Runs a script's cases. They are compiled side by side, in several processes, and then timed in turn."""

import argparse
import itertools
import json
import multiprocessing
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config as inductor_config

from attncc.cli.bench import environment
from attncc.runtime import timing

Measure = Callable[[int], dict[str, Any]]
"""Takes a case's figures, given the number of sustained rounds. All that it needs has been compiled."""

_MOST_PROCESSES = 14
"""Each takes a core, and some gigabytes."""

_prepared: dict[str, Measure] = {}


def time_race(runners: dict[str, Callable], flop: int, results: dict[str, Any], rounds: int) -> dict[str, Any]:
    for regime, count in (("sustained", rounds), ("burst", 1)):
        times = timing.race(runners, regime, count)
        peers = [name for name in times if not name.startswith("attncc")]
        for name, ms in times.items():
            speedups = {peer: times[peer] / ms for peer in peers if name not in peers}
            results[name][regime] = {"ms": ms, "tflops": flop / ms / 1e9 or None, "speedup": speedups}
    return results


def extra_bytes(run: Callable[[], int], length: int) -> dict[str, float]:
    """The peak of memory in a call, less the bytes of its results, which `run` returns."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    extra = -run() + torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    return {"bytes": extra, "bytes_per_token": extra / length}


def prepare(name: str, make: Callable[[], Measure]) -> None:
    start = time.monotonic()
    inductor_config.compile_threads = 1  # a pool of workers takes longer to start than these kernels take to compile
    _prepared[name] = make()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    print(f"prepared {name} in {time.monotonic() - start:.0f} s", flush=True)


def measure(name: str, rounds: int) -> dict[str, Any]:
    return _prepared[name](rounds)


def summary(result: dict[str, Any]) -> str:
    if "sustained" not in result:
        return json.dumps(result)
    first, burst = result["sustained"], result["burst"]
    ratios = "".join(f"  {x:.3f}x {peer} (burst {burst['speedup'][peer]:.3f}x)" for peer, x in first["speedup"].items())
    return f"{first['ms']:.3f} ms" + (f"  {first['tflops']:.0f} TFLOP/s" if first["tflops"] else "") + ratios


def main(cases: dict[str, Callable[[], Measure]], description: str, script: str) -> int:
    """The figures are written as JSON after each case."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(cases)}; all by default")
    parser.add_argument("-o", "--output", type=Path, default=Path(script).parent / f"results/{Path(script).stem}.json")
    parser.add_argument("--rounds", type=int, default=3, help="of the sustained timing")
    options = parser.parse_args()
    if unknown := set(options.cases) - cases.keys():
        parser.error(f"there is no case {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("benchmarks need a GPU, and there is none")

    names, start = options.cases or list(cases), time.monotonic()
    pools = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in names[:_MOST_PROCESSES]]
    workers = dict(zip(names, itertools.cycle(pools)))
    preparing = {name: worker.submit(prepare, name, cases[name]) for name, worker in workers.items()}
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
