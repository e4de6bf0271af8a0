"""Our autotuner, and Triton's decorators on top of ours."""

import re

import pytest
import torch
import triton
import triton.language as tl
from support.common import assert_close, randn

import attncc
from attncc import Schedule
from attncc.driver import tuning
from attncc.driver.call import run_in_simulator
from attncc.driver.generated import Generated


def accumulate(a, b, c, depth, BLOCK_K: tl.constexpr, EVEN: tl.constexpr = False):
    """c += a @ b, so that a launch too many would show."""
    tl.static_assert(BLOCK_K != 16, "too shallow")
    rows, inner = tl.arange(0, 128), tl.arange(0, BLOCK_K)
    acc = tl.zeros([128, 128], tl.float32)
    for k in range(0, depth, BLOCK_K):
        left = tl.load(
            a + rows[:, None] * depth + k + inner[None, :], mask=EVEN | (k + inner[None, :] < depth), other=0.0
        )
        right = tl.load(
            b + (k + inner[:, None]) * 128 + rows[None, :], mask=EVEN | (k + inner[:, None] < depth), other=0.0
        )
        acc = tl.dot(left, right, acc)
    tl.atomic_add(c + rows[:, None] * 128 + rows[None, :], acc)


def check(kernel, device, depth=2048, **constants):
    a, b = randn(128, depth, device=device), randn(depth, 128, device=device, seed=1)
    c = torch.ones(128, 128, device=device)
    kernel[(1,)](a, b, c, depth, **constants)
    assert_close(c, a.double() @ b.double() + 1, ulps=64)


