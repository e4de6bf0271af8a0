"""Attention with `softmax=False`, in both passes, against float64 and against eager attention's error."""

import datetime
import itertools
import math
import os
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from codegen.test_codegen import main_loops
from codegen.test_library_codegen import launches
from support.attention import integers, poisoned, qkv, relative_error
from support.common import randn, remarks, slow_unless

import attncc
from attncc.emitter.spills import early_reload
from attncc.library.planning import backward_tiles
from attncc.library.reference import reference
from library.test_opcheck import Calls

slow = pytest.mark.slow


def sigmoid(score, b, h, i, j):
    return torch.sigmoid(score - 2)


def relu(score, b, h, i, j):
    return torch.relu(score) / 16


def silu(score, b, h, i, j):
    return F.silu(score) / 16


def oracle(q, k, v, *, causal=False, window=None, scale=None, softcap=None, score_mod=None, mask_mod=None):
    """It computes in the type of its inputs, but for the mod, which has at least float32."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    weights = (q @ k.mT).to(torch.promote_types(q.dtype, torch.float32))
    weights = weights * (q.shape[3] ** -0.5 if scale is None else scale)
    b, h, i, j = torch.meshgrid(*(torch.arange(size, device=q.device) for size in weights.shape), indexing="ij")
    if softcap:
        weights = softcap * torch.tanh(weights / softcap)
    if score_mod:
        weights = score_mod(weights, b, h, i, j)
    if mask_mod:
        weights = weights.where(mask_mod(b, h, i, j), 0)
    if causal or window:
        distance = (i - q.shape[2]) - (j - k.shape[2])
        weights = weights.where((distance >= 0) & (distance < (window or math.inf)), 0)
    return weights.to(q.dtype) @ v


def unnormalised(*inputs, **options):
    return attncc.attention(*inputs, softmax=False, **options)


def results(attend, leaves, trains=True):
    """The output, and the gradients of a random weighting of it."""
    leaves = [x.detach().requires_grad_(trains) for x in leaves]
    out = attend(*leaves)
    if not trains:
        return [out]
    upstream = randn(*out.shape, device=out.device, seed=11).to(out.dtype)
    return [out, *torch.autograd.grad(out, leaves, upstream, allow_unused=True, materialize_grads=True)]


def assert_like(ours, plain, leaves, trains=True):
    """Scratch starts as NaN, without that making the backward pass deterministic."""
    with poisoned(), mock.patch("torch.are_deterministic_algorithms_enabled", lambda: False):
        actual = results(ours, leaves, trains)
    exact, eager = results(plain, [x.double() for x in leaves], trains), results(plain, leaves, trains)
    for index, (own, wanted, peer) in enumerate(zip(actual, exact, eager, strict=True)):
        assert (own.shape, own.dtype) == (peer.shape, peer.dtype)
        if own.numel():
            limit = 2 * (peer - wanted).abs().max() + torch.finfo(leaves[0].dtype).eps / 2 * wanted.abs().max()
            assert (own - wanted).abs().max() <= limit, f"result {index}"
        if own.ndim == 4:  # a query without keys, or a key that no query sees
            assert not own[(wanted == 0).all(-1)].any(), f"result {index}"
    return actual


def check(leaves, options, trains=True, **ours):
    """`ours` are for attncc alone."""
    return assert_like(lambda *x: unnormalised(*x, **options | ours), lambda *x: oracle(*x, **options), leaves, trains)


@pytest.mark.parametrize(("q_len", "kv_len"), [(200, 200), (70, 200), (200, 70), (70, 0), (0, 5)])
def test_causal_sigmoid_with_grouped_heads(q_len, kv_len, any_device):
    """A key past the end has a score of 0, and so would have a weight. With more queries, the first have no keys."""
    check(qkv(q_len, kv_len, any_device, heads=4, kv_heads=2), dict(causal=True, score_mod=sigmoid))


VARIANTS = {
    "no mod": {},
    "negative scale": dict(causal=True, scale=-0.3),
    "softcap": dict(window=100, softcap=2.0),
    "softcap and mod": dict(softcap=2.0, score_mod=sigmoid),
    "relu": dict(window=100, score_mod=relu),
    "rows without keys": dict(score_mod=silu, mask_mod=lambda b, h, i, j: (i % 3 != 0) & (j % 200 < 150)),
    "decay": dict(causal=True, score_mod=lambda s, b, h, i, j: s * torch.exp2((j - i) / (8 + h))),
    "positions alone": dict(causal=True, score_mod=lambda s, b, h, i, j: 1 / (1 + (i - j).abs())),
    "a constant": dict(causal=True, score_mod=lambda s, b, h, i, j: torch.ones_like(s)),
}


@slow
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("name", VARIANTS)
def test_variants(name, deterministic, any_device):
    check(qkv(200, 270, any_device), VARIANTS[name], deterministic=deterministic)


@slow
@pytest.mark.parametrize("score_mod", [None, silu])
@pytest.mark.parametrize("dims", [(24, 40), (96, 96), (128, 128), (192, 128), (256, 128), (256, 256)], ids=str)
def test_head_dims_in_float16(dims, score_mod, any_device):
    leaves = qkv(150, 170, any_device, heads=1, dim=dims[0], value_dim=dims[1], dtype=torch.float16)
    check(leaves, dict(causal=True, score_mod=score_mod))


@slow
@pytest.mark.parametrize("name", ["decay", "positions alone"])
def test_slopes_that_ignore_the_score_fit_beside_wide_heads(name, any_device):
    """On sm100 the backward pass then has no tensor memory to spare."""
    check(qkv(150, 170, any_device, heads=1, dim=128), VARIANTS[name])


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("junk", slow_unless([math.inf], [math.inf, math.nan]))
def test_what_the_mod_gives_for_a_hidden_key_does_not_count(junk, deterministic, device):
    """The slope is junk there too, as is everything past the ends of the sequences."""

    def score_mod(score, b, h, i, j):
        return score * torch.where((j <= i) & (j > i - 50) & (j % 7 != 3) & (i < 150), 0.25, junk)

    options = dict(window=50, mask_mod=lambda b, h, i, j: j % 7 != 3, score_mod=lambda s, b, h, i, j: s / 4)
    check(qkv(150, device=device), options, score_mod=score_mod, deterministic=deterministic)


@slow
def test_hstu_learns_its_bias(any_device):
    def options(table, gains):
        def score_mod(score, b, h, i, j):
            return F.silu(score + table[(i - j).clamp(0, 16), h]) * gains[h]

        return dict(causal=True, score_mod=score_mod)

    learned = [randn(*shape, device=any_device, dtype=torch.float32, seed=5) for shape in ((17, 2), (2,))]
    assert_like(
        lambda *x: unnormalised(*x[:3], **options(*x[3:])),
        lambda *x: oracle(*x[:3], **options(*x[3:])),
        [*qkv(140, 150, any_device), *learned],
    )


@slow
def test_an_index_out_of_range_is_still_found():
    table = torch.ones(20)
    with pytest.raises(attncc.SimulationError, match=r"shape \[20\] out of range"):
        unnormalised(*qkv(70), causal=True, score_mod=lambda s, b, h, i, j: s * table[i - j])


@slow
@pytest.mark.parametrize("searched_once", [False, True])
def test_a_mask_that_reads_tensors(searched_once, any_device):
    owner = torch.arange(400, device=any_device) // 270

    def mask_mod(b, h, i, j):
        return owner[i] == owner[j]

    given = attncc.live_tiles(mask_mod, 1, 2, 400, 400, any_device) if searched_once else mask_mod
    check(qkv(400, device=any_device), dict(score_mod=sigmoid, mask_mod=mask_mod), mask_mod=given)


@slow
def test_a_packed_batch(any_device):
    """One sequence is empty, and some tokens lie outside every sequence."""
    offsets, options = (3, 150, 150, 151, 290), dict(causal=True, score_mod=sigmoid)

    def ours(*inputs):
        tokens = (x[0].transpose(0, 1) for x in inputs)
        out = attncc.packed_attention(*tokens, integers(*offsets, device=any_device), softmax=False, **options)
        return out.transpose(0, 1)[None]

    def plain(*inputs):
        outs = [oracle(*(x[:, :, a:b] for x in inputs), **options) for a, b in itertools.pairwise(offsets)]
        return F.pad(torch.cat(outs, 2), (0, 0, 3, 10))

    assert_like(ours, plain, qkv(300, device=any_device, heads=4, kv_heads=2))


def with_lengths(lengths, **options):
    """The oracle for a cache."""

    def plain(q, k, v):
        return torch.cat([oracle(q[[b]], k[[b], :, :n], v[[b], :, :n], **options) for b, n in enumerate(lengths)])

    return plain


def with_unused_slots(x, lengths):
    unused = torch.arange(x.shape[2], device=x.device) >= lengths[:, None]
    return x.masked_fill(unused[:, None, :, None], math.nan)


@pytest.mark.parametrize(("page_size", "splits"), slow_unless([(64, 3)], [(64, 3), (64, 1), (16, 2), (128, None)]))
def test_decoding_from_pages(page_size, splits, any_device):
    lengths, options = (300, 0, 70), dict(causal=True, score_mod=sigmoid)
    kv_lengths = integers(*lengths, device=any_device)
    table = torch.arange(3 * 384 // page_size, device=any_device).flip(0).view(3, -1)

    def pool(x):
        pages = with_unused_slots(x, kv_lengths).unflatten(2, (-1, page_size))
        return pages.transpose(1, 2).flatten(0, 1).flip(0)

    def ours(q, k, v):
        return unnormalised(q, pool(k), pool(v), kv_lengths=kv_lengths, page_table=table, splits=splits, **options)

    leaves = qkv(2, 384, any_device, batch=3, heads=4, kv_heads=2)
    assert_like(ours, with_lengths(lengths, **options), leaves, trains=False)


@slow
@pytest.mark.parametrize("q_len", [3, 100])
def test_gradients_through_a_cache(q_len, device):
    kv_lengths = integers(200, 70, device=device)

    def ours(q, *cache):
        cache = (with_unused_slots(x, kv_lengths) for x in cache)
        return unnormalised(q, *cache, kv_lengths=kv_lengths, score_mod=sigmoid)

    assert_like(ours, with_lengths((200, 70), score_mod=sigmoid), qkv(q_len, 260, device, batch=2))


@slow
def test_few_keys_add_to_dq_itself(device, monkeypatch):
    monkeypatch.setattr(backward_tiles, "_FEWEST_DIRECT_ROWS", 0)
    check(qkv(333, 77, device), dict(score_mod=sigmoid))


@slow
def test_deterministic_gradients_repeat(device):
    leaves = qkv(4000 if device == "cuda" else 300, device=device, heads=4, kv_heads=1)
    first, second = (check(leaves, dict(causal=True, score_mod=sigmoid), deterministic=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.gpu
@pytest.mark.parametrize("score_mod", [None, sigmoid])
@pytest.mark.parametrize("dim", [64, 128])
def test_more_programs_than_sms(dim, score_mod):
    check(qkv(1500, device="cuda", batch=2, heads=16, kv_heads=8, dim=dim), dict(causal=True, score_mod=score_mod))


def layer(q, k, v):
    return attncc.attention(q, k, v, causal=True, score_mod=sigmoid, softmax=False)


def test_torch_compile(device):
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor")
    leaves = qkv(70, 200, device, heads=4, kv_heads=2)
    pairs = zip(results(compiled, leaves), results(layer, leaves), strict=True)
    assert all(relative_error(*pair) < 1e-3 for pair in pairs)  # dQ is added up in any order


@slow
def test_the_ops_describe_themselves_truly(device):
    with Calls() as calls:
        results(layer, qkv(70, 200, device, heads=4, kv_heads=2))
    (forward, backward) = calls.seen
    torch.library.opcheck(*forward, rtol=1e-2, atol=1e-2)  # dQ is added up in any order
    torch.library.opcheck(*backward, test_utils=("test_schema", "test_faketensor"))


def one_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(minutes=5), world_size=2, rank=rank)
    rows, options = slice(150, None) if rank else slice(150), dict(causal=True, score_mod=sigmoid)
    upstream, whole = randn(1, 2, 260, 64, seed=9), [x.double().requires_grad_() for x in qkv(260)]
    shards = [x[:, :, rows].requires_grad_() for x in qkv(260)]
    out, exact = attncc.context_parallel_attention(*shards, softmax=False, **options), oracle(*whole, **options)
    actual = out, *torch.autograd.grad(out, shards, upstream[:, :, rows])
    expected = exact, *torch.autograd.grad(exact, whole, upstream.double())
    dist.destroy_process_group()
    assert all(relative_error(x, y[:, :, rows]) < 0.01 for x, y in zip(actual, expected, strict=True))


@slow
def test_context_parallelism(tmp_path):
    torch.multiprocessing.spawn(one_rank, (tmp_path,), nprocs=2)


@pytest.mark.parametrize("name", VARIANTS)
def test_the_reference_agrees_with_the_oracle(name):
    inputs = qkv(40, 60, heads=4, kv_heads=2, dtype=torch.float64)
    out, _ = reference(*inputs, softmax=False, **VARIANTS[name])
    torch.testing.assert_close(out, oracle(*inputs, **VARIANTS[name]), rtol=1e-5, atol=1e-5)


REFUSED = {
    "`return_lse`.*`softmax=False`": dict(return_lse=True),
    "`sinks`.*`softmax=False`": dict(sinks=torch.zeros(2)),
    "FP8.*`softmax=False`": dict(precision="fp8"),
    "`softmax` must be True or False": dict(softmax=None),
}


@pytest.mark.parametrize("message", REFUSED)
def test_options_that_need_a_softmax_are_refused(message):
    inputs, options = qkv(10), dict(softmax=False) | REFUSED[message]
    with pytest.raises(attncc.LaunchError, match=message):
        attncc.attention(*inputs, **options)
    if "precision" not in options:
        with pytest.raises(attncc.LaunchError, match=message):
            attncc.packed_attention(*(x[0].transpose(0, 1) for x in inputs), torch.tensor([0, 10]), **options)


def test_fp8_inputs_are_refused():
    with pytest.raises(attncc.LaunchError, match=r"(?s)FP8.*`softmax=False`.*bfloat16 or float16"):
        unnormalised(*(x.to(torch.float8_e4m3fn) for x in qkv(10)))


@slow
@pytest.mark.parametrize("arch", ["sm90", "sm100"])
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("score_mod", [None, sigmoid, relu, silu])
def test_kernels_skip_empty_tiles_and_do_not_spill(score_mod, dim, deterministic, arch, monkeypatch):
    options = dict(score_mod=score_mod, mask_mod=lambda b, h, i, j: i >= j, deterministic=deterministic)
    with attncc.simulation(arch=arch):
        found = launches(lambda: results(lambda *x: unnormalised(*x, **options), qkv(512, dim=dim)), arch, monkeypatch)
    kernels = [kernel for kernel, _, _ in found if kernel.report.specialised]
    assert [kernel.name for kernel in kernels] == ["prefill", "by_keys", *["by_queries"] * deterministic]
    for kernel in kernels:
        assert kernel.report.schedule == "default", kernel.name
        assert "tiles that the mask empties are skipped" in remarks(kernel), kernel.name
        assert "the mask is applied only to tiles that it may cut" in remarks(kernel), kernel.name
        if arch == "sm90":
            assert (loops := main_loops(kernel.sass))
            assert not re.search(r"\b(STL|LDL)", "\n".join(loops)), kernel.name
            assert not kernel.report.serialised
            assert early_reload(kernel.sass) is None
