"""A kernel that is not scheduled, written as plain Triton, computes what its IR does.

The simulator cannot run Triton. So the text is traced and imported again, and the two kernels are simulated.
"""

import math
import re
from dataclasses import dataclass
from typing import Any

import pytest
import torch
import triton
import triton.language as tl
from compiler import test_breadth, test_random_graphs
from support import generator
from support.breadth_kernels import KERNELS
from support.common import EXAMPLES, assert_close, imported, problem, randn, slow_unless
from triton.tools.tensor_descriptor import TensorDescriptor
from xdsl.dialects.builtin import ModuleOp, UnknownLoc, bf16, f16, f32, f64, i1, i8, i16, i32, i64

import attncc
from attncc.abi import Limits
from attncc.dialects import make_context, tile
from attncc.dialects.builder import Builder
from attncc.dialects.control import find
from attncc.dialects.functions import COMPARISONS
from attncc.dialects.types import DescriptorType, PointerType, e4m3, element_of, shape_of, tensor
from attncc.driver.lowering import kernel_of
from attncc.emitter.backend import plain_job, plain_source
from attncc.emitter.plain import emit_triton
from attncc.errors import ResourceError, SimulationError
from attncc.frontend.importer import import_kernel
from attncc.frontend.trace import trace
from attncc.passes.pipeline import PASSES
from attncc.runtime.launcher import Launcher
from attncc.simulator.machine import parameter_values, simulate
from attncc.simulator.settings import Settings
from attncc.target import SM90, TARGETS

CANONICAL = ["attn-clean-up", "attn-bound-indices", "attn-hoist-descriptors", "attn-count-loops", "attn-join-loops"]
HINTS = dict(num_warps=4, num_stages=1)
TORCH_TYPES = {
    **{i8: torch.int8, i16: torch.int16, i32: torch.int32, i64: torch.int64, e4m3: torch.float8_e4m3fn},
    **{f16: torch.float16, bf16: torch.bfloat16, f32: torch.float32, f64: torch.float64},
}

OF_INTEGERS = "add_wrap sub_wrap mul_wrap div divu rem remu min max minu maxu and or xor"
OF_ONE_FLOAT = "abs floor ceil rcp sqrt sqrt_rn rsqrt exp exp2 log log2 sin cos erf"
OF_TWO_FLOATS = "eq ne lt le gt ge add sub mul mul_rn div div_rn rem min max min_nan max_nan"


@dataclass
class Case:
    module: ModuleOp
    args: Any
    grid: tuple = (1, 1, 1)

    @property
    def kernel(self):
        return kernel_of(self.module)

    def after(self, passes):
        for name in passes:
            PASSES[name]().apply(make_context(), self.module)
        return self

    def copy_of_args(self, device="cpu"):
        """The arguments, and the storages of their tensors. Those that shared a storage still do."""
        storages = {}

        def copy(arg):
            if isinstance(arg, TensorDescriptor):
                return TensorDescriptor(copy(arg.base), arg.shape, arg.strides, arg.block_shape, arg.padding)
            if not torch.is_tensor(arg):
                return arg
            whole = torch.empty(0, dtype=arg.dtype).set_(arg.untyped_storage())
            whole = storages.setdefault(whole.data_ptr(), whole.to(device, copy=True))
            return whole.as_strided(arg.shape, arg.stride(), arg.storage_offset())

        return [copy(arg) for arg in self.args], list(storages.values())

    def simulated(self):
        args, memory = self.copy_of_args()
        simulate(self.kernel, args, self.grid, Settings())
        return memory

    def simulated_as_triton(self):
        """The emitted function takes the kernel's parameters, which the host works out from the arguments."""
        again = kernel_of(import_kernel(trace(plain_source(emit_triton(self.kernel)), SM90, debug=True)))
        args, memory = self.copy_of_args()
        values = parameter_values(self.kernel, args, self.grid, None)
        parameters = [
            TensorDescriptor(*value[:3], list(shape_of(p)), value[3]) if isinstance(p.type, DescriptorType) else value
            for p, value in zip(self.kernel.body.block.args, values, strict=True)
        ]
        simulate(again, parameters, self.grid, Settings())
        return memory

    def assembled(self, arch="sm90", hints=HINTS):
        return plain_job(self.kernel, TARGETS[arch], hints)()

    def launched(self):
        assembly = self.assembled("sm{}{}".format(*torch.cuda.get_device_capability()))
        args, memory = self.copy_of_args("cuda")
        Launcher(assembly.binary, assembly.cubin, [f"argument {i}" for i in range(len(args))])(args, self.grid, 0)
        return [x.cpu() for x in memory]

    def check(self):
        for actual, expected in zip(self.simulated_as_triton(), self.simulated(), strict=True):
            if actual.is_floating_point():
                actual, expected = actual.double(), expected.double()
                assert torch.equal(actual.signbit() & (actual == 0), expected.signbit() & (expected == 0))
            torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def traced(kernel, grid, args, constants=None):
    module, call = imported(kernel if isinstance(kernel, attncc.Kernel) else attncc.jit(kernel), args, constants or {})
    return Case(module, call.args, call.grid(grid))


