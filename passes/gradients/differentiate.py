from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.dialects.builtin import f32, f64
from xdsl.ir import Operation, SSAValue

from attncc.dialects import grad, tile
from attncc.dialects.builder import Builder, OpT, named
from attncc.dialects.control import Variable, add_variable, defined_in, find, replace, terminator, variables_of
from attncc.dialects.types import is_tile, shape_of, shaped
from attncc.passes.analysis.memory import Load, Write
from attncc.passes.analysis.recurrence import is_plain_sum, reindex
from attncc.passes.gradients import rules
from attncc.passes.gradients.activity import active_values, is_active, keep_only, reaches
from attncc.passes.gradients.base import BackwardPass
from attncc.passes.gradients.cotangents import Cotangent, Scale, total, wide
from attncc.passes.gradients.shadows import Shadows


@dataclass(frozen=True)
class DifferentiatePass(BackwardPass):
    """Turn a kernel into one that adds up the gradients of its `inputs`, from the cotangents of what it writes.

    Before:  %k = load_box(%keys, %j)               After:  %k = load_box(%keys, %j)
             %o = dot(%q, %k)                               %do = load_box(%cotangent_of_out, %i)
             store_box(%out, %o, %i)                        store_box add(%gradient_of_keys, dot(%q^T, %do), %j)

    This is reverse mode. A write becomes a load of the cotangent, and a load an addition to the gradient. A loop is
    followed by one that does each step again, and then undoes it. That one runs backward, unless the loop carries
    only sums, whose cotangents are the same at every step. `attn-recall-state` must have given it all else that
    the loop carries.
    """

    name = "attn-differentiate"
    inputs: tuple[int, ...] = ()

    def run(self, kernel: tile.KernelOp) -> None:
        context = _Context(kernel, self.inputs)
        _Sweep(Builder.at_end(kernel.body.block), context).run(list(kernel.body.block.ops))
        keep_only(kernel, context.additions)
        for op in find(kernel, grad.StandInOp):
            replace(op, [op.value])


class _Context:
    def __init__(self, kernel: tile.KernelOp, inputs: Sequence[int]):
        self.inputs, self.active = inputs, active_values(kernel, inputs)
        self.cotangents = Shadows(kernel, "cotangent")
        self.gradients = {element: Shadows(kernel, "gradient", element) for element in (f32, f64)}
        self.additions: list[Operation] = []


