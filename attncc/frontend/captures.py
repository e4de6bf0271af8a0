"""The globals and closure variables that a kernel reads, so that a change to one is noticed at the next launch."""

import ast
import functools
from collections.abc import Callable, Iterable
from types import CellType, ModuleType
from typing import Any

from triton.language import constexpr
from triton.runtime.jit import JITCallable

_MISSING = object()


def _cell_value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _is_tritons(value: Any) -> bool:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return isinstance(name, str) and name.split(".")[0] == "triton" and not isinstance(value, constexpr)


class Captures:
    """What some functions, and the helpers that they call, see outside themselves."""

    def __init__(self, functions: Iterable[JITCallable]):
        self._seen: list[tuple[Callable[[], Any], Any]] = []
        self._visited: set[int] = set()
        for function in functions:
            self._visit(function)

    def changed(self) -> bool:
        return any(read() is not value for read, value in self._seen)

    def _visit(self, function: JITCallable) -> None:
        if id(function) in self._visited or _is_tritons(function):
            return
        self._visited.add(id(function))
        code = function.fn.__code__
        cells = dict(zip(code.co_freevars, function.fn.__closure__ or (), strict=True))
        watched: dict[str, Any] = {}

        def resolve(node: ast.AST) -> Any:
            if isinstance(node, ast.Name) and node.id not in code.co_varnames:
                look_up = functools.partial(function.__globals__.get, node.id, _MISSING)
                read = functools.partial(_cell_value, cells[node.id]) if node.id in cells else look_up
            elif isinstance(node, ast.Attribute) and (owner := resolve(node.value)) is not _MISSING:
                read = functools.partial(getattr, owner, node.attr, _MISSING)
            else:
                return _MISSING
            path = ast.unparse(node)
            if path not in watched:
                watched[path] = self._watch(read)
            return watched[path]

        for node in ast.walk(function.parse()):
            resolve(node)

    def _watch(self, read: Callable[[], Any]) -> Any:
        value = read()
        if value is _MISSING or (isinstance(value, ModuleType) and _is_tritons(value)) or read() is not value:
            return _MISSING  # a builtin, Triton itself, or an attribute that is computed anew each time
        self._seen.append((read, value))
        if isinstance(value, constexpr):
            self._watch(functools.partial(getattr, value, "value"))
        if isinstance(value, JITCallable):
            self._visit(value)
        return value
