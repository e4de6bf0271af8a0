"""`attncc.attention` in FP8. A compilation takes seconds, so most tests share the kernels of a head dim of 64."""

import math

import pytest
import torch
from support.attention import integers, poisoned, qkv, relative_error
from support.common import E4M3, assert_close, randn
from support.fp8 import assert_within_rounding, equal_scores, hard_scores, spread_scores, with_scores

import attncc
from attncc.errors import GradientError, LaunchError
from attncc.library.api import make_request
from attncc.library.planning.fp8 import _scale_strides
from attncc.library.planning.request import Inputs
from attncc.library.planning.specs import Spec
from attncc.library.reference import reference
from attncc.library.running.fp8 import stage


def attend(q, k, v, **options):
    with poisoned():
        return attncc.attention(q, k, v, precision="fp8", return_lse=True, **options)


def assert_near(actual, expected):
    """On normal inputs, each of the roundings of q, k, v and the weights adds 2.7% of noise, or 5.4% together.

    With a head dim of 8 the large scores are the noisy ones, and the same roundings in PyTorch give 6.5%.
    """
    assert [x.shape for x in actual] == [x.shape for x in expected]
    assert relative_error(actual[0], expected[0]) < (0.065 if actual[0].shape[3] == 8 else 0.06)
    assert torch.allclose(actual[1].double(), expected[1], rtol=0, atol=0.2)


def check(q, k, v, splits=None, **options):
    assert_near(actual := attend(q, k, v, splits=splits, **options), reference(q, k, v, **options))
    assert actual[0].dtype == q.dtype


def quantised(x):
    """In e4m3, with a scale for each block of 128 rows, and what that stands for. The scales differ widely."""
    blocks = math.ceil(x.shape[2] / 128)
    scales = (randn(*x.shape[:2], blocks, dtype=torch.float32).exp2() / 8).to(x.device)
    by_row = scales.repeat_interleave(128, 2)[:, :, : x.shape[2], None]
    narrow = (x / by_row).to(E4M3)
    return narrow, scales, narrow.double() * by_row


@pytest.mark.parametrize(("q_len", "kv_len"), [(300, 300), (129, 500), (200, 70), (70, 0)])
def test_causal_with_groups_at_awkward_lengths(q_len, kv_len, any_device):
    q, k, v = qkv(q_len, kv_len, any_device, batch=2, heads=4, kv_heads=2)
    if kv_len:
        check(q, k, v, causal=True)
    else:
        assert not attend(q, k, v, causal=True)[0].any()


