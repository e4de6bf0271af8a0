import functools
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.dialects.builtin import i32
from xdsl.ir import Operation, SSAValue

from attncc.dialects import tile
from attncc.dialects.builder import Builder, Values, named
from attncc.dialects.control import defining_op, erase, find, inputs_of, variables_of
from attncc.dialects.types import is_tile
from attncc.passes.analysis.match import number, operands
from attncc.passes.analysis.memory import Write, in_loop
from attncc.passes.analysis.slices import first_effect, recompute
from attncc.passes.canonical.tidy import remove_dead_code
from attncc.passes.gradients.activity import keep_only
from attncc.passes.gradients.base import BackwardPass, sibling
from attncc.passes.gradients.bounds import latest_end
from attncc.passes.gradients.buffers import Buffers, set_grid, size_along
from attncc.passes.gradients.staging import stage, stage_outputs
from attncc.passes.gradients.sums import move_to_memory
from attncc.passes.gradients.sweeps import choose_axis, shared_along, trend, varying
from attncc.passes.grid.align_programs import program_ids
from attncc.passes.masks.skip_empty_tiles import bisect
from attncc.passes.rewriting.masking import narrow_mask
from attncc.target import target_named


@dataclass(frozen=True)
class ExchangeLoopsPass(BackwardPass):
    """Exchange a loop with the axis of the grid along which programs add to the same tiles, so that one holds them.

    Before:  %i = program_id                        After:  %j = program_id
             %dq = scf.for %j = 0 to %i + 1 {               %dk = scf.for %i = %j to %programs {
               add %dk_term to memory at %j                   add %dq_term to the sums of %i
               yield %dq + %dq_term                           yield %dk + %dk_term
             }                                              }
             add %dq to memory at %i                        add %dk to memory at %j

    That gives up to three kernels. The first stages what each old program computed before its loop, the second is
    the exchanged one, and the third does what came after the loop. If the sums must be added `in_order`, the third
    keeps a loop of its own for them. A loop that adds nothing to memory stays as it is, but is spared the outputs,
    which only a staging kernel reads.
    """

    name = "attn-exchange-loops"
    arch: str = "sm90"
    in_order: bool = False

    def run(self, kernel: tile.KernelOp) -> None:
        kinds = {buffer.kind for buffer in Buffers(kernel).used_by(kernel)}
        if "tape" in kinds:
            return  # only a window of the grid is in flight at a time
        for loop in (loop for loop in find(kernel, scf.ForOp) if not in_loop(loop)):
            if additions := [op for op in loop.walk() if isinstance(op, Write)]:
                with self.unless_declined():
                    axis = choose_axis(kernel, loop, additions)
                    self._exchange(kernel, loop, axis, additions)
                    self.remark(loop, f"a program holds one step's tiles, and goes along grid axis {axis}")
            elif "output" in kinds and find(loop, tile.DotOp):
                stage_outputs(kernel, loop)

    def _exchange(self, kernel: tile.KernelOp, loop: scf.ForOp, axis: int, additions: Sequence[Write]) -> None:
        exchanged, copies = sibling(kernel, "exchanged")
        twin = defining_op(copies[loop.body.block.args[0]])
        assert isinstance(twin, scf.ForOp)
        keep_only(exchanged, list(twin.walk()))
        for op in additions:
            erase(op)
        for adder, reader in () if self.in_order else zip(variables_of(twin), variables_of(loop), strict=True):
            move_to_memory(adder, reader, in_thread_order=not target_named(self.arch).tensor_columns)
        remove_dead_code(exchanged)
        stage(exchanged, twin, varying(exchanged, twin, axis))
        remove_dead_code(exchanged)
        _Exchange(exchanged, twin, axis).run()


