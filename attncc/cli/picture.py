"""The picture that `attncc explain` draws: what each role does over time."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from attncc.simulator.timeline import COPIES, TENSOR_CORES, Timeline

_COLOURS = {"copy": "#e69f00", "matmul": "#0072b2", "vector": "#009e73", "wait": "#d9d9d9"}
_SECOND_CONSUMER = "#56b4e9"
_LEGEND = {"copy": "copy", "matmul": "matmul", "vector": "softmax and other arithmetic", "wait": "wait"}
_SHOWN_CYCLES = 30_000


def draw(timeline: Timeline, title: str, path: Path) -> None:
    lanes = [COPIES, TENSOR_CORES, *timeline.roles]
    figure = Figure(figsize=(14, 1.5 + 0.45 * len(lanes)), layout="constrained")
    axes = figure.subplots()
    for row, lane in enumerate(lanes):
        spans = [span for span in timeline.spans if span.lane == lane and span.start < _SHOWN_CYCLES]
        second = [span.activity == "matmul" and span.role == "consumer1" for span in spans]
        colours = [_SECOND_CONSUMER if other else _COLOURS[s.activity] for s, other in zip(spans, second, strict=True)]
        bars = [(span.start, span.end - span.start) for span in spans]
        edge = "white" if lane in (COPIES, TENSOR_CORES) else "face"
        axes.broken_barh(bars, (row - 0.4, 0.8), facecolors=colours, edgecolor=edge, linewidth=0.3)
    axes.set_yticks(range(len(lanes)), lanes)
    axes.set(
        xlim=(0, min(timeline.cycles, _SHOWN_CYCLES)),
        ylim=(len(lanes) - 0.5, -0.5),
        xlabel="modelled cycles",
    )
    axes.set_title(title, parse_math=False)
    handles = [Patch(color=_COLOURS[activity], label=label) for activity, label in _LEGEND.items()]
    if any(span.activity == "matmul" and span.role == "consumer1" for span in timeline.spans):
        handles.insert(2, Patch(color=_SECOND_CONSUMER, label="matmul of consumer1"))
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    figure.savefig(path, dpi=110)
