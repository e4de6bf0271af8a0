"""The `tile` dialect: what the user wrote. Programs on a grid compute on tiles, and no warp or barrier is named."""

import math
import re
from collections.abc import Sequence
from typing import Self

import numpy as np
from xdsl.dialects.builtin import ArrayAttr, FloatAttr, IntegerAttr, StringAttr, TensorType, UnitAttr, f64, i1, i32, i64
from xdsl.ir import Attribute, BlockArgument, Dialect, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsolatedFromAbove, IsTerminator, MemoryReadEffect, NoTerminator, Pure

from attncc.abi import Source
from attncc.dialects.functions import COMPARISONS, CONVERSIONS, FUNCTIONS, REDUCTIONS, unwrapped
from attncc.dialects.syntax import Op, from_attribute, require, to_attribute
from attncc.dialects.types import (
    DescriptorType,
    PointerType,
    Shape,
    element_of,
    is_integer,
    numpy_type,
    pointee_of,
    shape_of,
    tensor,
)

PAIR = "tile.pair"
"""An attribute of a loop whose one or two steps are independent programs: the grid axis that they halve, or -1."""

LONG_SPAN = "tile.long_span"
"""An attribute of a loop whose end may be further from its start than the type of its index can say."""

SHORT_SUMS = "tile.short_sums"
"""An attribute of an FP8 matmul that limits how many products the tensor cores may add up by themselves."""

COMPARE_EXCHANGE = "compare_exchange"
"""The kind of atomic that writes only where memory holds what is expected."""


def broadcast_shape(shapes: Sequence[Shape]) -> Shape | None:
    """The shape of an elementwise result: scalars and dimensions of size 1 stretch. None if the shapes disagree."""
    tiles = [shape for shape in shapes if shape]
    if len({len(shape) for shape in tiles}) > 1:
        return None
    result = tuple(max(sizes) for sizes in zip(*tiles, strict=True))
    return result if all(n in (1, m) for shape in tiles for n, m in zip(shape, result, strict=True)) else None


Window = tuple[slice, ...]


def window(whole: Shape, part: Shape, index: IntegerAttr | None) -> Window:
    """Where a part lies in a tile that is cut into equal parts along one axis."""
    starts = (
        index.value.data * n if index is not None and n < size else 0 for size, n in zip(whole, part, strict=True)
    )
    return tuple(slice(start, start + n) for start, n in zip(starts, part, strict=True))


def has_part(whole: Shape, part: Shape, index: IntegerAttr | None) -> bool:
    """Whether a tile has a part of that shape and index. With no index, the part is the whole."""
    if index is None or len(whole) != len(part):
        return whole == part
    counts = [size / n for size, n in zip(whole, part, strict=True) if size != n]
    return len(counts) == 1 and counts[0].is_integer() and 0 <= index.value.data < counts[0]


