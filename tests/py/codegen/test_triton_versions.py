"""What differs between versions of Triton. `.ci/with-triton` runs this file, and a few others, on any of them."""

import re
import runpy
import warnings

import pytest
import torch
import triton
import triton.language as tl
from compiler.test_backward_kernels import softmax_problem, transposed
from support.common import assert_close, box, randn

import attncc
from attncc import triton_versions


def imported_with(version, monkeypatch):
    monkeypatch.setattr(triton, "__version__", version)
    return runpy.run_path(triton_versions.__file__)


def test_a_newer_version_warns_and_is_taken_for_the_newest(monkeypatch):
    with pytest.warns(UserWarning, match=r"tested with Triton 3\.6 to 3\.9, and Triton 3\.10\.0 is untested"):
        assert imported_with("3.10.0", monkeypatch)["REINTERPRET"] == "reinterpret"


def test_an_older_version_is_refused(monkeypatch):
    with pytest.raises(ImportError, match=r"cannot work with 3\.5\.1: upgrade PyTorch"):
        imported_with("3.5.1", monkeypatch)


@pytest.mark.parametrize("version", ["3.6.0", "3.7.1+git1a2b3c", "3.9.0rc1"])
def test_a_tested_version_is_silent(version, monkeypatch):
    with warnings.catch_warnings(action="error"):
        assert imported_with(version, monkeypatch)["VERSION"] == (3, int(version[2]))


@attncc.jit(strict=True)
def renamed(x_desc, w, y_desc, z_desc):
    """It needs each op that Triton or Gluon has renamed. The rows of `w` come in an order that no box can give."""
    at = (tl.arange(0, 128)[:, None] ^ 1) * 64 + tl.arange(0, 64)[None, :]
    product = -tl.dot(x_desc.load([0, 0, 0]).reshape(128, 64), tl.load(w + at, eviction_policy="evict_last").T)
    y_desc.store([0, 0, 0], product[None])
    tl.debug_barrier()
    z_desc.atomic_add([0, 0, 0], product[None])


@pytest.mark.parametrize("arch", ["sm90", "sm100"])
def test_ops_that_were_renamed(arch):
    x, w, y, z = randn(1, 128, 64), randn(128, 64, seed=1), torch.zeros(1, 128, 128), torch.ones(1, 128, 128)
    args = box(x, 128), w, box(y, 128), box(z, 128)
    with attncc.simulation(arch=arch):
        renamed[(1,)](*args)
    assert_close(y, -x.double() @ w.double()[torch.arange(128) ^ 1].T, ulps=8)
    assert_close(z, y + 1)
    ptx = renamed.compile(*args, arch=arch).ptx
    for instruction in ("bulk.tensor.3d.shared", "bulk.tensor.3d.global", "cp.reduce.async.bulk", "cp.async.cg"):
        assert instruction in ptx


def test_the_machine_code_has_a_pair_where_triton_can_build_one():
    _, args, constants, *_ = softmax_problem(128, 128, "cpu")
    compiled = transposed.compile(*args, **constants, arch="sm100", schedule=attncc.Schedule(ctas=2))
    assert set(re.findall(r"tcgen05\.mma\.cta_group::(\d)", compiled.ptx)) == {"2" if triton_versions.CLUSTERS else "1"}
    assert ("needs Triton 3.8" in str(compiled.report)) != triton_versions.CLUSTERS
    assert "cp.reduce.async.bulk" in compiled.ptx
    before, _, after = compiled.ptx.partition("tcgen05.alloc.cta_group::2")
    assert not after or before.count("barrier.cluster.wait") == 1  # the other CTA must be there for it
