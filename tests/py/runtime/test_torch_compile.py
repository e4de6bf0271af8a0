"""`kernel[grid](...)` under `torch.compile`."""

import collections
import math
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
from support.common import assert_close, example, randn, slow_unless
from torch._dynamo.testing import EagerAndRecordGraphs
from torch.utils import _triton
from torch.utils.checkpoint import checkpoint
from triton.tools.tensor_descriptor import TensorDescriptor

import attncc
from attncc import Schedule
from attncc.driver.backward import Launch
from attncc.runtime.launcher import Launcher
from attncc.simulator import machine

BACKENDS = slow_unless(["eager", "aot_eager"], ["eager", "aot_eager", "inductor"])
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture
def launches(monkeypatch):
    """Grows by one with each kernel that attncc runs, in the simulator or on the GPU."""
    seen = []
    for owner, name in ((machine, "_schedule"), (Launcher, "_launch")):
        usual = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, usual=usual: (seen.append(None), usual(*args))[1])
    return seen


@pytest.fixture
def as_with_a_gpu(monkeypatch):
    """Dynamo has special cases for Triton's kernels and descriptors, but only if it finds a GPU."""
    monkeypatch.setattr(_triton, "has_triton", lambda: True)
    monkeypatch.setattr(_triton, "has_triton_tensor_descriptor_host_tma", lambda: True)


@pytest.fixture(params=["cpu", "as with a GPU", pytest.param("cuda", marks=pytest.mark.gpu)])
def each_dynamo(request):
    """A device, for a test of what Dynamo treats differently on a machine with a GPU."""
    if request.param != "as with a GPU":
        return request.param
    request.getfixturevalue("as_with_a_gpu")
    return "cpu"


def compile_(function, device, backend=None, **options):
    backend = backend or ("aot_eager" if device == "cpu" else "inductor")
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def signs(*shape, device, seed=0):
    """-1, 0 and 1, whose products are exact in fp16."""
    return (randn(*shape, device=device, dtype=torch.float16, seed=seed) / 2).round().clamp(-1, 1)


def operands(*rows, device):
    return signs(*rows, 64, device=device), signs(64, 64, device=device, seed=1)


@attncc.jit(strict=True)
def product(x, w, bias, out, rows, x_strides, out_strides, scale, BLOCK: tl.constexpr = 64, EVEN: tl.constexpr = False):
    """out = scale * x @ w + bias, with rows of 64."""
    row, dims = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, 64)
    inside = EVEN | (row < rows)
    left = tl.load(x + row * x_strides[0] + dims[None, :] * x_strides[1], mask=inside, other=0.0)
    value = scale * tl.dot(left, tl.load(w + dims[:, None] * 64 + dims[None, :]))
    if bias is not None:
        value += tl.load(bias + dims)[None, :]
    tl.store(out + row * out_strides[0] + dims[None, :] * out_strides[1], value.to(left.dtype), mask=inside)


def multiply(x, w, out=None, bias=None, scale=2.0, kernel=product, **options):
    out, rows = x.new_empty(x.shape) if out is None else out, x.shape[0]

    def grid(arguments):
        return (triton.cdiv(rows, arguments["BLOCK"]),)

    kernel[grid](x, w, bias, out, rows, x.stride(), out.stride(), scale, **options)
    return out


@attncc.jit(strict=True)
def boxed_product(x_desc, w_desc, out_desc, BLOCK: tl.constexpr = 64):
    start = tl.program_id(0) * BLOCK
    x = x_desc.load([start, 0]).reshape(BLOCK, 64)
    out_desc.store([start, 0], tl.dot(x, w_desc.load([0, 0])).to(x.dtype))


def multiply_boxes(x, w, describe=TensorDescriptor.from_tensor):
    out = torch.empty_like(x)
    descriptors = [describe(tensor, [64, 64]) for tensor in (x.flatten(0, 1), w, out.flatten(0, 1))]
    boxed_product[(triton.cdiv(descriptors[0].shape[0], 64),)](*descriptors)
    return out


