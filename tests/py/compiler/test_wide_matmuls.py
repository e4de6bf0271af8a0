"""Products of more than 256 columns, in kernels that the examples do not resemble."""

import pytest
import torch
import triton.language as tl
from support.common import (
    E4M3,
    assert_close,
    box,
    consumers_of,
    nans,
    on_both_chips,
    problem,
    randn,
    remarks,
    slow_unless,
)
from triton.tools.tensor_descriptor import TensorDescriptor

import attncc
from attncc.dialects import hw
from attncc.dialects.control import find
from attncc.library.reference import reference


@attncc.jit(strict=True)
def product(A, B, C, depth, M: tl.constexpr, N: tl.constexpr):
    row, acc = tl.program_id(0) * M, tl.zeros([M, N], tl.float32)
    for k in range(0, depth, 32):
        acc = tl.dot(A.load([0, row, k]).reshape(M, 32), B.load([0, k, 0]).reshape(32, N), acc)
    C.store([0, row, 0], acc.to(C.dtype).reshape(1, M, N))


@pytest.mark.parametrize(("rows", "columns"), slow_unless([(128, 512)], [(64, 512), (128, 512), (64, 1024), (16, 512)]))
def test_a_plain_product(rows, columns, any_device):
    a, b = randn(1, 200, 96, device=any_device), randn(1, 96, columns, device=any_device, seed=1)
    c, depths = nans(1, 200, columns, device=any_device), TensorDescriptor.from_tensor(a, [1, rows, 32])
    product[(-(-200 // rows),)](depths, box(b, 32), box(c, rows), 96, rows, columns)
    assert_close(c, a.double() @ b.double())


@attncc.jit(strict=True)
def attention(Q, K, V, O, LSE, length, D: tl.constexpr, DV: tl.constexpr, N: tl.constexpr, ONE_CACHE: tl.constexpr):
    start = tl.program_id(0) * 64
    q = Q.load([0, start, 0]).reshape(64, D)
    m, l, acc = tl.full([64], float("-inf"), tl.float32), tl.zeros([64], tl.float32), tl.zeros([64, DV], tl.float32)
    for n in range(0, length, N):
        s = tl.dot(q, K.load([0, n, 0]).reshape(N, D).T) * D**-0.5
        m_new = tl.maximum(m, tl.max(s, 1))
        p, alpha = tl.exp(s - m_new[:, None]), tl.exp(m - m_new)
        m, l = m_new, l * alpha + tl.sum(p, 1)
        v = K.load([0, n, 0]) if ONE_CACHE else V.load([0, n, 0])
        acc = tl.dot(p.to(v.dtype), v.reshape(N, DV), acc * alpha[:, None])
    O.store([0, start, 0], (acc / l[:, None]).to(O.dtype).reshape(1, 64, DV))
    tl.store(LSE + start + tl.arange(0, 64), m + tl.log(l))


def attend(device, dim, value_dim=512, keys=64, one_cache=False, **schedule):
    """Later keys score ever higher for every third query, so the rows of each warp are rescaled at different steps."""
    q, k = randn(1, 128, dim, device=device), randn(1, 512, dim, device=device, seed=1)
    k[..., 0], q[:, ::3, 0] = torch.arange(512) / 8, torch.arange(43) / 43 * dim**0.5 * 3
    v = k if one_cache else randn(1, 512, value_dim, device=device, seed=2)
    out, lse = nans(1, 128, value_dim, device=device), nans(128, device=device, dtype=torch.float32)
    arguments = box(q, 64), box(k, keys), box(v, keys), box(out, 64), lse, 512, dim, value_dim, keys, one_cache
    compiled = attention[(2,)](*arguments, schedule=attncc.Schedule(**schedule))
    exact, exact_lse = reference(q[None], k[None], v[None])
    assert_close(out, exact[0], eager=reference(q[None], k[None], v[None], dtype=q.dtype)[0][0])
    torch.testing.assert_close(lse.double(), exact_lse[0, 0], rtol=1e-4, atol=1e-4)
    return compiled


@on_both_chips
def test_narrow_keys_and_wide_values(any_device):
    attend(any_device, dim=64)


SCHEDULES = [dict(softmax="eager"), dict(softmax="lazy"), dict(interleave=False), dict(consumers=1), dict(consumers=4)]


@pytest.mark.parametrize("schedule", [SCHEDULES[0], *slow_unless([], SCHEDULES[1:])], ids=str)
def test_schedules(schedule, device):
    attend(device, dim=128, **schedule)


@pytest.mark.parametrize("keys", slow_unless([32], [32, 64]))
def test_a_tile_that_is_both_keys_and_values_is_loaded_once(keys, device):
    compiled = attend(device, dim=512, keys=keys, one_cache=True)
    assert consumers_of(compiled) == 2
    assert len(find(compiled.lowered.kernel, hw.BufferOp)) == 7  # Q, the cache, P, factors, tickets, and two for O


@pytest.mark.slow
def test_values_that_two_consumers_cannot_hold(any_device):
    assert "the program runs" in remarks(attend(any_device, dim=64, value_dim=1024, keys=32))


@pytest.mark.parametrize("dtype", slow_unless([], [E4M3, torch.float32]), ids=str)
def test_other_types(dtype, device):
    a, b = (randn(1, *shape, device=device).to(E4M3).to(dtype) for shape in ((64, 96), (96, 512)))
    c = nans(1, 64, 512, device=device)
    product[(1,)](TensorDescriptor.from_tensor(a, [1, 64, 32]), box(b, 32), box(c, 64), 96, 64, 512)
    assert_close(c, a.double() @ b.double())


def test_scores_cannot_be_wide():
    with pytest.raises(attncc.UnsupportedError, match="at most 256 columns where all of a row is needed"):
        attend("cpu", dim=16, value_dim=16, keys=512)


def test_the_latent_example_keeps_two_tiles_of_its_cache():
    made = problem("latent")
    compiled = made.kernel.compile(*made.args, **made.constants)
    assert "a ring of 2 slot(s) of 65536 bytes" in remarks(compiled)
    assert not compiled.report.serialised
