"""Read generic TTIR into xDSL as unregistered ops, each located at one line of the user's."""

import functools
import re

from xdsl.context import Context
from xdsl.dialects.builtin import Builtin, ModuleOp
from xdsl.parser import Parser

from attncc.frontend.trace import TRITON_HOME
from attncc.triton_versions import FIRST_COLUMN, with_tensor_boxes

_ALIAS = re.compile(r"^(#loc\d*) = loc\((.*)\)$", re.MULTILINE)
_STRING = r'"(?:[^"\\]|\\.)*"'
_PLACE_OR_ALIAS = re.compile(rf"({_STRING}:\d+:\d+)|{_STRING}|(#loc\d*)")
_LOCATION = re.compile(rf" loc\(((?:{_STRING}|[^()]|\((?:{_STRING}|[^()]|\([^()]*\))*\))*)\)")
_CONSTANT = re.compile(r'("arith\.constant"\(\) <\{value = )(?:dense<([^>]*)>|([^ }]+))[^}]*\}>')
_TRITON_TYPE = re.compile(r"!tt\.(ptr|tensordesc)<")
_SIGNED = re.compile(r"(?<=x)[su](i\d+>>)")


def _from_column_zero(place: str) -> str:
    line, _, column = place.rpartition(":")
    return f"{line}:{max(int(column) - FIRST_COLUMN, 0)}"


def _with_plain_locations(text: str) -> str:
    """xDSL rejects aliases that are defined after their use, and we want no call stacks."""
    aliases = dict(_ALIAS.findall(text))

    @functools.cache
    def resolve(location: str) -> str | None:
        for place, alias in _PLACE_OR_ALIAS.findall(location):  # a callee comes before its caller
            found = resolve(aliases[alias]) if alias else place
            if found and not found.startswith(f'"{TRITON_HOME}'):
                return found if alias else _from_column_zero(found)
        return None

    return _LOCATION.sub(lambda match: f" loc({resolve(match[1]) or 'unknown'})", _ALIAS.sub("", text))


def parse_ttir(text: str, context: Context) -> ModuleOp:
    text = _with_plain_locations(with_tensor_boxes(text))
    # Constants stay text, because xDSL reads a hexadecimal float inside `dense<>` as an integer.
    text = _CONSTANT.sub(lambda match: f'{match[1]}"{match[2] or match[3]}"}}>', text)
    text = _TRITON_TYPE.sub(lambda match: "!tile.ptr<" if match[1] == "ptr" else "!tile.descriptor<", text)
    lenient = Context(allow_unregistered=True)
    lenient.load_dialect(Builtin)
    lenient.load_dialect(context.get_dialect("tile"))
    return Parser(lenient, _SIGNED.sub(r"\1", text)).parse_module()