@irdl_op_definition
class KernelOp(Op):
    """A kernel, named by `kind`. Each parameter has a source, and a divisor of its value or address.

    With `cluster`, two CTAs run each program, and the grid has half as many along that axis, rounded up.
    With `residents`, so many CTAs share an SM.
    With `merged`, which is an axis and a count, a program does the work of so many, and the rest have none.
    The kernel is right only for launches at which none of its `limits` is negative.
    """

    name = "tile.kernel"
    kind = prop_def(StringAttr)
    sources = opt_prop_def(ArrayAttr)
    divisors = opt_prop_def(ArrayAttr)
    cluster = opt_prop_def(IntegerAttr)
    residents = opt_prop_def(IntegerAttr)
    merged = opt_prop_def(ArrayAttr)
    limits = opt_prop_def(ArrayAttr)
    body = region_def("single_block")
    traits = traits_def(NoTerminator(), IsolatedFromAbove())

    def verify_(self) -> None:
        count = len(self.body.block.args)
        for given in (self.sources, self.divisors):
            require(given is None or len(given) == count, f"expected an entry for each of {count} parameters")

    def source(self, parameter: BlockArgument) -> Source:
        return ("arg", parameter.index) if self.sources is None else from_attribute(self.sources.data[parameter.index])

    @property
    def limit_sources(self) -> tuple[Source, ...]:
        return () if self.limits is None else from_attribute(self.limits)

    @property
    def ctas_per_sm(self) -> int:
        return 1 if self.residents is None else self.residents.value.data

    def divisor(self, parameter: BlockArgument) -> int:
        return 1 if self.divisors is None else from_attribute(self.divisors.data[parameter.index])

    def _describe(self, entries: Sequence[tuple[Source, int]]) -> None:
        self.sources = ArrayAttr(to_attribute(source) for source, _ in entries)
        self.divisors = ArrayAttr(to_attribute(divisor) for _, divisor in entries)

    def parameter(self, type_: Attribute, source: Source, name: str | None, divisor: int = 1) -> BlockArgument:
        """The parameter with this type and source, added if there is none."""
        block = self.body.block
        for parameter in block.args:
            if parameter.type == type_ and self.source(parameter) == source:
                return parameter
        self._describe([*((self.source(p), self.divisor(p)) for p in block.args), (source, divisor)])
        parameter = block.insert_arg(type_, len(block.args))
        parameter.name_hint = name
        return parameter

    def with_box(self, descriptor: SSAValue, box: Sequence[int]) -> BlockArgument:
        """A descriptor that is a parameter, with another box."""
        assert isinstance(descriptor, BlockArgument)
        type_ = DescriptorType(tensor(element_of(descriptor), box))
        return self.parameter(type_, self.source(descriptor), descriptor.name_hint)

    def drop_unused_parameters(self) -> None:
        block = self.body.block
        if unused := [p for p in block.args if p.first_use is None]:
            self._describe([(self.source(p), self.divisor(p)) for p in block.args if p not in unused])
            for parameter in unused:
                block.erase_arg(parameter)


@irdl_op_definition
class ConstantOp(Op):
    """A scalar. `value` is an i64 or an f64, whatever the type of the result."""

    name = "tile.constant"
    value = prop_def(IntegerAttr | FloatAttr)
    result = result_def()
    traits = traits_def(Pure())

    @property
    def number(self) -> float:
        return self.value.value.data

    def verify_(self) -> None:
        suits = not shape_of(self.result) and is_integer(self.result) == isinstance(self.value, IntegerAttr)
        require(suits, f"{self.number} is no constant of type {self.result.type}")

    def print(self, printer: Printer) -> None:
        narrow = isinstance(self.value, FloatAttr) and self.result.type != f64
        text = re.sub(r"^(-?\d+)e", r"\1.0e", str(np.float32(self.number) if narrow else self.number))
        printer.print_string(f" {text} : ")
        printer.print_attribute(self.result.type)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        sign = -1 if parser.parse_optional_punctuation("-") else 1
        word = parser.parse_optional_keyword("inf") or parser.parse_optional_keyword("nan")
        number = sign * (float(word) if word else parser.parse_number())
        parser.parse_punctuation(":")
        type_ = parser.parse_type()
        if is_integer(type_) and isinstance(number, float):
            parser.raise_error(f"{number} is no constant of type {type_}")
        return cls.of(number, type_)

    @classmethod
    def of(cls, number: float, type_: Attribute) -> Self:
        """The nearest constant that the type can hold."""
        with np.errstate(over="ignore"):
            rounded = np.asarray(number).astype(numpy_type(type_))
        value = to_attribute(int(rounded)) if is_integer(type_) else FloatAttr(float(rounded), f64)
        return cls.create(result_types=[type_], properties={"value": value})


@irdl_op_definition
class AssumeOp(Op):
    """Pass a scalar through, with the promise that it, or the address that it holds, is a multiple of `divisor`."""

    name = "tile.assume"
    divisor = prop_def(IntegerAttr)
    source = operand_def()
    result = result_def()
    traits = traits_def(Pure())


class GridOp(Op):
    axis = prop_def(IntegerAttr)
    result = result_def(i32)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        require(self.axis.value.data in range(3), f"a grid has axes 0 to 2, not {self.axis.value.data}")


@irdl_op_definition
class ProgramIdOp(GridOp):
    name = "tile.program_id"