def example_case(name):
    made = problem(name, heads=1, length=200)
    return traced(made.kernel, made.grid, made.args, made.constants)


def breadth_case(name):
    return traced(KERNELS[name], test_breadth.GRID, test_breadth.arguments("cpu")[0])


def built(body, *tensors):
    """A kernel of one program, whose IR is written by `body(builder, *pointers)`."""
    module, elements = ModuleOp([]), {ours: theirs for theirs, ours in TORCH_TYPES.items()}
    top = Builder(module.body.block, None, UnknownLoc())
    b = top.inside(*(PointerType(elements[x.dtype]) for x in tensors))
    top.create(tile.KernelOp, blocks=[b.block], kind="built", divisors=[16] * len(tensors))
    body(b, *b.block.args)
    module.verify()
    return Case(module, tensors)


def places(b, pointer, shape, start=0):
    offsets = b.add(b.value(tile.RangeOp, tensor(i32, [math.prod(shape)])), start)
    return b.map("offset", pointer, b.reshape(offsets, shape))


def load(b, pointer, shape, start=0):
    type_ = tensor(pointer.type.pointee, shape)
    mask = b.constant(True, tensor(i1, shape))
    return b.value(tile.LoadOp, type_, places(b, pointer, shape, start), mask, b.constant(0, type_))


def store(b, pointer, values):
    """One tile after another. An i1 is stored as 0 or 1."""
    start = 0
    for value in values:
        wide = b.map("castu" if element_of(value) == i1 else "cast", value, to=pointer.type.pointee)
        wide = wide if shape_of(wide) else b.reshape(wide, (1,))
        b.create(tile.StoreOp, places(b, pointer, shape_of(wide), start), wide)
        start += math.prod(shape_of(wide))


def integers(count, element=i32):
    """From the whole range of the type, and odd, so that they can divide."""
    drawn = torch.randint(-(2**63), 2**63 - 1, (count,), generator=torch.Generator().manual_seed(0))
    return drawn.to(TORCH_TYPES[element]) | 1


def zeros(element=f64):
    return torch.zeros(8192, dtype=TORCH_TYPES[element])


def integer_functions(element):
    def body(b, source, out):
        x, y = load(b, source, (4, 1)), load(b, source, (1, 8), 4)
        kinds = [*COMPARISONS, *OF_INTEGERS.split()]
        results = [b.map(kind, *pair) for kind in kinds for pair in ((x, y), (x, -3), (100, y))]
        results += [b.map("mulhi", x, y)] if element in (i32, i64) else []
        shifts = (x, 3), (x, b.map("and", y, 7)), (-100, b.map("and", y, 7))
        results += [b.map(kind, *pair) for kind in ("shl", "shr", "shru") for pair in shifts]
        results += [b.map(kind, x, to=i64 if element != i64 else i32) for kind in ("cast", "castu")]
        others = [b.map("shr", x, 1), b.map("abs", x), b.map("cast_wrap", b.map("shr", y, 1), to=i1)]
        store(b, out, [*results, *others, b.reduce("maxu", y, 1)])

    return built(body, integers(12, element), zeros(i64))


def float_functions(element):
    def body(b, source, out):
        x, y = load(b, source, (4, 1)), load(b, source, (1, 8), 4)
        kinds = OF_TWO_FLOATS.split()
        results = [b.map(kind, *pair) for kind in kinds for pair in ((x, y), (x, -0.3), (1.5, y))]
        results += [b.map(kind, x) for kind in OF_ONE_FLOAT.split()]
        results += [b.map("fma", x, 2.0, y), b.select(b.map("lt", x, 1.0), -0.0, y)]
        results += [b.cast(x, other) for other in (f16, bf16, f32, i32, i8)]
        results += [b.map("castu", x, to=i16), b.cast(b.cast(y, i32), element)]
        store(b, out, results + ([] if element == e4m3 else [b.reduce("max", y, 1)]))

    return built(body, (torch.arange(12) * 0.37 + 0.2).to(TORCH_TYPES[element]), zeros())


