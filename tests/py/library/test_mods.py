"""Mods: that their ops mean what PyTorch's do, which tiles they leave, what recompiles, and their errors."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import triton.language as tl
from support.attention import (
    assert_attention,
    check,
    compilations,
    evaluated,
    noted,
    poisoned,
    qkv,
    references,
    relative_error,
)
from support.common import ROOT, randn, slow_unless

import attncc
from attncc.cli.main import main
from attncc.driver.unscheduled import unscheduled
from attncc.library.kernels.arguments import WHOLE, Numbers
from attncc.library.mods.derivatives import derivatives_for
from attncc.library.mods.helpers import helpers_for
from attncc.library.mods.record import record
from attncc.library.mods.replay import Widths
from attncc.library.planning import forward as plan
from attncc.library.planning import tables
from attncc.library.planning.ranges import Extents, bits_of

INTEGER_OPS = {
    "floor division": lambda i, j: (i - j) // 7 + (i - j) // -5 + torch.div(i - j, 3, rounding_mode="trunc"),
    "division by an index": lambda i, j: (i - 9) // (j + 1) + (j - 9) % (i + 1) + (i + 1) % (-1 - j),
    "remainders": lambda i, j: (i - j) % 7 + (i - j) % -5 + torch.fmod(i - j, 4),
    "bits": lambda i, j: ((i << 3) ^ ~j | i & 5) + ((i - j) >> 1),
    "bounds": lambda i, j: (i - j).abs().clamp(2, 9) + torch.minimum(i, j) + torch.max(i, j) + (j - i).sign(),
    "powers": lambda i, j: (i - j) ** 3 + 2 ** (j % 5),
    "booleans": lambda i, j: ((i > j) ^ (j % 2 == 0)).int() + ((i < 5) + (j < 5)) + torch.logical_and(i, j) * 2,
    "choices": lambda i, j: torch.where(i > j, i, 7) + j.masked_fill(i == 3, -1) + (3 - i) + i.new_ones(()),
    "a hash that wraps": lambda i, j: (i * 1_103_515_245 + j) % 1000,
    "NumPy's numbers": lambda i, j: i // np.int64(3) + j * np.float64(0.5),
    "64 bits": lambda i, j: (i.long() * 2**33 + j) % 1001,
    "narrowing": lambda i, j: (i * 9 + j).to(torch.int8).int() + ((i - j) / 3).long(),
    "roots": lambda i, j: (i * j).sqrt().floor() + (i * 41 / 41).long() + (i * j / j.clamp(min=1)).ceil(),
    "division by zero": lambda i, j: ((i + 1) / j).clamp(max=99).floor() + (i / (1 / j)).round(),
    "buckets": lambda i, j: (i / 3).floor() + (j / 7).ceil() + ((i - j) / 2).round() + (i - j).float() // 2.5,
}


@pytest.mark.parametrize("name", INTEGER_OPS)
def test_integer_ops_are_exact(name, device):
    actual, expected = evaluated(lambda score, b, h, i, j: INTEGER_OPS[name](i, j), device)
    assert torch.equal(actual.double(), expected)


FLOAT_OPS = {
    "exponentials": lambda x: x.exp() + torch.exp2(x) + 3**x + x.expm1() + torch.sigmoid(x) + x.tanh(),
    "logarithms": lambda x: (x * x + 1).log() + x.abs().log1p() + torch.log2(x.abs() + 2) + (x.abs() + 1) ** 1.5,
    "roots": lambda x: x.abs().sqrt() + (x * x + 1).rsqrt() + 1 / (2 + x.abs()) + x.square(),
    "waves": lambda x: x.sin() + torch.cos(x) + x.atan() + x.erf(),
    "activations": lambda x: F.gelu(x) + F.silu(x) + F.relu(x) + F.softplus(x) + F.leaky_relu(x, 0.1) + F.elu(x),
    "gates": lambda x: F.logsigmoid(x) + F.hardtanh(x) + F.mish(x),
    "others": lambda x: torch.add(x, 2, alpha=3) + x % 1.5 + torch.lerp(x, -x, 0.25) + x.bfloat16().float(),
}


@pytest.mark.parametrize("name", FLOAT_OPS)
def test_float_ops(name, device):
    actual, expected = evaluated(lambda score, b, h, i, j: FLOAT_OPS[name](score), device)
    torch.testing.assert_close(actual, expected.float())


def slopes_of(function, device):
    """A function's derivative at random points, by its translation and by autograd."""
    text, _, numbers = noted(lambda score, *_: function(score), torch.device(device))
    x = randn(1, 2, 32, 32, device=device, dtype=torch.float32)
    exact = x.double().requires_grad_()
    _differentiate[(2,)](x, Numbers.of(*numbers), derivatives_for(text, [], Widths(), ()).score_mod)
    return x, torch.autograd.grad(function(exact).sum(), exact)[0].float()