@irdl_op_definition
class NumProgramsOp(GridOp):
    name = "tile.num_programs"


@irdl_op_definition
class ClaimOp(Op):
    """Take the next of `total` tickets from a counter in global memory. Taking the last one resets it to 0."""

    name = "tile.claim"
    counter = operand_def(PointerType(i32))
    total = operand_def(i32)
    result = result_def(i32)


@irdl_op_definition
class RangeOp(Op):
    """The vector 0, 1, 2, ..."""

    name = "tile.range"
    result = result_def(TensorType.constr(i32))
    traits = traits_def(Pure())

    def verify_(self) -> None:
        require(len(shape_of(self.result)) == 1, f"a range is a vector, not {self.result.type}")


class ElementwiseOp(Op):
    """Scalar operands, and dimensions of size 1, stretch to the shape of the result."""

    kind = prop_def(StringAttr)
    args = var_operand_def()
    result = result_def()
    traits = traits_def(Pure())

    def verify_(self) -> None:
        shapes = [shape_of(arg) for arg in self.args]
        require(broadcast_shape(shapes) == shape_of(self.result), f"shapes {shapes} do not give {self.result.type}")


@irdl_op_definition
class MapOp(ElementwiseOp):
    """Apply one of `FUNCTIONS` to each element."""

    name = "tile.map"

    def verify_(self) -> None:
        kind = self.kind.data
        require(kind in FUNCTIONS, f"unknown function {kind}")
        require(len(self.args) == FUNCTIONS[kind].arity, f"{kind} takes {FUNCTIONS[kind].arity} operands")
        super().verify_()
        given, result = [element_of(arg) for arg in self.args], element_of(self.result)
        if kind in COMPARISONS:
            agree = given[0] == given[1] and result == i1
        elif kind == "select":
            agree = given == [i1, result, result]
        elif kind == "offset":
            agree = isinstance(result, PointerType) and given[0] == result and is_integer(given[1])
        else:
            agree = unwrapped(kind) in CONVERSIONS or set(given) == {result}
        require(agree, f"{kind} of {', '.join(map(str, given))} does not give {result}")


@irdl_op_definition
class LibdeviceOp(ElementwiseOp):
    """Call the libdevice function `kind` on each element."""

    name = "tile.libdevice"


@irdl_op_definition
class AssemblyOp(ElementwiseOp):
    """Run the PTX `kind`, which has no side effects, on `pack` elements at a time."""

    name = "tile.assembly"
    constraints = prop_def(StringAttr)
    pack = prop_def(IntegerAttr)


class RearrangeOp(Op):
    """Moves or repeats elements, and changes none."""

    source = operand_def()
    result = result_def()
    traits = traits_def(Pure())

    def fits(self, source: Shape, result: Shape) -> bool:
        raise NotImplementedError

    def verify_(self) -> None:
        fits = self.fits(shape_of(self.source), shape_of(self.result))
        same = element_of(self.source) == element_of(self.result)
        require(fits and same, f"{self.name} of {self.source.type} does not give {self.result.type}")


@irdl_op_definition
class BroadcastOp(RearrangeOp):
    """Stretch a scalar, or a tile's dimensions of size 1."""

    name = "tile.broadcast"

    def fits(self, source: Shape, result: Shape) -> bool:
        return broadcast_shape([source, result]) == result


@irdl_op_definition
class ExpandOp(RearrangeOp):
    """Insert a dimension of size 1 into a tile."""

    name = "tile.expand"
    axis = prop_def(IntegerAttr)

    def fits(self, source: Shape, result: Shape) -> bool:
        axis = self.axis.value.data
        return bool(source) and result == (*source[:axis], 1, *source[axis:])


@irdl_op_definition
class ReshapeOp(RearrangeOp):
    """The same elements in row-major order. A tile of one element may become a scalar."""

    name = "tile.reshape"

    def fits(self, source: Shape, result: Shape) -> bool:
        return math.prod(source) == math.prod(result)


