"""GPUs that attncc has no schedule for run its kernels on stock Triton.

The PTX for an older chip also runs on an sm90 GPU. That is how its values are checked.
"""

import re
import warnings
from unittest import mock

import pytest
import torch
from support.attention import check, integers, qkv
from support.common import assert_matches_reference, example, problem, slow_unless

import attncc
from attncc import target
from attncc.cli import training
from attncc.cli.problem import Size, make_inputs
from attncc.driver import compiled, stock
from attncc.driver.call import noting_launches
from attncc.emitter.backend import run_ptxas
from attncc.runtime.checks import tensor_behind
from attncc.runtime.launcher import Launcher
from attncc.runtime.parameters import Parameters
from attncc.simulator.machine import parameter_values
from attncc.triton_versions import DESCRIPTORS_MAY_ROUND
from library import test_gradients

pytestmark = pytest.mark.filterwarnings("ignore:attncc has schedules for")


def heads(dim, value_dim=None, **options):
    def case(device):
        inputs = qkv(200, 300, device, kv_heads=1, dim=dim, value_dim=value_dim)
        check(*inputs, causal=True)
        test_gradients.check(inputs, lambda: dict(causal=True), **options)

    return case


def mods(device):
    document, slopes = torch.arange(300, device=device) // 70, torch.tensor([0.1, 0.02], device=device)

    def options(slopes):
        return dict(
            mask_mod=lambda b, h, i, j: (document[i] == document[j]) & (i >= j),
            score_mod=lambda score, b, h, i, j: score + slopes[h] * (j - i),
        )

    for dim in (64, 256):
        check(*qkv(300, device=device, dim=dim), **options(slopes))
    test_gradients.check([*qkv(300, device=device), slopes], options)


def packed(device):
    batch = test_gradients.packed((130, 0, 1, 40, 70), (130, 9, 200, 0, 30), device, 7, causal=True)
    test_gradients.assert_as_good_as_eager(*batch, with_lse=True)


def decoding(device):
    q, k, v = qkv(2, 512, device, heads=4, kv_heads=1, dim=128)
    expected, _ = check(q, k, v, splits=2, window=400)
    for page in (4, 64):
        pools = [x.view(-1, 1, page, 128).flip(0) for x in (k, v)]
        table = integers(*range(512 // page), device=device).flip(0)[None]
        torch.testing.assert_close(attncc.attention(q, *pools, window=400, splits=2, page_table=table), expected)


def large_scores(device):
    check(*qkv(200, device=device), causal=True, scale=1e12)


def kernel(name):
    def case(device):
        assert_matches_reference(name, (made := problem(name, device=device), made.launch())[0])
        made = training.of_example(example(name), make_inputs(example(name), Size(1, 2, 256), "bf16", device))
        assert all(verdict.is_right for verdict in made.judge(example(name).reference).values())

    return case


CASES = {
    "dim 64": heads(64),
    "dim 128": heads(128),
    "deterministic": heads(72, deterministic=True),
    "dim 256": heads(256),
    "latent": heads(576, 512),
    **{case.__name__: case for case in (mods, packed, decoding, large_scores)},
    **{name: kernel(name) for name in ("causal", "sigmoid", "pointers")},
}


@pytest.mark.parametrize("name", slow_unless(["dim 64", "causal"], CASES))
def test_values_in_the_simulator(name):
    with attncc.simulation(arch="sm86"):
        CASES[name]("cpu")


def as_another_gpu(_, capability, name):
    """In a process of its own, since a GPU's kernels and plans are kept."""

    def launcher(self):
        assert not self.is_scheduled
        return Launcher(self.binary, run_ptxas(self.ptx, target.SM90)[0], self._parameters)

    other = {90: target.target_of(capability)}
    with (
        mock.patch.dict(target.BY_CAPABILITY, other),
        mock.patch.object(compiled.CompiledKernel, "launcher", property(launcher)),
        pytest.warns(attncc.StepDownWarning, match=f"none for sm{capability}") as warned,
    ):
        CASES[name]("cuda")
    assert [x.category for x in warned].count(attncc.StepDownWarning) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(("capability", "name"), [(80, "dim 128"), *((86, name) for name in CASES)])
def test_values_on_a_gpu(capability, name):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an sm90 GPU")
    torch.multiprocessing.spawn(as_another_gpu, (capability, name))


SHAPES = [(arch, dims) for arch in ("sm80", "sm103", "sm120") for dims in ((128, 128), (256, 256), (576, 512))]


@pytest.mark.parametrize(("arch", "dims"), slow_unless([("sm120", (128, 128))], SHAPES))
def test_both_passes_fit_the_shared_memory_and_load_whole_vectors(arch, dims):
    leaves = [x.requires_grad_() for x in qkv(300, dim=dims[0], value_dim=dims[1])]
    with attncc.simulation(arch=arch), noting_launches(run=False) as launches:
        attncc.attention(*leaves, causal=True).sum().backward()
    assert len(launches) >= 4
    for launch in launches:
        assert f".target sm_{arch[2:]}" in launch.compiled.ptx
        assert launch.compiled.binary.shared_bytes <= target.target_named(arch).shared_bytes
        assert "ld.global.b16" not in launch.compiled.ptx


@pytest.mark.parametrize("name", slow_unless(["sigmoid"], ["causal", "sigmoid", "pointers"]))
def test_the_parameters_of_a_generated_kernel_describe_what_the_simulator_sees(name):
    with attncc.simulation(arch="sm86"), noting_launches(run=False) as launches:
        made = training.of_example(example(name), make_inputs(example(name), Size(1, 2, 256), "bf16", "cpu"))
        made.forward()[0].sum().backward()
    for compiled_kernel, args, grid in launches[1:]:
        expected = []
        for value in parameter_values(compiled_kernel.lowered.kernel, args, grid, None):
            if isinstance(value, tuple):
                base, sizes, strides, padding = value
                rounds = [False] * DESCRIPTORS_MAY_ROUND
                expected += [
                    tensor_behind(base).data_ptr(),
                    *sizes,
                    *strides,
                    padding == "nan",
                    *rounds,
                    *sizes,
                    *strides,
                ]
            else:
                expected.append(value.data_ptr() if torch.is_tensor(value) else value)
        assert list(Parameters(compiled_kernel.binary.parameters, ()).evaluate(args, grid, None)) == expected
    assert any(x.source[0] == "base" for launch in launches[1:] for x in launch.compiled.binary.parameters)


def test_a_strict_kernel_runs_with_one_warning():
    stock.warn_of_other_gpu.cache_clear()
    with warnings.catch_warnings(record=True, action="always") as warned:
        kernels = [
            (x := problem(name)).kernel.compile(*x.args, arch="sm89", **x.constants) for name in ("matmul", "sigmoid")
        ]
    (warning,) = [x for x in warned if x.category is attncc.StepDownWarning]
    assert "none for sm89: its kernels run on stock Triton" in str(warning.message)
    for each in kernels:  # a descriptor has become many parameters, and Triton adds two of its own
        entry = each.ptx.partition(".entry")[2].partition("{")[0]
        assert len(re.findall(r"\.param \.", entry)) == len(each.binary.parameters) + 2


def test_fp8_attention_is_refused():
    with attncc.simulation(arch="sm120"), pytest.raises(attncc.LaunchError, match="needs an sm90 or sm100 GPU"):
        attncc.attention(*qkv(128), precision="fp8")
