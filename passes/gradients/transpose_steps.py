from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from xdsl.dialects import scf
from xdsl.ir import Attribute, Operation, SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import (
    Variable,
    defining_op,
    erase,
    find,
    replace,
    variable_fed_by,
    variable_of,
    variables_of,
    wrap_uses,
)
from attncc.dialects.syntax import to_attribute
from attncc.dialects.types import element_of, is_tile, shape_of, tensor
from attncc.passes.analysis.recurrence import as_sum
from attncc.passes.analysis.slices import dependents
from attncc.passes.gradients.base import BackwardPass, Job, job_of


@dataclass(frozen=True)
class TransposeStepsPass(BackwardPass):
    """Compute products transposed, with all that is done to them, where that suits the tensor cores.

    Before:  %p = exp(dot(%q, %k^T))                After:  %pt = exp(dot(%k, %q^T))
             %dv = dot(%p^T, %do, %dv)                      %dv = dot(%pt, %do, %dv)

    They take only a left operand from registers, and only if it is not transposed, so that is how an exchanged loop
    gives its sums their terms. And they need `fewest_rows`. The numbers do not change.
    """

    name = "attn-transpose-steps"
    jobs: ClassVar[tuple[Job, ...]] = ("exchanged", "backward")
    fewest_rows: int = 64

    def run(self, kernel: tile.KernelOp) -> None:
        dots = [dot for dot in find(kernel, tile.DotOp) if len(shape_of(dot.result)) == 2]
        computed = {x for x in dependents(dot.result for dot in dots) if len(shape_of(x)) == 2}
        seeds = [dot.result for dot in dots if shape_of(dot.result)[0] < self.fewest_rows <= shape_of(dot.result)[1]]
        for loop in find(kernel, scf.ForOp) if job_of(kernel) == "exchanged" else ():
            for dot in (dot for x in variables_of(loop) if (total := as_sum(x)) for dot in total.products):
                if dot.transpose_a and dot.a in computed and shape_of(dot.a)[1] >= self.fewest_rows:
                    seeds.append(dot.a)
                elif dot.transpose_a and dot.b in computed and shape_of(dot.b)[1] >= self.fewest_rows:
                    seeds += dot.b, dot.result
        if turned := _connected(seeds, computed):
            self.remark(defining_op(seeds[0]), "this tile is computed transposed")
            _Transposer(turned).run(kernel)


def _keeps_places(op: Operation) -> bool:
    """Whether the op's matrices can all be transposed together."""
    return isinstance(op, tile.ElementwiseOp | tile.BroadcastOp) or (
        isinstance(op, tile.CombineOp) and op.kind.data != "reduce"
    )


def _connected(seeds: Iterable[SSAValue], among: set[SSAValue]) -> set[SSAValue]:
    found, work = set[SSAValue](), list(seeds)
    while work:
        if (value := work.pop()) in among and value not in found:
            found.add(value)
            op = defining_op(value)
            if variable := variable_of(value):
                work += (*variable.sources, *variable.targets)
            else:
                work += op.operands if _keeps_places(op) else op.operands[2:] if isinstance(op, tile.DotOp) else ()
            for use in value.uses:
                if variable := variable_fed_by(use):
                    work += variable.targets
                elif _keeps_places(use.operation) or (isinstance(use.operation, tile.DotOp) and use.index == 2):
                    work += use.operation.results
    return found


def _turned(value: SSAValue) -> Attribute:
    return tensor(element_of(value), shape_of(value)[::-1])


class _Transposer:
    """Each tile that is `turned` becomes the transpose of a new one. Tidying folds those into the matmuls."""

    def __init__(self, turned: set[SSAValue]):
        self.turned, self.made = turned, dict[SSAValue, SSAValue]()

    def run(self, kernel: tile.KernelOp) -> None:
        ops = list(kernel.walk())
        variables = [variable for op in ops for variable in variables_of(op) if variable.value in self.turned]
        for variable in variables:
            self._turn_variable(variable)
        for op in ops:
            if op.results and op.results[0] in self.turned and not variable_of(op.results[0]):
                copy = self._copy(op)
                replace(op, [Builder.after(copy).transpose(result) for result in copy.results])
            elif isinstance(op, tile.ReduceOp) and _is_transposed(op.source):
                op.operands, op.axis = [self.of(op.source)], to_attribute(1 - op.axis.value.data)  # pyright: ignore[reportAttributeAccessIssue]
            elif isinstance(op, tile.AtomicOp) and _is_transposed(op.value):
                self._copy(op)
                erase(op)
        for variable in variables:
            variable.set_sources([self.of(source) for source in variable.sources])

    def _turn_variable(self, variable: Variable) -> None:
        variable.retype(_turned(variable.value))
        for target in variable.targets:
            wrap_uses(target, Builder.after_definition(target).transpose)

    def _copy(self, op: Operation) -> Operation:
        """The same op, on transposes."""
        b, types = Builder.after(op), list(map(_turned, op.results))
        if isinstance(op, tile.DotOp):
            copy = b.like(op, [op.b, op.a, self.of(op.accumulator)], types)
            copy.set_flags(transpose_a=not op.transpose_b, transpose_b=not op.transpose_a)
        elif isinstance(op, tile.ExpandOp):
            copy = b.like(op, op.operands, types)
        else:
            copy = b.like(op, list(map(self.of, op.operands)), types)
        if isinstance(op, tile.ExpandOp | tile.CombineOp):
            copy.properties["axis"] = to_attribute(1 - op.axis.value.data)
        return copy

    def of(self, value: SSAValue) -> SSAValue:
        """The transpose of a matrix. Masks, addresses and the like are computed that way from the start."""
        op = value.owner
        if not is_tile(value):
            return value
        if isinstance(op, tile.PermuteOp):
            return op.source
        if value not in self.made:
            if isinstance(op, tile.ElementwiseOp | tile.BroadcastOp | tile.ExpandOp | tile.LoadOp):
                self.made[value] = self._copy(op).results[0]
            else:
                self.made[value] = Builder.after_definition(value).transpose(value)
        return self.made[value]


def _is_transposed(value: SSAValue) -> bool:
    return isinstance(value.owner, tile.PermuteOp) and len(shape_of(value)) == 2
