from dataclasses import dataclass
from typing import NamedTuple

from xdsl.dialects.builtin import i1, i32
from xdsl.ir import BlockArgument, SSAValue

from attncc.abi import Source
from attncc.dialects import tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import erase, find, replace
from attncc.dialects.syntax import to_attribute
from attncc.dialects.types import DescriptorType, element_bytes, element_of, is_float, shape_of, size_in_bytes, tensor
from attncc.passes.addresses.corners import Bound, corner_of
from attncc.passes.addresses.slopes import LARGEST, RISING, HostInteger, Slopes, UnevenError, first_element
from attncc.passes.addresses.vectors import as_row, is_awaited_vector, steering_loads, take_from_row
from attncc.passes.analysis.contiguity import is_multiple
from attncc.passes.analysis.linear import Linear, Prover
from attncc.passes.analysis.match import is_matmul_operand, needs_filling, operands
from attncc.passes.analysis.memory import Load, Write, in_loop, may_overlap, may_see_write, runs_once, synchronises
from attncc.passes.base import DeclinedError, KernelPass
from attncc.passes.canonical.hoist_descriptors import GRANULE, hoist

Access = tile.LoadOp | tile.StoreOp

_SIDES = range(8, 257)
"""The lengths that the side of a box can have."""

_ALIGNMENT = 256
"""The copy engine needs a multiple of 128 bytes, also for each of two consumers' halves."""

_FEWEST_STORED_ROWS = 64
"""Fewer come from a matmul whose rows are repeated, and a mask picks them out for less than a box would."""

_FEWEST_BYTES = 2048
"""A smaller tile that no matmul takes is cheaper to move than the barriers around it."""


@dataclass(frozen=True)
class BoxPointersPass(KernelPass):
    """Turn a tile of evenly spaced pointers into a box, so that the copy engine moves it and no thread holds addresses.

    Before:  %at = %k + (%j + range[:, None]) * %stride + range[None, :]
             %x = tile.load(%at, %j + range[:, None] < %n, 0)
    After:   %d = tile.describe(%k + %j * %stride, sizes = [%n - %j, 128], strides = [%stride, 1])
             %x = tile.load_box(%d, 0, 0)

    The descriptor is made on the host, as in `attn-hoist-descriptors`. So the stride must follow from the launch's
    integers, and its range becomes a limit of the kernel's. The mask may cut off the last rows and the last columns.
    Offsets that wrap around between two elements of one tile would be gigabytes apart, and are taken not to.
    A store in a loop may write over an earlier step's, so it is `ordered`.

    Unless `all_tiles`, only the operands of matmuls become boxes, since those take shared memory anyway.
    """

    name = "attn-box-pointers"
    overlapping: tuple[int, ...] = ()
    unbounded: tuple[Source, ...] = ()
    all_tiles: bool = True

    def run(self, kernel: tile.KernelOp) -> None:
        if runs_once(kernel):
            self.remark(kernel, "tiles stay with pointers, since one program would wait for their descriptors", False)
            return
        steering = steering_loads(kernel)
        accesses = [op for op in kernel.walk() if isinstance(op, Access) and op not in steering]
        for access in [access for access in accesses if self._is_worth_it(access, kernel)]:
            with self.unless_declined():
                self._check_order(access, kernel)
                is_vector = len(shape_of(access.pointers)) == 1
                matrix = as_row(access) if isinstance(access, tile.LoadOp) and is_vector else access
                box = _box_of(matrix, kernel, Slopes(kernel, self.unbounded))
                self.remark(access, "the copy engine moves this tile")
                if isinstance(access, tile.LoadOp) and isinstance(matrix, tile.LoadOp) and is_vector:
                    take_from_row(access, matrix)
                _rewrite(matrix, box, kernel)

    def _is_worth_it(self, access: Access, kernel: tile.KernelOp) -> bool:
        value = access.result if isinstance(access, tile.LoadOp) else access.value
        if not all(side in _SIDES for side in shape_of(value)) or size_in_bytes(value) % _ALIGNMENT:
            return False
        if isinstance(access, tile.LoadOp) and is_awaited_vector(access, kernel):
            return True
        if len(shape_of(value)) != 2:
            return False
        if isinstance(access, tile.LoadOp) and any(map(is_matmul_operand, value.uses)):
            return True
        if isinstance(access, tile.StoreOp) and shape_of(value)[0] < _FEWEST_STORED_ROWS:
            return False
        return self.all_tiles and is_float(value) and size_in_bytes(value) >= _FEWEST_BYTES

    def _check_order(self, access: Access, kernel: tile.KernelOp) -> None:
        """The copy engine keeps no order with the threads' own accesses, nor among different stores."""
        if isinstance(access, tile.LoadOp):
            is_ordered = may_see_write(access, kernel, self.overlapping)
        else:
            others = (op for op in kernel.walk() if isinstance(op, Load | Write) and op is not access)
            is_ordered = any(may_overlap(access, other, self.overlapping) for other in others)
            is_ordered |= synchronises(kernel) or bool(find(kernel, tile.AtomicOp))
        if is_ordered:
            raise DeclinedError(access, "this access must keep its order with others, so it stays with pointers")