def booleans():
    def body(b, source, out):
        x, y = (b.map("lt", load(b, source, (16,), start), 0) for start in (0, 16))
        kinds = ["and", "or", "xor", "eq", "ne", "ltu", "geu", "mul", "minu", "maxu"]
        results = [b.map(kind, *pair) for kind in kinds for pair in ((x, y), (x, True))]
        results += [b.map(kind, x, to=to) for kind in ("cast", "castu") for to in (i8, i64, f16, f32)]
        store(b, out, [*results, b.select(x, y, False), *(b.reduce(kind, x, 0) for kind in ("and", "or", "xor"))])

    return built(body, integers(32), zeros())


def constants():
    def body(b, floats, whole):
        numbers = 0.0, -0.0, 1e-7, -1 / 3, 1e-40, 300.0
        made = [b.constant(x, to) for to in (f16, bf16, f32, f64) for x in (*numbers, -math.inf, math.nan)]
        made += [b.constant(x, e4m3) for x in numbers]
        store(b, floats, [*made, *(b.broadcast(x, (2,)) for x in made)])
        limits = [(to, x) for to in (i8, i16, i32, i64) for x in (-(2 ** (to.bitwidth - 1)), -1, 2**31 % 127)]
        store(b, whole, [*(b.constant(x, to) for to, x in limits), b.constant(2**31, i64), b.constant(True, i1)])

    return built(body, zeros(), zeros(i64))


def rearrangements():
    def body(b, source, out):
        x = load(b, source, (16, 16))
        turned = b.reshape(b.permute(b.reshape(x, (2,) * 8), (7, 0, 5, 2, 3, 4, 1, 6)), (16, 16))
        pieces = [b.piece(x, 1, 8), b.piece(x, 2, 4), b.piece(x, 13, 1), b.piece(b.reshape(x, (256,)), 3, 32)]
        joined = b.value(tile.ConcatOp, x.type, b.piece(x, 1, 8), b.piece(turned, 0, 8))
        one = b.reshape(load(b, source, (1, 1), 5), ())
        store(b, out, [turned, *pieces, joined, b.reshape(x, (1, 16, 1, 16, 1)), b.add(x, one), one])

    return built(body, integers(256, i16).int(), zeros(i32))


def matmuls():
    def body(b, source, out):
        results = []
        for element, total, depth in ((f16, f32, 32), (f16, f16, 32), (f32, f32, 16), (e4m3, f32, 32), (f16, f32, 4)):
            for flag in (False, True):
                x = b.cast(load(b, source, (depth, 16) if flag else (16, depth)), element)
                y = b.cast(load(b, source, (32, depth) if flag else (depth, 32), 7), element)
                start = b.constant(1, tensor(total, (16, 32)))
                results.append(b.value(tile.DotOp, start.type, x, y, start, transpose_a=flag, transpose_b=flag))
        store(b, out, results)

    return built(body, (integers(2048) % 7 - 3).float(), zeros())


def atomics():
    def body(b, *pointers):
        for pointer, kind in zip(pointers, ["add"] * 4 + ["max", "minu", "exchange"], strict=True):
            x = load(b, pointer, (32,), 32)
            args = places(b, pointer, (32,)), x, b.map("gt", x, 0)
            old = b.value(tile.AtomicOp, x.type, *args, kind=kind, ordering="relaxed", scope="gpu")
            b.create(tile.SyncOp)
            b.create(tile.StoreOp, places(b, pointer, (32,), 64), old, args[2])

    floats = (randn(96, dtype=dtype) for dtype in (torch.float32, torch.float16, torch.bfloat16))
    return built(body, *floats, integers(96, i64), integers(96), integers(96), integers(96))


def addresses():
    def body(b, source, out):
        moved = b.map("bitcast", b.add(b.map("bitcast", source, to=i64), 32), to=PointerType(i16))
        chosen = b.select(
            b.map("eq", b.value(tile.ProgramIdOp, i32, axis=0), 0), source, b.map("offset", source, b.constant(4))
        )
        promised = [b.value(tile.AssumeOp, x.type, x, divisor=16) for x in (source, chosen, moved)]
        store(b, out, [load(b, pointer, (8,)) for pointer in promised])

    return built(body, integers(64), zeros(i64))