def constructed(x, block_shape):
    return TensorDescriptor(x, shape=list(x.shape), strides=[x.stride(0), 1], block_shape=block_shape)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_launch_is_one_with_the_graph(device, backend, dynamic, launches):
    compiled = compile_(lambda x, w: multiply(x + 1, w, bias=w[3]) - 1, device, backend, dynamic=dynamic)
    for count, rows in enumerate((100, 150), start=1):
        x, w = operands(rows, device=device)
        with torch.compiler.set_stance("fail_on_recompile" if launches and dynamic else "default"):
            assert torch.equal(compiled(x, w), 2 * (x + 1) @ w + w[3] - 1)
        assert len(launches) == count


@pytest.mark.parametrize("describe", [TensorDescriptor.from_tensor, constructed])
def test_descriptors_that_are_made_inside(each_dynamo, describe, launches):
    compiled = compile_(lambda x, w: multiply_boxes(x, w, describe) + 1, each_dynamo, dynamic=True)
    for rows in (50, 70):
        x, w = operands(2, rows, device=each_dynamo)
        with torch.compiler.set_stance("fail_on_recompile" if launches else "default"):
            assert torch.equal(compiled(x, w), x @ w + 1)
    assert len(launches) == 2


@pytest.mark.parametrize("dynamic", slow_unless([None], [None, True]))
def test_descriptors_that_are_passed_in(device, dynamic, launches):
    compiled = compile_(lambda boxes: boxed_product[(2,)](*boxes, boxes[0].block_shape[0]), device, dynamic=dynamic)
    for rows, box in ((100, 64), (120, 64), (200, 128)):
        x, w = operands(rows, device=device)
        out = torch.zeros_like(x)
        compiled([constructed(x, [box, 64]), constructed(w, [64, 64]), TensorDescriptor.from_tensor(out, [box, 64])])
        assert torch.equal(out, x @ w)
    assert len(launches) == 3


def test_a_descriptor_keeps_its_padding(each_dynamo):
    def pad(x, w):
        out, source = x.new_zeros(64, 64), TensorDescriptor.from_tensor(x, [64, 64], padding="nan")
        boxed_product[(1,)](source, constructed(w, [64, 64]), constructed(out, [64, 64]))
        return out, source

    x, w = operands(8, device=each_dynamo)
    out, source = compile_(pad, each_dynamo)(x, w)
    assert torch.equal(out[:8], x @ w) and out[8:].isnan().all()
    assert (source.base is x, source.padding, list(source.shape)) == (True, "nan", [8, 64])


def test_a_descriptor_is_checked_when_the_graph_runs(each_dynamo):
    x, w = operands(9, device=each_dynamo)
    with pytest.raises(AssertionError, match="16-byte aligned"):
        compile_(multiply_boxes, each_dynamo, "eager")(x.flatten()[1:513].view(1, 8, 64), w, constructed)


def fill_views(x, w, given):
    out = x.new_zeros(64, 3, 80)
    multiply((x + 1).T, w, out[:, 1].T)
    multiply(x.T, w, out[:, 2].T, scale=3.0)
    multiply(x.T, w, given[:, 64:])
    return out


@pytest.mark.parametrize("backend", BACKENDS)
def test_strides_are_kept_and_outputs_may_be_views(device, backend):
    x, w = operands(80, device=device)
    given = x.new_zeros(80, 128)
    out = compile_(fill_views, device, backend)(x.T.contiguous(), w, given)
    assert torch.equal(out, torch.stack([0 * x.T, (2 * (x + 1) @ w).T, (3 * x @ w).T], 1))
    assert torch.equal(given, torch.cat([0 * x, 2 * x @ w], 1))


Affine = collections.namedtuple("Affine", "factor offset")


@attncc.jit(strict=True)
def apply(tensors, affine, FUNCTION: tl.constexpr, TYPE: tl.constexpr, MODE: tl.constexpr, SIZE: tl.constexpr):
    places = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    y = FUNCTION(tl.dot(tl.load(tensors[0] + places), tl.load(tensors[1] + places)))
    if MODE == "affine":
        y = y * affine.factor + affine.offset
    tl.store(tensors[2] + places, y.to(TYPE))


@triton.jit
def negate(x):
    return -x


