"""PyTorch's dtypes in Triton's. A narrow one is computed in 32 bits, and each result is wrapped or rounded to it."""

import torch

from attncc.library.mods.expression import RANGES, Bounds, Kind, Node, apply, cast, constant, kind_for, result_of

_ROUNDED = (torch.float16, torch.bfloat16)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def bounds_of(dtype: torch.dtype) -> Bounds:
    if dtype.is_floating_point or dtype == torch.bool:
        return RANGES[kind_of(dtype)]
    return Bounds(torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def kind_of(dtype: torch.dtype) -> Kind:
    """The kind that holds all the values of a dtype."""
    if dtype.is_floating_point:
        return "float64" if dtype == torch.float64 else "float32"
    return "int1" if dtype == torch.bool else kind_for(bounds_of(dtype))


def literal(number: float) -> Node:
    """A Python number, as it is."""
    return constant(number, "int1" if isinstance(number, bool) else "int32" if isinstance(number, int) else "float64")


def converted(x: Node, dtype: torch.dtype) -> Node:
    """`x.to(dtype)`, which is also what an op does to its operands and to its exact result."""
    kind, bounds = kind_of(dtype), bounds_of(dtype)
    if dtype == torch.bool or dtype in (torch.float32, torch.float64):
        return cast(x, kind)
    if dtype in _ROUNDED and x.number is not None:
        return constant(torch.tensor(x.number, dtype=torch.float64).to(dtype).item(), kind)
    if dtype in _ROUNDED:
        return result_of("convert", apply(f"{{0}}.to(tl.{_name(dtype)}).to(tl.float32)", cast(x, kind)), x)
    if dtype.is_floating_point:
        raise NotImplementedError(f"with a result of {dtype}")
    if x.is_float or x.kind == "int1":
        x = cast(x, kind if x.is_float else "int32")
    if x.bounds.within(bounds):
        return x
    if x.number is not None:
        return constant((x.number - bounds.low) % (bounds.high - bounds.low + 1) + bounds.low, "int32")
    return apply(f"{{0}}.to(tl.{_name(dtype)}).to(tl.{kind})", x, kind=kind, bounds=bounds)
