"""Values after every pass, and under every schedule."""

import pytest
from support import assert_matches_reference, imported, problem, slow_unless
from xdsl.parser import Parser

from attncc import Schedule
from attncc.dialects import make_context
from attncc.lowering import IMPORTED, Options, kernel_of, run_pipeline
from attncc.passes.pipeline import pipeline
from attncc.simulator.machine import simulate
from attncc.simulator.settings import Settings
from attncc.target import TARGETS

QUICK = [(name, "sm90") for name in ("causal", "sigmoid", "matmul", "pointers", "sigmoid_backward")]
QUICK += [("causal", "sm100"), ("matmul", "sm100")]
SLOW = [("causal_two_loops", "sm90"), ("bias", "sm90"), ("streaming", "sm90"), ("sigmoid", "sm100")]


@pytest.mark.parametrize(("name", "arch"), slow_unless(QUICK, QUICK + SLOW))
def test_values_are_right_after_every_pass(name, arch):
    made = problem(name, length=320)
    module, call = imported(made.kernel, made.args, made.constants)
    stages, blank = [], [output.clone() for output in made.outputs]

    def check(stage, module):
        stages.append(stage)
        reread = Parser(make_context(), str(module)).parse_module()  # so the textual form is tested too
        for output, content in zip(made.outputs, blank, strict=True):
            output.copy_(content)
        simulate(kernel_of(reread), call.args, call.grid(made.grid), Settings(sms=2, seed=len(stages)))
        assert_matches_reference(name, made)

    run_pipeline(module, Options(TARGETS[arch], Schedule()), check)
    assert stages == [IMPORTED, *(step.name for step in pipeline(Schedule(), TARGETS[arch]))]


@pytest.mark.parametrize(
    "change",
    [
        *({"softmax": mode} for mode in ("eager", "lazy")),
        *({flag: False} for flag in ("interleave", "ping_pong", "persistent", "mask_ranges", "diagonal_first")),
        {"consumers": 1},
        {"stages": 1},
        {"polynomial": 3},
    ],
    ids=str,
)
def test_every_schedule_is_right(change, any_device):
    made = problem("causal", length=700, device=any_device)
    made.launch(schedule=Schedule(**change))
    assert_matches_reference("causal", made)


@pytest.mark.parametrize(
    ("name", "arch", "note"),
    [
        ("differential", "sm90", "so the schedule shrinks"),
        ("differential", "sm100", "768 columns of tensor memory, and 512 are available, so the schedule shrinks"),
        ("window_softcap", "sm100", "so the schedule shrinks to: consumers=1"),
        ("streaming", "sm100", "a CTA runs one program"),
    ],
)
def test_the_report_says_why_a_schedule_is_smaller(name, arch, note):
    made = problem(name)
    assert note in str(made.kernel.compile(*made.args, arch=arch, **made.constants).report)
