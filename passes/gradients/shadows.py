"""The accesses that mirror the forward kernel's, in a buffer that is laid out as one of its arguments is."""

from xdsl.dialects import scf
from xdsl.dialects.builtin import i1, i64
from xdsl.ir import Attribute, BlockArgument, Operation, SSAValue

from attncc.dialects import grad, tile
from attncc.dialects.builder import Builder, Values
from attncc.dialects.control import add_variable, defining_op, variable_of
from attncc.dialects.syntax import source_line
from attncc.dialects.types import (
    DescriptorType,
    PointerType,
    element_bytes,
    element_of,
    numpy_type,
    pointee_of,
    shape_of,
    shaped,
    tensor,
)
from attncc.errors import GradientError
from attncc.passes.analysis.memory import Load, Write, arguments_behind
from attncc.passes.canonical.hoist_descriptors import described_again
from attncc.passes.gradients import slots
from attncc.passes.gradients.buffers import Buffer, Buffers, Kind

Box = tile.LoadBoxOp | tile.StoreBoxOp


def is_address(value: SSAValue) -> bool:
    return isinstance(value.type, DescriptorType) or isinstance(element_of(value), PointerType)


def place_of(access: Load | Write) -> Values:
    """The operands that say where an access goes: all but the values."""
    if isinstance(access, Box):
        return [access.descriptor, *access.coordinates]
    return [access.pointers, *([access.mask] if access.mask else [])]


def base_of(kernel: tile.KernelOp, pointers: SSAValue) -> BlockArgument | None:
    """The one argument that pointers are offsets from."""
    sources = [("arg", number) for number in arguments_behind(pointers)]
    bases = [x for x in kernel.body.block.args if [kernel.source(x)] == sources and x.type == element_of(pointers)]
    return bases[0] if bases else None


def distance(b: Builder, base: SSAValue, pointers: SSAValue) -> SSAValue:
    """In elements."""
    ends = (b.map("bitcast", x, to=i64) for x in (pointers, base))
    return b.map("shr", b.map("sub_wrap", *ends), element_bytes(pointee_of(base)).bit_length() - 1)


def description_of(kernel: tile.KernelOp, op: tile.StoreBoxOp, sized_as: Kind | None = None) -> tile.DescribeOp:
    """A descriptor of a buffer, made again from its tensor and its extents, which may be another buffer's."""
    descriptor = op.descriptor
    if isinstance(descriptor.owner, tile.DescribeOp):
        return descriptor.owner
    assert isinstance(descriptor, BlockArgument)
    number, buffers = kernel.source(descriptor)[1], Buffers(kernel)
    model = buffers.number(buffers[number]._replace(kind=sized_as)) if sized_as else None
    return described_again(Builder.before(op), kernel, descriptor, model)


class Shadows:
    """The buffers of one kind. Their elements are `element`, or else those of the arguments."""

    def __init__(self, kernel: tile.KernelOp, kind: Kind, element: Attribute | None = None):
        self.kernel, self.kind, self.element = kernel, kind, element
        self._made: dict[SSAValue, SSAValue] = {}

    def read(self, b: Builder, access: Load | Write, place: Values | None = None) -> SSAValue:
        """The tile at the place of an access, with zeros where that does not reach."""
        address, *rest = place or place_of(access)
        shadow = self.of(address)
        if isinstance(access, Box):
            return b.value(tile.LoadBoxOp, tensor(element_of(shadow), tile.box_as_matrix(shadow)), shadow, *rest)
        type_ = shaped(pointee_of(shadow), shape_of(shadow))
        mask = rest[0] if rest else b.constant(True, shaped(i1, shape_of(shadow)))
        return b.value(tile.LoadOp, type_, shadow, mask, b.constant(0, type_))

    def add(self, b: Builder, access: Load | Write, value: SSAValue) -> Operation:
        """At the place of a scalar, all the elements of a tile may be added."""
        address, *rest = place_of(access)
        if isinstance(access, Box):
            return b.create(tile.StoreBoxOp, self.of(address), value, *rest, kind="add")
        return slots.combine(b, "add", self.of(address), value, *rest)

    def of(self, address: SSAValue) -> SSAValue:
        """The same place in the buffer. It is computed where the address is."""
        if address not in self._made:
            self._made[address] = self._make(address)
        return self._made[address]

    def _make(self, address: SSAValue) -> SSAValue:
        op, is_descriptor = defining_op(address), isinstance(address.type, DescriptorType)
        element = self.element or (element_of(address) if is_descriptor else pointee_of(address))
        if is_descriptor:
            type_ = DescriptorType(tensor(element, shape_of(address)))
        else:
            type_ = shaped(PointerType(element), shape_of(address))

        if op is self.kernel and isinstance(address, BlockArgument):
            buffers, (how, number, *description) = Buffers(op), self.kernel.source(address)
            if buffers.kind_of(number):  # the shadow of a shadow
                buffer = buffers[number]._replace(kind=self.kind)
            else:
                buffer = Buffer(self.kind, number, numpy_type(address if is_descriptor else pointee_of(address)).name)
            name = f"{self.kind}_of_{address.name_hint or 'argument'}"
            source = (how, buffers.number(buffer), *((*description[:2], "zero") if description else ()))
            return self.kernel.parameter(type_, source, name, self.kernel.divisor(address))
        if isinstance(op, grad.StandInOp):
            return self.of(op.value)
        if isinstance(op, scf.IfOp) and (variable := variable_of(address)):
            sources = [self.of(source) for source in variable.sources]
            twin = add_variable(op, sources[0])
            twin.set_sources(sources)
            return twin.result
        b = Builder.after_definition(address)
        if variable_of(address) and (base := base_of(self.kernel, address)):
            return b.map("offset", self.of(base), distance(b, base, address))
        is_cast = isinstance(op, tile.MapOp) and op.kind.data == "bitcast"
        if is_cast or not isinstance(op, tile.MapOp | tile.RearrangeOp | tile.AssumeOp | tile.DescribeOp):
            way_out = "compute it as an offset from one argument, with that argument's own element type"
            raise GradientError("this address cannot be followed back to its tensor", source_line(op), way_out)
        copy = b.like(op, [self.of(x) if is_address(x) else x for x in op.operands], [type_])
        copy.set_flags(pad_nan=False)
        return copy.results[0]
