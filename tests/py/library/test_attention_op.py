"""`attncc.attention` under PyTorch: the op, the compiler, autocast, autograd, streams, graphs and memory."""

import pytest
import torch
from support.attention import assert_attention, evaluated, integers, noted, qkv, references
from support.common import randn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import attncc


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def whole_graph(function, device, **options):
    """Inductor needs a C++ compiler on the CPU, and has nothing to add to a graph of one op."""
    return torch.compile(function, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor", **options)


def mods(owner, slopes):
    return dict(
        score_mod=lambda score, b, h, i, j: score + slopes[h] * torch.abs(i - j).float() * -0.01,
        mask_mod=lambda b, h, i, j: (owner[i] == owner[j]) & ~(j - i > 20),
    )


def captured(length, size, device):
    return torch.arange(length, device=device) // size, randn(2, device=device, seed=size).float().abs()


def with_mods(q, k, v, owner, slopes):
    return attncc.attention(q, k, v, return_lse=True, **mods(owner, slopes))


def test_the_op_is_printed_on_one_line():
    """Inductor prints it in a comment above each GPU kernel that computes one of its inputs."""
    graph = make_fx(with_mods, tracing_mode="fake")(*qkv(160), *captured(160, 50, "cpu")).graph
    (node,) = graph.find_nodes(op="call_function", target=torch.ops.attncc.attention.default)
    assert "new_score" in node.format_node()
    assert len(node.format_node().splitlines()) == 1


def test_one_graph_serves_new_lengths_and_new_captured_values(device):
    compiled = whole_graph(with_mods, device, dynamic=True)
    for call, (length, size) in enumerate([(160, 50), (320, 200)]):
        inputs, extra = qkv(length, device=device), captured(length, size, device)
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            assert_attention(compiled(*inputs, *extra), references(*inputs, **mods(*extra)))


def test_live_tiles_packing_and_decoding_in_one_graph(device):
    def model(q, k, v, owner, slopes, offsets):
        options = mods(owner, slopes)
        tiles = attncc.live_tiles(options.pop("mask_mod"), 1, 2, 160, 160, q.device)
        q = attncc.attention(q, k, v, mask_mod=tiles, **options)
        packed = attncc.packed_attention(*[x[0].transpose(0, 1) for x in (q, k, v)], offsets, causal=True)
        return packed, attncc.attention(q[:, :, -1:], k, v, causal=True)

    inputs = *qkv(160, device=device), *captured(160, 50, device), integers(0, 60, 160, device=device)
    assert all(map(torch.equal, whole_graph(model, device)(*inputs), model(*inputs)))


def updating(score, b, h, i, j):
    keep = alias = i - j + h > score
    keep &= j > 2
    total = score + 1
    total *= 2
    total -= i
    return torch.where(alias, total, i)


SPELLINGS = {
    "builtins": lambda score, b, h, i, j: abs(abs(i - j) - 5) * sum([score, -score, +score]) + abs(TABLE)[abs(j)],
    "reflected": lambda score, b, h, i, j: 1 - score + 7 // (i + 1) + 7 % (j + 1) + 2**score + TABLE[0] * score,
    "types": lambda score, b, h, i, j: i.to(score.dtype) + j.type_as(score) + (~(i > j)).to(score.device),
    "in place": updating,
}
TABLE = randn(32).float()


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_mod_means_the_same_when_it_is_compiled(name):
    eager, expected = evaluated(SPELLINGS[name], "cpu")
    torch.testing.assert_close(eager, expected.float())
    compiled = torch.compile(noted, fullgraph=True, backend="eager")
    assert torch.equal(evaluated(SPELLINGS[name], "cpu", note=compiled)[0], eager)


def test_an_op_that_the_compiler_hides_is_not_taken_for_a_captured_tensor():
    compiled = whole_graph(lambda q: attncc.attention(q, q, q, score_mod=lambda score, *_: score.data), "cpu")
    with pytest.raises(RuntimeError, match=r"ModError: torch.compile hides `\w+` in this mod"):
        compiled(qkv(100)[0])


def test_a_random_number_is_refused_when_it_is_compiled():
    compiled = whole_graph(lambda q: attncc.attention(q, q, q, score_mod=lambda s, *_: s + torch.randn(())), "cpu")
    with pytest.raises(RuntimeError, match="draws random numbers"):
        compiled(qkv(100)[0])


def test_export(device):
    class Model(torch.nn.Module):
        def forward(self, *inputs):
            return with_mods(*inputs)

    inputs = *qkv(160, device=device), *captured(160, 50, device)
    exported = torch.export.export(Model(), inputs)
    assert torch.ops.attncc.attention.default in [node.target for node in exported.graph.nodes]
    assert all(map(torch.equal, exported.module()(*inputs), with_mods(*inputs)))


@pytest.mark.parametrize("compiled", [False, True])
def test_autocast(compiled, device):
    def model(q, k, v):
        with torch.autocast(device, torch.bfloat16):
            return attncc.attention(q, k, v, causal=True)

    q, k, v = qkv(100, device=device)
    out = (whole_graph(model, device) if compiled else model)(q.float(), k.float(), v)
    assert out.dtype == torch.bfloat16
    assert torch.equal(out, attncc.attention(q, k, v, causal=True))


@pytest.mark.parametrize("checkpointed", [False, True])
def test_compiled_gradients_are_the_eager_ones(checkpointed, device):
    def loss(*inputs):
        out, lse = checkpoint(with_mods, *inputs, use_reentrant=False) if checkpointed else with_mods(*inputs)
        return out.float().square().sum() + lse.sum()

    (owner, slopes), inputs = captured(160, 50, device), qkv(160, device=device)
    leaves = [x.requires_grad_() for x in (*inputs, slopes)]
    expected = torch.autograd.grad(loss(*inputs, owner, slopes), leaves)
    actual = torch.autograd.grad(whole_graph(loss, device, dynamic=not checkpointed)(*inputs, owner, slopes), leaves)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert all(x.any() for x in actual)


def test_eager_training_goes_past_the_dispatcher_unless_a_mode_watches():
    leaves = [x.requires_grad_() for x in qkv(100)]

    def ops_called():
        with torch.profiler.profile() as profile:
            gradients = torch.autograd.grad(attncc.attention(*leaves, causal=True).sum(), leaves)
        return {event.name for event in profile.events() if event.name.startswith("attncc::")}, gradients

    with FlopCounterMode(display=False):
        watched, expected = ops_called()
    plain, actual = ops_called()
    assert (plain, watched) == (set(), {"attncc::attention", "attncc::attention_backward"})
    assert all(map(torch.equal, actual, expected))


def test_a_forward_gradient_raises():
    q, k, v = qkv(100)
    with forward_ad.dual_level(), pytest.raises(attncc.GradientError):
        attncc.attention(forward_ad.make_dual(q, k), k, v)
    with pytest.raises(attncc.GradientError):
        torch.func.jvp(lambda q: attncc.attention(q, k, v), (q,), (k,))


def every_kernel(q, k, v, owner, slopes, offsets, lengths):
    packed = attncc.packed_attention(*[x[0].transpose(0, 1) for x in (q, k, v)], offsets, causal=True)
    decoded = attncc.attention(q[:, :, :1], k, v, causal=True, kv_lengths=lengths, splits=4)
    return *with_mods(q, k, v, owner, slopes), packed, decoded


def gpu_inputs(size):
    q, k, v = (x.roll(size, 2) for x in qkv(16384, device="cuda"))
    return (
        q,
        k,
        v,
        *captured(16384, size, "cuda"),
        integers(0, size, 16384, device="cuda"),
        integers(size, device="cuda"),
    )


@pytest.mark.gpu
def test_a_cuda_graph_replays_on_new_data():
    """A host sync would fail the capture. There are more programs than SMs, so a stale tile counter would show."""
    static, graph = gpu_inputs(1000), torch.cuda.CUDAGraph()
    every_kernel(*static)
    with torch.cuda.graph(graph):
        outputs = every_kernel(*static)
    for size in (300, 5000):
        inputs = gpu_inputs(size)
        for old, new in zip(static, inputs, strict=True):
            old.copy_(new)
        for output in outputs:
            output.fill_(torch.nan)
        graph.replay()
        assert all(map(torch.equal, outputs, every_kernel(*inputs)))


@pytest.mark.gpu
def test_a_graph_refuses_a_cpu_scalar_unless_the_mod_makes_it():
    inputs, gain = qkv(100, device="cuda"), torch.tensor(2.0)

    def attend(factor):
        return attncc.attention(*inputs, score_mod=lambda score, *_: score * factor())

    expected = attend(lambda: gain)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attend(lambda: torch.tensor(2.0))
        with pytest.raises(attncc.LaunchError, match="cannot read a CPU tensor"):
            attend(lambda: gain)
    graph.replay()
    assert torch.equal(out, expected)


@pytest.mark.gpu
def test_torch_compile_with_cuda_graphs():
    compiled = torch.compile(every_kernel, fullgraph=True, mode="reduce-overhead")
    for size in (300, 5000, 700, 900):
        inputs = gpu_inputs(size)
        outputs = [x.clone() for x in compiled(*inputs)]
        assert all(map(torch.equal, outputs, every_kernel(*inputs)))


@pytest.mark.gpu
def test_side_streams_follow_their_own_work():
    inputs = [gpu_inputs(size) for size in (3000, 5000)]
    expected, outputs = [every_kernel(*x) for x in inputs], []
    torch.cuda.synchronize()
    for stream, (q, *others) in zip([torch.cuda.Stream(), torch.cuda.Stream()], inputs, strict=True):
        with torch.cuda.stream(stream):
            late = torch.full_like(q, torch.nan)
            torch.cuda._sleep(20_000_000)
            outputs.append([every_kernel(late.copy_(q), *others) for _ in range(4)])
    torch.cuda.synchronize()
    for runs, wanted in zip(outputs, expected, strict=True):
        assert all(all(map(torch.equal, run, wanted)) for run in runs)


@pytest.mark.gpu
def test_extra_memory_is_linear_in_the_length():
    """A token has 16 bytes of LSE and residue, and its share of a list of tiles, which has at most 256 entries."""
    for length in (2**13, 2**17):
        inputs = *qkv(length, device="cuda"), *captured(length, 1000, "cuda")
        with_mods(*inputs)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        out, _ = with_mods(*inputs)
        assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - out.nbytes < 25 * length
