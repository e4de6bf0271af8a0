"""Between them these kernels use the Triton that attention is written in. Each has right gradients, or says why not."""

import pytest
import torch
from support.breadth_kernels import KERNELS
from support.common import box, randn, slow_unless
from support.gradients import actual_gradients, assert_gradients

import attncc

HEADS, LENGTH, GRID = 2, 328, (3, 2)

REFUSED = {
    "skipping_while": "cannot be counted beforehand",
    "while_on_data": "cannot be counted beforehand",
    "stores_in_the_loop": "atomic",
    "several_tiles_a_program": "stored more than once",
    "waits_on_an_atomic": "what this atomic returns",
}

QUICK = ["block_list", "two_passes", "ragged_descriptors"]


def launch_of(kernel):
    kernel = attncc.jit(KERNELS[kernel], strict=True) if isinstance(kernel, str) else kernel

    def run(launch, q, k, v):
        o, direct, aux = torch.zeros_like(q), torch.zeros_like(q), torch.ones_like(q, dtype=torch.float32)
        index = torch.randint(4, (64,), generator=torch.Generator().manual_seed(5), dtype=torch.int32).to(q.device)
        launch(kernel, GRID, box(q, 128), box(k, 64), box(v, 64), box(o, 128), q, k, v, direct, aux, index, LENGTH)
        return o, direct, aux

    return run


def inputs(device):
    return [randn(HEADS, LENGTH, 64, device=device, seed=seed) for seed in range(3)]


@pytest.mark.parametrize("name", slow_unless(QUICK, sorted(KERNELS.keys() - {*REFUSED, "best_key"})))
def test_gradients(name, any_device):
    assert_gradients(launch_of(name), *inputs(any_device))


@pytest.mark.parametrize("name", slow_unless(["skipping_while"], REFUSED))
def test_refusals(name):
    with pytest.raises(attncc.GradientError, match=rf"(?s)breadth_kernels.py:\d+.*{REFUSED[name]}.*help: "):
        actual_gradients(launch_of(name), inputs("cpu"))


def test_an_index_has_no_gradient():
    assert not any(x.any() for x in actual_gradients(launch_of("best_key"), inputs("cpu")))
