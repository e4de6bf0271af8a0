"""The examples' gradients, against autograd on their float64 references and against eager PyTorch's error."""

import contextlib
import re

import pytest
import torch
from codegen.test_codegen import main_loops
from support.attention import poisoned
from support.common import EXAMPLES, ROOT, arch_of, example, slow_unless

import attncc
from attncc.cli import training
from attncc.cli.problem import Size, load_module, make_inputs
from attncc.driver.call import noting_launches

FORWARD = [name for name in EXAMPLES if name not in ("fp8", "sigmoid_backward")]
WIDE = ["latent", "top_k"]


def trained(name, device="cpu", length=200, heads=2, dtype="bf16", names=None):
    return training.of_example(example(name), make_inputs(example(name), Size(1, heads, length), dtype, device), names)


def check(name, device, **options):
    for input_name, verdict in trained(name, device, **options).judge(example(name).reference).items():
        assert verdict.error <= 2 * verdict.eager_error, f"{input_name}: {verdict}"


@pytest.mark.parametrize("name", slow_unless(["causal", "max_logit", "stick_breaking", "linear"], FORWARD))
def test_gradients(name, any_device):
    steps_down = name in WIDE and arch_of(any_device) == "sm100"
    with pytest.warns(attncc.StepDownWarning, match="shared memory") if steps_down else contextlib.nullcontext():
        check(name, any_device, length=1000 if any_device == "cuda" else 200)


def test_gradients_on_sm100():
    with attncc.simulation(arch="sm100"):
        check("causal", "cpu")


@pytest.mark.parametrize("name", slow_unless(["streaming"], FORWARD))
def test_whole_tiles_in_float16(name, device):
    check(name, device, length=1024 if device == "cuda" else 256, dtype="fp16")


@pytest.mark.parametrize("name", slow_unless(["causal_two_loops"], FORWARD))
def test_deterministic_gradients_are_right_and_repeat(name, device):
    """The switch also fills new memory with NaN, so a read of scratch that nothing has written would show."""
    made = trained(name, device, length=2000 if device == "cuda" else 300, heads=4)
    with poisoned():
        assert all(verdict.is_right for verdict in made.judge(example(name).reference).values())
        first = made.gradients(made.cotangents())
        with attncc.simulation(sms=2, seed=1):
            second = made.gradients(made.cotangents())
    assert all(map(torch.equal, first.values(), second.values()))


@pytest.mark.parametrize("name", slow_unless(["causal"], ["causal", "max_logit", "streaming"]))
def test_training_does_not_change_the_outputs(name, device):
    made = trained(name, device)
    made.problem.launch()
    assert all(map(torch.equal, made.forward(), made.problem.outputs))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["causal", "stick_breaking", "linear"])
def test_memory_is_linear_in_the_length(name):
    """Tapes would outgrow all else at this length, if they were kept for every program."""
    made = trained(name, "cuda", 65536, heads=4)
    cotangents = made.cotangents()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    made.gradients(cotangents)
    assert torch.cuda.max_memory_allocated() - before < 20 * made.variables["q"].nbytes


@pytest.mark.slow
def test_the_librarys_forward_kernel(device):
    module = load_module(ROOT / "benchmarks" / "library_forward.py")
    made = training.of_example(module, make_inputs(module, Size(1, 2, 300), "bf16", device))
    assert all(verdict.is_right for verdict in made.judge(module.reference).values())


@pytest.mark.parametrize(
    "name", slow_unless(["causal"], ["causal", "causal_two_loops", "full", "sigmoid", "streaming"])
)
def test_one_pipelined_loop_of_five_matmuls_that_does_not_spill(name):
    made = trained(name, length=1024, names=["q", "k", "v"])
    with noting_launches(run=False) as launches:
        made.gradients(made.cotangents(1))
    (kernel,) = [launch.compiled for launch in launches[1:] if launch.compiled.is_scheduled]
    remarks = "\n".join(map(str, kernel.report.remarks))
    assert kernel.ir["import"].count("tile.dot") == 5
    assert "the consumers take turns" in remarks
    assert "sweeps go up grid axis 0" in remarks
    assert not re.search(r"\b(STL|LDL)", "\n".join(main_loops(kernel.sass)))
    assert not kernel.report.serialised
