"""The gradients of `kernel[grid](...)` under `torch.compile`."""

import math

import pytest
import torch
import triton.language as tl
from support.common import assert_close, example, slow_unless
from support.compiling import (
    BACKENDS,
    DECORATED,
    attend,
    compile_,
    fill_views,
    multiply,
    multiply_boxes,
    operands,
    signs,
    with_tuned_boxes,
)
from torch.utils.checkpoint import checkpoint

import attncc
from attncc.driver.backward import Launch

pytestmark = pytest.mark.usefixtures("fresh_dynamo")
slow = pytest.mark.slow


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(w)
        return multiply_boxes(x, w)

    @staticmethod
    def backward(ctx, upstream):
        """Three times the right gradient, to show whose it is."""
        (w,) = ctx.saved_tensors
        return multiply(upstream.flatten(0, 1), w.T.contiguous(), scale=3.0).view(upstream.shape), None


@pytest.mark.parametrize("backend", BACKENDS)
def test_launches_in_a_users_own_function(device, backend, launches):
    (x, w), upstream = operands(2, 50, device=device), signs(2, 50, 64, device=device, seed=2)
    compile_(lambda x, w: Product.apply(x, w), device, backend)(x.requires_grad_(), w).backward(upstream)
    assert torch.equal(x.grad, 3 * upstream @ w.T) and len(launches) == 2


@slow
def test_the_example_with_its_own_backward_kernel(each_dynamo, launches):
    module = example("sigmoid_backward")
    inputs = module.make_inputs(1, 2, 200, torch.bfloat16, each_dynamo)
    q, k, v = (inputs[name].clone().requires_grad_() for name in "qkv")
    out = compile_(lambda *args: module.SigmoidAttention.apply(*args), each_dynamo)(q, k, v, inputs["bias"])
    for actual, expected in zip(
        torch.autograd.grad(out, (v, k, q), inputs["do"]), module.reference(inputs), strict=True
    ):
        assert_close(actual, expected, ulps=4)
    assert len(launches) == 2


def gradients(function, *inputs):
    """The function's result, and the inputs' gradients for some cotangent."""
    leaves = [x.detach().clone().requires_grad_() for x in inputs]
    out = function(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, signs(*out.shape, device=out.device, seed=2).to(out.dtype))


