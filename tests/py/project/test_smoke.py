"""One test of each family of kernels, for a quick look on a GPU between full runs: `pytest -m smoke -n 16`."""

import pytest
from compiler import test_examples
from gradients import test_examples as test_generated
from library import test_attention, test_fp8, test_gradients, test_mods, test_sequences

from runtime import test_stock

pytestmark = [pytest.mark.gpu, pytest.mark.smoke, pytest.mark.filterwarnings("ignore::attncc.StepDownWarning")]

EXAMPLES = "causal", "window_softcap", "sigmoid", "sigmoid_backward", "bias", "pointers", "fp8", "matmul"

FAMILIES = {
    "five matmuls": lambda device: test_gradients.test_head_dims(128, 128, "bfloat16", device),
    "a kernel for each gradient": lambda device: test_gradients.test_head_dims(256, 256, "bfloat16", device),
    "learned tensors": test_gradients.test_learned_tensors,
    "packed, with searched lists": lambda device: test_gradients.test_a_packed_batch_with_mods(False, device),
    "float16, window, softcap and sinks": lambda device: test_attention.test_window_softcap_and_sinks_in_float16(
        100, device
    ),
    "live tiles": test_mods.test_a_mask_that_reads_tensors_skips_tiles,
    "decoding in splits": lambda device: test_sequences.test_a_cache_with_nan_in_its_unused_slots(
        2, 256, 2, True, device
    ),
    "pages through pointers": test_sequences.test_packed_queries_against_a_paged_cache,
    "FP8": test_fp8.test_mods_a_window_a_softcap_and_sinks,
    "stock Triton": lambda device: test_stock.test_descriptors_of_both_kinds_under_tritons_options({}, device),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_the_library(name):
    FAMILIES[name]("cuda")


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_tile_level_kernel(name):
    test_examples.test_is_right_with_more_tiles_than_sms(name, "cuda")


@pytest.mark.parametrize("name", ["causal", "pointers", "stick_breaking"])
def test_a_generated_backward_pass(name):
    test_generated.test_gradients(name, "cuda")
