"""`kernel[grid](...)` under `torch.compile`."""

import collections
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
from support.common import example, slow_unless
from support.compiling import (
    BACKENDS,
    DECORATED,
    attend,
    boxed_product,
    compile_,
    constructed,
    fill_views,
    multiply,
    multiply_boxes,
    operands,
    product,
    with_tritons_tuner,
    with_tuned_boxes,
)
from torch._dynamo.testing import EagerAndRecordGraphs
from triton.tools.tensor_descriptor import TensorDescriptor

import attncc
from attncc import Schedule

pytestmark = pytest.mark.usefixtures("fresh_dynamo")
slow = pytest.mark.slow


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


@pytest.mark.parametrize("decorator", slow_unless(["attncc.autotune", "triton.autotune"], DECORATED))
def test_decorated_kernels(each_dynamo, decorator, launches):
    kernel = DECORATED[decorator]()
    compiled = compile_(lambda x, w: multiply(x, w, kernel=kernel), each_dynamo, dynamic=True)
    for rows in (256, 200):
        x, w = operands(rows, device=each_dynamo)
        compiled(x, w)
        launches.clear()
        assert torch.equal(compiled(x, w), 2 * x @ w) and len(launches) == 1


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


@slow
@pytest.mark.parametrize("name", ["causal", "pointers"])
def test_attention_is_as_without_torch_compile(each_dynamo, name, launches):
    module, compiled = example(name), compile_(attend, each_dynamo, "inductor", dynamic=True)
    for length in (200, 300):
        inputs = module.make_inputs(1, 2, length, torch.bfloat16, each_dynamo)
        assert all(map(torch.equal, compiled(module, inputs), attend(module, inputs)))
    assert len(launches) == 4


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
