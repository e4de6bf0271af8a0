"""The Triton helpers that a tape stands for."""

import functools
import hashlib
import linecache
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime.jit import JITFunction

from attncc.errors import ModError, SourceLine
from attncc.library.mods import blocks, reads
from attncc.library.mods.expression import Node, in_order, statements, test
from attncc.library.mods.replay import Replay, TensorType, Widths, nodes_of
from attncc.library.mods.tape import INDICES, KEEP, NEW_SCORE, POSITIONS, SCORE, Tape, lines_of

_BITWISE = ("{0} & {1}", "{0} | {1}", "{0} ^ {1}", "{0} << {1}")


@dataclass(frozen=True)
class Helpers:
    score_mod: JITFunction | None = None
    mask_mod: JITFunction | None = None
    mask_span: JITFunction | None = None
    """For blocks of scores: whether the mask keeps all of each, and whether it may keep any. See `blocks`."""
    mask_inputs: frozenset[str] = frozenset()
    """The arguments that the mask depends on."""
    mask_reads_tensors: bool = False
    """Whether it reads them by position, so that the compiler cannot tell which tiles are empty."""
    mask_mixes_bits: bool = False
    """Whether it does bitwise arithmetic on the key's position alone, which only a search can bound."""
    mask_repeats: bool = False
    """Whether it takes a remainder or bits of the key's position. Such a mask cuts most tiles that it leaves."""
    reads_tiles: bool = False
    """Whether a mod reads an element of its own for each score, which takes many registers."""
    plain_reads: frozenset[reads.PlainRead] = frozenset()
    probes: tuple[JITFunction | None, JITFunction | None] | None = None
    """If a mod computes an index: a `score_mod` and a `mask_mod` that keep just the scores that read out of range."""

    @property
    def mask_needs_search(self) -> bool:
        return self.mask_reads_tensors or self.mask_mixes_bits


_TAPE_LINES = defaultdict[str, set[tuple[str | None, ...]]](set)
"""By a helper's file: the line of the tape behind each of its own. Several tapes may give the same helper."""


@functools.cache
def _define(source: str, name: str) -> JITFunction:
    """Triton reads a function's source from the line cache."""
    file = f"{name}_{hashlib.sha256(source.encode()).hexdigest()[:10]}.py"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    scope: dict[str, Any] = {"__name__": file.removesuffix(".py"), "tl": tl, "libdevice": libdevice}
    exec(compile(source, file, "exec"), scope)
    return triton.jit(scope[name])


def define_helper(name: str, parameters: Sequence[str], result: Node | None) -> JITFunction | None:
    if result is None:
        return None
    body = {"tensors, layouts, numbers = captured": None} | statements(result)
    helper = _define(f"def {name}({', '.join(parameters)}, captured):\n" + "".join(f"    {x}\n" for x in body), name)
    _TAPE_LINES[helper.fn.__code__.co_filename].add((None, *body.values()))
    return helper


def users_lines(file: str, tape: Tape) -> list[SourceLine | None]:
    """If the file is a helper of this tape's, which was recorded with `locate`: the user's line for each of its own.

    What no line of the tape has made, such as a derivative, belongs to the last that has made anything.
    """
    pairs = zip(tape.lines, tape.places, strict=True)
    places = {line: place and place._replace(column=tape.columns.get(line, 0)) for line, place in pairs}
    for lines in _TAPE_LINES.get(file, ()):
        if (known := list(filter(None, lines))) and all(line in places for line in known):
            last = max(known, key=tape.lines.index)
            return [places[line or last] for line in lines]
    return []


def _result(replay: Replay, symbol: str, place: SourceLine | None) -> Node | None:
    if symbol not in replay.values:
        return None
    value, is_mask = replay.values[symbol], symbol == KEEP
    name, wanted = ("mask_mod", "one boolean") if is_mask else ("score_mod", "one number")
    if not isinstance(value, torch.Tensor | int | float):
        raise ModError(f"`{name}` must return {wanted}, not {value!r}", place)
    dtype, shape = (value.dtype, value.shape) if isinstance(value, torch.Tensor) else (type(value), ())
    if any(size != 1 for size in shape) or (is_mask and dtype not in (bool, torch.bool)):
        raise ModError(f"`{name}` must return {wanted}, not {dtype} of shape {tuple(shape)}", place)
    return nodes_of(value, torch.bool if is_mask else torch.float32).item()


def new_score_of(replay: Replay) -> Node | None:
    return _result(replay, NEW_SCORE, None)


def _ops_on_keys(keep: Node | None, templates: Sequence[str]) -> list[Node]:
    nodes = in_order(keep, lambda node: node.args) if keep else ()
    return [x for x in nodes if x.template in templates and x.kind != "int1" and "kv_idx" in x.inputs]


def translate(
    text: str, tensors: Sequence[TensorType], widths: Widths | None = None, places: Sequence[SourceLine | None] = ()
) -> tuple[Helpers, dict[tuple[int, int], int]]:
    """The helpers, and the sizes of captured tensors that are compiled into them."""
    replay = Replay(tensors, widths).run(text, places)
    defined = dict(zip((line.partition(" ")[0] for line in lines_of(text)), places, strict=False))
    score, keep = (_result(replay, symbol, defined.get(symbol)) for symbol in (NEW_SCORE, KEEP))
    elements = frozenset().union(*(node.reads for node in (score, keep) if node))
    bitwise, probes = _ops_on_keys(keep, _BITWISE), None
    if any(map(reads.is_computed, elements)):
        probing_score, probing_mask = reads.probing_score(elements), keep and reads.probing_mask(keep)
        probes = define_helper("probe", (SCORE, *INDICES), probing_score), define_helper("mask", INDICES, probing_mask)
    helpers = Helpers(
        define_helper("score_mod", (SCORE, *INDICES), score),
        define_helper("mask_mod", INDICES, keep),
        define_helper("mask_span", INDICES, keep and test("{0}, {1}", *blocks.span_of(keep))),
        keep.inputs if keep else frozenset(),
        keep is not None and any(element.inputs & POSITIONS for element in keep.reads),
        bool(bitwise) and not any("q_idx" in node.inputs for node in bitwise),
        bool(bitwise or _ops_on_keys(keep, ["{0} % {1}"])),
        any(element.inputs >= POSITIONS or SCORE in element.inputs for element in elements),
        frozenset(read for element in elements for read in reads.plain_reads(element)),
        probes,
    )
    return helpers, replay.unrolled


@functools.lru_cache(maxsize=1024)
def _translations(
    text: str, widths: Widths | None, *types: tuple[torch.dtype, int]
) -> list[tuple[Helpers, dict[tuple[int, int], int]]]:
    return []


def helpers_for(text: str, tensors: Sequence[TensorType], widths: Widths | None = None) -> Helpers:
    """Translate a tape, unless that has been done for tensors of these dtypes and ranks.

    Other widths give the same helpers, and so compile nothing, until some integer outgrows 32 bits.
    """
    known = _translations(text, widths, *((dtype, len(shape)) for dtype, shape in tensors))
    for helpers, unrolled in known:
        if all(tensors[tensor][1][axis] == size for (tensor, axis), size in unrolled.items()):
            return helpers
    known.append(translate(text, tensors, widths))
    return known[-1][0]
