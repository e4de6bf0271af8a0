"""`torch.func`, jagged tensors, DTensors, and head dims that need padding."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.attention import check, qkv, relative_error
from support.common import E4M3, assert_close, join_group, randn, slow_unless

import attncc
from attncc import compat
from attncc.library.reference import reference
from library.test_gradients import check as check_backward


@pytest.mark.parametrize(("dim", "value_dim"), slow_unless([(59, 61)], [(59, 61), (100, 64), (64, 3), (1, 1)]))
def test_any_head_dim(dim, value_dim, device):
    inputs = qkv(150, 190, device, dim=dim, value_dim=value_dim)
    assert check(*inputs, causal=True)[0].is_contiguous()
    check_backward(inputs, lambda: dict(causal=True))


@pytest.mark.slow
def test_any_head_dim_in_fp8(device):
    inputs = qkv(150, 190, device, dim=59, dtype=E4M3)
    assert relative_error(attncc.attention(*inputs), reference(*inputs)[0]) < 0.05


def samples(device):
    return [randn(3, 2, 2, 70, 64, device=device, seed=seed) for seed in range(3)]


def test_per_sample_gradients(device):
    """All the samples share k. They pass for batch entries, and sum nothing between them."""
    q, k, v = samples(device)

    def loss(*inputs):
        out, lse = attncc.attention(*inputs, causal=True, return_lse=True)
        return out.float().square().sum() + lse.sum()

    found = torch.func.vmap(torch.func.grad(loss, (0, 1, 2)), (0, None, 2))(q, k[0], v.movedim(0, 2))
    for sample in range(3):
        leaves = [x.clone().requires_grad_() for x in (q[sample], k[0], v[sample])]
        torch.testing.assert_close(tuple(x[sample] for x in found), torch.autograd.grad(loss(*leaves), leaves))


@pytest.mark.slow
def test_samples_with_their_own_biases_and_shared_sinks(device):
    (q, k, v), sinks = samples(device), randn(2, device=device).float()
    biases = randn(3, 2, 70, device=device).float()

    def loss(bias, sinks, q):
        mod = dict(score_mod=lambda score, b, h, i, j: score + bias[b, j])
        return attncc.attention(q, k[0], v[0], sinks=sinks, **mod).float().square().sum()

    found = torch.func.vmap(torch.func.grad(loss, (0, 1)), (0, None, 0))(biases, sinks, q)
    for sample in range(3):
        leaves = [x.clone().requires_grad_() for x in (biases[sample], sinks)]
        expected = torch.autograd.grad(loss(*leaves, q[sample]), leaves)
        torch.testing.assert_close(tuple(x[sample] for x in found), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_autograd_and_a_mod_of_the_batch_entry_around_vmap(device):
    leaves = [x.requires_grad_() for x in samples(device)]

    def attend(*inputs):
        return attncc.attention(*inputs, mask_mod=lambda b, h, i, j: j < 30 + 20 * b)

    outputs = torch.vmap(attend)(*leaves), torch.stack([attend(*x) for x in zip(*leaves, strict=True)])
    assert torch.equal(*outputs)
    assert torch.equal(torch.compile(torch.vmap(attend), backend="aot_eager")(*leaves), outputs[0])
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), leaves) for x in outputs))


@pytest.mark.slow
def test_dropout_follows_the_randomness_of_vmap(device):
    q = samples(device)[0][:1].expand(2, -1, -1, -1, -1)
    for randomness in ("same", "different"):
        out = torch.vmap(lambda x: attncc.attention(x, x, x, dropout=0.5), randomness=randomness)(q)
        assert torch.equal(out[0], out[1]) == (randomness == "same")


def test_the_transforms_that_have_no_rule_are_refused():
    q = samples("cpu")[0][0]

    def loss(x):
        return attncc.attention(x, x, x, causal=True, return_lse=True)[1].sum()

    with pytest.raises(attncc.GradientError, match="no second derivative"):
        torch.func.grad(lambda x: torch.func.grad(loss)(x).sum())(q)
    with pytest.raises(attncc.GradientError, match="no forward-mode"):
        torch.func.jvp(loss, (q,), (q,))


def jagged(sequences):
    return torch.nested.as_nested_tensor(sequences, layout=torch.jagged).transpose(1, 2)


@pytest.mark.parametrize("kv_lengths", slow_unless([None], [None, [20, 70, 5]]))
def test_jagged_tensors(kv_lengths, device):
    """Here `is_causal` puts each sequence's first query at its first key."""
    queries = [randn(n, 2, 64, device=device, seed=n).requires_grad_() for n in (9, 70, 33)]
    keys = [randn(n, 2, 64, device=device) for n in kv_lengths] if kv_lengths else queries
    q = jagged(queries)
    k = jagged(keys) if kv_lengths else q
    out = compat.scaled_dot_product_attention(q, k, k, is_causal=True)
    found = torch.autograd.grad((out * q).values().sum(), queries)
    for own, gradient, query, key in zip(out.unbind(), found, queries, keys, strict=True):
        x, y = (x.double().transpose(0, 1) for x in (query, key))
        expected = F.scaled_dot_product_attention(x, y, y, is_causal=True)
        assert_close(own, expected)
        assert relative_error(gradient, torch.autograd.grad((expected * x).sum(), query)[0]) < 0.01


