"""Derive a traced kernel's backward pass, and keep the kernels that come of it."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Self

from xdsl.dialects.builtin import ModuleOp

from attncc.abi import Limits, Source, evaluator, expression
from attncc.dialects import make_context, tile
from attncc.dialects.control import find
from attncc.dialects.syntax import source_line
from attncc.driver.compiled import CompiledKernel
from attncc.driver.generated import Generated
from attncc.driver.lowering import Options, kernel_of, paused_collector
from attncc.errors import AttnccError, GradientError, ResourceError, UnsupportedError
from attncc.passes.base import KernelPass, Remark, collect_remarks
from attncc.passes.canonical.tidy import tidying_only_changes
from attncc.passes.gradients.activity import BY_HAND, check_differentiable
from attncc.passes.gradients.base import Job, job_of
from attncc.passes.gradients.buffers import Buffer, Buffers, grid_of
from attncc.passes.gradients.pipeline import Wanted, canonical, derivation

Observer = Callable[[str, ModuleOp], None]


@contextlib.contextmanager
def as_gradient_error(compiled: CompiledKernel) -> Iterator[None]:
    """Whatever stops the backward pass from being made leaves the forward pass as it is."""
    try:
        yield
    except GradientError:
        raise
    except AttnccError as error:
        message, way_out = f"`{compiled.name}` cannot be differentiated: {error.message}", error.way_out or "change it"
        raise GradientError(message, error.where, f"{way_out}, {BY_HAND}") from None
    except (OSError, Warning):
        raise
    except Exception as error:
        message = f"attncc failed to differentiate `{compiled.name}` with {type(error).__name__}, a fault of its own"
        where = source_line(kernel_of(compiled.imported))
        raise GradientError(message, where, f"report it with the kernel, {BY_HAND}") from error


def _run(passes: Sequence[KernelPass], module: ModuleOp, observe: Observer | None = None) -> list[Remark]:
    context = make_context()
    with collect_remarks() as remarks, tidying_only_changes(), paused_collector():
        for step in passes:
            step.apply(context, module)
            if observe:
                module.verify()
                observe(step.name, module)
    return remarks


class Differentiable:
    """A traced kernel in the form that derivatives are taken of. It is right for launches within its `limits`."""

    def __init__(self, traced: CompiledKernel, names: Sequence[str], options: Options):
        self.traced, self.names, self.options = traced, names, options
        with as_gradient_error(traced):
            self.module = traced.imported.clone()
            Buffers(self.module)  # while the kernel still has all its parameters
            _run(canonical(options.unbounded), self.module)
        self.kernel = kernel_of(self.module)
        self.limits = Limits(self.kernel.limit_sources)
        self.kernel.properties.pop("limits", None)
        self.axes = {op.axis.value.data for op in find(self.kernel, tile.ProgramIdOp)}
        self._derivatives: dict[Wanted, Derivative | GradientError] = {}
        self.fitted: dict[tuple[Wanted, bool], Derivative] = {}
        """What `fit` has chosen."""
        self._deriving = threading.RLock()

    def derive(self, wanted: Wanted, observe: Observer | None = None) -> tuple[ModuleOp, list[Remark]]:
        with as_gradient_error(self.traced):
            check_differentiable(self.kernel, wanted.inputs, wanted.outputs, self.options.overlapping)
            module = self.module.clone()
            return module, _run(derivation(wanted, self.options.target), module, observe)

    def derivative(self, wanted: Wanted) -> "Derivative":
        with self._deriving:
            if wanted not in self._derivatives:
                try:
                    self._derivatives[wanted] = Derivative(self, wanted)
                except GradientError as error:
                    self._derivatives[wanted] = error.with_traceback(None)  # whose frames hold the launch's tensors
        if isinstance(found := self._derivatives[wanted], GradientError):
            raise GradientError(found.message, found.where, found.way_out) from found.__cause__
        return found

    def fit(self, wanted: Wanted, assemble: bool) -> "Derivative":
        """One form of the derivative, with its kernels compiled."""
        if (wanted, assemble) not in self.fitted:
            with self._deriving, as_gradient_error(self.traced):
                self.fitted[wanted, assemble] = self._first_that_fits(wanted.forms(), assemble)
        return self.fitted[wanted, assemble]

    def _first_that_fits(self, forms: Sequence[Wanted], assemble: bool) -> "Derivative":
        """Kernels step down only if no form can do without that."""
        for derivative in map(self.derivative, forms):
            if derivative.is_schedulable(assemble):
                return derivative
        for derivative in map(self.derivative, forms[:-1]):
            with contextlib.suppress(ResourceError):
                return derivative.compiled_somehow(assemble)
        return self.derivative(forms[-1]).compiled_somehow(assemble)


class Step:
    """One of a derivative's kernels."""

    def __init__(self, kernel: tile.KernelOp, generated: Generated):
        self.job: Job = job_of(kernel)
        self.generated, self.buffers = generated, Buffers(kernel).used_by(kernel)
        self.grid = host_function(grid_of(kernel))

    def uses(self, kind: str) -> bool:
        return any(buffer.kind == kind for buffer in self.buffers)


