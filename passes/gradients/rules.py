"""For each op that computes: the cotangents of its operands, from that of its result."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from xdsl.dialects.builtin import bf16, f32, f64, i32
from xdsl.ir import Attribute, Operation, SSAValue

from attncc.derivatives import ARGUMENTS, PARTIALS, RESULT, Formula, Term
from attncc.dialects import grad, tile
from attncc.dialects.builder import Builder, Operand
from attncc.dialects.control import defined_in
from attncc.dialects.functions import FUNCTIONS
from attncc.dialects.syntax import from_attribute
from attncc.dialects.types import element_of, is_float, is_fp8, is_tile, shape_of
from attncc.passes.analysis.match import either_order, kind_of, number, operands
from attncc.passes.gradients.activity import refuse
from attncc.passes.gradients.cotangents import Cotangent, Scale, loop_around, unreduced, wide

Flows = Iterator[tuple[SSAValue, Cotangent]]
"""Values, each with a term of its cotangent."""

Wanted = Callable[[SSAValue], bool]

_NAMES = {
    **dict.fromkeys(("max", "max_nan", "fmax"), "maximum"),
    **dict.fromkeys(("min", "min_nan", "fmin"), "minimum"),
    **dict.fromkeys(("cast", "cvt", "mov"), "convert"),
    **dict.fromkeys(("fdivide", "fdiv"), "div"),
    **dict.fromkeys(("rcp", "frcp"), "reciprocal"),
    **{name: name[1:] for name in ("fadd", "fsub", "fmul", "dmul", "fsqrt", "frsqrt", "fabs")},
    **{"select": "where", "rem": "fmod", "ex2": "exp2", "lg2": "log2", "powi": "pow"},
}
"""What the table of derivatives calls the functions of `tile.map`, libdevice and PTX."""


def flows(b: Builder, op: Operation, cotangent: Cotangent, wanted: Wanted) -> Flows:
    """The terms that an op with one result gives to those of its operands that are `wanted`."""
    match op:
        case grad.StandInOp():
            yield from ((original, cotangent) for original in op.operands[1:])
        case tile.ElementwiseOp():
            for value, term in _logistic(b, op, cotangent) or _elementwise(b, op, cotangent, wanted):
                yield value, term.summed_to(b, shape_of(value))
        case tile.DotOp():
            yield from _matmul(b, op, cotangent, wanted)
        case tile.RearrangeOp() | tile.AssumeOp():
            yield op.source, _rearranged(b, op, cotangent)
        case tile.ReduceOp():
            yield op.source, _reduction(b, op, cotangent if is_tile(op.result) else cotangent.as_scalar(b))
        case tile.CombineOp():
            yield op.sources[0], _scan(b, op, cotangent)
        case _:
            raise refuse(op, f"`{op.name}` has no derivative", "rewrite this line without it")


def _name_in_table(op: tile.ElementwiseOp) -> str:
    name = op.kind.data
    if isinstance(op, tile.AssemblyOp):
        operands_ = r",\s*".join(rf"\${index}" for index in range(len(op.args) + 1))
        instruction = re.fullmatch(rf"\s*(\w+)[\w.]*\s+{operands_}\s*;\s*", name)
        name = instruction[1] if instruction else name
    name = name.removeprefix("__nv_").removeprefix("fast_").removesuffix("_rn")
    spellings = [name, name.removesuffix("f")] if isinstance(op, tile.LibdeviceOp) else [name]
    for spelling in spellings:
        if len(PARTIALS.get(known := _NAMES.get(spelling, spelling), ())) == len(op.args):
            return known
    way_out = "write it with the functions of triton.language"
    raise refuse(op, f"`{op.kind.data.strip()}` has no derivative", way_out)


def _elementwise(b: Builder, op: tile.ElementwiseOp, cotangent: Cotangent, wanted: Wanted) -> Flows:
    variables = dict(zip((RESULT, *ARGUMENTS), (op.result, *op.args), strict=False))
    element = wide(op.result)

    def build(term: Term) -> SSAValue:
        if not isinstance(term, Formula):
            return b.constant(term, element)
        if not term.operands:
            value = variables[term]
            return b.cast(value, element) if is_float(value) or element_of(value) == i32 else value
        args = list(map(build, term.operands))
        if term.name == "not":
            return b.negate(args[0])
        if term.name in FUNCTIONS:
            return b.map(term.name, *args)
        args = [b.broadcast(arg, shape_of(op.result)) for arg in args]
        return b.value(tile.LibdeviceOp, args[0].type, *args, kind=f"__nv_{term.name}{'' if element == f64 else 'f'}")

    def multiply(product: Cotangent, term: Term) -> Cotangent:
        """Factor by factor, so that the thin ones are kept apart."""
        if isinstance(term, Formula) and term.name in ("mul", "div"):
            product, second = multiply(product, term.operands[0]), term.operands[1]
            return multiply(product, second) if term.name == "mul" else product.times(b, build(second), divides=True)
        return product.times(b, build(term))

    for arg, partial in zip(op.args, PARTIALS[_name_in_table(op)], strict=True):
        if partial and wanted(arg):
            term = multiply(cotangent, partial.slope)
            term = replace(term, tile=b.cast(term.tile, wide(arg)))
            yield arg, term.where(build(partial.gate)) if partial.gate else term


def _logistic(b: Builder, op: tile.ElementwiseOp, cotangent: Cotangent) -> Sequence[tuple[SSAValue, Cotangent]]:
    """`x / (c + exp(y))` is differentiated in one go. Step by step, an overflow of `exp` would turn into NaN."""
    *numerator, divisor = operands(op.result, "rcp", "div", "div_rn") or [op.result]
    for power, constant in either_order(divisor, "add") if divisor is not op.result else ():
        if (exponent := operands(power, "exp", "exp2")) and (number(constant) or 0) > 0:
            inverse = b.map("div", 1.0, divisor) if numerator else op.result
            by_exponent = cotangent.times(b, op.result).times(b, b.sub(b.mul(inverse, constant), 1.0))
            by_exponent = by_exponent.scaled(Scale(math.log(2) if kind_of(power) == "exp2" else 1))
            return [(exponent[0], by_exponent), *((x, cotangent.times(b, inverse)) for x in numerator)]
    return ()


def _rounded(b: Builder, value: SSAValue, element: Attribute) -> SSAValue:
    """As an operand of a matmul."""
    source = operands(value, "cast")
    return source[0] if source and element_of(source[0]) == element else b.cast(value, element)


def _matmul(b: Builder, op: tile.DotOp, cotangent: Cotangent, wanted: Wanted) -> Flows:
    """A cotangent that serves every step stays as it is, and its factors for each row go to the other operand."""
    yield op.accumulator, cotangent
    loop, element = loop_around(b), bf16 if is_fp8(op.a) else element_of(op.a)
    if cotangent.masks or op.transpose_a or loop is None or defined_in(cotangent.tile, loop):
        cotangent = cotangent.settled(b)
    by_row, scalars = cotangent.scale.split(is_tile)
    given = _rounded(b, cotangent.tile, element)

    def product(x: SSAValue, y: SSAValue, is_transposed: object) -> SSAValue:
        x, y = (b.transpose(y), b.transpose(x)) if is_transposed else (x, y)
        return b.dot(x, y, f64 if element == f64 else f32, precise=bool(op.precise))

    if wanted(op.a):
        right = b.cast(op.b, element)
        by_left = product(given, right if op.transpose_b else b.transpose(right), op.transpose_a)
        yield op.a, Cotangent(by_left, cotangent.scale)
    if wanted(op.b):
        left = b.cast(by_row.apply(b, _rounded(b, op.a, wide(op.a))) if by_row.powers else op.a, element)
        yield op.b, Cotangent(product(left if op.transpose_a else b.transpose(left), given, op.transpose_b), scalars)


def _rearranged(b: Builder, op: tile.RearrangeOp | tile.AssumeOp, cotangent: Cotangent) -> Cotangent:
    shape = shape_of(op.source)
    if isinstance(op, tile.BroadcastOp | tile.AssumeOp):
        return cotangent.summed_to(b, shape)
    if isinstance(op, tile.PermuteOp):
        order = from_attribute(op.order)
        return cotangent.moved(b, lambda x: b.permute(x, sorted(range(len(order)), key=order.__getitem__)))
    if isinstance(op, tile.PieceOp):  # of one column, from `tl.split`
        columns = b.reshape(b.range(shape[-1]), (1,) * (len(shape) - 1) + shape[-1:])
        return cotangent.moved(b, lambda x: b.select(b.map("eq", columns, op.index.value.data), x, 0.0))
    if not is_tile(op.result):
        return cotangent.as_scalar(b).moved(b, lambda x: b.broadcast(x, shape))
    return cotangent.moved(b, lambda x: _reshaped(b, x, shape))


def _reshaped(b: Builder, value: SSAValue, shape: tuple[int, ...]) -> SSAValue:
    """A sum that has only just been expanded is taken as it was."""
    is_expanded = isinstance(value.owner, tile.ExpandOp) and shape_of(value.owner.source) == shape
    return value.owner.source if is_expanded else b.reshape(value, shape)  # pyright: ignore[reportAttributeAccessIssue]


def _reduction(b: Builder, op: tile.ReduceOp, cotangent: Cotangent) -> Cotangent:
    """Equal extremes share the cotangent. A product's slope is the product of the others, which may include a 0."""
    axis, x = op.axis.value.data, b.cast(op.source, wide(op.source))

    def across(kind: str, value: SSAValue) -> SSAValue:
        return unreduced(b, b.reduce(kind, value, axis), axis)

    def count(condition: SSAValue) -> SSAValue:
        return across("add", b.map("castu", condition, to=wide(x)))

    spread = cotangent.moved(b, lambda tile: b.broadcast(unreduced(b, tile, axis), shape_of(x)))
    if op.kind.data == "add":
        return spread
    if op.kind.data == "mul":
        is_zero = b.map("eq", x, 0.0)
        nonzero = b.select(is_zero, b.constant(1, wide(x)), x)
        no_other_zero = b.map("eq", count(is_zero), b.map("castu", is_zero, to=wide(x)))
        return spread.times(b, b.map("div", across("mul", nonzero), nonzero)).where(no_other_zero)
    is_extreme = b.map("eq", op.source, unreduced(b, op.result, axis))
    return spread.times(b, count(is_extreme), divides=True).where(is_extreme)


