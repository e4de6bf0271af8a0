"""Each kind of mistake gets its own error, which names the cause, before anything is written."""

import dataclasses

import pytest
import torch
import triton
import triton.language as tl
from support.common import assert_close, box, define, nans, problem, randn

import attncc
from attncc.driver import kernel as kernel_module
from attncc.passes.canonical.count_loops import CountLoopsPass
from attncc.runtime import cuda


@triton.jit
def square(pointer, SIZE: tl.constexpr):
    return pointer + tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]


def product(x, y, SIZE: tl.constexpr):
    tile = tl.load(square(x, SIZE))
    tl.store(square(y, SIZE), tl.dot(tile, tile, input_precision="ieee"))


def batched(x, y, SIZE: tl.constexpr):
    tiles = tl.load(square(x, SIZE))[None]
    tl.store(square(y, SIZE)[None], tl.dot(tiles, tiles))


def no_matmul(x, y, SIZE: tl.constexpr):
    tl.store(square(y, SIZE), tl.load(square(x, SIZE)))


def prints(x, y, SIZE: tl.constexpr):
    tl.device_print("hello")


@pytest.mark.parametrize(
    ("function", "dtype", "size", "message", "line"),
    [
        (product, torch.float32, 64, "more precise than tf32 is not supported", "tl.dot"),
        (batched, torch.bfloat16, 32, "cannot compute a result of shape", "tl.dot"),
        (no_matmul, torch.bfloat16, 64, "no matmul", "def no_matmul"),
    ],
)
def test_stepping_down(function, dtype, size, message, line, device):
    x, y = randn(size, size, device=device, dtype=dtype), nans(size, size, device=device, dtype=torch.float32)
    located = rf"(?s)test_errors.py:\d+:\d+: \w+: .*{message}.*{line}.*help: "
    with pytest.raises(attncc.UnsupportedError, match=located):
        attncc.jit(function, strict=True)[(1,)](x, y, size)
    assert y.isnan().all()
    with pytest.warns(attncc.StepDownWarning, match=located):
        compiled = attncc.jit(function)[(1,)](x, y, size, num_warps=4)
    assert_close(y, x.double() if function is no_matmul else x.double() @ x.double(), ulps=8)
    assert not compiled.report.specialised
    assert ".entry" in compiled.ptx


def test_an_op_that_only_stock_triton_has():
    with pytest.raises(attncc.UnsupportedError, match=r"(?s)`tt.print` is not supported.*tl.device_print"):
        attncc.jit(prints, strict=True).compile(torch.bfloat16, torch.float32, 64)


@triton.jit
def broken_helper(x):
    return x + tl.arange(0, 3)


def test_invalid_triton_is_reported_at_the_line_in_the_helper():
    @attncc.jit
    def kernel(x):
        tl.store(x, broken_helper(0))

    with pytest.raises(
        attncc.CompileError, match=r"(?s)test_errors.py:\d+:16: error: .*power of 2.*return x \+ tl.arange"
    ):
        kernel.compile(torch.int32)


def test_tiles_too_big_for_shared_memory():
    made = problem("matmul")
    a, b, c = (dataclasses.replace(desc, block_shape=[256, 256]) for desc in made.args[:3])
    with pytest.raises(
        attncc.ResourceError, match=r"(?s)matmul.py:\d+.*needs \d+ bytes of shared memory.*help: shrink"
    ):
        made.kernel.compile(a, b, c, made.args[3], BLOCK_M=256, BLOCK_N=256, BLOCK_K=256)


