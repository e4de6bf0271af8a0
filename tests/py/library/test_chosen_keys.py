"""`kv_indices`, and `LiveTiles` from lists of blocks."""

import pytest
import torch
from support.attention import assert_attention, integers, poisoned, qkv, references
from support.common import randn, slow_unless

import attncc
from attncc.library.planning import backward as planning
from attncc.library.reference import reference
from library.test_gradients import assert_as_good_as_eager
from library.test_gradients import check as check_backward
from library.test_wide_heads import pool_of


def chosen(*shape, among, device):
    """Distinct numbers in any order, of which a fifth are -1. The second row has nothing else."""
    generator = torch.Generator().manual_seed(0)
    indices = torch.rand(*shape[:-1], among, generator=generator).topk(shape[-1]).indices
    indices[torch.rand(shape, generator=generator) < 0.2] = -1
    indices[:, :, 1:2] = -1
    return indices.to(device)


def as_mask(indices, q, among, side=1, inner=None):
    table = indices.new_zeros((*indices.shape[:3], among + 1), dtype=torch.bool).scatter(3, indices.long() + 1, True)
    table = table[..., 1:].repeat_interleave(q.shape[1] // indices.shape[1], 1).expand(len(q), -1, -1, -1)
    return lambda b, h, i, j: table[b, h, i // side, j // side] & (inner is None or inner(b, h, i, j))


def check(q, k, v, indices, splits=None, mask_mod=None, **options):
    with poisoned():
        actual = attncc.attention(
            q, k, v, kv_indices=indices, splits=splits, mask_mod=mask_mod, return_lse=True, **options
        )
    mask_mod = as_mask(indices, q, k.shape[2], inner=mask_mod)
    assert_attention(actual, references(q, k, v, mask_mod=mask_mod, **options))


@pytest.mark.parametrize(("heads", "dtype"), slow_unless([(6, torch.int32)], [(6, torch.int32), (140, torch.int64)]))
def test_each_query_has_its_own_keys(heads, dtype, any_device):
    inputs = qkv(5, 300, any_device, batch=2, heads=heads, kv_heads=2)
    indices, sinks = (
        chosen(2, 2, 5, 150, among=300, device=any_device).to(dtype),
        randn(heads, device=any_device).float(),
    )
    for splits in (1, 2):
        check(*inputs, indices, splits, sinks=sinks)


def test_keys_that_nobody_chose_are_never_read(device):
    q, k, v = qkv(5, 300, device, batch=2, heads=6, kv_heads=2)
    indices, sinks = chosen(2, 2, 5, 150, among=150, device=device).int(), randn(6, device=device).float()
    indices = torch.where(indices < 0, -1, 2 * indices + 1)
    expected = attncc.attention(q, k, v, kv_indices=indices, sinks=sinks)
    k[:, :, ::2] = v[:, :, ::2] = torch.nan
    assert torch.equal(attncc.attention(q, k, v, kv_indices=indices, sinks=sinks), expected)


@pytest.mark.slow
def test_one_list_serves_all_heads_with_a_causal_mask_and_mods(device):
    inputs, bias = qkv(70, 100, device, batch=2, heads=4, kv_heads=2), randn(4, 100, device=device).float()
    indices = chosen(1, 1, 70, 80, among=100, device=device)[..., ::2]
    mods = dict(score_mod=lambda score, b, h, i, j: score + bias[h, j], mask_mod=lambda b, h, i, j: (i + j + b) % 3 > 0)
    check(*inputs, indices, causal=True, **mods)


@pytest.mark.parametrize("queries", slow_unless([], [3, 66]))
def test_a_paged_latent_cache(queries, any_device):
    q, cache, _ = qkv(queries, 192, any_device, batch=2, heads=64, kv_heads=1, dim=576)
    pool, table = pool_of(cache, lengths := integers(150, 192, device=any_device), page=16)
    indices = chosen(2, 1, queries, 70, among=150, device=any_device)
    actual = attncc.attention(
        q, pool, pool[..., :512], kv_indices=indices, kv_lengths=lengths, page_table=table, return_lse=True
    )
    assert_attention(actual, references(q, cache, cache[..., :512], mask_mod=as_mask(indices, q, 192)))


def test_keys_before_a_window_are_not_read(device):
    (q, k, v), indices = qkv(2, 100, device), chosen(1, 1, 2, 90, among=100, device=device)
    expected = references(q, k, v, window=30, mask_mod=as_mask(indices, q, 100))
    v[:, :, :69] = torch.nan
    assert_attention(attncc.attention(q, k, v, kv_indices=indices, window=30, return_lse=True), expected)


def test_a_key_that_is_listed_twice_counts_twice(device):
    q, k, v = qkv(1, 8, device)
    keys = integers(3, 5, 3, device=device)
    actual = attncc.attention(q, k, v, kv_indices=keys[None, None, None], return_lse=True)
    assert_attention(actual, references(q, k[:, :, keys], v[:, :, keys]))


def test_no_keys_give_zeros(device):
    for keys, indices in ((8, torch.empty(1, 2, 3, 0)), (0, torch.full((1, 2, 3, 4), -1))):
        leaves = [x.requires_grad_() for x in qkv(3, keys, device)]
        out = attncc.attention(*leaves, kv_indices=indices.to(device, torch.int32))
        assert not any(x.any() for x in (out, *torch.autograd.grad(out.sum(), leaves)))


def check_gradients(leaves, indices, options=lambda: {}):
    def ours(q, k, v, *rest):
        return attncc.attention(q, k, v, kv_indices=indices, return_lse=True, **options(*rest))

    def plain(dtype, q, k, v, *rest):
        return reference(q, k, v, dtype=dtype, mask_mod=as_mask(indices, q, k.shape[2]), **options(*rest))

    assert_as_good_as_eager(ours, plain, leaves, with_lse=True)


SIZES = [(6, 64, 64), (80, 576, 512), (2, 72, 128)]


@pytest.mark.parametrize(("heads", "dim", "value_dim"), slow_unless(SIZES[:1], SIZES))
def test_gradients(heads, dim, value_dim, device):
    inputs = qkv(5, 100, device, batch=2, heads=heads, kv_heads=2, dim=dim, value_dim=value_dim)
    leaves = *inputs, randn(heads, device=device).float()
    check_gradients(leaves, chosen(2, 2, 5, 40, among=100, device=device), lambda sinks: dict(sinks=sinks))


def test_gradients_of_a_mods_tensors(device):
    leaves = (
        *qkv(5, 100, device, heads=4, kv_heads=1),
        randn(4, device=device).float() / 32,
        randn(100, device=device).float(),
    )

    def options(slopes, bias):
        return dict(causal=True, score_mod=lambda score, b, h, i, j: score + slopes[h] * (j - i) + bias[j])

    check_gradients(leaves, chosen(1, 1, 5, 40, among=100, device=device), options)


def test_gradients_reach_the_pages_of_a_pool(device):
    q, k, v = qkv(3, 64, device, batch=2)
    table, indices = integers([5, 0, 2, 7], [1, 3, 6, 4], device=device), chosen(2, 2, 3, 20, among=64, device=device)
    pools = [x.unflatten(2, (4, 16)).transpose(1, 2).flatten(0, 1) for x in (k, v)]

    def plain(dtype, q, *pools):
        keys = (x[table].transpose(1, 2).flatten(2, 3) for x in pools)
        return reference(q, *keys, dtype=dtype, mask_mod=as_mask(indices, q, 64))

    def ours(*inputs):
        return attncc.attention(*inputs, kv_indices=indices, page_table=table, return_lse=True)

    assert_as_good_as_eager(ours, plain, [q, *pools])


@pytest.mark.slow
def test_under_torch_compile(device):
    leaves, indices = [x.requires_grad_() for x in qkv(5, 300, device)], chosen(1, 2, 5, 40, among=300, device=device)
    blocks = integers([[[2, 0]]], device=device)

    def attend(*inputs):
        tiles = attncc.LiveTiles.from_blocks(blocks, 5, 300)
        return attncc.attention(*inputs, kv_indices=indices) + attncc.attention(*inputs, mask_mod=tiles)

    outputs = attend(*leaves), torch.compile(attend, fullgraph=True, backend="aot_eager")(*leaves)
    assert torch.equal(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), leaves) for out in outputs))


