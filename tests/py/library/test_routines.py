"""A warm call replays what an earlier one allocated and launched.

Without a GPU, the driver is a mock that notes the parameters of each launch.
"""

import concurrent.futures
import ctypes
import struct

import pytest
import torch
from support.attention import integers, poisoned, qkv
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import attncc
from attncc.driver import kernel
from attncc.library.kernels import attention, lists, sequences, splits
from attncc.library.kernels.backward import companions, gradients
from attncc.library.planning import backward, forward, launch, routine, stacks
from attncc.library.planning.launch import Launch
from attncc.runtime import checks, cuda, launcher
from attncc.target import SM90

GPU = torch.device("cuda", 0)


def forget_plans():
    for plans in (forward.plan_for, stacks._merge, backward.plan_for):
        plans.cache_clear()


@pytest.fixture
def replays(monkeypatch):
    """Grows by one with each replay."""
    found, replay = [], routine.Recording.replay
    monkeypatch.setattr(routine.Recording, "replay", lambda *args: found.append(None) or replay(*args))
    forget_plans()
    yield found
    forget_plans()


@pytest.fixture
def launches(monkeypatch, replays):
    """The name of each kernel that is launched on CPU tensors, with its parameters as 64-bit words."""
    found, call, queue = [], Launch.__call__, torch.zeros(1)

    class Function:
        def __init__(self, cubin, binary):
            self.name = binary.name

        def launch(self, grid, stream, parameters):
            found.append((self.name, grid, list(memoryview(buffers[parameters].raw).cast("Q"))))

    def create(self, *args, usual=launcher.Launcher.__init__):
        usual(self, *args)
        buffers[self.parameters.address] = self.parameters.buffer

    def move(maps, addresses):
        for tensor_map, index in maps:
            ctypes.c_uint64.from_address(tensor_map.getPtr()).value = addresses[index]

    buffers = {}
    monkeypatch.setattr(Launch, "__call__", lambda self, _, *args: call(self, GPU, *args))
    monkeypatch.setattr(checks, "common_device", lambda *_: GPU)
    monkeypatch.setattr(kernel, "target_for", lambda _: SM90)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    monkeypatch.setattr(cuda, "device", lambda _: cuda.Device("a GPU", 90, 132, 0))
    monkeypatch.setattr(cuda.Device, "is_current", lambda _: True)
    monkeypatch.setattr(cuda, "Function", Function)
    monkeypatch.setattr(cuda, "encode_tensor_map", lambda _, address, *rest: struct.pack("Q120x", address))
    monkeypatch.setattr(cuda, "move_tensor_maps", move)
    monkeypatch.setattr(launcher, "_queue", lambda *_: queue)
    monkeypatch.setattr(launcher.Launcher, "__init__", create)
    monkeypatch.setattr(launch, "_by_class", {})
    for module in (attention, lists, sequences, splits, companions, gradients):
        for function in vars(module).values():
            if isinstance(function, attncc.Kernel):  # or a mock would stay in its launcher
                for table in ("_variants", "_started", "_warm"):
                    monkeypatch.setattr(function, table, {})
    return found


def decode(inputs, **options):
    return attncc.attention(*inputs, splits=2, **options)


def warmed(call):
    """The first call may compile, and the next one is recorded."""
    for _ in range(2):
        call()