@functools.cache
def host_function(sources: tuple[Source, ...]) -> Callable[[Sequence[object]], Sequence[int]]:
    """Integers as a function of the arguments, buffers included."""
    evaluate = evaluator(map(expression, sources))
    return lambda args: evaluate(args, (), None)


class Derivative:
    """The kernels of one backward pass, in the order in which they run, and the forward kernel that goes with them."""

    def __init__(self, origin: Differentiable, wanted: Wanted):
        self._origin, self._wanted = origin, wanted
        module, self.remarks = origin.derive(wanted)
        self.first_buffer, self.buffers = Buffers(module).first, Buffers(module).all
        given = [*origin.names[: self.first_buffer]]
        names = [*given, *(f"{buffer.kind} {buffer.index}" for buffer in self.buffers)]
        steps: list[Step] = []
        for kernel in find(module, tile.KernelOp):
            job = job_of(kernel)
            options = replace(
                origin.options, unbounded=(), overlapping=origin.options.overlapping if job == "forward" else ()
            )
            repeats = sum(step.job == job for step in steps)
            name = kernel.kind.data if job == "forward" else f"{kernel.kind.data}_{job}{repeats + 1 if repeats else ''}"
            steps.append(Step(kernel, Generated(kernel, name, origin.traced.trace, options, names)))
        self.forward = next(step for step in steps if step.job == "forward")
        self.count = next((step for step in steps if step.job == "count"), None)
        self.measure = next((step for step in steps if step.job == "measure"), None)
        self.steps = [step for step in steps if step not in (self.forward, self.count, self.measure)]
        self.repeats: dict[object, frozenset[int]] = {}
        """For each shape of launch that has been counted, the outputs of which some element is stored twice."""

    @property
    def all_steps(self) -> list[Step]:
        return [*filter(None, [self.count, self.measure]), *self.steps]

    def is_schedulable(self, assemble: bool) -> bool:
        """Compiles the kernels side by side, starting with those that may not be."""
        kernels = sorted((step.generated for step in self.all_steps), key=lambda kernel: not kernel.has_matmuls)
        try:
            for kernel in kernels:
                kernel.start(assemble)
            for kernel in kernels:
                kernel.compiled(assemble)
        except UnsupportedError:
            return False
        return True

    def compiled_somehow(self, assemble: bool) -> Self:
        for step in self.all_steps:
            step.generated.compiled_somehow(assemble)
        return self

    @functools.cached_property
    def ir(self) -> dict[str, str]:
        """All the kernels after each pass that makes them, by the name of the pass."""
        stages: dict[str, str] = {}
        self._origin.derive(self._wanted, lambda name, module: stages.update({name: f"{module!s}\n"}))
        return stages

    def used(self, kind: str) -> list[Buffer]:
        """The buffers of a kind that the backward kernels use."""
        return [x for x in self.buffers if x.kind == kind and any(x in step.buffers for step in self.steps)]
