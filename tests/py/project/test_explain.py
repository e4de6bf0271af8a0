"""`attncc explain` says what to change: the dear lines, the roles that spill, and the loads that are waited for."""

import re
import textwrap

import pytest
import torch
import triton.language as tl
from support.common import problem, slow_unless
from triton.tools.tensor_descriptor import TensorDescriptor

import attncc
from attncc.cli.explain import Places, cycles_by_line, explanation
from attncc.cli.main import main
from attncc.dialects import pipe
from attncc.dialects.syntax import source_line
from attncc.driver.modelling import model
from attncc.emitter.flow import blocks_in_order, loops_of
from attncc.emitter.role_spills import spills_by_role
from attncc.passes.analysis.awaited_loads import awaited_loads
from attncc.simulator.timeline import TENSOR_CORES
from attncc.target import target_named

CHIPS = slow_unless(["sm90"], ["sm90", "sm100"])


def under(text, source):
    """The notes under each heading of the text that quotes this source."""
    return "".join(re.findall(rf"^\w+\.py:\d+: .*{re.escape(source)}.*\n((?:    .*\n?)+)", text, re.MULTILINE))


def section(text, start):
    return next(part for part in text.split("\n\n") if part.startswith(start))


def boxes(*rows):
    return [TensorDescriptor.from_tensor(torch.zeros(n, 64, dtype=torch.bfloat16), [128, 64]) for n in rows]


@pytest.mark.parametrize("arch", CHIPS)
def test_every_cycle_is_charged_to_a_line(arch):
    made = problem("sigmoid", heads=1, length=512)
    call = made.kernel.bind(made.args, made.constants)
    timeline = model(made.kernel.prepare(call, target_named(arch), {}, False), call.args, call.grid(made.grid))
    lines = {line.text: cycles for line, cycles in cycles_by_line(timeline, Places()).items()}
    consumers = [role for role in timeline.roles if role.startswith("consumer")]
    for column, lanes, activity in [
        ("tensor cores", [TENSOR_CORES], "matmul"),
        ("consumer computes", consumers, "vector"),
        ("consumer waits", consumers, "wait"),
    ]:
        whole = sum(timeline.share(lane, activity) for lane in lanes) / len(lanes) * timeline.cycles
        assert sum(cycles[column] for cycles in lines.values()) == pytest.approx(whole)
    assert ["tl.dot" in text for text, cycles in lines.items() if cycles["tensor cores"]] == [True, True]
    assert "sigmoid" in max(lines, key=lambda text: lines[text]["consumer computes"])


