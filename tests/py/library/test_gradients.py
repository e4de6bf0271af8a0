"""The gradients of `attncc.attention` and its packed form, against float64 and against eager attention's error."""

import contextlib
import functools
import itertools
import math
from unittest import mock

import pytest
import torch
from support.attention import integers, poisoned, qkv, relative_error
from support.common import randn
from torch.nn.attention.flex_attention import create_block_mask

import attncc
from attncc.cli.compare import max_error, worst_row
from attncc.library.planning import backward as planning
from attncc.library.planning import backward_tiles
from attncc.library.planning.request import AttentionOptions, Inputs
from attncc.library.planning.specs import spec_of
from attncc.library.reference import reference
from attncc.library.running import backward as run
from attncc.target import SM90

slow = pytest.mark.slow


@pytest.fixture(params=["sm90", pytest.param("cuda", marks=pytest.mark.gpu)])
def quick(request):
    """For the cases that CI runs."""
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture(params=[pytest.param("cpu", marks=slow), pytest.param("cuda", marks=pytest.mark.gpu)])
def thorough(request):
    return request.param


def gradients(attend, leaves, dtype=None, with_lse=False):
    """Of a random weighting of the output, and perhaps of the finite LSEs."""
    leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in leaves]
    out, lse = attend(*leaves)
    loss = (out * randn(*out.shape, device=out.device, seed=11)).sum()
    if with_lse:
        loss = loss + (lse.where(lse > -math.inf, 0) * randn(*lse.shape, device=out.device, seed=12)).sum()
    return torch.autograd.grad(loss, leaves, allow_unused=True, materialize_grads=True)


def assert_as_good_as_eager(ours, plain, leaves, with_lse=False):
    """`plain` takes a dtype to compute in. Scratch starts as NaN, without that making the pass deterministic."""
    with poisoned(), mock.patch("torch.are_deterministic_algorithms_enabled", lambda: False):
        actual = gradients(ours, leaves, None, with_lse)
    exact = gradients(functools.partial(plain, torch.float64), leaves, torch.float64, with_lse)
    eager = gradients(functools.partial(plain, leaves[0].dtype), leaves, None, with_lse)
    for index, (leaf, *all_three) in enumerate(zip(leaves, actual, eager, exact, strict=True)):
        assert (all_three[0].shape, all_three[0].dtype) == (leaf.shape, leaf.dtype)
        floor = torch.finfo(leaves[0].dtype).eps / 4 * (all_three[2].abs().max().item() if leaf.numel() else 0) + 1e-5
        ours_off, eager_off = (max_error(x, all_three[2]) for x in all_three[:2])
        assert ours_off <= 2 * eager_off + floor, f"gradient {index}"
        if index < 3:  # those of q, k and v have rows
            worst = worst_row(all_three[0], all_three[2], torch.finfo(leaf.dtype).eps, 2**20, all_three[1])
            assert worst.error <= worst.limit + 1e-5, f"gradient {index}: {worst}"
    return actual


def check(leaves, options=lambda: {}, with_lse=False, **ours):
    """`options` makes attention's arguments from the leaves that follow q, k and v."""

    def attend(q, k, v, *rest):
        return attncc.attention(q, k, v, return_lse=True, **options(*rest) | ours)

    def plain(dtype, q, k, v, *rest):
        return reference(q, k, v, dtype=dtype, **options(*rest))

    return assert_as_good_as_eager(attend, plain, leaves, with_lse)


@pytest.mark.parametrize(("q_len", "kv_len"), [(333, 333), (70, 200), (200, 70), (1, 1), (5, 0), (0, 5)])
def test_causal_at_awkward_lengths(q_len, kv_len, any_device):
    """With more queries than keys, the first rows have none."""
    check(qkv(q_len, kv_len, any_device), lambda: dict(causal=True))


def test_sinks_grouped_heads_and_the_lse(quick):
    leaves = [*qkv(150, 130, quick, batch=2, heads=4, kv_heads=2), randn(4, device=quick, dtype=torch.float32)]
    check(leaves, lambda sinks: dict(window=40, softcap=3.0, sinks=sinks), with_lse=True)


