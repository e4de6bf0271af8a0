"""The simulator does not see the emitter or the back end. So each role's PTX must do what its IR did."""

import math
import re

import pytest
from support.common import EXAMPLES, problem
from support.ptx_thread import Thread, follow, parse

from attncc.dialects import hw, pipe, tmem
from attncc.dialects.control import find
from attncc.dialects.types import DescriptorType, ViewType, element_bytes, shape_of, size_in_bytes
from attncc.emitter.ptx_edits import with_base_in_each_role
from attncc.simulator.machine import parameter_values, simulate
from attncc.simulator.settings import Settings

DEPTH_BYTES, COLUMNS, BOX_BYTES = 32, 8, 128
"""What one instruction covers of a matmul's depth and of a box's rows, and the columns that make one event."""


def column(view):
    return view.owner.column.value.data if isinstance(view.type, ViewType) else None


def ir_events(event):
    op, scalars = event.op, event.scalars
    barrier = isinstance(op, hw.BarrierOp) and (op.barriers.name_hint, id(op.barriers), scalars[0])
    match op:
        case hw.WaitOp():
            return [("wait", barrier, scalars[1])]
        case hw.ArriveOp():
            return [("arrive", barrier, op.bytes.value.data if op.bytes else 0)]
        case hw.CopyInOp():
            pieces = size_in_bytes(op.slot) / shape_of(op.slot)[0] / BOX_BYTES  # which the role's warps deal out
            return [("copy", barrier)] * math.ceil(pieces / pipe.role_around(op).warps.value.data)
        case hw.GatherInOp():
            return [("gather", barrier)]
        case tmem.CommitOp():
            return [("commit", barrier)]
        case hw.FenceOp():
            return [("fence", "proxy")]
        case tmem.FenceOp():
            return [("fence", op.kind.data)]
        case hw.CopyOutWaitOp():
            return [("copy out wait",)] * (2 if op.written else 1)
        case hw.MmaWaitOp():
            return [("matmul wait", op.pending.value.data)]
        case hw.TurnOp():
            return [("sync" if isinstance(op, hw.AwaitTurnOp) else "arrive", 14 + op.consumer.value.data)]
        case tmem.LoadOp() | tmem.StoreOp():
            kind = "ld" if isinstance(op, tmem.LoadOp) else "st"
            return [(kind, column(op.view) + i) for i in range(0, tmem.columns_of(op.view), COLUMNS)]
        case tmem.MmaOp():
            a, target = column(op.a), column(op.target)
            steps = range(op.depth * element_bytes(op.b) // DEPTH_BYTES)
            return [("mma", target, a is not None and a + i * DEPTH_BYTES // 4, bool(scalars[0] or i)) for i in steps]
    return []


def ptx_events(thread, instruction, barriers):
    _, opcode, operands = instruction

    def barrier(index):
        return barriers.get(thread[operands[index]])

    if opcode.startswith("mbarrier.try_wait.parity"):
        return [("wait", barrier(1), thread[operands[2]])]
    if opcode.startswith("mbarrier.arrive"):
        assert len(operands) == 2 + ("expect_tx" in opcode), "an arrival counts once"
        return [("arrive", barrier(1), thread[operands[2]] if "expect_tx" in opcode else 0)]
    if "mbarrier::complete_tx" in opcode:
        return [("copy", barrier(2))]
    if opcode.startswith("cp.async.mbarrier.arrive.noinc"):
        return [("gather", barrier(0))]
    if opcode.startswith("tcgen05.commit"):
        return [("commit", barrier(0))]
    if kind := re.match(r"fence\.(proxy)|tcgen05\.fence::(before|after)", opcode):
        return [("fence", kind[1] or kind[2])]
    if opcode.startswith("cp.async.bulk.wait_group"):
        return [("copy out wait",)]
    if opcode.startswith("wgmma.wait_group"):
        return [("matmul wait", thread[operands[0]])]
    if opcode in ("bar.sync", "bar.arrive") and thread[operands[1]] == 256:
        return [(opcode[4:], thread[operands[0]])]
    if access := re.match(r"tcgen05\.(ld|st)\.sync\.aligned\.\d+x(\d+)b\.x(\d+)", opcode):
        lane, start = divmod(thread[operands[access[1] == "ld"]], 1 << 16)
        columns = int(access[2]) // 32 * int(access[3])  # an access of 16 lanes is repeated for the other 16
        return [(access[1], start + i) for i in range(0, columns, COLUMNS) if lane == 0]
    if opcode.startswith("tcgen05.mma"):
        a = operands[1].startswith("[") and thread[operands[1]]
        return [("mma", thread[operands[0]], a, {0: False, 1: True}.get(thread[operands[4]]))]
    return []


def registers_at_entry(kernel, call, grid):
    values = []
    for parameter, value in zip(kernel.body.block.args, parameter_values(kernel, call.args, grid, None), strict=True):
        described = isinstance(parameter.type, DescriptorType)
        values += [None, *value[1], *value[2]] if described else [value if isinstance(value, int) else None]
    special = {"%ctaid.x": 0, "%nctaid.x": 1, "%dynamic_smem_size": 1, "global_smem": 0}
    return special | {f"kernel_param_{index}": value for index, value in enumerate(values)}


def check(ptx, kernel, call, grid, trace):
    program, registers, inits = parse(ptx), registers_at_entry(kernel, call, grid), []

    def note_init(thread, instruction):
        if instruction.opcode.startswith("mbarrier.init"):
            inits.append([thread[operand] for operand in instruction.operands])
        return []

    first = Thread(registers | {"%tid.x": 0}, {})
    first = follow(program, first, note_init, [], stops=lambda instruction: instruction.opcode == "barrier.sync")
    declared = [(op, index) for op in find(kernel, hw.BarriersOp) for index in range(op.slots.value.data)]
    assert [count for _, count in inits] == [op.arrivals.value.data for op, _ in declared]
    barriers = {at: (op.result.name_hint, id(op.result), i) for (at, _), (op, i) in zip(inits, declared, strict=True)}
    assert len(barriers) == len(declared)

    def run(role, thread, stops):
        expected = [x for event in trace[role.kind.data] for x in ir_events(event)]
        assert expected
        return follow(program, thread, lambda *args: ptx_events(*args, barriers), expected, stops)

    def dispatches(instruction):
        """A worker warp reads which role it has, before that role and again after it."""
        return instruction.opcode == "ld.shared.b8"

    default, *workers = pipe.roles_of(kernel)
    starts, tickets = {}, {}
    for warp in range(default.warps.value.data, int(re.search(r"\.reqntid (\d+)", ptx)[1]) // 32):
        thread = Thread(registers | {"%tid.x": 32 * warp}, dict(first.shared))
        thread = follow(program, thread, note_init, [], dispatches)
        thread.execute(read := program[0][thread.at])
        thread.at += 1
        starts.setdefault(thread[read.operands[0]], thread)
    for index, role in reversed(list(enumerate(workers))):  # the producer first, since the others get its tickets
        starts[index].inbox = dict(tickets)
        stored = run(role, starts[index], dispatches).outbox
        tickets = tickets or stored
    first.inbox = dict(tickets)
    run(default, first, lambda instruction: instruction.opcode == "ret")


HEADS = {"linear": 1}
"""One CTA is followed, so a kernel that is not persistent may have only one program."""


def simulated(name, arch):
    made = problem(name, heads=HEADS.get(name, 2), length=640)
    if "q" in made.inputs:
        made.inputs["q"] *= 32  # so that accumulators are rescaled
    compiled = made.kernel.compile(*made.args, arch=arch, **made.constants)
    call, trace = made.kernel.bind(made.args, made.constants), {}
    simulate(compiled.lowered.kernel, call.args, call.grid(made.grid), Settings(sms=1), trace)
    return compiled.ptx, compiled.lowered.kernel, call, call.grid(made.grid), trace


QUICK = [(name, "sm90") for name in ("causal", "pointers", "sigmoid", "matmul")] + [
    ("causal", "sm100"),
    ("matmul", "sm100"),
]
SLOW = [pytest.param(name, "sm100", marks=pytest.mark.slow) for name in EXAMPLES if (name, "sm100") not in QUICK]


@pytest.mark.parametrize(("name", "arch"), QUICK + SLOW)
def test_each_role_synchronises_as_its_ir_did(name, arch):
    check(*simulated(name, arch))


def test_mistakes_in_the_ptx_are_noticed():
    ptx, *rest = simulated("causal", "sm100")
    check(ptx, *rest)
    mistakes = {
        "a count": (r"(mbarrier\.init\S* \S+) 5;", r"\1 4;"),
        "a parity": (r"(try_wait\.parity\S* complete, \S+) %r\d+;", r"\1 0;"),
        "a size": (r"(expect_tx.*) 32768;", r"\1 16384;"),
        "a barrier": (r"(tcgen05\.commit\S* \[%rd\d+)\]", r"\1 + 8]"),
        "a column": (r"(tcgen05\.mma\S* \[ %r\d+ \+) 0", r"\1 64"),
        "a fence": (r"tcgen05\.fence::before_thread_sync;", ""),
    }
    for pattern, replacement in mistakes.values():
        wrong, count = re.subn(pattern, replacement, ptx)
        assert count
        with pytest.raises(AssertionError):
            check(wrong, *rest)


def test_each_role_takes_the_base_of_shared_memory_again_but_not_a_variable_that_starts_there():
    start = "\tmov.b32 \t%r1, global_smem;\n\tmov.b32 \t%r12, global_smem;\n\tadd.s32 \t%r12, %r12, %r1;\n"
    budget = "\tsetmaxnreg.inc.sync.aligned.u32 \t240;"
    assert with_base_in_each_role(start + budget) == f"{start}{budget}\n\tmov.b32 %r1, global_smem;"