@attncc.jit
def double(x):
    return x + x


def test_tuples_and_constexprs_of_all_kinds(each_dynamo):
    def run(x, w, function, mode):
        out = torch.empty_like(x)
        apply[(1,)]((x, w, out), Affine(2.0, x.shape[0]), function, TYPE=tl.float16, MODE=mode, SIZE=x.shape[0])
        return out

    compiled, (x, w) = compile_(run, each_dynamo, dynamic=True), operands(64, device=each_dynamo)
    assert torch.equal(compiled(x, w, negate, "affine"), 64 - 2 * x @ w)
    assert torch.equal(compiled(x, w, double, "plain"), 2 * x @ w)


def test_numbers_may_change_between_calls(device):
    compiled, (x, w) = compile_(lambda x, w, scale: multiply(x, w, scale=scale), device), operands(64, device=device)
    for scale in (0.5, 1.5, 2.5, 3, 4, 1):
        assert torch.equal(compiled(x, w, scale), scale * x @ w)


def test_schedules_and_launch_options_arrive(device):
    def run(x, w, schedule):
        y = multiply(x, w, kernel=kernel, schedule=schedule, num_warps=8)
        return y + multiply(x, w, kernel=kernel, schedule=Schedule(stages=3))

    kernel, seen, (x, w) = attncc.jit(product, strict=True), [], operands(64, device=device)
    kernel.add_pre_run_hook(lambda *_, **options: seen.append(options))
    compiled = compile_(run, device)
    for stages in (1, 3):
        assert torch.equal(compiled(x, w, Schedule(stages=stages)), 4 * x @ w)
        assert dict(schedule=Schedule(stages=stages), num_warps=8) in seen
    assert dict(schedule=Schedule(stages=3)) in seen


def test_mistakes_are_reported(each_dynamo):
    x, w = operands(64, device=each_dynamo)
    with pytest.raises(RuntimeError, match="`product` has no parameter or option named BLOK"):
        compile_(multiply, each_dynamo)(x, w, BLOK=64)
    with pytest.raises(RuntimeError, match="power of 2"):
        compile_(multiply, each_dynamo)(x, w, BLOCK=48)
    with pytest.raises(attncc.UnsupportedError, match="enable_fp_fusion"):  # stock Triton would take it
        compile_(multiply, each_dynamo)(x, w, enable_fp_fusion=False)


def with_heuristics(kernel):
    return triton.heuristics({"EVEN": lambda args: args["rows"] % args["BLOCK"] == 0})(kernel)


def with_tritons_tuner(kernel, configs=None):
    """The last configuration wins."""
    times = iter(range(0, -1000, -1))
    configs = configs or [triton.Config({"BLOCK": block}) for block in (3, 128, 64)]  # the first does not compile
    prune = {"early_config_prune": lambda configs, *_, **__: configs[1:]}

    def timer(launch, quantiles):
        launch()
        return [next(times)] * 3

    return triton.autotune(configs, key=["rows"], prune_configs_by=prune, do_bench=timer)(kernel)


DECORATED = {
    "attncc.autotune": lambda: attncc.autotune([Schedule(), Schedule(persistent=False)])(product),
    "heuristics": lambda: triton.heuristics({"BLOCK": lambda args: 128})(with_heuristics(product)),
    "triton.autotune": lambda: with_tritons_tuner(with_heuristics(product)),
}


@pytest.mark.parametrize("decorator", slow_unless(["attncc.autotune", "triton.autotune"], DECORATED))
def test_decorated_kernels(each_dynamo, decorator, launches):
    kernel = DECORATED[decorator]()
    compiled = compile_(lambda x, w: multiply(x, w, kernel=kernel), each_dynamo, dynamic=True)
    for rows in (256, 200):
        x, w = operands(rows, device=each_dynamo)
        compiled(x, w)
        launches.clear()
        assert torch.equal(compiled(x, w), 2 * x @ w) and len(launches) == 1


