"""Every op describes itself truly to PyTorch, whatever the layouts and options, and its gradients are right."""

import random

import pytest
import torch
import torch.nn.functional as F
from support.attention import integers, qkv, relative_error
from support.common import randn, slow_unless
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import attncc
from attncc.library.reference import reference

ORDERS = (0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (1, 2, 0, 3), (0, 1, 3, 2), (0, 3, 2, 1)


def laid_out(x, rng):
    """The same values, with the dimensions in some order in memory, perhaps with gaps, and perhaps misaligned."""
    order, spare, shift = rng.choice(ORDERS), rng.choice([0, 3, 8]), rng.choice([0, 0, 1, 8])
    padded = F.pad(x.permute(order), (0, spare))
    moved = torch.cat([x.new_zeros(shift), padded.flatten()])[shift:].view(padded.shape)
    return moved[..., : x.shape[order[-1]]].permute([order.index(axis) for axis in range(4)])


class Calls(TorchDispatchMode):
    """Notes the calls of attncc's ops."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "attncc":
            self.seen.append((func, args, kwargs or {}))
        return func(*args, **kwargs or {})


def variant(name, q_len, device):
    """Options for attncc, and the same for the reference."""
    owner, slopes = torch.arange(90, device=device) // 50, randn(4, device=device, dtype=torch.float32) / 30
    mods = dict(score_mod=lambda s, b, h, i, j: s + slopes[h] * j, mask_mod=lambda b, h, i, j: owner[i] == owner[j])
    if name == "live tiles":
        return mods | dict(mask_mod=attncc.live_tiles(mods["mask_mod"], 2, 4, q_len, 90, device)), mods
    if name == "a cache":
        lengths = integers(90, 7, 30, 7, device=device)[::2]
        return dict(kv_lengths=lengths, splits=2), dict(mask_mod=lambda b, h, i, j: j < lengths[b])
    options = dict(window=50, softcap=4.0, sinks=slopes) if name == "sinks" else dict(causal=True)
    return options | {"fp8": dict(precision="fp8"), "deterministic": dict(deterministic=True)}.get(name, {}), options


CASES = [(seed, "causal") for seed in range(6)] + list(enumerate(["live tiles", "fp8", "a cache", "sinks"] * 2, 6))
CASES += [(14, "deterministic"), (15, "packed"), (16, "packed")]


@pytest.mark.parametrize(("seed", "name"), slow_unless([CASES[0], CASES[7]], CASES))
def test_ops_and_gradients_over_layouts(seed, name, device):
    rng = random.Random(seed)
    q_len, batch = 90 if name == "packed" else rng.choice([70, 70, 1]), 1 if name == "packed" else 2
    plain = qkv(q_len, 90, device, batch=batch, heads=4, kv_heads=2)
    leaves = [laid_out(x, rng).requires_grad_(name != "fp8") for x in plain]
    upstream = laid_out(randn(*plain[0].shape, device=device, seed=7), rng)
    with Calls() as calls:
        ours, theirs = variant(name, q_len, device)
        if name == "packed":
            tokens = (x[0].transpose(0, 1) for x in leaves)
            out = attncc.packed_attention(*tokens, integers(0, 90, device=device), **ours).transpose(0, 1)[None]
        else:
            out = attncc.attention(*leaves, **ours)
        actual = [out] if name == "fp8" else [out, *torch.autograd.grad(out, leaves, upstream)]

    exact = [x.double().requires_grad_() for x in plain]
    expected = [out := reference(*exact, **theirs)[0], *torch.autograd.grad(out, exact, upstream.double())]
    assert all(
        relative_error(*pair) < (0.08 if name == "fp8" else 0.01) for pair in zip(actual, expected, strict=False)
    )

    assert len(calls.seen) == {"fp8": 1, "live tiles": 3}.get(name, 2)
    for op, args, kwargs in calls.seen:
        if op is not torch.ops.attncc.attention.default:  # the others have no derivative
            args = tree_map_only(torch.Tensor, torch.Tensor.detach, args)
        torch.library.opcheck(op, args, kwargs, rtol=1e-2, atol=1e-2)  # dQ is added up in any order


def heads_of_a_fused_projection(x):
    """It also has a gate for each head, so its rows are not aligned."""
    return [part.unflatten(-1, (2, 64)).transpose(1, 2) for part in x.split(128, -1)[:3]]


def test_a_compiled_layer_trains_on_inputs_that_are_copied(device):
    def layer(x):
        return attncc.attention(*heads_of_a_fused_projection(x), causal=True).transpose(1, 2).flatten(2)

    x = randn(1, 96, 386, device=device).requires_grad_()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor")
    assert torch.equal(compiled(x), layer(x))
    exact = reference(*heads_of_a_fused_projection(x), causal=True)[0]
    assert relative_error(*(torch.autograd.grad(out.square().sum(), x)[0] for out in (compiled(x), exact))) < 0.01
