"""Profilers and sanitizers find the user's Python lines in the cubin."""

import linecache
import re
import shutil
import subprocess
import sys

import pytest
from support.common import ROOT, problem

from attncc.emitter.backend import disassemble

CAUSAL = str(ROOT / "examples" / "causal.py")


def assigned_on(line):
    return linecache.getline(CAUSAL, int(line)).split(" = ")[0].strip()


def lines_of(listing, opcode):
    pieces = re.findall(r'//## File "(.*?)", line (\d+)(.*?)(?=//##|$)', listing, re.DOTALL)
    assert {file for file, _, _ in pieces} == {CAUSAL}
    return {assigned_on(line) for _, line, code in pieces if opcode in code}


@pytest.mark.parametrize(("arch", "matmul"), [("sm90", "wgmma.mma_async"), ("sm100", "tcgen05.mma")])
def test_instructions_belong_to_the_lines_that_asked_for_them(arch, matmul):
    """Matmuls are looked up in the PTX, because ptxas gives those of sm90 the line of whatever it puts before them."""
    made = problem("causal")
    compiled = made.kernel.compile(*made.args, arch=arch, **made.constants)
    pieces = re.findall(r"\.loc\t1 (\d+) (.*?)(?=\.loc\t|$)", compiled.ptx, re.DOTALL)
    assert {assigned_on(line) for line, code in pieces if matmul in code} == {"s", "acc"}
    listing = disassemble(compiled.cubin, with_lines=True)
    assert lines_of(listing, "UTMALDG") == {"q", "k", "v"}
    assert "p" in lines_of(listing, "MUFU.EX2")


FAULTY = """\
import sys, torch, triton.language as tl, attncc

@attncc.jit(strict=True)
def square(x, y, offset):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    product = tl.dot(tl.load(x + at), tl.load(x + at))
    tl.store(y + offset + tl.program_id(0) * 4096 + at, product)

square[(1,)](torch.ones(64, 64, dtype=torch.half).cuda(), torch.ones(64, 64).cuda(), int(sys.argv[1]))
torch.cuda.synchronize()
"""


def run_under(tool, flags, offset, folder):
    if not shutil.which(tool):
        pytest.skip(f"needs {tool}")
    (folder / "mine.py").write_text(FAULTY)
    command = [tool, *flags, sys.executable, folder / "mine.py", str(offset)]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=120).stdout


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("offset", "fault"), [(2**28 + 1, "Invalid __global__ write"), (2**28, "illegal address")], ids=["threads", "box"]
)
def test_compute_sanitizer_names_the_line_of_a_stray_store(offset, fault, tmp_path):
    flags = ["--report-api-errors", "no", "--print-limit", "1", "--show-backtrace", "no"]
    assert re.search(rf"{fault}.*\n.* in .*mine\.py:7", run_under("compute-sanitizer", flags, offset, tmp_path))


@pytest.mark.gpu
def test_nsight_compute_shows_the_source_beside_the_sass(tmp_path):
    flags = ["-k", "square", "--section", "SourceCounters", "--page", "source", "--print-source", "cuda,sass", "--csv"]
    output = run_under("ncu", flags, 0, tmp_path)
    if "ERR_NVGPUCTRPERM" in output:
        pytest.skip("needs permission to read the GPU's counters")
    assert re.search(r"(?s)mine\.py.*product = tl\.dot\(.*MMA", output)
