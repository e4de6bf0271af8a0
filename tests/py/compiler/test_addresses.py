"""Loads behind branches, and addresses that are divided or carried, are prefetched where that is right."""

import itertools
import re

import pytest
import torch
from support.common import assert_close, define, nans, randn, remarks, run_unscheduled, slow_unless

import attncc
from attncc.passes.addresses.box_pointers import BoxPointersPass
from attncc.runtime import cache

KERNEL = """
import triton.language as tl

def kernel(Q, K, V, O, table, T, page, shift):
    m, n, d = tl.program_id(0) * 128 + tl.arange(0, 128), tl.arange(0, 64), tl.arange(0, 64)
    q, o = tl.load(Q + m[:, None] * 64 + d), tl.zeros([128, 64], tl.float32)
    at = K + n[:, None] * 64 + d
    for j in range(0, T, 64):
        keys, inside = j + n, j + n[:, None] < T
        {load}
        s = tl.where(m[:, None] + 100 >= keys[None, :], tl.dot(q, k.T) * 0.1, 0.0)
        o = tl.dot(s.to(k.dtype), k, o)
    tl.store(O + m[:, None] * 64 + d, o)
"""


def branch(condition, if_true, if_false):
    return f"if {condition}:\n            k = {if_true}\n        else:\n            k = {if_false}"


WHOLE, RAGGED = "tl.load(at + j * 64)", "tl.load(at + j * 64, inside, 0)"
PREFETCHED = {
    "mask dropped from whole tiles": branch("j + 64 <= T", WHOLE, RAGGED),
    "mask kept in the last tile": branch("j + 64 > T", RAGGED, WHOLE),
    "unrelated masks": branch("j == 64", "tl.load(at + j * 64, n[:, None] % 3 == 0, 0)", RAGGED),
    "one of two tensors": branch("j < 128", WHOLE, "tl.load(V + keys[:, None] * 64 + d, inside, 0)"),
    "a tile or zeros": branch("j != 64", RAGGED, "tl.zeros([64, 64], q.dtype)"),
    "three arms": branch("j == 0", "tl.load(V + n[:, None] * 64 + d)", RAGGED).replace(
        "else:", f"elif j + 64 <= T:\n            k = {WHOLE}\n        else:"
    ),
    "pages in both arms": branch(
        "j + 64 <= T",
        "tl.load(at + tl.load(table + j // 64) * 4096)",
        "tl.load(at + tl.load(table + j // 64) * 4096, inside, 0)",
    ),
    "quotient and remainder": "k = tl.load(K + (d // 8) * 4096 + keys[:, None] * 8 + d % 8, inside, 0)",
    "shift and mask": "k = tl.load(K + ((d >> 3) << 12) + (keys[:, None] << 3) + (d & 7), inside, 0)",
    "bits of negative numbers": "e = d - 32; k = tl.load(K + 16384 + (e >> 3) * 4096 + keys[:, None] * 8 + (e & 7))",
    "swizzle": "k = tl.load(K + keys[:, None] * 64 + (d ^ (keys[:, None] % 8 * 8)), inside, 0)",
    "pages along the keys": "pages = tl.load(table + keys // page); "
    "k = tl.load(K + (pages * 64 * page + keys % page)[:, None] + d * page)",
    "pointers that jump": "k = tl.load(at); at += tl.load(table + j // 64) % 2 * 4096",
    "pointers that a branch moves": "k = tl.load(at)\n        if j != 64:\n            at += 4096",
}
QUICK = ["mask dropped from whole tiles", "quotient and remainder", "pages along the keys", "pointers that jump"]

NOT_PREFETCHED = {
    "pointers that lose their alignment": "k = tl.load(at); at += tl.load(table + j // 64)",
    "pointers that spread": "k = tl.load(at); at += d[None, :] * (j + 1)",
}


def kernel_with(load):
    return attncc.jit(define(KERNEL.format(load=load))["kernel"], strict=True)


def launch(load, device, page=32):
    """Compare with the kernel as it was written, in the simulator."""
    kernel, tensors = kernel_with(load), [randn(rows, 64, seed=seed) for seed, rows in enumerate((256, 512, 512))]
    tensors += [nans(256, 64), torch.tensor([3, 0, 5, 2, 7, 1, 6, 4], dtype=torch.int32)]
    ours = [tensor.to(device, copy=True) for tensor in tensors]
    compiled = kernel[(2,)](*ours, 200, page, -32)
    run_unscheduled(kernel, (2,), (*tensors, 200, page, -32), {}, "cpu")
    assert_close(ours[3].cpu(), tensors[3], ulps=2)
    return compiled


