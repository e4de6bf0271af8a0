"""How Gluon spells types, layouts, constants and elementwise functions."""

import math
from collections.abc import Sequence

from xdsl.dialects.builtin import f32, i1, i32
from xdsl.ir import Attribute, SSAValue

from attncc.dialects.functions import COMPARISONS, FUNCTIONS, PACKED
from attncc.dialects.layout import BlockedLayout, MmaLayout, OperandLayout, SliceLayout
from attncc.dialects.syntax import from_attribute
from attncc.dialects.tile import ConstantOp
from attncc.dialects.types import (
    PointerType,
    Typed,
    element_bytes,
    element_of,
    is_float,
    is_integer,
    shape_of,
    triton_name,
)

_OPERATORS = {
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
    **{"ltu": "<", "leu": "<=", "gtu": ">", "geu": ">="},
    **{"add": "+", "offset": "+", "sub": "-", "mul": "*", "div": "/", "divu": "//", "rem": "%", "remu": "%"},
    **{"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>", "shru": ">>"},
}


def _packed(kind: str) -> str:
    """Pairs of floats go into 64-bit registers, which costs nothing once ptxas has put them side by side."""
    names = "abc"[: FUNCTIONS[kind].arity]
    moves = "".join(f"mov.b64 {name}, {{${2 * i + 2}, ${2 * i + 3}}}; " for i, name in enumerate(names))
    instruction = f"{kind}{'.rn' if kind == 'fma' else ''}.f32x2 d, {', '.join(names)};"
    text = f"{{ .reg .b64 a, b, c, d; {moves}{instruction} mov.b64 {{$0, $1}}, d; }}"
    arguments = f'"{text}", "=f,=f{",f,f" * len(names)}"'.replace("{", "{{").replace("}", "}}")
    return f"packed({arguments}, ({', '.join('{}' for _ in names)}))"


_TEMPLATES = {
    **{packed: _packed(kind) for kind, packed in PACKED.items()},
    **{kind: f"{{}} {operator} {{}}" for kind, operator in _OPERATORS.items()},
    **dict.fromkeys(("min", "minu"), "gl.minimum({}, {})"),
    **dict.fromkeys(("max", "maxu"), "gl.maximum({}, {})"),
    "mulhi": "gl.umulhi({}, {})",
    "min_nan": "gl.minimum({}, {}, tl.PropagateNan.ALL)",
    "max_nan": "gl.maximum({}, {}, tl.PropagateNan.ALL)",
    "select": "gl.where({}, {}, {})",
    "mul_rn": 'gl.inline_asm_elementwise("mul.rn.f32 $0, $1, $2;", "=f,f,f", [{}, {}], gl.float32, True, 1)',
    "rcp": 'gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [{}], gl.float32, True, 1)',
}
"""Gluon has the other functions under our names."""

TAKE_LITERALS = {*_OPERATORS, "min", "max", "select"}
"""The functions in which a Python number takes the type of the operand beside it."""


def dtype(thing: Typed) -> str:
    element = element_of(thing)
    return (
        f"gl.pointer_type({dtype(element.pointee)})"
        if isinstance(element, PointerType)
        else f"gl.{triton_name(element)}"
    )


def signature_type(thing: Typed) -> str:
    """The short name that Triton's signatures use."""
    element = element_of(thing)
    if isinstance(element, PointerType):
        return f"*{signature_type(element.pointee)}"
    return triton_name(element).replace("bfloat", "bf").replace("float", "fp").replace("int", "i")


def literal(op: ConstantOp) -> str:
    if op.result.type == i1:
        return str(bool(op.number))
    return repr(op.number) if math.isfinite(op.number) else f'float("{op.number}")'


def has_natural_type(op: ConstantOp) -> bool:
    """Whether Triton would give the literal the constant's type."""
    return op.result.type in (i1, i32) or (op.result.type == f32 and not 0 < abs(op.number) < 2.0**-126)


def _unsigned(text: str, thing: Typed) -> str:
    return text if text.isdigit() or element_of(thing) == i1 else f"{text}.to(gl.u{triton_name(thing)})"


def call(kind: str, args: Sequence[str], types: Sequence[Typed], result: Typed) -> str:
    """An elementwise function of operands that are already spelled."""
    if kind == "bitcast":
        return f"{args[0]}.to({dtype(result)}, bitcast=True)"
    unsigned = FUNCTIONS[kind].unsigned
    if unsigned:
        args = [
            _unsigned(arg, type_) if is_integer(type_) else _unsigned(arg, result)
            for arg, type_ in zip(args, types, strict=True)
        ]
    if kind in ("cast", "castu"):
        return f"{args[0]}.to({dtype(result)})"
    template = "{} // {}" if kind == "div" and is_integer(result) else _TEMPLATES.get(kind)
    text = template.format(*args) if template else f"gl.{kind}({', '.join(args)})"
    promoted = is_float(result) and element_bytes(result) < 4
    return f"({text}).to({dtype(result)})" if promoted or (unsigned and kind not in COMPARISONS) else text


def register_layout(layout: Attribute, parent: str) -> tuple[str, str]:
    """A name for a layout, and its constructor. `parent` names the layout that it derives from."""
    match layout:
        case MmaLayout():
            columns = layout.columns.value.data
            return (
                f"MMA{columns}",
                f"gl.NVMMADistributedLayout([3, 0], [{layout.warps.value.data}, 1], [16, {columns}, 16])",
            )
        case OperandLayout():
            return f"{parent}_LEFT", f"gl.DotOperandLayout(0, {parent}.value, 2)"
        case SliceLayout():
            axis = layout.axis.value.data
            return f"{parent}_{'ROWS' if axis else 'COLUMNS'}", f"gl.SliceLayout({axis}, {parent}.value)"
    assert isinstance(layout, BlockedLayout)
    return "BLOCKED", f"gl.BlockedLayout({', '.join(str(list(from_attribute(p))) for p in layout.parameters)})"


def shared_layout(tile: SSAValue, column_major: bool = False) -> str:
    """The widest swizzle that the rows allow, which a buffer and the descriptors that fill it must share."""
    shape = shape_of(tile)[::-1] if column_major else shape_of(tile)
    row_bytes, rows = shape[-1] * element_bytes(tile), math.prod(shape[:-1])
    swizzle = next((width for width in (128, 64, 32) if row_bytes % width == 0 and rows >= 8), 0)
    return f"NVMMASharedLayout({swizzle}, {8 * element_bytes(tile)}, {len(shape)}{', True' if column_major else ''})"
