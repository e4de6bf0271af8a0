"""The schedule and the machine code of FP8 attention on sm100. None of this needs a GPU."""

import re

import pytest
from support.attention import qkv
from support.common import consumers_of, problem, remarks

import attncc
from attncc.driver.modelling import model
from attncc.target import SM100
from codegen.test_codegen import compiled
from codegen.test_library_codegen import launches


def assert_overlaps_without_spilling(kernel, consumers):
    roles = [role.name for role in kernel.report.roles]
    assert (consumers_of(kernel), "correction" in roles) == (consumers, True)
    assert re.search(r"a step issues .* of the step before", remarks(kernel))
    assert "UTCQMMA" in (sass := kernel.sass)
    assert not re.search(r"\b(STL|LDL)", sass)


def test_the_example():
    assert_overlaps_without_spilling(compiled("fp8", "sm100"), consumers=2)


@pytest.mark.parametrize(
    ("dim", "causal", "consumers"),
    [
        (128, True, 2),
        *(pytest.param(*x, marks=pytest.mark.slow) for x in ((128, False, 2), (64, True, 2), (256, True, 1))),
    ],
)
def test_the_library(dim, causal, consumers, monkeypatch):
    """At head dim 256, two accumulators would fill tensor memory."""
    found = launches(lambda: attncc.attention(*qkv(256, dim=dim), causal=causal, precision="fp8"), "sm100", monkeypatch)
    (kernel,) = (kernel for kernel, _, _ in found if kernel.report.specialised)
    assert_overlaps_without_spilling(kernel, consumers)


def test_in_the_cycle_model_the_matmuls_run_under_a_softmax():
    made = problem("fp8", heads=1, length=1024)
    call = made.kernel.bind(made.args, made.constants)
    spans = model(made.kernel.prepare(call, SM100, {}, assemble=False), call.args, call.grid(made.grid)).spans
    vector = [span for span in spans if span.lane.startswith("consumer") and span.activity == "vector"]
    middles = [(span.start + span.end) / 2 for span in spans if span.activity == "matmul"]
    hidden = [any(span.start <= middle <= span.end for span in vector) for middle in middles]
    assert sum(hidden) > 0.9 * len(hidden)