def test_nested_tensors_that_are_not_jagged_in_their_length():
    x = jagged([randn(n, 2, 64) for n in (9, 7)])
    for inputs in ([x.transpose(1, 2)] * 3, [x, *qkv(9, batch=2)[1:]]):
        with pytest.raises(attncc.LaunchError, match=r"jagged along their third dimension(.|\n)*transpose"):
            compat.scaled_dot_product_attention(*inputs)


def attend_with_mods(q, k, v, sinks, bias):
    mod = dict(score_mod=lambda score, b, h, i, j: score + bias[b, h] * (j - i) / 16)
    return attncc.attention(q, k, v, sinks=sinks, return_lse=True, **mod)


def sharded_rank(rank, folder, layouts):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    join_group(folder, rank, 2 * len(layouts[0]))
    mesh, inputs = init_device_mesh("cpu", (2,) * len(layouts[0])), qkv(70, batch=3, heads=4, kv_heads=2)
    small = [randn(4).float().requires_grad_(), randn(3, 4).float().requires_grad_()]
    plain = [x.clone().requires_grad_() for x in inputs]
    outputs = attend_with_mods(*plain, *small)
    expected = *outputs, *torch.autograd.grad(outputs[0].float().square().sum(), [*plain, *small])
    for layout in layouts:
        placements = [Replicate() if axis is None else Shard(axis) for axis in layout]
        leaves = [distribute_tensor(x, mesh, placements).requires_grad_() for x in inputs]
        out, lse = attend_with_mods(*leaves, *small)
        assert list(out.placements) == [Replicate() if x == Shard(2) else x for x in placements]
        gradients = torch.autograd.grad(out.full_tensor().float().square().sum(), [*leaves, *small])
        actual = *(x.full_tensor() for x in (out, lse, *gradients[:3])), *gradients[3:]
        assert max(map(relative_error, actual, expected)) < 0.005
        dropped = compat.scaled_dot_product_attention(*[torch.ones_like(leaves[0])] * 3, dropout_p=0.5).full_tensor()
        assert len(dropped.flatten(0, 1).flatten(1).unique(dim=0)) == 3 * 4
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize("layouts", [[[0], [1], [2], [None]], [[0, 1], [1, 1]]])
def test_dtensors(layouts, tmp_path):
    """A layout has the axis that each dimension of the mesh shards. Four ranks are more than the heads of keys."""
    torch.multiprocessing.spawn(sharded_rank, (tmp_path, layouts), nprocs=2 * len(layouts[0]))
