"""Write a compiled kernel as a bundle, with all that its launches must be checked against."""

from pathlib import Path
from typing import Any

import triton

from attncc.driver.call import Call
from attncc.driver.compiled import CompiledKernel
from attncc.emitter.backend import scalar_kind
from attncc.runtime import manifest
from attncc.runtime.manifest import Argument, Manifest

_ALIGNED = "D"
"""Triton's mark on an integer or an address that is a multiple of 16."""


def _argument(name: str, value: Any, type_: Any, marks: Any) -> Argument:
    """`type_` and `marks` are how Triton specialised the value."""
    if isinstance(value, tuple):
        parts = zip(type_, marks, strict=True) if isinstance(type_, tuple) else [(type_, None)] * len(value)
        items = (_argument(f"{name}[{index}]", value[index], *part) for index, part in enumerate(parts))
        return Argument(name, "tuple", items=tuple(items))
    if type_ == "constexpr":
        return Argument(name, "constant", manifest.constant_text(value))
    multiple = 16 if isinstance(marks, str) and _ALIGNED in marks else 1
    if type_.startswith("tensordesc"):
        box = tuple(value.block_shape)
        return Argument(name, "descriptor", manifest.type_name(value.base), 16, box, value.padding)
    if type_.startswith("*"):
        return Argument(name, "tensor", manifest.type_name(value), multiple)
    return Argument(name, "number", scalar_kind(type_), multiple)


def write_bundle(directory: Path, name: str, compiled: CompiledKernel, call: Call) -> Path:
    specialised = zip(call.bound.items(), call.specialisation, strict=True)
    stored = Manifest(
        built_with=f"Triton {triton.__version__}",
        arguments=tuple(_argument(*parameter, *how) for parameter, how in specialised),
        written=tuple(sorted(compiled.written)),
        overlapping=compiled.options.overlapping,
        binary=compiled.binary,
    )
    return manifest.write(directory, name, stored, compiled.cubin)
