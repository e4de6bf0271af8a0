"""Rewrite a kernel to compute only one part of its rows.

A matmul that has too few rows is cut by columns instead. Where one needs an operand that the parts have computed
between them, as dQ needs the dS of all keys, that is assembled in shared memory.
"""

from collections.abc import Collection

from xdsl.dialects.builtin import i32
from xdsl.ir import Attribute, BlockArgument, Operation, OpResult, SSAValue

from attncc.dialects import attn, pipe, tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import Control, Variable, find, retype, variable_of, variables_of
from attncc.dialects.layout import RepackOp
from attncc.dialects.syntax import from_attribute, to_attribute
from attncc.dialects.types import element_bytes, element_of, is_tile, shape_of, tensor
from attncc.passes.analysis.memory import Load, Write, may_overlap
from attncc.passes.base import DeclinedError
from attncc.passes.hardware.plan_memory import SWIZZLE_BYTES
from attncc.passes.rewriting.on_demand import OnDemand
from attncc.passes.roles.route_tiles import is_matmul_operand

Axis = int | None
"""The axis along which a tile is cut, or None for the whole tile."""

_FEWEST_COLUMNS = 16
"""Of a part of a matmul. A narrower operand has no swizzle, which ptxas can get wrong."""


def stand_in_for_part(kernel: tile.KernelOp) -> SSAValue:
    """The number of the part, until each has its own copy of the code."""
    return kernel.parameter(i32, ("part",), "part")


def split_in_parts(kernel: tile.KernelOp, parts: int, min_rows: int, overlapping: Collection[int]) -> None:
    """Cut every matmul's rows, and all that goes with them, or else change nothing and raise `DeclinedError`."""
    writes = [op for op in kernel.walk() if isinstance(op, Write)]
    for load in (op for op in kernel.walk() if isinstance(op, Load)):
        if any(may_overlap(load, write, overlapping) for write in writes):  # parts do not wait for each other
            raise DeclinedError(load, "the kernel also writes the memory that this reads, so rows are not split")
    for attempt in (kernel.clone(), kernel):
        _split(attempt, stand_in_for_part(attempt), parts, min_rows)


def _split(kernel: tile.KernelOp, part: SSAValue, parts: int, min_rows: int) -> None:
    splitter = _Splitter(kernel, part, parts, min_rows)
    for op in list(kernel.walk()):
        if isinstance(op, tile.SyncOp):
            raise DeclinedError(op, "the barrier orders accesses between rows")
        if isinstance(op, Write):
            splitter.split_write(op)
        elif not isinstance(op, Control) and op.results and not any(map(is_tile, op.results)):
            # A scalar must be the same in every part, unless it speaks only of the warp's own rows.
            by_rows = isinstance(op, attn.AnyAboveOp)
            splitter.demand(op, [0 if by_rows and is_tile(operand) else None for operand in op.operands])
    splitter.finish()
    splitter.load_once()


def _operand_axes(op: Operation, axis: int) -> list[Axis] | None:
    """How each operand must be cut to give the result cut along `axis`, or None if it cannot be done."""
    rank = len(shape_of(op.results[0]))
    match op:
        case tile.ElementwiseOp() | tile.BroadcastOp() | tile.LoadOp():
            return [axis if is_tile(x) and shape_of(x)[axis] > 1 else None for x in op.operands]
        case tile.ExpandOp():
            return [axis - (axis > op.axis.value.data)]
        case tile.PermuteOp():
            return [from_attribute(op.order)[axis]]
        case RepackOp() if axis == 0:
            return [1 - op.axis.value.data]
        case tile.ReduceOp():
            return [axis + (axis >= op.axis.value.data)]
        case tile.CombineOp() if op.kind.data == "reduce":
            return [axis + (axis >= op.axis.value.data)] * len(op.operands)
        case tile.CombineOp() if axis != op.axis.value.data:
            return [axis] * len(op.operands)
        case tile.ReshapeOp() if axis == 0 and shape_of(op.source)[0] > 1:
            return [0]
        case tile.PieceOp() | attn.FoldOp() if axis < rank - 1:
            return [axis]
        case tile.DotOp():
            return [None, 0 if op.transpose_b else 1, 1] if axis else [1 if op.transpose_a else 0, None, 0]
        case attn.SoftmaxOp() if axis == 0:
            return [0, None, None, 0]
        case tile.RangeOp() | tile.LoadBoxOp():
            return [None] * len(op.operands)
    return None


