"""Awkward surroundings: caches that fail, many compilations at once, kernels that are too big, and odd source files."""

import concurrent.futures
import errno
import linecache
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.common import assert_close, define, nans, randn

import attncc
from attncc.cli.main import main
from attncc.cli.problem import load_module
from attncc.driver import compiled as compiled_module

SOURCE = '''\
import triton.language as tl
import attncc

@attncc.jit(strict=True)
def kernel(x, y, SIZE: tl.constexpr = 64, STEPS: tl.constexpr = 0, WIDTH: tl.constexpr = 1):
    at = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    größe = tl.load(x + at)  # naïve """ \\
    product = tl.dot(größe, größe)
    for _ in tl.static_range(STEPS):
        product = tl.exp(product)
    if WIDTH > 1:
        product = tl.max(product[:, :, None] * tl.arange(0, WIDTH), 2)
    tl.store(y + at, product)
'''
TYPES = torch.bfloat16, torch.float32


def new_kernel():
    return define(SOURCE)["kernel"]


def stock_kernel():
    """Compiled by Triton's passes, since it multiplies fp64."""
    with pytest.warns(attncc.StepDownWarning):
        return attncc.jit(new_kernel()).compile(torch.float64, torch.float64, 16)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNCC_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def assemblies(monkeypatch):
    """A list that grows each time that the back end runs."""
    runs, assemble = [], compiled_module.gluon_job
    monkeypatch.setattr(compiled_module, "gluon_job", lambda *args: runs.append(1) or assemble(*args))
    return runs


def test_the_disk_cache_serves_a_new_kernel_object_and_heals(cache, assemblies):
    first, second = (new_kernel().compile(*TYPES) for _ in range(2))
    assert (len(assemblies), first.cubin, first.report, first.ir) == (1, second.cubin, second.report, second.ir)
    (entry,) = cache.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(whole[:1000])
    assert new_kernel().compile(*TYPES).ptx == first.ptx
    assert entry.read_bytes() == whole
    new_kernel().compile(*TYPES, schedule=attncc.Schedule(persistent=False))
    assert len(assemblies) == 3


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC], ids=os.strerror)
def test_a_cache_that_is_read_only_or_full_costs_a_warning(code, cache, monkeypatch):
    """The file system is faked, since the superuser may write anywhere."""
    write_bytes = Path.write_bytes

    def failing(path, content):
        if cache not in path.parents:
            return write_bytes(path, content)
        if code == errno.ENOSPC:
            write_bytes(path, content[:100])
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "write_bytes", failing)
    with pytest.warns(UserWarning, match=f"cannot write to its cache in {cache}: {os.strerror(code)}"):
        assert new_kernel().compile(*TYPES).cubin.startswith(b"\x7fELF")
    assert not list(cache.iterdir())


def test_a_stock_kernel_needs_no_cache_either(cache, monkeypatch):
    cache.write_text("a file in the way")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(cache))
    compiled = stock_kernel()
    with pytest.warns(UserWarning, match="cannot write to its cache"):
        assert compiled.cubin.startswith(b"\x7fELF")


def test_eight_threads_share_one_compilation(cache, assemblies):
    kernel = new_kernel()
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: kernel.compile(*TYPES), range(8)))
    assert len(set(results)) == len(assemblies) == 1


RACE = """
import concurrent.futures, multiprocessing, sys
import torch
import attncc
from source import kernel

def build(_):
    start.wait()
    return attncc.jit(kernel, strict=True).compile(torch.bfloat16, torch.float32).ptx

context = multiprocessing.get_context("fork")
start = context.Barrier(8)
with context.Pool(8) if sys.argv[1] == "processes" else concurrent.futures.ThreadPoolExecutor(8) as pool:
    print(len(set(pool.map(build, range(8)))))
"""


@pytest.mark.parametrize("workers", ["processes", pytest.param("threads", marks=pytest.mark.slow)])
def test_eight_compile_the_same_kernel_at_once(workers, cache, tmp_path):
    (tmp_path / "source.py").write_text(SOURCE)
    command = [sys.executable, "-W", "error::UserWarning", "-c", RACE, workers]
    assert subprocess.check_output(command, cwd=tmp_path, text=True, timeout=300) == "1\n"
    assert [entry.suffix for entry in cache.iterdir()] == [".json"]


