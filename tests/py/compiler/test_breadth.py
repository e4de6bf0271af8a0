"""Each kernel is specialised, compiles to a cubin, and gives what it gives before any pass or on stock Triton."""

import re

import pytest
import torch
from support.breadth_kernels import KERNELS
from support.common import arch_of, assert_close, box, nans, randn, remarks, run_unscheduled, slow_unless

import attncc

HEADS, LENGTH, GRID = 2, 328, (3, 2)

KERNELS_BY_REMARK = {
    "the consumers take turns to issue": (
        "two_score_matmuls keys_are_values three_matmuls_in_a_chain early_returns chosen_descriptor computed_operands "
        "library_calls rotary_queries bucketed_distances"
    ),
    "2 consumer(s) of 4 warps": "unrolled branch_around_a_step skipping_while column_sums thin_atomics",
    "1 consumer(s) of 8 warps": "adds_to_its_output",
    "the consumers share this matmul by columns": "linear_attention keys_as_rows",
    "tiles that the mask empties are skipped": "bounds_from_memory backwards several_tiles_a_program",
    "the mask is applied only to tiles that it may cut": "block_list branch_on_scores",
    "no tile is known to be whole": "loaded_masks",
    "depends on the order of the keys": "stick_breaking",
    "treated as a `for` loop": "counting_while",
    "the producer prefetches this tile": "block_pointers paged_keys",
    "this load is not prefetched": "misaligned_pointers",
    "the descriptor is made on the host": "ragged_descriptors adds_through_a_descriptor",
    "so pointers are used": "strided_descriptors",
    "the consumer issues this load itself": "branch_on_data while_on_data",
    "a step has one matmul": "best_key",
    "rescaling is optimistic": "two_accumulators nested_loops two_passes",
    "rescaling is eager": "stores_in_the_loop",
    "may wait for another program": "waits_on_an_atomic",
}
EXPECTED = {name: remark for remark, names in KERNELS_BY_REMARK.items() for name in names.split()}

QUICK = """column_sums counting_while paged_keys misaligned_pointers branch_on_data nested_loops waits_on_an_atomic
stores_in_the_loop thin_atomics loaded_masks"""


def arguments(device):
    q, k, v = (randn(HEADS, LENGTH, 64, device=device, seed=seed) for seed in range(3))
    o, aux = nans(HEADS, LENGTH, 64, device=device), torch.ones(HEADS, LENGTH, 64, device=device)
    index = torch.randint(4, (64,), generator=torch.Generator().manual_seed(5), dtype=torch.int32).to(device)
    o_direct = o.clone()  # were it the same memory, the launch would choose a more careful schedule
    return (box(q, 128), box(k, 64), box(v, 64), box(o, 128), q, k, v, o_direct, aux, index, LENGTH), (o, o_direct, aux)


@pytest.mark.parametrize("name", slow_unless(QUICK.split(), KERNELS))
def test_kernel(name, any_device):
    device = any_device
    kernel = attncc.jit(KERNELS[name], strict=True)
    (args, outputs), (twin_args, expected) = arguments(device), arguments(device)
    compiled = kernel[GRID](*args)
    run_unscheduled(kernel, GRID, twin_args, {}, device)
    assert any(output.nan_to_num(1).ne(1).any() for output in expected)
    for actual, wanted in zip(outputs, expected, strict=True):
        assert_close(actual, wanted, torch.bfloat16)
    if arch_of(device) == "sm90":
        assert EXPECTED[name] in remarks(compiled)
        assert not compiled.report.serialised


@pytest.mark.parametrize("name", ["branch_on_data", "chosen_descriptor", "column_sums", "two_accumulators"])
def test_the_hardest_to_pair_on_sm100(name):
    with attncc.simulation(arch="sm100"):
        test_kernel(name, "cpu")


@pytest.mark.parametrize("arch", ["sm90", pytest.param("sm100", marks=pytest.mark.slow)])
def test_no_thread_does_an_atomic_twice(arch):
    """The simulator does one for each element, whatever the layout, so it cannot tell."""
    ptx = attncc.jit(KERNELS["thin_atomics"], strict=True).compile(*arguments("cpu")[0], arch=arch).ptx
    assert (atomics := re.findall(r"(?:atom|red)\.\S*f32 .*(\[.*);", ptx))
    assert len(atomics) == len(set(atomics))


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
def test_kernel_assembles_for_sm100(name):
    assert "UTCHMMA" in attncc.jit(KERNELS[name], strict=True).compile(*arguments("cpu")[0], arch="sm100").sass
