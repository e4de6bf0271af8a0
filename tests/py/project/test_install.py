"""Install as a stranger would, and use attncc away from the checkout with no compiler on the PATH."""

import site
import subprocess
import sys
import venv

import pytest
from support.common import ROOT

from project.test_docs import blocks

pytestmark = pytest.mark.slow


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_command_and_the_readme_work_when_installed(origin, tmp_path, monkeypatch):
    """The dependencies are borrowed from this environment, to spare their download. Only what is committed counts."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    home, requirement = tmp_path / "venv", f"git+{ROOT.as_uri()}"
    pip = sys.executable, "-m", "pip", "--quiet"
    if origin == "wheel":
        run("git", "clone", "--quiet", ROOT, tmp_path / "clone")
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, tmp_path / "clone")
        (requirement,) = tmp_path.glob("attncc-*.whl")
    venv.create(home)
    run(*pip, "--python", home / "bin" / "python", "install", "--no-deps", requirement)
    (packages,) = home.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))

    alone = dict(cwd=tmp_path, env={"PATH": str(home / "bin"), "HOME": str(tmp_path)})
    assert str(packages) in run("python", "-c", "import attncc.passes.pipeline as p; print(p.__file__)", **alone)
    (tmp_path / "causal.py").write_bytes((ROOT / "examples" / "causal.py").read_bytes())
    assert "wrote out/causal.bundle.json" in run("attncc", "compile", "causal.py", **alone)
    (tmp_path / "first.py").write_text(blocks(ROOT / "README.md")[0])
    run("python", "first.py", **alone)
    assert not (tmp_path / ".triton").exists()
