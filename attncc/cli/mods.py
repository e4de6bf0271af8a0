"""A file of mods, given the members of an example so that every command can take it.

Such a file has a `score_mod`, a `mask_mod` or both. If they capture tensors it has instead a function
`mods(batch, heads, length, device)`, which returns keyword arguments of `attncc.attention`. It may set `HEAD_DIM`.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp, i1

from attncc.dialects.control import users
from attncc.dialects.syntax import source_line
from attncc.dialects.types import element_of
from attncc.driver.kernel import jit
from attncc.errors import LaunchError, ModError, SourceLine
from attncc.library import api
from attncc.library.checks import band_of
from attncc.library.kernels.attention import prefill
from attncc.library.mods.helpers import users_lines
from attncc.library.mods.record import explain_error, record
from attncc.library.planning.decoding import DECODE_ROWS
from attncc.library.planning.request import Inputs
from attncc.library.reference import reference
from attncc.library.running import forward
from attncc.passes.analysis.slices import dependents

_MODS = ("score_mod", "mask_mod")
_OPTIONS = dict(causal=False, window=None, sinks=None, scale=None, softcap=None, score_mod=None, mask_mod=None)


def defined_in(module: ModuleType) -> bool:
    return not hasattr(module, "kernel") and any(callable(getattr(module, name, None)) for name in (*_MODS, "mods"))


def as_example(module: ModuleType) -> dict[str, Any]:
    def make_inputs(batch: int, heads: int, length: int, dtype: torch.dtype, device: str) -> dict[str, Any]:
        if length <= DECODE_ROWS:
            raise LaunchError(f"a file of mods needs a length above {DECODE_ROWS}, since fewer queries are decoded")
        shape, generator = (batch, heads, length, getattr(module, "HEAD_DIM", 128)), torch.Generator().manual_seed(0)
        options = {name: getattr(module, name, None) for name in _MODS}
        if hasattr(module, "mods"):
            options |= module.mods(batch, heads, length, device)
        if unknown := options.keys() - _OPTIONS.keys():
            raise LaunchError(f"`mods` may return {', '.join(_OPTIONS)}, but not {', '.join(sorted(unknown))}")
        return options | {name: torch.randn(shape, generator=generator).to(device, dtype) for name in "qkv"}

    # The commands set the kernel's schedule, so they get a copy of it.
    kernel = jit(prefill, strict=True)
    return dict(kernel=kernel, make_inputs=make_inputs, launch=launch, reference=lambda inputs: reference(**inputs))


def attend(inputs: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """What training calls. Its backward pass is the library's."""
    return api.attention(**inputs, return_lse=True)


def launch(inputs: dict[str, Any]) -> Any:
    causal, window, sinks, *others = (inputs.get(name, default) for name, default in _OPTIONS.items())
    try:
        request = api.make_request(
            Inputs(inputs["q"], inputs["k"], inputs["v"], sinks), band_of(causal, window), *others
        )
        plan, tensors, numbers = forward.stage(request)
    except ModError as error:
        raise explain_error(error, inputs["score_mod"], inputs["mask_mod"], inputs["q"].device) from None
    outputs = tensors.out.fill_(torch.nan), tensors.lse.fill_(torch.nan)
    return plan.attend.grid, (tensors, numbers, *plan.attend.fixed), {}, outputs


def locator(inputs: dict[str, Any], imported: ModuleOp) -> Callable[[SourceLine | None], SourceLine | None]:
    """Gives the place in the user's mods for one in a kernel of the library's, or None for the library's own work.

    The kernel calls helpers that were written from the mods. What it does with the mask's result counts as the mask's.
    """
    tape = record(inputs["score_mod"], inputs["mask_mod"], inputs["q"].device, locate=True)
    lines_of = functools.cache(lambda file: users_lines(file, tape))
    applying: dict[SourceLine | None, SourceLine | None] = {}
    for op in imported.walk():
        if (place := source_line(op)) and Path(place.file).name.startswith("mask_mod") and lines_of(place.file):
            masks = dependents((x for x in op.results if element_of(x) == i1), only=lambda x: element_of(x) == i1)
            applying |= {source_line(user): lines_of(place.file)[-1] for mask in masks for user in users(mask)}

    def locate(place: SourceLine | None) -> SourceLine | None:
        return lines[place.line - 1] if place and (lines := lines_of(place.file)) else applying.get(place)

    return locate
