"""What the library's kernels compile to, and what a warm launch hands to the driver. None of this needs a GPU."""

import itertools
import re

import pytest
import torch
from support.attention import integers, qkv
from support.common import remarks, slow_unless

import attncc
from attncc.frontend.trace import flattened
from attncc.library.kernels.backward import gradients
from attncc.library.planning.launch import Launch
from attncc.runtime import cuda
from attncc.target import SM90
from codegen.test_codegen import compiled as compiled_example
from codegen.test_codegen import instructions, main_loops

Q, K, V = qkv(256, dim=128, heads=4, kv_heads=2)
OWNER, OFFSETS, LENGTHS = torch.arange(256).int() // 100, integers(0, 9, 256, device="cpu"), integers(9, device="cpu")


def alibi(score, b, h, i, j):
    return score + torch.exp2(-8.0 * (h + 1) / 32) * (j - i)


CALLS = {
    "causal": lambda: attncc.attention(Q, K, V, causal=True),
    "documents": lambda: attncc.attention(Q, K, V, mask_mod=lambda b, h, i, j: (OWNER[i] == OWNER[j]) & (i >= j)),
    "decoding": lambda: attncc.attention(Q[:, :, :1], K, V, kv_lengths=LENGTHS, splits=2),
    "packed": lambda: attncc.packed_attention(*(x[0].transpose(0, 1) for x in (Q, K, V)), OFFSETS, causal=True),
    "alibi": lambda: attncc.attention(Q, K, V, score_mod=alibi, mask_mod=lambda b, h, i, j: i >= j),
    "division": lambda: attncc.attention(Q, K, V, score_mod=lambda score, b, h, i, j: score + (j - i) / 300),
    "softcap": lambda: attncc.attention(Q, K, V, causal=True, softcap=50.0),
    "window": lambda: attncc.attention(Q, K, V, window=100),
    "fp8": lambda: attncc.attention(Q, K, V, causal=True, precision="fp8"),
    "paged": lambda: attncc.attention(Q[:, :, :1], K, V, page_table=integers([0, 0], device="cpu")),
}
QUICK = [("documents", "sm90"), ("causal", "sm100")]


def launches(call, arch, monkeypatch):
    """The call's kernels, each with its arguments and grid. They are compiled, and not run."""
    found = []

    def compile_only(launch, device, *args):
        leaves = list(flattened((*args, *launch.fixed)))
        assert all(a is b for a, b in zip(launch.arguments(args), leaves, strict=True))
        found.append((launch.kernel.compile(*args, *launch.fixed, arch=arch), leaves, launch.grid))

    monkeypatch.setattr(Launch, "__call__", compile_only)
    call()
    return found


