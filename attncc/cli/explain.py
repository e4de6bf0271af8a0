"""The text of `attncc explain`: what the passes did at each line, what each line costs, and what to change."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from xdsl.dialects import scf
from xdsl.ir import Operation

from attncc.dialects import hw, pipe, tile
from attncc.dialects.control import find
from attncc.dialects.syntax import source_line
from attncc.driver.compiled import CompiledKernel
from attncc.driver.report import tile_name
from attncc.emitter.role_spills import RoleSpills, spills_by_role
from attncc.errors import SourceLine
from attncc.passes.addresses.prefetch_scales import PrefetchScalesPass
from attncc.passes.analysis.awaited_loads import awaited_loads
from attncc.passes.base import Remark
from attncc.passes.masks.drop_full_masks import DropFullMasksPass
from attncc.passes.roles.assign_roles import AssignRolesPass
from attncc.simulator.timeline import TENSOR_CORES, Timeline

_PREFETCHING = (AssignRolesPass.name, PrefetchScalesPass.name)
"""Where one of these declines at a load, its remark says why that is not prefetched."""

_IN_THE_REPORT = re.compile(r"a ring of \d+ slot")
"""The remarks that only repeat the table of channels."""

_COLUMNS = ("tensor cores", "consumer computes", "consumer waits", "other roles")
_LEAST_SHARE = 0.01
"""Lines that cost less than this share of the cycles are added up in one row."""

_LONGEST_SOURCE = 72

_FOR_POINTERS = "load through descriptors, since a tile of pointers keeps its addresses in registers"
_FOR_TILES = "use smaller tiles, or keep fewer values alive through a step"


@dataclass(frozen=True)
class Places:
    """How the places of a kernel's ops are shown to its user."""

    locate: Callable[[SourceLine | None], SourceLine | None] = lambda place: place
    elsewhere: str = "elsewhere"
    """The name for all that has no place in the user's code."""

    def line_of(self, place: SourceLine | None) -> SourceLine | None:
        return (found := self.locate(place)) and found._replace(column=0)

    def title(self, line: SourceLine | None) -> str:
        return f"{Path(line.file).name}:{line.line}: {line.text.strip()}" if line else self.elsewhere


@dataclass(frozen=True)
class _Note:
    """What is said of a place. Notes of one `topic` at several places of a line are told apart by their columns."""

    where: SourceLine | None
    topic: str
    text: str


def explanation(compiled: CompiledKernel, timeline: Timeline | None, places: Places) -> str:
    """All that is printed of one kernel. The two sections that call for a change come last."""
    report = compiled.report
    if not report.specialised:
        located = [remark for remark in report.remarks if places.locate(remark.where)]
        return f"{report}\n\n{by_line(located, places)}".rstrip()
    kernel = compiled.lowered.kernel
    loads = _loads(kernel)
    reasons = [x for x in report.remarks if x.origin in _PREFETCHING and not x.applied and x.where in loads]
    others = [x for x in report.remarks if x not in reasons and not _IN_THE_REPORT.match(x.text)]
    sections = [str(report), by_line(others, places)]
    sections += [summary(timeline), costs(timeline, places)] if timeline else []
    sections += [_spills(spills_by_role(kernel, compiled.options.target))] if report.spilled_bytes else []
    notes = [_Note(where, "load", text) for where, text in loads.items()] + _notes(reasons)
    listed = f"\n{_listing(notes, places, with_columns=True)}" if loads else ": none"
    return "\n\n".join([*sections, f"loads in a loop that are not prefetched{listed}"])


def by_line(remarks: Sequence[Remark], places: Places) -> str:
    """The remarks under their lines of source."""

    def is_useful(remark: Remark) -> bool:
        """Of code that the user is not shown, its lines and its own masks would only mislead."""
        is_detail = re.search(r"\bline \d", remark.text) or remark.origin == DropFullMasksPass.name
        return bool(places.locate(remark.where)) or not is_detail

    return _listing(_notes(filter(is_useful, remarks)), places)


def _notes(remarks: Iterable[Remark]) -> list[_Note]:
    return [_Note(remark.where, remark.origin, str(remark)) for remark in remarks]


def _listing(notes: Iterable[_Note], places: Places, with_columns: bool = False) -> str:
    """Each line of the source that has notes, with those under it. They always have columns where they need them."""
    lines = defaultdict[SourceLine | None, list[_Note]](list)
    for note in notes:
        lines[places.line_of(note.where)].append(replace(note, where=places.locate(note.where)))
    order = sorted(lines, key=lambda line: (line is None, line))
    return "\n".join(x for line in order for x in (places.title(line), *_of_one_line(lines[line], with_columns)))


