"""Which roles spill registers to the stack, and whether in their main loops. ptxas gives only the kernel's total."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xdsl.ir import Operation

from attncc.dialects import pipe
from attncc.dialects.tile import KernelOp
from attncc.emitter.backend import disassemble
from attncc.emitter.flow import Block, MachineLoop, blocks_in_order, loops_of, words_of
from attncc.emitter.sass import numbered_cubin, ops_by_address
from attncc.passes.analysis.step_loops import main_loops
from attncc.target import Target

_UNMOVABLE = ("SYNCS", "HGMMA", "QGMMA", "UTC", "UTMA", "LDGSTS", "LDTM", "STTM")
"""Barriers, matmuls and copies, which ptxas never takes out of their loop."""

_OpsOf = Mapping[re.Match[str], Operation | None]


@dataclass
class RoleSpills:
    role: pipe.RoleOp | None
    """None stands for the code that runs before the roles part."""
    stored_bytes: int = 0
    """Counted as ptxas does, so that the roles' add up to its total."""
    in_each_step: int = 0
    """The stores and reloads that every step of a main loop runs."""
    in_branches: int = 0
    """Those that lie in a main loop, but that a step may skip."""


def spills_by_role(kernel: KernelOp, target: Target) -> list[RoleSpills]:
    """One entry for each role that stores to the stack, or that reloads from it in a main loop."""
    cubin, numbered = numbered_cubin(kernel, target)
    order, at = blocks_in_order(disassemble(cubin)), ops_by_address(cubin, numbered)
    ops = {line: at.get(int(line["address"], 16)) for block in order for line in block.code}
    loops, roles = loops_of(order), pipe.roles_of(kernel)
    owners, found = _owners(order, ops), {role: RoleSpills(role) for role in (*roles, None)}
    main = [x for role in roles for loop in main_loops(role) if (x := _machine_loop(loop, loops, ops))]
    for block in order:
        if opcodes := [line["opcode"] for line in block.code if line["opcode"].startswith(("STL", "LDL"))]:
            spills = found[owners[block]]
            spills.stored_bytes += sum(4 * words_of(opcode) for opcode in opcodes if opcode.startswith("STL"))
            if (loop := next((loop for loop in main if block in loop.blocks), None)) and loop.always_runs(block):
                spills.in_each_step += len(opcodes)
            elif loop:
                spills.in_branches += len(opcodes)
    return [x for x in found.values() if x.stored_bytes or x.in_each_step or x.in_branches]


def _owners(order: Sequence[Block], ops: _OpsOf) -> dict[Block, pipe.RoleOp | None]:
    """The role of each block: the one whose barriers, matmuls and copies it lies between, or leads to.

    Other instructions are no guide, since the back end merges and hoists what roles have in common.
    """
    ahead: dict[Block, set[pipe.RoleOp]] = {}
    own = {
        block: Counter(role for line in _unmovable(block) if (role := pipe.role_around(ops[line]))) for block in order
    }
    for block in reversed(order):
        following = (ahead.get(successor, ()) for successor in block.successors)
        ahead[block] = {own[block].most_common(1)[0][0]} if own[block] else set().union(*following)
    owners = {block: next(iter(roles)) if len(roles) == 1 else None for block, roles in ahead.items()}
    for block in order:
        for successor in block.successors:
            owners[successor] = owners[successor] or (None if ahead[successor] else owners[block])
    return owners


def _unmovable(block: Block) -> list[re.Match[str]]:
    return [line for line in block.code if line["opcode"].startswith(_UNMOVABLE)]


def _machine_loop(loop: Operation, candidates: Sequence[MachineLoop], ops: _OpsOf) -> MachineLoop | None:
    """The smallest loop of the SASS that has most of those instructions of this loop's that cannot leave it."""
    inside = set(loop.walk())
    own = {line for line, op in ops.items() if op in inside and line["opcode"].startswith(_UNMOVABLE)}
    held = ((x, sum(line in own for block in x.blocks for line in block.code)) for x in candidates)
    return next((candidate for candidate, count in held if 2 * count > len(own)), None)