def variables_that_start_alike():
    """Triton does not see that the first changes, unless it is given a copy of the second."""

    def body(b, source, out):
        x, count = load(b, source, (8,)), b.constant(0, i64)
        loop = b.for_(count, 3, [x, x], lambda b, _, pair: [pair[1], b.add(pair[1], 1)])
        ends = b.while_(
            [x, x, count], lambda b, v: b.map("lt", v[2], 3), lambda b, v: [v[1], b.add(v[1], 1), b.add(v[2], 1)]
        )
        store(b, out, [*loop.results, *ends])

    return built(body, integers(8, i16), zeros(i64))


@triton.jit
def _decay(a, x, b, y):
    return a * b, x * b + y


def scans():
    def kernel(source, out):
        offsets = tl.arange(0, 4)[:, None] * 16 + tl.arange(0, 16)[None, :]
        x = tl.load(source + offsets)
        tl.store(out + offsets, tl.associative_scan((x, x + 1), 1, _decay)[1])
        tl.store(out + 64 + offsets, tl.cumsum(x, 0, reverse=True))
        tl.store(out + 128 + tl.arange(0, 4), tl.argmax(x, 1))

    return traced(kernel, (1,), ((integers(64) % 3 - 1).float(), zeros(f32)))


def boxes():
    def kernel(line, unused, source, out, n):
        padded = tl.make_tensor_descriptor(source, [n, 16], [16, 1], [8, 16], padding_option="nan")
        tl.make_tensor_descriptor(out, [2, 8, 16], [128, 16, 1], [2, 4, 16]).atomic_add(
            [0, 4, 0], padded.load([0, 0]).reshape(2, 4, 16)
        )
        line.store([32], line.load([0]) + 1)

    line, unused = (TensorDescriptor.from_tensor(randn(64, dtype=torch.float32), [32]) for _ in range(2))
    return traced(kernel, (1,), (line, unused, randn(128, dtype=torch.float32), torch.ones(256), 7))


SMALL = {
    **{f"{element} functions": lambda element=element: integer_functions(element) for element in (i8, i16, i32, i64)},
    **{f"{x} functions": lambda x=x: float_functions(x) for x in (e4m3, f16, bf16, f32, f64)},
    **{f.__name__: f for f in (booleans, constants, rearrangements, matmuls, atomics, addresses, scans, boxes)},
    "variables that start alike": variables_that_start_alike,
}
QUICK_BREADTH = ["chosen_descriptor", "ragged_descriptors", "strided_descriptors", "while_on_data", "library_calls"]

at_both_stages = pytest.mark.parametrize(
    "passes", [pytest.param([], id="imported", marks=pytest.mark.slow), pytest.param(CANONICAL, id="canonical")]
)


@pytest.mark.parametrize("name", SMALL)
def test_ops_and_types(name):
    SMALL[name]().check()


@at_both_stages
@pytest.mark.parametrize("name", slow_unless(["causal_two_loops", "dropout", "pointers"], EXAMPLES))
def test_examples(name, passes):
    example_case(name).after(passes).check()


@at_both_stages
@pytest.mark.parametrize("name", slow_unless(QUICK_BREADTH, KERNELS))
def test_kernels_of_every_kind(name, passes):
    breadth_case(name).after(passes).check()


@at_both_stages
@pytest.mark.parametrize("seed", slow_unless([0], range(12)))
def test_random_kernels(seed, passes):
    made = generator.generate(seed)
    traced(made.kernel, made.grid, made.arguments("cpu")[0], made.constants).after(passes).check()


@at_both_stages
@pytest.mark.parametrize("seed", slow_unless([0], range(12)))
def test_random_graphs_of_matmuls(seed, passes):
    made = test_random_graphs.generate(seed)
    args = list(made.arguments(made.memory(), TensorDescriptor.from_tensor, lambda data: data))
    sizes = dict(made.sizes, HALF=test_random_graphs.HALVES[made.half])
    traced(generator.define(made.source)["kernel"], (made.programs,), args, sizes).after(passes).check()


def test_an_assertion_is_kept_with_its_message_and_nothing_else_is_checked():
    message = """gl.load's "result" # is \\ even"""

    def body(b, source):
        x = b.map("add_wrap", load(b, source, (8,)), 2**31 - 2)
        b.create(tile.AssertOp, b.map("eq", b.map("and", x, 1), 0), kind=message)

    case = built(body, integers(8))
    with pytest.raises(SimulationError, match=re.escape(message)):
        case.simulated_as_triton()
    assert len(re.findall(r"call\S*\s+__assertfail", case.assembled().ptx)) == 1


