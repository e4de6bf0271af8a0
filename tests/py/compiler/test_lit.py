"""Each file of the lit suite as a test, so that `pytest` alone runs everything."""

import io
import re
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import filecheck.main
import pytest

from attncc.cli import opt

SUITE = Path(__file__).parents[2] / "lit"
LIT = Path(sys.executable).with_name("lit")
TOOLS = {"attncc-opt": opt.main, "filecheck": filecheck.main.main}

IN_PROCESS = ("dialects/", "passes/")
"""Starting the tools would take most of these files' time. Their `RUN` lines need only `&&`, `|`, `< %t` and `> %t`."""


def run_with_lit(file, folder):
    command = [LIT, "--verbose", "--workers=1", f"--param=output={folder}", file]
    run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert run.returncode == 0, run.stdout
    if "UNSUPPORTED: " in run.stdout:
        pytest.skip("needs what its REQUIRES line names")


def output_of(command, given):
    """What a tool prints when it is given this text. It must succeed."""
    argv, stdin, stdout = shlex.split(command), io.TextIOWrapper(io.BytesIO(given.encode())), io.StringIO()
    with mock.patch.multiple(sys, argv=argv, stdin=stdin, stdout=stdout), pytest.raises(SystemExit) as ended:
        sys.exit(TOOLS[argv[0]]())
    assert ended.value.code == 0, f"{command}\n{stdout.getvalue()}"
    return stdout.getvalue()


def run_in_process(file):
    script = "\n".join(re.findall(r"RUN:(.*)", file.read_text())).replace("\\\n", "")
    assert "filecheck" in script
    saved = ""
    for pipeline in map(str.strip, re.split("\n|&&", script)):
        text = saved if pipeline.endswith("< %t") else ""
        for command in re.sub("[<>] %t$", "", pipeline).split("|"):
            text = output_of(command.replace("%s", shlex.quote(str(file))), text)
        saved = text if pipeline.endswith("> %t") else saved


@pytest.mark.parametrize("name", sorted(path.relative_to(SUITE).as_posix() for path in SUITE.rglob("*.mlir")))
def test_lit(name, tmp_path):
    if name.startswith(IN_PROCESS):
        run_in_process(SUITE / name)
    else:
        run_with_lit(SUITE / name, tmp_path)


def test_a_check_that_fails_is_noticed_in_process(tmp_path):
    (file := tmp_path / "wrong.mlir").write_text(
        "// RUN: attncc-opt %s | filecheck %s\n// CHECK: tile.dot\nbuiltin.module {}\n"
    )
    with pytest.raises(AssertionError, match="filecheck"):
        run_in_process(file)
