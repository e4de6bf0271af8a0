"""Specialisation, the caches, streams and graphs."""

import concurrent.futures

import pytest
import torch
import triton
import triton.language as tl
from support.common import assert_close, assert_matches_reference, define, example, nans, problem, randn, remarks

import attncc
from attncc.cli.problem import from_inputs

SOURCE = """
import triton
import triton.language as tl
import attncc

GAIN = tl.constexpr(2.0)

@triton.jit
def helper(x):
    return x * GAIN

@attncc.jit
def other_helper(x):
    return x * 5.0

def make(offset):
    @attncc.jit(strict=True)
    def kernel(x, y):
        at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
        tl.store(y + at, helper(tl.dot(tl.load(x + at), tl.load(x + at))) + offset)

    def set_offset(value):
        nonlocal offset
        offset = value

    return kernel, set_offset
"""


def test_a_change_to_a_global_a_closure_or_a_helper_is_seen(device):
    scope = define(SOURCE)
    kernel, set_offset = scope["make"](tl.constexpr(0.0))
    x = torch.eye(64, device=device, dtype=torch.bfloat16)

    def corner():
        y = nans(64, 64, device=device, dtype=torch.float32)
        kernel[(1,)](x, y)
        return y[0, 0].item()

    assert corner() == 2
    scope["GAIN"] = tl.constexpr(3.0)
    assert corner() == 3
    set_offset(tl.constexpr(10.0))
    assert corner() == 13
    scope["helper"] = scope["other_helper"]
    assert corner() == 15


def test_new_lengths_and_scalars_do_not_recompile():
    first, second, unaligned = (problem("causal", heads=heads, length=n) for heads, n in ((1, 128), (3, 48), (1, 50)))
    kernel = first.launch()
    assert (
        second.kernel[second.grid](*second.args[:5], 0.7, 48, **second.constants, num_warps=8, num_stages=2) is kernel
    )
    assert unaligned.launch() is not kernel


def test_an_output_that_is_also_an_input_gets_a_careful_schedule(device):
    made = problem("causal", length=384, device=device)
    expected = example("causal").reference(made.inputs)[0]
    q, k, v, _, *rest = made.args
    compiled = made.kernel[made.grid](q, k, v, q, *rest, **made.constants)
    assert_close(made.inputs["q"], expected)
    assert "also writes the memory that this reads" in remarks(compiled)


def test_an_empty_grid_and_a_callable_grid(device):
    made = problem("causal", device=device)
    made.kernel[(0, 2)](*made.args, **made.constants)
    assert made.outputs[0].isnan().all()
    made.kernel[lambda meta: (triton.cdiv(meta["length"], meta["BLOCK_M"]), 2)](*made.args, **made.constants)
    assert_matches_reference("causal", made)


@attncc.jit(strict=True)
def tupled(pointers, ids, flag, gain: tl.float16, unused, big, ACTIVATION: tl.constexpr):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    place = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)
    x = tl.load(pointers[0] + at)
    tl.store(pointers[1] + at, ACTIVATION(tl.dot(x, x)) * gain, mask=flag)
    tl.atomic_add(ids + place, big + place)


@triton.jit
def doubled(x):
    return 2 * x


def test_kinds_of_argument_and_a_grid_of_three_axes(device):
    x, y = randn(64, 64, device=device), nans(64, 64, device=device, dtype=torch.float32)
    ids = torch.zeros(3 * 5 * 37, dtype=torch.int64, device=device)
    tupled[(3, 5, 37)]((x, y), ids, True, 0.5, None, -(2**40), doubled)
    assert_close(y, x.double() @ x.double(), ulps=8)
    assert ids.tolist() == [place - 2**40 for place in range(len(ids))]


@pytest.mark.gpu
def test_results_repeat_bit_for_bit():
    made = problem("causal", heads=64, length=1024, device="cuda")
    made.inputs["q"].mul_(32)
    results = [(made.launch(), made.outputs[0].clone())[1] for _ in range(10)]
    assert all(torch.equal(results[0], other) for other in results)


@pytest.mark.gpu
def test_side_streams_follow_their_own_work_and_have_their_own_queues():
    problems, streams = [problem("causal", heads=48, length=512, device="cuda") for _ in range(2)], []
    problems[0].launch()
    torch.cuda.synchronize()
    for made in problems:
        streams.append(torch.cuda.Stream())
        with torch.cuda.stream(streams[-1]):
            torch.cuda._sleep(20_000_000)
            made.inputs["v"].neg_()
            for _ in range(5):
                made.outputs[0].fill_(torch.nan)
                made.launch()
    torch.cuda.synchronize()
    for made in problems:
        assert_matches_reference("causal", made)


@pytest.mark.gpu
def test_a_graph_replays_on_new_data():
    made, graph = problem("causal", heads=48, length=512, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        made.launch()
    for _ in range(3):
        made.inputs["q"].normal_()
        made.outputs[0].fill_(torch.nan)
        graph.replay()
        assert_matches_reference("causal", made)


@pytest.mark.gpu
def test_a_launch_from_a_new_thread():
    made = problem("causal", device="cuda")
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(made.launch).result()
    assert_matches_reference("causal", made)


@pytest.mark.gpu
@pytest.mark.usefixtures("much_memory")
def test_offsets_past_2_to_the_31():
    bias = example("bias")
    inputs = bias.make_inputs(1, 1, 128, torch.bfloat16, "cuda")
    batch = 2**31 // (128 * 128) + 2
    q = torch.zeros(batch, 1, 128, 128, dtype=torch.bfloat16, device="cuda")
    q[-1] = inputs["q"][0]
    made = from_inputs(bias, inputs | dict.fromkeys("qkv", q))
    made.launch()
    assert_close(made.outputs[0][-1:], bias.reference(inputs | dict.fromkeys("qkv", q[-1:]))[0])
