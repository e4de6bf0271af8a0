"""Tile-level kernels compute what stock Triton computes: wrapping integers, far descriptors, and launch options."""

import tempfile

import pytest
import torch
import triton
import triton.language as tl
from support.attention import check, qkv
from support.common import E4M3, assert_close, define, nans, randn, remarks

import attncc
from attncc.cli.export import write_bundle
from attncc.runtime import cuda
from attncc.runtime.parameters import has_stand_in

MASKED = """
import triton.language as tl

def kernel(a, b, out, given, seed, length):
    r, columns, acc = tl.arange(0, 128), tl.arange(0, 64), tl.zeros([128, 64], tl.float32)
    left, loaded, counter = tl.load(a + r[:, None] * 64 + columns), tl.load(given), seed
    for start in range(0, length, 128):
        right = tl.load(b + (start + r[:, None]) * 64 + columns)
        i, j = r[:, None], start + r[None, :]
        acc = tl.dot(tl.where({}, tl.dot(left, right.T), 0.0).to(right.dtype), right, acc)
        counter += 1500000000
    tl.store(out + r[:, None] * 64 + columns, acc)
"""
NEAR_THE_END = 2**31 - 300

WRAPPING = {
    "a hash in small factors": "i * 4093 * 4093 + j * 3001 * 3001 > 0",
    "a large argument": "seed + j + i > 0",
    "a comparison that looks certain": "(seed + start + 1 > seed) & (j > i)",
    "a loaded number": "loaded + j > i",
    "a difference of loaded numbers": "i - loaded - j - 3 < 0",
    "a product with a loaded number": "j * (loaded >> 8) > i",
    "a packed field": "((j.to(tl.int64) * 16777216).to(tl.int32) >> 24) > i - 64",
    "a carried counter": "counter + i > j",
    "the least integer's magnitude": "tl.abs(j + loaded + i * 0) > 0",
}


