"""A traced kernel that derivatives are taken of, and the choice between the forms that each may have."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from attncc.abi import Limits
from attncc.dialects import make_context, tile
from attncc.dialects.control import find
from attncc.dialects.syntax import source_line
from attncc.driver.compiled import CompiledKernel
from attncc.driver.derivative import Derivative, Observer
from attncc.driver.lowering import Options, kernel_of, paused_collector
from attncc.errors import AttnccError, GradientError, ResourceError
from attncc.passes.base import KernelPass, Remark, collect_remarks
from attncc.passes.canonical.tidy import tidying_only_changes
from attncc.passes.gradients.activity import BY_HAND, check_differentiable
from attncc.passes.gradients.buffers import Buffers
from attncc.passes.gradients.pipeline import Form, Wanted, canonical, derivation, forms_of
from attncc.runtime import cache


@contextlib.contextmanager
def _as_gradient_error(compiled: CompiledKernel) -> Iterator[None]:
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
    """A traced kernel in canonical form. It is right for launches within its `limits`."""

    def __init__(self, traced: CompiledKernel, names: Sequence[str], options: Options):
        self.traced, self.names, self.options = traced, names, options
        with _as_gradient_error(traced):
            self.module = traced.imported.clone()
            Buffers(self.module)  # while the kernel still has all its parameters
            _run(canonical(options.unbounded), self.module)
        self.kernel = kernel_of(self.module)
        self.limits = Limits(self.kernel.limit_sources)
        self.kernel.properties.pop("limits", None)
        self.axes = {op.axis.value.data for op in find(self.kernel, tile.ProgramIdOp)}
        self.fitted: dict[tuple[Wanted, bool, bool], Derivative] = {}
        """What `fit` has chosen."""
        self._derivatives: dict[tuple[Wanted, Form | None], Derivative | GradientError] = {}
        self._deriving = threading.RLock()

    def derivative(self, wanted: Wanted, form: Form | None = None) -> Derivative:
        """In the best form unless another is named. All have the same forward kernel and the same records."""
        with self._deriving:
            if (wanted, form) not in self._derivatives:
                try:
                    made = self._derive(wanted, form) if form else self.derivative(wanted, forms_of(wanted)[0])
                except GradientError as error:
                    made = error.with_traceback(None)  # whose frames hold the launch's tensors
                self._derivatives[wanted, form] = made
        if isinstance(found := self._derivatives[wanted, form], GradientError):
            raise GradientError(found.message, found.where, found.way_out) from found.__cause__
        return found

    def _derive(self, wanted: Wanted, form: Form) -> Derivative:
        def derive(observe: Observer | None) -> tuple[ModuleOp, list[Remark]]:
            module = self.module.clone()
            return module, _run(derivation(wanted, form, self.options.target), module, observe)

        with _as_gradient_error(self.traced):
            check_differentiable(self.kernel, wanted.inputs, wanted.outputs, self.options.overlapping)
            return Derivative(derive, self.traced.trace, self.names, self.options, form.may_shrink)

    def fit(self, wanted: Wanted, args: Sequence[Any], assemble: bool) -> Derivative:
        """The best form that suits these arguments and that fits the chip, with its kernels compiled."""
        best = self._fit(wanted, self.derivative(wanted).holds_for(args), assemble)
        return best if best.holds_for(args) else self._fit(wanted, False, assemble)  # each form assumes its own

    def _fit(self, wanted: Wanted, may_widen: bool, assemble: bool) -> Derivative:
        key = wanted, may_widen, assemble
        if key not in self.fitted:
            with self._deriving, _as_gradient_error(self.traced):
                forms = [form for form in forms_of(wanted) if may_widen or not form.wide]
                entry = cache.key_for("form", self.traced.trace, self.options, key)
                known = cache.load(entry) or 0  # it spares a later process the forms that do not fit
                index, self.fitted[key] = self._first_that_fits(wanted, forms[known:], assemble)
                if index:
                    cache.store(entry, known + index)
        return self.fitted[key]

    def _first_that_fits(self, wanted: Wanted, forms: Sequence[Form], assemble: bool) -> tuple[int, Derivative]:
        """Kernels step down only if no form can do without that."""
        failed: list[tuple[str, bool]] = []
        for index, form in enumerate(forms):
            derivative = self.derivative(wanted, form)
            if (attempt := (derivative.text, form.may_shrink)) in failed or not derivative.is_schedulable(assemble):
                failed.append(attempt)
            elif not (form.wide and assemble and derivative.is_serialised):
                return index, derivative
        *larger, smallest = (self.derivative(wanted, form) for form in forms_of(wanted) if form.may_shrink)
        for derivative in larger:
            with contextlib.suppress(ResourceError):
                return 0, derivative.compiled_somehow(assemble)
        return 0, smallest.compiled_somehow(assemble)
