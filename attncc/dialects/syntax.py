"""The textual form that all our ops share, and the way from Python values to attributes and back."""

import functools
from collections.abc import Mapping
from typing import Any, Self

from xdsl.dialects.builtin import ArrayAttr, FileLineColLoc, IntegerAttr, StringAttr, UnitAttr, i64
from xdsl.ir import Attribute, Operation
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from attncc.dialects.internals import QuickOp
from attncc.errors import SourceLine


@functools.lru_cache(maxsize=4096)
def _scalar_attribute(value: int | str) -> Attribute:
    """Attributes never change, so ops can share them. That spares xDSL verifying each anew."""
    return StringAttr(value) if isinstance(value, str) else IntegerAttr(value, i64)


def to_attribute(value: object) -> Attribute:
    match value:
        case True:
            return UnitAttr()
        case int() | str():
            return _scalar_attribute(value)
        case list() | tuple():
            return ArrayAttr([to_attribute(item) for item in value])
        case Attribute():
            return value
    raise TypeError(f"no attribute holds {value!r}")


def from_attribute(attribute: Attribute) -> Any:
    match attribute:
        case IntegerAttr():
            return attribute.value.data
        case StringAttr():
            return attribute.data
        case ArrayAttr():
            return tuple(from_attribute(item) for item in attribute)
    raise TypeError(f"no Python value stands for {attribute}")


def to_properties(values: Mapping[str, object]) -> dict[str, Attribute]:
    """None and False leave a property out, and True makes it a flag."""
    return {name: to_attribute(value) for name, value in values.items() if value is not None and value is not False}


def source_line(op: Operation | None) -> SourceLine | None:
    """The user's line that `op`, or else the nearest op around it, came from."""
    while op is not None:
        if isinstance(place := op.location, FileLineColLoc):
            return SourceLine(place.filename.data, place.line.data, place.column.data)
        op = op.parent_op()
    return None


def require(holds: bool, message: str) -> None:
    """For verifiers."""
    if not holds:
        raise VerifyException(message)


def _print_bare(printer: Printer, attribute: Attribute) -> None:
    if isinstance(attribute, IntegerAttr) and attribute.type == i64:
        printer.print_string(str(attribute.value.data))
    elif isinstance(attribute, ArrayAttr):
        with printer.in_square_brackets():
            printer.print_list(attribute, lambda item: _print_bare(printer, item))
    else:
        printer.print_attribute(attribute)


class Op(QuickOp):
    """Reads and prints as `%result = dialect.op kind(%operands) <property = value, flag> : types {region}`.

    `kind` is the property of that name, where the op has one. Operand types are left out: they stand where the
    operands are defined.
    """

    def set_flags(self, **flags: bool) -> None:
        self.properties = {name: x for name, x in self.properties.items() if name not in flags} | to_properties(flags)

    def print(self, printer: Printer) -> None:
        properties = dict(self.properties)
        if isinstance(kind := properties.pop("kind", None), StringAttr):
            printer.print_string(" ")
            printer.print_identifier_or_string_literal(kind.data)
        with printer.in_parens():
            printer.print_list(self.operands, printer.print_operand)

        def print_property(name: str) -> None:
            printer.print_string(name)
            if not isinstance(properties[name], UnitAttr):
                printer.print_string(" = ")
                _print_bare(printer, properties[name])

        if properties:
            printer.print_string(" ")
            with printer.in_angle_brackets():
                printer.print_list(sorted(properties), print_property)
        printer.print_op_attributes(self.attributes, print_keyword=True)
        if self.results:
            printer.print_string(" : ")
            printer.print_list(self.result_types, printer.print_attribute)
        for region in self.regions:
            printer.print_string(" ")
            printer.print_region(region, print_empty_block=False)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        properties: dict[str, Attribute] = {}
        if (kind := parser.parse_optional_identifier_or_str_literal()) is not None:
            properties["kind"] = StringAttr(kind)
        operands = parser.parse_comma_separated_list(Parser.Delimiter.PAREN, parser.parse_operand)

        def parse_property() -> None:
            name = parser.parse_identifier()
            properties[name] = parser.parse_attribute() if parser.parse_optional_punctuation("=") else UnitAttr()

        parser.parse_optional_comma_separated_list(Parser.Delimiter.ANGLE, parse_property)
        attributes = parser.parse_optional_attr_dict_with_keyword()
        types: list[Attribute] = []
        if parser.parse_optional_punctuation(":"):
            types = parser.parse_comma_separated_list(Parser.Delimiter.NONE, parser.parse_type)
        regions = [parser.parse_region() for _ in cls.get_irdl_definition().regions]
        return cls.create(
            operands=operands,
            result_types=types,
            properties=properties,
            attributes=attributes.data if attributes else {},
            regions=regions,
        )
