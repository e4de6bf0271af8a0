"""`attncc.jit`: specialise a launch's arguments, find or compile the kernel, and run it."""

import contextlib
import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, overload

import torch
from triton.backends.nvidia.compiler import CUDAOptions
from triton.compiler.compiler import ASTSource
from triton.runtime.jit import JITCallable, JITFunction, MockTensor

from attncc.driver import autograd
from attncc.driver.call import Call, Grid, run_in_simulator, target_for
from attncc.driver.compiled import CompiledKernel
from attncc.driver.differentiable import Differentiable
from attncc.driver.lowering import Options
from attncc.driver.stock import StockKernel, TooBigError, expected_loss, other_gpu, warn_of_other_gpu
from attncc.driver.warm import Warm
from attncc.errors import CompileError, LaunchError, ResourceError, StepDownWarning, UnsupportedError, diagnostic
from attncc.frontend import promises
from attncc.frontend.accesses import Accesses
from attncc.frontend.captures import Captures
from attncc.frontend.trace import Trace, binder_for, definition_line, flattened, specialise, trace
from attncc.runtime import checks
from attncc.runtime.signature import classifier
from attncc.schedule import Schedule
from attncc.target import SM90, Target, target_named
from attncc.triton_versions import rounds_on_load

_HINTS = {field.name for field in fields(CUDAOptions)} - {"arch"}
"""Triton's launch options. Most matter only if the kernel steps down to stock Triton."""


def _needs_gradients(tensors: Mapping[int, torch.Tensor]) -> bool:
    return any(tensor.requires_grad for tensor in tensors.values()) and autograd.is_recording()


