"""Bind a launch's arguments and sort them into classes, faster than Triton's binder does."""

import inspect
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from attncc.triton_versions import rounds_on_load


def _by_value(value: Any) -> Hashable:
    """With its type, since 1, 1.0 and True are equal but compile differently."""
    return type(value), tuple(map(_by_value, value)) if isinstance(value, tuple) else value


def _by_class(value: Any) -> Hashable:
    kind = type(value)
    if kind is TensorDescriptor:
        return value.base.dtype, value.base.get_device(), rounds_on_load(value), *value.block_shape
    if kind is int:
        return value == 1, value % 16 == 0, -(2**31) <= value < 2**31, -(2**63) <= value < 2**63, value < 2**64
    if value is None or kind is float or kind is bool:
        return kind
    if isinstance(value, tuple):
        return kind, *map(_by_class, value)
    if isinstance(value, torch.Tensor):
        return value.dtype, value.data_ptr() % 16 == 0, value.get_device()
    raise TypeError(f"{kind} has no class")


def classifier(
    signature: inspect.Signature, constexprs: Collection[str]
) -> Callable[..., tuple[Sequence[Any], Hashable]]:
    """A function of a launch's arguments that gives each parameter's value, and a key.

    Launches with equal keys are on the same GPU, and Triton specialises them alike. The function raises `TypeError`
    for arguments that do not fit or are of a rare kind. It is generated, since Python binds faster than we can.
    """
    names = "".join(f"{name}, " for name in signature.parameters)
    classes = "".join(f"_by_{'value' if name in constexprs else 'class'}({name}), " for name in signature.parameters)
    scope: dict[str, Any] = {"_by_value": _by_value, "_by_class": _by_class}
    exec(f"def classify({names}**_options):\n    return ({names}), ({classes}*_options.items(),)", scope)
    defaults = (parameter.default for parameter in signature.parameters.values())
    scope["classify"].__defaults__ = tuple(value for value in defaults if value is not inspect.Parameter.empty)
    return scope["classify"]
