"""Every wait, arrive, commit and fence is needed, and the simulator notices when one is missing."""

import pytest
import triton.language as tl
from support.common import box, imported, nans, problem, randn, slow_unless

import attncc
from attncc import DeadlockError, RaceError, Schedule
from attncc.dialects import hw, pipe, tmem
from attncc.dialects.control import replace
from attncc.dialects.syntax import source_line
from attncc.driver.lowering import Options, lower, paused_collector
from attncc.simulator.machine import simulate
from attncc.simulator.settings import Settings
from attncc.target import SM90, SM100

SYNCHRONISATION = hw.WaitOp | hw.ArriveOp | hw.FenceOp | hw.MmaWaitOp | hw.CopyOutWaitOp | hw.TurnOp
SYNCHRONISATION |= tmem.CommitOp | tmem.FenceOp


def check(source, grid, args, constants, options, is_site=lambda op: isinstance(op, SYNCHRONISATION)):
    def sites(kernel):
        return list(filter(is_site, kernel.walk()))

    module, call = imported(source, args, constants)
    kernel, grid = lower(module, options).kernel, call.grid(grid)
    simulate(kernel, call.args, grid, Settings(sms=1))

    unnoticed = []
    for index, site in enumerate(sites(kernel)):
        with paused_collector():
            mutant = kernel.clone()
            victim = sites(mutant)[index]
            replace(victim, tuple(victim.operands) if victim.results else ())
            try:
                simulate(mutant, call.args, grid, Settings(sms=1, seed=index))
                unnoticed.append(f"{index}: {site.name} of {pipe.role_around(site).kind.data} at {source_line(site)}")
            except (RaceError, DeadlockError):
                pass
    assert len(sites(kernel)) > 30
    assert not unnoticed, "\n".join(unnoticed)


@pytest.mark.parametrize("name", ["causal", "matmul", *slow_unless([], ["pointers", "top_k"])])
def test_removing_any_synchronisation_is_reported_on_sm90(name):
    made = problem(name, heads=2, length=384)
    check(made.kernel, made.grid, made.args, made.constants, Options(SM90, Schedule(stages=2)))


@attncc.jit(strict=True)
def lagging(Q, K, V, O, k_ptr, D: tl.constexpr, POINTERS: tl.constexpr):
    """Both programs of the first pair have no step, which takes paths that a causal kernel has and never takes."""
    start = tl.program_id(0) * 128
    q = Q.load([0, start, 0]).reshape(128, D)
    m, l, acc = tl.full([128], float("-inf"), tl.float32), tl.zeros([128], tl.float32), tl.zeros([128, D], tl.float32)
    for n in range(0, (tl.program_id(0) - 1) * D, D):
        if POINTERS:
            k = tl.load(k_ptr + (n + tl.arange(0, D))[:, None] * D + tl.arange(0, D)[None, :])
        else:
            k = K.load([0, n, 0]).reshape(D, D)
        s = tl.dot(q, k.T) * 64  # so that accumulators are rescaled
        m_new = tl.maximum(m, tl.max(s, 1))
        p, alpha = tl.exp(s - m_new[:, None]), tl.exp(m - m_new)
        l, m = l * alpha + tl.sum(p, 1), m_new
        acc = tl.dot(p.to(q.dtype), V.load([0, n, 0]).reshape(D, D), acc * alpha[:, None])
    O.store([0, start, 0], (acc / l[:, None]).to(q.dtype).reshape(1, 128, D))


@pytest.mark.parametrize(
    ("d", "pointers"),
    [(128, False), pytest.param(64, True, marks=pytest.mark.slow)],
    ids=["shared columns", "scores ahead"],
)
def test_removing_any_synchronisation_is_reported_on_sm100(d, pointers):
    """With one slot to a ring, and a pair that lacks its second program, no wait is implied by another."""
    q, k, v = (randn(1, 640, d, seed=seed) for seed in range(3))
    args = box(q, 128), box(k, d), box(v, d), box(nans(1, 640, d), 128), k
    check(lagging, (5, 2), args, dict(D=d, POINTERS=pointers), Options(SM100, Schedule(stages=1)))
