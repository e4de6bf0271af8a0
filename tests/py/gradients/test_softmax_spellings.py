"""The gradients of softmaxes that are not spelt as in the textbook."""

import pytest
import torch
from compiler.test_softmax_spellings import SPELLINGS, kernel_with
from support.common import box, randn, slow_unless
from support.gradients import assert_gradients

NAMES = [
    "stand-in that is written",
    "floor of the running maximum",
    "empty rows keep their sums",
    "exponent that is never positive",
    "scaled product",
    "own maximum and division",
    "guarded division",
    "running LSE",
]


@pytest.mark.parametrize("name", slow_unless(["own maximum and division"], NAMES))
def test_gradients(name, device):
    """A spelling that allows for empty tiles gets some. As written, the others would give NaN."""
    window = dict(keep="(behind >= 0) & (behind < 100)") if "keep" in SPELLINGS[name] else {}
    kernel = kernel_with(SPELLINGS[name] | window)

    def run(launch, q, k, v):
        out, stat = torch.empty_like(q), torch.empty(256, device=device)
        launch(kernel, (2,), box(q, 128), box(k, 64), box(v, 64), box(out, 128), stat, 0.3, 0.75, 128, 256)
        return out, stat

    assert_gradients(run, *(randn(1, 256, 64, device=device, seed=seed) for seed in range(3)))
