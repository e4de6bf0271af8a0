"""`attncc explain`: the passes' remarks by source line, and a picture of the roles over time."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from attncc.passes.base import Remark
from attncc.simulator.timeline import COPIES, TENSOR_CORES, Timeline

_COLOURS = {"copy": "#e69f00", "matmul": "#0072b2", "vector": "#009e73", "wait": "#d9d9d9"}
_SECOND_CONSUMER = "#56b4e9"
_LEGEND = {"copy": "copy", "matmul": "matmul", "vector": "softmax and other arithmetic", "wait": "wait"}
_SHOWN_CYCLES = 30_000


def by_line(remarks: Sequence[Remark]) -> str:
    def place(remark: Remark) -> tuple[str, int]:
        return remark.where[:2] if remark.where else ("", 0)

    lines = []
    for _, group in itertools.groupby(sorted(remarks, key=place), key=place):
        first, *rest = group
        lines.append(
            f"{Path(first.where.file).name}:{first.where.line}: {first.where.text.strip()}" if first.where else ""
        )
        lines += [f"    {remark}" for remark in (first, *rest)]
    return "\n".join(lines)


def _roles(timeline: Timeline) -> list[str]:
    return sorted({span.lane for span in timeline.spans} - {COPIES, TENSOR_CORES})


def summary(timeline: Timeline) -> str:
    lines = [f"modelled, not measured: {timeline.cycles:.0f} cycles on one SM"]
    lines.append(f"  tensor cores busy {timeline.share(TENSOR_CORES, 'matmul'):.0%}")
    if loop := timeline.main_loop():
        lines.append(f"  main loop: {loop[0]:.0f} cycles a step, tensor cores busy {loop[1]:.0%}")
    for role in _roles(timeline):
        lines.append(
            f"  {role} computes {timeline.share(role, 'vector'):.0%} and waits {timeline.share(role, 'wait'):.0%}"
        )
    return "\n".join(lines)


def draw(timeline: Timeline, title: str, path: Path) -> None:
    lanes = [COPIES, TENSOR_CORES, *_roles(timeline)]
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
