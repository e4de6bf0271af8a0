"""The ops that only compute."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from xdsl.ir import Block, Operation

from attncc.dialects import attn, hw, pipe, tile
from attncc.dialects.functions import Array, evaluate, widened
from attncc.dialects.layout import ConvertOp, RepackOp, to_thread_order
from attncc.dialects.syntax import from_attribute
from attncc.dialects.types import element_of, is_fp8, numpy_type, shape_of
from attncc.simulator.libdevice import assembly_function, libdevice_function

Arrays = Sequence[Array]

_FP8_DEPTH, _FP8_BITS = 32, 13


def _add_short(total: Array, a: Array, b: Array) -> Array:
    """As an FP8 instruction of sm90 adds to a sum: every term is cut to 13 bits below the largest."""
    for start in range(0, len(b), _FP8_DEPTH):
        terms = np.concatenate([total[None], a.T[start:][:_FP8_DEPTH, :, None] * b[start:][:_FP8_DEPTH, None]])
        unit = np.ldexp(1.0, np.frexp(np.abs(terms).max(0))[1] - 1 - _FP8_BITS)
        total = (np.trunc(terms / unit).sum(0) * unit).astype(total.dtype)
    return total


def _product(a: Array, b: Array) -> Array:
    """As on the tensor cores, an element has the same bits wherever it lies in a tile. BLAS gives that in float64."""
    return a.astype(np.float64) @ b.astype(np.float64) if a.dtype == np.float32 else a @ b


def _add_product(total: Array, product: Array, dtype: np.dtype) -> Array:
    """The tensor cores do not round a product by itself, so no overflow of one can cancel an infinite total."""
    return np.where(np.isinf(total) & np.isfinite(product), total, product.astype(dtype) + total)


def _as_tf32(x: Array) -> Array:
    """The tensor cores ignore the last 13 bits of a float32."""
    return (x.view(np.int32) & np.int32(-1 << 13)).view(np.float32)


def multiply(op: tile.MatmulOp, a: Array, b: Array, accumulator: Array) -> Array:
    a, b = (x[..., *window] for x, window in zip((a, b), op.windows(), strict=True))
    if isinstance(op, hw.MmaOp) and a.dtype == np.float32:
        a, b = _as_tf32(a), _as_tf32(b)
    a, b = (widened(x).astype(np.result_type(widened(x), widened(accumulator))) for x in (a, b))
    a, b = a.T if op.transpose_a else a, b.T if op.transpose_b else b
    a = to_thread_order(a, 1) if op.thread_order else a
    if isinstance(op, hw.MmaOp) and is_fp8(op.a) and accumulator.any():  # from 0, too little is lost to pay for this
        return _add_short(accumulator, a, b)
    return _add_product(widened(accumulator), _product(a, b), a.dtype).astype(accumulator.dtype)


def multiply_into(op: pipe.IssueOp, a: Array, b: Array, target: Array, accumulate: Array) -> Array:
    a, b = widened(a.T if op.transpose_a else a), widened(b.T if op.transpose_b else b)
    product = _product(a, b[op.offset.value.data :][: op.depth]).astype(a.dtype)
    return (np.vstack(np.hsplit(product, 2)) if op.stacked else product) + (target if accumulate else 0)


def whole_operand(op: tile.MatmulOp | pipe.IssueOp, halves: Arrays) -> Array:
    """The right operand of a matmul, from what each CTA has of it."""
    return np.concatenate(halves, 0 if op.transpose_b else 1)


def with_part(op: pipe.PutOp | hw.WriteOp, whole: Array, part: Array) -> Array:
    """A copy of the tile that `op` writes, with the part in its place. What has never been written is NaN."""
    shape = shape_of(op.operands[0])
    whole = np.full(shape, np.nan, part.dtype) if whole is None else whole.copy()
    whole[tile.window(shape, part.shape, op.part)] = part
    return whole


def _halve(arrays: Arrays, axis: int, combine: Callable[[Arrays, Arrays], Arrays]) -> Arrays:
    """Reduce an axis, whose size is a power of 2, by combining neighbours."""
    arrays = [np.moveaxis(array, axis, 0) for array in arrays]
    while len(arrays[0]) > 1:
        arrays = combine([array[0::2] for array in arrays], [array[1::2] for array in arrays])
    return [array[0] for array in arrays]


def _reduce(op: tile.ReduceOp | attn.FoldOp, source: Array, axis: int) -> Arrays:
    return _halve([source], axis, lambda a, b: [evaluate(op.kind.data, [a[0], b[0]], element_of(op.result))])


def _call(block: Block, left: Arrays, right: Arrays) -> Arrays:
    """Run a combiner, written for scalars, on whole arrays."""
    values = dict(zip(block.args, (*left, *right), strict=True))
    *body, last = block.ops
    for op in body:
        values.update(zip(op.results, compute(op, [values[x] for x in op.operands]), strict=True))  # pyright: ignore
    return [np.broadcast_to(values[x], np.shape(left[0])) for x in last.operands]  # pyright: ignore


def _combine(op: tile.CombineOp, sources: Arrays) -> Arrays:
    axis, combine = op.axis.value.data, functools.partial(_call, op.body.block)
    if op.kind.data == "reduce":
        return _halve(sources, axis, combine)
    direction = 1 if op.kind.data == "scan" else -1
    arrays, distance = [np.moveaxis(source, axis, 0)[::direction] for source in sources], 1
    while distance < len(arrays[0]):
        tails = combine([array[:-distance] for array in arrays], [array[distance:] for array in arrays])
        arrays = [np.concatenate([array[:distance], tail]) for array, tail in zip(arrays, tails, strict=True)]
        distance *= 2
    return [np.moveaxis(array[::direction], 0, axis) for array in arrays]


def _softmax(scores: Array, gain: Array, unit: Array, maximum: Array) -> Arrays:
    scores = scores * gain
    raised = np.fmax(maximum, np.fmax.reduce(scores, 1))
    finite = np.where(raised == -np.inf, 0, raised)
    return raised, np.exp2(unit * (scores - finite[:, None])), np.exp2(unit * (maximum - finite))


def compute(op: Operation, args: Arrays) -> Arrays:
    """The results of an op that touches no memory and waits for nothing."""
    result = op.results[0]
    match op:
        case tile.MapOp():
            return [evaluate(op.kind.data, args, element_of(result))]
        case tile.ConstantOp():
            return [numpy_type(result).type(op.number)]
        case tile.LibdeviceOp() | tile.AssemblyOp():
            function = (libdevice_function if isinstance(op, tile.LibdeviceOp) else assembly_function)(op.kind.data)
            return [np.asarray(function(*map(widened, args))).astype(numpy_type(result))[()]]
        case tile.RangeOp():
            return [np.arange(shape_of(result)[0], dtype=np.int32)]
        case tile.BroadcastOp():
            return [np.broadcast_to(args[0], shape_of(result))]
        case tile.ExpandOp() | tile.ReshapeOp():
            return [np.reshape(args[0], shape_of(result))[()]]
        case tile.PermuteOp():
            return [np.transpose(args[0], from_attribute(op.order))]
        case tile.PieceOp():
            start = op.index.value.data * shape_of(result)[-1]
            return [args[0][..., start : start + shape_of(result)[-1]]]
        case tile.RepeatOp():
            return [np.tile(args[0], np.floor_divide(shape_of(result), shape_of(op.source)))]
        case tile.FirstRowsOp():
            return [args[0][: shape_of(result)[0]]]
        case tile.ConcatOp():
            return [np.concatenate(args, -1)]
        case RepackOp():
            matrix = np.moveaxis(args[0], op.axis.value.data, 1)
            return [to_thread_order(matrix, 1) if op.thread_order else matrix]
        case tile.AssumeOp() | ConvertOp() | hw.PinOp():
            return args
        case tile.ReduceOp():
            return _reduce(op, args[0], op.axis.value.data)
        case tile.CombineOp():
            return _combine(op, args)
        case tile.DotOp():
            return [multiply(op, *args)]
        case attn.SoftmaxOp():
            return _softmax(*args)
        case attn.FoldOp():
            return _reduce(op, args[0].reshape(len(args[0]), -1, attn.FOLDED_COLUMNS), 1)
        case attn.AnyAboveOp():  # as if one warp held every row, which the op's users must also be right for
            return [np.any(~(args[0] <= args[1]))]
    raise AssertionError(f"{op.name} does more than compute")
