"""Random graphs of matmuls are scheduled, and give what PyTorch gives."""

import os
import random
from dataclasses import dataclass

import pytest
import torch
import triton.language as tl
from support import graphs_oracle
from support.common import define, randn, slow_unless
from support.graphs import SIZES, Graph
from triton.tools.tensor_descriptor import TensorDescriptor

import attncc
from attncc.dialects.pipe import roles_of
from attncc.errors import ResourceError

ON_GPU = int(os.environ.get("ATTNCC_RANDOM_KERNELS", "40"))
IN_SIMULATOR = int(os.environ.get("ATTNCC_RANDOM_KERNELS", "3"))
ASSEMBLED = int(os.environ.get("ATTNCC_RANDOM_KERNELS", "6"))
HALVES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
FP32_ERROR = 2e-5

ALWAYS_FITS = 6
"""So many matmuls of the smallest tiles must fit on either chip."""


@dataclass
class Case:
    source: str
    tensors: list
    sizes: dict
    half: torch.dtype
    programs: int
    steps: int
    schedule: attncc.Schedule

    def memory(self):
        """The tensors before a launch. Outputs hold random numbers too, so a store that is lost or stray shows."""
        steps = max(self.steps, 1)
        slabs = dict(program=self.programs, step=steps, both=self.programs * steps)
        for seed, tensor in enumerate(self.tensors):
            shape = slabs[tensor.varies_with], *(self.sizes[axis] for axis in tensor.axes)
            yield randn(*shape, dtype=self.half if tensor.is_half else torch.float32, seed=seed) / 8

    def arguments(self, memory, descriptor, pointer):
        for tensor, data in zip(self.tensors, memory, strict=True):
            if tensor.access == "2-D box":
                yield descriptor(data.flatten(0, 1), list(data.shape[1:]))
            elif tensor.access == "3-D box":
                yield descriptor(data, [1, *data.shape[1:]])
            else:
                yield pointer(data)
        yield self.steps

    def expected(self, half):
        memory = [data.double() for data in self.memory()]
        arguments = list(self.arguments(memory, graphs_oracle.Descriptor, graphs_oracle.Pointer))
        graphs_oracle.evaluate(self.source, self.programs, arguments, dict(self.sizes, HALF=half))
        return memory

    def expected_within(self):
        """Each tensor after a launch, and the error allowed: a few times all that rounding to 16 bits does to it.

        A kernel may round the other way near a tie. A softmax rounds its weights at another scale, and so rounds its
        largest one too, which is worth one more rounding of the result.
        """
        for rounded, exact in zip(self.expected(self.half), self.expected(torch.float64), strict=True):
            noise = (rounded - exact).abs().max()
            one_rounding = torch.finfo(self.half).eps / 2 if noise else FP32_ERROR
            yield rounded, 3 * noise + one_rounding * exact.abs().max()

    @property
    def is_well_conditioned(self):
        """Whether the comparison is tight. A state that feeds itself can overflow, or magnify its rounding errors."""
        return all(limit < 0.03 * x.abs().max() < 30 for x, limit in self.expected_within())

    def launch(self, memory, arch=None):
        """Run the kernel, or with an `arch` only compile it."""
        kernel = attncc.jit(define(self.source)["kernel"], strict=True, schedule=self.schedule)
        arguments = self.arguments(memory, TensorDescriptor.from_tensor, lambda data: data)
        constants = dict(self.sizes, HALF=HALVES[self.half])
        if arch:
            return kernel.compile(*arguments, arch=arch, **constants)
        return kernel[(self.programs,)](*arguments, **constants)