@irdl_op_definition
class PermuteOp(RearrangeOp):
    name = "tile.permute"
    order = prop_def(ArrayAttr)

    def fits(self, source: Shape, result: Shape) -> bool:
        order = from_attribute(self.order)
        return sorted(order) == list(range(len(source))) and result == tuple(source[axis] for axis in order)


@irdl_op_definition
class PieceOp(RearrangeOp):
    """Cut the last dimension into equal pieces, and take piece `index`."""

    name = "tile.piece"
    index = prop_def(IntegerAttr)

    def fits(self, source: Shape, result: Shape) -> bool:
        return (
            bool(source and result)
            and source[:-1] == result[:-1]
            and 0 <= self.index.value.data < source[-1] // result[-1]
        )


@irdl_op_definition
class RepeatOp(RearrangeOp):
    """Lay copies of a tile end to end, along the one axis on which the result is longer."""

    name = "tile.repeat"

    def fits(self, source: Shape, result: Shape) -> bool:
        return has_part(result, source, IntegerAttr(0, i64))


@irdl_op_definition
class FirstRowsOp(RearrangeOp):
    """Cut the first dimension into equal parts, and take the first."""

    name = "tile.first_rows"

    def fits(self, source: Shape, result: Shape) -> bool:
        return source[1:] == result[1:] and has_part(source, result, IntegerAttr(0, i64))


@irdl_op_definition
class ConcatOp(Op):
    """Lay equal matrices side by side. Their number is a power of 2."""

    name = "tile.concat"
    pieces = var_operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        count, shape = len(self.pieces), shape_of(self.result)
        fits = count.bit_count() == 1 and len(shape) == 2
        fits = fits and all(shape_of(piece) == (shape[0], shape[1] / count) for piece in self.pieces)
        require(fits, f"pieces of shapes {[shape_of(piece) for piece in self.pieces]} do not make {self.result.type}")


@irdl_op_definition
class ReduceOp(Op):
    """Combine the elements along an axis with one of `REDUCTIONS`, in any order."""

    name = "tile.reduce"
    kind = prop_def(StringAttr)
    axis = prop_def(IntegerAttr)
    source = operand_def(TensorType)
    result = result_def()
    traits = traits_def(Pure())

    def verify_(self) -> None:
        require(self.kind.data in REDUCTIONS, f"cannot reduce with {self.kind.data}")
        shape, axis = shape_of(self.source), self.axis.value.data
        fits = axis in range(len(shape)) and shape_of(self.result) == shape[:axis] + shape[axis + 1 :]
        require(fits, f"reducing axis {axis} of {self.source.type} does not give {self.result.type}")


@irdl_op_definition
class CombineOp(Op):
    """Reduce or scan several tiles together along an axis. The region combines two tuples of scalars."""

    name = "tile.combine"
    kind = prop_def(StringAttr)
    axis = prop_def(IntegerAttr)
    sources = var_operand_def(TensorType)
    outputs = var_result_def()
    body = region_def("single_block")
    traits = traits_def(Pure())

    def verify_(self) -> None:
        require(self.kind.data in ("reduce", "scan", "reverse_scan"), f"unknown way to combine: {self.kind.data}")
        elements = tuple(element_of(source) for source in self.sources)
        require(tuple(self.body.block.arg_types) == elements * 2, "the region takes two scalars for each tile")


@irdl_op_definition
class CombinedOp(Op):
    name = "tile.combined"
    values = var_operand_def()
    traits = traits_def(IsTerminator())


