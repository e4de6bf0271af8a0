"""Draw the charts of docs/benchmarks.md: sustained speeds from `attncc bench`, and the ratios from `models.py`."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
RESULTS = [ROOT / "benchmarks" / "results" / f"{name}.json" for name in ("causal", "variants")]
MODELS = ROOT / "benchmarks" / "results" / "models.json"
PEERS = {
    "attncc": ("attncc", "#0072b2"),
    "fa3": ("FlashAttention-3", "#e69f00"),
    "fa4": ("FlashAttention-4", "#d55e00"),
    "cudnn": ("cuDNN", "#009e73"),
    "triton": ("The same source under Triton", "#999999"),
}


def speeds(paths: Sequence[Path]) -> tuple[str, dict[str, dict[str, float]]]:
    """A title, and each kernel's TFLOP/s by peer. Only cases of the first one's size and type are kept."""
    records = [json.loads(path.read_bytes()) for path in paths]
    cases = [case for record in records for case in record["cases"]]
    setting = "{dtype}, batch {batch} x {heads} heads x length {length}".format
    found = {
        case["kernel"]: {peer: result["sustained"]["tflops"] for peer, result in case["results"].items()}
        for case in cases
        if setting(**case) == setting(**cases[0]) and case["results"]["attncc"]["sustained"]["tflops"]
    }
    return f"{records[0]['gpu']}, {setting(**cases[0])}", found


def draw(title: str, kernels: dict[str, dict[str, float]], path: Path) -> None:
    rows = sum(len(peers) + 1 for peers in kernels.values())
    figure = Figure(figsize=(8, 1.3 + 0.135 * rows), layout="constrained")
    axes, row, middles, legend = figure.subplots(), 0, [], {}
    for peers in kernels.values():
        middles.append(row + (len(peers) - 1) / 2)
        for peer in sorted(peers, key=list(PEERS).index):
            label, colour = PEERS[peer]
            legend[label] = axes.barh(row, peers[peer], height=0.9, color=colour)
            axes.bar_label(legend[label], fmt="%.0f", padding=3, fontsize=8)
            row += 1
        row += 1
    axes.set_yticks(middles, list(kernels))
    axes.set(ylim=(rows - 1, -1), xlabel="TFLOP/s, sustained")
    axes.set_title(title, fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=len(legend), frameon=False, fontsize=9)
    save(figure, path)


def ratios(path: Path) -> dict[str, dict[str, float]]:
    """For each case that has a peer in both passes, the fastest one's time over ours."""
    cases, ways = json.loads(path.read_bytes())["cases"], ("forward", "backward")
    cases.pop("learned bias mod", None)  # no fast peer has it, so it is off the scale
    raced = [name for name, case in cases.items() if all("ratio" in case.get(way, ()) for way in ways)]
    return {name: {way: cases[name][way]["ratio"] for way in ways} for name in raced}


def draw_ratios(cases: dict[str, dict[str, float]], path: Path) -> None:
    figure = Figure(figsize=(8, 1 + 0.21 * len(cases)), layout="constrained")
    for axes, way in zip(figure.subplots(1, 2, sharex=True, sharey=True), ("forward", "backward"), strict=True):
        own = [case[way] for case in cases.values()]
        colours = [PEERS["attncc" if ratio >= 1 else "fa4"][1] for ratio in own]
        bars = axes.barh(list(cases), [ratio - 1 for ratio in own], left=1, color=colours)
        axes.bar_label(bars, [f"{ratio:.2f}" for ratio in own], padding=3, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(ylim=(len(cases) - 0.5, -0.5), xlim=(0.4, 1.65), xlabel="The fastest peer's time over ours")
        axes.set_title(way.capitalize(), fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    save(figure, path)


def save(figure: Figure, path: Path) -> None:
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "attncc"}):  # the same JSON, the same file
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="*", type=Path, default=RESULTS, metavar="JSON")
    parser.add_argument("-o", "--output", type=Path, default=ROOT / "docs" / "benchmarks.svg")
    options = parser.parse_args()
    draw(*speeds(options.results), options.output)
    draw_ratios(ratios(MODELS), options.output.with_name("models.svg"))
