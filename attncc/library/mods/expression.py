"""What a mod computes for one score, as a graph of Triton expressions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

Kind = Literal["int1", "int32", "int64", "float32"]
"""The Triton types that mods compute in. Narrower ones are widened, as in compiled FlexAttention."""


def kind_of(dtype: torch.dtype) -> Kind:
    if dtype.is_floating_point:
        return "float32"
    return "int1" if dtype == torch.bool else "int64" if dtype.itemsize == 8 else "int32"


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
    for axis, index in sorted(enumerate(indices), key=lambda item: len(item[1].inputs & {"q_idx", "kv_idx"})):
        size, stride = (f"layouts[{layout + axis + offset}]" for offset in (0, len(indices)))
        if not index.natural:
            index = where(test("{0} < 0", index), apply(f"{{0}} + {size}", index), index)
            inside = test("{0} & ({1} >= 0)", inside, index)
        inside = test(f"{{0}} & ({{1}} < {size})", inside, index)
        address = apply(f"{{0}} + {{1}}.to(tl.int64) * {stride}", address, index)
    value = apply(f"tl.load({{0}}, {{1}}, 0).to(tl.{kind})", address, inside, kind=kind)
    loaded_by = value.loaded_by | {value.inputs}
    return Node(value.template, value.args, kind, value.natural, None, value.inputs, loaded_by)


def statements(result: Node) -> list[str]:
    """The body of a function that returns `result`."""
    names: dict[Node, str] = {}
    assigned: dict[str, str] = {}
    work = [result]
    while work:  # no recursion, since an unrolled sum is as deep as it is long
        node = work[-1]
        if missing := [arg for arg in node.args if arg not in names]:
            work += reversed(missing)
            continue
        text = node.template.format(*(names[arg] for arg in node.args))
        names[work.pop()] = text if text.isidentifier() else assigned.setdefault(text, f"x{len(assigned)}")
    return [*(f"{name} = {text}" for text, name in assigned.items()), f"return {names[result]}"]
