"""What a program works out before its loop, an exchanged kernel would work out in every step. So it is staged."""

from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import defined_in, defining_op, variable_of
from attncc.dialects.types import is_float, is_tile, shape_of
from attncc.passes.analysis.memory import Load, Write, arguments_behind
from attncc.passes.analysis.slices import dependents, recompute
from attncc.passes.gradients import slots
from attncc.passes.gradients.activity import keep_only
from attncc.passes.gradients.base import sibling
from attncc.passes.gradients.buffers import Buffers, Kind, grid_of, program_number
from attncc.passes.gradients.shadows import is_address


def stage(kernel: tile.KernelOp, loop: scf.ForOp, differs: set[SSAValue]) -> None:
    """Have an earlier kernel store what the steps need of each program's data, and load that in its place."""
    _store_earlier(kernel, loop, _worth_staging(kernel, loop, differs), prefetched=True)


def stage_outputs(kernel: tile.KernelOp, loop: scf.ForOp) -> None:
    """Stage only the vectors that come from the forward pass's outputs, whose tiles then take no shared memory."""
    outputs = dependents(op.result for op in kernel.walk() if isinstance(op, Load) and _reads(kernel, op, "output"))
    vectors = [x for x in _worth_staging(kernel, loop, outputs) if len(shape_of(x)) == 1]
    _store_earlier(kernel, loop, vectors, prefetched=False)


def _store_earlier(kernel: tile.KernelOp, loop: scf.ForOp, staged: Sequence[SSAValue], prefetched: bool) -> None:
    earlier, copies = sibling(kernel, "stage")
    twin = defining_op(copies[loop.body.block.args[0]])
    keep_only(earlier, [])
    writer, own_slot, slot = Builder.before(twin), program_number(earlier), program_number(kernel)
    for value in staged:
        number = Buffers(kernel).add("staged", slots.dtype_of(value.type), shape_of(value), grid_of(kernel))
        slots.write(writer, earlier, number, recompute(writer, copies[value], {}, twin.is_ancestor), own_slot)
        reader = Builder.after_definition(value)
        if in_step := loop.body.block.find_ancestor_op_in_block(defining_op(value)):  # and so not in a branch
            reader = Builder.before(in_step if prefetched else loop)
        loaded = slots.read(reader, kernel, number, value.type, slot, prefetched)
        value.replace_all_uses_with(named(loaded, value.name_hint))


def _reads(kernel: tile.KernelOp, load: Load, *kinds: Kind) -> bool:
    return any(Buffers(kernel).kind_of(number) in kinds for number in arguments_behind(load.operands[0]))


def _worth_staging(kernel: tile.KernelOp, loop: scf.ForOp, differs: set[SSAValue]) -> list[SSAValue]:
    """The last values that come from tiles of data and are the same in all steps. Boxes are simply loaded again."""

    def is_data(op: Load) -> bool:
        return _reads(kernel, op, "record", "staged") or (is_tile(op.result) and is_float(op.result))

    loads = [op for op in kernel.walk() if isinstance(op, Load)]
    from_data = dependents(op.result for op in loads if is_data(op))
    by_step = dependents([*loop.body.block.args, *(op.result for op in loads if loop.is_ancestor(op))], within=loop)
    found: dict[SSAValue, None] = {}

    def visit(value: SSAValue) -> None:
        op = value.owner
        if value in by_step or value not in from_data or value not in differs or isinstance(op, tile.LoadBoxOp):
            return
        is_view = isinstance(op, tile.BroadcastOp | tile.ExpandOp | tile.PermuteOp) or is_address(value)
        is_view |= isinstance(op, tile.MapOp) and not is_tile(value)
        is_hidden = defined_in(value, loop) and variable_of(value)
        if isinstance(op, Operation) and (is_view or is_hidden or _is_stretched(op)):
            for operand in op.operands:
                visit(operand)
        elif not is_hidden:
            found[value] = None

    for op in loop.body.walk():
        if not op.results or not by_step.isdisjoint(op.results) or op.regions or isinstance(op, Write):
            for operand in op.operands:
                visit(operand)
    return list(found)


def _is_stretched(op: Operation) -> bool:
    """Whether an op makes a matrix of a row and a column, which are cheaper to load than it is."""
    return isinstance(op, tile.MapOp) and all(shape_of(x) != shape_of(op.result) for x in op.args)
