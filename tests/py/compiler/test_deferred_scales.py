"""Sums of FP8 products that each have a scale, which both chips keep in units of the latest."""

import math

import pytest
import torch
import triton
import triton.language as tl
from support.common import E4M3, consumers_of, nans, randn, remarks
from triton.tools.tensor_descriptor import TensorDescriptor

import attncc

ROWS, BLOCKS, DIM = 256, 5, 64

SCALES = {
    "ordinary": [0.01, 0.03, 0.02, 0.02, 0.5],
    "negative": [-1, 2, -2, 0.5, -0.25],
    "some zeros": [0, 1, 0, -0.0, 3],
    "zeros around the others": [0, 2**-100, 2**60, 0, 0],
    "all zeros": [0] * BLOCKS,
    "subnormal": [2**-127, 3 * 2**-130, -(2**-128), 2**-129, 5 * 2**-131],
    "the ends of the ordinary": [2**24, 2**-24, -(2**24), 2**-24, 2**24],
    "ordinary around a huge one": [2**-20, 2**-22, 2**100, 1, 2**-24],
    "ordinary around a tiny one": [2**20, 1, 2**-120, 1, 2**24],
    "2^60 apart": [2**30, 2**-30, -(2**30), 2**-30, 2**30],
    "2^220 apart": [2**-120, 2**100, 2**-120, -(2**100), 2**-120],
    "rising": [2**-120, 2**-65, 2**-10, 2**45, 2**100],
    "falling": [2**100, 2**45, 2**-10, 2**-65, 2**-120],
}


@triton.jit
def add_blocks(q, K, V, gates, scales, first, end, state, SOFTMAX: tl.constexpr):
    """A row sees the blocks whose bits are set in its number. A block's gate is added to its scores, or else decays."""
    m, l, acc = state
    rows = tl.program_id(0) * 128 + tl.arange(0, 128)
    for block in range(first, end):
        s, sees = tl.dot(q, K.load([block * 128, 0]).T), (rows[:, None] >> block) & 1 == 1
        if SOFTMAX:
            s = tl.where(sees, s + tl.load(gates + block), float("-inf"))
            m_new = tl.maximum(m, tl.max(s, 1))
            m_safe = tl.where(m_new == float("-inf"), 0.0, m_new)
            p, alpha = tl.exp2(s - m_safe[:, None]), tl.exp2(m - m_safe)
            l, m = l * alpha + tl.sum(p, 1), m_new
            acc *= alpha[:, None]
        else:
            p = tl.where(sees, s, 0.0)
            acc *= tl.load(gates + block)
        v = V.load([block * 128, 0])
        acc += tl.dot(p.to(v.dtype), v) * tl.load(scales + block)
    return m, l, acc


