"""Our autotuner, and Triton's decorators on top of ours."""

import pytest
import torch
import triton
import triton.language as tl
from support.common import assert_close, randn

import attncc
from attncc import Schedule
from attncc.driver import tuning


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
