"""What generated kernels are given beyond the forward kernel's arguments, and the grids that they run on."""

import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple

from xdsl.dialects.builtin import i32
from xdsl.ir import Attribute, Operation, SSAValue

from attncc.abi import Source
from attncc.dialects import tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.grad import FIRST_BUFFER
from attncc.dialects.syntax import from_attribute, to_attribute
from attncc.dialects.types import Shape

_BUFFERS, _GRID = "grad.buffers", "grad.grid"

ONE: Source = "constant", 1

Kind = Literal[
    # Laid out as the argument `index` is:
    "cotangent",  # the gradient of what was written there
    "output",  # what was written there
    "count",  # how often each element is written. It starts at 0, as the next three do
    "gradient",  # programs add to it
    "high",  # these two are the digits of a gradient whose additions are exact
    "low",
    "own",  # a gradient in the argument's type, of which each element is stored at most once
    # Slots of tiles:
    "record",  # how each program's loops ended in the forward pass
    "tape",  # what the loops carried at each step, for the programs in flight
    "staged",  # what a program works out once for all its steps
    "sums",  # what its steps add up. It starts at 0
    "longest",  # the most steps that the loop `index` takes. It starts at 0
    "unit",  # the weight of a low digit
    # Integers:
    "grid",  # the size of the forward grid along the axis `index`
    "first",  # where the programs in flight start along that axis
    "in_flight",  # the most that there are of them
    "steps",  # at least the `longest` of the loop `index`
]


class Buffer(NamedTuple):
    kind: Kind
    index: int = 0  # pyright: ignore[reportIncompatibleMethodOverride]
    dtype: str = ""
    """Of the argument, or of a slot."""
    shape: Shape = ()
    """Of a slot."""
    sizes: tuple[Source, ...] = ()
    """The number of slots is their product. For an `own` gradient: how much of each dimension is surely stored.
    For `steps`: its value, if the host can work that out."""


def module_of(op: Operation) -> Operation:
    module = op.get_toplevel_object()
    assert isinstance(module, Operation)
    return module


class Buffers:
    """The table of a module's buffers. They are numbered as arguments, after those of the forward kernel."""

    def __init__(self, op: Operation):
        self.module = module_of(op)
        if FIRST_BUFFER not in self.module.attributes:
            kernels = [op for op in self.module.regions[0].ops if isinstance(op, tile.KernelOp)]
            numbers = [kernel.source(x)[1] for kernel in kernels for x in kernel.body.block.args]
            self.module.attributes.update({FIRST_BUFFER: to_attribute(max(numbers) + 1), _BUFFERS: to_attribute([])})
        self.first: int = from_attribute(self.module.attributes[FIRST_BUFFER])

    @property
    def all(self) -> list[Buffer]:
        return [Buffer(*fields) for fields in from_attribute(self.module.attributes[_BUFFERS])]

    def __getitem__(self, number: int) -> Buffer:
        return self.all[number - self.first]

    def kind_of(self, number: int) -> Kind | None:
        return self[number].kind if number >= self.first else None

    def number(self, buffer: Buffer) -> int:
        """The buffer is added, or else takes the place of the one with its kind and index."""
        table = {known[:2]: known for known in self.all} | {buffer[:2]: buffer}
        self.module.attributes[_BUFFERS] = to_attribute(list(table.values()))
        return self.first + list(table).index(buffer[:2])

    def add(self, kind: Kind, dtype: str, shape: Shape, sizes: Sequence[Source]) -> int:
        """A new buffer of slots."""
        return self.number(Buffer(kind, sum(known.kind == kind for known in self.all), dtype, shape, tuple(sizes)))

    def source(self, kind: Kind, index: int = 0) -> Source:
        known = [buffer for buffer in self.all if buffer[:2] == (kind, index)]
        return "arg", self.number(known[0] if known else Buffer(kind, index))

    def has(self, kind: Kind) -> bool:
        return any(buffer.kind == kind for buffer in self.all)

    def used_by(self, kernel: tile.KernelOp) -> list[Buffer]:
        sources = map(kernel.source, kernel.body.block.args)
        return [self[x[1]] for x in sources if x[0] in ("arg", "base", "describe") and x[1] >= self.first]


def parameter(kernel: tile.KernelOp, kind: Kind, index: int = 0, type_: Attribute = i32) -> SSAValue:
    return kernel.parameter(type_, Buffers(kernel).source(kind, index), f"{kind}{index}_", 1 if type_ == i32 else 16)


def product(sizes: Sequence[Source]) -> Source:
    return functools.reduce(lambda a, b: ("mul", a, b), sizes)


def grid_of(kernel: tile.KernelOp) -> tuple[Source, ...]:
    """The grid that a kernel runs on. It is the forward kernel's until a pass changes it."""
    if _GRID in kernel.attributes:
        return from_attribute(kernel.attributes[_GRID])
    return tuple(Buffers(kernel).source("grid", axis) for axis in range(3))


def set_grid(kernel: tile.KernelOp, axis: int, size: Source) -> None:
    kernel.attributes[_GRID] = to_attribute([size if i == axis else old for i, old in enumerate(grid_of(kernel))])


def size_along(b: Builder, kernel: tile.KernelOp, axis: int) -> SSAValue:
    """Of the kernel's grid as it is now. The value stays that, whatever a later pass makes of the grid."""

    def build(source: Source) -> SSAValue:
        if source[0] in ("arg", "size", "stride"):
            return kernel.parameter(i32, source, f"grid{axis}_")
        return b.constant(source[1]) if source[0] == "constant" else b.map(source[0], *map(build, source[1:]))

    return build(grid_of(kernel)[axis])


def program_number(kernel: tile.KernelOp) -> SSAValue:
    """The program's place in the grid, with axis 0 counting fastest."""
    b = Builder.at_start(kernel.body.block)
    x, y, z = (
        b.constant(0) if size == ONE else b.value(tile.ProgramIdOp, i32, axis=axis)
        for axis, size in enumerate(grid_of(kernel))
    )
    return named(b.add(b.mul(b.add(b.mul(z, size_along(b, kernel, 1)), y), size_along(b, kernel, 0)), x), "program")