@pytest.mark.parametrize(
    "place", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize(("dim", "value_dim"), [(8, 8), (72, 40), (128, 128), (192, 128), (256, 256)])
@pytest.mark.parametrize("q_len", [200, 3])
def test_head_dims(dim, value_dim, q_len, place):
    inputs = qkv(q_len, 300, place, batch=4, heads=4, kv_heads=2, dim=dim, value_dim=value_dim, dtype=torch.float16)
    check(*(x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs))


def test_mods_a_window_a_softcap_and_sinks(device):
    owner, slopes = torch.arange(400, device=device) // 150, randn(2, device=device).abs() / 50
    check(
        *qkv(400, device=device),
        window=200,
        softcap=20.0,
        sinks=randn(2, device=device),
        mask_mod=lambda b, h, i, j: owner[i] == owner[j],
        score_mod=lambda score, b, h, i, j: score + slopes[h] * (j - i),
    )


@pytest.mark.parametrize(
    "place", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_a_bias_for_each_score(place):
    bias = randn(256, 256, device=place)
    check(*qkv(256, device=place), score_mod=lambda score, b, h, i, j: score + bias[i, j])


def test_fp8_inputs_with_their_scales(device):
    narrow, scales, meant = zip(*map(quantised, qkv(300, device=device, batch=2)), strict=True)
    out, _ = attend(*narrow, causal=True, q_scale=scales[0], k_scale=scales[1], v_scale=scales[2])
    assert out.dtype == torch.bfloat16
    assert relative_error(out, reference(*meant, causal=True)[0]) < 0.03

    by_head = scales[1][:, :, 0]
    out = attncc.attention(*narrow, causal=True, q_scale=0.05, k_scale=by_head)
    meant = narrow[0].double() * 0.05, narrow[1].double() * by_head[:, :, None, None], narrow[2].double()
    assert relative_error(out, reference(*meant, causal=True)[0]) < 0.03


def paged(k, v, page):
    """Pools that hold the pages in reverse order, and their table."""
    pools = [x.unflatten(2, (-1, page)).transpose(1, 2).flatten(0, 1).flip(0) for x in (k, v)]
    return pools, torch.arange(len(pools[0]), device=k.device).flip(0).view(len(k), -1)


@pytest.mark.parametrize(
    ("q_len", "page", "narrow"),
    [
        (2, 128, True),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in ((2, 16, True), (100, 64, True), (2, 16, False), (100, None, False), (2, None, True))
        ),
    ],
)
def test_a_cache_whose_unused_slots_are_nan(q_len, page, narrow, device):
    q, k, v = qkv(q_len, 384, device, batch=2, heads=4, kv_heads=2)
    k, v = (x.to(E4M3).to(x.dtype) for x in (k, v))
    lengths, options = (200, 384), {}
    k[0, :, 200:] = v[0, :, 200:] = math.nan
    pools = k, v
    if page:
        pools, options["page_table"] = paged(k, v, page)
    pools = [x.to(E4M3) if narrow else x for x in pools]
    actual = attend(
        q,
        *pools,
        causal=True,
        kv_lengths=integers(*lengths, device=device),
        splits=2 if q_len < 64 else None,
        **options,
    )
    for b, length in enumerate(lengths):
        expected = reference(q[b, None], k[b, None, :, :length], v[b, None, :, :length], causal=True)
        assert_near([x[b, None] for x in actual], expected)


@pytest.mark.slow
@pytest.mark.parametrize(("q_len", "page"), [(2, 16), (2, 192), (100, 64)])
def test_the_scales_of_a_paged_cache_follow_its_sequences(q_len, page, device):
    q, k, v = qkv(q_len, 384, device, batch=2, heads=4, kv_heads=2)
    narrow, scales, meant = zip(*map(quantised, (k, v)), strict=True)
    pools, table = paged(*(x.float() for x in narrow), page)
    out, _ = attend(q, *(x.to(E4M3) for x in pools), page_table=table, k_scale=scales[0], v_scale=scales[1])
    assert relative_error(out, reference(q.double(), *meant)[0]) < 0.06


@pytest.mark.parametrize("zeros", ["q", "k", "v", "qkv"])
def test_blocks_of_zeros(zeros, device):
    inputs = dict(zip("qkv", qkv(384, device=device), strict=True))
    for name in zeros:
        inputs[name][:, 0, 128:256] = inputs[name][:, 1] = 0
    check(**inputs, causal=True)


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_one_huge_outlier(name, device):
    """It is in the block that is visited first. What does not depend on it keeps its precision."""
    inputs = dict(zip("qkv", qkv(384, device=device), strict=True))
    inputs[name][0, 0, 300, 7] = 1e4
    actual, expected = attend(**inputs, causal=True)[0], reference(**inputs, causal=True)[0]
    assert actual.isfinite().all()
    assert relative_error(actual[:, 0, :300], expected[:, 0, :300]) < 0.06
    errors = (actual - expected)[0, 0, 300:]
    if name == "v":  # each column on its own
        assert (errors.norm(dim=0) < 0.1 * expected[0, 0, 300:].norm(dim=0)).all()
    else:  # but for the rows in which the outlier's own score is a close call
        assert (errors.norm(dim=1) < 0.1 * expected[0, 0, 300:].norm(dim=1)).float().mean() > 0.9


def test_blocks_of_very_different_sizes(device):
    q, k, v = qkv(384, device=device)
    v[:, :, 128:256] *= 1e20
    v[:, :, :128] *= 1e-20
    out, exact = attend(q * 1e-12, k * 1e12, v, causal=True)[0], reference(q * 1e-12, k * 1e12, v, causal=True)[0]
    for rows in (slice(0, 128), slice(128, None)):
        assert relative_error(out[:, :, rows], exact[:, :, rows]) < 0.06


def test_a_tile_that_outscores_the_others_in_either_order(device):
    v = (randn(640, 64) + 2).to(E4M3)
    for scores in hard_scores(640).values():
        q, k = with_scores(scores, dim=64)
        out = attncc.attention(*(x[None, None].to(device) for x in (q, k, v)), scale=1.0)
        assert_within_rounding(out[0, 0].cpu(), (q.double() @ k.double().T).softmax(1), v)


def test_a_wide_sum_follows_its_scales_whichever_way_the_scores_go(device):
    narrow, scales, meant = quantised(randn(1, 1, 640, 256, device=device) + 2)
    steep = torch.arange(640) // 128 * 9.0
    for scores in (*hard_scores(640).values(), steep, -steep):
        q, k = with_scores(scores, dim=64)
        out = attncc.attention(q[None, None].to(device), k[None, None].to(device), narrow, scale=1.0, v_scale=scales)
        assert_within_rounding(out[0, 0].cpu(), (q.double() @ k.double().T).softmax(1), meant[0, 0].cpu())


@pytest.mark.parametrize("gains", [[1, 1, 1, 1, 1], [1, 1, -1, 1, 1], [1, 2**30, 1, 1, 1], [1, 1, 1, -(2**30), 0]])
def test_a_block_whose_gain_is_negative_or_huge_among_usual_ones(gains, device):
    """The other blocks' gains are small enough to rule out a huge score."""
    v, k_scale = (randn(640, 64) + 2).to(E4M3), torch.tensor(gains) * 2.0**-12
    q, k = with_scores(randn(640, dtype=torch.float32).round() * 32, dim=64)
    q = (q.float() * 128).to(E4M3)
    inputs = (x[None, None].to(device) for x in (q, k, v))
    out = attncc.attention(*inputs, scale=1.0, k_scale=k_scale[None, None].to(device))
    assert_within_rounding(out[0, 0].cpu(), (q.double() @ k.double().T * k_scale.repeat_interleave(128)).softmax(1), v)


@pytest.mark.parametrize("scale", [0.0625, 0.3, 0.4526, 0.4527, -0.3, 30.0])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_scores_that_fp8_can_give(scale, sign, device):
    """Keys of several tiles tie for the largest score. A scale past 0.4526 takes the careful path."""
    q, v = torch.full((128, 64), 448.0), (randn(640, 64) + 2).to(E4M3)
    k = sign * torch.where(torch.arange(640) % 100 == 3, 448.0, 416.0)[:, None].expand(640, 64)
    out, lse = attncc.attention(*(x.to(device, E4M3)[None, None] for x in (q, k, v)), scale=scale, return_lse=True)
    scores = q.double() @ k.double().T * scale
    assert_close(out[0, 0].cpu(), scores.softmax(1) @ v.double())
    assert torch.allclose(lse[0, 0].cpu().double(), scores.logsumexp(1), rtol=2**-20)


def test_a_hidden_block_after_scores_near_the_lowest_float(device):
    """Their maximum overflows as an exponent of 2. The hidden block's own gain is an ordinary one."""
    q, k, v = torch.full((128, 64), 448.0), torch.full((256, 64), -448.0), torch.full((256, 64), 1.375)
    options = dict(k_scale=torch.tensor([[[0.01, 2.3e31]]], device=device), scale=1.0)
    inputs = (x.to(device, E4M3)[None, None] for x in (q, k, v))
    assert (attncc.attention(*inputs, mask_mod=lambda b, h, i, j: (i >= 64) | (j >= 128), **options) == 1.375).all()


def test_scales_that_32_bits_cannot_reach_are_refused():
    spec = Spec(torch.Size([2, 2]), (2**31, 1), torch.float32, torch.device("cpu"), 0)
    with pytest.raises(LaunchError, match=r"`k_scale` spans 2\^31 elements"):
        _scale_strides("k", spec, (2, 2, 1), None)


@pytest.mark.parametrize("jump", [3.5, 4.5, 5.8, 9.5])
def test_the_weights_of_a_tile_that_dominates_are_exact(jump, device):
    """Equal weights all round the same way, so their errors would not average out."""
    for tile in range(5):
        q, k = with_scores((torch.arange(640) // 128 == tile) * jump * math.log(2), dim=64)
        v = (torch.arange(640) // 128 == tile)[:, None].expand(640, 64).to(E4M3)
        out = attncc.attention(*(x[None, None].to(device) for x in (q, k, v)), scale=1.0)
        assert_close(out[0, 0].cpu(), (q.double() @ k.double().T).softmax(1) @ v.double())


@pytest.mark.parametrize("queries", [128, 1])
def test_equal_weights_leave_no_bias_in_the_output_or_the_lse(queries, device):
    v = torch.full((1, 1, 384, 64), 1.375, device=device).to(E4M3)
    for scores in equal_scores(384):
        q, k = (x[None, None].to(device) for x in with_scores(scores, dim=64, rows=queries))
        out, lse = attncc.attention(q, k, v, scale=1.0, return_lse=True)
        assert_close(lse, (q.double() @ k.double().mT).logsumexp(3), torch.float16)
        for each in (out, attncc.attention(q, k, v, scale=1.0)):
            assert (each == 1.375).all()


def test_calls_with_and_without_an_lse_do_not_share_a_launch(device):
    """A launch keeps the kernel that it first found."""
    request = make_request(Inputs(*qkv(130, device=device)), (None, 0), None, None, None, None)
    (one, without, _), (other, tensors, _) = (stage(request, [None] * 3, with_lse) for with_lse in (False, True))
    assert (without.lse, tensors.lse.shape) == (None, (1, 2, 130))
    assert one.attend is not other.attend


def test_equal_weights_keep_their_share_beside_a_sink(device):
    """Each tile is fitted on its own, so those of all but the sink's are exact."""
    v = (torch.arange(1024) == 0)[:, None].expand(1024, 64).to(E4M3)
    for weight in (0.53 * 2**-10, 0.534 * 2**-10):
        q, k = with_scores((torch.arange(1024) == 0) * -math.log(weight), dim=64)
        out = attncc.attention(*(x[None, None].to(device) for x in (q, k, v)), scale=1.0)
        assert_close(out[0, 0].cpu(), (q.double() @ k.double().T).softmax(1) @ v.double())


@pytest.mark.parametrize("dim", [64, pytest.param(256, marks=pytest.mark.slow)])
def test_mass_that_is_spread_over_16k_keys(dim, device):
    v = torch.full((1, 1, 2**14, dim), 1.375, dtype=torch.bfloat16, device=device)
    v[..., 0] = 1.75  # which sets the scale, so that the other columns are not 448
    for scores in list(spread_scores(2**14).values())[: 3 if device == "cuda" else 2]:
        q, k = (x[None, None].to(v) for x in with_scores(scores, dim))
        assert_close(attend(q, k, v, scale=1.0)[0], v[:, :, :128], ulps=2)


def test_the_rotation_is_orthogonal_and_spreads_each_element_and_a_constant(device):
    x = torch.cat([torch.eye(64), torch.ones(1, 64)]).to(device, torch.bfloat16)[None, None]
    _, tensors, _ = stage(make_request(Inputs(x, x, x), (None, 0), None, None, None, None), [None] * 3)
    q, k = (x[0, 0, 0].float() * scale.item() for x, scale in zip(tensors[:2], tensors.scales[:2], strict=True))
    assert torch.allclose(q[:64].abs(), q.new_tensor(1 / 8), rtol=2**-4)
    assert torch.equal(q[:64].sign() @ k[:64].sign().T, 64 * torch.eye(64, device=device))
    assert q[64].abs().max() < 4  # without the signs, it would gather into one element of 8


@pytest.mark.gpu
def test_the_error_on_inputs_with_outliers_is_2_4_times_lower():
    """On the inputs of the FlashAttention-3 paper, against one scale for each tensor and exact weights."""
    options, shape = dict(generator=torch.Generator("cuda").manual_seed(0), device="cuda"), (3, 16, 1, 1, 8192, 128)
    normal, large = torch.randn(2, *shape, **options)
    inputs = (normal + 10 * large * (torch.rand(shape, **options) < 1e-3)).bfloat16()
    rounded = torch.stack([(x / (scale := x.abs().max() / 448)).to(E4M3).double() * scale for x in inputs.float()])
    baseline, ours = 0, 0
    for head in range(shape[1]):
        exact = reference(*inputs[:, head])[0]
        baseline += (reference(*rounded[:, head])[0] - exact).square().sum()
        ours += (attend(*inputs[:, head])[0] - exact).square().sum()
    assert (baseline / ours).sqrt() > 2.4


@pytest.mark.parametrize("compiled", [False, True])
def test_it_is_an_op_whose_gradient_is_refused(compiled, device):
    q, k, v = qkv(130, device=device)

    def call(q, k, v):
        return attncc.attention(q, k, v, causal=True, precision="fp8")

    out = (torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call)(q.requires_grad_(), k, v)
    assert torch.equal(out, call(q.detach(), k, v))
    with pytest.raises(GradientError, match="FP8 attention is forward only"):
        out.sum().backward()


def test_fp8_inputs_under_compile_and_autocast(device):
    narrow, scales, _ = zip(*map(quantised, qkv(130, device=device)), strict=True)

    def call(q, k, v, k_scale):
        with torch.autocast(device):
            return attncc.attention(q, k, v, causal=True, q_scale=0.1, k_scale=k_scale)

    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(
        compiled(*narrow, scales[1]), attncc.attention(*narrow, causal=True, q_scale=0.1, k_scale=scales[1])
    )


@pytest.mark.parametrize(
    ("dtypes", "options", "message"),
    [
        ([torch.bfloat16] * 3, dict(precision="fp4"), '`precision` must be "fp8" or None'),
        ([torch.float32] * 3, dict(precision="fp8"), "`q` must be float8_e4m3fn, bfloat16 or float16"),
        ([E4M3, E4M3, torch.float8_e5m2], {}, "`v` must be float8_e4m3fn, bfloat16 or float16"),
        ([torch.bfloat16, E4M3, torch.float16], {}, "must all be bfloat16 or all float16"),
        ([torch.bfloat16] * 3, dict(k_scale=2.0), "`k_scale` is for a float8_e4m3fn tensor"),
        ([E4M3] * 3, dict(v_scale="1"), "`v_scale` must be a tensor or a number"),
        ([E4M3] * 3, dict(v_scale=torch.ones(1, 2).int()), "`v_scale` must hold floats"),
        ([E4M3] * 3, dict(q_scale=torch.ones(1, 2, 3)), r"of shape \[1, 2\] or \[1, 2, 2\], not \[1, 2, 3\]"),
        ([E4M3] * 3, dict(q_scale=torch.ones(2)), r"not \[2\]"),
    ],
)
def test_bad_arguments(dtypes, options, message):
    with pytest.raises(LaunchError, match=message):
        attncc.attention(*(x.to(dtype) for x, dtype in zip(qkv(130), dtypes, strict=True)), **options)
