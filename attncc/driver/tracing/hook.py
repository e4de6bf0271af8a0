"""Teach Dynamo about kernels as soon as it is imported. We never import it ourselves, since that takes a second."""

import functools
import importlib
import importlib.util
import sys
import warnings
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_DYNAMO = "torch._dynamo"


def _teach() -> None:
    try:
        importlib.import_module("attncc.driver.tracing.dynamo").install()
    except (ImportError, AttributeError) as error:  # optimisers import Dynamo too, and must still work
        message = f"attncc does not know this version of torch.compile, which may give its kernels to Triton: {error}"
        warnings.warn(f"{message}\nhelp: launch them in a function under @torch.compiler.disable", stacklevel=1)


class _Watcher:
    """Sits among Python's finders of modules. It lets the others find Dynamo, and adds a step to its loading."""

    def __init__(self) -> None:
        self._asking = False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != _DYNAMO or self._asking:
            return None
        self._asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._asking = False
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_teach(module: ModuleType) -> None:
                load(module)
                if module.__name__ == _DYNAMO:  # a loader may serve other modules too
                    _teach()

            spec.loader.exec_module = load_and_teach
        return spec


@functools.cache
def install() -> None:
    if _DYNAMO in sys.modules:
        _teach()
    else:
        sys.meta_path.insert(0, _Watcher())
