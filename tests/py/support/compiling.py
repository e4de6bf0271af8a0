"""Small kernels, and ways to launch them, for the tests of `torch.compile`."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import attncc
from attncc import Schedule
from support.common import randn, slow_unless

BACKENDS = slow_unless(["eager", "aot_eager"], ["eager", "aot_eager", "inductor"])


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


def attend(module, inputs):
    grid, args, constants, outputs = module.launch(inputs)
    module.kernel[grid](*args, **constants, **module.TRITON_OPTIONS)
    return outputs


def constructed(x, block_shape):
    return TensorDescriptor(x, shape=list(x.shape), strides=[x.stride(0), 1], block_shape=block_shape)


def fill_views(x, w, given):
    out = x.new_zeros(64, 3, 80)
    multiply((x + 1).T, w, out[:, 1].T)
    multiply(x.T, w, out[:, 2].T, scale=3.0)
    multiply(x.T, w, given[:, 64:])
    return out
