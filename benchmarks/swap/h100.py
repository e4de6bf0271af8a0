"""Answers questions about the GPU as an H100 would, so that launchers choose the same on a machine with none."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime.driver import driver

from attncc.target import SM90

CAPABILITY = (9, 0)

_PROPERTIES = {"max_shared_mem": SM90.shared_bytes, "multiprocessor_count": 132}
_DRIVER = SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", SM90.capability, 32),
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
    get_active_torch_device=lambda: torch.device("cuda", 0),
    utils=SimpleNamespace(get_device_properties=lambda device: _PROPERTIES),
)


@contextlib.contextmanager
def pretended() -> Iterator[None]:
    """In this block Triton can compile, but not launch."""
    answers = {"get_device_capability": CAPABILITY, "get_device_name": "NVIDIA H100", "device_count": 1}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(driver, "_active", _DRIVER))
        for name, answer in answers.items():
            stack.enter_context(mock.patch.object(torch.cuda, name, mock.Mock(return_value=answer)))
        yield