def _of_one_line(notes: Sequence[_Note], with_columns: bool) -> list[str]:
    by_topic, by_text = defaultdict[str, set[int]](set), defaultdict[str, set[int]](set)
    for note in notes:
        for columns in (by_topic[note.topic], by_text[note.text]):
            columns.update([note.where.column + 1] if note.where else [])
    with_columns |= any(len(columns) > 1 for columns in by_topic.values())

    def prefix(columns: set[int]) -> str:
        numbers = ", ".join(map(str, sorted(columns)))
        return f"column{'s' * (len(columns) > 1)} {numbers}: " if with_columns and columns else ""

    return [f"    {prefix(columns)}{text}" for text, columns in by_text.items()]


def _loads(kernel: tile.KernelOp) -> dict[SourceLine | None, str]:
    """What is loaded at each place without being prefetched, and who waits for it."""
    found = defaultdict[SourceLine | None, list[tuple[str, str, bool]]](list)
    for role in pipe.roles_of(kernel):
        for load in awaited_loads(role):
            name = tile_name(load.result if isinstance(load, tile.LoadOp) else load.slot)
            name = name if name[0].isdigit() else f"one {name}"
            found[source_line(load)].append((name, role.kind.data, isinstance(load.parent_op(), scf.IfOp)))

    def describe(loads: Sequence[tuple[str, str, bool]]) -> str:
        tiles, roles, in_branch = (dict.fromkeys(column) for column in zip(*loads, strict=True))
        return f"{', '.join(tiles)}{' in a branch' * all(in_branch)}, waited for by {', '.join(roles)}"

    return {where: describe(loads) for where, loads in found.items()}


def _spills(roles: Sequence[RoleSpills]) -> str:
    """The table of the roles that spill, and a way out for those that do so in every step."""
    lines, ways_out = [f"{'spills':<14}bytes  stores and reloads in the main loop"], dict[str, None]()
    for spills in roles:
        counts = {"in every step": spills.in_each_step, "in branches": spills.in_branches}
        inside = ", ".join(f"{count} {place}" for place, count in counts.items() if count)
        lines.append(
            f"{spills.role.kind.data if spills.role else 'the start':<14}{spills.stored_bytes:>5}  {inside or 'none'}"
        )
        if spills.role and spills.in_each_step:
            ways_out[_FOR_POINTERS if find(spills.role, hw.GatherInOp) else _FOR_TILES] = None
    return "\n".join([*lines, *(f"help: {way_out}" for way_out in ways_out)])


def summary(timeline: Timeline) -> str:
    lines = [f"modelled, not measured: {timeline.cycles:.0f} cycles on one SM"]
    lines.append(f"  tensor cores busy {timeline.share(TENSOR_CORES, 'matmul'):.0%}")
    if loop := timeline.main_loop():
        lines.append(f"  main loop: {loop[0]:.0f} cycles a step, tensor cores busy {loop[1]:.0%}")
    for role in timeline.roles:
        lines.append(
            f"  {role} computes {timeline.share(role, 'vector'):.0%} and waits {timeline.share(role, 'wait'):.0%}"
        )
    return "\n".join(lines)


def cycles_by_line(timeline: Timeline, places: Places) -> dict[SourceLine | None, dict[str, float]]:
    """Each line's cycles in each of `_COLUMNS`. The consumers run side by side, so theirs are averaged."""
    consumers = [role for role in timeline.roles if role.startswith(pipe.CONSUMER)]
    lines = defaultdict[SourceLine | None, dict[str, float]](lambda: dict.fromkeys(_COLUMNS, 0.0))
    for (op, lane, activity), cycles in timeline.spent.items():
        assert isinstance(op, Operation)
        line = lines[places.line_of(source_line(op))]
        if lane in consumers:
            line["consumer waits" if activity == "wait" else "consumer computes"] += cycles / len(consumers)
        elif activity in ("matmul", "vector"):
            line["tensor cores" if activity == "matmul" else "other roles"] += cycles
    return lines


def costs(timeline: Timeline, places: Places) -> str:
    """The table of `cycles_by_line`, with the dearest line first."""

    def cost(cycles: Mapping[str, float]) -> float:
        return max(
            cycles["tensor cores"], cycles["consumer computes"] + cycles["consumer waits"], cycles["other roles"]
        )

    def row(cells: Iterable[str], title: str) -> str:
        title = title if len(title) <= _LONGEST_SOURCE else f"{title[: _LONGEST_SOURCE - 3]}..."
        return ("".join(f"{cell:>10}" for cell in cells) + f"  {title}").rstrip()

    lines = sorted(cycles_by_line(timeline, places).items(), key=lambda item: -cost(item[1]))
    rows = [(places.title(line), cycles) for line, cycles in lines if cost(cycles) >= _LEAST_SHARE * timeline.cycles]
    if rest := lines[len(rows) :]:
        rows.append(("all other lines", {name: sum(cycles[name] for _, cycles in rest) for name in _COLUMNS}))
    table = [row((f"{cycles[name]:.0f}" if cycles[name] >= 1 else "-" for name in _COLUMNS), x) for x, cycles in rows]
    above, below = zip(*map(str.split, _COLUMNS), strict=True)
    return "\n".join(["those cycles, by line", row(above, ""), row(below, ""), *table])
