"""Catch ptxas reloading a uniform register before it has spilled it.

The ptxas of CUDA 12.8 does that to the descriptors of matmul operands that have no swizzle. The PTX is right, so the
simulator cannot tell, and on a GPU the matmul reads other memory.
"""

import re
from collections.abc import Iterator

from attncc.emitter.flow import blocks_in_order, words_of

_DESTINATION = re.compile(r"\s*(?:!?U?P\w+, )*(U?)R(\d+)")
_SLOT = re.compile(r"\[R1(?:\+0x([0-9a-f]+))?\]")
_UNIFORM, _STACK = 256, 320
"""Places are numbered: registers, uniform registers, then words of the stack. A set of places is a bit mask."""


def _written_after(line: re.Match[str], written: int) -> int:
    """A copy of a place that was never written does not count as written."""
    opcode, operands = line["opcode"], line["operands"]
    words, slot = (1 << words_of(opcode)) - 1, _SLOT.search(operands)
    source = _STACK + int(slot[1] or "0", 16) // 4 if slot else None
    if opcode.startswith("STL"):
        return written | (-1 << _STACK if source is None else words << source)
    if not (destination := _DESTINATION.match(operands)):
        return written
    place = int(destination[2]) + _UNIFORM * bool(destination[1])
    if opcode.startswith("R2UR") and (register := re.search(r"\bR(\d+)", operands)):
        source = int(register[1])
    if source is None or line["guard"]:
        return written | words << place
    return written & ~(words << place) | (written >> source & words) << place


def _uniform_reads(line: re.Match[str]) -> Iterator[int]:
    """A matmul names the first of the four registers that describe its two operands."""
    operands = _DESTINATION.sub("", line["operands"], 1) if _DESTINATION.match(line["operands"]) else line["operands"]
    for matrices, first in re.findall(r"(gdesc\[)?UR(\d+)", operands):
        yield from range(_UNIFORM + int(first), _UNIFORM + int(first) + (4 if matrices else 1))


def early_reload(listing: str) -> str | None:
    """An instruction of the SASS that, when it first runs, reads a uniform register that was reloaded from nothing."""
    order = blocks_in_order(listing)
    written_before = dict.fromkeys(order, 0) | {order[0]: (1 << _STACK) - (1 << _UNIFORM)}
    for block in order:
        written = written_before[block]
        for line in block.code:
            if not line["guard"] and not all(written >> place & 1 for place in _uniform_reads(line)):
                return " ".join(line[0].split())
            written = _written_after(line, written)
        for successor in block.successors:
            written_before[successor] |= written
    return None
