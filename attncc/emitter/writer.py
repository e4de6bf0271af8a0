"""Python source under construction: names, indentation and the definitions that functions share."""

import builtins
import contextlib
import hashlib
import keyword
import re
from collections.abc import Iterator, Sequence

from xdsl.ir import Attribute, Operation, SSAValue

from attncc.dialects.layout import OperandLayout, SliceLayout
from attncc.dialects.syntax import source_line
from attncc.dialects.tile import ConstantOp
from attncc.dialects.types import layout_of
from attncc.emitter import spelling
from attncc.emitter.prelude import HELPERS, IMPORTS
from attncc.errors import SourceLine

_RESERVED = {*keyword.kwlist, *dir(builtins), *HELPERS, *re.findall(r"\w+", IMPORTS), "launch", "unpack"}


class Names:
    """Hands out ASCII identifiers that differ from each other and from those of an outer scope."""

    def __init__(self, outer: "Names | None" = None):
        self.outer = outer
        self.taken: set[str] = set()
        self._suffixes: dict[str, int] = {}
        """The last that each stem was given."""

    def fresh(self, hint: str | None) -> str:
        stem = re.sub(r"\W|^(?=\d)", "_", hint or "t", flags=re.ASCII)
        name, suffix = stem, self._suffixes.get(stem, 0)
        while name in self.taken or name in _RESERVED or (self.outer and name in self.outer.taken):
            suffix += 1
            name = f"{stem}_{suffix}"
        self.taken.add(name)
        self._suffixes[stem] = suffix
        return name


class Module:
    """A module of Gluon. One of plain Triton overrides `write`, `scalar` and `literal`, where the languages differ."""

    condition_last = False
    """Whether a `while` loop's condition is the last of the variables that it carries, and not the first."""

    def __init__(self) -> None:
        self.names = Names()
        self.constants: dict[str, str] = {}
        self.functions: dict[str, str] = {}

    def write(self, f: "Function", op: Operation) -> bool:
        """Write an op that this kind of module spells in its own way. Returns whether it is such an op."""
        return False

    def scalar(self, op: ConstantOp) -> str:
        """A constant as an expression of its own type."""
        if spelling.has_natural_type(op):
            return f"gl.to_tensor({spelling.literal(op)})"
        if spelling.needs_bits(op):
            return spelling.from_bits(op, "gl", spelling.dtype(op.result))
        return f"gl.full([], {spelling.literal(op)}, {spelling.dtype(op.result)})"

    def literal(self, op: ConstantOp) -> str | None:
        """A constant as a Python number, if Triton would read that as the same constant."""
        return spelling.literal(op) if spelling.has_natural_type(op) else None

    def constant(self, hint: str, text: str) -> str:
        if text not in self.constants:
            self.constants[text] = self.names.fresh(hint)
        return self.constants[text]

    def function(self, hint: str, template: str) -> str:
        """Define a function once. `@name` in the template stands for its name."""
        if template not in self.functions:
            self.functions[template] = self.names.fresh(f"_{hint}")
        return self.functions[template]

    def layout(self, layout: Attribute | None) -> str:
        assert layout is not None
        parent = self.layout(layout.parent) if isinstance(layout, OperandLayout | SliceLayout) else ""
        return self.constant(*spelling.register_layout(layout, parent))

    def definitions(self) -> list[str]:
        constants = "\n".join(f"{name} = gl.constexpr({text})" for text, name in self.constants.items())
        return [constants, *(template.replace("@name", name) for template, name in self.functions.items())]


def with_helpers(code: Sequence[str]) -> list[str]:
    """The pieces of a module, whose first is its constants, with the helpers that they call."""
    pieces = list(code)
    for name, helper in reversed(HELPERS.items()):
        if any(f"{name}(" in piece for piece in pieces):
            pieces.insert(1, helper)
    return pieces


def file_for(text: str) -> str:
    """The name under which a module's text is compiled."""
    return f"attncc_{hashlib.sha256(text.encode()).hexdigest()[:12]}.py"


class Function:
    def __init__(self, module: Module):
        self.module, self.names = module, Names(module.names)
        self.variables: dict[SSAValue, str] = {}
        self.lines: list[str] = []
        self.origins: dict[int, tuple[Operation | None, Function | None]] = {}
        """By the index of a line: the op that it is written for, and the loop body that it calls."""
        self.depth = 1
        self.op: Operation | None = None
        self._announced: SourceLine | None = None

    def line(self, text: str) -> None:
        if (where := source_line(self.op)) and where[:2] != (self._announced or ())[:2]:
            self._announced = where
            quoted = where.text.strip()[:90].encode("ascii", "replace").decode()
            self.lines.append(f"{'    ' * self.depth}# {where.line}: {re.sub(r'[^ -~]', ' ', quoted)}".rstrip())
        self.origins[len(self.lines)] = self.op, None
        self.lines.append("    " * self.depth + text)

    def note_call(self, body: "Function") -> None:
        """Say that the last line calls `body`. Equal bodies share their text, but not their ops."""
        self.origins[len(self.lines) - 1] = self.op, body

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header)
        self.depth += 1
        before = len(self.lines)
        yield
        if len(self.lines) == before:
            self.line("pass")
        self.depth -= 1

    def declare(self, *values: SSAValue) -> str:
        """One new variable for all these values. Its name cannot hide a constant or a shared function."""
        name = self.names.fresh(re.sub(r"^[^a-z]+", "", (values[0].name_hint or "").lower()))
        self.variables.update(dict.fromkeys(values, name))
        return name

    def assign(self, values: Sequence[SSAValue], text: str) -> None:
        self.line(f"{', '.join(map(self.declare, values))} = {text}" if values else text)

    def __getitem__(self, value: SSAValue) -> str:
        """A value as an expression of its own type."""
        return self.module.scalar(op) if isinstance(op := value.owner, ConstantOp) else self.variables[value]

    def bare(self, value: SSAValue) -> str:
        """A value where a Python number will do."""
        op = value.owner
        return (self.module.literal(op) if isinstance(op, ConstantOp) else None) or self[value]

    def listed(self, values: Sequence[SSAValue]) -> str:
        return ", ".join(map(self.bare, values))

    def layout(self, value: SSAValue) -> str:
        return self.module.layout(layout_of(value))

    def source(self, name: str, parameters: Sequence[str], decorator: str = "@gluon.jit") -> str:
        return "\n".join([decorator, f"def {name}({', '.join(parameters)}):", *(self.lines or ["    pass"])])
