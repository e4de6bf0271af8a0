from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.dialects.builtin import i32, i64
from xdsl.ir import SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import Variable, defined_in, find, replace, terminator, variables_of
from attncc.dialects.functions import WRAPPING
from attncc.dialects.types import element_of, is_tile
from attncc.passes.analysis.linear import is_index
from attncc.passes.analysis.match import kind_of, number, operands
from attncc.passes.analysis.recurrence import has_steps, increment_of
from attncc.passes.analysis.slices import first_effect
from attncc.passes.base import KernelPass
from attncc.passes.canonical.tidy import tidy
from attncc.passes.rewriting.masking import narrow_mask


@dataclass(frozen=True)
class CountLoopsPass(KernelPass):
    """Make every counted loop run 0, 1, 2, ..., and compute its indices and pointers from that count.

    Before:  scf.for %n = %lo to %hi step 64 iter_args(%p = %k) { ... scf.yield (offset %p, %stride) }
    After:   scf.for %j = 0 to (%hi - %lo + 63) >> 6 { %n = %lo + 64 * %j;  %p = offset %k, %j * %stride ... }

    Steps can then be skipped or reordered by changing the count alone. A `while` that counts becomes a `for`.
    A scalar that every step loads anew is loaded once, before the loop, where it can bound a mask.
    """

    name = "attn-count-loops"

    def run(self, kernel: tile.KernelOp) -> None:
        for loop in find(kernel, scf.WhileOp):
            if _while_to_for(loop):
                self.remark(loop, "the `while` loop counts, so it is treated as a `for` loop")
        tidy(kernel)
        for loop in find(kernel, scf.ForOp):
            _count(loop)
        tidy(kernel)
        for loop in reversed(find(kernel, scf.ForOp)):
            while _hoist_loads(loop):
                tidy(kernel)


def _hoist_loads(loop: scf.ForOp) -> bool:
    loads = [op for op in loop.body.block.ops if isinstance(op, tile.LoadOp) and not is_tile(op.result)]
    invariant = [op for op in loads if not any(defined_in(operand, loop) for operand in op.operands)]
    if loop.parent is None or first_effect(loop):
        return False
    for load in invariant:
        b = Builder.before(loop)
        runs = has_steps(b, loop)
        narrow_mask(b.insert(load), runs)
    return bool(invariant)


def _available(b: Builder, value: SSAValue) -> SSAValue:
    return value if (constant := number(value)) is None else b.constant(constant, value.type)


def _while_to_for(loop: scf.WhileOp) -> bool:
    test, body = loop.before_region.block, loop.after_region.block
    condition, *forwarded = terminator(test).operands
    sides = operands(condition, "lt", "le") or operands(condition, "gt", "ge")[::-1]
    if not sides or sides[0] not in forwarded or not is_index(sides[0]) or set(forwarded) != set(test.args):
        return False
    if number(sides[1]) is None and defined_in(sides[1], loop):
        return False
    counter, yielded = test.args.index(sides[0]), tuple(terminator(body).operands)  # pyright: ignore[reportArgumentType]
    step = increment_of(body.args[forwarded.index(sides[0])], yielded[counter], loop)
    simple = all(isinstance(op, tile.MapOp | tile.ConstantOp | scf.ConditionOp) for op in test.ops)
    if step is None or (number(step) or 0) <= 0 or not simple:
        return False

    b = Builder.before(loop)
    stop = b.add(_available(b, sides[1]), int(kind_of(condition) in ("le", "ge")))
    inner = b.inside(stop.type, *test.arg_types)
    carried = dict(zip(test.args, inner.block.args[1:], strict=True))
    for argument, source in zip(body.args, forwarded, strict=True):
        argument.replace_all_uses_with(named(carried[source], argument.name_hint))  # pyright: ignore[reportArgumentType]
    bounds = (loop.operands[counter], stop, _available(b, step))
    for op in list(body.ops):
        inner.insert(op)
    counted = b.create(scf.ForOp, *bounds, *loop.operands, types=test.arg_types, blocks=[inner.block])
    counted.attributes.update(loop.attributes)
    results = dict[SSAValue, SSAValue](zip(test.args, counted.results, strict=True))
    replace(loop, [results[source] for source in forwarded])
    return True


def _count(loop: scf.ForOp) -> None:
    b, (start, stop, step) = Builder.before(loop), loop.operands[:3]
    is_long = loop.attributes.pop(tile.LONG_SPAN, None) is not None and number(start) != 0
    first, end, stride = (b.cast(x, i64) if is_long else x for x in (start, stop, step))
    span, size = b.add(b.sub(end, first), b.sub(stride, 1)), int(number(step) or 0)
    power_of_two = size > 0 and size.bit_count() == 1
    steps = b.map("shr", span, size.bit_length() - 1) if power_of_two else b.map("div", span, stride)
    steps = named(b.cast(b.map("max", steps, 0) if steps.type == i64 else steps, i32), "steps")

    old = loop.body.block.args[0]
    count = named(loop.body.block.insert_arg(i32, 0), "step")
    inner = Builder.at_start(loop.body.block)
    old.replace_all_uses_with(named(inner.add(inner.mul(inner.cast(count, old.type), step), start), old.name_hint))
    loop.body.block.erase_arg(old)
    loop.operands = [b.constant(0), steps, b.constant(1), *loop.iter_args]
    for variable in variables_of(loop):
        _close_form(loop, variable, count)


def _close_form(loop: scf.ForOp, variable: Variable, count: SSAValue) -> None:
    (init, yielded), (argument, result) = variable.sources, variable.targets
    if (step := increment_of(argument, yielded, loop)) is None:
        return
    kind = kind_of(yielded) or ""
    element = i64 if kind == "offset" else element_of(step)

    def after(b: Builder, steps: SSAValue) -> SSAValue:
        factors = b.cast(_available(b, step), element), b.cast(steps, element)
        return b.map(kind, init, b.map(WRAPPING["mul"] if kind == WRAPPING["add"] else "mul", *factors))

    argument.replace_all_uses_with(named(after(Builder.at_start(loop.body.block), count), argument.name_hint))
    b = Builder.after(loop)
    result.replace_all_uses_with(after(b, b.map("max", loop.ub, 0)))