def assert_trains_as(function, reference, *inputs):
    torch.testing.assert_close(gradients(function, *inputs), gradients(reference, *inputs), rtol=0, atol=0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dynamic", [pytest.param(False, marks=slow), True])
def test_gradients(device, backend, dynamic, launches):
    compiled = compile_(lambda x, w: multiply(x + 1, w, bias=w[3]) - x, device, backend, dynamic=dynamic)
    for rows in (100, 150):
        with torch.compiler.set_stance("fail_on_recompile" if launches and dynamic else "default"):
            assert_trains_as(compiled, lambda x, w: 2 * (x + 1) @ w + w[3] - x, *operands(rows, device=device))
    assert len(launches) >= 4


def test_gradients_through_descriptors(each_dynamo):
    assert_trains_as(compile_(multiply_boxes, each_dynamo), torch.matmul, *operands(2, 50, device=each_dynamo))


@slow
@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_gradients_through_views_and_old_contents(device, backend):
    def run(x, w, old):
        given = old * 2
        return torch.cat([fill_views(x.T.contiguous(), w, given).flatten(), given.flatten()])

    def reference(x, w, old):
        out = torch.stack([0 * x.T, (2 * (x + 1) @ w).T, (3 * x @ w).T], 1)
        return torch.cat([out.flatten(), torch.cat([old[:, :64] * 2, 2 * x @ w], 1).flatten()])

    inputs = *operands(80, device=device), signs(80, 128, device=device, seed=3)
    assert_trains_as(compile_(run, device, backend), reference, *inputs)


@pytest.mark.parametrize("backend", slow_unless(["aot_eager"], ["eager", "aot_eager", "inductor"]))
def test_gradients_of_a_launch_in_place(device, backend):
    def run(x, w):
        y = x + 1
        return multiply(y, w, y)

    assert_trains_as(compile_(run, device, backend), lambda x, w: 2 * (x + 1) @ w, *operands(100, device=device))


@pytest.mark.parametrize("backend", slow_unless(["aot_eager"], ["eager", "aot_eager", "inductor"]))
def test_checkpointing(device, backend):
    def run(x, w):
        return checkpoint(lambda x, w: multiply(x + 1, w).relu(), x, w, use_reentrant=False)

    inputs = operands(100, device=device)
    assert_trains_as(compile_(run, device, backend), lambda x, w: (2 * (x + 1) @ w).relu(), *inputs)


@slow
@pytest.mark.parametrize("decorator", [*DECORATED, "boxes"])
def test_gradients_of_decorated_kernels(device, decorator):
    kernel = DECORATED.get(decorator, lambda: None)()
    run = (lambda x, w: multiply(x, w, scale=1.0, kernel=kernel)) if kernel else with_tuned_boxes()
    compiled = compile_(run, device, dynamic=True)
    for rows in (256, 200):
        assert_trains_as(compiled, torch.matmul, *operands(rows, device=device))


class Triple(torch.autograd.Function):
    """Only its gradient, so that it shows if it is left out."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, upstream):
        return 3 * upstream


def test_dynamo_learns_that_an_output_needs_a_gradient(device):
    def run(x, w):
        return Triple.apply(multiply_boxes(x, w))

    assert_trains_as(compile_(run, device), lambda x, w: Triple.apply(x @ w), *operands(2, 50, device=device))


def test_a_leaf_may_be_written(device):
    (x, w), out = operands(64, device=device), signs(64, 64, device=device).requires_grad_()
    compile_(multiply, device)(x, w, out)
    assert torch.equal(out, 2 * x @ w) and out.is_leaf
    with pytest.warns(UserWarning, match="writes a leaf that requires a gradient"):
        compile_(multiply, device)(x.requires_grad_(), w, out, scale=3.0)
    assert torch.equal(out, 3 * x @ w) and out.is_leaf


@attncc.jit(strict=True)
def two_outputs(x, w, first, second, PEAK: tl.constexpr = False):
    places = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    y = tl.dot(tl.load(x + places), tl.load(w + places))
    tl.store(first + places, y)
    if PEAK:
        tl.atomic_max(second + places, y)
    else:
        tl.store(second + places, 2 * y)


def test_outputs_may_share_a_tensor_but_no_element(device):
    def run(x, w, start):
        out = x.new_zeros(128, 64, dtype=torch.float32)
        two_outputs[(1,)](x, w, out[:64], out[start : start + 64])
        return out

    compiled, inputs = compile_(run, device, dynamic=False), operands(64, device=device)
    assert_trains_as(lambda x, w: compiled(x, w, 64), lambda x, w: torch.cat([x @ w, 2 * x @ w]).float(), *inputs)
    with pytest.raises(RuntimeError, match="two of the tensors that it writes overlap"):
        gradients(lambda x, w: compiled(x, w, 32), *inputs)


@slow
def test_only_the_backward_pass_raises_for_a_kernel_without_a_derivative(device):
    def run(x, w):
        first, second = (x.new_zeros(64, 64, dtype=torch.float32) for _ in range(2))
        two_outputs[(1,)](x, w, first, second, PEAK=True)
        return second

    x, w = operands(64, device=device)
    out = compile_(run, device)(x.requires_grad_(), w)
    assert torch.equal(out, (x @ w).relu().float())
    with pytest.raises(attncc.GradientError):
        out.sum().backward()


@slow
@pytest.mark.parametrize("name", ["causal", "pointers"])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_attention_trains_as_without_torch_compile(device, name, checkpointed, monkeypatch):
    def run(q, k, v):
        return attend(module, inputs | dict(q=q, k=k, v=v))[0]

    def spy(launch, records, cotangents):
        had_records.append(records.numel() == launch.record_bytes * math.prod(launch.grid))
        return usual(launch, records, cotangents)

    module, usual, had_records = example(name), Launch.backward, []
    monkeypatch.setattr(Launch, "backward", spy)
    function = (lambda *qkv: checkpoint(run, *qkv, use_reentrant=False)) if checkpointed else run
    compiled = compile_(function, device, "inductor", dynamic=True)
    for length in (200, 300):
        inputs = module.make_inputs(1, 2, length, torch.bfloat16, device)
        qkv = [inputs[name] for name in "qkv"]
        for actual, expected in zip(gradients(compiled, *qkv), gradients(run, *qkv), strict=True):
            assert_close(actual, expected.double(), ulps=2)
    assert had_records == [True, True]


@slow
def test_cuda_graphs(device, launches):
    """On the CPU the mode changes nothing."""
    compiled = torch.compile(lambda x, w: multiply_boxes(x + 1, w) - x, fullgraph=True, mode="reduce-overhead")
    counts = []
    for seed in range(5):
        x, w = signs(2, 100, 64, device=device, seed=seed), signs(64, 64, device=device, seed=seed + 5)
        torch.compiler.cudagraph_mark_step_begin()
        launches.clear()
        assert_trains_as(compiled, lambda x, w: (x + 1) @ w - x, x, w)
        counts.append(len(launches))
    assert counts[0] >= 2 and (counts[-1] == 0) == (device == "cuda"), "a replay runs no Python"
