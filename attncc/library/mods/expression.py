"""What a mod computes for one score, as a graph of Triton expressions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch

Kind = Literal["int1", "int32", "int64", "float32"]
"""The Triton types that mods compute in. Narrower ones are widened, as in compiled FlexAttention."""


def kind_of(dtype: torch.dtype) -> Kind:
    if dtype.is_floating_point:
        return "float32"
    return "int1" if dtype == torch.bool else "int64" if dtype.itemsize == 8 else "int32"


class Call(NamedTuple):
    """An ATen op on floats."""

    name: str
    args: tuple["Node", ...]


class Element(NamedTuple):
    """An element of a captured tensor. Its offset is that in a contiguous tensor, or -1 if it is out of range."""

    tensor: int
    offset: "Node"


@dataclass(frozen=True, eq=False)
class Node:
    template: str
    """Triton, with `{0}`, `{1}`, ... for the arguments."""
    args: tuple["Node", ...]
    kind: Kind
    natural: bool = False
    """Never negative, so that Triton's division, which truncates, rounds down as PyTorch's does."""
    number: float | None = None
    inputs: frozenset[str] = frozenset()
    """The mod's arguments that it depends on."""
    loaded_by: frozenset[frozenset[str]] = frozenset()
    """For each load behind it, the arguments that the address depends on."""
    origin: Call | Element | None = None
    """What it stands for, which gives its derivative."""


Operand = Node | float


def argument(name: str, kind: Kind) -> Node:
    return Node(name, (), kind, natural=kind != "float32", inputs=frozenset([name]))


def constant(number: float, kind: Kind) -> Node:
    number = float(number) if kind == "float32" else int(bool(number) if kind == "int1" else number)
    if kind == "int32" and not -(2**31) <= number < 2**31:
        return constant(number, "int64")
    text = repr(number) if math.isfinite(number) else f'float("{number}")'
    return Node(f"tl.full((), {text}, tl.{kind})", (), kind, natural=number >= 0, number=number)


def apply(template: str, *operands: Operand, kind: Kind | None = None, natural: bool = False) -> Node:
    """Numbers, and by default the result, take the type of the last node."""
    usual: Kind = next(x.kind for x in reversed(operands) if isinstance(x, Node))
    args = tuple(x if isinstance(x, Node) else constant(x, usual) for x in operands)
    inputs, loaded_by = (frozenset().union(*(getattr(x, field) for x in args)) for field in ("inputs", "loaded_by"))
    return Node(template, args, kind or usual, natural or (kind or usual) == "int1", None, inputs, loaded_by)


def result_of(name: str, node: Node, *args: Node) -> Node:
    """The same value, known to come from the ATen op of that name."""
    return replace(node, origin=Call(name, args)) if node.kind == "float32" else node


def test(template: str, *operands: Operand) -> Node:
    return apply(template, *operands, kind="int1")


def cast(x: Operand, kind: Kind) -> Node:
    if not isinstance(x, Node):
        return constant(x, kind)
    if x.kind == kind:
        return x
    if x.number is not None and math.isfinite(x.number):
        return constant(x.number, kind)
    return test("{0} != 0", x) if kind == "int1" else apply(f"{{0}}.to(tl.{kind})", x, kind=kind, natural=x.natural)


def where(condition: Node, x: Node, y: Node) -> Node:
    return apply("tl.where({0}, {1}, {2})", condition, x, y, natural=x.natural and y.natural)


def load(tensor: int, layout: int, indices: Sequence[Node], kind: Kind) -> Node:
    """An element of a captured tensor, whose sizes and then strides are in `layouts`, from position `layout` on.

    Tiles overhang the sequence, so an index may be out of range without any mistake of the user's. It reads 0.
    """
    address, inside = Node(f"tensors[{tensor}]", (), "int64"), constant(True, "int1")
    wrapped = list(indices)
    for axis, index in sorted(enumerate(indices), key=lambda item: len(item[1].inputs & {"q_idx", "kv_idx"})):
        size, stride = (f"layouts[{layout + axis + offset}]" for offset in (0, len(indices)))
        if not index.natural:
            wrapped[axis] = index = where(test("{0} < 0", index), apply(f"{{0}} + {size}", index), index)
            inside = test("{0} & ({1} >= 0)", inside, index)
        inside = test(f"{{0}} & ({{1}} < {size})", inside, index)
        address = apply(f"{{0}} + {{1}}.to(tl.int64) * {stride}", address, index)
    offset = constant(0, "int64")
    for axis, index in enumerate(wrapped):
        offset = apply(f"{{0}} * layouts[{layout + axis}] + {{1}}", offset, index, kind="int64")
    value = apply(f"tl.load({{0}}, {{1}}, 0).to(tl.{kind})", address, inside, kind=kind)
    element = Element(tensor, where(inside, offset, constant(-1, "int64")))
    return replace(value, loaded_by=value.loaded_by | {value.inputs}, origin=element)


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


def statements(result: Node) -> list[str]:
    """The body of a function that returns `result`."""
    names: dict[Node, str] = {}
    assigned: dict[str, str] = {}
    for node in in_order(result, lambda node: node.args):
        text = node.template.format(*(names[arg] for arg in node.args))
        names[node] = text if text.isidentifier() else assigned.setdefault(text, f"x{len(assigned)}")
    return [*(f"{name} = {text}" for text, name in assigned.items()), f"return {names[result]}"]
