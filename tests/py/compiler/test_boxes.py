"""Pointer tiles that become boxes read and write exactly what their masks allow, and the others stay as they are."""

import math

import pytest
import torch
import triton
import triton.language as tl
from support.common import assert_close, nans, randn, remarks

import attncc
from attncc.dialects import hw
from attncc.dialects.control import find
from attncc.simulator.machine import simulate
from attncc.simulator.settings import Settings


def count(compiled, op):
    return compiled.ir["attn-box-pointers"].count(f"tile.{op}(")


def padded(values, *shape):
    """The values in the corner of a larger tensor of NaN, so that a stray read shows."""
    whole = nans(*shape, device=values.device, dtype=values.dtype)
    whole[tuple(slice(size) for size in values.shape)] = values
    return whole


@attncc.jit(strict=True)
def packed_products(X, W, OUT, starts, depth, columns, x_stride, w_stride, out_stride, FILL: tl.constexpr):
    """Each sequence's rows times W's transpose. Every mask cuts a tile, and W's tiles are addressed transposed."""
    start, end = tl.load(starts + tl.program_id(1)), tl.load(starts + tl.program_id(1) + 1)
    rows, n, k = tl.program_id(0) * 128 + tl.arange(0, 128), tl.arange(0, 64), tl.arange(0, 64)
    is_row = rows[:, None] < end - start
    x_at, w_at = X + (start + rows[:, None]) * x_stride + k, W + n * w_stride + k[:, None]
    total = tl.zeros([128, 64], tl.float32)
    for first in range(0, depth, 64):
        x = tl.load(x_at, is_row & (first + k < depth), FILL)
        total = tl.dot(x, tl.load(w_at, (n <= columns - 1) & (k[:, None] < depth - first), 0.0), total)
        x_at, w_at = x_at + 64, w_at + 64
    tl.store(OUT + (start + rows[:, None]) * out_stride + n, total, is_row & (columns > n))


@pytest.mark.parametrize(
    ("stride", "fill", "columns", "boxes"), [(160, 0.0, 48, (2, 1)), (160, 3.0, 50, (2, 0)), (154, 0.0, 48, (0, 1))]
)
def test_masks_cut_rows_and_columns(any_device, stride, fill, columns, boxes):
    x, w = randn(330, 150, device=any_device), randn(columns, 150, device=any_device, seed=1)
    starts, out = torch.tensor([3, 200, 200, 201, 330], device=any_device).int(), nans(340, 64, device=any_device)
    tensors = padded(x, 340, stride), padded(w, 64, stride), out, starts
    compiled = packed_products[(2, 4)](*tensors, 150, columns, stride, stride, 64, fill)
    assert (count(compiled, "load_box"), count(compiled, "store_box")) == boxes, remarks(compiled)
    assert_close(out[3:330, :columns], x[3:].double() @ w.double().T)
    assert out[:3].isnan().all() and out[330:].isnan().all() and out[:, columns:].isnan().all()


def test_an_empty_row_gives_zeros(device):
    x, starts = nans(128, 64, device=device), torch.tensor([0, 128], device=device).int()
    out = nans(128, 64, device=device)
    packed_products[(1, 1)](x, x, out, starts, 0, 64, 64, 64, 64, 0.0)
    assert (out == 0).all()


def test_an_empty_tensor_may_be_passed_where_all_is_masked(device):
    w, starts, out = randn(64, 64, device=device), torch.zeros(2, device=device).int(), nans(64, 64, device=device)
    packed_products[(1, 1)](w.new_empty(0, 64), w, out, starts, 64, 64, 64, 64, 64, 0.0)
    assert out.isnan().all()


def test_a_tensor_of_bytes_may_be_read_as_another_type(device):
    x, starts = randn(128, 64, device=device), torch.tensor([0, 128], device=device).int()
    wrapped, out = triton.reinterpret(x.view(torch.uint8), tl.bfloat16), nans(128, 64, device=device)
    for _ in range(2):
        compiled = packed_products[(1, 1)](wrapped, x, out, starts, 64, 64, 64, 64, 64, 0.0)
    assert count(compiled, "load_box") == 2
    assert_close(out, x.double() @ x[:64].double().T)


@attncc.jit(strict=True)
def shifted_product(X, W, OUT, origin, shift, stride, MASK: tl.constexpr):
    rows, columns = shift + tl.arange(0, 64)[:, None], tl.arange(0, 64)
    if MASK == "from 0":
        keep = rows >= 0
    elif MASK == "triangle":
        keep = rows > columns
    elif MASK == "wraps":
        keep = rows + tl.load(W.to(tl.pointer_type(tl.int32)) + 2048) < 0
    else:
        keep = rows < 1000
    x = tl.load(X + origin + rows * stride + columns, keep, 0.0)
    square = tl.arange(0, 64)[:, None] * 64 + columns
    tl.store(OUT + tl.program_id(0) * 4096 + square, tl.dot(x, tl.load(W + square)))


