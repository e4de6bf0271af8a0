"""The basic blocks and the loops of a kernel's SASS, as `cuobjdump` lists it."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

_LINE = re.compile(r"/\*(?P<address>[0-9a-f]{4,})\*/\s+(?P<guard>@\S+\s+)?(?P<opcode>[A-Z][\w.]*)(?P<operands>[^;]*);")


@dataclass(eq=False)
class Block:
    code: list[re.Match[str]] = field(default_factory=list)
    successors: list["Block"] = field(default_factory=list)


def _entry(listing: str) -> Block:
    """An indirect jump may lead to any block that no other block leads to."""
    code = list(_LINE.finditer(listing))
    jumps = {x: int(x["operands"].split()[-1], 16) for x in code if x["opcode"].startswith(("BRA", "CALL.REL"))}
    blocks, indirect = {address: Block() for address in (0, *jumps.values())}, []
    block: Block | None = None
    falls_from: Block | None = None
    for line in code:
        if (address := int(line["address"], 16)) in blocks or block is None:
            previous, block = block or falls_from, blocks.setdefault(address, Block())
            if previous:
                previous.successors.append(block)
        block.code.append(line)
        if line in jumps or line["opcode"].startswith(("BRX", "EXIT", "RET")):
            block.successors += [blocks[jumps[line]]] if line in jumps else []
            indirect += [block] * line["opcode"].startswith("BRX")
            goes_on = line["guard"] or line["opcode"].startswith("CALL") or (line in jumps and "," in line["operands"])
            falls_from, block = block if goes_on else None, None
    reached = {blocks[0], *(x for block in blocks.values() for x in block.successors if x is not block)}
    for origin in indirect:
        origin.successors += [other for other in blocks.values() if other not in reached]
    return blocks[0]


def blocks_in_order(listing: str) -> list[Block]:
    """Each block comes before those that it leads to, unless that is by going round a loop."""
    entry = _entry(listing)
    finished, seen, stack = [], {entry}, [(entry, iter(entry.successors))]
    while stack:
        if following := next((block for block in stack[-1][1] if block not in seen), None):
            seen.add(following)
            stack.append((following, iter(following.successors)))
        else:
            finished.append(stack.pop()[0])
    return finished[::-1]


def words_of(opcode: str) -> int:
    """How many 32-bit words an instruction moves."""
    return 4 if ".128" in opcode else 2 if re.search(r"\.[SU]?64\b|WIDE|^CS2R", opcode) else 1


def _reachable(starts: Iterable[Block], neighbours: Callable[[Block], Iterable[Block]], avoiding: Block) -> set[Block]:
    found, work = set[Block](), list(starts)
    while work:
        if (block := work.pop()) is not avoiding and block not in found:
            found.add(block)
            work += neighbours(block)
    return found


@dataclass(frozen=True)
class MachineLoop:
    header: Block
    blocks: frozenset[Block]

    def always_runs(self, block: Block) -> bool:
        """Whether no way round the loop passes this block by."""
        others = _reachable([self.header], lambda x: self.blocks.intersection(x.successors), block)
        return not any(self.header in other.successors for other in others if self._is_last(other))

    def _is_last(self, block: Block) -> bool:
        """A wait at the top of the loop also jumps back to the header, to try again."""
        return not all(line["opcode"].startswith(("SYNCS.PHASECHK", "BRA", "YIELD")) for line in block.code)


def loops_of(order: Sequence[Block]) -> list[MachineLoop]:
    """The loops among the result of `blocks_in_order`, smallest first."""
    position, predecessors = {block: index for index, block in enumerate(order)}, defaultdict[Block, list[Block]](list)
    for block in order:
        for successor in block.successors:
            predecessors[successor].append(block)
    loops = [
        MachineLoop(header, frozenset({header, *_reachable(ends, predecessors.__getitem__, header)}))
        for header in order
        if (ends := [block for block in predecessors[header] if position[block] >= position[header]])
    ]
    return sorted(loops, key=lambda loop: len(loop.blocks))
