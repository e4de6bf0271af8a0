"""Each pass that makes backward kernels acts on some kernel, whose gradients are right with it and without."""

import pytest
from support.attention import poisoned
from support.breadth_kernels import KERNELS
from support.common import slow_unless
from support.gradients import assert_gradients
from xdsl.parser import Parser

import attncc
from attncc.dialects import make_context
from attncc.passes.gradients.pipeline import PASSES
from gradients import test_breadth, test_examples, test_variants

NEEDED = {"attn-count-writes", "attn-recall-state", "attn-differentiate", "attn-keep-records", "attn-guard-boxes"}

ACTS_ON = {
    **dict.fromkeys(NEEDED, "forgetting"),
    **dict.fromkeys(("attn-widen-steps", "attn-split-programs", "attn-exchange-loops"), "forgetting"),
    **dict.fromkeys(("attn-transpose-steps", "attn-own-gradients", "attn-fold-grid"), "forgetting"),
    **dict.fromkeys(("attn-separate-gradients", "attn-add-exactly"), "forgetting, in order"),
    "attn-align-steps": "window_that_starts_late",
    "attn-guard-boxes": "window_before_the_start",
    "attn-unfold-grid": "on_one_axis",
    "attn-count-writes": "block_pointers",
    **dict.fromkeys(("attn-halve-steps", "attn-merge-stages"), "causal, in order"),
}


def derivative_of(case):
    """Its gradients are checked first."""
    name, _, in_order = case.partition(", ")
    with poisoned() if in_order else attncc.simulation():
        if name == "causal":
            (kernel := test_examples.example(name).kernel).differentiable.clear()
            test_examples.check(name, "cpu")
        elif name == "on_one_axis":
            kernel = attncc.jit(test_variants.on_one_axis, strict=True)
            assert_gradients(test_variants.launch_on_one_axis(kernel, 3), *test_variants.inputs("cpu")[:3])
        else:
            tests = test_breadth if name in KERNELS else test_variants
            kernel = attncc.jit(KERNELS.get(name) or getattr(tests, name), strict=True)
            assert_gradients(tests.launch_of(kernel), *tests.inputs("cpu"))
    _, origin = kernel.differentiable.popitem()
    (derivative,) = origin.fitted.values()
    return derivative


def test_every_pass_has_a_case():
    assert ACTS_ON.keys() == PASSES.keys()


@pytest.mark.parametrize("case", slow_unless(["forgetting, in order"], sorted({*ACTS_ON.values()})))
def test_the_passes_act_and_their_ir_can_be_read_back(case):
    stages = derivative_of(case).ir
    texts = ["", *stages.values()]
    for index, (name, text) in enumerate(stages.items()):
        Parser(make_context(), text).parse_module().verify()
        assert ACTS_ON[name] != case or text != texts[index], name
    assert "block_pointers" not in case or '"count"' in stages["attn-count-writes"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::attncc.StepDownWarning")
@pytest.mark.parametrize("name", sorted(PASSES.keys() - NEEDED))
def test_gradients_are_right_without_a_pass(name, monkeypatch):
    monkeypatch.setattr(PASSES[name], "run", lambda *_: None)
    assert not any(remark.origin == name for remark in derivative_of(ACTS_ON[name]).remarks)
