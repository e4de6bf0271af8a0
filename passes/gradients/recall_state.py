from collections.abc import Collection, Mapping
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.dialects.builtin import i32
from xdsl.ir import SSAValue

from attncc.abi import Source
from attncc.dialects import grad, tile
from attncc.dialects.builder import Builder, named
from attncc.dialects.control import (
    Variable,
    ancestors,
    find,
    replace,
    variable_of,
    variables_of,
    wrap_uses,
)
from attncc.dialects.types import DescriptorType, PointerType, shape_of
from attncc.passes.analysis.recurrence import is_plain_sum
from attncc.passes.analysis.slices import first_effect, needed_by
from attncc.passes.gradients import slots
from attncc.passes.gradients.activity import active_values, is_active, keep_only, loads_of, refuse, writes_to
from attncc.passes.gradients.base import BackwardPass, sibling
from attncc.passes.gradients.bounds import latest_end
from attncc.passes.gradients.buffers import (
    ONE,
    Buffer,
    Buffers,
    grid_of,
    parameter,
    program_number,
    set_grid,
    size_along,
)
from attncc.passes.gradients.maxima import final_state, find_maxima, freeze, track_position
from attncc.passes.gradients.recover import recover_from_outputs
from attncc.passes.gradients.residues import feel_residue
from attncc.passes.gradients.shadows import base_of, distance, is_address
from attncc.passes.gradients.weights import stand_in


@dataclass(frozen=True)
class RecallStatePass(BackwardPass):
    """Let the backward pass recall what loops carry, where it would have to run them again.

    Before:  %acc, %m, %l = scf.for ... {           After:  (a forward kernel that notes %acc, %m and %l)
               %new = max(%m, rowmax(%s))                   %m, %l = grad.recall(%program), ...
               %p = exp(%s - %new)                          %sum = scf.for ... { %p = exp(%s - %m) / %l ... }
             }                                              %acc = grad.stand_in(%out * %l, %sum * %l)

    How a loop ends is noted by the forward kernel, unless an output gives it back. A running maximum is replaced by its
    final value, which leaves plain sums. Whatever else a loop carries is noted at each step, on a tape, by a kernel
    that runs just before the backward one. Only the writes to `outputs` are kept. The grid has several programs
    only along the `axes`.
    """

    name = "attn-recall-state"
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    axes: tuple[int, ...] = (0, 1, 2)

    def run(self, kernel: tile.KernelOp) -> None:
        for axis in {0, 1, 2} - set(self.axes):
            set_grid(kernel, axis, ONE)
        for op in find(kernel, tile.NumProgramsOp):
            replace(op, [size_along(Builder.before(op), kernel, op.axis.value.data)])
        active = active_values(kernel, self.inputs)
        loops = [loop for loop in find(kernel, scf.ForOp) if is_active(loop, active)]
        records = _Records(kernel, loops)
        keep_only(kernel, writes := writes_to(kernel, self.outputs))
        maxima = find_maxima(kernel, needed_by(writes)[0])
        for loop in loops:
            others = variables_of(loop)
            noted = records.maxima(loop)
            for maximum in (maxima[variable] for variable in noted):
                others = [variable for variable in others if variable not in maximum.variables]
            has_only_sums = all(map(is_plain_sum, others)) and not first_effect(loop)
            for variable in others:
                if not is_plain_sum(variable):
                    records.stand_in_at_steps(variable)
                    self.remark(loop, "this loop carries more than sums, so its steps are undone one by one", False)
                records.stand_in_at_end(variable)
            for variable in noted:
                maximum = maxima[variable]
                position = records.position_of(variable) if maximum.matters else None
                corrects = has_only_sums and maximum.denominator is not None and not maximum.matters
                corrects = corrects and feel_residue(loads_of(kernel, self.inputs), maximum.starts_and_scores)
                freeze(maximum, records.softmax_state(maximum.variables), position, corrects)
                self.remark(loop, "the running maximum is replaced by its final value")
        records.finish()
        recover_from_outputs(kernel)


def _loops_around(loop: scf.ForOp) -> list[scf.ForOp]:
    return [op for op in ancestors(loop) if isinstance(op, scf.ForOp)][::-1]


class _Copy:
    """One of the kernels, with its version of each value of the kernel that they were all copied from."""

    def __init__(self, kernel: tile.KernelOp, values: Mapping[SSAValue, SSAValue]):
        self.kernel, self.values, self.program = kernel, values, program_number(kernel)

    def variable(self, variable: Variable) -> Variable:
        twin = variable_of(self.values.get(variable.result, variable.result))
        assert twin is not None
        return twin

    def loop(self, loop: scf.ForOp) -> scf.ForOp:
        step = loop.body.block.args[0]
        twin = self.values.get(step, step).owner.parent_op()
        assert isinstance(twin, scf.ForOp)
        return twin

    def slot(self, b: Builder, around: Mapping[scf.ForOp, int]) -> SSAValue:
        """For the present step of these loops, which have these numbers."""
        slot = b.map("rem", self.program, parameter(self.kernel, "in_flight")) if around else self.program
        for loop, index in around.items():
            slot = b.add(b.mul(slot, parameter(self.kernel, "steps", index)), self.loop(loop).body.block.args[0])
        return named(slot, "slot")


