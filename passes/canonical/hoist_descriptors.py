from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import i1, i32, i64
from xdsl.ir import BlockArgument, Operation, SSAValue

from attncc.abi import Source
from attncc.dialects import tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import find, replace, users
from attncc.dialects.functions import WRAPPING
from attncc.dialects.syntax import source_line
from attncc.dialects.types import DescriptorType, PointerType, element_bytes, element_of, shape_of, tensor
from attncc.errors import UnsupportedError
from attncc.passes.analysis.host import on_host
from attncc.passes.analysis.linear import Prover, linear
from attncc.passes.analysis.match import operands
from attncc.passes.base import DeclinedError, KernelPass
from attncc.passes.canonical.tidy import tidy

GRANULE = 16
"""A descriptor's base and strides are multiples of this many bytes."""

_MAX_RANK = 5

_FAR = 2**30
"""A size that no tensor reaches."""

_DIGIT_BITS = 30
"""An offset of 64 bits has 4 bits within a granule, and two digits of this many."""


@dataclass(frozen=True)
class HoistDescriptorsPass(KernelPass):
    """Move descriptors that the kernel makes to the host, so that no program has to write a tensor map.

    Before:  %base = tile.map offset(%k, %head_offset)      After:  (a new parameter %k_desc, of rank 4)
             %d = tile.describe(%base, %n, %w, %w, %one)            %high, %low = (the digits of %head_offset)
             %x = tile.load_box(%d, %row, %zero)                    %x = tile.load_box(%k_desc, %high, %low, %row, ...)

    A base that varies by program becomes two leading dimensions, with strides of 16 GiB and 16 bytes. The copy engine
    computes addresses modulo 2^64, so those reach all of memory, before the argument too. One size may vary as well,
    as a packed sequence's length does: it becomes a fixed size whose end is moved to the sequence's end. Where more
    varies, the accesses go through masked pointers.
    """

    name = "attn-hoist-descriptors"

    def run(self, kernel: tile.KernelOp) -> None:
        for op in find(kernel, tile.DescribeOp):
            accesses = users(op.result)
            if _is_chosen(op):
                way_out = "make the descriptor outside the loop or branch, or where it is used"
                raise UnsupportedError("a loop or a branch chooses between descriptors", source_line(op), way_out)
            with self.unless_declined():
                hoist(kernel, op, accesses)
                self.remark(op, "the descriptor is made on the host")
            for access in users(op.result):
                through_pointers(op, access)


def _is_chosen(op: tile.DescribeOp) -> bool:
    return not all(isinstance(user, tile.LoadBoxOp | tile.StoreBoxOp) for user in users(op.result))


def hoist_if_possible(kernel: tile.KernelOp) -> None:
    """For a kernel that may run unscheduled, and so can do without."""
    if not any(map(_is_chosen, find(kernel, tile.DescribeOp))):
        HoistDescriptorsPass().run(kernel)
        tidy(kernel)


def hoist(kernel: tile.KernelOp, op: tile.DescribeOp, accesses: Sequence[Operation]) -> None:
    """Give the accesses a descriptor that is a parameter, or else change nothing and raise `DeclinedError`."""
    base, offsets = op.base, []
    while step := operands(base, "offset"):
        base = step[0]
        offsets.append(step[1])
    sizes, strides = ([on_host(kernel, value) for value in values] for values in (op.sizes, op.strides))
    box = shape_of(op.result)
    if not isinstance(base, BlockArgument) or base.block is not kernel.body.block:
        raise DeclinedError(op, "the base is no offset from one argument, so pointers are used")
    ragged = [axis for axis, size in enumerate(sizes[:-1]) if size is None]
    added = 2 if ragged or offsets else 0
    if None in (sizes[-1], *strides) or len(ragged) > 1 or len(box) + added > _MAX_RANK:
        raise DeclinedError(op, "the host cannot work out the sizes and strides, so pointers are used")
    ragged_starts = [access.operands[axis - len(box)] for access in accesses for axis in ragged]
    if not all(Prover().never_negative(linear(start)) for start in ragged_starts):
        raise DeclinedError(op, "a size varies by program and a box may start before 0, so pointers are used")

    b, argument, leading = Builder.before(op), kernel.source(base)[1], []
    outer: list[tuple[Source, Source]] = []
    for axis in ragged:
        # Row r is addressed as row `_FAR - length + r`, so that the copy engine's own bounds check stops at the
        # sequence's end. The base moves back by as many rows.
        skipped = b.sub(_FAR, b.map("min", b.map("max", op.sizes[axis], 0), _FAR))
        offsets.append(b.map(WRAPPING["mul"], b.cast(b.sub(0, skipped), i64), b.cast(op.strides[axis], i64)))
        for access in accesses:
            position = len(access.operands) - len(box) + axis
            access.operands[position] = Builder.before(access).add(access.operands[position], skipped)
        sizes[axis] = "constant", _FAR
    if offsets:
        per_granule, total = GRANULE // element_bytes(op.result), b.constant(0, i64)
        for offset in offsets:
            total = b.map(WRAPPING["add"], total, b.cast(offset, i64))
        for stride in (per_granule << _DIGIT_BITS, per_granule):
            outer.append((("constant", 2**_DIGIT_BITS), ("constant", stride)))
            digits = b.map(WRAPPING["cast"], b.map("shru", total, stride.bit_length() - 1), to=i32)
            leading.append(b.map("and", digits, 2**_DIGIT_BITS - 1))
    sizes, strides = zip(*outer, *zip(sizes, strides, strict=True), strict=True)
    source = ("describe", argument, sizes, strides, "nan" if op.pad_nan else "zero")
    type_ = DescriptorType(tensor(element_of(op.result), (1,) * added + box))
    descriptor = kernel.parameter(type_, source, op.result.name_hint)
    for access in accesses:
        first = len(access.operands) - len(box)
        access.operands = [descriptor, *access.operands[1:first], *leading, *access.operands[first:]]


