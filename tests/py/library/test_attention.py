"""`attncc.attention`: its options, and the faults of softmax, edges and layout that attention kernels are known for."""

import math

import pytest
import torch
from support.attention import assert_attention, check, compilations, poisoned, qkv, references
from support.common import assert_close, nans, randn

import attncc
from attncc.library.reference import reference


def test_new_buffers_are_poisoned(device):
    with poisoned():
        assert nans(1, device=device).new_empty_strided((2, 2), (2, 1)).isnan().all()


def test_the_reference_is_pytorchs_attention():
    q, k, v = (x.double() for x in qkv(5, 9, heads=4, kv_heads=2))
    keep = torch.ones(5, 9, dtype=torch.bool).tril(4).triu(2)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, keep, enable_gqa=True)
    torch.testing.assert_close(reference(q, k, v, window=3)[0], expected)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("q_len", "kv_len"), [(256, 256), (129, 129), (70, 391), (300, 1), (391, 130)])
def test_lengths_and_causal_alignment(q_len, kv_len, causal, device):
    check(*qkv(q_len, kv_len, device, batch=2, heads=4, kv_heads=2), causal=causal)


@pytest.mark.parametrize("window", [1, 100, 129, 258, 2**40])
def test_window_softcap_and_sinks_in_float16(window, device):
    sinks = torch.tensor([2.0, -math.inf], device=device)
    check(*qkv(330, 400, device, dtype=torch.float16), window=window, softcap=3.0, sinks=sinks, scale=0.3)


