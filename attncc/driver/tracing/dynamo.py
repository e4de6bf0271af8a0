"""How Dynamo traces a launch. All use of its private names is in this file.

Dynamo runs a function's bytecode on *variables*, which stand for Python's values, and `VariableBuilder._wrap` chooses
the variable for each value that comes from outside. We take over that choice for attncc's kernels, and for the two ways
to make a `TensorDescriptor`. `tx` is Dynamo's interpreter.
"""

# These names are private, and their signatures differ between versions of PyTorch.
# pyright: reportIncompatibleMethodOverride=false, reportPrivateImportUsage=false

import dataclasses
import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from torch._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._dynamo.variables import (
    ConstantVariable,
    CreateTMADescriptorStableVariable,
    LambdaVariable,
    SymNodeVariable,
    TensorVariable,
    TMADescriptorStableVariable,
    UserDefinedClassVariable,
    UserDefinedObjectVariable,
    VariableTracker,
)
from torch._dynamo.variables.builder import VariableBuilder, wrap_fx_proxy
from torch._dynamo.variables.functions import TritonKernelVariable
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.tools.tensor_descriptor import TensorDescriptor

from attncc.driver.kernel import Kernel
from attncc.driver.tracing import ops
from attncc.driver.tracing.launches import Compound, Gap, TracedLaunch, Values, Variant, register
from attncc.driver.tuning import Autotuned
from attncc.errors import LaunchError
from attncc.schedule import Schedule


