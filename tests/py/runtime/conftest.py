"""The fixtures of the tests of `torch.compile`."""

import pytest
import torch
from torch.utils import _triton

from attncc.runtime.launcher import Launcher
from attncc.simulator import machine


@pytest.fixture
def fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture
def launches(monkeypatch):
    """Grows by one with each kernel that attncc runs, in the simulator or on the GPU."""
    seen = []
    for owner, name in ((machine, "_schedule"), (Launcher, "_launch")):
        usual = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, usual=usual: (seen.append(None), usual(*args))[1])
    return seen


@pytest.fixture
def as_with_a_gpu(monkeypatch):
    """Dynamo has special cases for Triton's kernels and descriptors, but only if it finds a GPU."""
    monkeypatch.setattr(_triton, "has_triton", lambda: True)
    monkeypatch.setattr(_triton, "has_triton_tensor_descriptor_host_tma", lambda: True)


@pytest.fixture(params=["cpu", "as with a GPU", pytest.param("cuda", marks=pytest.mark.gpu)])
def each_dynamo(request):
    """A device, for a test of what Dynamo treats differently on a machine with a GPU."""
    if request.param != "as with a GPU":
        return request.param
    request.getfixturevalue("as_with_a_gpu")
    return "cpu"
