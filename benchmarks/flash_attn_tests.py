"""Run a seeded sample of FlashAttention's own tests on `attncc.compat`. It needs a GPU, pytest and einops.

The tests are read from a checkout of github.com/Dao-AILab/flash-attention, of which nothing need be built.
"""

import argparse
import contextlib
import functools
import importlib.util
import io
import itertools
import json
import math
import multiprocessing
import random
import sys
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest
import torch

from attncc import compat

LEFT_OUT = {
    "test_flash_attn_varlen_paged_kv_num_splits": "it calls a private function",
    "test_flash_attn_generator_arg_must_be_none": "it calls the private extension",
    "test_flash_attn_kvcache_paged_block_table_bounds": "it expects the extension's RuntimeError",
}

READ_THE_DROPOUT_MASK = [f"test_flash_attn_{x}{y}" for x in ("", "varlen_") for y in ("qkvpacked", "output")]
"""They decode the extension's own layout of it, so they run only without dropout."""

Case = tuple[str, dict[str, Any]]


@functools.cache
def tests_in(checkout: Path) -> ModuleType:
    """`flash_attn` then has attncc's functions, and the checkout's modules that are plain Python."""
    package, private = ModuleType("flash_attn"), ModuleType("flash_attn.flash_attn_interface")
    vars(package).update({name: getattr(compat, name) for name in compat.__all__}, __path__=[f"{checkout}/flash_attn"])
    vars(private).update(_get_block_size_n=None, USE_TRITON_ROCM=False)
    sys.modules.update({package.__name__: package, private.__name__: private})
    spec = importlib.util.spec_from_file_location("test_flash_attn", checkout / "tests/test_flash_attn.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def shuffled_cases(name: str, test: Any, seed: int) -> list[Case]:
    """Up to a thousand of a test's cases."""
    axes = [mark.args for mark in test.pytestmark if mark.name == "parametrize"]
    count, cases = math.prod(len(values) for _, values in axes), []
    for number in random.Random(f"{name} {seed}").sample(range(count), min(count, 1000)):
        arguments = {}
        for names, values in axes:
            number, index = divmod(number, len(values))
            arguments |= zip(names.split(","), values[index] if "," in names else [values[index]], strict=True)
        if not (name in READ_THE_DROPOUT_MASK and arguments["dropout_p"]):
            cases.append((name, arguments))
    return cases


def sample(checkout: Path, seed: int, count: int) -> list[Case]:
    """The tests take turns, since one of them has over half of all the cases."""
    tests = {name: x for name, x in vars(tests_in(checkout)).items() if name.startswith("test_")}
    each = [shuffled_cases(name, test, seed) for name, test in tests.items() if name not in LEFT_OUT]
    return list(filter(None, itertools.chain(*itertools.zip_longest(*each))))[:count]


def outcome(checkout: Path, case: Case) -> str:
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            getattr(tests_in(checkout), case[0])(**case[1])
    except pytest.skip.Exception:
        return "skipped by the test"
    except Exception:
        return traceback.format_exc()[-1000:]
    finally:
        torch.cuda.empty_cache()
    return "passed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--cases", type=int, default=560)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=8, help="each may take 8 GB of the GPU's memory")
    options, counts = parser.parse_args(), Counter()
    cases = sample(options.checkout, options.seed, options.cases)
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn")) as pool:
        for case, result in zip(cases, pool.map(functools.partial(outcome, options.checkout), cases), strict=True):
            if failed := result not in ("passed", "skipped by the test"):
                print(*case, f"\n{result}", flush=True)
            counts["failed" if failed else result] += 1
    print(json.dumps(counts))
    return int(counts["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
