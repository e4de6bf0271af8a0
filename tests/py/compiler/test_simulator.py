"""What the simulator says about small faulty programs."""

import pytest
import torch
import triton.language as tl
from support.common import box, randn
from xdsl.parser import Parser

import attncc
from attncc import DeadlockError, RaceError, SimulationError
from attncc.dialects import make_context
from attncc.driver.lowering import kernel_of
from attncc.simulator.machine import simulate
from attncc.simulator.settings import Settings

TILE = "tensor<64x64xbf16>"
COPY_IN = """
    hw.arrive(%full, %zero) <bytes = 8192>
    hw.copy_in(%full, %zero, %slot, %desc, %zero, %zero, %zero)
"""
WAIT = "hw.wait(%full, %zero, %zero)\n"
READ = f"%x = pipe.read(%slot) : {TILE}\n"
MMA = """
    %c = tile.constant 0.0 : f32
    %acc = tile.broadcast(%c) : tensor<64x64xf32>
    %f = hw.mma(%slot, %slot, %acc) : !hw.future<tensor<64x64xf32>>
"""
MMA_WAIT = "%r = hw.mma_wait(%f) <pending = 0> : tensor<64x64xf32>\n"
WRITE = f"%h = tile.constant 1.0 : bf16\n %ones = tile.broadcast(%h) : {TILE}\n hw.write(%slot, %ones)\n"


def run(consumer, producer, seed=0):
    start = f"%zero = tile.constant 0 : i32\n %slot = hw.slot(%ring, %zero) : !pipe.slot<{TILE}>\n"
    text = f"""
    tile.kernel faulty() {{
    ^bb0(%desc: !tile.descriptor<tensor<1x64x64xbf16>>):
      %ring = hw.buffer() <slots = 1> : !hw.buffer<{TILE}>
      %full = hw.barriers() <arrivals = 1, slots = 1> : !hw.barriers
      pipe.role consumer0() <warps = 4> {{ {start} {consumer} }} loc("kernel.py":3:0)
      pipe.role producer() <warps = 1> {{ {start} {producer} }} loc("kernel.py":9:0)
    }}"""
    kernel = kernel_of(Parser(make_context(), text).parse_module())
    simulate(kernel, [box(randn(1, 64, 64), 64)], (1, 1, 1), Settings(seed=seed))


@pytest.mark.parametrize(
    ("consumer", "producer", "message"),
    [
        (READ, COPY_IN + WAIT, "read before it is full"),
        (WAIT + READ, COPY_IN + WAIT + WRITE, "overwritten while in use|read before it is full"),
        (WAIT + MMA + WRITE + MMA_WAIT, COPY_IN, "overwritten while `hw.mma`"),
        (WRITE + MMA + MMA_WAIT, "", "a fence is missing"),
        (WAIT + MMA + MMA_WAIT.replace("= 0", "= 1"), COPY_IN, "touched in flight"),
        (WAIT + MMA, COPY_IN, "ends while a matmul is in flight"),
        ("", "hw.arrive(%full, %zero)\n" * 2, "which no wait has seen"),
    ],
)
def test_a_race_is_reported_in_every_order(consumer, producer, message):
    for seed in range(8):
        with pytest.raises(RaceError, match=message):
            run(consumer, producer, seed)


def test_a_deadlock_says_who_waits_for_what_and_where():
    with pytest.raises(DeadlockError, match=r"consumer0 waits for parity 0 of full\[0\] at kernel.py:3"):
        run(WAIT, "")


def test_an_access_out_of_bounds_names_the_line():
    @attncc.jit(strict=True)
    def kernel(x):
        tile = tl.load(x + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :])
        tl.store(x + 64 * 64 + tl.arange(0, 64), tl.sum(tl.dot(tile, tile), 1))

    with pytest.raises(SimulationError, match=r"(?s)test_simulator.py:\d+.*outside every tensor.*tl.store"):
        kernel[(1,)](torch.zeros(64, 64, dtype=torch.bfloat16))