def with_tuned_boxes():
    """As in Triton's tutorial, a hook sets the boxes."""

    def set_boxes(arguments):
        arguments["x_desc"].block_shape = arguments["out_desc"].block_shape = [arguments["BLOCK"], 64]

    configs = [triton.Config({"BLOCK": size}, pre_hook=set_boxes) for size in (256, 128, 64)]
    kernel = with_tritons_tuner(boxed_product, configs)

    def run(x, w):
        out = torch.empty_like(x)
        descriptors = constructed(x, [1, 1]), constructed(w, [64, 64]), constructed(out, [1, 1])
        kernel[lambda arguments: (triton.cdiv(x.shape[0], arguments["BLOCK"]),)](*descriptors)
        return out

    return run


def test_a_configuration_may_set_the_boxes(device):
    x, w = operands(200, device=device)
    assert torch.equal(compile_(with_tuned_boxes(), device)(x, w), x @ w)


def test_two_of_tritons_tuners_are_refused(each_dynamo):
    kernel = with_tritons_tuner(with_tritons_tuner(product), [triton.Config({"EVEN": False})])
    with pytest.raises(RuntimeError, match=r"more than one triton\.autotune"):
        compile_(multiply, each_dynamo)(*operands(64, device=each_dynamo), kernel=kernel)


def test_launches_after_dynamo_has_given_up(each_dynamo, launches):
    def run(x, w, first, second):
        for _ in range(2):
            torch._dynamo.graph_break()  # in a loop, this makes Dynamo skip the function
            product[(1,)](x, w, None, first, 64, (64, 1), (64, 1), 2.0)
            product.run(x, w, None, second, 64, (64, 1), (64, 1), 3.0, grid=(1,), warmup=False)
        return first + second

    (x, w), backend = operands(64, device=each_dynamo), EagerAndRecordGraphs()
    assert torch.equal(torch.compile(run, backend=backend)(x, w, 0 * x, 0 * x), 5 * x @ w)
    assert len(launches) == 4 and len(backend.graphs) <= 1


def test_plain_triton_kernels_are_left_to_pytorch(as_with_a_gpu):
    plain, targets = triton.jit(boxed_product.fn), []

    def note(graph, _):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return lambda *_: ()

    def run(tensors):
        plain[(1,)](*[TensorDescriptor.from_tensor(x, [64, 64]) for x in tensors])

    compile_(run, "cpu", note)([torch.zeros(64, 64) for _ in range(3)])
    assert "triton_kernel_wrapper_mutation" in targets


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(w)
        return multiply_boxes(x, w)

    @staticmethod
    def backward(ctx, upstream):
        """Three times the right gradient, to show whose it is."""
        (w,) = ctx.saved_tensors
        return multiply(upstream.flatten(0, 1), w.T.contiguous(), scale=3.0).view(upstream.shape), None


@pytest.mark.parametrize("backend", BACKENDS)
def test_launches_in_a_users_own_function(device, backend, launches):
    (x, w), upstream = operands(2, 50, device=device), signs(2, 50, 64, device=device, seed=2)
    compile_(lambda x, w: Product.apply(x, w), device, backend)(x.requires_grad_(), w).backward(upstream)
    assert torch.equal(x.grad, 3 * upstream @ w.T) and len(launches) == 2


@slow
def test_the_example_with_its_own_backward_kernel(each_dynamo, launches):
    module = example("sigmoid_backward")
    inputs = module.make_inputs(1, 2, 200, torch.bfloat16, each_dynamo)
    q, k, v = (inputs[name].clone().requires_grad_() for name in "qkv")
    out = compile_(lambda *args: module.SigmoidAttention.apply(*args), each_dynamo)(q, k, v, inputs["bias"])
    for actual, expected in zip(
        torch.autograd.grad(out, (v, k, q), inputs["do"]), module.reference(inputs), strict=True
    ):
        assert_close(actual, expected, ulps=4)
    assert len(launches) == 2


def attend(module, inputs):
    grid, args, constants, outputs = module.launch(inputs)
    module.kernel[grid](*args, **constants, **module.TRITON_OPTIONS)
    return outputs


