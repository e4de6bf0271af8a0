"""Local rewrites that bring ops into one canonical form, so that later passes need know only that form.

A rule returns the value that replaces an op's result, or None. It builds nothing unless it returns a value.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import f32, i1
from xdsl.ir import Attribute, Operation, SSAValue

from attncc.dialects import grad, tile
from attncc.dialects.builder import Builder, Operand
from attncc.dialects.control import users
from attncc.dialects.functions import FUNCTIONS, LOG2_E, REDUCTIONS, evaluate_numbers, neutral, unwrapped
from attncc.dialects.internals import operands_of
from attncc.dialects.syntax import from_attribute
from attncc.dialects.types import element_of, is_float, is_tile, layout_of, shape_of
from attncc.passes.analysis.linear import Linear, Prover, is_index
from attncc.passes.analysis.match import either_order, is_magnitude, kind_of, number, operands, unbroadcast


class Map(NamedTuple):
    """What a rule is told of a `tile.map`."""

    kind: str
    args: Sequence[SSAValue]
    result: SSAValue
    prover: Prover


Rule = Callable[[Builder, Map], SSAValue | None]
_RULES: dict[str, list[Rule]] = defaultdict(list)
"""Those for each function. They are tried in the order in which they are written."""


def _rule(*kinds: str) -> Callable[[Rule], None]:
    def register(rule: Rule) -> None:
        for kind in kinds:
            _RULES[kind].append(rule)

    return register


@_rule(*FUNCTIONS.keys() - {"offset", "bitcast"})
def _evaluate_constants(b: Builder, m: Map) -> SSAValue | None:
    numbers = [x for arg in m.args if (x := number(arg)) is not None]
    if len(numbers) == len(m.args):
        return b.constant(evaluate_numbers(m.kind, numbers, m.args, m.result), element_of(m.result))


@_rule(*FUNCTIONS)
def _compute_before_stretching(b: Builder, m: Map) -> SSAValue | None:
    owners = [arg.owner for arg in m.args if is_tile(arg)]
    if any(isinstance(op, tile.BroadcastOp) for op in owners):
        return b.map(m.kind, *map(unbroadcast, m.args), to=element_of(m.result))
    axes = [op.axis.value.data for op in owners if isinstance(op, tile.ExpandOp)]
    if len(axes) == len(owners) and len(set(axes)) == 1:
        sources = [arg.owner.source if isinstance(arg.owner, tile.ExpandOp) else arg for arg in m.args]
        return b.expand(b.map(m.kind, *sources, to=element_of(m.result)), axes[0])


@_rule("cast")
def _cast_before_transposing(b: Builder, m: Map) -> SSAValue | None:
    """A matmul can then do the transposing."""
    if isinstance(inner := m.args[0].owner, tile.PermuteOp):
        return b.permute(b.cast(inner.source, element_of(m.result)), from_attribute(inner.order))


@_rule(*REDUCTIONS, "add_wrap", "mul_wrap")
def _put_tiles_first_and_constants_last(b: Builder, m: Map) -> SSAValue | None:
    x, y = m.args
    if not is_tile(x) and (is_tile(y) or (number(x) is not None and number(y) is None)):
        return b.map(m.kind, y, x)


@_rule("cast", "cast_wrap", "bitcast")
def _drop_idle_cast(b: Builder, m: Map) -> SSAValue | None:
    return m.args[0] if m.args[0].type == m.result.type else None


@_rule(*(kind for kind, function in FUNCTIONS.items() if function.arity == 2))
def _use_identities(b: Builder, m: Map) -> SSAValue | None:
    """Such as `x - x`, `x & x`, `x + 0` and `x * 0`."""
    kind, (x, y) = unwrapped(m.kind), m.args
    if x is y and kind == "sub" and is_index(x):
        return b.constant(0, x.type)
    if x is y and kind in ("and", "or"):
        return x
    if (constant := number(y)) is None:
        return None
    if constant == neutral(kind, m.result):
        return x
    if (constant == 0 and kind in ("mul", "and")) or (constant == 1 and kind == "or" and element_of(x) == i1):
        return y
    if constant == 1 and kind == "remu":
        return b.constant(0, element_of(x))
    if kind == "xor" and (inner := operands(x, "xor")) and number(inner[1]) == constant:
        return inner[0]


@_rule("select")
def _normalise_select(b: Builder, m: Map) -> SSAValue | None:
    """Drop a select whose outcome is known, put its constant last, and merge two that have the same."""
    keep, x, fill = m.args
    if number(keep) is not None or x is fill or (is_index(x) and m.prover.linear(x) == m.prover.linear(fill)):
        return x if number(keep) else fill
    if number(x) is not None and number(fill) is None and is_tile(fill):
        return b.select(b.negate(keep), fill, x)
    if (inner := operands(x, "select")) and inner[2] is fill and x.has_one_use():
        return b.select(b.map("and", keep, inner[0]), inner[1], fill)


@_rule("select")
def _select_to_extreme(b: Builder, m: Map) -> SSAValue | None:
    """The select passes a NaN in `fill` on. But a constant has none, nor has a reduction to the same extreme.

    At a tie the two have different derivatives. That is common with a constant, as in a ReLU of 0.
    """
    keep, x, fill = m.args
    if (pair := operands(keep, "gt", "ge", "lt", "le")) and is_float(x) and set(pair) == {x, fill}:
        extreme = "max" if (pair[0] is x) == (kind_of(keep) in ("gt", "ge")) else "min"
        is_reduction = any(isinstance(y.owner, tile.ReduceOp) and y.owner.kind.data == extreme for y in pair)
        if is_reduction or (number(fill) is not None and not grad.is_being_differentiated(x)):
            return b.map(extreme, x, fill)


@_rule("add", "mul")
def _mask_to_select(b: Builder, m: Map) -> SSAValue | None:
    """Adding 0 or minus infinity, and multiplying by 0 or 1, become `select(keep, x, constant)`."""
    for x, other in either_order(m.result, "add"):
        choice = operands(other, "select")
        if choice and {number(choice[1]), number(choice[2])} == {0, -math.inf}:
            return b.select(b.negate(choice[0]) if number(choice[1]) else choice[0], x, -math.inf)
    for x, other in either_order(m.result, "mul"):
        if (flag := operands(other, "castu")) and element_of(flag[0]) == i1 and is_float(x):
            return b.select(flag[0], x, 0.0)


@_rule("eq", "ne", "lt", "le", "gt", "ge")
def _decide_comparison(b: Builder, m: Map) -> SSAValue | None:
    if is_index(m.args[0]) and (outcome := m.prover.compare(m.kind, *m.args)) is not None:
        return b.constant(outcome, i1)


@_rule("lt")
def _decide_sign(b: Builder, m: Map) -> SSAValue | None:
    if is_float(m.args[0]) and number(m.args[1]) == 0 and is_magnitude(m.args[0]):
        return b.constant(False, m.result.type)


@_rule("min", "max")
def _decide_extreme(b: Builder, m: Map) -> SSAValue | None:
    for first, second in either_order(m.result, m.kind):
        smaller, larger = (first, second) if m.kind == "min" else (second, first)
        if is_index(first) and m.prover.never_negative(m.prover.linear(larger) - m.prover.linear(smaller)):
            return first


@_rule("add", "sub")
def _cancel_terms(b: Builder, m: Map) -> SSAValue | None:
    if is_index(m.result) and any(operands(arg, "add", "sub", "mul") for arg in m.args):
        form = m.prover.linear(m.result)
        if not form.terms or (not form.constant and list(form.terms.values()) == [1]):
            return form.build(b, m.result)


@_rule("shr")
def _divide_terms(b: Builder, m: Map) -> SSAValue | None:
    if is_index(m.result) and (bits := number(m.args[1])) is not None and 0 <= bits < 31:
        form, size = m.prover.linear(m.args[0]), 1 << int(bits)
        if all(factor % size == 0 for factor in form.terms.values()):
            return Linear({x: f // size for x, f in form.terms.items()}, form.constant // size).build(b, m.result)


def _is_quantised(value: SSAValue, depth: int = 4) -> bool:
    """Whether a value is soon rounded to a whole number, where a change in its last bit could change a bucket."""
    for result in (user.result for user in users(value) if isinstance(user, tile.MapOp)):
        if kind_of(result) in ("floor", "ceil") or (kind_of(result) in ("cast", "castu") and not is_float(result)):
            return True
        if depth and is_float(result) and _is_quantised(result, depth - 1):
            return True
    return False


def may_round_differently(value: SSAValue) -> bool:
    return is_tile(value) and element_of(value) == f32 and not _is_quantised(value)


def _by_scalar(value: SSAValue, kind: str) -> Sequence[SSAValue]:
    """The operands of a tile that is combined with a scalar for the sake of a single use."""
    pair = operands(value, kind)
    return pair if pair and not is_tile(pair[1]) and value.has_one_use() else ()


@_rule("exp")
def _exp_to_exp2(b: Builder, m: Map) -> SSAValue | None:
    if is_tile(m.result) and element_of(m.result) == f32:
        return b.map("exp2", b.mul(m.args[0], LOG2_E))


@_rule("sub")
def _subtract_by_adding(b: Builder, m: Map) -> SSAValue | None:
    x, y = m.args
    if (number(x) == 0 or not is_tile(y)) and may_round_differently(m.result):
        return b.mul(y, -1.0) if number(x) == 0 else b.add(x, b.mul(y, -1.0))


@_rule("div")
def _divide_by_multiplying(b: Builder, m: Map) -> SSAValue | None:
    x, y = m.args
    if not may_round_differently(m.result):
        return None
    total = operands(y, "add")  # as in a sigmoid: at least 1, so never subnormal
    if not is_tile(x) and total and kind_of(total[0]) == "exp2" and (number(total[1]) or 0) >= 1:
        return b.mul(b.map("rcp", y), x)
    if shape_of(y) != shape_of(m.result):
        return b.mul(x, b.map("div" if is_tile(y) else "div_rn", 1.0, y))


@_rule("mul")
def _gather_factors(b: Builder, m: Map) -> SSAValue | None:
    """Two factors for each row, or for the tile, become one. So do the scalars around a multiply-add."""
    x, y = m.args
    inner, total = operands(x, "mul") if x.has_one_use() else (), _by_scalar(x, "add")
    if not (inner or total) or not may_round_differently(m.result):
        return None
    if inner and shape_of(inner[1]) == shape_of(y) != shape_of(m.result) == shape_of(inner[0]):
        return b.mul(inner[0], b.mul(inner[1], y))
    if total and not is_tile(y) and _by_scalar(total[0], "mul"):
        return b.add(b.mul(total[0], y), b.mul(total[1], y))


@_rule("add")
def _accumulate_in_matmul(b: Builder, m: Map) -> SSAValue | None:
    """`x + dot(a, b, 0)` becomes `dot(a, b, x)`, unless `x` is stretched or would make the matmul wait for a load."""
    for product, x in either_order(m.result, "add"):
        dot = product.owner
        if not isinstance(dot, tile.DotOp) or number(dot.accumulator) != 0 or not product.has_one_use():
            continue
        if unbroadcast(x).type == m.result.type and dot.parent is b.block and kind_of(x) != "cast":
            return b.like(dot, [dot.a, dot.b, x]).result


def _merge_rearrangements(b: Builder, op: tile.RearrangeOp) -> SSAValue | None:
    source, inner, shape = op.source, op.source.owner, shape_of(op.result)
    if isinstance(op, tile.BroadcastOp | tile.ReshapeOp) and source.type == op.result.type:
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


def _transpose_in_matmul(b: Builder, op: tile.DotOp) -> SSAValue | None:
    """The tensor cores transpose a matrix for nothing."""
    for index, flag in enumerate(("transpose_a", "transpose_b")):
        inner = op.operands[index].owner
        if isinstance(inner, tile.PermuteOp) and from_attribute(inner.order) == (1, 0):
            copy = b.like(op, op.operands)
            copy.operands[index] = inner.source
            copy.set_flags(**{flag: flag not in op.properties})
            return copy.result


def simplify(op: Operation, prover: Prover) -> SSAValue | None:
    """A simpler value for the result of `op`, built before it. Tiles that have layouts are left alone."""
    if not isinstance(op, tile.MapOp | tile.RearrangeOp | tile.DotOp) or layout_of(op.result):
        return None
    b = Builder.before(op)
    if isinstance(op, tile.DotOp):
        return _transpose_in_matmul(b, op)
    if isinstance(op, tile.RearrangeOp):
        return None if layout_of(op.source) else _merge_rearrangements(b, op)
    m = Map(op.kind.data, operands_of(op), op.result, prover)
    for rule in _RULES[m.kind]:
        if (value := rule(b, m)) is not None:
            value = b.broadcast(value, shape_of(op.result))
            assert value.type == op.result.type, f"{rule.__name__} changed the type of {op}"
            return value
    return None


class SimplifyingBuilder(Builder):
    """Simplifies as it builds, for a pass that must know at once whether a value is constant."""

    @functools.cached_property
    def _prover(self) -> Prover:
        return Prover()

    def map(self, kind: str, *operands: Operand, to: Attribute | None = None) -> SSAValue:
        value = super().map(kind, *operands, to=to)
        while isinstance(value.owner, tile.MapOp) and (simpler := simplify(value.owner, self._prover)) is not None:
            value = simpler
        return value
