import math
from dataclasses import dataclass

from xdsl.ir import Attribute, Operation, OpResult, SSAValue

from attncc.dialects import attn, hw, pipe, tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import Control, find, users, variable_of, variables_of
from attncc.dialects.internals import retype
from attncc.dialects.layout import (
    BlockedLayout,
    ByteMmaLayout,
    ConvertOp,
    Layout,
    LinearLayout,
    MmaLayout,
    OperandLayout,
    RepackOp,
    SliceLayout,
    WideMmaLayout,
    WordLayout,
)
from attncc.dialects.tmem import LANES
from attncc.dialects.types import (
    FutureType,
    Shape,
    element_bytes,
    element_of,
    is_fp8,
    is_integer,
    is_tile,
    shape_of,
    tensor,
    tile_of,
)
from attncc.passes.analysis.slices import has_effect
from attncc.passes.base import KernelPass
from attncc.passes.fp8 import byte_layouts
from attncc.passes.hardware import in_place
from attncc.passes.hardware.plan_memory import SWIZZLE_BYTES
from attncc.passes.hardware.wide_stores import wide_run
from attncc.passes.rewriting.on_demand import OnDemand
from attncc.target import target_named

_WHOLE_ROWS = BlockedLayout.of((1, 1), (32, 1), (4, 1), (1, 0))

_MOST_REPEATED = 24
"""The most ops for each column that cost less than a trip through shared memory."""


@dataclass(frozen=True)
class AssignLayoutsPass(KernelPass):
    """Give every tile in registers a layout, so that emitting is a one-to-one walk.

    Before:  %m = tile.reduce max(%s) : tensor<64xf32>
    After:   %m = tile.reduce max(%s) : tensor<64xf32, #layout.slice<1, #layout.mma<4, 128>>>

    What is computed from a matmul stays in its accumulator's layout, where rows never leave their warp. Index
    arithmetic and loads are repeated in each layout that is wanted. Anything else is converted. So is long arithmetic
    on the columns' indices, of which each thread would otherwise do a quarter or more.

    A tile that is rearranged on its way to shared memory stays where it is, and only the addresses change. One that
    is stored through pointers may be converted first, so that each thread writes 16 bytes at once.

    Tensor memory gives each thread a whole row, if there are enough rows.

    In an accumulator's layout, a thread holds each element of a thin tile in several registers, and Triton would do an
    atomic for each. Such an atomic gets a layout without copies.
    """

    name = "attn-assign-layouts"
    arch: str = "sm90"
    overlapping: tuple[int, ...] = ()

    def run(self, kernel: tile.KernelOp) -> None:
        for role in pipe.roles_of(kernel):
            _Assigner(role, self.overlapping, whole_rows=target_named(self.arch).tensor_columns > 0).assign()


