"""Runs a kernel as it was imported on PyTorch in float64, so that autograd can differentiate it.

No pass takes part, and none of attncc's rules for derivatives. Only integer arithmetic is the compiler's own.
"""

import functools
import itertools
import math

import numpy as np
import torch
from xdsl.dialects import scf

from attncc.dialects import functions, tile
from attncc.dialects.syntax import from_attribute
from attncc.dialects.types import DescriptorType, PointerType, element_of, is_float, numpy_type, shape_of
from attncc.driver.lowering import kernel_of
from attncc.simulator.machine import parameter_values
from support.common import imported

_SPAN = 2**40
"""A pointer is the number of a storage times this, plus the number of an element."""

FUNCTIONS = {
    **{
        name: getattr(torch, name)
        for name in ["add", "sub", "mul", "div", "abs", "floor", "ceil", "sqrt", "rsqrt", "exp", "exp2", "log", "log2"]
    },
    **{
        name: getattr(torch, name)
        for name in ["sin", "cos", "erf", "tanh", "log1p", "expm1", "pow", "eq", "ne", "lt", "le", "gt", "ge"]
    },
    **dict(mul_rn=torch.mul, div_rn=torch.div, sqrt_rn=torch.sqrt, rem=torch.fmod, select=torch.where),
    **dict(max=torch.maximum, max_nan=torch.maximum, min=torch.minimum, min_nan=torch.minimum),
    "fma": lambda x, y, z: x * y + z,
}
REDUCTIONS = dict(add=torch.sum, mul=torch.prod, max=torch.amax, min=torch.amin, max_nan=torch.amax, min_nan=torch.amin)
REDUCTIONS |= {"or": torch.any, "and": torch.all}


class Rounded(torch.autograd.Function):
    """To a narrower type, as is its cotangent."""

    @staticmethod
    def forward(ctx, x, dtype):
        ctx.dtype = dtype
        return x.to(dtype).double()

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent.to(ctx.dtype).double(), None


def _like(flat, tensor):
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _guarded(x):
    """Where a mask has made a cotangent 0, an infinite slope must not turn it into NaN."""
    if x.requires_grad:
        x = x.view_as(x)
        x.register_hook(lambda cotangent: cotangent.masked_fill(cotangent.isnan(), 0))
    return x


def torch_type(value):
    return getattr(torch, numpy_type(value).name)


