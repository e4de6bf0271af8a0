"""Dropout: its values given its mask, the mask's statistics, and how it follows PyTorch's generator."""

import itertools
import math

import pytest
import torch
from support.attention import integers, qkv
from support.common import E4M3, assert_close, randn, slow_unless
from torch._inductor import config as inductor_config
from torch.utils.checkpoint import checkpoint

import attncc
from attncc import compat
from attncc.library.reference import reference
from library.test_gradients import assert_as_good_as_eager
from library.test_sequences import offsets_of, tokens

RATE, SEED = 0.25, 5


def seeded(attend, *inputs, seed=SEED, **options):
    torch.manual_seed(seed)
    return attend(*inputs, **options)


def mask_of(batch, heads, queries, keys, device, rate=RATE, seed=SEED):
    """It depends only on the seed and on a score's place. So it shows where the values are the identity."""
    q, k = (torch.zeros(batch, heads, length, 64, dtype=torch.bfloat16, device=device) for length in (queries, keys))
    columns = torch.eye(keys, keys + -keys % 64).to(k).expand(batch, heads, -1, -1).split(64, 3)
    outputs = [seeded(attncc.attention, q, k, v.contiguous(), dropout=rate, seed=seed) for v in columns]
    return torch.cat(outputs, 3)[..., :keys] != 0


def with_mask(mask, q, k, v, dtype, rate=RATE, **options):
    identity = torch.eye(k.shape[2]).to(k).expand(*k.shape[:2], -1, -1)
    weights, lse = reference(q, k, identity, dtype=dtype, **options)
    return weights * mask / (1 - rate) @ v.to(dtype).repeat_interleave(q.shape[1] // v.shape[1], 1), lse


def check(leaves, options=lambda: {}, plain_options=None, **ours):
    (q, k, *_), plain_options = leaves, plain_options or options
    mask, with_lse = mask_of(*q.shape[:3], k.shape[2], q.device), options(*leaves[3:]).get("softmax", True)

    def attend(q, k, v, *rest):
        result = seeded(attncc.attention, q, k, v, dropout=RATE, return_lse=with_lse, **options(*rest), **ours)
        return result if with_lse else (result, None)

    def plain(dtype, q, k, v, *rest):
        return with_mask(mask, q, k, v, dtype, **plain_options(*rest))

    assert_close(attend(*leaves)[0], plain(torch.float64, *leaves)[0], eager=plain(q.dtype, *leaves)[0])
    assert_as_good_as_eager(attend, plain, leaves, with_lse)


CASES = {
    "causal": (dict(), dict(causal=True), {}),
    "grouped": (dict(heads=4, kv_heads=1, dim=128, batch=2), dict(causal=True), {}),
    "deterministic": (dict(dtype=torch.float16), dict(window=70), dict(deterministic=True)),
    "capped": (dict(dim=256), dict(softcap=5.0), {}),
    "wide": (dict(dim=512, heads=4, kv_heads=2), dict(causal=True), {}),
    "split": (dict(heads=4, kv_heads=2), dict(), dict(splits=2)),
    "without a softmax": (dict(), dict(softmax=False, score_mod=lambda s, b, h, i, j: s.sigmoid() / 64), {}),
}


@pytest.mark.parametrize("name", slow_unless(["causal"], list(CASES)))
def test_both_passes_drop_the_same_weights(name, any_device):
    sizes, options, ours = CASES[name]
    check(qkv(150, 190, any_device, **sizes), lambda: options, **ours)


@pytest.mark.slow
def test_with_sinks_and_a_learned_bias(device):
    leaves = *qkv(150, 190, device), randn(2, device=device).float(), randn(2, 190, device=device).float()
    check(leaves, lambda sinks, bias: dict(sinks=sinks, score_mod=lambda s, b, h, i, j: s + bias[h, j]))


@pytest.mark.slow
def test_with_chosen_keys(device):
    indices = torch.arange(0, 100, 3, device=device).expand(1, 1, 5, -1)
    as_mask = dict(mask_mod=lambda b, h, i, j: j % 3 == 0)
    check(qkv(5, 100, device, heads=4, kv_heads=2), plain_options=lambda: as_mask, kv_indices=indices)


@pytest.mark.slow
def test_a_packed_sequence_drops_as_a_batch_entry_does(device):
    """At a rate of a half, the output of a single key is not rounded. So its dQ is 0, as eager attention's is."""
    lengths, mask = [130, 1, 70], mask_of(3, 2, 130, 130, device, rate=0.5)

    def ours(*inputs):
        out = seeded(attncc.packed_attention, *map(tokens, inputs), offsets_of(lengths, device), dropout=0.5)
        return out.transpose(0, 1)[None], None

    def plain(dtype, *inputs):
        parts = enumerate(zip(lengths, *(x.split(lengths, 2) for x in inputs), strict=True))
        return torch.cat([with_mask(mask[b, None, :, :n, :n], *x, dtype, 0.5)[0] for b, (n, *x) in parts], 2), None

    assert_as_good_as_eager(ours, plain, qkv(sum(lengths), device=device))


def largest_correlation(vectors):
    """Between two of them, in standard deviations of that of independent ones."""
    return (vectors @ vectors.T).fill_diagonal_(0).abs().max().item() / math.sqrt(vectors.shape[1])


@pytest.mark.parametrize("rate", slow_unless([0.5], [0.5, 0.1]))
def test_the_rate_and_independence(rate, device):
    """Each bound is over six standard deviations."""
    length = 2048 if device == "cuda" else 128
    masks = torch.stack([mask_of(2, 2, length, length, device, rate, seed) for seed in (0, 1)])
    z = (~masks).double().sub(rate).div(math.sqrt(rate * (1 - rate))).flatten(0, 2)
    assert z.sum().abs() < 6 * math.sqrt(z.numel())
    assert largest_correlation(z.flatten(1)) < 6  # calls, batch entries and heads
    for rows in (z, z.mT):
        side_by_side = rows.transpose(0, 1).flatten(1)
        assert side_by_side.sum(1).abs().max() < 6.5 * math.sqrt(side_by_side.shape[1])
        assert largest_correlation(side_by_side) < 7
        assert length < 2048 or largest_correlation(rows[0]) < 7.5
    spectrum = torch.fft.rfft2(z).abs().square() / length**2
    assert spectrum.max() < 30


def test_each_call_draws_from_the_generator(device):
    inputs = qkv(150, 190, device)

    def calls():
        return [attncc.attention(*inputs, causal=True, dropout=RATE) for _ in range(3)]

    first, again = seeded(calls), seeded(calls)
    assert all(map(torch.equal, first, again))
    assert not any(itertools.starmap(torch.equal, itertools.combinations(first, 2)))
    assert not attncc.attention(*inputs, causal=True, dropout=1).any()


def test_a_rate_of_0_draws_nothing():
    state = torch.get_rng_state()
    attncc.attention(*qkv(150, 190), causal=True, dropout=0)
    assert torch.equal(state, torch.get_rng_state())


def twice(q, k, v):
    first, second = (attncc.attention(q, k, v, causal=True, dropout=RATE, deterministic=True) for _ in range(2))
    return first.float() - second


def with_gradients(attend, leaves):
    out = seeded(attend, *leaves)
    return out, *torch.autograd.grad(out.square().sum(), leaves)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["checkpoint", "reentrant checkpoint", "compiled", "compiled checkpoint"])