class MatmulOp(Op):
    """`a @ b + accumulator`. An operand is a tile or a slot, and is read transposed if its flag is set.

    With `part`, the result is only that one of the equal parts of the product's rows, or of its columns. With
    `halved`, each CTA of a cluster has half of the columns of `b`.
    With `thread_order`, the depth of `b` is in the order of `layout.THREAD_ORDER`, and that of `a` is not.
    """

    a = operand_def()
    b = operand_def()
    accumulator = operand_def()
    transpose_a = opt_prop_def(UnitAttr)
    transpose_b = opt_prop_def(UnitAttr)
    halved = opt_prop_def(UnitAttr)
    part = opt_prop_def(IntegerAttr)
    thread_order = opt_prop_def(UnitAttr)
    result = result_def()

    @property
    def depth(self) -> int:
        return shape_of(self.a)[-2 if self.transpose_a else -1]

    @property
    def depth_axes(self) -> tuple[int, int]:
        """The axes of `a` and of `b`, as they lie, along which the products are added."""
        return int(not self.transpose_a), int(bool(self.transpose_b))

    def windows(self) -> tuple[Window, Window]:
        """What is read of `a` and of `b`, as they lie."""
        *_, rows, columns = shape_of(self.result)
        a, b = (rows, self.depth), (self.depth, columns)
        return (
            window(shape_of(self.a)[-2:], a[::-1] if self.transpose_a else a, self.part),
            window(shape_of(self.b)[-2:], b[::-1] if self.transpose_b else b, self.part),
        )

    def verify_(self) -> None:
        a, b, result = shape_of(self.a), shape_of(self.b), shape_of(self.result)
        a, b = a[::-1] if self.transpose_a else a, b[::-1] if self.transpose_b else b
        b = (*b[:-1], 2 * b[-1]) if self.halved else b
        fits = len(a) >= 2 and a[-1:] == b[-2:-1] and result == shape_of(self.accumulator)
        require(fits and has_part((*a[:-1], b[-1]), result, self.part), f"cannot multiply {a} by {b} into {result}")


class PlannedOp(Op):
    """A matmul, with its place in the plan of its loop while the pipelining passes run.

    A step issues its matmuls by `batch`, from 0. One that is `late` is issued among those of the next step, and one
    that `overhangs` is waited for only once those have been issued. Where the plan is `staggered`, the last consumer
    issues on time what the others issue late.
    """

    batch = opt_prop_def(IntegerAttr)
    late = opt_prop_def(UnitAttr)
    overhangs = opt_prop_def(UnitAttr)
    staggered = opt_prop_def(UnitAttr)

    def forget_plan(self) -> None:
        self.set_flags(batch=False, late=False, overhangs=False, staggered=False)


@irdl_op_definition
class DotOp(MatmulOp, PlannedOp):
    """`chain` is the number of the chain to which `attn-chain-matmuls` has given it.

    Operands of float32 are rounded to tf32, unless it is `precise`.
    """

    name = "tile.dot"
    chain = opt_prop_def(IntegerAttr)
    precise = opt_prop_def(UnitAttr)
    traits = traits_def(Pure())


def _verify_access(pointers: SSAValue, value: SSAValue, mask: SSAValue | None) -> None:
    fits = isinstance(element_of(pointers), PointerType) and pointee_of(pointers) == element_of(value)
    require(fits and shape_of(pointers) == shape_of(value), f"{pointers.type} does not address {value.type}")
    if mask is not None:
        require(element_of(mask) == i1 and shape_of(mask) == shape_of(value), f"{mask.type} cannot mask {value.type}")


@irdl_op_definition
class LoadOp(Op):
    """Read through pointers where the mask holds, and give `other` elsewhere."""

    name = "tile.load"
    pointers = operand_def()
    mask = operand_def()
    other = operand_def()
    result = result_def()
    traits = traits_def(MemoryReadEffect())

    def verify_(self) -> None:
        _verify_access(self.pointers, self.result, self.mask)


@irdl_op_definition
class StoreOp(Op):
    name = "tile.store"
    pointers = operand_def()
    value = operand_def()
    mask = opt_operand_def()

    def verify_(self) -> None:
        _verify_access(self.pointers, self.value, self.mask)


@irdl_op_definition
class AtomicOp(Op):
    """Combine values into memory with `kind`, a function or "exchange", and return what was there.

    `condition` says where. It is a mask, or for `COMPARE_EXCHANGE` what memory must hold, bit for bit.
    """

    name = "tile.atomic"
    kind = prop_def(StringAttr)
    ordering = prop_def(StringAttr)
    scope = prop_def(StringAttr)
    pointers = operand_def()
    value = operand_def()
    condition = opt_operand_def()
    result = result_def()

    @property
    def mask(self) -> SSAValue | None:
        return None if self.kind.data == COMPARE_EXCHANGE else self.condition

    @property
    def expected(self) -> SSAValue | None:
        return self.condition if self.kind.data == COMPARE_EXCHANGE else None

    def verify_(self) -> None:
        _verify_access(self.pointers, self.value, self.mask)
        if self.kind.data == COMPARE_EXCHANGE:
            fits = self.expected is not None and self.expected.type == self.value.type
            require(fits, f"expected a value of type {self.value.type} to compare with")


