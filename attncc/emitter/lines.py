"""Point a kernel's line table at the user's source instead of the emitted Gluon, for profilers and sanitizers."""

import functools
import os
import re
from collections.abc import Callable

from xdsl.ir import Operation

from attncc.emitter.gluon import GluonModule
from attncc.errors import SourceLine
from attncc.triton_versions import replace_locations

_TABLES = re.compile(r"^\s*\.file\s.*", re.MULTILINE | re.DOTALL)
"""The names of the files, and the DWARF that follows them to the end."""


def _quoted(path: str) -> str:
    """PTX is ASCII, and has C's escapes."""
    plain = set(range(ord(" "), ord("~") + 1)) - set(b'"\\')
    return '"' + "".join(chr(byte) if byte in plain else f"\\{byte:03o}" for byte in os.fsencode(path)) + '"'


def relocate(ptx: str, module: GluonModule, place_of: Callable[[Operation | None], SourceLine]) -> str:
    """Give each instruction the place of the op that it was emitted for."""
    files: dict[str, int] = {}

    @functools.cache
    def directive(stack: tuple[int, ...]) -> str:
        place = place_of(module.op_at(stack))
        return f".loc\t{files.setdefault(place.file, len(files) + 1)} {place.line} {place.column + 1}"

    code = replace_locations(_TABLES.sub("", ptx), module.file, directive)
    return code + "".join(f"\t.file\t{number} {_quoted(file)}\n" for file, number in files.items())