@pytest.mark.parametrize(
    ("mask", "shift", "stride", "boxes"),
    [
        ("none", 5, 0, 2),
        ("none", 5, -64, 1),
        ("from 0", -5, 64, 1),
        ("from 0", -64, 64, 1),
        ("triangle", 3, 64, 1),
        ("wraps", 0, 64, 1),
    ],
)
def test_what_a_box_cannot_do_stays_with_pointers(device, mask, shift, stride, boxes):
    x, w, out = randn(300, 64, device=device), randn(65, 64, device=device, seed=1), nans(64, 64, device=device)
    w.view(torch.int32)[64] = 2**31 - 10
    compiled = shifted_product[(1,)](x, w, out, 128 * 64, shift, stride, mask)
    rows, columns = shift + torch.arange(64, device=device)[:, None], torch.arange(64, device=device)
    keep = {"none": rows < 1000, "from 0": rows >= 0, "triangle": rows > columns, "wraps": rows >= 10}[mask]
    assert count(compiled, "load_box") == boxes, remarks(compiled)
    assert_close(out, (x.flatten()[128 * 64 + rows * stride + columns] * keep).double() @ w[:64].double())


@attncc.jit(strict=True)
def gated(Q, K, G, OUT, length, gate_stride, ROWS: tl.constexpr):
    rows, n, d = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, 64), tl.arange(0, 64)
    q, total = tl.load(Q + rows[:, None] * 64 + d), tl.zeros([ROWS, 64], tl.float32)
    for first in range(0, length, 64):
        k = tl.load(K + (first + n[:, None]) * 64 + d, first + n[:, None] < length, 0.0)
        gate = tl.load(G + (first + n) * gate_stride, first + n < length, -math.inf)
        total = tl.dot(tl.exp2(tl.dot(q, k.T) * 0.05 + gate).to(k.dtype), k, total)
    tl.store(OUT + rows[:, None] * 64 + d, total)


def run_gated(device, stride=1, rows=128, programs=2, **options):
    q, k, gates = (randn(n, 64, device=device, seed=n) for n in (programs * rows, 150, 151))
    gates, out = padded(gates[:150, :1].float(), 192, stride), torch.full_like(q, math.nan)
    compiled = gated[(programs,)](q, padded(k, 192, 64), gates, out, 150, stride, rows, **options)
    assert_close(out, (q.double() @ k.double().T * 0.05 + gates[:150, 0]).exp2() @ k.double(), ulps=2)
    return compiled


@pytest.mark.parametrize("stride", [1, 3])
def test_a_vector_in_a_loop_is_prefetched(any_device, stride):
    scheduled = run_gated(any_device, stride).ir["attn-assign-roles"]
    assert "tile.load(" not in scheduled and ("put_gather" in scheduled) == (stride > 1)
    assert "pipe.role producer() <warps = 1>" in scheduled


@attncc.jit(strict=True)
def gated_blocks(Q, K, G, OUT, wanted, steps):
    n = tl.arange(0, 64)
    at = n[:, None] * 64 + n
    q, total = tl.load(Q + at), tl.zeros([64, 64], tl.float32)
    for block in range(2):
        if tl.load(wanted + block) != 0:
            for step in range(block * steps, (block + 1) * steps):
                k = tl.load(K + step * 4096 + at)
                total = tl.dot(tl.exp2(tl.dot(q, k.T) * 0.05 + tl.load(G + step * 64 + n)).to(k.dtype), k, total)
    tl.store(OUT + at, total)


def test_a_branch_around_its_loop_does_not_stop_a_vector_from_being_prefetched(any_device):
    q, k, gates = randn(64, 64, device=any_device), randn(256, 64, device=any_device), randn(256, device=any_device)
    wanted, out = torch.tensor([0, 1], device=any_device), nans(64, 64, device=any_device)
    compiled = gated_blocks[(1,)](q, k, gates.float(), out, wanted, 2)
    assert_close(out, (q.double() @ k[128:].double().T * 0.05 + gates[128:]).exp2() @ k[128:].double(), ulps=2)
    assert count(compiled, "load_box") == 3


def test_ctas_with_one_consumer_share_an_sm(device):
    compiled = run_gated(
        device, rows=64, programs=700 if device == "cuda" else 5, schedule=attncc.Schedule(consumers=1)
    )
    binary, registers = compiled.binary, sum(role.registers for role in compiled.report.roles)
    assert binary.residents > 1
    assert binary.residents * (binary.shared_bytes + 1024) <= 228 * 1024 and binary.residents * registers <= 512


@attncc.jit(strict=True)
def adds_to_its_output(X, OUT, steps):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
    x = tl.load(X + at)
    for _ in range(steps):
        tl.store(OUT + at, tl.load(OUT + at) + tl.dot(x, x))


