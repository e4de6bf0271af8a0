"""Every example against its fp64 reference."""

import pytest
import torch
from support.common import EXAMPLES, assert_matches_reference, problem, slow_unless

import attncc

CORE = ["causal", "causal_two_loops", "sigmoid", "matmul"]
CASES = [(name, dtype) for name in EXAMPLES for dtype in (("bf16", "fp16") if name in CORE else ("bf16",))]


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_is_right_at_awkward_lengths(name, dtype, device):
    for length in (1, 200, 4096 if device == "cuda" else 512):
        made = problem(name, length=length, dtype=dtype, device=device)
        made.launch()
        assert_matches_reference(name, made)


@pytest.mark.parametrize("name", EXAMPLES)
def test_is_right_with_more_tiles_than_sms(name, device):
    heads = 2 * torch.cuda.get_device_properties(0).multi_processor_count if device == "cuda" else 4
    made = problem(name, heads=heads, length=384, device=device)
    with attncc.simulation(sms=2, seed=7):
        made.launch()
    assert_matches_reference(name, made)


@pytest.mark.parametrize(
    ("seeds", "lengths", "dtype"),
    [(8, (100, 200, 300, 129), "bf16"), pytest.param(24, (1, 200, 640, 512), "fp16", marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("name", slow_unless([*CORE, "fp8", "sigmoid_backward", "pointers", "top_k"], EXAMPLES))
def test_is_right_on_sm100_in_many_orders(name, seeds, lengths, dtype):
    """An odd number of row tiles leaves a pair with one program."""
    for seed in range(seeds):
        made = problem(name, length=lengths[seed % 4], dtype=dtype)
        with attncc.simulation(sms=1 + seed % 3, seed=seed, arch="sm100"):
            made.launch()
        assert_matches_reference(name, made)


def test_max_logit_is_the_true_maximum_where_a_stale_one_would_differ(device):
    made = problem("max_logit", length=512, device=device)
    made.inputs["k"][:, :, :128] *= (
        1.5  # the keys that are visited last hold the maxima, by too little to force a rescale
    )
    made.launch()
    assert_matches_reference("max_logit", made)