@functools.cache
def install() -> None:
    usual = VariableBuilder._wrap

    def wrap(builder: VariableBuilder, value: Any) -> VariableTracker:
        if value is TensorDescriptor:
            builder.install_guards(GuardBuilder.CLASS_MATCH)
            return _DescriptorClass(value, source=builder.source)
        if _is_ours(value):
            builder.install_guards(GuardBuilder.ID_MATCH)
            return _KernelVariable(value, source=builder.source)
        variable = usual(builder, value)
        return _FromTensor() if type(variable) is CreateTMADescriptorStableVariable else variable

    VariableBuilder._wrap = wrap  # pyright: ignore[reportAttributeAccessIssue]
    # Where Dynamo gives up on a function, it tries each one that is called from there. It must stay out of attncc.
    for run in (Kernel.run, Autotuned.run):
        set_code_exec_strategy(run.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


def _is_ours(value: Any) -> bool:
    """Whether it is an attncc kernel, under any decorators. `isinstance` could run code of a lazy object's."""
    while issubclass(type(value), Autotuner | Heuristics | Autotuned):
        value = value.fn
    return issubclass(type(value), Kernel)


def _variable(value: Any) -> VariableTracker:
    """The variable for a value that belongs to a kernel, and so needs no guard of its own."""
    return ConstantVariable.create(value) if ConstantVariable.is_literal(value) else UserDefinedObjectVariable(value)


def _call(tx: Any, function: Any, *args: Any) -> Any:
    """Have Dynamo trace a call. The function and the arguments may be variables, or plain values."""
    return VariableTracker.build(tx, function).call_function(tx, [VariableTracker.build(tx, arg) for arg in args], {})


class _OwnAttributes(VariableTracker):
    """A variable that answers for some attributes itself. PyTorch 2.14 renamed the method that Dynamo asks."""

    def attribute(self, tx: Any, name: str) -> VariableTracker | None:
        raise NotImplementedError

    def var_getattr(self, tx: Any, name: str) -> VariableTracker:
        own = self.attribute(tx, name)
        return super().var_getattr(tx, name) if own is None else own

    def tp_getattro_impl(self, tx: Any, name: str) -> VariableTracker:
        own = self.attribute(tx, name)
        return super().tp_getattro_impl(tx, name) if own is None else own  # pyright: ignore[reportAttributeAccessIssue]


class _KernelVariable(_OwnAttributes, UserDefinedObjectVariable):
    """An object like any other, but for `run`, which is what `kernel[grid](...)` calls."""

    def attribute(self, tx: Any, name: str) -> VariableTracker | None:
        if name != "run":
            return None
        return LambdaVariable(lambda *args, **keywords: _Tracer(tx, self.value, args).trace(keywords))


class _Tracer:
    """Turns the variables of one launch into templates, and puts the launch into the graph."""

    def __init__(self, tx: Any, decorated: Any, args: Sequence[Any]):
        self.tx, self.args = tx, args
        self.layers = [decorated]
        """The decorators, outermost first, and last the kernel."""
        while not isinstance(self.layers[-1], Kernel):
            self.layers.append(self.layers[-1].fn)
        self.kernel: Kernel = self.layers[-1]
        self.positional = dict(zip(self.kernel.arg_names, args, strict=False))
        self.proxies = Values([], [], [])
        """The graph's nodes that fill the gaps."""

    def trace(self, keywords: dict[str, Any]) -> VariableTracker:
        grid, name = keywords.pop("grid"), self.kernel.__name__
        if keywords.pop("warmup").as_python_constant():
            raise LaunchError(f"`{name}.warmup` cannot be traced", way_out="call it outside torch.compile")
        tuners = [layer for layer in self.layers if isinstance(layer, Autotuner)]
        if len(tuners) > 1:
            message = f"torch.compile cannot trace `{name}`, which has more than one triton.autotune"
            raise LaunchError(message, way_out="merge their configurations")

        # The heuristics above a tuner run now. The tuner needs real tensors, so it runs when the graph does.
        depth = self.layers.index(tuners[0]) if tuners else len(self.layers)
        keywords |= self._heuristics(self.layers[:depth], keywords)
        names = [*self.kernel.arg_names, *[""] * len(self.args)]  # binding reports arguments that are too many
        args = [self._argument(name, arg) for name, arg in zip(names, self.args, strict=False)]
        named = {name: self._argument(name, value) for name, value in keywords.items()}
        configs = tuners[0].configs if tuners else [None]
        variants = [self._variant(config, self.layers[depth:], keywords, grid) for config in configs]

        target = next(layer for layer in self.layers if isinstance(layer, Kernel | Autotuned))
        examples = Values(*([proxy.node.meta["example_value"] for proxy in kind] for kind in self.proxies))
        traced = TracedLaunch(target, tuners[0] if tuners else None, args, named, variants, examples)
        call = self.tx.output.create_proxy("call_function", ops.launch, (register(traced), *self.proxies), {})
        wrap_fx_proxy(self.tx, call)
        _refresh_tensors(self.tx)
        return ConstantVariable.create(None)

    def _heuristics(self, layers: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords that the `triton.heuristics` among these layers add."""
        added: dict[str, Any] = {}
        for layer in layers:
            for name, rule in layer.values.items() if isinstance(layer, Heuristics) else ():
                added[name] = _call(self.tx, rule, {**self.positional, **keywords, **added})
        return added

    def _variant(self, config: Any, layers: Sequence[Any], keywords: Mapping[str, Any], grid: Any) -> Variant:
        chosen = config.all_kwargs() if config else {}
        keywords = {**keywords, **{name: _variable(value) for name, value in chosen.items()}}
        added = self._heuristics(layers, keywords)
        if not issubclass(grid.python_type(), tuple | list):
            defaults = {p.name: _variable(p.default) for p in self.kernel.params if p.has_default}
            grid = _call(self.tx, grid, {**defaults, **self.positional, **keywords, **added})
        templates = {name: self._argument(name, value) for name, value in added.items()}
        return Variant(self._template(grid, fixed=False), chosen | templates, config)

    def _argument(self, name: str, variable: Any) -> Any:
        """Constexprs and launch options decide which code runs, so the graph holds for only one value of each."""
        varies = any(param.name == name and not param.is_constexpr for param in self.kernel.params)
        return self._template(variable, fixed=not varies)

    def _template(self, variable: Any, fixed: bool) -> Any:
        variable = variable.realize()
        if isinstance(variable, TensorVariable):
            return self._gap("tensors", variable)
        if isinstance(variable, TritonKernelVariable):  # a helper, passed as a constexpr
            return variable.kernel
        kind: Any = variable.python_type()
        if isinstance(variable, SymNodeVariable):
            if fixed or kind is bool:
                return variable.evaluate_expr()
            return self._gap("floats" if kind is float else "integers", variable)
        if issubclass(kind, tuple | list):
            items = [self._template(item, fixed) for item in variable.unpack_var_sequence(self.tx)]
            return Compound(kind if hasattr(kind, "_fields") else lambda *parts: kind(parts), items)
        if kind in (TensorDescriptor, Schedule):
            return Compound(kind, [self._field(variable, field.name) for field in dataclasses.fields(kind)])
        return variable.guard_as_python_constant()

    def _field(self, owner: Any, name: str) -> Any:
        """Of a descriptor's numbers, only the sizes and the outer strides may vary. A schedule's may not."""
        variable = _call(self.tx, getattr, owner, name)
        if name != "strides":
            return self._template(variable, fixed=name != "shape")
        strides = variable.unpack_var_sequence(self.tx)
        parts = [self._template(stride, fixed=axis == len(strides) - 1) for axis, stride in enumerate(strides)]
        return Compound(lambda *parts: [*parts], parts)

    def _gap(self, kind: Any, variable: Any) -> Gap:
        proxies = getattr(self.proxies, kind)
        proxies.append(variable.as_proxy())
        return Gap(kind, len(proxies) - 1)


def _refresh_tensors(tx: Any) -> None:
    """A launch can make its outputs need a gradient, and all views of them. Dynamo remembers that they needed none."""
    tracer = tx.output.current_tracer
    # The second name is that of PyTorch 2.11.
    for variable in getattr(tracer, "tracked_proxyable_vt", None) or getattr(tracer, "tracked_tensor_or_symint_vt", ()):
        if isinstance(variable, TensorVariable) and not variable.requires_grad:
            example = variable.as_proxy().node.meta.get("example_value")
            if example is not None and example.requires_grad:
                variable.synchronize_attributes(tx)


def _unchecked_descriptor(fields: dict[str, Any]) -> TensorDescriptor:
    descriptor = object.__new__(TensorDescriptor)
    for name, value in fields.items():
        setattr(descriptor, name, value)
    return descriptor


class _DescriptorClass(UserDefinedClassVariable):
    """The constructor checks the tensor's address, which cannot be traced. The checks are made when the graph runs."""

    def call_function(self, tx: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> VariableTracker:
        fields = inspect.signature(TensorDescriptor).bind(*args, **kwargs).arguments
        return _call(tx, _unchecked_descriptor, dict(fields))


class _FromTensor(CreateTMADescriptorStableVariable):
    """`TensorDescriptor.from_tensor`, on a machine with a GPU. Elsewhere Dynamo follows it into the constructor."""

    def call_function(self, tx: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> VariableTracker:
        bound = inspect.signature(TensorDescriptor.from_tensor).bind(*args, **kwargs)
        bound.apply_defaults()
        given = {name: VariableTracker.build(tx, value) for name, value in bound.arguments.items()}
        return _Descriptor(given.pop("tensor"), given.pop("block_shape"), given)


class _Descriptor(_OwnAttributes, TMADescriptorStableVariable):
    """Dynamo's variable, which plain Triton kernels need, has no attributes and forgets options such as `padding`."""

    def __init__(self, tensor: Any, block_shape: Any, options: dict[str, Any], **kwargs: Any):
        super().__init__(tensor, block_shape, **kwargs)
        self.options = options

    def python_type(self) -> type:
        return TensorDescriptor

    def attribute(self, tx: Any, name: str) -> VariableTracker | None:
        if name in ("shape", "strides"):
            return self.tensor.call_method(tx, "size" if name == "shape" else "stride", [], {})
        return {"base": self.tensor, "block_shape": self.block_shape, **self.options}.get(name)

    def reconstruct(self, codegen: Any) -> None:
        """Write the bytecode that makes the real descriptor, for one that outlives the graph."""

        def load_function() -> None:
            codegen.load_import_from(TensorDescriptor.__module__, "TensorDescriptor")
            codegen.load_attr("from_tensor")

        codegen.add_push_null(load_function)
        codegen.foreach(arguments := [self.tensor, self.block_shape, *self.options.values()])
        codegen.call_function(len(arguments), False)