def _row_axes(kernel: tile.KernelOp, enough_rows: int) -> dict[SSAValue, int]:
    """For the tiles that are computed from matmuls, the axis along which those are cut."""
    dots = find(kernel, tile.DotOp)
    if all(shape_of(dot.result)[0] < enough_rows for dot in dots):
        raise DeclinedError(dots[0], f"{shape_of(dots[0].result)[0]} rows are too few to split")
    axes: dict[SSAValue, int] = {dot.result: int(shape_of(dot.result)[0] < enough_rows) for dot in dots}
    known = -1
    while known != len(axes):
        known = len(axes)
        for op in kernel.walk():
            for variable in variables_of(op):
                for source in filter(axes.__contains__, variable.sources):
                    axes.update(dict.fromkeys(variable.targets, axes[source]))
            for axis in range(len(shape_of(op.results[0]))) if op.results and op.results[0] not in axes else ():
                cuts = zip(op.operands, _operand_axes(op, axis) or (), strict=False)
                if any(axes.get(x, -1) == cut for x, cut in cuts):
                    axes.update(dict.fromkeys(op.results, axis))
    return axes


def _take_part(dot: Operation) -> None:
    """Part 0 stands in, until each part has its own copy of the code."""
    dot.properties["part"] = to_attribute(0)


