"""Forms of attention that the examples lack, and the inputs on which backward passes go wrong."""

import math

import pytest
import torch
import triton
import triton.language as tl
from support.breadth_kernels import NEG_INF, put, result, start, tile, update
from support.common import box, randn, slow_unless
from support.gradients import actual_gradients, assert_gradients

import attncc
from attncc.driver.call import noting_launches

LENGTH = 256


@triton.jit
def scores(query, K, j, rows):
    return tl.dot(query, tile(K, j).T) * 0.125, rows[:, None] >= j + tl.arange(0, 64)[None, :]


def softpick(Q, K, V, O, x, n):
    rows, query, state = start(Q)
    _, l, acc = state
    m = l
    for j in range(0, n, 64):
        s, keep = scores(query, K, j, rows)
        s = tl.where(keep, s, 0.0)
        m_new = tl.maximum(m, tl.max(s, 1))
        p, alpha = tl.exp(s - m_new[:, None]) - tl.exp(-m_new)[:, None], tl.exp(m - m_new)
        l, m = l * alpha + tl.sum(tl.abs(p), 1), m_new
        acc = tl.dot(tl.maximum(p, 0.0).to(query.dtype), tile(V, j), acc * alpha[:, None])
    put(O, acc / (l + 0.25)[:, None])


def forgetting(Q, K, V, O, x, n):
    rows, query, state = start(Q)
    x += tl.program_id(1) * n
    own = tl.load(x + rows)
    for j in range(0, tl.program_id(0) * 128 + 128, 64):
        s, keep = scores(query, K, j, rows)
        s += own[:, None] - tl.load(x + j + tl.arange(0, 64))[None, :]
        state = update(state, tl.where(keep, s, NEG_INF), tile(V, j))
    put(O, result(state))


def temperature_and_gate(Q, K, V, O, x, n):
    rows, query, state = start(Q)
    for j in range(0, n, 64):
        s, keep = scores(query, K, j, rows)
        state = update(state, tl.where(keep, s * tl.exp(tl.load(x + tl.program_id(1))), NEG_INF), tile(V, j))
    put(O, result(state) * tl.sigmoid(tl.load(x + n + rows))[:, None])


def relative_bias(Q, K, V, O, x, n):
    rows, query, state = start(Q)
    for j in range(0, n, 64):
        s, keep = scores(query, K, j, rows)
        distance = tl.minimum(rows[:, None] - j - tl.arange(0, 64)[None, :], 20)
        state = update(state, s + tl.load(x + distance, keep, NEG_INF), tile(V, j))
    put(O, result(state))


def retention(Q, K, V, O, x, n):
    rows, query, state = start(Q)
    _, _, acc = state
    decay = tl.sigmoid(tl.load(x + tl.program_id(1)))
    for j in range(0, n, 64):
        s, keep = scores(query, K, j, rows)
        acc = tl.dot(tl.where(keep, s, 0.0).to(query.dtype), tile(V, j), acc * decay)
    put(O, acc)


