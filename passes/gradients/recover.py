"""Take a loop's accumulator back from the output that it was divided into, so that it need not be noted."""

from xdsl.ir import Operation, SSAValue

from attncc.dialects import grad, tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import find
from attncc.dialects.types import element_of, is_float, is_fp8, shape_of
from attncc.passes.analysis.match import kind_of, operands
from attncc.passes.analysis.memory import Load, Write, arguments_behind, in_loop
from attncc.passes.gradients.cotangents import Scale
from attncc.passes.gradients.shadows import Shadows
from attncc.passes.gradients.weights import stand_in


def recover_from_outputs(kernel: tile.KernelOp) -> None:
    outputs = Shadows(kernel, "output")
    for op in find(kernel, grad.StandInOp):
        is_final = isinstance(op.value.owner, grad.RecallOp) and len(shape_of(op.result)) == 2 and not in_loop(op)
        if is_final and (path := _path_to_store(kernel, op)) is not None:
            _recover(op, *path, outputs)


def _path_to_store(kernel: tile.KernelOp, op: grad.StandInOp) -> tuple[Write, Scale] | None:
    """The store that is all that a matrix is used for, and the scale on the way, if that only divides."""
    value, scale = op.result, Scale()
    while (use := value.get_unique_use()) is not None and (user := use.operation).parent is op.parent:
        if isinstance(user, tile.StoreOp | tile.StoreBoxOp):
            target = arguments_behind(user.operands[0])
            accesses = [
                x for x in kernel.walk() if isinstance(x, Load | Write) and arguments_behind(x.operands[0]) & target
            ]
            keeps_precision = is_float(value) and not is_fp8(value) and "kind" not in user.properties
            only_divides = scale.constant and all(power < 0 for _, power in scale.powers)
            return (user, scale) if accesses == [user] and keeps_precision and only_divides else None
        if not isinstance(user, tile.MapOp) or shape_of(user.result) != shape_of(value):
            return None
        pair = operands(user.result, "mul", "div", "div_rn")
        if pair and pair[0] is value and (factor := Scale.of_thin(pair[1])) and factor.constant:
            scale *= factor if kind_of(user.result) == "mul" else factor.inverse()
        elif kind_of(user.result) != "cast" or not is_float(user.result):
            return None
        value = user.result
    return None


def _recover(op: grad.StandInOp, store: Write, scale: Scale, outputs: Shadows) -> None:
    """Nothing but the derivatives needs the matrix, and they come after the store, so it all moves there."""
    recalled, b = op.value, Builder.before(store)
    stored = b.cast(outputs.read(b, store), element_of(recalled))
    recovered = stand_in(b, scale.inverse().apply(b, stored))  # the scale has a derivative, and a recall has none
    moved: list[Operation] = []
    for later in _between(recalled, store):
        if any(x is recalled or x.owner in moved for x in later.operands):
            moved.append(later)
    for later in moved:
        b.insert(later)
    recalled.replace_all_uses_with(recovered)


def _between(value: SSAValue, end: Operation) -> list[Operation]:
    ops = list(end.parent.ops) if end.parent else []
    return ops[ops.index(value.owner) + 1 : ops.index(end)]  # pyright: ignore[reportArgumentType]
