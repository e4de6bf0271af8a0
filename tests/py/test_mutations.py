"""Every wait, arrive, commit and fence is needed, and the simulator notices when one is missing."""

import pytest
from support import imported, problem

from attncc import DeadlockError, RaceError, Schedule
from attncc.dialects import hw, tmem
from attncc.dialects.control import replace
from attncc.dialects.syntax import source_line
from attncc.lowering import Options, lower
from attncc.simulator.machine import simulate
from attncc.simulator.settings import Settings
from attncc.target import TARGETS

SYNCHRONISATION = hw.WaitOp | hw.ArriveOp | hw.FenceOp | hw.MmaWaitOp | hw.CopyOutWaitOp | hw.TurnOp
SYNCHRONISATION |= tmem.CommitOp | tmem.FenceOp


def sites(kernel):
    return [op for op in kernel.walk() if isinstance(op, SYNCHRONISATION)]


@pytest.mark.parametrize("arch", TARGETS)
@pytest.mark.parametrize("name", ["causal", "matmul", "pointers"])
def test_removing_any_synchronisation_is_reported(name, arch):
    made = problem(name, heads=2, length=512 if arch == "sm100" else 384)
    if name != "matmul":
        made.inputs["q"] *= 64  # so that accumulators are rescaled
    module, call = imported(made.kernel, made.args, made.constants)
    kernel, grid = lower(module, Options(TARGETS[arch], Schedule(stages=2))).kernel, call.grid(made.grid)
    simulate(kernel, call.args, grid, Settings(sms=1))

    unnoticed = []
    for index, site in enumerate(sites(kernel)):
        mutant = kernel.clone()
        victim = sites(mutant)[index]
        replace(victim, tuple(victim.operands) if victim.results else ())
        try:
            simulate(mutant, call.args, grid, Settings(sms=1, seed=index))
            unnoticed.append(f"{index}: {site.name} at {source_line(site)}")
        except (RaceError, DeadlockError):
            pass
    assert len(sites(kernel)) > 30
    assert not unnoticed
