"""Values after every pass, and under every schedule."""

import pytest
import torch
from support import assert_matches_reference, imported, problem
from xdsl.parser import Parser

from attncc import Schedule
from attncc.dialects import make_context
from attncc.lowering import IMPORTED, Options, kernel_of, run_pipeline
from attncc.passes.pipeline import pipeline
from attncc.simulator.machine import simulate
from attncc.simulator.settings import Settings
from attncc.target import SM90


@pytest.mark.parametrize("name", ["causal", "causal_two_loops", "sigmoid", "matmul", "bias", "streaming", "pointers"])
def test_values_are_right_after_every_pass(name):
    made = problem(name, length=320)
    module, call = imported(made.kernel, made.args, made.constants)
    stages = []

    def check(stage, module):
        stages.append(stage)
        reread = Parser(make_context(), str(module)).parse_module()  # so the textual form is tested too
        for output in made.outputs:
            output.fill_(torch.nan)
        simulate(kernel_of(reread), call.args, call.grid(made.grid), Settings(sms=2, seed=len(stages)))
        assert_matches_reference(name, made)

    run_pipeline(module, Options(SM90, Schedule()), check)
    assert stages == [IMPORTED, *(step.name for step in pipeline(Schedule(), SM90))]


@pytest.mark.parametrize(
    "change",
    [
        *({"softmax": mode} for mode in ("eager", "lazy")),
        *({flag: False} for flag in ("interleave", "ping_pong", "persistent", "mask_ranges", "diagonal_first")),
        {"consumers": 1},
        {"stages": 1},
    ],
    ids=str,
)
def test_every_schedule_is_right(change, device):
    made = problem("causal", length=700, device=device)
    made.launch(schedule=Schedule(**change))
    assert_matches_reference("causal", made)


def test_a_kernel_that_does_not_fit_gets_a_smaller_schedule():
    made = problem("differential")
    report = made.kernel.compile(*made.args, **made.constants).report
    assert report.schedule != "default"
    assert "so the schedule shrinks" in str(report)