def changed(descriptor, **fields):
    """Past the checks of its constructor, as user code can be."""
    copy = dataclasses.replace(descriptor)
    vars(copy).update(fields)
    return copy


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda a: [changed(a[0], base=a[0].base.flatten()[1:]), *a[1:]], "`q_desc` starts 2 bytes past"),
        (lambda a: [changed(a[0], strides=[32768, 132, 1]), *a[1:]], "`q_desc` has a stride of 264 bytes"),
        (lambda a: [changed(a[0], strides=[32768, 128, 2]), *a[1:]], "last stride of `q_desc` is 2"),
        (lambda a: [*a[:4], a[4].to("meta"), *a[5:]], "`lse_ptr` on meta"),
        (lambda a: [*a[:4], a[4].to(torch.complex64), *a[5:]], "bad arguments.*complex64"),
        (lambda a: [*a[:5], [0.1], a[6]], "bad arguments.*list"),
        (lambda a: a[:-1], "missing 1 required positional argument: 'length'"),
    ],
)
def test_bad_arguments(spoil, message, device):
    made = problem("causal", device=device)
    with pytest.raises(attncc.LaunchError, match=message):
        made.kernel[made.grid](*spoil(made.args), **made.constants)
    assert made.outputs[0].isnan().all()


@pytest.mark.parametrize("grid", [(-1, 2), (1, 1, 1, 1), (1.5,), 3, (2**20, 2**20)], ids=str)
def test_bad_grid(grid):
    made = problem("causal")
    with pytest.raises(attncc.LaunchError, match="the grid"):
        made.kernel[grid](*made.args, **made.constants)


def test_mixed_types_name_the_matmul():
    made = problem("causal")
    keys = box(made.args[1].base.half(), 128)
    with pytest.raises(attncc.CompileError, match=r"(?s)causal.py:\d+.*same dtype.*tl.dot"):
        made.kernel[made.grid](made.args[0], keys, *made.args[2:], **made.constants)


def test_unknown_option_and_architecture():
    made = problem("causal")
    with pytest.raises(attncc.LaunchError, match="no parameter or option named num_wraps"):
        made.launch(num_wraps=4)
    with pytest.raises(attncc.CompileError, match="unknown architecture 'sm70'"):
        made.kernel.compile(*made.args, arch="sm70", **made.constants)


def test_a_gpu_that_is_not_supported(monkeypatch):
    monkeypatch.setattr(cuda, "device", lambda index: cuda.Device("Tesla T4", 75, 108, None))
    with pytest.raises(attncc.LaunchError, match="Tesla T4 is an sm75 GPU, and attncc needs sm80 or later"):
        kernel_module.target_for(torch.device("cuda", 0))


@pytest.mark.parametrize("fields", [{"softmax": "fast"}, {"stages": 0}, {"consumers": 5}, {"ping_pong": 1}], ids=str)
def test_bad_schedule(fields):
    with pytest.raises(ValueError, match=f"Schedule.{next(iter(fields))} must be one of"):
        attncc.Schedule(**fields)


def test_a_function_without_source():
    with pytest.raises(attncc.CompileError, match="needs a Python function"):
        attncc.jit(print)
    scope = {}
    exec("def kernel(x): pass", scope)
    with pytest.raises(attncc.CompileError, match="source of `kernel` cannot be read"):
        attncc.jit(scope["kernel"])


def test_names_that_clash_with_the_emitted_code():
    source = """
import triton.language as tl
def launch(gl, tma, größe):
    ptx = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    _add = tl.load(gl + ptx)  # \\ \"\"\" naïve
    tl.store(tma + tl.arange(0, 64), tl.sum(tl.dot(_add, _add), 1) * größe)
"""
    assert attncc.jit(define(source)["launch"], strict=True).compile(torch.bfloat16, torch.float32, 2.0).gluon.isascii()


def test_a_fault_in_a_pass_is_reported_at_the_kernel(monkeypatch):
    monkeypatch.setattr(CountLoopsPass, "run", lambda *_: [][0])
    with pytest.raises(
        attncc.UnsupportedError, match=r"(?s)test_errors.py:\d+.*IndexError, which is a fault of its own"
    ):
        attncc.jit(product, strict=True)[(1,)](randn(64, 64), nans(64, 64, dtype=torch.float32), 64)


@pytest.mark.parametrize(("capability", "arch"), [(90, "sm90"), (100, "sm100")])
def test_a_supported_gpu_gets_its_target(capability, arch, monkeypatch):
    monkeypatch.setattr(cuda, "device", lambda index: cuda.Device("a GPU", capability, 132, None))
    assert kernel_module.target_for(torch.device("cuda", 0)).name == arch
