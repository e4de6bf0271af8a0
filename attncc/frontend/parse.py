"""Read generic TTIR into xDSL as unregistered ops, each located at one line of the user's."""

import functools
import os
import re

from xdsl.context import Context
from xdsl.dialects.builtin import Builtin, FileLineColLoc, ModuleOp, StringAttr
from xdsl.parser import Parser

from attncc.frontend.trace import TRITON_HOME
from attncc.triton_versions import FIRST_COLUMN, with_tensor_boxes

_ALIAS = re.compile(r"^(#loc\d*) = loc\((.*)\)$", re.MULTILINE)
_STRING = r'"(?:[^"\\]|\\.)*"'
_ESCAPE = re.compile(rb"\\([0-9A-F]{2}|\\)")
_PLACE_OR_ALIAS = re.compile(rf"({_STRING}):(\d+):(\d+)|{_STRING}|(#loc\d*)")
_LOCATION = re.compile(rf" loc\(((?:{_STRING}|[^()]|\((?:{_STRING}|[^()]|\([^()]*\))*\))*)\)")
_CONSTANT = re.compile(r'("arith\.constant"\(\) <\{value = )(?:dense<([^>]*)>|([^ }]+))[^}]*\}>')
_TRITON_TYPE = re.compile(r"!tt\.(ptr|tensordesc)<")
_SIGNED = re.compile(r"(?<=x)[su](i\d+>>)")


def _path(literal: str) -> str:
    """MLIR doubles a backslash, and writes any other awkward byte in hexadecimal."""
    raw = _ESCAPE.sub(lambda match: b"\\" if match[1] == b"\\" else bytes([int(match[1], 16)]), literal[1:-1].encode())
    return os.fsdecode(raw)


def _with_plain_locations(text: str) -> tuple[str, list[str]]:
    """The text with each location as one place in a numbered file, and the files' paths.

    xDSL rejects aliases that are defined after their use, and paths that are not ASCII. We want no call stacks.
    """
    aliases, files = dict(_ALIAS.findall(text)), dict[str, int]()

    @functools.cache
    def resolve(location: str) -> str | None:
        for file, line, column, alias in _PLACE_OR_ALIAS.findall(location):  # a callee comes before its caller
            if alias and (found := resolve(aliases[alias])):
                return found
            if file and not (path := _path(file)).startswith(TRITON_HOME):
                return f'"{files.setdefault(path, len(files))}":{line}:{max(int(column) - FIRST_COLUMN, 0)}'
        return None

    text = _LOCATION.sub(lambda match: f" loc({resolve(match[1]) or 'unknown'})", _ALIAS.sub("", text))
    return text, list(files)


def parse_ttir(text: str, context: Context) -> ModuleOp:
    text, paths = _with_plain_locations(text)
    # Constants stay text, because xDSL reads a hexadecimal float inside `dense<>` as an integer.
    text = _CONSTANT.sub(lambda match: f'{match[1]}"{match[2] or match[3]}"}}>', with_tensor_boxes(text))
    text = _TRITON_TYPE.sub(lambda match: "!tile.ptr<" if match[1] == "ptr" else "!tile.descriptor<", text)
    lenient = Context(allow_unregistered=True)
    lenient.load_dialect(Builtin)
    lenient.load_dialect(context.get_dialect("tile"))
    module = Parser(lenient, _SIGNED.sub(r"\1", text)).parse_module()
    for op in module.walk():
        if isinstance(place := op.location, FileLineColLoc):
            op.location = FileLineColLoc(StringAttr(paths[int(place.filename.data)]), place.line, place.column)
    return module