def generate(seed):
    rng = random.Random(seed)
    while True:
        graph = Graph(rng, {axis: rng.choice(choices) for axis, choices in SIZES.items()})
        flags = {flag: rng.random() < 0.9 for flag in ("interleave", "ping_pong", "persistent")}
        schedule = attncc.Schedule(stages=rng.choice([1, 2, 4, 4]), ctas=rng.choice([1, 1, 1, 2]), **flags)
        programs, steps = rng.choice([2, 3, 4]), rng.choice([0, 1, 2, 3, 3, 4, 5, 5])
        case = Case(graph.source(), graph.tensors, graph.sizes, rng.choice(list(HALVES)), programs, steps, schedule)
        if case.is_well_conditioned:
            return case


def scheduled(case, device, arch=None):
    """The compiled kernel and its memory. Tiles shrink while the chip is too small, and any other refusal fails."""
    print(case.source, case.sizes, case.half, f"{case.programs} programs, {case.steps} steps", case.schedule, sep="\n")
    memory = [data.to(device) for data in case.memory()]
    try:
        return case.launch(memory, arch), memory
    except ResourceError as error:
        print(error)
        large = [axis for axis, size in case.sizes.items() if size > 64]
        if not large and case.source.count("tl.dot") > ALWAYS_FITS:
            pytest.skip(error.message)
        if not large:
            raise
        case.sizes[large[-1]] = 64
        return scheduled(case, device, arch)


def check(seed, device, arch=None):
    case = generate(seed)
    with attncc.simulation(sms=2 + seed % 2, seed=seed, arch=arch):
        compiled, memory = scheduled(case, device)
    lowered = compiled.lowered
    print(*lowered.remarks, sep="\n")
    for tensor, actual, (expected, limit) in zip(case.tensors, memory, case.expected_within(), strict=True):
        error = (actual.cpu().double() - expected).abs().max()
        assert error <= limit, f"{tensor} is out by {error:.3g}, and may be by {limit:.3g}"

    roles = [role.kind.data for role in roles_of(lowered.kernel)]
    assert "producer" in roles
    assert "consumer0" in roles or "mma" in roles
    if lowered.options.schedule != case.schedule:
        assert any("the schedule shrinks" in remark.text for remark in lowered.remarks)


@pytest.mark.parametrize("seed", slow_unless(range(IN_SIMULATOR), range(max(IN_SIMULATOR, 24))))
@pytest.mark.parametrize("arch", ["sm90", "sm100"])
def test_in_the_simulator(seed, arch):
    check(seed, "cpu", arch)


@pytest.mark.parametrize("seed", slow_unless([317], [34, 124, 295, 317, 326, 3036]))
def test_graphs_whose_roles_take_their_products_in_different_orders(seed):
    check(seed, "cpu", "sm100")


def test_a_product_that_passes_a_late_one_of_its_own_step_keeps_its_columns():
    check(9, "cpu", "sm100")


@pytest.mark.parametrize("seed", slow_unless([891], [891, 1016, 1123]))
def test_a_sum_with_a_late_product_and_an_early_one(seed):
    check(seed, "cpu", "sm100")


@pytest.mark.parametrize("seed", slow_unless([3060], [3060, 4098, 4153, 5037, 5167]))
def test_graphs_that_hand_over_tiles_or_send_a_chain_of_matmuls_to_memory(seed):
    check(seed, "cpu", "sm90")


@pytest.mark.parametrize("seed", slow_unless([43], [43, 51, 71, 74, 89, 110, 113, 118, 300, 331, 341, 350]))
def test_graphs_that_hand_over_a_tile_transposed(seed, device):
    check(seed, device)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(ASSEMBLED))
@pytest.mark.parametrize("arch", ["sm90", "sm100"])
def test_the_back_end_accepts_it(seed, arch):
    compiled, _ = scheduled(generate(seed), "cpu", arch)
    assert compiled.report.specialised


@pytest.mark.parametrize("seed", slow_unless([1146], [1027, 1099, 1146]))
def test_matmuls_overlap_where_a_rounded_product_is_an_operand(seed):
    compiled, _ = scheduled(generate(seed), "cpu", "sm90")
    assert not compiled.report.serialised


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(ON_GPU))
def test_on_the_gpu(seed):
    check(seed, "cuda")