def test_memory_that_is_written_and_read_stays_with_pointers(device):
    x, out = randn(64, 64, device=device), torch.zeros(64, 64, device=device)
    compiled = adds_to_its_output[(1,)](x, out, 3)
    assert (count(compiled, "load_box"), count(compiled, "store_box")) == (1, 0)
    assert_close(out, 3 * x.double() @ x.double(), torch.bfloat16)


@attncc.jit(strict=True)
def stores_each_state(X, STATES, steps, kept, rows):
    """Runs of `kept` steps store to the same place, where the last of them must stay."""
    r, c = tl.arange(0, 128)[:, None], tl.arange(0, 128)
    state = tl.zeros([128, 128], tl.float32)
    for step in range(steps):
        x = tl.load(X + (step * 64 + tl.arange(0, 64))[:, None] * 128 + c)
        state = tl.dot(x.T, x, state)
        tl.store(STATES + ((tl.program_id(0) * steps + step) // kept * 128 + r) * 128 + c, state, r < rows)


def states_for(device, kept):
    x = randn(8 * 64, 128, device=device).round()
    return x, nans(3 * 8 // kept, 128, 128, device=device, dtype=torch.float32), 8, kept, 100


@pytest.mark.parametrize("kept", [1, 4])
def test_a_store_in_a_loop_becomes_a_box_and_keeps_its_order(any_device, kept):
    x, states, *_ = args = states_for(any_device, kept)
    assert count(stores_each_state[(3,)](*args), "store_box") == 1
    chunks = x.double().view(8, 64, 128)
    expected = (chunks.mT @ chunks).cumsum(0)[kept - 1 :: kept].repeat(3, 1, 1)
    assert torch.equal(states[:, :100].double(), expected[:, :100]) and states[:, 100:].isnan().all()


def test_a_step_that_stores_its_one_product_keeps_its_order_and_gets_two_slots():
    compiled = stores_each_state.compile(*states_for("cpu", kept=1))
    assert "memory bounds it in any order" in remarks(compiled)
    assert [channel.stages for channel in compiled.report.channels if channel.name == "x"] == [2]


def test_the_simulator_objects_if_such_stores_do_not_wait_for_each_other():
    args = states_for("cpu", kept=4)
    kernel = stores_each_state[(3,)](*args).lowered.kernel.clone()
    for wait in find(kernel, hw.CopyOutWaitOp):
        wait.properties.pop("written", None)
    with pytest.raises(attncc.RaceError, match="an earlier copy may still be writing"):
        simulate(kernel, args, (3, 1, 1), Settings())


@attncc.jit(strict=True)
def many_terms(X, terms, OUT):
    at = (tl.program_id(0) * 128 + tl.arange(0, 128))[:, None] * 128 + tl.arange(0, 128)
    x = tl.load(X + at)
    total = tl.dot(x, x) + tl.load(terms[0] + at)
    for index in tl.static_range(1, 4):
        total = total * 0.5 + tl.load(terms[index] + at)
    tl.store(OUT + at, total)


def test_tiles_that_shared_memory_cannot_hold_are_loaded_by_the_consumers(device):
    x, terms = randn(128, 128, device=device), randn(4, 128, 128, device=device, dtype=torch.float32)
    compiled = many_terms[(1,)](x, tuple(terms), out := torch.empty_like(terms[0]))
    assert count(compiled, "load_box") == 1 and compiled.lowered.options.schedule == attncc.Schedule()
    weights = torch.tensor([0.125, 0.25, 0.5, 1.0], device=device)[:, None, None]
    assert_close(out, x.double() @ x.double() / 8 + (terms.double() * weights).sum(0), torch.bfloat16)


@attncc.jit(strict=True)
def wide_product(X, W, OUT):
    rows, depth, columns = tl.arange(0, 64)[:, None], tl.arange(0, 16), tl.arange(0, 128)
    product = tl.dot(tl.load(X + rows * 16 + depth), tl.load(W + depth[:, None] * 128 + columns))
    tl.store(OUT + rows * 128 + columns, product)


def test_one_program_without_a_loop_has_no_queue_and_no_boxes(device):
    x, w = randn(64, 16, device=device), randn(16, 128, device=device, seed=1)
    compiled = wide_product[(1,)](x, w, out := nans(64, 128, device=device))
    assert_close(out, x.double() @ w.double())
    assert not compiled.binary.persistent and "cp.async.bulk" not in compiled.ptx
    assert "st.global.v4" in compiled.ptx


def test_each_cta_starts_with_the_registers_for_its_widest_matmul():
    compiled = wide_product.compile(*[torch.bfloat16] * 3, schedule=attncc.Schedule(consumers=1))
    assert compiled.binary.residents == 2