class Oracle:
    """Memory is one flat tensor for each storage, which every write replaces.

    If it `rounds`, it is as inexact as eager PyTorch in the kernel's types, whose matmuls give narrow results.
    """

    def __init__(self, rounds=False):
        self.rounds, self.numbers, self.memory = rounds, {}, []
        self.first_contents = {}
        """For each tensor that is no view: the leaf that stands for its storage as it was before the first launch."""

    def _number(self, tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self.numbers:
            flat = tensor.detach().as_strided([storage.nbytes() // tensor.itemsize], [1], 0).cpu().clone()
            self.numbers[storage.data_ptr()] = len(self.memory)
            self.memory.append(flat.double().requires_grad_() if flat.is_floating_point() else flat)
            self.first_contents[tensor if tensor._base is None else tensor._base] = self.memory[-1]
        return self.numbers[storage.data_ptr()]

    def loss(self, outputs, cotangents):
        """Only the elements that are finite count."""
        values = [_like(self.memory[self._number(x)], x).nan_to_num(0, 0, 0) for x in outputs]
        return sum((value * cotangent.cpu()).sum() for value, cotangent in zip(values, cotangents, strict=True))

    def gradients(self, loss, inputs):
        """Each input is one of the tensors, or has been copied into one."""
        flats = {x: flat for x, flat in self.first_contents.items() if x.requires_grad}
        found = torch.autograd.grad(loss + 0 * sum(x.nan_to_num(0).sum() for x in flats.values()), [*flats.values()])
        gradients = [torch.zeros(x.shape, dtype=torch.float64) for x in inputs]
        for tensor, flat in zip(flats, found, strict=True):
            source = tensor if tensor.is_leaf else tensor.grad_fn.next_functions[0][0].variable
            gradients[[x is source for x in inputs].index(True)] += _like(flat, tensor)
        return gradients

    def launch(self, kernel, grid, *args, **constants):
        module, call = imported(kernel, args, constants)
        op, self.grid = kernel_of(module), call.grid(grid)
        block = op.body.block
        given = list(map(self._parameter, block.args, parameter_values(op, call.args, self.grid, None)))
        for z, y, x in itertools.product(*map(range, reversed(self.grid))):
            self.program, self.values = (x, y, z), {}
            self._block(block, given)

    def _address(self, tensor):
        return torch.tensor(self._number(tensor) * _SPAN + tensor.storage_offset())

    def _parameter(self, parameter, value):
        if isinstance(parameter.type, DescriptorType):
            return self._address(value[0]), *value[1:3], math.nan if value[3] == "nan" else 0
        if isinstance(parameter.type, PointerType):
            return self._address(value)
        return self._typed(torch.tensor(value, dtype=torch_type(parameter)), parameter)

    def _typed(self, x, like):
        if not is_float(like):
            return x if isinstance(element_of(like), PointerType) else x.to(torch_type(like))
        return Rounded.apply(x.double(), torch_type(like)) if self.rounds else x.double()

    def _block(self, block, arguments):
        """Returns what its last op passes on."""
        self.values.update(zip(block.args, arguments, strict=True))
        for op in block.ops:
            operands = [self.values[x] for x in op.operands]
            if isinstance(op, scf.YieldOp | scf.ConditionOp | tile.CombinedOp):
                return operands
            results = self._op(op, *operands)
            self.values.update(zip(op.results, results if op.regions else [results], strict=False))
        return []

    def _op(self, op, *x):
        result = op.results[0] if op.results else None
        match op:
            case scf.ForOp():
                carried = x[3:]
                for index in range(*map(int, x[:3])):
                    carried = self._block(op.body.block, [torch.tensor(index, dtype=x[0].dtype), *carried])
                return carried
            case scf.WhileOp():
                while (verdict := self._block(op.before_region.block, x))[0]:
                    x = self._block(op.after_region.block, verdict[1:])
                return verdict[1:]
            case scf.IfOp():
                arm = op.true_region if x[0] else op.false_region
                return self._block(arm.block, []) if arm.blocks else []
            case tile.ConstantOp():
                return torch.tensor(op.number, dtype=torch.float64 if is_float(result) else None).to(
                    torch.float64 if is_float(result) else torch_type(result)
                )
            case tile.ProgramIdOp() | tile.NumProgramsOp():
                sizes = self.program if isinstance(op, tile.ProgramIdOp) else self.grid
                return torch.tensor(sizes[op.axis.value.data], dtype=torch.int32)
            case tile.RangeOp():
                return torch.arange(shape_of(result)[0], dtype=torch.int32)
            case tile.ElementwiseOp():
                return self._elementwise(op, x).expand(shape_of(result))
            case tile.AssumeOp() | tile.BroadcastOp():
                return x[0].expand(shape_of(result))
            case tile.ExpandOp() | tile.ReshapeOp():
                return x[0].reshape(shape_of(result))
            case tile.PermuteOp():
                return x[0].permute(from_attribute(op.order))
            case tile.PieceOp():
                return x[0].split(shape_of(result)[-1], -1)[op.index.value.data]
            case tile.ReduceOp():
                return REDUCTIONS[op.kind.data](x[0], op.axis.value.data).to(x[0].dtype)
            case tile.CombineOp():
                return self._combine(op, x)
            case tile.DotOp():
                return (self._typed(x[0] @ x[1], op.a) if is_float(op.a) else x[0] @ x[1]) + x[2]
            case tile.DescribeOp():
                extents = list(map(int, x[1:]))
                return x[0], extents[: len(op.sizes)], extents[len(op.sizes) :], math.nan if op.pad_nan else 0
            case tile.LoadOp():
                return self._load(*x)
            case tile.LoadBoxOp():
                return self._load(*self._box(op, x[0], x[1:]), x[0][3])
            case tile.StoreBoxOp():
                pointers, mask = self._box(op, x[0], x[2:])
                return self._store(op, pointers, x[1], mask)
            case tile.StoreOp() | tile.AtomicOp():
                return self._store(op, *x)
        assert isinstance(op, tile.SyncOp | tile.AssertOp), op.name

    def _elementwise(self, op, x):
        kind = op.kind.data.removeprefix("__nv_").split(".")[0]
        kind = kind.removesuffix("f") if isinstance(op, tile.LibdeviceOp) else kind
        if kind == "offset":
            return x[0] + x[1]
        if kind in ("cast", "castu") and (is_float(op.result) or is_float(op.args[0])):
            return self._typed(x[0], op.result)
        if kind == "select" or is_float(op.args[0]):
            value = FUNCTIONS[kind](*map(_guarded, x))
            return self._typed(value, op.result) if is_float(op.result) else value
        with np.errstate(all="ignore"):
            return torch.tensor(functions.evaluate(kind, [value.numpy() for value in x], element_of(op.result)))

    def _combine(self, op, sources):
        axis, flips = op.axis.value.data, op.kind.data == "reverse_scan"
        slices = list(zip(*(source.unbind(axis) for source in sources), strict=True))[:: -1 if flips else 1]
        (function,) = [inner for inner in op.body.block.ops if not isinstance(inner, tile.CombinedOp)]
        combine = functools.partial(map, FUNCTIONS[function.kind.data])
        totals = list(itertools.accumulate(slices, lambda a, b: list(combine(a, b))))[:: -1 if flips else 1]
        return totals[-1] if op.kind.data == "reduce" else [torch.stack(x, axis) for x in zip(*totals, strict=True)]

    def _box(self, op, descriptor, corner):
        (pointers, sizes, strides, _), mask = descriptor, torch.tensor(True)
        for start, box, size, stride in zip(corner, shape_of(op.descriptor), sizes, strides, strict=True):
            index = int(start) + torch.arange(box)
            pointers, mask = pointers[..., None] + index * stride, mask[..., None] & (index >= 0) & (index < size)
        return pointers.reshape(tile.box_as_matrix(op.descriptor)), mask.reshape(tile.box_as_matrix(op.descriptor))

    def _load(self, pointers, mask, other):
        if not mask.any():
            return torch.as_tensor(other, dtype=getattr(other, "dtype", torch.float64)).expand(pointers.shape)
        flat = self.memory[int(pointers[mask][0]) // _SPAN]
        return torch.where(mask, flat[torch.where(mask, pointers % _SPAN, 0)], other)

    def _store(self, op, pointers, value, mask=None):
        mask = torch.ones_like(pointers, dtype=torch.bool) if mask is None else mask
        if mask.any():
            number, kind = int(pointers[mask][0]) // _SPAN, getattr(op, "kind", None)
            assert kind is None or kind.data == "add"
            places = [pointers[mask] % _SPAN]
            self.memory[number] = self.memory[number].index_put(places, value[mask], accumulate=kind is not None)