@pytest.mark.parametrize(("dim", "value_dim"), [(8, 24), (136, 72), (256, 256)])
def test_head_dims(dim, value_dim, device):
    check(*qkv(150, 200, device, dim=dim, value_dim=value_dim), causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize("q_len", [3, 1000])
@pytest.mark.parametrize(
    ("dim", "value_dim"), [(16, 256), (40, 40), (80, 160), (96, 96), (128, 128), (192, 128), (248, 8)]
)
def test_more_head_dims(dim, value_dim, q_len):
    check(*qkv(q_len, 1100, "cuda", dim=dim, value_dim=value_dim), causal=True)


def test_rows_with_no_key_give_zero(device):
    """Whole programs have no step here, between others that do, so barrier phases must not drift."""
    out, lse = check(*qkv(700, 200, device, heads=3), causal=True)
    assert out[:, :, :500].eq(0).all()
    assert lse[:, :, :500].eq(-math.inf).all()


@pytest.mark.parametrize(("batch", "q_len", "kv_len"), [(0, 100, 100), (1, 0, 100), (1, 100, 0), (1, 1, 0), (1, 0, 0)])
def test_zero_lengths(batch, q_len, kv_len, device):
    check(*qkv(q_len, kv_len, device, batch=batch), causal=True)


def test_a_masked_first_tile_before_very_negative_scores(device):
    """The last tile of keys is visited first, and most rows see nothing in it."""
    q, k, v = qkv(256, 260, device)
    q[..., 0], k[..., 0] = 32.0, -64.0
    check(q, k, v, causal=True)


@pytest.mark.parametrize("scale", [0.0, -0.125, 1e-30])
def test_zero_and_negative_scales(scale, device):
    check(*qkv(300, device=device), causal=True, scale=scale)


def test_huge_scores(device):
    """Whole numbers keep the scores exact, so only a fused multiply-add could move the largest off the maximum."""
    q, k, v = qkv(300, device=device)
    check((8 * q).round(), (8 * k).round(), v, causal=True, scale=1e7 / 3)


@pytest.mark.parametrize("rise", [5.0, 12.0, 100.0])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_scores_that_outgrow_a_stale_maximum(dtype, rise, device):
    """Each tile's scores are higher than those of the tile visited before, by up to more than float16 holds."""
    q, k, v = qkv(128, 512, device, dtype=dtype)
    q[..., 0], k[..., 0] = 8.0, rise * (3 - torch.arange(512, device=device) // 128)
    check(q, k, v)


def _misaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


def _amid_nans(x):
    room = nans(*(size + 8 for size in x.shape), device=x.device)
    return room[tuple(slice(8, None) if axis == 3 else slice(1, size + 1) for axis, size in enumerate(x.shape))].copy_(
        x
    )


LAYOUTS = {
    "length before heads": (lambda x: x.transpose(1, 2).contiguous().transpose(1, 2), False),
    "batch innermost": (lambda x: x.permute(2, 1, 0, 3).contiguous().permute(2, 1, 0, 3), False),
    "sliced from among NaNs": (_amid_nans, False),
    "expanded batch and heads": (lambda x: x[:1, :1].expand_as(x), False),
    "expanded rows": (lambda x: x[:, :, :1].expand_as(x), True),
    "transposed": (lambda x: x.mT.contiguous().mT, True),
    "odd row stride": (lambda x: torch.nn.functional.pad(x, (0, 3))[..., :-3], True),
    "misaligned": (_misaligned, True),
}


@pytest.mark.parametrize("q_len", [2, 150])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_are_copied_only_if_they_must_be(layout, q_len, device, monkeypatch):
    arrange, needs_copy = LAYOUTS[layout]
    inputs, copied, clone = [arrange(x) for x in qkv(q_len, 200, device, batch=2)], [], torch.Tensor.clone
    attncc.attention(*inputs, causal=True)  # a call that compiles is rehearsed first, copies and all
    monkeypatch.setattr(torch.Tensor, "clone", lambda x, **options: copied.append(x) or clone(x, **options))
    check(*inputs, causal=True)
    assert len(copied) == 3 * needs_copy


def test_the_output_has_the_order_of_q(device):
    q, k, v = qkv(100, device=device)
    assert attncc.attention(q, k, v).is_contiguous()
    assert attncc.attention(LAYOUTS["length before heads"][0](q), k, v).transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("seed", range(3))
def test_many_more_programs_than_sms(seed, device):
    with attncc.simulation(sms=2, seed=seed):
        check(*qkv(390, device=device, heads=3 if device == "cpu" else 300), causal=True)


@pytest.mark.usefixtures("much_memory")
def test_offsets_past_2_to_the_31(device):
    """Only a little of the storage is touched, so on the CPU only that is allocated."""
    stride = 2**31 + 2**20
    storage = torch.empty(stride + 2**20, dtype=torch.bfloat16, device=device)
    q, k, v = (
        storage.as_strided(x.shape, (stride, 200 * 64, 64, 1), 2**16 * index).copy_(x)
        for index, x in enumerate(qkv(200, device=device, batch=2))
    )
    bias = storage.as_strided((2, 200), (stride, 1), 2**18).copy_(randn(2, 200, device=device, seed=3))
    check(q, k, v, causal=True, score_mod=lambda score, b, h, i, j: score + bias[b, j])
    check(q[:, :, :1], k, v, causal=True)


def test_new_lengths_and_numbers_do_not_recompile(device):
    check(*qkv(130, device=device), causal=True)
    before = compilations()
    check(*qkv(256, 1, device, batch=2, heads=1), causal=True, scale=1)
    check(*qkv(65, 333, device, heads=16, kv_heads=1), causal=True, scale=0.1)
    assert compilations() == before


@pytest.mark.parametrize("q_len", [2, 300])
def test_the_sm100_schedule_computes_the_same(q_len):
    with attncc.simulation(arch="sm100"):
        check(*qkv(q_len, 333, heads=4, kv_heads=2), causal=True)


def _with(**changes):
    return dict(zip("qkv", qkv(8), strict=True)) | changes


MISTAKES = {
    "`q` must be a tensor of shape": _with(q=randn(2, 8, 64)),
    "`v` must be a tensor of shape .* not a list": _with(v=[1]),
    "must all be bfloat16 or all float16": _with(k=randn(1, 2, 8, 64, dtype=torch.float32)),
    "the same head dim": _with(k=randn(1, 2, 8, 32)),
    "may differ only in their head dim": _with(v=randn(1, 2, 9, 64)),
    "at most 512, not 584": _with(v=randn(1, 2, 8, 584)),
    "the heads of k must divide": _with(q=randn(1, 3, 8, 64)),
    "the same batch size": _with(q=randn(2, 2, 8, 64)),
    "`k` on meta": _with(k=randn(1, 2, 8, 64).to("meta")),
    "`window` must be an integer of at least 1, not 0": _with(window=0),
    r"`window` must be an integer .* not \(4, 4\)": _with(window=(4, 4)),
    "`causal` must be True or False": _with(causal="no"),
    "`scale` must be finite": _with(scale=math.nan),
    "`scale` must be a Python number": _with(scale=torch.ones(())),
    "`softcap` must be positive": _with(softcap=0.0),
    r"`sinks` must have the shape \[2\]": _with(sinks=torch.zeros(3)),
    "`sinks` must hold floats": _with(sinks=torch.zeros(2, dtype=torch.int32)),
    "`sinks` must be a tensor": _with(sinks=[0.0, 0.0]),
    "`splits` must be from 1 to 64": _with(splits=65),
    "`kv_lengths` must hold int32 or int64": _with(kv_lengths=torch.ones(1)),
    r"from 0 to 8 keys, not \[9\]": _with(kv_lengths=torch.tensor([9])),
    "names a page outside the 1 that k has": _with(page_table=torch.tensor([[1]])),
    "`page_table` must be a tensor of shape": _with(page_table=torch.tensor([0])),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes(message):
    with pytest.raises(attncc.LaunchError, match=message):
        attncc.attention(**MISTAKES[message])


@pytest.mark.gpu
def test_a_long_sequence():
    q, k, v = qkv(2**15 + 5, device="cuda", dim=128)
    out, lse = attncc.attention(q, k, v, causal=True, return_lse=True)
    assert_attention((out[:, :, -200:], lse[:, :, -200:]), references(q[:, :, -200:], k, v, causal=True))
    assert_close(out[:, :, :200], reference(q[:, :, :200], k[:, :, :200], v[:, :, :200], causal=True)[0])