def test_autotune_picks_the_faster_schedule_and_remembers_it(device, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ATTNCC_CACHE_DIR", str(tmp_path))
    schedules = [Schedule(stages=1, interleave=False), Schedule()]
    kernel = attncc.autotune(schedules)(attncc.jit(accumulate, strict=True))
    check(kernel, device, BLOCK_K=64)
    assert "tuning accumulate" in capsys.readouterr().err
    assert kernel.best in (schedules if device == "cuda" else [Schedule()])

    monkeypatch.setattr(tuning.Autotuned, "_tune", lambda *_: pytest.fail("the result on disk was not used"))
    again = attncc.autotune(schedules)(attncc.jit(accumulate, strict=True))
    check(again, device, depth=2000, BLOCK_K=64)
    assert again.best == kernel.best


def test_autotune_checks_its_arguments():
    with pytest.raises(attncc.CompileError, match="no parameter named lenght"):
        attncc.autotune(key=["lenght"])(attncc.jit(accumulate))
    with pytest.raises(attncc.CompileError, match=r"needs an attncc\.jit kernel"):
        attncc.autotune()(triton.jit(accumulate))


def test_tritons_autotune_and_heuristics_stack(device):
    configs = [
        triton.Config({"BLOCK_K": 16}),  # fails its static assertion
        triton.Config({"BLOCK_K": 1024}),  # does not fit
        triton.Config({"BLOCK_K": 64, "schedule": Schedule(stages=2)}, num_warps=8, num_stages=4),
    ]
    timer = None if device == "cuda" else lambda launch, quantiles: (launch(), [1.0] * 3)[1]
    kernel = triton.heuristics({"EVEN": lambda args: args["depth"] % args["BLOCK_K"] == 0})(
        attncc.jit(accumulate, strict=True)
    )
    kernel = triton.autotune(configs, key=["depth"], restore_value=["c"], do_bench=timer)(kernel)
    check(kernel, device, depth=208)
    assert kernel.best_config is configs[2]


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNCC_CACHE_DIR", str(tmp_path))


@pytest.fixture
def stock_wins(own_cache, monkeypatch):
    """Stock Triton with 8 warps is made the fastest. On a GPU all candidates still run, and on the CPU one does."""
    monkeypatch.setattr(tuning, "_USUAL_HINTS", [(8, 2)])
    race = tuning._Clock.time

    def time(clock, kernels, call, grid):
        if clock.device.type == "cuda":
            assert all(ms > 0 for ms in race(clock, kernels, call, grid).values())
        else:
            run_in_simulator(kernels[max(kernels, key=str)], call.args, call.names, grid)
        return {schedule: 1.0 if schedule.stock_warps == 8 else 2.0 for schedule in kernels}

    monkeypatch.setattr(tuning._ModelledClock, "times_stock_triton", True)
    for clock in (tuning._Clock, tuning._ModelledClock):
        monkeypatch.setattr(clock, "time", time)


@pytest.fixture
def launched(monkeypatch):
    """Whether each kernel that autograd or a plain launch runs is scheduled."""
    seen = []

    def noting(usual):
        return lambda *args: (compiled := usual(*args), seen.append(compiled.is_scheduled))[0]

    for owner in (attncc.Kernel, Generated):
        monkeypatch.setattr(owner, "launch", noting(owner.launch))
    return seen


def tuned(function, **options):
    return attncc.autotune([Schedule()])(attncc.jit(function, **options))


def test_the_table_is_printed_once_for_each_tuning(device, own_cache, capsys):
    kernel = attncc.autotune([Schedule(stages=2), Schedule()])(attncc.jit(accumulate))
    check(kernel, device, depth=256, BLOCK_K=64)
    out, err = capsys.readouterr()
    assert not out and err.count(str(kernel.table)) == 1
    times = {trial.name: trial.time for trial in kernel.table.trials if trial.time is not None}
    assert kernel.table.best == kernel.best
    assert re.search(rf"\n  {min(times, key=times.get)} +[\d.]+  chosen\n", err)
    if device == "cuda":
        assert {"default", "stock Triton, as launched", "stock Triton, num_warps=8, num_stages=3"} < times.keys()
    else:
        assert times.keys() == {"stages=2", "default"}
        assert re.search("stock Triton.* no candidate: the cycle model cannot time it", err)

    again = attncc.autotune(kernel.schedules)(attncc.jit(accumulate))
    for each in (kernel, again):
        check(each, device, depth=256, BLOCK_K=64)
    assert again.table == kernel.table and "candidate" not in capsys.readouterr().err


def test_stock_triton_runs_when_it_wins_and_is_remembered(device, stock_wins, launched, monkeypatch):
    check(kernel := tuned(accumulate), device, depth=256, BLOCK_K=64, num_warps=4, num_stages=2)
    assert launched == [False] and kernel.best.stock_hints == {"num_warps": 8, "num_stages": 2}

    monkeypatch.setattr(tuning.Autotuned, "_tune", lambda *_: pytest.fail("the result on disk was not used"))
    check(again := tuned(accumulate), device, depth=256, BLOCK_K=64, num_warps=4, num_stages=2)
    assert launched == [False, False]
    compiled = again.compile(torch.bfloat16, torch.bfloat16, torch.float32, 256, BLOCK_K=64, num_warps=4)
    assert compiled.binary.threads == 8 * 32
    assert str(compiled.report).endswith("compiled by stock Triton, because the autotuner has chosen it")


def test_a_strict_kernel_never_runs_on_stock_triton(device, stock_wins, launched):
    check(lenient := tuned(accumulate), device, depth=256, BLOCK_K=64)
    check(strict := tuned(accumulate, strict=True), device, depth=256, BLOCK_K=64)
    assert launched == [False, True]
    assert "no candidate: the kernel is strict" in str(strict.table)
    with pytest.raises(attncc.UnsupportedError, match="`accumulate` is strict, and its schedule asks for stock Triton"):
        check(strict, device, depth=256, BLOCK_K=64, schedule=lenient.best)


def test_hints_under_which_stock_triton_does_not_fit_are_passed_over(device, stock_wins):
    check(kernel := tuned(accumulate), device, depth=256, BLOCK_K=64, num_stages=12)
    assert re.search("as launched +-  no candidate: stock Triton needs .* shared memory", str(kernel.table))
    assert kernel.best.stock_warps == 8


def test_a_kernel_that_must_step_down_still_warns(device, stock_wins):
    for _ in ("when it is tuned", "when the choice is read from disk"):
        with pytest.warns(attncc.StepDownWarning, match="enable_fp_fusion"):
            check(kernel := tuned(accumulate), device, depth=256, BLOCK_K=64, enable_fp_fusion=False)
        assert "no candidate: it steps down" in str(kernel.table) and kernel.best.stock_warps == 8


@pytest.mark.parametrize(
    "fields", [{"stock": True}, {"stock": ""}, {"stock_warps": 8}, {"stock": "x", "stock_warps": 3}]
)
def test_a_request_for_stock_triton_is_checked(fields):
    with pytest.raises(ValueError, match=r"Schedule\.stock"):
        Schedule(**fields)


def attention(q, k, o, length):
    """Its backward pass needs the LSE, so the forward pass under autograd is a generated kernel."""
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    queries, acc = tl.load(q + at), tl.zeros([64, 64], tl.float32)
    top, total = tl.full([64], float("-inf"), tl.float32), tl.zeros([64], tl.float32)
    for start in range(0, length, 64):
        keys = tl.load(k + start * 64 + at)
        s = tl.dot(queries, keys.T) * 0.125
        new = tl.maximum(top, tl.max(s, 1))
        p, alpha = tl.exp(s - new[:, None]), tl.exp(top - new)
        acc, total, top = tl.dot(p.to(keys.dtype), keys, acc * alpha[:, None]), total * alpha + tl.sum(p, 1), new
    tl.store(o + at, (acc / total[:, None]).to(queries.dtype))


def attend(kernel, q, k):
    o = torch.empty_like(q)
    kernel[(1,)](q, k, o, k.shape[0])
    return o


def attend_exactly(q, k):
    return (q.double() @ k.double().T * 0.125).softmax(-1) @ k.double()


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "torch.compile"])
def test_stock_triton_as_the_winner_can_be_differentiated(device, compiled, stock_wins, launched):
    kernel, cotangent = tuned(attention), randn(64, 64, device=device, seed=2)
    q, k = randn(64, 64, device=device).requires_grad_(), randn(128, 64, device=device, seed=1)

    def run(q):
        return attend(kernel, q, k)

    if compiled:
        torch.compiler.reset()
        run = torch.compile(run, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor")
    out, exact = run(q), attend_exactly(q, k)
    assert launched == [False] and kernel.best.stock
    assert_close(out.detach(), exact.detach(), ulps=2)
    (gradient,), (expected,) = torch.autograd.grad(out, q, cotangent), torch.autograd.grad(exact, q, cotangent.double())
    assert (gradient - expected).abs().max() < 0.02 * expected.abs().max()
    with torch.no_grad():
        assert_close(run(q), exact.detach(), ulps=2)
    assert launched[-1] is False


@pytest.mark.gpu
def test_stock_triton_as_the_winner_can_be_captured(stock_wins):
    kernel, graph = tuned(attention), torch.cuda.CUDAGraph()
    q, k = randn(64, 64, device="cuda"), randn(128, 64, device="cuda", seed=1)
    attend(kernel, q, k)
    with torch.cuda.graph(graph):
        out = attend(kernel, q, k)
    q.copy_(randn(64, 64, seed=2))
    graph.replay()
    assert kernel.best.stock
    assert_close(out, attend_exactly(q, k), ulps=2)
