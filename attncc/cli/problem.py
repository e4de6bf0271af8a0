"""What a command works on: a kernel from a file, with arguments to launch it on."""

import ast
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import triton
import triton.language as tl
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from attncc.cli import mods
from attncc.cli.compare import InEagerPrecision
from attncc.driver.kernel import Kernel, jit
from attncc.driver.tuning import Autotuned
from attncc.errors import AttnccError

DTYPES = {
    **{"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "fp64": torch.float64},
    **{
        "i1": torch.bool,
        "i8": torch.int8,
        "u8": torch.uint8,
        "i16": torch.int16,
        "i32": torch.int32,
        "i64": torch.int64,
    },
}

_SCALARS = {"i1": True, "i32": 3, "i64": 2**40 + 3, "fp32": 0.5}
"""Values that have these types and fall in no alignment class."""

_SHAPE = r"\[(\d+(?:,\d+)*)\]"
_POINTER = re.compile(rf"\*(\w+)(?:{_SHAPE})?")
_DESCRIPTOR = re.compile(rf"tensordesc<(\w+){_SHAPE}>(?:{_SHAPE})?")


class UsageError(AttnccError):
    """The command line, or the file that it names, is wrong."""


@dataclass(frozen=True)
class Size:
    batch: int
    heads: int
    length: int

    def __str__(self) -> str:
        return f"batch {self.batch}, {self.heads} heads, length {self.length}"


@dataclass(frozen=True)
class Problem:
    kernel: Kernel
    grid: Any
    args: Sequence[Any]
    constants: dict[str, Any]
    outputs: Sequence[torch.Tensor] = ()
    inputs: dict[str, Any] = field(default_factory=dict)

    @property
    def types(self) -> list[torch.dtype]:
        """Those that every result is taken to pass through: the first output's, and FP8 if an input has it."""
        given = [x.dtype for x in self.inputs.values() if torch.is_tensor(x) and x.is_floating_point()]
        return [self.outputs[0].dtype, *(dtype for dtype in given if dtype.itemsize == 1)]

    def as_eager(self, reference: Callable[[dict[str, Any]], Sequence[torch.Tensor]]) -> list[torch.Tensor | None]:
        """What eager PyTorch would give for each output in the kernel's types. Those of integers are exact."""
        floats = [dtype for dtype in self.types if dtype.is_floating_point]
        if not floats:
            return [None] * len(self.outputs)
        with InEagerPrecision(max(floats, key=lambda dtype: torch.finfo(dtype).eps), floats[0]):
            pairs = zip(reference(self.inputs), self.outputs, strict=True)
        return [x.to(own.dtype) if own.is_floating_point() else None for x, own in pairs]

    def launch(self, **options: Any) -> Any:
        return self.kernel[self.grid](*self.args, **self.constants, **options)

    def on_stock_triton(self, options: dict[str, Any]) -> Callable[[], object]:
        stock: Any = triton.jit(self.kernel.fn)
        return lambda: stock[self.grid](*self.args, **{**options, **self.constants})


def load_module(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"attncc_input_{path.stem}", path) if path.is_file() else None
    if spec is None or spec.loader is None:
        raise UsageError(f"{path} is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))  # as for a script
    try:
        spec.loader.exec_module(module)
    except (SyntaxError, ImportError) as error:
        raise UsageError(f"{path} cannot be imported: {error}") from None
    finally:
        sys.path.remove(str(path.resolve().parent))
    if mods.defined_in(module):
        vars(module).update(mods.as_example(module))
    return module


def member(module: ModuleType, name: str) -> Any:
    if not hasattr(module, name):
        way_out = (
            "define `kernel`, `make_inputs`, `launch` and `reference`, or a `score_mod` or `mask_mod`, "
            "or name a kernel as FILE:NAME with --arg"
        )
        raise UsageError(f"{module.__file__} has no `{name}`", way_out=way_out)
    return getattr(module, name)


def _unwrap(kernel: Any, args: Sequence[Any], constants: dict[str, Any]) -> Kernel:
    """Apply heuristics, take an autotuner's first configuration, and put the function under `attncc.jit`."""
    while isinstance(kernel, Autotuner | Heuristics | Autotuned):
        named = dict(zip(kernel.arg_names, args, strict=False))
        if isinstance(kernel, Heuristics):
            for name, heuristic in kernel.values.items():
                constants[name] = heuristic({**named, **constants})
        elif isinstance(kernel, Autotuner):
            constants.update(kernel.configs[0].kwargs)
            if kernel.configs[0].pre_hook:
                kernel.configs[0].pre_hook({**named, **constants})
        kernel = kernel.fn
    if not isinstance(kernel, JITFunction) and not inspect.isfunction(kernel):
        raise UsageError(f"{kernel!r} is not a kernel")
    return kernel if isinstance(kernel, Kernel) else jit(kernel)


def from_inputs(module: ModuleType, inputs: dict[str, Any], name: str = "kernel") -> Problem:
    grid, args, constants, outputs = member(module, "launch")(inputs)
    return Problem(_unwrap(member(module, name), args, constants), grid, args, constants, outputs, inputs)


def make_inputs(module: ModuleType, size: Size, dtype: str, device: str) -> dict[str, Any]:
    return member(module, "make_inputs")(size.batch, size.heads, size.length, DTYPES[dtype], device)


def pairs(flag: str, texts: Sequence[str]) -> dict[str, str]:
    for text in texts:
        if "=" not in text:
            raise UsageError(f"{flag} takes NAME=VALUE, not {text!r}")
    return dict(text.split("=", 1) for text in texts)


def constant(text: str) -> Any:
    """A Python literal, the name of a Triton type, or else the text itself."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return type_ if isinstance(type_ := getattr(tl, text.removeprefix("tl."), None), tl.dtype) else text


def _argument(name: str, text: str, device: str, concrete: bool, generator: torch.Generator) -> Any:
    text = text.replace(" ", "")
    described = _DESCRIPTOR.fullmatch(text)
    match = described or _POINTER.fullmatch(text)
    if not match and (isinstance(value := constant(text), int | float) or value is None):
        return value
    if text not in _SCALARS and (not match or match[1] not in DTYPES):
        way_out = f"write a number, one of {', '.join(_SCALARS)}, *fp32[2,512] or tensordesc<bf16[1,128,64]>[2,512,64]"
        raise UsageError(f"`{name}` cannot have the type {text!r}", way_out=way_out)
    if concrete and not (match and match.groups()[-1]):
        raise UsageError(f"to run the kernel, `{name}` needs a value or a shape, not just the type {text}")
    if not match:
        return _SCALARS[text]
    box, shape = ([int(n) for n in (sizes or match[2] or "16").split(",")] for sizes in (match[2], match.groups()[-1]))
    tensor = torch.randn(shape, generator=generator) if DTYPES[match[1]].is_floating_point else torch.zeros(shape)
    try:
        tensor = tensor.to(device, DTYPES[match[1]])
        return TensorDescriptor.from_tensor(tensor, box) if described else tensor
    except (AssertionError, ValueError) as error:
        raise UsageError(f"`{name}` cannot be described as {text}: {error}") from None


def from_flags(kernel: Any, types: dict[str, str], constants: dict[str, str], grid: Any, device: str) -> Problem:
    """A bare kernel on seeded random tensors, all of which count as outputs. Without a grid it can only be compiled."""
    generator = torch.Generator().manual_seed(0)
    values = {name: _argument(name, text, device, grid is not None, generator) for name, text in types.items()}
    outputs = [tensor for value in values.values() if torch.is_tensor(tensor := getattr(value, "base", value))]
    values |= {name: constant(text) for name, text in constants.items()}
    return Problem(_unwrap(kernel, (), values), grid, (), values, outputs)
