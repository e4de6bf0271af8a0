"""Timing on the GPU. A card's speed depends on its heat, so candidates are only compared within one race."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Literal, TypeVar

import torch

Regime = Literal["sustained", "burst"]
Key = TypeVar("Key")

_FLUSH_BYTES = 256 << 20
_REGIMES = {"sustained": (0.0, 50, 100), "burst": (0.3, 5, 15)}
"""Seconds of rest, launches to warm up, and launches timed. A sustained run holds the card at its power limit."""


def median_ms(launch: Callable[[], object], regime: Regime) -> float:
    """The median time of a launch, each with a cold L2."""
    rest, warm_up, timed = _REGIMES[regime]
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    time.sleep(rest)
    for _ in range(warm_up):
        launch()
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(timed)]
    for start, end in events:
        flush.zero_()
        start.record()
        launch()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events)


def race(launches: Mapping[Key, Callable[[], object]], regime: Regime, rounds: int) -> dict[Key, float]:
    """Medians over rounds, shuffled because each candidate inherits the heat of the last."""
    times: dict[Key, list[float]] = {key: [] for key in launches}
    for seed in range(rounds):
        for key in random.Random(seed).sample(list(launches), len(launches)):
            times[key].append(median_ms(launches[key], regime))
    return {key: statistics.median(values) for key, values in times.items()}