def eager_mask(text, seed, loaded):
    """int32 tensors wrap as Triton's integers do."""
    i, j = torch.arange(128, dtype=torch.int32)[:, None], torch.arange(512, dtype=torch.int32)
    seed, loaded = (torch.tensor([x], dtype=torch.int32) for x in (seed, loaded))
    scope = dict(tl=torch, i=i, j=j, start=j // 128 * 128, seed=seed, loaded=loaded)
    return eval(text, scope | dict(counter=seed + j // 128 * 1500000000)).expand(128, 512)


def masked(text):
    return attncc.jit(define(MASKED.format(text))["kernel"], strict=True)


def check_masked(kernel, text, seed, device):
    a, b, out = (
        randn(128, 64, device=device),
        randn(512, 64, device=device, seed=1),
        nans(128, 64, device=device).float(),
    )
    compiled = kernel[(1,)](a, b, out, torch.tensor([NEAR_THE_END], dtype=torch.int32, device=device), seed, 512)
    keep = eager_mask(text, seed, NEAR_THE_END).to(device)
    assert_close(out, (a.double() @ b.double().T * keep) @ b.double(), torch.bfloat16)
    return compiled


@pytest.mark.parametrize("name", WRAPPING)
def test_integers_wrap(name, device):
    assert 0 < eager_mask(WRAPPING[name], NEAR_THE_END, NEAR_THE_END).float().mean() < 1
    check_masked(masked(WRAPPING[name]), WRAPPING[name], NEAR_THE_END, device)


def test_a_negative_constant_is_emitted_as_an_unsigned_operand(device):
    text = WRAPPING["a product with a loaded number"]
    compiled = check_masked(masked(text), text, NEAR_THE_END, device)
    assert "gl.to_tensor(-1).to(gl.uint32)" in compiled.gluon
    assert compiled.ptx


def test_a_launch_is_checked_against_the_limits_that_its_kernel_relies_on(device):
    kernel = masked(text := WRAPPING["a large argument"])
    usual, again, large, _ = (check_masked(kernel, text, seed, device) for seed in (-300, -299, NEAR_THE_END, -298))
    assert usual is again is not large
    assert "may wrap around" in remarks(large)
    assert "may wrap around" not in remarks(usual)
    assert all("tiles that the mask empties are skipped" in remarks(x) for x in (usual, large))


def test_a_bundle_is_checked_against_them_too(tmp_path):
    kernel, x = masked(WRAPPING["a large argument"]), randn(128, 64)
    args = x, x, x.float(), torch.zeros(1, dtype=torch.int32), 5, 128
    write_bundle(tmp_path, "masked", kernel.compile(*args), kernel.bind(args, {}))
    with pytest.raises(attncc.LaunchError, match=r"`seed`.* could wrap around"):
        attncc.load(tmp_path)[(1,)](*args[:4], 2**31 - 5, 128)


@attncc.jit(strict=True)
def between(x, out, bounds):
    places, acc = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64), tl.zeros([64, 64], tl.float32)
    for _ in range(tl.load(bounds), tl.load(bounds + 1), 2**28):
        acc = tl.dot(tl.load(x + places), tl.load(x + places), acc)
    tl.store(out + places, acc)


@pytest.mark.parametrize("bounds", [(2**31 - 1, -(2**31)), (-(2**30) - 5, 2**30 + 5), (3, 4)])
def test_a_loop_may_span_more_than_its_type_holds(bounds, device):
    x, out = torch.eye(64, dtype=torch.bfloat16, device=device), nans(64, 64, device=device).float()
    between[(1,)](x, out, torch.tensor(bounds, dtype=torch.int32, device=device))
    assert torch.equal(out, len(range(*bounds, 2**28)) * x.float())


@attncc.jit(strict=True)
def far(a, origin, elsewhere, out, offset, stride, rows, RAGGED: tl.constexpr):
    """`elsewhere` only tells the simulator of the memory."""
    p, r = tl.program_id(0), tl.arange(0, 128)
    left = tl.make_tensor_descriptor(a, [128, 64], [64, 1], [128, 64]).load([0, 0])
    length = rows - p if RAGGED else rows
    right = tl.make_tensor_descriptor(origin + offset + p * stride, [length, 64], [64, 1], [128, 64]).load([0, 0])
    tl.store(out + p * 16384 + r[:, None] * 128 + r, tl.dot(left, right.T))


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("place", ["before the view", "by a negative stride", "in another allocation", "past 32 GiB"])
def test_a_descriptor_may_start_anywhere(place, ragged, device, request):
    a, data, out = randn(128, 64, device=device), randn(192, 64, device=device, seed=1), nans(2, 128, 128).float()
    origin, starts, out = data[64:], (0, 64), out.to(device)
    if place == "by a negative stride":
        starts = (64, 0)
    elif place == "in another allocation":
        origin = torch.zeros(8, dtype=torch.bfloat16, device=device)
    elif place == "past 32 GiB":
        request.getfixturevalue("much_memory")
        origin = huge(device)
        data = origin[-data.numel() :].view_as(data).copy_(data)
    offset = (data[starts[0]].data_ptr() - origin.data_ptr()) // 2
    compiled = far[(2,)](a, origin, data, out, offset, (starts[1] - starts[0]) * 64, 100, ragged)
    assert "pointers are used" not in remarks(compiled)
    for p, start in enumerate(starts):
        rows = data[start:][:128].double() * (torch.arange(128, device=device) < 100 - p * ragged)[:, None]
        assert_close(out[p], a.double() @ rows.T, ulps=16)


def huge(device):
    """33 GiB. On the CPU they are a sparse file, of which only what is touched takes memory."""
    if device == "cuda":
        return torch.empty(33 * 2**29, dtype=torch.bfloat16, device=device)
    with tempfile.NamedTemporaryFile() as file:
        return torch.from_file(file.name, shared=True, size=33 * 2**29, dtype=torch.bfloat16)


@pytest.mark.usefixtures("much_memory")
def test_attention_takes_a_small_view_of_a_huge_cache(device):
    q, k, v = qkv(100, device=device)
    check(q, *huge(device)[: 2 * k.numel()].view(2, *k.shape).copy_(torch.stack([k, v])), causal=True)


@attncc.jit(strict=True)
def through(a, x, y, out, rows, PADDING: tl.constexpr):
    r, left = tl.arange(0, 64), tl.make_tensor_descriptor(a, [64, 64], [64, 1], [64, 64]).load([0, 0])
    right = tl.make_tensor_descriptor(x, [rows, 64], [64, 1], [64, 64], PADDING).load([0, 0])
    tl.store(out + r[:, None] * 64 + r, tl.dot(left, right))
    tl.make_tensor_descriptor(y, [rows, 64], [64, 1], [64, 64]).store([0, 0], left)


@pytest.mark.parametrize("padding", ["zero", "nan"])
def test_an_empty_descriptor_reads_padding_and_stores_nothing(padding, device):
    (a, x, y), out = torch.ones(3, 64, 64, dtype=torch.bfloat16, device=device), torch.ones(64, 64, device=device)
    for _ in range(2):
        through[(1,)](a + 1, x, y, out, 0, padding)
        assert (out.isnan() if padding == "nan" else out.eq(0)).all()
    assert y.eq(1).all()


@pytest.mark.gpu
def test_an_empty_descriptor_in_a_graph_writes_to_nobodys_memory():
    (a, x, y), out = torch.ones(3, 64, 64, dtype=torch.bfloat16, device="cuda"), torch.ones(64, 64, device="cuda")
    through[(1,)](a, x, y, out, 0, "zero")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        through[(1,)](a, x, y, out, 0, "zero")
    through[(1,)](a, x.clone(), y.clone(), out, 0, "zero")
    others = [torch.full((16,), 7, dtype=torch.bfloat16, device="cuda") for _ in range(1000)]
    graph.replay()
    assert out.eq(0).all()
    assert torch.stack(others).eq(7).all()


def test_tensor_maps_are_marked_as_small_by_their_storage(monkeypatch):
    """Their sizes say nothing, since hoisting overstates them. A launch's stand-ins live as long as its parameters."""
    maps = {}
    monkeypatch.setattr(
        cuda, "encode_tensor_map", lambda _, address, *rest: maps.update({address: rest[-1]}) or bytes(128)
    )
    storage, a = torch.zeros(2**17, dtype=torch.bfloat16), randn(128, 64)
    for origin, is_small in ((storage[:8192], False), (storage[-8192:], True)):
        args = a, origin, origin, a.float(), 0, 0, 100, True
        far.compile(*args).launcher.parameters.evaluate(args, (2, 1, 1), torch.zeros(1))
        assert maps[origin.data_ptr()] is is_small

    maps.clear()
    args = a, origin, origin, a.float(), 100, 0, 0, False
    launcher = far.compile(*args).launcher
    first, second = (launcher.parameters.evaluate(args, (2, 1, 1), torch.zeros(1)) for _ in range(2))
    assert has_stand_in(first)
    held = {value.stand_in.data_ptr() for value in (*first, *second) if hasattr(value, "stand_in")}
    assert len(held) == 2
    assert held <= maps.keys()


def asserting(x, out, limit):
    places = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
    tl.device_assert(limit > 3, "the limit is too low")
    tl.store(out + places, tl.dot(tl.load(x + places), tl.load(x + places)))


@pytest.mark.parametrize("given_to", ["the launch", "the decorator", "Triton's decorator"])
def test_debug_keeps_assertions(given_to):
    x, out, debug = randn(64, 64), nans(64, 64).float(), {"debug": True}
    kernel = attncc.jit(
        triton.jit(asserting, **debug) if given_to == "Triton's decorator" else asserting,
        **debug if given_to == "the decorator" else {},
    )
    if given_to == "the launch":
        assert kernel[(1,)](x, out, 2).report.specialised
    options = debug if given_to == "the launch" else {}
    with pytest.warns(attncc.StepDownWarning, match="tl.device_assert"):
        assert "__assertfail" in kernel[(1,)](x, out, 5, **options).ptx
    with pytest.raises(attncc.SimulationError, match="the limit is too low"):
        kernel[(1,)](x, out, 2, **options)


def scaled_product(x, out, gain, LIMIT: tl.constexpr):
    places = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
    product = tl.dot(tl.load(x + places), tl.load(x + places).T, max_num_imprecise_acc=LIMIT)
    tl.store(out + places, product * gain + 3.0)


def test_options_that_change_the_numbers_step_down():
    kernel, args = attncc.jit(scaled_product), (torch.bfloat16, torch.float32, 0.5, None)
    assert "fma" in kernel.compile(*args).ptx
    with pytest.warns(attncc.StepDownWarning, match="enable_fp_fusion=False"):
        assert "fma" not in kernel.compile(*args, enable_fp_fusion=False).ptx
    with pytest.warns(attncc.StepDownWarning, match="max_num_imprecise_acc"):
        assert not kernel.compile(E4M3, torch.float32, 0.5, 32).report.specialised
    with pytest.raises(attncc.UnsupportedError, match="enable_fp_fusion=False"):
        attncc.jit(scaled_product, strict=True).compile(*args, enable_fp_fusion=False)


@attncc.jit(strict=True)
def listed(Q, K, V, O, jumps, steps, keys):
    """The next tile's offset is loaded in the loop, so the rotated loop hands on tiles of pointers and of masks."""
    m, n, d = tl.arange(0, 128), tl.arange(0, 64), tl.arange(0, 64)
    q, o, start = tl.load(Q + m[:, None] * 64 + d), tl.zeros([128, 64], tl.float32), 0
    for j in range(steps):
        at, present = (start + n[:, None]) * 64 + d, start + n[:, None] < keys
        p = tl.sigmoid(tl.dot(q, tl.load(K + at, present, 0.0).T))
        o = tl.dot(p.to(q.dtype), tl.load(V + at, present, 0.0), o)
        start += tl.load(jumps + j)
    tl.store(O + m[:, None] * 64 + d, o)


def test_pointers_that_a_loop_carries_are_prefetched(device, capfd):
    q, k, v = (randn(rows, 64, device=device, seed=seed) for seed, rows in enumerate((128, 300, 300)))
    args = q, k, v, nans(128, 64, device=device), torch.tensor([128, 128, 0], dtype=torch.int32, device=device), 3, 300
    assert "cp.async" in listed.compile(*args).ptx
    assert not capfd.readouterr().err
    listed[(1,)](*args)
    seen = torch.arange(300, device=device) % 128 < 64
    assert_close(args[3], (q.double() @ k[seen].double().T).sigmoid() @ v[seen].double())
