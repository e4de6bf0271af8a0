"""A launch is an in-place operation of PyTorch's."""

import gc
import weakref

import pytest
import torch
import triton
import triton.language as tl
from support.common import box, example, randn
from torch.utils.checkpoint import checkpoint

import attncc

ROWS = 64


@attncc.jit(strict=True)
def product(a, b, out, rows, stride, ADDS: tl.constexpr = False):
    """Each program writes `tanh(a @ b)` for its 64 rows, of which only the first `rows` of all exist."""
    i, j = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    x, y = tl.load(a + i * stride + j, i < rows, 0.0), tl.load(b + j.T * stride + j)
    value = 2 * tl.sigmoid(tl.dot(x, y) * 0.25) - 1
    if ADDS:
        value += tl.load(out + i * stride + j, i < rows)
    tl.store(out + i * stride + j, value, i < rows)


@attncc.jit(strict=True)
def boxed(A, B, OUT):
    head = tl.program_id(0)
    value = 2 * tl.sigmoid(tl.dot(A.load([head, 0, 0]).reshape(64, 64), B.load([head, 0, 0]).reshape(64, 64)) / 4) - 1
    OUT.store([head, 0, 0], value.to(OUT.dtype).reshape(1, 64, 64))


def eager(a, b):
    return (a.float() @ b.float() / 8).tanh().to(a.dtype)


def launched(a, b):
    product[(1,)](a, b, out := torch.empty_like(a), ROWS, 64)
    return out


def leaves(device, *shapes):
    return [randn(*shape, device=device, seed=seed).requires_grad_() for seed, shape in enumerate(shapes)]


def assert_alike(ours, plain, inputs):
    results = []
    for function in (ours, plain):
        out = function(*inputs)
        cotangent = randn(*out.shape, device=out.device, seed=9)
        results.append([out, *torch.autograd.grad(out, inputs, cotangent, materialize_grads=True)])
    for own, wanted in zip(*results, strict=True):
        assert (own - wanted).abs().max() <= 0.02 * wanted.abs().max()


@pytest.fixture
def pair(device):
    return leaves(device, (ROWS, 64), (64, 64))


def test_backward_fills_the_leaves(pair):
    assert_alike(launched, eager, pair)
    launched(*pair).sum().backward()  # this cotangent is an expanded scalar
    assert all(x.grad is not None and x.grad.any() for x in pair)


def test_only_what_needs_a_gradient_gets_one(pair):
    assert_alike(lambda b: launched(pair[0].detach(), b), lambda b: eager(pair[0].detach(), b), pair[1:])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_is_recorded_without_gradients(pair, mode):
    kernel = attncc.jit(product, strict=True)
    with mode():
        kernel[(1,)](*pair, out := torch.empty_like(pair[0]), ROWS, 64)
    assert not out.requires_grad
    assert not kernel.differentiable


def test_a_users_own_function_keeps_its_own_backward(pair):
    class Own(torch.autograd.Function):
        forward = staticmethod(lambda ctx, a, b: launched(a, b))
        backward = staticmethod(lambda ctx, cotangent: (cotangent * 3, None))

    Own.apply(*pair).sum().backward()
    assert (pair[0].grad == 3).all()


def test_views_of_one_tensor(device):
    def ours(packed):
        out = torch.zeros_like(packed)
        product[(1,)](packed[:, :64], packed[:, 128:], out[:, 64:128], ROWS, 192)
        return out

    def plain(packed):
        return torch.nn.functional.pad(eager(packed[:, :64], packed[:, 128:]), (64, 64))

    assert_alike(ours, plain, leaves(device, (ROWS, 192)))


def test_one_tensor_twice(pair):
    assert_alike(lambda a: launched(a, a), lambda a: eager(a, a), pair[:1])


def test_descriptors_of_transposed_and_expanded_tensors(device):
    def ours(a, b):
        out = a.new_empty(64, 3, 64).transpose(0, 1)
        boxed[(3,)](box(a.transpose(0, 1), 64), box(b.expand(3, 64, 64), 64), box(out, 64))
        return out

    assert_alike(ours, lambda a, b: eager(a.transpose(0, 1), b), leaves(device, (64, 3, 64), (1, 64, 64)))


def test_what_is_not_written_keeps_its_history(pair):
    def ours(a, b):
        product[(1,)](a, b, out := a * 2, 40, 64)
        return out

    assert_alike(ours, lambda a, b: torch.cat([eager(a, b)[:40], a[40:] * 2]), pair)


def test_two_launches_into_one_output(device):
    def ours(a, b):
        out = torch.empty_like(a)
        for half in (slice(64), slice(64, None)):
            product[(1,)](a[half], b, out[half], ROWS, 64)
        return out

    assert_alike(ours, eager, leaves(device, (128, 64), (64, 64)))


def test_a_launch_that_adds_to_its_output(pair):
    def ours(a, b):
        product[(1,)](a, b, out := a * 2, ROWS, 64, ADDS=True)
        return out

    assert_alike(ours, lambda a, b: a * 2 + eager(a, b), pair)


