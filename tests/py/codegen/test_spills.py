"""A fault of ptxas is avoided, and caught where it cannot be."""

import threading

import pytest
import torch
from support.attention import qkv
from support.common import problem

import attncc
from attncc.emitter import backend
from attncc.emitter.ptx_edits import with_base_in_each_role
from attncc.emitter.spills import early_reload
from attncc.errors import UnsupportedError
from attncc.library.kernels.backward import gradients as kernels
from attncc.library.planning.launch import Launch
from attncc.passes.hardware import rings
from attncc.passes.roles import choose_cuts
from attncc.target import SM90
from attncc.triton_versions import VERSION

RELOAD, SPILL, USE = "R2UR UR6, R8", "IMAD.U32 R8, RZ, RZ, UR4", "UIADD3 UR10, UP0, UR6, 0x20, URZ"
MATMUL = "HGMMA.64x8x16.F32 R24, gdesc[UR4].tnspB, R24"


@pytest.mark.parametrize(
    ("code", "culprit"),
    [
        ([SPILL, RELOAD, USE], None),
        ([RELOAD, SPILL, USE], USE),
        ([RELOAD, SPILL, MATMUL], MATMUL),
        ([RELOAD, USE, SPILL, "@P0 BRA 0x0"], USE),
        ([RELOAD, "@UP0 UMOV UR6, UR4", USE], None),
        ([SPILL, "STL.64 [R1+0x8], R8", "LDL R8, [R1+0xc]", RELOAD, USE], None),
        ([SPILL, "LDL R8, [R1+0x10]", "STL [R1+0x10], R8", RELOAD, USE], USE),
        (["BRA 0x40", RELOAD, USE, "EXIT", SPILL, "BRA 0x10"], None),
        (["BRX R2 -0x10", SPILL, "EXIT", RELOAD, USE], USE),
        (["BRX R2 -0x10", "NOP", "@!P0 BRA 0x10", RELOAD, USE], USE),
    ],
)
def test_a_reload_before_its_spill_is_found(code, culprit):
    listing = "".join(f"/*{16 * index:04x}*/ {text} ;\n" for index, text in enumerate([*code, "EXIT"]))
    found = early_reload(listing)
    assert found == (culprit and f"/*{16 * code.index(culprit):04x}*/ {culprit} ;")


def backward_at_head_dim_16(monkeypatch):
    """The main kernel for grouped heads under a padding mask, compiled afresh. Nothing is run."""
    fresh, found = attncc.jit(kernels.by_keys, strict=True), []

    def compile_only(launch, device, *args):
        if launch.kernel is kernels.by_keys:
            found.append(fresh.compile(*args, *launch.fixed))

    monkeypatch.setattr(Launch, "__call__", compile_only)
    q, k, v = (x.requires_grad_() for x in qkv(150, batch=2, heads=4, kv_heads=2, dim=16, dtype=torch.float16))
    real = torch.ones(2, 150, dtype=torch.bool)
    attncc.attention(q, k, v, mask_mod=lambda b, h, i, j: (i >= j) & real[b, j]).sum().backward()
    return found[0]


def test_no_operand_is_cut_too_narrow_to_swizzle(monkeypatch):
    kernel = backward_at_head_dim_16(monkeypatch)
    assert "NVMMASharedLayout(0, 16" not in kernel.gluon
    assert early_reload(kernel.sass) is None


@pytest.mark.slow
@pytest.mark.skipif(VERSION > (3, 6), reason="the fault is known in the ptxas that Triton 3.6 has")
def test_a_miscompiled_kernel_is_refused(monkeypatch, tmp_path):
    """The fault needs a narrow operand whose descriptors spill."""
    monkeypatch.setattr(choose_cuts, "_FEWEST_COLUMNS", 8)
    monkeypatch.setattr(rings.Ring, "_is_best_addressed_at", lambda *_: False)
    monkeypatch.setenv("ATTNCC_CACHE_DIR", str(tmp_path))
    with pytest.raises(UnsupportedError, match="ptxas has miscompiled this matmul"):
        backward_at_head_dim_16(monkeypatch)


@pytest.mark.parametrize("spilled", [0, 8])
@pytest.mark.parametrize("is_crowded", [False, True])
def test_the_second_run_of_ptxas_counts_only_after_a_spill_and_starts_early_if_one_is_likely(
    monkeypatch, is_crowded, spilled
):
    made, runs = problem("matmul"), []
    kernel = made.kernel.traced(made.kernel.bind(made.args, made.constants)).lowered.kernel
    plain = "\tmov.b32 \t%r1, global_smem;\n\tsetmaxnreg.inc.sync.aligned.u32 \t240;"
    all_have_started = threading.Barrier(2 if is_crowded else 1, timeout=60)

    def run_ptxas(ptx, target):
        runs.append(ptx)
        all_have_started.wait()
        return ptx.encode(), f"{spilled} bytes spill stores"

    monkeypatch.setattr(backend, "run_ptxas", run_ptxas)
    if is_crowded:
        monkeypatch.setattr(backend, "_OWN_SCALARS", 24)
    ptx, cubin, _ = backend._assemble_roles(plain, kernel, SM90)
    assert ptx == cubin.decode() == (with_base_in_each_role(plain) if spilled else plain)
    assert len(set(runs)) == len(runs) == (2 if spilled or is_crowded else 1)
