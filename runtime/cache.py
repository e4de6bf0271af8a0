"""JSON records on disk. An entry is written whole or not at all, and one that is damaged counts as absent."""

import contextlib
import functools
import hashlib
import json
import os
import tempfile
import warnings
from importlib import metadata
from pathlib import Path
from typing import Any

import triton
from triton import knobs


def directory() -> Path:
    home = Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"))
    return Path(os.environ.get("ATTNCC_CACHE_DIR") or home / "attncc")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


@functools.cache
def _tools() -> str:
    """Our own source, and the versions of all else that shapes a cubin."""
    package = Path(__file__).parents[1]
    files = sorted(Path(folder, name) for folder, _, names in os.walk(package, followlinks=True) for name in names)
    source = _digest(b"".join(file.read_bytes() for file in files if file.suffix == ".py"))
    assemblers = knobs.nvidia.ptxas.version, knobs.nvidia.ptxas_blackwell.version
    return f"{source} {triton.__version__} {assemblers} {metadata.version('xdsl')}"


def key_for(*parts: object) -> str:
    return _digest(repr((_tools(), *parts)).encode())


def load(key: str) -> Any | None:
    try:
        checksum, _, payload = (directory() / f"{key}.json").read_bytes().partition(b"\n")
    except OSError:
        return None
    return json.loads(payload) if checksum == _digest(key.encode() + payload).encode() else None


def store(key: str, record: Any) -> None:
    payload, partial = json.dumps(record).encode(), None
    try:
        directory().mkdir(parents=True, exist_ok=True)
        handle, partial = tempfile.mkstemp(dir=directory(), suffix=".partial")
        with os.fdopen(handle, "wb") as file:
            file.write(_digest(key.encode() + payload).encode() + b"\n" + payload)
        os.replace(partial, directory() / f"{key}.json")
    except OSError as error:
        warnings.warn(f"attncc cannot write to its cache in {directory()}: {error.strerror}", stacklevel=2)
        if partial:
            with contextlib.suppress(OSError):
                os.unlink(partial)