class _Sweep:
    """Goes backward through the ops of one block, and gathers the terms of each value's cotangent."""

    def __init__(self, b: Builder, context: _Context):
        self.b, self.context = b, context
        self.terms: dict[SSAValue, list[Cotangent]] = {}

    def give(self, value: SSAValue, term: Cotangent | None) -> None:
        if term and value in self.context.active:
            self.terms.setdefault(value, []).append(term)

    def take(self, value: SSAValue) -> Cotangent | None:
        return total(self.b, self.terms.pop(value)) if value in self.terms else None

    def take_whole(self, value: SSAValue, b: Builder | None = None) -> SSAValue:
        """The cotangent in the value's own shape, with nothing kept apart."""
        b = b or self.b
        if (cotangent := self.take(value)) is None:
            return b.constant(0, shaped(wide(value), shape_of(value)))
        return (cotangent if is_tile(value) else cotangent.as_scalar(b)).value(b)

    def run(self, ops: Iterable[Operation]) -> None:
        for op in reversed(list(ops)):
            self.b.location = op.location
            if not is_active(op, self.context.active):
                continue
            if isinstance(op, Write):
                self._write(op)
            elif isinstance(op, scf.ForOp):
                self._loop(op)
            elif isinstance(op, scf.IfOp):
                self._branch(op)
            elif isinstance(op, Load):
                self._load(op)
            else:
                for cotangent in filter(None, map(self.take, op.results)):
                    for value, term in rules.flows(self.b, op, cotangent, self.context.active.__contains__):
                        self.give(value, term)

    def _write(self, op: Write) -> None:
        cotangent = named(self.context.cotangents.read(self.b, op), f"d{op.value.name_hint or 'out'}")
        self.give(op.value, Cotangent(self.b.cast(cotangent, wide(op.value))))

    def _load(self, op: Load) -> None:
        if (cotangent := self.take(op.result)) is None:
            return
        if isinstance(op, tile.LoadOp):
            self.give(op.other, cotangent.where(self.b.negate(op.mask)))
        if reaches(op, self.context.inputs):
            gradient = named(cotangent.value(self.b), f"d{op.result.name_hint or 'in'}")
            self.context.additions.append(self.context.gradients[wide(op.result)].add(self.b, op, gradient))

    def _copy(self, op: OpT) -> OpT:
        """A loop or a branch again, in which the ops are to be undone."""
        copies: dict[SSAValue, SSAValue] = {}
        copy = self.b.insert(op.clone(copies))
        self.context.active |= {new for old, new in copies.items() if old in self.context.active}
        return copy

    def _loop(self, loop: scf.ForOp) -> None:
        active = [variable for variable in variables_of(loop) if variable.argument in self.context.active]
        finals = [self.take(x.result) if is_plain_sum(x) else self.take_whole(x.result) for x in active]
        copy = self._copy(loop)
        *ops, last = copy.body.block.ops
        inner, twins = (
            _Sweep(Builder.before(last), self.context),
            dict(zip(variables_of(loop), variables_of(copy), strict=True)),
        )

        carried: dict[Variable, Variable] = {}
        for variable, final in zip(active, finals, strict=True):
            if isinstance(final, SSAValue):
                carried[variable] = add_variable(copy, final, f"d{variable.argument.name_hint or 'state'}")
                inner.give(twins[variable].yielded, Cotangent(carried[variable].argument))
            else:
                inner.give(twins[variable].yielded, final)
                self.give(variable.initial, final)
        inner.run(ops)
        for variable, cotangent in carried.items():
            cotangent.set_yielded(inner.take_whole(twins[variable].argument))
            self.give(variable.initial, Cotangent(cotangent.result))
        self._bring_out([inner], copy)
        if carried:
            reindex(copy, lambda b, step: b.sub(b.sub(b.add(copy.lb, copy.ub), 1), step))

    def _branch(self, op: scf.IfOp) -> None:
        finals = [self.take(result) for result in op.results]
        copy, sweeps = self._copy(op), list[_Sweep]()
        for arm in [region.block for region in copy.regions if region.blocks]:
            *ops, last = arm.ops
            sweeps.append(inner := _Sweep(Builder.before(last), self.context))
            for value, final in zip(last.operands, finals, strict=False):
                inner.give(value, final)
            inner.run(ops)
        self._bring_out(sweeps, copy)

    def _bring_out(self, sweeps: Sequence["_Sweep"], op: scf.ForOp | scf.IfOp) -> None:
        """Add up what regions give to the values from outside them. Scalars that do not vary in them wait."""
        for value in dict.fromkeys(x for sweep in sweeps for x in sweep.terms if not defined_in(x, op)):
            given = [(sweep.b, x) for sweep in sweeps if (x := sweep.take(value))]
            if len({shape_of(x.tile) for _, x in given}) > 1:
                given = [(b, x.as_scalar(b)) for b, x in given]
            scale, *others = {x.scale.split(lambda atom: is_tile(atom) or defined_in(atom, op))[1] for _, x in given}
            scale = Scale() if others else scale
            terms = [(b, x.keeping(b, scale).tile) for b, x in given]
            zeros = Builder.before(op).constant(0, terms[0][1].type)
            variable = add_variable(op, zeros, f"d{value.name_hint or 'x'}")
            for b, term in terms:
                if isinstance(op, scf.ForOp):
                    variable.set_yielded(b.add(variable.argument, term))
                else:
                    terminator(b.block).operands[len(op.results) - 1] = term
            self.give(value, Cotangent(variable.result, scale))
