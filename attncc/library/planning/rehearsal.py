"""Compile the kernels of a call side by side, where each would otherwise wait for the launch before it.

When a launch on a GPU finds that its kernel must be compiled, the whole call is first rehearsed: its code runs, but
each launch only starts its kernel's compilation. So a call's launches are written down in one place. That code must
never read on the host what a kernel writes, nor keep it for later calls during a rehearsal.
"""

import contextlib
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

import torch

from attncc.errors import AttnccError

T = TypeVar("T")

_script: ContextVar[Callable[[], object] | None] = ContextVar("script", default=None)
_under_way = ContextVar("under_way", default=False)

is_under_way = _under_way.get


def side_by_side(call: Callable[[], T], script: Callable[[], object] | None = None) -> T:
    """Make a call, which is rehearsed if it needs a new kernel. A `script` is rehearsed in its place, to see further.

    Where such calls are nested, the outermost is rehearsed.
    """
    token = _script.set(_script.get() or script or call)
    try:
        return call()
    finally:
        _script.reset(token)


def rehearse() -> None:
    """Start compiling the kernels of the current call. Not while a CUDA graph would record the allocations."""
    if (script := _script.get()) is None or torch.cuda.is_current_stream_capturing():
        return
    token = _under_way.set(True)
    try:
        # The real call raises these for itself, if it gets so far. A backward pass may never be asked for.
        with contextlib.suppress(AttnccError, torch.OutOfMemoryError):
            script()
    finally:
        _under_way.reset(token)
