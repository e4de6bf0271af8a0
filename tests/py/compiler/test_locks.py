"""Kernels that take a lock by `tl.atomic_cas` are scheduled, and what they do under it stays under it."""

import pytest
import torch
import triton
import triton.language as tl
from support.common import consumers_of, matrix, randn, remarks
from triton.tools.tensor_descriptor import TensorDescriptor

import attncc
from attncc.errors import DeadlockError, GradientError
from attncc.simulator import tile_ops


@triton.jit
def acquire(lock):
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass


@triton.jit
def release(lock):
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


def whole_numbers(*shape, device, seed=0):
    """Their products and sums are exact in any order."""
    return randn(*shape, device=device, seed=seed).round()


def locks(count, device):
    return torch.zeros(count, dtype=torch.int32, device=device)


@attncc.jit(strict=True)
def accumulate(A, B, O, lock, steps, ROWS: tl.constexpr):
    a = tl.load(matrix(A + tl.program_id(0) * ROWS * 64, ROWS))
    for step in range(steps):
        total = matrix(O + step * ROWS * 64, ROWS)
        acquire(lock + step)
        before = tl.load(total)
        tl.store(total, before + tl.dot(a, tl.load(matrix(B + step * 4096, 64))))
        release(lock + step)


@pytest.mark.parametrize("rows", [16, 64, 128])
def test_no_addition_under_a_lock_is_lost(rows, any_device):
    programs = 400 if any_device == "cuda" else 5
    a, b = whole_numbers(programs, rows, 64, device=any_device), whole_numbers(2, 64, 64, device=any_device, seed=1)
    o, lock = torch.zeros(2, rows, 64, device=any_device), locks(2, any_device)
    compiled = accumulate[(programs,)](a, b, o, lock, 2, rows)
    assert torch.equal(o.double(), a.double().sum(0) @ b.double())
    assert not lock.any()
    assert "must not be queued behind it" in remarks(compiled)
    assert consumers_of(compiled) == 1


@attncc.jit(strict=True)
def after_the_product(A, O, lock):
    a = tl.load(matrix(A, 64))
    s = tl.dot(a, a)
    acquire(lock)
    tl.store(matrix(O, 64), tl.load(matrix(O, 64)) + s)
    release(lock)


def test_only_what_follows_the_lock_is_not_prefetched(any_device):
    a, o = whole_numbers(64, 64, device=any_device), torch.ones(64, 64, device=any_device)
    compiled = after_the_product[(4,)](a, o, locks(1, any_device))
    assert torch.equal(o.double(), 1 + 4 * a.double() @ a.double())
    assert "the producer prefetches this tile" in remarks(compiled)


def test_one_thread_takes_the_lock_and_all_wait_for_it():
    ptx = after_the_product.compile(torch.bfloat16, torch.float32, torch.int32).ptx
    before, _, after = ptx.rpartition("atom.global.acq_rel.gpu.cas.b32")
    assert before.splitlines()[-1].strip().startswith("@%p")
    assert "ld.global" not in before
    assert after.index("bar.sync") < after.index("ld.global")


@attncc.jit(strict=True)
def wait_for_another_kernel(A, O, flag):
    while tl.atomic_cas(flag, 1, 1, sem="relaxed") != 1:
        pass
    a = tl.load(matrix(A, 64))
    tl.store(matrix(O, 64), tl.dot(a, a))


def test_a_load_stays_behind_a_flag_though_the_kernel_does_not_write_there(device):
    a, o = whole_numbers(64, 64, device=device), torch.ones(64, 64, device=device)
    compiled = wait_for_another_kernel[(1,)](a, o, locks(1, device) + 1)
    assert torch.equal(o.double(), a.double() @ a.double())
    assert "this load is not prefetched" in remarks(compiled)
    assert 'ordering = "acquire"' in compiled.ir["import"]
    assert wait_for_another_kernel.compile(a, o, torch.int32).report.specialised


@attncc.jit(strict=True)
def swap_rows(A, X, found):
    a, rows = tl.load(matrix(A, 128)), tl.arange(0, 128)
    peaks = tl.max(tl.dot(a, tl.load(matrix(A, 64))), 1).to(tl.int32)
    tl.store(found + rows, tl.atomic_cas(X + rows, rows % 3, peaks))


def test_a_vector_is_compared_element_by_element(any_device):
    a, x = whole_numbers(128, 64, device=any_device), torch.arange(128, dtype=torch.int32, device=any_device) % 2
    peaks, before = (a.double() @ a[:64].double()).amax(1).int(), x.clone()
    swap_rows[(1,)](a, x, found := torch.empty_like(x))
    assert torch.equal(found, before)
    assert torch.equal(x, torch.where(before == torch.arange(128, device=any_device) % 3, peaks, before))


def test_the_simulator_reports_a_lock_that_is_never_released(monkeypatch):
    monkeypatch.setattr(tile_ops, "MOST_FAILED_SWAPS", 100)
    with pytest.raises(DeadlockError, match=r"(?s)failed 100 times.*tl.atomic_cas\(lock, 0, 1\)"):
        after_the_product[(1,)](randn(64, 64), torch.zeros(64, 64), locks(1, "cpu") + 1)


@attncc.jit(strict=True)
def with_boxes(A, O, lock, LOADS_LATE: tl.constexpr):
    if LOADS_LATE:
        acquire(lock)
    a = A.load([0, 0])
    if LOADS_LATE:
        tl.store(matrix(O, 64), tl.dot(a, a))
    else:
        acquire(lock)
        O.store([0, 0], tl.dot(a, a).to(a.dtype))
    release(lock)


@pytest.mark.parametrize("loads_late", [False, True])
def test_the_copy_engine_does_not_work_under_a_lock(loads_late):
    box = TensorDescriptor.from_tensor(randn(64, 64), [64, 64])
    with pytest.raises(attncc.UnsupportedError, match="cannot keep the copy engine in order"):
        with_boxes.compile(box, torch.float32 if loads_late else box, torch.int32, loads_late)


def test_a_sum_that_is_read_back_under_a_lock_has_no_gradient():
    a = randn(64, 64).requires_grad_()
    with pytest.raises(GradientError, match="may read what the kernel has written"):
        after_the_product[(4,)](a, o := torch.zeros(64, 64), locks(1, "cpu"))
        o.sum().backward()


def test_gradients_of_additions_under_a_lock():
    @attncc.jit(strict=True)
    def add(A, O, lock):
        a = tl.load(matrix(A + tl.program_id(0) * 4096, 64))
        s = tl.dot(a, a)
        acquire(lock)
        tl.atomic_add(matrix(O, 64), s)
        release(lock)

    a, lock = whole_numbers(3, 64, 64, device="cpu").requires_grad_(), locks(1, "cpu")
    add[(3,)](a, o := torch.zeros(64, 64), lock)
    (actual,) = torch.autograd.grad(o.sum(), a)
    (expected,) = torch.autograd.grad((a.double() @ a.double()).sum(), a)
    assert torch.equal(actual, expected)
    assert not lock.any()
