"""A kernel that would be slower for being scheduled goes to stock Triton, unless that would take something away."""

import pytest
import torch
import triton.language as tl
from support.common import nans, randn

import attncc
from attncc.driver.stock import StockKernel, TooBigError


def biased_product(A, B, bias, O, stride, steps, LOOP: tl.constexpr, DESCRIBE: tl.constexpr):
    """With an odd stride, the bias cannot be a box. It is most of what a program loads."""
    rows, n, d = tl.program_id(0) * 128 + tl.arange(0, 128), tl.arange(0, 128), tl.arange(0, 32)
    a = tl.load(A + rows[:, None] * 32 + d)
    if DESCRIBE:
        b = tl.make_tensor_descriptor(B, [128, 32], [32, 1], [128, 32]).load([0, 0])
    else:
        b = tl.load(B + n[:, None] * 32 + d)
    total = tl.dot(a, b.T, tl.load(bias + rows[:, None] * stride + n))
    if LOOP:
        for _ in range(steps):
            total = tl.dot(a, b.T, total)
    tl.store(O + rows[:, None] * 128 + n, total)


def run(kernel, device, loop=False, describe=False, **options):
    a, b = randn(256, 32, device=device).round(), randn(128, 32, device=device, seed=1).round()
    bias = randn(256, 129, device=device, dtype=torch.float32).round()
    out = nans(256, 128, device=device, dtype=torch.float32)
    compiled = kernel[(2,)](a, b, bias, out, 129, 2, loop, describe, **options)
    assert torch.equal(out.double(), (3 if loop else 1) * a.double() @ b.double().T + bias[:, :128])
    return compiled


def test_it_steps_down_and_points_at_the_load(device):
    with pytest.warns(attncc.StepDownWarning, match=r"(?s)would be slower.* 80% of .*tl.load\(bias") as caught:
        compiled = run(attncc.jit(biased_product), device)
    assert not compiled.is_scheduled
    assert "would be slower" in str(compiled.report)
    assert caught[0].filename == __file__


def test_the_forecast_outlives_the_process():
    for _ in range(2):
        with pytest.warns(attncc.StepDownWarning, match="would be slower"):
            pointers = torch.bfloat16, torch.bfloat16, torch.float32, torch.float32
            compiled = attncc.jit(biased_product).compile(*pointers, 129, 2, False, False)
        assert not compiled.report.specialised


@pytest.mark.filterwarnings("error::attncc.StepDownWarning")
@pytest.mark.parametrize(
    ("strict", "options"),
    [
        (True, {}),
        (False, {"schedule": attncc.Schedule(stages=2)}),
        (False, {"loop": True}),
        (False, {"describe": True}),
    ],
    ids=["strict", "schedule", "loop", "descriptor"],
)
def test_what_keeps_it_scheduled(device, strict, options):
    assert run(attncc.jit(biased_product, strict=strict), device, **options).is_scheduled


@pytest.mark.filterwarnings("error::attncc.StepDownWarning")
def test_it_stays_scheduled_if_stock_triton_cannot_compile_it(monkeypatch):
    def refuse(*_):
        raise TooBigError("the kernel needs more shared memory than there is")

    monkeypatch.setattr(StockKernel, "prepare", refuse)
    assert run(attncc.jit(biased_product), "cpu").is_scheduled