def test_a_replay_differs_from_its_recording_only_in_addresses(launches, replays):
    old, new = qkv(1, 300), qkv(1, 300)
    decode(old)
    launches.clear()
    results = [decode(old), decode(new)]
    assert len(replays) == 1
    assert [x[:2] for x in launches[:2]] == [x[:2] for x in launches[2:]]
    words = [word for _, _, parameters in launches for word in parameters]
    pairs = zip(words[: len(words) // 2], words[len(words) // 2 :], strict=True)
    moved = {before: after for before, after in pairs if before != after}
    assert len(moved) <= 9  # q, k and v, and the three outputs of each kernel
    for before, after in (*zip(old, new, strict=True), results):
        assert moved[before.data_ptr()] == after.data_ptr()
    assert results[0].stride() == results[1].stride()
    (_, _, written), (_, _, read) = launches[2:]
    assert written[1:4] == read[:3]  # the splits' outputs, LSEs and residues
    assert sorted(read[:3]) == read[:3]
    assert read[1] - read[0] >= 2 * results[0].numel() * 4


def test_a_tensor_that_was_given_twice_must_be_so_again(launches, replays):
    q, k, v = qkv(1, 300)
    warmed(lambda: decode((q, k, k)))
    decode((q, v, v))
    assert len(replays) == 1
    assert k.data_ptr() not in launches[-2][2]
    decode((q, k, v))
    assert len(replays) == 1
    assert {k.data_ptr(), v.data_ptr()} <= set(launches[-2][2])


def test_other_numbers_are_not_replayed(launches, replays):
    inputs = qkv(1, 300)
    warmed(lambda: decode(inputs, score_mod=lambda score, *_: score + 0.0))
    for number, count in ((0.0, 1), (-0.0, 1), (-0.0, 2), (1.5, 2)):
        decode(inputs, score_mod=lambda score, *_, number=number: score + number)
        assert len(replays) == count


def test_blackwell_encodes_its_tensor_maps_for_each_address(launches, replays, monkeypatch):
    monkeypatch.setattr(cuda, "device", lambda _: cuda.Device("a GPU", 100, 148, 0))
    for _ in range(3):
        decode(qkv(1, 300))
    assert not replays


def test_a_new_length_finds_its_kernels_without_binding(launches, monkeypatch):
    decode(qkv(1, 300))
    monkeypatch.delattr(attncc.Kernel, "bind")
    decode(qkv(1, 301))
    assert [name for name, _, _ in launches] == ["stacked", "merge_splits"] * 2
    assert 301 in launches[2][2]


@pytest.mark.parametrize("bad", [dict(scale="1"), dict(softcap=[1.0]), dict(deterministic=2), dict(sinks=1.0)], ids=str)
def test_a_warm_call_is_still_checked(bad, launches):
    inputs = qkv(1, 300)
    warmed(lambda: decode(inputs))
    with pytest.raises(attncc.LaunchError, match=next(iter(bad))):
        decode(inputs, **bad)


def test_a_warm_call_still_follows_autograd_autocast_and_alignment(launches, monkeypatch):
    q, k, v = qkv(1, 300)
    warmed(lambda: decode((q, k, v)))
    shifted = k.new_zeros(k.numel() + 1)[1:].view(k.shape)
    decode((q, shifted, v))
    assert shifted.data_ptr() not in launches[-2][2]
    with torch.autocast("cpu", torch.float16):
        assert decode((q, k, v)).dtype == torch.float16
    monkeypatch.setattr(Launch, "__call__", lambda *_: None)  # or the backward pass would be compiled
    assert decode((q.requires_grad_(), k, v)).grad_fn is not None


def test_a_checkpoint_may_record_a_call_and_then_replay_it(launches, replays, monkeypatch):
    leaves = [x.requires_grad_() for x in qkv(1, 300)]
    with torch.no_grad():
        decode(leaves)
    out = checkpoint(decode, leaves, use_reentrant=False)
    monkeypatch.setattr(Launch, "__call__", lambda *_: None)
    assert not replays
    out.sum().backward()
    assert replays


def cases(device):
    """For each, a function of q, k and v, and their sizes."""
    offsets, lengths = integers(0, 100, 300, device=device), integers(200, 300, device=device)
    owner = torch.arange(300, device=device) // 70

    def packed(*inputs):
        return attncc.packed_attention(*(x[0].transpose(0, 1) for x in inputs), offsets, causal=True)

    return {
        "causal": (lambda *x: attncc.attention(*x, causal=True), dict(q_len=300)),
        "split keys": (attncc.attention, dict(q_len=2048, kv_len=128, heads=4, kv_heads=1)),
        "decoding": (lambda *x: decode(x, kv_lengths=lengths), dict(q_len=1, kv_len=300, batch=2)),
        "searched": (
            lambda *x: attncc.attention(*x, mask_mod=lambda b, h, i, j: owner[i] == owner[j]),
            dict(q_len=300),
        ),
        "packed": (packed, dict(q_len=300)),
    }


@pytest.mark.parametrize("name", cases("cpu"))
def test_what_is_recorded_uses_no_op_that_a_replay_would_lose(name, monkeypatch):
    found = []

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            found.append(function.overloadpacket.__name__)
            return function(*args, **kwargs or {})

    def noting(self, run, given, numbers):
        with Noting():
            return run()

    monkeypatch.setattr(Launch, "__call__", lambda *_: None)
    monkeypatch.setattr(routine.Routine, "__call__", noting)
    monkeypatch.setattr(routine, "zeros", lambda like, shape, dtype: like.new_empty(shape, dtype=dtype))
    for on_host in ("running.forward.check_offsets", "planning.ranges._check_on_host"):  # a GPU has kernels for these
        monkeypatch.setattr(f"attncc.library.{on_host}", lambda *_: None)
    attend, sizes = cases("cpu")[name]
    with attncc.simulation(sms=132):
        attend(*(x.requires_grad_() for x in qkv(**sizes))).sum().backward()
    assert found
    assert all("empty" in op for op in found)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["causal", "split keys", "packed"])
def test_both_passes_replay_the_launches_that_they_recorded(name, launches, replays):
    attend, sizes = cases("cpu")[name]

    def without_addresses():
        launches.clear()
        leaves = [x.requires_grad_() for x in qkv(**sizes)]
        with attncc.simulation(sms=132):
            torch.autograd.grad(out := attend(*leaves), leaves, torch.ones_like(out))
        return [(kernel, grid, [min(word, 2**20) for word in words]) for kernel, grid, words in launches]

    without_addresses()
    recorded = without_addresses()
    replays.clear()
    assert without_addresses() == recorded
    assert len(replays) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("name", cases("cpu"))
def test_replays_give_what_a_new_plan_gives(name, replays):
    attend, sizes = cases("cuda")[name]

    def results(seed):
        leaves = [(x * seed).requires_grad_() for x in qkv(device="cuda", **sizes)]
        with torch.no_grad(), poisoned():
            alone = attend(*leaves)
        out = attend(*leaves)
        return alone, out.detach(), *torch.autograd.grad(out, leaves, out.detach())

    kept = [results(1), results(1)]
    replays.clear()
    kept.append(results(2))
    assert len(replays) == 3
    forget_plans()
    expected = results(2)
    assert all(map(torch.equal, kept[-1][:2], expected[:2]))
    for actual, gradient in zip(kept[-1][2:], expected[2:], strict=True):  # which are added up in no fixed order
        torch.testing.assert_close(actual, gradient, atol=2**-8 * gradient.abs().max().item(), rtol=2**-7)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["causal", "decoding"])
def test_replays_on_side_streams_in_new_threads_and_in_a_graph(name, replays):
    attend, sizes = cases("cuda")[name]
    sets = [[x * seed for x in qkv(device="cuda", **sizes)] for seed in (1, 2, 3, 4)]
    expected = [attend(*inputs) for inputs in sets]
    torch.cuda.synchronize()

    def on_own_stream(inputs):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            outputs = [attend(*inputs) for _ in range(100)]
        stream.synchronize()
        return outputs

    with concurrent.futures.ThreadPoolExecutor(len(sets)) as pool:
        for outputs, out in zip(pool.map(on_own_stream, sets), expected, strict=True):
            assert all(torch.equal(x, out) for x in outputs)

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = attend(*sets[0])
    for inputs, out in zip(sets[1:], expected[1:], strict=True):
        for target, source in zip(sets[0], inputs, strict=True):
            target.copy_(source)
        graph.replay()
        assert torch.equal(captured, out)
    assert len(replays) > 400
