"""Check the Python arguments of a call. What depends on the tensors' sizes is checked when it is planned."""

import operator
from typing import Any

import torch

from attncc.errors import LaunchError


def check_ranks(layout: str, **tensors: object) -> None:
    rank = layout.count(",") + 1
    for name, x in tensors.items():
        if not isinstance(x, torch.Tensor) or x.ndim != rank:
            found = f"one of shape {list(x.shape)}" if isinstance(x, torch.Tensor) else f"a {type(x).__name__}"
            raise LaunchError(f"`{name}` must be a tensor of shape {layout}, not {found}")


def truth(name: str, value: Any) -> bool:
    """Of an argument for which anything will do that Python can test."""
    if isinstance(value, torch.Tensor) and value.numel() != 1:
        raise LaunchError(f"`{name}` must be True or False, not a tensor of shape {list(value.shape)}")
    return bool(value)


def check_flag(name: str, value: Any) -> None:
    if type(value) is not bool and truth(name, value) != value:
        raise LaunchError(f"`{name}` must be True or False, not {value!r}")


def check_softmax(softmax: bool, return_lse: bool, sinks: torch.Tensor | None, fp8: bool = False) -> None:
    """Refuse the options that need a softmax, if there is none."""
    check_flag("softmax", softmax)
    truth("return_lse", return_lse)
    if softmax:
        return
    if return_lse:
        message = "`return_lse` asks for the log of the softmax's denominator, and with `softmax=False` there is none"
        raise LaunchError(message, way_out="leave it out: outputs over separate sets of keys just add up")
    if sinks is not None:
        message = "`sinks` add to the softmax's denominator, and with `softmax=False` there is none"
        raise LaunchError(message, way_out="leave them out, or add a bias for each head in `score_mod`")
    if fp8:
        message = "FP8 attention needs the softmax to keep its weights within 8 bits, so it cannot take `softmax=False`"
        raise LaunchError(message, way_out="pass bfloat16 or float16 inputs, with no `precision` and no FP8 scales")


def whole(name: str, value: Any, least: int) -> int:
    is_other_tensor = isinstance(value, torch.Tensor) and (value.numel() != 1 or value.is_floating_point())
    if isinstance(value, bool) or is_other_tensor or not hasattr(type(value), "__index__") or value < least:
        raise LaunchError(f"`{name}` must be an integer of at least {least}, not {value!r}")
    return value if isinstance(value, (int, torch.SymInt)) else operator.index(value)  # pyright: ignore[reportReturnType]


def check_number(name: str, value: object) -> None:
    if value is not None and not isinstance(value, (int, float, torch.SymFloat)):
        raise LaunchError(f"`{name}` must be a Python number, not a {type(value).__name__}")


def band_of(causal: bool, window: int | None) -> tuple[int | None, int | None]:
    check_flag("causal", causal)
    return (None, 0 if causal else None) if window is None else (whole("window", window, 1) - 1, 0)


def check_dropout(rate: object, fp8: bool) -> None:
    if not isinstance(rate, (int, float)) or not 0 <= rate <= 1:
        raise LaunchError(f"the rate of dropout must be a number from 0 to 1, not {rate!r}")
    if rate and fp8:
        way_out = "train with bfloat16 or float16 inputs, with no `precision` and no FP8 scales"
        raise LaunchError("FP8 attention is for inference, so it has no dropout", way_out=way_out)