@attncc.jit(strict=True)
def gated(q_desc, k_desc, o_desc, gates, sums, first, length):
    """Its loop's pointer loads cannot be prefetched, since each may read what a step before has written."""
    rows, q = tl.arange(0, 128), q_desc.load([0, 0])
    acc = tl.zeros([128, 64], tl.float32) + tl.load(first)
    for key in range(0, length, 128):
        k = k_desc.load([key, 0])
        s = tl.dot(q, k.T) * tl.load(gates + key + rows)[None, :] + tl.load(gates + key // 128)
        s = tl.where(rows[:, None] >= key + rows, s, 0.0) + tl.where(key + rows[None, :] < length, s, 1.0)
        acc = tl.dot(s.to(k.dtype), k, acc) + tl.load(sums + rows[:, None] * 64 + tl.arange(0, 64))
        tl.store(sums + rows[:, None] * 64 + tl.arange(0, 64), acc)
        tl.store(gates + length + key, 1.0)
    o_desc.store([0, 0], acc.to(q.dtype))


@pytest.fixture(scope="module", params=CHIPS)
def explained(request):
    compiled = gated.compile(*boxes(128, 256, 128), *[torch.float32] * 3, 256, arch=request.param)
    return explanation(compiled, None, Places())


def test_tiles_vectors_and_scalars_that_are_not_prefetched_are_listed(explained):
    loads = section(explained, "loads in a loop that are not prefetched")
    vector, scalar = re.findall(r"column (\d+): (.*), waited for by consumer0", under(loads, "tl.load(gates"))
    assert (vector[1], scalar[1]) == ("128xf32", "one f32") and int(vector[0]) < int(scalar[0])
    assert "x64xf32, waited for by" in under(loads, "tl.load(sums")
    assert "it may read what the program has written" in under(loads, "tl.load(sums")
    assert "k_desc.load" not in loads and "tl.load(first)" not in loads


def test_two_masks_of_a_line_have_columns_and_rings_are_not_repeated(explained):
    columns = re.findall(r"columns? ([\d, ]+): attn-drop-full-masks", under(explained, "s = tl.where("))
    assert len({*", ".join(columns).split(", ")}) == 2
    assert under(explained, "k_desc.load") == "    attn-assign-roles: the producer prefetches this tile\n"
    assert "a ring of" not in explained and re.search(r"\nk +128x64xbf16 +\d", explained)


@attncc.jit(strict=True)
def scaled(q_desc, k_desc, o_desc, scales, pages, length):
    q, acc = q_desc.load([0, 0]), tl.zeros([128, 64], tl.float32)
    top, total = tl.full([128], float("-inf"), tl.float32), tl.zeros([128], tl.float32)
    for step in range(length):
        k = k_desc.load([tl.load(pages + step), 0])
        s = tl.dot(q, k.T) * tl.load(scales + step)
        new = tl.maximum(top, tl.max(s, 1))
        p, alpha = tl.exp(s - new[:, None]), tl.exp(top - new)
        acc, total, top = tl.dot(p.to(k.dtype), k, acc * alpha[:, None]), total * alpha + tl.sum(p, 1), new
    o_desc.store([0, 0], (acc / total[:, None]).to(q.dtype))


@pytest.mark.parametrize("arch", CHIPS)
def test_a_load_a_step_ahead_is_prefetched_and_an_index_that_the_producer_needs_is_not(arch):
    call = scaled.bind([*boxes(128, 256, 128), torch.ones(2), torch.zeros(2, dtype=torch.int32), 2], {})
    lowered = scaled.prepare(call, target_named(arch), {}, False).lowered
    is_ahead = "this scalar is loaded a step ahead" in [remark.text for remark in lowered.remarks]
    assert is_ahead == (arch == "sm100")  # on sm90 it passes under a matmul
    found = [(x.kind.data, source_line(op).text) for x in pipe.roles_of(lowered.kernel) for op in awaited_loads(x)]
    assert found and all(role == "producer" and "tl.load(pages" in line for role, line in found)


@attncc.jit(strict=True)
def crowded(q_desc, k_desc, o_desc, x, length, IN_LOOP: tl.constexpr):
    """Five tiles of 64 registers each are alive in the main loop, or else only in a later one."""
    at = tl.arange(0, 128)[:, None] * 128 + tl.arange(0, 128)
    q, acc = q_desc.load([0, 0]), tl.zeros([128, 128], tl.float32)
    a, b, c, d = acc, acc + 1, acc + 2, acc + 3
    for key in range(0, length, 128):
        acc = tl.dot(q, k_desc.load([key, 0]).T, acc)
        if IN_LOOP:
            a, b, c, d = a * acc + b, b * acc + c, c * acc + d, d * acc + a
    for _ in range(0 if IN_LOOP else length):
        a, b, c, d = a * acc + b, b * acc + c, c * acc + d, d * acc + a
    tl.store(x + at, a + b + c + d)


@pytest.mark.parametrize("arch", CHIPS)
@pytest.mark.parametrize("in_loop", slow_unless([True], [True, False]))
def test_spills_are_traced_to_their_roles_and_loops(in_loop, arch):
    compiled = crowded.compile(*boxes(128, 256, 128), torch.float32, 256, in_loop, arch=arch)
    found = spills_by_role(compiled.lowered.kernel, target_named(arch))
    assert sum(spills.stored_bytes for spills in found) == compiled.report.spilled_bytes > 0
    worst = max(found, key=lambda spills: spills.stored_bytes)
    assert worst.role.kind.data in ("consumer0", "consumer1", "correction")
    assert (worst.in_each_step > 16) == in_loop
    if arch == "sm90":
        assert {"consumer0", "consumer1"} <= {spills.role.kind.data for spills in found if spills.role}
    if in_loop:
        table = section(explanation(compiled, None, Places()), "spills  ")
        assert re.search(rf"\n{worst.role.kind.data} +{worst.stored_bytes}  {worst.in_each_step} in every step", table)


def test_the_loops_of_machine_code():
    wait, retry = "SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [R2], R3", "@!P0 BRA 0x10"
    code = ["NOP", wait, retry, "@P1 BRA 0x50", "STL [R1], R4", "LDL R4, [R1]", "@P2 BRA 0x10", "@P3 BRA 0x0", "EXIT"]
    order = blocks_in_order("".join(f"/*{16 * index:04x}*/ {text} ;\n" for index, text in enumerate(code)))
    inner, outer = loops_of(order)
    start, store, reload = (next(x for x in order if x.code[0]["opcode"] == name) for name in ("NOP", "STL", "LDL"))
    assert {store, reload} < inner.blocks < outer.blocks and start not in inner.blocks
    assert inner.always_runs(reload) and not inner.always_runs(store)


MODS = """
    import torch

    def mods(batch, heads, length, device):
        bias = torch.randn(2, device=device)

        def mask_mod(b, h, q_idx, kv_idx):
            near = q_idx - kv_idx < 200
            return near & (q_idx >= kv_idx)

        def score_mod(score, b, h, q_idx, kv_idx):
            extra = 2 * bias[(score > 0).int()]
            return torch.sigmoid(score) + extra

        return dict(mask_mod=mask_mod, score_mod=score_mod)

    HEAD_DIM = 64
"""


def test_a_mod_is_explained_at_its_own_lines(tmp_path, capsys):
    (file := tmp_path / "mine.py").write_text(textwrap.dedent(MODS))
    assert main(["explain", str(file), "--arch", "sm90", "--length", "256", "-o", str(tmp_path)]) == 0
    text = capsys.readouterr().out
    assert set(re.findall(r"(\w+\.py):\d+", text)) == {"mine.py"} and not re.search(r"\bline \d", text)
    assert "tiles that the mask empties are skipped" in under(text, "return near &")
    assert "column 21: " in under(section(text, "loads in a loop"), "extra = 2 * bias[")
    costs = section(text, "those cycles")
    assert re.search(r"- +\d{3,} +- +-  mine.py:13: return torch.sigmoid", costs) and "attncc.attention itself" in costs