def described_again(
    b: Builder, kernel: tile.KernelOp, descriptor: SSAValue, model: int | None = None
) -> tile.DescribeOp:
    """A parameter's descriptor, made from its tensor and its extents. Those may be the extents of argument `model`."""
    assert isinstance(descriptor, BlockArgument)
    (_, number, *hoisted), axes = kernel.source(descriptor), range(len(shape_of(descriptor)))
    source = ("arg" if hoisted else "base"), number
    base = kernel.parameter(PointerType(element_of(descriptor)), source, descriptor.name_hint, GRANULE)
    model = number if model is None else model
    sizes, strides = hoisted[:2] or ([(field, model, axis) for axis in axes] for field in ("size", "stride"))
    extents = [b.constant(size[1]) if size[0] == "constant" else kernel.parameter(i32, size, "size") for size in sizes]
    extents += [kernel.parameter(i64, stride, "stride") for stride in strides[:-1]]
    return b.create(tile.DescribeOp, base, *extents, b.constant(1, i64), types=[descriptor.type])


def through_pointers(op: tile.DescribeOp, access: Operation) -> None:
    assert isinstance(access, tile.LoadBoxOp | tile.StoreBoxOp)
    b, box, element = Builder.before(access), shape_of(op.result), element_of(op.result)
    per_granule = GRANULE // element_bytes(element)
    spread = [axis for axis, size in enumerate(box[:-1]) if size > 1]
    kept = [*(spread or range(len(box) - 1)[-1:]), len(box) - 1]

    pointers, mask = b.value(tile.AssumeOp, op.base.type, op.base, divisor=GRANULE), b.constant(True, i1)
    for axis, (index, size, stride) in enumerate(zip(access.coordinates, op.sizes, op.strides, strict=True)):
        if axis < len(box) - 1:
            stride = b.value(tile.AssumeOp, stride.type, stride, divisor=per_granule)
        if axis in kept:
            index = b.map(WRAPPING["add"], b.value(tile.RangeOp, tensor(i32, [box[axis]])), index)
            for position, other in enumerate(kept):
                index = index if other == axis else b.expand(index, position)
        pointers = b.map("offset", pointers, b.mul(b.cast(index, i64), b.cast(stride, i64)))
        mask = b.map("and", mask, b.map("and", b.map("ge", index, 0), b.map("lt", index, size)))

    shape, matrix = shape_of(pointers), tile.box_as_matrix(op.result)
    if isinstance(access, tile.LoadBoxOp):
        padding = b.constant(float("nan") if op.pad_nan else 0, tensor(element, shape))
        replace(access, [b.reshape(b.value(tile.LoadOp, padding.type, pointers, mask, padding), matrix)])
        return
    args = (pointers, b.reshape(access.value, shape), mask)
    if access.kind is None:
        b.create(tile.StoreOp, *args)
    else:
        b.value(tile.AtomicOp, args[1].type, *args, kind=access.kind, ordering="relaxed", scope="gpu")
    replace(access, [])
