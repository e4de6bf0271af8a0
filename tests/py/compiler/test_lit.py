"""Each file of the lit suite as a test, so that `pytest` alone runs everything."""

import subprocess
import sys
from pathlib import Path

import pytest

SUITE = Path(__file__).parents[2] / "lit"
LIT = Path(sys.executable).with_name("lit")


@pytest.mark.parametrize("name", sorted(path.relative_to(SUITE).as_posix() for path in SUITE.rglob("*.mlir")))
def test_lit(name: str, tmp_path: Path) -> None:
    command = [LIT, "--verbose", "--workers=1", f"--param=output={tmp_path}", SUITE / name]
    run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert run.returncode == 0, run.stdout
    if "UNSUPPORTED: " in run.stdout:
        pytest.skip("needs what its REQUIRES line names")