class _Splitter(OnDemand[Axis]):
    def __init__(self, kernel: tile.KernelOp, part: SSAValue, parts: int, min_rows: int):
        super().__init__()
        self.kernel, self.part, self.parts, self.min_rows = kernel, part, parts, min_rows
        self.row_axes = _row_axes(kernel, parts * min_rows)
        self.whole = {operand: operand.type for dot in find(kernel, tile.DotOp) for operand in dot.operands}
        """The types of the matmuls' operands, before those that loops carry are cut in place."""
        self.carried: dict[Variable, Axis] = {}

    def _cut(self, value: SSAValue, axis: Axis) -> Attribute:
        if axis is None:
            return value.type
        shape = [size // self.parts if index == axis else size for index, size in enumerate(shape_of(value))]
        return tensor(element_of(value), shape)

    def _start(self, b: Builder, size: int) -> SSAValue:
        return b.mul(self.part, size // self.parts)

    def make(self, value: SSAValue, form: Axis) -> SSAValue:
        if variable := variable_of(value):
            if variable not in self.carried:
                self.carried[variable] = form
                self.demand_variable(variable, self._cut(value, form), form)
            elif self.carried[variable] != form:
                raise DeclinedError(variable.ports[0][0], "a carried tile is used both by rows and as a whole")
            return value
        assert isinstance(value, OpResult)
        op = value.op
        if isinstance(op, tile.DotOp) and form is not None and form == self.row_axes[value]:
            if (size := shape_of(value)[form]) < self.parts * (_FEWEST_COLUMNS if form else self.min_rows):
                raise DeclinedError(op, f"{size} {'columns' if form else 'rows'} are too few to split")
            return self._multiply(op, form)
        axes = [None] * len(op.operands) if form is None else _operand_axes(op, form)
        if axes is None or isinstance(op, tile.AtomicOp | tile.DotOp):
            mixer = next((use.operation for use in value.uses if isinstance(use.operation, tile.ReduceOp)), op)
            raise DeclinedError(mixer, "all the rows of this tile are needed together")
        copy = self.copy(value, [self._cut(result, form) for result in op.results], form, axes)
        if form is not None and isinstance(copy, tile.LoadBoxOp):
            self._cut_box(copy, form)
        if form is not None and isinstance(copy, tile.RangeOp):
            b = Builder.after(copy)
            return b.add(copy.result, self._start(b, shape_of(value)[0]))
        return copy.results[value.index]

    def _can_slice(self, value: SSAValue, axis: Axis) -> bool:
        """Whether a part of a matrix in shared memory can be addressed alone. A cut must not cross the swizzle."""
        size = shape_of(self.whole.get(value, value))[axis or 0] // self.parts
        return axis is None or (size * element_bytes(value) % SWIZZLE_BYTES if axis else size % 8) == 0

    def _multiply(self, dot: tile.DotOp, axis: int) -> SSAValue:
        copy = Builder.after(dot).like(dot, dot.operands, [self._cut(dot.result, axis)])
        for index, (operand, wanted) in enumerate(zip(dot.operands, _operand_axes(dot, axis) or (), strict=True)):
            own = self.row_axes.get(operand, wanted)
            if index == 2 or own == wanted:
                self.demand_operand(copy, index, wanted)
                continue
            if "thread_order" in dot.properties and index == 0:
                raise DeclinedError(dot, "an FP8 operand cannot be handed between consumers")
            if not self._can_slice(operand, own) or not self._can_slice(operand, wanted):
                raise DeclinedError(dot, "the parts of an operand are too narrow to be handed between consumers")
            b = Builder.after_definition(part := self.get(operand, own))
            copy.operands[index] = named(b.value(pipe.AssembleOp, self.whole[operand], part), operand.name_hint)
            if wanted is not None:
                _take_part(copy)
        return copy.result

    def load_once(self) -> None:
        """Where matmuls cut a box in several ways, let each read its part of one whole copy."""
        cuts: dict[SSAValue, list[SSAValue]] = {}
        for (value, axis), copy in self.made.items():
            is_operand = isinstance(value.owner, tile.LoadBoxOp) and all(map(is_matmul_operand, copy.uses))
            if is_operand and self._can_slice(value, axis):
                cuts.setdefault(value, []).append(copy)
        for value, copies in cuts.items():
            for copy in copies if len(copies) > 1 else ():
                for use in list(copy.uses) if copy.type != value.type else ():
                    use.operation.operands[use.index] = self.get(value, None)
                    _take_part(use.operation)

    def _cut_box(self, op: tile.LoadBoxOp | tile.StoreBoxOp, axis: int) -> None:
        box, descriptor = list(shape_of(op.descriptor)), op.descriptor
        dimensions = [len(box) - 1] if axis else [index for index, size in enumerate(box[:-1]) if size > 1]
        if len(dimensions) > 1 or not isinstance(descriptor, BlockArgument) or variable_of(descriptor):
            raise DeclinedError(op, "the rows of this box do not lie along one dimension of one descriptor")
        b, position = Builder.before(op), len(op.operands) - len(box) + dimensions[0]
        op.operands[position] = b.add(op.operands[position], self._start(b, box[dimensions[0]]))
        box[dimensions[0]] //= self.parts
        op.operands[0] = self.kernel.with_box(descriptor, box)

    def split_write(self, op: Write) -> None:
        """Any write can be shared out by position. One that is too small for that is left to the first part."""
        shape = shape_of(op.value)
        axis = self.row_axes.get(op.value, next((i for i, n in enumerate(shape) if n >= self.parts * 8), None))
        if axis is None:
            if op.results and op.results[0].first_use is not None:
                raise DeclinedError(op, "every row needs the result of this atomic")
            b = Builder.after(op)
            b.when(b.map("eq", self.part, 0), lambda inner: inner.insert(op))
        elif isinstance(op, tile.StoreBoxOp):
            self._cut_box(op, axis)
        elif op.results:
            self.made[op.results[0], axis] = op.results[0]
            retype(op.results[0], self._cut(op.results[0], axis))
        self.demand(op, [axis] * len(op.operands))
