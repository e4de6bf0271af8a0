"""Helpers for the tests of `attncc.attention` and its relatives.

A compilation takes seconds, so the tests share kernels: most have a head dim of 64, in bfloat16.
"""

import contextlib

import torch
import triton.language as tl

import attncc
from attncc.driver.unscheduled import unscheduled
from attncc.library.kernels import attention as kernels
from attncc.library.kernels import lists, sequences, splits
from attncc.library.kernels.arguments import Numbers
from attncc.library.mods.helpers import helpers_for
from attncc.library.mods.record import record
from attncc.library.planning.ranges import Extents, bits_of
from attncc.library.reference import everywhere, reference
from support.common import assert_close, assert_statistic, randn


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


def relative_error(actual, expected):
    return ((actual.double() - expected).norm() / expected.double().norm()).item()


def references(q, k, v, **options):
    """The exact output and LSE, and the output of eager attention in the type of the inputs."""
    return *reference(q, k, v, **options), reference(q, k, v, dtype=q.dtype, **options)[0]


def assert_attention(actual, expected, softcap=None):
    """`expected` is from `references`. The tanh instruction behind `softcap` is good to only 2^-11."""
    out, lse, eager = expected
    assert [x.shape for x in actual] == [out.shape, lse.shape]
    assert_close(actual[0], out, eager=eager)
    assert_statistic(actual[1], lse, ulps=2**12 if softcap else 100)


def check(q, k, v, splits=None, **options):
    with poisoned():
        actual = attncc.attention(q, k, v, splits=splits, return_lse=True, **options)
    assert_attention(actual, references(q, k, v, **options), options.get("softcap"))
    return actual


def compilations():
    owners = kernels.prefill, kernels.stacked, lists.find_live_tiles, sequences.order_work, splits.merge_splits
    return sum(len(kernel._variants) for kernel in owners)


@unscheduled(warps=4, do_not_specialize=["numbers"])
def _apply(scores, tensors, layouts, numbers, score_mod: tl.constexpr, SIZE: tl.constexpr):
    h, i, j = tl.program_id(0), tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    places = scores + (h * SIZE + i) * SIZE + j
    tl.store(places, score_mod(tl.load(places), tl.program_id(1), h, i, j, (tensors, layouts, numbers)))


def noted(score_mod, device):
    tape = record(score_mod, None, device)
    return tape.text, tape.tensors, (tape.integers, tape.floats)


def evaluated(score_mod, device, size=32, compare=True, note=noted):
    """A mod's value at each place of [1, 2, size, size], by its translation and by PyTorch."""
    scores = randn(1, 2, size, size, device=device, dtype=torch.float32)
    text, tensors, numbers = note(score_mod, scores.device)
    widths = Extents(1, 2, size, size).widths(bits_of(numbers[0]))
    helper = helpers_for(text, [(x.dtype, x.shape) for x in tensors], widths).score_mod
    exact = scores.to(device if tensors else "cpu", torch.float64)  # on CUDA, PyTorch divides by multiplying
    expected = everywhere(score_mod, exact, 0, takes_score=True).to(device, torch.float64) if compare else None
    layouts = tuple(number for x in tensors for number in (*x.shape, *x.stride()))
    _apply[(2, 1)](scores, tuple(x.to(device) for x in tensors), layouts, Numbers.of(*numbers), helper, size)
    return scores, expected
