"""What comes out of the back end. None of this needs a GPU, except to run the emitted Gluon."""

import re
import subprocess
import sys

import pytest
from support.common import EXAMPLES, ROOT, arch_of, box, problem, randn, slow_unless

from attncc import Schedule
from attncc.emitter.spills import early_reload
from attncc.passes.pipeline import pipeline
from attncc.target import SM90

QUICK = ["causal", "matmul", "fp8", "sigmoid_backward"]


def compiled(name, arch="sm90", **options):
    made = problem(name, **options)
    return made.kernel.compile(*made.args, arch=arch, **made.constants)


def instructions(sass):
    """The address and the text of each."""
    return [(int(m[1], 16), m[2]) for m in re.finditer(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)]


def main_loops(sass):
    """The text of each innermost loop that issues matmuls."""
    code = instructions(sass)
    jumps = [(int(m[1], 16), at) for at, text in code if (m := re.search(r"BRA .*0x([0-9a-f]+)", text))]
    loops = {(a, b): "\n".join(text for at, text in code if a <= at <= b) for a, b in jumps if a < b}
    # A barrier wait retries from a stub at the end of the code, and jumps back from there. That is no loop.
    loops = {span: text for span, text in loops.items() if "GMMA" in text and "EXIT" not in text}
    return [text for (a, b), text in loops.items() if not any(a <= c and d <= b and (c, d) != (a, b) for c, d in loops)]


@pytest.mark.parametrize("name", slow_unless([*QUICK, "pointers"], EXAMPLES))
def test_matmuls_overlap_and_the_main_loop_does_not_spill(name):
    kernel = compiled(name)
    loops = main_loops(sass := kernel.sass)
    assert len(loops) == 2
    assert not re.search(r"\b(STL|LDL)", "\n".join(loops))
    assert not kernel.report.serialised
    assert early_reload(sass) is None


@pytest.mark.parametrize("dtype", slow_unless(["bf16"], ["bf16", "fp16"]))
def test_the_causal_kernel_has_every_stage(dtype):
    kernel = compiled("causal", dtype=dtype)
    roles = [(role.name, role.warps, role.registers) for role in kernel.report.roles]
    assert roles == [("consumer0", 4, 240), ("consumer1", 4, 240), ("producer", 1, 24)]
    assert kernel.report.spilled_bytes == 0
    assert list(kernel.ir) == ["import", *(step.name for step in pipeline(Schedule(), SM90))]
    assert kernel.cubin.startswith(b"\x7fELF")
    for instruction in (
        ".target sm_90a",
        "wgmma.mma_async",
        "cp.async.bulk.tensor",
        "setmaxnreg.dec.sync.aligned.u32 \t24",
    ):
        assert instruction in kernel.ptx


@pytest.mark.parametrize("name", slow_unless(["causal", "matmul"], EXAMPLES))
def test_sm100_multiplies_into_tensor_memory(name):
    kernel = compiled(name, "sm100")
    assert ".target sm_100a" in kernel.ptx
    assert re.search("UTC[HQ]MMA", sass := kernel.sass)
    assert "GMMA" not in sass


@pytest.mark.parametrize("head_dim", slow_unless([128], [64, 128]))
def test_the_causal_kernel_has_every_sm100_role_and_does_not_spill(head_dim):
    made, tile = problem("causal"), box(randn(2, 256, head_dim), 128)
    kernel = made.kernel.compile(*[tile] * 4, *made.args[4:], arch="sm100", **made.constants | {"D": head_dim})
    roles = [role.name for role in kernel.report.roles]
    assert roles == ["consumer0", "consumer1", "correction", "mma", "epilogue", "producer"]
    assert kernel.report.spilled_bytes == 0
    assert "FFMA2" in kernel.sass


STANDALONE = """
import sys
sys.modules["attncc"] = sys.modules["xdsl"] = None
import torch
from triton.tools.tensor_descriptor import TensorDescriptor
import emitted

q, k, v, o = torch.randn(4, 8, 1000, 128, device="cuda", dtype=torch.bfloat16)
lse = torch.empty(8, 1000, device="cuda")
emitted.launch((8, 8), *(TensorDescriptor.from_tensor(x, [1, 128, 128]) for x in (q, k, v, o)), lse, 128**-0.5, 1000)
exact = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True)
assert (o - exact).abs().max() < 2**-7 * exact.abs().max()
"""


@pytest.mark.gpu
def test_the_emitted_gluon_runs_without_attncc(tmp_path):
    (tmp_path / "emitted.py").write_text(compiled("causal", arch_of("cuda"), length=1000).gluon)
    subprocess.run([sys.executable, "-c", STANDALONE], cwd=tmp_path, check=True)


def test_the_emitted_gluon_imports_only_triton_and_torch():
    text = compiled("causal").gluon
    assert set(re.findall(r"^(?:import|from) (\w+)", text, re.MULTILINE)) == {"torch", "triton"}
    assert str(ROOT) not in text
