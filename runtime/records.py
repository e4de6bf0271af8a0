"""Frozen dataclasses to and from JSON's values. Reading checks every field against its annotation."""

import base64
import dataclasses
import functools
import typing
from types import NoneType, UnionType
from typing import Any, TypeVar

Record = TypeVar("Record")

_annotations = functools.cache(typing.get_type_hints)


def encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, tuple):
        return [encode(item) for item in value]
    return base64.b64encode(value).decode() if isinstance(value, bytes) else value


def decode(cls: type[Record], value: Any) -> Record:
    """Raises `ValueError` or `TypeError` if the value does not fit. A field with a default may be absent."""
    return _decode(cls, value)


def _decode(kind: Any, value: Any) -> Any:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return tuple(_decode(Any, item) for item in value) if isinstance(value, list) else value
    if origin in (UnionType, typing.Union):
        (present,) = set(parts) - {NoneType}
        return None if value is None else _decode(present, value)
    if origin is tuple and isinstance(value, list):
        return tuple(_decode(parts[0], item) for item in value)
    if origin is typing.Literal and value in parts:
        return value
    if kind is bytes and isinstance(value, str):
        return base64.b64decode(value)
    if hasattr(kind, "_fields") and isinstance(value, list):
        return kind(*map(_decode, _annotations(kind).values(), value))
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return kind(**{name: _decode(_annotations(kind).get(name, Any), item) for name, item in value.items()})
    if type(value) is not kind:
        raise ValueError(f"expected {getattr(kind, '__name__', kind)}, not {value!r:.40}")
    return value
