"""Imports run one way."""

import ast
import graphlib
import os
from pathlib import Path

import attncc

LAYERS = [
    "errors abi derivatives schedule target triton_versions",
    "dialects",
    "frontend passes",
    "emitter simulator",
    "runtime",
    "driver",
    "library",
    "compat",
    "__init__ cli __main__",
]
LAYER = {part: level for level, parts in enumerate(LAYERS) for part in parts.split()}
APART = [{"frontend", "passes"}, {"emitter", "simulator"}]


def imports():
    """The modules of attncc that each one imports, inside functions too."""
    package, trees = Path(attncc.__file__).parent, {}
    for folder, _, names in os.walk(package, followlinks=True):
        for path in (Path(folder, name) for name in names if name.endswith(".py")):
            trees[".".join(path.relative_to(package).with_suffix("").parts)] = ast.parse(path.read_bytes())

    def module(name):
        parts = name.split(".")[1:]
        candidates = (
            ".".join(x) for end in range(len(parts), -1, -1) for x in (parts[:end], [*parts[:end], "__init__"])
        )
        return next(candidate for candidate in candidates if candidate in trees)

    def imported(node):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            return [f"{node.module}.{alias.name}" for alias in node.names]
        return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []

    return {
        name: {module(x) for node in ast.walk(tree) for x in imported(node) if x.split(".")[0] == "attncc"} - {name}
        for name, tree in trees.items()
    }


def test_no_module_imports_from_a_later_layer_or_in_a_cycle():
    graph = imports()
    pairs = {(user.split(".")[0], used.split(".")[0]) for user, all_used in graph.items() for used in all_used}
    assert ("passes", "dialects") in pairs
    assert not [(user, used) for user, used in pairs if LAYER[used] > LAYER[user] or {user, used} in APART]
    graphlib.TopologicalSorter(graph).prepare()
