"""A launch like an earlier one skips Triton's binder, and still gets the kernel that is right for it.

Without a GPU, CPU tensors pass for a GPU's, and the launcher is the simulator.
"""

import functools

import pytest
import torch
import triton.language as tl
from support.common import assert_close, example, nans, problem
from triton.tools.tensor_descriptor import TensorDescriptor

import attncc
from attncc.driver import call, kernel
from attncc.driver.compiled import CompiledKernel
from attncc.runtime import checks
from attncc.target import SM90


@pytest.fixture
def as_a_gpu(device, monkeypatch):
    def simulate(compiled, args, grid, _):
        call.run_in_simulator(compiled, args, ["an argument"] * len(args), grid)

    if device == "cpu":
        monkeypatch.setattr(checks, "common_device", lambda *_: torch.device("cuda", 0))
        monkeypatch.setattr(kernel, "target_for", lambda _: SM90)
        monkeypatch.setattr(CompiledKernel, "launcher", property(lambda self: functools.partial(simulate, self)))
    return device


@pytest.fixture
def cold(monkeypatch):
    """Grows by one with each launch that is not warm."""
    found, bind = [], attncc.Kernel.bind
    monkeypatch.setattr(attncc.Kernel, "bind", lambda *args: found.append(None) or bind(*args))
    return found


def test_launches_with_and_without_overlap_take_turns(as_a_gpu, cold):
    own = attncc.jit(problem("causal").kernel, strict=True)
    for in_place in (True, False, True, False):
        made = problem("causal", heads=1, length=128, device=as_a_gpu)
        expected = example("causal").reference(made.inputs)[0]
        q, k, v, out, *rest = made.args
        compiled = own[made.grid](q, k, v, q if in_place else out, *rest, **made.constants)
        assert_close(made.inputs["q"] if in_place else made.outputs[0], expected)
        assert compiled.options.overlapping == ((0, 3) if in_place else ())
    assert len(cold) == 1


def banded(tensors, SIZES: tl.constexpr, first):
    x, y = tensors
    rows, columns = tl.arange(0, SIZES[0])[:, None], tl.arange(0, SIZES[1])[None, :]
    at = rows * SIZES[1] + columns
    square = tl.dot(tl.load(x + at), tl.load(x + at))
    total = tl.zeros(SIZES, tl.float32)
    for step in range(0, 128, 64):
        total += tl.where(first + rows >= step + columns, square, 0.0)
    tl.store(y + at, total)


def test_tuples_and_integers_that_wrap_around(as_a_gpu, cold):
    own, x = attncc.jit(banded, strict=True), torch.ones(64, 64, device=as_a_gpu, dtype=torch.bfloat16)
    indices = torch.arange(64, device=as_a_gpu, dtype=torch.int32)
    for first, wraps in ((2**31 - 9, True), (7, False), (2**31 - 5, True), (35, False)):
        y = nans(64, 64, device=as_a_gpu, dtype=torch.float32)
        compiled = own[lambda given: (len(given["tensors"]) - 1,)]((x, y), (64, 64), first)
        assert torch.equal(y, sum(64.0 * (first + indices[:, None] >= step + indices) for step in (0, 64)))
        assert bool(compiled.options.unbounded) == wraps
    assert len(cold) == 1


def test_a_warm_launch_refuses_a_descriptor_that_rounds(as_a_gpu):
    made = problem("causal", heads=1, length=128, device=as_a_gpu)
    own = attncc.jit(made.kernel, strict=True)
    own[made.grid](*made.args, **made.constants)
    next(x for x in made.args if isinstance(x, TensorDescriptor)).round_f32_to_tf32 = True
    with pytest.raises(attncc.LaunchError, match="rounds to tf32"):
        own[made.grid](*made.args, **made.constants)