def _scan(b: Builder, op: tile.CombineOp, cotangent: Cotangent) -> Cotangent:
    *body, last = op.body.block.ops
    is_simple = len(body) == 1 and set(body[0].operands) == set(op.body.block.args) and len(op.sources) == 1
    kind = kind_of(last.operands[0]) if is_simple and op.kind.data != "reduce" else None
    if kind not in ("add", "mul"):
        way_out = "use tl.sum, tl.max or tl.min without indices, tl.cumsum or tl.cumprod"
        raise refuse(op, "a reduction or a scan with this function has no derivative", way_out)
    forward, backward = op.kind.data, "scan" if op.kind.data == "reverse_scan" else "reverse_scan"

    def scan(direction: str, function: str, value: SSAValue) -> SSAValue:
        inner = b.inside(element_of(value), element_of(value))
        inner.create(tile.CombinedOp, inner.map(function, *inner.block.args))
        scanned = b.create(
            tile.CombineOp, value, types=[value.type], blocks=[inner.block], kind=direction, axis=op.axis
        )
        return scanned.results[0]

    if kind == "add":
        return cotangent.moved(b, lambda tile: scan(backward, "add", tile))
    x = b.cast(op.sources[0], wide(op.sources[0]))
    is_zero = b.map("eq", x, 0.0)
    zeros = scan(forward, "add", b.map("castu", is_zero, to=i32))
    is_first_zero, is_early = b.map("and", is_zero, b.map("eq", zeros, 1)), b.map("eq", zeros, 0)
    one: Operand = b.constant(1, wide(x))

    def by_factors(tile: SSAValue) -> SSAValue:
        """Up to the first 0, each product can be divided by a factor. At that 0, the products are taken without it."""
        early, at_zero = (
            scan(backward, "add", b.mul(tile, scan(forward, "mul", factors)))
            for factors in (x, b.select(is_first_zero, one, x))
        )
        return b.select(is_early, b.map("div", early, x), b.select(is_first_zero, at_zero, 0.0))

    return cotangent.moved(b, by_factors)