def window_that_starts_late(Q, K, V, O, x, n):
    rows, query, state = start(Q)
    first = tl.program_id(0) * 128
    for j in range(tl.maximum(first - 70, 0) // 64 * 64, first + 128, 64):
        s, keep = scores(query, K, j, rows)
        keep &= rows[:, None] < j + tl.arange(0, 64)[None, :] + 70
        state = update(state, tl.where(keep, s, NEG_INF), tile(V, j))
    put(O, result(state))


def unaligned_window(Q, K, V, O, x, n):
    rows, query, state = start(Q)
    first = tl.program_id(0) * 128
    for j in range(tl.maximum(first - 70, 0), first + 128, 64):
        s, keep = scores(query, K, j, rows)
        state = update(state, tl.where(keep, s, NEG_INF), tile(V, j))
    put(O, result(state))


def window_before_the_start(Q, K, V, O, x, n):
    rows, query, state = start(Q)
    first = tl.program_id(0) * 128
    for j in range(first - 100, first + 128, 64):
        s, keep = scores(query, K, j, rows)
        state = update(state, tl.where(keep & (j + tl.arange(0, 64) >= 0)[None, :], s, NEG_INF), tile(V, j))
    put(O, result(state))


def from_the_diagonal_down(Q, K, V, O, x, n):
    rows, query, state = start(Q)
    for j in range(tl.program_id(0) * 128 + 64, -1, -64):
        s, keep = scores(query, K, j, rows)
        state = update(state, tl.where(keep, s, NEG_INF), tile(V, j))
    put(O, result(state))


def contextual_positions(Q, K, V, O, x, n):
    rows, query, state = start(Q)
    count = tl.zeros([128], tl.float32)
    for j in range(tl.program_id(0) * 128 + 64, -1, -64):
        s, keep = scores(query, K, j, rows)
        gates = tl.where(keep, tl.sigmoid(s), 0.0)
        positions = tl.cumsum(gates, 1, reverse=True) + count[:, None]
        count += tl.sum(gates, 1)
        state = update(state, tl.where(keep, s - 0.05 * tl.load(x) * positions, NEG_INF), tile(V, j))
    put(O, result(state))


def product_of_gates(Q, K, V, O, x, n):
    rows, query, state = start(Q)
    left, acc = tl.full([128], 1.0, tl.float32), state[2]
    for j in range(0, n, 64):
        s, keep = scores(query, K, j, rows)
        gates = tl.where(keep, tl.sigmoid(s + 4), 1.0)
        through = tl.cumprod(gates, 1) * left[:, None]
        acc = tl.dot((through * (1 - gates)).to(query.dtype), tile(V, j), acc)
        left = tl.min(through, 1)
    put(O, acc)


def unnormalised(Q, K, V, O, x, n):
    rows, query, state = start(Q)
    for j in range(0, n, 64):
        s, keep = scores(query, K, j, rows)
        state = update(state, tl.where(keep, s, NEG_INF), tile(V, j))
    put(O, state[2] / (state[1] + 1)[:, None])


def rows_without_keys(Q, K, V, O, x, n):
    rows, query, state = start(Q)
    for j in range(0, n, 64):
        s, keep = scores(query, K, j, rows)
        state = update(state, tl.where(keep & (rows % 3 != 0)[:, None] & (j > 0), s, NEG_INF), tile(V, j))
    put(O, result(state))


def softplus(Q, K, V, O, x, n):
    rows, query, state = start(Q)
    _, _, acc = state
    for j in range(0, n, 64):
        s = scores(query, K, j, rows)[0]
        p = tl.where(s > 0, s, 0.0) + tl.log(1 + tl.exp(-tl.where(s > 0, s, -s)))
        acc = tl.dot(p.to(query.dtype), tile(V, j), acc)
    put(O, acc)


def plain(Q, K, V, O, x, n):
    _, query, state = start(Q)
    for j in range(0, n, 64):
        state = update(state, tl.dot(query, tile(K, j).T) * 0.125, tile(V, j))
    put(O, result(state))


VARIANTS = [
    *(softpick, forgetting, temperature_and_gate, relative_bias, retention, window_that_starts_late, unaligned_window),
    *(
        from_the_diagonal_down,
        window_before_the_start,
        contextual_positions,
        product_of_gates,
        unnormalised,
        rows_without_keys,
    ),
]


def launch_of(function, keys=LENGTH):
    kernel = function if isinstance(function, attncc.Kernel) else attncc.jit(function, strict=True)

    def run(launch, q, k, v, x):
        o = torch.full_like(q, math.nan)
        launch(kernel, (LENGTH // 128, 2), box(q, 128), box(k, 64), box(v, 64), box(o, 128), x, keys)
        return [o]

    return run


def inputs(device, dtype=torch.bfloat16):
    qkv = [randn(2, LENGTH, 64, device=device, dtype=dtype, seed=seed) for seed in range(3)]
    return [*qkv, randn(2, LENGTH, device=device, dtype=torch.float32, seed=3)]


@pytest.mark.parametrize("variant", slow_unless([softpick, retention], VARIANTS))
def test_variants(variant, any_device):
    assert_gradients(launch_of(variant), *inputs(any_device))


def test_a_tie_goes_the_way_that_the_kernel_says(device):
    """With queries of 0, as after a zero initialisation, every score is at the kink of the `where`."""
    q, *others = inputs(device)
    assert_gradients(launch_of(softplus), torch.zeros_like(q), *others)


@pytest.mark.parametrize("dtype", slow_unless([torch.bfloat16], [torch.bfloat16, torch.float16]))
@pytest.mark.parametrize("offset", slow_unless([-200.0], [-200.0, 200.0, 6.0]))
def test_scores_far_from_zero(offset, dtype, device):
    """Every score is near `offset` times 25. Only dV is well conditioned then, and it shows the weights."""
    q, k, v, x = inputs(device, dtype)
    q[..., 0], k[..., 0] = offset, 200.0
    dq, dk, dv, _ = actual_gradients(launch_of(plain), [q, k, v, x])
    upstream = randn(*q.shape, device=device, dtype=dtype, seed=100).double()
    exact = (q.double() @ k.double().mT / 8).softmax(-1).mT @ upstream
    assert (dv - exact).abs().max() < 2 * torch.finfo(torch.bfloat16).eps * exact.abs().max()
    assert dq.isfinite().all()
    assert dk.isfinite().all()


@pytest.mark.parametrize("keys", slow_unless([192], [0, 128, 192]))
def test_keys_that_the_forward_pass_never_reads_may_be_nan(keys, device):
    """With an odd number of steps, two cannot be made one."""
    q, k, v, x = inputs(device)
    clean = actual_gradients(launch_of(plain, keys), [q, k, v, x])
    k[:, keys:], v[:, keys:] = math.nan, math.nan
    for own, wanted in zip(actual_gradients(launch_of(plain, keys), [q, k, v, x]), clean, strict=True):
        torch.testing.assert_close(own, wanted, rtol=0.01, atol=1e-3)
    assert not clean[1][:, keys:].any()


def test_one_kernel_serves_even_and_odd_numbers_of_steps(device):
    kernel = attncc.jit(plain, strict=True)
    for keys in (256, 192, 128):
        assert_gradients(launch_of(kernel, keys), *inputs(device))


def on_one_axis(Q, K, V, O, tiles, n):
    first, head = tl.program_id(0) % tiles * 128, tl.program_id(0) // tiles
    query, acc = Q.load([head, first, 0]).reshape(128, 64), tl.zeros([128, 64], tl.float32)
    for j in range(0, first + 128, 64):
        p = tl.sigmoid(tl.dot(query, K.load([head, j, 0]).reshape(64, 64).T) * 0.125)
        acc = tl.dot(p.to(query.dtype), V.load([head, j, 0]).reshape(64, 64), acc)
    O.store([head, first, 0], acc.to(query.dtype).reshape(1, 128, 64))


def launch_on_one_axis(kernel, programs):
    def run(launch, q, k, v):
        launch(kernel, (programs,), box(q, 128), box(k, 64), box(v, 64), box(o := torch.zeros_like(q), 128), 2, LENGTH)
        return [o]

    return run


@pytest.mark.parametrize("programs", slow_unless([3], [3, 4]))
def test_a_grid_of_one_axis_gets_the_form_that_holds_keys(programs, device):
    """With three programs, the second head has only one."""
    kernel = attncc.jit(on_one_axis, strict=True)
    assert_gradients(launch_on_one_axis(kernel, programs), *inputs(device)[:3])
    assert "exchanged" in jobs_of(kernel)


@pytest.mark.parametrize(
    "variant", slow_unless([window_that_starts_late], [from_the_diagonal_down, window_that_starts_late, softpick])
)
def test_loops_of_sums_get_the_form_that_holds_keys(variant):
    actual_gradients(launch_of(kernel := attncc.jit(variant, strict=True)), inputs("cpu"))
    assert "exchanged" in jobs_of(kernel)


def jobs_of(kernel):
    return [step.job for origin in kernel.differentiable.values() for x in origin.fitted.values() for step in x.steps]


@pytest.mark.gpu
def test_more_heads_than_a_grids_second_axis_has_room_for():
    q, k, v = (randn(1, 128, 64, device="cuda", seed=seed).repeat(66000, 1, 1).requires_grad_() for seed in range(3))
    o, kernel = torch.empty_like(q), attncc.jit(plain, strict=True)
    kernel[1, 66000](box(q, 128), box(k, 64), box(v, 64), box(o, 128), None, 128)
    for gradient in torch.autograd.grad(o, (q, k, v), v.detach()):
        assert gradient[0].any()
        assert torch.equal(gradient[0], gradient[-1])


def float32_attention(q, k, v, o, n, PRECISION: tl.constexpr):
    rows, dims = tl.program_id(0) * 32 + tl.arange(0, 32), tl.arange(0, 32)
    query, acc = tl.load(q + rows[:, None] * 32 + dims), tl.zeros([32, 32], tl.float32)
    m, l = tl.full([32], NEG_INF, tl.float32), tl.zeros([32], tl.float32)
    for j in range(0, n, 32):
        offsets = (j + dims)[:, None] * 32 + dims
        s = tl.dot(query, tl.load(k + offsets).T, input_precision=PRECISION) * 0.2
        m_new = tl.maximum(m, tl.max(s, 1))
        p, alpha = tl.exp(s - m_new[:, None]), tl.exp(m - m_new)
        l, m = l * alpha + tl.sum(p, 1), m_new
        acc = tl.dot(p, tl.load(v + offsets), acc * alpha[:, None], input_precision=PRECISION)
    tl.store(o + rows[:, None] * 32 + dims, acc / l[:, None])


def test_a_kernel_that_steps_down_keeps_its_precision(device):
    kernel, compiled = attncc.jit(float32_attention), []

    def run(launch, *qkv):
        compiled.append(launch(kernel, (3,), *qkv, o := torch.zeros_like(qkv[0]), 96, PRECISION="ieee"))
        return [o]

    with pytest.warns(attncc.StepDownWarning):
        assert_gradients(run, *(randn(96, 32, device=device, dtype=torch.float32, seed=seed) for seed in range(3)))
    assert "tf32" not in compiled[0].ptx


def test_a_backward_kernel_that_steps_down_has_no_asynchronous_matmul():
    """ptxas miscompiles some of those."""

    @attncc.jit
    def product(a, b, out):
        places = tl.arange(0, 64)[:, None] * 32 + tl.arange(0, 32)[None, :]
        left, right = tl.load(a + places), tl.load(b + tl.arange(0, 1024).reshape(32, 32))
        tl.store(out + places, tl.dot(left, right) + 2 * tl.dot(left * left, right, input_precision="ieee"))

    a, b = (randn(64, 32, dtype=torch.float32, seed=seed).requires_grad_() for seed in range(2))
    with pytest.warns(attncc.StepDownWarning), noting_launches(run=False) as launches:
        product[(1,)](a, b, out := torch.empty_like(a))
        out.sum().backward()
    assert "wgmma" in launches[0].compiled.ptx
    assert "mma.sync" in launches[-1].compiled.ptx
    assert "wgmma" not in launches[-1].compiled.ptx
