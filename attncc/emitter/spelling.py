"""How Gluon spells types, layouts, constants and elementwise functions."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from xdsl.dialects.builtin import bf16, f32, i1, i32
from xdsl.ir import Attribute, SSAValue

from attncc.dialects.functions import COMPARISONS, FUNCTIONS, PACKED
from attncc.dialects.layout import (
    AccumulatorLayout,
    BlockedLayout,
    ByteMmaLayout,
    LinearLayout,
    MmaLayout,
    OperandLayout,
    SliceLayout,
    WideMmaLayout,
    WordLayout,
)
from attncc.dialects.syntax import from_attribute
from attncc.dialects.tile import ConstantOp
from attncc.dialects.types import (
    PointerType,
    Typed,
    e4m3,
    element_bytes,
    element_of,
    is_float,
    is_fp8,
    is_integer,
    layout_of,
    numpy_type,
    shape_of,
    triton_name,
)

_OPERATORS = {
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
    **{"ltu": "<", "leu": "<=", "gtu": ">", "geu": ">="},
    **{"add": "+", "offset": "+", "sub": "-", "mul": "*", "div": "/", "divu": "//", "rem": "%", "remu": "%"},
    **{"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>", "shru": ">>"},
}

_INSTRUCTIONS = {MmaLayout: ("", 16), ByteMmaLayout: ("_BYTES", 32), WideMmaLayout: ("_WIDE", 8)}
"""For each kind of accumulator, the end of its layout's name and the depth of an instruction."""

SWIZZLES = (128, 64, 32)
"""The widths of the swizzles of shared memory, in bytes."""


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
    "popcount": 'gl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [{}], gl.int32, True, 1)',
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
    is_normal = not needs_bits(op) and not 0 < abs(op.number) < 2.0**-126
    return op.result.type in (i1, i32) or (op.result.type == f32 and is_normal)


def needs_bits(op: ConstantOp) -> bool:
    """Triton would drop the sign of a zero, round a bfloat16 to 6 decimals, and refuse an FP8 number."""
    if op.number == 0:
        return math.copysign(1, op.number) < 0
    return op.result.type == bf16 or is_fp8(op.result)


def from_bits(op: ConstantOp, language: str, type_: str) -> str:
    size = element_bytes(op.result)
    bits = int(np.asarray(op.number, numpy_type(op.result)).view(f"u{size}"))
    return f"{language}.full([], {bits:#x}, {language}.uint{8 * size}).to({type_}, bitcast=True)"


def _unsigned(text: str, thing: Typed) -> str:
    if text.startswith("-"):  # a negative literal has no methods
        text = f"gl.to_tensor({text})"
    return text if text.isdigit() or element_of(thing) == i1 else f"{text}.to(gl.u{triton_name(thing)})"


def _to_bytes(text: str, result: Typed) -> str:
    """Four floats to a register. Triton would convert them in pairs, and spend an instruction on joining those."""
    convert = f"cvt.rn.satfinite.{'e4m3' if element_of(result) == e4m3 else 'e5m2'}x2.f32"
    code = f"{{ .reg .b16 a, b; {convert} a, $2, $1; {convert} b, $4, $3; mov.b32 $0, {{a, b}}; }}"
    return f'gl.inline_asm_elementwise("{code}", "=r,f,f,f,f", [{text}], {dtype(result)}, True, 4)'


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
    if (
        kind == "cast"
        and isinstance(layout_of(result), LinearLayout)
        and element_of(types[0]) == f32
        and is_fp8(result)
    ):
        return _to_bytes(args[0], result)
    if kind == "abs" and element_of(result) == f32 and len(shape_of(result)) == 2:
        # LLVM would clear the bit as an integer's, and ptxas then drops the matmuls that gave the tile.
        return f'gl.inline_asm_elementwise("abs.f32 $0, $1;", "=f,f", [{args[0]}], gl.float32, True, 1)'
    if kind in ("cast", "castu"):
        return f"{args[0]}.to({dtype(result)})"
    template = "{} // {}" if kind == "div" and is_integer(result) else _TEMPLATES.get(kind)
    text = template.format(*args) if template else f"gl.{kind}({', '.join(args)})"
    promoted = is_float(result) and element_bytes(result) < 4
    return f"({text}).to({dtype(result)})" if promoted or (unsigned and kind not in COMPARISONS) else text


def register_layout(layout: Attribute, parent: str) -> tuple[str, str]:
    """A name for a layout, and its constructor. `parent` names the layout that it derives from."""
    match layout:
        case AccumulatorLayout():
            columns, (suffix, depth) = layout.columns.value.data, _INSTRUCTIONS[type(layout)]
            return (
                f"MMA{columns}{suffix}",
                f"gl.NVMMADistributedLayout([3, 0], [{layout.warps.value.data}, 1], [16, {columns}, {depth}])",
            )
        case LinearLayout():
            steps = [[list(step) for step in from_attribute(part)] for part in layout.parameters[:3]]
            return "LINEAR", f"gl.DistributedLinearLayout({str(steps)[1:-1]}, [], {list(from_attribute(layout.shape))})"
        case OperandLayout():
            per_register = 1 if isinstance(layout.parent, WideMmaLayout) else 2
            return f"{parent}_LEFT", f"gl.DotOperandLayout(0, {parent}.value, {per_register})"
        case SliceLayout():
            axis = layout.axis.value.data
            return f"{parent}_{'ROWS' if axis else 'COLUMNS'}", f"gl.SliceLayout({axis}, {parent}.value)"
    assert isinstance(layout, BlockedLayout)
    return "BLOCKED", f"gl.BlockedLayout({', '.join(str(list(from_attribute(p))) for p in layout.parameters)})"


def converted(text: str, source: Typed, result: Typed, name: Callable[[Attribute | None], str]) -> str:
    """A tile in another layout. Gluon has no packed type, so a word stands in the first of its four elements."""
    if isinstance(layout_of(source), WordLayout):
        text = f'gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [{text}], {dtype(source)}, True, 4)'
    if isinstance(layout := layout_of(result), WordLayout):
        text = f"gl.convert_layout({text}, {name(layout.parent)})"
        return f'gl.inline_asm_elementwise("mov.b32 $0, $4;", "=r,=r,=r,=r,r", [{text}], gl.int32, True, 4)'
    return f"gl.convert_layout({text}, {name(layout)})"


def repacked(text: str, shape: Sequence[int], axis: int, thread_order: bool) -> str:
    """A matrix of this shape with `axis` moved last, and perhaps put in thread order."""
    rows, depth = shape[1 - axis], shape[axis]
    text += "" if axis else ".permute([1, 0])"
    order = f".reshape({[rows, depth // 16, 2, 4, 2]}).permute([0, 1, 3, 2, 4]).reshape({[rows, depth]})"
    return text + order * thread_order


def shared_layout(tile: SSAValue, column_major: bool = False) -> str:
    """The widest swizzle that the rows allow, which a buffer and the descriptors that fill it must share."""
    shape = shape_of(tile)[::-1] if column_major else shape_of(tile)
    row_bytes, rows = shape[-1] * element_bytes(tile), math.prod(shape[:-1])
    swizzle = next((width for width in SWIZZLES if row_bytes % width == 0 and rows >= 8), 0)
    return f"NVMMASharedLayout({swizzle}, {8 * element_bytes(tile)}, {len(shape)}{', True' if column_major else ''})"
