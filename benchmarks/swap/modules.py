"""Imports a file, or a few modules of a project that is not installed."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from swap import h100


def stand_in(name: str, **members: Any) -> None:
    """Make `import name` give a module with just these members."""
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(members)
    parent, _, last = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], last, module)


def bare_packages(root: Path, *names: str) -> None:
    """Let the modules of these packages be imported, without the `__init__.py` that would import all the others."""
    for name in names:
        stand_in(name, __path__=[str(root.joinpath(*name.split(".")))])


def import_file(path: Path, name: str) -> Any:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    with h100.pretended():
        spec.loader.exec_module(module)
    return module
