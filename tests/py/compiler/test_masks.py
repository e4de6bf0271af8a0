"""Mask ranges: the tiles that are visited, counted in the simulator, and the values that result."""

import math

import pytest
import torch
from support.common import assert_close, assert_statistic, box, define, nans, randn, slow_unless

import attncc
from attncc.dialects import hw
from attncc.simulator.machine import simulate
from attncc.simulator.settings import Settings

LENGTH = 1024

KERNEL = """
import triton.language as tl

def kernel(Q, K, V, O, lse, length, a, b):
    start = tl.program_id(0) * 128
    i = start + tl.arange(0, 128)[:, None]
    q = Q.load([0, start, 0]).reshape(128, 64)
    m, l, acc = tl.full([128], float("-inf"), tl.float32), tl.zeros([128], tl.float32), tl.zeros([128, 64], tl.float32)
    for n in range(0, length, 64):
        j = n + tl.arange(0, 64)[None, :]
        s = tl.where({mask}, tl.dot(q, K.load([0, n, 0]).reshape(64, 64).T) * 0.125 + {offset}, {fill})
        new = tl.maximum(m, tl.max(s, 1))
        safe = tl.where(new == float("-inf"), 0.0, new)
        p, alpha = tl.exp(s - safe[:, None]), tl.exp(m - safe)
        l, m = l * alpha + tl.sum(p, 1), new
        acc = tl.dot(p.to(q.dtype), V.load([0, n, 0]).reshape(64, 64), acc * alpha[:, None])
    O.store([0, start, 0], (acc / tl.where(l == 0, 1.0, l)[:, None]).to(q.dtype).reshape(1, 128, 64))
    tl.store(lse + start + tl.arange(0, 128), m + tl.log(l))
"""

MASKS = {
    "causal": ("i >= j", [(2, 2)]),
    "shifted causal": ("i + a >= j", [(-300, 2), (77, 2), (-5000, 2)]),
    "window": ("(i >= j) & (i - j < a)", [(200, 2), (-500, 2), (2**31 - 1, 2)]),
    "two-sided window": ("abs(i - j) < a", [(130, 2)]),
    "chunks": ("i // a == j // a", [(300, 2), (5, 2)]),
    "causal chunks": ("(j >= i // a * a) & (j <= i)", [(200, 2)]),
    "prefix": ("(j < a) | (i >= j)", [(400, 2)]),
    "prefix and window": ("(i >= j) & ((j < a) | (i - j < b))", [(4, 100), (0, 100), (700, 3)]),
    "three ranges": ("(j < a) | (j >= length - a) | (abs(i - j) < b)", [(10, 20)]),
    "strided window": ("(3 * j <= 2 * i + a) & (5 * j > i - b)", [(100, 300), (-3000, 0), (9000, -700)]),
    "negated": ("~((j > i) | (j < i - a))", [(150, 2)]),
}


def attend(mask, scalars, device, fill="float('-inf')", offset=0.0):
    """Check the values, and return the number of key tiles visited with the number that the mask leaves alive."""
    source = KERNEL.format(mask=mask, fill=fill, offset=offset).replace("abs(", "tl.abs(")
    kernel = attncc.jit(define(source)["kernel"], strict=True)
    q, k, v = (randn(1, LENGTH, 64, device=device, seed=seed) for seed in range(3))
    position = torch.arange(LENGTH, device=device)
    for a, b in scalars:
        out, lse = nans(1, LENGTH, 64, device=device), nans(LENGTH, device=device, dtype=torch.float32)
        args = box(q, 128), box(k, 64), box(v, 64), box(out, 128), lse, LENGTH, a, b
        compiled = kernel[(LENGTH // 128,)](*args)
        names = dict(i=position[:, None], j=position, a=a, b=b, length=LENGTH)
        keep = eval(mask, names).expand(LENGTH, LENGTH)
        scores = (q.double() @ k.double().mT * 0.125 + eval(str(offset), names)).masked_fill(~keep, eval(fill))
        assert_close(out, scores.softmax(-1).nan_to_num(0) @ v.double())
        assert_statistic(lse, scores.logsumexp(-1))
        if device == "cpu":
            trace = {}
            simulate(compiled.lowered.kernel, args, (LENGTH // 128, 1, 1), Settings(sms=1), trace)
            visited = sum(isinstance(event.op, hw.MmaOp) for event in trace["consumer0"]) // 2
            yield visited, keep.reshape(LENGTH // 128, 128, LENGTH // 64, 64).any(3).any(1).sum().item()


@pytest.mark.parametrize("name", slow_unless(["shifted causal", "prefix and window", "chunks", "negated"], MASKS))
def test_only_live_tiles_are_visited(name, device):
    for visited, alive in attend(*MASKS[name], device):
        assert visited == alive


def test_a_finite_stand_in_for_infinity_skips_nothing(device):
    for visited, _ in attend("i + a >= j", [(-300, 2)], device, fill="-1e30"):
        assert visited == math.prod((LENGTH // 128, LENGTH // 64))


def test_a_masked_first_tile_before_very_negative_scores(device):
    for visited, alive in attend("i + a >= j", [(-70, 2)], device, offset=-300.0):
        assert visited == alive


BIASES = {"linear": "(j - i) * 0.03", "shifted": "abs(i + a - (j - b)) * -0.05", "periodic": "((a - i + j) & 7) * 0.5"}


@pytest.mark.parametrize("name", slow_unless(["shifted"], BIASES))
def test_a_bias_of_the_distance(name, any_device):
    list(attend("i >= j", [(-37, 5)], any_device, offset=BIASES[name]))


STARTS = range(0, LENGTH, 30)
SPANS = {
    "of keys": " | ".join(f"((j >= {start}) & (j < {start} + a))" for start in STARTS[:16]),
    "of both": " | ".join(f"((i >= {x}) & (j >= {x}) & (i < {x} + a) & (j < {x} + b))" for x in STARTS[::2]),
    "beside others": " | ".join(["(i == j)", "(j < b)", *(f"((i // 100 == {x}) & (j % 7 == {x}))" for x in range(5))]),
    "more than a word": " | ".join(f"((i // 30 == {x // 30}) & (j // a == {x // 30}))" for x in STARTS),
}


@pytest.mark.parametrize("name", slow_unless(["beside others"], SPANS))
def test_an_or_of_many_spans(name, device):
    for visited, alive in attend(SPANS[name], [(20, 45)], device):
        assert visited >= alive