def test_divisors_and_promises_let_triton_vectorise():
    def kernel(source, out, starts, stride, n):
        offsets = tl.arange(0, 32)[:, None] * stride + tl.arange(0, 64)[None, :]
        pointers, total = source + tl.multiple_of(tl.load(starts), 8) + offsets, tl.zeros([32, 64], tl.float16)
        for _ in range(n):
            total += tl.load(pointers, mask=tl.arange(0, 64)[None, :] < stride, other=0.0)
            pointers += 32 * stride
        tl.store(out + offsets, total)

    for passes in ([], CANONICAL):
        ptx = traced(kernel, (1,), (zeros(f16), zeros(f16), zeros(i32), 64, 3)).after(passes).assembled().ptx
        assert set(re.findall(r"(?:ld|st)\.global\S*", ptx)) == {
            "ld.global.b32",
            "ld.global.v4.b32",
            "st.global.v4.b32",
        }


@pytest.mark.parametrize(
    ("name", "arch"),
    slow_unless(
        [("ragged_descriptors", "sm90"), ("boxes", "sm90"), ("boxes", "sm100")],
        [(name, arch) for name in ("ragged_descriptors", "boxes") for arch in TARGETS],
    ),
)
def test_the_launcher_packs_what_the_cubin_takes(name, arch):
    """A descriptor is a tensor map, its sizes and its strides. Two pointers to scratch memory come last."""
    case = boxes() if name == "boxes" else breadth_case(name).after(CANONICAL)
    assembly, kernel = case.assembled(arch), case.kernel
    binary = assembly.binary
    assert assembly.gluon == emit_triton(kernel).text
    assert [x.source for x in binary.parameters] == [kernel.source(x) for x in kernel.body.block.args]
    assert binary.limits == kernel.limit_sources
    assert not Limits(binary.limits).exceeded_by(case.args, case.grid)
    assert bool(binary.scratch_bytes) == bool(find(kernel, tile.DescribeOp))

    expected = []
    for parameter, value in zip(binary.parameters, kernel.body.block.args, strict=True):
        if form := parameter.tensor_map:
            assert len(form.box) == len(shape_of(value))
            expected += ["8", *["32"] * len(form.box), *["64"] * len(form.box)]
        else:
            expected.append("64" if parameter.kind == "pointer" else parameter.kind[-2:])
    declared = re.findall(r"\.param (?:\.align \d+ )?\.[a-z](\d+) .*_param_\d+", assembly.ptx)
    assert declared == [*expected, "64", "64"]
    assert len(Launcher(binary, assembly.cubin, ["x"] * len(case.args)).parameters.pointers) == len(declared)


@pytest.mark.parametrize("name", slow_unless(["while_on_data"], [*SMALL, *KERNELS]))
def test_it_assembles(name):
    assert (SMALL[name]() if name in SMALL else breadth_case(name).after(CANONICAL)).assembled().cubin


@pytest.mark.slow
def test_hints_reach_triton_and_too_many_stages_are_refused():
    assert example_case("full").assembled(hints=dict(num_warps=8, num_stages=2)).binary.threads == 256
    with pytest.raises(ResourceError, match="bytes of shared memory"):
        example_case("full").assembled(hints=dict(num_warps=8, num_stages=8))


@pytest.mark.gpu
@pytest.mark.parametrize("name", SMALL)
def test_ops_and_types_on_the_gpu(name):
    """Approximate instructions may move a narrow float to its neighbour."""
    case = SMALL[name]()
    rtol = max(
        [1e-5, *(torch.finfo(x.dtype).eps for x in case.args[:1] if torch.is_tensor(x) and x.is_floating_point())]
    )
    for actual, expected in zip(case.launched(), case.simulated(), strict=True):
        if actual.is_floating_point():
            torch.testing.assert_close(actual.double(), expected.double(), rtol=rtol, atol=1e-5, equal_nan=True)
        else:
            assert torch.equal(actual, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("passes", [[], CANONICAL], ids=["imported", "canonical"])
@pytest.mark.parametrize("name", [*QUICK_BREADTH, "adds_through_a_descriptor", "paged_keys", "stick_breaking"])
def test_kernels_on_the_gpu(name, passes):
    case = breadth_case(name).after(passes)
    for actual, expected in zip(case.launched(), case.simulated(), strict=True):
        if actual.is_floating_point():
            assert_close(actual.view(-1, 64), expected.view(-1, 64), torch.bfloat16, ulps=2)


def test_a_shallow_matmul_stays_off_the_tensor_cores():
    def body(b, source, out):
        x, y = (b.cast(load(b, source, shape), f16) for shape in ((16, 4), (4, 32)))
        store(b, out, [b.dot(x, y)])

    assert "mma" not in built(body, integers(2048).float(), zeros()).assembled().ptx
