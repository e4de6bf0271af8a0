"""Helpers for the tests of `attncc.attention` and its relatives.

A compilation takes seconds, so the tests share kernels: most have a head dim of 64, in bfloat16.
"""

import contextlib

import torch
import triton.language as tl
from support import assert_close, randn

import attncc
from attncc.library import companions, kernels
from attncc.library.mods.helpers import helpers_for
from attncc.library.mods.record import record
from attncc.library.reference import everywhere, reference
from attncc.library.unscheduled import unscheduled


def qkv(q_len, kv_len=None, device="cpu", batch=1, heads=2, kv_heads=None, dim=64, value_dim=None, **options):
    rest = (kv_heads or heads, q_len if kv_len is None else kv_len)
    shapes = (heads, q_len, dim), (*rest, dim), (*rest, value_dim or dim)
    return [randn(batch, *shape, device=device, seed=seed, **options) for seed, shape in enumerate(shapes)]


def integers(*values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


@contextlib.contextmanager
def poisoned():
    """PyTorch's deterministic mode fills new outputs and scratch with NaN or the largest integer."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def assert_attention(actual, expected, softcap=None):
    """The LSE never passes through 16 bits, but the tanh instruction behind `softcap` is good to only 2^-11."""
    assert [x.shape for x in actual] == [x.shape for x in expected]
    assert_close(actual[0], expected[0])
    assert_close(actual[1], expected[1], ulps=2**12 if softcap else 100)


def check(q, k, v, splits=None, **options):
    with poisoned():
        actual = attncc.attention(q, k, v, splits=splits, return_lse=True, **options)
    assert_attention(actual, reference(q, k, v, **options), options.get("softcap"))
    return actual


def compilations():
    owners = kernels.prefill, kernels.decode, companions.find_live_tiles, companions.order_work, companions.merge_splits
    return sum(len(kernel._variants) for kernel in owners)


@unscheduled(warps=4, do_not_specialize=["numbers"])
def _apply(scores, tensors, layouts, numbers, score_mod: tl.constexpr, SIZE: tl.constexpr):
    h, i, j = tl.program_id(0), tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    places = scores + (h * SIZE + i) * SIZE + j
    tl.store(places, score_mod(tl.load(places), tl.program_id(1), h, i, j, (tensors, layouts, numbers)))


def noted(score_mod, device):
    tape = record(score_mod, None, device)
    return tape.text, tape.tensors, (tuple(tape.integers), tuple(tape.floats))


def evaluated(score_mod, device, size=32, compare=True, note=noted):
    """A mod's value at each place of [1, 2, size, size], by its translation and by PyTorch."""
    scores = randn(1, 2, size, size, device=device, dtype=torch.float32)
    text, tensors, numbers = note(score_mod, scores.device)
    helper = helpers_for(text, [(x.dtype, x.shape) for x in tensors]).score_mod
    exact = scores.to(device if tensors else "cpu", torch.float64)  # on CUDA, PyTorch divides by multiplying
    expected = everywhere(score_mod, exact, 0, takes_score=True).to(device, torch.float64) if compare else None
    layouts = tuple(number for x in tensors for number in (*x.shape, *x.stride()))
    _apply[(2, 1)](scores, tuple(x.to(device) for x in tensors), layouts, numbers, helper, size)
    return scores, expected
