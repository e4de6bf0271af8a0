"""`attncc.packed_attention` in FP8. A sequence must get the bits that it would get alone, whatever lies beside it."""

import itertools
import math

import pytest
import torch
from support.attention import integers, poisoned, relative_error
from support.common import E4M3, randn

import attncc
from attncc.library.reference import reference

Q_LENGTHS, KV_LENGTHS = (130, 0, 70, 200, 65), (130, 40, 300, 256, 0)


def packed(lengths, heads, seed, device, outside=5):
    """Tokens, of which those before the first sequence and after the last are NaN, and their offsets."""
    offsets = list(itertools.accumulate(lengths, initial=outside))
    x = randn(offsets[-1] + outside, heads, 64, seed=seed, device=device)
    x[:outside] = x[offsets[-1] :] = math.nan
    return x, integers(*offsets, device=device)


def inputs(device):
    (q, q_offsets), (k, kv_offsets) = packed(Q_LENGTHS, 4, 0, device), packed(KV_LENGTHS, 2, 1, device)
    return q, k, packed(KV_LENGTHS, 2, 2, device)[0], q_offsets, kv_offsets


def sequence(x, offsets, b):
    return x[offsets[b] : offsets[b + 1]].transpose(0, 1)[None]


def test_each_sequence_is_as_if_it_were_alone(any_device):
    q, k, v, q_offsets, kv_offsets = inputs(any_device)
    v[kv_offsets[2] : kv_offsets[3]] *= 1e6  # which would swamp a neighbour that shared its scale
    with poisoned():
        out = attncc.packed_attention(q, k, v, q_offsets, kv_offsets, causal=True, precision="fp8")
    for b in (0, 2, 3):
        own = sequence(q, q_offsets, b), sequence(k, kv_offsets, b), sequence(v, kv_offsets, b)
        assert relative_error(sequence(out, q_offsets, b), reference(*own, causal=True)[0]) < 0.06
        assert torch.equal(sequence(out, q_offsets, b), attncc.attention(*own, causal=True, precision="fp8"))
    assert not out[: q_offsets[0]].any() and not out[q_offsets[4] :].any()


def test_fp8_inputs_have_a_scale_for_each_sequence_and_head(device):
    *wide, q_offsets, kv_offsets = inputs(device)
    narrow, offsets = [x.to(E4M3) for x in wide], (q_offsets, kv_offsets, kv_offsets)
    scales = [randn(5, x.shape[1], seed=i, dtype=torch.float32, device=device).sigmoid() for i, x in enumerate(wide)]
    named = dict(zip(("q_scale", "k_scale", "v_scale"), scales, strict=True))
    out = attncc.packed_attention(*narrow, q_offsets, kv_offsets, **named)
    for b in (0, 2, 3):
        meant = [
            sequence(x.double(), at, b) * by[b, :, None, None]
            for x, at, by in zip(narrow, offsets, scales, strict=True)
        ]
        assert relative_error(sequence(out, q_offsets, b), reference(*meant)[0]) < 0.06
        by_head = {name: x[b, None] for name, x in named.items()}
        alone = attncc.attention(*(sequence(x, at, b) for x, at in zip(narrow, offsets, strict=True)), **by_head)
        assert torch.equal(sequence(out, q_offsets, b), alone)
    with pytest.raises(attncc.LaunchError, match=r"`k_scale` must be a number, or of shape \[5, 2\]"):
        attncc.packed_attention(*narrow, q_offsets, kv_offsets, k_scale=scales[1][:3])


def test_paged_keys(device):
    q, k, v, q_offsets, kv_offsets = inputs(device)
    table = torch.arange(5 * 7, device=device).flip(0).view(5, 7)
    pools = torch.full((2, 5 * 7, 2, 48, 64), math.nan, dtype=q.dtype, device=device)
    for b, length in enumerate(KV_LENGTHS):
        at = torch.arange(length, device=device)
        for pool, x in zip(pools, (k, v), strict=True):
            pool[table[b, at // 48], :, at % 48] = x[kv_offsets[b] : kv_offsets[b + 1]]
    options = dict(causal=True, precision="fp8")
    out = attncc.packed_attention(q, *pools, q_offsets, kv_offsets, page_table=table, **options)
    assert torch.equal(out, attncc.packed_attention(q, k, v, q_offsets, kv_offsets, **options))


def test_it_is_an_op_whose_gradient_is_refused(device):
    q, *others = inputs(device)

    def call(q, *others):
        return attncc.packed_attention(q, *others, causal=True, precision="fp8")

    out = torch.compile(call, fullgraph=True, backend="aot_eager")(q.requires_grad_(), *others)
    assert torch.equal(out, call(q.detach(), *others))
    with pytest.raises(attncc.GradientError, match="FP8 attention is forward only"):
        out.sum().backward()


@pytest.mark.parametrize("offsets", [(0,), (0, 0, 0)])
def test_no_sequence_has_a_token(offsets, device):
    q, k, v, *_ = inputs(device)
    out = attncc.packed_attention(q, k, v, integers(*offsets, device=device), causal=True, precision="fp8")
    assert out.shape == q.shape and not out.any()