def t5_and_slopes(table, slopes):
    def score_mod(score, b, h, q_idx, kv_idx):
        return score + table[(q_idx - kv_idx).clamp(-8, 8) + 8, h] - slopes[h].exp() * (q_idx - kv_idx).abs() / 64

    return dict(score_mod=score_mod)


def test_learned_tensors(quick):
    learned = [randn(*shape, device=quick, dtype=torch.float32, seed=5) for shape in ((17, 2), (2,))]
    check([*qkv(140, 150, quick), *learned], t5_and_slopes)


def test_a_learned_slope_does_not_magnify_the_rounding_of_the_output(any_device):
    """The factor of 1000 cancels in each row, if the row's dS adds up to 0."""

    def options(slopes):
        return dict(causal=True, score_mod=lambda score, b, h, i, j: score + slopes[h] * (j + 1000))

    check([*qkv(140, device=any_device), torch.tensor([0.25, 0.03], device=any_device)], options)


def test_learned_tensors_with_sinks_and_the_lse(thorough):
    """Both change what a row's dS adds up to. The first rows have no key, and their sink has all the weight."""
    small = [randn(*shape, device=thorough, dtype=torch.float32, seed=5) for shape in ((2,), (17, 2), (2,))]
    leaves = [*qkv(200, 150, thorough, batch=2, kv_heads=1), *small]
    check(leaves, lambda sinks, *rest: dict(causal=True, sinks=sinks, **t5_and_slopes(*rest)), with_lse=True)


def alibi(score, b, h, q_idx, kv_idx):
    return score + (kv_idx - q_idx) * torch.exp2(-1.0 - h)


CASES = {
    "full": {},
    "window": dict(window=100),
    "softcap": dict(causal=True, softcap=2.0),
    "alibi": dict(score_mod=alibi, mask_mod=lambda b, h, i, j: i >= j),
    "rows without keys": dict(mask_mod=lambda b, h, i, j: (i % 3 != 0) & (j % 200 < 150)),
    "a mod that masks": dict(score_mod=lambda s, b, h, i, j: torch.where((i >= j) & (i > 9), s.tanh() * 4, -math.inf)),
    "negative scale": dict(causal=True, scale=-0.2),
    "zero scale": dict(causal=True, scale=0.0),
}


@pytest.mark.parametrize("name", CASES)
def test_variants(name, thorough):
    check(qkv(333, device=thorough), lambda: CASES[name], with_lse=True)


@pytest.mark.parametrize(
    ("dim", "value_dim", "dtype"),
    [
        (128, 128, "bfloat16"),
        (256, 256, "bfloat16"),
        (128, 128, "float16"),
        (192, 128, "bfloat16"),
        (96, 96, "bfloat16"),
        (72, 80, "float16"),
        (192, 192, "bfloat16"),
        (184, 120, "float16"),
        (160, 128, "bfloat16"),
        (64, 256, "bfloat16"),
        (24, 40, "float16"),
        (16, 16, "float16"),
        (8, 16, "bfloat16"),
    ],
)
def test_head_dims(dim, value_dim, dtype, thorough):
    check(
        qkv(300, device=thorough, dim=dim, value_dim=value_dim, dtype=getattr(torch, dtype)), lambda: dict(causal=True)
    )


def plan_of(q, k, v, **options):
    q, k, v = (spec_of(torch.empty(shape, dtype=torch.bfloat16, device="meta")) for shape in (q, k, v))
    specs = q, q, None, *Inputs(q, k, v)
    return planning.plan_for(AttentionOptions(**options), planning.Needs(), SM90, 132, attncc.Schedule(), (), 0, *specs)


@pytest.mark.parametrize(("dim", "value_dim", "held"), [(192, 128, ("dq", "dk", "dv")), (256, 256, ("dk", "dv"))])
def test_wide_heads_take_one_launch_that_holds_keys(dim, value_dim, held, quick):
    assert list(plan_of((1, 1, 512, dim), (1, 1, 512, dim), (1, 1, 512, value_dim)).by_keys) == [held]
    check(qkv(100, 140, quick, heads=1, kv_heads=1, dim=dim, value_dim=value_dim))