class _Records:
    """Pairs each recall in the kernel with a note in an earlier one. Records are numbered alike for any `outputs`."""

    def __init__(self, kernel: tile.KernelOp, loops: Collection[scf.ForOp]):
        self.buffers, self.numbers = Buffers(kernel), {loop: index for index, loop in enumerate(loops)}
        self.forward, self.measure, self.search, self.record = (
            _Copy(*sibling(kernel, job)) for job in ("forward", "measure", "search", "record")
        )
        self.backward = _Copy(kernel, {})
        self.noted = {**find_maxima(self.forward.kernel), **find_maxima(self.record.kernel)}
        self.noted |= find_maxima(self.search.kernel)
        self.measured: dict[scf.ForOp, tile.AtomicOp | None] = {}

    def _writer(self, around: Collection[scf.ForOp]) -> _Copy:
        return self.record if around else self.forward

    def _steps(self, loop: scf.ForOp) -> Source:
        index = self.numbers[loop]
        if loop not in self.measured:
            bound, self.measured[loop] = latest_end(self.backward.kernel, loop), None
            self.buffers.number(Buffer("steps", index, sizes=(bound,) if bound else ()))
            if bound is None:
                twin, counter = (
                    self.measure.loop(loop),
                    parameter(self.measure.kernel, "longest", index, PointerType(i32)),
                )
                self.measured[loop] = slots.combine(Builder.before(twin), "max", counter, twin.ub)  # pyright: ignore[reportArgumentType]
        return self.buffers.source("steps", index)

    def _pass_on(self, writer: Builder, value: SSAValue, reader: Builder, loops: list[scf.ForOp]) -> SSAValue:
        """Note a value in the present step of the loops, and recall it there."""
        around, copy = {loop: self.numbers[loop] for loop in loops}, self._writer(loops)
        sizes = [self.buffers.source("in_flight"), *map(self._steps, loops)] if loops else grid_of(copy.kernel)
        number = self.buffers.add("tape" if loops else "record", slots.dtype_of(value.type), shape_of(value), sizes)
        writer.create(grad.NoteOp, value, copy.slot(writer, around), record=number)
        recalled = reader.value(grad.RecallOp, value.type, self.backward.slot(reader, around), record=number)
        return named(recalled, value.name_hint)

    def _stand_in(self, value: SSAValue, loops: list[scf.ForOp]) -> None:
        """A pointer is noted as its distance from its argument, which may have moved by the backward pass."""
        copy = self._writer(loops)
        twin, reader = copy.values[value], Builder.after_definition(value)
        writer = Builder.after_definition(twin)
        if not is_address(value):
            wrap_uses(value, lambda _: stand_in(reader, self._pass_on(writer, twin, reader, loops), value))
            return
        base = None if isinstance(value.type, DescriptorType) else base_of(self.backward.kernel, value)
        if base is None:
            way_out = "carry an offset, and add it to the tensor in each step"
            raise refuse(
                reader.block.parent_op() or copy.kernel, "a loop carries an address of several tensors", way_out
            )
        noted = distance(writer, copy.values[base], twin)
        value.replace_all_uses_with(reader.map("offset", base, self._pass_on(writer, noted, reader, loops)))

    def stand_in_at_end(self, variable: Variable) -> None:
        assert isinstance(variable.op, scf.ForOp)
        self._stand_in(variable.result, _loops_around(variable.op))

    def stand_in_at_steps(self, variable: Variable) -> None:
        assert isinstance(variable.op, scf.ForOp)
        self._stand_in(variable.argument, [*_loops_around(variable.op), variable.op])

    def maxima(self, loop: scf.ForOp) -> list[Variable]:
        """The variables of a loop whose state can be noted as that of a softmax."""
        copy = self._writer(_loops_around(loop))
        return [variable for variable in variables_of(loop) if copy.variable(variable) in self.noted]

    def softmax_state(self, variables: list[Variable]) -> dict[Variable, SSAValue]:
        """The final maximum and sums, before the loop."""
        loop = variables[0].op
        assert isinstance(loop, scf.ForOp)
        around = _loops_around(loop)
        maximum = self.noted[self._writer(around).variable(variables[0])]
        writer, reader = Builder.after(maximum.softmax.loop), Builder.before(loop)
        state = [self._pass_on(writer, value, reader, around) for value in final_state(writer, maximum)]
        return dict(zip(variables, state, strict=True))

    def position_of(self, maximum: Variable) -> SSAValue:
        """Where it was found. That takes long and is seldom needed, so the forward kernel is spared it."""
        assert isinstance(maximum.op, scf.ForOp)
        around, reader = _loops_around(maximum.op), Builder.before(maximum.op)
        softmax = self.noted[(self.record if around else self.search).variable(maximum)].softmax
        position, writer = track_position(softmax), Builder.after(softmax.loop)
        if around:
            return self._pass_on(writer, position, reader, around)
        number = self.buffers.add(
            "staged", slots.dtype_of(position.type), shape_of(position), grid_of(self.search.kernel)
        )
        writer.create(grad.NoteOp, position, self.search.program, record=number)
        return named(reader.value(grad.RecallOp, position.type, self.backward.program, record=number), "position")

    def finish(self) -> None:
        keep_only(self.measure.kernel, [op for op in self.measured.values() if op])
        for copy in (self.search, self.record):
            keep_only(copy.kernel, find(copy.kernel, grad.NoteOp))