def test_a_launch_in_place(pair):
    def ours(a, b):
        product[(1,)](x := a.clone(), b, x, ROWS, 64)
        return x

    assert_alike(ours, eager, pair)


def test_programs_that_store_the_same_values_share_the_cotangent(pair):
    def ours(a, b):
        product[(1, 3)](a, b, out := torch.empty_like(a), ROWS, 64)
        return out

    assert_alike(ours, eager, pair)


def test_an_empty_grid(pair):
    def ours(a, b):
        product[(0,)](a, b, out := a * 2, ROWS, 64)
        return out

    assert_alike(ours, lambda a, b: a * 2, pair)


def test_an_input_that_has_changed_is_an_error(pair):
    out = launched(a := pair[0] * 1, pair[1])
    a.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_tensor_that_another_op_has_saved_cannot_be_overwritten_in_silence(pair):
    saved = pair[0].exp()
    product[(1,)](*pair, saved, 40, 64)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(pair, reentrant):
    expected = torch.autograd.grad(launched(*pair).float().square().sum(), pair)
    checkpoint(launched, *pair, use_reentrant=reentrant).float().square().sum().backward()
    assert all(torch.equal(x.grad, wanted) for x, wanted in zip(pair, expected, strict=True))


def test_a_tuners_trials_are_not_recorded(pair):
    def timer(launch, quantiles):
        launch()
        assert not out.requires_grad
        return [1.0] * 3

    configs, out = [triton.Config({}, num_stages=stages) for stages in (1, 2)], torch.empty_like(pair[0])
    tuned = triton.autotune(configs, key=[], do_bench=timer)(product)
    assert_alike(lambda a, b: (tuned[(1,)](a, b, out, ROWS, 64), out)[1], eager, pair)


def test_the_graph_holds_no_tensor_after_the_backward_pass(pair):
    gc.disable()
    try:
        out = launched(a := pair[0] * 1, pair[1])
        alive = weakref.ref(a.untyped_storage())
        del a
        out.sum().backward()
        if not out.is_cuda:
            gc.collect()  # the simulator's own objects have cycles
        assert alive() is None
    finally:
        gc.enable()


def test_a_leaf_that_is_written_gets_a_warning(pair):
    with pytest.warns(UserWarning, match="`out` is a leaf") as caught:
        product[(1,)](*pair, torch.empty_like(pair[0]).requires_grad_(), ROWS, 64)
    assert caught[0].filename == __file__


def test_there_is_no_second_derivative(pair):
    (first, _) = torch.autograd.grad(launched(*pair).sum(), pair, create_graph=True)
    with pytest.raises(attncc.GradientError, match="no second derivative"):
        first.sum().backward()


@attncc.jit(strict=True)
def awkward(a, b, out, HOW: tl.constexpr):
    places = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    s = tl.dot(tl.load(a + places), tl.load(b + places))
    if HOW == "bits":
        s = (s.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
    if HOW == "atomic":
        tl.atomic_max(out + places, s)
    else:
        tl.store(out + places, s)
    if HOW == "twice":
        tl.store(out + places, s * 2)


REASONS = {"bits": "through its bits", "atomic": "bits|atomic", "twice": "stored more than once"}


@pytest.mark.parametrize("how", REASONS)
def test_what_has_no_derivative_runs_forward_and_says_why(pair, how):
    out, expected = (torch.zeros_like(pair[0], dtype=torch.float32) for _ in range(2))
    awkward[(1,)](*pair, out, how)
    awkward[(1,)](*(x.detach() for x in pair), expected, how)
    assert torch.equal(out, expected)
    with pytest.raises(attncc.GradientError, match=rf"(?s)test_autograd.py:\d+.*({REASONS[how]}).*help: .*by hand"):
        out.sum().backward()


def attention_step(device):
    causal = example("causal")

    def attend(q, k, v):
        grid, args, constants, (out, _) = causal.launch(dict(q=q, k=k, v=v))
        causal.kernel[grid](*args, **constants)
        return out

    return attend, leaves(device, *[(1, 2, 200, 128)] * 3)


def test_an_output_may_change_before_the_backward_pass(device):
    """A softmax's backward pass reads the output, so it must be computed again."""
    attend, inputs = attention_step(device)
    assert_alike(lambda *x: attend(*x).mul_(2), lambda *x: attend(*x) * 2, inputs)


@pytest.mark.gpu
def test_both_passes_in_a_cuda_graph():
    attend, inputs = attention_step("cuda")
    graphed = torch.cuda.make_graphed_callables(attend, tuple(x.detach().clone().requires_grad_() for x in inputs))
    for scale in (1, 2):
        assert_alike(graphed, attend, [(x.detach() * scale).requires_grad_() for x in inputs])


@pytest.mark.gpu
def test_a_side_stream():
    attend, inputs = attention_step("cuda")
    stream = torch.cuda.Stream()

    def aside(*x):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            out = attend(*x)
        torch.cuda.current_stream().wait_stream(stream)
        return out

    assert_alike(aside, attend, inputs)
