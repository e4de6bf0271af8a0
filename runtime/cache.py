"""JSON records on disk. An entry is written whole or not at all, and one that is damaged counts as absent."""

import functools
import hashlib
import json
import os
import warnings
from importlib import metadata
from pathlib import Path
from typing import Any

import triton
from triton import knobs

from attncc.runtime.files import write_whole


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
    payload = json.dumps(record).encode()
    try:
        write_whole(directory() / f"{key}.json", _digest(key.encode() + payload).encode() + b"\n" + payload)
    except OSError as error:
        warnings.warn(f"attncc cannot write to its cache in {directory()}: {error.strerror}", stacklevel=2)
