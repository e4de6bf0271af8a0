"""Choose for each matmul whether the consumers share its rows or its columns, or each computes a copy of it."""

import math
from collections.abc import Mapping

from xdsl.ir import Operation, SSAValue

from attncc.dialects import attn, tile
from attncc.dialects.control import Control, Variable, defining_op, find, variable_fed_by, variable_of
from attncc.dialects.types import element_bytes, is_fp8, is_tile, shape_of, size_in_bytes
from attncc.passes.analysis.axes import COLUMNS, ROWS, UNCUTTABLE_BOX, Axis, box_dimension, operand_axes
from attncc.passes.analysis.match import kind_of, number
from attncc.passes.analysis.memory import Write
from attncc.passes.base import DeclinedError
from attncc.passes.hardware.plan_memory import SWIZZLE_BYTES

SHARE = -1
"""Stands for an axis that has been summed away. Each consumer has its own part's sum, in the whole tile's shape."""

_FEWEST_COLUMNS = 16
"""Of a part of a matmul. A narrower operand has no swizzle, which ptxas can get wrong."""

_FEWEST_HANDED = 32
"""Of the rows or columns of a part that is handed over. For a thinner one, the barriers would outlast the matmul."""

_VECTOR_WORK, _HANDING_OVER = 64, 128
"""Rough costs for one element of a product, and of an operand that is handed over, in multiply-adds."""

_MOST_WORK = 1.25
"""The most by which copies may multiply the work. Beyond that, a second consumer would cost more than it hides."""


