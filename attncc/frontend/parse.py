"""Read generic TTIR into xDSL as unregistered ops, each located at one line of the user's."""

import functools
import os
import re

from xdsl.context import Context
from xdsl.dialects.builtin import Builtin, FileLineColLoc, LocationAttr, ModuleOp, StringAttr
from xdsl.ir import Attribute, Operation
from xdsl.parser import Parser

from attncc.dialects.internals import walk
from attncc.dialects.tile import Tile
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
_USUAL_OP = re.compile(
    r'(?:%(?P<result>\w+) = )?"(?P<name>[\w.]+)"\((?P<operands>[%\w, ]*)\)'
    r' (?P<details>[<:].*) loc\((?P<place>unknown|"\d+":\d+:\d+)\)$',
    re.MULTILINE,
)
"""An op on one line, with at most one result, and no operand that is one of several results."""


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


@functools.cache
def _context() -> Context:
    """There is only one, because it makes a class for each op that it meets."""
    context = Context(allow_unregistered=True)
    context.load_dialect(Builtin)
    context.load_dialect(Tile)
    return context


@functools.lru_cache(maxsize=4096)
def _details(text: str) -> tuple[dict[str, Attribute], dict[str, Attribute], tuple[Attribute, ...]]:
    """The properties, attributes and result types in what follows an op's operands."""
    parser = Parser(_context(), text)
    properties, attributes = parser.parse_optional_properties_dict(), parser.parse_optional_attr_dict()
    parser.parse_punctuation(":")
    return properties, attributes, parser.parse_function_type().outputs.data


@functools.lru_cache(maxsize=4096)
def _location(text: str) -> LocationAttr | None:
    return Parser(_context(), f"loc({text})").parse_optional_location()


class _Parser(Parser):
    """Takes most ops a line at a time. xDSL's parser is slow, and lines differ in little but their values' names."""

    def parse_operation(self) -> Operation:
        line = _USUAL_OP.match(self.lexer.input.content, self.pos)
        names = re.findall(r"\w+", line["operands"]) if line else []
        if not line or self.attribute_aliases or not all(name in self.ssa_values for name in names):
            return super().parse_operation()
        properties, attributes, types = _details(line["details"])
        op = self.ctx.get_op(line["name"]).create(
            operands=[self.ssa_values[name][0] for name in names],
            result_types=types,
            properties=properties,
            attributes=attributes,
            location=_location(line["place"]),
        )
        if line["result"]:
            self._register_ssa_definition(line["result"], op.results, self._current_token.span)
        self._resume_from(line.end())
        return op


def parse_ttir(text: str) -> ModuleOp:
    text, paths = _with_plain_locations(text)
    # Constants stay text, because xDSL reads a hexadecimal float inside `dense<>` as an integer.
    text = _CONSTANT.sub(lambda match: f'{match[1]}"{match[2] or match[3]}"}}>', with_tensor_boxes(text))
    text = _TRITON_TYPE.sub(lambda match: "!tile.ptr<" if match[1] == "ptr" else "!tile.descriptor<", text)
    module = _Parser(_context(), _SIGNED.sub(r"\1", text)).parse_module()

    @functools.cache
    def with_path(place: FileLineColLoc) -> FileLineColLoc:
        return FileLineColLoc(StringAttr(paths[int(place.filename.data)]), place.line, place.column)

    for op in walk(module):
        if isinstance(op.location, FileLineColLoc):
            op.location = with_path(op.location)
    return module
