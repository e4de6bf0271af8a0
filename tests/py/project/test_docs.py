"""The manual's code runs, its excerpts are what the compiler prints, and its links lead somewhere."""

import re
import runpy
import shlex
import subprocess
import sys

import pytest
import torch
from support.common import ROOT, arch_of, define
from xdsl.parser import Parser

import attncc
from attncc.cli.main import main
from attncc.dialects import make_context
from attncc.passes.gradients import pipeline as gradients
from attncc.passes.pipeline import PASSES

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md")), ROOT / "tests" / "lit" / "README.md"]
SCRIPTS = {"README.md", "tutorial.md", "architecture.md", "extending.md", "bundles.md"}
"""Pages that have a test of their own. On others, only a block that starts with its imports stands alone."""


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run(source, device="cpu"):
    torch.manual_seed(0)
    return define(source.replace('"cuda"', repr(device)))


def test_the_readme(device):
    scope = run("\n".join(blocks(ROOT / "README.md")), device)
    assert scope["out"].shape == scope["q"].shape
    assert all(x.isfinite().all() and x.any() for x in (scope["out"], *(scope[name].grad for name in "qkv")))


def test_the_tutorial(device, capsys):
    """It checks its own results."""
    run("\n".join(blocks(DOCS / "tutorial.md")), device)
    assert set(blocks(DOCS / "tutorial.md", "text")[0].splitlines()) <= set(capsys.readouterr().out.splitlines())


def pattern(line):
    """Any name matches any value, and `...` any text."""
    return ".*".join(r"%[\w.]+".join(map(re.escape, re.split(r"%\w+", part))) for part in line.strip().split("..."))


@pytest.mark.parametrize("arch", ["sm90", pytest.param("sm100", marks=pytest.mark.slow)])
def test_the_architecture_shows_the_ir_of_its_kernel(arch):
    scope, excerpts = run(*blocks(DOCS / "architecture.md")), blocks(DOCS / "architecture.md", "mlir")
    stages = scope["small"].compile(*scope["arguments"], arch=arch).ir
    for first, *lines in (text.splitlines() for text in excerpts if ("on sm100" in text) == (arch == "sm100")):
        rest = iter(stages[re.match(r"// after ([\w-]+)", first)[1]].splitlines())
        for line in lines:
            assert any(re.match(pattern(line), actual.strip()) for actual in rest), f"{first}: {line}"


def test_the_pass_that_is_added_as_an_example_passes_its_lit_test(tmp_path):
    (source,), (test,) = blocks(DOCS / "extending.md"), blocks(DOCS / "extending.md", "mlir")
    (tmp_path / "example.py").write_text(source)
    module = Parser(make_context(), test).parse_module()
    runpy.run_path(str(tmp_path / "example.py"))["UseRsqrtPass"]().apply(make_context(), module)
    (tmp_path / "test.mlir").write_text(test)
    subprocess.run(
        [sys.executable, "-m", "filecheck", tmp_path / "test.mlir"], input=str(module), text=True, check=True
    )


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)


def test_the_bundle(device, checkout, capsys):
    (command,), (source,) = blocks(DOCS / "bundles.md", "sh"), blocks(DOCS / "bundles.md")
    assert main(shlex.split(command.replace("sm90", arch_of(device)))[1:]) == 0
    if device == "cuda":
        assert run(source, device)["lse"].isfinite().all()
    else:
        with pytest.raises(attncc.LaunchError, match="tensors are on the CPU"):  # which is checked last
            run(source)
    assert "length: int32, D=128" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("command", blocks(DOCS / "cli.md", "sh"))
def test_the_commands(command, checkout):
    subprocess.run(["bash", "-eo", "pipefail", "-c", f'PATH="{sys.prefix}/bin:$PATH"\n{command}'], check=True)


STANDALONE = [
    pytest.param(block, id=f"{page.stem}-{index}")
    for page in PAGES
    for index, block in enumerate(blocks(page))
    if page.name not in SCRIPTS and block.startswith("import torch")
]


@pytest.mark.parametrize("source", STANDALONE)
@pytest.mark.parametrize(
    "place", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_blocks_that_stand_alone(source, place):
    run(source, place)


def test_every_pass_and_every_public_name_is_described():
    assert set(re.findall(r"`(attn-[\w-]+)`", (DOCS / "architecture.md").read_text())) == {*PASSES, *gradients.PASSES}
    assert set(attncc.__all__) <= set(re.findall(r"`(?:attncc\.)?(\w+)", (DOCS / "api.md").read_text()))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        assert (target := page.parent / path if path else page).exists()
        assert not anchor or anchor in anchors(target)
    assert page.parent != DOCS or f"(docs/{page.name})" in PAGES[0].read_text()


def test_the_chart_shows_the_measured_speeds(tmp_path):
    chart = runpy.run_path(str(ROOT / "benchmarks" / "chart.py"))
    title, kernels = chart["speeds"](chart["RESULTS"])
    chart["draw"](title, kernels, tmp_path / "chart.svg")
    drawn, published = (
        re.findall(r">([^<]+)</text>", x.read_text()) for x in (tmp_path / "chart.svg", DOCS / "benchmarks.svg")
    )
    assert f"{kernels['causal']['attncc']:.0f}" in drawn
    assert drawn == published, "run benchmarks/chart.py"


def test_the_chart_of_models_shows_the_measured_ratios():
    chart = runpy.run_path(str(ROOT / "benchmarks" / "chart.py"))
    cases = chart["ratios"](chart["MODELS"])
    labels = [f"{case[way]:.2f}" for way in ("forward", "backward") for case in cases.values()]
    assert re.findall(r">(\d\.\d\d)</text>", (DOCS / "models.svg").read_text()) == labels, "run benchmarks/chart.py"
