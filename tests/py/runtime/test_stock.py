"""Kernels that step down to stock Triton are compiled by its passes, but launched by attncc, with no C compiler."""

import re

import pytest
import torch
import triton.language as tl
from support.common import assert_close, nans, randn
from triton.tools.tensor_descriptor import TensorDescriptor

import attncc

pytestmark = pytest.mark.filterwarnings("ignore::attncc.StepDownWarning")


@pytest.fixture(autouse=True)
def no_c_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "/absent")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


@attncc.jit
def scaled_copy(x_desc, ROWS: tl.constexpr, outputs, gain: tl.float16, rows, flag):
    y_desc = tl.make_tensor_descriptor(outputs[0], [rows, 64], [64, 1], [ROWS, 64])
    start = tl.program_id(0) * ROWS
    y_desc.store([start, 0], x_desc.load([start, 0]) * gain)
    tl.store(outputs[1] + tl.program_id(0), start, mask=flag)


def arguments(device):
    x, y = randn(200, 64, device=device, dtype=torch.float32), nans(200, 64, device=device, dtype=torch.float32)
    starts = torch.zeros(4, dtype=torch.int32, device=device)
    return TensorDescriptor.from_tensor(x, [64, 64]), 64, (y, starts), 0.5, 200, True


@pytest.mark.parametrize("hints", [{}, {"num_warps": 8}, {"num_ctas": 2}, {"launch_cooperative_grid": True}], ids=str)
def test_descriptors_of_both_kinds_under_tritons_options(hints, device):
    x_desc, _, (y, starts), *_ = args = arguments(device)
    scaled_copy[(4,)](*args, **hints)
    assert_close(y, x_desc.base / 2)
    assert starts.tolist() == [0, 64, 128, 192]


def test_each_launch_has_its_own_options_and_the_parameters_of_its_ptx():
    for warps in (8, 2):
        compiled = scaled_copy.compile(*arguments("cpu"), num_warps=warps)
        binary = compiled.launcher.binary
        assert (binary.threads, binary.scratch_bytes) == (32 * warps, 128)
        kinds = [parameter.kind for parameter in binary.parameters]
        assert kinds == ["descriptor", "pointer", "pointer", "float16", "int32", "bool"]
        assert len(set(re.findall(r"scaled_copy_param_\d+", compiled.ptx))) == len(
            compiled.launcher.parameters.pointers
        )