@pytest.mark.parametrize(("dim", "value_dim"), [(192, 128), (256, 256)])
@pytest.mark.parametrize("masked", [False, True])
def test_wide_heads_in_a_packed_batch(dim, value_dim, masked, thorough):
    shown = torch.arange(300, device=thorough) % 200 < 150
    options = dict(mask_mod=lambda b, h, i, j: shown[j]) if masked else dict(causal=True)
    assert_as_good_as_eager(
        *packed([70, 0, 260], [130, 9, 300], thorough, 5, dict(dim=dim, value_dim=value_dim), **options)
    )


@pytest.mark.parametrize(("dim", "value_dim"), [(192, 128), (256, 256)])
def test_wide_heads_with_splits_and_lists(dim, value_dim, thorough):
    leaves = qkv(300, 330, thorough, heads=4, kv_heads=2, dim=dim, value_dim=value_dim)
    shown = torch.arange(330, device=thorough) % 256 < 100
    with splitting(3):
        check(leaves, lambda: dict(window=170))
    check(leaves, lambda: dict(mask_mod=lambda b, h, i, j: shown[j] & (i >= j // 2)))


@contextlib.contextmanager
def without_sums():
    """As a large batch with few keys is."""
    planning.plan_for.cache_clear()
    with mock.patch.object(backward_tiles, "_FEWEST_DIRECT_ROWS", 0):
        yield
    planning.plan_for.cache_clear()


def test_one_tile_of_keys_needs_no_sums(quick):
    """The first rows see no key."""
    few, more = ((2, 8, length, 64) for length in (77, 129))
    assert plan_of((2, 8, 4096, 64), few, few).sums is None
    assert plan_of((2, 8, 4096, 64), more, more).sums is not None
    with without_sums():
        check(qkv(200, 77, quick), lambda: dict(causal=True))


@pytest.mark.parametrize(("dim", "dtype"), [(128, torch.bfloat16), (72, torch.float16), (8, torch.bfloat16)])
def test_one_tile_of_keys_with_splits(dim, dtype, thorough):
    with without_sums(), splitting(3):
        check(qkv(300, 128, thorough, batch=2, heads=4, kv_heads=2, dim=dim, value_dim=dim, dtype=dtype))


@slow
def test_one_tile_of_keys_on_sm100():
    with without_sums(), attncc.simulation(arch="sm100", sms=2):
        check(qkv(300, 77, dim=128, kv_heads=1))


@slow
@pytest.mark.parametrize(("dim", "deterministic"), [(128, False), (128, True), (256, False)])
def test_head_dims_on_sm100(dim, deterministic):
    with attncc.simulation(arch="sm100", sms=2):
        check(qkv(300, dim=dim, kv_heads=1), lambda: dict(causal=True), deterministic=deterministic)


@contextlib.contextmanager
def splitting(splits):
    """Every tile of keys is shared between this many programs."""
    planning.plan_for.cache_clear()
    with mock.patch.object(planning, "choose_splits", return_value=splits):
        yield
    planning.plan_for.cache_clear()


def test_a_tile_of_keys_split_over_programs(quick):
    """Five divides neither the heads nor the steps, and leaves some programs none."""
    with splitting(5):
        check(qkv(300, 270, quick, batch=2, heads=3, kv_heads=1), lambda: dict(causal=True))


@pytest.mark.parametrize(
    ("kv_heads", "options", "deterministic"),
    [(1, dict(causal=True), True), (1, dict(window=100), False), (4, {}, False)],
    ids=["shares in a fixed order", "head after head", "queries alone"],
)
def test_more_splits(kv_heads, options, deterministic, thorough):
    with splitting(3):
        check(qkv(300, 140, thorough, heads=4, kv_heads=kv_heads), lambda: options, deterministic=deterministic)


@pytest.mark.parametrize(
    ("batch", "heads", "kv_heads", "q_len", "kv_len", "least", "most"),
    [
        (2, 32, 32, 8192, 8192, 1, 1),
        (4, 32, 8, 4096, 4096, 1, 1),
        (1, 32, 8, 2048, 2048, 2, 4),
        (2, 32, 1, 4096, 4096, 4, 16),
        (1, 32, 8, 32768, 32768, 2, 4),
        (1, 8, 8, 8192, 256, 6, 16),
    ],
)
def test_keys_are_split_where_that_fills_an_h100(batch, heads, kv_heads, q_len, kv_len, least, most):
    q, kv = (batch, heads, q_len, 128), (batch, kv_heads, kv_len, 128)
    (launch,) = plan_of(q, kv, kv, after=0 if q_len == kv_len else None).by_keys.values()
    assert least <= launch.grid[1] // kv_heads <= most


def test_many_short_sequences_keep_their_sums_unpadded(thorough):
    attend, plain, leaves = packed([3, 40, 17] * 4, [3, 40, 17] * 4, thorough, causal=True)
    with mock.patch.object(run, "stage", wraps=run.stage) as stage:
        assert_as_good_as_eager(attend, plain, leaves)
    assert run.stage(*stage.call_args.args)[0].dq.numel() == leaves[0].numel()


def test_a_dense_bias_and_a_bias_for_each_key(thorough):
    learned = [randn(*shape, device=thorough, seed=5) for shape in ((2, 100, 150), (150,))]

    def options(dense, by_key):
        return dict(score_mod=lambda s, b, h, i, j: s * by_key[j].sigmoid() + dense[h, i, j])

    check([*qkv(100, 150, thorough, batch=2), *learned], options)


@pytest.mark.parametrize("searched", [False, True])
def test_a_mask_that_reads_a_tensor(searched, thorough):
    owner = torch.bucketize(torch.arange(600, device=thorough), integers(70, 384, 390, device=thorough), right=True)

    def mask_mod(b, h, i, j):
        return (owner[i] == owner[j]) & (i >= j)

    tiles = dict(mask_mod=attncc.live_tiles(mask_mod, 1, 2, 600, 600, thorough)) if searched else {}
    check(qkv(600, device=thorough), lambda: dict(mask_mod=mask_mod), deterministic=searched, **tiles)


@pytest.mark.parametrize("block", [128, (256, 128), 64])
def test_a_block_mask(block, thorough):
    def mask_mod(b, h, i, j):
        return (i >= j) & ((i - j < 150) | (j < 20 * h))

    mask = create_block_mask(mask_mod, None, 2, 600, 600, thorough, BLOCK_SIZE=block)
    ours = functools.partial(attncc.compat.flex_attention, block_mask=mask, enable_gqa=True, return_lse=True)
    leaves = qkv(600, device=thorough, kv_heads=1)
    assert_as_good_as_eager(ours, lambda dtype, *x: reference(*x, mask_mod=mask_mod, dtype=dtype), leaves)


@pytest.mark.parametrize("scale", [0.125, -0.125])
@pytest.mark.parametrize("by", ["window", "tensor", "indices"])
def test_hidden_keys_and_values_may_be_as_large_as_their_type_holds(by, scale, thorough):
    """Their products overflow float32."""
    leaves, hidden = qkv(70, 200, thorough), torch.arange(200, device=thorough) < 91
    masks = {"tensor": lambda b, h, i, j: ~hidden[j], "indices": lambda b, h, i, j: j >= 91}
    options = dict(mask_mod=masks[by]) if by in masks else dict(window=40)

    def attend(q, k, v):
        huge = torch.finfo(k.dtype).max * hidden[:, None]
        k, v = (x + huge.to(x) * x.detach().sign() for x in (k, v))
        return attncc.attention(q, k, v, scale=scale, return_lse=True, **options)

    assert_as_good_as_eager(attend, lambda dtype, *x: reference(*x, scale=scale, dtype=dtype, **options), leaves)


def test_unused_slots_of_a_cache_may_hold_nan(thorough):
    (q, k, v), lengths = qkv(80, 300, thorough, batch=3), integers(300, 0, 130, device=thorough)
    unused = (torch.arange(300, device=thorough) >= lengths[:, None])[:, None, :, None]

    def attend(q, k, v):
        k, v = (x + torch.zeros_like(x).masked_fill(unused, math.nan) for x in (k, v))
        return attncc.attention(q, k, v, kv_lengths=lengths, return_lse=True)

    def plain(dtype, q, k, v):
        return reference(q, k, v, mask_mod=lambda b, h, i, j: j < lengths[b], dtype=dtype)

    assert_as_good_as_eager(attend, plain, [q, k, v])


def packed(q_lengths, kv_lengths, device, spare=0, dims=None, **options):
    """Ours, the plain function, and the leaves. `spare` tokens follow the last sequence."""
    starts = [[0, *itertools.accumulate(lengths)] for lengths in (q_lengths, kv_lengths)]
    batch = qkv(starts[0][-1] + spare, starts[1][-1] + spare, device, kv_heads=1, **dims or {})
    leaves = [x[0].transpose(0, 1) for x in batch]

    def attend(q, k, v, **ours):
        offsets = (integers(*x, device=device) for x in starts)
        out, lse = attncc.packed_attention(q, k, v, *offsets, return_lse=True, **options, **ours)
        return out[: starts[0][-1]], lse[:, : starts[0][-1]]

    def plain(dtype, *leaves):
        results = []
        for b in range(len(q_lengths)):
            own = (x[s[b] : s[b + 1]].transpose(0, 1)[None] for x, s in zip(leaves, (*starts, starts[1]), strict=True))
            results.append(reference(*own, first_batch=b, dtype=dtype, **options))
        out, lse = (torch.cat(parts, 2)[0] for parts in zip(*results, strict=True))
        return out.transpose(0, 1), lse

    return attend, plain, leaves


def test_a_packed_batch_with_empty_sequences(quick):
    assert_as_good_as_eager(*packed((130, 0, 1, 40, 70), (130, 9, 200, 0, 30), quick, 7, causal=True), with_lse=True)


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_packed_batch_with_mods(deterministic, thorough):
    kept = randn(400, device=thorough) > -0.5
    options = dict(score_mod=alibi, mask_mod=lambda b, h, i, j: kept[j] & (i + b >= j))
    attend, plain, leaves = packed((300, 0, 129), (300, 0, 129), thorough, **options)
    assert_as_good_as_eager(functools.partial(attend, deterministic=deterministic), plain, leaves)


def test_a_packed_batch_with_a_learned_bias(thorough):
    """The slope is applied outside the mod, so it is autograd that adds up each row with large factors."""
    kept, lengths = randn(400, device=thorough) > -0.5, ((300, 0, 20, 129), (300, 5, 0, 129))

    def functions(slopes):
        bias = slopes[:, None] * torch.arange(1000, 1400, device=thorough)
        mods = dict(score_mod=lambda s, b, h, i, j: s + bias[h, j], mask_mod=lambda b, h, i, j: kept[j] & (i >= j))
        return packed(*lengths, thorough, 7, **mods)

    leaves = [*functions(slopes := torch.tensor([0.25, 0.03], device=thorough))[2], slopes]
    assert_as_good_as_eager(lambda *x: functions(x[3])[0](*x[:3]), lambda *x: functions(x[4])[1](*x[:4]), leaves)


def test_nan_stays_in_its_own_sequence(quick):
    attend, _, leaves = packed((70, 30, 90), (70, 30, 90), quick, causal=True)
    clean = gradients(attend, leaves)
    for x in leaves:
        x[70:100] = math.nan
    for before, after in zip(clean, gradients(attend, leaves), strict=True):
        torch.testing.assert_close(after[:70], before[:70])
        torch.testing.assert_close(after[100:], before[100:])


def test_awkward_layouts_of_inputs_and_of_the_upstream_gradient(quick):
    q, k, v = qkv(100, device=quick)
    expected = torch.autograd.grad(attncc.attention(q.requires_grad_(), k, v, causal=True), q, torch.ones_like(q))[0]
    shifted = torch.cat([q.new_zeros(1), q.detach().flatten()])[1:].view_as(q).requires_grad_()
    attncc.attention(shifted, k.mT.contiguous().mT, v, causal=True).sum().backward()  # so its gradient is expanded
    torch.testing.assert_close(shifted.grad, expected)


@pytest.mark.parametrize("switch", [False, True], ids=["argument", "PyTorch's switch"])
def test_deterministic_gradients_are_identical(switch, quick):
    leaves = qkv(4096, device=quick, heads=8, kv_heads=2, dim=128) if quick == "cuda" else qkv(100, 300)
    attend = functools.partial(attncc.attention, return_lse=True, deterministic=not switch)
    with (
        poisoned() if switch else contextlib.nullcontext(),
        mock.patch.object(run, "plan_for", wraps=run.plan_for) as plan,
    ):
        first = gradients(attend, leaves)
        for _ in range(29 if quick == "cuda" else 0):
            assert all(map(torch.equal, first, gradients(attend, leaves)))
    assert plan.call_args.args[1].deterministic
    check([x[:, :, :300] for x in leaves], deterministic=True)


def test_a_learned_tensor_under_pytorchs_switch_raises_or_warns():
    learned = [randn(*shape, dtype=torch.float32, seed=5) for shape in ((17, 2), (2,))]

    def attend(q, k, v, *rest):
        return attncc.attention(q, k, v, return_lse=True, **t5_and_slopes(*rest))

    with poisoned():
        with pytest.warns(UserWarning, match="not deterministic"):
            gradients(attend, [*qkv(70), *learned])
        torch.use_deterministic_algorithms(True)
        with pytest.raises(RuntimeError, match=r"(?s)not deterministic.*warn_only=True"):
            gradients(attend, [*qkv(70), *learned])


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "heads"), [(66_000, 1), (1, 66_000)])
def test_more_batch_entries_or_heads_than_an_axis_of_a_grid_has(batch, heads):
    """Through the search of a mask, the backward pass, the merging of splits and FP8's pre-pass."""
    leaves, kept = qkv(65, 8, "cuda", batch=batch, heads=heads, dim=16), randn(batch, heads, 8, device="cuda") > -1
    masked = dict(mask_mod=lambda b, h, i, j: kept[b, h, j])
    ours = gradients(functools.partial(attncc.attention, return_lse=True, **masked), leaves)
    for actual, exact in zip(
        ours, gradients(functools.partial(reference, **masked), leaves, torch.float64), strict=True
    ):
        assert max(relative_error(actual, exact), relative_error(actual[-9:, -9:], exact[-9:, -9:])) < 0.01
    for extra, limit in ((dict(splits=2), 0.01), (dict(precision="fp8"), 0.08)):
        actual, exact = attncc.attention(*leaves, **extra), reference(*leaves)[0]
        assert max(relative_error(actual, exact), relative_error(actual[-9:, -9:], exact[-9:, -9:])) < limit


def test_huge_scores_give_finite_gradients(quick):
    q, k, v = qkv(200, device=quick)
    for gradient in gradients(functools.partial(attncc.attention, causal=True, return_lse=True), [q * 3e4, k * 3e4, v]):
        assert gradient.isfinite().all()


@pytest.mark.gpu
def test_more_tiles_than_sms():
    check(qkv(2000, device="cuda", batch=3, heads=8, kv_heads=4, dim=128), lambda: dict(causal=True))


def test_what_has_no_derivative_raises():
    q, k, v = qkv(8, 128)
    paged = attncc.attention(q.requires_grad_(), k, v, page_table=integers(0, device="cpu")[None])
    with pytest.raises(attncc.GradientError, match="paged cache"):
        paged.sum().backward()
    (first,) = torch.autograd.grad(attncc.attention(q, k, v, causal=True).square().sum(), q, create_graph=True)
    with pytest.raises(attncc.GradientError, match="second derivative"):
        first.sum().backward()
