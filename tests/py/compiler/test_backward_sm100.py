"""Backward kernels on sm100: chains of matmuls in tensor memory, on one CTA and on a pair of them."""

import re

import pytest
import torch
from library.test_gradients import alibi, assert_as_good_as_eager, check, packed
from support.attention import qkv
from support.common import assert_close, imported, remarks, slow_unless, where_changed

import attncc
from attncc import Schedule
from attncc.dialects import cluster, hw, pipe
from attncc.driver.lowering import Options, run_pipeline
from attncc.library.kernels.backward import gradients as kernels
from attncc.simulator.machine import simulate
from attncc.simulator.settings import Settings
from attncc.target import SM100
from compiler.test_backward_kernels import softmax_problem, transposed, upright
from compiler.test_mutations import check as check_mutations

slow = pytest.mark.slow
CHAINED, CLUSTERED = "the matmuls of a step make 2 chain(s)", "share their matmuls, and halve their additions"


def assert_gradients(outputs, expected):
    for actual, exact in zip(outputs, expected, strict=True):
        assert_close(actual, exact, torch.bfloat16)


@pytest.mark.parametrize("ctas", [1, 2])
@pytest.mark.parametrize(("d", "seeds"), [(128, 3), pytest.param(64, 12, marks=slow)])
def test_gradients_are_right_in_many_orders(d, seeds, ctas):
    """An odd number of tiles leaves a CTA with no program of its own."""
    for seed in range(seeds):
        grid, args, constants, outputs, expected = softmax_problem(d, 128, "cpu", length=128 * (1 + seed % 4))
        with attncc.simulation(arch="sm100", sms=2 + seed % 3, seed=seed):
            said = remarks(transposed[grid](*args, **constants, schedule=Schedule(ctas=ctas)))
        assert_gradients(outputs, expected)
        assert CHAINED in said
        assert (CLUSTERED in said) == (ctas == 2)


@pytest.mark.parametrize("ctas", [pytest.param(1, marks=slow), 2])
def test_values_are_right_after_every_pass(ctas):
    grid, args, constants, outputs, expected = softmax_problem(128, 128, "cpu")
    module, call = imported(transposed, args, constants)

    @where_changed
    def check_stage(kernel):
        outputs[0].zero_()
        for output in outputs[1:]:
            output.fill_(torch.nan)
        simulate(kernel, call.args, call.grid(grid), Settings())
        assert_gradients(outputs, expected)

    run_pipeline(module, Options(SM100, Schedule(ctas=ctas)), check_stage)


@slow
@pytest.mark.parametrize(("kernel", "d"), [(transposed, 128), (upright, 64)], ids=["64 queries", "dQ by pointers"])
def test_a_kernel_that_two_ctas_cannot_share_says_why(kernel, d):
    grid, args, constants, outputs, expected = softmax_problem(d, 64, "cpu")
    with attncc.simulation(arch="sm100"):
        said = remarks(kernel[grid](*args, **constants, schedule=Schedule(ctas=2)))
    assert_gradients(outputs, expected)
    assert re.search("declined: .*CTA", said)


def waits_for_data(op):
    """Other sites may be spare: a fence follows a fence, and a pair's only program releases its slots to nobody.

    Either of the last waits for dK and dV implies the other.
    """
    if not isinstance(op, hw.WaitOp) or "full" not in op.barriers.name_hint:
        return isinstance(op, cluster.FenceOp)
    return not (isinstance(role := op.parent_op(), pipe.RoleOp) and role.kind.data == "correction")


@slow
@pytest.mark.parametrize("ctas", [1, 2])
def test_removing_any_wait_for_data_is_reported(ctas):
    grid, args, constants, _, _ = softmax_problem(128, 128, "cpu", length=640)
    check_mutations(transposed, grid, args, constants, Options(SM100, Schedule(stages=1, ctas=ctas)), waits_for_data)


@pytest.fixture
def pairs(monkeypatch):
    """Opts the library in. Returns whether its latest backward kernel runs on pairs."""
    monkeypatch.setenv("ATTNCC_BACKWARD_CTAS", "2")
    with attncc.simulation(arch="sm100", sms=4):
        yield lambda: CLUSTERED in remarks([*kernels.by_keys._variants.values()][-1][0])


BANDS = {"causal": dict(causal=True), "window": dict(window=150, score_mod=alibi)}


@pytest.mark.parametrize("band", slow_unless(["causal"], BANDS))
def test_the_library_on_pairs(band, pairs):
    check(qkv(400, 600, dim=128, kv_heads=1), lambda: BANDS[band])
    assert pairs()


@slow
@pytest.mark.parametrize("kv_heads", [1, 2])
@pytest.mark.parametrize("dim", [64, 128])
def test_pairs_stay_where_single_ctas_would_split_their_keys(kv_heads, dim, pairs):
    with attncc.simulation(arch="sm100", sms=132):
        check(qkv(1100, dim=dim, kv_heads=kv_heads), lambda: dict(causal=True))
    assert pairs()


@slow
def test_a_packed_batch_keeps_to_single_ctas(pairs):
    """Neighbouring programs may belong to different sequences."""
    assert_as_good_as_eager(*packed((130, 0, 200), (130, 9, 200), "cpu", causal=True))
    assert not pairs()


def test_a_wrong_number_of_ctas_is_refused(monkeypatch):
    monkeypatch.setenv("ATTNCC_BACKWARD_CTAS", "4")
    q, k, v = qkv(100)
    with pytest.raises(attncc.LaunchError, match="ATTNCC_BACKWARD_CTAS must be 1 or 2, not '4'"):
        attncc.attention(q.requires_grad_(), k, v, causal=True).sum().backward()
