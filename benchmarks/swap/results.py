"""The table and the JSON record of a timed comparison."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from swap.candidates import Candidate, best
from swap.sides import OURS, SPECIALISED, STOCK

LEVEL = 0.95
"""A ratio under this is a loss."""

HEADER = f"{'kernel':26}{'stock ms':>9}{'attncc ms':>10}{'ratio':>7}{'as publ.':>9}{'spills':>7}{'differs':>9}  attncc"


def _published_ratio(candidates: Sequence[Candidate]) -> float | None:
    """With only the project's own configurations, from the screening times."""
    published = [x for x in candidates if x.published and x.agrees]
    stock, ours = (winner and winner.screening_ms for winner in (best(published, STOCK), best(published, OURS)))
    return stock / ours if stock and ours else None


def result_of(candidates: Sequence[Candidate], failed: str | None = None) -> dict[str, Any]:
    """A case has failed if a side has no time, or if attncc differs or faults in any configuration."""
    result: dict[str, Any] = {}
    stock, ours = best(candidates, STOCK), best(candidates, OURS)
    if stock and ours and stock.burst_ms and ours.burst_ms:
        result = {
            "stock_ms": stock.burst_ms,
            "attncc_ms": ours.burst_ms,
            "ratio": stock.burst_ms / ours.burst_ms,
            "published_ratio": _published_ratio(candidates),
            "specialised": ours.verdict == SPECIALISED,
            "verdict": ours.verdict,
            "spilled_bytes": ours.spilled_bytes,
            "largest_difference": ours.largest_difference,
            "stock_config": stock.config,
            "attncc_config": ours.config,
        }
    else:
        failed = failed or f"no configuration ran on {'attncc' if stock else 'stock Triton'}"
    if any(x.side == OURS and x.screening_ms and not x.agrees for x in candidates):
        failed = failed or "attncc's outputs differ"
    if any(x.side == OURS and x.faulted for x in candidates):
        failed = failed or "attncc failed on the GPU"
    return result | ({"failed": failed} if failed else {}) | {"candidates": [asdict(x) for x in candidates]}


def _cell(value: float | None, width: int, form: str) -> str:
    return f"{'-' if value is None else format(value, form):>{width}}"


def row(name: str, result: Mapping[str, Any]) -> str:
    """With a line under it for each candidate that went wrong."""
    columns = {"stock_ms": (9, ".3f"), "attncc_ms": (10, ".3f"), "ratio": (7, ".2f"), "published_ratio": (9, ".2f")}
    columns |= {"spilled_bytes": (7, "d"), "largest_difference": (9, ".1e")}
    cells = "".join(_cell(result.get(key), *form) for key, form in columns.items())
    lines = [f"{name:26}{cells}  " + (f"FAILED: {result['failed']}" if "failed" in result else result["verdict"][:100])]
    for x in result["candidates"]:
        if x["failed"]:
            lines.append(f"    {x['side']}, {x['config']}: {x['failed'][:140]}")
        elif x["screening_ms"] and not x["agrees"]:
            sizes = f"largest {x['largest_difference']:.1e}, norm {x['norm_difference']:.1e}"
            lines.append(f"    {x['side']}, {x['config']}: differs, {sizes}")
    return "\n".join(lines)


def summary_of(results: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """The means are over the cases that did not fail."""
    good = {name: result for name, result in results.items() if "failed" not in result}

    def mean(key: str) -> float | None:
        ratios = [result[key] for result in good.values() if result[key]]
        return statistics.geometric_mean(ratios) if ratios else None

    return {
        "kernels": len(results),
        "specialised": sum(result["specialised"] for result in good.values()),
        "geometric_mean": mean("ratio"),
        "published_geometric_mean": mean("published_ratio"),
        "losses": [name for name, result in good.items() if result["ratio"] < LEVEL],
        "failed": [name for name in results if name not in good],
    }


def footer(summary: Mapping[str, Any]) -> str:
    means = _cell(summary["geometric_mean"], 26, ".2f") + _cell(summary["published_geometric_mean"], 9, ".2f")
    lines = [f"{'geometric mean':26}{means}{'':18}{summary['specialised']} of {summary['kernels']} specialised"]
    lists = {f"under {LEVEL}x": summary["losses"], "failed, and not in the means": summary["failed"]}
    return "\n".join(lines + [f"{title}: {', '.join(names)}" for title, names in lists.items() if names])
