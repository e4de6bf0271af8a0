"""Tiles of pointers and of masks that a rotated loop hands on are prefetched, with hints that Triton accepts."""

import pytest
import torch
import triton.language as tl
from support.common import assert_close, nans, randn, slow_unless

import attncc


@attncc.jit(strict=True)
def block_list(Q, K, V, O, JUMPS, steps, keys, FORM: tl.constexpr):
    """Each step loads how far the next tile is, and the last may be cut short."""
    m, n, d = tl.arange(0, 128), tl.arange(0, 64), tl.arange(0, 128)
    q, o, start = tl.load(Q + m[:, None] * 128 + d), tl.zeros([128, 128], tl.float32), 0
    for outer in range(2 if FORM == "nested" else 1):
        for j in range(outer * steps // 2, (outer + 1) * steps // 2 if FORM == "nested" else steps):
            rows = start + n[:, None]
            at, present = rows * 128 + d, rows < keys
            p = tl.sigmoid(tl.dot(q, tl.load(K + at, present, 0.0).T))
            if FORM == "transposed":
                v = tl.load(V + (start + n) * 128 + d[:, None], (start + n < keys)[None, :], 0.0).T
            else:
                v = tl.load(V + at, present, 0.0)
            o = tl.dot(p.to(q.dtype), v, o)
            start += tl.load(JUMPS + j)
    tl.store(O + m[:, None] * 128 + d, o)


CASES = [(form, arch) for form in ("plain", "nested", "transposed") for arch in ("sm90", "sm100")]


@pytest.mark.parametrize(("form", "arch"), slow_unless([("nested", "sm90")], CASES))
def test_the_back_end_accepts_the_hints(form, arch, capfd):
    compiled = block_list.compile(*[torch.bfloat16] * 4, torch.int32, 4, 400, form, arch=arch)
    assert compiled.report.specialised
    assert "cp.async" in compiled.ptx
    assert not capfd.readouterr().err


@pytest.mark.parametrize("form", ["plain", "nested", "transposed"])
def test_values(form, device):
    q, k, v = (randn(rows, 128, device=device, seed=seed) for seed, rows in enumerate((128, 400, 400)))
    jumps = torch.full((4,), 128, dtype=torch.int32, device=device)
    block_list[(1,)](q, k, v, o := nans(128, 128, device=device), jumps, 4, 400, form)
    seen = torch.arange(400, device=device) % 128 < 64
    assert_close(o, (q.double() @ k[seen].double().T).sigmoid() @ v[seen].double())