class _Exchange:
    """Sorts the ops, in order, into those that a program does once and those that it does in each of its new steps."""

    def __init__(self, kernel: tile.KernelOp, loop: scf.ForOp, axis: int):
        self.kernel, self.loop, self.axis = kernel, loop, axis
        self.latest_end, self.ids = latest_end(kernel, loop), program_ids(kernel, axis)
        self.differs = varying(kernel, loop, axis)
        self.held = shared_along(kernel, loop, axis, [op for op in loop.walk() if isinstance(op, Write)])
        self.old, self.stepped = list(kernel.body.block.ops), list[Operation]()
        self.b = Builder.at_end(kernel.body.block)
        self.first, self.end = self.b.constant(0), size_along(self.b, kernel, axis)
        """The old programs that get as far as the op that is being sorted."""
        self.may_be_idle = False

    def run(self) -> None:
        self._sort(self.old)
        for op in self.old:
            if op.parent is self.kernel.body.block and (op is self.loop or op.is_ancestor(self.loop)):
                erase(op)

    def _sort(self, ops: Sequence[Operation]) -> None:
        for op in ops:
            if op is self.loop:
                return self._enter_loop()
            if isinstance(op, scf.IfOp) and op.is_ancestor(self.loop):
                is_true = op.true_region.is_ancestor(self.loop)
                self._narrow(op.cond, is_true)
                return self._sort(list((op.true_region if is_true else op.false_region).ops)[:-1])
            if first_effect(op) or not self.differs.isdisjoint([*op.results, *inputs_of(op)]):
                self.stepped.append(op)
            else:
                self._do_once(op)
        return None

    def _do_once(self, op: Operation) -> None:
        """If no old program would have got here, an access through pointers may be out of bounds."""
        self.b.insert(op)
        for access in op.walk() if self.may_be_idle else ():
            if isinstance(access, tile.LoadOp | tile.AtomicOp):
                narrow_mask(access, Builder.before(access).map("lt", self.first, self.end))

    def _in_program(self, b: Builder, value: SSAValue, program: SSAValue) -> SSAValue:
        return recompute(b, value, dict.fromkeys(self.ids, program), lambda op: op.results[0] in self.differs)

    def _narrow(self, condition: SSAValue, outcome: bool = True) -> None:
        """Keep the programs in which a condition has this outcome."""

        def is_(b: Builder, program: SSAValue, wanted: bool) -> SSAValue:
            value = self._in_program(b, condition, program)
            return value if wanted else b.negate(value)

        b, programs, direction = self.b, (self.first, self.end), trend(condition, self.axis, self.differs)
        if not direction:
            self.end = b.select(is_(b, self.first, outcome), self.end, self.first)
        elif (direction > 0) == outcome:
            self.first = named(bisect(b, programs, self.first, functools.partial(is_, wanted=outcome)), "first")
        else:
            self.end = named(bisect(b, programs, b.sub(self.end, 1), functools.partial(is_, wanted=not outcome)), "end")
        self.may_be_idle = True

    def _enter_loop(self) -> None:
        """With no bound on the steps that the host knows, each program takes every so many of them."""
        b, own = self.b, self.b.value(tile.ProgramIdOp, i32, axis=self.axis)
        if self.latest_end is not None:
            set_grid(self.kernel, self.axis, self.latest_end)
            return self._take_step(own)
        stride = size_along(b, self.kernel, self.axis)
        ends = [self._in_program(b, self.loop.ub, program) for program in (self.first, b.sub(self.end, 1))]
        count = b.map("div", b.add(b.sub(b.map("max", *ends), own), b.sub(stride, 1)), stride)

        def body(inner: Builder, turn: SSAValue, _: Values) -> Values:
            self.b = inner
            self._take_step(inner.add(inner.mul(turn, stride), own))
            return []

        b.for_(0, b.select(b.map("lt", self.first, self.end), count, 0), [], body)
        return None

    def _take_step(self, step: SSAValue) -> None:
        self.loop.body.block.args[0].replace_all_uses_with(named(step, "held"))
        for kind, bound in (("ge", self.loop.lb), ("lt", self.loop.ub)):
            condition = self.b.map(kind, step, bound)
            if bound in self.differs:
                self.differs.add(condition)
            self._narrow(condition)
            if bound in self.differs:
                erase(defining_op(condition))
        self._sort([op for op in list(self.loop.body.ops)[:-1] if op not in self.held])
        terms, factors = zip(*map(self._without_factor, self.held), strict=True)

        def body(b: Builder, own: SSAValue, sums: Values) -> Values:
            # Later passes prove things from `program_id >= 0`, and `max` keeps that in sight.
            program = named(b.map("max", b.add(own, self.first), 0), "program")
            for op in self.stepped:
                b.insert(op)
            for old in self.ids:
                old.replace_all_uses_with(program)
            return [_added(b, total, term) for total, term in zip(sums, terms, strict=True)]

        zeros = [
            named(self.b.constant(0, term.type), op.value.name_hint) for term, op in zip(terms, self.held, strict=True)
        ]
        loop = self.b.for_(0, self.b.sub(self.end, self.first), zeros, body)
        loop.location = self.loop.location
        for op, total, factor in zip(self.held, loop.results, factors, strict=True):
            op.operands[1] = self.b.mul(total, factor) if factor else total
            self._do_once(op)

    def _without_factor(self, addition: Write) -> tuple[SSAValue, SSAValue | None]:
        """What is added, less a scalar factor that can wait until after the loop."""
        pair = operands(addition.value, "mul")
        return (
            (pair[0], pair[1])
            if pair and not is_tile(pair[1]) and pair[1] not in self.differs
            else (addition.value, None)
        )


def _added(b: Builder, total: SSAValue, term: SSAValue) -> SSAValue:
    """A chain of matmuls starts from the total."""
    link = term
    while isinstance(dot := link.owner, tile.DotOp) and dot.parent is b.block and link.has_one_use():
        if number(dot.accumulator) == 0:
            dot.operands[2] = total
            return term
        link = dot.accumulator
    return b.add(total, term)
