"""Random attention kernels and random graphs of matmuls get the gradients that autograd finds for them."""

import os
import warnings
from dataclasses import replace

import pytest
import torch
import triton.language as tl
from compiler import test_random_graphs as graphs
from support import generator
from support.common import define, slow_unless
from support.gradients import assert_gradients
from triton.tools.tensor_descriptor import TensorDescriptor

import attncc

ON_GPU = int(os.environ.get("ATTNCC_RANDOM_KERNELS", "12"))
IN_SIMULATOR = int(os.environ.get("ATTNCC_RANDOM_KERNELS", "2"))

seeds = pytest.mark.parametrize("seed", slow_unless(range(IN_SIMULATOR), range(max(IN_SIMULATOR, 12))))
chips = pytest.mark.parametrize("arch", slow_unless(["sm90"], ["sm90", "sm100"]))


def check_attention(seed, device, arch=None):
    case = generator.generate(seed)
    print(case.source, case.kernel.schedule, case.constants, case.lengths, case.scalars, case.dtype, sep="\n")
    (q, k, v, _, _, _, bias, _, *numbers), _ = case.arguments(device)

    def run(launch, *inputs):
        (_, _, _, out, *_), outputs = case.arguments(device)
        boxes = [replace(like, base=x) for like, x in zip((q, k, v), inputs, strict=False)]
        launch(case.kernel, case.grid, *boxes, out, *inputs[1:], outputs[1], *numbers, **case.constants)
        return outputs

    may_step_down = warnings.catch_warnings(action="ignore" if case.constants["D"] > 128 else None)
    with attncc.simulation(sms=1 + seed % 3, seed=seed, arch=arch), may_step_down:
        assert_gradients(run, q.base, k.base, v.base, bias, noise=1e-6)


def check_graph(seed, device, arch=None):
    """The old contents of the outputs get gradients too."""
    case = graphs.generate(seed)
    print(case.source, case.sizes, case.half, f"{case.programs} programs, {case.steps} steps", case.schedule, sep="\n")
    kernel = attncc.jit(define(case.source)["kernel"], schedule=case.schedule)
    half = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}[case.half]

    def run(launch, *inputs):
        memory = [x.clone() for x in inputs]
        arguments = case.arguments(memory, TensorDescriptor.from_tensor, lambda data: data)
        launch(kernel, (case.programs,), *arguments, **case.sizes, HALF=half)
        return [x for x, tensor in zip(memory, case.tensors, strict=True) if tensor.use != "load"]

    with attncc.simulation(sms=2 + seed % 2, seed=seed, arch=arch):
        assert_gradients(run, *(x.to(device) for x in case.memory()), noise=1e-6)


@seeds
@chips
def test_attention_in_the_simulator(seed, arch):
    check_attention(seed, "cpu", arch)


def test_a_later_form_that_pairs_steps_is_not_taken_for_an_odd_number():
    """At head dim 256 only the form with a kernel for each tensor widens its steps, and this case has one step."""
    check_attention(9, "cpu")


@pytest.mark.filterwarnings("ignore::attncc.StepDownWarning")  # a step may have up to fifteen matmuls
@seeds
@chips
def test_graphs_in_the_simulator(seed, arch):
    check_graph(seed, "cpu", arch)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(ON_GPU))
def test_attention_on_the_gpu(seed):
    check_attention(seed, "cuda")


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::attncc.StepDownWarning")
@pytest.mark.parametrize("seed", range(ON_GPU))
def test_graphs_on_the_gpu(seed):
    check_graph(seed, "cuda")