@pytest.mark.parametrize(
    ("constants", "message"),
    [
        (dict(SIZE=256), r"needs \d+ bytes of shared memory, and 232448 are available.*shrink this tile"),
        (dict(WIDTH=128), r"\(64, 64, 128\) has 524288 elements, and the limit is 262144.*tl.max.*shrink the tile"),
        (dict(SIZE=128, STEPS=1100), r"give \d+ elements in all, and the limit is 16777216.*tl.exp.*static_range"),
        (dict(STEPS=5000), r"has 50\d\d operations once it is unrolled, and the limit is 5000.*static_range"),
    ],
    ids=["shared memory", "tile", "elements", "operations"],
)
def test_a_kernel_that_is_too_big_is_refused_before_the_back_end(constants, message, assemblies):
    types = (torch.float32,) * 2 if "shared memory" in message else TYPES
    with pytest.raises(attncc.ResourceError, match=rf"(?s)\.py:\d+:\d+: error: .*{message}"):
        new_kernel().compile(*types, **constants)
    assert not assemblies


def test_a_kernel_that_is_too_big_for_stock_triton_too():
    with pytest.warns(attncc.StepDownWarning):
        compiled = attncc.jit(new_kernel()).compile(torch.float32, torch.float32, 256, num_warps=32)
    with pytest.raises(attncc.ResourceError, match=r"(?s)stock Triton needs \d+ bytes.*sm90 has 232448.*shrink"):
        _ = compiled.cubin


def assert_squares(kernel):
    x, y = randn(64, 64), nans(64, 64, dtype=torch.float32)
    kernel[(1,)](x, y)
    assert_close(y, x.double() @ x.double(), ulps=8)


def test_a_file_with_crlf_a_bom_and_names_that_are_not_ascii(tmp_path):
    path = tmp_path / "注意" / "größe.py"
    path.parent.mkdir()
    path.write_text(SOURCE.replace("def kernel", "def 注意力"), encoding="utf-8-sig", newline="\r\n")
    kernel = load_module(path).注意力
    assert_squares(kernel)
    assert kernel.compile(*TYPES).gluon.isascii()
    with pytest.raises(attncc.UnsupportedError) as raised:
        kernel.compile(torch.float64, torch.float64)
    assert f"{path}:8:" in str(raised.value)
    assert "\n    product = tl.dot(größe, größe)\n" in str(raised.value)


def test_a_path_stays_text_in_generated_code_and_reports(tmp_path, capsys):
    path = tmp_path / '"""\nraise SystemExit \\ loc(#loc1) !tt.ptr<' / "{0} %s $\\frac$ \"';.py"
    path.parent.mkdir()
    path.write_text(SOURCE)
    flags = [str(path), "--arg", "x=*bf16[64,64]", "--arg", "y=*fp32[64,64]", "-o", str(tmp_path)]
    assert main(["compile", *flags, "--emit", "gluon", "--emit", "ptx", "--emit", "cubin"]) == 0
    assert "SystemExit" not in (tmp_path / f"{path.stem}.gluon.py").read_text()
    (line,) = (line for line in (tmp_path / f"{path.stem}.ptx").read_text().splitlines() if "SystemExit" in line)
    assert line.startswith('\t.file\t1 "') and line.count('"') == 2
    assert attncc.load(tmp_path, path.stem).arch
    assert main(["explain", *flags, "--grid", "1"]) == 0
    assert f"{path.name}:7: größe = tl.load" in capsys.readouterr().out


@pytest.mark.parametrize("cell", ["<ipython-input-3-0123456789ab>", "/tmp/ipykernel_1/2345.py"])
def test_a_kernel_in_a_notebook(cell, monkeypatch):
    """IPython keeps a cell's text in the line cache, under a name that is no file, and runs it in `__main__`."""
    scope = {"__name__": "__main__"}
    monkeypatch.setitem(linecache.cache, cell, (len(SOURCE), None, SOURCE.splitlines(keepends=True), cell))
    exec(compile(SOURCE, cell, "exec"), scope)
    assert_squares(scope["kernel"])
    assert cell in scope["kernel"].compile(*TYPES).ptx