class Cuts:
    """All that follows from an axis for each matmul. It is worked out backward from the kernel's effects."""

    def __init__(self, kernel: tile.KernelOp, parts: int, min_rows: int, chosen: Mapping[tile.DotOp, Axis]):
        self.parts, self.min_rows, self.chosen = parts, min_rows, chosen
        self.own: dict[SSAValue, int] = {}
        """For the tiles that are computed from matmuls, the axis along which those leave them cut."""
        for dot, axis in chosen.items():
            self._spread(dot.result, axis)
        self.roots = {op: axes for op in kernel.walk() if (axes := self.root_axes(op))}
        """The ops that every consumer does once, with the axes of their operands."""
        self.needs: dict[tuple[SSAValue, Axis], list[Axis]] = {}
        """Each tile with an axis along which it is computed, and the axes of the operands for that."""
        self.handed: dict[tuple[Operation, Axis, int], int] = {}
        """For the operands of matmuls that the consumers hand each other, the axis along which they compute them."""
        self._trace()

    def _spread(self, start: SSAValue, axis: Axis) -> None:
        work = [] if axis is None else [(start, axis)]
        while work:
            value, axis = work.pop()
            if value in self.own:
                continue
            self.own[value] = axis
            for use in value.uses:
                op = use.operation
                if variable := variable_fed_by(use):
                    work += [(target, axis) for target in variable.targets]
                elif op.results and is_tile(op.results[0]) and not isinstance(op, tile.DotOp):
                    for onward in (*range(len(shape_of(op.results[0]))), SHARE):
                        if (axes := self.axes_for(op, onward)) and axes[use.index] == axis:
                            work += [(result, onward) for result in op.results]
                            break

    def axes_for(self, op: Operation, axis: int) -> list[Axis] | None:
        """As in the table of axes. A share of a sum passes through the ops that are linear in it."""
        if axis != SHARE:
            return operand_axes(op, axis)
        shares = [self.own.get(operand) == SHARE for operand in op.operands]
        if number(op.results[0]) == 0:
            return [None]
        if isinstance(op, tile.ReduceOp) and op.kind.data == "add":
            return [SHARE if shares[0] else op.axis.value.data]
        if isinstance(op, tile.ExpandOp | tile.ReshapeOp) or kind_of(op.results[0]) in ("add", "sub"):
            return [SHARE] * len(op.operands) if all(map(is_tile, op.operands)) else None
        if kind_of(op.results[0]) == "mul" and shares.count(True) == 1:
            return [SHARE if is_share else None for is_share in shares]
        return None

    def root_axes(self, op: Operation) -> list[Axis] | None:
        """The axes of the operands of an op that every consumer does once, or None for any other op."""
        if isinstance(op, tile.AtomicOp) and op.expected is not None:
            raise DeclinedError(op, "this may take or release a lock, which must cover all the rows")
        if isinstance(op, Write):
            axis = self.write_axis(op)
            return [None if axis == SHARE and x is not op.value else axis for x in op.operands]
        if isinstance(op, attn.AnyAboveOp):  # a vote speaks only of the warp's own rows
            return [ROWS] * len(op.operands)
        gives_scalars = op.results and not any(map(is_tile, op.results)) and not isinstance(op, Control)
        return [None] * len(op.operands) if gives_scalars or isinstance(op, tile.AssertOp) else None

    def write_axis(self, op: Write) -> Axis:
        """Any write can be shared out by position, unless it is too small. Shares of a sum are each added whole."""
        axis, is_read = self.own.get(op.value), any(result.first_use for result in op.results)
        adds = not isinstance(op, tile.StoreOp) and op.kind is not None and op.kind.data == "add"
        if axis == SHARE and adds and not is_read:
            return SHARE
        if axis in (None, SHARE):
            axis = next((index for index, size in enumerate(shape_of(op.value)) if size >= self.parts * 8), None)
        if axis is None and is_read:
            raise DeclinedError(op, "every row needs the result of this atomic")
        if axis is not None and isinstance(op, tile.StoreBoxOp) and not self._can_cut_box(op, axis):
            raise DeclinedError(op, UNCUTTABLE_BOX)
        return axis

    def _can_cut_box(self, op: tile.LoadBoxOp | tile.StoreBoxOp, axis: int) -> bool:
        return box_dimension(op, axis, tile.box_as_matrix(op.descriptor)[axis] // self.parts) is not None

    def _trace(self) -> None:
        carried: dict[Variable, Axis] = {}
        work = [wanted for op, axes in self.roots.items() for wanted in zip(op.operands, axes, strict=True)]
        while work:
            value, axis = wanted = work.pop()
            if wanted in self.needs or not is_tile(value):
                continue
            if axis not in (None, SHARE) and shape_of(value)[axis] % self.parts:
                raise DeclinedError(defining_op(value), f"this tile cannot be cut into {self.parts} equal parts")
            if variable := variable_of(value):
                if carried.setdefault(variable, axis) != axis:
                    raise DeclinedError(variable.op, "a carried tile is used both in parts and as a whole")
                sources, self.needs[wanted] = variable.sources, [axis] * len(variable.ports)
            else:
                sources, self.needs[wanted] = defining_op(value).operands, self._needs(defining_op(value), axis)
            work += zip(sources, self.needs[wanted], strict=True)

    def _needs(self, op: Operation, axis: Axis) -> list[Axis]:
        if isinstance(op, tile.AtomicOp):
            axes = self.roots[op] if axis == self.write_axis(op) else None
        else:
            axes = [None] * len(op.operands) if axis is None else self.axes_for(op, axis)
        if isinstance(op, tile.LoadBoxOp) and axis is not None and size_in_bytes(op.result) % (self.parts * 128):
            raise DeclinedError(op, "the parts of this box would not be multiples of 128 bytes")
        if isinstance(op, tile.LoadBoxOp):
            if axis == SHARE or (axis is not None and not self._can_cut_box(op, axis)):
                raise DeclinedError(op, UNCUTTABLE_BOX)
            return [None] * len(op.operands)
        if axes is None:
            raise DeclinedError(op, "this op needs the whole of a tile that would be cut")
        if isinstance(op, tile.DotOp):
            if axis not in self.options(op):
                size, noun = shape_of(op.result)[axis or 0], "columns" if axis else "rows"
                raise DeclinedError(op, f"{size} {noun} are too few to split")
            for index in (index for index in (0, 1) if self._is_handed(op, index, axes[index])):
                axes[index] = self.handed[op, axis, index] = self.own[op.operands[index]]
        return axes

    def options(self, dot: tile.DotOp) -> list[Axis]:
        return _options(dot, self.parts, self.min_rows)

    def _is_handed(self, dot: tile.DotOp, index: int, wanted: Axis) -> bool:
        """Whether an operand is cut in another way than its matmul wants, and can be assembled in shared memory."""
        operand = dot.operands[index]
        if self.own.get(operand) in (None, SHARE, wanted) or (dot.thread_order and index == 0):
            return False
        return any(self._can_assemble(operand, wanted, column_major) for column_major in (False, True))

    def _can_assemble(self, operand: SSAValue, wanted: Axis, column_major: bool) -> bool:
        own = self.own[operand]
        is_thin = shape_of(operand)[own] < self.parts * _FEWEST_HANDED
        if column_major and (is_thin or is_fp8(operand)):  # the tensor cores transpose only 16 bits
            return False
        return all(can_slice(operand, axis, self.parts, column_major) for axis in (own, wanted))

    def is_column_major(self, dot: tile.DotOp, axis: Axis, index: int) -> bool:
        """Whether a handed operand lies transposed, as it must where its parts have too few columns for a swizzle.

        The other matmuls that take it then read the same copy, if they can.
        """
        operand = dot.operands[index]
        cuts = [_cut_of_operand(*use) for use in self.handed if use[0].operands[use[2]] is operand]
        suits_all = all(self._can_assemble(operand, wanted, column_major=False) for wanted in cuts)
        return not suits_all and self._can_assemble(operand, _cut_of_operand(dot, axis, index), column_major=True)

    @property
    def products(self) -> list[tuple[tile.DotOp, Axis]]:
        """Each matmul, with each axis along which it is computed."""
        return [(value.owner, axis) for value, axis in self.needs if isinstance(value.owner, tile.DotOp)]

    @property
    def work(self) -> float:
        """What the matmuls and their vector work cost all the consumers together, over what they would cost one."""
        done = sum(_work(dot) * (self.parts if axis is None else 1) for dot, axis in self.products)
        return done / max(sum(map(_work, {dot for dot, _ in self.products})), 1)

    @property
    def cost(self) -> float:
        """The work, with that of handing operands over."""
        elements = sum(math.prod(shape_of(x)) for x in {dot.operands[index] for dot, _, index in self.handed})
        return self.work + elements * _HANDING_OVER / sum(map(_work, self.chosen))

    @property
    def repeated(self) -> list[tile.DotOp]:
        return [dot for dot, axis in self.products if axis is None or axis != self.chosen[dot]]


def _cut_of_operand(dot: Operation, axis: Axis, index: int) -> Axis:
    return None if axis is None else (operand_axes(dot, axis) or ())[index]


def _work(dot: tile.DotOp) -> int:
    return math.prod(shape_of(dot.result)) * (dot.depth + _VECTOR_WORK)


def _options(dot: tile.DotOp, parts: int, min_rows: int) -> list[Axis]:
    """The ways to share a matmul, with the best first."""
    rows, columns = shape_of(dot.result)
    fits = {ROWS: rows % (parts * min_rows) == 0, COLUMNS: columns % (parts * _FEWEST_COLUMNS) == 0, None: True}
    return [axis for axis in fits if fits[axis]]


def can_slice(matrix: SSAValue, axis: Axis, parts: int, column_major: bool = False) -> bool:
    """Whether a part of a matrix in shared memory can be addressed alone. A cut must not cross the swizzle."""
    if axis is None:
        return True
    is_contiguous = axis == (ROWS if column_major else COLUMNS)
    unit = SWIZZLE_BYTES // element_bytes(matrix) if is_contiguous else 8
    return shape_of(matrix)[axis] % (parts * unit) == 0


def choose_cuts(kernel: tile.KernelOp, parts: int, min_rows: int) -> Cuts:
    """Start from each matmul's best way, and from columns for all. Change one at a time while that costs less."""
    options = {dot: _options(dot, parts, min_rows) for dot in find(kernel, tile.DotOp)}
    untried = [
        {dot: COLUMNS if COLUMNS in axes else axes[0] for dot, axes in options.items()},
        {dot: axes[0] for dot, axes in options.items()},
    ]
    best, objections, tried = None, list[DeclinedError](), list[Mapping[tile.DotOp, Axis]]()
    while untried and not (best and best.cost == 1):
        if (chosen := untried.pop()) in tried:
            continue
        tried.append(chosen)
        try:
            cuts = Cuts(kernel, parts, min_rows, chosen)
            if cuts.work > _MOST_WORK:
                raise DeclinedError(cuts.repeated[0], _too_much_work(cuts))
        except DeclinedError as error:
            objections.append(error)
            continue
        if best is None or cuts.cost < best.cost:
            best = cuts
            untried += [chosen | {dot: axis} for dot, axes in options.items() for axis in axes]
    if best is None:
        raise objections[0]
    return best


def _too_much_work(cuts: Cuts) -> str:
    rows = shape_of(cuts.repeated[0].result)[ROWS]
    is_short = ROWS not in cuts.options(cuts.repeated[0])
    cause = f"{rows} rows are too few to split" if is_short else "all the rows of this product are needed together"
    return f"{cause}, and to repeat it in each consumer would add {cuts.work - 1:.0%} to the work"