@unscheduled(warps=4, do_not_specialize=["numbers"])
def _differentiate(x, numbers, score_mod: tl.constexpr):
    places = x + tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(places, score_mod(tl.load(places), 0, 0, 0, 0, ((), (), numbers))[1])


DERIVED_OPS = FLOAT_OPS | {
    "inverses": lambda x: (y := x.tanh() * 0.9).asin() + 2 * y.acos() + y.atanh() + y.erfinv() + y.tan() + x.erfc(),
    "hyperbolas": lambda x: x.sinh() + x.cosh() + x.asinh() + (x * x + 2).acosh() + (x * x + 1).log10(),
    "pairs": lambda x: x.atan2(y := x * x + 1) + x.hypot(y) + y ** x.sin() + x / y + y % (x + 9) + y.fmod(x + 9) + x**3,
    "bounds": lambda x: x.clamp(-0.5, 1) + x.clamp(x * x - 1, x.cos()) + x.maximum(x) + x.minimum(-x) + x.fmax(x * x),
    "choices": lambda x: torch.where(x > 0, x * x, -x) + x.masked_fill(x > 1, 2.0) + torch.rsub(x, x * x, alpha=3),
    "steps": lambda x: x.floor() + x.sign() + x.div(2, rounding_mode="floor") + x.int() + x.detach() * x,
    "vectors": lambda x: (y := torch.stack([x, x * x, -x])).amax(0) + y.prod(0) + y.mean(0),
}


@pytest.mark.parametrize("name", DERIVED_OPS)
def test_derivatives(name, device):
    torch.testing.assert_close(*slopes_of(DERIVED_OPS[name], device), rtol=1e-5, atol=2e-5)


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, upstream: upstream)


@pytest.mark.parametrize(("function", "cause"), [(torch.lgamma, "`lgamma`"), (StraightThrough.apply, "custom")])
def test_a_derivative_that_is_not_known_raises(function, cause):
    with pytest.raises(attncc.GradientError, match=cause):
        slopes_of(function, "cpu")


def test_captured_tensors(device):
    table, rows = randn(40, 2, 33, device=device).permute(1, 2, 0), randn(32, 3, device=device).float()
    order, flags, scalar = torch.arange(32, device=device).flip(0), rows[:, 0] > 0, torch.tensor(0.5)

    def mod(score, b, h, i, j):
        looked_up = table[h, order[i], j].float() + table[h][i - j][-1] + flags[j] * scalar
        return looked_up + rows[i] @ rows[j] + rows[j, 1:].sum() + rows[:, 2][i]

    actual, expected = evaluated(mod, device)
    torch.testing.assert_close(actual, expected.float())


def test_a_read_out_of_range_touches_no_memory(device):
    """Tiles overhang the sequence, and hidden scores are computed too."""
    table = torch.ones(5, device=device)
    actual, _ = evaluated(lambda score, b, h, i, j: table[i - j], device, compare=False)
    distance = torch.arange(32, device=device)[:, None] - torch.arange(32, device=device)
    assert torch.equal(actual[0, 0], ((distance >= -5) & (distance < 5)).float())


def test_integers_stay_in_32_bits_while_the_lengths_allow():
    def source(length, limit):
        tape = record(None, lambda b, h, i, j: (i.long() - j) ** 2 <= limit, torch.device("cpu"))
        return helpers_for(tape.text, [], Extents(1, 1, length, length).widths(bits_of(tape.integers))).mask_mod

    assert source(100, 5) is source(2**15, 2**31 - 1)
    assert "int64" not in source(100, 5).src
    assert all("int64" in x.src for x in (source(2**16, 5), source(100, 2**31)))