class _Box(NamedTuple):
    base: SSAValue
    rows: SSAValue
    columns: HostInteger
    stride: HostInteger
    first_column: SSAValue
    is_transposed: bool


def _box_of(access: Access, kernel: tile.KernelOp, slopes: Slopes) -> _Box:
    def declined(reason: str) -> DeclinedError:
        return DeclinedError(access, f"this tile stays with pointers, since {reason}")

    b, pointers, shape = Builder.before(access), access.pointers, shape_of(access.pointers)
    value = access.result if isinstance(access, tile.LoadOp) else access.value
    try:
        origin, steps = first_element(b, pointers), [slopes.along(pointers, axis) for axis in range(2)]
        across = 0 if steps[0] == RISING != steps[1] else 1
        stride = steps[1 - across].within(LARGEST // shape[1 - across]) if shape[0] > 1 else HostInteger.of(shape[1])
    except UnevenError:
        raise declined("its rows are not evenly spaced by integers of the launch") from None
    per_granule = GRANULE // element_bytes(value)
    if steps[across] != RISING or (stride.constant or 0) < 0 or shape[across] < per_granule:
        raise declined("its rows are not contiguous")
    if stride.divisor % per_granule or not is_multiple(origin, per_granule):
        raise declined(f"its rows are not known to start at multiples of {GRANULE} bytes")
    if not _is_offset_from_argument(origin, kernel):
        raise declined("it does not lie at an offset from one argument")
    if across == 0 and not (isinstance(access, tile.LoadOp) and _is_only_multiplied(access)):
        raise declined("it would have to be transposed in registers")
    try:
        corner = corner_of(b, access.mask or b.constant(True, tensor(i1, shape)), slopes)
        first_column, columns = _columns(b, corner.bounds[across], shape[across], per_granule, slopes)
    except UnevenError:
        raise declined("its mask does more than cut off the last rows, and columns past a fixed one") from None
    if isinstance(access, tile.StoreOp) and columns.divisor % per_granule:
        raise declined(f"the copy engine would write on to a multiple of {GRANULE} bytes, past the last column")
    base, rows = b.map("offset", origin, b.sub(0, first_column)), corner.places(b, 1 - across, shape[1 - across])
    return _Box(base, rows, columns, stride, first_column, is_transposed=across == 0)


def _is_offset_from_argument(pointer: SSAValue, kernel: tile.KernelOp) -> bool:
    while step := operands(pointer, "offset"):
        pointer = step[0]
    return isinstance(pointer, BlockArgument) and pointer.block is kernel.body.block


def _is_only_multiplied(load: tile.LoadOp) -> bool:
    return all(map(is_matmul_operand, load.result.uses)) and not needs_filling(load)


def _columns(
    b: Builder, bounds: list[Bound], width: int, per_granule: int, slopes: Slopes
) -> tuple[SSAValue, HostInteger]:
    """Where the box starts in a row, and how long the row is. Only the start may differ between programs."""
    if not bounds:
        return b.constant(0), HostInteger.of(width)
    count = bounds[0].count
    length, start = HostInteger.of(int(count.constant)), Linear({})
    for atom, factor in count.terms.items():
        try:
            length = length.plus(slopes.on_host(atom).times(HostInteger.of(int(factor))))
        except UnevenError:
            start -= Linear({atom: factor})
    first = start.build(b, bounds[0].start)
    if len(bounds) > 1 or not Prover().never_negative(start) or not is_multiple(first, per_granule):
        raise UnevenError
    length = length.within(LARGEST // 2)
    return b.cast(b.map("min", first, LARGEST // 2 // GRANULE * GRANULE + GRANULE), i32), length


def _rewrite(access: Access, box: _Box, kernel: tile.KernelOp) -> None:
    b, value = Builder.before(access), access.result if isinstance(access, tile.LoadOp) else access.value

    def given(integer: HostInteger) -> SSAValue:
        return (
            kernel.parameter(i32, integer.source, "stride")
            if integer.constant is None
            else b.constant(integer.constant)
        )

    type_ = tensor(element_of(value), shape_of(value)[:: -1 if box.is_transposed else 1])
    extents = box.rows, given(box.columns), given(box.stride), b.constant(1)
    described = b.create(tile.DescribeOp, box.base, *extents, types=[DescriptorType(type_)])
    descriptor, corner = named(described.result, f"{value.name_hint or 'tile'}_desc"), (b.constant(0), box.first_column)
    if isinstance(access, tile.LoadOp):
        loaded = named(b.value(tile.LoadBoxOp, type_, descriptor, *corner), value.name_hint)
        boxed, loaded = loaded.owner, b.transpose(loaded) if box.is_transposed else loaded
        replace(access, [b.select(access.mask, loaded, access.other) if needs_filling(access) else loaded])
    else:
        boxed = b.create(tile.StoreBoxOp, descriptor, value, *corner, ordered=in_loop(access))
        erase(access)
    hoist(kernel, described, [boxed])
    not_negative = [box.stride.source] if box.stride.constant is None else []
    if limits := [*kernel.limit_sources, *box.stride.limits, *box.columns.limits, *not_negative]:
        kernel.properties["limits"] = to_attribute(list(dict.fromkeys(limits)))