@attncc.jit(strict=True, do_not_specialize=["blocks"])
def kernel(Q, K, V, O, gates, scales, blocks, SOFTMAX: tl.constexpr, TWO_LOOPS: tl.constexpr):
    q = Q.load([tl.program_id(0) * 128, 0])
    state = tl.full([128], float("-inf"), tl.float32), tl.zeros([128], tl.float32), tl.zeros(q.shape, tl.float32)
    if TWO_LOOPS:  # the second has its scales elsewhere, so the two are not joined
        state = add_blocks(q, K, V, gates, scales, 0, blocks // 2, state, SOFTMAX)
        scales += blocks
    _, l, acc = add_blocks(q, K, V, gates, scales, blocks // 2 * TWO_LOOPS, blocks, state, SOFTMAX)
    O.store([tl.program_id(0) * 128, 0], acc / tl.where(l == 0, 1.0, l)[:, None] if SOFTMAX else acc)


def run(device, scales, softmax, gates=None, two_loops=False, scale_of_v=1.0):
    """The kernel, its output, and the weights and values that it should have multiplied."""
    blocks, gates = len(scales), torch.tensor(gates or [float(not softmax)] * BLOCKS)
    q, k, scales = torch.zeros(ROWS, DIM), torch.zeros(BLOCKS * 128, DIM), torch.tensor(scales, dtype=torch.float32)
    q[:, 0], k[:, 0] = 1, randn(len(k)).round().clamp(-2, 2)
    v, out = (randn(len(k), DIM) * scale_of_v).clamp(-448, 448).to(E4M3), nans(ROWS, DIM, dtype=torch.float32)
    q, k, v, out = (x.to(device) for x in (q.to(E4M3), k.to(E4M3), v, out))
    descriptors = (TensorDescriptor.from_tensor(x, [128, DIM]) for x in (q, k, v, out))
    listed = torch.cat([scales, scales, nans(1, dtype=torch.float32)]).to(device)
    compiled = kernel[(ROWS // 128,)](*descriptors, gates.to(device), listed, blocks, softmax, two_loops)

    block = torch.arange(blocks * 128) // 128
    scores, sees = k[: len(block), 0].cpu().double(), (torch.arange(ROWS)[:, None] >> block) & 1 == 1
    if softmax:
        weights = ((scores + gates[block]) * math.log(2)).masked_fill(~sees, -math.inf).softmax(1).nan_to_num()
    else:
        decays = torch.tensor([gates[index + 1 : blocks].double().prod() for index in range(blocks)])
        weights = sees * scores * decays[block]
    return compiled, out.cpu(), weights, v[: len(block)].cpu().double() * scales[block, None]


def check(*args, **options):
    """Scores are small whole numbers, so every weight is exact in e4m3, and only float32 rounds."""
    compiled, out, weights, values = run(*args, **options)
    error, spread = out - weights @ values, weights.abs() @ values.abs()
    precision = 2**-12 if compiled.report.arch == "sm90" else 2**-16  # sm90's tensor cores keep 13 bits
    assert (error.abs() <= precision * spread).all()
    return compiled


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """The simulator as sm100, then the GPU."""
    with attncc.simulation(arch="sm100" if request.param == "cpu" else None):
        yield request.param


@pytest.mark.parametrize("name", SCALES)
def test_sm90_leaves_out_ordinary_scales_in_a_loop_of_their_own(name):
    with attncc.simulation(arch="sm90"):
        compiled = check("cpu", SCALES[name], softmax=True)
    assert "this sum is kept in units of its latest scale" in remarks(compiled)
    assert "the steps that skip a factor of 1 have a loop of their own" in remarks(compiled)


@pytest.mark.parametrize("softmax", [True, False])
@pytest.mark.parametrize("name", SCALES)
def test_each_row_is_right_whatever_the_scales(name, softmax, device):
    compiled = check(device, SCALES[name], softmax)
    if compiled.report.arch == "sm100":
        assert "this sum is kept in units of its latest scale" in remarks(compiled)
        assert consumers_of(compiled) == 2


@pytest.mark.parametrize("softmax", [True, False])
@pytest.mark.parametrize("blocks", [0, 1])
def test_loops_of_no_step_and_of_one(blocks, softmax, device):
    check(device, [-3.0] * blocks, softmax)


def test_the_largest_values_do_not_overflow_in_the_smallest_unit(device):
    for name in ("some zeros", "2^60 apart"):
        check(device, SCALES[name], softmax=True, scale_of_v=1e4)


def test_a_sum_that_has_decayed_makes_way_for_small_scales(device):
    check(device, SCALES["2^220 apart"], softmax=False, gates=[1, 1, 0, -0.5, 0])
    check(device, [2**100, 2**-40, 2**-40, 1, 2**20], softmax=False, gates=[1, 2**-120, 2**30, -1, 2**20])
    for gates in ([0, 0, 512, 0, 0], [0, 0, -512, 0, 0]):
        check(device, SCALES["ordinary"], softmax=True, gates=gates)


@pytest.mark.parametrize("softmax", [True, False])
def test_a_second_loop_takes_over_the_units(softmax, device):
    for scales in (SCALES["falling"], SCALES["some zeros"], [2.0], []):
        compiled = check(device, scales, softmax, two_loops=True)
    assert "this product is scaled in every step" not in remarks(compiled)


def test_random_scales_and_decays_over_the_range_of_float32(device):
    generator = torch.Generator().manual_seed(0)

    def draw(lowest, highest):
        exponents = lowest + (highest - lowest) * torch.rand(BLOCKS, generator=generator)
        return (exponents.exp2() * torch.randint(-2, 3, (BLOCKS,), generator=generator)).tolist()

    for _ in range(12):
        check(device, draw(-125, 100), softmax=True)
        check(device, draw(-40, 100), softmax=False, gates=draw(-20, 2))


@pytest.mark.parametrize("scale", [math.nan, math.inf])
def test_a_scale_that_is_not_finite_shows_in_the_rows_that_see_it(scale, device):
    for block in range(BLOCKS):
        _, out, _, _ = run(device, [scale if index == block else 1 for index in range(BLOCKS)], softmax=True)
        assert not out[(torch.arange(ROWS) >> block) & 1 == 1].isfinite().any()
