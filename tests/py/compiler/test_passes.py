"""Values after every pass, and under every schedule."""

import re

import pytest
from support.common import (
    arch_of,
    assert_matches_reference,
    consumers_of,
    imported,
    problem,
    remarks,
    slow_unless,
    where_changed,
)

from attncc import Schedule
from attncc.dialects import hw, tile
from attncc.dialects.control import find
from attncc.driver.lowering import IMPORTED, Options, run_pipeline
from attncc.passes.pipeline import pipeline
from attncc.simulator.machine import simulate
from attncc.simulator.settings import Settings
from attncc.target import TARGETS

QUICK = [(name, "sm90") for name in ("causal", "sigmoid", "matmul", "pointers", "sigmoid_backward")]
QUICK += [("causal", "sm100"), ("matmul", "sm100"), ("latent", "sm90"), ("latent", "sm100")]
SLOW = [("causal_two_loops", "sm90"), ("bias", "sm90"), ("streaming", "sm90"), ("sigmoid", "sm100")]
SLOW += [("top_k", "sm90"), ("top_k", "sm100")]


@pytest.mark.parametrize(("name", "arch"), slow_unless(QUICK, QUICK + SLOW))
def test_values_are_right_after_every_pass(name, arch):
    made = problem(name, length=320)
    module, call = imported(made.kernel, made.args, made.constants)
    stages, blank = [], [output.clone() for output in made.outputs]

    @where_changed
    def check(kernel):
        for output, content in zip(made.outputs, blank, strict=True):
            output.copy_(content)
        simulate(kernel, call.args, call.grid(made.grid), Settings(sms=2, seed=len(stages)))
        assert_matches_reference(name, made)

    def observe(stage, module):
        stages.append(stage)
        check(stage, module)

    run_pipeline(module, Options(TARGETS[arch], Schedule()), observe)
    assert stages == [IMPORTED, *(step.name for step in pipeline(Schedule(), TARGETS[arch]))]


def says(pattern):
    return lambda compiled: bool(re.search(pattern, remarks(compiled)))


def count(cls):
    return lambda compiled: len(find(compiled.lowered.kernel, cls))


def slots(compiled):
    return sum(op.slots.value.data for op in find(compiled.lowered.kernel, hw.BufferOp))


EFFECTS = [
    ({"softmax": "eager"}, says("rescaling is (optimistic|lazy)")),
    ({"softmax": "lazy"}, says("rescaling is optimistic")),
    ({"interleave": False}, says("of the step before")),
    ({"ping_pong": False}, count(hw.AwaitTurnOp)),
    ({"persistent": False}, count(tile.ClaimOp)),
    ({"mask_ranges": False}, says("attn-drop-full-masks")),
    ({"diagonal_first": False}, says("from last to first")),
    ({"consumers": 1}, consumers_of),
    ({"stages": 1}, slots),
    ({"polynomial": 3}, lambda compiled: not says("3 in 8 of these exponentials")(compiled)),
]
"""Each change to the schedule, with a measure that it lowers."""

AS_IT_IS_ON_SM100 = [{"softmax": "lazy"}, {"ping_pong": False}]


@pytest.mark.parametrize(("change", "measure"), EFFECTS, ids=[str(change) for change, _ in EFFECTS])
def test_every_schedule_takes_effect_and_is_right(change, measure, any_device):
    made = problem("causal", length=700, device=any_device)
    changed = made.launch(schedule=Schedule(**change))
    assert_matches_reference("causal", made)
    if arch_of(any_device) == "sm100" and change in AS_IT_IS_ON_SM100:
        assert not measure(changed)
    else:
        assert measure(changed) < measure(problem("causal", length=60, device=any_device).launch())


@pytest.mark.parametrize(
    ("name", "arch", "note"),
    [
        ("differential", "sm90", "so the schedule shrinks"),
        ("differential", "sm100", "768 columns of tensor memory, and 512 are available, so the schedule shrinks"),
        pytest.param("window_softcap", "sm100", "so the schedule shrinks to: consumers=1", marks=pytest.mark.slow),
        ("streaming", "sm100", "a CTA runs one program"),
    ],
)
def test_the_report_says_why_a_schedule_is_smaller(name, arch, note):
    made = problem(name)
    assert note in str(made.kernel.compile(*made.args, arch=arch, **made.constants).report)
