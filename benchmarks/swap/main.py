"""The command line that the comparisons share."""

import argparse
import fnmatch
import math
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from swap import offline
from swap.cases import Case
from swap.race import Limits, Race
from swap.workers import Pool, TaskError

_MOST_PROCESSES = 16


def parser_for(description: str | None, script: str, can_check: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, mode = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("cases", nargs="*", metavar="CASE", help="names, or patterns such as 'vllm-*'; all by default")
    mode("--list", action="store_true", help="print the cases and their configurations")
    mode("--compile", action="store_true", help="without a GPU, say what attncc makes of each kernel")
    if can_check:
        mode("--check", action="store_true", help="without a GPU, simulate a tiny size, scheduled and unscheduled")
    parser.set_defaults(check=False)
    add("--first", action="store_true", help="take only each case's first configuration, which is the project's own")
    add("--remarks", action="store_true", help="with --compile, print every remark of the passes")
    add("--ir", type=Path, metavar="DIR", help="with --compile, save each kernel's IR there")
    add("--after", default="attn-count-loops", metavar="PASS", help="the pass after which --ir saves it")
    add("-o", "--output", type=Path, default=Path(script).parent / f"results/{Path(script).stem}.json")
    add("-j", "--processes", type=int, default=min(len(os.sched_getaffinity(0)), _MOST_PROCESSES))
    add("--rounds", type=int, default=1, help="of the race between each side's best configuration")
    add("--timeout", type=float, default=120, metavar="SECONDS", help="for one compilation or simulation")
    add(
        "--deadline", type=float, default=math.inf, metavar="SECONDS", help="after which the timing starts no more work"
    )
    return parser


def _chosen(parser: argparse.ArgumentParser, options: argparse.Namespace, cases: Sequence[Case]) -> list[Case]:
    names = [case.name for case in cases]
    if unknown := [pattern for pattern in options.cases if not fnmatch.filter(names, pattern)]:
        parser.error(f"there is no case {', '.join(unknown)}; choose from {', '.join(names)}")
    wanted = {name for pattern in options.cases or ["*"] for name in fnmatch.filter(names, pattern)}
    if not wanted:
        parser.error("there are no cases")
    return [replace(x, configs=x.configs[:1]) if options.first else x for x in cases if x.name in wanted]


def _without_gpu(cases: Sequence[Case], options: argparse.Namespace, task: Callable[..., Any], *args: Any) -> bool:
    """Runs a task on each configuration that attncc can tell from the others, and prints what it returns."""
    pool = Pool(options.processes)

    def run(job: tuple[Case, int]) -> tuple[bool, str]:
        try:
            is_good, lines = pool.run(options.timeout, task, *job, *args)
        except TaskError as error:
            is_good, lines = False, [f"FAILED: {error}"]
        return is_good, f"{offline.heading(*job)} " + "\n    ".join(lines)

    failures = 0
    with ThreadPoolExecutor(options.processes) as threads:
        for is_good, text in threads.map(run, [(case, group[0]) for case in cases for group in case.groups]):
            print(text, flush=True)
            failures += not is_good
    pool.close()
    return not failures


def main(
    parser: argparse.ArgumentParser, options: argparse.Namespace, cases: Sequence[Case], about: Mapping[str, Any]
) -> int:
    """`about` goes into the JSON record."""
    cases = _chosen(parser, options, cases)
    if options.list:
        print(*(offline.heading(case, number) for case in cases for number in range(len(case.configs))), sep="\n")
        return 0
    if options.compile:
        if options.ir:
            options.ir.mkdir(parents=True, exist_ok=True)
        ir = (options.after, options.ir) if options.ir else None
        return int(not _without_gpu(cases, options, offline.describe, ir, options.remarks))
    if options.check:
        return int(not _without_gpu(cases, options, offline.check))
    try:
        race = Race(Limits(options.processes, options.timeout, options.deadline, options.rounds))
        return int(not race.run(cases, options.output, about))
    except TaskError as error:
        parser.error(f"{error}; --compile needs no GPU")
