"""The cycle model of `attncc explain` against the GPU's own cycle counters."""

import statistics

import torch
import triton
import triton.language as tl
from variants import example

from attncc.cli.problem import Size, from_inputs, make_inputs
from attncc.driver.modelling import model

NAMES = ("causal", "full", "max_logit", "sigmoid", "window_softcap", "bias")
LENGTH, HEADS_PER_SM = 4096, 1


@triton.jit
def read_clocks(clocks):
    sm = tl.inline_asm_elementwise("mov.u32 $0, %smid;", "=r", [], tl.int32, False, 1)
    tl.store(clocks + sm, tl.inline_asm_elementwise("mov.u64 $0, %clock64;", "=l", [], tl.int64, False, 1))


def modelled_cycles(name: str) -> float:
    module = example(name)
    problem = from_inputs(module, make_inputs(module, Size(1, HEADS_PER_SM, LENGTH), "bf16", "cpu"))
    call = problem.kernel.bind(problem.args, problem.constants)
    return model(problem.kernel.compile(*problem.args, **problem.constants), call.args, call.grid(problem.grid)).cycles


def measured_cycles(name: str) -> float:
    """With as much work for each SM as the modelled one has."""
    module, sms = example(name), torch.cuda.get_device_properties(0).multi_processor_count
    problem = from_inputs(module, make_inputs(module, Size(sms, HEADS_PER_SM, LENGTH), "bf16", "cuda"))
    clocks, samples = torch.zeros(2, sms, dtype=torch.int64, device="cuda"), []
    for _ in range(7):
        torch.cuda._sleep(2_000_000)  # so that the launches are queued before the first runs
        read_clocks[(8 * sms,)](clocks[0])
        problem.launch()
        read_clocks[(8 * sms,)](clocks[1])
        samples.append((clocks[1] - clocks[0]).median().item())
    return statistics.median(samples)


if __name__ == "__main__":
    for name in NAMES:
        modelled, measured = modelled_cycles(name), measured_cycles(name)
        print(f"{name}: modelled {modelled:.0f} cycles, measured {measured:.0f}, error {modelled / measured - 1:+.0%}")