class Kernel(JITFunction):
    """A Triton function that attncc compiles. It is a `JITFunction`, so it can be a helper or be autotuned."""

    def __init__(self, fn: Callable[..., Any], strict: bool, schedule: Schedule, **triton_options: Any):
        super().__init__(fn, **triton_options)
        self.strict, self.schedule = strict, schedule
        self.hints: dict[str, Any] = {"debug": True} if self.debug else {}
        self._variants: dict[Any, tuple[CompiledKernel, Captures]] = {}
        self._started: dict[Any, tuple[CompiledKernel, Captures]] = {}
        """The variants that `start` has begun, and that no launch has asked for yet."""
        self._traced: dict[Any, tuple[CompiledKernel, Captures]] = {}
        self.differentiable: dict[tuple[CompiledKernel, Options], Differentiable] = {}
        self._compiling = threading.RLock()
        self.classify = classifier(self.signature, {param.name for param in self.params if param.is_constexpr})
        self._warm: dict[Hashable, Warm] = {}

    def repr(self, _: Any) -> str:
        """The kernel's symbol. PTX allows only ASCII."""
        return "".join(letter if letter.isascii() else f"u{ord(letter):04x}" for letter in super().repr(_))

    @functools.cached_property
    def _binder(self) -> Callable[..., Any]:
        return binder_for(self, SM90)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        try:
            bound, specialisation, hints = self._binder(*args, **kwargs)
        except (TypeError, KeyError, OverflowError, RuntimeError) as error:
            reason = str(error).replace("dynamic_func", self.__name__)
            way_out = (
                "a kernel takes tensors, tensor descriptors, 64-bit numbers, None, tuples of those, and constexprs"
            )
            raise LaunchError(f"bad arguments for `{self.__name__}`: {reason}", way_out=way_out) from None
        schedule = hints.pop("schedule", None) or self.schedule
        if unknown := hints.keys() - _HINTS:
            raise LaunchError(f"`{self.__name__}` has no parameter or option named {', '.join(sorted(unknown))}")
        if not isinstance(schedule, Schedule):
            raise LaunchError(f"`schedule` must be an attncc.Schedule, not {schedule!r}")
        leaves = list(flattened(bound.values()))
        if any(map(rounds_on_load, leaves)):
            raise LaunchError("a descriptor that rounds to tf32 is not supported", way_out="round in the kernel")
        return Call(bound, specialisation, self.hints | hints, schedule, leaves)

    def compile(self, *args: Any, arch: str = "sm90", grid: Any = None, **kwargs: Any) -> CompiledKernel:
        """Compile for the types of these arguments, without a GPU. A `torch.dtype` may stand for a tensor."""
        call = self.bind([MockTensor.wrap_dtype(arg) for arg in args], kwargs)
        return self.prepare(call, target_named(arch), checks.tensors_in(call.args), True, call.grid(grid or (1,)))

    def run(self, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> CompiledKernel:
        if warmup:
            return self.compile(*args, grid=grid, **kwargs)
        for hook in self.pre_run_hooks:
            hook(*args, **kwargs)
        try:
            values, key = self.classify(*args, **kwargs)
            warm = self._warm.get(key)
        except (TypeError, AttributeError):  # the full path says what is wrong
            values, key, warm = (), None, None
        if warm is not None and not warm.captures.changed():
            leaves = warm.args_of(values)
            if _needs_gradients(tensors := warm.tensors_in(leaves)):
                return self._run_cold(self.bind(args, kwargs), grid, key)
            sizes = checks.normal_grid(grid(dict(zip(self.arg_names, values, strict=True))) if callable(grid) else grid)
            if (compiled := warm.kernel_for(leaves, tensors, sizes)) is not None:
                compiled.launcher(leaves, sizes, warm.device)
                return compiled
        return self._run_cold(self.bind(args, kwargs), grid, key)

    def _run_cold(self, call: Call, grid: Any, key: Hashable) -> CompiledKernel:
        tensors = checks.tensors_in(call.args)
        grid = call.grid(grid)
        if _needs_gradients(tensors):
            return autograd.record(self, call, grid)
        return self.launch(call, grid, key)

    def launch(self, call: Call, grid: Grid, key: Hashable = None) -> CompiledKernel:
        """Launch the kernel as it is written. With a `key`, later launches of its class will be warm."""
        tensors, device = checks.tensors_in(call.args), call.device
        target, on_gpu = target_for(device), device.type == "cuda"
        tried = list(self._tries(call, target, tensors, on_gpu, grid))
        compiled = tried[-1]
        if not on_gpu:
            run_in_simulator(compiled, call.args, call.names, grid)
        else:
            compiled.launcher(call.args, grid, device.index)
            if key is not None:
                self._warm_for(key, call, target).keep(tried)
        return compiled

    def _warm_for(self, key: Hashable, call: Call, target: Target) -> Warm:
        usual, captures = self._variant(call, Options(target, call.schedule), True)
        if (warm := self._warm.get(key)) is None or warm.captures is not captures:
            warm = self._warm[key] = Warm(call, usual.written, captures)
        return warm

    def prepare(
        self,
        call: Call,
        target: Target,
        tensors: dict[int, torch.Tensor],
        assemble: bool,
        grid: Sequence[int] = (1, 1, 1),
    ) -> CompiledKernel:
        """The kernel for this call, which allows for arguments that overlap and for indices that could wrap around."""
        *_, compiled = self._tries(call, target, tensors, assemble, grid)
        return compiled

    def _tries(
        self, call: Call, target: Target, tensors: dict[int, torch.Tensor], assemble: bool, grid: Sequence[int]
    ) -> Iterator[CompiledKernel]:
        """Variants that assume less and less, until one is right for this call."""
        options = Options(target, call.schedule)
        yield (compiled := self._variant(call, options, assemble)[0])
        if overlapping := checks.overlapping(call.args, tensors, compiled.written):
            options = replace(options, overlapping=overlapping)
            yield (compiled := self._variant(call, options, assemble)[0])
        while too_large := compiled.limits.exceeded_by(call.args, grid):
            options = replace(options, unbounded=(*options.unbounded, *too_large))
            yield (compiled := self._variant(call, options, assemble)[0])

    def traced(self, call: Call, target: Target | None = None) -> CompiledKernel:
        """The kernel for this call, with no more done than Triton's front end."""
        options = Options(target or target_for(call.device), call.schedule)
        if (key := self._key(call, options, False)) not in self._traced or self._traced[key][1].changed():
            with self._compiling:
                self._traced[key] = self._trace(call, options)
        return self._traced[key][0]

    def accesses(self, call: Call) -> Accesses:
        """The arguments that this call may read, and those that it may write."""
        return self.traced(call).accesses

    def start(self, device: torch.device, *args: Any, **kwargs: Any) -> bool:
        """Begin to compile for a launch on a GPU, without waiting for the back end. Returns whether there was need."""
        call = self.bind(args, kwargs)
        options = Options(target_for(device), call.schedule)
        if (key := self._key(call, options, True)) in self._variants:
            return False
        with self._compiling:
            if key in self._variants or key in self._started:
                return False
            compiled, _ = self._started[key] = self._trace(call, options)
            return compiled.start()

    def _key(self, call: Call, options: Options, assemble: bool) -> Hashable:
        constants = [type(call.bound[param.name]) for param in self.params if param.is_constexpr]
        return *call.specialisation, *constants, options, assemble, call.debug, promises.unkept_option(call.hints)

    def _variant(self, call: Call, options: Options, assemble: bool) -> tuple[CompiledKernel, Captures]:
        key = self._key(call, options, assemble)
        try:
            entry = self._variants.get(key)
        except TypeError:
            raise LaunchError(f"the constexprs of `{self.__name__}` must be hashable", way_out="use a tuple") from None
        if entry is None or entry[1].changed():
            with self._compiling:
                if self._variants.get(key) is entry:
                    started = self._started.pop(key, None)
                    traced, captures = started if started and not started[1].changed() else self._trace(call, options)
                    self._variants[key] = self._compile(traced, call, options, assemble), captures
                entry = self._variants[key]
        compiled, captures = entry
        return compiled.with_hints(call.hints) if isinstance(compiled, StockKernel) else compiled, captures

    def _trace(self, call: Call, options: Options) -> tuple[CompiledKernel, Captures]:
        """Run Triton's front end, and note what the kernel read from outside itself."""
        captures = Captures([self, *(arg for arg in call.args if isinstance(arg, JITCallable))])
        source = specialise(self, options.target, call.bound, call.specialisation)
        return self._wrap(trace(source, options.target, call.debug), source, call, options), captures

    def _wrap(self, traced: Trace, source: ASTSource, call: Call, options: Options) -> CompiledKernel:
        if not options.target.is_scheduled:
            return StockKernel(traced, options, call.names, source, call.hints, other_gpu(options.target))
        return CompiledKernel(self.__name__, traced, options, call.names)

    def _compile(self, compiled: CompiledKernel, call: Call, options: Options, assemble: bool) -> CompiledKernel:
        """Finish a traced kernel. It goes to stock Triton if the schedule asks, if it must, or if it would lose."""
        if not options.target.is_scheduled:  # that is no fault of the kernel's, so a strict one runs too
            warn_of_other_gpu(options.target)
            return compiled
        if reason := call.schedule.stock:
            asked = UnsupportedError(reason, definition_line(self))
            if self.strict:
                message = f"`{self.__name__}` is strict, and its schedule asks for stock Triton: {reason}"
                raise UnsupportedError(message, asked.where, "leave out `strict`, or the schedule's `stock`")
            return self._on_stock_triton(compiled, call, options, asked)
        try:
            promises.check_options(call.hints)
            compiled.prepare(assemble)
        except UnsupportedError as error:
            error.where = error.where or definition_line(self)
            if self.strict and isinstance(error, ResourceError):
                raise TooBigError(error.message, error.where, error.way_out) from None
            if self.strict:
                raise
            self._warn_of_step_down(error)
            return self._on_stock_triton(compiled, call, options, error)
        if not self.strict and call.schedule == Schedule() and (loss := expected_loss(compiled, assemble)):
            with contextlib.suppress(CompileError):  # a slow kernel is better than none
                stock = self._on_stock_triton(compiled, call, options, loss)
                stock.prepare(assemble)
                self._warn_of_step_down(loss)
                return stock
        return compiled

    def _warn_of_step_down(self, reason: UnsupportedError) -> None:
        message = f"`{self.__name__}` steps down to stock Triton: {reason.message}"
        warnings.warn(diagnostic("warning", message, reason.where, reason.way_out), StepDownWarning, stacklevel=9)

    def _on_stock_triton(
        self, traced: CompiledKernel, call: Call, options: Options, reason: UnsupportedError
    ) -> StockKernel:
        source = specialise(self, options.target, call.bound, call.specialisation)
        return StockKernel(traced.trace, options, call.names, source, call.hints, reason)


@overload
def jit(
    fn: Callable[..., Any], *, strict: bool = False, schedule: Schedule | None = None, **options: Any
) -> Kernel: ...


@overload
def jit(
    *, strict: bool = False, schedule: Schedule | None = None, **options: Any
) -> Callable[[Callable[..., Any]], Kernel]: ...


def jit(
    fn: Callable[..., Any] | None = None, *, strict: bool = False, schedule: Schedule | None = None, **options: Any
) -> Kernel | Callable[[Callable[..., Any]], Kernel]:
    """Use in place of `triton.jit`, on a plain function or on one that is already decorated.

    A kernel that attncc cannot specialise runs on stock Triton with a warning, or with `strict` is an error.
    Other options, such as `do_not_specialize`, are Triton's.
    """
    if fn is None:
        return functools.partial(jit, strict=strict, schedule=schedule, **options)
    if isinstance(fn, JITFunction):
        names = "do_not_specialize", "do_not_specialize_on_alignment", "debug"
        inherited = {name: getattr(fn, name) for name in names}
        fn, schedule, options = fn.fn, schedule or getattr(fn, "schedule", None), inherited | options
    if not inspect.isfunction(fn):
        way_out = "put @triton.autotune and @triton.heuristics above @attncc.jit, not below it"
        raise CompileError(f"attncc.jit needs a Python function, not {fn!r}", way_out=way_out)
    try:
        return Kernel(fn, strict, schedule or Schedule(), **options)
    except ValueError:
        raise CompileError(f"the source of `{fn.__name__}` cannot be read", way_out="define it in a file") from None
