"""The training example follows eager attention."""

import pytest
import torch
from support.common import ROOT

from attncc.cli.problem import load_module

example = load_module(ROOT / "examples/training/train.py")


@pytest.mark.parametrize("steps", [pytest.param(20, marks=pytest.mark.slow), pytest.param(40, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("both", [False, True], ids=["plain", "compiled and checkpointed"])
def test_the_losses_follow_eager_attentions(steps, both):
    """From about step 60, even two runs on eager attention drift 5% apart on a GPU."""
    torch.compiler.reset()
    ours, eager = example.train("attncc", steps, both, both), example.train("eager", steps)
    assert ours[-1] < 0.7 * ours[0]
    assert ours == pytest.approx(eager, rel=0.005)


@pytest.mark.slow
def test_the_curves_are_plotted(tmp_path, capsys):
    example.main(["--steps", "2", "-o", str(tmp_path / "loss.svg")])
    assert "attncc" in (tmp_path / "loss.svg").read_text()
    assert "The losses differ by at most 0.00" in capsys.readouterr().out
