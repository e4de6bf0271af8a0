"""Local rewrites that bring ops into one canonical form, so that later passes need know only that form.

A rule returns the value that replaces an op's result, or None. It builds nothing unless it returns a value.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from xdsl.dialects.builtin import UnitAttr, f32, i1
from xdsl.ir import Attribute, Operation, SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder, Operand
from attncc.dialects.control import users
from attncc.dialects.functions import COMPARISONS, LOG2_E, REDUCTIONS, evaluate, unwrapped
from attncc.dialects.syntax import from_attribute
from attncc.dialects.types import element_of, is_float, is_tile, layout_of, numpy_type, shape_of
from attncc.passes.analysis.linear import compare, is_index, linear
from attncc.passes.analysis.match import either_order, kind_of, number, operands, unbroadcast

Args = Sequence[SSAValue]
Rule = Callable[[Builder, str, Args, SSAValue], SSAValue | None]


def fold_numbers(kind: str, numbers: Sequence[float], args: Args, result: SSAValue) -> float:
    """The function `kind` of constants that have the element types of `args`."""
    with np.errstate(all="ignore"):
        arrays = [np.asarray(x).astype(numpy_type(arg)) for x, arg in zip(numbers, args, strict=True)]
        value = evaluate(kind, arrays, element_of(result))
    return float(value) if is_float(result) else int(value)


def _constants(b: Builder, kind: str, args: Args, result: SSAValue) -> SSAValue | None:
    numbers = [x for arg in args if (x := number(arg)) is not None]
    if len(numbers) == len(args) and kind not in ("offset", "bitcast"):
        return b.constant(fold_numbers(kind, numbers, args, result), element_of(result))


def _narrowest_shape(b: Builder, kind: str, args: Args, result: SSAValue) -> SSAValue | None:
    """Compute before stretching, not after."""
    if any(isinstance(arg.owner, tile.BroadcastOp) for arg in args):
        return b.map(kind, *map(unbroadcast, args), to=element_of(result))
    expansions = [arg.owner for arg in args if isinstance(arg.owner, tile.ExpandOp)]
    if len({op.axis for op in expansions}) == 1 and len(expansions) == sum(map(is_tile, args)):
        sources = [arg.owner.source if isinstance(arg.owner, tile.ExpandOp) else arg for arg in args]
        return b.expand(b.map(kind, *sources, to=element_of(result)), expansions[0].axis.value.data)


def _cast_first(b: Builder, kind: str, args: Args, result: SSAValue) -> SSAValue | None:
    """Transpose after a cast, where a matmul can do it."""
    if kind == "cast" and isinstance(inner := args[0].owner, tile.PermuteOp):
        return b.permute(b.cast(inner.source, element_of(result)), from_attribute(inner.order))


def _operand_order(b: Builder, kind: str, args: Args, result: SSAValue) -> SSAValue | None:
    """Tiles come before scalars, and scalars before constants."""

    def rank(value: SSAValue) -> int:
        return 0 if is_tile(value) else 1 if number(value) is None else 2

    if unwrapped(kind) in REDUCTIONS and rank(args[0]) > rank(args[1]):
        return b.map(kind, args[1], args[0])


def neutral(kind: str, value: SSAValue) -> float | None:
    """The right operand with which `kind` gives back its left one."""
    kind = unwrapped(kind)
    if kind in ("add", "sub", "or", "xor", "shl", "shr", "shru", "offset"):
        return 0
    if kind in ("mul", "mul_rn", "div", "divu") or (kind == "and" and element_of(value) == i1):
        return 1
    return {"max": -math.inf, "max_nan": -math.inf, "min": math.inf, "min_nan": math.inf}.get(kind)


def _identities(b: Builder, kind: str, args: Args, result: SSAValue) -> SSAValue | None:
    kind, last = unwrapped(kind), number(args[-1])
    if kind in ("cast", "bitcast") and args[0].type == result.type:
        return args[0]
    if len(args) != 2:
        return None
    if args[0] is args[1] and kind == "sub" and is_index(result):
        return b.constant(0, result.type)
    if (last is not None and last == neutral(kind, result)) or (args[0] is args[1] and kind in ("and", "or")):
        return args[0]
    if (last == 0 and kind in ("mul", "and")) or (last == 1 and kind == "or" and element_of(result) == i1):
        return args[1]
    if last == 1 and kind == "remu":
        return b.constant(0, element_of(result))
    if kind == "xor" and last is not None and (inner := operands(args[0], "xor")) and number(inner[1]) == last:
        return inner[0]


def _selects(b: Builder, kind: str, args: Args, result: SSAValue) -> SSAValue | None:
    """Every way to write a mask becomes `select(keep, x, constant)`."""
    if kind == "select":
        keep, x, fill = args
        if number(keep) is not None or x is fill or (is_index(x) and linear(x) == linear(fill)):
            return x if number(keep) else fill
        if number(x) is not None and number(fill) is None and is_tile(fill):
            return b.select(b.negate(keep), fill, x)
        if (inner := operands(x, "select")) and inner[2] is fill and x.has_one_use():
            return b.select(b.map("and", keep, inner[0]), inner[1], fill)
        if (pair := operands(keep, "gt", "ge", "lt", "le")) and is_float(x) and set(pair) == {x, fill}:
            extreme = "max" if (pair[0] is x) == (kind_of(keep) in ("gt", "ge")) else "min"
            # The select passes a NaN in `fill` on. But a reduction to the extreme has already left those out.
            is_reduction = any(isinstance(y.owner, tile.ReduceOp) and y.owner.kind.data == extreme for y in pair)
            if is_reduction or number(fill) is not None:
                return b.map(extreme, x, fill)
    if kind not in ("add", "mul") or not is_float(result):
        return None
    for x, other in either_order(result, "add"):
        choice = operands(other, "select")
        if choice and {number(choice[1]), number(choice[2])} == {0, -math.inf}:
            return b.select(b.negate(choice[0]) if number(choice[1]) else choice[0], x, -math.inf)
    for x, other in either_order(result, "mul"):
        if (flag := operands(other, "castu")) and element_of(flag[0]) == i1:
            return b.select(flag[0], x, 0.0)


def _indices(b: Builder, kind: str, args: Args, result: SSAValue) -> SSAValue | None:
    if not is_index(args[0]):
        return None
    if kind in COMPARISONS and not COMPARISONS[kind].unsigned and (outcome := compare(kind, *args)) is not None:
        return b.constant(outcome, i1)
    if kind in ("min", "max"):
        for first, second in either_order(result, kind):
            if compare("le" if kind == "min" else "ge", first, second):
                return first
    if kind in ("add", "sub") and any(operands(arg, "add", "sub", "mul") for arg in args):
        form = linear(result)
        if not form.terms or (not form.constant and list(form.terms.values()) == [1]):
            return form.build(b, result)
    if kind == "shr" and (bits := number(args[1])) is not None and 0 <= bits < 31:
        form, size = linear(args[0]), 1 << int(bits)
        if all(factor % size == 0 for factor in form.terms.values()):
            return type(form)({a: f // size for a, f in form.terms.items()}, form.constant // size).build(b, result)


def _by_scalar(value: SSAValue, kind: str) -> Args:
    """The operands of a tile that is combined with a scalar for the sake of a single use."""
    pair = operands(value, kind)
    return pair if pair and not is_tile(pair[1]) and value.has_one_use() else ()


def _is_quantised(value: SSAValue, depth: int = 4) -> bool:
    """Whether a value is soon rounded to a whole number, where a change in its last bit could change a bucket."""
    for result in (user.result for user in users(value) if isinstance(user, tile.MapOp)):
        if kind_of(result) in ("floor", "ceil") or (kind_of(result) in ("cast", "castu") and not is_float(result)):
            return True
        if depth and is_float(result) and _is_quantised(result, depth - 1):
            return True
    return False


def _scales(b: Builder, kind: str, args: Args, result: SSAValue) -> SSAValue | None:
    """Gather the scalars around a tile into one multiply-add, and use the exponential that the chip has."""
    if element_of(result) != f32 or not is_tile(result):
        return None
    if kind == "exp":
        return b.map("exp2", b.mul(args[0], LOG2_E))
    if kind not in ("sub", "mul", "div") or _is_quantised(result):
        return None
    if kind == "sub" and number(args[0]) == 0:
        return b.mul(args[1], -1.0)
    if kind == "div" and not is_tile(args[0]):
        total = operands(args[1], "add")  # as in a sigmoid: at least 1, so never subnormal
        if total and kind_of(total[0]) == "exp2" and (number(total[1]) or 0) >= 1:
            return b.mul(b.map("rcp", args[1]), args[0])
    if kind == "div" and is_tile(args[1]) and shape_of(args[1]) != shape_of(result):
        return b.mul(args[0], b.map("div", 1.0, args[1]))
    inner = operands(args[0], "mul") if kind == "mul" and args[0].has_one_use() else ()
    if inner and shape_of(inner[1]) == shape_of(args[1]) != shape_of(result) == shape_of(inner[0]):
        return b.mul(inner[0], b.mul(inner[1], args[1]))  # two factors per row, or per tile
    if len(args) != 2 or is_tile(args[1]):
        return None
    x, scalar = args
    if kind == "div":
        return b.mul(x, b.map("div_rn", 1.0, scalar))
    if kind == "sub":
        return b.add(x, b.mul(scalar, -1.0))
    if kind == "mul" and (total := _by_scalar(x, "add")) and _by_scalar(total[0], "mul"):
        return b.add(b.mul(total[0], scalar), b.mul(total[1], scalar))


def _accumulations(b: Builder, kind: str, args: Args, result: SSAValue) -> SSAValue | None:
    """`x + dot(a, b, 0)` becomes `dot(a, b, x)`, unless that would make the matmul wait for a load."""
    for product, x in either_order(result, "add"):
        dot = product.owner
        if not isinstance(dot, tile.DotOp) or number(dot.accumulator) != 0 or not product.has_one_use():
            continue
        if x.type == result.type and dot.parent is b.block and kind_of(x) != "cast":
            return b.like(dot, [dot.a, dot.b, x]).result


_MAP_RULES: tuple[Rule, ...] = (
    *(_constants, _narrowest_shape, _cast_first, _operand_order, _identities),
    *(_selects, _indices, _scales, _accumulations),
)


def _rearranged(b: Builder, op: tile.RearrangeOp) -> SSAValue | None:
    source, inner, shape = op.source, op.source.owner, shape_of(op.result)
    if source.type == op.result.type and isinstance(op, tile.BroadcastOp | tile.ReshapeOp):
        return source
    if isinstance(inner, tile.BroadcastOp) and (isinstance(op, tile.BroadcastOp) or not is_tile(inner.source)):
        return b.broadcast(inner.source, shape)
    if isinstance(op, tile.ReshapeOp):
        if isinstance(inner, tile.ReshapeOp | tile.ExpandOp):
            return b.reshape(inner.source, shape)
        for axis, size in enumerate(shape):
            if size == 1 and is_tile(source) and shape[:axis] + shape[axis + 1 :] == shape_of(source):
                return b.expand(source, axis)
    if isinstance(op, tile.PermuteOp):
        order = from_attribute(op.order)
        if order == tuple(sorted(order)):
            return source
        if isinstance(inner, tile.PermuteOp):
            return b.permute(inner.source, [from_attribute(inner.order)[axis] for axis in order])


def _dot(b: Builder, op: tile.DotOp) -> SSAValue | None:
    """The tensor cores transpose a matrix for nothing."""
    for index, flag in enumerate(("transpose_a", "transpose_b")):
        inner = op.operands[index].owner
        if isinstance(inner, tile.PermuteOp) and from_attribute(inner.order) == (1, 0):
            copy = b.like(op, op.operands)
            copy.operands[index] = inner.source
            if copy.properties.pop(flag, None) is None:
                copy.properties[flag] = UnitAttr()
            return copy.result


def fold(op: Operation) -> SSAValue | None:
    """A simpler value for the result of `op`, built before it. Tiles that have layouts are left alone."""
    if not isinstance(op, tile.MapOp | tile.RearrangeOp | tile.DotOp) or layout_of(op.result):
        return None
    b = Builder.before(op)
    if isinstance(op, tile.DotOp):
        return _dot(b, op)
    if isinstance(op, tile.RearrangeOp):
        return None if layout_of(op.source) else _rearranged(b, op)
    args = tuple(op.args)
    for rule in _MAP_RULES:
        if (value := rule(b, op.kind.data, args, op.result)) is not None:
            value = b.broadcast(value, shape_of(op.result))
            assert value.type == op.result.type, f"{rule.__name__} changed the type of {op}"
            return value
    return None


class _FoldingBuilder(Builder):
    def map(self, kind: str, *operands: Operand, to: Attribute | None = None) -> SSAValue:
        value = super().map(kind, *operands, to=to)
        while isinstance(value.owner, tile.MapOp) and (simpler := fold(value.owner)) is not None:
            value = simpler
        return value


def simplified(b: Builder, build: Callable[[Builder], SSAValue]) -> SSAValue:
    """Build a value and fold as it goes, for a pass that must know at once whether it is constant."""
    return build(_FoldingBuilder(b.block, b.anchor, b.location))
