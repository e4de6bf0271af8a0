"""What a mod computes for one score, as a graph of Triton expressions."""

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

Kind = Literal["int1", "int32", "int64", "uint64", "float32", "float64"]
"""The Triton types that mods compute in. An integer has the first that holds its values, whatever its dtype."""


class Bounds(NamedTuple):
    """The least and the greatest value. They are infinite for floats that are not constants."""

    low: Any
    high: Any

    @classmethod
    def around(cls, *values: float) -> "Bounds":
        return cls(min(values), max(values))

    @classmethod
    def signed(cls, bits: int) -> "Bounds":
        """Of the integers that have this many bits beside the sign."""
        return cls(-(2**bits), 2**bits - 1)

    def within(self, other: "Bounds") -> bool:
        return other.low <= self.low and self.high <= other.high


RANGES: dict[Kind, Bounds] = {
    "int1": Bounds(0, 1),
    "int32": Bounds.signed(31),
    "int64": Bounds.signed(63),
    "uint64": Bounds(0, 2**64 - 1),
    "float32": Bounds(-math.inf, math.inf),
    "float64": Bounds(-math.inf, math.inf),
}


class AtenCall(NamedTuple):
    """An ATen op on floats."""

    name: str
    args: tuple["Node", ...]


class Element(NamedTuple):
    """An element of a captured tensor."""

    tensor: int
    indices: tuple["Node", ...]
    inside: "Node"
    """Whether the indices are in range."""
    offset: "Node"
    """Where it would be in a contiguous tensor, or -1 if it is out of range."""

    @property
    def inputs(self) -> frozenset[str]:
        return frozenset().union(*(index.inputs for index in self.indices))


replayed_line: ContextVar[str | None] = ContextVar("replayed_line", default=None)
"""The line of a tape that new nodes stand for."""


@dataclass(frozen=True, eq=False)
class Node:
    template: str
    """Triton, with `{0}`, `{1}`, ... for the arguments."""
    args: tuple["Node", ...]
    kind: Kind
    bounds: Bounds
    number: float | None = None
    inputs: frozenset[str] = frozenset()
    """The mod's arguments that it depends on."""
    reads: frozenset[Element] = frozenset()
    """The loads behind it."""
    origin: AtenCall | Element | None = None
    """What it stands for, which gives its derivative."""
    line: str | None = field(default_factory=replayed_line.get)
    """The line of the tape that made it, which leads back to the user's."""

    @property
    def is_float(self) -> bool:
        return self.kind in ("float32", "float64")

    @property
    def natural(self) -> bool:
        """Never negative, so that Triton's division, which truncates, rounds down as PyTorch's does."""
        return self.bounds.low >= 0


Operand = Node | float


def kind_for(*bounds: Bounds) -> Kind:
    """The narrowest integers that hold all of these. If none do, the arithmetic wraps in 64 bits, as PyTorch's does."""
    holding = (kind for kind in ("int32", "int64", "uint64") if all(x.within(RANGES[kind]) for x in bounds))
    return next(holding, "int64")  # pyright: ignore[reportReturnType]


def leaf(text: str, kind: Kind, bounds: Bounds | None = None) -> Node:
    """What the helper is given."""
    return Node(text, (), kind, bounds or RANGES[kind])


def argument(name: str, kind: Kind, bounds: Bounds | None = None) -> Node:
    """One of the mod's own arguments."""
    return replace(leaf(name, kind, bounds), inputs=frozenset([name]))


def constant(number: float, kind: Kind) -> Node:
    number = float(number) if kind.startswith("float") else int(bool(number) if kind == "int1" else number)
    bounds = Bounds(number, number)
    if kind.startswith(("int", "uint")) and not bounds.within(RANGES[kind]):
        kind = kind_for(bounds)
    text = repr(number) if math.isfinite(number) else f'float("{number}")'
    return Node(f"tl.full((), {text}, tl.{kind})", (), kind, bounds, number)


def apply(template: str, *operands: Operand, kind: Kind | None = None, bounds: Bounds | None = None) -> Node:
    """Numbers, and by default the result, take the type of the last node."""
    usual: Kind = next(x.kind for x in reversed(operands) if isinstance(x, Node))
    args = tuple(x if isinstance(x, Node) else constant(x, usual) for x in operands)
    inputs, reads = (frozenset().union(*(getattr(x, name) for x in args)) for name in ("inputs", "reads"))
    return Node(template, args, kind or usual, bounds or RANGES[kind or usual], None, inputs, reads)


