"""Catch ptxas reloading a uniform register before it has spilled it.

The ptxas of CUDA 12.8 does that to the descriptors of matmul operands that have no swizzle. The PTX is right, so the
simulator cannot tell, and on a GPU the matmul reads other memory.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

_LINE = re.compile(r"/\*(?P<address>[0-9a-f]{4,})\*/\s+(?P<guard>@\S+\s+)?(?P<opcode>[A-Z][\w.]*)(?P<operands>[^;]*);")
_DESTINATION = re.compile(r"\s*(?:!?U?P\w+, )*(U?)R(\d+)")
_SLOT = re.compile(r"\[R1(?:\+0x([0-9a-f]+))?\]")
_UNIFORM, _STACK = 256, 320
"""Places are numbered: registers, uniform registers, then words of the stack. A set of places is a bit mask."""


@dataclass(eq=False)
class _Block:
    code: list[re.Match[str]] = field(default_factory=list)
    successors: list["_Block"] = field(default_factory=list)


def _blocks(listing: str) -> _Block:
    """The entry. An indirect jump may lead to any block that nothing else leads to."""
    code = list(_LINE.finditer(listing))
    jumps = {x: int(x["operands"].split()[-1], 16) for x in code if x["opcode"].startswith(("BRA", "CALL.REL"))}
    blocks, indirect = {address: _Block() for address in (0, *jumps.values())}, []
    block: _Block | None = None
    falls_from: _Block | None = None
    for line in code:
        if (address := int(line["address"], 16)) in blocks or block is None:
            previous, block = block or falls_from, blocks.setdefault(address, _Block())
            if previous:
                previous.successors.append(block)
        block.code.append(line)
        if line in jumps or line["opcode"].startswith(("BRX", "EXIT", "RET")):
            block.successors += [blocks[jumps[line]]] if line in jumps else []
            indirect += [block] * line["opcode"].startswith("BRX")
            goes_on = line["guard"] or line["opcode"].startswith("CALL") or (line in jumps and "," in line["operands"])
            falls_from, block = block if goes_on else None, None
    reached = {blocks[0], *(successor for block in blocks.values() for successor in block.successors)}
    for origin in indirect:
        origin.successors += [other for other in blocks.values() if other not in reached]
    return blocks[0]


def _in_order(entry: _Block) -> list[_Block]:
    """Each block comes before those that it leads to, unless that is by going round a loop."""
    finished, seen, stack = [], {entry}, [(entry, iter(entry.successors))]
    while stack:
        if following := next((block for block in stack[-1][1] if block not in seen), None):
            seen.add(following)
            stack.append((following, iter(following.successors)))
        else:
            finished.append(stack.pop()[0])
    return finished[::-1]


def _words(opcode: str) -> int:
    return 4 if ".128" in opcode else 2 if re.search(r"\.[SU]?64\b|WIDE|^CS2R", opcode) else 1


def _written_after(line: re.Match[str], written: int) -> int:
    """A copy of a place that was never written does not count as written."""
    opcode, operands = line["opcode"], line["operands"]
    words, slot = (1 << _words(opcode)) - 1, _SLOT.search(operands)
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
    order = _in_order(_blocks(listing))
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
