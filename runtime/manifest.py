"""The files of a bundle. Users keep them, so every format that was ever written must stay readable.

docs/bundles.md describes the format. These classes and those of `attncc.abi` are its schema.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from attncc.abi import Binary
from attncc.errors import BundleError
from attncc.runtime import records
from attncc.runtime.files import write_whole

FORMAT = 2
"""Format 1 is the same without `limits`."""

SUFFIX = ".bundle.json"


@dataclass(frozen=True)
class Argument:
    """What the kernel was specialised for, in one of its arguments."""

    name: str
    kind: Literal["tensor", "descriptor", "number", "constant", "tuple"]
    type: str = ""
    """The name of a tensor's or a number's type, or the `repr` of a constant."""
    multiple_of: int = 1
    """What divides an integer, or a tensor's address."""
    box: tuple[int, ...] = ()
    padding: Literal["zero", "nan"] = "zero"
    items: tuple["Argument", ...] = ()

    def __str__(self) -> str:
        if self.kind == "tuple":
            return f"({', '.join(map(str, self.items))})"
        if self.kind == "constant":
            return f"{self.name}={self.type}"
        if self.kind == "number":
            return f"{self.name}: {self.type}" + (f" multiple of {self.multiple_of}" if self.multiple_of > 1 else "")
        return f"{self.name}: {self.type} tensor" + (f" of rank {len(self.box)}" if self.box else "")


def type_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def constant_text(value: Any) -> str:
    """1, 1.0 and True compile differently, and have different texts. A `tl.constexpr` is its value."""
    return repr(value.value if type(value).__name__ == "constexpr" else value)


def leaves(arguments: Sequence[Argument]) -> Iterator[Argument]:
    """In the order in which arguments are numbered."""
    for argument in arguments:
        yield from leaves(argument.items) if argument.kind == "tuple" else (argument,)


@dataclass(frozen=True)
class Manifest:
    built_with: str
    arguments: tuple[Argument, ...]
    written: tuple[int, ...]
    """The arguments that the kernel may write."""
    overlapping: tuple[int, ...]
    """Those that may share memory though one of them is written."""
    binary: Binary


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _checksums(kernel: Any, cubin: bytes) -> dict[str, str]:
    canonical = json.dumps(kernel, sort_keys=True, separators=(",", ":"))
    return {"kernel": _checksum(canonical.encode()), "cubin": _checksum(cubin)}


def damaged(path: Path, reason: str) -> BundleError:
    return BundleError(f"the bundle {path} is damaged: {reason}", way_out="copy it again, or compile it again")


def write(directory: Path, name: str, manifest: Manifest, cubin: bytes) -> Path:
    kernel, path = records.encode(manifest), directory / f"{name}{SUFFIX}"
    fields = {"format": FORMAT, "sha256": _checksums(kernel, cubin), "kernel": kernel}
    write_whole(directory / f"{name}.cubin", cubin)
    write_whole(path, json.dumps(fields, indent=1).encode() + b"\n")
    return path


def find(directory: Path, name: str | None) -> Path:
    """The manifest of the only kernel in a folder, or of the one that is named."""
    try:
        names = sorted(path.name.removesuffix(SUFFIX) for path in directory.iterdir() if path.name.endswith(SUFFIX))
    except OSError as error:
        raise BundleError(f"{directory} cannot be read as a bundle's folder: {error.strerror}") from None
    if not names:
        raise BundleError(f"{directory} has no file *{SUFFIX}", way_out="write one with `attncc compile FILE -o DIR`")
    if name not in names and (name is not None or len(names) > 1):
        held = "several bundles" if name is None else f"no bundle named {name!r}"
        raise BundleError(f"{directory} has {held}", way_out=f"pass a name, from {', '.join(map(repr, names))}")
    return directory / f"{name or names[0]}{SUFFIX}"


def _check_indices(source: Any, arguments: int) -> None:
    match source:
        case "grid", int(axis) if axis not in range(3):
            raise ValueError(f"a grid has no axis {axis}")
        case "arg" | "size" | "stride" | "base" | "describe" | "granules", int(index), *_ if index not in range(
            arguments
        ):
            raise ValueError(f"the kernel has no argument {index}")
        case tuple():
            for part in source:
                _check_indices(part, arguments)


def read(path: Path) -> tuple[Manifest, bytes]:
    cubin_path = path.with_name(f"{path.name.removesuffix(SUFFIX)}.cubin")
    try:
        fields = json.loads(path.read_bytes())
        if not isinstance(fields, dict) or type(fields.get("format")) is not int or fields["format"] < 1:
            raise ValueError("it does not say which format it has")
        if fields["format"] > FORMAT:
            message = f"the bundle {path} has format {fields['format']}, and this attncc reads up to format {FORMAT}"
            raise BundleError(message, way_out="upgrade attncc, or compile the bundle again with this version")
        cubin, stored = cubin_path.read_bytes(), fields.get("sha256")
        for part, checksum in _checksums(fields.get("kernel"), cubin).items():
            if not isinstance(stored, dict) or stored.get(part) != checksum:
                raise ValueError(f"{(cubin_path if part == 'cubin' else path).name} does not match its checksum")
        manifest = records.decode(Manifest, fields["kernel"])
        for source in (*(parameter.source for parameter in manifest.binary.parameters), *manifest.binary.limits):
            _check_indices(source, len(list(leaves(manifest.arguments))))
        return manifest, cubin
    except OSError as error:
        raise damaged(path, f"{Path(error.filename or path).name}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise damaged(path, f"it is not valid JSON, at line {error.lineno}") from None
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise damaged(path, str(error)) from None