def _blocked(shape: Shape, warps: int, fastest: int, run: int) -> BlockedLayout:
    """A layout in which neighbouring lanes take neighbouring runs along the fastest axis."""
    order = [fastest, *(axis for axis in reversed(range(len(shape))) if axis != fastest)]
    runs = [run if axis == fastest else 1 for axis in range(len(shape))]
    left = [size // length for size, length in zip(shape, runs, strict=True)]
    shares = []
    for count in (32, warps):
        share = [1] * len(shape)
        for axis in order:
            share[axis] = count if axis == order[-1] else min(max(left[axis], 1), count)
            count //= share[axis]
            left[axis] //= share[axis]
        shares.append(share)
    return BlockedLayout.of(runs, *shares, order)


def _for_gathering(op: pipe.PutGatherOp, warps: int) -> BlockedLayout:
    """A line gets only the lanes that copy 128 bytes, so that a thread has few lines to look up."""
    shape, fastest, run = shape_of(op.pointers), op.axis.value.data, op.run.value.data
    lanes = max(SWIZZLE_BYTES // (run * element_bytes(op.channel)), 32 * warps // shape[1 - fastest])
    shape = tuple(min(lanes * run, size) if axis == fastest else size for axis, size in enumerate(shape))
    return _blocked(shape, warps, fastest, run)


def _for_turning(read: pipe.ReadOp, warps: int) -> BlockedLayout | None:
    """The layout of a matrix that only goes to a channel that lies the other way, in which neither has bank conflicts.

    Lanes read neighbouring elements, and each writes 16 bytes. Elements of 16 bits have instructions of their own.
    """
    put = use.operation if (use := read.result.get_unique_use()) else None
    if not isinstance(put, pipe.PutOp) or element_bytes(read.result) == 2:
        return None
    source, target = (pipe.declaration(x).column_major is not None for x in (pipe.channel_of(read.slot), put.channel))
    if source == target:
        return None
    runs = [16 // element_bytes(read.result) if axis == int(source) else 1 for axis in range(2)]
    shape = tuple(max(size // run, 1) for size, run in zip(shape_of(read.result), runs, strict=True))
    spread = _blocked(shape, warps, fastest=int(target), run=1)
    return BlockedLayout.of(runs, spread.lanes, spread.warps, spread.order)


def _with_layout(value: SSAValue, layout: Layout) -> Attribute:
    type_ = tensor(element_of(value), shape_of(value), layout)
    return FutureType(type_) if isinstance(value.type, FutureType) else type_


def _is_long_row(value: SSAValue) -> bool:
    """Whether a vector is stretched down the rows of a matrix, and takes many ops."""
    if not any(isinstance(op, tile.ExpandOp) and shape_of(op.result)[0] == 1 for op in users(value)):
        return False
    vectors = [value]
    for vector in vectors:
        if isinstance(vector.owner, tile.MapOp):
            vectors += [x for x in set(vector.owner.args) if is_tile(x) and x not in vectors]
    return len(shape_of(value)) == 1 and len(vectors) > _MOST_REPEATED


class _Assigner(OnDemand[Layout]):
    def __init__(self, role: pipe.RoleOp, overlapping: tuple[int, ...], whole_rows: bool):
        super().__init__()
        self.overlapping = overlapping
        self.role, self.warps, self.whole_rows = role, role.warps.value.data, whole_rows
        self.in_thread_order = {tile_of(op.a): op for op in reversed(find(role, hw.MmaOp)) if op.thread_order}
        """For each type of left operand, the first matmul that takes it in thread order."""
        self.home: dict[SSAValue, Layout] = {}
        """The layout in which each tile is computed, for those that are computed only once."""

    def _mma(self, columns: int) -> MmaLayout:
        return MmaLayout.of(self.warps, min(max(columns, 8), 256))

    def _accumulator(self, mma: hw.MmaOp) -> Layout:
        """Triton takes the depth of an instruction from this. One on integers has at most 128 columns."""
        columns = shape_of(mma.result)[1]
        cls = {1: ByteMmaLayout, 2: MmaLayout, 4: WideMmaLayout}[element_bytes(mma.a)]
        return cls.of(*self._mma(min(columns, 128) if is_integer(mma.a) else columns).parameters)

    def _default(self, shape: Shape) -> Layout:
        if len(shape) == 2 and self.warps >= 4:
            return _WHOLE_ROWS if self.whole_rows and shape[0] >= LANES else self._mma(shape[1])
        return _blocked(shape or (1,), self.warps, len(shape or (1,)) - 1, 1)

    def _usual(self, value: SSAValue) -> Layout:
        """The layout in which to use a tile, if any would do."""
        home = self.home.get(value)
        return home.parent if isinstance(home, WordLayout) else home or self._default(shape_of(value))

    def _home_of(self, op: Operation, result: OpResult) -> Layout | None:
        """The home of an op's result. It has none if the op can be repeated in any layout."""
        homes = [self.home[x] for x in sorted(op.operands, key=lambda x: -math.prod(shape_of(x))) if x in self.home]
        shape = shape_of(result)
        match op:
            case hw.MmaWaitOp():
                source = op.inputs[result.index]
                if not is_tile(source):
                    return self.home.get(source)
                return self._operand_layout(next(user for user in users(source) if isinstance(user, hw.MmaOp)))
            case hw.MmaOp():
                return self._accumulator(op)
            case RepackOp():
                return self._repacking(op, of_source=False)
            case pipe.ReadOp() if repack := next((x for x in users(result) if isinstance(x, RepackOp)), None):
                return self._repacking(repack, of_source=True)
            case pipe.ReadOp() if len(shape) == 2 and not self.whole_rows and (layout := _for_turning(op, self.warps)):
                return layout
            case tile.MapOp() if (
                op.kind.data == "cast" and homes and (mma := self.in_thread_order.get(tile_of(result)))
            ):
                return self._operand_layout(mma)  # so that the four elements of a register are packed together
            case hw.PinOp() if is_fp8(result):
                return self._usual(op.source)
            case tile.ReshapeOp() | tile.PermuteOp() if homes and (layout := self._in_place(op)):
                return layout
            case pipe.ReadOp() if op.column is not None and shape[0] > 1:
                return self._default(shape)
            case tile.AtomicOp() if len(shape) in (1, 2) and (shape[0] < 16 or shape[-1] < 2):
                return _blocked(shape, self.warps, len(shape) - 1, 1)
            case _ if len(shape) == 2 and (homes or has_effect(op)):
                return self._default(shape)
            case tile.ReduceOp() | tile.CombineOp() if homes and len(shape_of(op.operands[0])) == 2:
                return SliceLayout.of(op.axis, self._default(shape_of(op.operands[0])))
            case tile.FirstRowsOp() | tile.RepeatOp() if homes and len(shape) == 1:
                return homes[0]
            case tile.ElementwiseOp() | tile.LoadOp() | tile.AtomicOp() | hw.PinOp() if homes and len(shape) == 1:
                return homes[0]
        return self._default(shape) if homes or has_effect(op) or _is_long_row(result) else None

    def _in_place(self, op: in_place.Rearrangement) -> Layout | None:
        if self.whole_rows or is_fp8(op.result) or not in_place.goes_to_shared_memory(op):
            return None
        return in_place.rearranged(op, self.home[op.source])

    def _repacking(self, op: RepackOp, of_source: bool) -> Layout:
        if op.axis.value.data == 1 and self._default(shape_of(op.result)) == _WHOLE_ROWS:
            return _WHOLE_ROWS
        return byte_layouts.repacking(op, self.warps, of_source)

    def _operand_layout(self, mma: hw.MmaOp) -> Layout:
        if is_fp8(mma.a):
            return byte_layouts.left_operand(shape_of(mma.a), self.warps, bool(mma.thread_order))
        return self._usual(mma.a) if is_integer(mma.a) else OperandLayout.of(self._accumulator(mma))

    def _find_homes(self, ops: list[Operation]) -> None:
        """Spread homes forward until no more are found, since a loop may bring one round again."""
        known = -1
        while known != len(self.home):
            known = len(self.home)
            for op in ops:
                for variable in variables_of(op):
                    if layout := next(filter(None, map(self.home.get, variable.sources)), None):
                        layout = WordLayout.of(layout) if isinstance(layout, LinearLayout) else layout
                        self.home.update({target: self.home.get(target, layout) for target in variable.targets})
                for result in () if isinstance(op, Control) else op.results:
                    in_registers = is_tile(result) or isinstance(result.type, FutureType)
                    if in_registers and result not in self.home and (layout := self._home_of(op, result)):
                        self.home[result] = layout

    def _wanted(self, op: Operation, result: Layout | None) -> list[Layout]:
        """The layouts in which `op` needs its operands, to give its result in `result`."""
        if isinstance(op, hw.MmaOp):
            in_flight = isinstance(op.accumulator.type, FutureType)
            assert not in_flight or self.home[op.accumulator] == self.home[op.result], "a future cannot be converted"
            return [self._operand_layout(op), self._usual(op.b), self.home[op.result]]
        if isinstance(op, hw.MmaWaitOp):
            return [self.home[output] for output in op.outputs]
        common = self._wanted_by_all(op, result)
        return [common or self._usual(operand) for operand in op.operands]

    def _wanted_by_all(self, op: Operation, result: Layout | None) -> Layout | None:
        match op:
            case RepackOp():
                return self._repacking(op, of_source=True)
            case tile.ReshapeOp() if result == SliceLayout.of(0, _WHOLE_ROWS) and shape_of(op.source)[:-1] == (1,):
                return _WHOLE_ROWS  # each thread has the whole row, and so reads it itself
            case tile.ExpandOp() if result:
                return SliceLayout.of(op.axis, result)
            case tile.ElementwiseOp() | tile.BroadcastOp() | tile.LoadOp() | tile.AtomicOp() | hw.PinOp():
                return result
            case tile.RepeatOp():
                return result
            case pipe.PutGatherOp():
                return _for_gathering(op, self.warps)
            case tile.PieceOp() if len(shape := shape_of(op.source)) != 2 or shape[0] == 1:
                return _blocked(shape, self.warps, len(shape) - 1, shape[-1])
            case tile.StoreOp() if not self.whole_rows and (run := wide_run(op, self.role, self.overlapping)):
                return _blocked(shape_of(op.value), self.warps, *run)
            case tile.StoreOp():
                return self._usual(op.value)
            case attn.AnyAboveOp() if len(shape := shape_of(op.source)) == 1 and not op.together:
                usual = self._usual(op.source)  # a warp must see the rows that it has of a matrix
                return usual if isinstance(usual, SliceLayout) else SliceLayout.of(1, self._default((*shape, 8)))
            case attn.AnyAboveOp():
                return self._usual(op.source)
            case tile.CombineOp() if op.kind.data != "reduce":  # Triton scans only in blocked layouts
                shape, axis = shape_of(op.sources[0]), op.axis.value.data
                run = min(max(math.prod(shape) // (32 * self.warps), 1), shape[axis])
                return _blocked(shape, self.warps, axis, run)
            case tile.CombineOp() | attn.FoldOp():
                return self._default(shape_of(op.operands[0]))
        return None

    def assign(self) -> None:
        ops = list(self.role.walk())
        self._find_homes(ops)
        for op in ops:
            for variable in variables_of(op):
                if layout := self.home.get(variable.value):
                    variable.retype(_with_layout(variable.value, layout))
                    if is_tile(variable.value):
                        self.demand_variable(variable, variable.value.type, layout)
            if isinstance(op, Control) or not (has_effect(op) or (op.results and not is_tile(op.results[0]))):
                continue
            self.demand(op, self._wanted(op, self.home.get(op.results[0]) if op.results else None))
            for result in filter(self.home.__contains__, op.results):
                retype(result, _with_layout(result, self.home[result]))
                self.made[result, self.home[result]] = result
        self.finish()

    def make(self, value: SSAValue, form: Layout) -> SSAValue:
        variable = variable_of(value)
        if variable and value not in self.home:
            self.home.update(dict.fromkeys(variable.targets, form))
            self.demand_variable(variable, _with_layout(value, form), form)
        if (home := self.home.get(value, self._usual(value) if isinstance(form, WordLayout) else form)) != form:
            source = self.get(value, home)
            b = Builder.after_definition(source)
            return named(b.value(ConvertOp, _with_layout(value, form), source), value.name_hint)
        if variable:
            return value
        assert isinstance(value, OpResult)
        types = [_with_layout(result, form) for result in value.op.results]
        return self.copy(value, types, form, self._wanted(value.op, form)).results[value.index]
