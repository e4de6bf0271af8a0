"""`attncc.load`: launch a kernel that was compiled ahead of time. Nothing here imports Triton or xDSL."""

import functools
import numbers
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from attncc import abi
from attncc.errors import BundleError, LaunchError
from attncc.runtime import checks, cuda, manifest
from attncc.runtime.launcher import Launcher
from attncc.runtime.manifest import Argument


@dataclass(frozen=True)
class _Descriptor:
    base: torch.Tensor
    shape: Sequence[int]
    strides: Sequence[int]
    padding: str


def _mismatch(argument: Argument, expected: str, actual: object, way_out: str | None = None) -> LaunchError:
    message = f"the bundle was compiled for `{argument.name}` to be {expected}, but it is {actual}"
    return LaunchError(message, way_out=way_out or "compile a bundle for these arguments")


def _tensor(argument: Argument, value: Any) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise _mismatch(argument, "a tensor", f"of type {type(value).__name__}", "check the order of the arguments")
    if (type_ := manifest.type_name(value)) != argument.type:
        raise _mismatch(argument, argument.type, type_)
    if past := value.data_ptr() % argument.multiple_of:
        raise _mismatch(argument, f"aligned to {argument.multiple_of} bytes", f"{past} bytes past", "pass a .clone()")
    return value


def _descriptor(argument: Argument, value: Any) -> _Descriptor:
    """A tensor is described whole. Triton's `TensorDescriptor` describes itself."""
    base = _tensor(argument, value.base if hasattr(value, "block_shape") else value)
    if base is value:
        described = _Descriptor(base, base.shape, base.stride(), argument.padding)
    elif tuple(value.block_shape) == argument.box:
        described = _Descriptor(base, value.shape, value.strides, value.padding)
    else:
        raise _mismatch(argument, f"read in boxes of {list(argument.box)}", f"in boxes of {list(value.block_shape)}")
    if len(described.shape) != len(argument.box):
        way_out = "pass a view of that rank, such as .flatten(0, 1) makes of batch and heads"
        raise _mismatch(argument, f"of rank {len(argument.box)}", f"of shape {list(described.shape)}", way_out)
    checks.check_descriptor(argument.name, base, described.shape, described.strides, base.element_size())
    return described


def _number(argument: Argument, value: Any) -> float:
    allowed = abi.INTEGERS.get(argument.type)
    if allowed is None and isinstance(value, numbers.Real):
        return float(value)
    if allowed is None or not isinstance(value, numbers.Integral):
        raise _mismatch(argument, f"a number of type {argument.type}", f"of type {type(value).__name__}")
    if (number := int(value)) not in allowed:
        raise _mismatch(argument, f"within the range of {argument.type}", number)
    if number % argument.multiple_of:
        way_out = "compile it with a value that is no such multiple, as with --length 1000, and it will take any"
        raise _mismatch(argument, f"a multiple of {argument.multiple_of}", number, way_out)
    return number


def _checked(argument: Argument, value: Any) -> Iterator[Any]:
    """What to launch with, for each leaf of an argument. `...` stands for a constant that is left out."""
    if argument.kind == "tuple":
        items = (...,) * len(argument.items) if value is ... else value
        if not isinstance(items, tuple) or len(items) != len(argument.items):
            actual = f"a tuple of {len(items)}" if isinstance(items, tuple) else f"of type {type(items).__name__}"
            raise _mismatch(argument, f"a tuple of {len(argument.items)}", actual)
        for item, part in zip(argument.items, items, strict=True):
            yield from _checked(item, part)
    elif argument.kind == "constant":
        if value is not ... and (text := manifest.constant_text(value)) != argument.type:
            raise _mismatch(argument, argument.type, "a tensor" if isinstance(value, torch.Tensor) else text)
        yield None
    elif value is ...:
        raise LaunchError(f"the launch is missing the argument `{argument.name}`")
    else:
        yield {"tensor": _tensor, "descriptor": _descriptor, "number": _number}[argument.kind](argument, value)


class Bundle:
    """A compiled kernel, launched as `bundle[grid](*args)`. Its constexprs may be left out."""

    def __init__(self, path: Path):
        self._path, (self._manifest, cubin) = path, manifest.read(path)
        self._names = [argument.name for argument in manifest.leaves(self._manifest.arguments)]
        try:
            self._launcher = Launcher(self._manifest.binary, cubin, self._names)
            self._limits = abi.Limits(self._manifest.binary.limits)
        except (ValueError, TypeError, LookupError, SyntaxError, RecursionError) as error:
            raise manifest.damaged(path, f"a parameter is invalid: {error!s:.80}") from None

    @property
    def arch(self) -> str:
        """The only chip on which it runs."""
        return f"sm{self._manifest.binary.capability}"

    @property
    def signature(self) -> str:
        """Its parameters, and what each was specialised for."""
        return f"({', '.join(map(str, self._manifest.arguments))})"

    def __repr__(self) -> str:
        return f"<attncc.Bundle for {self.arch} {self.signature}>"

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return functools.partial(self._launch, checks.normal_grid(grid))

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        arguments = self._manifest.arguments
        if len(args) > len(arguments):
            raise LaunchError(f"the bundle takes {len(arguments)} arguments, not {len(args)}: {self.signature}")
        rest = [argument.name for argument in arguments[len(args) :]]
        if unknown := kwargs.keys() - set(rest):
            raise LaunchError(f"`{min(unknown)}` is given twice, or is no parameter of the bundle: {self.signature}")
        values = (*args, *(kwargs.get(name, ...) for name in rest))
        return [leaf for pair in zip(arguments, values, strict=True) for leaf in _checked(*pair)]

    def _launch(self, grid: tuple[int, int, int], /, *args: Any, **kwargs: Any) -> None:
        values, stored = self._bind(args, kwargs), self._manifest
        tensors = checks.tensors_in(values)
        device = checks.common_device(tensors, lambda: self._names)
        if not set(shared := checks.overlapping(values, tensors, stored.written)) <= set(stored.overlapping):
            names = ", ".join(f"`{self._names[index]}`" for index in shared)
            message = f"{names} share memory that the kernel writes, and the bundle was not compiled for that"
            raise LaunchError(message, way_out="give each output its own memory")
        if too_large := self._limits.exceeded_by(values, grid):
            names = ", ".join("the grid" if x[0] == "grid" else f"`{self._names[x[1]]}`" for x in too_large)
            message = (
                f"with these values of {names} an index could wrap around, and the bundle was not compiled for that"
            )
            raise LaunchError(message, way_out="compile a bundle from an example with values as large")
        self._launcher(values, grid, self._gpu(device))

    def _gpu(self, device: torch.device) -> int:
        if device.type != "cuda":
            way_out = "pass CUDA tensors, or launch the kernel's source to use the simulator"
            raise LaunchError(
                f"a bundle runs only on an {self.arch} GPU, and the tensors are on the CPU", None, way_out
            )
        if (gpu := cuda.device(device.index)).capability != self._manifest.binary.capability:
            message = f"the bundle {self._path} is for {self.arch}, and {gpu.name} is an sm{gpu.capability} GPU"
            raise BundleError(message, way_out="compile it again, with the --arch of this GPU")
        return device.index


def load(directory: str | os.PathLike[str], name: str | None = None) -> Bundle:
    """The kernel that `attncc compile -o DIR` wrote. Among several, `name` picks one by its file's stem."""
    return Bundle(manifest.find(Path(directory), name))
