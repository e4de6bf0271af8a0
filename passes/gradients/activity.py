"""Which values carry a gradient, and whether the kernel is one that can be differentiated at all."""

from collections.abc import Collection

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from attncc.dialects import grad, tile
from attncc.dialects.control import defining_op, erase, find, variable_of
from attncc.dialects.syntax import source_line
from attncc.dialects.types import is_float
from attncc.errors import GradientError
from attncc.passes.analysis.match import kind_of
from attncc.passes.analysis.memory import ANYWHERE, Load, Write, arguments_behind, may_see_write
from attncc.passes.analysis.slices import dependents, has_effect, needed_by

BY_HAND = "or write the backward pass by hand, in a torch.autograd.Function"


def refuse(op: Operation, message: str, way_out: str) -> GradientError:
    return GradientError(f"the kernel cannot be differentiated: {message}", source_line(op), f"{way_out}, {BY_HAND}")


def reaches(access: Operation, arguments: Collection[int]) -> bool:
    return not arguments_behind(access.operands[0]).isdisjoint(arguments)


def loads_of(root: Operation, inputs: Collection[int]) -> list[Load]:
    return [op for op in root.walk() if isinstance(op, Load) and reaches(op, inputs)]


def writes_to(root: Operation, outputs: Collection[int]) -> list[Write]:
    return [op for op in root.walk() if isinstance(op, Write) and reaches(op, outputs)]


def keep_only(kernel: tile.KernelOp, effects: Collection[Operation]) -> None:
    """Erase all other effects. Tidying then removes what only they needed."""
    for op in list(kernel.walk()):
        if has_effect(op) and op not in effects:
            erase(op)


def _varied(kernel: tile.KernelOp, inputs: Collection[int]) -> set[SSAValue]:
    def passes_on(value: SSAValue) -> bool:
        return is_float(value) and not (isinstance(value.owner, grad.StandInOp) and value.owner.original is None)

    return dependents((op.result for op in loads_of(kernel, inputs)), only=passes_on)


def active_values(kernel: tile.KernelOp, inputs: Collection[int]) -> set[SSAValue]:
    """The floats that lie on a path from one of the `inputs` to a write."""
    varied, found = _varied(kernel, inputs), set[SSAValue]()
    work = [op.value for op in kernel.walk() if isinstance(op, Write)]
    while work:
        if (value := work.pop()) in varied and value not in found:
            found.add(value)
            op, variable = defining_op(value), variable_of(value)
            if variable:
                work += (*variable.sources, *variable.targets)
            else:
                work += op.operands[1:] if isinstance(op, grad.StandInOp) else op.operands
    return found


def active_loads(kernel: tile.KernelOp, root: Operation, inputs: Collection[int]) -> list[Load]:
    """Those within `root` that get a gradient."""
    active = active_values(kernel, inputs)
    return [op for op in loads_of(root, inputs) if op.result in active]


def is_active(op: Operation, active: Collection[SSAValue]) -> bool:
    """Whether a gradient passes through an op, or through any inside it."""
    return any(value in active for inner in op.walk() for value in (*inner.operands, *inner.results))


def check_differentiable(
    kernel: tile.KernelOp, inputs: Collection[int], outputs: Collection[int], overlapping: Collection[int]
) -> None:
    """Raise `GradientError` unless the outputs are a function of the inputs, by way of floats alone."""
    needed = needed_by(writes_to(kernel, [*outputs, ANYWHERE]))[0]
    ops = [op for op in kernel.walk() if op in needed]
    for op in ops:
        if isinstance(op, tile.AtomicOp) and op.result.first_use:
            raise refuse(op, "what this atomic returns will differ in the backward pass", "take tiles from the grid")
        if isinstance(op, tile.AtomicOp) and is_float(op.value) and op.kind.data != "add":
            raise refuse(op, f"an atomic `{op.kind.data}` has no derivative", "store the values, and reduce in PyTorch")
        if isinstance(op, Load | Write) and reaches(op, [ANYWHERE]):
            raise refuse(op, "this address is no offset from an argument", "pass the tensor as an argument")
        if isinstance(op, Load) and may_see_write(op, kernel, overlapping):
            raise refuse(op, "this load may read what the kernel has written", "keep the value, or use two kernels")
        if isinstance(op, Load) and reaches(op, inputs) and not is_float(op.result):
            raise refuse(op, "this load reads floats as integers", "load them as floats")

    varied = _varied(kernel, inputs)
    casts = [op for op in ops if isinstance(op, tile.MapOp) and op.kind.data == "bitcast" and op.args[0] in varied]
    for cast in casts:
        bits = dependents([cast.result], only=lambda value: not is_float(value) or kind_of(value) == "bitcast")
        stored = any(isinstance(use.operation, Write) and use.operation.value is x for x in bits for use in x.uses)
        if stored or any(map(is_float, bits)):
            raise refuse(cast, "a float passes through its bits here", "compute with floats")
    active = active_values(kernel, inputs)
    for loop in find(kernel, scf.WhileOp):
        if loop in needed and is_active(loop, active):
            raise refuse(loop, "the steps of this `while` loop cannot be counted beforehand", "use `range`")