def arithmetic(template: str, *operands: Node, bounds: Callable[..., Bounds]) -> Node:
    """An op on floats of one kind, or on integers, which are widened as far as the result needs.

    `bounds` gives those of an integer result, from the operands'.
    """
    if operands[-1].is_float or operands[-1].kind == "int1":
        return apply(template, *operands)
    exact = bounds(*(x.bounds for x in operands))
    kind = kind_for(exact, *(x.bounds for x in operands))
    return apply(template, *(cast(x, kind) for x in operands), bounds=exact if exact.within(RANGES[kind]) else None)


def result_of(name: str, node: Node, *args: Node) -> Node:
    """The same value, known to come from the ATen op of that name."""
    return replace(node, origin=AtenCall(name, args)) if node.is_float else node


def test(template: str, *operands: Operand) -> Node:
    return apply(template, *operands, kind="int1")


def cast(x: Node, kind: Kind) -> Node:
    if x.kind == kind:
        return x
    keeps_bounds = not x.is_float and not kind.startswith("float") and x.bounds.within(RANGES[kind])
    if x.number is not None and (keeps_bounds or kind.startswith("float")):
        return constant(x.number, kind)
    if kind == "int1":
        return test("{0} != 0", x)
    converted = apply(f"{{0}}.to(tl.{kind})", x, kind=kind, bounds=x.bounds if keeps_bounds else None)
    return result_of("convert", converted, x)


def alike(x: Node, y: Node) -> tuple[Node, Node]:
    """Two values of one dtype, in one kind."""
    kind = x.kind if x.kind == y.kind else kind_for(x.bounds, y.bounds)
    return cast(x, kind), cast(y, kind)


def where(condition: Node, x: Node, y: Node) -> Node:
    hull = None if x.is_float else Bounds.around(*x.bounds, *y.bounds)
    return apply("tl.where({0}, {1}, {2})", condition, *((x, y) if x.is_float else alike(x, y)), bounds=hull)


def load(tensor: int, layout: int, indices: Sequence[Node], kind: Kind, bounds: Bounds) -> Node:
    """An element of a captured tensor, whose sizes and then strides are in `layouts`, from position `layout` on.

    Tiles overhang the sequence, so an index may be out of range without any mistake of the user's. It reads 0.
    """
    address, inside = leaf(f"tensors[{tensor}]", "int64"), constant(True, "int1")
    wrapped = list(indices)
    for axis, index in sorted(enumerate(indices), key=lambda item: len(item[1].inputs & {"q_idx", "kv_idx"})):
        size, stride = (f"layouts[{layout + axis + offset}]" for offset in (0, len(indices)))
        if not index.natural:
            wrapped[axis] = index = apply(f"tl.where({{0}} < 0, {{0}} + {size}, {{0}})", index)
            inside = test("{0} & ({1} >= 0)", inside, index)
        inside = test(f"{{0}} & ({{1}} < {size})", inside, index)
        address = apply(f"{{0}} + {{1}}.to(tl.int64) * {stride}", address, index)
    offset = constant(0, "int64")
    for axis, index in enumerate(wrapped):
        offset = apply(f"{{0}} * layouts[{layout + axis}] + {{1}}", offset, index, kind="int64")
    value = apply(f"tl.load({{0}}, {{1}}, 0.0).to(tl.{kind})", address, inside, kind=kind, bounds=bounds)
    element = Element(tensor, tuple(indices), inside, where(inside, offset, constant(-1, "int64")))
    return replace(value, reads=value.reads | {element}, origin=element)


def in_order(result: Node, sources: Callable[[Node], Sequence[Node]]) -> list[Node]:
    """The result and all that it comes from, each after its sources."""
    found: dict[Node, None] = {}
    work = [result]
    while work:  # no recursion, since an unrolled sum is as deep as it is long
        if missing := [source for source in sources(work[-1]) if source not in found]:
            work += reversed(missing)
        else:
            found[work.pop()] = None
    return list(found)


def statements(result: Node) -> dict[str, str | None]:
    """The body of a function that returns `result`, with the line of the tape behind each statement."""
    names: dict[Node, str] = {}
    assigned: dict[str, str] = {}
    body: dict[str, str | None] = {}
    for node in in_order(result, lambda node: node.args):
        text = node.template.format(*(names[arg] for arg in node.args))
        names[node] = text if text.isidentifier() else assigned.setdefault(text, f"x{len(assigned)}")
        if text in assigned:
            body.setdefault(f"{names[node]} = {text}", node.line)
    return body | {f"return {names[result]}": result.line}