@pytest.mark.gpu
def test_a_squared_distance_in_a_long_sequence():
    inputs = qkv(2**16, device="cuda", heads=1)
    squared = attncc.attention(*inputs, mask_mod=lambda b, h, i, j: (i - j) ** 2 <= 100**2)
    assert torch.equal(squared, attncc.attention(*inputs, mask_mod=lambda b, h, i, j: (i - j).abs() <= 100))


def test_float64_and_products_that_must_round_by_themselves(device):
    """With a fused multiply-add, the difference of two equal products would not be 0."""
    seconds, weights = 1.7e9 + 5 * torch.arange(128, device=device).double(), randn(128, device=device).float() / 3

    def mask_mod(b, h, i, j):
        return (seconds[i] - seconds[j] <= 60) & (seconds[j] > 1.7e9 + 7) & (weights[i] * 0.1 - weights[j] * 0.1 >= 0)

    check(*qkv(128, device=device), mask_mod=mask_mod)


PASSING_NAN = {
    "clamp": lambda s: s.clamp(-50, 50).relu().minimum(s.new_ones(())),
    "where": lambda s: torch.where(s > 2, 2, s),
    "times zero": lambda s: s * 0,
}


@pytest.mark.parametrize("name", slow_unless(["clamp"], PASSING_NAN))
def test_nan_passes_through_a_score_mod(name, device):
    q, k, v = qkv(100, device=device)
    k[:, :, 7, 3] = math.nan
    assert attncc.attention(q, k, v, score_mod=lambda s, *_: PASSING_NAN[name](s)).isnan().all()


def test_tanh_is_accurate_near_zero(device):
    actual, expected = evaluated(lambda score, *_: 1e6 * (score / 1e6).tanh(), device)
    torch.testing.assert_close(actual, expected.float())


def test_index_arithmetic_needs_no_search_and_skips_tiles(device, monkeypatch):
    """A tile that is visited brings its NaNs into the output, whatever the mask says."""
    monkeypatch.delattr(plan, "search_for")
    q, k, v = qkv(128, 700, device)
    options = dict(mask_mod=lambda b, h, i, j: (j < 5) | ((j - i - 450).abs() < 30))
    expected = references(q, k, v, **options)
    v[:, :, 128:384] = v[:, :, 640:] = math.nan
    assert_attention(attncc.attention(q, k, v, return_lse=True, **options), expected)


