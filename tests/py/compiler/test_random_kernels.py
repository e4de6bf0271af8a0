"""Random kernels give what they gave before the passes, and on a GPU what stock Triton gives."""

import os

import pytest
import torch
from support.common import assert_close, run_unscheduled, slow_unless
from support.generator import generate

import attncc

ON_GPU = int(os.environ.get("ATTNCC_RANDOM_KERNELS", "100"))
IN_SIMULATOR = int(os.environ.get("ATTNCC_RANDOM_KERNELS", "4"))


def check(seed, device, arch=None):
    case = generate(seed)
    print(case.source, case.kernel.schedule, case.constants, case.lengths, case.scalars, case.dtype, sep="\n")
    (args, (out, statistic)), (twin_args, expected) = case.arguments(device), case.arguments(device)
    with attncc.simulation(sms=1 + seed % 3, seed=seed, arch=arch):
        case.kernel[case.grid](*args, **case.constants)
    run_unscheduled(case.kernel, case.grid, twin_args, case.constants, device)
    # Both sides round their weights and their outputs. A NaN may become a number, but not the other way round.
    assert_close(out, torch.where(expected[0].isnan(), out, expected[0]), ulps=2)
    torch.testing.assert_close(
        statistic, torch.where(expected[1].isnan(), statistic, expected[1]), rtol=1e-4, atol=1e-3, equal_nan=True
    )


@pytest.mark.parametrize("seed", slow_unless(range(IN_SIMULATOR), range(max(IN_SIMULATOR, 12))))
@pytest.mark.parametrize("arch", ["sm90", "sm100"])
def test_in_the_simulator(seed, arch):
    check(seed, "cpu", arch)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(ON_GPU))
def test_against_stock_triton(seed):
    check(seed, "cuda")