@slow
@pytest.mark.parametrize("name", ["causal", "pointers"])
def test_attention_is_as_without_torch_compile(each_dynamo, name, launches):
    module, compiled = example(name), compile_(attend, each_dynamo, "inductor", dynamic=True)
    for length in (200, 300):
        inputs = module.make_inputs(1, 2, length, torch.bfloat16, each_dynamo)
        assert all(map(torch.equal, compiled(module, inputs), attend(module, inputs)))
    assert len(launches) == 4


def gradients(function, *inputs):
    """The function's result, and the inputs' gradients for some cotangent."""
    leaves = [x.detach().clone().requires_grad_() for x in inputs]
    out = function(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, signs(*out.shape, device=out.device, seed=2).to(out.dtype))


def assert_trains_as(function, reference, *inputs):
    torch.testing.assert_close(gradients(function, *inputs), gradients(reference, *inputs), rtol=0, atol=0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dynamic", [pytest.param(False, marks=slow), True])
def test_gradients(device, backend, dynamic, launches):
    compiled = compile_(lambda x, w: multiply(x + 1, w, bias=w[3]) - x, device, backend, dynamic=dynamic)
    for rows in (100, 150):
        with torch.compiler.set_stance("fail_on_recompile" if launches and dynamic else "default"):
            assert_trains_as(compiled, lambda x, w: 2 * (x + 1) @ w + w[3] - x, *operands(rows, device=device))
    assert len(launches) >= 4


def test_gradients_through_descriptors(each_dynamo):
    assert_trains_as(compile_(multiply_boxes, each_dynamo), torch.matmul, *operands(2, 50, device=each_dynamo))


@slow
@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_gradients_through_views_and_old_contents(device, backend):
    def run(x, w, old):
        given = old * 2
        return torch.cat([fill_views(x.T.contiguous(), w, given).flatten(), given.flatten()])

    def reference(x, w, old):
        out = torch.stack([0 * x.T, (2 * (x + 1) @ w).T, (3 * x @ w).T], 1)
        return torch.cat([out.flatten(), torch.cat([old[:, :64] * 2, 2 * x @ w], 1).flatten()])

    inputs = *operands(80, device=device), signs(80, 128, device=device, seed=3)
    assert_trains_as(compile_(run, device, backend), reference, *inputs)


@pytest.mark.parametrize("backend", slow_unless(["aot_eager"], ["eager", "aot_eager", "inductor"]))
def test_gradients_of_a_launch_in_place(device, backend):
    def run(x, w):
        y = x + 1
        return multiply(y, w, y)

    assert_trains_as(compile_(run, device, backend), lambda x, w: 2 * (x + 1) @ w, *operands(100, device=device))


@pytest.mark.parametrize("backend", slow_unless(["aot_eager"], ["eager", "aot_eager", "inductor"]))
def test_checkpointing(device, backend):
    def run(x, w):
        return checkpoint(lambda x, w: multiply(x + 1, w).relu(), x, w, use_reentrant=False)

    inputs = operands(100, device=device)
    assert_trains_as(compile_(run, device, backend), lambda x, w: (2 * (x + 1) @ w).relu(), *inputs)


@slow
@pytest.mark.parametrize("decorator", [*DECORATED, "boxes"])
def test_gradients_of_decorated_kernels(device, decorator):
    kernel = DECORATED.get(decorator, lambda: None)()
    run = (lambda x, w: multiply(x, w, scale=1.0, kernel=kernel)) if kernel else with_tuned_boxes()
    compiled = compile_(run, device, dynamic=True)
    for rows in (256, 200):
        assert_trains_as(compiled, torch.matmul, *operands(rows, device=device))


class Triple(torch.autograd.Function):
    """Only its gradient, so that it shows if it is left out."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, upstream):
        return 3 * upstream


def test_dynamo_learns_that_an_output_needs_a_gradient(device):
    def run(x, w):
        return Triple.apply(multiply_boxes(x, w))

    assert_trains_as(compile_(run, device), lambda x, w: Triple.apply(x @ w), *operands(2, 50, device=device))


def test_a_leaf_may_be_written(device):
    (x, w), out = operands(64, device=device), signs(64, 64, device=device).requires_grad_()
    compile_(multiply, device)(x, w, out)
    assert torch.equal(out, 2 * x @ w) and out.is_leaf
    with pytest.warns(UserWarning, match="writes a leaf that requires a gradient"):
        compile_(multiply, device)(x.requires_grad_(), w, out, scale=3.0)
    assert torch.equal(out, 3 * x @ w) and out.is_leaf


@attncc.jit(strict=True)
def two_outputs(x, w, first, second, PEAK: tl.constexpr = False):
    places = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    y = tl.dot(tl.load(x + places), tl.load(w + places))
    tl.store(first + places, y)
    if PEAK:
        tl.atomic_max(second + places, y)
    else:
        tl.store(second + places, 2 * y)


def test_outputs_may_share_a_tensor_but_no_element(device):
    def run(x, w, start):
        out = x.new_zeros(128, 64, dtype=torch.float32)
        two_outputs[(1,)](x, w, out[:64], out[start : start + 64])
        return out

    compiled, inputs = compile_(run, device, dynamic=False), operands(64, device=device)
    assert_trains_as(lambda x, w: compiled(x, w, 64), lambda x, w: torch.cat([x @ w, 2 * x @ w]).float(), *inputs)
    with pytest.raises(RuntimeError, match="two of the tensors that it writes overlap"):
        gradients(lambda x, w: compiled(x, w, 32), *inputs)


@slow
def test_only_the_backward_pass_raises_for_a_kernel_without_a_derivative(device):
    def run(x, w):
        first, second = (x.new_zeros(64, 64, dtype=torch.float32) for _ in range(2))
        two_outputs[(1,)](x, w, first, second, PEAK=True)
        return second

    x, w = operands(64, device=device)
    out = compile_(run, device)(x.requires_grad_(), w)
    assert torch.equal(out, (x @ w).relu().float())
    with pytest.raises(attncc.GradientError):
        out.sum().backward()


@slow
@pytest.mark.parametrize("name", ["causal", "pointers"])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_attention_trains_as_without_torch_compile(device, name, checkpointed, monkeypatch):
    def run(q, k, v):
        return attend(module, inputs | dict(q=q, k=k, v=v))[0]

    def spy(launch, records, cotangents):
        had_records.append(records.numel() == launch.record_bytes * math.prod(launch.grid))
        return usual(launch, records, cotangents)

    module, usual, had_records = example(name), Launch.backward, []
    monkeypatch.setattr(Launch, "backward", spy)
    function = (lambda *qkv: checkpoint(run, *qkv, use_reentrant=False)) if checkpointed else run
    compiled = compile_(function, device, "inductor", dynamic=True)
    for length in (200, 300):
        inputs = module.make_inputs(1, 2, length, torch.bfloat16, device)
        qkv = [inputs[name] for name in "qkv"]
        for actual, expected in zip(gradients(compiled, *qkv), gradients(run, *qkv), strict=True):
            assert_close(actual, expected.double(), ulps=2)
    assert had_records == [True, True]


@slow
def test_cuda_graphs(device, launches):
    """On the CPU the mode changes nothing."""
    compiled = torch.compile(lambda x, w: multiply_boxes(x + 1, w) - x, fullgraph=True, mode="reduce-overhead")
    counts = []
    for seed in range(5):
        x, w = signs(2, 100, 64, device=device, seed=seed), signs(64, 64, device=device, seed=seed + 5)
        torch.compiler.cudagraph_mark_step_begin()
        launches.clear()
        assert_trains_as(compiled, lambda x, w: (x + 1) @ w - x, x, w)
        counts.append(len(launches))
    assert counts[0] >= 2 and (counts[-1] == 0) == (device == "cuda"), "a replay runs no Python"


@slow
@pytest.mark.parametrize("first", ["", "import torch._dynamo"])
def test_dynamo_is_taught_whenever_it_is_imported(first):
    script = f"""
import sys
{first}
import attncc
attncc.jit, attncc.autotune
assert ("torch._dynamo" in sys.modules) == {bool(first)}
import torch._dynamo
assert torch._dynamo.variables.builder.VariableBuilder._wrap.__module__.startswith("attncc")
"""
    subprocess.run([sys.executable, "-W", "error:attncc", "-c", script], check=True)