@pytest.mark.parametrize(("tiles", "period", "skipped"), [(11, 3, range(2)), (151, 37, range(4, 36))])
def test_a_mask_that_repeats_skips_the_tiles_between_its_runs(tiles, period, skipped, device, monkeypatch):
    """In the longer loop, steps are tested in twos. Those beside a run or the end of a period may then be visited."""
    monkeypatch.delattr(plan, "search_for")
    q, k, v = qkv(128, 128 * tiles - 7, device, heads=1)
    options = dict(mask_mod=lambda b, h, i, j: (j // 128 % period == 2) & (j % 128 <= i))
    expected = references(q, k, v, **options)
    phase = torch.arange(v.shape[2], device=device) // 128 % period
    v[:, :, (phase >= skipped.start) & (phase < skipped.stop)] = math.nan
    assert_attention(attncc.attention(q, k, v, return_lse=True, **options), expected)


def documents(owner):
    return lambda b, h, i, j: (owner[b, i] == owner[b, j]) & (i >= j)


def owners(length, *sizes, device):
    return torch.stack([torch.arange(length, device=device) // size for size in sizes])


def test_a_mask_that_reads_tensors_skips_tiles(device):
    q, k, v = qkv(600, device=device, batch=2)
    mask_mod = documents(owners(600, 128, 300, device=device))
    expected = references(q, k, v, mask_mod=mask_mod)
    v[:, :, :128] = math.nan
    with poisoned():
        actual = attncc.attention(q, k, v, mask_mod=mask_mod, return_lse=True)
    assert_attention(*([x[:, :, 384:] for x in results] for results in (actual, expected)))


def test_live_tiles_are_found_once_and_reused(device, monkeypatch):
    mask_mod = documents(owners(600, 128, 600, device=device))
    with poisoned():
        tiles = attncc.live_tiles(mask_mod, 2, 2, 600, 600, device)
    counts, entries, *_ = tiles.lists
    assert counts.tolist() == [[[1] * 5], [[1, 2, 3, 4, 5]]]
    assert (entries >= WHOLE.value).sum(-1).tolist() == [[[0] * 5], [[0, 1, 2, 3, 4]]]

    monkeypatch.delattr(plan, "search_for")
    for heads in (1, 3):  # the mask does not depend on the head
        q, k, v = qkv(600, device=device, batch=2, heads=heads)
        actual = attncc.attention(q, k, v, mask_mod=tiles, return_lse=True)
        assert_attention(actual, references(q, k, v, mask_mod=mask_mod))
    with pytest.raises(attncc.LaunchError, match=r"the mask is for .* \(2, None, 600, 600\), not \(2, 3, 599, 600\)"):
        attncc.attention(q[:, :, 1:], k, v, mask_mod=tiles)


def test_more_live_tiles_than_a_list_holds(device, monkeypatch):
    monkeypatch.setattr(tables, "LIST_WIDTH", 2)
    owner = owners(901, 901, 901, device=device)
    owner[0, 130::256], owner[1, 384:512] = 1, 1
    check(*qkv(901, device=device, batch=2, heads=1), mask_mod=documents(owner))


def test_new_values_and_lengths_are_seen_and_do_not_recompile(device):
    """The bias is loaded through pointers, in the loop that loads K and V through descriptors."""
    slope = 0.5

    def score_mod(score, b, h, i, j):
        return score + slope * bias[i, j] - 0.01 * (i - j - shift).abs()

    bias, shift = randn(144, 208, device=device), 3
    check(*qkv(144, 208, device), score_mod=score_mod)
    before = compilations()
    bias.neg_()
    check(*qkv(144, 208, device), score_mod=score_mod)
    bias, shift, slope = randn(80, 400, device=device, seed=1), 1, -2.0
    check(*qkv(80, 400, device), score_mod=score_mod)
    assert compilations() == before


def test_a_divisor_that_keeps_changing_is_passed_at_run_time(device):
    texts = set()
    for half in (35, 36, 37, 38, -39, 35):

        def mod(score, b, h, i, j, half=half):
            return (i - j) % half + (i - 9) // half * half

        texts.add(noted(mod, torch.device(device))[0])
        assert torch.equal(*(x.double() for x in evaluated(mod, device)))
    assert len(texts) == 3


@pytest.mark.slow
def test_a_dynamic_length_as_a_divisor_is_compiled_once(device):
    def halves(q):
        half = q.shape[2] // 2
        return dict(mask_mod=lambda b, h, i, j: i % half >= j % half)

    compiled = torch.compile(
        lambda q: attncc.attention(q, q, q, return_lse=True, **halves(q)),
        dynamic=True,
        fullgraph=True,
        backend="aot_eager",
    )
    for length in (70, 74, 90):
        q = qkv(length, device=device, batch=3)[0]
        with torch.compiler.set_stance("default" if length == 70 else "fail_on_recompile"):
            assert_attention(compiled(q), references(q, q, q, **halves(q)))


def layers(device):
    torch.manual_seed(0)
    table, edges = torch.nn.Embedding(63, 2, padding_idx=31, device=device), torch.tensor([-9, 0, 1, 4], device=device)
    network = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2)).to(device)
    return torch.nn.ModuleList([table, network]), {
        "embedding": lambda s, b, h, i, j: s + table(i - j + 31)[..., h],
        "linear": lambda s, b, h, i, j: s + network((i - j).float()[None] / 8)[h],
        "buckets": lambda s, b, h, i, j: torch.bucketize(i - j, edges) + 8 * torch.searchsorted(edges, s, right=True),
    }


@pytest.mark.parametrize("name", ["embedding", "linear", "buckets"])
def test_small_layers(name, device):
    with torch.no_grad():
        actual, expected = evaluated(layers(device)[1][name], device)
    torch.testing.assert_close(actual.double(), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["embedding", "linear"])
def test_the_gradients_of_small_layers(name, device):
    (modules, mods), inputs = layers(device), qkv(32, device=device)
    outputs = attncc.attention(*inputs, score_mod=mods[name]), references(*inputs, score_mod=mods[name])[0]
    found = [torch.autograd.grad(x.square().sum(), [*modules.parameters()], materialize_grads=True) for x in outputs]
    assert relative_error(*(torch.cat([x.flatten() for x in each]) for each in found)) < 0.01
    assert not found[0][0][31].any()


def test_a_change_to_a_helper_is_seen(device):
    helpers = [torch.neg, torch.abs]

    def mod(score, b, h, i, j):
        return helpers[-1](score)

    while helpers:
        actual, expected = evaluated(mod, device)
        assert torch.equal(actual.double(), expected)
        helpers.pop()


@pytest.mark.slow
def test_few_queries_with_live_tiles_and_a_score_of_minus_infinity(device):
    q, k, v = qkv(3, 500, device, heads=4, kv_heads=2)
    kept = torch.arange(504, device=device) % 300 < 128
    score_mod, mask_mod = lambda s, b, h, i, j: torch.where(h == i, -math.inf, s), lambda b, h, i, j: kept[j + h]
    tiles = attncc.live_tiles(mask_mod, 1, 4, 3, 500, device)
    actual = attncc.attention(q, k, v, score_mod=score_mod, mask_mod=tiles, return_lse=True, splits=2)
    assert_attention(actual, references(q, k, v, score_mod=score_mod, mask_mod=mask_mod))


TABLE = torch.zeros(1000)

MISTAKES = {
    "a mod cannot use `cumsum`": lambda s, b, h, i, j: s.cumsum(0),
    "a mod cannot use `rand_like`": lambda s, b, h, i, j: s + torch.rand_like(s),
    "`rand`, which draws random numbers": lambda s, b, h, i, j: s + torch.rand(()),
    "`normal_`, which draws": lambda s, b, h, i, j: s + torch.empty(8).normal_()[j],
    "`dropout`, which draws": lambda s, b, h, i, j: s + F.dropout(TABLE)[j],
    "with a result of torch.float8_e5m2": lambda s, b, h, i, j: s.to(torch.float8_e5m2).float(),
    "a mod cannot use `add` in place": lambda s, b, h, i, j: s.add_(1),
    "Python needs the value of this tensor": lambda s, b, h, i, j: s if i > j else -s,
    "on 1000 elements for each score": lambda s, b, h, i, j: (s * TABLE).sum(),
    "not a single integer": lambda s, b, h, i, j: TABLE[s],
    "too many indices": lambda s, b, h, i, j: TABLE[i, j],
    "cannot compute with a dtype": lambda s, b, h, i, j: s.to(tl.float32),
    "`bogus` fails in this mod": lambda s, b, h, i, j: s.bogus(),
    "must return one number, not None": lambda s, b, h, i, j: None,
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_reported_at_the_users_line(message):
    with pytest.raises(attncc.ModError, match=message) as caught:
        attncc.attention(*qkv(8), score_mod=MISTAKES[message])
    assert caught.value.where.file == __file__
    assert message in caught.value.where.text


@pytest.mark.parametrize(
    ("mask_mod", "message"),
    [
        (lambda b, h, i, j: i - j, "must return one boolean, not torch.int64"),
        (torch.ones(8, 8), "must be a function, not a Tensor"),
        (lambda i, j: i > j, r"must take \(b, h, q_idx, kv_idx\)"),
    ],
)
def test_a_mask_of_the_wrong_kind(mask_mod, message):
    with pytest.raises(attncc.ModError, match=message):
        attncc.attention(*qkv(8), mask_mod=mask_mod)


@pytest.mark.slow
def test_the_command_line_takes_a_file_of_mods(tmp_path, capsys):
    file, size = str(ROOT / "examples" / "mods" / "documents.py"), ["--heads", "1", "--length", "256"]
    assert main(["compile", file, "-o", str(tmp_path), *size]) == 0
    assert main(["explain", file, "-o", str(tmp_path), *size]) == 0
    assert "the mask is applied only to tiles that it may cut" in capsys.readouterr().out
    assert {path.name for path in tmp_path.iterdir()} == {f"documents.{x}" for x in ("ptx", "cubin", "timeline.png")}


def test_the_command_line_reports_a_bad_mod(tmp_path, capsys):
    (file := tmp_path / "bad.py").write_text("def score_mod(s, b, h, i, j):\n    return s.cumsum(0)\n")
    assert main(["compile", str(file), "-o", str(tmp_path)]) != 0
    assert "bad.py:2:1: error: a mod cannot use `cumsum`" in capsys.readouterr().err