@pytest.mark.parametrize("name", slow_unless(QUICK, PREFETCHED))
def test_load_is_prefetched_and_steps_overlap(name, any_device):
    compiled = launch(PREFETCHED[name], any_device)
    assert "not prefetched" not in remarks(compiled)
    assert "of the step before" in remarks(compiled)
    assert not re.search(r"pipe\.read.*x64xbf16", compiled.ir["attn-assign-roles"])


@pytest.mark.parametrize(
    ("name", "arch"), slow_unless([("pointers that jump", "sm90")], itertools.product(PREFETCHED, ("sm90", "sm100")))
)
def test_back_end_copies_16_bytes_at_a_time(name, arch, monkeypatch):
    """The threads do the copying here, even of tiles that could be boxes."""
    monkeypatch.setattr(BoxPointersPass, "run", lambda *_: None)
    monkeypatch.setattr(cache, "load", lambda _: None)
    monkeypatch.setattr(cache, "store", lambda *_: None)
    ptx = kernel_with(PREFETCHED[name]).compile(*[torch.bfloat16] * 4, torch.int32, 200, 32, -32, arch=arch).ptx
    assert set(re.findall(r"cp\.async\.c[ag]\.shared\.global \[.*\], \[.*\], (\w+)", ptx)) == {"0x10"}


@pytest.mark.parametrize("name", slow_unless(["pointers that spread"], NOT_PREFETCHED))
def test_broken_runs_are_not_prefetched(name, device):
    assert "this load is not prefetched" in remarks(launch(NOT_PREFETCHED[name], device))


@pytest.mark.parametrize("column", slow_unless(["(d - 32) % 8"], ["(d - 32) % 8", "(d + shift) % 16"]))
def test_a_remainder_that_may_be_negative_is_not_prefetched(column):
    """Only in the simulator: Triton's back end takes any remainder of consecutive numbers for consecutive."""
    load = f"k = tl.load(K + 64 + keys[:, None] * 64 + {column})"
    assert "this load is not prefetched" in remarks(launch(load, "cpu"))


@pytest.mark.slow
def test_a_negative_divisor(device):
    load = "k = tl.load(K + (keys // page * 64 * page + keys % page)[:, None] - d * page)"
    assert "not prefetched" not in remarks(launch(load, device, page=-32))


@pytest.mark.slow
def test_each_arm_keeps_its_fill(device):
    load = branch("j == 64", "tl.load(at + j * 64, n[:, None] < 7, 2.0)", "tl.load(at + j * 64, inside, -1.0)")
    assert "serves both of its arms" in remarks(launch(load, device))


SCALARS = """
import triton.language as tl

def kernel(Q, K, O, pages, gates, written, steps):
    n = tl.arange(0, 64)
    at = n[:, None] * 64 + n
    q, o = tl.load(Q + at), tl.zeros([64, 64], tl.float32)
    for j in range(steps):
        k, gate = tl.load(K + tl.load(pages + j) * 4096 + at), tl.load(gates + j)
        o = tl.dot(q, k, o * gate)
        tl.store(written + j + 1, gate * 0.5)
    tl.store(O + tl.program_id(0) * 4096 + at, o)
"""


@pytest.mark.parametrize("steps", [0, 1, 3])
@pytest.mark.parametrize("writes_gates", [False, True])
def test_scalars_are_loaded_a_step_ahead_unless_the_loop_writes_them(steps, writes_gates, any_device):
    """Gates that are only read end with the last step, and the simulator objects to a read beyond it."""
    kernel, q, k = attncc.jit(define(SCALARS)["kernel"], strict=True), randn(64, 64), randn(3, 64, 64, seed=1)
    pages, gates = torch.tensor([2, 0, 1], dtype=torch.int32), torch.tensor([3.0, -1.0, 2.0, 7.0])
    expected = torch.zeros(64, 64)
    for j in range(steps):
        expected = expected * (3.0 * 0.5**j if writes_gates else gates[j]) + q.float() @ k[pages[j]].float()
    *inputs, out, pages, gates = (x.to(any_device) for x in (q, k, nans(64, 64), pages, gates))
    read = gates if writes_gates else gates[: max(steps, 1)].clone()
    compiled = kernel[(1,)](*inputs, out, pages, read, gates, steps)
    assert_close(out.cpu(), expected.to(out.dtype), ulps=2)
    if steps > 1:
        assert ("this scalar is loaded a step ahead" in remarks(compiled)) != writes_gates
        assert ("it may read what is written" in remarks(compiled)) == writes_gates
