"""A call's kernels compile side by side. The GPU is a mock that records launches, and the compiler is real."""

import threading

import pytest
import torch
from support.attention import qkv

import attncc
from attncc.driver import compiled, kernel
from attncc.library.kernels import attention, lists
from attncc.library.kernels.backward import companions, gradients
from attncc.library.planning import backward, forward, launch, tables
from attncc.library.planning.launch import Launch
from attncc.runtime import checks
from attncc.runtime.launcher import Launcher
from attncc.target import SM90

GPU = torch.device("cuda", 0)


@pytest.fixture
def events(monkeypatch, tmp_path):
    """("start", kernel) for each back end that gets a thread, and ("launch", kernel) for each launch, in order."""
    found, call, start = [], Launch.__call__, compiled.CompiledKernel.start

    def record_start(self):
        found.append(("start", self.name))
        return start(self)

    def forget_plans():
        for plans in (forward.plan_for, backward.plan_for, tables.renewal_for):
            plans.cache_clear()

    monkeypatch.setenv("ATTNCC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Launch, "__call__", lambda self, _, *args, **kwargs: call(self, GPU, *args, **kwargs))
    monkeypatch.setattr(launch, "_by_class", {})
    monkeypatch.setattr(checks, "common_device", lambda *_: GPU)
    monkeypatch.setattr(kernel, "target_for", lambda _: SM90)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(Launcher, "__call__", lambda self, *_: found.append(("launch", self.binary.name)))
    monkeypatch.setattr(compiled.CompiledKernel, "start", record_start)
    for module in (attention, lists, companions, gradients):
        for function in vars(module).values():
            if isinstance(function, attncc.Kernel):
                for table in ("_variants", "_started", "_warm"):
                    monkeypatch.setattr(function, table, {})
    forget_plans()
    yield found
    forget_plans()


def inputs(requires_grad):
    return [x.requires_grad_(requires_grad) for x in qkv(128, dim=16, heads=1, kv_heads=1)]


def test_a_training_step_starts_every_kernel_before_it_launches_any(events, monkeypatch):
    threads, run_job = [], compiled.in_background

    def noting_thread(job):
        return run_job(lambda: threads.append(threading.current_thread()) or job())

    monkeypatch.setattr(compiled, "in_background", noting_thread)
    names = ["prefill", "prepare", "by_keys", "convert"]
    attncc.attention(*inputs(True)).sum().backward()
    assert events == [("start", name) for name in names] + [("launch", name) for name in names]
    assert len(set(threads) - {threading.current_thread()}) == len(names)

    events.clear()
    attncc.attention(*inputs(True)).sum().backward()
    assert events == [("launch", name) for name in names]


def test_inference_compiles_no_backward_kernel(events):
    attncc.attention(*inputs(False))
    assert events == [("start", "prefill"), ("launch", "prefill")]


def test_a_mod_with_no_derivative_is_refused_only_in_the_backward_pass(events):
    class Unchanged(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x + 0)
        backward = staticmethod(lambda ctx, upstream: upstream)

    out = attncc.attention(*inputs(True), score_mod=lambda score, *_: Unchanged.apply(score))
    assert events == [("start", "prefill"), ("launch", "prefill")]
    with pytest.raises(attncc.AttnccError, match="custom"):
        out.sum().backward()


@pytest.mark.parametrize("capturing", [False, True])
def test_a_search_is_rehearsed_unless_a_graph_is_being_captured(events, monkeypatch, capturing):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing)
    keep = torch.ones(128, dtype=torch.bool)
    attncc.live_tiles(lambda b, h, i, j: keep[j], 1, 1, 128, 128, "cpu")
    expected = ["start", "launch", "start", "launch"] if capturing else ["start", "start", "launch", "launch"]
    assert [kind for kind, _ in events] == expected


def test_the_lists_of_a_rehearsed_search_are_not_kept(events):
    keep = [torch.ones(128, dtype=torch.int32)]
    tiles = attncc.live_tiles(lambda b, h, i, j: keep[0][j] > 0, 1, 1, 128, 128, "cpu")
    keep[0] = torch.ones(128, dtype=torch.uint8)  # the search is compiled anew, so the call is rehearsed
    events.clear()
    attncc.attention(*inputs(False), mask_mod=tiles)
    assert events.index(("start", "prefill")) < events.index(("launch", "find_live_tiles"))
    assert [name for kind, name in events if kind == "launch"] == ["digest_tensors", "find_live_tiles", "prefill"]


def test_a_failure_on_another_thread_reaches_the_caller(events, monkeypatch):
    def refuse(*_):
        raise RuntimeError("ptxas is out of memory")

    monkeypatch.setattr("attncc.emitter.backend.run_ptxas", refuse)
    with pytest.raises(attncc.UnsupportedError, match="ptxas is out of memory"):
        attncc.attention(*inputs(False))
    assert events == [("start", "prefill")]
