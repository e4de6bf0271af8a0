"""Compares the gradients of any launches with those that autograd finds for the kernels as they were written."""

import torch

from attncc.cli.compare import max_error
from support.autograd_oracle import Oracle
from support.common import randn


def really(kernel, grid, *args, **constants):
    return kernel[grid](*args, **constants)


def cotangents_for(outputs):
    return [randn(*x.shape, device=x.device, dtype=x.dtype, seed=100 + seed) for seed, x in enumerate(outputs)]


def expected_gradients(run, inputs, rounds):
    """`run` may copy an input, or take views of it, before it launches anything."""
    oracle, launches = Oracle(rounds), []
    leaves = [x.detach().clone().requires_grad_() for x in inputs]
    outputs = run(lambda *args, **constants: launches.append((args, constants)), *leaves)
    for args, constants in launches:
        oracle.launch(*args, **constants)
    loss = oracle.loss(outputs, cotangents_for(outputs))
    return oracle.gradients(loss, leaves)


def actual_gradients(run, inputs):
    leaves = [x.detach().clone().requires_grad_() for x in inputs]
    outputs = run(really, *leaves)
    pairs = [(x, torch.where(x.isfinite(), c, 0)) for x, c in zip(outputs, cotangents_for(outputs), strict=True)]
    roots, cotangents = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
    return torch.autograd.grad(roots, leaves, cotangents, materialize_grads=True)


def assert_gradients(run, *inputs, noise=0.0):
    """`run(launch, *inputs)` makes its launches by `launch(kernel, grid, ...)`, and returns the outputs.

    A gradient may be off by twice as much as eager PyTorch's, by one rounding, and by `noise` times the largest.
    """
    actual = actual_gradients(run, inputs)
    exact, eager = (expected_gradients(run, inputs, rounds) for rounds in (False, True))
    assert any(x.any() for x in exact) or noise
    for index, (own, wanted, peer) in enumerate(zip(actual, exact, eager, strict=True)):
        assert own.dtype == inputs[index].dtype
        assert wanted.isfinite().all()
        rounding = max(*(torch.finfo(x.dtype).eps / 2 for x in inputs), 1e-5) * wanted.abs().max()
        limit = 2 * max_error(peer, wanted) + rounding + noise * max(x.abs().max() for x in exact)
        assert max_error(own, wanted) <= limit, f"gradient {index}, whose largest element is {wanted.abs().max():.3g}"
    return actual