@irdl_op_definition
class SyncOp(Op):
    """Order the program's earlier accesses to global memory before its later ones."""

    name = "tile.sync"


@irdl_op_definition
class AssertOp(Op):
    """Stop the kernel with the message `kind`, unless the condition holds in every element."""

    name = "tile.assert"
    kind = prop_def(StringAttr)
    condition = operand_def()

    def verify_(self) -> None:
        require(element_of(self.condition) == i1, f"{self.condition.type} is no condition")


@irdl_op_definition
class DescribeOp(Op):
    """Make a descriptor from a base pointer, then its sizes, then its strides in elements."""

    name = "tile.describe"
    base = operand_def(PointerType)
    extents = var_operand_def()
    pad_nan = opt_prop_def(UnitAttr)
    result = result_def(DescriptorType)
    traits = traits_def(Pure())

    @property
    def sizes(self) -> Sequence[SSAValue]:
        return self.extents[: len(self.extents) // 2]

    @property
    def strides(self) -> Sequence[SSAValue]:
        return self.extents[len(self.extents) // 2 :]

    def verify_(self) -> None:
        rank = len(shape_of(self.result))
        require(len(self.extents) == 2 * rank, f"expected {rank} sizes and {rank} strides")


def box_as_matrix(descriptor: SSAValue) -> Shape:
    """A descriptor's box with all dimensions but the last merged, which is how it lies in shared memory."""
    box = shape_of(descriptor)
    return math.prod(box[:-1]), box[-1]


def verify_box(
    descriptor: SSAValue, tile: SSAValue, coordinates: Sequence[SSAValue], part: IntegerAttr | None = None
) -> None:
    rank = len(shape_of(descriptor))
    require(len(coordinates) == rank, f"expected {rank} coordinates, got {len(coordinates)}")
    fits = has_part(shape_of(tile), box_as_matrix(descriptor), part) and element_of(tile) == element_of(descriptor)
    require(fits, f"{tile.type} does not hold a box of {descriptor.type}")


@irdl_op_definition
class LoadBoxOp(Op):
    """Read the box that starts at the coordinates, as a matrix. What lies outside the tensor is padded."""

    name = "tile.load_box"
    descriptor = operand_def(DescriptorType)
    coordinates = var_operand_def(i32)
    result = result_def(TensorType)
    traits = traits_def(MemoryReadEffect())

    def verify_(self) -> None:
        verify_box(self.descriptor, self.result, self.coordinates)


@irdl_op_definition
class StoreBoxOp(Op):
    """Write a box, or combine it into memory with the function `kind`. What lies outside the tensor is dropped.

    One that is `ordered` takes effect after the program's earlier ordered ones.
    """

    name = "tile.store_box"
    kind = opt_prop_def(StringAttr)
    ordered = opt_prop_def(UnitAttr)
    descriptor = operand_def(DescriptorType)
    value = operand_def(TensorType)
    coordinates = var_operand_def(i32)

    def verify_(self) -> None:
        verify_box(self.descriptor, self.value, self.coordinates)


Tile = Dialect(
    "tile",
    [
        *(KernelOp, ConstantOp, AssumeOp, ProgramIdOp, NumProgramsOp, ClaimOp, RangeOp),
        *(MapOp, LibdeviceOp, AssemblyOp),
        *(BroadcastOp, ExpandOp, ReshapeOp, PermuteOp, PieceOp, RepeatOp, FirstRowsOp, ConcatOp),
        *(ReduceOp, CombineOp, CombinedOp, DotOp),
        *(LoadOp, StoreOp, AtomicOp, SyncOp, AssertOp, DescribeOp, LoadBoxOp, StoreBoxOp),
    ],
    [PointerType, DescriptorType],
)