def assert_parameters_match_the_ptx(kernel, leaves, grid):
    declared = re.search(r"\.entry \w+\((.*?)\)", kernel.ptx, re.DOTALL)[1]
    sizes = [int(bits) // 8 * int(count or 1) for bits, count in re.findall(r"\.[bfus](\d+) [^,\[]*\[?(\d*)", declared)]
    expected = []
    for parameter in kernel.launcher.binary.parameters:
        rank = len(parameter.tensor_map.box) if parameter.tensor_map else 0
        expected += [128, *[4] * rank, *[8] * rank] if rank else [4 if parameter.kind.endswith("32") else 8]
    assert sizes == [*expected, 8, 8]
    parameters = kernel.launcher.parameters
    parameters.write(parameters.evaluate(leaves, grid, torch.zeros(1)))


@pytest.mark.parametrize(("name", "arch"), slow_unless(QUICK, itertools.product(CALLS, ("sm90", "sm100"))))
def test_every_kernel_keeps_its_schedule_and_can_be_launched(name, arch, monkeypatch):
    monkeypatch.setattr(cuda, "encode_tensor_map", lambda *_: bytes(128))
    found = launches(CALLS[name], arch, monkeypatch)
    for launch in found:
        assert_parameters_match_the_ptx(*launch)
    (kernel,) = (kernel for kernel, _, _ in found if kernel.report.specialised)
    assert "the mask is applied only to tiles that it may cut" in remarks(kernel)
    assert "pointers are used" not in remarks(kernel)
    assert kernel.report.schedule == "default"
    if arch == "sm90":
        assert "runs under the next step's vector work" in remarks(kernel)
        assert f"rescaling is {'eager' if name == 'fp8' else 'optimistic'}" in remarks(kernel)
        assert not kernel.report.serialised
        assert (loops := main_loops(kernel.sass))
        assert not re.search(r"\b(STL|LDL)", "\n".join(loops))


@pytest.mark.parametrize(
    ("dim", "options"),
    [(128, dict(window=100)), *(pytest.param(dim, dict(causal=True), marks=pytest.mark.slow) for dim in (64, 96, 128))],
    ids=str,
)
def test_a_backward_step_does_not_spill(dim, options, monkeypatch):
    x = Q[..., :dim].clone().requires_grad_()
    found = launches(lambda: attncc.attention(x, x, x, **options).sum().backward(), "sm90", monkeypatch)
    _, by_keys = (kernel for kernel, _, _ in found if kernel.report.specialised)
    assert (loops := main_loops(by_keys.sass))
    assert not re.search(r"\b(STL|LDL)", "\n".join(loops))


@pytest.mark.parametrize("options", [{}, pytest.param({"softcap": 50.0}, marks=pytest.mark.slow)], ids=str)
def test_a_backward_pass_over_grouped_heads_keeps_its_schedule(options, monkeypatch):
    """Its sums are live in the peeled first step too, which is the tightest place for registers."""
    schedules = []

    def lower_only(launch, device, *args):
        if launch.kernel is gradients.by_keys:
            call = launch.kernel.bind((*args, *launch.fixed), {})
            schedules.append(launch.kernel.prepare(call, SM90, {}, assemble=False).lowered.options.schedule)

    monkeypatch.setattr(Launch, "__call__", lower_only)
    attncc.attention(Q.clone().requires_grad_(), K, V, causal=True, **options).sum().backward()
    assert schedules == [attncc.Schedule()]


@pytest.mark.slow
@pytest.mark.parametrize("dims", [(64, 64), (96, 96), (128, 128), (192, 128), (256, 256)], ids=str)
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_a_backward_pass_compiles_at_the_first_try_to_its_whole_schedule(dims, packed, monkeypatch):
    """With grouped heads, and too many programs to split a tile of keys."""
    q, k, v = (x.requires_grad_() for x in qkv(4096, heads=32, kv_heads=16, dim=dims[0], value_dim=dims[1]))

    def train():
        if packed:
            tokens = (x[0].transpose(0, 1) for x in (q, k, v))
            attncc.packed_attention(*tokens, integers(0, 9, 4096, device="cpu"), causal=True).sum().backward()
        else:
            attncc.attention(q, k, v, causal=True).sum().backward()

    for kernel, _, _ in launches(train, "sm90", monkeypatch):
        if kernel.name.startswith("by_"):
            assert (kernel.report.schedule, kernel.report.serialised, kernel.options.reserve) == ("default", False, 0)
            assert "pointers are used" not in remarks(kernel)


@pytest.mark.slow
def test_a_capped_backward_pass_keeps_its_schedule(monkeypatch):
    x = Q.clone().requires_grad_()
    found = launches(lambda: attncc.attention(x, x, x, causal=True, softcap=50.0).sum().backward(), "sm90", monkeypatch)
    assert [kernel.report.schedule for kernel, _, _ in found if kernel.report.specialised] == ["default", "default"]


def usual_step(sass):
    """The instructions and the jumps of a step of the first main loop, if each forward jump is taken."""
    start = main_loops(sass)[0].splitlines()
    code = instructions(sass)
    first = next(i for i in range(len(code)) if [text for _, text in code[i : i + len(start)]] == start)
    count, jumps, resume, end = 0, 0, 0, code[first + len(start) - 1][0]
    for at, text in code[first : first + len(start)]:
        if at >= resume:
            count += 1
            if (target := re.search(r"BRA .*0x([0-9a-f]+)", text)) and at < int(target[1], 16) <= end:
                jumps, resume = jumps + 1, int(target[1], 16)
    return count, jumps


def test_a_causal_step_costs_no_more_jumps_than_the_examples(monkeypatch):
    """Queries and keys may differ in number, so the diagonal may cut a second tile, and the mask shares a branch."""
    ((kernel, _, _),) = launches(CALLS["causal"], "sm90", monkeypatch)
    (count, jumps), (example_count, example_jumps) = (
        usual_step(kernel.sass),
        usual_step(compiled_example("causal").sass),
    )
    assert jumps == example_jumps
    assert count <= 1.03 * example_count
