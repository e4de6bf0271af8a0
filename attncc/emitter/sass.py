"""Which machine instructions each op became."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from xdsl.ir import Operation

from attncc.dialects.tile import KernelOp
from attncc.emitter.backend import disassemble, run_ptxas, to_ptx
from attncc.emitter.gluon import emit_gluon
from attncc.emitter.lines import relocate
from attncc.errors import SourceLine
from attncc.target import Target

Instruction = tuple[str, int]
"""An opcode, and the cycles before its warp may issue again."""

_LISTING = re.compile(
    r'//## File "[^"]*", line (?P<line>\d+)|(?P<label>\.L_\w+):'
    r"|/\*(?P<address>[0-9a-f]+)\*/\s+(?:@\S+\s+)?(?P<opcode>[A-Z][\w.]*)(?P<operands>.*)"
    r"\n\s*/\* 0x(?P<high>[0-9a-f]{16})"
)
_STALL_BIT = 41
"""Where the four bits of the stall count start, in an instruction's second word."""


def numbered_cubin(kernel: KernelOp, target: Target) -> tuple[bytes, list[Operation | None]]:
    """The kernel, assembled with line numbers that count ops, and the op of each number."""
    module, numbers = emit_gluon(kernel), dict[Operation | None, int]()

    def numbered(op: Operation | None) -> SourceLine:
        return SourceLine("ops", numbers.setdefault(op, len(numbers) + 1))

    cubin, _ = run_ptxas(relocate(to_ptx(module, target)[0], module, numbered), target)
    return cubin, [None, *numbers]


def ops_by_address(cubin: bytes, numbered: Sequence[Operation | None]) -> dict[int, Operation | None]:
    """For the result of `numbered_cubin`, the op that the line table gives each instruction."""
    found, op = {}, None
    for match in _LISTING.finditer(disassemble(cubin, with_lines=True)):
        if match["line"]:
            op = numbered[int(match["line"])]
        elif match["address"]:
            found[int(match["address"], 16)] = op
    return found


def instructions_by_op(kernel: KernelOp, target: Target) -> dict[Operation, list[Instruction]]:
    """The instructions of each op that has any.

    ptxas moves instructions, and gives those that it adds the line of a neighbour. So each basic block goes whole to
    the block of the IR from which most of it comes.
    """
    (cubin, numbered), found = numbered_cubin(kernel, target), defaultdict(list)
    for block in _basic_blocks(disassemble(cubin, with_lines=True), numbered):
        ops = [op for op, _ in block if op and not op.regions] or [op for op, _ in block if op]
        for home, _ in Counter(op.parent for op in ops).most_common(1):
            owners = [op for op in ops if op.parent is home]
            owner = owners[0]
            for op, instruction in block:
                owner = op if op and op in owners else owner
                found[owner].append(instruction)
    return dict(found)


def _basic_blocks(
    listing: str, ops: Sequence[Operation | None]
) -> Iterator[list[tuple[Operation | None, Instruction]]]:
    """All but those in which a wait is retried, and the lone jumps back from there."""
    block, op, label = [], None, ""
    for match in _LISTING.finditer(listing):
        if match["line"]:
            op = ops[int(match["line"])]
        elif match["label"]:
            yield block
            block, label = [], match["label"]
        else:
            block.append((op, (match["opcode"], int(match["high"], 16) >> _STALL_BIT & 15)))
            if match["opcode"].startswith(("BRA", "BRX", "EXIT")):
                spins = f"({label})" in match["operands"] and len(block) <= 3
                yield [] if spins or len(block) == 1 else block
                block, label = [], ""
