"""Catches a kernel's launch on its way out of a project's launcher, so that it can be repeated alone."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import triton
from torch.overrides import TorchFunctionMode
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITFunction, KernelInterface
from triton.tools.tensor_descriptor import TensorDescriptor

from swap import h100
from swap.cases import Case, Config, Grid, Inputs


@dataclass(frozen=True)
class Launch:
    """A launch with nothing left to decide."""

    function: JITFunction
    grid: Grid
    arguments: dict[str, Any]
    """By name, with launch options such as `num_warps`."""
    published: bool
    """Whether the project itself would launch it so."""
    pre_hook: Callable[[dict[str, Any]], object] | None

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        bases = {name: x.base if isinstance(x, TensorDescriptor) else x for name, x in self.arguments.items()}
        return {name: x for name, x in bases.items() if isinstance(x, torch.Tensor)}

    def run_hook(self) -> None:
        """An autotuner's hook may shape descriptors, or clear what the kernel adds to."""
        if self.pre_hook:
            self.pre_hook(self.arguments)


@dataclass(frozen=True)
class Caught:
    """A launch as it was written, before autotuners and heuristics."""

    layers: list[Any]
    """The kernel's decorators from the outermost, and last the kernel."""
    grid: Any
    arguments: dict[str, Any]

    @property
    def name(self) -> str:
        return self.layers[-1].__name__

    def configured(self, config: Config, refit: Callable[[dict[str, Any], Grid], Grid] | None = None) -> Launch:
        """Where an autotuner would try its candidates, take the first that agrees with `config`."""
        arguments = {name: copy.copy(x) if isinstance(x, TensorDescriptor) else x for name, x in self.arguments.items()}
        arguments |= config
        published, hook = not config, None
        for layer in self.layers:
            if isinstance(layer, Heuristics):
                for name, heuristic in layer.values.items():
                    arguments[name] = heuristic(arguments)
            elif isinstance(layer, Autotuner):
                agreeing = [own for own in layer.configs if config.items() <= own.all_kwargs().items()]
                chosen: triton.Config = (agreeing or layer.configs)[0]
                arguments |= {**chosen.all_kwargs(), **config}
                published, hook = bool(agreeing), chosen.pre_hook
        grid: Any = self.grid(arguments) if callable(self.grid) else self.grid
        grid = refit(arguments, grid) if refit and not published else grid
        launch = Launch(self.layers[-1], tuple(grid), arguments, published, hook)
        launch.run_hook()
        return launch


@contextlib.contextmanager
def intercepting(handle: Callable[[Caught], object]) -> Iterator[None]:
    """In this block, `kernel[grid](...)` calls `handle` and launches nothing."""

    def launcher(kernel: Any, grid: Any) -> Callable[..., object]:
        layers = [kernel]
        while not isinstance(layers[-1], JITFunction):
            layers.append(layers[-1].fn)
        names = layers[-1].arg_names
        return lambda *args, **kwargs: handle(Caught(layers, grid, dict(zip(names, args, strict=False)) | kwargs))

    with mock.patch.object(KernelInterface, "__getitem__", launcher):
        yield


class _Poisoning(TorchFunctionMode):
    """Fills new tensors with NaN. Reused memory could hold the right result already, and hide a missing store."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        is_empty = func in (torch.empty, torch.empty_like, torch.Tensor.new_empty)
        return result.fill_(torch.nan) if is_empty and result.is_floating_point() else result


class _Reached(BaseException):
    """Stops a launcher, whatever errors it handles."""


def launches_of(case: Case, inputs: Inputs, run_earlier: Callable[[Launch], object]) -> list[Launch]:
    """The case's launch in each configuration. `run_earlier` gets the other kernels that are launched before it."""
    seen = itertools.count()

    def handle(caught: Caught) -> None:
        if caught.name != case.kernel:
            run_earlier(caught.configured({}))
        elif next(seen) == case.skip:
            raise _Reached(caught)

    gpu = h100.pretended() if inputs.device == "cpu" else contextlib.nullcontext()
    try:
        with intercepting(handle), gpu, _Poisoning() if inputs.filled else contextlib.nullcontext():
            case.call(inputs)
    except _Reached as reached:
        return [reached.args[0].configured(config, case.refit) for config in case.configs]
    raise LookupError(f"`{case.kernel}` was not launched")