@pytest.mark.gpu
def test_memory_is_linear_in_the_length():
    leaves = [x.requires_grad_() for x in qkv(2**19, device="cuda", heads=1)]
    blocks = (torch.arange(2**12, device="cuda")[:, None] - torch.arange(2, device="cuda")).clamp(min=-1)[None, None]
    indices = torch.randint(2**19, (1, 1, 2**19, 8), dtype=torch.int32, device="cuda")
    for options in (dict(kv_indices=indices), dict(mask_mod=attncc.LiveTiles.from_blocks(blocks, 2**19, 2**19))):
        for _ in range(2):  # a call that compiles is rehearsed first, with buffers of its own
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            torch.autograd.grad(attncc.attention(*leaves, **options), leaves, leaves[0].detach())
        assert torch.cuda.max_memory_allocated() - before < 9 * leaves[0].nbytes


GOOD = torch.zeros(1, 2, 3, 4, dtype=torch.int32)
MISTAKES = {
    r"`kv_indices\[0, 0, 0, 0\]` is 8, and that sequence has 8 keys": dict(kv_indices=GOOD + 8),
    "is -2": dict(kv_indices=GOOD - 2),
    "int32 or int64": dict(kv_indices=GOOD.float()),
    r"with \[1, 2, 3\] first, not \[1, 2, 2, 4\]": dict(kv_indices=GOOD[:, :, :2]),
    r"not \[2, 3, 4\]": dict(kv_indices=GOOD[0]),
    "must be a tensor": dict(kv_indices=[0]),
    "cannot take `kv_indices`": dict(kv_indices=GOOD, precision="fp8"),
    "both list the keys": dict(kv_indices=GOOD, mask_mod=attncc.LiveTiles.from_blocks(GOOD[:, :, :1], 3, 8)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes(message):
    with pytest.raises(attncc.LaunchError, match=message):
        attncc.attention(*qkv(3, 8), **MISTAKES[message])


def test_gradients_that_must_repeat_are_refused():
    out = attncc.attention(*[x.requires_grad_() for x in qkv(3, 8)], kv_indices=GOOD, deterministic=True)
    with pytest.raises(attncc.GradientError, match=r"no fixed order(.|\n)*choose them by a `mask_mod`"):
        out.sum().backward()


@pytest.mark.parametrize("are_long", [False, True])
def test_blocks_for_each_head_of_keys(are_long, device, monkeypatch):
    """A block that is named twice counts once. The backward pass packs long lists end to end."""
    monkeypatch.setattr(planning, "LIST_WIDTH", 2 if are_long else planning.LIST_WIDTH)
    planning.plan_for.cache_clear()
    leaves, blocks = qkv(300, 700, device, heads=4, kv_heads=2), chosen(1, 2, 3, 3, among=6, device=device)
    blocks[..., 2] = blocks[..., 0]
    mask_mod, tiles = as_mask(blocks, leaves[0], 6, side=128), attncc.LiveTiles.from_blocks(blocks, 300, 700)
    actual = attncc.attention(*leaves, mask_mod=tiles, return_lse=True)
    assert_attention(actual, references(*leaves, mask_mod=mask_mod))
    check_backward(leaves, lambda: dict(mask_mod=mask_mod), mask_mod=tiles)
    planning.plan_for.cache_clear()


@pytest.mark.parametrize(("queries", "dim"), slow_unless([(1, 64)], [(1, 64), (600, 64), (300, 512)]))
def test_large_blocks_with_a_mask(queries, dim, device):
    def inner(b, h, i, j):
        return (i + j) % 5 > 0

    inputs = qkv(queries, 1500, device, batch=2, heads=4, kv_heads=2, dim=dim)
    blocks = chosen(2, 2, -(-queries // 256), 4, among=6, device=device)
    tiles = attncc.LiveTiles.from_blocks(blocks, queries, 1500, block_size=256, mask_mod=inner)
    actual = attncc.attention(*inputs, mask_mod=tiles, causal=True, return_lse=True)
    assert_attention(actual, references(*inputs, causal=True, mask_mod=as_mask(blocks, inputs[0], 6, 256, inner)))


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("must lie from -1 to 1, not from 2 to 2", (GOOD + 2, 300, 256)),
        (r"200 queries make 2 block\(s\) of 128, but `blocks` has lists for 3", (GOOD, 200, 256)),
        ("a multiple of 128(.|\n)*`kv_indices`", (GOOD, 192, 256, 64)),
        ("int32 or int64", (GOOD.bool(), 300, 256)),
        ("must be a tensor of shape", (GOOD[0], 300, 256)),
    ],
)
def test_mistakes_in_blocks(message, arguments):
    with pytest.raises(attncc.LaunchError, match=message):
        attncc.LiveTiles.from_blocks(*arguments)