def test_other_ways_to_run_drop_the_same(way, device):
    leaves = [x.requires_grad_() for x in qkv(150, 190, device)]
    expected, attend = with_gradients(twice, leaves), twice
    if "checkpoint" in way:
        attend = lambda *x: checkpoint(twice, *x, use_reentrant="reentrant" in way)  # noqa: E731
    if "compiled" in way:
        backend = "inductor" if device == "cuda" else "aot_eager_decomp_partition"
        attend = torch.compile(attend, fullgraph=True, backend=backend)
    with inductor_config.patch(fallback_random=way == "compiled checkpoint"):  # see the next test
        out = seeded(attend, *leaves)
        out.square().sum().backward()
    assert out.any()
    torch.testing.assert_close((out, *(x.grad for x in leaves)), expected)


@pytest.mark.slow
def test_a_compiled_checkpoint_recomputes_its_own_mask(device):
    """On a GPU, PyTorch gives each random op in it a generator of its own. So the mask is not eager's.

    The output is linear in v. Hence `v . dv` equals `out . dout` if both passes drop alike, and is near 0 if not.
    """
    backend, leaves = "inductor" if device == "cuda" else "aot_eager_decomp_partition", qkv(150, 190, device)
    attend = torch.compile(lambda *x: checkpoint(twice, *x, use_reentrant=False), fullgraph=True, backend=backend)
    first, second = (attend(*leaves[:2], leaves[2].requires_grad_()) for _ in range(2))
    assert not torch.equal(first, second)
    for out in (first, second):
        (dv,) = torch.autograd.grad(out, leaves[2], out.detach())
        assert ((leaves[2].float() * dv).sum() / out.square().sum()).item() == pytest.approx(1, abs=0.01)


@pytest.mark.gpu
def test_a_cuda_graph_draws_at_each_replay():
    inputs, graph = qkv(150, 190, "cuda"), torch.cuda.CUDAGraph()
    expected = seeded(lambda: [attncc.attention(*inputs, causal=True, dropout=RATE) for _ in range(3)])
    with torch.cuda.graph(graph):
        out = attncc.attention(*inputs, causal=True, dropout=RATE)
    torch.manual_seed(SEED)
    for own in expected:
        graph.replay()
        assert torch.equal(out, own)


def test_the_drop_in_functions_have_it(device):
    inputs = qkv(150, device=device)
    expected = seeded(attncc.attention, *inputs, causal=True, dropout=RATE)
    assert torch.equal(seeded(compat.scaled_dot_product_attention, *inputs, None, RATE, True), expected)
    out = seeded(compat.flash_attn_func, *(x.transpose(1, 2) for x in inputs), RATE, causal=True)
    assert torch.equal(out.transpose(1, 2), expected)


@pytest.mark.parametrize("rate", [-0.1, 1.5, math.nan, "0.1", None, integers(0, device="cpu")])
def test_a_bad_rate(rate):
    with pytest.raises(attncc.LaunchError, match="must be a number from 0 to 1"):
        attncc.attention(*qkv(4), dropout=rate)


def test_fp8_has_none():
    with pytest.raises(attncc.LaunchError, match=r"no dropout(.|\n)*bfloat16"):
        attncc.attention(*qkv(4, dtype=E4M3), dropout=RATE)
